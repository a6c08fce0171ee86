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


# What follows from sizes. With those fixed, onnxruntime computes it beforehand on the CPU.
POSITIONS = """p = Shape<end=1>(old)  s = Shape<end=1>(x)  t = Add(p, s)  begin = Squeeze(p)
    end = Squeeze(t)  own = Range(begin, end, 1)  rows = Unsqueeze(own, [1])  all = Range(0, end, 1)
    at = Cast<to=1>(rows)  keys = Cast<to=1>(all)  total = Cast<to=1>(end)"""
OF_ONE_INTEGER = {
    "buckets of distances": """d = Sub(all, rows)  far = Abs(d)  f = Cast<to=1>(far)
        a = Div(f, 16.0)  b = Log(a)  c = Mul(b, 7.6943736)  i = Cast<to=7>(c)  near = Less(far, 16)
        bucket = Where(near, far, i)  odd = Mod(bucket, 2)  k = Cast<to=1>(odd)""",
    "an overflow": "a = Pow(total, 7.0)  k = Log(a)",
    "a wide integer": "a = Pow(s, 17)  b = Mod(a, 7)  k = Cast<to=1>(b)",
    "a remainder": "a = Add(all, rows)  b = Mod(a, 7)  k = Cast<to=1>(b)",
    "a floor": "a = Mul(at, 0.3333333)  b = Floor(a)  k = Mod<fmod=1>(b, 2.0)",
}
OF_SEVERAL = {
    "a difference": "a = Sub(keys, at)  k = Sigmoid(a)",
    "rates by length": """long = Greater(end, 100)  rates = Where(long, [0.79, 0.3], [0.9, 0.6])
        a = Mul(at, rates)  k = Cos(a)""",
    "scalars": "a = Cast<to=1>(s)  n = Squeeze(a)  b = Pow(total, n)  k = Log(b)",
    "a comparison": "a = Cast<to=1>(begin)  b = Less(keys, a)  k = Cast<to=1>(b)",
    "a sum": """a = ConstantOfShape<value = float[1] {100000}>(s)  b = ReduceSum(a)
        k = Div(b, 100000.0)""",
    "a wide integer": "a = Pow(rows, s)  b = Mod(a, 7)  k = Cast<to=1>(b)",
    "a remainder": "a = Add(s, 4)  b = Add(all, rows)  c = Mod(b, a)  k = Cast<to=1>(c)",
    "partial sums": "a = Mul(keys, 0.0)  b = Div(1.0, total)  c = Add(a, b)  k = CumSum(c, 0)",
    "a small divisor": """a = Div(2.0, total)  b = Div(total, a)  i = Cast<to=7>(b)
        j = Add(rows, i)  c = Cast<to=1>(j)  d = Mul(c, 0.37)  e = Floor(d)
        k = Mod<fmod=1>(e, 5.0)""",
    "a reciprocal": """a = Mul(total, [0.01, 0.03])  b = Reciprocal(a)  c = Mul(at, b)
        k = Cos(c)""",
    "a tangent": "a = Sub(keys, at)  b = Div(a, total)  k = Tan(b)",
    "a clipped difference": """a = Clip(keys, 0.0, 4000.0)  b = Clip(at, 0.0, 4000.0)
        c = Sub(a, b)  k = Sigmoid(c)""",
    "an inverse of a gap": "a = Div(at, total)  b = Sub(1.0, a)  k = Reciprocal(b)",
    "a norm": "a = ReduceL2(keys)  b = Div(keys, a)  k = Mul(b, 8.0)",
    "a softmax": "a = Mul(keys, 0.7071)  k = Softmax(a)",
    "a cancellation": "a = Div(at, total)  b = Sub(a, 1.0)  k = Mul(b, total)",
    "a logarithm": "a = Div(at, total)  b = Log(a)  k = Mul(b, total)",
    "a narrow integer": "a = Cast<to=2>(rows)  k = Cast<to=1>(a)",
    "a wide comparison": """a = Mul(rows, 100001)  b = Mul(t, 100001)  c = Sub(b, 100002)
        d = Greater(a, c)  k = Cast<to=1>(d)""",
    "doubles": """a = Cast<to=11>(rows)  b = Add(a, double{1e9})  c = Div(b, double{7})
        d = Sub(c, double{142857142})  k = Cast<to=1>(d)""",
}
PAST_32_BITS = ["a wide integer", "a narrow integer", "a wide comparison", "doubles"]
LATE = {"n": 4, "past": 4096}


