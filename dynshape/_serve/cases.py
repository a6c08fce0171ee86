"""Finding the case that covers a request's sizes, and the way out when a guard fails."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dynshape._errors import DynshapeError, ProviderError, ShapeError, UnsafePaddingError
from dynshape._plan import Case, Change, Guard, Shapes, Stage
from dynshape._plan.case import SpareRoom
from dynshape._plan.signature import Dims, Sizes
from dynshape._runtime import RUN_ERRORS, Run, fork, quietly
from dynshape._serve.cell import as_arrays
from dynshape._serve.execute import Execution
from dynshape._serve.feeds import FeedError, checked, describe, disagreement
from dynshape._serve.guards import Detour
from dynshape._serve.pool import FaultyGraph
from dynshape._serve.resources import Resources
from dynshape._serve.stage import SEE_EXPLAIN, StageRouter, check_overflow
from dynshape._serve.staged import Staged
from dynshape._serve.stats import Counts
from dynshape._serve.warmup import other_sides
from dynshape._serve.work import DirectRoute, Feeds, Route, Work
from dynshape._signals import unless_signalled
from dynshape._sizes import Point
from dynshape._trials import varied_inputs

_MOST_CASES = 32
_REJECTIONS: tuple[type[Exception], ...] = (*RUN_ERRORS, RuntimeError)


class CaseRouter:
    """The routes of one branch of a model. Its first case serves ordinary requests.

    A request that breaks an assumption of that case, but that the model accepts, gets a case for
    requests like it or, failing that, a compile at its own size.
    """

    def __init__(self, resources: Resources, case: Case, stages: dict[str, StageRouter]) -> None:
        """`stages` is shared by the routers of a session, so that each graph has one owner."""
        self._resources, self._fallbacks, self._stages = resources, resources.fallbacks, stages
        self.first = self._accepted(case)
        self._cases = [case]
        self._included: list[Case] = []
        self._variants: dict[Change, CaseRouter] = {}
        self._sharing_statistics: list[Case] = []
        self._cannot_be_empty: set[frozenset[str]] = set()
        self._own_size: dict[tuple[Any, ...], Route] = {}  # By shapes, around faulty graphs.
        self._lock = fork.lock()

    def include(self, case: Case) -> None:
        """Add a further case of this branch that the plan holds, as a bundle's may."""
        self._included.append(case)
        if case.change.shares_statistics:
            self._sharing_statistics.append(case)
        else:
            self._cases = [*self._cases, case]

    def route(self, feeds: Feeds, shapes: Shapes) -> Route:
        route = (
            self._trimmed(shapes) or self._by_known_case(shapes) or self._by_new_case(feeds, shapes)
        )
        if any(case.drops_checks for case in self._cases):
            self.ask_model(feeds, shapes, "a node does not take these inputs")
        return route

    def rehearsals(self) -> Iterator[Execution]:
        """One run for each graph that warm-up compiles."""
        cases = [self.first, *self._included]
        wanted: list[tuple[Case, Stage, Sizes, Sizes]] = [
            (c, stage, b, b)
            for c in cases
            for stage in c.statics
            for b in c.for_stage(stage).buckets(stage)
        ]
        for case in self._included:  # It may serve only sizes that fill no bucket.
            real: Sizes = case.change.witness or {}
            for stage in (each for each in case.statics if {*each.dims} <= real.keys()):
                wanted += [(case, stage, real, b) for b in [case.bucket(stage, real)] if b]
        for case, stage, real, bucket in (*wanted, *self._other_sides()):
            yield self.stage(case, stage).rehearsal(real, bucket)

    def through(self, case: Case, stage: Stage, sizes: Sizes) -> Route:
        """The route of one stage."""
        if stage.is_static:
            return self.stage(case, stage).route(sizes)
        run, point = self._resources.source.on_cpu(stage.key), Point(sizes)
        assert run, "A source has the stages of its own plan."
        return OnCpu(run, {each.name: each.evaluate(point) for each in stage.size_inputs})

    def case_of_prompt(self, shapes: Shapes) -> Case:
        """The case for a long prompt: the first, unless the prompt's sizes pick another branch."""
        first = self.first
        sizes = first.signature.sizes(shapes)
        assumed = [each for each in first.requirements if not each.picks_branch]
        if not sizes or Dims(first.signature, first.sizes, assumed).broken(sizes):
            return first
        with self._lock:
            for case in self._cases:
                if case.signature == first.signature and not case.broken(sizes):
                    return case
            if not self._resources.source.extend or len(self._cases) >= _MOST_CASES:
                return first
            case = self._extended(replace(first.change, signature=first.signature, witness=sizes))
            if case.broken(sizes) or self._has_new_leak(case, frozenset()):
                return first
            self._cases = [*self._cases, self._accepted(case)]
            return case

    def off_plan(self, fault: str) -> Route:
        """The route for a request whose data breaks an assumption halfway through a split model."""
        return self.to_cpu(fault, f"A request cannot be padded, as {fault}.", SEE_EXPLAIN)

    def with_statistics(self, case: Case, sizes: Sizes, known: Sizes) -> Route | None:
        """Tiles that share their statistics, if the sizes that are `known` so far need them."""
        is_needed = any(map(case.has_statistics, case.narrowed(known).excess(known)))
        if not is_needed or self._resources.policy.overflow != "split":
            return None
        change = replace(case.change, shares_statistics=True)
        variant = next((each for each in self._sharing_statistics if each.change == change), None)
        is_new = variant is None
        if variant is None:
            if not self._resources.source.extend:
                return None
            self._sharing_statistics.append(variant := self._extended(change))
        route = None if variant.broken(sizes) else self._within(variant, sizes)
        if route and is_new and len(variant.statics) > 1:
            self._load_only_graph()
        return route

    def _load_only_graph(self) -> None:
        """Load the first case's graph now, if it has only one.

        After the first tiled request, no request of any size then has to wait for a compile.
        """
        pool, policy, first = self._resources.pool, self._resources.policy, self.first
        first_two = list(itertools.islice(self.rehearsals(), 2))
        is_listed = not first.adaptive and first.ladders.keys() <= first.maxima.keys()
        waits = policy.while_compiling == "wait" and pool.max_loaded is None
        if len(first_two) == 1 and is_listed and waits:
            with suppress(ProviderError):  # The graph keeps the error for its next request.
                pool.load(first_two[0].graph)

    def way_out(self, guard: Guard | None, feeds: Feeds) -> Route:
        """The route for a request that broke `guard` or, with None, must not wait for a compile."""
        if guard is None:
            return self._on_cpu("Its graph is not compiled yet.")
        if guard.otherwise == "copied":
            effect = "Such requests take further graphs, which copy the cache at each step."
            change = replace(self.first.change, copies_state=True)
        else:
            effect = "Such requests run again, in a graph of their own."
            change = replace(self.first.change, trusts_nothing=True)
        prefers_cpu = guard.otherwise == "unpadded" and self._fallbacks.allows_cpu
        if prefers_cpu or change == self.first.change or not self._resources.source.extend:
            return self.to_cpu(guard.reason, guard.reason, "Look at the values of the inputs.")
        self._fallbacks.note(guard.reason, f"{guard.reason} {effect}")
        if change not in self._variants:
            router = CaseRouter(self._resources, self._extended(change), self._stages)
            self._variants.setdefault(change, router)
        return self._variants[change].route(*checked(self.first.signature, feeds))

    def around(self, fault: FaultyGraph, feeds: Feeds) -> Route:
        """The route for a request whose graph has failed its check on the device."""
        cause, fallbacks = str(fault), self._fallbacks
        if fallbacks.allows_cpu:
            route = self._on_cpu(cause)
            fallbacks.around(cause)
            return route
        if not self._resources.source.extend:
            raise UnsafePaddingError(f"{cause} This session has no other graph for its requests.")
        fallbacks.around(cause)
        _, shapes = checked(self.first.signature, feeds)
        if (key := tuple(shapes.items())) not in self._own_size:
            self._own_size[key] = self._within(*self._frozen(shapes))
        return self._own_size[key]

    def refused(self) -> Route:
        cause = "onnxruntime refuses a static graph at the sizes of a request."
        return self.to_cpu("refused", cause, "Look for an axis of size 0 or 1 in its tensors.")

    def _within(self, case: Case, sizes: Sizes) -> Route:
        """The route for sizes that meet the requirements of a case."""
        if tiled := self.with_statistics(case, sizes, sizes):
            return tiled
        is_one_graph = len(case.stages) == len(case.statics) == 1 and not case.stages[0].statistics
        if case.unreliable or not is_one_graph:
            check_overflow(self._resources, case.narrowed(sizes), sizes)
        if case.unreliable:
            remedy = "Export that node in another form, such as with explicit attributes."
            return self.to_cpu(case.unreliable, case.unreliable, remedy)
        if is_one_graph:
            route = self.through(case, case.stages[0], sizes)
        else:
            route = Staged(self, case, sizes, self._resources.leftovers)
        is_usual = case is self.first and not case.leaks and case.ladders.keys() >= {*case.free}
        return Guarded(route, self, may_be_refused=not is_usual)

    def stage(self, case: Case, stage: Stage) -> StageRouter:
        if stage.key not in self._stages:
            self._stages.setdefault(
                stage.key, StageRouter(self._resources, case.for_stage(stage), stage)
            )
        return self._stages[stage.key]

    def _other_sides(self) -> Iterator[tuple[Case, Stage, Sizes, Sizes]]:
        """The buckets of the branches that other sizes pick, if the model runs there at all."""
        signature = self.first.signature
        for sizes in other_sides(self.first):
            with suppress(DynshapeError):
                feeds = varied_inputs(signature.layouts(sizes), np.random.default_rng(0))
                self.route(*checked(signature, feeds))
            fitting = (c for c in self._cases if c.signature == signature and not c.broken(sizes))
            if case := next(fitting, None):
                for stage in case.statics:
                    if {*stage.dims} <= sizes.keys() and (bucket := case.bucket(stage, sizes)):
                        yield case, stage, sizes, bucket

    def _trimmed(self, shapes: Shapes) -> Route | None:
        case = self.first
        if not (room := case.spare_room) or (sizes := case.signature.sizes(shapes)) is None:
            return None
        if (used := room.used(sizes)) is None or case.broken(filled := sizes | {room.cache: used}):
            return None
        return Trimmed(room, used, sizes[room.cache], self._within(case, filled))

    def _by_known_case(self, shapes: Shapes) -> Route | None:
        for case in self._cases:
            if (sizes := case.signature.sizes(shapes)) is not None:
                if not case.broken(sizes):
                    return self._within(case, sizes)
                # The request may break the ties between dims, so only a dim's own maximum applies.
                if case is self.first:
                    own = {n: sizes[n] for n in sizes if n in case.maxima and case.maxima[n].is_own}
                    own = {n: size for n, size in own.items() if not case.has_statistics(n)}
                    check_overflow(self._resources, case, own)
        return None

    def _by_new_case(self, feeds: Feeds, shapes: Shapes) -> Route:
        fault, signature = "its inputs are not as the model declares them", self.first.signature
        if (sizes := signature.sizes(shapes)) is not None:
            fault = self.first.broken(sizes) or fault
        self.ask_model(feeds, shapes, fault)
        if not self._resources.source.extend:
            if sizes and not all(sizes.values()):
                cause = f"A request ({describe(shapes)}) cannot be padded exactly: {fault}."
                return self.to_cpu(fault, cause, "Only sizes that empty a tensor do this.")
            raise ShapeError(
                f"No graph of this session serves the request ({describe(shapes)}): "
                f"{disagreement(signature, shapes) or fault}."
            )
        with self._lock:  # Another thread may have added the case meanwhile.
            return self._by_known_case(shapes) or self._unusual(shapes, fault)

    def ask_model(self, feeds: Feeds, shapes: Shapes, fault: str) -> None:
        """Raise if the model itself rejects a request."""
        try:
            if run := self._resources.source.on_cpu(self.first.key):
                run(list(self.first.outputs), as_arrays(feeds), quietly())
        except unless_signalled(*_REJECTIONS) as error:
            raise FeedError(
                f"The model rejects this request ({describe(shapes)}): "
                f"{disagreement(self.first.signature, shapes) or fault}. onnxruntime says: {error}"
            ) from error

    def _unusual(self, shapes: Shapes, fault: str) -> Route:
        signature = self.first.signature.fitted(shapes)
        sizes = signature.sizes(shapes) or {}
        empty = frozenset(name for name, size in sizes.items() if not size)
        is_empty = bool(empty)
        if len(self._cases) < _MOST_CASES and empty not in self._cannot_be_empty:
            case = self._extended(replace(self.first.change, signature=signature, witness=sizes))
            if self._has_new_leak(case, empty) and case.has_empty_tensor(sizes):
                is_empty = True  # onnxruntime is laxer than ONNX about empty tensors.
            elif broken := case.broken(sizes):
                fault = broken
            else:
                self._cases = [*self._cases, self._accepted(case)]
                return self._within(case, sizes)
        cause = f"A request ({describe(shapes)}) cannot be padded exactly: {fault}."
        if is_empty:
            self._cannot_be_empty.update(filter(None, [empty]))
            # With only empty arrays and scalars, there is no work for the provider to do.
            if any(shape and all(shape) for shape in shapes.values()):
                return self.to_cpu(fault, cause, "Only sizes that empty a tensor do this.")
            return self._on_cpu(cause)
        own, sizes = self._frozen(shapes)
        if not own.unreliable:
            effect = "Such requests are compiled at their own size."
            self._fallbacks.slower(fault, cause, effect, SEE_EXPLAIN)
        return self._within(own, sizes)

    def _frozen(self, shapes: Shapes) -> tuple[Case, dict[str, int]]:
        """A case for these very shapes, and their sizes."""
        signature = self.first.signature.fitted(shapes)
        sizes = signature.sizes(shapes) or {}
        own = self._extended(Change(signature=signature.frozen(shapes), witness={}, is_frozen=True))
        # It has no dims of its own. Those of the request name its bucket in the statistics.
        stages = [replace(stage, dims=tuple(sizes)) for stage in own.stages]
        return replace(own, stages=stages), sizes

    def _extended(self, change: Change) -> Case:
        extend = self._resources.source.extend
        case = extend(self.first.when, change) if extend else None
        assert isinstance(case, Case)
        return case

    def _has_new_leak(self, case: Case, empty: frozenset[str]) -> bool:
        """Whether a case has a leak that the first case lacks.

        Any leak counts as new unless some dims are `empty` and the case pads them all.
        """
        padded = bool(empty) and all(map(case.is_padded, empty))
        known = {leak.origin for leak in self.first.leaks if padded}
        return any(leak.origin not in known for leak in case.leaks)

    def to_cpu(self, topic: str, cause: str, remedy: str) -> Route:
        route = self._on_cpu(cause)
        self._fallbacks.to_cpu(topic, cause, remedy)
        return route

    def _on_cpu(self, cause: str) -> Route:
        if not (run := self._resources.source.on_cpu(self.first.key)):
            raise UnsafePaddingError(
                f"{cause} It needs the model itself, which this session lacks. A bundle has it if "
                "it was built with fallback=True."
            )
        return OnCpu(run, {}, self._resources.counts)

    def _accepted(self, case: Case) -> Case:
        if notice := case.notice:
            self._fallbacks.slower(notice.cause, notice.cause, notice.effect, notice.remedy)
        return case


