"""The normal form of a graph: no local functions, no Constant nodes, producers first.

No subgraph reuses a name of a graph around it, so a name means one value wherever it can be read.
No two nodes share a label, even in different subgraphs.
"""

import heapq
from collections import Counter, defaultdict

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from dynshape._model.functions import inline_functions
from dynshape._model.traverse import all_nodes, defined, inner_names, label, rename, subgraphs

_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": np.object_,
    "value_strings": np.object_,
}


def normalize(model: ModelProto) -> ModelProto:
    """Put a model in normal form, perhaps in place.

    Raises ValueError for a graph that cannot be sorted.
    """
    if model.functions:
        model = inline_functions(model)
    if model.ir_version < 4:
        # Before version 4, initializers had to be listed as inputs, and could not be overridden.
        _drop_initialized_inputs(model.graph)
        model.ir_version = 4
    _lift_constants(model.graph)
    _sort(model.graph)
    _drop_overridden(model)
    _rename_shadows(model.graph, defined(model.graph), inner_names(model.graph.node))
    _label_apart(model.graph)
    return model


def _drop_initialized_inputs(graph: GraphProto) -> None:
    initialized = {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in initialized:
            del graph.input[index]
    for node in graph.node:
        for body in subgraphs(node):
            _drop_initialized_inputs(body)


def _drop_overridden(model: ModelProto) -> None:
    """Drop each initializer of a branch whose name the other branch reads from outside.

    onnxruntime feeds both branches all that either reads, and a feed overrides an initializer.
    """
    for node in (node for node in all_nodes(model.graph.node) if node.op_type == "If"):
        branches = list(subgraphs(node))
        fed = set[str]().union(*map(_sort, branches))
        for body in branches:
            overridden = fed - {value.name for value in body.output}
            for tensor in [each for each in body.initializer if each.name in overridden]:
                body.initializer.remove(tensor)


def _rename_shadows(graph: GraphProto, visible: set[str], inner: set[str]) -> None:
    """Rename what the subgraphs of `graph` define under a name that is `visible` around them."""
    for body in (body for node in graph.node for body in subgraphs(node)):
        names: dict[str, str] = {}
        chosen: set[str] = set()
        for name in sorted(defined(body) & visible):
            new = name
            while new in visible or new in inner or new in chosen:
                new += "~"
            names[name] = new
            chosen.add(new)
        if names:
            rename(body, names)
        if any(True for node in body.node for _ in subgraphs(node)):
            _rename_shadows(body, visible | defined(body), inner)


def _label_apart(graph: GraphProto) -> None:
    """Nodes of different subgraphs may end up in one graph, and are then found by their labels."""
    taken = Counter[str]()
    inner = (each for node in graph.node for body in subgraphs(node) for each in body.node)
    for node in (*graph.node, *all_nodes(inner)):
        while (own := str(label(node)).rstrip("~")) in taken:  # A damaged name is bytes.
            taken[own] += 1
            node.name = f"{own}#{taken[own]}"
        taken[own] = 1


def _lift_constants(graph: GraphProto) -> None:
    lifted = []
    for index, node in enumerate(graph.node):
        if (value := constant_value(node)) is not None:
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
            lifted.append(index)
    for index in reversed(lifted):
        del graph.node[index]


def constant_value(node: NodeProto) -> TensorProto | None:
    if node.op_type != "Constant" or node.domain not in ("", "ai.onnx"):
        return None
    if len(node.attribute) != 1 or len(node.output) != 1:
        raise ValueError(f"the Constant node {node.name!r} must have one value and one output")
    attribute = node.attribute[0]
    if attribute.name == "value":
        return attribute.t
    if dtype := _CONSTANT_TYPES.get(attribute.name):
        return numpy_helper.from_array(np.array(onnx.helper.get_attribute_value(attribute), dtype))
    return None


def _sort(graph: GraphProto) -> set[str]:
    """Sort `graph` and its subgraphs, stably. Returns the names that it reads from outside."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    producers.pop("", None)
    reads = [set(node.input).union(*map(_sort, subgraphs(node))) for node in graph.node]
    needs = [{producers[name] for name in names if name in producers} for names in reads]
    if any(need >= index for index, earlier in enumerate(needs) for need in earlier):
        nodes = [graph.node[index] for index in _order(graph, needs)]
        del graph.node[:]
        graph.node.extend(nodes)
    return set().union(*reads, (value.name for value in graph.output)) - defined(graph) - {""}


def _order(graph: GraphProto, needs: list[set[int]]) -> list[int]:
    readers = defaultdict(list)
    for index, earlier in enumerate(needs):
        for need in earlier:
            readers[need].append(index)
    ready = [index for index, earlier in enumerate(needs) if not earlier]
    order = []
    while ready:
        order.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            needs[reader].remove(done)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    for node, unmet in zip(graph.node, needs, strict=True):
        if unmet:
            raise ValueError(f"the {node.op_type} node {node.name!r} depends on a cycle")
    return order
