"""Operators that combine the positions along an axis. The padding is set to what they ignore."""

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np

from dynshape._compile.ir.arithmetic import LARGEST_INT32, Unknown, in_type
from dynshape._compile.ir.calibration import NO_TIE, NO_WEIGHT, outweighed
from dynshape._compile.ir.dependence import GLOBAL, SEGMENTABLE
from dynshape._compile.ir.facts import (
    FLOAT64,
    INT32,
    INT64,
    Axis,
    DType,
    Fill,
    Leak,
    Span,
    Tensor,
    UnreliableShape,
    finite,
    highest,
    lowest,
)
from dynshape._compile.ir.measuring import check_below
from dynshape._compile.ir.merging.layouts import TensorLayout, Value
from dynshape._compile.ir.merging.moves import (
    chosen,
    confined,
    holding,
    in_front,
    membership,
    put_back,
    repacked,
    swapped,
    unpacked,
    viewed,
    watched,
)
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import cast, filled, require_few_axes, viewed_as, widened
from dynshape._compile.rules.standard.reshape import merged
from dynshape._config.target import Target
from dynshape._plan.merging import Place
from dynshape._plan.statistics import StatisticKind
from dynshape._plan.values import LARGEST_HALF
from dynshape._sizes import (
    Scalar,
    Size,
    at_bucket,
    call,
    is_measured,
    is_padded,
    maximum,
    minimum,
    product,
)

ACROSS = Trait.FACTORED | Trait.FIXED_EMPTY | Trait.INFALLIBLE
_LAST_BITS = 1e-4  # Relative to a float, in single precision with room for the order of a sum.
_SUMS_IN_DOUBLE = (1, 27)  # From this release on, onnxruntime's mean of integers cannot overflow.
_TOTAL = ACROSS | Trait.BOUNDED_EMPTY  # The fill is also the total of no element.
_STATISTICS: dict[str, StatisticKind] = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "GlobalAveragePool": "mean",
    "GlobalMaxPool": "max",
}


def reduced(x: Tensor, axes: Sequence[int], keepdims: int = 1) -> list[Axis]:
    return [Axis(1) if i in axes else a for i, a in enumerate(x.axes) if keepdims or i not in axes]


def _across(node: Node, x: Tensor, axes: list[int] | None, noop: int) -> list[int]:
    chosen = [] if axes is None else sorted({x.axis(axis) for axis in np.ravel(axes)})
    if not chosen and not noop:
        chosen = list(range(x.rank))
    if 0 in x.shape and np.any(np.less(axes or 0, 0)):
        raise UnreliableShape("onnxruntime overlooks a negative axis of an empty tensor")
    node.across(x, chosen, SEGMENTABLE)
    kind = _STATISTICS.get(node.type)
    # Releases of onnxruntime differ in how they add up integers.
    is_plain = x.is_float or kind in ("max", "min")
    node.summarises(x, chosen, *([kind] if kind and is_plain else []))
    return chosen


def _sum_span(x: Tensor) -> Span | None:
    if not x.is_float or not x.span:
        return None
    return 0 if x.span[0] >= 0 else -math.inf, math.inf


def _fit(node: Node, totals: Sequence[Size], dtype: DType) -> bool:
    """Whether these sizes stay in the type's range. Only the kernel says how a total overflows."""
    with suppress(Unknown, OverflowError):
        return all(in_type(node, total, dtype) == total for total in totals)
    return False


