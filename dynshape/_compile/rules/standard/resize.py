"""Resize. Where it reads depends on the real sizes, so the host works that out."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial, reduce
from typing import Any

from dynshape._compile.ir.allocation import allocated
from dynshape._compile.ir.dependence import GLOBAL, Dependence
from dynshape._compile.ir.facts import Axis, Leak, Tensor, UnreliableShape, finite, require_fixed
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import rule
from dynshape._compile.ir.repairs import along, cast, filled, gathered, take, viewed_as, widened
from dynshape._compile.rules.standard.reshape import merged
from dynshape._compile.rules.standard.stretch import (
    Stretch,
    cubic_taps,
    filter_length,
    filter_tap,
    in_proportion,
    linear_taps,
    nearest_source,
    radius,
    scaled,
    sized,
)
from dynshape._plan.windows import Window
from dynshape._sizes import (
    Expr,
    Scalar,
    Size,
    all_dims,
    at_bucket,
    at_least,
    call,
    clamp,
    equal,
    is_padded,
    minimum,
    position,
    product,
    select,
    typical,
)

_CROP = "tf_crop_and_resize"
_ROUNDS = "it interpolates integers, and rounds them in a way of its own"
_EXACT_SCALES = (1 / 8, 1 / 4, 1 / 2, 2, 4, 8)  # Their weights round no 8-bit integer.

# onnxruntime counts coordinates from the start of the request, in single precision, and a tile from
# its own start. They agree while halves are exact, and a weight that is rounded needs more bits.
_MOST_EXACT, _MOST_ROUNDED = 2**22, 2**12


@rule("Upsample", since=7, until=9)
@rule("Resize", since=10)
def upsample(node: Node, x: Tensor, *, scales: list[Scalar], mode: str = "nearest") -> Tensor:
    stretches = [scaled(node, *pair) for pair in zip(x.shape, scales, strict=True)]
    return _resized(node, x, [], stretches, "asymmetric", "")


@rule("Resize", since=11)
def resize(
    node: Node,
    x: Tensor,
    roi: Tensor | None = None,
    *,
    scales: Sequence[Scalar] = (),
    sizes: Sequence[Size] = (),
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    **interpolation: Any,
) -> Tensor:
    named = [x.axis(axis) for axis in axes or range(x.rank)]
    pairs = list(zip((x.shape[axis] for axis in named), scales or sizes, strict=True))
    given = [scaled(node, *pair) if scales else sized(*pair) for pair in pairs]  # type: ignore[arg-type]
    if not scales and keep_aspect_ratio_policy != "stretch":
        if min(axes, default=0) < 0:
            raise UnreliableShape("onnxruntime leaves a negative axis out of its aspect ratio")
        given = in_proportion(given, larger=keep_aspect_ratio_policy == "not_smaller")
    by_axis = dict(zip(named, given, strict=True))
    stretches = [by_axis.get(axis, Stretch(size, size, 1)) for axis, size in enumerate(x.shape)]
    require_fixed(roi)
    mapping = coordinate_transformation_mode
    cropped = _cropped(roi, named) if mapping == _CROP else ()
    return _resized(node, x, [roi], stretches, mapping, nearest_mode, cropped)


def _cropped(roi: Tensor | None, named: Sequence[int]) -> Sequence[int]:
    """The axes that the region of interest is not known to take whole."""
    if not roi or roi.value is None or roi.shape != (2 * len(named),):
        return named
    ends = roi.value.reshape(2, -1).T.tolist()
    return [axis for axis, region in zip(named, ends, strict=True) if region != [0, 1]]


def _resized(
    node: Node,
    x: Tensor,
    roi: Sequence[Tensor | None],
    stretches: Sequence[Stretch],
    mapping: str,
    rounding: str,
    cropped: Collection[int] = (),
) -> Tensor:
    nearest = node.parameters.get("mode", "nearest") == "nearest"
    if mapping == "tf_half_pixel_for_nn" and not nearest:
        raise Leak("it also moves the axes that keep their size")
    changed = {
        axis: each for axis, each in enumerate(stretches) if each.scale != 1 or axis in cropped
    }
    sizes = [size for each in changed.values() for size in (each.size, each.count, each.scale)]
    node.pointwise(x)
    has_no_neighbours = x.rank > 3 and {*x.shape[2:]} == {1} and min(changed, default=2) > 1
    copies = nearest or (x.is_float and radius(node) == 1 and has_no_neighbours)
    is_spread = copies and mapping != _CROP and all(each.size == 1 for each in changed.values())
    if is_spread and any(map(is_padded, sizes)):  # As after the global pool of a pyramid.
        node.pointwise(*sizes)
        for each in changed.values():
            node.require(each.count, ">=", 1)
        return node.op("Expand", x, shape=[each.count for each in stretches])
    if mapping == _CROP and node.parameters.get("antialias") and x.rank == 4 and 1 in changed:
        sizes.append(x.shape[3])  # Its kernel extrapolates as if these channels came first.
        node.depends(GLOBAL, x.shape[3])
    for each in changed.values():
        node.depends(_dependence(node, each, mapping, rounding), each.size, each.count, each.scale)
        node.require(each.count, ">=", 1)
    if any(map(is_padded, sizes)):
        if mapping == _CROP:
            raise Leak("its region is relative to the real size", *sizes)
        alike = _maps_alike(node, list(changed.values()), mapping)
        if not (nearest or x.is_float or (alike and _is_exact(node, x, changed.values()))):
            raise Leak(_ROUNDS, *sizes)
        if not alike:
            with node.repairing("resize by index", *sizes):
                return _by_index(node, x, changed, mapping, rounding)
    for axis, each in changed.items():
        if is_padded(each.size) and not (nearest and _stays_inside(each, mapping, rounding)):
            x = take(node, x, axis, minimum(position(), each.size - 1), at_bucket(each.size))
    if not nearest:  # The kernels read the neighbours along these axes too, with weights of 0.
        spared = [] if x.rank < 4 else [0, 3 if 1 in changed else 1]
        read = [i for i in x.padded_axes if i not in (*spared, *changed)]
        if read and not x.is_float:
            raise Leak(_ROUNDS, *(x.shape[axis] for axis in read))
        x = x if not read or node.builder.trust(x) else filled(node, x, 0, read)
    y = node.emit([each.count for each in stretches], x, *roi)
    span = x.span if nearest else finite(x) if x.is_float else None
    return y if mapping == _CROP else y.but(span=span)


def _dependence(node: Node, stretch: Stretch, mapping: str, rounding: str) -> Dependence:
    """A window, for the requests in which the scale is a fixed number that floats hold exactly."""
    size, count, scale = stretch.size, stretch.count, stretch.scale
    if mapping in (_CROP, "align_corners") or all_dims([count, scale]) - all_dims([size]):
        return GLOBAL
    if isinstance(scale, Expr):
        ratio = Fraction(typical(count)[0], max(typical(size)[0], 1)).limit_denominator(16)
    else:
        ratio = Fraction(scale)
    if ratio <= 0 or 16 % ratio.denominator:
        return GLOBAL
    up, down = ratio.numerator, ratio.denominator
    nearest = node.parameters.get("mode", "nearest") == "nearest"
    longest = _MOST_EXACT // up if nearest or up.bit_count() == 1 else _MOST_ROUNDED
    conditions = [
        1 - call("less", scale, float(ratio)) - call("less", float(ratio), scale),
        at_least(longest, size),
        1 - equal(size, count) if ratio != 1 else 1,  # Or it may be a plain copy.
        at_least(count, 2) if mapping == "pytorch_half_pixel" else 1,
        equal(count * down, size * up) if mapping == "half_pixel_symmetric" else 1,
    ]
    # The element at or before the coordinate of position i is (i * down + phase) // up.
    phase = {"asymmetric": 0, "tf_half_pixel_for_nn": down // 2}.get(mapping, (down - up) // 2)
    widened_by = max(down / up, 1) if node.parameters.get("antialias") else 1
    reach = math.ceil(radius(node) * widened_by)
    before, after = reach * up - 1 - phase, reach * up + phase
    if nearest and rounding == "floor":
        after = phase
    elif nearest and _stays_inside(Stretch(size, count, float(ratio)), mapping, rounding):
        before, after = up - 1, 0
    return Window(before, after, 1 / ratio, provided=product(conditions))


def _is_exact(node: Node, x: Tensor, changed: Collection[Stretch]) -> bool:
    """Whether interpolating between equal integers gives that integer again."""
    exact = all(each.scale in _EXACT_SCALES for each in changed)
    return exact and x.dtype.itemsize == 1 and radius(node) == 1


def _maps_alike(node: Node, changed: Sequence[Stretch], mapping: str) -> bool:
    """Whether the operator finds the same coordinates and weights in any bucket."""
    scales = [each.scale for each in changed if not isinstance(each.scale, Expr)]
    # A result of the input's own shape is a plain copy, whatever the scales.
    if len(scales) < len(changed) or all(1 < scale < 2 for scale in scales):
        return False
    filters = node.parameters.get("exclude_outside") or node.parameters.get("antialias")
    if filters or mapping == "align_corners":
        return False
    if mapping == "pytorch_half_pixel" and min(scales) < 2:
        return False
    by_sizes = mapping == "half_pixel_symmetric" or node.builder.target.misscales
    return not by_sizes or all(scale % 1 == 0 for scale in scales)


def _stays_inside(stretch: Stretch, mapping: str, rounding: str) -> bool:
    """Whether the nearest element to a real position is real."""
    whole = isinstance(stretch.scale, int | float) and stretch.scale % 1 == 0
    centred = mapping not in ("asymmetric", "tf_half_pixel_for_nn")
    return whole and (rounding in ("", "floor") or (centred and rounding != "ceil"))


def _by_index(
    node: Node, x: Tensor, changed: dict[int, Stretch], mapping: str, rounding: str
) -> Tensor:
    mode = node.parameters.get("mode", "nearest")
    copied = product(equal(each.size, each.count) for each in changed.values())
    y = x if mode == "nearest" else widened(node, x)
    for axis, stretch in changed.items():
        each = replace(stretch, count=allocated(node, stretch.count))
        place = call("choose", copied, position(), each.coordinate(mapping, position()))
        if mode == "nearest":
            source = nearest_source(node, each, place, mapping, rounding)
            y = take(node, y, axis, clamp(source, 0, each.size - 1), each.count)
        elif node.parameters.get("antialias"):
            y = _filtered(node, y, axis, each, mapping)
        else:
            taps = cubic_taps(node, each, place) if mode == "cubic" else linear_taps(each, place)
            # A copy reads no neighbour, not even with a weight of 0.
            own = [(select(copied, position(), source), weight) for source, weight in taps]
            y = _weighted(node, y, axis, each, own)
    return y if mode == "nearest" else cast(node, y, x.dtype).but(span=finite(x))


def _weighted(
    node: Node, x: Tensor, axis: int, stretch: Stretch, taps: Sequence[tuple[Size, Scalar]]
) -> Tensor:
    parts = []
    for source, weight in taps:
        tap = take(node, x, axis, clamp(source, 0, stretch.size - 1), stretch.count)
        parts.append(node.op("Mul", tap, along(node, weight, tap, axis, x.dtype)))
    return reduce(partial(node.op, "Add"), parts)


def _filtered(node: Node, x: Tensor, axis: int, stretch: Stretch, mapping: str) -> Tensor:
    """Resize with an antialiasing filter, whose taps lie along an axis of their own."""
    count, length = stretch.count, filter_length(node, stretch)
    index, tap = position() // at_bucket(length), position() % at_bucket(length)
    source, weight = filter_tap(node, stretch, mapping, index, tap)
    taps = gathered(node, x, axis, clamp(source, 0, stretch.size - 1), merged([count, length]))
    outer, inner = merged(x.shape[:axis]), merged(x.shape[axis + 1 :])
    taps = viewed_as(node, taps, [outer, count, length, inner])
    weights = node.builder.vector(weight, [Axis(n) for n in (1, count, length, 1)], x.dtype)
    total = node.raw("ReduceSum", [1, count, 1, 1], weights, axes=[2])
    weights = node.raw("Div", weights.axes, weights, total)
    terms = node.raw("Mul", taps.axes, taps, weights)
    sums = node.raw("ReduceSum", [outer, count, 1, inner], terms, axes=[2])
    return viewed_as(node, sums, x.resized(axis, count))