def on_sizes(nodes):
    inputs, nodes = "float[n,1] x, float[past,1] old", f"{POSITIONS}  {nodes}  y = Mul(x, k)"
    return Case(inputs, nodes, outputs="y").model.SerializeToString()


def check_positions(session, source, pasts=(17, 3001), tolerance=5e-3):
    for past in pasts:
        feeds = {"x": np.ones((3, 1), np.float32), "old": np.zeros((past, 1), np.float32)}
        (got,), (expected,) = (each.run(None, feeds) for each in (session, plain(source)))
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("name", OF_ONE_INTEGER)
def test_a_function_of_one_integer_is_looked_up(name, merge):
    source, keywords = on_sizes(OF_ONE_INTEGER[name]), {"merge": merge, "check": False}
    session = dynshape.InferenceSession(source, options(NO_CPU), [need(QNN)], dims=LATE, **keywords)
    check_positions(session, source)
    assert session.stats().compiles == 1


@pytest.mark.parametrize("way", ["session", "merged", "export"])
@pytest.mark.parametrize("name", OF_SEVERAL)
def test_what_halves_would_spoil_of_sizes_stays_on_the_cpu(name, way, tmp_path):
    source, providers = on_sizes(OF_SEVERAL[name]), [need(QNN)]
    if way == "export":
        named = [QNN] if name in PAST_32_BITS else None
        dynshape.export(source, path := tmp_path / "out.onnx", dims=LATE, providers=named)
        check_positions(plain_on(QNN, path), source)
        return
    keywords = {"dims": LATE, "merge": way == "merged", "check": False}
    with pytest.warns(dynshape.DynshapeWarning, match="nodes of the bucket"):
        session = dynshape.InferenceSession(source, None, providers, **keywords)
        check_positions(session, source)
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


def test_with_no_cpu_only_sizes_that_halves_would_spoil_take_a_compile():
    source = on_sizes(OF_SEVERAL["a difference"])
    check_positions(session := on_qnn(source, LATE), source, [17, 500])
    assert session.stats().compiles == 1
    with pytest.warns(dynshape.DynshapeWarning, match="what the provider would round"):
        check_positions(session, source, [3001])


@pytest.mark.parametrize("name", PAST_32_BITS)
def test_an_export_for_any_provider_is_refused_if_32_bits_would_spoil_it(name, tmp_path):
    with pytest.raises(dynshape.DynshapeError, match="what the provider would round"):
        dynshape.export(on_sizes(OF_SEVERAL[name]), tmp_path / "out.onnx", dims=LATE)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Sub(at, total)  k = Sigmoid(a)",
        """a = Add(rows, s)  b = Cast<to=1>(a)  c = Mul(b, 0.37)  d = Floor(c)
        k = Mod<fmod=1>(d, 5.0)""",
    ],
)
def test_a_dim_that_is_not_padded_counts_towards_what_halves_would_spoil(nodes):
    source, dims = on_sizes(nodes), {"n": 4, "past": "exact"}
    with pytest.warns(dynshape.DynshapeWarning, match="nodes of the bucket|at their own size"):
        session = dynshape.InferenceSession(source, None, [need(QNN)], dims=dims, check=False)
        check_positions(session, source, [70001])


def test_what_follows_from_sizes_through_the_host_is_not_rounded():
    source = on_sizes("""a = Cast<to=1>(own)  b = Unique(a)  c = Unsqueeze(b, [1])
        d = Mul(c, [0.3333, 0.79])  e = Sin(d)  f = Mul(e, x)  k = MatMul(f, float[2,2])""")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)  # That the model is split.
        session = dynshape.InferenceSession(source, None, [need(QNN)], dims=LATE, check=False)
        check_positions(session, source, [3001])


