"""Gathers and slices. An index counts within its own request, and never reaches another."""

from dataclasses import replace

from dynshape._compile.ir.facts import INT32, Axis, Leak, Tensor
from dynshape._compile.ir.merging.frames import Frame, Place, Value
from dynshape._compile.ir.merging.moves import (
    in_front,
    picked,
    put_back,
    repacked,
    span,
    swapped,
    unpacked,
    viewed,
    with_entries,
)
from dynshape._compile.ir.merging.site import Site, merging_rule
from dynshape._compile.ir.merging.supplies import SEAT, start
from dynshape._compile.ir.program import SizeTensor
from dynshape._compile.ir.repairs import cast
from dynshape._sizes import (
    Scalar,
    Size,
    at_bucket,
    at_least,
    is_padded,
    minimum,
    position,
    product,
    select,
)


@merging_rule("Gather")
def gather(site: Site, x: Value, indices: Value, *, axis: int = 0) -> list[Value] | Value:
    axis = x.axis(axis)
    frame = site.frame(x.frame.without([axis]), indices.frame)
    if site.is_plain and not x.frame.on(axis):
        return site.unchanged(frame)
    return _gathered(site, x, indices, axis, frame)


def _gathered(site: Site, x: Value, indices: Value, axis: int, frame: Frame) -> Value:
    lane, shape = x.frame.lane(axis), site.scheme.allocated(frame, 1)
    if (indices.is_seated or (lane and not indices.frame.lanes)) and frame.lanes:
        raise Leak("it picks one position of each request, for all of its positions")
    if x.is_shared and not lane:
        own = in_front(site, indices)
        sizes = [*x.tensor.shape[:axis], *own.shape, *x.tensor.shape[axis + 1 :]]
        y = site.node.raw("Gather", sizes, x.tensor, own, axis=axis)
        y = swapped(site, y, 1, product(sizes[:axis]), own.shape[0], [own.shape[0], *shape])
    elif indices.is_shared and not (lane or indices.frame.lanes):
        front = in_front(site, x)
        y = site.node.raw("Gather", [front.shape[0], *shape], front, indices.tensor, axis=axis + 1)
    elif indices.formula and is_padded(x.frame.shape[axis]):
        front = in_front(site, x)
        y = picked(site, front, axis, _from_sizes(site, x, indices, axis, span(front, axis)))
    else:
        if lane and frame.lanes:
            raise Leak("the data decides which positions of a request it reads")
        front = unpacked(site, x) if lane else in_front(site, x)
        entry = SEAT if lane or x.is_seated else SEAT // site.scheme.seats
        y = picked(site, front, axis, _from_data(site, front, axis, indices, frame, entry))
    return put_back(site, viewed(site, y, [y.shape[0], *shape]), frame)


def _from_sizes(site: Site, x: Value, indices: Value, axis: int, apart: Size) -> Tensor:
    """Indices into a padded axis that follow from sizes are in range. The host shifts them."""
    formula, lane = indices.formula, x.frame.lane(axis)
    assert formula
    if x.frame.lanes and not (lane or indices.frame.lanes):
        raise Leak("it picks one position of each request, for all of its positions")
    entry = SEAT // site.scheme.seats if x.frame.lanes else SEAT

    def shifted(index: Scalar) -> Size:
        assert not isinstance(index, float)
        return entry * apart + (_in_lane(index, lane) if lane else index)

    along = None if formula.along is None else shifted(formula.along)
    moved = replace(
        formula, dtype=INT32, elements=tuple(map(shifted, formula.elements)), along=along
    )
    # The seat makes it differ between entries, even where one entry of `x` serves all.
    front = in_front(site, site.draft.sized(moved, indices.frame.axes))
    return viewed(site, front, [front.shape[0], product(front.shape[1:])])


