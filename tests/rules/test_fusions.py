"""A session answers as onnxruntime does with its optimiser or without, never in a third way."""

import re

import numpy as np
import onnx
import pytest

import dynshape
from dynshape._model.traverse import all_nodes
from dynshape._runtime import VERSION
from tests.rules.cases import Case
from tests.rules.harness import agree, check_session, plain, session_for


def serve(case, model=None, **sizes):
    """Returns the session, and the settings of the optimiser whose answer it gave."""
    model = model or case.model
    session = session_for(model, dims=dict.fromkeys(sizes, 8))
    feeds = case.feeds(sizes, np.random.default_rng(0))
    names = [output.name for output in model.graph.output]
    got = dict(zip(names, session.run(None, feeds), strict=True))
    matches = {on for on in (True, False) if agree(got, plain(model, on)(feeds))}
    assert matches
    return session, matches


def rounded(x, y, scale, zero="uint8{128}"):
    step = f"{scale}, {zero}"
    return f"{y}q = QuantizeLinear({x}, {step}); {y} = DequantizeLinear({y}q, {step})"


def norm(centred="Sub(x, m)", power=2.0, quotient="Div(d, q)"):
    before = f"m = ReduceMean(x, [-1]); d = {centred}; p = Pow(d, {power}); v = ReduceMean(p, [-1])"
    return f"{before}; e = Add(v, 0.1); q = Sqrt(e); t = {quotient}", (
        "k = Mul(u, float[6]); y = Add(k, float[6])"
    )


WEIGHTS = "float[2,2,1]{0.31, 0.43, -50.0, 0.0}"
POOL = "kernel_shape=[3], strides=[2], ceil_mode=1, count_include_pad=1"
# The optimiser fuses the nodes that make `t` with those that read `u`, if the two are one.
PATTERNS = {
    "two quantisers": (rounded("x", "t", 0.5), rounded("u", "y", 0.02)),
    "float weights": (
        f"{rounded('x', 'd', 0.05)}; t = Conv(d, {WEIGHTS})",
        rounded("u", "y", 0.01),
    ),
    "float weights and a norm": (
        f"{rounded('x', 'd', 0.05)}; c = Conv(d, {WEIGHTS}); t = Mul(c, float[2,1]{{2.0, 1.0}})",
        rounded("u", "y", 0.01),
    ),
    "a pool": (f"{rounded('x', 'd', 0.05)}; t = AveragePool<{POOL}>(d)", rounded("u", "y", 0.03)),
    "an inverse": (
        "a = Cast<to=7>(x); b = Mul(a, a); c = Add(b, 2); t = Div(1, c)",
        "h = Mul(c, 7); y = Mul(u, h)",
    ),
    "a fourth power": norm(power=4.0),
    "an RMS norm of the fourth power": (
        "p = Pow(x, 4.0); v = ReduceMean(p, [-1]); e = Add(v, 0.1); q = Sqrt(e); t = Div(x, q)",
        "y = Mul(u, float[6])",
    ),
    "zeros around a pool": ("t = Pad(x, [0,0,2,0,0,2])", "y = MaxPool<kernel_shape=[3]>(u)"),
    "a negated norm": norm(centred="Sub(m, x)"),
    "an inverted norm": norm(quotient="Div(q, d)"),
    "a norm of two axes": (
        "r = Tanh(x); t = Add(x, r)",
        "y = LayerNormalization<axis=1>(u, float[6], float[6])",
    ),
    "a mean that drops its axis": (
        "r = Slice(x, [0], [1], [1]); o = Slice(r, [0], [1], [0]); a = Expand(o, [6,1,1]); "
        "b = Squeeze(a, [1]); c = Mul(b, float[6,1]); p = Pow(c, 2.0); "
        "v = ReduceMean<keepdims=0>(p, [-1]); e = Add(v, 0.1); q = Sqrt(e); t = Div(c, q)",
        "y = Mul(u, float[6])",
    ),
    "a dequantised bias": (
        f"{rounded('x', 'd', 0.5)}; w = DequantizeLinear(int8[6,2], 0.5, int8{{0}}); "
        "t = MatMul(d, w)",
        "b = DequantizeLinear(int32[2]{3,-4}, 0.1, int32{0}); y = Add(u, b)",
    ),
    "no zero point": (
        "q = Cast<to=3>(x); t = DequantizeLinear(q, 0.5)",
        "r = Transpose<perm=[0,2,1]>(u); y = Tanh(r)",
    ),
    "a negative scale": ("t = Relu(x)", "y = QuantizeLinear(u, -0.01, uint8{0})"),
    "a tiny scale": (
        "m = Mul(x, 1e-7); t = Clip(m, 0.0, 1e-7)",
        "y = QuantizeLinear(u, 1e-9, uint8{100})",
    ),
    "a transposed matrix and a vector": (
        "m = MatMul(x, float[6,2]); t = Transpose<perm=[0,2,1]>(m)",
        "y = MatMul(u, float[2])",
    ),
    "a huge divisor": (
        "e = Exp(x); h = Mul(e, float[6]{1e30,2e30,1e30,1e30,1e30,1e30}); t = Div(h, 1e30)",
        "r = Transpose<perm=[0,2,1]>(u); y = MatMul(u, r)",
    ),
    "a scale that adds an axis": (
        "q, a, zero = DynamicQuantizeLinear(x); m = MatMulInteger(q, int8[6,2], zero); "
        "t = Cast<to=1>(m)",
        "k = Mul(a, float[2,1,1,2]); y = Mul(u, k)",
    ),
    "an idle Transpose": (
        "r = Reshape(x, [-1,6]); t = Transpose<perm=[0,1]>(r)",
        "y = Gemm(u, float[6,6])",
    ),
    "a batch norm of other channels": (
        "r = Reshape(x, [-1,6]); m = MatMul(r, float[6,2]); t = Reshape(m, [-1,2,2])",
        "y = BatchNormalization(u, float[2], float[2], float[2], [1.0,2.0])",
    ),
    "scales in another order": (
        "r = Unsqueeze(x, [1]); t = Conv(r, float[16,1,1,1])",
        'y = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", '
        'nearest_mode="floor", axes=[0,1,3,2]>(u, "", [1.0,1.0,2.0,3.0])',
    ),
}
if VERSION < (1, 24):  # It refuses a scale that has fewer axes than the norm.
    del PATTERNS["a norm of two axes"]
