"""Serving a stage that has adaptive dims: the policy's choices as routes, and its measurements."""

import logging
import math
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from dynshape._compile.passes import Static
from dynshape._errors import ProviderError
from dynshape._plan import Plan
from dynshape._plan.adaptive import MOST_LOADED, Learner, Part, Sizes, Space
from dynshape._plan.plan import too_large
from dynshape._runtime import Slot, fork
from dynshape._serve.cut import Cut
from dynshape._serve.resources import Resources
from dynshape._serve.routes import Feeds, Route

log = logging.getLogger(__name__)

Real = Mapping[str, int]

_NOT_LOADED = -1


class MakePadded(Protocol):
    def __call__(self, real: Real, bucket: Mapping[str, int], /) -> Route: ...


class Way(NamedTuple):
    version: int  # Of the session's graphs, when it was chosen.
    parts: list[Part]
    route: Route
    work: float | None  # Of its graph, if it has only one.
    runs: int


class Adapter:
    """The adaptive graphs of one stage."""

    def __init__(self, resources: Resources, plan: Plan, stage: Static, padded: MakePadded) -> None:
        self.graphs = resources.graphs
        self._background = resources.background
        self._plan, self._stage, self._padded = plan, stage, padded
        self._names = names = plan.dims(stage)
        adaptive = [name in plan.adaptive and name in plan.ladders for name in names]
        cuts = (i for i, n in enumerate(names) if adaptive[i] and plan.analysis.is_independent(n))
        maxima = [max(plan.listed(name), default=math.inf) for name in names]
        work = plan.work(stage)
        space = Space(adaptive, maxima, next(cuts, None), lambda sizes: work(self._named(sizes)))
        shared = (self.graphs.max_loaded or 0) // len(plan.analysis.statics)
        self.learner = Learner(space, max(shared, 1) if self.graphs.max_loaded else MOST_LOADED)
        # Buckets that the user has listed stay loaded, however many they are.
        self._is_capped = all(n in plan.adaptive or len(plan.listed(n)) == 1 for n in names)
        self._promised: set[Sizes] = set()  # Not loaded yet, but requests count on them.
        self._measured: set[Sizes] = set()
        self._lock = fork.lock()
        for bucket, seconds in self.graphs.stored(plan, stage):
            self.learner.stored.add(self._sizes(bucket))
            self.learner.timings.compiles.append(seconds)

    def route(self, real: Real, bucket: Mapping[str, int]) -> Route:
        """`bucket` holds the request, and settles the dims that are not adaptive."""
        pairs = zip(self._names, self.learner.space.adaptive, strict=True)
        tight = {name: max(real[name], 1) if free else bucket[name] for name, free in pairs}
        cut = self.learner.space.cut
        rows = {} if cut is None else {self._names[cut]: tight[self._names[cut]]}
        fitting = (each for each in (tight, {**bucket, **rows}) if self._stage.fits(real, each))
        return Adaptive(self, real, self._sizes(next(fitting, bucket)))

    def expect(self, bucket: Mapping[str, int]) -> None:
        """Warm-up is about to load this bucket. What it can serve never waits for another."""
        with self._lock:
            self.learner.expect(self._sizes(bucket))
            self._promised.add(self._sizes(bucket))

    def choose(self, real: Real, need: Sizes, last: Way | None) -> Way:
        with self._lock:
            version, learner = self.graphs.version, self.learner
            learner.expect(need)
            loaded = self._loaded()
            self._promised = {b for b in self._promised - loaded if not self._slot(b).failure}
            parts = (
                self._through(loaded, real, need)
                or self._through(loaded | self._promised, real, need)
                or self._through(learner.stored_for(need), real, need)
                or self._through_new(real, need)
            )
            for bucket in {part.bucket for part in parts} - loaded - self._promised:
                self._make_room(bucket)
                self._promised.add(bucket)
        version = version if loaded.issuperset(part.bucket for part in parts) else _NOT_LOADED
        if last and last.parts == parts:
            return last._replace(version=version)
        works, runs = {learner.work(part.bucket) for part in parts}, sum(p.runs for p in parts)
        route = self._route_of(parts, real, need)
        return Way(version, parts, route, works.pop() if len(works) == 1 else None, runs)

    def review(self) -> None:
        """Compile a tighter graph if it would have paid. Requests go on meanwhile."""
        with self._lock:
            if self._background.busy or not self.learner.is_due:
                return
            for bucket, victim in self.learner.tighter(self._loaded()):
                if self._is_usable(bucket):
                    log.info("The bucket %s would have paid for itself", self._named(bucket))
                    if victim is not None:
                        self._drop(victim)
                    self._background.load(self._slot(bucket))
                    return

    def _through(self, graphs: Iterable[Sizes], real: Real, need: Sizes) -> list[Part]:
        usable = set(graphs)
        while parts := self.learner.way(need, usable)[1]:
            unfit = {part.bucket for part in parts if not self._fits(part, real, need)}
            if not unfit:
                if self.learner.is_worth_cutting(parts):
                    return parts
                unfit = {part.bucket for part in parts if not self._is_whole(part, need)}
            usable -= unfit
        return []

    def _through_new(self, real: Real, need: Sizes) -> list[Part]:
        # A compile that has not begun gives way to this one, which holds its sizes too.
        if queued := {b for b in self._promised if self._background.withdraw(self._slot(b))}:
            self._promised -= queued
        is_hopeless = not too_large(self._stage, self._named(need)) and self._slot(need).failure
        for can_cut in () if is_hopeless else (True, False):
            for bucket in self.learner.covers(need, can_cut):
                if self._is_usable(bucket) and (parts := self._through([bucket], real, need)):
                    return parts
        cut = self.learner.space.cut
        return [Part(need, 1 if cut is None else need[cut], 1)]  # Its run says what is wrong.

    def _make_room(self, bucket: Sizes) -> None:
        loaded = self._loaded()
        if loaded and len(loaded) >= self.learner.capacity:
            victim = self.learner.spare(loaded | {bucket}, keep=bucket)
            if victim is None and self._is_capped:
                victim = min(loaded, key=lambda each: self._slot(each).used)
            if victim is not None:
                self._drop(victim)

    def _drop(self, bucket: Sizes) -> None:
        self.graphs.drop(self._slot(bucket))
        if self.graphs.keeps_on_disk:
            self.learner.stored.add(bucket)

    def _loaded(self) -> set[Sizes]:
        """It also takes note of how long the new ones took."""
        loaded = set(map(self._sizes, self.graphs.loaded(self._stage)))
        timings = self.learner.timings
        for bucket in loaded - self._measured:
            slot = self._slot(bucket)
            (timings.compiles if slot.compiles else timings.loads).append(slot.seconds)
        self._measured |= loaded
        return loaded

    def _route_of(self, parts: list[Part], real: Real, need: Sizes) -> Route:
        routes = [
            (
                part.size,
                part.runs,
                self._padded(self._part(part, real, need), self._named(part.bucket)),
            )
            for part in parts
        ]
        if (cut := self.learner.space.cut) is None or self._is_whole(parts[0], need):
            return routes[0][2]
        return Cut(self._stage, self._names[cut], routes)

    def _is_whole(self, part: Part, need: Sizes) -> bool:
        cut = self.learner.space.cut
        return cut is None or part.size == need[cut]

    def _part(self, part: Part, real: Real, need: Sizes) -> Real:
        if (cut := self.learner.space.cut) is None or self._is_whole(part, need):
            return real
        return self._plan.sizes_with(real, self._names[cut], part.size)

    def _fits(self, part: Part, real: Real, need: Sizes) -> bool:
        sizes = self._part(part, real, need)
        if sizes is not real and not self._can_cut(sizes, real, need):
            return False
        return self._stage.fits(sizes, self._named(part.bucket))

    def _can_cut(self, part: Real, real: Real, need: Sizes) -> bool:
        """Parts add up to the need, so one that was rounded up along the cut must run whole."""
        cut = self.learner.space.cut
        is_exact = cut is not None and need[cut] == real[self._names[cut]]
        return is_exact and not self._plan.analysis.broken(part)

    def _is_usable(self, bucket: Sizes) -> bool:
        named = self._named(bucket)
        valid = self._stage.fits(named, named) and not too_large(self._stage, named)
        return valid and not self._slot(bucket).failure

    def _slot(self, bucket: Sizes) -> Slot:
        return self.graphs.slot(self._plan, self._stage, self._named(bucket))

    def _named(self, sizes: Iterable[Any]) -> dict[str, Any]:
        return dict(zip(self._names, sizes, strict=True))

    def _sizes(self, bucket: Mapping[str, int]) -> Sizes:
        return tuple(bucket[name] for name in self._names)


