"""Quantised operators. Their zero is the zero point."""

from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from dynshape._compile.ir.broadcasting import broadcast
from dynshape._compile.ir.facts import (
    FINITE,
    FLOAT32,
    INT32,
    DType,
    Fill,
    Leak,
    Span,
    Special,
    Tensor,
    finite,
    highest,
    lowest,
    require_fixed,
    span_of,
)
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, merging_rule, rule
from dynshape._compile.ir.repairs import compact, filled, filled_with
from dynshape._compile.rules.standard.contraction import CONTRACTION, inner_axis, matrix_product
from dynshape._compile.rules.standard.window import convolved
from dynshape._sizes import ceil_divide, product

_UINT8 = np.dtype(np.uint8)
_POINTWISE = Trait.POINTWISE | Trait.FACTORED | Trait.EMPTY


def _aligned(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None) -> list[Tensor | None]:
    """The inputs, once scales for each channel or block are known to line up with `x`."""
    axis, block = node.parameters.get("axis", 1), node.parameters.get("block_size", 0)
    if product(scale.shape) == 1 and not block:
        return [x, scale, zero]
    expected = [x.shape[axis]]
    if block:
        node.across(x, [axis])
        if scale.rank == 1:  # onnxruntime takes one scale to be for the whole tensor, and refuses.
            node.require(scale.shape[0], ">=", 2, real_only=True)
        expected = [a.size for a in x.resized(axis, ceil_divide(x.shape[axis], block))]
    for each in filter(None, (scale, zero)):
        for pair in zip(each.shape, expected, strict=True):
            node.equal(*pair)
    return [each and compact(node, each) for each in (x, scale, zero)]


def _chosen(output_dtype: int, default: DType) -> DType:
    return np.dtype(tensor_dtype_to_np_dtype(output_dtype)) if output_dtype else default


@rule("QuantizeLinear", until=25, traits=_POINTWISE | Trait.QUANTIZES)
@rule("QuantizeLinear", domain=MICROSOFT, traits=_POINTWISE | Trait.QUANTIZES)
def quantize(
    node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None, **form: Any
) -> Tensor:
    inputs = _aligned(node, x, scale, zero)
    y = node.emit((inputs[0] or x).axes, *inputs)
    y = y.but(dtype=zero.dtype if zero else _chosen(form.get("output_dtype", 0), _UINT8))
    is_plain = y.dtype.kind in "iu" and (scale.uniform or 0) > 0
    return _with_fill(y, inputs[0], 0, _zero_point(zero) if is_plain else None)


def _zero_point(zero: Tensor | None) -> float | None:
    return zero.uniform if zero else 0


def _with_fill(y: Tensor, x: Tensor | None, old: Fill | None, new: Fill | None) -> Tensor:
    """`y`, known to hold `new` along the axes where `x` holds `old`."""
    if not x or old is None or new is None:
        return y
    axes = [axis for axis in y.padded_axes if x.holds(old, [axis])]
    return y.with_fill(new, axes) if axes else y


@rule("DequantizeLinear", until=25, traits=_POINTWISE | Trait.DEQUANTIZES)
@rule("DequantizeLinear", domain=MICROSOFT, traits=_POINTWISE | Trait.DEQUANTIZES)
def dequantize(
    node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None, **form: Any
) -> Tensor:
    inputs = _aligned(node, x, scale, zero)
    dtype = _chosen(form.get("output_dtype", 0), scale.dtype)
    if dtype == scale.dtype:  # onnxruntime may widen a half-precision node, but not this attribute.
        node.parameters.pop("output_dtype", None)
    y = node.emit((inputs[0] or x).axes, *inputs)
    y = y.but(dtype=dtype, span=_span(x, scale, zero) if dtype == FLOAT32 else finite(x, scale))
    # The weights of attention keep their zeros, which spares the product after them a repair.
    is_weights = y.span is not None and y.span[0] >= 0 and y.span[1] <= 1
    return _with_fill(y, inputs[0], _zero_point(zero), Special.ZERO_OR_NAN if is_weights else None)