# Each blocks a fusion in the model, and is gone from the static graph.
BLOCKS = {
    "a Reshape": "s = Shape(t); u = Reshape(t, s)",
    "an Expand": "s = Shape(t); u = Expand(t, s)",
    "a Slice": "s = Shape<end=1>(t); u = Slice(t, [0], s, [0])",
    "a Shape": "z = Shape(t); u = Identity(t)",
    "a branch": "s = Shape<start=1, end=2>(x); two = Equal(s, [2]); u = If(two) <"
    "then_branch = a () => (same) { same = Identity(t) }, "
    "else_branch = b () => (other) { other = Neg(t) }>",
}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_fusion_that_the_model_blocks(pattern, block):
    before, after = PATTERNS[pattern]
    case = Case("float[n,2,6] x", f"{before}; {BLOCKS[block]}; {after}")
    session, matches = serve(case, n=3)
    assert False in matches
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


@pytest.mark.parametrize("idle", ["Mul(t, one)", "Mul(one, t)", "Div(t, one)"])
@pytest.mark.parametrize("pattern", ["a huge divisor", "an inverse"])
def test_a_factor_that_only_the_static_graph_knows_to_be_1(pattern, idle):
    before, after = PATTERNS[pattern]
    one = "s = Shape(x); size = Gather(s, 0); whole = Div(size, size); one = CastLike(whole, t)"
    assert False in serve(Case("float[n,2,6] x", f"{before}; {one}; u = {idle}; {after}"), n=3)[1]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_pattern_is_one_that_the_optimiser_gets_wrong(pattern):
    before, after = PATTERNS[pattern]
    case = Case("float[3,2,6] x", f"{before}; u = Identity(t); {after}")
    feeds = case.feeds({}, np.random.default_rng(0))
    if agree(plain(case.model)(feeds), plain(case.model, optimized=False)(feeds)):
        pytest.skip("this onnxruntime does not make the fusion")
    assert len(serve(case)[1]) == 1


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("blocked", ["d", "k"])
def test_a_norm_of_data_far_from_0_stays_apart_on_older_releases(blocked, block):
    nodes = "; ".join(norm()).replace("t = ", "r = ").replace("(u", "(r")
    made = re.search(rf"{blocked} = ([^;]*);", nodes)
    rest = nodes[made.end() :].replace(f"({blocked},", "(u,")
    nodes = f"{nodes[: made.start()]} t = {made[1]}; {BLOCKS[block]}; {rest}"
    session, _ = serve(Case("float[n,2,6] x", nodes, values={"x": (300, 301)}), n=3)
    assert session.stats().cpu_runs == 0


