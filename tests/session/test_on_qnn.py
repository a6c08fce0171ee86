"""Whole models, with their repairs, in QNN's emulator."""

import json
import warnings

import numpy as np
import pytest

import dynshape
from tests.models import check, decoder, floats, model, plain
from tests.rules.cases import Case
from tests.runtime.kit import NO_CPU, QNN, TOLERANCE, need, options
from tests.session.test_field_cases import step
from tests.tools.test_export import plain_on

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")


def on_qnn(source, dims):
    return dynshape.InferenceSession(source, options(NO_CPU), [need(QNN)], dims=dims, check=False)


def test_a_decoder_with_a_cache():
    session = on_qnn(decoder(), {"batch": 2, "past": 8, "seq": 4})
    for past, new in [(0, 3), (5, 1), (8, 4)]:
        check(session, plain(decoder()), step(past, new), TOLERANCE[QNN])
    assert session.stats().compiles == 1


def test_quantised_convolutions():
    layers = "".join(
        f"q{n} = QuantizeLinear(x{n}, step, zero) d{n} = DequantizeLinear(q{n}, step, zero) "
        f"k{n} = DequantizeLinear(w, fine) x{n + 1} = Conv<pads = [1, 1, 1, 1]>(d{n}, k{n}) "
        for n in range(2)
    )
    source = model(
        "g (float[1, 2, h, v] x0) => (float[1, 2, h, v] y) "
        "<float step = {0.05}, float fine = {0.01}, uint8 zero = {100}> "
        f"{{ {layers} q = QuantizeLinear(x2, step, zero) y = DequantizeLinear(q, step, zero) }}",
        w=np.random.default_rng(0).integers(-20, 40, (2, 2, 3, 3), np.int8),
    )
    session = on_qnn(source, {"h": 8, "v": 8})
    for shape in [(8, 8), (3, 5), (7, 1)]:
        check(session, plain(source), {"x0": floats(1, 2, *shape)}, tolerance=0.11)  # Two steps.
    assert session.stats().compiles == 1


def test_a_strided_same_convolution_after_another_node():
    source = model(
        "g (float[1, 1, h, w] x) => (y) "
        '{ r = Relu(x) y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(r, k) }',
        k=(1, 1, 3, 3),
    )
    session = on_qnn(source, {"h": 16, "w": 16})
    for shape in [(13, 14), (16, 16), (2, 15)]:
        check(session, plain(source), {"x": floats(1, 1, *shape)}, TOLERANCE[QNN])
    assert session.stats().compiles == 1


@pytest.mark.parametrize(("taps", "ceil_mode"), [(2, 1), (2, 0), (4, 0)])
def test_the_last_column_of_a_max_pool(taps, ceil_mode):
    form = f"kernel_shape = {[taps] * 2}, strides = [2, 2], pads = {[1] * 4}, {ceil_mode = }"
    source = model(f"g (float[1, 1, h, w] x) => (y) {{ y = MaxPool<{form}>(x) }}")
    session = on_qnn(source, {"h": 8, "w": 8})
    for shape in [(8, 8), (7, 7), (3, 8)]:
        check(session, plain(source), {"x": floats(1, 1, *shape) - 5}, TOLERANCE[QNN])
    assert session.stats().compiles == 1


def test_norms_of_large_and_small_values():
    source = model(
        "g (float[1, 2, n] x) => (a, b, c, d) <float[1] one = {1}> {"
        "a = LayerNormalization<epsilon = 1e-12>(x, one) b = RMSNormalization(x, one) "
        "c = InstanceNormalization(x, w, w) d = GroupNormalization<num_groups = 1>(x, w, w) }",
        opset=23,
        w=(2,),
    )
    session = on_qnn(source, {"n": 16})
    for factor in (1e-3, 1, 1000, 10000):
        check(session, plain(source), {"x": floats(1, 2, 12) * factor}, TOLERANCE[QNN])
    assert session.stats().compiles == 1


def test_the_norm_of_a_flat_signal_in_tiles():
    source = model("g (float[1, 2, n] x) => (y) { y = InstanceNormalization(x, w, w) }", w=(2,))
    feeds = {"x": np.full((1, 2, 40), 1024, np.float32)}
    (y,) = on_qnn(source, {"n": 16}).run(None, feeds)
    bias = plain(source).run(None, {"x": 0 * feeds["x"]})[0]
    np.testing.assert_allclose(y, bias, atol=TOLERANCE[QNN])