def _span(x: Tensor, scale: Tensor, zero: Tensor | None) -> Span | None:
    step, point = scale.uniform, _zero_point(zero)
    if x.dtype.kind not in "iu" or x.dtype.itemsize > 2 or step is None or point is None:
        return finite(x, scale)
    ends = np.array([lowest(x.dtype) - point, highest(x.dtype) - point], FLOAT32)
    with np.errstate(over="ignore"):
        return span_of(ends * FLOAT32.type(step))


@merging_rule("QuantizeLinear", "DequantizeLinear")
@merging_rule("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def merge_quantizer(merge: MergeStep, x: Value, *parameters: Value | None) -> list[Value]:
    """With one scale for all elements, a quantiser takes any layout."""
    given = [each for each in parameters if each]
    is_single = all(each.is_shared and product(each.layout.shape) == 1 for each in given)
    if not is_single or merge.parameter("block_size"):
        return merge.pointwise()
    if merge.is_plain:
        return merge.unchanged(merge.layout(x.layout))
    return merge.again([each.tensor for each in (x, *given)], [merge.layout(x.layout)], x.lifted)


@rule("DynamicQuantizeLinear", traits=Trait.FACTORED | Trait.ROUNDS_TOGETHER)
def dynamic_quantize(node: Node, x: Tensor) -> list[Tensor]:
    """Its range always includes zero, so zeros in the padding do not widen it."""
    y, scale, zero = node.emit_all([x.axes, [], []], filled(node, x, 0))
    return [y.but(dtype=_UINT8), scale.but(span=x.span and FINITE), zero.but(dtype=_UINT8)]


def _integer_product(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None, *columns: Tensor | None
) -> tuple[Tensor, Tensor, list[Any]]:
    """The operands and the result's axes."""
    require_fixed(a_zero)
    a, b, axes = matrix_product(node, a, b)
    for each in filter(None, columns):
        node.pointwise(each)
        if each.rank == 1 and b.rank != 2:  # Only a matrix takes one for each column.
            node.equal(each.shape[0], 1)
        if any(x is not y for x, y in zip(broadcast(node, [b, each])[0], (b, each), strict=True)):
            raise Leak("it has a scale for each column of a merged axis")
    if a_zero and product(a_zero.shape) != 1 and b.axes[inner_axis(b)].padded:
        raise Leak("it has a zero point for each row")
    return *with_neutral_padding(node, a, a_zero, b), axes


def with_neutral_padding(
    node: Node, a: Tensor, a_zero: Tensor | None, b: Tensor
) -> tuple[Tensor, Tensor]:
    """The operands of a product of integers. These are never NaN, so it is enough to fill `a`.

    But x86 multiplies uint8 by int8 before it subtracts the zero point, in sums that saturate.
    Each sum takes two neighbours, so no padding may lie between real elements either.
    """
    if a.dtype != b.dtype:
        a, b = compact(node, a, [a.rank - 1]), compact(node, b, [inner_axis(b)])
        b = filled(node, b, 0, [inner_axis(b)])
    return filled_with(node, a, a_zero, [-1]), b


@rule("MatMulInteger", traits=CONTRACTION)
def matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a, b, axes = _integer_product(node, a, b, a_zero, b_zero)
    return node.emit(axes, a, b, a_zero, b_zero).but(dtype=INT32)


@rule("QLinearMatMul", traits=CONTRACTION)
def quantized_matmul(
    node: Node, a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, *rest: Tensor
) -> Tensor:
    require_fixed(a_scale, *rest[2:])
    a, b, axes = _integer_product(node, a, b, a_zero, *rest[:2])
    return node.emit(axes, a, a_scale, a_zero, b, *rest).but(dtype=rest[-1].dtype)


@rule("ConvInteger", traits=Trait.HEAVY)
def conv_integer(
    node: Node,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    require_fixed(x_zero, w_zero)
    source, shape, changes = convolved(node, x, w, x_zero)
    return node.emit(shape, source, w, x_zero, w_zero, **changes).but(dtype=INT32)


@rule("QLinearConv", traits=Trait.HEAVY)
def quantized_conv(
    node: Node, x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, *rest: Tensor, **window: Any
) -> Tensor:
    require_fixed(x_scale, x_zero, *rest)
    source, shape, changes = convolved(node, x, w, x_zero)
    return node.emit(shape, source, x_scale, x_zero, w, *rest, **changes).but(dtype=rest[3].dtype)
