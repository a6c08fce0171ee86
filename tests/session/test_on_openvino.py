"""Forms that OpenVINO gets wrong, and that a repaired graph must therefore avoid."""

import warnings

import numpy as np
import onnxruntime as ort
import pytest

import dynshape
from dynshape._runtime.providers import installation
from tests.models import check, floats, model, plain
from tests.rules.test_hazards import load
from tests.runtime.kit import OPENVINO, TOLERANCE, need
from tests.session.test_grouped_attention import chat, layer

pytestmark = pytest.mark.filterwarnings("ignore:.*nodes of the bucket:dynshape.DynshapeWarning")


def check_on_openvino(source, feeds):
    session = dynshape.InferenceSession(source, None, [need(OPENVINO)], dims={"n": 8})
    check(session, plain(source), feeds, TOLERANCE[OPENVINO])
    assert not session.stats().cpu_runs


def test_an_input_that_only_lends_its_shape():
    source = model(
        "g (float[n] like, float[n] x) => (y) "
        "{ s = Shape(like) e = Exp(x) spread = Expand(e, s) y = ReduceSum(spread) }"
    )
    check_on_openvino(source, {"like": floats(3, seed=1) + 5, "x": floats(3)})


def test_an_input_that_is_also_an_output():
    source = model("g (float[n] x) => (x, y) { y = ReduceMean(x) }")
    check_on_openvino(source, {"x": floats(3)})


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("op", ["ArgMin", "ArgMax"])
def test_large_integers_are_not_rounded(op, dtype):
    source = model(f"g ({dtype}[n] x) => (y) {{ y = {op}(x) }}")
    check_on_openvino(source, {"x": 2**25 + np.array([1, 0, 2], dtype)})


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("node", ["ReduceMin(x)", "Less(x, other)", "Equal(x, other)"])
def test_integers_that_only_the_bucket_would_round(node, dtype):
    source = model(f"g ({dtype}[n] x, {dtype}[n] other) => (y) {{ y = {node} }}")
    session = dynshape.InferenceSession(source, None, [need(OPENVINO)], dims={"n": 64}, check=False)
    for start, cpu_runs in ((2**23, 0), (2**25, 1)):
        x = start + np.array([1, 2, 3, 5, 7], dtype)
        check(session, plain(source), {"x": x, "other": x + 1})
        assert session.stats().cpu_runs == cpu_runs


def test_a_check_for_nan_in_a_branch():
    source = model(
        "g (float[1, 1, n, 2] x) => (z) <float most = {99}> {"
        "total = ReduceSum<keepdims = 0>(x) c = Less(total, most) z = If<"
        "then_branch = a () => (float[?, ?, ?, ?] k) "
        "{ q = Mul(x, x) u = MaxPool<kernel_shape = [2, 1]>(q) k = ReduceSum(u) },"
        "else_branch = b () => (float[?, ?, ?, ?] v) { v = ReduceSum(x) }>(c) }"
    )
    check_on_openvino(source, {"x": floats(1, 1, 5, 2)})


def test_a_mean_of_integers_of_both_signs():
    source = model("g (int64[n] x) => (y) { y = ReduceMean(x) }")
    check_on_openvino(source, {"x": np.array([-7, 20, 2])})


def test_a_loop_that_reads_the_graph_around_it():
    if not installation.plugin_devices(need(OPENVINO)):
        pytest.skip("the built-in provider cannot compile it unpadded either")
    source = model(
        "g (float[n, 2] x) => (last, each) <float[2] start = {1, 2}, int64 zero = {0}> {"
        """ shape = Shape(x) n = Gather(shape, zero)
        last, each = Loop(n, "", start) <body = step (int64 i, bool go, float[2] old)
            => (bool on, float[2] new, float[2] row)
            { on = Identity(go) row = Gather(x, i) new = Add(old, row) }> }"""
    )
    check_on_openvino(source, {"x": floats(5, 2)})


