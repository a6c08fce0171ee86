"""Operators that move elements without computing on them."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

from dynshape._ir.arithmetic import formula, moved, place, small_shape
from dynshape._ir.dependence import GLOBAL, SEGMENTABLE
from dynshape._ir.facts import Axis, Leak, Tensor, UnreliableShape, hull, require_fixed
from dynshape._ir.node import Node
from dynshape._ir.registry import Trait, rule
from dynshape._ir.repairs import compact, filled_with, take
from dynshape._rules.standard.reshape import factors_of, merged
from dynshape._sizes import (
    Size,
    at_bucket,
    at_least,
    ceil_divide,
    clamp,
    is_padded,
    maximum,
    minimum,
    of,
    position,
    select,
    substitute,
)

_FAR = 2**31 - 1  # No axis is longer, so exporters write this or more for "to the end".
_MOVE = Trait.POINTWISE | Trait.KEEPS_NAN  # Each rule then names the axes along which it shifts.


@rule("Transpose", traits=_MOVE | Trait.INFALLIBLE | Trait.MERGED | Trait.EMPTY)
def transpose(node: Node, x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    order = perm or list(reversed(range(x.rank)))
    axes = tuple(x.axes[axis] for axis in order)
    y = node.emit(axes, x) if x.value is None else node.constant(x.value.transpose(order), x.dtype)
    targets = {old: new for new, old in enumerate(order)}
    return y.but(axes=axes, fill=x.fill, span=x.span, formula=moved(x, targets, x.rank))


@rule("Concat", since=4, traits=_MOVE | Trait.INFALLIBLE | Trait.EMPTY)
def concat(node: Node, *parts: Tensor, axis: int) -> Tensor:
    axis = parts[0].axis(axis)
    parts = tuple(x for x in parts if x.shape[axis] != 0) or parts
    if len(parts) == 1:
        return parts[0]
    sizes = [x.shape[axis] for x in parts]
    shape = [
        sum(column) if index == axis else reduce(node.equal, column)
        for index, column in enumerate(zip(*(x.shape for x in parts), strict=True))
    ]
    values = [x.value for x in parts if x.value is not None]
    if len(values) == len(parts) and small_shape(shape) is not None:
        y = node.constant(np.concatenate(values, axis), parts[0].dtype)
    else:
        node.depends(SEGMENTABLE, *sizes)
        y = node.emit(shape, *parts).but(span=hull(*(x.span for x in parts)))
    starts = list(accumulate(sizes[:-1]))
    if not any(map(is_padded, starts)):
        return y.but(formula=_joined_formula(parts, starts, axis))
    gaps = (
        at_least(position(), s) * (at_bucket(n) - n) for s, n in zip(starts, sizes, strict=False)
    )
    return take(node, y, axis, position() + sum(gaps), shape[axis])


def _joined_formula(parts: Sequence[Tensor], starts: Sequence[Size], axis: int) -> Size | None:
    if all(x.formula is None for x in parts):
        return None
    joined: Size = 0
    for x, start in zip(parts, [0, *starts], strict=True):
        if (own := formula(x)) is None:
            return None
        here = place(x, axis)
        joined = select(
            at_least(of(here), start), substitute(own, {here: of(here) - start}), joined
        )
    return joined


@rule("Slice", traits=_MOVE | Trait.INFALLIBLE | Trait.MERGED)
def slice_of(
    node: Node,
    x: Tensor,
    *,
    starts: list[Size],
    ends: list[Size],
    axes: list[int] | None = None,
    steps: list[Size] | None = None,
) -> Tensor:
    node.pointwise(*starts, *ends)  # Unless `sliced` finds that they cut something off.
    distinct = dict.fromkeys(map(x.axis, axes or range(len(starts))))
    for axis, start, end, step in zip(
        distinct, starts, ends, steps or [1] * len(starts), strict=True
    ):
        if not isinstance(step, int):
            raise Leak("its step depends on a size")
        step = max(-_FAR, min(step, _FAR))
        x = sliced(node, x, axis, *_extent(node, x.shape[axis], start, end, step), step)
    return x


def _extent(node: Node, size: Size, start: Size, end: Size, step: int) -> tuple[Size, Size]:
    """The first position of a slice, and its length."""

    def resolve(index: Size, low: Size, high: Size) -> Size:
        if isinstance(index, int) and abs(index) >= _FAR:
            return high if index > 0 else low
        if node.decide(index, 0):
            surely = index - high + size - 1 == 0 or node.assumes(high, index)  # As size >= 1.
            return index if surely else minimum(index, high)
        surely = index == -1 or node.assumes(index + size, low)
        return index + size if surely else maximum(index + size, low)

    if step < 0 and isinstance(end, int) and end >= _FAR:
        raise UnreliableShape("versions of onnxruntime disagree on where it ends")
    first = resolve(start, 0, size if step > 0 else size - 1)
    last = resolve(end, 0, size) if step > 0 else resolve(end, -1, size - 1)
    if step > 0 and not isinstance(size, int):
        # These clamps only ever leave nothing, so the requirement below can stand in for them.
        first = start if isinstance(start, int) and 0 <= start < _FAR else first
        last = size + end if isinstance(end, int) and -_FAR < end < 0 else last
    count = ceil_divide(last - first, step) if step > 0 else ceil_divide(first - last, -step)
    if at_least(0, count) == 1:
        return 0, 0
    node.require(count, ">=", 0)
    return first, count


def sliced(node: Node, x: Tensor, axis: int, first: Size, count: Size, step: int = 1) -> Tensor:
    """`count` positions along an axis, which must all be real."""
    if (first, count, step) == (0, x.shape[axis], 1):
        return x
    if x.value is not None and isinstance(first, int) and isinstance(count, int):
        return node.constant(x.value.take(first + step * np.arange(count), axis), x.dtype)
    node.claims.worsen(SEGMENTABLE, [x.shape[axis], first, count])
    x = compact(node, x, [axis])
    if is_padded(first) or (step < 0 and is_padded(count)):
        return take(node, x, axis, first + step * position(), count)
    end = first + step * count
    ends = [end if step > 0 else select(at_least(end, 0), end, -_FAR)]
    bounds = {
        "starts": [first],
        "ends": ends,
        "axes": [axis],
        "steps": None if step == 1 else [step],
    }
    y = node.raw("Slice", x.resized(axis, count), x, **bounds)
    here = place(x, axis)
    shifted = None if x.formula is None else substitute(x.formula, {here: first + step * of(here)})
    return y.but(axes=tuple(x.resized(axis, count)), fill=x.fill, span=x.span, formula=shifted)


@rule("Split", since=2, traits=_MOVE | Trait.MERGED)
def split_up(
    node: Node, x: Tensor, *, axis: int = 0, split: list[Size] | None = None, num_outputs: int = 0
) -> list[Tensor]:
    axis, count = x.axis(axis), len(node.wanted)
    size = x.shape[axis]
    if not split and num_outputs:
        chunk = ceil_divide(size, count)
        split = [*[chunk] * (count - 1), size - chunk * (count - 1)]
        node.require(split[-1], ">=", 1)
    split = split or [size // count] * count
    node.equal(sum(split), size)
    if x.value is None and not any(map(is_padded, [size, *split])):
        node.across(x, [axis], SEGMENTABLE)
        return [y.but(span=x.span) for y in node.emit_all([x.resized(axis, n) for n in split], x)]
    for part in split:
        node.require(part, ">=", 0)
    firsts = accumulate([0, *split])
    return [sliced(node, x, axis, first, n) for first, n in zip(firsts, split, strict=False)]


@rule("Tile", since=6, traits=_MOVE | Trait.MERGED)
def tile(node: Node, x: Tensor, *, repeats: list[Size]) -> Tensor:
    pairs = list(zip(repeats, x.axes, strict=True))
    for count in repeats:
        node.require(count, ">=", 0, certain=True)
    node.pointwise(*repeats)
    node.depends(
        GLOBAL, *(axis.size * count for count, axis in pairs if count != 1 and axis.size != 1)
    )
    axes = [merged([count, *factors_of([axis])]) for count, axis in pairs]
    if x.value is not None and small_shape(axes) is not None:
        return node.constant(np.tile(x.value, np.array(repeats)), x.dtype)
    return node.emit(axes, x).but(span=x.span)


@rule("Pad", since=2, traits=_MOVE)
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
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.rank
    for index, axis in enumerate(range(x.rank) if axes is None else axes):
        widths[axis] = pads[index], pads[index + len(pads) // 2]
    sizes = [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    shifted = {}  # The axes that the operator itself cannot pad, with the source of each position.
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths, strict=True)):
        if (before, after) == (0, 0):
            continue
        node.depends(GLOBAL, size, before, after)
        # onnxruntime crops before it pads, and has its own ways if that leaves nothing.
        node.require(size + minimum(before, 0) + minimum(after, 0), ">=", 1)
        if mode == "constant" and is_padded(before):
            inside = at_least(position(), before) * at_least(size + before - 1, position())
            shifted[axis] = select(inside, position() - before, at_bucket(size))
            widths[axis] = (0, 1)
        elif mode != "constant" and any(map(is_padded, (size, before, after))):
            shifted[axis] = _border(node, mode, size, before, after)
            widths[axis] = (0, 0)
    constant = node.constant(value, x.dtype) if value else fill
    if mode == "constant":
        grown = [i for i, (_, n) in enumerate(widths) if i not in shifted and at_least(0, n) != 1]
        x = filled_with(node, x, constant, grown)
    changed = [axis for axis, width in enumerate(widths) if width != (0, 0)]
    singly = node.builder.target.mispads and (shifted or node.repair)
    for group in [[axis] for axis in changed] if singly else filter(None, [changed]):
        own = [width if axis in group else (0, 0) for axis, width in enumerate(widths)]
        shape = [a + size + b for size, (a, b) in zip(x.shape, own, strict=True)]
        span = hull(x.span, constant.span if constant else (0, 0))
        flat = [width[side] for side in (0, 1) for width in own]
        x = node.emit(shape, x, fill, pads=flat, axes=None).but(span=span)
    for axis, source in shifted.items():
        x = take(node, x, axis, source, sizes[axis])
    return x


def _border(node: Node, mode: str, size: Size, before: Size, after: Size) -> Size:
    offset = position() - before
    for width in (before, after):
        node.require(width, ">=", 0, real_only=True)
        if mode != "edge":
            node.require(width, "<=", size - (mode == "reflect"), real_only=True)
    if mode == "edge":
        return clamp(offset, 0, size - 1)
    if mode == "reflect":
        return minimum(maximum(offset, -offset), 2 * (size - 1) - offset)
    if mode == "wrap":
        return offset % size
    raise Leak(f"its rule does not know the mode {mode!r}")


@rule("DepthToSpace")
def depth_to_space(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = x.shape
    if is_padded(depth) and mode != "CRD":
        raise Leak("the channels that it spreads out depend on their number", depth)
    node.across(x, [1, 2, 3])
    node.equal(depth, depth // blocksize**2 * blocksize**2)
    shape = [batch, depth // blocksize**2, height * blocksize, width * blocksize]
    return node.emit(shape, x).but(span=x.span)


@rule("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor, *, blocksize: int) -> Tensor:
    batch, depth, *space = x.shape
    node.across(x, [1, 2, 3])
    for size in space:
        node.equal(size, size // blocksize * blocksize)
    blocks = [Axis(size // blocksize) for size in space]
    return node.emit([batch, merged([blocksize**2, depth]), *blocks], x).but(span=x.span)
