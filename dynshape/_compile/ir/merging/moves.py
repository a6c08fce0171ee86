"""The moves that merging rules are made of.

Most go through the *front form* of a value: a first axis with its entries, or of 1 if it is shared,
and then the shape that it has for a batch of one.
"""

from collections.abc import Sequence

from dynshape._compile.ir.facts import (
    FLOAT32,
    INT32,
    STRING,
    Axis,
    Fill,
    Leak,
    Tensor,
    axes_of,
    blank,
)
from dynshape._compile.ir.merging.frames import Frame, Place, Value
from dynshape._compile.ir.merging.site import Site
from dynshape._compile.ir.program import SizeTensor
from dynshape._compile.ir.repairs import cast, is_dequantized, viewed_as, where, widened
from dynshape._plan.merging import SEAT, start
from dynshape._sizes import Size, at_bucket, at_least, minimum, position, product, select


def viewed(site: Site, x: Tensor, shape: Sequence[Size]) -> Tensor:
    """`x` in another shape. A view of a view is one step."""
    memo = site.draft.memo
    source = memo.get(("source", x.name), x)
    if source.shape == tuple(shape):
        return source
    if (key := ("view", source.name, *shape)) not in memo:
        memo[key] = viewed_as(site.node, source, shape)
        memo["source", memo[key].name] = source
    return memo[key]


def swapped(site: Site, x: Tensor, outer: Size, a: Size, b: Size, shape: Sequence[Size]) -> Tensor:
    """`x` read as [outer, a, b, rest], with `a` and `b` exchanged, in this shape."""
    if 0 in x.shape:
        raise Leak("one of its tensors is empty")
    if 1 not in (a, b):
        if (key := ("swap", x.name, outer, a, b)) not in site.draft.memo:
            rest = product(x.shape) // (outer * a * b)
            blocks = viewed(site, x, [outer, a, b, rest])
            site.draft.memo[key] = site.node.op("Transpose", blocks, perm=[0, 2, 1, 3])
        x = site.draft.memo[key]
    return viewed(site, x, shape)


def in_front(site: Site, x: Value, rank: int = 0) -> Tensor:
    """The front form of `x`, as if it had been broadcast to at least this rank."""
    own = site.scheme.allocated(x.frame, 1)
    count = 1 if x.is_shared else site.scheme.entries(x.frame)
    shape = [count, *[1] * (rank - x.rank), *own]
    return swapped(site, x.tensor, 1, _before_rows(site, x.frame, own), count, shape)


def put_back(site: Site, x: Tensor, frame: Frame) -> Value:
    """The value whose front form is `x`. Axes of 1 in it stay so, to be broadcast to `frame`."""
    count, own = x.shape[0], list(x.shape[1:])
    if not frame.rows:
        return Value(frame, x, True) if count != 1 else Value(frame, viewed(site, x, own))
    axis, entries = frame.rows.axis, site.scheme.entries(frame)
    own[axis] = site.scheme.allocated(frame, 1)[axis]
    x = expanded(site, x, [entries, *own])
    shape = [size * entries if index == axis else size for index, size in enumerate(own)]
    return Value(frame, swapped(site, x, 1, entries, _before_rows(site, frame, own), shape))