@pytest.mark.parametrize(
    ("nodes", "merge"),
    [
        ("y = ReduceSum(a, last)", False),
        ("c = Conv(x, k)  s = Sigmoid(c)  y = Conv<pads = [0, 0, 0, 0, 0, 1]>(s, k)", False),
        ("y = Where(kept, a, x)", True),
    ],
)
def test_a_batch_of_volumes(nodes, merge):
    """QNN's Where reads past a condition of rank 5 whose first axis is 1, and may crash."""
    source = model(
        f"g (float[b, 3, 2, 2, n] x) => (y) {{ a = Sigmoid(x)  {nodes} }}",
        last=np.array([4]),
        k=(3, 3, 1, 1, 2),
        kept=np.array([True, False, True]).reshape(1, 3, 1, 1, 1),
    )
    keywords = {"dims": {"b": 2, "n": 8}, "merge": merge, "check": False}
    session = dynshape.InferenceSession(source, options(NO_CPU), [need(QNN)], **keywords)
    check(session, plain(source), {"x": floats(2, 3, 2, 2, 3)}, TOLERANCE[QNN])


@pytest.mark.parametrize(
    ("keys", "product"),
    [
        (["b", 1], "MatMul(u, k)"),
        ([1, 4], "MatMul(u, k)"),
        ([4], "MatMul(u, k)"),
        ([4], 'Einsum<equation = "bhwc,hkc->bhwk">(u, k)'),
    ],
)
def test_keys_that_heads_or_rows_share(keys, product):
    """QNN is right for 13 queries, but for 32 it reads past the keys, and may crash."""
    source = model(
        f"g (float[b, 4, n, 32] x, float[n, 32] c, float[{', '.join(map(str, keys))}, 32, 32] k) "
        f"=> (y) {{ u = Mul(x, c)  y = {product} }}"
    )
    k = floats(*(2 if size == "b" else size for size in keys), 32, 32) / 32
    feeds = {"x": floats(2, 4, 13, 32), "c": floats(13, 32), "k": k}
    check(on_qnn(source, {"b": 2, "n": 32}), plain(source), feeds, TOLERANCE[QNN])


@pytest.mark.parametrize(
    "keys",
    [
        "q = QuantizeLinear(k, fine, zero)  d = DequantizeLinear(q, fine, zero)",
        "d = DequantizeLinear(w, fine, zero)",
    ],
)
def test_quantised_keys_that_rows_share(keys):
    def grid(x):
        return f"{x}q = QuantizeLinear({x}, step, zero) {x}d = DequantizeLinear({x}q, step, zero)"

    source = model(
        "g (float[b, 4, n, 32] x, float[n, 32] c, float[4, 32, 32] k) => (yd) "
        "<float step = {0.125}, float fine = {0.002}, uint8 zero = {128}> "
        f"{{ {keys} {grid('x')} {grid('c')} u = Mul(xd, cd) {grid('u')} "
        f"y = MatMul(ud, d) {grid('y')} }}",
        w=np.random.default_rng(0).integers(100, 156, (4, 32, 32), np.uint8),
    )
    feeds = {"x": floats(2, 4, 13, 32), "c": floats(13, 32), "k": floats(4, 32, 32) / 32}
    check(on_qnn(source, {"b": 2, "n": 32}), plain(source), feeds, tolerance=0.26)  # Two steps.


@pytest.mark.parametrize(
    "nodes",
    [
        "u = Add(x, c)  y = LayerNormalization(u, w, w)",
        "v = Sum(c, x)  u = Add(v, x)  y = LayerNormalization(u, w)",
        "s = Shape(x)  u = Expand(c, s)  y = LayerNormalization(u, w)",
        "m = ReduceMax<axes = [2]>(x)  u = Mul(m, c)  y = LayerNormalization(u, w)",
        "u = Mul(x, c)  t = Transpose<perm = [0, 2, 1]>(u)  y = MatMul(k, t)",
        "u = Add(x, c)  m = MatMul(u, square)  y = LayerNormalization(m, w)",
        "m = ReduceMax<axes = [1]>(c)  u = Mul(x, m)  y = LayerNormalization(u, w)",
        "t = Transpose<perm = [1, 0, 2]>(x)  d = Unsqueeze(c, one)  a = Add(t, d) "
        "u = Transpose<perm = [1, 0, 2]>(a)  y = LayerNormalization(u, w)",
        "t = Transpose<perm = [0, 2, 1]>(x)  v = Conv(t, taps) "
        "m = ReduceMax<axes = [1], keepdims = 0>(c)  a = Mul(v, m) "
        "u = Transpose<perm = [0, 2, 1]>(a)  y = LayerNormalization(u, w)",
    ],
)
def test_positions_that_rows_share(nodes):
    """QNN is right for 13 positions, but not for 32."""
    source = model(
        f"g (float[b, n, 64] x, float[n, 64] c) => (y) {{ {nodes} }}",
        w=(64,),
        k=floats(5, 64) / 64,
        square=(floats(64, 64) - 1) / 8,
        taps=(floats(64, 64, 1) - 1) / 8,
        one=np.array([1]),
    )
    feeds = {"x": floats(2, 13, 64), "c": floats(13, 64)}
    check(on_qnn(source, {"b": 2, "n": 32}), plain(source), feeds, TOLERANCE[QNN])


