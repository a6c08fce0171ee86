import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import dynshape
from dynshape import ConfigError, UnsafePaddingError
from dynshape._cli import main
from dynshape._compile.passes import signature_of
from dynshape._runtime.providers import installation
from dynshape._sizes import Point, call, dim
from dynshape._sizes.functions import FUNCTIONS
from dynshape._tools.export import check as trial
from dynshape._tools.export import wrapper
from dynshape._tools.export.sizes import SizeNodes
from dynshape._trials import varied_inputs
from tests.models import (
    assert_same,
    centring,
    check,
    decoder,
    detector,
    encoder,
    floats,
    model,
    plain,
    tokens,
)
from tests.rules.test_hazards import MISOPTIMIZED
from tests.runtime.kit import CPU, OPENVINO, QNN, TOLERANCE, emulator, need, options

HAZARDS = sorted((Path(__file__).parents[1] / "rules" / "hazards").glob("*.onnxtxt"))
DIMS = {"batch_size": 2, "sequence_length": [8, 16]}


@pytest.fixture
def exported(tmp_path):
    dynshape.export(encoder(), path := tmp_path / "exported.onnx", dims=DIMS)
    return path


def test_an_export_has_the_models_inputs_and_answers(exported):
    onnx.checker.check_model(exported, full_check=True)
    ours, theirs = onnx.load(exported).graph, onnx.load_from_string(encoder()).graph
    assert (ours.input, ours.output) == (theirs.input, theirs.output)
    for batch, length in [(1, 1), (2, 16), (1, 9), (2, 15)]:
        check(plain(exported), plain(encoder()), tokens(batch, length))


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (tokens(1, 17), "sequence_length_is_over_its_maximum_of_16"),
        (tokens(3, 4), "batch_size_is_over_its_maximum_of_2"),
        (tokens(1, 4) | {"input_ids": np.ones((1, 5), np.int64)}, "inputs_disagree"),
    ],
)
def test_a_request_that_does_not_fit_fails(exported, feeds, message):
    with pytest.raises(Exception, match=message):
        plain(exported).run(None, feeds)


def test_an_export_needs_only_onnxruntime(exported):
    script = (
        "import sys; sys.modules['dynshape'] = sys.modules['onnx'] = None\n"
        "import numpy as np, onnxruntime as ort\n"
        "ids = np.ones((1, 5), np.int64)\n"
        "session = ort.InferenceSession(sys.argv[1])\n"
        "print(session.run(None, {'input_ids': ids, 'attention_mask': ids})[0].shape)"
    )
    printed = subprocess.check_output([sys.executable, "-I", "-c", script, exported], text=True)
    assert printed.strip() == "(1, 5, 8)"


# A request that fails such a check runs again unpadded, which only a session can do.
CHECK_THEIR_DATA = {"composite__image_tokens_into_text", "layout__slice_runtime_offset"}


@pytest.mark.parametrize("path", HAZARDS, ids=lambda path: path.stem)
def test_every_hazard_that_is_padded_exports_exactly(path, tmp_path):
    proto = onnx.parser.parse_model(path.read_text())
    source, signature = proto.SerializeToString(), signature_of(proto.graph)
    dims, output = dict.fromkeys(signature.dims, 16), tmp_path / "exported.onnx"
    if dynshape.analyze(source).leaks or path.stem in CHECK_THEIR_DATA:
        cause = "checks the data" if path.stem in CHECK_THEIR_DATA else "cannot be exported"
        with pytest.raises(UnsafePaddingError, match=cause):
            dynshape.export(source, output, dims=dims)
        return
    if any(not each.domain and each.version < 11 for each in proto.opset_import):
        with pytest.raises(ConfigError, match="needs opset 11"):
            dynshape.export(source, output, dims=dims)
        return
    dynshape.export(source, output, dims=dims)
    session, oracle, rng = plain(output), plain(source), np.random.default_rng(0)
    if path.stem in MISOPTIMIZED:  # onnxruntime without its optimiser is right too.
        level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        oracle = ort.InferenceSession(source, options(graph_optimization_level=level), [CPU])
    for size in (16, 12, 8):
        feeds = varied_inputs(signature.layouts(dict.fromkeys(dims, size)), rng)
        feeds = {
            n: x + 1 if x.dtype.kind in "iu" and "mask" not in n else x for n, x in feeds.items()
        }
        check(session, oracle, {name: np.asarray(x) for name, x in feeds.items()})


