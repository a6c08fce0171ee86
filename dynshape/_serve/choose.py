"""Which graph serves a run: one that is loaded, one to wait for, or none yet."""

import math
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import Any, NamedTuple

from dynshape._errors import ProviderError, ShapeError, logger
from dynshape._plan import Case, Stage
from dynshape._runtime import fork
from dynshape._serve.guards import Detour
from dynshape._serve.learner import MOST_LOADED, Learner, Part, SizeTuple, Space
from dynshape._serve.pool import BucketGraph, is_shortage
from dynshape._serve.resources import Resources

log = logger(__name__)

_NEVER = -1  # A version that the pool never has.


class Need(NamedTuple):
    """What a run needs: `sizes` is its tightest bucket, and `fits` tests any other bucket.

    `fits` takes a bucket, and the size of a part along the cut dim, or None for the whole.
    """

    sizes: SizeTuple
    fits: Callable[[Mapping[str, int], int | None], bool]
    preferred: SizeTuple | None = None  # The bucket to compile if no graph fits.


class Choice(NamedTuple):
    """The loaded graphs that serve a need. It is valid while the pool has this `version`."""

    version: int
    parts: list[Part]
    work: float | None  # Of its graph, if it has only one.
    runs: int


class Chooser:
    """Chooses among the graphs of one key. A listed bucket is compiled when it is first needed.

    Along adaptive dims, the `learner` decides which buckets are worth a compile.
    """

    def __init__(self, resources: Resources, case: Case, stage: Stage, key: str) -> None:
        self.pool, self._resources = resources.pool, resources
        self._background = resources.background
        self._case, self._stage, self._key = case, stage, key
        self._graphs: dict[SizeTuple, BucketGraph] = {}
        self.names = names = stage.dims
        self.adapts = not case.adaptive.isdisjoint(names)
        adaptive = [name in case.adaptive and name in case.ladders for name in names]
        cuts = (i for i, name in enumerate(names) if adaptive[i] and stage.is_independent(name))
        maxima = [max(case.listed(name), default=math.inf) for name in names]
        space = Space(adaptive, maxima, next(cuts, None), lambda own: stage.work(self.named(own)))
        self.cut_dim = None if space.cut is None else names[space.cut]
        most = self.pool.max_loaded
        self.learner = Learner(space, max(most // len(case.statics), 1) if most else MOST_LOADED)
        # Buckets that the user has listed stay loaded, however many they are.
        self._is_capped = all(n in case.adaptive or len(case.listed(n)) == 1 for n in names)
        self._promised: set[SizeTuple] = set()  # Not loaded yet, but requests count on them.
        self._was_warmed = False
        self._measured: set[SizeTuple] = set()
        self._too_much = math.inf  # The least work of a graph whose run has exhausted memory.
        self._lock = fork.lock()
        for bucket, seconds in resources.source.stored(key) if self.adapts else ():
            self.learner.stored.add(self.sizes(bucket))
            self.learner.timings.compiles.append(seconds)

    def named(self, sizes: Iterable[Any]) -> dict[str, Any]:
        return dict(zip(self.names, sizes, strict=True))

    def sizes(self, bucket: Mapping[str, int]) -> SizeTuple:
        return tuple(bucket[name] for name in self.names)

    def graph(self, sizes: SizeTuple) -> BucketGraph:
        """The pool's entry for a bucket. This compiles nothing."""
        if sizes not in self._graphs:
            bucket, stages = self.named(sizes), self._case.stages
            number = next(i for i, each in enumerate(stages) if each.key == self._stage.key)
            graph = self._resources.graph(self._key, bucket, number, numbered=len(stages) > 1)
            if fault := self._stage.too_large(bucket):
                raise ShapeError(f"In the bucket {graph.job.label}, {fault}")
            self._graphs[sizes] = graph
        return self._graphs[sizes]

    def tightest(
        self,
        real: Mapping[str, int],
        bucket: Mapping[str, int],
        fits: Callable[[Mapping[str, int]], bool],
    ) -> SizeTuple:
        """`bucket`, which fits, with the `real` sizes along adaptive dims if those fit too."""
        if not self.adapts:
            return self.sizes(bucket)
        pairs = zip(self.names, self.learner.space.adaptive, strict=True)
        tight = {name: max(real[name], 1) if free else bucket[name] for name, free in pairs}
        rows = {self.cut_dim: tight[self.cut_dim]} if self.cut_dim else {}
        return self.sizes(next(filter(fits, (tight, {**bucket, **rows})), bucket))

    def expect(self, bucket: Mapping[str, int]) -> BucketGraph:
        """Note that warm-up will load this bucket, so requests that fit it compile no other."""
        if self.adapts:
            with self._lock:
                self.learner.expect(self.sizes(bucket))
                self._promised.add(self.sizes(bucket))
                self._was_warmed = True
        return self.graph(self.sizes(bucket))

    def choose(self, need: Need, roomy: bool = True) -> Choice:
        """Choose graphs for a need, and load them. Raises `Detour` if the request must not wait.

        With `roomy`, a new graph may be larger than the need, so that later requests fit it too.
        """
        while True:
            version, parts = self.pool.version, self._best(need, roomy)
            graphs = [self.graph(part.bucket) for part in parts]
            if missing := [graph for graph in graphs if not graph.compiled]:
                version = _NEVER
                if stand_in := self._without_waiting(need, missing):
                    parts = stand_in
                elif not self._load(missing, is_tight=parts[0].bucket == need.sizes):
                    continue
            works = {self.learner.work(part.bucket) for part in parts} if self.adapts else set()
            runs = sum(part.runs for part in parts)
            return Choice(version, parts, works.pop() if len(works) == 1 else None, runs)

    def review(self) -> None:
        """Compile a tighter graph in the background, if one would have paid for itself."""
        with self._lock:
            if self._background.busy or not self.learner.is_due:
                return
            for bucket, victim in self.learner.tighter(self._loaded()):
                if self._is_worth_making(bucket) and not self.graph(bucket).is_faulty:
                    log.info("The bucket %s would have paid for itself", self.named(bucket))
                    if victim is not None:
                        self._drop(victim)
                    self._background.load(self.graph(bucket))
                    return

    def passes_over(self, need: Need, choice: Choice, error: BaseException) -> bool:
        """After a failed run: whether its graph was too large, and a tighter one may do.

        A graph that exhausts memory is dropped. None of its size is made or loaded again, unless
        a request needs all of it.
        """
        if not (self.adapts and is_shortage(error)):
            return False
        with self._lock:
            largest = max((part.bucket for part in choice.parts), key=self.learner.work)
            self._too_much = min(self._too_much, self.learner.work(largest))
            self.learner.forget(self._too_much)
            self._promised.discard(largest)
            self.pool.drop(self.graph(largest))
        return largest != need.sizes

    def is_whole(self, part: Part, need: Need) -> bool:
        cut = self.learner.space.cut
        return cut is None or part.size == need.sizes[cut]

    def _best(self, need: Need, roomy: bool) -> list[Part]:
        if not self.adapts:
            return [self._whole(need.sizes, need)]
        with self._lock:
            self.learner.expect(need.sizes)
            loaded = self._loaded()
            self._promised = {b for b in self._promised - loaded if not self.graph(b).failure}
            parts = self._through(loaded, need)
            if parts and self._is_worth_waiting(need, parts, len(loaded)):
                parts = self._through(self._promised, need) or self._through_new(need, roomy)
            parts = (
                parts
                or self._through(loaded | self._promised, need)
                or self._through(
                    filter(self._is_worth_making, self.learner.stored_for(need.sizes)), need
                )
                or self._through_new(need, roomy)
            )
            for bucket in {part.bucket for part in parts} - loaded - self._promised:
                self.graph(bucket)  # It raises if the bucket is too large to be made.
                self._make_room(bucket)
                self._promised.add(bucket)
            return parts

    def _is_worth_waiting(self, need: Need, parts: list[Part], loaded: int) -> bool:
        """Whether a loaded graph is so much too large that a compile would answer sooner."""
        may_compile = self._resources.source.extend is not None and not self._was_warmed
        loses = self.learner.loses_more_than_a_compile(need.sizes, parts, loaded)
        return loses and may_compile and self._is_worth_making(need.sizes)

    def _without_waiting(self, need: Need, missing: list[BucketGraph]) -> list[Part] | None:
        """A larger loaded graph to use meanwhile, in a warm-up or with while_compiling="cpu"."""
        waits = self._resources.policy.while_compiling == "wait"
        is_hopeless = any(graph.failure or graph.is_faulty for graph in missing)
        if is_hopeless or (waits and not self._background.warming):
            return None
        for graph in () if waits else missing:
            self._background.load(graph)
        unpadded = [i for i, name in enumerate(self.names) if name not in self._case.ladders]
        usable = [
            sizes
            for sizes, graph in self._graphs.copy().items()
            if graph.compiled
            and all(sizes[i] == need.sizes[i] for i in unpadded)
            and need.fits(self.named(sizes), None)
        ]
        if usable:
            return [self._whole(min(usable, key=math.prod), need)]
        if waits:
            return None
        raise Detour

    def _load(self, graphs: list[BucketGraph], is_tight: bool) -> bool:
        """Load graphs.

        False if one with spare room fails to compile, since a tighter one may not.
        """
        began = perf_counter()
        try:
            for graph in graphs:
                self.pool.load(graph)
        except ProviderError:
            if is_tight or not graph.failure:
                raise
            return False
        finally:
            self._resources.counts.wait_seconds += perf_counter() - began
        return True

    def _whole(self, bucket: SizeTuple, need: Need) -> Part:
        cut = self.learner.space.cut
        return Part(bucket, 1 if cut is None else need.sizes[cut], 1)

    def _through(self, graphs: Iterable[SizeTuple], need: Need) -> list[Part]:
        """The cheapest way through these graphs that the model accepts, if there is one."""

        def fits(part: Part) -> bool:
            size = None if self.is_whole(part, need) else part.size
            return need.fits(self.named(part.bucket), size)

        usable = set(graphs)
        while parts := self.learner.way(need.sizes, usable)[1]:
            unfit = {part.bucket for part in parts if not fits(part)}
            if not unfit:
                if self.learner.is_worth_cutting(parts):
                    return parts
                unfit = {part.bucket for part in parts if not self.is_whole(part, need)}
            usable -= unfit
        return []

    def _through_new(self, need: Need, roomy: bool) -> list[Part]:
        # Withdraw the compiles that have not begun, since the new bucket will hold their sizes too.
        self._promised -= {b for b in self._promised if self._background.withdraw(self.graph(b))}
        is_hopeless = (own := self._graphs.get(need.sizes)) and own.failure
        for can_cut in (True, False) if roomy and not is_hopeless else ():
            buckets = self.learner.covers(need.sizes, can_cut)
            for bucket in [need.preferred] if need.preferred else buckets:
                if self._is_worth_making(bucket) and (parts := self._through([bucket], need)):
                    return parts
        return [self._whole(need.sizes, need)]  # If it cannot run, its error says why.

    def _is_worth_making(self, bucket: SizeTuple) -> bool:
        named, stage = self.named(bucket), self._stage
        if self.learner.work(bucket) >= self._too_much or stage.too_large(named):
            return False
        form = stage.merged if stage.merged and stage.merged.key == self._key else stage
        return form.fits(named, named) and not self.graph(bucket).failure

    def _make_room(self, bucket: SizeTuple) -> None:
        loaded = self._loaded()
        if loaded and len(loaded) >= self.learner.capacity:
            victim = self.learner.spare(loaded | {bucket}, keep=bucket)
            if victim is None and self._is_capped:
                victim = min(loaded, key=lambda each: self.graph(each).used)
            if victim is not None:
                self._drop(victim)

    def _drop(self, bucket: SizeTuple) -> None:
        self.pool.drop(self.graph(bucket))
        if self._resources.source.keeps_graphs:
            self.learner.stored.add(bucket)

    def _loaded(self) -> set[SizeTuple]:
        """The loaded buckets. The learner is told how long each new one took to compile or load."""
        loaded = {sizes for sizes, graph in self._graphs.copy().items() if graph.compiled}
        timings = self.learner.timings
        for graph in map(self.graph, loaded - self._measured):
            (timings.compiles if graph.compiles else timings.loads).append(graph.seconds)
        self._measured |= loaded
        return loaded
