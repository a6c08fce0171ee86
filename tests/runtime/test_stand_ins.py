"""What is handed to providers that need their own hardware. The CPU provider stands in for them."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dynshape
from dynshape._errors import DynshapeWarning
from dynshape._runtime import runner
from dynshape._runtime.providers import choice
from dynshape._runtime.providers.catalog import PLUGINS
from dynshape._runtime.runner import Runner
from tests.models import check, floats, plain
from tests.runtime.conftest import native_variables
from tests.runtime.kit import (
    CANN,
    CPU,
    MIGRAPHX,
    OPENVINO,
    OWN_CACHES,
    TENSORRT,
    Rig,
    mlp,
    parse,
    posix_only,
)


def test_graph_names_follow_the_weights_and_the_bucket(handed):
    for seed, size in ((0, 4), (0, 8), (1, 4), (0, 4)):
        Rig(mlp(seed=seed), CANN).serve(size)
    names = [each.name for each in handed]
    assert len(set(names)) == 3 and names[0] == names[3]


@pytest.mark.parametrize(("value", "spelled"), [(True, "1"), ("False", "0"), (1, "1"), ("0", "0")])
def test_canns_options_pass_through(handed, value, spelled):
    Rig(provider=(CANN, {"dump_om_model": value, "device_id": 1, "precision_mode": "x"})).serve(4)
    assert handed[0].settings == {"dump_om_model": spelled, "device_id": "1", "precision_mode": "x"}


def test_cann_keeps_its_files_only_if_files_were_asked_for(tmp_path, handed):
    for keywords in ({}, {"cache_dir": tmp_path}, {"dump_dir": tmp_path}):
        Rig(provider=CANN, **keywords).serve(4)
    assert [each.settings for each in handed] == [{"dump_om_model": "0"}, {}, {}]


@pytest.mark.parametrize("provider", OWN_CACHES)
def test_a_providers_own_cache_lies_in_the_entry_and_is_checked(tmp_path, handed, provider):
    def restart():
        rig = Rig(provider=provider, cache_dir=tmp_path)
        return [(rig.serve(size).cached, handed[-1].had_engine) for size in (4, 8)], rig.builds

    assert restart() == ([(False, False)] * 2, 2)
    assert restart() == ([(True, True)] * 2, 0)
    Path(handed[0].settings[OWN_CACHES[provider]], "engine").write_text("c0mpiled")
    assert restart() == ([(False, False), (True, True)], 1)


@pytest.mark.parametrize("provider", OWN_CACHES)
def test_the_users_own_cache_folder_is_split_by_bucket_and_weights(tmp_path, handed, provider):
    settings = {OWN_CACHES[provider]: tmp_path}
    if provider.startswith("Tensorrt"):
        settings["trt_engine_cache_enable"] = True
    for seed, size in ((0, 4), (0, 8), (1, 4), (0, 4)):
        Rig(mlp(seed=seed), (provider, settings)).serve(size)
    assert [each.had_engine for each in handed] == [False, False, False, True]


def test_the_migraphx_plugin_spells_its_cache_option_differently(tmp_path, handed, monkeypatch):
    monkeypatch.setattr(choice, "spec_of", PLUGINS.get)
    Rig(provider=MIGRAPHX, cache_dir=tmp_path).serve(4)
    assert list(handed[0].settings) == ["cache_dir"]


def test_migraphx_variables_are_in_the_key(tmp_path, handed, monkeypatch):
    Rig(provider=MIGRAPHX, cache_dir=tmp_path).serve(4)
    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    assert not Rig(provider=MIGRAPHX, cache_dir=tmp_path).serve(4).cached
    monkeypatch.setenv("ORT_MIGRAPHX_CACHE_DIR", str(tmp_path))
    with pytest.warns(DynshapeWarning, match="ORT_MIGRAPHX_CACHE_DIR"):
        Rig(provider=MIGRAPHX, cache_dir=tmp_path)


def test_migraphx_is_not_given_its_padding_options(handed):
    Rig(provider=(MIGRAPHX, {"max_dynamic_batch": 8, "device_id": 0})).serve(3)
    assert handed[0].settings == {"device_id": "0"}


SEQUENCE = {"STATIC_PAD_SEQ": "on", "STATIC_PAD_SEQ_LEN": "16", "STATIC_PAD_INPUTS": "x:1"}


@posix_only
@pytest.mark.parametrize("plugin", [False, True])
@pytest.mark.parametrize(
    "variables", [{"MAX_DYNAMIC_BATCH": "5"}, {"COMPILE_BATCHES": "1,6"}, SEQUENCE]
)
def test_migraphx_never_pads_a_second_time(tmp_path, handed, monkeypatch, variables, plugin):
    model = parse("g (float[n, m] x) => (float[n, m] y) { y = Softmax(x) }")
    if plugin:
        monkeypatch.setattr(choice, "spec_of", PLUGINS.get)
    variables = {f"ORT_MIGRAPHX_{k}": v for k, v in (variables | {"EXHAUSTIVE_TUNE": "1"}).items()}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for cache in (None, tmp_path, tmp_path):
        Rig(model, MIGRAPHX, cache_dir=cache).serve(3, 8)
        seen = {name.removeprefix("ORT_MIGRAPHX_") for name in handed[-1].variables}
        assert "EXHAUSTIVE_TUNE" in seen
        assert not seen & {"MAX_DYNAMIC_BATCH", "COMPILE_BATCHES", "STATIC_PAD_SEQ"}
        assert native_variables() == variables


@pytest.mark.parametrize(
    ("provider", "settings", "halves"),
    [
        (MIGRAPHX, {}, False),
        (MIGRAPHX, {"migraphx_fp16_enable": True}, True),
        (MIGRAPHX, {"fp16_enable": 0}, False),
        (TENSORRT, {}, False),
        (TENSORRT, {"trt_fp16_enable": 1}, True),
        (CANN, {}, True),
        (CANN, {"precision_mode": "force_fp32"}, False),
        ("CoreMLExecutionProvider", {}, True),
        ("CoreMLExecutionProvider", {"MLComputeUnits": "CPUOnly"}, False),
    ],
)
def test_the_target_follows_the_precision_that_the_options_choose(
    handed, provider, settings, halves
):
    assert Rig(provider=(provider, settings)).backend.target.saturates == halves


def test_the_target_follows_openvinos_device_and_migraphxs_variable(handed, monkeypatch):
    devices = [("CPU", ""), ("GPU", ""), ("GPU.1", "FP32"), ("NPU", ""), ("AUTO:NPU,CPU", "")]
    found = [PLUGINS[OPENVINO].in_halves({"device_type": d, "precision": p}) for d, p in devices]
    assert found == [False, True, False, True, True]
    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    assert Rig(provider=MIGRAPHX).backend.target.saturates


def test_migraphx_has_compiled_before_its_entry_is_committed(tmp_path, handed, monkeypatch):
    def run_once(runner):  # Here the provider would write its program.
        Path(handed[-1].settings[OWN_CACHES[MIGRAPHX]], "program.mxr").write_text("compiled")

    monkeypatch.setattr(Runner, "run_once", run_once)
    model = parse("g (float[n] x, float k) => (float[n] y) { y = Mul(x, k) }")
    Rig(model, MIGRAPHX, cache_dir=tmp_path).serve(2)
    assert "program.mxr" in next(tmp_path.rglob("*.json")).read_text()


def test_a_scalar_that_migraphx_returns_as_a_vector_is_a_scalar_again(
    tmp_path, handed, monkeypatch
):
    def widening(session):
        return lambda *arguments: [*map(np.atleast_1d, session._sess.run(*arguments))]

    monkeypatch.setattr(runner, "run_of", widening)
    model = parse(
        "g (float[n] x) => (float s, float[1] v) { s = ReduceSum<keepdims=0>(x) v = ReduceSum(x) }"
    )
    for _ in ("cold", "warm"):
        rig = Rig(model, MIGRAPHX, cache_dir=tmp_path)
        assert [x.shape for x in rig.serve(2).run(["v", "s"], rig.feeds(2), None)] == [(1,), ()]


def test_the_migraphx_plugin_takes_the_built_in_name_for_its_cache(tmp_path, handed, monkeypatch):
    monkeypatch.setattr(choice, "spec_of", PLUGINS.get)
    Rig(provider=(MIGRAPHX, {"migraphx_model_cache_dir": tmp_path})).serve(4)
    assert [*handed[0].settings] == ["cache_dir"]
    assert Path(handed[0].settings["cache_dir"]).parent == tmp_path


def test_what_changes_migraphxs_code_misses_the_cache(tmp_path, handed, monkeypatch):
    def is_hit():
        settings = {"migraphx_int8_calibration_table_name": "table"}
        return Rig(provider=(MIGRAPHX, settings), cache_dir=tmp_path / "cache").serve(4).cached

    monkeypatch.setenv("ORT_MIGRAPHX_CACHE_PATH", str(tmp_path))
    for text in ("old ranges", "new ranges"):
        (tmp_path / "table").write_text(text)
        assert [is_hit(), is_hit()] == [False, True]
    for name, value in (("CPU_CONTROL_FLOW", "1"), ("COMPILE_TARGET", "cpu")):
        monkeypatch.setenv(f"ORT_MIGRAPHX_{name}", value)
        assert [is_hit(), is_hit()] == [False, True]


def test_the_warning_says_why_migraphx_took_no_node(handed):
    rig = Rig(provider=MIGRAPHX)
    compiled = replace(rig.serve(4), placement={CPU: tuple("abcdefghijkl")})
    with pytest.warns(DynshapeWarning, match="no node at all of a graph with more than 10"):
        rig.backend.warn_of_cpu_nodes(rig.job(4), compiled)


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("kind", ["float", "bool"])
def test_migraphx_gets_no_trilu_whose_offset_follows_the_sizes(handed, upper, kind):
    model = parse(
        f"g ({kind}[2, n, m] x) => ({kind}[2, n, m] y) {{ n = Shape<start=1, end=2>(x) "
        f"m = Shape<start=2>(x) d = Sub(m, n) k = Squeeze(d) y = Trilu<{upper=}>(x, k) }}"
    ).SerializeToString()
    with warnings.catch_warnings(action="ignore"):  # The stand-in's nodes are on the CPU.
        session = dynshape.InferenceSession(model, None, [MIGRAPHX], dims={"n": 6, "m": 6})
        for shape in ((6, 6), (2, 5), (5, 2), (1, 1)):
            x = (floats(2, *shape) + 9).astype("f" if kind == "float" else bool)
            check(session, plain(model), {"x": x})
    assert session.stats().compiles == 1
    assert "Trilu" not in {node.op_type for node in handed[0].graph.node}
