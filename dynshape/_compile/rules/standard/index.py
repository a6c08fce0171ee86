"""Gathers. A real index must keep its meaning, and any other be harmless."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dynshape._compile.ir.allocation import allocated, require_elements
from dynshape._compile.ir.arithmetic import bounds, formula, place, plain_values, whole
from dynshape._compile.ir.dependence import GLOBAL, SEGMENTABLE, Edge, Local
from dynshape._compile.ir.facts import INT64, STRING, Leak, Tensor, scalars
from dynshape._compile.ir.merging.gathering import gathered_per_request
from dynshape._compile.ir.merging.layouts import TensorLayout, Value
from dynshape._compile.ir.merging.moves import in_front, put_back, repacked, unpacked, with_entries
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import cast, compact, filled, linear, viewed_as
from dynshape._compile.rules.standard.reshape import merged, reshaped
from dynshape._plan.windows import Window
from dynshape._sizes import (
    Size,
    all_dims,
    at_bucket,
    at_least,
    exact_quotient,
    is_bounded,
    is_padded,
    of,
    product,
    substitute,
    surely_natural,
    terms,
)

MOST_INDEX_AXES = 4  # NPUs compute on int64 by casting it, and cannot cast a tensor of more axes.


def in_range(node: Node, indices: Tensor, sizes: Sequence[Size]) -> Tensor:
    """`indices`, made safe for axes of these sizes.

    With several, its last axis has one for each.
    """
    if len(sizes) == 1 and (checked := _checked_by_size(node, indices, sizes[0])):
        return checked
    if any(map(is_bounded, sizes)):  # The real axis may be empty, and then even 0 is out of range.
        return filled(node, from_the_front(node, indices, sizes), 0)
    if any(map(is_padded, sizes)):
        return from_the_front(node, filled(node, indices, 0), sizes)
    if _needs_counting_from_the_front(node, indices):
        return filled(node, from_the_front(node, indices, sizes), 0)
    span = indices.span
    if span and all(surely_natural(n + int(min(span[0], -span[1] - 1))) for n in sizes):
        return indices
    return filled(node, indices, 0)


def _needs_counting_from_the_front(node: Node, indices: Tensor) -> bool:
    """QNN counts from the end only if the indices, or a table of int64, are constants.

    What follows from sizes is one in a frozen model, but not in a bucket.
    """
    if not node.builder.target.rounds_integers or node.is_part:
        return False
    if not _may_be_negative(indices) or plain_values(indices) is not None:
        return False
    tables = [x for x in node.claims.inputs[:1] if isinstance(x, Tensor) and x.dtype == INT64]
    return any(node.builder.is_on_sizes([x]) for x in (indices, *tables))


def require_whole_rows(x: Tensor) -> None:
    """Raise `Leak` for rows of strings, in a rule that uses Gather for another operator."""
    if x.dtype == STRING and x.rank > 1:
        raise Leak("onnxruntime's Gather copies only the first string of a row")


def _checked_by_size(node: Node, indices: Tensor, size: Size) -> Tensor | None:
    """Where indices follow from sizes, requirements check them instead of the graph."""
    if indices.value is not None:
        front = [i if node.decide(i, 0) else i + size for i in indices.value.flat]
        for index in set(front):
            node.require(index, ">=", 0, certain=True, real_only=True)
            node.require(index, "<=", size - 1, certain=True, real_only=True)
        rewritten = np.array(front, object).reshape(indices.value.shape)
        varies = is_padded(size) or scalars(indices)
        return node.constant(rewritten, indices.dtype) if varies else indices
    if indices.formula is None or not (ends := bounds(indices)) or not surely_natural(ends[0]):
        return None
    shifts = is_padded(indices.formula)  # Then the padding runs past the real end.
    node.require(ends[1], "<=", size - 1, certain=True, real_only=shifts)
    return filled(node, indices, 0) if shifts else indices


def from_the_front(node: Node, indices: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Count negative indices from the real end. One out of range stays so, and the run fails."""

    def each(values: Sequence[Size]) -> Tensor:
        return node.constant(values if indices.rank else values[0], indices.dtype)

    with node.repairing("count indices from the real end", *sizes):
        beyond = each([at_bucket(size) + 1 for size in sizes])
        if not indices.span or indices.span[0] < 0:
            wrapped = node.op("Add", indices, each(sizes))
            wrapped = node.op("Where", node.op("Less", wrapped, 0), beyond, wrapped)
            indices = node.op("Where", node.op("Less", indices, 0), wrapped, indices)
        return node.op("Where", node.op("Less", indices, each(sizes)), indices, beyond)


