"""A float16 value overflows where it does in onnxruntime, whatever repairs come between."""

import numpy as np
import onnx
import pytest

import dynshape
from tests.rules.cases import Case
from tests.rules.harness import agree, check_session, plain, session_for

BETWEEN = [
    "u = Concat<axis=1>(t, x)",
    "u = Slice(t, [-1], [-100], [1], [-1])",
    'u = Pad<mode="edge">(t, [0,1,0,0,1,0])',
    "u = ReduceMax(t, [1])",
    "u = ReduceMean(t, [1])",
    "u = Gather<axis=1>(t, [-1])",
    "u = Tile(t, [1,2,1])",
    "i = Identity(t); u = Concat<axis=1>(i, x)",
    "c = Cast<to=1>(t); u = Concat<axis=1>(c, c)",
    "k = Gather<axis=1>(x, [0]); u = Concat<axis=1>(t, k)",
    "u, v = Split<axis=2,num_outputs=2>(t); z = Shape(v)",
    "g = com.microsoft.Gelu(t); u = Concat<axis=1>(g, x)",
    "v, w = Split<axis=2,num_outputs=2>(t); u = Transpose<perm=[0,2,1]>(w); z = Log(v)",
    "u = Relu(t)",
    "v, w = Split<axis=2,num_outputs=2>(t); u = Abs(w); i = Identity(w); z = Log(v)",
    "v, w = Split<axis=2,num_outputs=2>(t); i = Identity(w); u = Cast<to=1>(i); z = Log(v)",
    "u, k, v = com.microsoft.MultiHeadAttention<num_heads=1>(x, x, t); y2 = Log(v); z = Log(k)",
]
# onnxruntime runs two neighbours that have float16 kernels in float16.
OVERFLOWING = [
    "c = Concat<axis=1>(t, x); u = Transpose(c)",
    "u = Concat<axis=1>(t, x); z = Shape(u)",
    "k = Gather<axis=1>(x, [0]); u = Concat<axis=1>(k, t)",
    "s = SequenceConstruct(t, x); u = SequenceAt(s, 0)",
    # It runs these by their definitions.
    "r = Relu(t); u = Transpose<perm=[0,2,1]>(r)",
    "g = Gather<axis=1>(t, [-1]); u = CenterCropPad<axes=[2]>(g, [1])",
    "u = Softplus(x)",
    "u = ReduceLogSumExp(t, [1])",
]


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("between", BETWEEN + OVERFLOWING)
def test_a_square_above_the_largest_half(between, merge):
    case = Case(
        "float16[b,n,2] x", f"t = Mul(x, x); {between}; y = Log(u)", values={"x": (260, 400)}
    )
    requests = [case.feeds({"b": 1, "n": n}, np.random.default_rng(n)) for n in (3, 5)]
    session = session_for(case.model, dims={"b": 2, "n": 16}, merge=merge, padding="strict")
    for feeds, results in zip(requests, session.run_many(None, requests), strict=True):
        expected = plain(case.model)(feeds)
        assert np.isinf(expected["y"]).any() == (between in OVERFLOWING)
        assert agree(dict(zip(expected, results, strict=True)), expected)


@pytest.mark.parametrize("providers", [None, ["CPUExecutionProvider"]])
@pytest.mark.parametrize("between", [BETWEEN[0], "u = ReduceL2(t, [1])", *OVERFLOWING[-2:]])
def test_in_an_export(between, providers, tmp_path):
    case = Case("float16[1,n,2] x", f"t = Mul(x, x); {between}; y = Log(u)")
    path, feeds = tmp_path / "out.onnx", {"x": np.full((1, 3, 2), 300, np.float16)}
    dynshape.export(case.model.SerializeToString(), path, dims={"n": 8}, providers=providers)
    assert agree(plain(onnx.load(path))(feeds), plain(case.model)(feeds))


