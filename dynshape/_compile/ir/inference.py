"""Between facts and ONNX's types: for nodes that have no rule, and for function bodies."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    TypeProto,
    helper,
    numpy_helper,
)

from dynshape._compile.ir.facts import Axis, Fact, Opaque, Tensor, scalars
from dynshape._compile.ir.registry import NEWEST, Operator
from dynshape._model.traverse import all_nodes, inner_names, subgraphs
from dynshape._sizes import Size

_FAILURES = (
    *(onnx.shape_inference.InferenceError, onnx.checker.ValidationError),
    *(RuntimeError, ValueError),  # The last is for an input whose type is not known.
)


class SizeNames:
    """Names for sizes, which ONNX's inference carries through an operator."""

    def __init__(self) -> None:
        self._names: dict[Size, str] = {}
        self._sizes: dict[str, Size] = {}

    def type_of(self, fact: Fact) -> TypeProto:
        if isinstance(fact, Opaque):
            return fact.type
        shape = [size if isinstance(size, int) else self._name(size) for size in fact.shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(fact.dtype), shape)

    def fact_of(self, name: str, kind: TypeProto, unknown: Callable[[int], Size | None]) -> Fact:
        """`unknown` may name a size for an axis that the inference left open."""
        tensor = kind.tensor_type
        if not tensor.elem_type or not tensor.HasField("shape"):
            return Opaque(name, kind)
        axes = []
        for index, dim in enumerate(tensor.shape.dim):
            fixed = dim.HasField("dim_value") and dim.dim_value >= 0
            size = dim.dim_value if fixed else self._sizes.get(dim.dim_param)
            if size is None and (size := unknown(index)) is None:
                return Opaque(name, kind)
            axes.append(Axis(size))
        return Tensor(
            name, np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)), tuple(axes)
        )

    def _name(self, size: Size) -> str:
        name = self._names.setdefault(size, f"\0{len(self._names)}")
        self._sizes[name] = size
        return name


def infer(
    operator: Operator,
    node: NodeProto,
    facts: Mapping[str, Fact],
    size_names: SizeNames,
    opsets: Mapping[str, int],
) -> dict[str, TypeProto]:
    """The types of the outputs, as far as ONNX can tell."""
    if not operator.schema:
        return {}
    types = {name: size_names.type_of(fact) for name, fact in facts.items()}
    data = {
        name: numpy_helper.from_array(fact.value.astype(fact.dtype))
        for name, fact in facts.items()
        if isinstance(fact, Tensor) and fact.value is not None and not scalars(fact)
    }
    imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
    try:
        return onnx.shape_inference.infer_node_outputs(
            operator.schema, node, types, data, opset_imports=imports
        )
    except _FAILURES:
        return {}


def reads(node: NodeProto) -> list[str]:
    has_graphs = any(each.type == AttributeProto.GRAPH for each in node.attribute)
    return [*filter(None, node.input), *(captures(node) if has_graphs else ())]


def captures(node: NodeProto) -> list[str]:
    """The names that the subgraphs of `node` read from outside."""
    read: dict[str, None] = {}
    for graph in (graph for inner in all_nodes([node]) for graph in subgraphs(inner)):
        read.update(dict.fromkeys(name for each in graph.node for name in each.input))
        read.update(dict.fromkeys(value.name for value in graph.output))
    own = inner_names([node])  # In a normalised model, none of these is also an outer name.
    return [name for name in read if name and name not in own]


def needed_nodes(
    nodes: Sequence[NodeProto], wanted: Iterable[str]
) -> tuple[list[NodeProto], set[str]]:
    """The nodes that `wanted` depends on, and every name that is needed."""
    needed, kept = set(wanted), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(reads(node))
    return kept[::-1], needed


def function_body(
    operator: Operator, node: NodeProto, inputs: Sequence[Tensor | None]
) -> GraphProto | None:
    """ONNX's own definition of `node` by simpler operators, with its attributes put in."""
    function = _function(operator, node, inputs)
    if function is None or operator.schema is None:
        return None
    attributes = {n: a.default_value for n, a in operator.schema.attributes.items()}
    attributes |= {attribute.name: attribute for attribute in node.attribute}
    missing = set(function.input) - {n for n, x in zip(function.input, inputs, strict=False) if x}
    for inner in all_nodes(function.node):
        inner.name = node.name or next(filter(None, node.output), "")
        inner.input[:] = ["" if name in missing else name for name in inner.input]
        for attribute in list(inner.attribute):
            if attribute.ref_attr_name:
                name, given = attribute.name, attributes.get(attribute.ref_attr_name)
                inner.attribute.remove(attribute)
                if given is not None and given.type:
                    inner.attribute.append(given)
                    inner.attribute[-1].name = name
    graph = GraphProto(node=function.node)
    for name in function.input:
        if name not in missing:
            graph.input.add(name=name)
    for name, wanted in zip(function.output, node.output, strict=False):
        if wanted:
            graph.output.add(name=name)
    return graph


def _function(
    operator: Operator, node: NodeProto, inputs: Sequence[Tensor | None]
) -> FunctionProto | None:
    schema = operator.schema
    if not schema or schema.since_version > NEWEST.get(operator.domain, 0):
        return None
    text = b""
    if fits := [v for v in schema.function_opset_versions if v <= operator.opset]:  # type: ignore[attr-defined]
        text = schema.get_function_with_opset_version(max(fits))  # type: ignore[attr-defined]
    versions = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if fits := [version for version in versions if version <= operator.opset]:
        size_names = SizeNames()
        types = [(size_names.type_of(x) if x else TypeProto()).SerializeToString() for x in inputs]
        try:
            text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                max(fits), node.SerializeToString(), types
            )
        except _FAILURES:
            return None
    function = FunctionProto.FromString(text)
    return function if function.node else None
