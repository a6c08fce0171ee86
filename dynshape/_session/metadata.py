"""The user's model, described as onnxruntime describes one."""

from dataclasses import dataclass
from typing import Any, Self

from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, value: ValueInfoProto) -> Self:
        shape = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else dim.dim_param or None
            for dim in value.type.tensor_type.shape.dim
        ]
        return cls(value.name, _spelled(value.type), shape)


@dataclass(frozen=True)
class Interface:
    """The inputs and outputs of a model."""

    inputs: list[NodeArg]
    overridable: list[NodeArg]
    outputs: list[NodeArg]

    @classmethod
    def of(cls, model: ModelProto, session: Any | None) -> Self:
        """As an onnxruntime session has inferred them, or else as they are declared."""
        found = (*session.get_inputs(), *session.get_outputs()) if session else ()
        known = {each.name: NodeArg(each.name, each.type, each.shape) for each in found}
        inputs, outputs = (
            [known.get(value.name) or NodeArg.of(value) for value in values]
            for values in (model.graph.input, model.graph.output)
        )
        stored = {tensor.name for tensor in model.graph.initializer}
        overridable = [each for each in inputs if each.name in stored]
        return cls([each for each in inputs if each.name not in stored], overridable, outputs)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: ModelProto) -> Self:
        return cls(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else 2**63 - 1,
            {entry.key: entry.value for entry in model.metadata_props},
        )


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