@pytest.mark.parametrize(
    "reader",
    ["i = IsInf(t); y = Cast<to=7>(i)", "y = QuantizeLinear(t, float16{29392}, uint8{0})"],
)
def test_a_node_that_makes_no_float16_reads_the_rounded_value(reader):
    case = Case("float16[n,2] x", f"t = Mul(x, x); {reader}", 21, values={"x": (260, 400)})
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    check_session(session_for(case.model, dims={"n": 8}), feeds, plain(case.model)(feeds))


def test_in_a_subgraph():
    body = "t = Mul(x, x) u = Concat<axis=1>(t, x) l = Log(u) o = ReduceMean(l)"
    nodes = (
        f"s = ReduceMin(x); c = Less(s, s); y = If(c) <else_branch = a () => (float16[1,1] o) "
        f"{{ {body} }}, then_branch = b () => (float16[1,1] e) {{ e = Neg(s) }}>"
    )
    case = Case("float16[1,n] x", nodes, values={"x": (260, 400)})
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    (y,) = session_for(case.model, dims={"n": 8}, padding="strict").run(None, feeds)
    assert np.isfinite(y).all()
    assert agree({"y": y}, plain(case.model)(feeds))


@pytest.mark.parametrize("then", ["Identity(t)", "Abs(t)", "LogSoftmax(t)"])
@pytest.mark.parametrize("condition", ["Identity(flag)", "Greater(length, [2])"])
def test_an_if_that_is_gone_still_rounds(condition, then):
    nodes = (
        f"t = Mul(x, x); length = Shape<end=1>(x); c = {condition}; u = If(c) <then_branch = "
        f"a () => (p) {{ p = {then} }}, else_branch = b () => (o) {{ o = Identity(t) }}>; "
        "y = Log(u)"
    )
    values = {"x": (260, 400), "flag": (1, 1)}
    case = Case("float16[n,2] x, bool flag", nodes, values=values, outputs="y")
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    expected = plain(case.model)(feeds)
    assert not np.isfinite(expected["y"]).any()
    check_session(session_for(case.model, dims={"n": 8}, padding="strict"), feeds, expected)


def test_between_the_stages_of_a_split_model():
    nodes = "t = MatMul(x, float16[2,2]{23552, 0, 0, 23552}); k = TopK(t, at); y = Log(k)"
    case = Case("float16[n,2] x, int64[1] at", nodes.replace("k =", "k, i ="), outputs="y")
    feeds = {"x": np.full((3, 2), 300, np.float16), "at": np.array([1])}
    (y,) = session_for(case.model, dims={"n": 8}).run(None, feeds)
    assert np.isfinite(y).all()
    assert agree({"y": y}, plain(case.model)(feeds))


def test_a_node_that_runs_by_its_definition_on_the_host():
    nodes = "u = Unique(f); h = Cast<to=10>(u); y = Relu(h); z = MatMul(f, float[2,2])"
    case = Case("float[n,2] f", nodes)
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    check_session(session_for(case.model, dims={"n": 8}), feeds, plain(case.model)(feeds))


_DIVIDED = (
    "p = Pow(d, float16{16384}); v = ReduceMean<axes=[-1]>(p); e = Add(v, float16{14336}); "
    "q = Sqrt(e); r = Div(d, q); k = Mul(r, float16[4]); y = Add(k, float16[4])"
)


@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(
    "start", ["m = ReduceMean<axes=[-1]>(x); d = Sub(x, m)", "d = Identity(x)"]
)
def test_a_norm_is_not_fused_with_the_cast_before_it(start, opset, in_branch):
    nodes = f"{start}; {_DIVIDED}"
    if in_branch:
        nodes = (
            "c = Less(f, 100.0); z = If(c) <then_branch = a () => (y) "
            f"{{ {nodes.replace(';', '')} }}, "
            "else_branch = b () => (o) { o = Neg(x) }>"
        )
    case = Case("float16[n,4] x, float[1] f", nodes, opset)
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    check_session(session_for(case.model, dims={"n": 4}), feeds, plain(case.model, False)(feeds))