@dataclass(frozen=True, slots=True)
class Guarded(Route):
    """Runs `route`, and asks `router` for another route if a guard or a graph fails.

    An unusual request, or a node that no rule took, `may_be_refused` by onnxruntime's shape
    inference. That sees sizes only in a static graph, is stricter than the kernels, and also visits
    a branch that is not taken.
    """

    route: Route
    router: CaseRouter
    may_be_refused: bool

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        try:
            return self.route.run(names, feeds, options)
        except (Detour, ProviderError) as error:
            if not (other := self._instead(error, feeds)):
                raise
        return other.run(names, feeds, options)

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        try:
            return (yield from self.route.work(names, feeds, options))
        except (Detour, ProviderError) as error:
            if not (other := self._instead(error, feeds)):
                raise
        return (yield from other.work(names, feeds, options))

    def _instead(self, error: Exception, feeds: Feeds) -> Route | None:
        if isinstance(error, Detour):
            return self.router.way_out(error.guard, feeds)
        if isinstance(error, FaultyGraph):
            return self.router.around(error, feeds)
        is_refused = self.may_be_refused and "[ShapeInferenceError]" in str(error)
        return self.router.refused() if is_refused else None


@dataclass(frozen=True, slots=True)
class OnCpu(DirectRoute):
    """A dynamic graph, at real sizes. If it serves a whole request, that is added to `counts`."""

    session: Run
    size_inputs: Feeds
    counts: Counts | None = None

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        results = self.session(names, {**as_arrays(feeds), **self.size_inputs}, options)
        if self.counts:
            self.counts.cpu_runs += 1
        return results


@dataclass(frozen=True, slots=True)
class Trimmed(Route):
    """A request whose caches have spare room, served by the graphs for caches that grow.

    `route` is given the `used` positions of each cache. The caches that it returns are filled up
    with zeros to their first `length`.
    """

    room: SpareRoom
    used: int
    length: int
    route: Route

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        trimmed = {n: feeds[n][_first(self.used, axis)] for n, axis in self.room.inputs.items()}
        results = yield from self.route.work(names, {**feeds, **trimmed}, options)
        for index, (name, y) in enumerate(zip(names, results, strict=True)):
            if (axis := self.room.outputs.get(name)) is not None:
                whole = np.zeros((*y.shape[:axis], self.length, *y.shape[axis + 1 :]), y.dtype)
                whole[_first(y.shape[axis], axis)] = y
                results[index] = whole
        return results


def _first(count: int, axis: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(count))
