"""Graphs are opened and run without the `onnx` package, as they are from a bundle."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from dynshape import ConfigError
from dynshape._runtime import Factory, Loader, probes, values
from tests.runtime.kit import (
    CPU,
    MIGRAPHX,
    QNN,
    TOLERANCE,
    Rig,
    bytes_in,
    files_in,
    mlp,
    need,
    options,
)

PROGRAM = """
import importlib.util, json, pathlib, sys
import numpy as np

for name in ("onnx", "google.protobuf", "dynshape._model", "dynshape._compile"):
    sys.modules[name] = None
# The package's own __init__ is left out, since it is the runtime that is under test.
sys.modules["dynshape"] = importlib.util.module_from_spec(importlib.util.find_spec("dynshape"))
from dynshape._runtime import Factory, Loader, Saved

provider, folder = sys.argv[1], pathlib.Path(sys.argv[2])
loader = Loader(Factory(providers=[provider]))
for size, saved in json.loads(sys.argv[3]):
    compiled = loader.load(folder, Saved(**saved))
    assert compiled.cached and compiled.session.get_providers()[0] == provider
    print(compiled.run(["y"], {"x": np.ones((size, 160), np.float32)}, None)[0][0, 0])
"""


@pytest.mark.parametrize("provider", [CPU, QNN])
def test_saved_graphs_load_and_run(tmp_path, provider):
    rig = Rig(provider=need(provider), cache_dir=tmp_path / "cache")
    saved = [(size, asdict(rig.backend.save(rig.job(size), tmp_path / "a"))) for size in (2, 3)]
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # The CPU has put nothing there.
    folder = (tmp_path / "a").rename(tmp_path / "b")
    files = files_in(folder)
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, provider, folder, json.dumps(saved)]
    )
    (wanted,) = plain(mlp()).run(None, {"x": np.ones((1, 160), np.float32)})
    np.testing.assert_allclose(
        [*map(float, output.split()[-2:])], wanted[0, 0], atol=TOLERANCE[provider]
    )
    assert files_in(folder) == files


def test_static_graphs_are_saved_with_their_own_caches_and_one_copy_of_the_weights(
    tmp_path, handed
):
    rig, folder = Rig(provider=MIGRAPHX, cache_dir=tmp_path / "cache"), tmp_path / "saved"
    saved = {size: rig.backend.save(rig.job(size), folder) for size in (2, 3, 4)}
    assert bytes_in(folder) < 1.1 * mlp().ByteSize()
    loader = Loader(Factory(providers=[MIGRAPHX]))
    for size, each in saved.items():
        rig.check(loader.load(folder, each), size)
        assert handed[-1].had_engine
    for name in ("../cache", str(tmp_path), "\0"):
        for change in ({"graph": name}, {"home": name}):
            with pytest.raises(ConfigError, match="leads outside"):
                loader.load(folder, replace(saved[2], **change))


def test_linked_graphs_are_saved_as_one_binary_and_opened_as_one_group(tmp_path, monkeypatch):
    rig, opened = Rig(provider=need(QNN), cache_dir=tmp_path / "cache"), []
    group = rig.backend.save_linked([rig.job(2), rig.job(3)], tmp_path / "saved")
    assert len([*(tmp_path / "saved").rglob("*.bin")]) == 1

    def open_(self, graph, settings, entries):  # The emulator cannot load such a binary.
        opened.append((graph.exists(), *entries.values()))
        return plain(mlp())

    monkeypatch.setattr(Factory, "open", open_)
    assert len(Loader(Factory(providers=[QNN])).load_linked(tmp_path / "saved", group)) == 2
    assert opened == [(True, 1, 0), (True, 1, 1)]


def plain(model):
    return ort.InferenceSession(model.SerializeToString(), options(intra_op_num_threads=1), [CPU])


def test_element_types_are_those_of_onnx():
    for name in values._TYPES:
        assert values.type_name(dtype := values.dtype_for(name)) == name
        number = onnx.TensorProto.DataType.Value(name[len("tensor(") : -1].upper())
        assert values.element_type(dtype) == number
        assert onnx.helper.tensor_dtype_to_np_dtype(number) == dtype


def test_probes_are_valid_models():
    name = "a long name " * 20  # Its length takes two bytes.
    for data in (probes.no_node(), probes.one_node("Abs", {name: np.float16}, (300, 1))):
        onnx.checker.check_model(model := onnx.load_from_string(data), full_check=True)
    assert model.graph.input[0] == onnx.helper.make_tensor_value_info(name, 10, (300, 1))
