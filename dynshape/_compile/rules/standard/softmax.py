"""Softmax and its kin. The padding of the scores is set to -inf, so that it has no weight."""

import math
from collections.abc import Sequence

from dynshape._compile.ir.calibration import NO_WEIGHT, is_calibrated, outweighed
from dynshape._compile.ir.dependence import SEGMENTABLE
from dynshape._compile.ir.facts import Special, Tensor
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.moves import aligned, confined, watched
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import (
    above_padding,
    cast,
    filled,
    is_dequantized,
    mask,
    may_tie_with_padding,
    where,
    widened,
)
from dynshape._compile.rules.standard.reduce import (
    ACROSS,
    merged_across,
    packed_among,
    require_own_positions,
)
from dynshape._plan.merging import Place
from dynshape._sizes import product, typical

_SOFTMAX = ACROSS | Trait.KEEPS_NAN | Trait.TAKES_MASK


@rule("Softmax", "LogSoftmax", since=13, traits=_SOFTMAX)
@rule("Hardmax", since=13, traits=ACROSS)
def softmax(node: Node, x: Tensor, *, axis: int = -1) -> Tensor:
    return _softmax_over(node, x, [x.axis(axis)])


@rule("Softmax", "LogSoftmax", traits=_SOFTMAX)
@rule("Hardmax", traits=ACROSS)
def flattening_softmax(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    return _softmax_over(node, x, range(x.axis(axis), x.rank))


def _softmax_over(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    node.across(x, axes, SEGMENTABLE)
    padded = [axis for axis in axes if x.axes[axis].padded]
    is_soft = bool(padded) and is_calibrated(node, x)  # The padding then keeps a tiny weight.
    saturates = node.builder.target.saturates and 0 not in x.shape
    if node.type == "LogSoftmax" and padded and saturates and not is_soft:
        return _log_softmax_apart(node, x, [*axes])
    if is_soft:
        scores = outweighed(node, above_padding(node, x), -math.inf, padded, NO_WEIGHT)
    else:
        scores = hidden(node, x, padded) if padded else x
    y = node.emit(x.axes, scores)
    if node.type != "Softmax":
        return y
    if is_soft:
        y = filled(node, y, 0, padded)
    if padded and node.builder.target.portable and may_tie_with_padding(node, x):
        with node.repairing("take back any weight of the padding", *(x.shape[i] for i in padded)):
            y = filled(node, y, 0, padded)
            total = node.op("ReduceSum", y, axes=[*axes], keepdims=1)
            y = node.raw("Div", x.axes, y, total)
    y = y.but(span=x.span and (0, 1))
    fill = 0 if is_dequantized(node.builder.makers, x) else Special.ZERO_OR_NAN
    return y.with_fill(fill, padded) if len(axes) == 1 else y


def _log_softmax_apart(node: Node, x: Tensor, axes: list[int]) -> Tensor:
    """QNN's kernel gets a whole row wrong if it holds a score as low as the padding's."""
    with node.repairing("take the log of the softmax apart", *(x.shape[axis] for axis in axes)):
        scores = widened(node, x)
        gaps = node.op("Sub", scores, node.op("ReduceMax", scores, axes=axes))
        total = node.op("ReduceSum", node.op("Exp", gaps), axes=axes)
        return cast(node, node.op("Sub", gaps, node.op("Log", total)), x.dtype)


def hidden(node: Node, scores: Tensor, axes: Sequence[int]) -> Tensor:
    """`scores` with -inf in the padding.

    Adding a mask, where that is safe, costs less than Where.
    """
    if scores.refill:
        with node.repairing("set the padding to -inf", *(scores.shape[axis] for axis in axes)):
            if folded := scores.refill(node, -math.inf, axes):
                return folded
    scores = above_padding(node, scores)
    if (
        scores.rank < 4
        or is_dequantized(node.builder.makers, scores)
        or not node.builder.trust(scores)
    ):
        return filled(node, scores, -math.inf, axes)
    with node.repairing("set the padding to -inf", *(scores.shape[axis] for axis in axes)):
        real = mask(node, scores.axes, axes)
        zero = node.constant([0], scores.dtype).but(axes=real.axes)
        if (key := ("additive", real.name, scores.dtype)) not in node.builder.memo:
            node.builder.memo[key] = where(node, real, zero, -math.inf)
        masked = node.raw("Add", scores.axes, scores, node.builder.memo[key])
        return node.builder.shown_in(masked, scores)


@merging_rule("Softmax", "LogSoftmax", "Hardmax")
def merge_softmax(merge: MergeStep, x: Value, *, axis: int | None = None) -> list[Value]:
    flattens = merge.node.opset < 13
    first = x.axis((1 if flattens else -1) if axis is None else axis)
    over = range(first, x.rank if flattens else first + 1)
    keys = packed_among(x.layout, over)
    if merge.step.op == "Hardmax" and keys:
        require_own_positions(x, keys.axis)
    if merge.step.op != "Softmax" or not keys or not (scores := _through_mask(merge, x, keys)):
        return merged_across(merge, x, over, -math.inf, axis=first + 1)
    (y,) = merge.again([scores], [x.layout])
    readers = merge.graph.readers.get(merge.step.outputs[0], ())
    weighs = any(each.op == "MatMul" and each.inputs[0] == y.tensor.name for each in readers)
    if not (weighs and keys.axis == x.rank - 1):  # That product is watched, and shows a NaN too.
        # One weight of a query is NaN only if all are.
        bounds = {"starts": [0], "ends": [1], "axes": [keys.axis]}
        watched(
            merge, Value(x.layout.without([keys.axis]), merge.node.op("Slice", y.tensor, **bounds))
        )
    return [y]


def _through_mask(merge: MergeStep, x: Value, keys: Place) -> Tensor | None:
    """Scores plus a mask, with the mask confined to segments. That costs far less than a Where.

    It is not done where the provider has no infinity, as a neighbour's score could then outweigh
    the mask.
    """
    maker = merge.graph.makers.get(merge.step.inputs[0])
    if len(x.layout.packed_axes) < 2 or merge.node.builder.target.saturates:
        return None
    if not maker or (maker.domain, maker.op) != ("", "Add"):
        return None
    terms = [merge.graph.values[name] for name in maker.inputs]
    scores, mask = sorted(terms, key=lambda each: -typical(product(each.layout.shape))[0])
    hidden = confined(merge, mask, x.layout, keys, -math.inf)
    y = merge.node.op("Add", aligned(merge, scores, x.layout), hidden)
    return y if y.rank == x.rank else None
