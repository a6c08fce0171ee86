"""The choice of buckets as numbers alone: requests, candidate sizes and a cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dynshape._tools.tune.cost import Cost, PaddedSize
from dynshape._tools.tune.partition import Floats, Ints, Partition, best_partitions

PaddedShapes = tuple[Ints, ...]
"""Ascending bucket sizes for each dim."""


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

    def total(self, layout: PaddedShapes) -> float:
        """What all the requests cost in these buckets."""
        return self._total(self._padded(layout))

    def waste(self, layout: PaddedShapes) -> float:
        """That total, over the total with no padding."""
        return self.total(layout) / self._unpadded_total

    def best_along(self, dim: int, layout: PaddedShapes) -> Iterator[Partition]:
        """The best 1, 2, 3 ... buckets for one dim, while the others keep theirs."""
        candidates = self.candidates[dim]
        weights = self.cost.weights(self._padded(layout), dim) * self.counts[:, None]
        demand = [np.bincount(self._fits[dim], column, len(candidates)) for column in weights.T]
        return best_partitions(np.column_stack(demand), self.cost.basis(candidates, dim))

    @cached_property
    def _fits(self) -> list[Ints]:
        """For each dim, the index of every request's smallest candidate."""
        return [
            c.searchsorted(sizes) for c, sizes in zip(self.candidates, self.sizes.T, strict=True)
        ]

    @cached_property
    def _unpadded_total(self) -> float:
        return self._total(self.sizes)

    def _padded(self, layout: PaddedShapes) -> Ints:
        dims = zip(layout, self.candidates, self._fits, strict=True)
        return np.column_stack(
            [buckets[buckets.searchsorted(c)][fits] for buckets, c, fits in dims]
        )

    def _total(self, sizes: Ints) -> float:
        each = (self.cost.weights(sizes, 0) * self.cost.basis(sizes[:, 0], 0)).sum(axis=1)
        return float((each * self.counts).sum())
