"""Attention presumes that its padding is finite. A request that belies this is still answered."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import dynshape
from dynshape._compile.ir.registry import Trait, all_rules
from dynshape._compile.planning.specialize import specialize
from dynshape._runtime import VERSION
from tests import models
from tests.rules.cases import Case
from tests.rules.harness import Padded, assert_same, check_session, plain, session_for


def attention(ending, kind="float"):
    """The padded scores are (0 + shift) * q, and the real ones are (x + shift) * q."""
    inputs = f"{kind}[1,1,1,n] x, {kind}[1] shift, {kind}[1] q"
    return Case(inputs, f"k = Add(x, shift); s = Mul(k, q); p = Softmax(s); {ending}", opset=20)


ENDINGS = [
    "y = Neg(p)",
    "c = Greater(p, shift); y = Where(c, p, q)",
    "c = IsNaN(p); y = Where(c, shift, p)",
    "c = Less(p, shift); y = Cast<to=1>(c)",
    "y = ArgMax<axis=3>(p)",
]


@pytest.mark.parametrize("ending", ENDINGS)
def test_half_precision_overflows_in_the_padding_alone(ending):
    model = attention(ending, "float16").model
    feeds = {"x": [[[[-300.25, -300]]]], "shift": [300], "q": [300]}
    feeds = {name: np.array(values, np.float16) for name, values in feeds.items()}
    program = Padded(model, poisoned=False).stage.program
    assert program.trusting == (ending == ENDINGS[0])
    check_session(session_for(model, dims={"n": 4}), feeds, plain(model)(feeds))


@pytest.mark.parametrize("ending", ["y = Neg(o)", "c = IsNaN(o); y = Cast<to=1>(c)"])
def test_infinity_in_a_request_reaches_the_padding(ending):
    """The padded values are 0 * inf, which is NaN. The real ones are inf, and so is the result."""
    nodes = f"p = Softmax(s); v = Mul(x, scale); o = MatMul(p, v); {ending}"
    model = Case("float[2,n] s, float[n,1] x, float[1] scale", nodes).model
    session = session_for(model, dims={"n": 4})
    assert Padded(model, poisoned=False).stage.program.trusting
    for scale in (np.inf, 2):
        feeds = {
            "s": np.ones((2, 3), "f"),
            "x": np.ones((3, 1), "f"),
            "scale": np.full(1, scale, "f"),
        }
        check_session(session, feeds, plain(model)(feeds))


def padded(model, **settings):
    return session_for(model, dims={"n": 8}, **settings)


HIDING = [
    "y = Relu(o)",
    "y = Erf(o)",
    "c = Greater(o, 0.0); y = Where(c, o, 0.0)",
    "c = IsNaN(o); y = Where(c, 0.0, o)",
    "d, s, z = DynamicQuantizeLinear(o); y = DequantizeLinear(d, s, z)",
]
# In each, a real x of 1 gives small numbers, and the padding's 0 gives one that is not finite.
_HUGE = "e = Sub(1.0, x); f = Mul(e, big); h = Mul(f, big); v = Mul(h, big)"
_WEIGHTS = "k = Transpose<perm=[0,1,3,2]>({}); t = MatMul(x, k); p = Softmax(t)"
OVERFLOWS = {
    "scores": f"{_HUGE}; g = Add(v, x); {_WEIGHTS.format('g')}; o = MatMul(p, x)",
    "values": f"{_HUGE}; {_WEIGHTS.format('x')}; m = MatMul(p, v); o = Add(m, x)",
    "fused": f"{_HUGE}; m = Attention(x, x, v); o = Add(m, x)",
}


@pytest.mark.parametrize("settings", [{}, {"padding": "strict"}, {"merge": True}], ids=str)
@pytest.mark.parametrize("ending", HIDING)
@pytest.mark.parametrize("cause", OVERFLOWS)
def test_single_precision_overflows_in_the_padding_alone(cause, ending, settings):
    model = Case("float[1,1,n,2] x, float big", f"{OVERFLOWS[cause]}; {ending}", 23).model
    session = padded(model, **settings)
    for big in (1, 1e14):
        feeds = {"x": np.ones((1, 1, 3, 2), "f"), "big": np.array(big, "f")}
        check_session(session, feeds, plain(model)(feeds))
        if big == 1:
            assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


def test_two_masks_overflow_in_a_row_of_the_padding():
    layer = (
        "k{0} = Transpose<perm=[0,2,1]>({1}); s{0} = MatMul({1}, k{0}); t{0} = Add(s{0}, hide); "
        "m{0} = Add(t{0}, hide); p{0} = Softmax(m{0}); a{0} = MatMul(p{0}, {1}); "
    )
    nodes = (
        "r = Unsqueeze(mask, [2]); c = Unsqueeze(mask, [1]); pair = And(r, c); "
        f"hide = Where(pair, 0.0, -3.4e38); {layer.format(1, 'x')}{layer.format(2, 'a1')}"
        "over = Greater(a2, 0.0); y = Where(over, a2, 0.0)"
    )
    model = Case("float[1,n,2] x, bool[1,n] mask", nodes).model
    feeds = {"x": np.ones((1, 3, 2), "f"), "mask": np.ones((1, 3), bool)}
    check_session(padded(model), feeds, {"y": feeds["x"]})


@pytest.mark.parametrize("merge", [False, True])
def test_a_row_that_the_model_masks_and_clears_raises_no_alarm(merge):
    """PyTorch exports attention like this, and a batch that is padded on the left has such rows."""
    nodes = (
        "k = Transpose<perm=[0,2,1]>(x); s = MatMul(x, k); m = Add(s, mask); p = Softmax(m); "
        "c = IsNaN(p); w = Where(c, 0.0, p); y = MatMul(w, x)"
    )
    model = Case("float[1,n,4] x, float[1,1,n] mask", nodes).model
    assert Padded(model, poisoned=False).stage.program.watched
    session = padded(model, merge=merge)
    feeds = {"x": np.ones((1, 3, 4), "f"), "mask": np.full((1, 1, 3), -np.inf, "f")}
    check_session(session, feeds, plain(model)(feeds))
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


@pytest.mark.parametrize("merge", [False, True])
def test_nor_does_a_row_of_the_padding_that_the_model_masks(merge):
    nodes = (
        "k = Transpose<perm=[0,2,1]>(x); s = MatMul(x, k); never = Log(0.0); "
        "m = Where(mask, s, never); p = Softmax(m); o = MatMul(p, x); y = Relu(o)"
    )
    model = Case("float[b,n,4] x, bool[b,1,n] mask", nodes).model
    session = session_for(model, dims={"b": 2, "n": 8}, merge=merge)
    feeds = {"x": np.ones((1, 3, 4), "f"), "mask": np.ones((1, 1, 3), bool)}
    check_session(session, feeds, plain(model)(feeds))
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


def test_only_the_last_result_before_a_nan_is_hidden_is_watched():
    def watched(ending):
        nodes = f"{OVERFLOWS['scores']}; {ending}"
        return Padded(Case("float[1,1,n,2] x, float big", nodes).model, False).stage.program.watched

    assert (len(watched("y = Relu(o)")), len(watched("y = Neg(o)"))) == (1, 0)
    assert not watched("d = Div(o, 1.4); r = Erf(d); a = Add(r, 1.0); y = Mul(o, a)")


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_an_alarm_in_a_shared_run_sends_only_its_own_request_to_the_cpu():
    model = Case(
        "float[b,1,n,2] x", f"{OVERFLOWS['values']}; y = Relu(o)".replace("big", "2.0")
    ).model
    session = session_for(model, dims={"b": 4, "n": 8}, merge=True)
    requests = [{"x": np.full((1, 1, 8, 2), value, "f")} for value in (1, 2, np.nan, 3)]
    for feeds, (y,) in zip(requests, session.run_many(None, requests), strict=True):
        assert_same(y, plain(model)(feeds)["y"])
    assert session.stats().cpu_runs == 1


SPECIAL = [
    ("ReduceMax(x, [2])", np.nan),
    ("ReduceMin(x, [2])", np.nan),
    ("GlobalMaxPool(x)", np.nan),
    ("ArgMax<axis=2>(x)", np.nan),
    ("y, s, z = DynamicQuantizeLinear(x)", np.nan),
    ('Resize<mode="linear">(x, , [1.0,1.0,1.5,1.0])', np.inf),
    ('Resize<mode="cubic">(x, , [1.0,1.0,2.0,2.0])', -np.inf),
    ("Attention<is_causal=1>(x, x, x)", -np.inf),
    ("RMSNormalization<axis=2>(x, x)", 1e20),
    ("LayerNormalization<axis=2>(x, x)", 1e20),
    ("GroupNormalization<num_groups=1>(x, [1.0], [0.0])", 3e38),
    ("MeanVarianceNormalization(x)", 1e20),
    ('f = Flatten(x); y = ai.onnx.ml.Normalizer<norm="L2">(f)', 1e20),
    (
        "f = Reshape(x, [1,2,-1]); w = ReduceMean<keepdims=0>(f, [0,1]); "
        "y = com.microsoft.SkipLayerNormalization(f, f, w)",
        1e20,
    ),
    ("t = Transpose<perm=[0,1,3,2]>(x); s = MatMul(x, t); y = Det(s)", np.inf),
    ('y, i = MaxPool<kernel_shape=[3,1], strides=[2,1], auto_pad="SAME_UPPER">(x)', -np.inf),
]


@pytest.mark.parametrize(("nodes", "value"), SPECIAL)
def test_nan_and_infinity_in_real_data_get_the_unpadded_answer(nodes, value):
    case = Case("float[1,1,n,2] x", nodes, 23)
    session, oracle = padded(case.model), plain(case.model)
    feeds = case.feeds({"n": 5}, np.random.default_rng(0))
    check_session(session, feeds, oracle(feeds))
    assert session.stats().cpu_runs == 0
    for place in range(10):
        odd = {"x": feeds["x"].copy()}
        odd["x"].flat[place] = value
        check_session(session, odd, oracle(odd))
    with pytest.raises(dynshape.UnsafePaddingError, match="NaN or infinity"):
        padded(case.model, padding="strict").run(None, odd)


READERS = [
    "GlobalMaxPool(t)",
    "MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(t)",
    'Resize<mode="linear">(t, , [1.0,1.0,1.5,1.0])',
]
# Each makes NaN or infinity where x holds this value, and finite numbers where it holds 0.5 to 1.
MAKERS = [
    ("t = Log(x)", 0),
    ("t = Sqrt(x)", -1),
    ("t = Div(x, x)", 0),
    ("e = Exp(x); t = Sub(e, e)", 100),
    ("never = Log(0.0); c = Less(x, 0.0); m = Where(c, never, x); t = Softmax<axis=1>(m)", -1),
    ("t = Softmax<axis=1>(x)", np.nan),
    ("t = Softmax<axis=1>(x)", -np.inf),
    ("t = Conv(x, float[1,1,1,1]{2}); u = Sub(t, t)", np.inf),
    ("t = Conv(x, float[1,1,1,1]{2}); u = Sub(t, t)", -3e38),
    ("s = Mul(x, x); t = Mul(s, x); u = Sub(t, t)", 1e14),
    ("s = Conv(x, float[1,1,1,1]{1e9}); t = Pow(s, 2.0); u = Sub(t, t)", 1e12),
    ("s = Mul(x, 1e9); t = LayerNormalization(s, float[2]{1,1})", 1e14),
]


def with_one(value, place):
    x = np.random.default_rng(0).uniform(0.5, 1, (1, 1, 5, 2)).astype("f")
    x.flat[place] = value
    return {"x": x}


@pytest.mark.parametrize("settings", [{}, {"merge": True}], ids=str)
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("maker", "value"), MAKERS)
def test_so_do_those_that_the_model_makes(maker, value, reader, settings):
    reader = reader.replace("(t", "(u") if "u = " in maker else reader
    model = Case("float[b,1,n,2] x", f"{maker}; y = {reader}").model
    session, oracle = session_for(model, dims={"b": 2, "n": 8}, **settings), plain(model)
    requests = [with_one(0.7, place) for place in range(3)]
    for feeds, (y,) in zip(requests, session.run_many(None, requests), strict=True):
        assert_same(y, oracle(feeds)["y"])
    assert session.stats().cpu_runs == 0, "the padding's own NaN raises no alarm"
    for place in range(10):
        check_session(session, with_one(value, place), oracle(with_one(value, place)))


SIZE = "s = Shape(c); n = Gather(s, 2); f = Cast<to=1>(n)"
# The same, of a tensor that is surely finite and small. Bounds on the way must not overlook them.
OVERLOOKED = [
    ("a = Relu(c); b = Add(a, 1.0); e = Add(b, 1e-9); d = Sub(e, 1.0); t = Div(a, d)", -1),
    ("w = ReduceMin(c); r = Sqrt(w); t = Conv(c, r)", -1),
    ("a = Sigmoid(x); i = Cast<to=7>(a); f = Cast<to=1>(i); t = Sqrt(f)", np.nan),
    (f"{SIZE}; g = Mul(f, 1e-30); d = Div(c, g); t = Sub(d, d)", 1e12),
    (f"{SIZE}; g = Mul(f, 1e38); h = Sub(g, g); big = Greater(c, 2.0); t = Where(big, h, c)", 3),
    ("a = Flatten<axis=3>(c); g = Gemm<alpha=inf>(a, float[2,1]{1,0}); t = Unsqueeze(g, [0,1])", 0),
]


@pytest.mark.parametrize(("maker", "value"), OVERLOOKED)
def test_and_those_that_a_bound_could_overlook(maker, value):
    nodes = f"c = Conv(x, float[1,1,1,1]{{1}}); {maker}; y = ReduceMax(t); z = GlobalMaxPool(t)"
    model = Case("float[1,1,n,2] x", nodes, outputs="y, z").model
    session, oracle = session_for(model, dims={"n": 16}), plain(model)
    for place in range(10):
        check_session(session, with_one(value, place), oracle(with_one(value, place)))
    assert session.stats().cpu_runs >= 5


@pytest.mark.parametrize(
    ("inputs", "nodes", "opset"),
    [
        *(("", f"a = {op}(c); b = Sub(1.0, a); t = Sqrt(b)", 18) for op in ("Tanh", "Sigmoid")),
        ("", "a = Softplus(c); t = Sqrt(a)", 18),
        ("", "t = Pad<pads=[0,0,0,0,0,0,1,0], value=nan>(c)", 10),
        (
            "",
            "t = LayerNormalization(c, float[2]{1,1})",
            18,
        ),  # An old kernel's variance may be < 0.
        (", float[n,3] m", "t = Attention(c, float[1,1,3,2], float[1,1,3,2], m)", 23),
    ],
)
def test_a_kernel_that_may_make_a_nan_of_ordinary_numbers_is_probed(inputs, nodes, opset):
    nodes = f"c = Conv(x, float[1,1,1,1]{{1}}); {nodes}; y = GlobalMaxPool(t)"
    assert Padded(
        Case(f"float[1,1,n,2] x{inputs}", nodes, opset).model, False
    ).stage.program.watched


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    ("nodes", "value"),
    [
        ("k = Reshape(w, [1,1,2,1]); y = ConvTranspose(x, k)", np.inf),
        ("y = ConvTranspose(x, float[1,1,2,1]{inf,1})", 1),
        ('y = Einsum<equation="abnk,k,abnk->ak">(x, float[2]{inf,1}, x)', 1),
        ('y = Einsum<equation="k,k,k,k,k,abnc->ak">(w, w, w, w, w, x)', 1e9),
    ],
)
def test_a_weight_that_would_make_nan_of_the_zeros_in_the_padding(nodes, value, merge):
    model = Case("float[b,1,n,2] x, float[2] w", nodes).model
    feeds = with_one(1, 0) | {"w": np.float32([value, 1])}
    session = session_for(model, dims={"b": 2, "n": 8}, merge=merge)
    check_session(session, feeds, plain(model)(feeds))


def test_a_large_weight_of_a_subgraph_that_is_inlined():
    table = np.ones(70_000, "f")
    table[7] = np.nan
    a, b = (f"g () => (float[?] t) {{ t = {op} }}" for op in ("Gather(table, i)", "Cast<to=1>(i)"))
    choice = f"If<then_branch={a}, else_branch={b}>(bool{{1}})"
    model = Case("int64[n] i", f"u = {choice}; y = ReduceMax(u)").model
    model.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(table, "table"))
    session = padded(model)
    for count, ids in enumerate([[1, 2, 3], [1, 7, 3]]):
        check_session(session, {"i": np.array(ids)}, plain(model)({"i": np.array(ids)}))
        assert session.stats().cpu_runs == count


@pytest.mark.parametrize("settings", [{}, {"merge": True}], ids=str)
@pytest.mark.parametrize("reader", [*READERS, "ReduceMax(t, [2])"])
def test_so_does_an_overflow_of_float16(reader, settings):
    nodes = "s = Mul(x, x); h = Cast<to=10>(s); c = Concat<axis=1>(h, h); w = Cast<to=1>(c)"
    model = Case("float[b,1,n,2] x", f"{nodes}; t = Sub(w, w); y = {reader}").model
    session, oracle = session_for(model, dims={"b": 2, "n": 8}, **settings), plain(model)
    for count, (value, place) in enumerate([(200, 0), *((300, place) for place in range(10))]):
        check_session(session, with_one(value, place), oracle(with_one(value, place)))
        assert session.stats().cpu_runs == count


@pytest.mark.parametrize(("tokens", "is_probed"), [(1, False), (4, True)])
def test_attention_on_one_token_pays_nothing_for_that(tokens, is_probed):
    model = Case("float16[1,1,n,2] x", "q = Mul(x, x); y = Attention(q, q, q)", 23).model
    own = Padded(model, poisoned=False)
    static = specialize(own.graph, own.stage.program, {"n": tokens})
    assert any(node.op_type == "ReduceMean" for node in static.graph.node) == is_probed


def test_so_does_a_large_weight():
    table = np.ones((70_000, 1), "f")
    table[7] = np.nan
    text = "g (int64[n] ids) => (y) { t = Gather(table, ids) y = ReduceMax<axes=[0]>(t) }"
    source = models.model(text, table=table)
    session = session_for(onnx.load_from_string(source), dims={"n": 16})
    for count, ids in enumerate([[1, 2, 3], *(np.roll([7, 1, 2, 3, 4], n) for n in range(5))]):
        feeds = {"ids": np.array(ids)}
        check_session(session, feeds, plain(onnx.load_from_string(source))(feeds))
        assert session.stats().cpu_runs == count


@pytest.mark.parametrize("reader", READERS)
def test_an_export_refuses_them(reader, tmp_path):
    model = Case("float[1,1,n,2] x", f"c = Conv(x, float[1,1,1,1]{{2}}); t = Log(c); y = {reader}")
    dynshape.export(model.model.SerializeToString(), tmp_path / "y.onnx", dims={"n": 8})
    exported, feeds = plain(onnx.load(tmp_path / "y.onnx")), with_one(0.7, 0)
    assert_same(exported(feeds)["y"], plain(model.model)(feeds)["y"])
    assert exported(with_one(-1, 9)) is exported(with_one(3e38, 9)) is None


@pytest.mark.parametrize("reader", READERS)
def test_a_subgraph_that_makes_them_is_not_padded(reader):
    a, b = (f"g () => (float[1,1,?,?] y) {{t = {op}(x) y = {reader}}}" for op in ("Sqrt", "Neg"))
    condition = "k = ReduceSum<keepdims=0>(x); c = Less(k, 99.0)"
    model = Case(
        "float[1,1,n,2] x", f"{condition}; z = If<then_branch={a}, else_branch={b}>(c)"
    ).model
    session, oracle = padded(model), plain(model)
    for place in range(10):
        feeds = with_one(-1, place)
        check_session(session, feeds, oracle(feeds))


@pytest.mark.parametrize(("keys", "value"), [("Log(z)", 0), ("Neg(z)", np.inf)])
def test_a_key_that_is_infinite_reaches_queries_in_other_tiles(keys, value):
    """Its score is -inf for the queries of its own tiles, and +inf for the first query."""
    nodes = (
        "s = Shape(x); n = Gather(s, 1); i = Range(0, n, 1); j = Unsqueeze(i, [1]); d = Sub(j, i); "
        f"far = Abs(d); ok = Less(far, 2); k = {keys}; t = Transpose<perm=[0,2,1]>(k); "
        "r = MatMul(x, t); b = Where(ok, 0.0, float{-inf}); m = Add(r, b); p = Softmax(m); "
        "y = MatMul(p, x)"
    )
    model = Case("float[1,n,1] x, float[1,n,1] z", nodes).model
    session, feeds = padded(model), {name: np.ones((1, 30, 1), "f") for name in "xz"}
    check_session(session, feeds, plain(model)(feeds))
    assert session.stats().cpu_runs == 0
    feeds["x"][0, 0], feeds["z"][0, 25] = -1, value
    check_session(session, feeds, plain(model)(feeds))


def test_ordinary_layers_need_no_probe():
    nodes = (
        "c = Conv(x, float[2,1,1,1]); p = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(c); "
        "h = Div(p, 6.0); s = Pow(h, 2.0); q = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(s); "
        'y = Resize<mode="linear">(q, , [1.0,1.0,1.5,1.0]); '
        "e = Pow(c, 2.0); v = ReduceMean(e, [1]); w = Add(v, 1e-5); r = Sqrt(w); t = Div(c, r); "
        "z, scale, zero = DynamicQuantizeLinear(t)"
    )
    stage = Padded(Case("float[1,1,n,2] x", nodes).model, poisoned=False).stage
    assert (stage.program.watched, stage.screened) == ((), ((), ("x",)))


def test_they_do_in_a_split_model_too():
    nodes = "t = MatMul(x, float[2,2]); m = ReduceMax(t, [0]); y = NonZero(x)"
    model = Case("float[n,2] x", nodes).model
    for place in range(10):
        feeds = {"x": np.ones((5, 2), "f")}
        feeds["x"].flat[place] = np.nan
        check_session(padded(model), feeds, plain(model)(feeds))


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Add(x, mask); y = ReduceMax(s, [3])",
        "y = Attention(x, x, x, mask)",
        's = Add(x, mask); y = Resize<mode="nearest">(s, , [1.0,1.0,1.5,1.5])',
    ],
)
def test_a_mask_may_hold_infinity(nodes):
    model = Case("float[1,1,n,n] x, float[n,n] mask", nodes, 23).model
    feeds = {"x": np.ones((1, 1, 3, 3), "f"), "mask": np.triu(np.full((3, 3), -np.inf, "f"), 1)}
    check_session(padded(model, padding="strict"), feeds, plain(model)(feeds))


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("repaired", ["ReduceMax(z, [1])", "Pad(z, [0,0,0,1], 1.0)"])
def test_a_division_by_a_negative_zero(repaired, merge):
    model = Case("float[1,n] x", f"z = Neg(x); m = {repaired}; y = Div(1.0, m)").model
    feeds = {"x": np.float32([[1, 0, 2]])}
    expected = plain(model)(feeds)
    assert -np.inf in expected["y"]
    check_session(padded(model, padding="strict", merge=merge), feeds, expected)


def test_an_export_for_any_provider_keeps_that_sign(tmp_path):
    model = Case("float[1,n] x", "z = Neg(x); m = Pad(z, [0,0,0,1], 1.0); y = Div(1.0, m)").model
    dynshape.export(model.SerializeToString(), tmp_path / "y.onnx", dims={"n": 8})
    feeds = {"x": np.float32([[1, 0, 2]])}
    assert plain(onnx.load(tmp_path / "y.onnx"))(feeds)["y"].tolist() == [[-1, -np.inf, -0.5, 1]]


def test_a_zero_factor_does_not_make_a_constant():
    model = Case("float[n] x, float f", "z = Mul(f, 0.0); y = Pad(x, [0,2], z)").model
    feeds = {"x": np.ones(2, "f"), "f": np.array(np.inf, "f")}
    check_session(session_for(model, dims={"n": 4}), feeds, plain(model)(feeds))


_COMPUTING = {
    **{
        op: f"{op}(x)" for op in ("Neg", "Sqrt", "Exp", "Erf", "Tanh", "Sigmoid", "Gelu", "Softmax")
    },
    "LogSoftmax": "LogSoftmax(x)",
    **{op: f"{op}(x, 2.0)" for op in ("Add", "Sub", "Mul", "Div", "Pow")},
    **{
        op: f"{op}(x, [-1])"
        for op in ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare")
    },
    **{op: f"com.microsoft.{op}(x)" for op in ("FastGelu", "QuickGelu")},
    **{op: f"{op}(x, float[37])" for op in ("LayerNormalization", "RMSNormalization", "MatMul")},
    "BiasGelu": "com.microsoft.BiasGelu(x, float[37])",
    "Attention": "Attention<q_num_heads=1, kv_num_heads=1>(x, x, x)",
}


KEEPING_NAN = {rule.op for rule in all_rules() if Trait.KEEPS_NAN in rule.traits}


@pytest.mark.parametrize("op", sorted(_COMPUTING.keys() & KEEPING_NAN))
def test_onnxruntime_keeps_nan_in_every_vector_lane(op):
    if op == "Erf" and VERSION < (1, 32):
        pytest.skip("this onnxruntime gives 1, so a lone Erf counts as hiding a NaN")
    x = np.ones((37, 1, 37), "f")
    x[range(37), 0, range(37)] = np.nan
    y = plain(Case("float[37,1,37] x", _COMPUTING[op], opset=23).model)({"x": x})["y"]
    assert np.isnan(y.reshape(37, -1)).any(axis=1).all()


HALVED = "s = Mul(x, x) h = Cast<to=10>(s) d = Concat<axis=1>(h, h) w = Cast<to=1>(d) t = Sub(w, w)"
LOOKED_UP = "i = Cast<to=7>(x) t = Gather(table, i)"


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    ("before", "inside", "entry"),
    [
        (
            HALVED.replace("t = Sub", "e = Sub"),
            "i = Cast<to=7>(x) f = Gather(table, i) t = Add(e, f)",
            1,
        ),
        ("", HALVED, 1),
        ("", LOOKED_UP, np.nan),
        ("", LOOKED_UP, 1),
    ],
)
def test_an_overflow_or_a_large_weight_in_a_subgraph(before, inside, entry):
    table = np.ones(70_000, "f")
    table[300] = entry
    a = f"a () => (float[1,?,?,?] y) {{ {inside} y = ReduceMax<axes=[2,3]>(t) }}"
    alike = "Neg(u)" if inside == LOOKED_UP else "Concat<axis=1>(u, u)"
    b = f"b () => (float[1,?,?,?] v) {{ u = ReduceSum(x) v = {alike} }}"
    text = f"""g (float[1,1,n,2] x) => (z) {{ {before} k = ReduceSum<keepdims=0>(x)
        c = Less(k, most) z = If<then_branch={a}, else_branch={b}>(c) }}"""
    model = onnx.load_from_string(models.model(text, table=table, most=np.array(1e6, "f")))
    session, oracle = session_for(model, dims={"n": 8}), plain(model)
    for place in range(10):
        check_session(session, with_one(300, place), oracle(with_one(300, place)))
    session.run(None, {"x": np.ones((1, 1, 3, 2), "f")})
    stats = session.stats()
    assert (stats.compiles, stats.cpu_runs) == (1, 0 if (inside, entry) == (LOOKED_UP, 1) else 10)


CUBED = "s = Mul(h, x) u = Mul(s, x) t = Sub(u, u) m = ReduceMax<axes=[2,3]>(t) k = Add(h, m)"
STEP = "float[1,1,1,1] h"
REPEATING = {
    "counted": f"z = Loop(three, yes, start) <body = b (int64 i, bool go, {STEP}) => (go, k)",
    "open": f"z = Loop(three, yes, start) <body = b (int64 i, bool go, {STEP}) => (more, k)",
    "scan": "r = Transpose<perm=[2,0,1,3]>(x) z = Scan(start, r) <num_scan_inputs=1, "
    f"body = b ({STEP}, float[1,1,2] row) => (k)",
}


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("kind", REPEATING)
def test_an_overflow_in_any_step_of_a_loop_is_reported(kind, tmp_path):
    more = "q = ReduceSum<keepdims=0>(k) more = Less(q, most)" if kind == "open" else ""
    text = f"""g (float[1,1,n,2] x) => (z) {{ {REPEATING[kind]} {{ {CUBED} {more} }}> }}"""
    constants = {"start": np.full((1, 1, 1, 1), 1e12, "f"), "most": np.array(3e38, "f")}
    constants |= {"three": np.array(3), "yes": np.array(True)}
    model = onnx.load_from_string(models.model(text, 17, **constants))
    session, oracle = session_for(model, dims={"n": 8}), plain(model)
    for count, (value, place) in enumerate([(1, 0), *((1e14, place) for place in range(10))]):
        check_session(session, with_one(value, place), oracle(with_one(value, place)))
        assert (session.stats().compiles, session.stats().cpu_runs) == (1, count)
    if kind != "open":  # No graph for every provider can hold that one.
        dynshape.export(model.SerializeToString(), tmp_path / "z.onnx", dims={"n": 8})
        exported = plain(onnx.load(tmp_path / "z.onnx"))
        assert_same(exported(with_one(1, 0))["z"], oracle(with_one(1, 0))["z"])
        assert exported(with_one(1e14, 9)) is None


@pytest.mark.parametrize(
    ("nodes", "value"),
    [
        ("m = ReduceMean(h); w = Sqrt(m); c = Conv(h, w); t = Neg(c)", -99),
        ("t = HardSigmoid<alpha=inf>(h)", 0),
        ("r = Relu(h); s = Sum(r, 1e-9, 1.0, -1.0); t = Div(r, s)", 0),
        ("e = Slice(h, [0], [0], [3]); m = ReduceMax(e, [3]); t = Mul(m, h)", 0),
        (
            "a = Mul(h, 9.0); b = Tanh(a); c = Mul(b, 3e38); q, s, z = DynamicQuantizeLinear(c); "
            "r = Relu(b); t = Mul(s, r)",
            -1,
        ),
        ("t = SimplifiedLayerNormalization<epsilon=-0.6>(h, float[2])", 0),
        ("m = Div(0.0, h); t = Attention(h, float[1,1,2,2], float[1,1,2,2], m)", 0),
    ],
)
def test_a_nan_that_a_bound_might_overlook(nodes, value):
    """The product has the host check `x`, so only the bounds decide whether `t` is probed."""
    nodes = f"h = MatMul(x, float[2,2]{{1,0,0,1}}); {nodes}; y = ReduceMax(t); u = ReduceMin(t)"
    model = Case("float[1,1,n,2] x", nodes, 23, outputs="y,u").model
    session, oracle = padded(model), plain(model)
    for place in range(10):
        check_session(session, with_one(value, place), oracle(with_one(value, place)))
    assert session.stats().cpu_runs == 10


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    "nodes",
    [
        "z = Neg(x); m = Pad(z, [0,0,0,0,0,1])",
        "m = Pad(x, [0,0,0,0,0,1], -0.0)",
        "a = Abs(x); z = Mul(a, -0.0); r = Clip(z, -0.0, 1.0); "
        "m = MaxPool<kernel_shape=[2], pads=[0,1]>(r)",
    ],
)
def test_a_border_of_zeros_keeps_its_sign(nodes, merge):
    model = Case("float[1,1,n] x", f"{nodes}; y = Div(1.0, m)").model
    feeds = {"x": np.ones((1, 1, 5), "f")}
    check_session(padded(model, padding="strict", merge=merge), feeds, plain(model)(feeds))


@pytest.mark.parametrize(
    ("kind", "value"), [("uint8", 0), ("float", -np.inf), ("float", np.finfo("f").min)]
)
@pytest.mark.parametrize("form", ["", ', strides=[2], auto_pad="SAME_UPPER"'])
def test_the_index_of_a_window_that_holds_only_the_lowest_value(kind, value, form):
    case = Case(f"{kind}[1,2,n] x", f"y, i = MaxPool<kernel_shape=[3]{form}>(x)")
    feeds = case.feeds({"n": 5}, np.random.default_rng(0))
    feeds["x"][:] = value
    check_session(padded(case.model), feeds, plain(case.model)(feeds))


def test_the_sum_of_a_window_overflows_as_in_the_kernel():
    model = Case("float[1,1,n] x", "AveragePool<kernel_shape=[3], pads=[1,1]>(x)").model
    feeds = {"x": np.full((1, 1, 5), 3e38, "f")}
    check_session(padded(model), feeds, plain(model)(feeds))


def test_an_infinite_rate_at_the_last_step_of_linear_attention():
    nodes = "y, s = com.microsoft.LinearAttention<q_num_heads=1, kv_num_heads=1>(x, x, x, , d, r)"
    case = Case("float[1,n,2] x, float[1,n,1] d, float[1,n,1] r", nodes)
    if VERSION < (1, 32):
        pytest.skip("this onnxruntime lacks the operator")
    feeds = case.feeds({"n": 5}, np.random.default_rng(0))
    feeds["r"][0, -1] = np.inf
    check_session(padded(case.model), feeds, plain(case.model)(feeds))


def test_a_loop_that_nothing_reads_needs_no_check():
    nodes = """y = Loop(two, bool{1}, x) <body = l (int64 i, bool go, float[n,2] v) => (on, w) {
        on = Identity(go)  w = Neg(v)
        idle = Scan(v, f) <num_scan_inputs = 1, body = s (float[n,2] u, float e) => (t) {
            m = ReduceMax(u, [0])  t = Max(m, x) }> }>"""
    case = Case("float[n,2] x, float[2] f, int64 two", nodes, values={"two": (2, 2)}, outputs="y")
    session = session_for(case.model, dims={"n": 8})
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    check_session(session, feeds, plain(case.model)(feeds))
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)
