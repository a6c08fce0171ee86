"""What hits, what misses, and what a warm start spares."""

import shutil
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from dynshape._errors import ConfigError, DynshapeWarning
from dynshape._runtime import factory
from dynshape._runtime.cache import list_cache, prune_cache, version
from dynshape._runtime.providers import choice, installation
from tests.runtime.kit import (
    CPU,
    OPENVINO,
    QNN,
    Rig,
    bytes_in,
    emulator,
    files_in,
    mlp,
    need,
    need_restorable,
    options,
    parse,
    placed_on,
)


@pytest.mark.parametrize(
    ("provider", "form"), [(CPU, "optimized"), (QNN, "context"), (OPENVINO, "context")]
)
def test_a_restart_neither_builds_nor_compiles(tmp_path, provider, form):
    cold = Rig(provider=need_restorable(provider), cache_dir=tmp_path)
    first = [cold.serve(size) for size in (4, 8)]
    warm = Rig(provider=provider, cache_dir=tmp_path)
    second = [warm.serve(size) for size in (4, 8)]
    assert [each.cached for each in first + second] == [False, False, True, True]
    assert (cold.builds, warm.builds) == (2, 0)
    assert [each.placement for each in first] == [each.placement for each in second]
    assert list(second[0].placement) == placed_on(provider)
    assert {entry.form for entry in list_cache(tmp_path).entries} == {form}


@pytest.mark.parametrize("provider", [CPU, QNN, OPENVINO])
def test_a_cache_works_elsewhere_and_unchanged(tmp_path, provider):
    onnx.save(mlp(), tmp_path / "here.onnx")
    Rig(tmp_path / "here.onnx", need_restorable(provider), cache_dir=tmp_path / "a").serve(4)
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("*.lock"))
    shutil.rmtree(tmp_path / "a")
    moved = (tmp_path / "here.onnx").rename(tmp_path / "there.onnx")
    before = {path: path.read_bytes() for path in files_in(tmp_path / "b")}
    assert Rig(moved, provider, cache_dir=tmp_path / "b").serve(4).cached
    assert {path: path.read_bytes() for path in files_in(tmp_path / "b")} == before


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_under_the_same_name_miss(tmp_path, external):
    def is_hit(seed):
        (tmp_path / "data").unlink(missing_ok=True)
        path = tmp_path / "model.onnx"
        onnx.save(mlp(seed=seed), path, save_as_external_data=external, location="data")
        return Rig(path, cache_dir=tmp_path / "cache").serve(4).cached

    assert [is_hit(seed) for seed in (0, 0, 1, 1, 0)] == [False, True, False, True, True]


def test_options_that_change_the_code_miss_and_others_hit(tmp_path):
    def is_hit(*entries, **fields):
        return Rig(sess_options=options(*entries, **fields), cache_dir=tmp_path).serve(4).cached

    assert not is_hit()
    assert is_hit(intra_op_num_threads=1)
    assert not is_hit(graph_optimization_level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC)
    assert not is_hit({"optimization.enable_gelu_approximation": "1"})
    assert not is_hit({"session.disable_prepacking": "1"})


@pytest.mark.parametrize(
    ("module", "name", "other"),
    [
        (factory.native, "get_version_string", lambda: "9.9.9"),
        (installation, "version_of", lambda package: "9.9.9"),
        (choice, "_instruction_sets", lambda: ["OTHER"]),
    ],
)
def test_another_runtime_provider_version_or_processor_misses(
    tmp_path, monkeypatch, module, name, other
):
    Rig(cache_dir=tmp_path).serve(4)
    monkeypatch.setattr(module, name, other)
    assert not Rig(cache_dir=tmp_path).serve(4).cached


def test_another_provider_or_provider_option_misses(tmp_path):
    def is_hit(provider):
        return Rig(provider=provider, cache_dir=tmp_path).serve(4).cached

    tuned = (need(QNN), {"htp_graph_finalization_optimization_mode": 1})
    assert [is_hit(each) for each in (CPU, QNN, tuned, tuned)] == [False, False, False, True]


def test_run_time_options_and_defaults_that_are_spelt_out_hit(tmp_path):
    def is_hit(settings, entries=None, *others):
        providers = [(need(QNN), settings), *others]
        return Rig(None, providers, options(entries), cache_dir=tmp_path).serve(4).cached

    assert not is_hit({})
    assert is_hit({"htp_performance_mode": "burst", "qnn_context_priority": "high"})
    assert is_hit({"backend_type": "htp", "vtcm_mb": 0, "offload_graph_io_quantization": True})
    assert is_hit(emulator(), None, CPU)
    assert is_hit({}, {"session.disable_cpu_ep_fallback": "1", "session.disable_quant_qdq": "0"})