def test_an_angle_that_onnxruntime_does_not_fold_stays_within_halves():
    inputs, chosen = "float[n,1] x, float[past,1] old, float[1] given", options()
    nodes = f"{POSITIONS}  a = Mul(at, given)  b = Sin(a)  y = Mul(b, given)"
    source = Case(inputs, nodes, outputs="y").model.SerializeToString()
    session = dynshape.InferenceSession(source, chosen, [need(QNN)], dims=LATE, check=False)
    feeds = {"x": floats(3, 1), "old": floats(1, 1), "given": np.float32([100])}
    (got,), (expected,) = (each.run(None, feeds) for each in (session, plain(source)))
    np.testing.assert_allclose(got, expected, atol=10)


def test_with_no_optimiser_to_fold_its_tables_an_angle_stays_on_the_cpu():
    source, chosen = on_sizes("a = Mul(at, [1000.0, 3.0])  k = Sin(a)"), options()
    chosen.graph_optimization_level = type(chosen.graph_optimization_level).ORT_DISABLE_ALL
    with pytest.warns(dynshape.DynshapeWarning, match="nodes of the bucket"):
        session = dynshape.InferenceSession(source, chosen, [need(QNN)], dims=LATE, check=False)
        check_positions(session, source, [1, 300])


def test_in_singles_an_export_rounds_a_late_angle_as_onnxruntime_does(tmp_path):
    source = on_sizes("a = Mul(at, [0.79,0.5623,0.3162])  k = Cos(a)")
    dynshape.export(source, path := tmp_path / "out.onnx", dims={"n": 4, "past": 32768})
    check_positions(plain(str(path)), source, [30001], 1e-6)
    check_positions(plain_on(QNN, path), source, [30001])


def test_packed_requests_read_a_long_table():
    nodes = """s = Shape<start=1,end=2>(x)  e = Squeeze(s)  p = Range(0, e, 1)
        q = Unsqueeze(p, [1])  z = Add(q, e)  f = Cast<to=1>(z)  a = Mul(f, 0.3333)  k = Floor(a)
        y = Mul(x, k)"""
    source = Case("float[b,n,4] x", nodes).model.SerializeToString()
    keywords = {"dims": {"b": 2, "n": 64}, "merge": True, "check": False}
    session = dynshape.InferenceSession(source, options(NO_CPU), [need(QNN)], **keywords)
    requests = [{"x": np.ones((1, n, 4), np.float32)} for n in (20, 11, 7)]
    for got, feeds in zip(session.run_many(None, requests), requests, strict=True):
        np.testing.assert_allclose(got, plain(source).run(None, feeds), rtol=5e-3)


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


def test_2049_of_sizes_is_greater_than_2048():
    source = on_sizes("a = Max(keys, at)  b = Greater(a, 2048.0)  k = Cast<to=1>(b)")
    with pytest.warns(dynshape.DynshapeWarning, match="what the provider would round"):
        check_positions(on_qnn(source, LATE), source, [2047])


def test_a_core_that_halves_would_spoil_is_refused(tmp_path):
    source = on_sizes(OF_SEVERAL["rates by length"])
    with pytest.raises(dynshape.DynshapeError, match="what the provider would round"):
        dynshape.export(source, tmp_path / "core.onnx", dims=LATE, core=True, providers=[QNN])


@pytest.mark.parametrize(
    "nodes",
    [
        "k = Div(keys, total)",
        "a = Sub(all, rows)  b = Cast<to=1>(a)  k = Mul(b, 0.25)",
        "a = Slice(float[9], s, [9])  k = Softmax(a)",
        "a = Less(rows, all)  b = Where(a, -3e38, 0.0)  c = Equal(b, 0.0)  k = Cast<to=1>(c)",
    ],
)
def test_what_halves_only_round_of_sizes_stays_on_the_device(nodes):
    check_positions(session := on_qnn(source := on_sizes(nodes), LATE), source)
    assert session.stats().compiles == 1


def test_strings_are_no_sizes(tmp_path):
    source = Case("string[n] x", "Cast<to=1>(x)").model.SerializeToString()
    assert dynshape.export(source, tmp_path / "out.onnx", dims={"n": 8})["sizes"] == {"n": 8}
