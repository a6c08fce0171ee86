"""Operators that pass each element on, in its own type or another, or replace it at random."""

from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from dynshape._compile.ir import arithmetic, spans
from dynshape._compile.ir.arithmetic import Unknown
from dynshape._compile.ir.facts import (
    FINITE,
    INT32,
    INT64,
    STRING,
    Leak,
    Special,
    Tensor,
    highest,
    is_native,
    lowest,
)
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import cast, filled
from dynshape._compile.rules.standard.elementwise import POINTWISE, merge_elementwise


@rule("Cast", since=6, traits=POINTWISE | Trait.KEEPS_NAN)
def cast_to(node: Node, x: Tensor, *, to: int, **rounding: Any) -> Tensor:
    dtype = np.dtype(tensor_dtype_to_np_dtype(to))
    if dtype == x.dtype:
        return x
    if value := _cast_value(node, x, dtype):
        return value
    if x.dtype == STRING:
        x = filled(node, x, "0")
    y = node.emit(x.axes, x).but(dtype=dtype)
    # A span overlooks NaN, which as an integer lies outside it and shows in no check.
    span = None if x.is_float and not y.is_float else x.span
    if not span and x.dtype.kind in "biu":
        span = lowest(x.dtype), highest(x.dtype)
        # Only half precision can overflow, and zeros in the padding do not.
        if y.is_float and (spans.in_type(span, dtype) or x.holds(0, x.padded_axes)):
            span = FINITE
    y = y.but(
        span=spans.in_type(span, dtype), formula=x.formula if dtype in (INT32, INT64) else None
    )
    if is_native(dtype) and (x.fill == 0 or (x.fill is Special.ZERO_OR_NAN and y.is_float)):
        return y.but(axes=x.axes, fill=x.fill)
    return y


def _cast_value(node: Node, x: Tensor, dtype: Any) -> Tensor | None:
    if (values := arithmetic.plain_values(x)) is not None and is_native(dtype):
        if x.is_float and dtype.kind in "iu" and not spans.in_type(x.span, dtype):
            return None
        with np.errstate(over="ignore"):
            return node.constant(values.astype(dtype), dtype)
    if x.value is None or dtype.name not in ("bool", "int32", "int64", "float32", "float64"):
        return None
    try:
        convert = np.frompyfunc(lambda value: arithmetic.in_type(node, value, dtype), 1, 1)
        return node.constant(convert(x.value), dtype)
    except (Unknown, OverflowError):
        return None


@rule("CastLike", traits=POINTWISE)
def cast_like(node: Node, x: Tensor, like: Tensor, **rounding: Any) -> Tensor:
    if rounding and not is_native(like.dtype):
        return node.emit(x.axes, x, like)
    return cast(node, x, like.dtype)


@rule("Identity", traits=POINTWISE | Trait.SEQUENCES)
def identity(node: Node, x: Tensor) -> Tensor:
    return x


merging_rule("Cast", "CastLike", "Identity")(merge_elementwise)


@rule("Dropout", since=7, traits=POINTWISE)
def dropout(
    node: Node, x: Tensor, *, ratio: float = 0.5, training_mode: bool = False, seed: int = 0
) -> list[Tensor]:
    if training_mode and ratio:
        raise Leak("it draws a random number for each element, padding included")
    return node.emit_all([x.axes, x.axes], x) if node.wants(1) else [x]


@rule(
    "RandomNormalLike", "RandomUniformLike", "Bernoulli", until=21, traits=POINTWISE | Trait.RANDOM
)
def random_like(
    node: Node, x: Tensor, *, seed: float | None = None, dtype: int = 0, **distribution: float
) -> Tensor:
    if seed is not None and x.padded_axes:
        raise Leak("its seeded numbers would fall on other positions")
    node.across(x, () if seed is None else range(x.rank))
    kind = np.dtype(tensor_dtype_to_np_dtype(dtype)) if dtype else x.dtype
    return node.emit(x.axes, x).but(dtype=kind, span=spans.in_type(FINITE, kind))