@pytest.mark.parametrize("block", BLOCKS)
def test_a_clipped_input_loads_on_older_releases(block):
    nodes = f"t = Clip(x, -9.0, 9.0); {BLOCKS[block]}; y = QuantizeLinear(u, 0.05, uint8{{128}})"
    assert serve(Case("float[n,2,6] x", nodes), n=3)[1] == {True, False}


INTEGERS = "w = DequantizeLinear{}(int8[{}], {}); "
KERNELS = {
    "a float bias": INTEGERS.format("", "2,2,1", 0.5) + "t = Conv({}, w, [0.1,0.12])",
    "scales along the inputs": INTEGERS.format("<axis=1>", "2,2,1", [0.1, 0.5]) + "t = Conv({}, w)",
    "a product and a bias": INTEGERS.format("", "6,3", 0.5)
    + "m = MatMul({}, w); t = Add(m, [0.1,0.12,0.1])",
    "a softmax": "t = Softmax({})",
}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_an_integer_kernel_that_the_model_blocks(kernel, block):
    after = f"{rounded('x', 'd', 0.5)}; {KERNELS[kernel].format('d')}; {BLOCKS[block]}"
    assert True in serve(Case("float[n,2,6] x", f"{after}; {rounded('u', 'y', 0.06)}"), n=3)[1]
    before = f"{rounded('x', 't', 0.5)}; {BLOCKS[block]}; "
    before += KERNELS[kernel].replace("t =", "c =").format("u")
    serve(Case("float[n,2,6] x", f"{before}; {rounded('c', 'y', 0.06)}"), n=3)


def test_an_integer_kernel_of_the_model_stays_behind_a_repair():
    layer = INTEGERS.format("", "2,2,3", 0.5) + "t = Conv<pads=[1,1]>(d, w, [0.1,0.12])"
    nodes = f"e = Exp(x); {rounded('e', 'd', 0.5)}; {layer}; {rounded('t', 'y', 0.06)}"
    assert True in serve(Case("float[1,2,n] x", nodes), n=5)[1]


BLOCKED_WEIGHTS = "{0} = DequantizeLinear<axis=0, block_size=16>(int8[16,16], float[1,16])"


@pytest.mark.parametrize(
    "case",
    [
        Case("float[n,16] x", f"{BLOCKED_WEIGHTS.format('w')}; y = MatMul(x, w)", 21),
        *(
            Case("float[n,2,6] x", "; u = Identity(t); ".join(PATTERNS[name]))
            for name in ("two quantisers", "float weights")
        ),
    ],
    ids=str,
)
def test_the_fusions_of_the_model_itself_stay(case):
    """They are how a quantised model gets its speed."""
    assert True in serve(case, n=3)[1]


def test_one_new_fusion_keeps_all_apart():
    """The first is the model's own. To make only that one, or both, could give a third answer."""
    nodes = (
        f"{BLOCKED_WEIGHTS.format('w')}; t = MatMul(x, w); {BLOCKED_WEIGHTS.format('v')}; "
        "s = Shape<start=1>(t); f = Concat<axis=0>(s, s); k = Reshape(v, f); y = MatMul(t, k)"
    )
    assert False in serve(Case("float[n,16] x", nodes, 21), n=3)[1]


