"""Providers that run here, the user's options, and providers that are missing."""

import importlib
import pickle
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from dynshape._errors import ConfigError, DynshapeWarning, ProviderError
from dynshape._model import load_model
from dynshape._runtime import factory
from dynshape._runtime.compiling import Backend, adopt, load_as_configured, reference
from dynshape._runtime.options import entry
from dynshape._runtime.providers import installation
from tests.runtime.kit import (
    CANN,
    CPU,
    NO_CPU,
    OPENVINO,
    QNN,
    WEBGPU,
    Rig,
    bytes_in,
    files_in,
    finish,
    mlp,
    need,
    options,
    parse,
    placed_on,
    start,
)


@pytest.fixture
def made(monkeypatch):
    """The options of each session that is made for a bucket."""
    seen, real = [], factory.InferenceSession

    def spy(graph, sess_options, *arguments, **keywords):
        seen.append(sess_options)
        return real(graph, sess_options, *arguments, **keywords)

    monkeypatch.setattr(factory, "InferenceSession", spy)
    return seen


@pytest.mark.parametrize("provider", [QNN, OPENVINO])
def test_a_name_is_enough_in_a_new_process(provider):
    code = "print(*Rig(None, sys.argv[1], options(NO_CPU)).serve(4).placement)"
    assert finish(start(code, need(provider))).split()[-1] == provider


@pytest.mark.download
@pytest.mark.parametrize("provider", [QNN, OPENVINO])
def test_minilm_runs_wholly_on_the_provider(minilm, provider):
    rig = Rig(minilm, need(provider), options(NO_CPU))
    assert list(rig.serve(1, 8).placement) == placed_on(provider)


def test_the_cpu_may_be_listed_although_fallback_is_off():
    rig = Rig(None, [need(QNN), CPU], options(NO_CPU))
    assert not rig.backend.allows_cpu
    rig.serve(4)


def test_a_node_that_may_not_fall_back_fails_its_bucket():
    rig = Rig(parse("g (float[n] x) => (float[n] y) { y = Sinh(x) }"), need(QNN), options(NO_CPU))
    with pytest.raises(ProviderError, match=f"n=4 failed to compile on {QNN}"):
        rig.serve(4)
    (result,) = rig.backend.on_cpu(rig.model.proto)(["y"], {"x": np.zeros(3, np.float32)}, None)
    assert result.shape == (3,)


def test_openvino_sees_each_refill_of_a_buffer():
    rig = Rig(provider=need(OPENVINO))
    compiled, plain = rig.serve(4), reference(rig.model, rig.model.proto)
    feeds, results = rig.feeds(4), []
    for value in (1, 2, 3):
        feeds["x"][:] = value
        results.append((compiled.run(["y"], feeds, None), plain(["y"], feeds, None)))
    for result, expected in results:
        np.testing.assert_allclose(result, expected, atol=0.05)


def test_openvinos_own_cache_gets_a_folder_for_each_bucket(tmp_path):
    rig = Rig(provider=(need(OPENVINO), {"cache_dir": tmp_path}))
    rig.serve(4)
    rig.serve(8)
    assert len({path.parent for path in files_in(tmp_path)}) == 2


@pytest.mark.parametrize("value", [True, 1, "1", "true"])
def test_built_in_openvino_gets_booleans_as_it_spells_them(value):
    if installation.plugin_devices(need(OPENVINO)):
        pytest.skip("this is the plugin")
    rig = Rig(provider=(OPENVINO, {"disable_dynamic_shapes": value}))
    assert list(rig.serve(4).placement) == [OPENVINO]


def test_a_provider_that_does_not_start_is_an_error():
    with pytest.raises(ProviderError):
        Rig(provider=(need(OPENVINO), {"device_type": "NPU.9"})).serve(4)


def test_a_fallback_is_not_cached_in_the_providers_name(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "is_available", lambda name: True)
    with pytest.warns(UserWarning) as caught:
        Rig(provider=[CANN, CPU], cache_dir=tmp_path).serve(4)
    assert "did not start" in str(caught[-1].message)
    assert not bytes_in(tmp_path)


def test_a_missing_provider_is_an_error_unless_another_is_listed():
    with pytest.raises(ProviderError, match="pip install onnxruntime-cann"):
        Rig(provider=CANN)
    with pytest.warns(DynshapeWarning, match=f"Using {CPU}"):
        assert Rig(provider=[CANN, CPU]).backend.providers == [CPU]
    with pytest.raises(ProviderError, match=f"Did you mean {QNN}"):
        Rig(provider="qnn")


def test_clashing_wheels_are_detected(monkeypatch):
    installed = {"onnxruntime": "1", "onnxruntime-cann": "1"}
    monkeypatch.setattr(installation, "version_of", installed.get)
    fix = "pip uninstall -y onnxruntime onnxruntime-cann\n  pip install onnxruntime-cann"
    with pytest.raises(ProviderError, match=f"installed over each other. Run:\n  {fix}"):
        Rig(provider=CANN)


def test_a_plugin_without_a_device_says_so_each_time(monkeypatch):
    pytest.importorskip("onnxruntime_qnn")
    monkeypatch.setattr(installation, "plugin_devices", lambda name: [])
    monkeypatch.setattr(installation.native, "get_available_providers", lambda: [CPU])
    for _ in range(2):
        with pytest.raises(ProviderError, match="finds no device"):
            Rig(provider=QNN)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((None, CPU), "must be a list"),
        ((None, [3]), "must be a name"),
        ((None, [CPU], [{}, {}]), "one dict for each"),
        (({}, [CPU]), "must be an onnxruntime.SessionOptions"),
        ((options(NO_CPU), [CPU]), "the provider is the CPU"),
        ((options({"ep.context_enable": "1"}), [CPU]), "pass cache_dir"),
    ],
)
def test_bad_arguments_say_what_is_wrong(arguments, words):
    with pytest.raises(ConfigError, match=words):
        Backend(load_model(mlp()), *arguments)


def test_the_users_options_apply_and_are_not_modified(tmp_path, made):
    given = options({"my.own": "entry"}, intra_op_num_threads=1)
    Rig(sess_options=given, cache_dir=tmp_path).serve(4)
    assert made
    for each in made:
        assert (entry(each, "my.own"), each.intra_op_num_threads) == ("entry", 1)
    assert entry(given, "session.force_spinning_stop") is None
    assert given.optimized_model_filepath == ""
    assert given.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL


@pytest.mark.parametrize(
    ("given", "used"), [({}, "1"), ({"session.force_spinning_stop": "0"}, "0")]
)
def test_threads_stop_spinning_after_a_run_unless_the_user_says(made, given, used):
    rig = Rig(sess_options=options(given))
    rig.serve(4)
    rig.backend.on_cpu(rig.model.proto)
    assert [entry(each, "session.force_spinning_stop") for each in made] == [used, used]


