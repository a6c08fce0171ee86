"""Graphs are opened and run without the `onnx` package, as they are from a bundle."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from dynshape._runtime import probes, values
from tests.runtime.kit import CPU, QNN, need, parse

PROGRAM = """
import importlib.util, pathlib, sys
import numpy as np

for name in ("onnx", "google.protobuf", "dynshape._model", "dynshape._compile"):
    sys.modules[name] = None
# The package's own __init__ is left out, since it is the runtime that is under test.
sys.modules["dynshape"] = importlib.util.module_from_spec(importlib.util.find_spec("dynshape"))
from dynshape._runtime import Factory, Form, Loader

loader, graph = Loader(Factory(providers=[sys.argv[1]])), pathlib.Path(sys.argv[2])
compiled = loader.load(graph, Form.STATIC, "n=2", "0" * 40)
assert compiled.session.get_providers()[0] == sys.argv[1]
for run in (compiled.run, loader.load_on_cpu(graph)):
    assert run(["y"], {"x": np.float32([[-1, 2]])}, None)[0].round(2).tolist() == [[0, 2]]
"""


@pytest.mark.parametrize("provider", [CPU, QNN])
def test_a_graph_file_loads_and_runs(tmp_path, provider):
    need(provider)
    onnx.save(parse("g (float[1, 2] x) => (float[1, 2] y) { y = Relu(x) }"), tmp_path / "g.onnx")
    subprocess.run([sys.executable, "-c", PROGRAM, provider, tmp_path / "g.onnx"], check=True)


def test_element_types_are_those_of_onnx():
    for name, dtype in values.DTYPES.items():
        number = onnx.TensorProto.DataType.Value(name[len("tensor(") : -1].upper())
        assert values.ELEMENT_TYPES[dtype] == number
        assert onnx.helper.tensor_dtype_to_np_dtype(number) == dtype


def test_probes_are_valid_models():
    name = "a long name " * 20  # Its length takes two bytes.
    for data in (probes.no_node(), probes.one_node("Abs", {name: np.float16}, (300, 1))):
        onnx.checker.check_model(model := onnx.load_from_string(data), full_check=True)
    assert model.graph.input[0] == onnx.helper.make_tensor_value_info(name, 10, (300, 1))
