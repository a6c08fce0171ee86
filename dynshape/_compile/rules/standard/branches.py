"""An If that the host can decide before a run, and the graph that is left once it has."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from dynshape._compile.ir.inference import needed_nodes
from dynshape._compile.ir.registry import operator
from dynshape._model.external import is_external
from dynshape._model.model import copy_of
from dynshape._model.normalize import normalize
from dynshape._model.traverse import all_nodes, subgraphs

_MOST_ELEMENTS = 8
_MEASURES = ("Shape", "Size")


@dataclass(frozen=True, eq=False)
class TracedCondition:
    """The condition of the If at `index`, as the inputs, sizes and nodes that compute it."""

    index: int
    name: str
    values: Mapping[str, ValueInfoProto]
    measured: Sequence[NodeProto]
    nodes: Sequence[NodeProto]
    constants: Sequence[TensorProto]
    largest_branch: int  # In nodes.

    def as_model(self, like: ModelProto, feeds: Mapping[str, NDArray[Any]]) -> ModelProto:
        """A model with no inputs that computes it for one request."""
        known = [numpy_helper.from_array(feeds[name], name) for name in self.values]
        for node in self.measured:
            shape, ends = feeds[node.input[0]].shape, {a.name: a.i for a in node.attribute}
            sizes = shape[ends.get("start") : ends.get("end")]
            value = np.array(math.prod(shape) if node.op_type == "Size" else sizes, np.int64)
            known.append(numpy_helper.from_array(value, node.output[0]))
        result = [ValueInfoProto(name=self.name)]
        graph = helper.make_graph(self.nodes, "condition", [], result, [*self.constants, *known])
        return helper.make_model(graph, opset_imports=like.opset_import, ir_version=like.ir_version)


def conditions(model: ModelProto, opsets: Mapping[str, int]) -> Iterator[TracedCondition]:
    """The conditions that read an input's value. The rule of If handles those on sizes alone."""
    for index, node in enumerate(model.graph.node):
        is_branch = node.op_type == "If" and node.domain in ("", "ai.onnx")
        if is_branch and (found := _traced(model.graph, index, opsets[""])) and found.values:
            yield found


def _traced(graph: GraphProto, index: int, opset: int) -> TracedCondition | None:
    inputs = {value.name: value for value in graph.input}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    branch, nodes, measured = graph.node[index], list[NodeProto](), []
    needed = {branch.input[0]}
    for node in reversed(graph.node[:index]):
        if needed.isdisjoint(node.output):
            continue
        schema = None if node.domain else operator("", node.op_type, opset).schema
        if getattr(schema, "non_deterministic", True) or any(subgraphs(node)):
            return None
        needed.difference_update(node.output)
        if node.op_type in _MEASURES and node.input[0] in inputs.keys() - stored:
            measured.append(node)
        else:
            nodes.insert(0, node)
            needed.update(filter(None, node.input))
    values = {name: value for name, value in inputs.items() if name in needed - stored.keys()}
    constants = [t for name, t in stored.items() if name in needed and name not in inputs]
    if len(values) + len(constants) < len(needed) or any(map(is_external, constants)):
        return None
    if not all(map(may_decide, values.values())):
        return None
    largest = max(len(list(all_nodes(body.node))) for body in subgraphs(branch))
    return TracedCondition(index, branch.input[0], values, measured, nodes, constants, largest)


def may_decide(value: ValueInfoProto) -> bool:
    """Whether an input is a few integers or booleans."""
    tensor = value.type.tensor_type
    if not tensor.elem_type or not tensor.HasField("shape"):
        return False
    count = math.prod(dim.dim_value for dim in tensor.shape.dim)
    kind = helper.tensor_dtype_to_np_dtype(tensor.elem_type).kind
    return kind in "biu" and 0 < count <= _MOST_ELEMENTS


def decided(model: ModelProto, condition: TracedCondition, truth: bool) -> ModelProto:
    """`model` with one branch in place of the If, and without what only the other one reads."""
    model, side = copy_of(model), "then_branch" if truth else "else_branch"
    graph, index = model.graph, condition.index
    graph.name += f"/{side}"
    node = graph.node[index]
    body = next(attribute.g for attribute in node.attribute if attribute.name == side)
    before, after = list(graph.node[:index]), list(graph.node[index + 1 :])
    pairs = zip(body.output, node.output, strict=True)
    results = [
        helper.make_node("Identity", [inner.name], [outer]) for inner, outer in pairs if outer
    ]
    graph.initializer.extend(body.initializer)
    graph.sparse_initializer.extend(body.sparse_initializer)
    graph.value_info.extend(body.value_info)
    _keep_needed(graph, [*before, *body.node, *results, *after])
    return normalize(model)


def _keep_needed(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    kept, needed = needed_nodes(nodes, (value.name for value in graph.output))
    fields: list[tuple[Any, list[Any]]] = [(graph.node, kept)]
    fields += [(f, [x for x in f if x.name in needed]) for f in (graph.input, graph.initializer)]
    for field, wanted in fields:
        del field[:]
        field.extend(wanted)
