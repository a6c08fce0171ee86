"""Pooling over windows. Global pooling is a reduction."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from dynshape._compile.ir.calibration import is_calibrated, least_of
from dynshape._compile.ir.facts import FINITE, Leak, Tensor, UnreliableShape, finite, lowest
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import rule
from dynshape._compile.ir.repairs import along, cast, widened
from dynshape._compile.rules.standard.window import Sweep, bordered, needs_shift, sweeps
from dynshape._sizes import Size, at_bucket, call, ceil_divide, clamp, maximum, position

_ONE_DIVISOR = (1, 32)  # This release of onnxruntime divides alike at every opset. 1.24 does not.
_FINDS_LOWEST = (1, 32)  # 1.24 gives an index outside a window that holds only the lowest value.


def pooling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give a rule its `window`. In ceil mode, only the rule knows how many onnxruntime makes."""

    def apply(node: Node, x: Tensor, *, kernel_shape: list[int], **attributes: Any) -> Any:
        try:
            window = sweeps(node, x, kernel_shape)
            for sweep in window:
                # A window with no real element has a value of the kernel's choosing.
                if sweep.dilation > 1 and (sweep.before, sweep.overhang) != (0, 0):
                    _require_elements(node, sweep)
            return function(node, x, window, [*x.shape[:2], *(s.count for s in window)])
        except Leak as leak:
            if attributes.get("ceil_mode"):
                raise UnreliableShape(str(leak)) from leak
            raise

    return apply


def _require_elements(node: Node, sweep: Sweep) -> None:
    try:
        node.require(sweep.size, ">=", sweep.dilation)
    except Leak:
        # Static sizes can bring in another kernel, which chooses another value.
        raise UnreliableShape("one of its windows may hold no element") from None


@rule("MaxPool")
@pooling
def max_pool(node: Node, x: Tensor, window: Sequence[Sweep], shape: list[Size]) -> list[Tensor]:
    # Data that is never negative can have a border of 0, unless an index or a sign shows a tie.
    shows_ties = node.wants(1) or node.builder.target.keeps_signed_zeros
    natural = x.span and x.span[0] >= 0 and x.is_float and not shows_ties
    fill = node.constant(0 if natural else lowest(x.dtype), x.dtype)
    if is_calibrated(node, x) and not (natural or node.wants(1)):
        fill = least_of(node, x)
    source, changes = bordered(node, x, window, fill)
    y, indices = node.emit_all([shape, shape], source, **changes)
    if node.wants(1):
        node.across(x, range(x.rank))
        shifted = bool(changes) and needs_shift(node, window)
        may_stray = node.builder.target.release < _FINDS_LOWEST and any(x.padded_axes)
        if (shifted or may_stray) and not x.is_float:
            raise Leak("its indices could point at the border")
        befores = [0, 0, *(s.before if shifted else 0 for s in window)]
        axes = list(zip(source.shape, x.shape, befores, strict=True))
        if node.parameters.get("storage_order"):
            axes[2:] = axes[:1:-1]
        indices = _real_offsets(node, indices, axes[1:])
    return [y.but(span=source.span), indices]


def _real_offsets(node: Node, offsets: Tensor, axes: Sequence[tuple[Size, Size, Size]]) -> Tensor:
    """Offsets into the pooled bucket, as offsets into the real tensor.

    Each of `axes` has its size as pooled, its real size, and the border in front.
    """
    inner: Size = 1
    with node.repairing("count offsets in the real tensor", *(size for _, size, _ in axes)):
        for pooled, size, before in reversed(axes):
            if (room := at_bucket(pooled)) != size:
                rows = _quotient(node, offsets, inner * room)
                offsets = node.op("Sub", offsets, node.op("Mul", rows, inner * (room - size)))
            if before != 0:
                offsets = node.op("Sub", offsets, inner * before)
            inner = inner * size
    return offsets


def _quotient(node: Node, x: Tensor, divisor: Size) -> Tensor:
    """An exact quotient of natural numbers. One that was rounded is corrected by its remainder."""

    def rest(quotient: Tensor) -> Tensor:
        return node.op("Sub", x, node.op("Mul", quotient, divisor))

    y = node.op("Div", x, divisor)
    if node.builder.target.narrows:
        y = node.op("Add", y, node.op("Div", rest(y), divisor))
        y = node.op("Sub", y, cast(node, node.op("Less", rest(y), 0), y.dtype))
    return y


