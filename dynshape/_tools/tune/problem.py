"""The choice of buckets as numbers alone: requests, candidate sizes and a cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dynshape._tools.tune.cost import Cost, PaddedSize
from dynshape._tools.tune.partition import Floats, Ints, Partition, best_partitions

PaddedShapes = tuple[Ints, ...]
"""Ascending bucket sizes for each dim."""

Combinations = Ints
"""A row for each bucket, with a column for each free dim."""

Choice = PaddedShapes | Combinations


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
        """Of one run at each row of sizes."""
        parts = self.cost.weights(sizes, 0) * self.cost.basis(sizes[:, 0], 0)
        return np.asarray(parts.sum(axis=1))

    def prices(self, buckets: Combinations) -> Floats:
        """Of one run in each, with the dims that are not free at their largest."""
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