def test_scales_that_are_also_inputs_are_no_constants():
    case = Case("float[n,2,6] x", "; u = Identity(t); ".join(PATTERNS["two quantisers"]))
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for tensor in model.graph.initializer:
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, [])
        )
    assert serve(case, model, n=3)[1] == {True, False}


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("on_cpu", [False, True])
def test_weights_outside_a_branch_that_an_input_picks(on_cpu):
    nodes = (
        f"{BLOCKED_WEIGHTS.format('w')}; y = If(flag) <then_branch = a () => (t) "
        "{ t = MatMul(x, w) }, else_branch = b () => (e) "
        "{ g = Concat<axis=0>(x, x) e = MatMul(g, w) }>; most = ArgMax(z)"
    )
    values = {"z": lambda rng, shape, sizes: np.full(shape, np.nan if on_cpu else 0)}
    session, matches = serve(
        Case("float[n,16] x, bool flag, float[n] z", nodes, 21, values=values), n=3
    )
    assert False in matches
    assert session.stats().cpu_runs == on_cpu


def test_an_export_has_the_barriers_too(tmp_path):
    before, after = PATTERNS["two quantisers"]
    case = Case("float[n,2,6] x", f"{before}; {BLOCKS['a Reshape']}; {after}")
    dynshape.export(case.model.SerializeToString(), tmp_path / "out.onnx", dims={"n": 8})
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    assert agree(plain(onnx.load(tmp_path / "out.onnx"))(feeds), plain(case.model, False)(feeds))


@pytest.mark.parametrize(
    ("reader", "outputs"),
    [
        ("", "y, c"),
        ("", "y, r"),
        ("; z = Shape(r)", "y, z"),
        ("; z = Neg(r)", "y"),
        ("; z = Identity(r)", "y, z"),
        ("; z = QuantizeLinear(r, 0.01, uint8{128})", "y, z"),
    ],
)
@pytest.mark.parametrize("between", ["Relu", "Identity"])
def test_other_readers_of_a_layer_with_float_weights(reader, outputs, between):
    layer = f"{rounded('x', 'd', 0.05)}; c = Conv(d, {WEIGHTS}); r = {between}(c)"
    nodes = f"{layer}; {rounded('r', 'y', 0.01)}{reader}"
    serve(Case("float[1,2,n] x", nodes, outputs=outputs), n=5)


@pytest.mark.parametrize(
    ("ends", "n"),
    [
        ("last, -1, -1", 4),
        ("-2, last, 1", 4),
        ("n, 0, -1", 4),
        ("0, less, 1", 5),
        ("3, -1, -1", 4),
        ("minus, 0, 1", 3),
    ],
)
def test_a_gather_by_a_range_is_padded_and_never_becomes_a_slice(ends, n):
    sizes = "s = Shape(x); n = Gather(s, 0); last = Sub(n, 1); less = Sub(n, 3); minus = Neg(n)"
    case = Case("float[n] x", f"{sizes}; r = Range({ends}); y = Gather(float[9], r)")
    session, matches = serve(case, n=n)
    assert False in matches
    assert session.stats().cpu_runs == 0


@pytest.mark.parametrize("opset", [11, 18])
def test_nor_does_one_whose_range_the_data_decides(opset):
    case = Case("float[n] x, int64 last", "r = Range(last, -1, -1); y = Gather(x, r)", opset)
    feeds = {"x": np.arange(5, dtype="f"), "last": np.array(3)}
    check_session(session_for(case.model), feeds, {"y": np.float32([3, 2, 1, 0])})


