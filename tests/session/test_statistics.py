"""Tiles that share their statistics."""

import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import dynshape
from dynshape._plan.statistics import Statistic, Tally
from dynshape._sizes import Point
from tests import models
from tests.rules.cases import Case
from tests.rules.harness import check_session, plain, session_for
from tests.runtime.kit import QNN, TOLERANCE, need, options
from tests.session.test_tiles import serve
from tests.session.windowed import Network

PICTURE, BUCKET = "float[b,4,h,w] x", {"b": 2, "h": 16, "w": 16}
CONV = "Conv<pads=[1,1,1,1]>({}, float[4,4,3,3], float[4])"
SQUEEZE_AND_EXCITE = "g = GlobalAveragePool(c); e = Conv(g, float[4,4,1,1]); s = Sigmoid(e);"
SQUEEZE_AND_EXCITE += "m = Mul(c, s)"
GROUP_NORM = """g = Reshape(c, [0,2,-1]); i = InstanceNormalization(g, float[2], float[2]);
    s = Shape(c); n = Reshape(i, s); m = Add(n, c)"""
QUANTIZED = "{0}q = QuantizeLinear({1}, 0.25, uint8{{128}});"
QUANTIZED += "{0} = DequantizeLinear({0}q, 0.25, uint8{{128}})"
MIDDLES = {
    "squeeze and excite": SQUEEZE_AND_EXCITE,
    "group norm as exported": GROUP_NORM,
    "group norm": "m = GroupNormalization<num_groups=2>(c, float[4], float[4])",
    "instance norm": "m = InstanceNormalization(c, float[4], float[4])",
    "variance taken apart": """a = ReduceMean(c, [2,3]); d = Sub(c, a); q = Mul(d, d);
        v = ReduceMean(q, [1,2,3]); e = Add(v, 0.01); r = Sqrt(e); m = Div(d, r)""",
    "sum over its count": """t = ReduceSum(c, [2,3]); s = Shape<start=2>(c); n = ReduceProd(s);
        f = Cast<to=1>(n); a = Div(t, f); m = Sub(c, a)""",
    "a mean of positions": """s = Shape(c); n = Gather(s, 3); r = Range(0, n, 1);
        f = Cast<to=1>(r); a = ReduceMean(f); m = Div(c, a)""",
    "pooled and resized back": """g = GlobalAveragePool(c); s = Shape(c);
        u = Resize<mode="linear">(g, "", "", s); m = Add(c, u)""",
    "extremes": "a = GlobalMaxPool(c); i = ReduceMin(c); r = Sub(a, i); m = Div(c, r)",
    "one mean for each row": "r = ReduceMean(c, [3]); k = ReduceMax(r, [2]); m = Sum(c, r, k)",
    "over the batch too": "m = MeanVarianceNormalization(c)",
    "negative axes": "m = MeanVarianceNormalization<axes=[-1,2]>(c)",
    "tokens": """f = Reshape(c, [0,4,-1]); t = Transpose<perm=[0,2,1]>(f);
        p = MatMul(t, float[4,4]); a = ReduceMean(p, [1]); d = Sub(p, a);
        u = Transpose<perm=[0,2,1]>(d); s = Shape(c); m = Reshape(u, s)""",
    "a norm that only the host has": "n = ReduceL2(c, [2,3]); m = Div(c, n)",
    "quantised": f"""{QUANTIZED.format("d", "x")}; g = ReduceMax(d, [2,3]);
        {QUANTIZED.format("e", "g")}; p = Mul(d, e); m = Add(p, c)""",
}


def between_convolutions(middle):
    nodes = f"c = {CONV.format('x')}; {middle}; y = {CONV.format('m')}"
    return Case(PICTURE, nodes, opset=21, outputs="y")


def sizes(*shapes):
    return [dict(zip("bhw", shape, strict=True)) for shape in shapes]


def compare(session, case, size):
    feeds = case.feeds(size, np.random.default_rng(1))
    check_session(session, feeds, plain(case.model)(feeds), f"at {size}")


@pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")
@pytest.mark.parametrize("middle", MIDDLES.values(), ids=MIDDLES)
def test_any_size_gets_the_whole_answer_from_a_fixed_set_of_graphs(middle):
    case = between_convolutions(middle)
    session = session_for(case.model, dims=BUCKET)
    compare(session, case, {"b": 1, "h": 41, "w": 29})
    compiles = session.stats().compiles
    for size in sizes((2, 17, 3), (1, 5, 50), (5, 20, 33), (2, 9, 9)):
        compare(session, case, size)
    stats = session.stats()
    assert (stats.compiles, stats.cpu_runs) == (compiles, 0)
    assert all(size <= BUCKET[n] for each in stats.buckets for n, size in each.sizes.items())