def test_values_that_padding_would_change_fail_and_are_described(tmp_path):
    source = model("g (float[n] x) => (float[1] y) { y = ReduceMax(x) }")
    described = dynshape.export(source, path := tmp_path / "out.onnx", dims={"n": 8})
    assert described["must_not_be_nan"] == ["x"]
    check(plain(path), plain(source), {"x": np.float32([1, np.inf, 2])})
    with pytest.raises(Exception, match="an_input_holds_NaN"):
        plain(path).run(None, {"x": np.float32([1, np.nan, 2])})


def test_the_core_can_be_driven_from_its_description(tmp_path):
    returned = dynshape.export(centring(), tmp_path / "core.onnx", dims={0: 2, 1: 8}, core=True)
    description = json.loads((tmp_path / "core.json").read_text())
    assert description == returned
    assert (description["format"], description["sizes"]) == (1, {"batch": 2, "seq": 8})
    assert description["real_outputs"] == {"y": ["batch", "seq"], "mean": ["batch", 1]}
    values = {"seq": 5, "divide(seq, bucket.seq)": 5 / 8}
    feeds = {"x": np.pad(floats(1, 5), [(0, 1), (0, 3)])}
    for name, each in description["size_inputs"].items():
        elements = [values[formula] for formula in each["elements"]]
        feeds[name] = np.array(elements, each["dtype"]).reshape(each["shape"])
    y, mean = plain(tmp_path / "core.onnx").run(None, feeds)
    assert_same([y[:1, :5], mean[:1]], plain(centring()).run(None, {"x": floats(1, 5)}))


def plain_on(provider, path):
    own = options({"session.record_ep_graph_assignment_info": "1"}, log_severity_level=4)
    settings = emulator() if need(provider) == QNN else {}
    if provider == OPENVINO:  # On one thread, it hides the failure of a node.
        settings = {"load_config": json.dumps({"CPU": {"INFERENCE_NUM_THREADS": "1"}})}
    if devices := installation.plugin_devices(provider):
        own.add_provider_for_devices(devices[:1], settings)
        return ort.InferenceSession(path, own, enable_fallback=0)
    return ort.InferenceSession(path, own, [(provider, settings)], enable_fallback=0)


@pytest.mark.parametrize("provider", [CPU, QNN])
@pytest.mark.parametrize(
    ("nodes", "large"),
    [("ReduceMean<axes = [1]>(x)", 2**29), ('Pad<mode = "edge">(x, pads)', 2**40)],
)
def test_integers_that_a_device_would_wrap_fail(provider, nodes, large, tmp_path):
    source = model(f"g (int64[1, n] x) => (y) {{ y = {nodes} }}", pads=np.array([0, 0, 0, 2]))
    dynshape.export(source, path := tmp_path / "out.onnx", dims={"n": 8})
    session, x = plain_on(provider, path), np.arange(1, 7)[None]
    check(session, plain(source), {"x": x * 100})
    for sign in (1, -1):
        with pytest.raises(Exception, match=r"too_large_a_number|out_of_range"):
            session.run(None, {"x": sign * (x + large)})


def test_an_index_beside_another_output_loads_on_openvino(tmp_path):
    source = model("g (float[n, 2] x) => (y, z) { a = Add(x, x) y = ArgMax(a) z = Relu(a) }")
    dynshape.export(source, path := tmp_path / "out.onnx", dims={"n": 8})
    check(plain_on(OPENVINO, path), plain(source), {"x": floats(5, 2)}, TOLERANCE[OPENVINO])


STRIDED_MEAN = model(
    """g (float[1,2,h,w] x, float[1,2,h,w] z) => (float[1,2,a,b] c, float[1,2,1,1] y) {
        s = Add(x, z)  c = Conv<strides = [3, 1]>(s, k)  y = GlobalAveragePool(c) }""",
    k=np.eye(2, dtype=np.float32).reshape(2, 2, 1, 1),
)


@pytest.mark.parametrize("provider", [QNN, OPENVINO])
def test_an_export_is_right_or_fails_on_a_provider(provider, tmp_path):
    """The sum and the count overflow half precision, and so would a quotient of the height."""
    need(provider)
    dynshape.export(STRIDED_MEAN, path := tmp_path / "out.onnx", dims={"h": 8200, "w": 32})
    session = plain_on(provider, path)
    x = np.ones((1, 2, 8195, 30), np.float32)
    check(session, plain(STRIDED_MEAN), {"x": x, "z": x}, tolerance=5e-2)
    for width, other in (33, 33), (64, 64), (5, 6):
        with pytest.raises(Exception, match=r"dynshape/(w_is_over|the_sizes_of|the_request_must)"):
            session.run(None, {"x": floats(1, 2, 4, width), "z": floats(1, 2, 4, other)})


