"""However one context size is asked for, the graphs of the warm-up serve every request."""

import numpy as np
import pytest

from dynshape import ConfigError, ShapeError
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


@pytest.mark.parametrize(
    ("inputs", "state"),
    [(INPUTS, None), (INPUTS[::-1], None), (INPUTS[::-1], {"c": "k"})],
    ids=["mask last", "mask first", "with state"],
)
@pytest.mark.parametrize(
    "keywords",
    [
        {"dims": {"seq": [1, 8], "total": 32}},
        {"dims": {"seq": [1, 8], "past": "32 - seq"}},
        {"dims": {"seq": [1, 8], "past": 32}},
        {"dims": {"seq": [1, 8], "past": 31, "total": 32}},
        {"dims": None, "buckets": [{"seq": 1, "total": 32}, {"seq": 8, "total": 32}]},
    ],
    ids=str,
)
def test_two_graphs_serve_the_whole_context(keywords, inputs, state):
    source = joined(inputs)
    session, oracle = session_for(source, state=state, **keywords), plain(source)
    session.warmup()
    assert session.stats().compiles == 2
    for past, seq in ((0, 1), (0, 8), (5, 1), (9, 3), (24, 8), (30, 2), (31, 1)):
        check(session, oracle, request(past, seq))
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)
    assert len({bucket.sizes["past"] for bucket in session.stats().buckets}) == 1
    with pytest.raises(ShapeError, match="over its largest bucket"):
        session.run(None, request(33, 1))


TABLES = {
    "rows": "t = Slice(table, origin, total, one)  y = Mul(k, t)",
    "a causal square": """past = Shape<start=1>(c)  rows = Slice(square, past, total, origin)
        t = Slice(rows, origin, total, one)  u = Mul(k, mask)  y = Mul(u, t)""",
}


@pytest.mark.parametrize("state", [None, {"c": "k"}])
@pytest.mark.parametrize("reads", TABLES.values(), ids=TABLES)
def test_a_context_may_be_as_long_as_the_models_own_table(reads, state):
    source = joined(
        rest=f"total = Shape<start=1>(k)  m = Mul(k, mask)  {reads}",
        table=(1, 32),
        square=(32, 32),
        origin=np.array([0]),
        one=np.array([1]),
    )
    session, oracle = session_for(source, {"seq": [1, 8], "total": 32}, state), plain(source)
    session.warmup()
    assert session.stats().compiles == 2
    for past, seq in ((0, 8), (5, 1), (29, 3), (31, 1)):
        check(session, oracle, request(past, seq))
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)


def test_the_room_that_a_context_has_left_is_allocated_by_its_bound():
    rest = """total = Shape<start=1>(mask)  m = Mul(k, mask)  room = Sub(end, total)
        ones = ConstantOfShape<value = float[1] {1}>(room)  s = ReduceSum(ones)  y = Add(m, s)"""
    source = joined(rest=rest, end=np.array([32]))
    session = session_for(source, {"seq": [1, 8], "total": 32}, None)
    for past, seq in ((0, 1), (0, 8), (5, 1), (29, 3), (31, 1)):
        check(session, plain(source), request(past, seq))
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)


def test_a_context_that_no_graph_can_hold_is_refused():
    rest = """total = Shape<start=1>(mask)  m = Mul(k, mask)  best, at = TopK(table, total)
        y = Add(m, best)"""
    source = joined(rest=rest, table=(1, 32))
    with pytest.raises(ConfigError, match="8 new positions on a cache of 32"):
        session_for(source, {"seq": [1, 8], "total": 32}, None)


def test_sessions_that_differ_only_in_their_state_can_share_a_cache(tmp_path):
    """No state stays in place here, but with state the products are taken part by part."""
    source = model(
        """g (float[1,seq] x, float[1,past] c, float[1,total] mask) => (float[1,1] y, float[1,n] k)
            { all = Concat<axis=1>(c, x)  k = Tanh(all)  s = Add(all, mask)  w = Softmax(s)
              v = Transpose(all)  y = MatMul(w, v) }"""
    )
    for state in (False, {"c": "k"}, False):
        session = session_for(source, {"seq": 4, "past": 8}, state, cache_dir=tmp_path)
        check(session, plain(source), request(5, 3))
    assert session.stats().compiles == 0
