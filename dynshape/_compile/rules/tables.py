"""Functions of one integer that follows from sizes, such as T5's bucket for each distance.

With fixed sizes, onnxruntime computes them beforehand, on the CPU. A device would round them, and
a last bit can decide a bucket. So the same nodes are applied to all integers up to a bound, which
onnxruntime can compute beforehand too, and the graph only looks the results up.
"""

import math
from collections.abc import Sequence

from dynshape._compile.ir.arithmetic import dims_with_buckets, largest, whole
from dynshape._compile.ir.builder import Builder
from dynshape._compile.ir.dependence import Claims
from dynshape._compile.ir.facts import BOOL, INT32, INT64, Axis, Tensor, is_native, scalars
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Step
from dynshape._compile.ir.repairs import cast
from dynshape._sizes import (
    Size,
    dim,
    is_measured,
    is_padded,
    padded_dims,
    position,
    surely_natural,
)

_SENSITIVE = {"Ceil", "Cos", "Exp", "Floor", "Log", "Mod", "Pow", "Round", "Sin", "Tan"}
_FOLLOWED = _SENSITIVE | {"Abs", "Add", "Cast", "Div", "Max", "Min", "Mul", "Neg", "Sqrt", "Sub"}
_FOLLOWED |= {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Reciprocal", "Where"}
_MOST_NODES = 32
_FARTHEST = 1 << 16  # The last integer in a table.
_LIMITS = [1 << power for power in range(14, 7, -1)]  # For a dim.
_SCALES = (1, 4, 16)  # Of both, if a bucket needs a longer table.


def tabulated(node: Node, y: Tensor) -> Tensor:
    """The result of a node, read from a table if the provider would round it on the way."""
    builder, leaves = node.builder, list[Tensor]()
    if y.value is not None or y.dtype == BOOL or not _is_at_risk(node, y):
        return y
    if not _follows(builder, node.claims, leaves, [_MOST_NODES]) or not leaves:
        return y
    x, values = leaves[0], _integers(builder, leaves[0])
    dims = dims_with_buckets(sizes := [*values, *x.shape])
    is_one = all((each.shape, _integers(builder, each)) == (y.shape, values) for each in leaves)
    if not (is_one and padded_dims(sizes)):
        return y
    # Plain positions are folded without a table unless they are packed, so they risk no fallback.
    unknown = 1 if any(map(is_padded, values)) or len(x.padded_axes) > 1 else math.inf
    most = max(builder.caches.largest.get(name, unknown) for name in dims)
    # Only a provider that computes in halves can leave these steps to the CPU instead.
    scales = _SCALES if unknown == 1 and not builder.target.saturates else _SCALES[:1]
    for scale in scales:
        ends = {n * scale: max(largest(e, n * scale, x.shape) for e in values) for n in _LIMITS}
        if (limit := next((n for n, end in ends.items() if end <= _FARTHEST * scale), 0)) >= most:
            break
    else:
        return y
    with node.repairing("look up what the provider would round", *sizes):
        for name in sorted(dims):
            node.require(dim(name), "<=", limit)
        end = int(ends[limit])
        start = 0 if all(map(surely_natural, values)) else -end
        numbers = builder.vector(position() + start, [Axis(end + 1 - start)], INT32)
        table = _again(node, node.claims, numbers)
        index = _as_index(node, x, values)
        if start:
            index = node.raw("Add", x.axes, index, node.constant(-start, index.dtype))
        return node.raw("Gather", y.axes, table, index).but(span=y.span, formula=y.formula)


def is_lookup(step: Step) -> bool:
    return step.op == "Gather" and step.claims.op in _FOLLOWED


def _is_at_risk(node: Node, y: Tensor) -> bool:
    target, given = node.builder.target, [x for x in node.claims.inputs if isinstance(x, Tensor)]
    if not (target.saturates or target.narrows) or node.claims.op not in _FOLLOWED:
        return False
    if target.rounds_integers and node.type in ("Div", "Mod") and not y.is_float:
        return y.name in node.builder.makers  # The host divides a vector of positions.
    if y.formula is not None:
        return False
    makers = (node.builder.makers.get(x.name) for x in given)
    if any(each and is_lookup(each) for each in makers):
        return True  # What follows a table may bring its numbers back into the provider's range.
    if y.is_float:  # In single precision, only a result that jumps is at risk.
        jumps = node.type in ("Ceil", "Floor", "Mod", "Round")
        return node.type in _SENSITIVE and (target.saturates or jumps)
    return node.type == "Pow" or given[0].is_float


def _integers(builder: Builder, x: Tensor) -> Sequence[Size]:
    """The formula or the elements of `x`, if they are whole and follow from the request's sizes."""
    if x.formula is not None:
        found: list[Size | None] = [x.formula]
    elif (known := builder.size_tensor(x.name)) and known.shape == x.shape:
        found = [*map(whole, known.values)]
    else:
        return ()
    sizes = [each for each in found if each is not None and not is_measured(each)]
    return sizes if len(sizes) == len(found) and x.dtype != BOOL else ()


def _number(x: Tensor) -> float | None:
    is_single = x.value is not None and x.value.size == 1 and not scalars(x)
    return x.value.item() if is_single and x.value is not None else x.uniform


def _maker(builder: Builder, x: Tensor) -> Claims | None:
    step = builder.makers.get(x.name)
    return step.claims if step and x in step.claims.outputs[:1] else None


def _follows(builder: Builder, node: Claims | None, leaves: list[Tensor], room: list[int]) -> bool:
    """Whether each result follows from the same element of some `leaves`, which it collects."""
    room[0] -= 1
    if not node or node.op not in _FOLLOWED or room[0] < 0:
        return False
    inputs = [x for x in node.inputs if isinstance(x, Tensor) and is_native(x.dtype)]
    if len(inputs) < len(node.inputs):
        return False
    if node.op in ("Div", "Mod") and not inputs[1].is_float and not _number(inputs[1]):
        return False  # A table would divide by 0.
    for x in (x for x in inputs if _number(x) is None):
        if _integers(builder, x):
            leaves.append(x)
        elif not _follows(builder, _maker(builder, x), leaves, room):
            return False
    return True


def _again(node: Node, like: Claims, numbers: Tensor) -> Tensor:
    """The result of a node whose leaves hold these numbers."""

    def operand(x: Tensor) -> Tensor:
        if (number := _number(x)) is not None:
            return node.constant(number, x.dtype)
        if not _integers(node.builder, x) and (maker := _maker(node.builder, x)):
            return _again(node, maker, numbers)
        return cast(node, numbers, x.dtype)

    operands = [operand(x) for x in like.inputs if isinstance(x, Tensor)]
    return node.op(like.op, *operands, **like.parameters)


def _as_index(node: Node, x: Tensor, values: Sequence[Size]) -> Tensor:
    if x.dtype in (INT32, INT64):
        return x
    if x.value is not None:
        return cast(node, x, INT32)
    return node.builder.vector(values[0], x.axes, INT32)
