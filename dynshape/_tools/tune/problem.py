"""The choice of buckets as numbers alone, and its exact solution for one dim.

A problem has requests, candidate sizes, and a cost: a request's elements, or its measured time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_FAN_OUT = 8

PaddedShapes = tuple[Ints, ...]
"""Ascending bucket sizes for each dim."""

Combinations = Ints
"""A row for each bucket, with a column for each free dim."""

Choice = PaddedShapes | Combinations


@dataclass(frozen=True)
class Partition:
    """Which candidates are buckets, as ascending indices that end with the last, and the cost."""

    chosen: Ints
    cost: float


def best_partitions(demand: Floats, price: Floats) -> Iterator[Partition]:
    """The best partition with at most 1, 2, 3 ... buckets, up to one for every candidate.

    Both arguments have a row for each candidate size, in ascending order. The requests whose
    smallest fit is candidate `i` cost `demand[i] @ price[j]` in bucket `j`, and that must not fall
    as `j` grows. Each further bucket takes O(n log n) time.

    >>> sizes, requests = np.array([[10.0], [12.0], [99.0]]), np.ones((3, 1))
    >>> [(best.chosen.tolist(), best.cost) for best in best_partitions(requests, sizes)]
    [([2], 297.0), ([1, 2], 123.0), ([0, 1, 2], 121.0)]
    """
    none = np.zeros((1, demand.shape[1]))
    served = np.vstack([none, demand.cumsum(axis=0)])
    price = np.vstack([none, price])
    cost = np.r_[0.0, np.full(len(demand), np.inf)]
    starts = []
    for _ in range(len(demand)):
        cost, start = _add_bucket(cost, served, price)
        starts.append(start.astype(np.int32))  # These are most of the memory.
        ends = [len(demand)]
        for earlier in reversed(starts):
            if end := int(earlier[ends[-1]]):
                ends.append(end)
        yield Partition(np.array(ends[::-1]) - 1, float(cost[-1]))


def _add_bucket(cost: Floats, served: Floats, price: Floats) -> tuple[Floats, Ints]:
    """For each `end`: the least cost of the first `end` candidates, given one bucket more than
    `cost` had, and where the range of that last bucket starts.

    Since prices never fall, the best start never moves left as the end moves right. So a few ends
    are solved first, and each narrows the search for those between them.
    """
    n = len(cost) - 1
    best, start = np.zeros(n + 1), np.zeros(n + 1, np.int64)
    stride = 1
    while stride * _FAN_OUT <= n:
        stride *= _FAN_OUT
    while stride:
        ends = np.arange(stride, n + 1, stride)
        solved = stride * _FAN_OUT
        left, right = ends // solved * solved, -(-ends // solved) * solved
        low = start[left]
        high = np.where(right <= n, start[np.minimum(right, n)], n).clip(low, ends - 1)

        widths = high - low + 1
        offsets = widths.cumsum() - widths
        starts = np.arange(widths.sum()) + (low - offsets).repeat(widths)
        last_bucket = served[ends].repeat(widths, axis=0) - served.take(starts, axis=0)
        totals = cost[starts] + np.einsum("ij,ij->i", last_bucket, price[ends].repeat(widths, 0))

        best[ends] = np.minimum.reduceat(totals, offsets)
        winners = np.flatnonzero(totals == best[ends].repeat(widths))
        start[ends] = starts[winners[winners.searchsorted(offsets)]]
        stride //= _FAN_OUT
    return best, start


class Cost(Protocol):
    """A cost that never falls as a size grows, in a form that lets one dim vary alone.

    For any `dim`, the cost is the dot product of a row of `weights` and a row of `basis`.
    """

    def weights(self, sizes: Ints, dim: int) -> Floats:
        """What all the other dims contribute: one row for each row of `sizes`."""

    def basis(self, sizes: Ints, dim: int) -> Floats:
        """What `dim` contributes: one row for each of these sizes of it."""


class PaddedSize:
    """The product of the sizes."""

    def weights(self, sizes: Ints, dim: int) -> Floats:
        others = np.delete(sizes, dim, axis=1)
        return np.asarray(others.prod(axis=1, dtype=np.float64, keepdims=True))

    def basis(self, sizes: Ints, dim: int) -> Floats:
        return sizes.astype(np.float64)[:, None]


@dataclass(frozen=True)
class Latency:
    """Seconds, interpolated linearly between those measured at each combination of `knots`."""

    knots: Sequence[Ints]
    seconds: Floats

    @classmethod
    def from_timings(cls, knots: Sequence[Ints], seconds: Floats) -> "Latency":
        """Smooth raw timings, in which infinity stands for sizes that the model rejects."""
        # Noise only ever adds time, so a run that a larger one beat takes the larger one's time.
        seconds = np.flip(seconds)
        for dim in range(seconds.ndim):
            seconds = np.minimum.accumulate(seconds, axis=dim)
        seconds = np.minimum(np.flip(seconds), seconds[np.isfinite(seconds)].max())
        # Between equal times, prefer less padding.
        elements = np.prod(np.meshgrid(*knots, indexing="ij"), axis=0, dtype=np.float64)
        return cls(knots, seconds + 1e-3 * seconds.min() * elements / elements.max())

    def weights(self, sizes: Ints, dim: int) -> Floats:
        operands: list[Any] = [self.seconds, list(range(self.seconds.ndim))]
        row = self.seconds.ndim
        for other in range(self.seconds.ndim):
            if other != dim:
                operands += [self.basis(sizes[:, other], other), [row, other]]
        return np.asarray(np.einsum(*operands, np.ones(len(sizes)), [row], [row, dim]))

    def basis(self, sizes: Ints, dim: int) -> Floats:
        knots = self.knots[dim]
        return np.column_stack([np.interp(sizes, knots, peak) for peak in np.eye(len(knots))])


@dataclass(frozen=True)
class Problem:
    """`counts[i]` requests have the sizes `sizes[i]`, all at least 1.

    Each `free` dim takes its last candidate and any of the others. The rest take all of theirs.
    """

    names: tuple[str, ...]
    sizes: Ints
    counts: Floats
    candidates: PaddedShapes
    free: tuple[int, ...]
    cost: Cost = PaddedSize()  # noqa: RUF009 (it has no state)

    def total(self, layout: Choice) -> float:
        """What all the requests cost in these buckets."""
        return float((self.costs(self.padded(layout)) * self.counts).sum())

    def waste(self, layout: Choice) -> float:
        """That total, over the total with no padding."""
        return self.total(layout) / self._unpadded_total

    def best_along(self, dim: int, layout: PaddedShapes) -> Iterator[Partition]:
        """The best 1, 2, 3 ... buckets for one dim, while the others keep theirs."""
        candidates = self.candidates[dim]
        weights = self.cost.weights(self.padded(layout), dim) * self.counts[:, None]
        demand = [np.bincount(self._fits[dim], column, len(candidates)) for column in weights.T]
        return best_partitions(np.column_stack(demand), self.cost.basis(candidates, dim))

    def padded(self, layout: Choice) -> Ints:
        """The bucket of each request."""
        if isinstance(layout, tuple):
            dims = zip(layout, self.candidates, self._fits, strict=True)
            return np.column_stack([sizes[sizes.searchsorted(c)][fits] for sizes, c, fits in dims])
        sizes, free = self.padded(self.candidates), list(self.free)
        sizes[:, free] = layout[self.cheapest_of(layout, sizes[:, free])]
        return sizes

    def costs(self, sizes: Ints) -> Floats:
        """The cost of one run at each row of sizes."""
        parts = self.cost.weights(sizes, 0) * self.cost.basis(sizes[:, 0], 0)
        return np.asarray(parts.sum(axis=1))

    def prices(self, buckets: Combinations) -> Floats:
        """The cost of one run in each bucket, with the dims that are not free at their largest."""
        sizes = np.tile([each[-1] for each in self.candidates], (len(buckets), 1))
        sizes[:, list(self.free)] = buckets
        return self.costs(sizes)

    def cheapest_of(self, buckets: Combinations, needs: Combinations) -> Ints:
        """For each need, the index of the cheapest bucket that holds it."""
        taken = np.zeros(len(needs), np.int64)
        for index in np.argsort(self.prices(buckets))[::-1]:
            taken[(needs <= buckets[index]).all(axis=1)] = index
        return taken

    @cached_property
    def _fits(self) -> list[Ints]:
        """For each dim, the index of every request's smallest candidate."""
        return [
            c.searchsorted(sizes) for c, sizes in zip(self.candidates, self.sizes.T, strict=True)
        ]

    @cached_property
    def _unpadded_total(self) -> float:
        return float((self.costs(self.sizes) * self.counts).sum())
