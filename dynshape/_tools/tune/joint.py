"""Chooses combinations of sizes, where a grid would also pay for those that no request needs.

This is facility location, which has no quick exact solution. From the best grid, and from a greedy
choice, it exchanges one bucket at a time for the best there is, until that gains nothing.
"""

from collections.abc import Callable
from functools import reduce
from itertools import product

import numpy as np

from dynshape._tools.tune.problem import Combinations, Floats, Ints, Problem
from dynshape._tools.tune.search import Search

MOST_COMBINATIONS = 128

_CELLS = 2**14  # The search sees each dim coarsely enough to have about this many sizes in all.
_EXCHANGES = 256


class JointSearch:
    """`corner` holds sizes that one bucket must reach, whatever the traffic."""

    def __init__(
        self, problem: Problem, corner: Ints, grids: Search, tick: Callable[[], object]
    ) -> None:
        self._problem, self._grids, self._tick = problem, grids, tick
        free, finest = list(problem.free), problem.padded(problem.candidates)
        self._needs = np.vstack([finest[:, free], corner])
        self._axes = _coarse_axes(self._needs)
        self._shape = tuple(map(len, self._axes))
        sizes = np.stack(np.meshgrid(*self._axes, indexing="ij"), axis=-1)
        self._prices = problem.prices(sizes.reshape(-1, len(free))).reshape(self._shape)
        # A request weighs more if it is larger along the dims that are not tuned.
        weights = problem.counts * problem.costs(finest) / problem.prices(finest[:, free])
        cells, where = np.unique(self._cells(self._needs), axis=0, return_inverse=True)
        self._points, self._weights = cells, np.bincount(where.ravel(), np.append(weights, 0))

    def cheapest(self, budget: int) -> Combinations:
        """At most `budget` combinations, which cost no more than the best grid of as many."""
        if len(every := np.unique(self._needs, axis=0)) <= budget:
            return self._tightened(every)
        layout = self._grids.cheapest(budget)
        grid = self._tightened(np.array([*product(*(layout[d] for d in self._problem.free))]))
        starts = self._cells(grid), np.array([self._shape]) - 1
        found = [self._tightened(self._sizes(self._improved(x, budget))) for x in starts]
        return min([grid, *found], key=self._problem.total)

    def _improved(self, chosen: Ints, budget: int) -> Ints:
        for _ in range(budget - len(chosen)):
            chosen = self._with_best_addition(chosen)
        least, unchanged = self._total(chosen), 0
        for _ in range(_EXCHANGES):
            chosen = self._with_best_addition(chosen[1:])  # It goes last, so each has its turn.
            total = self._total(chosen)
            least, unchanged = (total, 0) if total < least * (1 - 1e-9) else (least, unchanged + 1)
            if unchanged >= len(chosen):
                break
        return chosen

    def _with_best_addition(self, chosen: Ints) -> Ints:
        """`chosen` and the bucket that saves most, of those that leave no request unserved."""
        paid = self._paid(chosen)
        homeless = self._points[np.isinf(paid)].max(axis=0, initial=0)
        paid = np.minimum(paid, self._prices.max())
        savings = np.zeros(self._shape)
        for price in np.unique(paid):
            held = np.zeros(self._shape)
            held[tuple(self._points[paid == price].T)] = self._weights[paid == price]
            held = reduce(np.cumsum, range(held.ndim), held)
            savings += held * np.maximum(price - self._prices, 0)
        allowed = savings[tuple(slice(start, None) for start in homeless)]
        self._tick()
        return np.vstack([chosen, homeless + np.unravel_index(allowed.argmax(), allowed.shape)])

    def _paid(self, chosen: Ints) -> Floats:
        """The price of each request's cheapest bucket."""
        fits = (self._points[:, None] <= chosen).all(axis=2)
        prices = np.where(fits, self._prices[tuple(chosen.T)], np.inf)
        return np.asarray(prices.min(axis=1, initial=np.inf))

    def _total(self, chosen: Ints) -> float:
        return float(self._paid(chosen) @ self._weights)

    def _tightened(self, buckets: Ints) -> Combinations:
        """The buckets, each shrunk to the requests that use it, or dropped if none does."""
        while True:
            taken = self._problem.cheapest_of(buckets, self._needs)
            groups = (self._needs[taken == index] for index in np.unique(taken))
            tight = np.unique([group.max(axis=0) for group in groups], axis=0)
            if np.array_equal(tight, buckets):
                return buckets
            buckets = tight

    def _cells(self, sizes: Ints) -> Ints:
        return np.column_stack([*map(np.searchsorted, self._axes, sizes.T)])

    def _sizes(self, cells: Ints) -> Ints:
        return np.column_stack([*map(np.take, self._axes, cells.T)])


def _coarse_axes(needs: Ints) -> list[Ints]:
    """For each dim, an evenly spread sample of its sizes that includes the largest.

    A dim with few sizes leaves more of `_CELLS` for the others.
    """
    axes = [np.unique(column) for column in needs.T]
    room = float(_CELLS)
    for done, dim in enumerate(sorted(range(len(axes)), key=lambda dim: len(axes[dim]))):
        count = max(min(len(axes[dim]), int(room ** (1 / (len(axes) - done)))), 1)
        places = np.linspace(len(axes[dim]) - 1, 0, count).round().astype(int)
        axes[dim], room = axes[dim][places[::-1]], room / count
    return axes
