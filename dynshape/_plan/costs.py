"""What a run and a compile cost: guessed from the graph, and scaled by what was measured."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np

from dynshape._compile.passes import Static, Tensor
from dynshape._sizes import Point, at_bucket, product

_LEAST_OVERHEAD = 10e-6  # Seconds that any run takes.
_LEAST_SHARE = 0.1  # Of a run's time, for its work and for its overhead, whatever noise suggests.


class Work:
    """The elements that a stage reads and computes in a bucket. A run's time grows with them."""

    def __init__(self, stage: Static) -> None:
        program = stage.program
        made = (program.tensors.get(name) for step in program.steps for name in step.outputs)
        shapes = Counter(x.shape for x in (*stage.inputs.values(), *made) if isinstance(x, Tensor))
        self._terms = [(at_bucket(product(shape)), count) for shape, count in shapes.items()]

    def __call__(self, bucket: Mapping[str, Any]) -> Any:
        """The sizes may be arrays, for several buckets at once."""
        point = Point(bucket)
        return 1.0 + sum(1.0 * point.scalar(size) * count for size, count in self._terms)


class Timings:
    """Seconds as a straight line over work, through the fastest run of each graph."""

    def __init__(self) -> None:
        self.fastest: dict[float, float] = {}  # By work.
        self.compiles: list[float] = []
        self.loads: list[float] = []
        self._ran_once: set[float] = set()

    def improve(self, work: float, seconds: float) -> None:
        """Some providers compile in a graph's first run, so its excess is part of the price."""
        if work in self._ran_once and self.compiles:
            self._ran_once.remove(work)
            self.compiles[-1] += self.fastest[work] - seconds
        elif work not in self.fastest:
            self._ran_once.add(work)
        self.fastest[work] = seconds

    @property
    def compile_seconds(self) -> float:
        return fmean(self.compiles or self.loads or [0.0])

    @property
    def load_seconds(self) -> float:
        return fmean(self.loads) if self.loads else self.compile_seconds / 10

    def line(self) -> tuple[float, float]:
        """The seconds that any run takes, and those for each unit of work."""
        return _fitted(tuple(self.fastest.items()))


@lru_cache(maxsize=64)
def _fitted(points: tuple[tuple[float, float], ...]) -> tuple[float, float]:
    if not points:
        return _LEAST_OVERHEAD, 1e-10
    work, seconds = np.array(points).T
    rate = (seconds / work).min()
    overhead = 0.0
    if work.max() > 1.5 * work.min():
        # Each error counts relative to its run, or the largest graph would decide alone.
        slope, overhead = np.polyfit(work, seconds, 1, w=1 / seconds)
        rate = np.clip(slope, _LEAST_SHARE * rate, rate / (1 - _LEAST_SHARE))
    return max(overhead, _LEAST_SHARE * seconds.min(), _LEAST_OVERHEAD), float(rate)