@pytest.mark.parametrize("positions", ["c, step, zero", "w, step, zero"])
def test_quantised_positions_that_rows_share(positions):
    source = model(
        "g (uint8[b, 32, 64] x, uint8[32, 64] c) => (y) "
        "<float step = {0.03}, float fine = {0.004}, uint8 zero = {128}> "
        f"{{ xd = DequantizeLinear(x, step, zero)  cd = DequantizeLinear({positions}) "
        "u = Add(xd, cd)  uq = QuantizeLinear(u, step, zero) ud = DequantizeLinear(uq, step, zero) "
        "l = LpNormalization(ud)  q = QuantizeLinear(l, fine, zero) "
        "y = DequantizeLinear(q, fine, zero) }",
        w=(c := np.random.default_rng(0).integers(80, 176, (32, 64), np.uint8)),
    )
    x = np.random.default_rng(1).integers(80, 176, (3, 32, 64), np.uint8)
    check(on_qnn(source, {"b": 4}), plain(source), {"x": x, "c": c}, tolerance=0.02)


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose<perm = [0, 3, 1, 2]>(x)  v = Conv<strides = [2, 2]>(t, k)",
        "a = Add(x, c)  t = Transpose<perm = [0, 3, 1, 2]>(a)  v = Conv(t, k)",
    ],
)
def test_a_pointwise_convolution_of_a_low_image_before_a_norm(nodes):
    source = model(
        f"g (float[1, 4, n, 64] x, float[n, 64] c) => (y) {{ {nodes} "
        "u = Transpose<perm = [0, 2, 3, 1]>(v)  y = LayerNormalization(u, w) }",
        k=(floats(64, 64, 1, 1) - 1) / 8,
        w=(64,),
    )
    feeds = {"x": floats(1, 4, 13, 64), "c": floats(13, 64)}
    check(on_qnn(source, {"n": 32}), plain(source), feeds, TOLERANCE[QNN])


@pytest.mark.parametrize("norm", ["RMSNormalization<axis = 2>", "SimplifiedLayerNormalization"])
def test_a_narrow_rms_norm(norm):
    source = model(f"g (float[b, n, 32] x) => (y) {{ y = {norm}(x, w) }}", opset=23, w=(32,))
    session = on_qnn(source, {"b": 2, "n": 32})
    check(session, plain(source), {"x": floats(2, 13, 32)}, TOLERANCE[QNN])


@pytest.mark.parametrize("is_whole", [True, False])
def test_an_rms_norm_of_an_input_in_8_bits(is_whole):
    parts = {"p": "Pow(d, two)", "m": "ReduceMean(p, last)", "a": "Add(m, least)", "s": "Sqrt(a)"}
    parts |= {"r": "Div(one, s)", "z": "Mul(d, r)", "y": "Mul(g, z)"}
    nodes = "".join(
        f"{y}f = {node} {y}q = QuantizeLinear({y}f, step, zero) "
        f"{y} = DequantizeLinear({y}q, step, zero) "
        for y, node in ({"y": "RMSNormalization(d, g)"} if is_whole else parts).items()
    )
    numbers = {"two": 192, "one": 160, "least": 129, "g": np.arange(120, 184)}
    source = model(
        "g (uint8[b, n, 64] x) => (y) <float step = {0.03125}, uint8 zero = {128}> { "
        + "".join(f"{x} = DequantizeLinear({x}q, step, zero) " for x in numbers)
        + f"d = DequantizeLinear(x, step, zero) {nodes} }}",
        opset=23,
        last=np.array([-1]),
        **{f"{x}q": np.array(value, np.uint8) for x, value in numbers.items()},
    )
    x = np.random.default_rng(0).integers(70, 186, (2, 13, 64), np.uint8)
    check(on_qnn(source, {"b": 2, "n": 32}), plain(source), {"x": x}, tolerance=0.1)


