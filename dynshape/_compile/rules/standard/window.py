"""Convolution, and the windows that it shares with pooling.

A window that passes the real end must see the operator's own border.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from dynshape._compile.ir.allocation import allocated
from dynshape._compile.ir.facts import (
    BOOL,
    FLOAT32,
    INT64,
    Leak,
    Tensor,
    UnreliableShape,
    axes_of,
    finite,
    hull,
    require_fixed,
)
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.ir.repairs import filled, filled_with, take, where
from dynshape._plan.windows import Window
from dynshape._sizes import (
    Size,
    at_bucket,
    at_least,
    ceil_divide,
    is_padded,
    maximum,
    minimum,
    position,
)


@dataclass(frozen=True)
class Sweep:
    """How a window moves along one axis. A negative `before` skips the first positions."""

    size: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size
    count: Size
    # Whether the operator's own attributes serve. Not if the size is padded, nor where kernels,
    # shape inference and providers may each read them in their own way.
    is_plain: bool

    @property
    def width(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_pointwise(self) -> bool:
        return (self.width, self.stride, self.before, self.after) == (1, 1, 0, 0)

    @property
    def covered(self) -> Size:
        """From the start of the first window to the end of the last."""
        return (self.count - 1) * self.stride + self.width

    @property
    def overhang(self) -> Size:
        """How far the last window passes the real end. Ceil mode can make it exceed `after`."""
        return maximum(self.covered - self.before - self.size, self.after)


def sweeps(node: Node, x: Tensor, kernel: Sequence[Size]) -> list[Sweep]:
    """Read the window from the attributes that all of these operators share, and claim it."""
    node.pointwise(x)
    result = []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], kernel, strict=True)):
        if not isinstance(taps, int):
            raise Leak("the size of its kernel is not fixed", taps)
        result.append(s := _sweep(node, size, taps, axis, x.rank - 2))
        if not s.is_pointwise:
            node.depends(Window(s.before, s.width - 1 - s.before, s.stride), size)
    return result


def _sweep(node: Node, size: Size, taps: int, axis: int, rank: int) -> Sweep:
    given = node.parameters
    stride, dilation = ((given.get(n) or [1] * rank)[axis] for n in ("strides", "dilations"))
    width, mode = (taps - 1) * dilation + 1, given.get("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        if dilation > 1:
            raise UnreliableShape("onnxruntime departs from ONNX on its automatic padding")
        count = ceil_divide(size, stride)
        total = (count - 1) * stride + width - size
        before = _share_before(total, stride - width, mode == "SAME_LOWER", "Pool" in node.type)
        plain = not is_padded(size) and at_least(total, 0) == 1
        after = maximum(total - before, 0)
        return Sweep(size, taps, stride, dilation, before, after, count, plain)
    pads = given.get("pads") if mode == "NOTSET" else None
    before, after = pads[axis::rank] if pads else (0, 0)
    room = size + before + after - width
    least = 1 - stride if given.get("ceil_mode") else 0
    if at_least(room, least) == 0:
        raise UnreliableShape("its window is wider than its input")
    node.require(room, ">=", least, certain="Conv" in node.type)
    count = (room - least) // stride + 1
    # Ceil mode has no window that starts in the border, though ONNX may count one.
    dropped = at_least((count - 1) * stride, size + before) if given.get("ceil_mode") else 0
    plain = not is_padded(size) and dropped == 0
    return Sweep(size, taps, stride, dilation, before, after, count - dropped, plain)


def _share_before(total: Size, gap: int, lower: bool, is_pool: bool) -> Size:
    """The part of SAME padding that comes first.

    Windows that leave a `gap` between them can make the total as low as minus that. ONNX then pads
    nothing. onnxruntime skips positions: it halves towards zero, from one more for a convolution.
    """
    ahead = (maximum(total, 0) + lower) // 2
    shift = lower + (not is_pool)
    return ahead if gap - shift < 2 else ahead - (-minimum(total + shift, 0)) // 2


def bordered(
    node: Node, x: Tensor, window: Sequence[Sweep], fill: Tensor | None
) -> tuple[Tensor, dict[str, Any]]:
    """`x` with `fill` wherever a window passes its real end, and the attributes to run it with."""
    if all(sweep.is_plain for sweep in window):
        return x, {}
    befores, afters = [s.before for s in window], [s.overhang for s in window]
    changes: dict[str, Any] = {"auto_pad": None, "ceil_mode": None, "pads": befores + afters}
    if needs_shift(node, window):
        with node.repairing("centre the windows on the real size", *x.shape[2:]):
            ends = {i: s.covered for i, s in enumerate(window, 2) if not s.is_pointwise}
            widest = [0 if s.is_pointwise else s.width - 1 + s.stride for s in window]
            x = node.op("Pad", x, fill, pads=[0, 0, *befores, 0, 0, *widest])
            for axis, end in ends.items():
                bounds = {"starts": [0], "ends": [end], "axes": [axis]}
                x = node.raw("Slice", x.resized(axis, end), x, **bounds).but(span=x.span)
        return x, changes | {"pads": None}
    if fill is None:
        return _zero_border(node, x, afters), changes
    passing = [axis for axis, after in enumerate(afters, 2) if after != 0]
    return filled_with(node, x, fill, passing), changes


def _zero_border(node: Node, x: Tensor, widths: Sequence[Size]) -> Tensor:
    """`x` with at least this many zeros after its real end, along each axis of space.

    A signal is long and its border short. So where the provider can, only the border is written.
    """
    size, width = x.shape[-1], widths[-1]
    cheap = node.builder.target.scatters_in_place and x.dtype == FLOAT32 and node.opset >= 11
    if not cheap or x.rank != 3 or x.holds(0, [2]) or not isinstance(width, int) or not width:
        return filled(node, x, 0, [axis for axis, each in enumerate(widths, 2) if each != 0])
    with node.repairing("set the padding to 0", size):
        last, shape = at_bucket(size) - 1, [*x.shape[:2], width]
        places = node.builder.vector(
            minimum(size + position(), last), axes_of([1, 1, width]), INT64
        )
        places = node.raw("Expand", shape, places, shape=shape)
        # In a full bucket these places are real, and get their own values back.
        is_full = node.builder.vector(at_least(size - 1, last), axes_of([1, 1, 1]), BOOL)
        border = where(node, is_full, node.raw("GatherElements", shape, x, places, axis=2), 0)
        return node.raw("ScatterElements", x.axes, x, places, border, axis=2).but(
            span=hull(x.span, (0, 0))
        )


def needs_shift(node: Node, window: Sequence[Sweep]) -> bool:
    """Whether no `pads` can place the windows, so that `bordered` must move the input."""
    # Pooling refuses a border as wide as its kernel.
    wide = "Pool" in node.type and any(s.dilation > 1 and s.overhang != s.after for s in window)
    if wide or any(is_padded(s.before) or at_least(s.before, 0) != 1 for s in window):
        return True
    # With these windows, QNN's MaxPool leaves the last column at 0 for every second width.
    last = window[-1]
    is_risky = len(window) == 2 and last.stride == 2 and last.taps % 2 == 0 and last.before % 2 != 0
    is_maximum = node.type == "MaxPool" and not node.wants(1)
    return is_risky and is_maximum and node.builder.target.mispads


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
    if any(map(is_padded, w.shape[2:])):
        return _correlated(node, x, w, bias)
    source, shape, changes = convolved(node, x, w)
    # Weights that the graph computes are presumed finite, as stored ones are.
    return node.emit(shape, source, w, bias, **changes).but(span=finite(x, bias))


def _correlated(node: Node, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """A Conv whose kernel has a padded size. It computes all windows, and keeps the real ones."""
    given, rank = node.parameters, x.rank - 2
    x, w = _zero_padded(node, x, w, w.shape[1] * given.get("group", 1))
    strides, dilations = (given.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = list(given.get("pads") or [0] * 2 * rank)
    shape, counts = [x.shape[0], w.shape[0]], []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        room, reach = size + sum(pads[axis::rank]) - 1, (taps - 1) * dilations[axis]
        node.require(room, ">=", reach, certain=True, real_only=True)
        shape.append(room // strides[axis] + 1)
        counts.append((room - reach) // strides[axis] + 1)
        pads[axis + rank] += at_bucket(reach)
    y = node.emit(shape, x, w, bias, auto_pad=None, pads=pads)
    for axis, count in enumerate(counts, 2):
        y = take(node, y, axis, position(), allocated(node, count))
    return y


def _zero_padded(node: Node, x: Tensor, w: Tensor, channels: Size) -> tuple[Tensor, Tensor]:
    """The operands, where the size of the kernel is padded. Its zeros then meet real elements."""
    given, space = node.parameters, range(2, x.rank)
    placed = given.get("auto_pad", "NOTSET").startswith("SAME") or "output_shape" in given
    sized = "kernel_shape" in given or any(map(is_padded, w.shape[:2]))
    if placed or sized or not (node.builder.trust(x) and node.builder.trust(w)):
        raise Leak("the size of its kernel is not fixed", *w.shape)
    node.equal(x.shape[1], channels)
    node.across(x, range(1, x.rank))
    node.across(w, range(w.rank))
    return filled(node, x, 0, space), filled(node, w, 0, space)


@rule("DeformConv", traits=Trait.HEAVY)
def deformable_conv(
    node: Node,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    weights: Tensor | None = None,
    **window: Any,
) -> Tensor:
    """Its offsets may point anywhere. Outside the image it reads zeros."""
    require_fixed(bias)
    _, shape, _ = convolved(node, x, w)
    node.across(x, range(1, x.rank))
    for each in filter(None, (offsets, weights)):
        node.across(each, range(1, x.rank))
        for axis in (0, *range(2, x.rank)):
            node.equal(each.shape[axis], shape[axis])
        if each.axes[1].padded:
            raise Leak("the taps of its kernel are padded", each.shape[1])
    x = filled(node, x, 0, range(2, x.rank))
    return node.emit(shape, x, w, filled(node, offsets, 0), bias, weights)


@rule("ConvTranspose", traits=Trait.HEAVY | Trait.KEEPS_NAN)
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
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    require_fixed(bias)
    if any(map(is_padded, w.shape[2:])):
        x, w = _zero_padded(node, x, w, w.shape[0])
    else:
        _fixed_channels(node, x, w, w.shape[0])
    shape, rank = [x.shape[0], w.shape[1] * group], x.rank - 2
    if output_shape:
        if any(map(is_padded, x.shape[2:])):
            raise Leak("it crops its result by the real size", *x.shape[2:])
        node.across(x, range(1, x.rank))
        return node.emit([*shape, *output_shape[-rank:]], x, w, bias).but(span=finite(x, w, bias))
    crops: list[Size] = [*(pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank)]
    borders = []  # How many positions after the real end reach a real result.
    for axis, (size, taps) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        stride, dilation = (strides or [1] * rank)[axis], (dilations or [1] * rank)[axis]
        width = (taps - 1) * dilation + 1
        excess = width + (output_padding or [0] * rank)[axis] - stride
        if auto_pad.startswith("SAME"):
            crops[axis] = (maximum(excess, 0) + (auto_pad == "SAME_LOWER")) // 2
            crops[axis + rank] = maximum(excess, 0) - crops[axis]
        before, after = crops[axis::rank]
        shape.append(size * stride + excess - before - after)
        node.require(shape[-1], ">=", 1, certain=True)
        if (width, stride, before, shape[-1]) != (1, 1, 0, size):
            node.depends(Window(width - 1 - before, before, Fraction(1, stride)), size)
        borders.append(ceil_divide(maximum(excess - after, 0), stride))
    # ONNX infers another shape for automatic padding than onnxruntime computes.
    changes = {} if auto_pad == "NOTSET" else {"auto_pad": None, "pads": crops}
    y = node.emit(shape, _zero_border(node, x, borders), w, bias, **changes)
    return y.but(span=finite(x, w, bias))
