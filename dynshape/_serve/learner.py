"""The policy of "adaptive" dims: compile only when it pays.

It is the ski-rental rule. Padding is the rent, a compile is the price, and a tighter graph is
bought once the rent that it would have saved so far reaches its price. This module only takes sizes
and measured times, so it can be simulated with no model.

A *need* is the tightest bucket for a request. A *way* serves one, in one part or in several.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dynshape._plan.tiles import MOST_PIECES

SizeTuple = tuple[int, ...]

MOST_LOADED = 16

_MOST_NEEDS = 256
# Factors by which a new bucket may exceed the sizes seen. Infinity means the dim's maximum.
_GROWTHS = (math.inf, 4, 2, 1.5, 1.25)
_FEW_PARTS = 64
_FEW_GRAPHS = 3  # Each holds memory and threads, so past this many their price rises in step.
_LEAST_HORIZON = 32  # Requests that a new graph is expected to serve.
# The share of all run time that replacing a graph must save. With less, noise would cause swaps.
_WORTH_A_SWAP = 0.1
_LEAST_OVERHEAD = 10e-6  # Seconds that any run takes.
# Whatever noisy timings suggest, work and overhead each take at least this share of a run.
_LEAST_SHARE = 0.1


class Part(NamedTuple):
    """So many runs of one graph, each on `size` positions of the dim that can be cut."""

    bucket: SizeTuple
    size: int
    runs: int


@dataclass(frozen=True)
class Space:
    """The dims of one stage. One that is not adaptive has its bucket chosen already."""

    adaptive: Sequence[bool]
    maxima: Sequence[float]
    cut: int | None  # A dim along which requests can be cut.
    work: Callable[[Any], Any]  # Of a bucket, whose sizes may be arrays.


class Timings:
    """Estimates a run's seconds as a line over its work, fitted to each graph's fastest run."""

    def __init__(self) -> None:
        self.fastest: dict[float, float] = {}  # By work.
        self.compiles: list[float] = []
        self.loads: list[float] = []
        self.ran_once: set[float] = set()

    def improve(self, work: float, seconds: float) -> None:
        """Record the time of a run.

        Some providers compile during a graph's first run, so what that run took beyond the second
        is counted as compile time.
        """
        if work not in self.fastest:
            self.ran_once.add(work)
        elif work in self.ran_once:
            self.ran_once.discard(work)
            if self.compiles:
                self.compiles[-1] += max(self.fastest[work] - seconds, 0)
        self.fastest[work] = min(seconds, self.fastest.get(work, seconds))

    def is_settled(self, work: float) -> bool:
        """Whether the time of a graph comes from a later run than its first."""
        return work in self.fastest and work not in self.ran_once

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


class Learner:
    def __init__(self, space: Space, capacity: int = MOST_LOADED) -> None:
        self.space, self.capacity = space, capacity
        self.timings = Timings()
        self.stored: set[SizeTuple] = set()  # Buckets that only have to be loaded.
        self._seen: dict[SizeTuple, int] = {}
        self._works: dict[SizeTuple, float] = {}
        self._elapsed = self._next_review = 0.0

    def work(self, bucket: SizeTuple) -> float:
        if bucket not in self._works:
            self._works[bucket] = float(self.space.work(bucket))
        return self._works[bucket]

    def expect(self, need: SizeTuple) -> None:
        """Record a need, so that later buckets are chosen to serve it too."""
        if need not in self._seen:
            if len(self._seen) >= _MOST_NEEDS:
                self._thin()
            self._seen[need] = 0

    def forget(self, work: float) -> None:
        """Plan no graph for the needs of this much work or more, which cannot be served."""
        self._seen = {need: n for need, n in self._seen.copy().items() if self.work(need) < work}

    def served(self, need: SizeTuple, seconds: float, work: float | None, runs: int) -> bool:
        """Count a request, which took `runs` runs of a graph of this work. Returns `is_due`."""
        self._seen[need] = self._seen.get(need, 0) + 1
        self._elapsed += seconds
        timings = self.timings
        if work and (
            seconds < runs * timings.fastest.get(work, math.inf) or work in timings.ran_once
        ):
            timings.improve(work, seconds / runs)
        return self._elapsed >= self._next_review

    @property
    def is_due(self) -> bool:
        """Whether it is time to ask for `tighter`."""
        return self._elapsed >= self._next_review

    def way(self, need: SizeTuple, graphs: Collection[SizeTuple]) -> tuple[float, list[Part]]:
        """The cheapest way through these graphs and its seconds, which are infinite if none is."""
        (overhead, rate), cut = self.timings.line(), self.space.cut
        usable = [(g, overhead + rate * self.work(g)) for g in graphs if self._holds(g, need)]
        known: dict[int, tuple[float, list[Part]]] = {0: (0.0, [])}

        def cheapest(size: int) -> tuple[float, list[Part]]:
            if size not in known:
                ways = [(math.inf, list[Part]())]
                for graph, seconds in usable:
                    most = size if cut is None else min(graph[cut], size)
                    rest, parts = cheapest(size % most)
                    count = size // most
                    ways.append((count * seconds + rest, [Part(graph, most, count), *parts]))
                known[size] = min(ways, key=lambda way: way[0])
            return known[size]

        return cheapest(1 if cut is None else need[cut])

    def stored_for(self, need: SizeTuple) -> list[SizeTuple]:
        """The stored buckets that a need may use.

        Other settings may have left buckets above a maximum. Only a need above it takes those.
        """
        limits = np.where(np.greater(need, self.space.maxima), math.inf, self.space.maxima)
        return [bucket for bucket in self.stored if (limits >= bucket).all()]

    def loses_more_than_a_compile(
        self, need: SizeTuple, parts: Sequence[Part], graphs: int
    ) -> bool:
        """Whether this one request would be done sooner if it waited for a graph of its own.

        Only a graph that has run twice tells, since some providers compile in the first run.
        """
        if graphs >= self.capacity:  # A swap must be worth more than one request.
            return False
        works = [(self.work(part.bucket), part.runs) for part in parts]
        if not (self.timings.compiles and all(self.timings.is_settled(work) for work, _ in works)):
            return False
        seconds = sum(self.timings.fastest[work] * runs for work, runs in works)
        overhead, rate = self.timings.line()
        in_proportion = seconds * self.work(need) / sum(work * runs for work, runs in works)
        return seconds - max(in_proportion, overhead + rate * self.work(need)) > self._price(graphs)

    def is_worth_cutting(self, parts: Sequence[Part]) -> bool:
        """False for so many parts that starting their runs would take longer than a compile."""
        runs, (overhead, _) = sum(part.runs for part in parts), self.timings.line()
        return runs <= _FEW_PARTS or runs <= min(
            self.timings.compile_seconds / overhead, MOST_PIECES
        )

    def covers(self, need: SizeTuple, can_cut: bool = True) -> Iterator[SizeTuple]:
        """Buckets for a need that no graph serves, best first. The model may refuse some.

        Each holds the sizes seen so far, and has room to grow. None is so large that the padding of
        this one request takes longer than a compile. So if a slow model sees 2000 x 200 and then
        200 x 2000, it gets a graph for each, and not one of 2000 x 2000.
        """
        self.expect(need)
        needs, counts = self._history()
        alike = ((needs == need) | self.space.adaptive).all(axis=1)
        (_, rate), price = self.timings.line(), self.timings.compile_seconds
        shape = need
        if (cut := self.space.cut) is not None:
            sizes = {need[cut], int(needs[:, cut].min()), 1} if can_cut else {need[cut]}
            whole = self._grown(needs, 1, need)

            def run_time(size: int) -> float:
                bucket = np.array([_with(whole, cut, size)])
                return float((counts[alike] + 1) @ self._seconds(needs[alike], bucket)[:, 0])

            shape = _with(need, cut, min(sizes, key=run_time))
        runs = 1 if cut is None else -(-need[cut] // shape[cut])
        most = self.work(shape) + price / (rate * runs)
        near = self._near(needs, shape, most)
        buckets = [self._grown(near, growth, need) for growth in (*_GROWTHS, 1)]
        buckets = buckets if cut is None else [_with(b, cut, shape[cut]) for b in buckets]
        horizon = max(counts[alike].sum(), _LEAST_HORIZON)
        most = min(most, self.work(buckets[-2]) + price / (rate * horizon))
        yield from (bucket for bucket in dict.fromkeys(buckets) if self.work(bucket) <= most)
        yield need

    def tighter(
        self, graphs: Collection[SizeTuple]
    ) -> Iterator[tuple[SizeTuple, SizeTuple | None]]:
        """Buckets that would have paid by now, best first, each with a graph to drop for it."""
        needs, counts = self._history()
        now = np.array([self.way(tuple(need), graphs)[0] for need in needs.tolist()])
        counts = counts * np.isfinite(now)  # The others get a graph when they come again.
        now = np.nan_to_num(now, posinf=0)
        price = self._price(len(graphs))
        victim, kept, margin = None, now, 0.0
        if len(graphs) >= self.capacity:
            victim, margin = self.spare(graphs), _WORTH_A_SWAP * counts @ now
            rest = [graph for graph in graphs if graph != victim]
            kept = np.nan_to_num([self.way(tuple(n), rest)[0] for n in needs.tolist()], posinf=0)
        buckets = [b for b in self._candidates(needs, counts * now) if b not in graphs]
        shortfall = price
        if buckets and (victim or len(graphs) < self.capacity):
            then = np.minimum(self._seconds(needs, np.array(buckets)), kept[:, None])
            prices = [self.timings.load_seconds if b in self.stored else price for b in buckets]
            savings = (now[:, None] - then) * (counts > 0)[:, None]
            # Leave out the largest single saving: a bucket made to fit one request always suits
            # that request, which says nothing of later ones.
            profits = counts @ savings - savings.max(axis=0) - np.maximum(prices, margin)
            shortfall = -profits.max()
        # No graph can pay for itself before the shortfall has passed. Reviews take time too, so
        # they grow rarer as the session ages.
        self._next_review = self._elapsed + max(shortfall, min(self._elapsed / 16, 60.0))
        if shortfall < 0:
            for index in np.argsort(-profits)[: (profits > 0).sum()]:
                yield buckets[index], victim

    def spare(
        self, graphs: Collection[SizeTuple], keep: SizeTuple | None = None
    ) -> SizeTuple | None:
        """The graph that costs least to drop, among those whose needs another graph can serve."""
        needs, counts = self._history()
        listed = list(graphs)
        seconds = self._seconds(needs, np.array(listed))
        served = np.isfinite(seconds).any(axis=1)
        seconds, counts = seconds[served], counts[served]
        losses = {}
        for index, graph in enumerate(listed):
            without = np.delete(seconds, index, axis=1).min(axis=1, initial=math.inf)
            if graph != keep and np.isfinite(without).all():
                losses[graph] = counts @ without
        return min(losses, key=losses.__getitem__, default=None)

    def _price(self, graphs: int) -> float:
        """The price in seconds of one more graph, when this many are loaded."""
        return self.timings.compile_seconds * max(graphs / _FEW_GRAPHS, 1)

    def _history(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        seen = self._seen.copy()
        needs = np.array([*seen], np.int64).reshape(len(seen), len(self.space.adaptive))
        return needs, np.array([*seen.values()], float)

    def _holds(self, bucket: SizeTuple, need: SizeTuple) -> bool:
        sizes = enumerate(zip(bucket, need, self.space.adaptive, strict=True))
        return all(a == b or (free and (a > b or i == self.space.cut)) for i, (a, b, free) in sizes)

    def _seconds(self, needs: NDArray[np.int64], buckets: NDArray[np.int64]) -> Any:
        """The seconds that each need takes in each bucket, as an array [need, bucket]."""
        (overhead, rate), cut = self.timings.line(), self.space.cut
        a, b = buckets[None], needs[:, None]
        holds = (a == b) | ((a > b) & self.space.adaptive)
        runs: Any = 1
        if cut is not None:
            holds[..., cut], runs = True, -(-b[..., cut] // a[..., cut])
        seconds = runs * (overhead + rate * self.space.work(buckets.T))
        return np.where(holds.all(axis=2), seconds, math.inf)

    def _near(self, needs: NDArray[np.int64], bucket: SizeTuple, most: float) -> NDArray[np.int64]:
        """`bucket`, widened for each of the nearest needs that this much work can hold together."""
        grows = [free and dim != self.space.cut for dim, free in enumerate(self.space.adaptive)]
        wider = np.where(grows, np.maximum(needs, bucket), bucket)
        wider = wider[np.argsort([self.work(tuple(each)) for each in wider.tolist()])]
        together = np.maximum.accumulate(wider).tolist()
        return wider[[self.work(tuple(each)) <= most for each in together]]

    def _grown(self, held: NDArray[np.int64], growth: float, need: SizeTuple) -> SizeTuple:
        needs, _ = self._history()
        sizes = list(need)
        for dim in np.flatnonzero(self.space.adaptive).tolist():
            largest, most = int(held[:, dim].max()), self.space.maxima[dim]
            # What the sizes have in common, such as being multiples of 32, the model may require.
            step = int(np.gcd.reduce(needs[:, dim] - largest))
            factor = min(growth, _GROWTHS[1]) if most == math.inf else growth
            if not step or need[dim] * _GROWTHS[1] <= largest:  # Such as new tokens after a prompt.
                sizes[dim] = largest
            elif largest * factor >= most:
                sizes[dim] = max(int(most), largest)
            else:
                sizes[dim] = largest + int(largest * (factor - 1)) // step * step
        return tuple(sizes)

    def _candidates(
        self, needs: NDArray[np.int64], weights: NDArray[np.float64]
    ) -> list[SizeTuple]:
        """Buckets to consider: the stored ones, each need, and those that hold two needs or all."""
        costly = needs[np.argsort(-weights)[:16]]
        pairs = np.maximum(costly[:, None], needs[:: -(-len(needs) // 32)]).reshape(
            -1, needs.shape[1]
        )
        buckets = np.concatenate([needs, pairs, needs.max(axis=0, keepdims=True)])
        if (cut := self.space.cut) is not None:  # One row at a time wastes nothing along it.
            single = buckets.copy()
            single[:, cut] = 1
            buckets = np.concatenate([buckets, single])
        return list(dict.fromkeys([*self.stored, *map(tuple, buckets.tolist())]))

    def _thin(self) -> None:
        """Shorten the history by merging neighbouring pairs of the rarer needs."""
        seen = self._seen.copy()
        rare = sorted(sorted(seen, key=seen.__getitem__)[: len(seen) * 3 // 4])
        largest = set(map(tuple, np.array([*seen])[np.argmax([*seen], axis=0)].tolist()))
        for first, second in zip(rare[::2], rare[1::2], strict=False):
            if first not in largest:
                seen[second] += seen.pop(first)
        self._seen = seen


def _with(sizes: SizeTuple, dim: int, size: int) -> SizeTuple:
    return (*sizes[:dim], size, *sizes[dim + 1 :])
