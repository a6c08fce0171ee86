"""What follows from sizes alone. With those fixed, onnxruntime folds it on the CPU."""

import json

import numpy as np
import pytest

import dynshape
from dynshape._compile.compiler import Compiler
from dynshape._session import source_of
from tests.bundles.test_other_languages import Program
from tests.models import check, encoder, model, plain
from tests.rules.cases import Case
from tests.rules.test_hazards import load
from tests.runtime.kit import NO_CPU, OPENVINO, QNN, WEBGPU, need, options
from tests.tools.test_export import plain_on

pytestmark = pytest.mark.filterwarnings(
    "error::dynshape.DynshapeWarning",
    "ignore:.*(nodes of the bucket|saved no code|could not be kept)",
)

POSITIONS = """p = Shape<end=1>(old)  s = Shape<end=1>(x)  t = Add(p, s)  begin = Squeeze(p)
    end = Squeeze(t)  own = Range(begin, end, 1)  rows = Unsqueeze(own, [1])  all = Range(0, end, 1)
    at = Cast<to=1>(rows)  keys = Cast<to=1>(all)  total = Cast<to=1>(end)"""
FORMS = {
    "buckets of distances": """d = Sub(all, rows)  far = Abs(d)  f = Cast<to=1>(far)
        a = Div(f, 16.0)  b = Log(a)  c = Mul(b, 7.6943736)  i = Cast<to=7>(c)  near = Less(far, 16)
        bucket = Where(near, far, i)  odd = Mod(bucket, 2)  k = Cast<to=1>(odd)""",
    "an overflow": "a = Pow(total, 7.0)  k = Log(a)",
    "a wide power": "a = Pow(s, 17)  b = Mod(a, 7)  k = Cast<to=1>(b)",
    "a fixed remainder": "a = Add(all, rows)  b = Mod(a, 7)  k = Cast<to=1>(b)",
    "a floor": "a = Mul(at, 0.3333333)  b = Floor(a)  k = Mod<fmod=1>(b, 2.0)",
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
    "rotary angles": """rates = Unsqueeze([0.9, 0.3, 0.07], [1])  row = Transpose(at)
        a = MatMul(rates, row)  b = Transpose(a)  c = Concat<axis=1>(b, b)  k = Cos(c)""",
    "a threshold of 2048": "a = Max(keys, at)  b = Greater(a, 2048.0)  k = Cast<to=1>(b)",
    "a tie in a quotient": "a = Mul(keys, 41.0)  b = Div(a, total)  k = Floor(b)",
    "joined factors": """a = Mul(keys, total)  b = Mul(a, 0.7)  c = Mul(b, 10.0)  d = Floor(c)
        k = Mod<fmod=1>(d, 5.0)""",
    "low scores": "a = Add(keys, 70000.0)  b = Neg(a)  k = Softmax(b)",
    "a floor of a mean": """a = Min(keys, 0.0)  b = Add(a, float[3,1]{3,7,11})
        c = ReduceMean(b, [1])  d = Floor(c)  e = Ceil(c)  k = Add(d, e)""",
    "a mean of integers": "a = ReduceMean(all)  k = Cast<to=1>(a)",
    "negative indices": """a = Sub(rows, end)  b = Gather(int64[4]{1,2,3,4}, a)
        k = Cast<to=1>(b)""",
    "five axes": """a = Mul(rows, int64[2,1,1,1,1]{-1,3})  b = Less(all, a)  c = Cast<to=1>(b)
        k = Reshape(c, [2, 3, -1])""",
    "a layer that overflows": """a = Sub(rows, begin)  b = Cast<to=1>(a)  c = Expand(b, [1, 16])
        d = MatMul(c, float[16,16])  e = Mul(d, 16.0)  f = Mul(e, e)  k = Mul(f, 0.0001)""",
    "a signed zero": """a = Sub(total, 100.0)  b = Mul(a, 0.0)  c = Add(keys, 1.0)  d = Div(c, b)
        k = Atan(d)""",
    "a remainder of floats": "a = Sub(all, rows)  b = Cast<to=1>(a)  k = Mod<fmod=1>(b, 0.1)",
    "in a branch": """sum = ReduceSum<keepdims=0>(x)  c = Greater(sum, 0.0)  k = If(c) <
        then_branch = a () => (u) { r = Mul(at, 0.79)  w = Sin(r)  u = Mul(w, x) },
        else_branch = b () => (v) { v = Neg(x) }>""",
}
LATE = {"n": 4, "past": 4096}
DEVICES = pytest.mark.parametrize("provider", [QNN, OPENVINO])


