"""An If on the value of a small input is decided on the host, and each branch has its graphs."""

import numpy as np
import pytest

import dynshape
from tests.models import check, floats, model, plain

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")

# The branches name their results as the If does, as Optimum's do.
MERGED = model(
    """g (float[1, seq, 4] x, float[1, past, 4] cache, bool[1] cached) => (float[1, n, 4] y) {
        y = If(cached) <
            then_branch = a () => (float[?, ?, 4] y) {
                t = Concat<axis = 1>(cache, x)
                y = Softmax<axis = 1>(t)
            },
            else_branch = b () => (float[?, ?, 4] y) { t = MatMul(x, w)  y = Softmax<axis = 1>(t) }
        >
    }""",
    w=(4, 4),
)

NESTED = model(
    """g (float[n] x, int64 rate) => (float[m] y)
    <int64 low = {8000}, int64 high = {16000}, int64[1] two = {2}> {
        above = Greater(rate, low)
        y = If(above) <
            then_branch = a () => (float[?] p) {
                usual = Equal(rate, high)
                p = If(usual) <
                    then_branch = c () => (float[?] q) { q = ReduceMean(x) },
                    else_branch = d () => (float[?] r) { r = Tile(x, two) }
                >
            },
            else_branch = b () => (float[?] s) { s = Softmax(x) }
        >
    }"""
)


def test_a_merged_decoder_takes_two_graphs_that_warmup_makes():
    session, oracle = dynshape.InferenceSession(MERGED, dims={"seq": 4, "past": 32}), plain(MERGED)
    session.warmup()
    cache = floats(1, 0, 4)
    for step in range(10):
        x = floats(1, 1 if step else 3, 4, seed=step)
        (cache,) = check(session, oracle, {"x": x, "cache": cache, "cached": np.array([step > 0])})
    stats = session.stats()
    assert [(b.sizes, b.runs) for b in stats.buckets] == [
        ({"seq": 4}, 1),
        ({"seq": 4, "past": 32}, 9),
    ]
    assert (stats.compiles, stats.cpu_runs) == (2, 0)


@pytest.mark.parametrize("shape", [(), (1,)], ids=["scalar", "vector"])
def test_values_that_take_one_branch_share_its_graph(shape):
    session, oracle = dynshape.InferenceSession(NESTED, dims={"n": 8}), plain(NESTED)
    session.warmup()
    assert session.stats().compiles == 3
    for size, rate in enumerate([16000, 8000, -3, 22050, 44100, 16000, 0], 1):
        check(session, oracle, {"x": floats(size), "rate": np.full(shape, rate)})
    assert session.stats().compiles == 3


def test_branches_of_one_shape_do_not_share_a_graph_or_a_cache_entry(tmp_path):
    def chain(op, name):
        steps = " ".join(f"{name}{i + 1} = {op}({name}{i})" for i in range(20))
        return f"() => (float[?] {name}20) {{ {name}0 = Neg(x) {steps} }}"

    source = model(
        f"""g (float[n] x, bool flag) => (float[n] y) {{
            y = If(flag) <then_branch = a {chain("Sin", "t")}, else_branch = b {chain("Cos", "e")}>
        }}"""
    )
    for compiles in (2, 0):
        session = dynshape.InferenceSession(source, dims={"n": 8}, cache_dir=tmp_path)
        for flag in (True, False):
            check(session, plain(source), {"x": floats(5), "flag": np.array(flag)})
        assert session.stats().compiles == compiles


def test_a_condition_may_read_sizes_too():
    source = model(
        """g (float[n] x, int64[1] most) => (float[m] y) {
            n = Shape(x)
            long = Greater(n, most)
            y = If(long) <then_branch = a () => (float[?] t) { t = ReduceMax(x) },
                          else_branch = b () => (float[?] e) { e = Softmax(x) }>
        }"""
    )
    session, oracle = dynshape.InferenceSession(source, dims={"n": 8}), plain(source)
    session.warmup()
    for size, most in [(3, 5), (7, 5), (7, 7), (3, 2), (3, 5)]:
        check(session, oracle, {"x": floats(size), "most": np.array([most])})
    assert session.stats().compiles == 2


def test_slight_branches_stay_in_one_graph():
    source = model(
        """g (float[n] x, bool flag) => (float[n] y) {
            y = If(flag) <then_branch = a () => (float[?] t) { t = Softmax(x) },
                          else_branch = b () => (float[?] e) { e = Relu(x) }>
        }"""
    )
    session = dynshape.InferenceSession(source, dims={"n": 8})
    for flag in (True, False):
        check(session, plain(source), {"x": floats(5), "flag": np.array(flag)})
    assert session.stats().compiles == 1


def test_a_setting_must_select_a_dim_of_some_branch():
    with pytest.raises(dynshape.ConfigError, match="no dim is 'pats'"):
        dynshape.InferenceSession(MERGED, dims={"pats": 8})


@pytest.mark.parametrize(("buckets", "graphs"), [(16, 2), (4, 1), ([2, 8, 16], 4)], ids=str)
def test_warmup_covers_the_branches_that_sizes_alone_pick(buckets, graphs):
    source = model(
        """g (float[n] x) => (float[m] y) <int64[1] four = {4}, int64[1] two = {2}> {
            n = Shape(x)
            long = Greater(n, four)
            y = If(long) <then_branch = a () => (float[?] t) { t = Softmax(x) },
                          else_branch = b () => (float[?] e) { e = Tile(x, two) }>
        }"""
    )
    session = dynshape.InferenceSession(source, dims={"n": buckets})
    session.warmup()
    assert session.stats().compiles == graphs
    for size in range(1, np.max(buckets) + 1):
        check(session, plain(source), {"x": floats(size)})
    assert session.stats().compiles == graphs