def test_a_near_miss_logs_what_differs_once(tmp_path, caplog, monkeypatch):
    Rig(cache_dir=tmp_path).serve(4)
    Rig(cache_dir=tmp_path).serve(8)
    Rig(
        mlp(seed=1), sess_options=options(use_deterministic_compute=True), cache_dir=tmp_path
    ).serve(4)
    assert not caplog.messages
    monkeypatch.setattr(installation, "version_of", lambda package: "9.9")
    rig = Rig(sess_options=options({"session.disable_prepacking": "1"}), cache_dir=tmp_path)
    rig.serve(4)
    rig.serve(8)
    (message,) = caplog.messages
    assert "session.disable_prepacking: not set, now 1; version: not set, now 9.9." in message


def test_buckets_that_differ_in_one_axis_have_their_own_entries(tmp_path):
    model = parse("g (float[1, 3, h, w] x) => (float[1, 3, h, w] y) { y = Relu(x) }")
    for expected in (False, True):
        rig = Rig(model, cache_dir=tmp_path)
        for sizes in ((32, 32), (32, 64), (64, 32)):
            assert rig.serve(*sizes).cached == expected
    assert len(list_cache(tmp_path).entries) == 3


def test_buckets_and_restarts_store_the_weights_once(tmp_path):
    Rig(cache_dir=tmp_path).serve(1)
    one = bytes_in(tmp_path)
    rig = Rig(cache_dir=tmp_path)
    for size in range(2, 9):
        rig.serve(size)
    assert bytes_in(tmp_path) < 1.1 * one


def weighted(text, **shapes):
    model = parse(text)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        array = random.standard_normal(shape, np.float32) / 16
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def with_weight_in_a_branch():
    model = parse(
        """g (float[n, 160] x) => (float[n, 160] y) {
            s = ReduceSum<keepdims=0>(x)
            c = Cast<to=9>(s)
            y = If(c) <then_branch = a () => (float[n, 160] p) { p = MatMul(x, w0) },
                       else_branch = b () => (float[n, 160] q) { q = Identity(x) }>
        }"""
    )
    model.graph.node[2].attribute[0].g.initializer.append(mlp().graph.initializer[0])
    return model


REWORKED = {
    "reordered": weighted(
        "g (float[n, 64, 8, 8] x) => (float[n, 64, 6, 6] y) { c = Conv(x, w) y = Relu(c) }",
        w=(64, 64, 3, 3),
    ),
    "folded": weighted(
        "g (float[n, 160] x) => (float[n, 160] y) { t = Transpose(w) y = MatMul(x, t) }",
        w=(160, 160),
    ),
    "transposed in place": weighted(
        """g (float[n, 160, 160] x) => (float[n, 160, 160] y) {
            t = Transpose<perm=[0, 2, 1]>(x)
            a = Add(t, w)
            y = Transpose<perm=[0, 2, 1]>(a)
        }""",
        w=(1, 160, 160),
    ),
    "packed in two ways": weighted(
        "g (float[n, 160] x) => (float[n, 160] y) { h = MatMul(x, w) y = Gemm<transB=1>(h, w) }",
        w=(160, 160),
    ),
    "in a branch": with_weight_in_a_branch(),
}


@pytest.mark.parametrize("name", REWORKED)
def test_weights_that_the_optimiser_reworks_stay_right(tmp_path, name):
    for expected in (False, True):
        rig = Rig(REWORKED[name], cache_dir=tmp_path)
        assert [rig.serve(size).cached for size in (1, 2, 3)] == [expected] * 3


def test_a_provider_that_takes_some_nodes_or_none_is_cached(tmp_path):
    mixed = mlp()
    mixed.graph.node.append(onnx.helper.make_node("Sinh", ["y"], ["s"], "sinh"))
    mixed.graph.output.append(onnx.helper.make_tensor_value_info("s", 1, None))
    alone = parse("g (float[n] x) => (float[n] y) { y = Sinh(x) }")
    for model in (mixed, alone):
        for expected in (False, True):
            compiled = Rig(model, need(QNN), cache_dir=tmp_path).serve(4)
            assert (compiled.cached, len(compiled.placement[CPU])) == (expected, 1)