def test_a_quantised_convolution():
    source = model(
        "g (uint8[1, 2, n] x) => (y) <float step = {0.05}, float fine = {0.01}, uint8 zero = {4}> {"
        "d = DequantizeLinear(x, step, zero) k = DequantizeLinear(w, fine) "
        "c = Conv<pads = [1, 1]>(d, k) q = QuantizeLinear(c, step, zero) "
        "y = DequantizeLinear(q, step, zero) }",
        w=np.random.default_rng(0).integers(0, 40, (2, 2, 3), np.int8),
    )
    check_on_openvino(source, {"x": np.arange(10, dtype=np.uint8).reshape(1, 2, 5)})


@pytest.mark.parametrize("n", [2, 5])
def test_an_input_that_only_one_branch_reads(n):
    def branch(name):
        steps = " ".join(f"{name}{i + 1} = MatMul({name}{i}, w)" for i in range(3))
        return f"{name} () => (float[2] {name}3) {{ {steps} }}"

    source = model(
        "g (float[2] a0, float[2] b0, float[n] x) => (y) <int64 three = {3}> { "
        "n = Size(x) short = Less(n, three) total = ReduceSum(x) "
        f"z = If(short) <then_branch = {branch('a')}, else_branch = {branch('b')}> "
        "y = Add(z, total) }",
        w=np.eye(2, dtype=np.float32),
    )
    session = dynshape.InferenceSession(source, None, [need(OPENVINO)], dims={"n": "exact"})
    feeds = {"a0": np.float32([1, 2]), "b0": np.float32([4, 8]), "x": floats(n)}
    check(session, plain(source), feeds, TOLERANCE[OPENVINO])


def test_the_watch_for_nan_after_attention_compiles():
    proto, dims = load("composite__quantized_masked_encoder")
    source, ids = proto.SerializeToString(), np.array([[1, 5, 2]])
    session = dynshape.InferenceSession(source, None, [need(OPENVINO)], dims=dims, check=False)
    check(session, plain(source), {"input_ids": ids, "attention_mask": ids * 0 + 1}, 0.05)
    assert not session.stats().cpu_runs


def test_the_watch_for_nan_beside_a_node_that_is_left_to_the_cpu():
    source = model(
        "g (float[1, 2, n, 4] x) => (y) <float zero = {0}> { k = Transpose<perm = [0, 1, 3, 2]>(x) "
        "s = MatMul(x, k) p = Softmax(s) e = IsNaN(p) w = Where(e, zero, p) y = MatMul(w, x) }"
    )
    check_on_openvino(source, {"x": floats(1, 2, 5, 4)})


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    ("between", "n"),
    [("m = ReduceMean(s)", 20), ("m, places = TopK<axis = 0>(s, k)", 5)],
    ids=["tiles", "split"],
)
def test_float16_does_not_overflow_between_stages(between, n):
    source = model(
        f"g (float16[n, 2] x, int64[1] k) => (y) {{ s = MatMul(x, w) {between} y = Sqrt(m) }}",
        w=300 * np.eye(2, dtype=np.float16),
    )
    session = dynshape.InferenceSession(source, None, [need(OPENVINO)], dims={"n": 8}, check=False)
    feeds = {"x": np.full((n, 2), 300, np.float16), "k": np.array([2])}
    check(session, plain(source), feeds, TOLERANCE[OPENVINO])
    assert not session.stats().cpu_runs


def test_an_export_fails_if_a_size_would_overflow_32_bits(tmp_path):
    source = model(
        "g (float[m,n] x) => (float[m,n] y) { s = Shape(x) p = ReduceProd(s) j = Mul(p, up) "
        "k = Div(j, down) f = Cast<to=1>(k) y = Mul(x, f) }",
        up=np.array(16777259),
        down=np.array(16777216),
    )
    provider, path, feeds = need(OPENVINO), tmp_path / "out.onnx", {"x": floats(3, 100)}
    dynshape.export(source, path, dims={"m": 512, "n": 512})
    check(plain(path), plain(source), feeds)
    with pytest.raises(Exception, match="needs_64_bits"):
        ort.InferenceSession(path, None, [provider], enable_fallback=0).run(None, feeds)


