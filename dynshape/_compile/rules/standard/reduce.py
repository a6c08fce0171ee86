"""Operators that combine the positions along an axis. The padding is set to what they ignore."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from dynshape._compile.ir.dependence import GLOBAL, SEGMENTABLE
from dynshape._compile.ir.facts import (
    FLOAT64,
    INT32,
    INT64,
    Axis,
    DType,
    Leak,
    Span,
    Special,
    Tensor,
    UnreliableShape,
    finite,
    highest,
    lowest,
)
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.ir.repairs import above_padding, cast, filled, mask, where, widened
from dynshape._sizes import Scalar, Size, at_bucket, call, is_padded, maximum, minimum, product

_ACROSS = Trait.MERGED | Trait.FIXED_EMPTY | Trait.INFALLIBLE
_SUMS_IN_DOUBLE = (1, 27)  # From this release on, onnxruntime's mean of integers cannot overflow.
_TOTAL = _ACROSS | Trait.BOUNDED_EMPTY  # The fill is also the total of no element.
_SOFTMAX = _ACROSS | Trait.KEEPS_NAN | Trait.TAKES_MASK


def reduced(x: Tensor, axes: Sequence[int], keepdims: int = 1) -> list[Axis]:
    return [Axis(1) if i in axes else a for i, a in enumerate(x.axes) if keepdims or i not in axes]


def _across(node: Node, x: Tensor, axes: list[int] | None, noop: int) -> list[int]:
    chosen = [] if axes is None else sorted({x.axis(axis) for axis in np.ravel(axes)})
    if not chosen and not noop:
        chosen = list(range(x.rank))
    if 0 in x.shape and np.any(np.less(axes or 0, 0)):
        raise UnreliableShape("onnxruntime overlooks a negative axis of an empty tensor")
    node.across(x, chosen, SEGMENTABLE)
    return chosen


def _sum_span(x: Tensor) -> Span | None:
    if not x.is_float or not x.span:
        return None
    return 0 if x.span[0] >= 0 else -math.inf, math.inf


def reduction(
    *ops: str,
    fill: Callable[[DType], float],
    span: Callable[[Tensor], Span | None] = lambda x: None,
    on_sizes: Callable[[Size, Size], Size] | None = None,
    traits: Trait = _ACROSS,
) -> None:
    @rule(*ops, traits=traits)
    def apply(
        node: Node,
        x: Tensor,
        *,
        axes: list[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = _across(node, x, axes, noop_with_empty_axes)
        is_whole = x.dtype in (INT32, INT64) and x.rank == len(chosen) and 0 not in x.shape
        if on_sizes and x.value is not None and is_whole:
            total = reduce(on_sizes, x.value.flat)
            return node.constant(np.full([1] * x.rank * keepdims, total, object), x.dtype)
        y = node.emit(reduced(x, chosen, keepdims), filled(node, x, fill(x.dtype), chosen))
        return y if 0 in x.shape else y.but(span=span(x))


summation = partial(reduction, fill=lambda _: 0, span=_sum_span, traits=_TOTAL | Trait.KEEPS_NAN)
summation("ReduceSum", on_sizes=lambda a, b: a + b)
summation("ReduceL1", "ReduceL2", "ReduceSumSquare")
reduction("ReduceLogSum", fill=lambda _: 0)
reduction("ReduceProd", fill=lambda _: 1, on_sizes=lambda a, b: a * b, traits=_TOTAL)
reduction("ReduceMax", fill=lowest, span=lambda x: x.span, on_sizes=maximum)
reduction("ReduceMin", fill=highest, span=lambda x: x.span, on_sizes=minimum)
reduction("ReduceLogSumExp", fill=lowest)


@rule("ReduceMean", traits=_ACROSS | Trait.KEEPS_NAN)
def mean(
    node: Node,
    x: Tensor,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = _across(node, x, axes, noop_with_empty_axes)
    return _mean(node, x, chosen, keepdims)


def _mean(node: Node, x: Tensor, axes: list[int], keepdims: int = 1) -> Tensor:
    """The sum over the real count. Any other form rounds twice, which Ceil of a mean would show."""
    count, target = product(x.shape[axis] for axis in axes), node.builder.target
    shape = reduced(x, axes, keepdims)
    if not is_padded(count):
        return node.emit(shape, x).but(span=None if count == 0 else _sum_span(x))

    def total(terms: Tensor) -> Tensor:
        return node.op("ReduceSum", terms, axes=axes, keepdims=keepdims)

    with node.repairing("divide by the real size", count):
        divisor: Scalar = count
        lacks_double = target.saturates or target.narrows
        if x.is_float and (target.saturates or not target.runs("ReduceSum")):
            # In half precision both would overflow, so both are divided by the bucket's count.
            y = node.emit(shape, filled(node, widened(node, x), 0, axes)).but(span=_sum_span(x))
            divisor = call("divide", count, at_bucket(count))
        elif x.is_float:
            y = total(widened(node, x))
        elif x.dtype.itemsize < 8 or lacks_double or target.release < _SUMS_IN_DOUBLE:
            y = total(cast(node, x, INT64))
        else:  # The halves of the terms add up exactly, so that only the whole sum is rounded.
            terms = cast(node, x, FLOAT64)
            high = node.op("Mul", node.op("Floor", node.op("Div", terms, 2**32)), 2**32)
            y = node.op("Add", total(high), total(node.op("Sub", terms, high)))
        by = node.constant([divisor] if y.rank else divisor, y.dtype)
        by = by if y.is_float else by.but(span=(1, highest(INT64)))
        return cast(node, node.op("Div", y, by).but(span=_sum_span(x)), x.dtype)


@rule("GlobalAveragePool", "GlobalMaxPool", traits=Trait.MERGED)
@rule("GlobalLpPool", until=2, traits=Trait.MERGED)
def global_pool(node: Node, x: Tensor, *, p: int = 2) -> Tensor:
    space = _across(node, x, list(range(2, x.rank)), 1)
    if node.type == "GlobalAveragePool":
        return _mean(node, x, space)
    fill = lowest(x.dtype) if node.type == "GlobalMaxPool" else 0
    return node.emit(reduced(x, space), filled(node, x, fill, space)).but(span=finite(x))


@rule("ArgMax", "ArgMin")
def extreme_index(
    node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    size, fill = x.shape[axis], (lowest if node.type == "ArgMax" else highest)(x.dtype)
    node.across(x, [axis], SEGMENTABLE)
    y = node.emit(reduced(x, [x.axis(axis)], keepdims), filled(node, x, fill, [axis]))
    if not (select_last_index and is_padded(size)):
        return y.but(span=(0, size - 1) if isinstance(size, int) else None)
    with node.repairing("keep a tie out of the padding", size):
        return node.op("Where", node.op("Less", y, size), y, node.constant(size - 1, INT64))


@rule("TopK")
def top_k(
    node: Node, x: Tensor, *, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    count, size = k[0] if isinstance(k, list) else k, x.shape[axis]
    if not sorted and count != 1 and (is_padded(size) or is_padded(count)):
        raise Leak("the order of its unsorted results depends on the size", size, count)
    node.across(x, [axis])
    node.depends(GLOBAL, count)
    node.require(count, ">=", 0, certain=True)
    node.require(count, "<=", size, certain=True)
    source = filled(node, x, (lowest if largest else highest)(x.dtype), [axis])
    values, indices = node.emit_all([x.resized(axis, count)] * 2, source)
    return [values.but(span=source.span), indices]


@rule("CumSum", "CumProd")
def cumulative(node: Node, x: Tensor, *, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    index = x.axis(np.ravel(axis)[0])
    if x.value is not None and x.dtype == INT64 and x.rank == 1:
        join, none = (operator.add, 0) if node.type == "CumSum" else (operator.mul, 1)
        order = slice(None, None, -1 if reverse else 1)
        totals = list(accumulate(x.value[order], join, initial=none))
        return node.constant((totals[:-1] if exclusive else totals[1:])[order], x.dtype)
    node.across(x, [index], SEGMENTABLE)
    source = filled(node, x, int(node.type == "CumProd"), [index]) if reverse else x
    return node.emit(x.axes, source).but(span=_sum_span(x) if node.type == "CumSum" else None)


@rule("Softmax", "LogSoftmax", since=13, traits=_SOFTMAX)
@rule("Hardmax", since=13, traits=_ACROSS)
def softmax(node: Node, x: Tensor, *, axis: int = -1) -> Tensor:
    return _softmax_over(node, x, [x.axis(axis)])


@rule("Softmax", "LogSoftmax", traits=_SOFTMAX)
@rule("Hardmax", traits=_ACROSS)
def flattening_softmax(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    return _softmax_over(node, x, range(x.axis(axis), x.rank))


def _softmax_over(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    node.across(x, axes, SEGMENTABLE)
    padded = [axis for axis in axes if x.axes[axis].padded]
    y = node.emit(x.axes, hidden(node, x, padded) if padded else x)
    if node.type != "Softmax":
        return y
    y = y.but(span=x.span and (0, 1))
    return y.with_fill(Special.ZERO_OR_NAN, padded) if len(axes) == 1 else y


def hidden(node: Node, scores: Tensor, axes: Sequence[int]) -> Tensor:
    """Joining the model's own mask, or adding one, is far cheaper than a Where."""
    if scores.refill:
        with node.repairing("set the padding to -inf", *(scores.shape[axis] for axis in axes)):
            if folded := scores.refill(node, -math.inf, axes):
                return folded
    scores = above_padding(node, scores)
    if scores.rank < 4 or not node.builder.trust(scores):
        return filled(node, scores, -math.inf, axes)
    with node.repairing("set the padding to -inf", *(scores.shape[axis] for axis in axes)):
        real = mask(node, scores.axes, axes)
        zero = node.constant([0], scores.dtype).but(axes=real.axes)
        if (key := ("additive", real.name, scores.dtype)) not in node.builder.memo:
            node.builder.memo[key] = where(node, real, zero, -math.inf)
        return node.raw("Add", scores.axes, scores, node.builder.memo[key])
