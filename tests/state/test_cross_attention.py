"""Caches that are computed once from an encoder's output, as Optimum exports them."""

import re

import numpy as np
import pytest

from dynshape import DynshapeWarning, ShapeError
from tests.models import assert_same, floats, model, plain
from tests.state.decoders import session_for

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")

DIMS = {"batch": 3, "seq": [1, 4], "past": 32, "source": 8}
OWN, CROSS = "past_key_values.0.decoder", "past_key_values.0.encoder"
PASTS = f'float[batch,past,4] "{OWN}", float[batch,source,4] "{CROSS}"'
PRESENT = 'float[batch,total,4] "present.0.decoder"'
WEIGHTS = {"w": (4, 4), "origin": np.array(0), "step": np.array(1), "one": np.array([1])}
WEIGHTS |= {"never": np.array(-np.inf, np.float32)}


def attending(own, cross, suffix):
    """From `x`, causally over `own` and then over all of `cross`, to `y`."""
    text = f"""
        n = Shape<start=1,end=2>(x)  t = Shape<start=1,end=2>({own})  p = Sub(t, n)
        begin = Squeeze(p)  stop = Squeeze(t)  places = Range(origin, stop, step)
        mine = Range(begin, stop, step)  rows = Unsqueeze(mine, one)
        seen = LessOrEqual(places, rows)
        k = Transpose<perm=[0,2,1]>({own})  s = MatMul(x, k)  m = Where(seen, s, never)
        a = Softmax(m)  h = MatMul(a, {own})
        ck = Transpose<perm=[0,2,1]>({cross})  cs = MatMul(h, ck)  ca = Softmax(cs)
        y = MatMul(ca, {cross})"""
    made = re.findall(r"(\w+) = ", text)
    return re.sub(r"\w+", lambda word: word[0] + suffix * (word[0] in made), text)


def with_past(own, suffix=""):
    joined = f'new{suffix} = MatMul(x, w)  {own} = Concat<axis=1>("{OWN}", new{suffix})'
    return joined + attending(own, f'"{CROSS}"', suffix)


def merged(unchanged, change=("", "")):
    return model(
        f"""g (float[batch,seq,4] x, float[batch,source,4] encoded, {PASTS},
               bool[1] use_cache_branch)
            => (float[batch,seq,4] y, {PRESENT}, float[batch,source,4] "present.0.encoder") {{
            y, "present.0.decoder", "present.0.encoder" = If(use_cache_branch) <
                then_branch = later () => (float[?,?,4] y1, float[?,?,4] own1, float[?,?,4] cross1)
                    {{ {with_past("own1", "1")}  cross1 = {unchanged} }},
                else_branch = first () => (float[?,?,4] y0, float[?,?,4] own0, float[?,?,4] cross0)
                    {{ own0 = MatMul(x, w)  cross0 = MatMul(encoded, w)
                       {attending("own0", "cross0", "0")} }}> }}""".replace(*change),
        **WEIGHTS,
        other=(4, 4),
    )


MERGED = [merged("Constant<value = float[0,1,4] {}>()"), merged(f'Identity("{CROSS}")')]


def steps(oracle, counts, encoded):
    """Each request without its state, with its result and the next state, as in Optimum."""
    state = {OWN: np.zeros((2, 0, 4), np.float32), CROSS: np.zeros_like(encoded)}
    for index, count in enumerate(counts):
        feeds = {"x": floats(2, count, 4, seed=index), "encoded": encoded}
        feeds["use_cache_branch"] = np.array([index > 0])
        y, own, cross = oracle.run(None, feeds | state)
        state = {OWN: own, CROSS: state[CROSS] if index else cross}
        yield feeds, y, state


@pytest.mark.parametrize("source", MERGED, ids=["no rows", "passed on"])
@pytest.mark.parametrize(("first", "switch"), [(3, True), (9, True), (1, False)])
def test_a_merged_decoder_keeps_both_caches(source, first, switch):
    session = session_for(source, DIMS)
    session.warmup(run=False)
    stream, warmed = session.stream(), session.stats().compiles
    for feeds, y, state in steps(plain(source), (first, 1, 6, 1), floats(2, 5, 4)):
        if not switch:
            del feeds["use_cache_branch"]
        assert_same(stream.run(None, feeds), [y])
        assert_same(list(stream.state.values()), list(state.values()))
    stream.truncate(2)
    stream.select([1, 1, 0])
    assert_same(list(stream.state.values()), [state[OWN][[1, 1, 0], :2], state[CROSS][[1, 1, 0]]])
    assert (warmed, session.stats().compiles, session.stats().cpu_runs) == (4, 4, 0)


def test_run_gives_what_the_first_piece_computed():
    session, oracle = session_for(MERGED[0], DIMS), plain(MERGED[0])
    feeds = {"x": floats(2, 9, 4), "encoded": floats(2, 5, 4), OWN: floats(2, 1, 4)}
    for switch in (False, True):
        feeds |= {CROSS: floats(2, 5, 4, seed=1), "use_cache_branch": np.array([switch])}
        assert_same(session.run(None, feeds), oracle.run(None, feeds))


def test_a_separate_decoder_starts_from_the_first_ones_state():
    present = '"present.0.decoder"'
    source = model(
        f"g (float[batch,seq,4] x, {PASTS}) => (float[batch,seq,4] y, {PRESENT})"
        f"{{ {with_past(present)} }}",
        **WEIGHTS,
    )
    session = session_for(source, DIMS)
    (_, _, initial), *rest = steps(plain(MERGED[0]), (2, 1, 7, 1), floats(2, 5, 4))
    keeping, fed = session.stream(initial), session.stream({OWN: initial[OWN]})
    for feeds, y, state in rest:
        assert_same(keeping.run(None, {"x": feeds["x"]}), [y])
        assert_same(fed.run(None, {"x": feeds["x"], CROSS: state[CROSS]}), [y])
    assert_same(list(keeping.state.values()), list(state.values()))
    with pytest.raises(ShapeError, match=f"{CROSS}.*missing"):
        fed.run(None, {"x": feeds["x"]})


@pytest.mark.parametrize(
    "change",
    [("own0 = MatMul(x, w)", "own0 = MatMul(x, other)"), ("MatMul(encoded, w)", "MatMul(x, w)")],
    ids=["other weights", "a constant that is made from the tokens"],
)
def test_a_prompt_runs_whole_if_the_branches_differ(change):
    source = merged("Constant<value = float[0,1,4] {}>()", change)
    session, encoded = session_for(source, DIMS | {"source": 16}), floats(2, 9, 4)
    ((feeds, y, _),) = steps(plain(source), [9], encoded)
    with pytest.warns(DynshapeWarning, match="in pieces the answer might differ"):
        assert_same(session.stream().run(None, feeds), [y])
