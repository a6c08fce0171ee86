"""Trying a graph out: made-up inputs for it, and whether two results differ by more than rounding.

This is the package's one maker of inputs and its one comparer. It needs only numpy.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Layouts = Mapping[str, tuple[Sequence[int], np.dtype[Any]]]  # The shape and type of each input.

ACCELERATOR_TOLERANCE = 2e-2  # Accelerators compute in half precision.
NOISE_MARGIN = 4  # Two samples of one rounding noise can be this far apart.
_TOLERANCE = 1e-4
HALF_TOLERANCE = 4e-3
_MASKED = 1e4  # Models mask scores and ban tokens with values of this size or more.


def varied_inputs(layouts: Layouts, rng: "np.random.Generator", ids: int = 2) -> dict[str, Any]:
    """Normal floats, masks that hide a few positions, and other integers below `ids`.

    An input's name only suggests values that the model is likely to accept. Nothing is concluded
    from it.
    """
    feeds = {}
    for name, (shape, dtype) in layouts.items():
        if "mask" in name.lower():
            array = np.asarray(rng.random(shape) < 0.9)
            array[(..., slice(1))[: 1 + bool(shape)]] = True
        elif dtype.kind == "f":
            array = np.asarray(rng.normal(size=shape))
        else:
            array = np.asarray(rng.integers(0, 2 if "type" in name.lower() else ids, shape))
        feeds[name] = _as_type(array, dtype)
    return feeds


def positive_inputs(layouts: Layouts) -> dict[str, Any]:
    """Integers of 1 and floats between 1 and 2, which suit masks, sizes, divisors and roots."""
    rng = np.random.default_rng(0)
    return {
        name: _as_type(rng.uniform(1, 1.9, shape) if t.kind == "f" else np.ones(shape, int), t)
        for name, (shape, t) in layouts.items()
    }


def zero_inputs(layouts: Layouts) -> dict[str, Any]:
    """Zeros, which are valid as any index."""
    return {name: _as_type(np.zeros(shape, int), t) for name, (shape, t) in layouts.items()}


def attempts(layouts: Layouts, ids: int = 50, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Inputs to try until a graph accepts some. Those most likely to show a fault come first."""
    rng = np.random.default_rng(seed)
    yield varied_inputs(layouts, rng, ids)
    yield varied_inputs(layouts, rng)
    yield positive_inputs(layouts)
    yield zero_inputs(layouts)


def _as_type(array: Any, dtype: np.dtype[Any]) -> Any:
    return np.asarray(array.astype(str) if dtype.kind == "O" else array).astype(dtype)


def compared(result: Any, wanted: Any, tolerance: float | None = None) -> tuple[float, str | None]:
    """The largest error, and how the two differ if that is more than rounding.

    Integers and strings must be equal. Floats may differ by `tolerance` times the largest value
    in `wanted`, or by `tolerance` if that is more. Its default suits the CPU and the type.
    """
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


def allowed_error(wanted: Any, tolerance: float | None = None) -> float:
    """The largest error in an array of floats that passes for rounding."""
    # The huge values of masked positions must not excuse errors in the others.
    scale = np.abs(wanted[np.abs(wanted) < _MASKED]).max(initial=1)
    return _relative(wanted, tolerance) * float(scale)


def _relative(wanted: Any, tolerance: float | None) -> float:
    if tolerance is None:
        return HALF_TOLERANCE if wanted.dtype == np.float16 else _TOLERANCE
    return tolerance