def test_a_tanh_of_16_positions_in_16_bits():
    def grid(x, by="fine"):
        return f"{x}q = QuantizeLinear({x}, {by}, zero) {x}d = DequantizeLinear({x}q, {by}, zero)"

    source = model(
        "g (float[1, n, 64] x) => (yd) <uint16 zero = {32768}> "
        f"{{ {grid('x', 'step')} t = Tanh(xd) {grid('t')} y = ReduceMax(td, one) {grid('y')} }}",
        opset=21,
        step=np.float32(2**-13),
        fine=np.float32(2**-15),
        one=np.array([1]),
    )
    check(on_qnn(source, {"n": 16}), plain(source), {"x": floats(1, 11, 64) - 2}, tolerance=0.002)


@pytest.mark.parametrize("after", ["Identity", "Relu"])
def test_a_group_norm_in_a_padded_batch(after):
    source = model(
        "g (float[b, 8, 16] x) => (y) "
        f"{{ u = GroupNormalization<num_groups = 4>(x, w, w)  y = {after}(u) }}",
        opset=21,
        w=(8,),
    )
    check(on_qnn(source, {"b": 2}), plain(source), {"x": floats(1, 8, 16)}, TOLERANCE[QNN])


def test_a_group_norm_in_an_export_for_any_provider(tmp_path):
    source = model(
        "g (float[b, 8, 16] x) => (y) { y = GroupNormalization<num_groups = 2>(x, w, w) }",
        opset=21,
        w=(8,),
    )
    dynshape.export(source, path := tmp_path / "padded.onnx", dims={"b": 4})
    check(plain_on(QNN, path), plain(source), {"x": floats(1, 8, 16)}, TOLERANCE[QNN])


@pytest.mark.parametrize("width", [1, 64])
def test_a_divisor_that_rows_share_before_a_norm(width):
    source = model(
        f"g (float[b, n, 64] x, float[n, {width}] d) => (y) "
        "{ q = Div(x, d)  y = LayerNormalization(q, w) }",
        w=(64,),
    )
    feeds = {"x": floats(2, 13, 64), "d": abs(floats(13, width)) + 1}
    check(on_qnn(source, {"b": 4, "n": 16}), plain(source), feeds, TOLERANCE[QNN])


def test_the_reciprocal_of_a_large_number_in_a_padded_batch():
    source = model(
        "g (float[b, 4] x, float[b, 1] d) => (y) "
        "{ r = Reciprocal(d)  a = Abs(x)  u = Mul(r, a)  y = Add(u, r) }"
    )
    feeds = {"x": np.full((1, 4), 20000, np.float32), "d": np.float32([[25000]])}
    check(on_qnn(source, {"b": 2}), plain(source), feeds, TOLERANCE[QNN])


def test_a_divisor_that_the_device_clips_gives_a_small_quotient():
    source = model("g (float[n] x, float[n] v) => (y) { d = Relu(v)  y = Div(x, d) }")
    feeds = {"x": np.full(3, 20000, np.float32), "v": np.full(3, 1e8, np.float32)}
    check(on_qnn(source, {"n": 4}), plain(source), feeds, tolerance=0.001)


def test_an_export_sees_only_real_nan_at_a_node_on_the_cpu(tmp_path):
    source = model(
        "g (float[1, 2, 4, n] x) => (y) { a = Acos(x)  y, i = MaxPool<kernel_shape = [2, 2]>(a) }"
    )
    dynshape.export(source, path := tmp_path / "padded.onnx", dims={"n": 16})
    session, x = plain_on(QNN, path), np.cos(floats(1, 2, 4, 5))
    check(session, plain(source), {"x": x}, TOLERANCE[QNN])
    x[0, 0, 0, 0] = 2
    with pytest.raises(Exception, match="NaN_may_have_reached"):
        session.run(None, {"x": x})


@pytest.mark.parametrize("way", ["alone", "merged", "exported"])
@pytest.mark.parametrize("equation", ["bhij,hjk->bhik", "bhij,hkj->bhki"])
def test_an_einsum_that_qnn_refuses_keeps_its_singles(equation, way, tmp_path):
    source = model(
        "g (float[b, 2, 4, 4] x, float[2, 4, 4] k) => (y) "
        f'{{ y = Einsum<equation = "{equation}">(x, k) }}'
    )
    keywords = {"dims": {"b": 2}, "check": False, "merge": way == "merged"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)
        session = dynshape.InferenceSession(source, None, [need(QNN)], **keywords)
        if way == "exported":
            dynshape.export(source, path := tmp_path / "padded.onnx", dims={"b": 2})
            session = plain_on(QNN, path)
        check(session, plain(source), {"x": floats(1, 2, 4, 4), "k": floats(2, 4, 4) * 1e6})


