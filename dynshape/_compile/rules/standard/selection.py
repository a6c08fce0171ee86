"""Operators that keep some of their elements. The data decides how many, so all get room."""

import numpy as np

from dynshape._compile.ir.arithmetic import plain_values
from dynshape._compile.ir.facts import (
    BOOL,
    INT32,
    INT64,
    MOST_KNOWN_ELEMENTS,
    Axis,
    Leak,
    Tensor,
    is_native,
)
from dynshape._compile.ir.measuring import measured
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import rule
from dynshape._compile.ir.repairs import cast, compact, digits, filled, viewed_as
from dynshape._compile.rules.standard.index import require_whole_rows
from dynshape._compile.rules.standard.reshape import merged
from dynshape._compile.rules.standard.slices import sliced
from dynshape._sizes import at_bucket, counted, minimum, position, product


@rule("NonZero", since=9)
def non_zero(node: Node, x: Tensor) -> Tensor:
    if not x.rank or not is_native(x.dtype):
        raise Leak("its rule covers only numbers along at least one axis")
    if (values := plain_values(x)) is not None and x.rank * values.size <= MOST_KNOWN_ELEMENTS:
        return node.constant(np.nonzero(values), INT64)
    if x.rank == 1 and x.uniform:  # How PyTorch once exported arange.
        y = node.builder.vector(position(), [Axis(1), x.axes[0].bare], INT64)
        return y.but(formula=position())
    chosen = _chosen(node, x)
    room = [Axis(at_bucket(product(x.shape)))]
    places = digits(position(), map(at_bucket, x.shape))
    tables = [node.builder.vector(place, room, INT32) for place in places] if x.rank > 1 else []
    rows = [node.raw("Gather", chosen.axes, table, chosen) for table in tables] or [chosen]
    rows = [viewed_as(node, row, [1, *row.axes]) for row in rows]
    return cast(node, node.op("Concat", *rows, axis=0), INT64)


@rule("Compress", since=9)
def compress(node: Node, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = node.op("Reshape", x, shape=[product(x.shape)]), 0
    require_whole_rows(x)
    (length,), size = condition.shape, x.shape[axis]
    node.require(minimum(length, size), ">=", 1)
    if (values := plain_values(condition)) is not None and node.decide(size, length):
        return node.op("Gather", x, node.constant(np.flatnonzero(values), INT64), axis=axis)
    chosen = _chosen(node, sliced(node, condition, 0, 0, minimum(length, size)))
    x = compact(node, x, [x.axis(axis)])
    y = node.raw("Gather", x.resized(axis, chosen.shape[0]), x, chosen, axis=axis)
    return y.but(span=x.span)


def _chosen(node: Node, x: Tensor) -> Tensor:
    """Where the real elements that are not 0 lie in the bucket of `x`, in order. The rest is 0."""
    if not node.builder.uses_upper_bounds:
        raise Leak("the size of its result depends on the data")
    room = at_bucket(product(x.shape))
    with node.repairing("allocate for every element, and count those that it keeps", *x.shape):
        flags = filled(node, cast(node, viewed_as(node, x, [merged(x.shape)]), BOOL), 0)
        flags = viewed_as(node, flags, [room])
        ranks = node.raw("CumSum", [room], cast(node, flags, INT32), axis=0)
        (count,) = measured(node, sliced(node, ranks, 0, room - 1, 1))
        # Each kept element goes to its rank, which starts at 1. The others go to 0.
        slots = node.raw("Where", [room], flags, ranks, node.constant([0], INT32))
        slots = viewed_as(node, cast(node, slots, INT64), [room, 1])
        empty = node.builder.vector(0, [Axis(room + 1)], INT32)
        places = node.builder.vector(position(), [Axis(room)], INT32)
        ordered = node.raw("ScatterND", [room + 1], empty, slots, places)
        size = counted(count, product(x.shape))
        return viewed_as(node, sliced(node, ordered, 0, 1, room), [size])
