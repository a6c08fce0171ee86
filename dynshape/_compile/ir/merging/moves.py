"""The moves that merging rules are made of.

Most go through the *front form* of a value: a first axis with its entries, or of 1 if it is shared,
and then the shape that it has for a batch of one.
"""

from collections.abc import Sequence

from dynshape._compile.ir.facts import FLOAT32, INT32, STRING, Axis, Fill, Leak, Tensor, axes_of
from dynshape._compile.ir.merging.layouts import TensorLayout, Value
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.repairs import (
    cast,
    is_dequantized,
    require_few_axes,
    viewed_as,
    where,
    widened,
)
from dynshape._plan.merging import SEGMENT, Place, start
from dynshape._plan.values import SizeTensor, blank
from dynshape._sizes import Size, at_bucket, at_least, minimum, position, product, select


def viewed(merge: MergeStep, x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` in another shape. A view of a view is one step."""
    memo = merge.graph.memo
    source = memo.get(("source", x.name), x)
    if source.shape == tuple(shape):
        return source
    if (key := ("view", source.name, *shape)) not in memo:
        memo[key] = viewed_as(merge.node, source, shape)
        memo["source", memo[key].name] = source
    return memo[key]


def swapped(
    merge: MergeStep, x: Tensor, outer: Size, a: Size, b: Size, shape: Sequence[Size]
) -> Tensor:
    """`x` read as [outer, a, b, rest], with `a` and `b` exchanged, in this shape."""
    if 0 in x.shape:
        raise Leak("one of its tensors is empty")
    if 1 not in (a, b):
        if (key := ("swap", x.name, outer, a, b)) not in merge.graph.memo:
            rest = product(x.shape) // (outer * a * b)
            blocks = viewed(merge, x, [outer, a, b, rest])
            merge.graph.memo[key] = merge.node.op("Transpose", blocks, perm=[0, 2, 1, 3])
        x = merge.graph.memo[key]
    return viewed(merge, x, shape)


def in_front(merge: MergeStep, x: Value, rank: int = 0) -> Tensor:
    """The front form of `x`, as if it had been broadcast to at least this rank."""
    own = merge.batching.allocated(x.layout, 1)
    count = 1 if x.is_shared else merge.batching.entries(x.layout)
    shape = [count, *[1] * (rank - x.rank), *own]
    return swapped(merge, x.tensor, 1, _before_rows(merge, x.layout, own), count, shape)


def put_back(merge: MergeStep, x: Tensor, layout: TensorLayout) -> Value:
    """The value whose front form is `x`. Axes of 1 in it stay so, to be broadcast to `layout`."""
    count, own = x.shape[0], list(x.shape[1:])
    if not layout.rows:
        return Value(layout, x, True) if count != 1 else Value(layout, viewed(merge, x, own))
    axis, entries = layout.rows.axis, merge.batching.entries(layout)
    own[axis] = merge.batching.allocated(layout, 1)[axis]
    x = expanded(merge, x, [entries, *own])
    shape = [size * entries if index == axis else size for index, size in enumerate(own)]
    return Value(layout, swapped(merge, x, 1, entries, _before_rows(merge, layout, own), shape))


def _before_rows(merge: MergeStep, layout: TensorLayout, own: Sequence[Size]) -> Size:
    if not layout.rows:
        return 1
    return product(own[: layout.rows.axis]) * (own[layout.rows.axis] // layout.rows.inner)


def expanded(merge: MergeStep, x: Tensor, shape: Sequence[Size]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    if (key := ("expand", x.name, *shape)) not in merge.graph.memo:
        merge.graph.memo[key] = merge.node.raw("Expand", shape, x, shape=list(shape))
    return merge.graph.memo[key]


def with_entries(merge: MergeStep, count: Size, fronts: Sequence[Tensor]) -> list[Tensor]:
    """Front forms for an operator that does not broadcast."""
    require_few_axes(merge.node, *fronts)
    return [expanded(merge, front, [count, *front.shape[1:]]) for front in fronts]


def aligned(merge: MergeStep, x: Value, layout: TensorLayout) -> Tensor:
    """`x`, ready to be broadcast to a result with this layout."""
    spreads = x.is_per_segment and bool(layout.packed_axes)
    if not (spreads or x.lifted):
        return x.tensor
    return put_back(merge, front_for(merge, x, layout), layout).tensor


def holding(layout: TensorLayout, x: Tensor) -> Value:
    """The value that an operator gives for operands that were `aligned` with this layout."""
    return Value(layout, x, lifted=x.rank > layout.rank)


def broadcast_to_result(merge: MergeStep, x: Value) -> list[Value] | Value:
    """`x`, repeated along its axes of size 1 until it has the shape of the step's result."""
    layout = merge.layout(x.layout)
    if merge.is_plain:
        return merge.unchanged(layout)
    source, count = aligned(merge, x, layout), merge.batching.entries(layout)
    lifted = source.rank > layout.rank
    target = [*[count] * lifted, *merge.batching.allocated(layout, count)]
    return Value(layout, expanded(merge, source, target), lifted)


def front_for(merge: MergeStep, x: Value, layout: TensorLayout) -> Tensor:
    """The front form of `x` for a result of this layout. A position gets its segment's entry."""
    front = in_front(merge, x, layout.rank)
    if not (x.is_per_segment and layout.packed_axes):
        return front
    packed = layout.packed_axes[0]
    index = merge.graph.per_position(SEGMENT * span(front, packed.axis), layout, packed)
    return picked(merge, front, packed.axis, index)


def span(front: Tensor, axis: int) -> Size:
    """The distance between two entries of a front form, in the indices that `picked` takes."""
    return product(front.shape[1 : axis + 2]) if front.shape[0] != 1 else 0


def picked(merge: MergeStep, front: Tensor, axis: int, index: Tensor) -> Tensor:
    """Gather along an axis of a front form, with other indices for each entry of the result.

    `index` is [entries, count]: the source's entry times its `span`, plus the position.
    """
    if (key := ("pick", front.name, front.shape, axis, index.name)) not in merge.graph.memo:
        sources, *own = front.shape
        (entries, count), before, after = index.shape, product(own[:axis]), own[axis + 1 :]
        if before != 1:
            steps = merge.node.builder.vector(position() * own[axis], axes_of([before, 1]), INT32)
            index = merge.node.op("Add", viewed(merge, index, [entries, 1, count]), steps)
        table = viewed(merge, front, [sources * before * own[axis], product(after)])
        taken = _rows_of(merge, table, index)
        merge.graph.memo[key] = viewed(merge, taken, [entries, *own[:axis], count, *after])
    return merge.graph.memo[key]


def _rows_of(merge: MergeStep, table: Tensor, index: Tensor) -> Tensor:
    """Gather rows. Strings are taken one by one, as onnxruntime copies only a row's first."""
    node, (count, width) = merge.node, table.shape
    if table.dtype != STRING or width == 1:
        return node.raw("Gather", [*index.shape, width], table, index, axis=0)
    firsts = node.op("Mul", viewed(merge, index, [*index.shape, 1]), width)
    each = node.op("Add", firsts, node.builder.vector(position(), axes_of([width]), INT32))
    return node.raw("Gather", each.shape, viewed(merge, table, [count * width]), each, axis=0)


def chosen(merge: MergeStep, condition: Tensor, x: Tensor, fill: Fill | Tensor) -> Tensor:
    """`x` where `condition` holds, else `fill`. Either may be the one that is broadcast."""
    rank = max(condition.rank, x.rank)
    shapes = ([*[1] * (rank - each.rank), *each.shape] for each in (x, condition))
    axes = tuple(Axis(b if a == 1 else a) for a, b in zip(*shapes, strict=True))
    return where(merge.node, condition, x.but(axes=axes), blank(x.dtype) if fill == 0 else fill)


def on_axis(merge: MergeStep, vectors: Tensor, axis: int, rank: int) -> Tensor:
    """[entries, length] as a front form of this rank."""
    entries, length = vectors.shape
    return viewed(merge, vectors, [entries, *[1] * axis, length, *[1] * (rank - axis - 1)])


def restarting_positions(merge: MergeStep, along: Axis) -> Value:
    """[1, length]: each position along an axis, counted from the start of its own request."""
    counting = SizeTensor("positions", INT32, (1, along.size), along=position())
    return merge.graph.sized(counting, [Axis(1), along])


def same_segment(merge: MergeStep, layout: TensorLayout, keys: Place) -> Tensor:
    """For two packed axes: where a real key and a query are of one segment. A front form."""
    if len(layout.packed_axes) != 2:
        raise Leak("it relates positions along more than two axes")
    queries = layout.packed_axes[layout.packed_axes.index(keys) - 1]
    a, b = (
        on_axis(merge, merge.graph.per_position(segment, layout, packed), packed.axis, layout.rank)
        for segment, packed in ((SEGMENT, queries), (_real_segment(keys), keys))
    )
    if (key := ("same segment", a.name, b.name)) not in merge.graph.memo:
        merge.graph.memo[key] = merge.node.op("Equal", a, b)
    return merge.graph.memo[key]


def _real_segment(packed: Place) -> Size:
    """The segment of a position, or -1 for what is left over at the end of a row."""
    return select(at_least(packed.size - 1, position()), SEGMENT, -1)


def confined(merge: MergeStep, x: Value, layout: TensorLayout, keys: Place, fill: Fill) -> Tensor:
    """`x`, aligned with `layout`, and `fill` wherever a query would see another segment's key."""
    same = put_back(merge, same_segment(merge, layout, keys), layout).tensor
    source = aligned(merge, x, layout)
    if (key := ("confined", same.name, source.name, repr(fill))) not in merge.graph.memo:
        merge.graph.memo[key] = chosen(merge, same, source, fill)
    return merge.graph.memo[key]


def membership(merge: MergeStep, packed: Place) -> Tensor:
    """[rows, segments, length]: whether a position of a row is real, and in that segment."""
    graph, rows, own = merge.graph, merge.batching.rows, Place(0, 1, packed.parts)
    if (key := ("membership", own)) not in graph.memo:
        owners = graph.per_position(
            _real_segment(own), TensorLayout(axes_of([own.size]), (own,)), own
        )
        segments = viewed(merge, graph.per_segment(SEGMENT), [rows, merge.batching.segments, 1])
        graph.memo[key] = merge.node.op("Equal", segments, on_axis(merge, owners, 1, 2))
    return graph.memo[key]


def unpacked(merge: MergeStep, x: Value, fill: Fill = 0, rank: int = 0) -> Tensor:
    """The front form with an entry for each segment: its positions, and then `fill`.

    This multiplies the size by the number of segments, so it is for steps that do little.
    """
    front = in_front(merge, x, rank)
    if not x.layout.packed_axes:
        return front
    packed, graph = _only_packed_axis(x.layout), merge.graph
    axis, room = packed.axis + front.rank - 1 - x.rank, at_bucket(packed.size)
    op, offsets = merge.node.op, merge.node.builder.vector(position(), axes_of([room]), INT32)
    real = op("Less", offsets, graph.per_segment(packed.size))
    first = SEGMENT // merge.batching.segments * span(front, axis) + minimum(
        start(packed.size), room - 1
    )
    index = op("Add", graph.per_segment(first), chosen(merge, real, offsets, 0))
    real = on_axis(merge, real, axis, front.rank - 1)
    return chosen(merge, real, picked(merge, front, axis, index), fill)


def repacked(merge: MergeStep, front: Tensor, layout: TensorLayout) -> Value:
    """The value that has this front form when it is unpacked."""
    if layout.packed_axes:
        packed = _only_packed_axis(layout)
        formula = SEGMENT * span(front, packed.axis) + position()
        front = picked(merge, front, packed.axis, merge.graph.per_position(formula, layout, packed))
    return put_back(merge, front, layout)


def _only_packed_axis(layout: TensorLayout) -> Place:
    packed = layout.packed_axis(layout.packed_axes[0].axis)
    if not packed or len(layout.packed_axes) > 1 or len(packed.parts) > 1:
        raise Leak("it works on whole segments along more than one axis")
    return packed


def watched(merge: MergeStep, y: Value) -> Value:
    """Add `y` to the NaN flag, which tells for each row whether a NaN may have crossed over.

    `y` was made with a weight of 0 or a mask of -inf, which do not stop a neighbour's NaN or
    infinity. It then holds a NaN, which a later step might hide.
    """
    given = [*filter(None, merge.step.claims.inputs)]
    is_finite = given and all(is_dequantized(merge.graph.makers, x) for x in given)
    if y.tensor.is_float and not is_finite:
        rows, own = merge.batching.rows, merge.batching.allocated(y.layout, 1)
        before = _before_rows(merge, y.layout, own)
        blocks = viewed(merge, y.tensor, [before, rows, product(y.tensor.shape) // (before * rows)])
        mean = merge.node.op("ReduceMean", widened(merge.node, blocks), axes=[0, 2], keepdims=0)
        merge.graph.nan_flags.append(cast(merge.node, mean, FLOAT32))
    return y
