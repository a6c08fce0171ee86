"""Gathering in a merged graph. An index counts within its request, and never reaches another."""

from dataclasses import replace

from dynshape._compile.ir.facts import INT32, STRING, Leak, Tensor
from dynshape._compile.ir.merging.frames import Frame, Place, Value
from dynshape._compile.ir.merging.moves import (
    in_front,
    picked,
    put_back,
    span,
    swapped,
    unpacked,
    viewed,
)
from dynshape._compile.ir.merging.site import Site
from dynshape._compile.ir.repairs import cast
from dynshape._plan.merging import SEAT, start
from dynshape._sizes import (
    Scalar,
    Size,
    at_bucket,
    at_least,
    is_padded,
    minimum,
    product,
    select,
)


def gathered_per_request(site: Site, x: Value, indices: Value, axis: int, frame: Frame) -> Value:
    lane, shape = x.frame.lane(axis), site.scheme.allocated(frame, 1)
    if (indices.is_seated or (lane and not indices.frame.lanes)) and frame.lanes:
        raise Leak("it picks one position of each request, for all of its positions")
    if x.tensor.dtype == STRING and product(x.frame.shape[axis + 1 :]) != 1:
        raise Leak("onnxruntime's Gather copies only the first string of a row")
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
