"""Bounds on the results of elementwise operators. Infinite bounds mean "finite, but any size"."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from dynshape._compile.ir.facts import BOOL, FINITE, DType, Span, is_float, is_native

Bound = Callable[..., Span | None]

_SURELY_NOT_ZERO = 1e-30


def within(low: float, high: float) -> Bound:
    return lambda *spans: (low, high)


def any_finite(*spans: Span) -> Span:
    return FINITE


def rising(function: Callable[..., float]) -> Bound:
    """For a function that never falls in any argument."""
    return lambda *spans: (function(*(s[0] for s in spans)), function(*(s[1] for s in spans)))


def negated(a: Span) -> Span:
    return -a[1], -a[0]


def absolute(a: Span) -> Span:
    return max(a[0], -a[1], 0), max(-a[0], a[1])


def added(*spans: Span) -> Span:
    return reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), spans)


def subtracted(a: Span, b: Span) -> Span:
    return added(a, negated(b))


def multiplied(a: Span, b: Span) -> Span:
    corners = [x * y if x and y else 0 for x, y in itertools.product(a, b)]
    return min(corners), max(corners)


def inverted(a: Span) -> Span | None:
    return (1 / a[1], 1 / a[0]) if absolute(a)[0] > _SURELY_NOT_ZERO else None


def divided(a: Span, b: Span) -> Span | None:
    inverse = inverted(b)
    return inverse and multiplied(a, inverse)


def rooted(a: Span) -> Span | None:
    return (math.sqrt(a[0]), math.sqrt(a[1])) if a[0] >= 0 else None


def logged(a: Span) -> Span | None:
    return FINITE if a[0] > _SURELY_NOT_ZERO else None


def raised(a: Span, b: Span) -> Span | None:
    if b[0] != b[1] or not 0 <= b[0] <= 4 or (b[0] % 1 and a[0] < 0):
        return None
    return (0, math.inf) if b[0] % 2 == 0 or a[0] >= 0 else FINITE


def of_result(span: Span | None, inputs: Sequence[Span | None], dtype: DType) -> Span | None:
    """Like `in_type`. A varying float never gets a span of one value, since inf * 0 is NaN."""
    span = in_type(span, dtype)
    varying = any(each is None or each[0] != each[1] for each in inputs)
    return FINITE if span and span[0] == span[1] and varying and is_float(dtype) else span


def in_type(span: Span | None, dtype: DType) -> Span | None:
    """`span`, unless its values may overflow `dtype`, with room for rounding."""
    if dtype == BOOL:
        return 0, 1
    if span is None or not is_native(dtype):
        return None
    if is_float(dtype):
        limit = float(np.finfo(dtype).max)
        if any(math.isfinite(bound) and abs(bound) > limit for bound in span):
            return None
        low, high = (float(dtype.type(bound)) for bound in span)
        if span[0] == span[1]:
            return low, high
        low, high, tiny = min(low, span[0]), max(high, span[1]), float(np.finfo(dtype).tiny)
        return 0 if 0 < low < tiny else low, 0 if -tiny < high < 0 else high
    limits = np.iinfo(dtype)
    if not limits.min <= span[0] <= span[1] <= limits.max:
        return None
    return math.floor(span[0]), math.ceil(span[1])
