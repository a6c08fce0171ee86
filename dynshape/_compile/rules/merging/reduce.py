"""Steps that combine the positions along an axis. Along a lane, each segment is taken alone."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dynshape._compile.ir.facts import DType, Fill, Leak, Tensor, highest, lowest
from dynshape._compile.ir.merging.frames import Frame, Place, Value
from dynshape._compile.ir.merging.moves import (
    aligned,
    chosen,
    confined,
    holding,
    in_front,
    membership,
    put_back,
    repacked,
    swapped,
    unpacked,
    viewed,
    watched,
)
from dynshape._compile.ir.merging.site import Site, merging_rule
from dynshape._sizes import at_bucket, call, product, typical


def lane_among(frame: Frame, axes: Sequence[int]) -> Place | None:
    lanes = [lane for axis in axes if (lane := frame.lane(axis))]
    if len(lanes) > 1:
        raise Leak("it combines the positions along two packed dims")
    return next(iter(lanes), None)


def across(
    site: Site, x: Value, over: Sequence[int], fill: Fill, /, **parameters: Any
) -> list[Value]:
    """The operator along these axes, where it ignores `fill`. `parameters` are for a front form."""
    lane, source = lane_among(x.frame, over), x.frame.without(over)
    frames = [site.frame(source, output=index) for index in range(len(site.results))]
    if not lane and site.is_plain:
        return site.unchanged(*frames)
    if lane and not source.lanes:
        results = site.node.ops(site.step.op, len(frames), unpacked(site, x, fill), **parameters)
        return [repacked(site, y, frame) for y, frame in zip(results, frames, strict=True)]
    if lane:
        x = holding(x.frame, confined(site, x, x.frame, lane, fill))
    results = site.node.ops(site.step.op, len(frames), in_front(site, x), **parameters)
    return [put_back(site, y, frame) for y, frame in zip(results, frames, strict=True)]


def _require_own_positions(x: Value, axis: int) -> None:
    """A mask confines a search to a segment, but what it finds is then a position in the row."""
    if x.frame.lane(axis) and len(x.frame.lanes) > 1:
        raise Leak("it gives a position along one of two packed axes")


def reduction(*ops: str, fill: Callable[[DType], float]) -> None:
    @merging_rule(*ops)
    def apply(
        site: Site,
        x: Value,
        *,
        axes: list[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> list[Value]:
        over = [] if axes is None else [x.axis(axis) for axis in np.ravel(axes)]
        if not over and noop_with_empty_axes:
            return site.unchanged()
        if not x.rank and x.lifted:  # With no axis to name, it would reduce over the requests.
            column = viewed(site, x.tensor, [*x.tensor.shape, 1])
            return [Value(x.frame, site.node.op(site.step.op, column, axes=[1], keepdims=0), True)]
        over = over or list(range(x.rank))
        lane = lane_among(x.frame, over)
        summing = site.step.op in ("ReduceSum", "ReduceMean") and x.tensor.is_float
        if lane and summing and len(x.frame.lanes) == 1:
            return [_pooled(site, x, lane, over, keepdims)]
        shifted = [axis + 1 for axis in over]
        return across(site, x, over, fill(x.tensor.dtype), axes=shifted, keepdims=keepdims)


reduction("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", fill=lambda _: 0)
reduction("ReduceSumSquare", "ReduceLogSum", fill=lambda _: 0)
reduction("ReduceProd", fill=lambda _: 1)
reduction("ReduceMax", "ReduceLogSumExp", fill=lowest)
reduction("ReduceMin", fill=highest)


def _pooled(site: Site, x: Value, lane: Place, over: Sequence[int], keepdims: int) -> Value:
    """The sums of all segments are one small matrix product."""
    op, front, room = site.node.op, in_front(site, x), at_bucket(lane.size)
    rows, seats, own = site.scheme.rows, site.scheme.seats, list(front.shape[1:])
    before, after = product(own[: lane.axis]), product(own[lane.axis + 1 :])
    # A provider that needs a mean could not hold the sum.
    weight = site.node.constant(
        [call("divide", 1, room) if "Mean" in site.step.op else 1], front.dtype
    )
    weights = viewed(site, chosen(site, membership(site, lane), weight, 0), [rows, 1, seats, room])
    y = op("MatMul", weights, viewed(site, front, [front.shape[0], before, room, after]))
    own[lane.axis] = 1
    y = swapped(site, y, rows, before, seats, [rows * seats, *own])
    frame = site.frame(x.frame.without(over))
    if len(over) > 1:
        y = op(site.step.op, y, axes=[axis + 1 for axis in over], keepdims=1)
    y = viewed(site, y, [rows * seats, *site.scheme.allocated(frame, 1)])
    return watched(site, put_back(site, y, frame))


@merging_rule("GlobalAveragePool", "GlobalMaxPool")
def global_pool(site: Site, x: Value) -> list[Value] | Value:
    over = range(2, x.rank)
    if not lane_among(x.frame, over):
        return site.unchanged()
    op, fill = ("ReduceMax", -math.inf) if "Max" in site.step.op else ("ReduceMean", 0)
    y = site.node.op(op, unpacked(site, x, fill), axes=[axis + 1 for axis in over], keepdims=1)
    return repacked(site, y, site.frame(x.frame.without(over)))


@merging_rule("ArgMax", "ArgMin")
def extreme_index(
    site: Site, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> list[Value]:
    axis, fill = x.axis(axis), (lowest if site.step.op == "ArgMax" else highest)(x.tensor.dtype)
    _require_own_positions(x, axis)
    form = {"select_last_index": 1} if select_last_index else {}
    return across(site, x, [axis], fill, axis=axis + 1, keepdims=keepdims, **form)


@merging_rule("TopK")
def top_k(
    site: Site, x: Value, *, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    axis, fill = x.axis(axis), (lowest if largest else highest)(x.tensor.dtype)
    _require_own_positions(x, axis)
    form = {} if largest and sorted else {"largest": largest, "sorted": sorted}
    return across(site, x, [axis], fill, k=k, axis=axis + 1, **form)


@merging_rule("CumSum", "CumProd")
def cumulative(
    site: Site, x: Value, *, axis: Any, exclusive: int = 0, reverse: int = 0
) -> list[Value]:
    index, fill = x.axis(np.ravel(axis)[0]), int(site.step.op == "CumProd")
    return across(site, x, [index], fill, axis=index + 1, exclusive=exclusive, reverse=reverse)


@merging_rule("LpNormalization")
def lp_norm(site: Site, x: Value, *, axis: int = -1, p: int = 2) -> list[Value]:
    return across(site, x, [x.axis(axis)], 0, axis=x.axis(axis) + 1, p=p)


@merging_rule("LayerNormalization", "RMSNormalization")
def layer_norm(site: Site, x: Value, *weights: Value, axis: int = -1) -> list[Value]:
    """One that spans a padded axis was taken apart by its repair."""
    if site.is_plain:
        return site.unchanged()
    if axis >= 0 or not all(each.is_shared for each in weights):
        raise Leak("it has no form that takes other sizes for each request")
    frames = [site.frame(output=index) for index in range(len(site.results))]
    return site.again([each.tensor for each in (x, *weights)], frames, x.lifted)


@merging_rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(site: Site, x: Value, *, axis: int | None = None) -> list[Value]:
    flattens = site.node.opset < 13
    first = x.axis((1 if flattens else -1) if axis is None else axis)
    over = range(first, x.rank if flattens else first + 1)
    keys = lane_among(x.frame, over)
    if site.step.op == "Hardmax" and keys:
        _require_own_positions(x, keys.axis)
    if site.step.op != "Softmax" or not keys or not (scores := _through_mask(site, x, keys)):
        return across(site, x, over, -math.inf, axis=first + 1)
    (y,) = site.again([scores], [x.frame])
    readers = site.draft.readers.get(site.step.outputs[0], ())
    weighs = any(each.op == "MatMul" and each.inputs[0] == y.tensor.name for each in readers)
    if not (weighs and keys.axis == x.rank - 1):  # That product is watched, and shows a NaN too.
        # One weight of a query is NaN only if all are.
        bounds = {"starts": [0], "ends": [1], "axes": [keys.axis]}
        watched(
            site, Value(x.frame.without([keys.axis]), site.node.op("Slice", y.tensor, **bounds))
        )
    return [y]


def _through_mask(site: Site, x: Value, keys: Place) -> Tensor | None:
    """Scores plus a mask: confine the mask, which every layer shares. A Where costs far more.

    Without an infinity no mask can outweigh the scores of a neighbour.
    """
    maker = site.draft.makers.get(site.step.inputs[0])
    if len(x.frame.lanes) < 2 or site.node.builder.target.saturates:
        return None
    if not maker or (maker.domain, maker.op) != ("", "Add"):
        return None
    terms = [site.draft.values[name] for name in maker.inputs]
    scores, mask = sorted(terms, key=lambda each: -typical(product(each.frame.shape))[0])
    hidden = confined(site, mask, x.frame, keys, -math.inf)
    y = site.node.op("Add", aligned(site, scores, x.frame), hidden)
    return y if y.rank == x.rank else None
