"""Where Resize reads along one axis, and with what weights, as formulas of the real sizes.

The coordinates are rounded to single precision at each step, as onnxruntime's are: one bit can
decide which element is the nearest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any

from dynshape._compile.ir.facts import Leak
from dynshape._compile.ir.node import Node
from dynshape._sizes import (
    Expr,
    Scalar,
    Size,
    at_least,
    call,
    equal,
    exact_quotient,
    minimum,
    position,
)

# Newer versions of onnxruntime take a coordinate this close to a half for a tie. From `_COARSE` on,
# single precision has no such coordinate.
_NEAR_TIE, _COARSE = 1.5e-6, 16


def _single(function: str, a: Scalar, b: Scalar) -> Any:
    return call("single", call(function, a, b))


_minus = partial(_single, "subtract")
_times, _over = partial(_single, "multiply"), partial(_single, "divide")


@dataclass(frozen=True)
class Stretch:
    """How one axis changes."""

    size: Size
    count: Size
    scale: Scalar

    def holds(self, source: Size) -> Size:
        """Whether this is a position of the real input."""
        return at_least(source, 0) * at_least(self.size - 1, source)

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


def scaled(node: Node, size: Size, scale: Scalar) -> Stretch:
    count = call("floor", call("multiply", scale, size))
    if not isinstance(scale, Expr):
        ratio = Fraction(scale)
        count = size * ratio.numerator // ratio.denominator
        if ratio.denominator <= 16:
            return Stretch(size, count, scale)
    # Older versions of onnxruntime multiply in single precision.
    node.require(call("floor", _times(scale, size)), "==", count)
    return Stretch(size, count, scale)


def sized(size: Size, count: Size) -> Stretch:
    factor = exact_quotient(count, size)
    return Stretch(size, count, factor if isinstance(factor, int) else _over(count, size))


def in_proportion(stretches: Sequence[Stretch], larger: bool) -> list[Stretch]:
    def pick(a: Scalar, b: Scalar) -> Any:
        return call("choose", call("less", a, b), *((b, a) if larger else (a, b)))

    scale = reduce(pick, (each.scale for each in stretches))
    counts = (call("floor", call("add", _times(scale, each.size), 0.5)) for each in stretches)
    return [Stretch(each.size, n, scale) for each, n in zip(stretches, counts, strict=True)]


def nearest_source(node: Node, stretch: Stretch, place: Scalar, mapping: str, rounding: str) -> Any:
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


def linear_taps(stretch: Stretch, place: Scalar) -> list[tuple[Size, Scalar]]:
    place = call("choose", call("less", place, 0), 0.0, place)
    left = call("floor", place)
    # At the end both taps are one element, and a weight of 0 would turn an infinity into NaN.
    part = call("choose", at_least(left, stretch.size - 1), 0.5, call("subtract", place, left))
    return [(left, call("subtract", 1, part)), (left + 1, part)]


def cubic_taps(node: Node, stretch: Stretch, place: Scalar) -> list[tuple[Size, Scalar]]:
    sources = [call("floor", place) + offset for offset in (-1, 0, 1, 2)]
    near, far = _keys(node)
    weights = []
    for source, coefficients, side in zip(
        sources, (far, near, near, far), (1, 1, -1, -1), strict=True
    ):
        distance = call("multiply", call("subtract", place, source), side)
        weights.append(_polynomial(coefficients, distance))
    if node.parameters.get("exclude_outside"):
        inside = (stretch.holds(each) for each in sources)
        weights = [call("multiply", *pair) for pair in zip(weights, inside, strict=True)]
        total = reduce(partial(call, "add"), weights)
        total = call("choose", at_least(stretch.count - 1, position()), total, math.inf)
        weights = [call("divide", weight, total) for weight in weights]
    return list(zip(sources, weights, strict=True))


def filter_length(node: Node, stretch: Stretch) -> Size:
    """How many elements an antialiasing filter may cover."""
    length: Size = _ceiling(call("multiply", _widening(stretch), 2 * radius(node)))
    return length


def filter_tap(
    node: Node, stretch: Stretch, mapping: str, index: Size, tap: Size
) -> tuple[Size, Scalar]:
    """The source and the weight, not yet normalised, of one tap of the filter for `index`."""
    index = minimum(index, stretch.count - 1)
    copied = equal(stretch.size, stretch.count)  # Whatever the scale.
    place = call("choose", copied, index, stretch.coordinate(mapping, index))
    widening = call("choose", copied, 1.0, _widening(stretch))
    first = call("floor", call("subtract", place, call("multiply", widening, radius(node)))) + 1
    offset = call("divide", call("subtract", first + tap, place), widening)
    distance = call("choose", call("less", offset, 0), call("multiply", offset, -1.0), offset)
    weight = call("subtract", 1, distance)
    if radius(node) == 2:
        near, far = (_polynomial(each, distance) for each in _keys(node))
        weight = call("choose", call("less", distance, 1), near, far)
    covered = call("less", distance, radius(node))
    counted = covered * (
        stretch.holds(first + tap) if node.parameters.get("exclude_outside") else 1
    )
    # A tap beyond the filter reads one within it, so that it brings in no NaN from outside.
    return first + tap * covered, call("choose", counted, weight, 0.0)


def radius(node: Node) -> int:
    """How far the mode's kernel reaches, before a filter widens it."""
    return 2 if node.parameters.get("mode") == "cubic" else 1


def _widening(stretch: Stretch) -> Any:
    return call("choose", call("less", stretch.scale, 1), _over(1, stretch.scale), 1.0)


def _keys(node: Node) -> tuple[Sequence[float], Sequence[float]]:
    """Keys' kernel: one polynomial in the distance up to 1, and another from there to 2."""
    a = node.parameters.get("cubic_coeff_a", -0.75)
    return (a + 2, -a - 3, 0.0, 1.0), (a, -5 * a, 8 * a, -4 * a)


def _polynomial(coefficients: Sequence[float], x: Scalar) -> Any:
    return reduce(lambda total, each: call("add", call("multiply", total, x), each), coefficients)