def test_a_provider_that_cannot_restore_its_context_says_so_once(tmp_path):
    if installation.plugin_devices(need(OPENVINO)):
        pytest.skip("the plugin can")
    rig = Rig(provider=OPENVINO, cache_dir=tmp_path)
    with pytest.warns(DynshapeWarning, match="cannot restore") as caught:
        assert not any(rig.serve(size).cached for size in (4, 8))
    assert len(caught) == 1
    assert bytes_in(tmp_path) == 0


def test_nothing_is_created_before_a_compile(tmp_path):
    Rig(cache_dir=tmp_path / "cache", dump_dir=tmp_path / "dumps")
    assert not list(tmp_path.iterdir())


def test_a_relative_folder_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rig = Rig(cache_dir="cache")
    monkeypatch.chdir(tmp_path.parent)
    rig.serve(4)
    assert len(list_cache(tmp_path / "cache").entries) == 1


@pytest.mark.parametrize(
    "keywords",
    [
        {"cache_dir": 3},
        {"dump_dir": True},
        {"cache_dir": "a\0"},
        {"cache_max_bytes": 0},
        {"disabled_optimizers": "One"},
        {"cache_max_bytes": "1GB"},
    ],
)
def test_bad_settings_are_named(keywords):
    with pytest.raises(ConfigError, match=next(iter(keywords))):
        Rig(**keywords)


def test_an_upgrade_keeps_the_code_of_the_graphs_that_it_leaves_alone(tmp_path, monkeypatch):
    Rig(cache_dir=tmp_path).serve(4)
    monkeypatch.setattr(version, "_source_digest", lambda: "newer")
    for builds in (1, 0):
        rig = Rig(cache_dir=tmp_path)
        assert (rig.serve(4).cached, rig.builds) == (True, builds)


@pytest.mark.parametrize(
    "change",
    [
        (version, "_source_digest", lambda: "newer"),
        (version, "_source_digest", lambda: None),
        (onnx, "__version__", "99"),
    ],
)
def test_an_upgrade_that_changes_a_graph_compiles_it_again(tmp_path, monkeypatch, change):
    Rig(cache_dir=tmp_path).serve(4)
    monkeypatch.setattr(*change)
    rig = Rig(cache_dir=tmp_path)
    compiled = rig.backend.compile(replace(rig.job(4), build=rig.job(8).build))
    rig.check(compiled, 8)
    assert not compiled.cached


def test_the_version_of_the_code_is_read_from_a_zip_archive_too(tmp_path, monkeypatch):
    def version_of(text):
        with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
            archive.writestr("dynshape/_compile/rules/one.py", text)
        root = zipfile.Path(tmp_path / "code.zip", "dynshape/")
        monkeypatch.setattr(version.resources, "files", lambda package: root)
        return version._source_digest.__wrapped__()

    assert version_of("old") == version_of("old") != version_of("new")


def test_a_restart_learns_which_buckets_the_cache_holds(tmp_path):
    rig = Rig(cache_dir=tmp_path)
    seconds = [rig.backend.compile(replace(rig.job(n), family="a")).seconds for n in (4, 8)]
    rig = Rig(cache_dir=tmp_path)
    assert rig.backend.compile(replace(rig.job(4), family="a")).cached
    stored = sorted(Rig(cache_dir=tmp_path).backend.stored("a"), key=lambda each: each[0]["n"])
    assert [sizes for sizes, _ in stored] == [{"n": 4}, {"n": 8}]
    assert all(0 < noted <= whole for (_, noted), whole in zip(stored, seconds, strict=True))
    assert rig.backend.stored("b") == Rig(mlp(seed=1), cache_dir=tmp_path).backend.stored("a") == []
    prune_cache(tmp_path, max_bytes=0)
    assert rig.backend.stored("a") == []


def test_a_note_that_is_damaged_or_misplaced_costs_no_compile(tmp_path):
    rig = Rig(cache_dir=tmp_path)
    rig.serve(4)
    rig.serve(8)
    first, second = (each for each in tmp_path.glob("*/*.note") if '"n": ' in each.read_text())
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-1])
    rig = Rig(cache_dir=tmp_path)
    assert ([rig.serve(size).cached for size in (4, 8)], rig.builds) == ([True, True], 2)


def test_disabled_optimizers_apply_and_are_in_the_key(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) { [i] h = Identity(x) [r] y = Relu(h) }")
    for names, nodes in ((None, {"r"}), (["EliminateIdentity"], {"i", "r"})):
        assert not Rig(model, cache_dir=tmp_path, disabled_optimizers=names).serve(4).cached
        graphs = [onnx.load(path).graph for path in tmp_path.rglob("graph.onnx")]
        assert nodes in [{node.name for node in graph.node} for graph in graphs]