def test_a_transposed_dequantised_tensor_that_a_subgraph_reads():
    """Without a barrier, onnxruntime aborts the process on the static graph."""
    nodes = (
        f"{rounded('x', 'd', 0.05)}; s = Shape(d); e = Expand(d, s); "
        "t = Transpose<perm=[0,2,1]>(e); c = Less(f, 100.0); "
        "y = If(c) <then_branch = a () => (m) { m = ReduceMean(t, [0]) }, "
        "else_branch = b () => (o) { o = ReduceSum(t, [0]) }>"
    )
    serve(Case("float[n,2,6] x, float[1] f", nodes), n=3)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("kernel", ["a softmax", "a float bias"])
def test_a_kernel_that_the_model_blocks_within_a_signed_pair(kernel, block):
    pair = f"t = QuantizeLinear(x, 0.5, int8{{0}}); {BLOCKS[block]}; "
    pair += "d = DequantizeLinear(u, 0.5, int8{0}); "
    after = "r = QuantizeLinear(c, 0.002, int8{0}); y = DequantizeLinear(r, 0.002, int8{0})"
    nodes = pair + KERNELS[kernel].replace("t =", "c =").format("d")
    serve(Case("float[n,2,6] x", f"{nodes}; {after}"), n=3)


@pytest.mark.parametrize("dtype", ["int32", "int16", "int8"])
@pytest.mark.parametrize("reader", ["y = Identity(d)", "y = Identity(d); z = Abs(d)"])
def test_a_dequantiser_with_no_zero_point_keeps_its_negative_values(dtype, reader):
    nodes = f"r = Reshape(x, [1, -1, 1]); d = DequantizeLinear(r, 0.5); {reader}"
    model = Case(f"{dtype}[a,b] x", nodes, opset=21).model
    feeds = {"x": np.arange(-3, 3, dtype=dtype).reshape(2, 3)}
    check_session(session_for(model, dims={"a": 4, "b": 4}), feeds, plain(model, False)(feeds), "")


def signed(x, y, scale):
    return rounded(x, y, scale, "int8{0}")


# Without VNNI, the x86 kernel of uint8 by int8 saturates on such weights.
LARGE_WEIGHTS = f"w = DequantizeLinear(int8[2,2,3]{{{'127,' * 12}}}, 0.01, int8{{0}})"


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize(
    "around",
    [
        "y = Neg(r)",
        "s = Shape(d); y = Reshape(r, s)",
        "s = Shape(r); y = Reshape(r, s)",
        "y = Sub(r, d)",
        f"{signed('x', 'again', 0.02)}; y = Sub(r, again)",
        f"{rounded('x', 'again', 0.02, 'zero')}; y = Sub(r, again)",
    ],
)
def test_int8_values_become_unsigned_where_they_do_in_the_model(around, is_exported, tmp_path):
    layer = f"zero = Constant<value=int8 {{0}}>(); {rounded('x', 'd', 0.02, 'zero')}; "
    layer += f"{LARGE_WEIGHTS}; c = Conv<pads=[1,1]>(d, w)"
    case = Case("float[1,2,n] x", f"{layer}; {signed('c', 'r', 0.11)}; {around}")
    if not is_exported:
        assert True in serve(case, n=5)[1]
        return
    dynshape.export(case.model.SerializeToString(), tmp_path / "out.onnx", dims={"n": 8})
    feeds = case.feeds({"n": 5}, np.random.default_rng(0))
    assert agree(plain(onnx.load(tmp_path / "out.onnx"))(feeds), plain(case.model)(feeds))


def test_an_int8_layer_keeps_its_kernel_if_a_repair_reads_it_twice():
    layer = f"{signed('x', 'd', 0.02)}; {LARGE_WEIGHTS}; c = Conv(d, w); {signed('c', 'r', 0.11)}"
    norm = "y = InstanceNormalization(r, float[2], float[2])"
    assert True in serve(Case("float[1,2,n] x", f"{layer}; {norm}"), n=7)[1]


def test_zeros_around_a_pool_along_a_padded_axis():
    serve(Case("float[4,2,n] x", "; u = Identity(t); ".join(PATTERNS["zeros around a pool"])), n=5)


