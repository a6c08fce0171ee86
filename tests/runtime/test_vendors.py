"""What each vendor's source demands. The CPU stands in for those that need their own hardware."""

import errno
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from dynshape._errors import ConfigError, ProviderError
from dynshape._model import load, load_model
from dynshape._runtime.cache import list_cache, prune_cache
from dynshape._runtime.ort import InferenceSession, native
from dynshape._runtime.providers import cann, installation
from dynshape._runtime.providers.catalog import BUILT_IN, PLUGINS
from tests.runtime.kit import (
    CANN,
    HEAVY,
    MIGRAPHX,
    TENSORRT,
    Rig,
    files_in,
    linux_only,
    mlp,
    options,
    parse,
)

DML, RTX = "DmlExecutionProvider", "NvTensorRTRTXExecutionProvider"


def tensor_names(graph):
    return {name for node in graph.node for name in (*node.input, *node.output)}


@pytest.mark.parametrize("settings", [{}, {"migraphx_int8_calibration_table_name": "table"}])
def test_two_fine_tunes_never_share_a_migraphx_program(handed, monkeypatch, tmp_path, settings):
    monkeypatch.setenv("ORT_MIGRAPHX_MODEL_CACHE_PATH", str(tmp_path))
    for seed in (0, 1, 0):
        Rig(mlp(seed=seed), (MIGRAPHX, settings)).serve(4)
    first, other, again = (tensor_names(each.graph) for each in handed)
    assert first == again != other
    assert ("h1" in first) == bool(settings)  # A calibration table lists the results by name.


@pytest.mark.parametrize("value", [True, 1, "1", "true"])
@pytest.mark.parametrize(
    ("provider", "option"),
    [
        (TENSORRT, "trt_fp16_enable"),
        (DML, "disable_metacommands"),
        ("ACLExecutionProvider", "enable_fast_math"),
    ],
)
def test_some_providers_take_only_words_for_booleans(handed, provider, option, value):
    Rig(provider=(provider, {option: value, "device_id": 1})).serve(4)
    assert handed[0].settings == {option: "True", "device_id": "1"}


def test_tensorrts_cache_is_switched_on_in_words_and_has_short_paths(handed, tmp_path):
    Rig(provider=TENSORRT, cache_dir=tmp_path).serve(4)
    assert handed[0].settings["trt_engine_cache_enable"] == "True"
    folder = Path(handed[0].settings["trt_engine_cache_path"]).relative_to(tmp_path)
    engine = f"{TENSORRT}_TRTKernel_graph_{handed[0].name}_{2**64}_0_0_fp16_sm120.engine"
    assert len(str(folder / engine)) <= 260 - 70  # Windows' limit, less room for cache_dir.


def test_the_options_of_an_unknown_provider_pass_as_onnxruntime_passes_them(handed):
    Rig(provider=("NewExecutionProvider", {"a": True, "b": "false", "c": 1})).serve(4)
    assert handed[0].settings == {"a": "True", "b": "false", "c": "1"}


@pytest.mark.parametrize(
    ("version", "given", "op", "used"),
    [
        ((1, 24), {}, "Mish", "1"),
        ((1, 24), {"enable_cann_subgraph": False}, "Mish", "0"),
        ((1, 24), {}, "Relu", None),
        ((1, 23), {}, "Mish", None),  # It would reject the option.
    ],
)
def test_cann_is_told_to_leave_out_what_it_lacks(handed, monkeypatch, version, given, op, used):
    monkeypatch.setattr(cann, "VERSION", version)
    model = parse(f"g (float[n] x) => (float[n] y) {{ y = {op}(x) }}", '"": 18')
    Rig(model, (CANN, given)).serve(4)
    assert handed[0].settings.get("enable_cann_subgraph") == used


def test_cann_gets_no_input_of_rank_0(handed, tmp_path):
    model = parse("g (float[n] x, float k) => (float[n] y, float z) { y = Mul(x, k) z = Neg(k) }")
    for expected in (False, True):
        rig = Rig(model, CANN, cache_dir=tmp_path)
        compiled = rig.backend.compile(rig.job(2))
        feeds = {"x": np.float32([1, 2]), "k": np.array(3, np.float32)}
        assert [each.tolist() for each in compiled.run(["y", "z"], feeds, None)] == [[3, 6], -3]
        assert compiled.cached == expected
    assert all(value.type.tensor_type.shape.dim for value in handed[0].graph.input)


@pytest.mark.parametrize(
    ("provider", "settings", "entries"),
    [
        ("CUDAExecutionProvider", {"enable_cuda_graph": True}, {}),
        ("CUDAExecutionProvider", {}, {"ep.cudaexecutionprovider.enable_cuda_graph": "1"}),
        (TENSORRT, {"trt_cuda_graph_enable": 1}, {}),
        (DML, {}, {"ep.dml.enable_graph_capture": "1"}),
    ],
)
def test_capture_binds_fixed_buffers_however_it_is_switched_on(
    handed, monkeypatch, provider, settings, entries
):
    """Host memory stands in for the device's."""
    place = type("Place", (), {"name": "Device"})
    monkeypatch.setattr(InferenceSession, "get_input_memory_infos", lambda self: [place])
    rig, addresses = Rig(None, (provider, settings), options(entries)), []
    rig.backend._device._place = {}
    upload = rig.backend._device.upload
    rig.backend._device.upload = lambda x, to: (addresses.append(to.data_ptr()), upload(x, to))
    compiled = rig.serve(4)
    rig.check(compiled, 4)
    assert len(addresses) > 2 and len(set(addresses)) == 1


