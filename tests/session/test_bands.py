"""Attention under a band mask, above the largest bucket."""

from contextlib import nullcontext

import numpy as np
import pytest

import dynshape
from tests.rules.cases import Case
from tests.rules.harness import check_session, plain, session_for
from tests.session.test_tiles import serve

FRAMES = "float[1,2,n,4] x"
PLACES = """s = Shape(x); n = Gather(s, 2); keys = Range(0, n, 1); queries = Unsqueeze(keys, [1]);
    d = Sub(queries, keys); q = MatMul(x, float[4,4]); k = MatMul(x, float[4,4]);
    v = MatMul(x, float[4,4]); kt = Transpose<perm=[0,1,3,2]>(k); raw = MatMul(q, kt);
    scores = Mul(raw, 0.5)"""
CAUSAL = "a = GreaterOrEqual(d, 0); b = Less(d, 3); ok = And(a, b)"
BOTH_WAYS = "far = Abs(d); ok = LessOrEqual(far, 2)"
TRIANGLES = """m = Unsqueeze(n, [0]); square = Concat<axis=0>(m, m); ones = Expand(1.0, square);
    lower = Trilu<upper=0>(ones, 1); band = Trilu(lower, -2); ok = Cast<to=9>(band)"""
INF, LOWEST = "float{-inf}", "float{-3.4028235e38}"
WEIGHED = "p = Softmax(masked); y = MatMul(p, v)"
ADDED = "bias = Where(ok, 0.0, {}); masked = Add(scores, bias);" + WEIGHED
EINSUM = 'Einsum<equation="...ij,...{}d->...{}d">'
CLEARED = "p = Softmax(masked); empty = IsNaN(p); w = Where(empty, {}, p); y = MatMul(w, v)"


def attention(mask, rest, inputs=FRAMES, opset=18, **keywords):
    return Case(inputs, f"{PLACES}; {mask}; {rest}", opset, outputs="y", **keywords)


@pytest.mark.parametrize(
    ("case", "window"),
    [
        (attention(CAUSAL, ADDED.format(INF)), 3),
        (attention(BOTH_WAYS, ADDED.format(LOWEST)), 5),
        (attention(TRIANGLES, f"masked = Where(ok, scores, {LOWEST}); {WEIGHED}"), 4),
        (
            attention(
                "a = LessOrEqual(keys, queries); first = Sub(queries, 4); b = Greater(keys, first);"
                "ok = And(a, b)",
                f"hidden = Not(ok); h = Cast<to=1>(hidden); bias = Mul(h, {LOWEST});"
                "f = Cast<to=1>(d); slope = Mul(f, -0.25); near = Add(scores, slope);"
                "masked = Add(near, bias); p = Softmax(masked); empty = IsNaN(p);"
                "w = Where(empty, 0.0, p); y = MatMul(w, v)",
            ),
            4,
        ),
        (
            attention(
                "m = Unsqueeze(n, [0]); square = Concat<axis=0>(m, m);"
                "full = ConstantOfShape<value=float[1] {-inf}>(square); ahead = Trilu(full, 2);"
                "behind = Trilu<upper=0>(full, -2); bias = Add(ahead, behind)",
                f"masked = Add(scores, bias); {WEIGHED}",
            ),
            5,
        ),
        (attention(CAUSAL, ADDED.format(INF).replace("MatMul", EINSUM.format("j", "i"))), 3),
        (attention(BOTH_WAYS, "y = Attention(q, k, v, ok)", opset=23), 5),
        (attention("ok = Less(d, 3)", "y = Attention<is_causal=1>(q, k, v, ok)", opset=23), 3),
    ],
    ids=["causal", "both ways", "triangles", "slope", "full", "einsum", "fused", "fused, causal"],
)
def test_a_band_is_a_window(case, window):
    stats = serve(case, *({"n": n} for n in (17, 29, 30, 75)), dims={"n": 16})
    assert (stats.compiles, stats.cpu_runs) == (1, 0)
    assert dynshape.analyze(case.model.SerializeToString()).splitting["n"].window == window