def reduction(
    *ops: str,
    fill: Callable[[DType], float],
    span: Callable[[Tensor], Span | None] = lambda x: None,
    on_sizes: Callable[[Size, Size], Size] | None = None,
    traits: Trait = ACROSS,
    margin: float = 0,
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
            if _fit(node, [total], x.dtype):
                return node.constant(np.full([1] * x.rank * keepdims, total, object), x.dtype)
        source = outweighed(node, x, fill(x.dtype), chosen, margin)
        y = node.emit(reduced(x, chosen, keepdims), source)
        return y if 0 in x.shape else y.but(span=span(x))

    _merge_reduction(*ops, fill=fill)


def _merge_reduction(*ops: str, fill: Callable[[DType], float]) -> None:
    @merging_rule(*ops)
    def apply(
        merge: MergeStep,
        x: Value,
        *,
        axes: list[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> list[Value]:
        over = [] if axes is None else [x.axis(axis) for axis in np.ravel(axes)]
        if not over and noop_with_empty_axes:
            return merge.unchanged()
        if not x.rank and x.lifted:  # With no axis to name, it would reduce over the requests.
            column = viewed(merge, x.tensor, [*x.tensor.shape, 1])
            return [
                Value(x.layout, merge.node.op(merge.step.op, column, axes=[1], keepdims=0), True)
            ]
        over = over or list(range(x.rank))
        packed = packed_among(x.layout, over)
        summing = merge.step.op in ("ReduceSum", "ReduceMean") and x.tensor.is_float
        if packed and summing and len(x.layout.packed_axes) == 1:
            return [_pooled(merge, x, packed, over, keepdims)]
        shifted = [axis + 1 for axis in over]
        return merged_across(merge, x, over, fill(x.tensor.dtype), axes=shifted, keepdims=keepdims)


def _pooled(merge: MergeStep, x: Value, packed: Place, over: Sequence[int], keepdims: int) -> Value:
    """The sums of all segments are one small matrix product."""
    op, front, room = merge.node.op, in_front(merge, x), at_bucket(packed.size)
    rows, segments, own = merge.batching.rows, merge.batching.segments, list(front.shape[1:])
    before, after = product(own[: packed.axis]), product(own[packed.axis + 1 :])
    # A provider that needs a mean could not hold the sum.
    weight = merge.node.constant(
        [call("divide", 1, room) if "Mean" in merge.step.op else 1], front.dtype
    )
    weights = viewed(
        merge, chosen(merge, membership(merge, packed), weight, 0), [rows, 1, segments, room]
    )
    y = op("MatMul", weights, viewed(merge, front, [front.shape[0], before, room, after]))
    own[packed.axis] = 1
    y = swapped(merge, y, rows, before, segments, [rows * segments, *own])
    layout = merge.layout(x.layout.without(over))
    if len(over) > 1:
        y = op(merge.step.op, y, axes=[axis + 1 for axis in over], keepdims=1)
    y = viewed(merge, y, [rows * segments, *merge.batching.allocated(layout, 1)])
    return watched(merge, put_back(merge, y, layout))


summation = partial(reduction, fill=lambda _: 0, span=_sum_span, traits=_TOTAL | Trait.KEEPS_NAN)
summation("ReduceSum", on_sizes=lambda a, b: a + b)
summation("ReduceL1", "ReduceL2", "ReduceSumSquare")
reduction("ReduceLogSum", fill=lambda _: 0)
reduction("ReduceProd", fill=lambda _: 1, on_sizes=lambda a, b: a * b, traits=_TOTAL)
reduction("ReduceMax", fill=lowest, span=lambda x: x.span, on_sizes=maximum)
reduction("ReduceMin", fill=highest, span=lambda x: x.span, on_sizes=minimum)
reduction("ReduceLogSumExp", fill=lowest, margin=NO_WEIGHT)


@rule("ReduceMean", traits=ACROSS | Trait.KEEPS_NAN)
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


_merge_reduction("ReduceMean", fill=lambda _: 0)


def _mean(node: Node, x: Tensor, axes: list[int], keepdims: int = 1) -> Tensor:
    """The sum divided by the real count. Other forms round twice, which a Ceil would reveal."""
    count, target = product(x.shape[axis] for axis in axes), node.builder.target
    shape = reduced(x, axes, keepdims)
    if not is_padded(count):
        return node.emit(shape, x).but(span=None if count == 0 else _sum_span(x))
    if not is_measured(count) and node.builder.is_on_sizes(node.claims.inputs):
        target = Target(release=target.release)  # The CPU will compute it: see `passes.rounding`.

    def total(terms: Tensor) -> Tensor:
        return node.op("ReduceSum", terms, axes=axes, keepdims=keepdims)

    with node.repairing("divide by the real size", count):
        divisor: Scalar = count
        lacks_double = target.saturates or target.narrows
        if x.is_float and (target.saturates or not target.runs("ReduceSum")):
            # In half precision both would overflow, so both are divided by the bucket's count.
            y = node.emit(shape, filled(node, widened(node, x), 0, axes)).but(span=_sum_span(x))
            if is_measured(count):  # The host cannot divide it, so it must fit in a half.
                node.require(at_bucket(count), "<=", LARGEST_HALF)
                y = node.op(
                    "Div", y, node.op("Div", node.constant(count, y.dtype), at_bucket(count))
                )
            divisor = 1 if is_measured(count) else call("divide", count, at_bucket(count))
        elif x.is_float:
            y = total(widened(node, x))
        elif target.rounds_integers:
            if not target.portable:
                # It leaves the model's own mean to the CPU, which is exact.
                raise Leak("the provider would round the sum of its integers", count)
            # An export has no fallback, so it fails a request whose sum a device could wrap.
            check_below(node, terms := cast(node, x, INT64), LARGEST_INT32 // count)
            y = total(terms)
        elif target.release < _SUMS_IN_DOUBLE:
            y = total(x)
        elif x.dtype.itemsize < 8 or lacks_double:
            y = total(cast(node, x, INT64))
        else:  # The halves of the terms add up exactly, so that only the whole sum is rounded.
            terms = cast(node, x, FLOAT64)
            high = node.op("Mul", node.op("Floor", node.op("Div", terms, 2**32)), 2**32)
            y = node.op("Add", total(high), total(node.op("Sub", terms, high)))
        by = node.constant([divisor] if y.rank else divisor, y.dtype)
        by = by if y.is_float else by.but(span=(1, highest(y.dtype)))
        mean = node.op("Div", y, by)
        if x.is_float and target.portable and target.runs("Abs", "Less", "Where"):
            # That rounds twice. Take the plain quotient wherever it agrees, so did not overflow.
            plain = node.op("Div", total(widened(node, x)), count)
            gap, room = node.op("Sub", plain, mean), node.op("Mul", mean, _LAST_BITS)
            agrees = node.op("Less", node.op("Abs", gap), node.op("Abs", room))
            mean = node.op("Where", agrees, plain, mean)
        return cast(node, mean.but(span=_sum_span(x)), x.dtype)


@rule("GlobalAveragePool", "GlobalMaxPool", traits=Trait.FACTORED)
@rule("GlobalLpPool", until=2, traits=Trait.FACTORED)
def global_pool(node: Node, x: Tensor, *, p: int = 2) -> Tensor:
    space = _across(node, x, list(range(2, x.rank)), 1)
    if node.type == "GlobalAveragePool":
        return _mean(node, x, space)
    fill = lowest(x.dtype) if node.type == "GlobalMaxPool" else 0
    return node.emit(reduced(x, space), outweighed(node, x, fill, space)).but(span=finite(x))


@merging_rule("GlobalAveragePool", "GlobalMaxPool")
def merge_global_pool(merge: MergeStep, x: Value) -> list[Value] | Value:
    over = range(2, x.rank)
    if not packed_among(x.layout, over):
        return merge.unchanged()
    op, fill = ("ReduceMax", -math.inf) if "Max" in merge.step.op else ("ReduceMean", 0)
    y = merge.node.op(op, unpacked(merge, x, fill), axes=[axis + 1 for axis in over], keepdims=1)
    return repacked(merge, y, merge.layout(x.layout.without(over)))


@rule("ArgMax", "ArgMin")
def extreme_index(
    node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    size, fill = x.shape[axis], (lowest if node.type == "ArgMax" else highest)(x.dtype)
    node.across(x, [axis], SEGMENTABLE)
    source = outweighed(node, x, fill, [axis], NO_TIE * select_last_index)
    y = node.emit(reduced(x, [x.axis(axis)], keepdims), source)
    if not (select_last_index and is_padded(size)):
        return y.but(span=(0, size - 1) if isinstance(size, int) else None)
    with node.repairing("keep a tie out of the padding", size):
        return node.op("Where", node.op("Less", y, size), y, node.constant(size - 1, INT64))


@merging_rule("ArgMax", "ArgMin")
def merge_extreme_index(
    merge: MergeStep, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> list[Value]:
    axis, fill = x.axis(axis), (lowest if merge.step.op == "ArgMax" else highest)(x.tensor.dtype)
    require_own_positions(x, axis)
    form = {"select_last_index": 1} if select_last_index else {}
    return merged_across(merge, x, [axis], fill, axis=axis + 1, keepdims=keepdims, **form)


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
    source = outweighed(node, x, (lowest if largest else highest)(x.dtype), [axis], NO_TIE)
    values, indices = node.emit_all([x.resized(axis, count)] * 2, source)
    return [values.but(span=source.span), indices]


@merging_rule("TopK")
def merge_top_k(
    merge: MergeStep, x: Value, *, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    axis, fill = x.axis(axis), (lowest if largest else highest)(x.tensor.dtype)
    require_own_positions(x, axis)
    form = {} if largest and sorted else {"largest": largest, "sorted": sorted}
    return merged_across(merge, x, [axis], fill, k=k, axis=axis + 1, **form)


@rule("CumSum", "CumProd")
def cumulative(node: Node, x: Tensor, *, axis: Any, exclusive: int = 0, reverse: int = 0) -> Tensor:
    index = x.axis(np.ravel(axis)[0])
    if x.value is not None and x.dtype == INT64 and x.rank == 1:
        join, none = (operator.add, 0) if node.type == "CumSum" else (operator.mul, 1)
        order = slice(None, None, -1 if reverse else 1)
        totals = list(accumulate(x.value[order], join, initial=none))
        if _fit(node, totals, x.dtype):
            return node.constant((totals[:-1] if exclusive else totals[1:])[order], x.dtype)
    node.across(x, [index], SEGMENTABLE)
    is_at_risk = node.builder.target.rounds_integers and x.dtype in (INT32, INT64)
    is_plain = node.type == "CumSum" and not (exclusive or reverse or 0 in x.shape)
    if is_at_risk and is_plain and index == x.rank - 2 and is_padded(x.shape[-1]):
        # QNN adds wrongly along the last axis but one, once the last has more than 32 elements.
        with node.repairing("sum along an earlier axis", x.shape[-1]):
            rows = viewed_as(node, x, [merged(x.shape[:index]), *x.axes[index:], 1])
            sums = node.raw("CumSum", rows.axes, rows, axis=1)
            return viewed_as(node, sums, x.axes)
    source = filled(node, x, int(node.type == "CumProd"), [index]) if reverse else x
    return node.emit(x.axes, source).but(span=_sum_span(x) if node.type == "CumSum" else None)


@merging_rule("CumSum", "CumProd")
def merge_cumulative(
    merge: MergeStep, x: Value, *, axis: Any, exclusive: int = 0, reverse: int = 0
) -> list[Value]:
    index, fill = x.axis(np.ravel(axis)[0]), int(merge.step.op == "CumProd")
    return merged_across(
        merge, x, [index], fill, axis=index + 1, exclusive=exclusive, reverse=reverse
    )


def packed_among(layout: TensorLayout, axes: Sequence[int]) -> Place | None:
    packed_axes = [packed for axis in axes if (packed := layout.packed_axis(axis))]
    if len(packed_axes) > 1:
        raise Leak("it combines the positions along two packed dims")
    return next(iter(packed_axes), None)


def merged_across(
    merge: MergeStep, x: Value, over: Sequence[int], fill: Fill, /, **parameters: Any
) -> list[Value]:
    """The operator along these axes, where it ignores `fill`. `parameters` are for a front form."""
    packed, source = packed_among(x.layout, over), x.layout.without(over)
    layouts = [merge.layout(source, output=index) for index in range(len(merge.results))]
    if not packed and merge.is_plain:
        return merge.unchanged(*layouts)
    is_apart = packed and not source.packed_axes
    if packed and not is_apart:
        x = holding(x.layout, confined(merge, x, x.layout, packed, fill))
    front = unpacked(merge, x, fill) if is_apart else in_front(merge, x)
    results = merge.node.ops(merge.step.op, len(layouts), front, **parameters)
    require_few_axes(merge.node, front, *results)
    back = repacked if is_apart else put_back
    return [back(merge, y, layout) for y, layout in zip(results, layouts, strict=True)]


def require_own_positions(x: Value, axis: int) -> None:
    """Raise if a search would give a position in the row, and not in its own segment."""
    if x.layout.packed_axis(axis) and len(x.layout.packed_axes) > 1:
        raise Leak("it gives a position along one of two packed axes")