def not_negative(node: Node, indices: Tensor, size: Size) -> Tensor:
    """`indices` counted from the front of a fixed axis, since an NPU misreads negative ones."""
    if not (isinstance(size, int) and _may_be_negative(indices)):
        return indices
    return from_the_front(node, indices, [size]).but(span=(0, size + 1))


def _may_be_negative(indices: Tensor) -> bool:
    span, ends = indices.span, bounds(indices)
    return not ((span and span[0] >= 0) or (ends and surely_natural(ends[0])))


def at_most(node: Node, counts: Tensor, limit: Size, fill: int = 0) -> Tensor:
    """`counts` with `fill` in its padding. One over the real limit is put over the bucket's too."""
    counts = filled(node, counts, fill)
    if not is_padded(limit):
        return counts
    with node.repairing("check against the real size", limit):
        return node.op("Where", node.op("Less", counts, limit + 1), counts, at_bucket(limit) + 1)


def table_rows(node: Node, indices: Tensor, rows: Size) -> Tensor:
    """Like `in_range`, for kernels that refuse a negative index."""
    node.depends(GLOBAL, rows)
    if not is_padded(rows) and indices.span and indices.span[0] >= 0:
        return in_range(node, indices, [rows])
    return at_most(node, indices, rows - 1)


def _counts_through(node: Node, indices: Tensor, index: Size | None, size: Size) -> bool:
    """Whether `index` visits the `size` elements in order, as exporters read a mask."""
    wide = [axis for axis, length in enumerate(indices.shape) if length != 1]
    if index is None or not wide:
        return False
    places, lengths = [of(place(indices, i)) for i in wide], [indices.shape[i] for i in wide]
    rows = product(lengths[:-1])
    row = exact_quotient(size, rows)
    if row is None or index != linear(places, [*lengths[:-1], row]):
        return False
    # A mask that is read as far as past + new is meant to be that long. Not so x[: n // 2 + 1].
    unrelated = all_dims([row]).isdisjoint(all_dims(lengths[-1:]))
    likely = unrelated and (len(wide) > 1 or len(terms(lengths[-1])) > 1)
    return row == lengths[-1] or (
        likely and not isinstance(row, int) and node.guess(row, lengths[-1])
    )


def _has_rows_of_strings(x: Tensor, axis: int) -> bool:
    """Whether a Gather would take rows of strings. onnxruntime copies only the first of each."""
    return x.dtype == STRING and product(x.shape[axis + 1 :]) != 1