def test_a_divisor_that_the_cpu_takes_is_not_scaled_on_the_device():
    source = model(
        "g (float[n] x) => (y) <int64 zero = {0}, int64 one = {1}, float large = {30000}> { "
        "s = Shape(x)  n = Squeeze(s)  r = Range(zero, n, one)  a = Add(r, n) "
        "f = Cast<to = 1>(a)  d = Mul(f, large)  y = Div(x, d) }"
    )
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 16}, check=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)
        check(session, plain(source), {"x": np.full(13, 30000, np.float32)}, tolerance=0.001)
    assert session.stats().cpu_runs == 0


@pytest.mark.parametrize(
    ("scales", "nodes"),
    [
        ((), "f = Less(x, d)  y = Where(f, x, d)"),
        ((8,), "a = Mul(x, d)  y = LayerNormalization(a, w)"),
    ],
)
def test_an_operand_in_signed_16_bits_that_rows_share(scales, nodes):
    rest = [2, 2, 5, 8] if "Where" in nodes else [8, 8]
    sizes = ", ".join(map(str, rest))
    source = model(
        f"g (float[b, {sizes}] x, float[1, {sizes}] k) => (y) {{ "
        "q = QuantizeLinear<axis = -1>(k, step, zero) "
        f"d = DequantizeLinear<axis = -1>(q, step, zero)  {nodes} }}",
        opset=21,
        step=np.full(scales, 0.001, np.float32),
        zero=np.full(scales, 3, np.int16),
        w=(8,),
    )
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"b": 4}, check=False)
    feeds = {"x": floats(1, *rest), "k": floats(1, *rest, seed=1)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)
        check(session, plain(source), feeds, TOLERANCE[QNN])


@pytest.mark.parametrize(
    ("node", "merge"),
    [("MatMul(xd, kd)", False), ("MatMul(xd, kd)", True), ("HardSigmoid(xd)", False)],
)
def test_nodes_that_are_exact_only_in_signed_16_bits(node, merge):
    lead = [2] if merge else [2, 2]  # Merging adds the fifth axis.
    heads = ", ".join(map(str, lead))
    source = model(
        f"g (float[b, {heads}, n, 8] x, float[{heads}, 8, 8] k) => (y) "
        "<float step = {0.001}, int16 zero = {3}> { "
        "xq = QuantizeLinear(x, step, zero)  xd = DequantizeLinear(xq, step, zero) "
        "kq = QuantizeLinear(k, step, zero)  kd = DequantizeLinear(kq, step, zero) "
        f"p = {node} "
        "pq = QuantizeLinear(p, step, zero)  y = DequantizeLinear(pq, step, zero) }",
        opset=21,
    )
    feeds = {"x": floats(1, *lead, 5, 8), "k": floats(*lead, 8, 8, seed=1)}
    keywords = {"dims": {"b": 2, "n": 8}, "merge": merge, "check": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)
        session = dynshape.InferenceSession(source, None, [need(QNN)], **keywords)
        check(session, plain(source), feeds, 0.005)


@pytest.mark.parametrize("op", ["AveragePool", "LpPool"])
def test_overlapping_windows_in_a_tall_narrow_image(op):
    source = model(f"g (float[1, 2, n, 8] x) => (y) {{ y = {op}<kernel_shape = [2, 3]>(x) }}")
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 16}, check=False)
    check(session, plain(source), {"x": floats(1, 2, 12, 8)}, TOLERANCE[QNN])
    assert not session.stats().cpu_runs


@pytest.mark.parametrize("merge", [False, True])
def test_reversed_volumes_in_signed_16_bits(merge):
    source = model(
        "g (float[b, 2, 2, n, 8] x) => (y) <float step = {0.001}, int16 zero = {3}> { "
        "q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero) "
        "y = Slice(d, last, first, axis, last) }",
        opset=21,
        last=np.array([-1]),
        first=np.array([-999]),
        axis=np.array([3]),
    )
    keywords = {"dims": {"b": 2, "n": 8}, "merge": merge, "check": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)
        session = dynshape.InferenceSession(source, None, [need(QNN)], **keywords)
        check(session, plain(source), {"x": floats(1, 2, 2, 5, 8)}, TOLERANCE[QNN])