@rule("LpPool", since=2)
@pooling
def lp_pool(node: Node, x: Tensor, window: Sequence[Sweep], shape: list[Size]) -> Tensor:
    source, changes = bordered(node, x, window, None)
    return node.emit(shape, source, **changes).but(span=finite(x))


@rule("AveragePool", since=7)
@pooling
def average_pool(node: Node, x: Tensor, window: Sequence[Sweep], shape: list[Size]) -> Tensor:
    with_border = node.parameters.get("count_include_pad")
    if all(sweep.is_plain for sweep in window):
        return node.emit(shape, x).but(span=finite(x))
    overhangs = node.parameters.get("ceil_mode") and any(s.overhang != s.after for s in window)
    unsettled = node.opset < 19 and node.builder.target.release < _ONE_DIVISOR
    if with_border and overhangs and unsettled:
        raise Leak("onnxruntime's kernels differ on the divisor of its last window")
    counts = [_counted(sweep, bool(with_border)) for sweep in window]
    inside = all(s.overhang == 0 for s in window) and not needs_shift(node, window)
    if inside or all(count == sweep.taps for count, sweep in zip(counts, window, strict=True)):
        source, changes = bordered(node, x, window, None)
        return node.emit(shape, source, **changes).but(span=finite(x))
    with node.repairing("divide each window's sum by its real count", *x.shape[2:]):
        return cast(node, _mean(node, widened(node, x), window, shape, counts), x.dtype)


def _counted(s: Sweep, with_border: bool) -> Size:
    """The divisor of the window at each position."""
    if s.overhang == s.after and (with_border or (s.before, s.after) == (0, 0)):
        return s.taps
    start = position() * s.stride - s.before
    low, high = (-s.before, s.size + s.after) if with_border else (0, s.size)
    first = maximum(ceil_divide(low - start, s.dilation), 0)
    return clamp(ceil_divide(high - start, s.dilation) - first, 1, maximum(s.taps - first, 1))


def _mean(
    node: Node, x: Tensor, window: Sequence[Sweep], shape: list[Size], counts: Sequence[Size]
) -> Tensor:
    """The mean of each window, from a convolution's sums. Rescaling a mean would round twice."""
    source, changes = bordered(node, x, window, None)
    kernel, channels = [s.taps for s in window], at_bucket(x.shape[1])
    # A power of two scales exactly, and keeps a sum within half precision.
    scale, target = 2.0 ** -(math.prod(kernel) - 1).bit_length(), node.builder.target
    is_unbounded = not (target.calibrated or math.isfinite(sum(x.span or FINITE)))
    if is_unbounded and target.half_kernels is not None:
        scale = 1.0  # On the CPU, a sum of any size must overflow where the kernel's does.
    weights = node.op("Expand", node.constant([scale], x.dtype), shape=[channels, 1, *kernel])
    form = {"strides": [s.stride for s in window], "dilations": [s.dilation for s in window]}
    sums = node.raw("Conv", shape, source, weights, group=channels, pads=changes["pads"], **form)
    factors = [call("multiply", counts[0], scale), *counts[1:]]
    vectors = (along(node, each, sums, axis, x.dtype) for axis, each in enumerate(factors, 2))
    divisor = reduce(lambda a, b: node.op("Mul", a, b), vectors)
    mean = node.op("Div", sums, divisor)
    if target.saturates and node.made_by(x, "Cast") and x.span == (0, 1):
        # A mean of flags is compared with thresholds, but QNN's 25 / 25 is not 1. So correct it.
        rest = node.op("Sub", sums, node.op("Mul", mean, divisor))
        corrected = node.op("Add", mean, node.op("Div", rest, divisor))
        if target.portable:  # In single precision the rest is tiny, and the quotient must stay.
            is_tiny = node.op("Less", node.op("Abs", rest), node.op("Mul", sums, 1e-5))
            corrected = node.op("Where", is_tiny, mean, corrected)
        mean = corrected
    return mean.but(span=finite(x))
