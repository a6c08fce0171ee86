"""However one context size is asked for, the graphs of the warm-up serve every request."""

import pytest

from dynshape import ShapeError
from tests.models import check, floats, model, plain
from tests.state.decoders import session_for

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")

INPUTS = ["float[1,seq] x", "float[1,past] c", "float[1,total] mask"]


def joined(inputs=INPUTS, rest="y = Mul(k, mask)", **weights):
    return model(
        f"""g ({", ".join(inputs)}) => (float[1,n] y, float[1,n] k)
            {{ k = Concat<axis=1>(c, x)  {rest} }}""",
        **weights,
    )


def request(past, seq):
    return {"x": floats(1, seq), "c": floats(1, past), "mask": floats(1, past + seq)}


@pytest.mark.parametrize("state", [None, {"c": "k"}])
@pytest.mark.parametrize("inputs", [INPUTS, INPUTS[::-1]], ids=["mask last", "mask first"])
@pytest.mark.parametrize(
    "keywords",
    [
        {"dims": {"seq": [1, 8], "total": 32}},
        {"dims": {"seq": [1, 8], "past": "32 - seq"}},
        {"dims": {"seq": [1, 8], "past": 32}},
        {"dims": {"seq": [1, 8], "past": 31, "total": 32}},
    ],
    ids=str,
)
def test_two_graphs_serve_the_whole_context(keywords, inputs, state):
    source = joined(inputs)
    session, oracle = session_for(source, state=state, **keywords), plain(source)
    session.warmup()
    for past, seq in ((0, 1), (0, 8), (5, 1), (9, 3), (24, 8), (30, 2), (31, 1)):
        check(session, oracle, request(past, seq))
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)
    assert len({bucket.sizes["past"] for bucket in session.stats().buckets}) == 1
    with pytest.raises(ShapeError, match="over its largest bucket"):
        session.run(None, request(33, 1))