@pytest.mark.parametrize(
    ("case", "culprit"),
    [
        (attention("ok = GreaterOrEqual(d, 0)", ADDED.format(INF)), "p"),
        (attention(CAUSAL, ADDED.format("-10000.0")), "p"),
        (attention("r = Mod(d, 5); ok = Less(r, 2)", ADDED.format(INF)), "p"),
        (
            attention(
                f"{CAUSAL.replace('ok', 'near')}; sink = Less(keys, 1); ok = Or(near, sink)",
                ADDED.format(INF),
            ),
            "p",
        ),
        # The mask leaves a row empty, so a finite one spreads its weight over all keys.
        (attention("a = Greater(d, 0); b = Less(d, 3); ok = And(a, b)", ADDED.format(LOWEST)), "p"),
        (attention(CAUSAL, ADDED.format(INF).replace("Softmax", "Softmax<axis=2>")), "p"),
        (attention(CAUSAL, ADDED.format(INF).replace("y =", "z =") + "; y = CumSum(z, 2)"), "y"),
        (
            attention(
                f"{CAUSAL}; f = Cast<to=1>(keys); moved = Mul(scores, f)",
                f"masked = Where(ok, moved, {INF}); {WEIGHED}",
            ),
            "f",
        ),
        (attention(CAUSAL, ADDED.format(INF).replace("MatMul", EINSUM.format("i", "j"))), "p"),
        # A row that is all masked is NaN outside the band too.
        (attention(CAUSAL, f"masked = Where(ok, scores, {INF}); {CLEARED.format(0.5)}"), "p"),
    ],
)
def test_a_refusal_names_the_node_that_is_global(case, culprit):
    with pytest.raises(dynshape.ShapeError, match=f"cannot be split: the \\w+ node '{culprit}'"):
        serve(case, {"n": 40}, dims={"n": 16})


@pytest.mark.parametrize(
    "lowered",
    [
        f"f = Cast<to=1>(m); off = Mul(f, {LOWEST}); low = Add(scores, off)",
        "on = Cast<to=9>(m); off = Where(on, 3.4028235e38, 0.0); low = Sub(scores, off)",
    ],
    ids=["added", "subtracted"],
)
def test_a_second_mask_can_leave_a_row_empty(lowered):
    rest = f"{lowered}; masked = Where(ok, low, {LOWEST}); {WEIGHED}"
    case = attention(CAUSAL, rest, f"{FRAMES}, int64[1,2,1,1] m")
    with pytest.raises(dynshape.ShapeError, match="cannot be split: the Softmax node"):
        serve(case, {"n": 40}, dims={"n": 16})


MASKED = f"low = MatMul(column, row); masked = Where(ok, low, {LOWEST}); {WEIGHED}"
ON = "column = Sigmoid(q); on = Greater(kt, 0.0)"


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    "rest",
    [
        f"{ON}; row = Where(on, 0.0, {LOWEST}); {MASKED}",
        f"{ON}; r = Relu(kt); row = Log(r); {MASKED}",
        f"{ON}; f = Where(on, kt, -3e30); row = Mul(f, 1e8); {MASKED}",
        f"{ON}; f = Where(on, kt, {LOWEST}); row = MatMul(float[4,4], f); {MASKED}",
        f"on = Greater(k, 0.0); low = Where(on, k, {LOWEST}); y = Attention(q, low, v, ok)",
    ],
    ids=["keys", "logarithm", "scaled keys", "projected keys", "fused"],
)
def test_a_mask_among_the_keys_is_found_in_the_request(rest):
    case = attention(CAUSAL, rest, opset=23)
    session = session_for(case.model, dims={"n": 16})
    feeds = case.feeds({"n": 40}, np.random.default_rng(0))
    check_session(session, feeds, plain(case.model)(feeds))
    assert session.stats().cpu_runs == 1


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("heads", ["", "1,", "1,2,"])
def test_a_distant_nan_is_not_lost_where_empty_rows_are_cleared(heads):
    rank = heads.count(",")
    nodes = f"""s = Shape(k); n = Gather(s, -2); keys = Range(0, n, 1);
        queries = Unsqueeze(keys, [1]); d = Sub(queries, keys); {CAUSAL};
        kt = Transpose<perm={[*range(rank), rank + 1, rank]}>(k); scores = MatMul(v, kt);
        bias = Where(ok, 0.0, {INF}); masked = Add(scores, bias); {CLEARED.format(0.0)}"""
    case = Case(f"float[{heads}n,4] k, float[{heads}n,4] v", nodes)
    feeds = case.feeds({"n": 40}, np.random.default_rng(0))
    feeds["k"][..., 35, 0] = np.nan
    session = session_for(case.model, dims={"n": 16})
    with nullcontext() if heads else pytest.raises(dynshape.ShapeError, match="Softmax"):
        session.run(None, feeds)
        check_session(session, feeds, plain(case.model)(feeds), "with NaN")