@pytest.mark.parametrize("provider", [CPU, OPENVINO])
@pytest.mark.parametrize("name", ["shape__int32_length_hash", "layout__resize_align_corners"])
def test_sizes_that_need_64_bits_are_right_at_every_size(provider, name, tmp_path):
    need(provider)
    proto = onnx.parser.parse_model(next(x for x in HAZARDS if x.stem == name).read_text())
    source, signature = proto.SerializeToString(), signature_of(proto.graph)
    dynshape.export(source, path := tmp_path / "out.onnx", dims=dict.fromkeys(signature.dims, 16))
    session, rng = plain_on(provider, path), np.random.default_rng(0)
    for size in range(2, 17):
        layouts = signature.layouts(dict.fromkeys(signature.dims, size))
        check(session, plain(source), varied_inputs(layouts, rng), TOLERANCE[provider])


@pytest.mark.parametrize("provider", [CPU, QNN])
def test_a_row_that_is_all_masked_is_right_with_and_without_infinities(provider, tmp_path):
    need(provider)
    source = model("g (float[1,2,n] x) => (float[1,2,n] y) { y = Softmax(x) }")
    dynshape.export(source, path := tmp_path / "out.onnx", dims={"n": 8})
    lowest = np.finfo(np.float32 if provider == CPU else np.float16).min
    told_apart = [lowest, -np.inf, -1e30] if provider == CPU else [0, 1, 2]
    x = np.array([[[lowest] * 3, told_apart]], np.float32)
    check(plain_on(provider, path), plain(source), {"x": x}, tolerance=1e-2)


@pytest.mark.parametrize("provider", [CPU, QNN])
def test_a_mean_of_flags_that_are_all_set_is_one(provider, tmp_path):
    need(provider)
    path = next(each for each in HAZARDS if each.stem == "conv__avgpool_flags_erosion")
    source = onnx.parser.parse_model(path.read_text()).SerializeToString()
    dynshape.export(source, output := tmp_path / "out.onnx", dims={0: 1, 2: 16, 3: 16})
    check(plain_on(provider, output), plain(source), {"x": np.ones((1, 1, 9, 12), np.float32)})


def test_a_mean_that_suits_half_precision_still_rounds_once_on_the_cpu(tmp_path):
    source = model("g (float[n] x) => (float[1] y) { m = ReduceMean(x)  y = Ceil(m) }")
    dynshape.export(source, path := tmp_path / "out.onnx", dims={"n": 37})
    session, oracle = plain(path), plain(source)
    for length, value in itertools.product(range(1, 38), (1, 3, 7)):
        check(session, oracle, {"x": np.full(length, value, np.float32)})


def test_an_export_for_one_provider_has_only_its_repairs(tmp_path, capsys):
    (source := tmp_path / "model.onnx").write_bytes(encoder())
    counts = {}
    for provider in (None, CPU, "CoreMLExecutionProvider"):  # It need not be installed.
        flags = ["--provider", provider] if provider else []
        output, dims = tmp_path / "out.onnx", ["--dim", "0=2", "--dim", "1=16"]
        assert main(["export", str(source), "--output", str(output), "--json", *dims, *flags]) == 0
        assert json.loads(capsys.readouterr().out)["provider"] == provider
        check(plain(output), plain(encoder()), tokens(1, 9))
        counts[provider] = len(onnx.load(output).graph.node)
    assert counts[CPU] < counts[None]
    with pytest.raises(ConfigError, match=r"does not know QNN\. .* QNNExecutionProvider"):
        dynshape.export(source, output, dims=DIMS, providers=["QNN"])


@pytest.mark.parametrize("first", ["Tanh", "Identity"])
def test_an_int8_export_loads_with_the_optimiser_on(tmp_path, first):
    source = model(
        f"""g (float[n,2] x) => (float[n,2] y) <float s = {{0.05}}, int8 z = {{-3}}> {{
            r = {first}(x)  q = QuantizeLinear(r, s, z)  y = DequantizeLinear(q, s, z) }}""",
        opset=21,
    )
    dynshape.export(source, path := tmp_path / "out.onnx", dims={"n": 8})
    check(plain(path), plain(source), {"x": floats(3, 2)})


