"""Resize. Where it reads depends on the real sizes, so the host works that out.

The coordinates are rounded to single precision at each step, as onnxruntime's are: one bit can
decide which element is the nearest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any

from dynshape._ir.dependence import GLOBAL
from dynshape._ir.facts import Leak, Tensor, finite
from dynshape._ir.node import Node
from dynshape._ir.registry import rule
from dynshape._ir.repairs import along, cast, filled, take, widened
from dynshape._sizes import (
    Expr,
    Scalar,
    Size,
    at_bucket,
    at_least,
    call,
    clamp,
    equal,
    exact_quotient,
    is_padded,
    minimum,
    position,
    product,
)

# Newer versions of onnxruntime take a coordinate this close to a half for a tie. From `_COARSE` on,
# single precision has no such coordinate.
_NEAR_TIE, _COARSE = 1.5e-6, 16


def _single(function: str, a: Scalar, b: Scalar) -> Any:
    return call("single", call(function, a, b))


_plus, _minus = partial(_single, "add"), partial(_single, "subtract")
_times, _over = partial(_single, "multiply"), partial(_single, "divide")


@dataclass(frozen=True)
class Stretch:
    """How one axis changes."""

    size: Size
    count: Size
    scale: Scalar

    def coordinate(self, mapping: str, index: Size) -> Any:
        """Where position `index` of the result lies along the input."""
        centre = call("add", index, 0.5)
        if mapping == "asymmetric":
            return _over(index, self.scale)
        if mapping == "tf_half_pixel_for_nn":
            return _over(centre, self.scale)
        if mapping == "half_pixel":
            return _minus(_over(centre, self.scale), 0.5)
        if mapping == "half_pixel_symmetric":
            covered = _over(self.count, _times(self.scale, self.size))
            offset = _times(_over(self.size, 2), _minus(1, covered))
            return _minus(call("add", offset, call("divide", centre, self.scale)), 0.5)
        if mapping == "pytorch_half_pixel":
            spread = self.coordinate("half_pixel", index)
        elif mapping == "align_corners":
            spread = _over(_times(index, self.size - 1), self.count - 1)
        else:
            raise Leak(f"its rule does not know the coordinate mode {mapping!r}")
        return call("choose", at_least(self.count, 2), spread, 0.0)


@rule("Upsample", since=7)
@rule("Resize", since=10)
def upsample(node: Node, x: Tensor, *, scales: list[Scalar], mode: str = "nearest") -> Tensor:
    stretches = [_scaled(node, *pair) for pair in zip(x.shape, scales, strict=True)]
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
    given = [_scaled(node, *pair) if scales else _sized(*pair) for pair in pairs]  # type: ignore[arg-type]
    if not scales and keep_aspect_ratio_policy != "stretch":
        given = _in_proportion(given, larger=keep_aspect_ratio_policy == "not_smaller")
    by_axis = dict(zip(named, given, strict=True))
    stretches = [by_axis.get(axis, Stretch(size, size, 1)) for axis, size in enumerate(x.shape)]
    return _resized(node, x, [roi], stretches, coordinate_transformation_mode, nearest_mode)


def _scaled(node: Node, size: Size, scale: Scalar) -> Stretch:
    count = call("floor", call("multiply", scale, size))
    if not isinstance(scale, Expr):
        ratio = Fraction(scale)
        count = size * ratio.numerator // ratio.denominator
        if ratio.denominator <= 16:
            return Stretch(size, count, scale)
    # Older versions of onnxruntime multiply in single precision.
    node.require(call("floor", _times(scale, size)), "==", count)
    return Stretch(size, count, scale)


def _sized(size: Size, count: Size) -> Stretch:
    factor = exact_quotient(count, size)
    return Stretch(size, count, factor if isinstance(factor, int) else _over(count, size))


def _in_proportion(stretches: Sequence[Stretch], larger: bool) -> list[Stretch]:
    def pick(a: Scalar, b: Scalar) -> Any:
        return call("choose", call("less", a, b), *((b, a) if larger else (a, b)))

    scale = reduce(pick, (each.scale for each in stretches))
    counts = (call("floor", call("add", _times(scale, each.size), 0.5)) for each in stretches)
    return [Stretch(each.size, n, scale) for each, n in zip(stretches, counts, strict=True)]


def _resized(
    node: Node,
    x: Tensor,
    roi: Sequence[Tensor | None],
    stretches: Sequence[Stretch],
    mapping: str,
    rounding: str,
) -> Tensor:
    nearest = node.parameters.get("mode", "nearest") == "nearest"
    if mapping == "tf_crop_and_resize" or (mapping == "tf_half_pixel_for_nn" and not nearest):
        raise Leak("it also moves the axes that keep their size")
    changed = {axis: each for axis, each in enumerate(stretches) if each.scale != 1}
    sizes = [size for each in changed.values() for size in (each.size, each.count, each.scale)]
    node.across(x, changed)
    node.depends(GLOBAL, *sizes)
    for each in changed.values():
        node.require(each.count, ">=", 1)
    if any(map(is_padded, sizes)):
        if not nearest and (not x.is_float or node.parameters.get("antialias")):
            raise Leak("it interpolates integers, or with a filter", *sizes)
        if not _maps_alike(node, list(changed.values()), mapping):
            with node.repairing("resize by index", *sizes):
                return _by_index(node, x, changed, mapping, rounding)
    for axis, each in changed.items():
        if is_padded(each.size) and not (nearest and _stays_inside(each, mapping, rounding)):
            x = take(node, x, axis, minimum(position(), each.size - 1), at_bucket(each.size))
    if not nearest:  # The kernels read the neighbours along these axes too, with weights of 0.
        spared = [] if x.rank < 4 else [0, 3 if 1 in changed else 1]
        read = [i for i in x.padded_axes if i not in (*spared, *changed)]
        x = x if not read or node.builder.trust(x) else filled(node, x, 0, read)
    y = node.emit([each.count for each in stretches], x, *roi)
    return y.but(span=x.span if nearest else finite(x) if x.is_float else None)


def _maps_alike(node: Node, changed: Sequence[Stretch], mapping: str) -> bool:
    """Whether the operator finds the same coordinates and weights in any bucket."""
    scales = [each.scale for each in changed if not isinstance(each.scale, Expr)]
    # A result of the input's own shape is a plain copy, whatever the scales.
    if len(scales) < len(changed) or all(1 < scale < 2 for scale in scales):
        return False
    if node.parameters.get("exclude_outside") or mapping == "align_corners":
        return False
    if mapping == "pytorch_half_pixel":
        return all(scale >= 2 for scale in scales)
    return mapping != "half_pixel_symmetric" or all(scale % 1 == 0 for scale in scales)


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
    for axis, each in changed.items():
        place = call("choose", copied, position(), each.coordinate(mapping, position()))
        if mode == "nearest":
            source = _nearest(node, each, place, mapping, rounding)
            y = take(node, y, axis, clamp(source, 0, each.size - 1), each.count)
            continue
        parts = []
        for source, weight in (
            _cubic(node, each, place) if mode == "cubic" else _linear(each, place)
        ):
            tap = take(node, y, axis, clamp(source, 0, each.size - 1), each.count)
            parts.append(node.op("Mul", tap, along(node, weight, tap, axis, y.dtype)))
        y = reduce(partial(node.op, "Add"), parts)
    return y if mode == "nearest" else cast(node, y, x.dtype).but(span=finite(x))


def _nearest(node: Node, stretch: Stretch, place: Scalar, mapping: str, rounding: str) -> Any:
    floor, ceiling = call("floor", place), _ceiling(place)
    if rounding in ("floor", "ceil"):
        source = floor if rounding == "floor" else ceiling
    elif not rounding:
        source = floor + call("less", stretch.scale, 1) * (ceiling - floor)
    else:
        upwards = rounding == "round_prefer_ceil"
        node.require(_near_ties(stretch, mapping, upwards), "==", 0, real_only=True)
        half = call("add", place, 0.5 if upwards else -0.5)
        source = call("floor", half) if upwards else _ceiling(half)
    moves = call("less", stretch.scale, 1) + call("less", 1, stretch.scale)
    return position() + moves * (source - position())


def _ceiling(value: Scalar) -> Any:
    return -call("floor", call("multiply", value, -1.0))


def _near_ties(stretch: Stretch, mapping: str, upwards: bool) -> Size:
    """How many coordinates miss a half so narrowly that versions of onnxruntime disagree."""
    first, second = (stretch.coordinate(mapping, index) for index in (0, 1))
    step = call("subtract", second, first)
    step = call("choose", call("less", 0, step), step, 1.0)
    found: Size = 0
    for half in (whole + 0.5 for whole in range(_COARSE)):
        index = call("floor", call("add", call("divide", call("subtract", half, first), step), 0.5))
        place = stretch.coordinate(mapping, index)
        miss = call("subtract", *((half, place) if upwards else (place, half)))
        real = at_least(stretch.count - 1, index)
        found += real * call("less", 0, miss) * call("less", miss, _NEAR_TIE)
    return found


def _linear(stretch: Stretch, place: Scalar) -> list[tuple[Size, Scalar]]:
    place = call("choose", call("less", place, 0), 0.0, place)
    left = call("floor", place)
    # At the end both taps are one element, and a weight of 0 would turn an infinity into NaN.
    part = call("choose", at_least(left, stretch.size - 1), 0.5, call("subtract", place, left))
    return [(left, call("subtract", 1, part)), (left + 1, part)]


def _cubic(node: Node, stretch: Stretch, place: Scalar) -> list[tuple[Size, Scalar]]:
    """Keys' kernel: one polynomial in the distance up to 1, and another from there to 2."""
    a = node.parameters.get("cubic_coeff_a", -0.75)
    near, far = (a + 2, -a - 3, 0.0, 1.0), (a, -5 * a, 8 * a, -4 * a)
    sources = [call("floor", place) + offset for offset in (-1, 0, 1, 2)]
    weights = []
    for source, coefficients, side in zip(
        sources, (far, near, near, far), (1, 1, -1, -1), strict=True
    ):
        distance = call("multiply", call("subtract", place, source), side)
        weights.append(_polynomial(coefficients, distance))
    if node.parameters.get("exclude_outside"):
        inside = (at_least(each, 0) * at_least(stretch.size - 1, each) for each in sources)
        weights = [call("multiply", *pair) for pair in zip(weights, inside, strict=True)]
        total = reduce(partial(call, "add"), weights)
        total = call("choose", at_least(stretch.count - 1, position()), total, math.inf)
        weights = [call("divide", weight, total) for weight in weights]
    return list(zip(sources, weights, strict=True))


def _polynomial(coefficients: Sequence[float], x: Scalar) -> Any:
    return reduce(lambda total, each: call("add", call("multiply", total, x), each), coefficients)
