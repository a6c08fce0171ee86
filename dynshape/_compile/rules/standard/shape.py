"""Operators that read a shape, or make a tensor from one."""

from itertools import zip_longest
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.helper import tensor_dtype_to_np_dtype

from dynshape._compile.ir.allocation import allocated
from dynshape._compile.ir.arithmetic import small_shape, spread, whole
from dynshape._compile.ir.broadcasting import broadcast_size
from dynshape._compile.ir.dependence import SEGMENTABLE
from dynshape._compile.ir.facts import (
    FINITE,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Axis,
    DType,
    Leak,
    Tensor,
    UnreliableShape,
    is_native,
    require_fixed,
    span_of,
)
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.moves import (
    broadcast_to_result,
    chosen,
    front_for,
    in_front,
    put_back,
)
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import cast, compact, where
from dynshape._plan.values import SizeTensor
from dynshape._sizes import (
    Scalar,
    Size,
    actual,
    at_bucket,
    at_least,
    call,
    ceil_divide,
    equal,
    is_measured,
    is_padded,
    position,
    product,
    surely_at_least,
)

_ANY_LAYOUT = Trait.POINTWISE | Trait.FACTORED | Trait.EMPTY


@rule("Shape", traits=_ANY_LAYOUT | Trait.MEASURES)
def shape_of(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return node.constant([actual(size) for size in x.shape[start:end]], INT64)


@rule("Size", traits=_ANY_LAYOUT | Trait.MEASURES)
def size_of(node: Node, x: Tensor) -> Tensor:
    return node.constant(actual(product(x.shape)), INT64)


@rule("Constant", traits=_ANY_LAYOUT)
def constant(node: Node, **given: Any) -> Tensor:
    ((kind, value),) = given.items()
    if kind == "value":
        return node.builder.literal(value)
    if not kind.startswith(("value_int", "value_float")):
        raise Leak(f"its rule does not know the attribute {kind!r}")
    return node.constant(value, INT64 if "int" in kind else FLOAT32)


@rule("ConstantOfShape", traits=_ANY_LAYOUT)
def constant_of_shape(node: Node, *, input: list[Size], value: TensorProto | None = None) -> Tensor:
    node.pointwise(*input)
    shape = [allocated(node, size, certain=True) for size in input]
    element = numpy_helper.to_array(value).reshape(()) if value else np.zeros((), FLOAT32)
    if (sizes := small_shape(shape)) is not None and is_native(element.dtype):
        return node.constant(np.full(sizes, element), element.dtype)
    return node.emit(shape, input=shape).but(dtype=element.dtype, span=span_of(element))


@rule("Expand", traits=_ANY_LAYOUT | Trait.INFALLIBLE | Trait.KEEPS_NAN)
def expand(node: Node, x: Tensor, *, shape: list[Size]) -> Tensor:
    node.pointwise(*shape)
    axes: list[Axis] = []
    shape = [allocated(node, size, certain=True) for size in shape]
    for axis, size in zip_longest(x.axes[::-1], shape[::-1]):
        axis = axis or Axis(1)
        same = size is None or actual(size) == actual(axis.size)
        size = axis.size if same else broadcast_size(node, axis.size, size)
        if size != axis.size and axis.factors:  # It may be spread from a size of 1.
            x = compact(node, x, [x.rank - 1 - len(axes)])
        axes.append(axis if size == axis.size else Axis(size))
    axes.reverse()
    if tuple(axes) == x.axes:
        return x
    target = [axis.size for axis in axes]
    formula = None if x.formula is None else spread(x, target)
    if x.value is not None and (sizes := small_shape(axes)) is not None:
        return node.constant(np.broadcast_to(x.value, sizes), x.dtype).but(formula=formula)
    y = node.emit(axes, _emptied(node, x, target), shape=target)
    return y.but(axes=tuple(axes), fill=x.fill, span=x.span, formula=formula)


@merging_rule("Expand")
def merge_expand(merge: MergeStep, x: Value, shape: Value) -> list[Value] | Value:
    return broadcast_to_result(merge, x)


def _emptied(node: Node, x: Tensor, target: list[Size]) -> Tensor:
    """`x` tiled along axes that may go from 1 to 0, as onnxruntime drops such a static Expand."""
    if x.rank < len(target):
        return x
    repeats: list[Size] = []
    for own, size in zip(x.shape, target, strict=True):
        vanishes = own == 1 and not surely_at_least(at_bucket(size), 1)
        repeats.append(size if vanishes else 1)
        if own == 1 and not vanishes and not is_padded(size):
            node.require(size, ">=", 1)
    if all(count == 1 for count in repeats):
        return x
    axes = [
        axis if count == 1 else Axis(count) for axis, count in zip(x.axes, repeats, strict=True)
    ]
    return node.raw("Tile", axes, x, repeats=repeats)


@rule("Range", traits=_ANY_LAYOUT)
def counting(node: Node, *, start: Scalar, limit: Scalar, delta: Scalar, **_: Any) -> Tensor:
    dtype = node.originals["start"].dtype
    given = [np.ravel(np.array(each, object))[0] for each in (start, limit, delta)]
    first, last, step = map(whole, given)
    if first is None or last is None or step is None:
        return _fractional_range(node, dtype, *given)
    if node.decide(step, 1):
        count = ceil_divide(last - first, step)
    else:
        node.require(step, "<=", -1, certain=True)
        count = ceil_divide(first - last, -step)
    count = _length(node, count)
    formula = first + step * position()
    if sizes := small_shape([count]):
        y = node.constant([first + step * index for index in range(sizes[0])], dtype)
    else:
        y = node.builder.vector(formula, [Axis(count)], dtype)
        y = y.but(span=FINITE if y.is_float else None)
    # A formula would have the graph check what a kernel checks anyway.
    return y.but(formula=formula) if dtype in (INT32, INT64) and not is_measured(formula) else y


def _length(node: Node, count: Size) -> Size:
    """The allocated length of a range. One that would end before it starts is empty."""
    return allocated(node, max(count, 0) if isinstance(count, int) else count)


def _fractional_range(
    node: Node, dtype: DType, start: Scalar, limit: Scalar, delta: Scalar
) -> Tensor:
    """onnxruntime adds the step again and again, and so does CumSum, with the same rounding."""
    if dtype not in (FLOAT32, FLOAT64):
        raise Leak(f"it counts in fractions of type {dtype}")
    distance = call("subtract", limit, start)
    # Versions of onnxruntime differ in whether they round the distance.
    count, other = (
        -call("floor", call("divide", call("multiply", each, -1.0), delta))
        for each in (distance, call("single", distance))
    )
    if start != 0 and dtype == FLOAT32:
        if equal(count, other) == 0:
            raise UnreliableShape("its length depends on how the distance is rounded")
        node.require(count, "==", other, real_only=True)
    node.require(call("less", 0.0, call("multiply", delta, delta)), "==", 1, certain=True)
    count = _length(node, count)
    if count == 0:
        return node.constant([], dtype)
    steps = call("choose", at_least(0, position()), start, delta)
    y = node.raw("CumSum", [count], node.builder.vector(steps, [Axis(count)], dtype), axis=0)
    return y.but(span=FINITE)


@rule("EyeLike")
def eye_like(node: Node, x: Tensor, *, k: int = 0, dtype: int = 0) -> Tensor:
    kind = np.dtype(tensor_dtype_to_np_dtype(dtype)) if dtype else x.dtype
    return node.emit(x.axes, x).but(dtype=kind, span=(0, 1))


@rule("Trilu", traits=Trait.EMPTY)
def triangle(node: Node, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require_fixed(k)
    node.across(x, [-2, -1], SEGMENTABLE)
    target = node.builder.target
    if k and k.uniform is None and not target.runs("Trilu") and target.runs("Less", "Where"):
        return _masked_triangle(node, x, k, upper)
    return node.emit(x.axes, x, k).but(span=x.span and (min(x.span[0], 0), max(x.span[1], 0)))


def _masked_triangle(node: Node, x: Tensor, k: Tensor, upper: int) -> Tensor:
    """Trilu by a Where, for a provider that takes only a constant offset."""
    rows = node.builder.vector(position(), [x.axes[-2].bare, Axis(1)], INT64, shown=False)
    columns = node.builder.vector(position(), [x.axes[-1].bare], INT64, shown=False)
    offset = node.op("Sub", columns, rows)
    dropped = node.op("Less", offset, k) if upper else node.op("Less", k, offset)
    return where(node, node.op("Not", dropped), x, 0)


@merging_rule("Trilu")
def merge_triangle(
    merge: MergeStep, x: Value, k: Value | None = None, *, upper: int = 1
) -> list[Value] | Value:
    packed_axes = [x.layout.packed_axis(axis) for axis in (x.rank - 2, x.rank - 1)]
    if merge.is_plain and not any(packed_axes):
        return merge.unchanged(x.layout)
    rows, columns = (front_for(merge, _positions(merge, x, back), x.layout) for back in (2, 1))
    offset = merge.node.op("Sub", columns, rows)
    limit: Tensor | int = 0
    if k:
        offset, limit = cast(merge.node, offset, k.tensor.dtype), front_for(merge, k, x.layout)
    dropped = merge.node.op("Less" if upper else "Greater", offset, limit)
    kept = chosen(merge, merge.node.op("Not", dropped), in_front(merge, x), 0)
    return put_back(merge, kept, x.layout)


def _positions(merge: MergeStep, x: Value, back: int) -> Value:
    axes = [x.layout.axes[-back], *[Axis(1)] * (back - 1)]
    formula = SizeTensor("positions", INT32, tuple(axis.size for axis in axes), along=position())
    return merge.graph.sized(formula, axes)