@rule("Gather", traits=Trait.POINTWISE | Trait.FACTORED | Trait.KEEPS_NAN | Trait.EMPTY)
def gather(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    require_elements(node, [*x.shape, *indices.shape])
    axis, picked = x.axis(axis), plain_values(indices)
    if _has_rows_of_strings(x, axis):
        node.across(x, range(axis + 1, x.rank))
    elif x.value is not None and picked is not None:
        return node.constant(x.value.take(picked, axis), x.dtype)
    elif _counts_through(node, indices, indices.formula, x.shape[axis]):
        return reshaped(node, x, [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    node.across(x, [axis], _picking(node, indices, x.shape[axis]) or SEGMENTABLE)
    x = compact(node, x, [axis])
    axes = [*x.axes[:axis], *indices.axes, *x.axes[axis + 1 :]]
    return node.emit(axes, x, in_range(node, indices, [x.shape[axis]])).but(span=x.span)


def _picking(node: Node, indices: Tensor, size: Size) -> Local | None:
    """How a Gather reads an axis, if its indices stay near one end or cut it into frames."""
    if node.is_part or len(dims := all_dims([size])) != 1:
        return None
    if (picked := plain_values(indices)) is not None and picked.size:
        low, high = int(picked.min()), int(picked.max())
        shift = size if high < 0 else 0
        return Edge.of(size, low + shift, high + shift + 1) if low >= 0 or high < 0 else None
    long = [axis for axis, length in enumerate(indices.shape) if all_dims([length])]
    if len(long) != 1 or all_dims(indices.shape) != dims or is_bounded(indices.shape[long[0]]):
        return None
    if not (frames := frames_of(node, indices, long[0] - indices.rank)):
        return None
    hop, low, high = frames
    if hop < 1 or low < 0:
        return None
    node.claims.places = [indices.name]
    inside = at_least(size - 1, (indices.shape[long[0]] - 1) * hop + high)
    return Window(-low, high, hop, provided=inside, segmentable=True)


def frames_of(node: Node, indices: Tensor, axis: int) -> tuple[int, int, int] | None:
    """A hop, and two offsets: at position i of `axis`, each index less i * hop lies between them.

    `axis` counts from the back, since the terms of a sum broadcast.
    """
    is_long = -axis <= indices.rank and indices.shape[axis] != 1
    if is_long and indices.formula is not None and not all_dims([indices.formula]):
        here = place(indices, axis)
        first = substitute(indices.formula, {here: 0})
        hop = exact_quotient(indices.formula - first, of(here))
        low, high = bounds(indices.but(formula=first)) or (None, None)
        if isinstance(hop, int) and isinstance(low, int) and isinstance(high, int):
            return hop, low, high
    is_stored = indices.name not in node.builder.makers and not scalars(indices)
    if indices.span and (is_stored or plain_values(indices) is not None):
        return 0, int(indices.span[0]), int(indices.span[1])
    if not node.made_by(indices, "Add"):
        return None
    a, b = node.builder.makers[indices.name].facts[:2]
    assert isinstance(a, Tensor) and isinstance(b, Tensor)
    if not (left := frames_of(node, a, axis)) or not (right := frames_of(node, b, axis)):
        return None
    return left[0] + right[0], left[1] + right[1], left[2] + right[2]


@merging_rule("Gather")
def merge_gather(
    merge: MergeStep, x: Value, indices: Value, *, axis: int = 0
) -> list[Value] | Value:
    axis = x.axis(axis)
    layout = merge.layout(x.layout.without([axis]), indices.layout)
    if merge.is_plain and not x.layout.on(axis):
        return merge.unchanged(layout)
    return gathered_per_request(merge, x, indices, axis, layout)


@rule("GatherElements", traits=Trait.POINTWISE)
def gather_elements(node: Node, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    require_within(node, indices, x, x.axis(axis))
    if x.value is not None and x.rank == 1 and (picked := plain_values(indices)) is not None:
        return node.constant(x.value[picked], x.dtype)
    return node.emit(indices.axes, x, in_range(node, indices, [x.shape[axis]])).but(span=x.span)


@merging_rule("GatherElements")
def merge_gather_elements(
    merge: MergeStep, x: Value, indices: Value, *, axis: int = 0
) -> list[Value] | Value:
    axis, layout = x.axis(axis), indices.layout
    packed = x.layout.packed_axis(axis)
    if x.layout.without([axis]).packed_axes != layout.without([axis]).packed_axes:
        raise Leak("it reads other positions than its indices have")
    apart = bool(packed or (x.is_per_segment and layout.packed_axes))
    if merge.is_plain and not apart:
        return merge.unchanged(layout)
    fronts = [unpacked(merge, each) if apart else in_front(merge, each) for each in (x, indices)]
    count = merge.batching.entries(TensorLayout(()) if apart else layout)
    y = merge.node.op("GatherElements", *with_entries(merge, count, fronts), axis=axis + 1)
    return repacked(merge, y, layout) if apart else put_back(merge, y, layout)


def require_within(node: Node, indices: Tensor, x: Tensor, axis: int) -> None:
    for index, (part, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if index == axis:
            node.depends(GLOBAL, size)
        elif part != size:
            node.depends(GLOBAL, part, size)
            node.require(part, "<=", size, certain=True)


@rule("GatherND", traits=Trait.POINTWISE | Trait.EMPTY)
def gather_nd(node: Node, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require_elements(node, [*x.shape, *indices.shape])
    end = batch_dims + tuple_length(indices)
    for pair in zip(x.shape[:batch_dims], indices.shape, strict=False):
        node.equal(*pair)
    sizes, shape = x.shape[batch_dims:end], [*indices.shape[:-1], *x.shape[end:]]
    if indices.formula is not None and not batch_dims:
        parts = [substitute(indices.formula, {place(indices, -1): i}) for i in range(len(sizes))]
        rows = indices.but(axes=tuple(indices.resized(-1, 1)))
        wide = [of(place(rows, i)) for i, size in enumerate(rows.shape) if size != 1]
        in_order = [part for part in parts if part != 0] == wide
        if in_order and _counts_through(node, rows, linear(parts, sizes), product(sizes)):
            return reshaped(node, x, shape)
    if not batch_dims and (found := along_one_axis(node, x, indices, "GatherElements")):
        axis, elements = found
        node.across(x, [axis])
        return reshaped(node, node.op("GatherElements", x, elements, axis=axis), shape)
    node.depends(GLOBAL, *sizes)
    if indices.rank <= MOST_INDEX_AXES:
        return node.emit(shape, x, in_range(node, indices, sizes)).but(span=x.span)
    rows = as_rows(node, indices, batch_dims, -1)
    y = node.emit([*rows.axes[:-1], *x.shape[end:]], x, in_range(node, rows, sizes))
    return viewed_as(node, y, shape).but(span=x.span)


def along_one_axis(node: Node, x: Tensor, indices: Tensor, op: str) -> tuple[int, Tensor] | None:
    """Tuples in which all entries but one are their own positions, as in `x[arange(batch), last]`.

    Returns the axis that the one points into, and its indices for each element, as `op` takes them.
    In that form the other axes are plainly independent.
    """
    depth, names = tuple_length(indices), node.made_by(indices, "Concat")
    is_plain = x.rank <= MOST_INDEX_AXES and not any(map(is_bounded, [*x.shape, *indices.shape]))
    if not (is_plain and node.builder.target.runs(op) and any(map(is_padded, x.shape[:depth]))):
        return None
    known = {each.name: each for each in node.builder.makers[indices.name].facts} if names else {}
    entries = [each for name in names if isinstance(each := known[name], Tensor)]
    shape = [*indices.shape[:-1]]
    if not 1 < depth == len(entries) or any(each.shape != (*shape, 1) for each in entries):
        return None

    def stays(entry: int, axis: int) -> bool:
        own = [of(place(indices, axis)), *[0] * (shape[axis] == 1)]
        return shape[axis] == x.shape[entry] and formula(entries[entry]) in own

    # The one entry has an axis of its own, or else a single position.
    if (lacking := depth - len(shape)) not in (0, 1):
        return None
    moving = (entry for entry, _ in enumerate(shape) if not stays(entry, entry))
    axis = next(moving, len(shape))
    if axis == depth or not all(stays(i, i - lacking) for i in range(axis + 1, depth)):
        return None
    shape[axis:axis] = [1] * lacking
    entry = not_negative(node, entries[axis], x.shape[axis])
    elements = reshaped(node, entry, [*shape, *[1] * (x.rank - depth)])
    return axis, node.op("Expand", elements, shape=[*shape, *x.shape[depth:]])


def as_rows(node: Node, x: Tensor, start: int, end: int) -> Tensor:
    """`x` with the axes from `start` to `end` as one."""
    return viewed_as(node, x, [*x.axes[:start], merged(x.shape[start:end]), *x.axes[end:]])


def tuple_length(indices: Tensor) -> int:
    if not isinstance(depth := indices.shape[-1], int):
        raise Leak("the length of its index tuples is not fixed", depth)
    return depth


@rule("OneHot", traits=Trait.POINTWISE)
def one_hot(node: Node, indices: Tensor, values: Tensor, *, depth: Any, axis: int = -1) -> Tensor:
    if (size := whole(np.ravel(np.array(depth, object))[0])) is None:
        raise Leak("its depth is not a whole number")
    node.equal(values.shape[0], 2)
    node.require(size, ">=", 1, certain=True, real_only=node.builder.uses_upper_bounds)
    size = allocated(node, size)
    node.depends(GLOBAL, size)
    if is_padded(size):
        with node.repairing("count indices from the real end", size):
            indices = cast(node, indices, INT64)
            wrapped = node.op("Add", indices, size)
            wrapped = node.op("Where", node.op("Less", wrapped, 0), at_bucket(size), wrapped)
            indices = node.op("Where", node.op("Less", indices, 0), wrapped, indices)
    shape = list(indices.shape)
    shape.insert(range(indices.rank + 1)[axis], size)
    changes = {"depth": [size]} if is_padded(size) else {}
    return node.emit(shape, indices, values, **changes).but(span=values.span)
