"""Reading what a model declares of its inputs and outputs."""

import re
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, TypeProto, ValueInfoProto, helper

from dynshape._plan.plan import Interface, ModelMetadata, NodeArg
from dynshape._plan.signature import Input, Signature

# These say that an axis is dynamic, and nothing about which axes are equal.
_PLACEHOLDER = re.compile(r"|\?+|\*|-?\d+|none|null|dynamic|dyn|unk|unknown|any", re.IGNORECASE)


def is_placeholder(name: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(name.strip()))


def signature_of(graph: GraphProto) -> Signature:
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [input_of(value) for value in graph.input]
    return Signature(
        {each.name: each for each in inputs if each.name not in stored},
        {each.name: each for each in inputs if each.name in stored},
    )


def input_of(value: ValueInfoProto) -> Input:
    tensor = value.type.tensor_type
    kind = tensor.elem_type
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind)) if kind else None
    names = tuple(dim.dim_param for dim in tensor.shape.dim)
    dims: list[int | str] = []
    for axis, (dim, name) in enumerate(zip(tensor.shape.dim, names, strict=True)):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            dims.append(dim.dim_value)
        elif is_placeholder(name) or name in dims:
            dims.append(f"{value.name}:{axis}")
        else:
            dims.append(name)
    known = dtype is not None and tensor.HasField("shape")
    optional = value.type.HasField("optional_type")
    return Input(value.name, dtype, tuple(dims) if known else None, names, optional)


def interface_of(model: ModelProto, session: Any | None) -> Interface:
    """The types and shapes that an onnxruntime session has inferred, or else the declared ones."""
    found = (*session.get_inputs(), *session.get_outputs()) if session else ()
    known = {each.name: NodeArg(each.name, each.type, each.shape) for each in found}
    inputs, outputs = (
        [known.get(value.name) or _node_arg(value) for value in values]
        for values in (model.graph.input, model.graph.output)
    )
    stored = {tensor.name for tensor in model.graph.initializer}
    metadata = ModelMetadata(
        model.producer_name,
        model.graph.name,
        model.domain,
        model.doc_string,
        model.graph.doc_string,
        model.model_version if model.HasField("model_version") else 2**63 - 1,
        {entry.key: entry.value for entry in model.metadata_props},
    )
    fed = [each for each in inputs if each.name not in stored]
    return Interface(fed, [each for each in inputs if each.name in stored], outputs, metadata)


def _node_arg(value: ValueInfoProto) -> NodeArg:
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in value.type.tensor_type.shape.dim
    ]
    return NodeArg(value.name, _spelled(value.type), shape)


def _spelled(kind: TypeProto) -> str:
    def element(number: int) -> str:
        return TensorProto.DataType.Name(number).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(kind.sparse_tensor_type.elem_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"
