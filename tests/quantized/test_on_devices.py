"""Quantised models in QNN's emulator and on OpenVINO."""

import json
from functools import partial

import numpy as np
import pytest

import dynshape
from tests.models import check, floats, model, plain
from tests.quantized.kit import dims, qdq, quantised, requests, share_of_error
from tests.rules import harness
from tests.rules.cases import Case
from tests.rules.test_fusions import SATURATING
from tests.runtime.kit import NO_CPU, OPENVINO, QNN, need, options

_FLOAT_TYPES = (0x0216, 0x0232)  # QNN's codes for half and single precision.

# The check on the device would hide a fault of a repair behind a fallback.
unchecked = partial(dynshape.InferenceSession, check=False)


def float_nodes(dump):
    """The nodes of QNN's own graph that read a float and make one."""
    documents = (json.loads(path.read_text()) for path in dump.rglob("*.json"))
    (graph,) = (each["graph"] for each in documents if "nodes" in each.get("graph", ()))
    real = {name for name, x in graph["tensors"].items() if x["data_type"] in _FLOAT_TYPES}
    nodes = graph["nodes"].values()
    return [n["type"] for n in nodes if real & {*n["input_names"]} and real & {*n["output_names"]}]


def check_all(name, bits, providers, entries=None, dump=None):
    """The provider has errors of its own, so the last request also runs on it without padding."""
    source, opened = qdq(name, bits), partial(unchecked, providers=providers)
    session = opened(source, options(entries), dims=dims(name), dump_dir=dump)
    for feeds in requests(name):
        expected = plain(source).run(None, feeds)
        assert (error := share_of_error(session.run(None, feeds), expected)) < 0.03
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)
    if providers == [QNN]:
        frozen = opened(source, options(entries), dims=dict.fromkeys(dims(name), "exact")).run(
            None, feeds
        )
        assert error < 1.1 * share_of_error(frozen, expected) + (0.005 if bits == 8 else 0.001)


@pytest.mark.parametrize(
    ("name", "bits", "counts"),
    [
        ("convolutions", 16, [0]),
        ("same padding", 16, [0]),
        ("max pool", 16, [0]),
        ("concat", 16, [0]),
        ("extremes", 8, [0]),
        ("attention", 8, [0]),
        ("attention", 16, [0]),
        ("wide scores", 16, [0]),
        ("global pool", 8, [0]),
        ("average pool", 8, [1]),  # The product of the counts along each axis.
        ("sum", 16, [0]),
        ("norm", 16, range(1, 40)),
    ],
)
def test_qnn_takes_the_whole_graph(name, bits, counts, tmp_path):
    check_all(name, bits, [need(QNN)], NO_CPU, tmp_path)
    assert len(float_nodes(tmp_path)) in counts, float_nodes(tmp_path)


def test_qnn_quantises_a_length_in_one_graph():
    source = model(
        "g (float[1, n] x) => (float[1, n] y) "
        "{ s = Shape<start = 1>(x) f = Cast<to = 1>(s) y = Mul(x, f) }"
    )
    sent = [{"x": floats(1, n)} for n in (15, 11, 7)]
    source = quantised(source, sent, 8)
    session = unchecked(source, options(NO_CPU), [need(QNN)], dims={"n": 16})
    for feeds in sent:
        assert share_of_error(session.run(None, feeds), plain(source).run(None, feeds)) < 0.02
    assert session.stats().compiles == 1


@pytest.mark.parametrize(("bits", "width"), [(8, 32), (16, 4)])
def test_qnn_joins_many_short_rows(bits, width):
    source = model(
        f"g (float[2, n, {width}] x) => (float[2, m, {width}] y) "
        "{ t = Tanh(x) y = Concat<axis = 1>(x, t) }"
    )
    source = quantised(source, [feeds := {"x": floats(2, 19, width)}], bits)
    session = unchecked(source, options(NO_CPU), [need(QNN)], dims={"n": 24})
    assert share_of_error(session.run(None, feeds), plain(source).run(None, feeds)) < 0.01
    assert not session.stats().cpu_runs


