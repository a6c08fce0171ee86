"""The graphs that a padded graph is compared with: unpadded, frozen, or rounded in another way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

from dynshape._compile.ir.registry import Trait, operator_of
from dynshape._compile.passes import Fact, Graph, Host, Static, Tensor
from dynshape._model.model import copy_of
from dynshape._model.traverse import subgraphs
from dynshape._plan.values import SizeTensor

_FACTORS = ("dynshape/k", "dynshape/1-k")


def unpadded_stage(graph: Graph, stage: Static) -> Host | None:
    """The model's own nodes between the inputs and the outputs of one stage of several.

    None if those are not all tensors of the model, as where tiles share the statistics of a norm.
    """
    ports = {*stage.inputs, *stage.outputs}
    views = (step.origin.name for step in stage.program.steps if step.origin.op == "Reshape")
    if not ports <= graph.names or not ports.isdisjoint(views):
        return None
    facts, wanted, nodes = stage.program.facts, {*stage.outputs}, []
    for node, reads in zip(reversed(graph.nodes), reversed(graph.reads), strict=True):
        is_wanted = any(name in wanted and name not in stage.inputs for name in node.output)
        if is_wanted and all(name in facts or name in graph.constants for name in reads):
            wanted = wanted.difference(node.output).union(reads)
            nodes.append(node)
    # What is left follows from the sizes of tensors that lie outside the stage.
    sizes = [
        SizeTensor(name, x.dtype, x.shape, tuple(x.value.flat))
        for name in sorted(wanted - stage.inputs.keys() - graph.constants.keys())
        if isinstance(x := facts.get(name), Tensor) and x.value is not None
    ]
    if wanted.difference(stage.inputs, graph.constants, (each.name for each in sizes)):
        return None
    return Host(nodes[::-1], stage.inputs, stage.outputs, sizes)


def frozen(model: ModelProto, feeds: Mapping[str, Any]) -> ModelProto:
    """The graph with the shapes of these inputs."""
    model = copy_of(model)
    for value in model.graph.input:
        if isinstance(array := feeds.get(value.name), np.ndarray):
            kind = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(kind, array.shape))
    return model


def watchable(models: Sequence[ModelProto], facts: Mapping[str, Fact]) -> list[str]:
    """The tensors that each of these graphs computes, and whose real part is their corner."""
    made = [{name for node in each.graph.node for name in node.output} for each in models]
    nodes = models[0].graph.node
    # Returning a float from within a quantised group would change how the group is compiled.
    grouped = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    grouped |= {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    return [
        name
        for node in nodes
        for name in node.output
        if name not in grouped and all(name in each for each in made)
        if is_real_in_corner(facts.get(name))
    ]


def is_real_in_corner(x: Fact | None) -> bool:
    """Whether a padded tensor's leading corner can be compared with the unpadded tensor.

    It cannot if the tensor holds sizes, or has an axis such as batch * sequence.
    """
    return isinstance(x, Tensor) and x.value is None and not any(a.factors for a in x.axes)


def returning(model: ModelProto, names: Iterable[str]) -> ModelProto:
    """The graph with these tensors among its outputs."""
    model = copy_of(model)
    known = {value.name for value in model.graph.output}
    model.graph.output.extend(
        helper.make_empty_tensor_value_info(n) for n in names if n not in known
    )
    return model


def with_other_rounding(model: ModelProto, facts: Mapping[str, Fact]) -> ModelProto:
    """The graph with other last bits in each heavy node's result, as if summed in another order.

    `y` becomes `y * k + y * (1 - k)`, which rounds in another way for each `k` that is fed.
    """
    proto = copy_of(model)
    opsets = {each.domain: each.version for each in proto.opset_import}

    def reround(graph: GraphProto) -> None:
        nodes = []
        for node in graph.node:
            nodes.append(node)
            for body in subgraphs(node):
                reround(body)
            y = facts.get(name := node.output[0])
            if (
                isinstance(y, Tensor)
                and y.dtype == np.float32
                and Trait.HEAVY in operator_of(node, opsets).traits
            ):
                node.output[0] = plain = f"dynshape/plain/{name}"
                parts = {factor: f"{factor}/{name}" for factor in _FACTORS}
                nodes += [helper.make_node("Mul", [plain, k], [part]) for k, part in parts.items()]
                nodes.append(helper.make_node("Add", [*parts.values()], [name]))
        del graph.node[:]
        graph.node.extend(nodes)

    reround(proto.graph)
    proto.graph.input.extend(
        helper.make_tensor_value_info(factor, TensorProto.FLOAT, []) for factor in _FACTORS
    )
    return proto


def rounding_factors(count: int, least: float = 16) -> Iterator[dict[str, Any]]:
    """The extra inputs of a graph from `with_other_rounding`, for this many runs.

    Each result moves by `least` to four times `least` units in its last place.
    """
    for k in np.random.default_rng(0).uniform(least, 4 * least, count).astype(np.float32):
        yield dict(zip(_FACTORS, map(np.asarray, (k, np.float32(1) - k)), strict=True))