def test_capture_that_works_with_plain_feeds_passes_and_an_unknown_one_is_refused(handed):
    Rig(provider=(RTX, {"enable_cuda_graph": True})).serve(4)
    rig = Rig(provider=(MIGRAPHX, {"hip_graph_enable": True}))
    assert rig.serve(4).session.exclusive
    assert [[*each.settings.values()] for each in handed] == [["1"], ["1"]]
    for given, entries in (
        ({"enable_cuda_graph": 1}, {}),
        ({}, {"ep.new.enableGraphCapture": "1"}),
    ):
        with pytest.raises(ConfigError, match="replays fixed addresses"):
            Rig(None, ("New", given), options(entries))


def test_a_placeholder_is_neither_advised_nor_loaded(monkeypatch):
    monkeypatch.setattr(installation, "version_of", {"onnxruntime-ep-migraphx": "0.0.0"}.get)
    with pytest.raises(ProviderError, match="pip install onnxruntime-migraphx") as caught:
        Rig(provider=MIGRAPHX)
    assert "-ep-" not in str(caught.value) and "&&" not in str(caught.value)


@pytest.mark.parametrize("wheel", ["windowsml", "webgpu", "trt-rtx", "qnn"])
def test_more_wheels_clash(monkeypatch, wheel):
    installed = {f"onnxruntime-{wheel}": "1.24", "onnxruntime-cann": "1.24"}
    monkeypatch.setattr(installation, "version_of", installed.get)
    with pytest.raises(ProviderError, match=f"onnxruntime-{wheel} are installed over each other"):
        Rig(provider=CANN)


@pytest.mark.parametrize("name", ["AMDGPUExecutionProvider", RTX])
def test_plugins_are_registered_by_name(monkeypatch, name):
    plugin, registered = type(sys)("plugin"), []
    plugin.get_library_path = lambda: "library"
    monkeypatch.setitem(sys.modules, PLUGINS[name].module, plugin)
    register = "register_execution_provider_library"
    monkeypatch.setattr(installation.native, register, lambda *both: registered.append(both))
    installation.is_available(name)
    assert registered == [(name, "library")]


def test_vitis_ai_gets_a_cache_key_for_each_bucket(handed):
    rig = Rig(provider=("VitisAIExecutionProvider", {"cache_key": "mine"}))
    rig.serve(4)
    rig.serve(8)
    assert len({"mine", *(each.settings["cache_key"] for each in handed)}) == 3


def test_pruning_leaves_what_windows_will_not_delete_for_the_next_time(tmp_path, monkeypatch):
    def unlink(path, **keywords):
        if path.parent.name == "weights":
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        really_unlink(path, **keywords)

    Rig(cache_dir=tmp_path).serve(4)
    really_unlink, size = Path.unlink, list_cache(tmp_path).bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink)
        removed = prune_cache(tmp_path, max_bytes=0)
    assert len(removed.entries) == 1 and removed.bytes == size - list_cache(tmp_path).bytes < 9999
    prune_cache(tmp_path)
    assert not files_in(tmp_path)


@linux_only
def test_the_model_file_is_not_held_open_on_windows(tmp_path, monkeypatch):
    onnx.save(mlp(**HEAVY), path := tmp_path / "model.onnx")
    monkeypatch.setattr(load, "sys", type("System", (), {"platform": "win32"}))
    model = load_model(path)
    assert path not in [each.resolve() for each in Path("/proc/self/fd").iterdir()]
    assert model.array("w0").shape == (1024, 1024)


def test_tensorrts_own_parser_takes_what_it_is_handed(handed, tmp_path):
    """It judges the options before it looks for TensorRT's libraries, so it needs no GPU."""
    if TENSORRT not in native.get_available_providers():
        assert os.environ.get("REQUIRE_PROVIDER") != TENSORRT
        pytest.skip("needs onnxruntime-gpu")

    def complaint(settings):
        session = native.InferenceSession(options(), mlp().SerializeToString(), False, False)
        try:
            session.initialize_session([TENSORRT], [settings], set())
        except RuntimeError as error:
            return str(error) if "[TensorRT]" in str(error) or "option" in str(error) else None

    flags = dict.fromkeys(BUILT_IN[TENSORRT].flags - {"trt_cuda_graph_enable"}, 0)
    Rig(provider=(TENSORRT, flags | {"trt_fp16_enable": 1}), cache_dir=tmp_path).serve(4)
    assert complaint(handed[0].settings) is None
    assert "trt_fp16_enable" in complaint({"trt_fp16_enable": "1"})
