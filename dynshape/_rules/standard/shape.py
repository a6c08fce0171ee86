"""Operators that read a shape, or make a tensor from one."""

import math
from itertools import zip_longest
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.helper import tensor_dtype_to_np_dtype

from dynshape._ir.arithmetic import small_shape, spread, whole
from dynshape._ir.broadcasting import broadcast_size
from dynshape._ir.dependence import SEGMENTABLE
from dynshape._ir.facts import (
    FLOAT32,
    INT32,
    INT64,
    Axis,
    Leak,
    Tensor,
    is_native,
    require_fixed,
    span_of,
)
from dynshape._ir.node import Node
from dynshape._ir.registry import Trait, rule
from dynshape._sizes import Scalar, Size, ceil_divide, position, product

_ANY_LAYOUT = Trait.POINTWISE | Trait.MERGED | Trait.EMPTY


@rule("Shape", traits=_ANY_LAYOUT)
def shape_of(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return node.constant(x.shape[start:end], INT64)


@rule("Size", traits=_ANY_LAYOUT)
def size_of(node: Node, x: Tensor) -> Tensor:
    return node.constant(product(x.shape), INT64)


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
    for size in input:
        node.require(size, ">=", 0, certain=True)
    element = numpy_helper.to_array(value).reshape(()) if value else np.zeros((), FLOAT32)
    if (sizes := small_shape(input)) is not None and is_native(element.dtype):
        return node.constant(np.full(sizes, element), element.dtype)
    return node.emit(input).but(dtype=element.dtype, span=span_of(element))


@rule("Expand", traits=_ANY_LAYOUT | Trait.INFALLIBLE | Trait.KEEPS_NAN)
def expand(node: Node, x: Tensor, *, shape: list[Size]) -> Tensor:
    node.pointwise(*shape)
    axes = []
    for size in shape:
        node.require(size, ">=", 0, certain=True)
    for axis, size in zip_longest(x.axes[::-1], shape[::-1]):
        axis = axis or Axis(1)
        size = broadcast_size(node, axis.size, 1 if size is None else size)
        axes.append(axis if size == axis.size else Axis(size, axis.factors))
    axes.reverse()
    if tuple(axes) == x.axes:
        return x
    target = [axis.size for axis in axes]
    formula = None if x.formula is None else spread(x, target)
    if x.value is not None and (sizes := small_shape(axes)) is not None:
        return node.constant(np.broadcast_to(x.value, sizes), x.dtype).but(formula=formula)
    y = node.emit(axes, x, shape=target)
    return y.but(axes=tuple(axes), fill=x.fill, span=x.span, formula=formula)


@rule("Range", traits=_ANY_LAYOUT)
def counting(node: Node, *, start: Scalar, limit: Scalar, delta: Scalar, **_: Any) -> Tensor:
    dtype = node.originals["start"].dtype
    first, last, step = (whole(np.ravel(np.array(v, object))[0]) for v in (start, limit, delta))
    if first is None or last is None or not isinstance(step, int) or step == 0:
        raise Leak("it does not count in fixed, whole steps")
    count = ceil_divide(last - first, step) if step > 0 else ceil_divide(first - last, -step)
    node.require(count, ">=", 0)
    formula = first + step * position()
    if sizes := small_shape([count]):
        y = node.constant([first + step * index for index in range(sizes[0])], dtype)
    else:
        y = node.builder.vector(formula, [Axis(count)], dtype)
        y = y.but(span=(-math.inf, math.inf) if y.is_float else None)
    return y.but(formula=formula) if dtype in (INT32, INT64) else y


@rule("EyeLike")
def eye_like(node: Node, x: Tensor, *, k: int = 0, dtype: int = 0) -> Tensor:
    kind = np.dtype(tensor_dtype_to_np_dtype(dtype)) if dtype else x.dtype
    return node.emit(x.axes, x).but(dtype=kind, span=(0, 1))


@rule("Trilu", traits=Trait.EMPTY)
def triangle(node: Node, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require_fixed(k)
    node.across(x, [-2, -1], SEGMENTABLE)
    return node.emit(x.axes, x, k).but(span=x.span and (min(x.span[0], 0), max(x.span[1], 0)))