def outcome_of_random_network(seed):
    rng = random.Random(seed)
    network = Network(rng, rank=1 + seed % 2)
    case = network.case(statistics=2)
    dims = {"b": 2} | {name: rng.randint(24, 40) for name in network.dims}
    oracle, session = plain(case.model), session_for(case.model, dims=dims)
    for over in network.dims:
        size = {"b": rng.choice([1, 3])} | {name: rng.randint(12, 60) for name in network.dims}
        size[over] = dims[over] + rng.choice([1, rng.randint(2, 60)])
        feeds = case.feeds(size | {f"{n}2": 2 * size[n] for n in size}, np.random.default_rng(0))
        if (expected := oracle(feeds)) is None:
            return "rejected"
        try:
            check_session(session, feeds, expected, f"at {size} in {dims}: {case}")
        except dynshape.ShapeError as error:
            assert "too small" in str(error), case
            return "too small"
    return "on the CPU" if session.stats().cpu_runs else "tiled"


def test_random_networks_with_statistics():
    outcomes = Counter(map(outcome_of_random_network, range(12)))
    assert outcomes["tiled"] >= 11, outcomes


def test_a_request_that_fits_takes_one_run_of_one_graph():
    stats = serve(between_convolutions(SQUEEZE_AND_EXCITE), *sizes((2, 16, 11)), dims=BUCKET)
    assert [(each.compiles, each.runs) for each in stats.buckets] == [(1, 1)]


@pytest.mark.parametrize(
    "settings",
    [
        {"padding": "strict"},
        {"merge": True},
        {"dims": {"h": "adaptive:16", "w": [8, 16]}},
        {"dims": None, "buckets": [{"b": 1, "h": 16, "w": 24}, {"b": 1, "h": 24, "w": 16}]},
    ],
    ids=str,
)
def test_with_other_settings(settings):
    case, settings = between_convolutions(GROUP_NORM), {"dims": BUCKET} | settings
    assert serve(case, *sizes((1, 41, 29), (3, 30, 7)), **settings).cpu_runs == 0


def test_overflow_error_shares_nothing():
    with pytest.raises(dynshape.ShapeError, match="over its largest bucket, 16"):
        serve(between_convolutions(GROUP_NORM), *sizes((1, 17, 4)), dims=BUCKET, overflow="error")


def test_a_wide_window_between_statistics_is_cut_into_stages():
    chain = "; ".join(
        f"t{i + 1} = Tanh(u{i})" + f"; u{i + 1} = Conv<pads=[2,2]>(t{i + 1}, " + "float[2,2,5])"
        for i in range(5)
    )
    case = Case("float[1,2,n] x", f"u0 = Neg(x); {chain}; y = GlobalAveragePool(u5)")
    assert serve(case, {"n": 17}, {"n": 100}, dims={"n": 16}).cpu_runs == 0


def test_a_pyramid_with_a_resize_in_its_neck():
    case = between_convolutions(
        """low = Conv<strides=[2,2], pads=[1,1,1,1]>(c, float[4,4,3,3]);
        g = GlobalAveragePool(low); k = Mul(low, g); s = Shape(c); up = Resize(k, "", "", s);
        sum = Add(up, c); a = GlobalAveragePool(sum); m = Mul(sum, a)"""
    )
    assert serve(case, *sizes((1, 48, 22), (1, 11, 69)), dims=BUCKET).cpu_runs == 0


def test_narrow_windows_take_tiles_of_half_the_bucket():
    case, dims = between_convolutions(SQUEEZE_AND_EXCITE), {"b": 1, "h": 32, "w": 32}
    stats = serve(case, *sizes((1, 128, 128), (1, 20, 40)), dims=dims)
    tiled = [each for each in stats.buckets if each.runs]
    assert [each.sizes for each in tiled] == [{"b": 1, "h": 16, "w": 16}] * 2
    assert [each.runs for each in tiled] == [9 * 9 + 2 * 3] * 2


def test_explain_gives_the_passes_and_their_cost():
    source = between_convolutions(SQUEEZE_AND_EXCITE).model.SerializeToString()
    explanation = dynshape.analyze(source, BUCKET)
    found = explanation.splitting["h"]
    assert (found.way, found.passes, found.statistics, found.overlap) == ("tiles", 2, 1, 2)
    assert found.cost == pytest.approx(16 / 14)
    assert "2 passes with 1 shared statistic; a window of 3" in str(explanation)
    assert explanation.splitting["b"].way == "parts"
    assert dynshape.analyze(source).splitting["w"].passes == 2