def _before_rows(site: Site, frame: Frame, own: Sequence[Size]) -> Size:
    if not frame.rows:
        return 1
    return product(own[: frame.rows.axis]) * (own[frame.rows.axis] // frame.rows.inner)


def expanded(site: Site, x: Tensor, shape: Sequence[Size]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    if (key := ("expand", x.name, *shape)) not in site.draft.memo:
        site.draft.memo[key] = site.node.raw("Expand", shape, x, shape=list(shape))
    return site.draft.memo[key]


def with_entries(site: Site, count: Size, fronts: Sequence[Tensor]) -> list[Tensor]:
    """Front forms for an operator that does not broadcast."""
    return [expanded(site, front, [count, *front.shape[1:]]) for front in fronts]


def aligned(site: Site, x: Value, frame: Frame) -> Tensor:
    """`x`, ready to be broadcast to a result with this frame."""
    spreads = x.is_seated and bool(frame.lanes)
    if not (spreads or x.lifted):
        return x.tensor
    return put_back(site, front_for(site, x, frame), frame).tensor


def holding(frame: Frame, x: Tensor) -> Value:
    """The value that an operator gives for operands that were `aligned` with this frame."""
    return Value(frame, x, lifted=x.rank > frame.rank)


def broadcast_to_result(site: Site, x: Value) -> list[Value] | Value:
    """`x`, repeated along its axes of size 1 until it has the shape of the step's result."""
    frame = site.frame(x.frame)
    if site.is_plain:
        return site.unchanged(frame)
    source, count = aligned(site, x, frame), site.scheme.entries(frame)
    lifted = source.rank > frame.rank
    target = [*[count] * lifted, *site.scheme.allocated(frame, count)]
    return Value(frame, expanded(site, source, target), lifted)


def front_for(site: Site, x: Value, frame: Frame) -> Tensor:
    """The front form of `x` for a result with this frame: each position gets its seat's entry."""
    front = in_front(site, x, frame.rank)
    if not (x.is_seated and frame.lanes):
        return front
    lane = frame.lanes[0]
    index = site.draft.per_position(SEAT * span(front, lane.axis), frame, lane)
    return picked(site, front, lane.axis, index)


def span(front: Tensor, axis: int) -> Size:
    """How far apart `picked` takes the entries of a front form to be."""
    return product(front.shape[1 : axis + 2]) if front.shape[0] != 1 else 0


def picked(site: Site, front: Tensor, axis: int, index: Tensor) -> Tensor:
    """Gather along an axis of a front form, with other indices for each entry of the result.

    `index` is [entries, count]: the source's entry times its `span`, plus the position.
    """
    if (key := ("pick", front.name, front.shape, axis, index.name)) not in site.draft.memo:
        sources, *own = front.shape
        (entries, count), before, after = index.shape, product(own[:axis]), own[axis + 1 :]
        if before != 1:
            steps = site.node.builder.vector(position() * own[axis], axes_of([before, 1]), INT32)
            index = site.node.op("Add", viewed(site, index, [entries, 1, count]), steps)
        table = viewed(site, front, [sources * before * own[axis], product(after)])
        taken = _rows_of(site, table, index)
        site.draft.memo[key] = viewed(site, taken, [entries, *own[:axis], count, *after])
    return site.draft.memo[key]


def _rows_of(site: Site, table: Tensor, index: Tensor) -> Tensor:
    """Of a row of strings, onnxruntime's Gather copies only the first, so each is taken alone."""
    node, (count, width) = site.node, table.shape
    if table.dtype != STRING or width == 1:
        return node.raw("Gather", [*index.shape, width], table, index, axis=0)
    firsts = node.op("Mul", viewed(site, index, [*index.shape, 1]), width)
    each = node.op("Add", firsts, node.builder.vector(position(), axes_of([width]), INT32))
    return node.raw("Gather", each.shape, viewed(site, table, [count * width]), each, axis=0)


def chosen(site: Site, condition: Tensor, x: Tensor, fill: Fill | Tensor) -> Tensor:
    """`x` where `condition` holds, else `fill`. Either may be the one that is broadcast."""
    rank = max(condition.rank, x.rank)
    shapes = ([*[1] * (rank - each.rank), *each.shape] for each in (x, condition))
    axes = tuple(Axis(b if a == 1 else a) for a, b in zip(*shapes, strict=True))
    return where(site.node, condition, x.but(axes=axes), blank(x.dtype) if fill == 0 else fill)


def on_axis(site: Site, vectors: Tensor, axis: int, rank: int) -> Tensor:
    """[entries, length] as a front form of this rank."""
    entries, length = vectors.shape
    return viewed(site, vectors, [entries, *[1] * axis, length, *[1] * (rank - axis - 1)])


def restarting_positions(site: Site, along: Axis) -> Value:
    """[1, length]: each position along an axis, counted from the start of its own request."""
    counting = SizeTensor("positions", INT32, (1, along.size), along=position())
    return site.draft.sized(counting, [Axis(1), along])


def same_segment(site: Site, frame: Frame, keys: Place) -> Tensor:
    """For a frame with two lanes: where a real key and a query are of one segment. A front form."""
    if len(frame.lanes) != 2:
        raise Leak("it relates positions along more than two axes")
    queries = frame.lanes[frame.lanes.index(keys) - 1]
    a, b = (
        on_axis(site, site.draft.per_position(seat, frame, lane), lane.axis, frame.rank)
        for seat, lane in ((SEAT, queries), (_real_seat(keys), keys))
    )
    if (key := ("same segment", a.name, b.name)) not in site.draft.memo:
        site.draft.memo[key] = site.node.op("Equal", a, b)
    return site.draft.memo[key]


def _real_seat(lane: Place) -> Size:
    """The seat of a position, or -1 for what is left over at the end of a row."""
    return select(at_least(lane.size - 1, position()), SEAT, -1)


def confined(site: Site, x: Value, frame: Frame, keys: Place, fill: Fill) -> Tensor:
    """`x`, aligned with `frame`, and `fill` wherever a query would see another segment's key."""
    same = put_back(site, same_segment(site, frame, keys), frame).tensor
    source = aligned(site, x, frame)
    if (key := ("confined", same.name, source.name, repr(fill))) not in site.draft.memo:
        site.draft.memo[key] = chosen(site, same, source, fill)
    return site.draft.memo[key]


def membership(site: Site, lane: Place) -> Tensor:
    """[rows, seats, length]: whether a position of a row is real, and that seat's own."""
    draft, rows, own = site.draft, site.scheme.rows, Place(0, 1, lane.parts)
    if (key := ("membership", own)) not in draft.memo:
        owners = draft.per_position(_real_seat(own), Frame(axes_of([own.size]), (own,)), own)
        seats = viewed(site, draft.per_seat(SEAT), [rows, site.scheme.seats, 1])
        draft.memo[key] = site.node.op("Equal", seats, on_axis(site, owners, 1, 2))
    return draft.memo[key]


def unpacked(site: Site, x: Value, fill: Fill = 0, rank: int = 0) -> Tensor:
    """The front form with an entry for each seat: its segment, and then `fill`.

    This multiplies the size by the number of seats, so it is for steps that do little.
    """
    front = in_front(site, x, rank)
    if not x.frame.lanes:
        return front
    lane, draft = _only_lane(x.frame), site.draft
    axis, room = lane.axis + front.rank - 1 - x.rank, at_bucket(lane.size)
    op, offsets = site.node.op, site.node.builder.vector(position(), axes_of([room]), INT32)
    real = op("Less", offsets, draft.per_seat(lane.size))
    first = SEAT // site.scheme.seats * span(front, axis) + minimum(start(lane.size), room - 1)
    index = op("Add", draft.per_seat(first), chosen(site, real, offsets, 0))
    real = on_axis(site, real, axis, front.rank - 1)
    return chosen(site, real, picked(site, front, axis, index), fill)


def repacked(site: Site, front: Tensor, frame: Frame) -> Value:
    """The value that has this front form when it is unpacked."""
    if frame.lanes:
        lane = _only_lane(frame)
        formula = SEAT * span(front, lane.axis) + position()
        front = picked(site, front, lane.axis, site.draft.per_position(formula, frame, lane))
    return put_back(site, front, frame)


def _only_lane(frame: Frame) -> Place:
    lane = frame.lane(frame.lanes[0].axis)
    if not lane or len(frame.lanes) > 1 or len(lane.parts) > 1:
        raise Leak("it works on whole segments along more than one axis")
    return lane


def watched(site: Site, y: Value) -> Value:
    """`y` comes of a weight of 0 or a mask of -inf, which NaN and infinity defeat.

    It then holds a NaN, which a later step might hide. So the graph reports that for each row.
    """
    given = [*filter(None, site.step.claims.inputs)]
    is_finite = given and all(is_dequantized(site.draft.makers, x) for x in given)
    if y.tensor.is_float and not is_finite:
        rows, own = site.scheme.rows, site.scheme.allocated(y.frame, 1)
        before = _before_rows(site, y.frame, own)
        blocks = viewed(site, y.tensor, [before, rows, product(y.tensor.shape) // (before * rows)])
        mean = site.node.op("ReduceMean", widened(site.node, blocks), axes=[0, 2], keepdims=0)
        site.draft.alarms.append(cast(site.node, mean, FLOAT32))
    return y
