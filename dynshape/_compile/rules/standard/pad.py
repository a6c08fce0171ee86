"""Pad. Its border belongs at the real end of an axis, and not at the bucket's."""

from collections.abc import Mapping

import numpy as np

from dynshape._compile.ir.allocation import allocated
from dynshape._compile.ir.arithmetic import small_shape
from dynshape._compile.ir.dependence import GLOBAL, Dependence
from dynshape._compile.ir.facts import BOOL, Leak, Tensor, hull, require_fixed
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.moves import in_front, put_back
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import along, filled_with, take, where
from dynshape._plan.values import blank
from dynshape._plan.windows import Window
from dynshape._sizes import (
    Size,
    all_dims,
    at_bucket,
    at_least,
    clamp,
    is_bounded,
    is_padded,
    maximum,
    minimum,
    position,
    select,
)

_Width = tuple[Size, Size]  # Before and after. A negative one crops.


@rule("Pad", since=2, traits=Trait.POINTWISE | Trait.KEEPS_NAN)
def pad(
    node: Node,
    x: Tensor,
    fill: Tensor | None = None,
    *,
    pads: list[Size],
    axes: list[int] | None = None,
    mode: str = "constant",
    value: float | None = None,
) -> Tensor:
    require_fixed(fill)
    named = range(x.rank) if axes is None else [x.axis(axis) for axis in axes]
    widths: list[_Width] = [(0, 0)] * x.rank
    for axis, *width in zip(named, pads[: len(named)], pads[len(named) :], strict=True):
        widths[axis] = width[0], width[1]  # Of an axis that is named twice, the last counts.
    constant = node.constant(value, x.dtype) if value else fill
    if mode == "constant" and (known := _known(node, x, widths, constant)):
        return known
    rooms = {}  # The allocated size of each axis that changes.
    shifted = {}  # For the axes that the operator itself cannot pad, each position's source.
    # QNN may leave a copied border unset in a bucket's shape, though it is right in the request's.
    may_mispad = node.builder.target.mispads and bool(x.padded_axes)
    # A fill of 0 may have either sign, so the padding cannot stand for such a border.
    may_be_zero = x.is_float and not (constant and constant.uniform)
    is_signed = may_be_zero and node.builder.target.keeps_signed_zeros
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if (before, after) == (0, 0):
            continue
        node.depends(_dependence(mode, size, before, after), size, before, after)
        total = before + size + after
        rooms[axis] = room = allocated(node, total) if node.builder.uses_upper_bounds else total
        # onnxruntime crops before it pads, and has its own ways if that leaves nothing.
        kept = size + minimum(before, 0) + minimum(after, 0)
        node.require(
            kept, ">=", 1, real_only=is_bounded(room), because="it crops a whole axis away"
        )
        for border in (before, after) if mode == "reflect" else ():
            reason = "it reflects more elements than the axis has"
            node.require(border, "<=", kept - 1, real_only=True, because=reason)
        is_moved = is_padded(before) or room != total or (is_signed and is_padded(size))
        if mode == "constant" and is_moved:
            inside = _is_inside(size, before)
            shifted[axis] = select(inside, position() - before, at_bucket(size))
        elif mode != "constant" and (may_mispad or any(map(is_padded, (size, before, after)))):
            shifted[axis] = _border(mode, kept, before, after)
    if mode == "constant" and node.builder.target.mispads and (shifted or node.repair):
        return _without_pad(node, x, constant, {i: (widths[i][0], n) for i, n in rooms.items()})
    for axis in shifted:
        widths[axis] = (0, int(mode == "constant"))
    if mode == "constant":
        grown = [i for i, (_, n) in enumerate(widths) if i not in shifted and at_least(0, n) != 1]
        x = filled_with(node, x, constant, grown)
    if any(width != (0, 0) for width in widths):
        shape = [a + size + b for size, (a, b) in zip(x.shape, widths, strict=True)]
        span = hull(x.span, constant.span if constant else (0, 0))
        flat = [width[side] for side in (0, 1) for width in widths]
        x = node.emit(shape, x, fill, pads=flat, axes=None).but(span=span)
    for axis, source in shifted.items():
        x = take(node, x, axis, source, rooms[axis])
    return x


def _is_inside(size: Size, before: Size) -> Size:
    """1 at the positions of the result that hold an element of the input, else 0."""
    return at_least(position(), before) * at_least(size + before - 1, position())


def _without_pad(
    node: Node, x: Tensor, fill: Tensor | None, changes: Mapping[int, tuple[Size, Size]]
) -> Tensor:
    """A constant border, made with a Gather and a Where for each axis.

    `changes` has the width of the border in front of each axis, and the axis's new size.
    """
    for axis, (before, room) in changes.items():
        inside = _is_inside(x.shape[axis], before)
        x = take(node, x, axis, inside * (position() - before), room)
        with node.repairing("set the border", inside):
            x = where(node, along(node, inside, x, axis, BOOL), x, fill or blank(x.dtype))
    return x


def _known(node: Node, x: Tensor, widths: list[_Width], fill: Tensor | None) -> Tensor | None:
    """A list of sizes, made longer."""
    if x.value is None or x.rank != 1 or (fill and fill.value is None):
        return None
    ends = small_shape(widths[0])
    if ends is None or min(ends) < 0 or small_shape([x.value.size + sum(ends)]) is None:
        return None
    element = fill.value.item() if fill and fill.value is not None else 0
    before, after = (np.full(count, element, object) for count in ends)
    return node.constant(np.concatenate([before, x.value, after]), x.dtype)


def _dependence(mode: str, size: Size, before: Size, after: Size) -> Dependence:
    if mode == "wrap" or not all_dims([before, after]) <= all_dims([size]):
        return GLOBAL
    # A negative amount crops first, so the border is made from that much farther in.
    cropped = maximum(-minimum(before, after), 0)
    mirrored = maximum(maximum(before, after), 0) if mode == "reflect" else 0
    return Window(before, -before, border=1 if mode == "constant" else cropped + mirrored + 1)


def _border(mode: str, kept: Size, before: Size, after: Size) -> Size:
    """The source of each position, where the border repeats the `kept` elements."""
    first, offset = maximum(-before, 0), position() - maximum(before, 0)
    if mode == "edge":
        return first + clamp(offset, 0, kept - 1)
    if mode == "wrap":
        return first + offset % kept
    if mode != "reflect":
        raise Leak(f"its rule does not know the mode {mode!r}")
    return first + minimum(maximum(offset, -offset), 2 * (kept - 1) - offset)


@merging_rule("Pad")
def merge_pad(
    merge: MergeStep,
    x: Value,
    fill: Value | None = None,
    *,
    pads: list[Size],
    axes: list[int] | None = None,
    mode: str = "constant",
    value: float | None = None,
) -> list[Value] | Value:
    layout, chosen_axes = merge.layout(), [x.axis(axis) for axis in axes or range(x.rank)]
    widths = dict(zip(chosen_axes, zip(pads, pads[len(pads) // 2 :], strict=False), strict=True))
    changed = [axis for axis, width in widths.items() if width != (0, 0)]
    if any(each.on(axis) for each in (x.layout, layout) for axis in changed):
        raise Leak("it adds positions of its own to each request")
    if merge.is_plain or (fill and not fill.is_shared):
        return merge.unchanged(layout)
    flat = [widths.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(-1, x.rank)]
    given = [in_front(merge, x), *([fill.tensor] if fill else [])]
    form = {"value": value} if value else {}
    return put_back(merge, merge.node.op("Pad", *given, pads=flat, mode=mode, **form), layout)
