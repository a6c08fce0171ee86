"""Whether two results differ by more than rounding."""

import math
from typing import Any

import numpy as np

_TOLERANCE = 1e-4
_HALF_TOLERANCE = 4e-3


def compared(result: Any, wanted: Any, tolerance: float | None) -> tuple[float, str | None]:
    """The largest error, and how the two differ if that is more than rounding."""
    if isinstance(wanted, dict):
        result, wanted = (
            np.array([result.get(key, math.nan) for key in wanted]),
            np.array([*wanted.values()]),
        )
    if isinstance(wanted, list):
        if len(result) != len(wanted):
            return math.inf, f"has {len(result)} elements instead of {len(wanted)}"
        parts = [compared(*pair, tolerance) for pair in zip(result, wanted, strict=True)]
        return max(parts, key=lambda part: (bool(part[1]), part[0]), default=(0.0, None))
    result, wanted = np.asarray(result), np.asarray(wanted)
    if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
        return (
            math.inf,
            f"is {result.dtype}{[*result.shape]} instead of {wanted.dtype}{[*wanted.shape]}",
        )
    if wanted.dtype.kind != "f":
        wrong = int(np.sum(result != wanted))
        return (math.inf, f"differs in {wrong} of {wanted.size} elements") if wrong else (0.0, None)
    unequal = ~((result == wanted) | (np.isnan(result) & np.isnan(wanted)))
    errors = np.abs(result[unequal].astype(float) - wanted[unequal])
    error = float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max(initial=0))
    own = np.abs(np.nan_to_num(wanted[unequal], posinf=0, neginf=0))
    allowed = np.maximum(allowed_error(wanted, tolerance), _relative(wanted, tolerance) * own)
    return error, None if np.all(errors <= allowed) else f"differs by {error:.3g}"


def allowed_error(wanted: Any, tolerance: float | None) -> float:
    """The largest error in an array of floats that passes for rounding."""
    # Masks hold huge values, which must not excuse errors in the others.
    scale = np.abs(wanted[np.abs(wanted) < 1e4]).max(initial=1)
    return _relative(wanted, tolerance) * float(scale)


def _relative(wanted: Any, tolerance: float | None) -> float:
    if tolerance is None:
        return _HALF_TOLERANCE if wanted.dtype == np.float16 else _TOLERANCE
    return tolerance
