"""Holding a model's random numbers still, so that two runs of it can be compared."""

from onnx import ModelProto, NodeProto, helper

from dynshape._ir.registry import operator
from dynshape._model import Model
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes

_NEGLIGIBLE = 1e-30  # A deviation of 0 aborts the process.


def stilled(model: Model) -> ModelProto | None:
    """The graph with each distribution narrowed to one of its values, if it has any to narrow."""
    proto, changed = copy_of(model.proto), False
    opsets = {each.domain: each.version for each in proto.opset_import}
    for node in all_nodes(proto.graph.node):
        known = operator(node.domain, node.op_type, opsets.get(node.domain, 1)).attributes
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


def _set(node: NodeProto, **values: float) -> None:
    kept = [each for each in node.attribute if each.name not in values]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in values.items())])