LONG = "  ".join(f"t{i + 1} = Softsign(t{i})" for i in range(20))
BRANCHES_ON_A_SIZE = model(
    """g (float[1,n] x, bool[1] cached, float[1,p] old) => (float[1,n] y, float[1,t] new)
    <int64[1] one = {1}> {
        new = Concat<axis = 1>(old, x)  count = Shape<start = 1>(x)
        single = Equal(count, one)  c = And(cached, single)
        y = If(c) <then_branch = a () => (float[1,n] o) { t0 = Neg(x) LONG o = Neg(t20) },
                   else_branch = b () => (float[1,n] o) { o = Abs(x) }> }""".replace("LONG", LONG)
)


def export_cores(folder):
    keywords = {"dims": {"n": 4, "p": 8}, "core": True, "state": {"old": "new"}}
    return dynshape.export(BRANCHES_ON_A_SIZE, folder / "core.onnx", **keywords)["graphs"]


def test_exactly_the_right_core_applies_where_sizes_pick_a_branch(tmp_path):
    graphs = export_cores(tmp_path)
    for cached, n in itertools.product((False, True), (1, 3)):
        names = {"n": n, "p": 2, "is_zero": lambda a: a == 0, "is_natural": lambda a: a >= 0}
        (graph,) = (
            each
            for each in graphs
            if each["when"] == {"cached": [cached]}
            and all(eval(text, names) for text in each["requirements"])
        )
        operators = {node.op_type for node in onnx.load(tmp_path / graph["file"]).graph.node}
        assert ("Softsign" in operators) == (cached and n == 1)


def test_a_decoders_core_that_answers_wrongly_is_not_written(tmp_path, monkeypatch):
    """Here the trial's last core gets its new positions wrong."""
    run_core = trial._run_core

    def faulty(core, stage, *others):
        results = run_core(core, stage, *others)
        is_last = any(step.op == "Softsign" for step in stage.program.steps)
        return results | {"new": results["new"] + is_last}

    monkeypatch.setattr(trial, "_run_core", faulty)
    with pytest.raises(UnsafePaddingError, match="would be wrong: new differs"):
        export_cores(tmp_path)
    assert not any(tmp_path.iterdir())


def test_the_core_of_an_export_lands_on_qnn(exported):
    session = plain_on(QNN, exported)
    parts = session.get_provider_graph_assignment_info()
    left = [node.name for p in parts if p.ep_name.startswith("CPU") for node in p.get_nodes()]
    assert all(name.startswith("dynshape/") for name in left)
    check(session, plain(encoder()), tokens(1, 9), tolerance=5e-2)


@pytest.mark.parametrize("providers", [None, [QNN]])
def test_an_export_samples_between_the_right_pixels_in_either_precision(providers, tmp_path):
    source = model(
        "g (float[1, 1, 2, n] x, float[1, 1, 32, 2] at) => (y)"
        ' { y = GridSample<align_corners = 1, padding_mode = "border">(x, at) }'
    )
    dynshape.export(source, path := tmp_path / "out.onnx", dims={"n": 2048}, providers=providers)
    at = np.linspace(-1, 1, 64).astype(np.float16).astype(np.float32).reshape(1, 1, 32, 2)
    at[0, 0, 1, 0] = 5000
    feeds = {"x": floats(1, 1, 2, 1001), "at": at}
    check(plain(path.read_bytes()), plain(source), feeds, tolerance=1e-6)
    check(plain_on(QNN, path), plain(source), feeds, tolerance=0.03)


def test_an_export_checks_an_input_of_a_fixed_shape_before_qnn_narrows_it(tmp_path):
    source = model("g (float[n, n] x, int64 k) => (y) { y = Trilu(x, k) }")
    dynshape.export(source, path := tmp_path / "out.onnx", dims={"n": 8}, providers=[QNN])
    session = plain_on(QNN, path)
    check(session, plain(source), {"x": floats(3, 3), "k": np.array(1)}, tolerance=1e-2)
    with pytest.raises(Exception, match="dynshape/an_input_holds"):
        session.run(None, {"x": floats(3, 3), "k": np.array(2**32)})


def test_large_data_in_a_repair_is_checked_for_openvino_in_half_precision(tmp_path):
    source, path = model("g (int64[1, n] x) => (y) { y = ReduceMax(x) }"), tmp_path / "out.onnx"
    feeds, on_gpu = {"x": np.full((1, 3), 2**40)}, [(OPENVINO, {"device_type": "GPU"})]
    dynshape.export(source, path, dims={"n": 8}, providers=[CPU])
    check(plain(path.read_bytes()), plain(source), feeds)
    dynshape.export(source, path, dims={"n": 8}, providers=on_gpu)
    with pytest.raises(Exception, match="dynshape/an_input_holds"):
        plain(path.read_bytes()).run(None, feeds)