SATURATING = f"{rounded('x', 'd', 0.02)}; {LARGE_WEIGHTS}; c = Conv<pads=[1,1]>(d, w); "
SATURATING += rounded("c", "r", 0.11)
MATRIX = f"k = DequantizeLinear(int8[2,2]{{{'127,' * 4}}}, 0.01, int8{{0}})"
DISPLACING = {
    "a softmax": f"s = Softmax(r); {rounded('s', 'y', 0.00393, 'uint8{0}')}",
    "a pool whose last window overhangs": "p = AveragePool<kernel_shape=[2], strides=[2], "
    f"ceil_mode=1, count_include_pad=1>(r); {rounded('p', 'y', 0.0713)}",
    "a product and a bias": f"t = Transpose<perm=[0,2,1]>(r); {rounded('t', 'u', 0.11)}; "
    f"{MATRIX}; m = MatMul(u, k); y = Add(m, float[2])",
    "a product along the padding": "t = Transpose<perm=[0,2,1]>(x); "
    f"{rounded('t', 'u', 0.1, 'int8{110}')}; z = Neg(u); y = MatMul(r, u)",
    "a softmax in another stage": "u = Unique(r); v = ReduceMax(u); e = Div(x, v); "
    f"{rounded('e', 'f', 0.01)}; g = Conv(f, w); {rounded('g', 'h', 0.05)}; s = Softmax(h); "
    + rounded("s", "y", 0.00393, "uint8{0}"),
}


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("kernel", DISPLACING)
def test_one_displaced_kernel_leaves_all_in_floats(kernel):
    case = Case("float[1,2,n] x", f"{SATURATING}; {DISPLACING[kernel]}; also = Neg(r)")
    assert False in serve(case, n=7)[1]


@pytest.mark.parametrize(("scale", "is_exact"), [(0.02 * 0.01, True), (0.05, False)])
def test_a_layer_of_uint8_keeps_its_kernel_if_that_is_exact(scale, is_exact, tmp_path):
    weights = f"w = DequantizeLinear(uint8[2,2,3]{{{'255,' * 12}}}, 0.01, uint8{{128}})"
    bias = f"b = DequantizeLinear(int32[2]{{9, -9}}, {scale}, int32{{0}})"
    layer = f"{rounded('x', 'd', 0.02)}; {weights}; {bias}; c = Conv<pads=[1,1]>(d, w, b)"
    case = Case("float[1,2,n] x", f"{layer}; {rounded('c', 'r', 0.11)}; {DISPLACING['a softmax']}")
    assert False in serve(case, n=7)[1]
    session_for(case.model, dims={"n": 8}, dump_dir=tmp_path).warmup()
    nodes = onnx.load(next(tmp_path.glob("*/graph.onnx"))).graph.node
    (conv,) = (node for node in nodes if node.op_type == "Conv")
    assert conv.input[0].endswith("~apart") != is_exact


def test_kernels_stay_if_no_repair_displaces_one():
    case = Case("float[n,2,7] x", f"{SATURATING}; {DISPLACING['a softmax']}")
    assert True in serve(case, n=3)[1]


@pytest.mark.parametrize("opset", [12, 18])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_barrier_for_small_integers(dtype, opset):
    nodes = "p = Pad(x, [0,0,1,0,0,1]); y = MaxPool<kernel_shape=[2]>(p)"
    assert serve(Case(f"{dtype}[1,1,n] x", nodes, opset), n=3)[0].stats().cpu_runs == 0


CONDITIONS = {"an input": "Identity(flag)", "a size": "Equal(two, [2])"}