def on_sizes(nodes, outputs="y"):
    inputs, nodes = "float[n,1] x, float[past,1] old", f"{POSITIONS}  {nodes}  y = Mul(x, k)"
    return Case(inputs, nodes, outputs=outputs).model.SerializeToString()


def request(past):
    return {"x": np.ones((3, 1), np.float32), "old": np.zeros((past, 1), np.float32)}


def check_positions(session, source, pasts=(38, 2047, 3001), tolerance=5e-3):
    for past in pasts:
        (got,), (expected,) = (each.run(None, request(past)) for each in (session, plain(source)))
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def arguments(provider):
    """QNN must take every node, and OpenVINO computes in singles."""
    if need(provider) == QNN:
        return options(NO_CPU), [QNN]
    precision = json.dumps({"CPU": {"INFERENCE_PRECISION_HINT": "f32"}})
    return None, [(provider, {"load_config": precision} if provider == OPENVINO else {})]


def on(provider, source, dims=LATE, **keywords):
    return dynshape.InferenceSession(
        source, *arguments(provider), dims=dims, check=False, **keywords
    )


def size_graph_of(session, bucket=LATE):
    compiler = source_of(session).compiler
    return compiler.size_graph(compiler.plan.cases[0].stages[0].key, bucket)


@DEVICES
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_a_device_gets_the_numbers_of_the_cpu(name, merge, provider):
    check_positions(session := on(provider, source := on_sizes(FORMS[name]), merge=merge), source)
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


def test_webgpu_gets_the_buckets_of_the_cpu():
    source = on_sizes(FORMS["buckets of distances"])
    check_positions(session := on(WEBGPU, source), source, tolerance=0)
    assert size_graph_of(session)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Sub(all, rows)  b = Abs(a)  c = Min(b, 8)  k = Gather(float[9], c)",
        "a = Less(rows, all)  b = Where(a, -3e38, 0.0)  c = Add(b, x)  k = Softmax(c)",
        "a = Less(rows, all)  b = Cast<to=1>(a)  c = Mul(b, -60000.0)  k = Max(c, x)",
        """a = Less(rows, all)  b = Where(a, -3e38, 0.0)  c = Gather(float[5000], all)
        d = Add(c, b)  k = Max(d, x)""",
        "a = Less(rows, all)  b = Where(a, -3e38, 0.0)  c = Equal(b, 0.0)  k = Cast<to=1>(c)",
        "a = Gather(float[5000,16], own)  b = MatMul(a, float[16,16])  k = Add(b, float[16])",
    ],
    ids=[
        "distances",
        "a chosen mask",
        "a scaled mask",
        "a masked bias",
        "a mask of a mask",
        "a layer",
    ],
)
def test_what_is_harmless_needs_no_size_graph(nodes):
    check_positions(session := on(QNN, source := on_sizes(nodes)), source, [3001], 0.03)
    assert size_graph_of(session) is None


@pytest.mark.parametrize("dtype", ["int64", "float"])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(t, back)",
        "y = GatherElements(t, back)",
        "i = Neg(s)  y = Gather(t, i)",
        "i = Gather(backwards, r)  y = Gather(t, i)",
        "u = Gather(t, r)  i = Unsqueeze(back, last)  y = ScatterND(t, i, u)",
    ],
)
def test_sizes_count_from_the_end_of_data(nodes, dtype):
    source = model(
        f"""g (float[n] x, {dtype}[12] t) => (y) <int64 zero = {{0}}, int64 one = {{1}}> {{
        s = Size(x)  r = Range(zero, s, one)  back = Sub(r, s)  {nodes} }}""",
        backwards=-1 - np.arange(300) % 12,
        last=np.array([1]),
    )
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 8}, check=False)
    table = np.arange(12).astype(np.float32 if dtype == "float" else dtype)
    check(session, plain(source), {"x": np.zeros(5, np.float32), "t": table}, 1e-3)


