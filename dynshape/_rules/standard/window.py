"""Convolution and pooling. A window that passes the real end must see the operator's own border."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

from dynshape._ir.facts import Leak, Tensor, UnreliableShape, finite, lowest, require_fixed
from dynshape._ir.node import Node
from dynshape._ir.registry import Trait, rule
from dynshape._ir.repairs import along, filled, filled_with
from dynshape._sizes import (
    Size,
    at_bucket,
    at_least,
    call,
    ceil_divide,
    is_padded,
    maximum,
    minimum,
    position,
)


@dataclass(frozen=True)
class Sweep:
    """How a window moves along one axis."""

    size: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size
    count: Size
    dropped: Size = 0  # 1 if ceil mode's last window starts in the border. ONNX may still count it.

    @property
    def is_plain(self) -> bool:
        """Whether the operator's own attributes serve."""
        return not is_padded(self.size) and self.dropped == 0

    @property
    def overhang(self) -> Size:
        """How far the last window passes the real end. Ceil mode can make it exceed `after`."""
        reach = (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return maximum(reach - self.before - self.size, self.after)


def sweeps(node: Node, x: Tensor, kernel: Sequence[Size]) -> list[Sweep]:
    """Read the window from the attributes that all of these operators share."""
    given, rank, result = node.parameters, x.rank - 2, []
    mode, pads = given.get("auto_pad", "NOTSET"), given.get("pads") or [0] * 2 * rank
    node.across(x, range(2, x.rank))
    for axis, (size, taps) in enumerate(zip(x.shape[2:], kernel, strict=True)):
        if not isinstance(taps, int):
            raise Leak("the size of its kernel is not fixed", taps)
        stride, dilation = ((given.get(n) or [1] * rank)[axis] for n in ("strides", "dilations"))
        width = (taps - 1) * dilation + 1
        before, after = (pads[axis], pads[axis + rank]) if mode == "NOTSET" else (0, 0)
        if mode.startswith("SAME"):
            if dilation > 1 or (width < stride and "Pool" in node.type):
                kind = UnreliableShape if dilation > 1 else Leak
                raise kind("onnxruntime departs from ONNX on its automatic padding")
            total = maximum((ceil_divide(size, stride) - 1) * stride + width - size, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            after = total - before
        room = size + before + after - width
        least = 1 - stride if given.get("ceil_mode") else 0
        if at_least(room, least) == 0:
            raise UnreliableShape("its window is wider than its input")
        node.require(room, ">=", least, certain="Conv" in node.type)
        count = ceil_divide(size, stride) if mode.startswith("SAME") else room // stride + 1
        dropped: Size = 0
        if given.get("ceil_mode") and not mode.startswith("SAME"):
            count = ceil_divide(room, stride) + 1
            dropped = at_least((count - 1) * stride, size + before)
        result.append(Sweep(size, taps, stride, dilation, before, after, count - dropped, dropped))
    return result


def bordered(
    node: Node, x: Tensor, window: Sequence[Sweep], fill: Tensor | None
) -> tuple[Tensor, dict[str, Any]]:
    """`x` with `fill` wherever a window passes its real end, and the attributes to run it with."""
    if all(sweep.is_plain for sweep in window):
        return x, {}
    befores, afters = [s.before for s in window], [s.overhang for s in window]
    changes: dict[str, Any] = {"auto_pad": None, "ceil_mode": None, "pads": befores + afters}
    # Pooling refuses a border as wide as its kernel.
    wide = "Pool" in node.type and any(s.dilation > 1 and s.overhang != s.after for s in window)
    if wide or any(map(is_padded, befores)):
        with node.repairing("centre the windows on the real size", *x.shape[2:]):
            widest = [(s.taps - 1) * s.dilation + s.stride for s in window]
            x = node.op("Pad", x, fill, pads=[0, 0, *befores, 0, 0, *widest])
            ends = [(s.count - 1) * s.stride + (s.taps - 1) * s.dilation + 1 for s in window]
            for axis, end in enumerate(ends, 2):
                x = node.raw("Slice", x.resized(axis, end), x, starts=[0], ends=[end], axes=[axis])
        return x, changes | {"pads": None}
    passing = [axis for axis, after in enumerate(afters, 2) if after != 0]
    return filled_with(node, x, fill, passing), changes


def convolved(
    node: Node, x: Tensor, weights: Tensor, zero: Tensor | None = None
) -> tuple[Tensor, list[Size], dict[str, Any]]:
    """The repaired input, the shape of the result, and the attributes of any convolution."""
    window = sweeps(node, x, weights.shape[2:])
    _fixed_channels(node, x, weights, weights.shape[1] * node.parameters.get("group", 1))
    repaired, changes = bordered(node, x, window, zero)
    return repaired, [x.shape[0], weights.shape[0], *(s.count for s in window)], changes


def _fixed_channels(node: Node, x: Tensor, weights: Tensor, channels: Size) -> None:
    node.equal(x.shape[1], channels)
    node.across(x, [1])
    require_fixed(weights)


@rule("Conv", traits=Trait.HEAVY | Trait.KEEPS_NAN)
def conv(node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    require_fixed(bias)
    source, shape, changes = convolved(node, x, w)
    # Weights that the graph computes are presumed finite, as stored ones are.
    return node.emit(shape, source, w, bias, **changes).but(span=finite(x, bias))


@rule("ConvTranspose", traits=Trait.HEAVY)
def conv_transpose(
    node: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    require_fixed(bias)
    _fixed_channels(node, x, w, w.shape[0])
    node.across(x, range(2, x.rank))
    shape, rank = [x.shape[0], w.shape[1] * group], x.rank - 2
    crops = list(pads) if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    for axis, (size, taps) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        if not isinstance(taps, int):
            raise Leak("the size of its kernel is not fixed", taps)
        stride, dilation = (strides or [1] * rank)[axis], (dilations or [1] * rank)[axis]
        excess = (taps - 1) * dilation + 1 + (output_padding or [0] * rank)[axis] - stride
        if auto_pad.startswith("SAME") and excess > 0:
            crops[axis] = (excess + (auto_pad == "SAME_LOWER")) // 2
            crops[axis + rank] = excess - crops[axis]
        shape.append(size * stride + excess - sum(crops[axis::rank]))
        node.require(shape[-1], ">=", 1, certain=True)
    # ONNX infers another shape for automatic padding than onnxruntime computes.
    changes = {} if auto_pad == "NOTSET" else {"auto_pad": None, "pads": crops}
    y = node.emit(shape, filled(node, x, 0, range(2, x.rank)), w, bias, **changes)
    return y.but(span=finite(x, w, bias))


def pooling(function: Callable[..., Any]) -> Callable[..., Any]:
    """In ceil mode, only the rule itself knows how many windows onnxruntime makes."""

    @wraps(function)
    def apply(node: Node, *inputs: Tensor, **attributes: Any) -> Any:
        try:
            return function(node, *inputs, **attributes)
        except Leak as leak:
            if attributes.get("ceil_mode"):
                raise UnreliableShape(str(leak)) from leak
            raise

    return apply


@rule("MaxPool")
@pooling
def max_pool(
    node: Node, x: Tensor, *, kernel_shape: list[int], storage_order: int = 0, **rest: Any
) -> list[Tensor]:
    window = sweeps(node, x, kernel_shape)
    for sweep in window:  # A window with no real element has a value of the kernel's choosing.
        node.require(sweep.size, ">=", sweep.dilation)
    source, changes = bordered(node, x, window, node.constant(_floor(x), x.dtype))
    shape = [*x.shape[:2], *(sweep.count for sweep in window)]
    y, indices = node.emit_all([shape, shape], source, **changes)
    if node.wants(1):
        if source.shape != x.shape or (storage_order and x.padded_axes):
            raise Leak("its indices count positions in the padded tensor")
        node.across(x, range(x.rank))
        indices = _real_offsets(node, node.op("Add", indices, 0), x.shape)
    return [y.but(span=finite(source) and x.span), indices]


def _floor(x: Tensor) -> float:
    """What MaxPool ignores. Values of a known sign spare it an infinity."""
    return 0 if x.span and x.span[0] >= 0 and x.is_float else lowest(x.dtype)


def _real_offsets(node: Node, offsets: Tensor, shape: Sequence[Size]) -> Tensor:
    """Offsets into the bucket, as offsets into the real tensor."""
    inner: Size = 1
    with node.repairing("count offsets in the real tensor", *shape):
        for size in reversed(shape[1:]):
            if is_padded(size):
                rows = node.op("Div", offsets, inner * at_bucket(size))
                skipped = node.op("Mul", rows, inner * (at_bucket(size) - size))
                offsets = node.op("Sub", offsets, skipped)
            inner = inner * size
    return offsets


@rule("LpPool", since=2)
@pooling
def lp_pool(node: Node, x: Tensor, *, kernel_shape: list[int], **rest: Any) -> Tensor:
    window = sweeps(node, x, kernel_shape)
    source, changes = bordered(node, x, window, None)
    shape = [*x.shape[:2], *(sweep.count for sweep in window)]
    return node.emit(shape, source, **changes).but(span=finite(x))


@rule("AveragePool", since=7)
@pooling
def average_pool(
    node: Node, x: Tensor, *, kernel_shape: list[int], count_include_pad: int = 0, **rest: Any
) -> Tensor:
    window = sweeps(node, x, kernel_shape)
    shape = [*x.shape[:2], *(sweep.count for sweep in window)]
    if all(s.overhang == 0 and not is_padded(s.before) for s in window):
        return node.emit(shape, x, ceil_mode=None).but(span=finite(x))
    if all(sweep.is_plain for sweep in window):
        return node.emit(shape, x).but(span=finite(x))
    if count_include_pad and rest.get("ceil_mode") and node.opset < 19:
        raise Leak("onnxruntime's divisor for its last window differs between versions")
    source, changes = bordered(node, x, window, None)
    y = node.emit(shape, source, count_include_pad=1, **changes).but(span=finite(x))
    for axis, s in enumerate(window, 2):
        start = position() * s.stride - s.before
        low, high = (-s.before, s.size + s.after) if count_include_pad else (0, s.size)
        first = maximum(ceil_divide(low - start, s.dilation), 0)
        counted = minimum(ceil_divide(high - start, s.dilation), s.taps) - first
        if not (count_include_pad and s.overhang == s.after):
            with node.repairing("rescale the windows at the border", *x.shape[2:]):
                ratio = along(node, call("divide", s.taps, maximum(counted, 1)), y, axis, x.dtype)
                y = node.op("Mul", y, ratio.but(span=(1, s.taps)))
    return y