def branched(nodes, result, into, condition):
    """Both branches of an If hold these nodes."""
    sides = (f"{side}_branch = {side} () => ({result}) {{ {nodes} }}" for side in ("then", "else"))
    test = f"two = Shape<start=1, end=2>(x); go = {CONDITIONS[condition]}"
    return f"{test}; {into} = If(go) <{', '.join(sides)}>"


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("inside", ["the input", "the result", "all"])
@pytest.mark.parametrize("kernel", ["scales along the inputs", "a softmax"])
def test_a_kernel_in_a_branch_stays_only_if_its_quantisers_are_there_too(kernel, inside, condition):
    before, layer = rounded("x", "d", 0.5), KERNELS[kernel].format("d")
    if inside == "the input":
        nodes = f"{branched(f'{before}; {layer}', 't', 'u', condition)}; {rounded('u', 'y', 0.06)}"
    elif inside == "the result":
        nodes = f"{before}; " + branched(f"{layer}; {rounded('t', 'r', 0.06)}", "r", "y", condition)
    else:
        nodes = branched(f"{before}; {layer}; {rounded('t', 'r', 0.06)}", "r", "y", condition)
    assert True in serve(Case("float[n,2,6] x, bool flag", nodes, outputs="y"), n=3)[1]


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("kernel", ["a softmax", "a pool whose last window overhangs"])
def test_a_kernel_that_is_displaced_in_a_branch(kernel, condition):
    nodes = branched(f"{SATURATING}; {DISPLACING[kernel]}", "y", "out", condition)
    _, matches = serve(Case("float[1,2,n] x, bool flag", nodes), n=7)
    assert False in matches or VERSION < (1, 32)  # An older release may give its other answer.


@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("zero", ["zero", "int8{0}"])
def test_int8_values_of_a_branch_stay_signed_if_their_zero_point_lies_outside(zero, condition):
    layer = f"zero = Constant<value=int8 {{0}}>(); {rounded('x', 'd', 0.02, zero)}; "
    layer += f"{LARGE_WEIGHTS}; c = Conv<pads=[1,1]>(d, w); {rounded('c', 'r', 0.11, zero)}"
    nodes = branched(f"{layer}; y = Neg(r)", "y", "out", condition)
    assert True in serve(Case("float[1,2,n] x, bool flag", nodes, outputs="out"), n=7)[1]


def looped(nodes, result):
    """A loop of two steps over `x`, whose body reads it as `item`."""
    return (
        "out = Loop(2, bool{1}, x) <body = steps (int64 i, bool on, float[n,2,6] item) => "
        f"(still, {result}) {{ still = Identity(on); {nodes} }}>"
    )


@pytest.mark.parametrize("shape", ["", "; s = Shape(d)"])
@pytest.mark.parametrize("in_loop", [False, True])
@pytest.mark.parametrize("zero", ["Constant<value=int8 {0}>()", "Cast<to=3>(0)"])
def test_int8_values_whose_zero_point_is_the_result_of_a_node(zero, in_loop, shape):
    layer = f"zero = {zero}; {rounded('item', 'd', 0.02, 'zero')}; {LARGE_WEIGHTS}; "
    layer += f"c = Conv<pads=[1,1]>(d, w); {rounded('c', 'r', 0.11, 'zero')}{shape}; "
    layer += "y = Reshape(r, s)" if shape else "y = Neg(r)"
    nodes = looped(layer, "y") if in_loop else f"item = Abs(x); {layer}"
    session, matches = serve(Case("float[n,2,6] x", nodes), n=3)
    assert True in matches
    assert session.stats().cpu_runs == 0


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_kernel_in_a_subgraph_of_another_stage():
    inner = SATURATING.replace("(x,", "(item,") + "; u = Unique(x); v = ReduceMax(u); e = Div(r, v)"
    after = re.sub(r"\b([dwcr]q?)\b", r"\g<1>2", SATURATING.replace("(x,", "(out,"))
    case = Case("float[n,2,6] x", f"{looped(inner, 'e')}; {after}", values={"x": (0.5, 1.5)})
    assert False in serve(case, n=3)[1]


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_node_of_a_branch_may_have_the_name_of_one_outside():
    nodes = branched("t = Concat<axis=0>(x, x); e = MatMul(t, float[2,2])", "e", "u", "an input")
    case = Case("float[n,2] x, bool flag", f"{nodes}; z = ArgMax(u)")
    for node in all_nodes(case.model.graph.node):
        node.name = {"t": "same", "z": "same"}.get(node.output[0], "")
    feeds = {"x": np.full((3, 2), np.nan, np.float32), "flag": np.array(True)}
    check_session(session_for(case.model, dims={"n": 8}), feeds, plain(case.model)(feeds))