def test_data_counts_from_the_end_of_integers_that_follow_from_sizes():
    source = Case("int64[n] i", "s = Size(i)  t = Mul(s, [1, 2, 3, 4])  y = Gather(t, i)").model
    source = source.SerializeToString()
    check(on(QNN, source, {"n": 8}), plain(source), {"i": np.array([-1, 0, -4, 3, -2])})


@pytest.mark.parametrize(
    ("nodes", "way"),
    [
        *(("y = Div(x, large)", way) for way in ("alone", "merged", "exported")),
        ("a = Expand(large, [4])  b = Neg(a)  y = Div(x, b)", "alone"),
        ("a = Mul(f, 4000.0)  y = Div(x, a)", "merged"),
        ("a = Pow(f, 20.5)  y = Div(x, a)", "alone"),
        ("a = Mul(large, [0.0, 1.0, 0.0, 0.0])  b = Add(x, a)  y = ArgMax<axis=-1>(b)", "merged"),
        ("a = Cast<to=10>(large)  b = Cast<to=10>(x)  y = Less(b, a)", "merged"),
        ("y = Less(x, large)", "exported"),
        ("a = Mul(f, 4.0)  b = Exp(a)  c = Sub(x, b)  y = Sign(c)", "alone"),
        ("c = Less(x, 0.0)  a = Where(c, large, x)  y = Greater(a, 1.0)", "alone"),
    ],
)
def test_a_size_that_is_too_large_for_a_half_may_meet_data(nodes, way, tmp_path):
    nodes = f"s = Shape<start=1,end=2>(x)  f = Cast<to=1>(s)  large = Mul(f, 1e5)  {nodes}"
    source = Case("float[b,n,4] x", nodes, outputs="y").model.SerializeToString()
    dims = {"b": 2, "n": 8}
    session = dynshape.InferenceSession(
        source, None, [need(QNN)], dims=dims, check=False, merge=way == "merged"
    )
    if way == "exported":
        dynshape.export(source, tmp_path / "out.onnx", dims=dims)
        session = plain_on(QNN, tmp_path / "out.onnx")
    feeds = {"x": np.arange(-10, 10, dtype=np.float32).reshape(1, 5, 4)}
    got, expected = (each.run(None, feeds) for each in (session, plain(source)))
    np.testing.assert_allclose(got, expected, 2e-3, 1e-10)


@pytest.mark.parametrize("nodes", ["a = Neg(total)", "a = Pow(total, 0.7)", "a = ReduceSum(keys)"])
def test_a_division_by_a_small_size_stays_on_the_device(nodes):
    source = on_sizes(f"{nodes}  k = Div(x, a)")
    check_positions(on(QNN, source), source, [38])


def test_a_masked_encoder_needs_no_size_graph():
    session = on(QNN, encoder(), dims := {"batch_size": 2, "sequence_length": 16})
    assert size_graph_of(session, dims) is None


def test_a_loop_that_reads_data_needs_no_size_graph():
    source = load("control__loop_over_length")[0].SerializeToString()
    assert size_graph_of(on(QNN, source, {"seq": 8}), {"seq": 8}) is None


def test_the_cpu_provider_needs_no_size_graph():
    session = dynshape.InferenceSession(on_sizes(FORMS["rotary angles"]), dims=LATE)
    assert size_graph_of(session) is None


@DEVICES
def test_an_output_that_follows_from_sizes_is_not_rounded(provider):
    source = on_sizes("a = Mul(at, 0.37)  k = Transpose(a)  j = Identity(k)", "y, k, j")
    (_, *got), (_, *expected) = (
        each.run(None, request(3001)) for each in (on(provider, source), plain(source))
    )
    np.testing.assert_array_equal(got, expected)


@DEVICES
def test_a_branch_that_is_not_taken_may_divide_by_zero(provider):
    source = on_sizes("""sum = ReduceSum<keepdims=0>(x)  c = Less(sum, 0.0)  k = If(c) <
        then_branch = a () => (u) { z = Sub(rows, 39)  r = Div(1000, z)  w = Cast<to=1>(r)
            u = Mul(w, x) },
        else_branch = b () => (v) { v = Neg(x) }>""")
    session = dynshape.InferenceSession(source, None, [need(provider)], dims=LATE, check=False)
    check_positions(session, source, [38])
    taken = request(50) | {"x": -request(50)["x"]}
    np.testing.assert_allclose(session.run(None, taken), plain(source).run(None, taken), 5e-3)


