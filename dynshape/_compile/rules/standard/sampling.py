"""Operators that sample an image at the places that a tensor gives.

Those places are relative to the real image, or treat its border apart. Rescaling them to the bucket
would round them more coarsely the larger it is. So where the image is padded, the graph finds the
pixels with onnxruntime's own arithmetic, and gathers them.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import INT32, Axis, Leak, Tensor, finite
from dynshape._compile.ir.measuring import check_below
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import rule
from dynshape._compile.ir.repairs import cast, filled, viewed_as, widened
from dynshape._compile.rules.standard.index import table_rows
from dynshape._compile.rules.standard.reshape import merged
from dynshape._compile.rules.standard.slices import sliced
from dynshape._sizes import Size, at_bucket, call, is_padded, maximum, position, product

_KEYS = -0.75  # The parameter of the cubic kernel.
_FARTHEST = 2.0**62  # onnxruntime takes the start of the image for a place beyond it, or for NaN.
_FARTHEST_EXACT = 2.0**22  # From twice this on, a single cannot hold the border between pixels.
_WHOLE_IN_HALF = 2048  # A half holds every whole number up to here.


@dataclass(frozen=True)
class Tap:
    """A place along one axis of the image for each sample, and its weight. None stands for 1."""

    place: Tensor
    weight: Tensor | None = None
    inside: Tensor | None = None  # Where this is false, the pixel counts as 0.


def _sampled(
    node: Node, x: Tensor, images: Tensor, taps: Sequence[Sequence[Tap]], combine: str
) -> Tensor:
    """The weighted pixels at each combination of one tap for each axis, combined.

    `images` and the taps broadcast to [samples, ...]. The result is [samples, channels, ...].
    """
    channels, space = x.axes[1].bare, x.shape[2:]
    pixels = node.op("Transpose", x, perm=[0, *range(2, x.rank), 1])
    rows = at_bucket(x.shape[0] * product(space))
    # A last row of zeros, since a weight of 0 would turn an infinity into NaN.
    table = viewed_as(node, pixels, [rows, channels])
    table = node.raw("Pad", [rows + 1, channels], table, pads=[0, 0, 1, 0])
    parts = []
    for chosen in itertools.product(*taps):
        row = images
        for tap, size in zip(chosen, space, strict=True):
            row = node.op("Add", node.op("Mul", row, at_bucket(size)), tap.place)
        if inside := [tap.inside for tap in chosen if tap.inside]:
            row = node.op("Where", reduce(partial(node.op, "And"), inside), row, rows)
        part = node.raw("Gather", [*row.axes, channels], table, row)
        if weights := [tap.weight for tap in chosen if tap.weight]:
            weight = reduce(partial(node.op, "Mul"), weights)
            part = node.op("Mul", part, node.op("Unsqueeze", weight, axes=[weight.rank]))
        parts.append(part)
    y = reduce(partial(node.op, combine), parts)
    return node.op("Transpose", y, perm=[0, y.rank - 1, *range(1, y.rank - 1)])


def _clamped(node: Node, place: Tensor, size: Size) -> Tensor:
    """`place` within an axis. NaN becomes 0, so that it cannot fail as an index."""
    return node.op("Min", node.op("Where", node.op("Less", 0, place), place, 0), size - 1)


def _column(node: Node, x: Tensor, index: int) -> Tensor:
    return sliced(node, x, x.rank - 1, index, 1)


@rule("GridSample")
def grid_sample(
    node: Node,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    space = x.shape[2:]
    batch = node.equal(x.shape[0], grid.shape[0])
    node.equal(grid.shape[-1], len(space))
    node.across(x, range(2, x.rank))
    node.across(grid, [-1])
    if not any(map(is_padded, space)):
        return node.emit([batch, x.shape[1], *grid.shape[1:-1]], x, filled(node, grid, 0))
    if not x.is_float or ("cubic" in mode and len(space) != 2):
        raise Leak("its grid is relative to the real size", *space)
    with node.repairing("sample the real image by index", *space):
        image, grid, taps = widened(node, x), widened(node, grid), []
        for axis, size in enumerate(space, 1):
            unit = node.op("Squeeze", _column(node, grid, len(space) - axis), axes=[grid.rank - 1])
            taps.append(_grid_taps(node, unit, size, mode, padding_mode, align_corners))
        rows = [Axis(batch), *[Axis(1)] * len(space)]
        images = node.builder.vector(position(), rows, INT32, shown=False)
        return cast(node, _sampled(node, image, images, taps, "Add"), x.dtype)


def _grid_taps(
    node: Node, unit: Tensor, size: Size, mode: str, padding: str, aligned: int
) -> list[Tap]:
    """The taps along one axis, for coordinates from -1 to 1."""
    span, reflects = size - aligned, padding == "reflection"
    place = node.op("Mul", node.op("Add", unit, 1), span)
    place = node.op("Mul", place if aligned else node.op("Sub", place, 1), 0.5)
    sane = node.op("Less", node.op("Abs", place), _FARTHEST)
    start, place = None, node.op("Where", sane, place, 0 if aligned else -0.5)
    is_near = unit.span and max(map(abs, unit.span)) <= 2
    if (reflects or ("cubic" in mode and padding == "border")) and not is_near:
        # So far out, the kernel's answer is made of its own rounding.
        check_below(node, place, _FARTHEST_EXACT)
    if node.builder.target.saturates:
        node.require(size * (1 + reflects), "<=", _WHOLE_IN_HALF, real_only=True)
        # Farther out the image repeats or nothing changes, but a half would overflow.
        if reflects:
            turns = node.op("Round", node.op("Mul", unit, 1 / 4))
            limited = node.op("Sub", unit, node.op("Mul", turns, 4))
        else:
            limited = node.op("Min", node.op("Max", unit, -8), 8)
        start, small = _in_two_parts(node, limited, size, span)
        # The graph may also run in singles, where it must round as onnxruntime does.
        probe = node.op("Min", node.op("Max", unit, 4), 8)
        in_half = node.op("Equal", node.op("Add", probe, 2**-12), probe)
        start, place = node.op("Where", in_half, start, 0), node.op("Where", in_half, small, place)

    def tap(whole: Tensor, weight: Tensor | None) -> Tap:
        whole = node.op("Add", start, whole) if start else whole
        return _bordered(node, whole, weight, size, padding, aligned)

    if mode == "nearest":
        return [tap(node.op("Round", place), None)]
    left = node.op("Floor", place)
    part = node.op("Sub", place, left)
    rest = node.op("Sub", node.op("Add", left, 1), place)
    weights = {0: rest, 1: part}
    if "cubic" in mode:
        near, far = (_KEYS + 2, -_KEYS - 3, 0, 1), (_KEYS, -2 * _KEYS, _KEYS, 0)  # `far` from 1 on.
        pairs = ((far, part), (near, part), (near, rest), (far, rest))
        weights = {offset: _polynomial(node, *pair) for offset, pair in enumerate(pairs, -1)}
    return [tap(node.op("Add", left, offset), weight) for offset, weight in weights.items()]


def _in_two_parts(node: Node, unit: Tensor, size: Size, span: Size) -> tuple[Tensor, Tensor]:
    """`(unit * span + size - 1) / 2` as an even number and a small rest.

    One half could not hold both: above 1024 it has no fraction at all.
    """
    sixteenths, stride = node.op("Mul", unit, 16), span // 64 * 2
    coarse = node.op("Round", sixteenths)
    fine = node.op("Mul", node.op("Sub", sixteenths, coarse), stride)
    doubled = node.op("Add", node.op("Mul", unit, span % 64), (size - 1) % 4)
    start = node.op("Add", node.op("Mul", coarse, stride), (size - 1) // 4 * 2)
    return start, node.op("Add", node.op("Mul", doubled, 0.5), fine)


def _polynomial(node: Node, coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = node.constant(coefficients[0], x.dtype)
    for each in coefficients[1:]:
        total = node.op("Add", node.op("Mul", total, x), each)
    return total


def _bordered(
    node: Node, place: Tensor, weight: Tensor | None, size: Size, padding: str, aligned: int
) -> Tap:
    """The tap of a whole `place`, which may lie outside the image."""
    if padding == "reflection":
        period = maximum(2 * (size - aligned), 1)
        turns = node.op("Floor", node.op("Div", place, period))
        place = node.op("Sub", place, node.op("Mul", turns, period))
        place = node.op("Min", place, node.op("Sub", period - 1 + aligned, place))
    within = _clamped(node, place, size)
    inside = node.op("Equal", within, place) if padding == "zeros" else None
    return Tap(cast(node, within, INT32), weight, inside)


@rule("AffineGrid")
def affine_grid(node: Node, theta: Tensor, *, size: list[Size], align_corners: int = 0) -> Tensor:
    space = size[2:]
    batch = node.equal(theta.shape[0], size[0])
    node.equal(theta.shape[1], len(space))
    node.equal(theta.shape[2], len(space) + 1)
    node.across(theta, [1, 2])
    node.depends(GLOBAL, *space)
    for each in space:
        node.require(each, ">=", 1)
    if not any(map(is_padded, space)):
        return node.emit([batch, *space, len(space)], theta).but(span=finite(theta))
    if align_corners and theta.dtype.itemsize < 4:  # Then ONNX's function stands in for a kernel.
        for each in space:
            node.require(each, ">=", 2, because="a lone pixel lies at -1 in half precision")
    with node.repairing("spread the grid over the real size", *space):
        wide, shape = widened(node, theta), [batch, *[1] * len(space), len(space)]
        *factors, y = (viewed_as(node, _column(node, wide, i), shape) for i in range(len(size) - 1))
        for axis, (each, factor) in enumerate(zip(space, factors[::-1], strict=True), 1):
            axes = [Axis(each if index == axis else 1) for index in range(y.rank)]
            unit = node.builder.vector(_from_minus_one(each, align_corners), axes, y.dtype)
            y = node.op("Add", y, node.op("Mul", unit, factor))
        return cast(node, y, theta.dtype).but(span=finite(theta))


def _from_minus_one(size: Size, aligned: int) -> Any:
    """The centre of each pixel, where the image spans -1 to 1. A lone aligned one is at 1."""
    span = maximum(size - 1, 1) if aligned else size
    return call("divide", span - 2 * (size - position()) + 1 + aligned, span)


@rule("RoiAlign", until=21)
def roi_align(
    node: Node,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    mode: str = "avg",
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    node.across(x, [0, 2, 3])
    node.pointwise(boxes, images)
    node.equal(boxes.shape[1], 4)
    count, space = node.equal(boxes.shape[0], images.shape[0]), x.shape[2:]
    grid = output_height, output_width
    shape = [count, x.shape[1], *grid]
    if not any(map(is_padded, space)):
        return node.emit(shape, x, filled(node, boxes, 0), table_rows(node, images, x.shape[0]))
    if sampling_ratio < 1:
        raise Leak("it treats the real border apart, and its boxes decide how many samples", *space)
    with node.repairing("sample the real image by index", *space):
        centred = node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
        corners = node.op("Mul", widened(node, boxes), spatial_scale)
        corners = node.op("Sub", corners, 0.5) if centred else corners
        taps = []
        for axis, (size, bins) in enumerate(zip(space, grid, strict=True), 1):
            start, end = (_column(node, corners, index - axis) for index in (2, 4))
            length = node.op("Sub", end, start)
            length = length if centred else node.op("Max", length, 1)
            place = _sample_places(node, start, length, bins, sampling_ratio)
            taps.append(_roi_taps(node, node.op("Unsqueeze", place, axes=[3 - axis]), size))
        known = viewed_as(node, _checked_images(node, images, corners, x.shape[0]), [count, 1, 1])
        samples = _sampled(node, widened(node, x), known, taps, "Add" if mode == "avg" else "Max")
        y = _in_bins(node, samples, sampling_ratio, "ReduceMean" if mode == "avg" else "ReduceMax")
        return cast(node, y, x.dtype)


def _checked_images(node: Node, images: Tensor, boxes: Tensor, batch: Size) -> Tensor:
    """The kernel refuses an image that does not exist, and a box that is not finite.

    So each box gathers the number of its image here, and an invalid one reads out of range.
    """
    zeros = node.op("ReduceSum", node.op("Sub", boxes, boxes), axes=[1], keepdims=0)
    valid = node.op("And", node.op("Less", zeros, 1), node.op("Less", -1, images))
    rows = table_rows(node, node.op("Where", valid, images, batch), batch)
    numbers = node.builder.vector(position(), [Axis(at_bucket(batch))], INT32, shown=False)
    return node.raw("Gather", images.axes, numbers, rows)


def _in_bins(node: Node, samples: Tensor, ratio: int, reduction: str) -> Tensor:
    """Reduce each square of samples. Pooling has no kernel for double precision."""
    boxes, channels, height, width = samples.shape
    rows, columns = height // ratio, width // ratio
    squares = viewed_as(node, samples, [merged([boxes, channels, rows]), ratio, columns, ratio])
    y = node.raw(reduction, [squares.axes[0], 1, columns, 1], squares, axes=[1, 3])
    return viewed_as(node, y, [boxes, channels, rows, columns])


def _sample_places(node: Node, start: Tensor, length: Tensor, bins: int, ratio: int) -> Tensor:
    """Where each box is sampled along one axis. The order of the steps decides the rounding."""
    step, axes = node.op("Div", length, bins), [Axis(1), Axis(bins * ratio)]
    own = node.builder.vector(position() // ratio, axes, step.dtype)
    part = node.builder.vector(call("add", position() % ratio, 0.5), axes, step.dtype)
    within = node.op("Div", node.op("Mul", part, step), ratio)
    return node.op("Add", node.op("Add", start, node.op("Mul", own, step)), within)


def _roi_taps(node: Node, place: Tensor, size: Size) -> list[Tap]:
    """Up to one pixel outside, a sample takes the border's value. Farther out it is 0."""
    outside = node.op("Or", node.op("Less", place, -1), node.op("Less", size, place))
    inside, place = node.op("Not", outside), _clamped(node, place, size)
    left = node.op("Floor", place)
    part, right = node.op("Sub", place, left), node.op("Min", node.op("Add", left, 1), size - 1)
    return [
        Tap(cast(node, left, INT32), node.op("Sub", 1, part), inside),
        Tap(cast(node, right, INT32), part, inside),
    ]


@rule("MaxRoiPool", until=21)
def max_roi_pool(
    node: Node, x: Tensor, regions: Tensor, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Tensor:
    """Each of `regions` is the number of an image and four coordinates."""
    batch, channels, *space = x.shape
    node.across(x, [0, 2, 3])
    node.across(regions, [1])
    node.equal(regions.shape[1], 5)
    if any(map(is_padded, space)):
        raise Leak("it clips its regions to the real size", *space)
    regions = filled(node, regions, 0)
    if is_padded(batch):
        with node.repairing("check against the real size", batch):
            limits = node.constant([batch, *[math.inf] * 4], regions.dtype)
            regions = node.op("Where", node.op("Less", regions, limits), regions, at_bucket(batch))
    return node.emit([regions.shape[0], channels, *pooled_shape], x, regions)