@pytest.mark.parametrize("dtype", ["float", "int64"])
@pytest.mark.parametrize("cast", ["h = Cast<to=10>(x)", "a = Abs(x); h = CastLike(a, float16{0})"])
@pytest.mark.parametrize(
    "readers",
    [
        "y = Sin(h)",
        "y = Sin(h); z = Transpose(h)",
        "y = Sin(h); z = Cast<to=1>(h)",
        "c = Cast<to=1>(h); y = Sin(c)",
        "c = Concat<axis=0>(h, h); y = Sin(c)",
    ],
)
def test_a_cast_to_float16_rounds_where_it_does_in_onnxruntime(dtype, cast, readers):
    case = Case(f"{dtype}[n,4] x", f"{cast}; {readers}", values={"x": (3000, 4000)})
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    check_session(session_for(case.model, dims={"n": 4}), feeds, plain(case.model)(feeds))


def test_a_model_that_keeps_float32_at_its_ends_can_be_exported(tmp_path):
    nodes = "h = Cast<to=10>(x); c = Conv<pads=[1,1]>(h, float16[2,2,3]); y = Cast<to=1>(c)"
    case, path = Case("float[1,2,n] x", nodes), tmp_path / "out.onnx"
    dynshape.export(case.model.SerializeToString(), path, dims={"n": 8})
    feeds = case.feeds({"n": 5}, np.random.default_rng(0))
    assert agree(plain(onnx.load(path))(feeds), plain(case.model)(feeds), 1e-6)


@pytest.mark.parametrize(
    "casts",
    [
        "f = Cast<to=1>(t); h = Cast<to=10>(f); u = Cast<to=1>(h)",
        "f = Cast<to=1>(t); u = Cast<to=10>(f); z = Cast<to=1>(u)",
        "f = Cast<to=11>(t); u = Cast<to=10>(f); z = Transpose(u)",
        "u = Cast<to=11>(t); z = Transpose(t)",
        "c = Concat<axis=1>(t, t); u = Cast<to=1>(c); z = Cast<to=1>(t)",
        "h = CastLike(t, x); u = CastLike(h, x); z = Transpose(u)",
        "f = Cast<to=1>(t); u = Cast<to=10>(f); z = Identity(u); g = Greater(t, x)",
        "c = Concat<axis=1>(t, t); d = Dropout(c); u = Cast<to=1>(d)",
    ],
)
def test_a_chain_of_casts_overflows_where_it_does_in_onnxruntime(casts):
    case = Case("float16[n,2] x", f"t = Mul(x, x); {casts}; y = Sqrt(u)", values={"x": (260, 400)})
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    check_session(session_for(case.model, dims={"n": 4}), feeds, plain(case.model)(feeds))


@pytest.mark.parametrize("beside", ["", "; z = Sqrt(h)"])
@pytest.mark.parametrize("kind", ["float", "double"])
def test_a_cast_to_bool_sees_an_underflow_where_it_does_in_onnxruntime(kind, beside):
    nodes = f"h = Cast<to=10>(x); y = Cast<to=9>(h){beside}"
    case = Case(f"{kind}[n,2] x", nodes, values={"x": (1e-10, 1e-9)})
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    check_session(session_for(case.model, dims={"n": 4}), feeds, plain(case.model)(feeds))


@pytest.mark.parametrize(("to", "value"), [(3, 0.9999), (9, 1e-10)])
def test_a_shape_keeps_a_rounding_between_casts(to, value):
    case = Case("float[n,2] x", f"h = Cast<to=10>(x); y = Cast<to={to}>(h); s = Shape(h)")
    feeds = {"x": np.full((3, 2), value, np.float32)}
    check_session(session_for(case.model, dims={"n": 4}), feeds, plain(case.model)(feeds))