def test_options_that_may_hold_custom_operators_are_used_as_they_are(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { y = mine.Op(x) }", '"": 17, "mine": 1')
    with pytest.warns(DynshapeWarning, match="cache_dir is not used.*function"):
        rig = Rig(model, sess_options=options(), cache_dir=tmp_path)
    with pytest.raises(ConfigError, match="cannot be pickled"):
        rig.backend.configuration()
    Rig(model, sess_options=options, cache_dir=tmp_path).backend.configuration()


@pytest.mark.parametrize("provider", [CPU, QNN, OPENVINO])
def test_the_configuration_pickles_and_means_the_same(tmp_path, provider):
    given = options({"session.disable_prepacking": "1"}, intra_op_num_threads=1)
    rig = Rig(None, need(provider), given)
    again = Backend(rig.model, **pickle.loads(pickle.dumps(rig.backend.configuration())))
    assert again.session_options.intra_op_num_threads == 1
    assert entry(again.session_options, "session.disable_prepacking") == "1"
    assert list(again.compile(rig.job(4)).placement) == placed_on(provider)


@pytest.mark.parametrize("provider", [CPU, QNN, OPENVINO])
def test_an_existing_session_keeps_its_provider(tmp_path, provider):
    onnx.save(mlp(), tmp_path / "model.onnx")
    given, by_name = options(intra_op_num_threads=1), [need(provider)]
    if devices := installation.plugin_devices(provider):
        settings = {}
        if provider == QNN:
            library = importlib.import_module("onnxruntime_qnn").get_qnn_htp_path()
            settings = {"backend_path": library, "htp_arch": "73", "soc_model": "60"}
        given.add_provider_for_devices(devices[:1], settings)
        by_name = None
    warnings.filterwarnings("ignore", "onnxruntime does not report")
    found = adopt(ort.InferenceSession(tmp_path / "model.onnx", given, by_name))
    providers = list(zip(found.providers, found.provider_options, strict=True))
    rig = Rig(found.source, providers, found.sess_options)
    assert list(rig.serve(4).placement) == placed_on(provider)
    assert rig.backend.session_options.intra_op_num_threads == 1


def test_a_precompiled_model_finds_its_code(tmp_path):
    Rig(provider=need(QNN), cache_dir=tmp_path).serve(4)
    (context,) = tmp_path.rglob("*.onnx")
    rig = Rig(context, QNN, cache_dir=tmp_path)
    for expected in (False, True):
        compiled = rig.backend.compile(rig.job(4))
        Rig(provider=QNN).check(compiled, 4)
        assert compiled.cached == expected


@pytest.mark.parametrize("shape", [(3,), (0,)])
def test_types_that_numpy_lacks_go_in_and_come_out(shape):
    nodes = "{ y = Cast<to=1>(x) z = Cast<to=16>(y) }"
    rig = Rig(parse(f"g (bfloat16[n] x) => (float[n] y, bfloat16[n] z) {nodes}"))
    compiled, feeds = rig.backend.compile(rig.job(*shape)), rig.feeds(*shape)
    for names in (["y"], ["y", "z"]):
        results = compiled.run(names, feeds, None)
        assert [each.dtype.name for each in results] == ["float32", "bfloat16"][: len(names)]
        assert all(each.tolist() == feeds["x"].tolist() for each in results)


def test_a_model_in_memory_finds_its_data_in_the_folder_that_the_options_name(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    given = options({"session.model_external_initializers_file_folder_path": str(tmp_path)})
    model, _ = load_as_configured((tmp_path / "model.onnx").read_bytes(), given)
    rig = Rig()
    rig.model, rig.backend, source = model, Backend(model, given), rig.model.source
    compiled = rig.backend.compile(rig.job(4))
    Rig(source).check(compiled, 4)


@pytest.mark.parametrize("provider", [CPU, WEBGPU])
def test_an_output_is_written_into_the_memory_of_an_input(provider):
    text = """g (float[n] x, float[1] row) => (float[n] z, float[1] y) <int64[1, 1] at = {2}> {
        z = ScatterND(x, at, row) y = Neg(row) }"""
    rig = Rig(parse(text), need(provider))
    compiled, state = rig.serve(4), rig.backend.zeros((4,), np.dtype(np.float32))
    feeds = {"x": state, "row": np.float32([7])}
    assert rig.backend.runs_in_place
    assert compiled.run_in_place(["y"], feeds, None, {"z": "x"})[0].tolist() == [-7]
    assert state[(slice(4),)].tolist() == [0, 0, 7, 0]


def test_the_quantizers_that_qnn_leaves_to_the_cpu_by_design_get_no_warning(tmp_path):
    text = """g (float[n, 4] x) => (float[n, 4] y) <float s = {0.00390625}, uint8 z = {0}> {
        a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z) c = Sigmoid(b)
        d = QuantizeLinear(c, s, z) y = DequantizeLinear(d, s, z) }"""
    for entries, cached in (({}, False), ({}, True), (NO_CPU, False), (NO_CPU, True)):
        rig = Rig(parse(text), need(QNN), options(entries), cache_dir=tmp_path)
        compiled = rig.serve(2)
        assert (compiled.cached, CPU in compiled.placement) == (cached, not entries)
        rig.backend.warn_of_cpu_nodes(rig.job(2), compiled)
