"""Scatters. An update from the padding must not land on a real element."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from dynshape._compile.ir.allocation import refitted, require_elements
from dynshape._compile.ir.arithmetic import bounds, place, plain_values
from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import Leak, Span, Tensor, finite, hull
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.moves import in_front, put_back, with_entries
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import mask, where
from dynshape._compile.rules.standard.index import (
    MOST_INDEX_AXES,
    along_one_axis,
    as_rows,
    frames_of,
    from_the_front,
    in_range,
    not_negative,
    require_within,
    tuple_length,
)
from dynshape._compile.rules.standard.reshape import reshaped
from dynshape._compile.rules.standard.slices import sliced
from dynshape._plan.windows import Window
from dynshape._sizes import (
    Size,
    all_dims,
    at_bucket,
    at_least,
    is_bounded,
    is_padded,
    of,
    product,
    substitute,
    surely_natural,
    variables,
)


@rule("Scatter", until=9, traits=Trait.POINTWISE | Trait.EMPTY)  # Opset 11 withdrew it.
@rule("ScatterElements", traits=Trait.POINTWISE | Trait.EMPTY)
def scatter_elements(
    node: Node,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    require_elements(node, [*x.shape, *indices.shape])
    require_within(node, indices, x, x.axis(axis))
    node.across(indices, [axis])
    updates = _shaped(node, updates, indices.shape)
    if reduction == "none" and (known := _known(node, x, indices, updates)):
        return known
    axis = x.axis(axis)
    if all(indices.shape[i] == x.shape[i] and i != axis for i in indices.padded_axes):
        # An update from the padding stays in its own row, which is padding too.
        indices = not_negative(node, indices, x.shape[axis])
        y = node.emit(x.axes, x, in_range(node, indices, [x.shape[axis]]), updates)
    else:
        y = _scattered(node, x, indices, updates, axis, [x.shape[axis]])
        if indices.resized(axis, 1) == x.resized(axis, 1):
            _claim_overlap_add(node, indices, axis, x.shape[axis])
    return y.but(span=_span(x, updates, reduction))


@merging_rule("ScatterElements")
def merge_scatter_elements(
    merge: MergeStep,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> list[Value] | Value:
    axis, operands = x.axis(axis), (x, indices, updates)
    if any(
        each.layout.on(axis) or each.layout.packed_axes != x.layout.packed_axes for each in operands
    ):
        raise Leak("it moves elements between the positions of a request")
    if merge.is_plain:
        return merge.unchanged(x.layout)
    count = merge.batching.entries(x.layout)
    fronts = with_entries(merge, count, [in_front(merge, each) for each in operands])
    form = {} if reduction == "none" else {"reduction": reduction}
    return put_back(
        merge, merge.node.op("ScatterElements", *fronts, axis=axis + 1, **form), x.layout
    )


@rule("ScatterND", traits=Trait.EMPTY)
def scatter_nd(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    require_elements(node, [*x.shape, *indices.shape])
    sizes = x.shape[: tuple_length(indices)]
    updates = _shaped(node, updates, [*indices.shape[:-1], *x.shape[len(sizes) :]])
    y = _written(node, x, indices, updates, sizes, reduction)
    _claim(node, _slice_windows(indices, sizes), node.made_by(indices, "Concat"))
    if indices.shape[1:] == (1,):
        _claim_overlap_add(node, indices, 0, x.shape[0])
    return y


def _claim(node: Node, windows: Mapping[Size, Window], places: Sequence[str]) -> None:
    """Claim these windows of the updates, if any. `places` are what the indices are made from."""
    if windows and not node.is_part:
        claims = node.claims
        x, indices, updates = (each for each in claims.inputs if isinstance(each, Tensor))
        claims.retract()
        claims.inputs = [updates, indices, x]  # A window is that of the first input.
        claims.places = sorted({indices.name, *places} - {x.name, updates.name})
        node.pointwise(x, indices, updates)
        for size, window in windows.items():
            node.depends(window, size)


def _claim_overlap_add(node: Node, indices: Tensor, axis: int, size: Size) -> None:
    """Claim a window if the indices are those of frames with a fixed hop, one after another."""
    length, frames = indices.shape[axis], indices
    if node.made_by(frames, "Expand"):
        frames = _source(node, frames)
    is_along = frames.shape[axis - indices.rank :][:1] == (length,) == (product(frames.shape),)
    while node.made_by(frames, "Reshape"):
        frames = _source(node, frames)
    if not is_along or frames.rank != 2:
        return
    count, width = frames.shape
    has_one_dim = len(dims := all_dims([count])) == 1 and dims == all_dims([size])
    is_plain = has_one_dim and not any(map(is_bounded, [count, size]))
    hop, low, high = frames_of(node, _picked_places(node, frames), -2) or (0, 0, 0)
    if is_plain and isinstance(width, int) and hop > 0 <= low:
        stride, inside = Fraction(width, hop), at_least(size - 1, (count - 1) * hop + high)
        after = stride.denominator * (width - 1) - stride.numerator * low
        window = Window(stride.numerator * high, after, stride, provided=inside)
        _claim(node, {size: window}, [frames.name])


def _picked_places(node: Node, x: Tensor) -> Tensor:
    """The indices of a Gather that picks `x` from 0, 1, 2 and so on, as an unfolded arange does."""
    if (step := node.builder.makers.get(x.name)) and step.claims.op == step.op == "Gather":
        table, indices = step.claims.inputs
        assert isinstance(table, Tensor) and isinstance(indices, Tensor)
        if table.rank == 1 and table.formula == of(place(table, 0)):
            return indices
    return x


def _source(node: Node, view: Tensor) -> Tensor:
    source = node.builder.makers[view.name].facts[0]
    assert isinstance(source, Tensor)
    return source


def _slice_windows(indices: Tensor, sizes: Sequence[Size]) -> dict[Size, Window]:
    """How the updates are read along each axis of which they fill a slice, as in `x[1:-1] = y`."""
    counts = {place(indices, i): n for i, n in enumerate(indices.shape) if all_dims([n])}
    windows = {}
    for part, size in zip(_grid(indices), sizes, strict=False):
        own = variables(part) & counts.keys()
        if all_dims([part]) or is_bounded(size) or len(own) != len(all_dims([size])):
            return {}
        for position in own:
            start, rest = part - of(position), size - counts[position]
            if not (isinstance(start, int) and isinstance(rest, int) and 0 <= start <= rest):
                return {}
            if rest:
                windows[size] = Window(start, -start)
    one_each = len(counts) == len(all_dims(sizes)) == sum(bool(all_dims([n])) for n in sizes)
    return windows if one_each else {}


def _written(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, sizes: Sequence[Size], reduction: str
) -> Tensor:
    if reduction == "none" and len(sizes) == 1 and (known := _known(node, x, indices, updates)):
        return known
    if reduction == "none" and (found := along_one_axis(node, x, indices, "ScatterElements")):
        axis, elements = found
        node.pointwise(indices, updates)
        node.depends(GLOBAL, elements.shape[axis])
        node.across(x, [axis])
        updates = reshaped(node, updates, elements.shape)
        return node.op("ScatterElements", x, elements, updates, axis=axis)
    span = _span(x, updates, reduction)
    if (parts := _grid(indices)) and _keeps_to_the_padding(node, indices, parts, sizes):
        moved = _moved_axes(indices, parts, sizes)
        node.across(x, moved)
        for each in (indices, updates):
            node.across(each, [i for i in range(indices.rank - 1) if i in moved or i >= len(sizes)])
        if not moved and reduction == "none" and updates.shape == x.shape:
            return updates
        return node.emit(x.axes, x, indices, updates).but(span=span)
    if indices.rank > MOST_INDEX_AXES:
        updates = as_rows(node, updates, 0, indices.rank - 1)
        indices = as_rows(node, indices, 0, -1)
    return _scattered(node, x, indices, updates, 0, sizes).but(span=span)


def _shaped(node: Node, updates: Tensor, shape: Sequence[Size]) -> Tensor:
    for axis, size in zip(range(updates.rank), shape, strict=True):
        updates = refitted(node, updates, axis, size)
        node.equal(updates.shape[axis], size)
    return updates


def _span(x: Tensor, updates: Tensor, reduction: str) -> Span | None:
    if reduction == "none":
        return hull(x.span, updates.span)
    return finite(x, updates) if x.is_float else None


def _known(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    """A shape with some of its entries replaced."""
    picked = plain_values(indices)
    if x.rank != 1 or x.value is None or updates.value is None or picked is None:
        return None
    value = x.value.copy()
    value[picked.ravel()] = updates.value.ravel()
    return node.constant(value, x.dtype)


def _grid(indices: Tensor) -> list[Size]:
    """The formula of each entry of the index tuples, if it is the same for every request."""
    if indices.formula is None or is_padded(indices.formula):
        return []
    entry = place(indices, -1)
    return [substitute(indices.formula, {entry: i}) for i in range(tuple_length(indices))]


def _moved_axes(indices: Tensor, parts: Sequence[Size], sizes: Sequence[Size]) -> list[int]:
    """The indexed axes along which an update does not simply land at its own position."""

    def stays(axis: int) -> bool:
        if axis >= indices.rank - 1 or indices.shape[axis] != sizes[axis]:
            return False
        own = place(indices, axis)
        alone = sum(own in variables(part) for part in parts) <= 1
        return alone and (parts[axis] == of(own) or (sizes[axis], parts[axis]) == (1, 0))

    return [axis for axis in range(len(sizes)) if not stays(axis)]


def _keeps_to_the_padding(
    node: Node, indices: Tensor, parts: Sequence[Size], sizes: Sequence[Size]
) -> bool:
    """Whether the indices count up to the end of each padded axis, as in `x[:, 1:, 0] = y`.

    Then those of the padding point into the padding, and need no repair.
    """
    for axis in indices.padded_axes:
        from_the_end = of(place(indices, axis)) - indices.shape[axis]
        if not any(part == size + from_the_end for part, size in zip(parts, sizes, strict=True)):
            return False
    ends = [each for part in parts if (each := bounds(indices.but(formula=part)))]
    if len(ends) < len(parts) or not all(surely_natural(least) for least, _ in ends):
        return False
    for (_, most), size in zip(ends, sizes, strict=True):
        node.require(most, "<=", size - 1, certain=True)
    return True


def _scattered(
    node: Node, x: Tensor, indices: Tensor, updates: Tensor, axis: int, sizes: Sequence[Size]
) -> Tensor:
    """Updates from the padding go to a spare position after the bucket, which is then dropped."""
    if not indices.padded_axes:
        return node.emit(x.axes, x, in_range(node, indices, sizes), updates)
    with node.repairing("discard the updates from the padding", *indices.shape):
        spare = node.constant([at_bucket(sizes[0]), *[0] * (len(sizes) - 1)], indices.dtype)
        real = mask(node, indices.axes, indices.padded_axes)
        indices = where(node, real, from_the_front(node, indices, sizes), spare)
        longer = x.resized(axis, at_bucket(x.shape[axis]) + 1)
        room = node.raw("Concat", longer, x, sliced(node, x, axis, 0, 1), axis=axis)
        y = node.emit(longer, room, indices, updates)
        return sliced(node, y, axis, 0, x.shape[axis])
