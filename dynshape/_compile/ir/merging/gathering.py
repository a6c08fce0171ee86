"""Gathering in a merged graph. An index counts within its request, and never reaches another."""

from dataclasses import replace

from dynshape._compile.ir.facts import INT32, STRING, Leak, Tensor
from dynshape._compile.ir.merging.layouts import TensorLayout, Value
from dynshape._compile.ir.merging.moves import (
    in_front,
    picked,
    put_back,
    span,
    swapped,
    unpacked,
    viewed,
)
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.repairs import cast
from dynshape._plan.merging import SEGMENT, Place, start
from dynshape._sizes import Scalar, Size, at_bucket, at_least, is_padded, minimum, product, select


def gathered_per_request(
    merge: MergeStep, x: Value, indices: Value, axis: int, layout: TensorLayout
) -> Value:
    packed, shape = x.layout.packed_axis(axis), merge.batching.allocated(layout, 1)
    if (
        indices.is_per_segment or (packed and not indices.layout.packed_axes)
    ) and layout.packed_axes:
        raise Leak("it picks one position of each request, for all of its positions")
    if x.tensor.dtype == STRING and product(x.layout.shape[axis + 1 :]) != 1:
        raise Leak("onnxruntime's Gather copies only the first string of a row")
    if x.is_shared and not packed:
        own = in_front(merge, indices)
        sizes = [*x.tensor.shape[:axis], *own.shape, *x.tensor.shape[axis + 1 :]]
        y = merge.node.raw("Gather", sizes, x.tensor, own, axis=axis)
        y = swapped(merge, y, 1, product(sizes[:axis]), own.shape[0], [own.shape[0], *shape])
    elif indices.is_shared and not (packed or indices.layout.packed_axes):
        front = in_front(merge, x)
        y = merge.node.raw("Gather", [front.shape[0], *shape], front, indices.tensor, axis=axis + 1)
    elif indices.formula and is_padded(x.layout.shape[axis]):
        front = in_front(merge, x)
        y = picked(merge, front, axis, _from_sizes(merge, x, indices, axis, span(front, axis)))
    else:
        if packed and layout.packed_axes:
            raise Leak("the data decides which positions of a request it reads")
        front = unpacked(merge, x) if packed else in_front(merge, x)
        entry = SEGMENT if packed or x.is_per_segment else SEGMENT // merge.batching.segments
        y = picked(merge, front, axis, _from_data(merge, front, axis, indices, layout, entry))
    return put_back(merge, viewed(merge, y, [y.shape[0], *shape]), layout)


def _from_sizes(merge: MergeStep, x: Value, indices: Value, axis: int, apart: Size) -> Tensor:
    """Indices that follow from sizes. They are in range, so the host only shifts them."""
    formula, packed = indices.formula, x.layout.packed_axis(axis)
    assert formula
    if x.layout.packed_axes and not (packed or indices.layout.packed_axes):
        raise Leak("it picks one position of each request, for all of its positions")
    entry = SEGMENT // merge.batching.segments if x.layout.packed_axes else SEGMENT

    def shifted(index: Scalar) -> Size:
        assert not isinstance(index, float)
        return entry * apart + (_in_row(index, packed) if packed else index)

    along = None if formula.along is None else shifted(formula.along)
    moved = replace(
        formula, dtype=INT32, elements=tuple(map(shifted, formula.elements)), along=along
    )
    # The segment makes it differ between entries, even where one entry of `x` serves all.
    front = in_front(merge, merge.graph.sized(moved, indices.layout.axes))
    return viewed(merge, front, [front.shape[0], product(front.shape[1:])])


def _in_row(index: Size, packed: Place) -> Size:
    """Where the element at `index` of a lone request lies in its packed row."""
    result, offset = index, 0
    for part in packed.parts:
        result = select(at_least(index, offset), index + start(part), result)
        offset = offset + at_bucket(part)
    return minimum(result, offset - 1)


def _from_data(
    merge: MergeStep, front: Tensor, axis: int, indices: Value, layout: TensorLayout, entry: Size
) -> Tensor:
    """Indices from the data. One that is out of range fails the run, and reads no neighbour."""
    op, graph, size = merge.node.op, merge.graph, front.shape[axis + 1]
    own = in_front(merge, indices)
    own = viewed(merge, own, [own.shape[0], product(own.shape[1:])])
    own = op("Where", op("Less", own, 0), op("Add", own, size), own)
    valid = op("And", op("Greater", own, -1), op("Less", own, size))
    first = entry * span(front, axis)
    if not layout.packed_axes:
        offsets = graph.per_segment(first)
    elif indices.layout.packed_axes and indices.rank - (indices.layout.rows is not None) == 1:
        offsets = graph.per_position(first, indices.layout, indices.layout.packed_axes[0])
    else:
        raise Leak("each request looks up its own table along several axes")
    inside = op("Add", cast(merge.node, own, INT32), offsets)
    return op("Where", valid, inside, product(front.shape[: axis + 2]))