def test_a_tensor_that_is_only_pooled_is_never_put_together():
    case = Case("float[1,1,n] x", "c = Conv(x, float[64,1,3]); r = Relu(c); y = GlobalMaxPool(r)")
    session, x = session_for(case.model, dims={"n": 1024}), np.ones((1, 1, 100_000), np.float32)
    session.run(None, {"x": x})
    tracemalloc.start()
    try:
        session.run(None, {"x": x})
        assert tracemalloc.get_traced_memory()[1] < 64 * x.nbytes / 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("arena", "least", "most"), [(False, 1, 1.3), (True, 0, 0.3)])
def test_stages_share_one_tensor_which_is_kept_if_the_arena_is_on(arena, least, most):
    wide = "Conv<pads=[3,1]>({}, float[{},16,5])"
    case = Case(
        "float[1,1,n] x",
        f"""a = Conv(x, float[16,1,1]); g = GlobalAveragePool(a); b = Sub(a, g);
        c = {wide.format("b", 16)}; h = GlobalMaxPool(c); d = Div(c, h);
        y = {wide.format("d", 1)}""",
    )
    settings, rng = options(enable_cpu_mem_arena=arena), np.random.default_rng(0)
    session = dynshape.InferenceSession(case.model.SerializeToString(), settings, dims={"n": 1024})
    for n in (30_000, 40_000, 40_000):
        feeds = case.feeds({"n": n}, rng)
        check_session(session, feeds, plain(case.model)(feeds), "in place")
    tracemalloc.start()
    try:
        session.run(None, feeds)
        assert least < tracemalloc.get_traced_memory()[1] / (16 * feeds["x"].nbytes) < most
    finally:
        tracemalloc.stop()


def test_an_answer_in_the_memory_of_an_earlier_request_is_the_callers_own():
    case = between_convolutions(f"{SQUEEZE_AND_EXCITE.replace('m =', 'k =')}; m = Add(k, x)")
    session, rng = session_for(case.model, dims=BUCKET), np.random.default_rng(0)
    requests = [case.feeds({"b": 1, "h": 40, "w": 40}, rng) for _ in range(3)]
    answers = [session.run(None, feeds)[0] for feeds in requests]
    for feeds, y in zip(requests, answers, strict=True):
        np.testing.assert_allclose(y, plain(case.model)(feeds)["y"], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("place", [0, 20, 39])
def test_the_maximum_of_a_nan_is_that_of_onnxruntime(place):
    case = Case("float[1,2,n] x", "a = Abs(x); top = ReduceMax(a, [2]); y = Div(a, top)")
    feeds = case.feeds({"n": 40}, np.random.default_rng(0))
    feeds["x"][0, 0, place] = np.nan
    check_session(session_for(case.model, dims={"n": 16}), feeds, plain(case.model)(feeds), "NaN")


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_pool_of_minus_infinity_is_that_of_onnxruntime():
    case, feeds = Case("float[1,2,n] x", "GlobalMaxPool(x)"), {"x": np.ones((1, 2, 40), "f")}
    feeds["x"][0, 0] = -np.inf
    check_session(session_for(case.model, dims={"n": 16}), feeds, plain(case.model)(feeds), "-inf")


@pytest.mark.parametrize("axes", [(1,), (2,), (1, 2)])
def test_a_large_mean_does_not_swamp_the_variance(axes):
    x = (1e4 + np.random.default_rng(0).normal(0, 0.01, (2, 900, 200))).astype(np.float32)
    expected = x.astype(np.float64).std(axes, keepdims=True)
    statistic = Statistic("x", axes, {"y": "spread"}, expected.shape, x.dtype)
    tally = Tally(statistic, x.shape)
    for top, bottom in ((0, 1), (1, 800), (800, 900)):
        for left, right in ((0, 193), (193, 200)):
            tally.add(x[:, top:bottom, left:right], (0, top, left))
    np.testing.assert_allclose(tally.results(Point({}))["y"], expected, rtol=1e-5)


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceMax"])
def test_a_statistic_of_no_elements(op):
    source = models.model(f"g (float[n,0] x) => (y) {{ a = Neg(x)  r = {op}(a)  y = Sigmoid(r) }}")
    session = dynshape.InferenceSession(source, dims={"n": 6})
    models.check(session, models.plain(source), {"x": models.floats(10, 0)})


def test_a_spread_whose_reciprocal_overflows_half_precision():
    case = Case("float[1,2,n] x", "InstanceNormalization<epsilon=1e-12>(x, float[2], float[2])")
    source, feeds = case.model.SerializeToString(), {"x": models.floats(1, 2, 40) * 1e-5}
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 16}, check=False)
    models.check(session, models.plain(source), feeds, TOLERANCE[QNN])
    assert session.stats().cpu_runs == 0
