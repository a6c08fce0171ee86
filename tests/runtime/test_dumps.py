import json
from dataclasses import replace

import onnx
import onnxruntime as ort
import pytest

from dynshape._errors import DynshapeWarning, ProviderError
from tests.runtime.kit import CPU, QNN, Rig, files_in, need, parse, placed_on


def qnn_graphs(folder):
    paths = [path for path in folder.rglob("*.json") if path.name != "description.json"]
    return {path.read_text() for path in paths if "graph" in json.loads(path.read_text())}


def test_each_bucket_gets_one_graph_and_a_description(tmp_path):
    rig = Rig(dump_dir=tmp_path)
    for size in (4, 8, 4):
        rig.serve(size)
    for size, folder in zip((4, 8), sorted(tmp_path.iterdir()), strict=True):
        assert [path.name for path in files_in(folder)] == ["description.json", "graph.onnx"]
        onnx.checker.check_model(folder / "graph.onnx")
        session = ort.InferenceSession(folder / "graph.onnx", providers=[CPU])
        assert session.get_inputs()[0].shape == [size, 160]
        description = json.loads((folder / "description.json").read_text())
        assert description["tensors"]["h1"] == {"dtype": "float32", "shape": [size, 160]}
        assert [description["nodes"][0]["provider"]] == (placed_on(CPU) or [None])
        assert (description["bucket"], description["repairs"]) == (f"n={size}", [])


def test_a_bucket_from_the_cache_is_dumped_too(tmp_path):
    Rig(cache_dir=tmp_path / "cache").serve(4)
    assert Rig(cache_dir=tmp_path / "cache", dump_dir=tmp_path / "dumps").serve(4).cached
    assert len(files_in(tmp_path / "dumps")) == 2


def test_a_failed_compile_leaves_its_graph_and_its_error(tmp_path):
    model = parse("g (float[n] x) => (float[n] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }")
    with pytest.raises(ProviderError) as caught:
        Rig(model, dump_dir=tmp_path).serve(2)
    description, graph = files_in(tmp_path)
    assert str(graph.parent) in str(caught.value)
    assert "Add" in json.loads(description.read_text())["error"]


@pytest.mark.parametrize("label", ["../../up=4", "/root=4", "a\0b\\c:d", "..", "长=4", "n" * 999])
def test_names_from_the_model_stay_inside_the_folder(tmp_path, label):
    rig = Rig(dump_dir=tmp_path / "a" / "b")
    rig.backend.compile(replace(rig.job(4), label=label))
    assert [path.parents[1] for path in files_in(tmp_path)] == [tmp_path / "a" / "b"] * 2


def test_a_dump_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(DynshapeWarning, match="dump_dir"):
        Rig(dump_dir=tmp_path / "file").serve(4)


@pytest.mark.parametrize("cached", [False, True])
def test_two_qnn_buckets_leave_two_distinct_graphs(tmp_path, cached):
    cache = tmp_path / "cache" if cached else None
    rig = Rig(provider=need(QNN), dump_dir=tmp_path / "dumps", cache_dir=cache)
    rig.serve(4)
    rig.serve(8)
    assert len(qnn_graphs(tmp_path / "dumps")) == 2
    assert len(list(tmp_path.glob("dumps/**/*.onnx"))) == 2


@pytest.mark.parametrize(("switch", "ours"), [("1", False), (True, True), ("True", False)])
def test_qnns_own_dump_options_work(tmp_path, switch, ours):
    settings = {"dump_json_qnn_graph": switch, "json_qnn_graph_dir": tmp_path / "own"}
    rig = Rig(provider=(need(QNN), settings), dump_dir=tmp_path / "ours" if ours else None)
    rig.serve(4)
    rig.serve(8)
    assert len(qnn_graphs(tmp_path / "own")) == 2
    assert len(qnn_graphs(tmp_path / "ours")) == 2 * ours


def test_qnns_dump_can_be_switched_off(tmp_path):
    Rig(provider=(need(QNN), {"dump_json_qnn_graph": False}), dump_dir=tmp_path).serve(4)
    assert len(files_in(tmp_path)) == 2


def test_each_bucket_gets_its_own_trace_and_profile_from_qnn(tmp_path):
    settings = {"enable_framework_op_trace": True, "framework_op_trace_dir": tmp_path / "traces"}
    settings |= {"profiling_level": "basic", "profiling_file_path": tmp_path / "p" / "times.csv"}
    rig = Rig(provider=(need(QNN), settings))
    for size in (2, 4):
        rig.serve(size)
    for pattern in ("traces/*/*.json", "p/*/times.csv"):
        assert sorted(path.parent.name[:3] for path in tmp_path.glob(pattern)) == ["n=2", "n=4"]