def test_an_output_that_is_a_size_is_not_narrowed():
    source = on_sizes("j = Mul(t, 10000000)  k = Neg(x)", "y, j")
    assert on(OPENVINO, source).run(["j"], request(2997))[0].tolist() == [3 * 10**10]


@pytest.mark.parametrize("merge", [False, True])
def test_doubles_from_sizes_may_meet_data(merge):
    source = on_sizes("""a = Cast<to=11>(rows)  b = Sin(a)  c = Cast<to=11>(x)  d = Mul(b, c)
        k = Cast<to=1>(d)""")
    providers, chosen = [need(QNN)], {"dims": LATE, "check": False, "merge": merge}
    check_positions(dynshape.InferenceSession(source, None, providers, **chosen), source, [3001])


@pytest.mark.parametrize("exported", [False, True])
def test_a_node_that_is_left_to_the_cpu_gets_unrounded_numbers(exported, tmp_path):
    source = on_sizes("""a = Div(at, 4100.0)  b = Expand(a, [1, 2])  grid = Unsqueeze(b, [0, 1])
        first = ReduceSum(x)  image = Add(first, float[1,1,2,2000])
        c = GridSample<mode="bicubic">(image, grid)  d = Squeeze(c, [0, 1])  k = Transpose(d)""")
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims=LATE, check=False)
    if exported:
        dynshape.export(source, tmp_path / "out.onnx", dims=LATE)
        session = plain_on(QNN, tmp_path / "out.onnx")
    check_positions(session, source, [3001], 0.01)


@DEVICES
@pytest.mark.parametrize("name", ["rotary angles", "a floor"])
def test_packed_requests_count_their_own_positions(name, provider):
    nodes = f"""s = Shape<start=1,end=2>(x)  end = Squeeze(s)  p = Range(0, end, 1)
        q = Unsqueeze(p, [1])  rows = Add(q, end)  at = Cast<to=1>(rows)
        {FORMS[name]}  y = Mul(x, k)"""
    source = Case("float[b,n,1] x", nodes, outputs="y").model.SerializeToString()
    session = on(provider, source, {"b": 2, "n": 1024}, merge=True)
    requests = [{"x": np.ones((1, n, 1), np.float32)} for n in (900, 11, 700, 7)]
    for got, feeds in zip(session.run_many(None, requests), requests, strict=True):
        np.testing.assert_allclose(got, plain(source).run(None, feeds), atol=5e-3)
    assert [bucket.runs for bucket in session.stats().buckets] == [1]


@pytest.mark.parametrize("name", ["a difference", "a small divisor"])
def test_a_dim_that_is_not_padded_counts_too(name):
    source = on_sizes(FORMS[name])
    check_positions(on(QNN, source, {"n": 4, "past": "exact"}), source, [7001])


def test_with_no_optimiser_an_angle_is_exact_too():
    source, chosen = on_sizes("a = Mul(at, [1000.0, 3.0])  k = Sin(a)"), options(NO_CPU)
    chosen.graph_optimization_level = type(chosen.graph_optimization_level).ORT_DISABLE_ALL
    session = dynshape.InferenceSession(source, chosen, [need(QNN)], dims=LATE, check=False)
    check_positions(session, source)


def test_what_follows_from_sizes_through_a_host_stage_is_not_rounded():
    source = on_sizes("""a = Cast<to=1>(own)  b = Unique(a)  c = Unsqueeze(b, [1])
        d = Mul(c, [0.3333, 0.79])  e = Sin(d)  f = Mul(e, x)  k = MatMul(f, float[2,2])""")
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims=LATE, check=False)
    check_positions(session, source, [3001])


def test_the_check_on_the_device_passes_such_a_graph():
    source = on_sizes(FORMS["rotary angles"])
    session = dynshape.InferenceSession(source, *arguments(QNN), dims=LATE)
    check_positions(session, source, [3001])
    assert session.stats().buckets[0].error < 5e-3