def test_a_recurrent_layer_with_quantised_weights():
    source = model(
        "g (float[n, 1, 8] x) => (y) <float step = {0.004}, uint8 zero = {128}> "
        "{ w = DequantizeLinear(a, step, zero) r = DequantizeLinear(b, step, zero) "
        'y = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r) }',
        a=np.random.default_rng(0).integers(0, 255, (2, 16, 8), np.uint8),
        b=np.random.default_rng(1).integers(0, 255, (2, 16, 4), np.uint8),
    )
    check_on_openvino(source, {"x": floats(5, 1, 8)})


@pytest.mark.parametrize(("mixed", "size"), [("Identity(m)", 16), ("BitwiseXor(m, r)", 7)])
def test_a_hash_of_positions_does_not_overflow_32_bits(mixed, size, tmp_path):
    source = model(
        "g (float[n] x) => (float[n] y) { s = Size(x) r = Range(zero, s, one) m = Mul(r, prime) "
        f"h = {mixed} i = Mod(h, s) y = Gather(x, i) }}",
        18,
        zero=np.array(0),
        one=np.array(1),
        prime=np.array(2654435761),
    )
    provider, path, feeds = need(OPENVINO), tmp_path / "out.onnx", {"x": floats(7)}
    with warnings.catch_warnings(action="ignore", category=dynshape.DynshapeWarning):
        session = dynshape.InferenceSession(source, None, [provider], dims={"n": 16}, check=False)
        check(session, plain(source), feeds, TOLERANCE[OPENVINO])
    assert [bucket.sizes for bucket in session.stats().buckets] == [{"n": size}]
    with pytest.raises(Exception, match=r"needs_64_bits|what a device would round"):
        dynshape.export(source, path, dims={"n": 16})
        ort.InferenceSession(path, None, [provider], enable_fallback=0).run(None, feeds)


def test_an_export_that_computes_in_doubles_loads(tmp_path):
    source = model(
        'g (float[1,1,2,n] x) => (y) { y = Resize<mode="linear">(x, "", scales) }',
        scales=np.float32([1, 1, 1, 1.3]),
    )
    provider, path = need(OPENVINO), tmp_path / "out.onnx"
    dynshape.export(source, path, dims={"n": 1024})
    exported = ort.InferenceSession(path, None, [provider], enable_fallback=0)
    check(exported, plain(source), {"x": floats(1, 1, 2, 971)}, TOLERANCE[OPENVINO])


def test_an_export_that_has_a_size_as_a_scalar_and_as_a_vector_loads(tmp_path):
    provider, path = need(OPENVINO), tmp_path / "out.onnx"
    dynshape.export(layer().model.SerializeToString(), path, dims={"batch": 2, "seq": 8, "past": 8})
    chat(layer(), ort.InferenceSession(path, None, [provider], enable_fallback=0).run, (5, 1))


def test_an_axis_whose_positions_are_not_exact_in_single_precision():
    source = model("g (uint8[n] x, int64[1] i) => (y) { y = Gather(x, i) }")
    x = np.full(2**24 + 1, 2, np.uint8)
    x[-1] = 1
    keywords = {"dims": {"n": 2**24 + 8}, "check": False}
    session = dynshape.InferenceSession(source, None, [need(OPENVINO)], **keywords)
    check(session, plain(source), {"x": x, "i": np.array([2**24])})
    assert not session.stats().cpu_runs


def test_pooled_indices_that_are_not_exact_in_single_precision():
    source = model(
        "g (float[1, 1, h, w] x) => (y, z) "
        "{ a = Neg(x) y, z = MaxPool<kernel_shape = [1, 1], strides = [1, 5000]>(a) }"
    )
    keywords = {"dims": {"h": 4200, "w": 4099}, "check": False}
    session = dynshape.InferenceSession(source, None, [need(OPENVINO)], **keywords)
    check(session, plain(source), {"x": np.ones((1, 1, 4200, 3), np.float32)})
    assert not session.stats().cpu_runs
