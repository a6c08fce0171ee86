"""A quantised model stays quantised, and does all that its float form does."""

import numpy as np
import onnx
import pytest

import dynshape
from dynshape._compile.rules.qdq.grids import Grid
from tests.models import assert_same, check, floats, model, plain
from tests.quantized.kit import dims, outside_groups, qdq, quantised, requests, share_of_error

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")

STEP = "float step = {0.05}, uint8 zero = {120}"


def pair(x, y):
    return f"{y}_q = QuantizeLinear({x}, step, zero) {y} = DequantizeLinear({y}_q, step, zero) "


@pytest.mark.parametrize(("bits", "opset"), [(8, 17), (16, 17), (16, 21)])
@pytest.mark.parametrize("name", ["convolutions", "same padding", "max pool", "concat"])
def test_no_repair_breaks_a_group(name, bits, opset, tmp_path):
    source = qdq(name, bits, opset)
    session = dynshape.InferenceSession(source, dims=dims(name), dump_dir=tmp_path)
    for feeds in requests(name):
        check(session, plain(source), feeds)
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)
    assert outside_groups(tmp_path) == []


@pytest.mark.parametrize("stored", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize("scale", [1e-6, 0.0371, 900.0])
def test_a_finer_grid_spans_the_old_one_and_its_room(stored, scale):
    grid = Grid(float(np.float32(scale)), 7, np.dtype(stored), np.dtype(np.float32))
    low, high = grid.nearest(-np.inf), grid.nearest(np.inf)
    wide = grid.in_16_bits(room_below=24)
    assert grid.is_reversible and wide.is_reversible
    assert wide.nearest(np.inf) >= high - 1e-6 * abs(high)
    assert wide.nearest(-np.inf) <= low - 24 + 1e-6 * abs(low) + wide.scale


def test_a_models_own_infinity_is_not_rounded():
    source = model(
        f"g (float[1, 1, n] x) => (y) <{STEP}, float low = {{-inf}}, int64[6] w = {{0,0,0,0,0,3}}> "
        f"{{ {pair('x', 'd')} p = Pad(d, w, low) y = MaxPool<kernel_shape = [2]>(p) }}"
    )
    check(dynshape.InferenceSession(source, dims={"n": 8}), plain(source), {"x": floats(1, 1, 3)})


def test_the_indices_of_a_max_pool_never_point_at_the_border():
    form = 'kernel_shape = [3], strides = [2], auto_pad = "SAME_LOWER"'
    source = model(
        f"g (float[1, 1, n] x) => (y, i) <{STEP}> {{ {pair('x', 'd')} y, i = MaxPool<{form}>(d) }}"
    )
    feeds = {"x": np.full((1, 1, 5), -100, np.float32)}  # The lowest value of its grid.
    check(dynshape.InferenceSession(source, dims={"n": 8}), plain(source), feeds)


def test_requests_are_packed_in_groups(tmp_path):
    source = model(
        f"g (float[b, n, 4] x) => (y) <{STEP}, int64[1] start = {{0}}> {{"
        f"n = Shape<start = 1, end = 2>(x) p = Slice(table, start, n, start) {pair('p', 'places')}"
        f"{pair('x', 'd')} a = Add(d, places) {pair('a', 'h')} t = Transpose<perm = [0, 2, 1]>(h)"
        f"{pair('t', 'keys')} s = MatMul(h, keys) {pair('s', 'scores')} w = Softmax(scores)"
        f"{pair('w', 'weights')} c = MatMul(weights, h) {pair('c', 'y')} }}",
        table=(32, 4),
    )
    session = dynshape.InferenceSession(
        source, dims={"b": 1, "n": 32}, merge=True, dump_dir=tmp_path
    )
    many = [{"x": floats(1, n, 4) / 4} for n in (3, 8, 1, 5, 7)]
    for feeds, got in zip(many, session.run_many(None, many), strict=True):
        assert_same(got, plain(source).run(None, feeds), tolerance=0.051)  # One step.
    assert [bucket.runs for bucket in session.stats().buckets] == [1]
    assert set(outside_groups(tmp_path)) == {"Where"}  # On the CPU, a softmax takes its -inf.


def test_the_mask_of_a_shared_run_is_in_a_group(tmp_path):
    source = model(
        f"g (float[b, 1, n] x) => (y) <{STEP}> {{ {pair('x', 'd')} s = Sigmoid(d) {pair('s', 'h')}"
        f"{pair('w', 'k')} c = Conv<pads = [1, 1]>(h, k) {pair('c', 'y')} }}",
        w=(1, 1, 3),
    )
    dims = {"b": 2, "n": 8}
    session = dynshape.InferenceSession(source, dims=dims, merge=True, dump_dir=tmp_path)
    many = [{"x": floats(1, 1, n)} for n in (7, 6)]
    for feeds, got in zip(many, session.run_many(None, many), strict=True):
        assert_same(got, plain(source).run(None, feeds), tolerance=0.051)
    assert [bucket.runs for bucket in session.stats().buckets] == [1]
    assert not outside_groups(tmp_path)


def test_a_large_image_is_tiled():
    source = qdq("convolutions", 8)
    session = dynshape.InferenceSession(source, dims={"h": 16, "w": 16})
    check(session, plain(source), {"x": floats(1, 2, 37, 21)})
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


@pytest.mark.parametrize(("last_step", "returned"), [("step", 2), ("coarse", 10)])
def test_a_cache_of_integers_stays_in_place_unless_it_is_rescaled(last_step, returned, tmp_path):
    source = model(
        "g (float[1, n, 4] x, uint8[1, m, 4] past) => (float[1, n, 4] y, uint8[1, t, 4] present) "
        f"<{STEP}, float coarse = {{0.13}}> {{ {pair('x', 'new')}"
        "old = DequantizeLinear(past, step, zero) both = Concat<axis = 1>(old, new)"
        f"present = QuantizeLinear(both, {last_step}, zero)"
        f"values = DequantizeLinear(present, {last_step}, zero)"
        f"top = ReduceMax<axes = [1]>(values) {pair('top', 'most')} y = Sub(new, most) }}"
    )
    session = dynshape.InferenceSession(
        source, dims={"n": 2, "m": 8}, state={"past": "present"}, dump_dir=tmp_path
    )
    stream, past = session.stream(), np.zeros((1, 0, 4), np.uint8)
    for seed, count in enumerate([2, 1, 2, 1]):
        feeds = {"x": floats(1, count, 4, seed=seed)}
        expected, past = plain(source).run(None, feeds | {"past": past})
        assert_same([*stream.run(None, feeds), stream.state["past"]], [expected, past])
    (graph,) = (onnx.load(path).graph for path in tmp_path.rglob("graph.onnx"))
    assert graph.output[1].type.tensor_type.shape.dim[1].dim_value == returned


@pytest.mark.parametrize("bits", [8, 16])
def test_a_quantised_decoder_chats_in_one_graph(bits):
    source = model(
        "g (float[b, n, 4] x, float[b, m, 4] old) => (float[b, n, 4] y, float[b, t, 4] new) {"
        "new = Concat<axis = 1>(old, x) keys = Transpose<perm = [0, 2, 1]>(new) "
        "s = MatMul(x, keys) p = Softmax(s) y = MatMul(p, new) }"
    )
    source = quantised(source, [{"x": floats(1, 4, 4), "old": floats(1, 6, 4)}], bits)
    session = dynshape.InferenceSession(source, dims={"b": 1, "n": 2, "m": 8}, state="auto")
    stream, old = session.stream(), floats(1, 0, 4)
    for seed, count in enumerate([2, 1, 2, 1]):
        feeds = {"x": floats(1, count, 4, seed=seed)}
        expected, old = plain(source).run(None, feeds | {"old": old})
        assert share_of_error(stream.run(None, feeds), [expected]) < 0.02
        stream.truncate(old.shape[1] - 1)
        assert_same([stream.state["old"]], [old := old[:, :-1]])
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


@pytest.mark.parametrize(
    ("name", "bits", "operators"),
    [
        ("attention", 16, set()),
        ("global pool", 8, set()),
        ("global pool", 16, {"GlobalAveragePool"}),
        ("norm", 8, {"InstanceNormalization"}),
    ],
)
def test_explain_names_the_repairs_that_compute_on_floats(name, bits, operators):
    explanation = dynshape.analyze(qdq(name, bits), dims(name))
    assert {group.op for group in explanation.in_floats} == operators
    assert ("computes on floats" in str(explanation)) == bool(operators)


def test_a_mean_of_many_elements_is_too_coarse_in_integers():
    assert dynshape.analyze(qdq("global pool", 8), {"h": 32, "w": 32}).in_floats
