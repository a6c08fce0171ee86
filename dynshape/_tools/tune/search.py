"""Spends a budget of combinations on the dims of a problem.

With one free dim the answer is exact. With several, the budget is first shared out among them
(12 as 1 x 12, 2 x 6, 3 x 4 ...). Each promising share is then solved exactly if that is quick,
and otherwise by re-solving one dim at a time until none can improve.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import combinations, islice, product

import numpy as np

from dynshape._tools.tune.problem import Choice, Ints, PaddedShapes, Partition, Problem

Share = dict[int, int]
"""How many buckets each free dim gets."""

_SHARES_TRIED = 24
_EXHAUSTIVE_WORK = 1_000_000  # For one share, in about microseconds.
_ROUNDING = 1 + 1e-12
_WORTHWHILE = 1 + 1e-4


class Search:
    """Finds layouts for one problem. `tick` is called after each small step."""

    def __init__(self, problem: Problem, tick: Callable[[], object] = lambda: None) -> None:
        self._problem = problem
        self._tick = tick
        self._choices = {dim: len(problem.candidates[dim]) for dim in problem.free}
        # Each dim's best buckets while the others are as fine as can be, computed on demand.
        self._alone = {dim: problem.best_along(dim, problem.candidates) for dim in problem.free}
        self._alone_so_far: dict[int, list[Partition]] = defaultdict(list)
        self._improved: dict[Hashable, Ints] = {}

    def cheapest(self, budget: int) -> PaddedShapes:
        """The layout of least cost whose free dims make at most `budget` combinations."""
        if budget >= math.prod(self._choices.values()):
            return self._problem.candidates
        if len(self._choices) == 1:
            return self._independent(dict.fromkeys(self._choices, budget))
        best, least = self._problem.candidates, math.inf
        for share in self._shares(budget):
            lower_bound = max(self._best_alone(dim, n).cost for dim, n in share.items())
            if lower_bound < least:
                layout = self._solve(share)
                if (total := self._problem.total(layout)) < least:
                    best, least = layout, total
        return best

    def _shares(self, budget: int) -> list[Share]:
        """The ways to spend the whole budget, best first as if dims were independent."""

        def estimate(share: Share) -> float:
            return sum(math.log(self._best_alone(dim, n).cost) for dim, n in share.items())

        def is_full(share: Share) -> bool:
            used = math.prod(share.values())
            return all(
                n == self._choices[dim] or used // n * (n + 1) > budget for dim, n in share.items()
            )

        by_room: dict[int, list[Share]] = {budget: [{}]}
        for dim, choices in self._choices.items():
            extended: dict[int, list[Share]] = defaultdict(list)
            for room, shares in by_room.items():
                # Of the numbers that leave the same room, only the largest is of interest.
                for left, n in {room // n: n for n in range(1, min(room, choices) + 1)}.items():
                    extended[left] += [{**share, dim: n} for share in shares]
            by_room = {
                room: heapq.nsmallest(4 * _SHARES_TRIED, shares, key=estimate)
                for room, shares in extended.items()
            }
        shares = [share for shares in by_room.values() for share in shares]
        return heapq.nsmallest(_SHARES_TRIED, [*filter(is_full, shares)] or shares, key=estimate)

    def _solve(self, share: Share) -> PaddedShapes:
        ways = {dim: math.comb(self._choices[dim] - 1, n - 1) for dim, n in share.items()}
        hardest = max(ways, key=ways.__getitem__)
        one_solve = share[hardest] * (self._choices[hardest] + 200) + len(self._problem.sizes) // 10
        if math.prod(ways.values()) // ways[hardest] * one_solve <= _EXHAUSTIVE_WORK:
            others = {dim: n for dim, n in share.items() if dim != hardest}
            layouts = (self._improve(x, hardest, share[hardest]) for x in self._every(others))
        else:
            layouts = (self._descend(share, first) for first in share)
        return min(layouts, key=self._problem.total)

    def _every(self, share: Share) -> Iterator[PaddedShapes]:
        """Every way to choose that many buckets for these dims."""
        candidates = self._problem.candidates
        picks = [combinations(candidates[dim][:-1], n - 1) for dim, n in share.items()]
        for pick in product(*picks):
            chosen = zip(share, pick, strict=True)
            yield _replaced(candidates, {d: np.array([*b, candidates[d][-1]]) for d, b in chosen})

    def _descend(self, share: Share, first: int) -> PaddedShapes:
        """Re-solve the dims in turn, starting with `first`, until a round gains next to nothing."""
        layout, total = self._independent(share), math.inf
        while True:
            for dim in sorted(share, key=lambda dim: dim != first):
                layout = self._improve(layout, dim, share[dim])
            before, total = total, self._problem.total(layout)
            if total * _WORTHWHILE >= before:
                return layout

    def _improve(self, layout: PaddedShapes, dim: int, n: int) -> PaddedShapes:
        """The best `n` buckets for one dim, while the others keep theirs."""
        key = dim, n, tuple(layout[other].tobytes() for other in self._choices if other != dim)
        if key not in self._improved:
            for partition in islice(self._problem.best_along(dim, layout), n):
                self._improved[key] = self._problem.candidates[dim][partition.chosen]
                self._tick()
        return _replaced(layout, {dim: self._improved[key]})

    def _independent(self, share: Share) -> PaddedShapes:
        candidates = self._problem.candidates
        chosen = {dim: candidates[dim][self._best_alone(dim, n).chosen] for dim, n in share.items()}
        return _replaced(candidates, chosen)

    def _best_alone(self, dim: int, n: int) -> Partition:
        known = self._alone_so_far[dim]
        while len(known) < n:
            known.append(next(self._alone[dim]))
            self._tick()
        return known[n - 1]


def fewest(
    problem: Problem, cheapest: Callable[[int], Choice], max_waste: float, budget: int
) -> Choice | None:
    """The choice of the fewest buckets that wastes no more, if `budget` allows one."""

    def suffices(choice: Choice) -> bool:
        return problem.waste(choice) <= max_waste * _ROUNDING

    too_few, enough = 0, 1
    while not suffices(best := cheapest(enough)):
        if enough >= budget:
            return None
        too_few, enough = enough, min(2 * enough, budget)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if suffices(choice := cheapest(middle)):
            enough, best = middle, choice
        else:
            too_few = middle
    return best


def _replaced(layout: PaddedShapes, changes: dict[int, Ints]) -> PaddedShapes:
    return tuple(changes.get(dim, buckets) for dim, buckets in enumerate(layout))