def test_a_gather_into_five_axes():
    source = model("g (float[64, 4, 1, 4] x, int64[b, n] i) => (y) { y = Gather<axis = 1>(x, i) }")
    feeds = {"x": floats(64, 4, 1, 4), "i": np.array([[0, 3, 1, 2, 0]])}
    check(on_qnn(source, {"b": 2, "n": 8}), plain(source), feeds, TOLERANCE[QNN])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_extremes_of_int64(sign):
    source = model("g (int64[n] x) => (low, high) { low = ReduceMin(x) high = ReduceMax(x) }")
    check(on_qnn(source, {"n": 4}), plain(source), {"x": sign * np.array([3, 2, 5])})


@pytest.mark.parametrize(("scale", "size", "bucket"), [(0.5, 6, 9), (0.75, 8, 10), (2.5, 4, 7)])
def test_a_resize_whose_bucket_gives_no_whole_size(scale, size, bucket):
    source = model(
        f"g (float[1, 2, 4, n] x) => (y) <float[4] scales = {{1, 1, 1, {scale}}}> "
        '{ y = Resize<mode = "linear">(x, "", scales) }'
    )
    feeds = {"x": floats(1, 2, 4, size)}
    check(on_qnn(source, {"n": bucket}), plain(source), feeds, TOLERANCE[QNN])


@pytest.mark.parametrize("masked", ["m = Mul(a, low) t = Add(s, m)", "t = Where(b, low, s)"])
def test_a_row_that_the_first_of_two_masks_hides(masked):
    source = model(
        "g (float[1, 2, n, n] s, float[n] a, float[n, n] bias) => (y) <float low = {-3.4e38}> "
        f"{{ b = Cast<to = 9>(a) {masked} u = Add(t, bias) y = Softmax(u) }}"
    )
    feeds = {"s": floats(1, 2, 5, 5), "a": np.ones(5, np.float32), "bias": floats(5, 5)}
    check(on_qnn(source, {"n": 8}), plain(source), feeds, TOLERANCE[QNN])


@pytest.mark.parametrize("op", ["Selu", "Atan"])
def test_a_sum_after_a_function_that_misses_zero(op):
    source = model(f"g (float[1, n] x) => (y) {{ t = {op}(x) y = ReduceSum(t) }}")
    check(on_qnn(source, {"n": 4096}), plain(source), {"x": floats(1, 2)}, TOLERANCE[QNN])


def test_a_batch_of_quantised_volumes_stays_in_integers(tmp_path):
    pair = "q{0} = QuantizeLinear({0}, step, zero) {1} = DequantizeLinear(q{0}, step, zero) "
    source = model(
        "g (float[b, 2, 3, 3, n] x) => (y) <float step = {0.05}, uint8 zero = {100}> {"
        f"{pair.format('x', 'a')} k = DequantizeLinear(w, step) c = Conv(a, k) "
        f"{pair.format('c', 'd')} j = DequantizeLinear(w, step) "
        f"e = Conv<pads = [0, 0, 1, 0, 0, 1]>(d, j) {pair.format('e', 'y')} }}",
        w=np.random.default_rng(0).integers(-4, 8, (2, 2, 1, 1, 3), np.int8),
    )
    keywords = {"dims": {"b": 2, "n": 8}, "check": False, "dump_dir": tmp_path}
    session = dynshape.InferenceSession(source, options(NO_CPU), [need(QNN)], **keywords)
    check(session, plain(source), {"x": floats(2, 2, 3, 3, 5)}, tolerance=0.11)  # Two steps.
    dumps = [json.loads(path.read_text()) for path in tmp_path.rglob("*.json")]
    kinds = [
        n["type"] for each in dumps if "graph" in each for n in each["graph"]["nodes"].values()
    ]
    assert kinds.count("Dequantize") == 1


@pytest.mark.parametrize(
    ("shape", "node", "merge"),
    [
        ((64, 3), "ReduceMean<axes = [1]>(x)", False),  # QNN adds integers as singles.
        ((1, 1, 2, 3), "ReduceMax<axes = [3]>(x)", True),  # It crashes at rank 5.
        ((2, 1, 2, 2, 3), "ReduceMax<axes = [4]>(x)", False),
    ],
)
def test_integers_that_no_repair_could_keep_right(shape, node, merge):
    source = model(f"g (int64[{', '.join(map(str, shape[:-1]))}, n] x) => (y) {{ y = {node} }}")
    keywords = {"dims": {"n": 8}, "merge": merge, "check": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)
        session = dynshape.InferenceSession(source, None, [need(QNN)], **keywords)
        check(session, plain(source), {"x": np.random.default_rng(0).integers(0, 2**24, shape)})