class Adaptive:
    """Requests of one shape. Their way is chosen again only when the loaded graphs change."""

    __slots__ = ("_adapter", "_need", "_real", "_way")

    def __init__(self, adapter: Adapter, real: Real, need: Sizes) -> None:
        self._adapter, self._real, self._need = adapter, real, need
        self._way: Way | None = None

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        adapter, way = self._adapter, self._way
        if way is None or way.version != adapter.graphs.version:
            way = self._loaded_way()
        began = perf_counter()
        results = way.route.run(names, feeds, options)
        if adapter.learner.served(self._need, perf_counter() - began, way.work, way.runs):
            adapter.review()
        return results

    def graphs(self) -> Iterable[Slot]:
        return self._current().route.graphs()

    def _current(self) -> Way:
        if (way := self._way) is None or way.version != self._adapter.graphs.version:
            way = self._way = self._adapter.choose(self._real, self._need, way)
        return way

    def _loaded_way(self) -> Way:
        while True:
            way = self._current()
            try:
                for slot in way.route.graphs():
                    if not slot.compiled:
                        self._adapter.graphs.load(slot)
            except ProviderError:
                # Room to grow may be too much for a device that can take this request.
                if not slot.failure or way.parts[0].bucket == self._need:
                    raise
            else:
                return way
