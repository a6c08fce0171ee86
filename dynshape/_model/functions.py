"""Inlining local functions."""

import onnx.inliner
from onnx import ModelProto, NodeProto

from dynshape._model.traverse import all_nodes

_LATER = "dynshape.later:"


def inline_functions(model: ModelProto) -> ModelProto:
    """May reuse `model`. A function that imports another operator set version stays a call.

    ONNX's inliner forgets the default values of a function's attributes. So calls are inlined one
    level at a time, each level with its defaults spelled out, while deeper calls are disguised.
    """
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    for function in model.functions:
        for node in all_nodes(function.node):
            if _callee(node) in functions:
                node.op_type = _LATER + node.op_type

    for _ in range(len(functions)):
        for node in all_nodes(model.graph.node):
            if callee := functions.get(_callee(node)):
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(a for a in callee.attribute_proto if a.name not in given)
        model = onnx.inliner.inline_local_functions(model)
        del model.functions[:]
        model.functions.extend(functions.values())
        deeper = [node for node in all_nodes(model.graph.node) if node.op_type.startswith(_LATER)]
        for node in deeper:
            node.op_type = node.op_type.removeprefix(_LATER)
        if not deeper:
            break
    else:
        raise ValueError("one of its functions calls itself")

    if not any(_callee(node) in functions for node in all_nodes(model.graph.node)):
        del model.functions[:]
    for function in model.functions:
        for node in all_nodes(function.node):
            node.op_type = node.op_type.removeprefix(_LATER)
    return model


def _callee(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload
