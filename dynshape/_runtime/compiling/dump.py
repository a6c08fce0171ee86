"""A bucket's static graph and its description, for people to read."""

import json
import shutil
from pathlib import Path
from typing import Any

import onnx
from onnx import ModelProto, TensorProto, TypeProto

from dynshape._model import Model
from dynshape._runtime.compiling.compilation import Compilation
from dynshape._runtime.job import Placement
from dynshape._writing import replacing


def write_graph(folder: Path, model: Model, compilation: Compilation) -> None:
    """Dump a graph. This is done before the compile, so that a crash still leaves it."""
    folder.mkdir(parents=True, exist_ok=True)
    model.save(compilation.build()[0], folder / "graph.onnx")


def write_description(
    folder: Path, compilation: Compilation, placement: Placement, **outcome: object
) -> None:
    proto, description = compilation.build()
    provider_of = {node: provider for provider, nodes in placement.items() for node in nodes}
    nodes = [
        {
            "name": node.name,
            "op_type": node.op_type,
            "domain": node.domain,
            "inputs": list(node.input),
            "outputs": list(node.output),
            "provider": provider_of.get(node.name),  # None if onnxruntime fused it or folded it.
        }
        for node in proto.graph.node
    ]
    document = {
        "bucket": compilation.job.label,
        "key": compilation.key,
        **outcome,
        **description,
        "placement": dict(placement),
        "nodes": nodes,
        "tensors": _tensors(proto),
    }
    with replacing(folder / "description.json") as temporary:
        temporary.write_text(json.dumps(document, indent=1, default=str), encoding="utf-8")
    for elsewhere in compilation.own_dumps():
        if elsewhere.is_dir() and not elsewhere.samefile(folder):
            shutil.copytree(elsewhere, folder, dirs_exist_ok=True)


def _tensors(proto: ModelProto) -> dict[str, dict[str, Any]]:
    try:
        graph = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        graph = proto.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    return {value.name: _type(value.type) for value in values} | {
        tensor.name: {"dtype": _dtype(tensor.data_type), "shape": list(tensor.dims)}
        for tensor in graph.initializer
    }


def _type(value: TypeProto) -> dict[str, Any]:
    if not value.HasField("tensor_type"):
        return {"dtype": value.WhichOneof("value"), "shape": None}
    tensor = value.tensor_type
    sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim]
    return {"dtype": _dtype(tensor.elem_type), "shape": sizes if tensor.HasField("shape") else None}


def _dtype(number: int) -> str:
    name = TensorProto.DataType.Name(number).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)
