"""Running a rule on an axis such as batch * sequence, without compacting that axis first.

Such an axis has padding between its real positions. Most rules want those positions at the front,
but moving them there ties the rows together, so that they can be neither cut nor stacked. A rule
that treats each position of the axis alone does not care where they lie. So the rule is first tried
on the axis as it is, and its result is kept if it turns out to be pointwise along it.
"""

from collections.abc import Callable, Sequence

from onnx import GraphProto

from dynshape._compile.ir.dependence import POINTWISE, Claims
from dynshape._compile.ir.facts import Axis, Items, Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.repairs import compact
from dynshape._sizes import is_bounded, padded_dims

Tensors = Sequence[Tensor | None]


def with_factors_settled(
    node: Node, inputs: Tensors, rule: Callable[[Tensors], list[Tensor | None]]
) -> list[Tensor | None]:
    """The results of `rule`. Axes with factors are compacted first, unless it can do without."""
    if not node.is_part and (axes := _candidates(node, inputs)):
        node.factored = {axis.size: axis for axis in axes}
        try:
            with node.builder.attempt():
                results = rule(_compacted(node, inputs))
                _require_pointwise(node, inputs, results)
                return results
        except Leak:
            old = node.claims
            node.claims = Claims(old.inputs, (), old.op, node.parameters, old.label)
            node.mentioned = set()
        finally:
            node.factored = {}
    return rule(_compacted(node, inputs))


def _compacted(node: Node, inputs: Tensors) -> Tensors:
    def others(x: Tensor) -> list[int]:
        return [i for i, axis in enumerate(x.axes) if node.factored.get(axis.size) != axis.bare]

    return [x and compact(node, x, others(x)) for x in inputs]


def _candidates(node: Node, inputs: Tensors) -> list[Axis]:
    """The axes with factors that share no dim with another axis, so claims on them are exact."""
    has_subgraph = any(isinstance(each, GraphProto) for each in node.parameters.values())
    if has_subgraph or any(isinstance(x, Items) for x in inputs):
        return []
    axes = dict.fromkeys(axis.bare for x in inputs if x for axis in x.axes)
    return [
        axis
        for axis in axes
        if axis.factors and not is_bounded(axis.size)
        if not any(_shares_dims(axis, other) for other in axes if other != axis)
    ]


def _require_pointwise(node: Node, inputs: Tensors, results: Tensors) -> None:
    dims, outputs = padded_dims(node.factored), [y for y in results if y]
    read = _read_for(node, outputs, {x.name for x in inputs if x})
    # A mask that was made for the axis in another layout would hide real positions.
    laid_out = [*outputs, *node.builder.positions_read_by(read)]
    made = {axis.bare for y in laid_out for axis in y.axes if padded_dims([axis.size]) & dims}
    if (
        any(node.claims.along(name) is not POINTWISE for name in dims)
        or not made <= {*node.factored.values()}
        or node.builder.shown_by(read) & dims
    ):
        raise Leak("it needs the real positions at the front")


def _read_for(node: Node, outputs: Sequence[Tensor], inputs: set[str]) -> set[str]:
    """Every tensor between these inputs and outputs, including repairs that earlier nodes made."""
    read, pending = set[str](), [y.name for y in outputs]
    while pending:
        if (name := pending.pop()) not in read and name not in inputs:
            read.add(name)
            pending += step.reads() if (step := node.builder.makers.get(name)) else ()
    return read


def _shares_dims(a: Axis, b: Axis) -> bool:
    return not padded_dims([a.size]).isdisjoint(padded_dims([b.size]))
