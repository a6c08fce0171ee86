"""Testing a plan's guards on a real request."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dynshape._plan.values import Guard
from dynshape._serve.cell import Cell, is_finite

_FLAGS = ("no_flag", "zero")  # These test outputs that the model does not have.


class Detour(Exception):
    """The request needs another route: it broke a `guard`, or else its graph is not ready yet."""

    def __init__(self, guard: Guard | None = None) -> None:
        self.guard = guard


class Guards:
    """The guards of one graph, by the moment at which they are tested."""

    __slots__ = ("_nan_flag", "after", "before", "fetched", "of_rows", "on_failure")

    def __init__(self, guards: Iterable[Guard]) -> None:
        self.of_rows = [each for each in guards if each.scope == "row"]
        own = [each for each in guards if each.scope == "request"]
        self.before = [each for each in own if each.reads_inputs]
        self.after = [each for each in own if each.test in ("no_nan", *_FLAGS)]
        self._nan_flag = next((each for each in own if each.test == "no_flag"), None)
        self.on_failure = next((each for each in own if each.test == "runs"), None)
        # A NaN matters only in an output that the caller asks for. A flag is always needed.
        self.fetched = [name for each in own if each.test in _FLAGS for name in each.names]

    def is_flagged(self, outputs: Mapping[str, Any]) -> bool:
        """Whether a run has set the NaN flag, which does not say for which of its pieces."""
        return bool(self._nan_flag and not holds(self._nan_flag, outputs[self._nan_flag.names[0]]))

    def failure(self, error: Exception) -> Exception:
        """What to raise for a failed run: a `Detour` if a guard covers it, or else the error."""
        return Detour(self.on_failure) if self.on_failure else error


def check(guards: Iterable[Guard], values: Mapping[str, Any]) -> None:
    """Raise `Detour` for the first guard that some of these values break."""
    for guard in guards:
        if not all(holds(guard, values[name]) for name in guard.names if name in values):
            raise Detour(guard)


def holds(guard: Guard, x: Any) -> bool:
    match guard.test:
        case "finite" if x.dtype.kind in "iu":
            x, most = np.asarray(x), guard.largest_integer
            return not x.size or (int(x.min()) > -most and int(x.max()) < most)
        case "finite":
            return x.is_finite if isinstance(x, Cell) else is_finite(x)
        case "numbers" if isinstance(x, Cell):
            return x.is_finite or holds(guard, np.asarray(x))
        case "nonzero":
            return bool(np.asarray(x).all())
        case "zero":
            return not x.any()
        case _:
            return not (x.size and math.isnan(x.max()))