@pytest.mark.parametrize(
    ("inputs", "zero", "end"),
    [
        ("float[1,2,n] x", "uint8{128}", "y = Neg(r)"),
        ("float[n,2,6] x", "int8{0}", "s = Shape(d); y = Reshape(r, s)"),
    ],
    ids=["a repair", "a Shape"],
)
def test_two_quantisers_stay_apart_if_their_readers_change(inputs, zero, end):
    def layer(x, y):
        return f"{y}c = Conv<pads=[1,1]>({x}, w); {rounded(f'{y}c', y, 0.11, zero)}"

    nodes = f"{LARGE_WEIGHTS}; {rounded('x', 'a', 0.02, zero)}; {layer('a', 'b')}; "
    nodes += f"{rounded('b', 'd', 0.047, zero)}; {layer('d', 'r')}; {end}"
    assert False in serve(Case(inputs, nodes, values={"x": (0.2, 0.9)}), n=3)[1]


def test_a_block_that_keeps_a_relu_from_costing_a_product_its_kernel():
    weights = f"DequantizeLinear(int8[6,6]{{{'127,' * 36}}}, 0.002, int8{{0}})"
    nodes = f"w = {weights}; {rounded('x', 'd', 0.02)}; t = MatMul(d, w); {BLOCKS['a Reshape']}; "
    nodes += f"r = Relu(u); {rounded('r', 'e', 0.013)}; v = {weights}; y = MatMul(e, v)"
    assert False in serve(Case("float[n,2,6] x", nodes, values={"x": (0.2, 1)}), n=3)[1]


def test_a_block_that_makes_the_int8_input_of_a_layer_unsigned():
    nodes = f"{LARGE_WEIGHTS}; {signed('x', 't', 0.02)}; {BLOCKS['a Reshape']}; "
    nodes += f"c = Conv<pads=[1,1]>(u, w); {signed('c', 'r', 0.11)}; h = Abs(r); "
    nodes += f"{signed('h', 'e', 0.05)}; k = Conv<pads=[1,1]>(e, w); {signed('k', 'y', 0.3)}"
    assert False in serve(Case("float[1,2,n] x", nodes, values={"x": (0.2, 1)}), n=3)[1]


def test_an_int8_layer_keeps_its_kernel_if_a_repair_reads_it_through_an_equal_pair():
    nodes = f"{LARGE_WEIGHTS}; {signed('x', 'd', 0.02)}; c = Conv<pads=[1,1]>(d, w); "
    nodes += f"{signed('c', 'r', 0.11)}; {signed('r', 'e', 0.11)}; "
    case = Case("float[1,2,n] x", nodes + "y = InstanceNormalization(e, float[2], float[2])")
    assert True in serve(case, n=7)[1]


def test_of_two_equal_pairs_only_the_second_becomes_unsigned():
    nodes = f"{LARGE_WEIGHTS}; {signed('x', 'd', 0.02)}; c = Conv<pads=[1,1]>(d, w); "
    nodes += f"{signed('c', 'r', 0.11)}; s = Shape(rq); u = Reshape(r, s); "
    nodes += f"{signed('u', 'e', 0.11)}; k = Conv<pads=[1,1]>(e, w); {signed('k', 'y', 0.3)}"
    assert True in serve(Case("float[n,2,6] x", nodes, values={"x": (0.2, 1)}), n=3)[1]


def test_an_if_on_a_constant_leaves_all_layers_in_floats():
    layer = f"k = Conv<pads=[1,1]>(r, w); {rounded('k', 'p', 0.3)}"
    nodes = f"{SATURATING}; go = Less(1.0, 2.0); y = If(go) <then_branch = a () => (p) "
    nodes += f"{{ {layer} }}, else_branch = b () => (o) {{ o = Neg(r) }}>"
    assert False in serve(Case("float[n,2,6] x", nodes, values={"x": (0.2, 1)}), n=3)[1]
