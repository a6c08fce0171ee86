"""Operators that move elements without computing on them."""

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from itertools import accumulate

import numpy as np

from dynshape._compile.ir.allocation import allocated, refitted
from dynshape._compile.ir.arithmetic import formula, moved, place, small_shape
from dynshape._compile.ir.dependence import GLOBAL, SEGMENTABLE, Dependence, grows
from dynshape._compile.ir.facts import Axis, Leak, Tensor, hull
from dynshape._compile.ir.merging.layouts import TensorLayout, Value
from dynshape._compile.ir.merging.moves import broadcast_to_result, in_front, put_back, with_entries
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import take
from dynshape._compile.rules.standard.reshape import factors_of, merged
from dynshape._plan.merging import Place
from dynshape._plan.windows import Window
from dynshape._sizes import (
    Size,
    Variable,
    all_dims,
    at_bucket,
    at_least,
    atom_of,
    is_bounded,
    is_padded,
    of,
    position,
    select,
    substitute,
)

MOVE = Trait.POINTWISE | Trait.KEEPS_NAN  # Each rule then names the axes along which it shifts.


@rule("Transpose", traits=MOVE | Trait.INFALLIBLE | Trait.FACTORED | Trait.EMPTY)
def transpose(node: Node, x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    order = perm or list(reversed(range(x.rank)))
    if sorted(order) != list(range(x.rank)):
        raise ValueError("not a permutation")
    axes = tuple(x.axes[axis] for axis in order)
    y = node.emit(axes, x) if x.value is None else node.constant(x.value.transpose(order), x.dtype)
    targets = {old: new for new, old in enumerate(order)}
    return y.but(axes=axes, fill=x.fill, span=x.span, formula=moved(x, targets, x.rank))


@merging_rule("Transpose")
def merge_transpose(
    merge: MergeStep, x: Value, *, perm: list[int] | None = None
) -> list[Value] | Value:
    order = perm or list(reversed(range(x.rank)))
    places = tuple(place.at(order.index(place.axis)) for place in x.layout.places)
    layout = TensorLayout(
        merge.results[0].axes, tuple(sorted(places, key=lambda place: place.axis))
    )
    if not x.lifted:
        return merge.unchanged(layout)
    return Value(
        layout, merge.node.op("Transpose", x.tensor, perm=[0, *(i + 1 for i in order)]), True
    )


def moved_axis(node: Node, x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(target, source)
    return x if source == target else node.op("Transpose", x, perm=order)


@rule("Concat", since=4, traits=MOVE | Trait.INFALLIBLE | Trait.EMPTY)
def concat(node: Node, *parts: Tensor, axis: int) -> Tensor:
    axis = parts[0].axis(axis)
    parts = tuple(x for x in parts if x.shape[axis] != 0) or parts
    if len(parts) == 1:
        return parts[0]
    for other in set(range(parts[0].rank)) - {axis}:
        size = min((x.shape[other] for x in parts), key=is_bounded)
        parts = tuple(refitted(node, x, other, size) for x in parts)
    sizes = [x.shape[axis] for x in parts]
    shape = [
        sum(column) if index == axis else reduce(node.equal, column)
        for index, column in enumerate(zip(*(x.shape for x in parts), strict=True))
    ]
    values = [x.value for x in parts if x.value is not None]
    if len(values) == len(parts) and small_shape(shape) is not None:
        y = node.constant(np.concatenate(values, axis), parts[0].dtype)
    else:
        node.depends(_joining(node, parts, sizes), *sizes)
        y = node.emit(shape, *parts).but(span=hull(*(x.span for x in parts)))
    starts = list(accumulate(sizes[:-1]))
    total = allocated(node, shape[axis]) if is_bounded(shape[axis]) else shape[axis]
    if total == shape[axis] and not any(map(is_padded, starts)):
        return y.but(formula=_joined_formula(parts, starts, axis))
    gaps = (
        at_least(position(), s) * (at_bucket(n) - n) for s, n in zip(starts, sizes, strict=False)
    )
    return take(node, y, axis, position() + sum(gaps), total)


def _joining(node: Node, parts: Sequence[Tensor], sizes: Sequence[Size]) -> Dependence:
    """The dependence of a Concat. Parts of bounded size are borders of the one that grows."""
    if len(dims := all_dims(sizes)) != 1:
        return SEGMENTABLE
    growing = [index for index, size in enumerate(sizes) if grows(size, *dims)]
    if len(growing) != 1:
        return SEGMENTABLE
    (middle,), names = growing, [x.name for x in parts]
    if not node.is_part:
        node.claims.borders = names[:middle], names[middle + 1 :]
    return Window(start := sum(sizes[:middle]), -start, segmentable=True)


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


@merging_rule("Concat")
def merge_concat(merge: MergeStep, *parts: Value, axis: int) -> list[Value] | Value:
    axis = parts[0].axis(axis)
    packed_axes = [x.layout.packed_axis(axis) for x in parts]
    layout = merge.layout(*(x.layout.without([axis]) for x in parts))
    if any(packed_axes):
        if not all(packed_axes):
            raise Leak("it adds positions of its own to each request")
        joined = Place(
            axis,
            1,
            tuple(size for packed in packed_axes if packed for size in packed.parts),
        )
        others = [place for place in layout.places if place.axis != axis]
        layout = TensorLayout(
            layout.axes, tuple(sorted([*others, joined], key=lambda place: place.axis))
        )
    if merge.is_plain:
        return merge.unchanged(layout)
    fronts = with_entries(
        merge, merge.batching.entries(layout), [in_front(merge, x) for x in parts]
    )
    return put_back(merge, merge.node.op("Concat", *fronts, axis=axis + 1), layout)


@rule("Tile", since=6, traits=MOVE | Trait.FACTORED)
def tile(node: Node, x: Tensor, *, repeats: list[Size]) -> Tensor:
    repeats = [allocated(node, count, certain=True) for count in repeats]
    pairs = list(zip(repeats, x.axes, strict=True))
    node.pointwise(*repeats)
    for count, axis in pairs:
        if count != 1 and axis.size != 1:
            # With a copy for each position of a dim, a cut along that dim falls between copies.
            is_dim = isinstance(atom_of(count), Variable)
            node.depends(GLOBAL, axis.size if is_dim else axis.size * count)
    axes = [merged([count, *factors_of([axis])]) for count, axis in pairs]
    if x.value is not None and small_shape(axes) is not None:
        return node.constant(np.tile(x.value, np.array(repeats)), x.dtype)
    return node.emit(axes, x, repeats=repeats).but(span=x.span)


@merging_rule("Tile")
def merge_tile(merge: MergeStep, x: Value, *, repeats: list[Size]) -> list[Value] | Value:
    repeated = [axis for axis, count in enumerate(repeats) if count != 1]
    if all(x.layout.shape[axis] == 1 for axis in repeated):
        return broadcast_to_result(merge, x)
    layout = merge.layout(x.layout)
    if any(map(x.layout.on, repeated)):
        raise Leak("it repeats the positions of a request")
    if merge.is_plain or any(map(layout.on, repeated)):
        return merge.unchanged(layout)
    counts = [1, *map(at_bucket, repeats)]
    return put_back(merge, merge.node.op("Tile", in_front(merge, x), repeats=counts), layout)


@rule("DepthToSpace")
def depth_to_space(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, height, width = x.shape
    if is_padded(depth) and mode != "CRD":
        raise Leak("the channels that it spreads out depend on their number", depth)
    node.across(x, [1])
    node.depends(Window.of_blocks(Fraction(1, blocksize)), height, width)
    node.equal(depth, depth // blocksize**2 * blocksize**2)
    shape = [batch, depth // blocksize**2, height * blocksize, width * blocksize]
    return node.emit(shape, x).but(span=x.span)


@rule("SpaceToDepth")
def space_to_depth(node: Node, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, depth, *space = x.shape
    node.across(x, [1])
    node.depends(Window.of_blocks(blocksize), *space)
    for size in space:
        node.equal(size, size // blocksize * blocksize)
    blocks = [Axis(size // blocksize) for size in space]
    channels = merged([depth, blocksize**2] if mode == "CRD" else [blocksize**2, depth])
    return node.emit([batch, channels, *blocks], x).but(span=x.span)