def test_what_cannot_be_exported_is_refused(tmp_path):
    (source := tmp_path / "model.onnx").write_bytes(encoder())
    with pytest.raises(ConfigError, match="batch_size has no largest size"):
        dynshape.export(source, tmp_path / "out.onnx")
    with pytest.raises(ConfigError, match="is the model itself"):
        dynshape.export(source, source, dims=DIMS)
    with pytest.raises(ConfigError, match="Cannot write"):
        dynshape.export(source, tmp_path / "missing" / "out.onnx", dims=DIMS)
    with pytest.raises(UnsafePaddingError, match="NonMaxSuppression"):
        dynshape.export(detector(), tmp_path / "out.onnx", dims={2: 16, 3: 16})
    assert list(tmp_path.iterdir()) == [source] and source.read_bytes() == encoder()


SQUEEZED = "g (float[batch, n] x) => (float y) { s = Squeeze(x) y = ReduceSum<keepdims=0>(s) }"


@pytest.mark.parametrize("core", [False, True])
def test_an_export_that_fails_on_ordinary_requests_is_not_written(tmp_path, core):
    with pytest.raises(UnsafePaddingError, match=r"batch=1, .* would fail, as the Squeeze"):
        dynshape.export(model(SQUEEZED), tmp_path / "out.onnx", dims={0: 4, 1: 8}, core=core)
    assert not any(tmp_path.iterdir())


def test_an_export_that_fails_on_small_requests_says_so(tmp_path):
    source = model("g (float[1,1,n] x) => (float[1,1,m] y) { y = MaxPool<kernel_shape=[4]>(x) }")
    with pytest.warns(dynshape.DynshapeWarning, match="fails if n is below 4"):
        dynshape.export(source, tmp_path / "out.onnx", dims={"n": 8})


def test_an_export_that_answers_wrongly_is_not_written(tmp_path, monkeypatch):
    """Here the wrapper forgets the real sizes, and gives the core those of the bucket."""

    def constants(sizes, formula):
        return sizes.constant(formula.evaluate(Point(sizes.bucket)), formula.dtype)

    monkeypatch.setattr(wrapper, "_computed", constants)
    with pytest.raises(UnsafePaddingError, match="would be wrong: y differs"):
        dynshape.export(centring(), tmp_path / "out.onnx", dims={0: 2, 1: 8})
    assert not any(tmp_path.iterdir())


def test_an_exported_decoder_serves_a_prompt_and_the_steps_after_it(tmp_path):
    dynshape.export(decoder(), path := tmp_path / "out.onnx", dims={0: 1, "seq": 8, "past": 16})
    for seq, past in (5, 0), (1, 5), (3, 6):
        feeds = tokens(1, seq) | {"attention_mask": np.ones((1, past + seq), np.int64)}
        check(plain(path), plain(decoder()), feeds | {f"past{n}": floats(1, past, 8) for n in "01"})


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_function_of_sizes_is_exported(function):
    whole = ("floordiv", "min", "max", "is_natural", "is_zero", "reserved", "counted")
    single = ("is_natural", "is_zero", "sqrt", "round", "round_down", "single", "floor", "truncate")
    n = dim("n") - 5
    first = n if function in whole else call("divide", n, 2)
    count = 1 if function in single else 3 if function == "choose" else 2
    size = call(function, *(first, dim("n") - 3, 7)[:count])
    graph = onnx.GraphProto(name="g", input=[onnx.helper.make_tensor_value_info("n", 7, [1])])
    sizes = SizeNodes(graph, {"n"}, {"n": 16})
    sizes.real["n"] = "n"
    graph.output.add(name=sizes.double(size))
    opsets = [onnx.helper.make_opsetid("", 11)]
    session = plain(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    )
    for real in range(12):
        (result,) = session.run(None, {"n": np.array([real])})
        np.testing.assert_array_equal(result, Point({"n": real}).scalar(size))


def test_an_input_of_integers_with_five_axes(tmp_path):
    source = model("g (int64[1, n, 1, 2, 1] x) => (y) { y = Cast<to = 1>(x) }")
    dynshape.export(source, tmp_path / "out.onnx", dims={"n": 4})
    feeds = {"x": np.arange(6).reshape(1, 3, 1, 2, 1)}
    check(ort.InferenceSession(tmp_path / "out.onnx"), plain(source), feeds)