def _in_lane(index: Size, lane: Place) -> Size:
    """Where a row holds what a request that is alone holds at `index`."""
    result, offset = index, 0
    for part in lane.parts:
        result = select(at_least(index, offset), index + start(part), result)
        offset = offset + at_bucket(part)
    return minimum(result, offset - 1)


def _from_data(
    site: Site, front: Tensor, axis: int, indices: Value, frame: Frame, entry: Size
) -> Tensor:
    """An index that is out of range stays so, and fails the run, rather than reach a neighbour."""
    op, draft, size = site.node.op, site.draft, front.shape[axis + 1]
    own = in_front(site, indices)
    own = viewed(site, own, [own.shape[0], product(own.shape[1:])])
    own = op("Where", op("Less", own, 0), op("Add", own, size), own)
    valid = op("And", op("Greater", own, -1), op("Less", own, size))
    first = entry * span(front, axis)
    if not frame.lanes:
        offsets = draft.per_seat(first)
    elif indices.frame.lanes and indices.rank - (indices.frame.rows is not None) == 1:
        offsets = draft.per_position(first, indices.frame, indices.frame.lanes[0])
    else:
        raise Leak("each request looks up its own table along several axes")
    inside = op("Add", cast(site.node, own, INT32), offsets)
    return op("Where", valid, inside, product(front.shape[: axis + 2]))


@merging_rule("Slice")
def slice_of(
    site: Site,
    x: Value,
    *,
    starts: list[Size],
    ends: list[Size],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> list[Value] | Value:
    cut = [x.axis(axis) for axis in axes or range(len(starts))]
    frame = site.frame(x.frame.without(cut))
    if not any(each.on(axis) for each in (x.frame, frame) for axis in cut):
        if site.is_plain:
            return site.unchanged(frame)
        bounds = {
            "starts": starts,
            "ends": ends,
            "axes": [axis + 1 for axis in cut],
            "steps": steps,
        }
        front = in_front(site, x)
        shape = [front.shape[0], *site.scheme.allocated(frame, 1)]
        return put_back(site, site.node.raw("Slice", shape, front, **bounds), frame)
    if len(cut) > 1 or at_least(starts[0], 0) != 1:
        raise Leak("it is not in the form that its repair gives it")
    count, along = frame.shape[cut[0]], starts[0] + (steps or [1])[0] * position()
    indices = site.draft.sized(SizeTensor("slice", INT32, (count,), along=along), [Axis(count)])
    return _gathered(site, x, indices, cut[0], frame)


@merging_rule("GatherElements")
def gather_elements(site: Site, x: Value, indices: Value, *, axis: int = 0) -> list[Value] | Value:
    axis, frame = x.axis(axis), indices.frame
    lane = x.frame.lane(axis)
    if x.frame.without([axis]).lanes != frame.without([axis]).lanes:
        raise Leak("it reads other positions than its indices have")
    apart = bool(lane or (x.is_seated and frame.lanes))
    if site.is_plain and not apart:
        return site.unchanged(frame)
    fronts = [unpacked(site, each) if apart else in_front(site, each) for each in (x, indices)]
    count = site.scheme.entries(Frame(()) if apart else frame)
    y = site.node.op("GatherElements", *with_entries(site, count, fronts), axis=axis + 1)
    return repacked(site, y, frame) if apart else put_back(site, y, frame)


@merging_rule("ScatterElements")
def scatter_elements(
    site: Site, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> list[Value] | Value:
    axis, operands = x.axis(axis), (x, indices, updates)
    if any(each.frame.on(axis) or each.frame.lanes != x.frame.lanes for each in operands):
        raise Leak("it moves elements between the positions of a request")
    if site.is_plain:
        return site.unchanged(x.frame)
    count = site.scheme.entries(x.frame)
    fronts = with_entries(site, count, [in_front(site, each) for each in operands])
    form = {} if reduction == "none" else {"reduction": reduction}
    return put_back(site, site.node.op("ScatterElements", *fronts, axis=axis + 1, **form), x.frame)