def test_a_warm_start_has_its_size_graph_with_no_analysis(tmp_path, monkeypatch):
    source = on_sizes(FORMS["rotary angles"])
    on(QNN, source, cache_dir=tmp_path).warmup()
    monkeypatch.delattr(Compiler, "_analyse")
    check_positions(session := on(QNN, source, cache_dir=tmp_path), source)
    assert session.stats().compiles == 0


@DEVICES
def test_a_bundle_has_its_size_graphs(provider, tmp_path):
    source = on_sizes(FORMS["rotary angles"])
    dynshape.build(source, tmp_path / "b", *arguments(provider), dims=LATE | {"n": [3, 4]})
    check_positions(dynshape.InferenceSession(tmp_path / "b", *arguments(provider)), source)

    class OnDevice(Program):
        def opened(self, file):
            is_graph = file == self.bucket["graph"]
            return plain_on(provider, self.folder / file) if is_graph else super().opened(file)

    check_positions(OnDevice(tmp_path / "b"), source)


@pytest.mark.parametrize("provider", [QNN, OPENVINO, "CPUExecutionProvider"])
@pytest.mark.parametrize("name", [name for name in FORMS if name != "in a branch"])
def test_an_export_for_any_provider_is_right_on_each(name, provider, tmp_path):
    source, path = on_sizes(FORMS[name]), tmp_path / "out.onnx"
    need(provider)
    dynshape.export(source, path, dims={"n": 3, "past": 300})
    check_positions(plain_on(provider, path), source, [38, 299])


@pytest.mark.parametrize("name", ["rotary angles", "rates by length", "doubles"])
def test_a_core_looks_up_late_positions(name, tmp_path):
    source, path = on_sizes(FORMS[name]), tmp_path / "core.onnx"
    described = dynshape.export(
        source, path, dims=LATE | {"n": 3}, core=True, providers=[need(QNN)]
    )
    feeds = request(3001) | {"old": np.zeros((4096, 1), np.float32)}
    for each, form in described["size_inputs"].items():
        values = [eval(text, {"n": 3, "past": 3001}) for text in form["elements"]]
        feeds[each] = np.array(values, form["dtype"]).reshape(form["shape"])
    (got,), (expected,) = (
        plain_on(QNN, path).run(None, feeds),
        plain(source).run(None, request(3001)),
    )
    np.testing.assert_allclose(got, expected, rtol=5e-3, atol=5e-3)


WIDE = {"n": 64, "past": 4096}  # No table holds a matrix of these.


@pytest.mark.parametrize("name", ["a difference", "a reciprocal", "a tangent", "a norm"])
def test_with_no_room_for_a_table_an_export_keeps_steps_on_the_cpu(name, tmp_path):
    dynshape.export(source := on_sizes(FORMS[name]), tmp_path / "out.onnx", dims=WIDE)
    check_positions(plain_on(QNN, tmp_path / "out.onnx"), source, [3001])


@pytest.mark.parametrize(
    "nodes", ["k = Div(keys, total)", "a = Sub(all, rows)  b = Cast<to=1>(a)  k = Mul(b, 0.25)"]
)
def test_with_no_room_for_a_table_a_core_may_round_a_product(nodes, tmp_path):
    assert dynshape.export(on_sizes(nodes), tmp_path / "core.onnx", dims=WIDE, core=True)


@pytest.mark.parametrize(
    ("name", "core"),
    [
        ("a difference", True),
        ("a tie in a quotient", False),
        ("a wide comparison", False),
        ("a remainder of floats", False),
    ],
)
def test_an_export_that_a_device_could_spoil_is_refused(name, core, tmp_path):
    with pytest.raises(dynshape.UnsafePaddingError, match="what a device would round"):
        dynshape.export(on_sizes(FORMS[name]), tmp_path / "out.onnx", dims=WIDE, core=core)


def test_strings_are_no_sizes(tmp_path):
    source = Case("string[n] x", "Cast<to=1>(x)").model.SerializeToString()
    assert dynshape.export(source, tmp_path / "out.onnx", dims={"n": 8})["sizes"] == {"n": 8}