def test_an_instance_norm_far_from_zero():
    source = model(
        "g (float[1, 2, n] x) => (y) <float[2] scale = {1, 2}, float[2] bias = {0, 1}> "
        "{ y = InstanceNormalization(x, scale, bias) }"
    )
    feeds = {"x": np.float32([[[301, 297.5, 302.25], [-2001, -2010, -1995]]])}  # All are halves.
    check(on_qnn(source, {"n": 64}), plain(source), feeds, 0.005)


@pytest.mark.filterwarnings("ignore:.*nodes of the bucket:dynshape.DynshapeWarning")
def test_a_quantised_mean_whose_sum_overflows_a_half():
    source = model(
        "g (uint8[1, 2, n] x) => (y) <float step = {0.05}, uint8 zero = {10}> "
        "{ y = com.microsoft.QLinearGlobalAveragePool(x, step, zero, step, zero) }"
    )
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 512}, check=False)
    check(session, plain(source), {"x": np.full((1, 2, 400), 200, np.uint8)})


@pytest.mark.parametrize("form", ["align_corners = 1", 'padding_mode = "border"'])
def test_a_wide_image_is_sampled_between_the_right_pixels(form):
    source = model(
        f"g (float[1, 1, 2, n] x, float[1, 1, 32, 2] at) => (y) {{ y = GridSample<{form}>(x, at) }}"
    )
    session = on_qnn(source, {"n": 3000})
    at = np.linspace(-1, 1, 64).astype(np.float16).astype(np.float32).reshape(1, 1, 32, 2)
    at[0, 0, 1, 0] = 5000
    for width in (1001, 2046):
        check(session, plain(source), {"x": floats(1, 1, 2, width), "at": at}, 0.03)
    with pytest.warns(dynshape.DynshapeWarning, match="needs n <= 2048"):
        check(session, plain(source), {"x": floats(1, 1, 2, 2501), "at": at}, 0.03)


def test_a_reflection_far_out_is_right_in_halves():
    source = model(
        "g (float[1, 1, 2, n] x, float[1, 1, 32, 2] at) => (y)"
        ' { y = GridSample<padding_mode = "reflection">(x, at) }'
    )
    at = (floats(1, 1, 32, 2) * 100).astype(np.float16).astype(np.float32)
    check(on_qnn(source, {"n": 64}), plain(source), {"x": floats(1, 1, 2, 51), "at": at}, 0.03)


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("rows", [(8,), (2, 3, 8)])
def test_running_sums_of_integers_down_the_columns_of_a_wide_bucket(rows, merge):
    source = model(
        f"g (int32[{', '.join(map(str, rows))}, n] x) => (y) {{ y = CumSum(x, down) }}",
        down=np.array(-2),
    )
    keywords = {"dims": {"n": 64}, "merge": merge, "check": False}
    session = dynshape.InferenceSession(source, options(NO_CPU), [need(QNN)], **keywords)
    x = np.random.default_rng(0).integers(0, 2**26, (*rows, 5), np.int32)
    check(session, plain(source), {"x": x})


@pytest.mark.parametrize("way", ["session", "merged", "export", "export for any provider"])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = MeanVarianceNormalization(x)",
        "y, indices = MaxPool<kernel_shape = [2, 2], pads = [0, 0, 1, 1]>(x)",
        "_ = ReduceMax<axes = [3]>(x) y = Hardmax(x)",  # They share a repair.
        'y = GridSample<mode = "bicubic", padding_mode = "reflection">(x, at)',
    ],
)
def test_a_node_that_is_left_to_the_cpu_keeps_single_precision(nodes, way, tmp_path):
    outputs = "y, _" if "_ =" in nodes else "y"
    source = model(
        f"g (float[1, 2, 3, n] x) => ({outputs}) {{ {nodes} }}", at=floats(1, 2, 4, 2) * 1000
    )
    if way.startswith("export"):
        providers = [QNN] if way == "export" else None
        dynshape.export(source, path := tmp_path / "out.onnx", dims={"n": 16}, providers=providers)
        session = plain_on(QNN, path)
    else:
        keywords = {"dims": {"n": 16}, "merge": way == "merged", "check": False}
        session = dynshape.InferenceSession(source, None, [need(QNN)], **keywords)
    for factor in (1e-6, 1e5):
        feeds = {"x": floats(1, 2, 3, 11) * factor}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*nodes of the bucket")
            (got,), (expected,) = (each.run(["y"], feeds) for each in (session, plain(source)))
        np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())