@pytest.mark.filterwarnings("ignore:.*nodes of the bucket:dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    ("name", "bits"), [("global pool", 8), ("sum", 8), ("extremes", 8), ("norm", 8), ("norm", 16)]
)
def test_openvino_keeps_the_zero_point(name, bits):
    check_all(name, bits, [need(OPENVINO)])


@pytest.mark.filterwarnings("ignore:.*nodes of the bucket:dynshape.DynshapeWarning")
@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
def test_openvino_takes_an_extreme_with_a_scale_for_each_channel(op):
    source = model(
        "g (float[1, 2, n] x) => (y) <float[2] steps = {0.02, 0.03}, uint8[2] zeros = {100, 128}, "
        "float step = {0.05}, uint8 zero = {100}> {"
        "q = QuantizeLinear(x, steps, zeros) d = DequantizeLinear(q, steps, zeros) "
        f"m = {op}<axes = [2]>(d) r = QuantizeLinear(m, step, zero) "
        "y = DequantizeLinear(r, step, zero) }"
    )
    session = unchecked(source, None, [need(OPENVINO)], dims={"n": 16})
    check(session, plain(source), {"x": floats(1, 2, 5)}, tolerance=0.06)


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(
    "start",
    ["d = Relu(x)", "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero)"],
)
def test_qnn_takes_the_log_of_a_padded_softmax(start, merge):
    source = model(
        "g (float[b, 4, n] x) => (y) <float step = {0.02}, uint8 zero = {128}> "
        f"{{ {start} y = LogSoftmax(d) }}"
    )
    session = unchecked(source, options(NO_CPU), [need(QNN)], dims={"b": 1, "n": 16}, merge=merge)
    check(session, plain(source), {"x": floats(1, 4, 3)}, tolerance=0.06)


@pytest.mark.filterwarnings("ignore:.*nodes of the bucket:dynshape.DynshapeWarning")
@pytest.mark.parametrize(("shape", "sizes"), [("n", [5]), ("1, n", [1, 5]), ("2, n, 3", [2, 5, 3])])
def test_openvino_compiles_a_concat_of_channels(shape, sizes):
    source = model(
        f"g (float[{shape}] x) => (y) <float step = {{0.05}}, uint8 zero = {{100}}> {{"
        "q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) "
        f"c = Concat<axis = {sizes.index(5)}>(d, d) y = Tanh(c) }}"
    )
    session = unchecked(source, None, [need(OPENVINO)], dims={"n": 8})
    check(session, plain(source), {"x": floats(*sizes)}, tolerance=0.06)
    assert not session.stats().cpu_runs


@pytest.mark.parametrize(
    ("x", "wanted"),
    [
        ("float[1, 1, 1, 1, 1, 2, n]", "node 'y/repair.*ReduceSum node 'y': set the padding to 0"),
        ("double[n]", "repairs include ReduceSum: set the padding to 0"),  # QNN names no node.
    ],
)
def test_a_compile_that_fails_on_a_repair_names_it(x, wanted):
    source = model(f"g ({x} x) => (y) {{ e = Exp(x) y = ReduceSum(e) }}")
    session = unchecked(source, options(NO_CPU), [need(QNN)], dims={"n": 8})
    with pytest.raises(dynshape.ProviderError, match=wanted):
        session.warmup()


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_layer_that_qnn_leaves_in_a_branch_on_the_cpu_does_not_saturate():
    """At fixed sizes the If is gone, and the layer runs on the NPU."""
    nodes = (
        "n = Shape<end=1>(x); many = Greater(n, [2]); u = If(many) <then_branch = a () => (r) "
        f"{{ {SATURATING} }}, else_branch = b () => (o) {{ o = Neg(x) }}>; y = Abs(u)"
    )
    case = Case("float[n,2,6] x", nodes, values={"x": (0.2, 1)})
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    session = unchecked(case.model.SerializeToString(), options(), [need(QNN)], dims={"n": 8})
    expected = harness.plain(case.model, optimized=False)(feeds)["y"]
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=0.12)