TWO_LAYERS = attention(
    CAUSAL,
    ADDED.format(INF).replace("y =", "first =")
    + """; h = Relu(first); ht = Transpose<perm=[0,1,3,2]>(h); again = MatMul(h, ht);
    near = Add(again, bias); w = Softmax(near); second = MatMul(w, h); y = Sign(second)""",
)


@pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")
def test_the_bands_of_several_layers_add_up():
    stats = serve(TWO_LAYERS, {"n": 5}, {"n": 17}, {"n": 60}, dims={"n": 16})
    assert (stats.compiles, stats.cpu_runs) == (1, 0)


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("case", [attention(CAUSAL, ADDED.format(INF)), TWO_LAYERS])
@pytest.mark.parametrize("value", [np.nan, 3e38])
def test_a_nan_reaches_every_query_as_in_the_whole_request(case, value):
    x = np.ones((1, 2, 60, 4), np.float32)
    x[0, 0, 50] = value
    session = session_for(case.model, dims={"n": 16})
    check_session(session, {"x": x}, plain(case.model)({"x": x}), f"with {value}")
    assert session.stats().cpu_runs == 1


def test_a_distant_score_may_overflow_float16():
    rest = (
        f"half = Cast<to=10>(scores); wide = Cast<to=1>(half); bias = Where(ok, 0.0, {INF});"
        f"masked = Add(wide, bias); {WEIGHED}"
    )
    with pytest.raises(dynshape.ShapeError, match="cannot be split: the Softmax node"):
        serve(attention(CAUSAL, rest), {"n": 40}, dims={"n": 16})


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    "rest", [ADDED.format(LOWEST), ADDED.format(INF), "y = Attention(q, k, v, bias)"]
)
def test_a_distant_score_may_outweigh_the_mask(rest):
    """Only the last query meets the first key in a way that overflows, and no tile holds both."""
    places = PLACES.replace("MatMul(x, float[4,4])", "Mul(x, 1e6)").replace(
        "Mul(raw, 0.5)", "Neg(raw)"
    )
    rest = f"bias = Where(ok, 0.0, {INF}); {rest}" if "Attention" in rest else rest
    model = Case(FRAMES, f"{places}; {CAUSAL}; {rest}", 23, outputs="y").model
    session, x = session_for(model, dims={"n": 16}), np.full((1, 2, 40, 4), 1e-6, "f")
    for cpu_runs, large in enumerate([1e-6, 1e14]):
        x[0, 0, 0, 0], x[0, 0, 39, 0], x[0, 1, 0, 0], x[0, 1, 39, 0] = large, large, large, -large
        check_session(session, {"x": x}, plain(model)({"x": x}))
        assert session.stats().cpu_runs == cpu_runs


def test_a_mask_of_keys_beside_an_infinite_band_is_not_taken_for_a_large_score():
    keys = f"on = Greater(m, 0.0); off = Where(on, 0.0, {LOWEST}); low = Add(scores, off)"
    rest = f"{keys}; bias = Where(ok, 0.0, {INF}); masked = Add(low, bias); {WEIGHED}"
    stats = serve(attention(CAUSAL, rest, f"{FRAMES}, float[n] m"), {"n": 40}, dims={"n": 16})
    assert stats.cpu_runs == 0


@pytest.mark.parametrize("changed", ["Exp(scores)", "Log(scores)", "Mul(scores, 1e8)"])
def test_an_infinite_mask_hides_no_distant_infinity(changed):
    rest = f"low = {changed}; bias = Where(ok, 0.0, {INF}); masked = Add(low, bias); {WEIGHED}"
    with pytest.raises(dynshape.ShapeError, match="cannot be split: the Softmax node"):
        serve(attention(CAUSAL, rest), {"n": 40}, dims={"n": 16})
