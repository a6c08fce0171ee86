"""The magnitudes of the large weights, which the walk leaves on disk and presumes finite."""

import math
from collections.abc import Collection, Mapping

from dynshape._compile.ir.facts import FINITE, Fact, Tensor
from dynshape._model import Model
from dynshape._sizes import Point, product

_MOST_SCANNED_ELEMENTS = 1 << 26


class Weights:
    """Reads each at most once. One that holds NaN or infinity has a magnitude of infinity."""

    def __init__(self, model: Model, constants: Mapping[str, Fact]) -> None:
        stored = (x for x in constants.values() if isinstance(x, Tensor) and x.span == FINITE)
        self._model, self._largest = model, dict[str, float]()
        self._counts = {x.name: Point({})(product(x.shape)) for x in stored}

    def largest(self, name: str) -> float:
        """Infinity for a tensor that is no such weight."""
        if name in self._counts and name not in self._largest:
            array = self._model.array(name)
            ends = float(array.min(initial=0)), float(array.max(initial=0))
            self._largest[name] = max(map(abs, ends)) if all(map(math.isfinite, ends)) else math.inf
        return self._largest.get(name, math.inf)

    def among(self, names: Collection[str]) -> dict[str, float]:
        """The magnitude of each weight that is named. Too many to read all count as infinite."""
        own = [name for name in names if name in self._counts]
        are_few = sum(map(self._counts.__getitem__, own)) <= _MOST_SCANNED_ELEMENTS
        return {name: self.largest(name) if are_few else math.inf for name in own}