HEADS = "float[1,2,n,4] x, float[1,1,n,4] k, float[1,1,n,2] v"
REFUSED_FORMS = [
    Case(f"{HEADS}, bool[1,1,n,n] m", "Attention<is_causal=1>(x, k, v, m)", 24),
    Case(HEADS, 'Attention(x, k, v, "", "", "", [5])', 24),
    # A query of zeros is the same in halves.
    Case(
        "float[1,1,n,4] x, float[1,1,n,4] k, bool[1,1,n,n] m",
        "q = Mul(k, 0.0); y = Attention(q, k, x, m)",
        24,
    ),
    Case("float[2,n,4] x", "LayerNormalization<axis=1>(x, x)"),
    Case("float[2,n] x, float fill", "Pad(x, [0,-1,0,2], fill)"),
    Case("float[1,n] x", "ReduceProd(x, [0])"),
    Case("float[2,n,3,3] x", 'Resize<mode="linear">(x, "", [1.0,2,1,1])', 19),
    Case(
        "float[1,2,5,6] x, float[n,5] at",
        "MaxRoiPool<pooled_shape=[2,2]>(x, at)",
        values={"at": (0, 0.4)},
    ),
    Case(
        "float[n,1,3] x",
        """_, y = LSTM<hidden_size=2, direction="reverse", activations=["Sigmoid","Tanh","Relu"]>(
        x, float[1,8,3], float[1,8,2])""",
        outputs="y",
    ),
    Case(
        "float[n] x",
        """y = Loop(2, "", x) <body = step (int64 i, bool go, float[?] old) => (more, new) {
        more = Identity(go); new = Concat<axis=0>(old, x) }>""",
    ),
]


@pytest.mark.parametrize("case", REFUSED_FORMS, ids=lambda case: case.model.graph.node[0].op_type)
def test_a_form_that_is_left_to_the_cpu_keeps_single_precision(case):
    source, feeds = case.model.SerializeToString(), case.feeds({"n": 7}, np.random.default_rng(0))
    feeds["x"] *= 1e5
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 8}, check=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nodes of the bucket")
        (got,), (expected,) = (each.run(None, feeds) for each in (session, plain(source)))
    np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())
    assert not session.stats().cpu_runs


IN_A_BRANCH = """s = Shape<end=1>(at)  c = Greater(s, [5])  y = If(c) <
    then_branch = a () => (p) {
        g = com.microsoft.QuickGelu(x)
        u = Unsqueeze(g, [0])  v = Squeeze(u, [0])  p = Gather<axis=1>(v, at)
    },
    else_branch = b () => (q) { r = Neg(x)  q = Gather<axis=1>(r, at) }>"""


@pytest.mark.parametrize("nodes", ["y = Gather<axis=1>(x, at)", IN_A_BRANCH], ids=["own", "branch"])
def test_frames_are_gathered_from_a_signal_that_is_long_only_in_its_bucket(nodes):
    source = Case("float[3,n] x, int64[m,2] at", nodes, outputs="y").model.SerializeToString()
    keywords = {"dims": {"n": 40000, "m": "exact"}, "check": False}
    session = dynshape.InferenceSession(source, options(NO_CPU), [need(QNN)], **keywords)
    feeds = {"x": floats(3, 1000), "at": np.arange(0, 960, 8).reshape(60, 2)}
    np.testing.assert_allclose(session.run(None, feeds), plain(source).run(None, feeds), atol=5e-3)


@pytest.mark.parametrize("merge", [False, True])
def test_one_large_divisor_becomes_a_vector_in_a_batch(merge):
    source = model(
        "g (float[b, n, 4] x) => (y) { m = ReduceSum(x, axes) y = Div(x, m) }",
        axes=np.array([1, 2]),
    )
    keywords = {"dims": {"b": 2, "n": 64}, "merge": merge, "check": False}
    session = dynshape.InferenceSession(source, options(NO_CPU), [need(QNN)], **keywords)
    for factor in (1, 150):
        feeds = {"x": np.full((1, 50, 4), factor, np.float32)}
        np.testing.assert_allclose(session.run(None, feeds), plain(source).run(None, feeds), 0.01)
