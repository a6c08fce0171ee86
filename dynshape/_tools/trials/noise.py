"""A model with its random numbers held still, or with its rounding changed."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from dynshape._compile.ir.registry import Trait
from dynshape._compile.passes import Tensor
from dynshape._compile.passes.walk import operator_of
from dynshape._model import Model
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes, subgraphs

_NEGLIGIBLE = 1e-30  # A deviation of 0 aborts the process.
_FACTORS = ("dynshape/k", "dynshape/1-k")


def stilled(model: Model) -> ModelProto | None:
    """The graph with each distribution narrowed to one of its values, if it has any to narrow."""
    proto, changed = copy_of(model.proto), False
    opsets = {each.domain: each.version for each in proto.opset_import}
    for node in all_nodes(proto.graph.node):
        known = operator_of(node, opsets).attributes
        given = {each.name: each.f for each in node.attribute}
        if {"seed", "mean", "scale"} <= known:
            _set(node, mean=given.get("mean", 0) + given.get("scale", 1) / 4, scale=_NEGLIGIBLE)
        elif {"seed", "low", "high"} <= known:
            middle = (given.get("low", 0) + given.get("high", 1)) / 2
            _set(node, low=middle, high=middle)
        else:
            continue
        changed = True
    return proto if changed else None


def shaken(model: Model, facts: Mapping[str, Tensor]) -> ModelProto:
    """The graph with other last bits in each heavy node's result, as another order of sums gives.

    `y` becomes `y * k + y * (1 - k)`, which rounds in another way for each `k` that `shakes` feeds.
    """
    proto = copy_of(model.proto)
    opsets = {each.domain: each.version for each in proto.opset_import}

    def shake(graph: GraphProto) -> None:
        nodes = []
        for node in graph.node:
            nodes.append(node)
            for body in subgraphs(node):
                shake(body)
            y = facts.get(name := node.output[0])
            if y and y.dtype == np.float32 and Trait.HEAVY in operator_of(node, opsets).traits:
                node.output[0] = plain = f"dynshape/plain/{name}"
                parts = {factor: f"{factor}/{name}" for factor in _FACTORS}
                nodes += [helper.make_node("Mul", [plain, k], [part]) for k, part in parts.items()]
                nodes.append(helper.make_node("Add", [*parts.values()], [name]))
        del graph.node[:]
        graph.node.extend(nodes)

    shake(proto.graph)
    proto.graph.input.extend(
        helper.make_tensor_value_info(factor, TensorProto.FLOAT, []) for factor in _FACTORS
    )
    return proto


def shakes(count: int) -> Iterator[dict[str, Any]]:
    """The further inputs of a `shaken` graph, for this many runs."""
    for k in np.random.default_rng(0).uniform(16, 64, count).astype(np.float32):
        yield dict(zip(_FACTORS, map(np.asarray, (k, np.float32(1) - k)), strict=True))


def _set(node: NodeProto, **values: float) -> None:
    kept = [each for each in node.attribute if each.name not in values]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in values.items())])
