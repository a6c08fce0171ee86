"""Runs a plan. A request finds its route by its shapes, in one dictionary lookup."""

import logging
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from dynshape._config.policy import Policy
from dynshape._errors import ConfigError, logger
from dynshape._plan import Shapes
from dynshape._serve.branches import Branches
from dynshape._serve.execute import Execution
from dynshape._serve.feeds import FeedError, checked, describe
from dynshape._serve.place import check_fills
from dynshape._serve.prompts import Prompts
from dynshape._serve.recorder import Recorder
from dynshape._serve.resources import Resources, Source
from dynshape._serve.stats import Stats
from dynshape._serve.warmup import load_together, warm
from dynshape._serve.work import REQUEST_ERRORS, Feeds, Route, Work, drive, numbered, together

log = logger(__name__)

_MOST_ROUTES = 2048
_MOST_GROWING_ROUTES = 64  # Where a cache grows, each token has a shape of its own.
_REQUESTS_AT_ONCE = 4096  # Each holds what passes between its stages until it is done.

_Found = tuple[Route, tuple[int, ...]]  # With the size of each dim, for the record of traffic.


class Lease:
    """The graphs are freed once nothing holds this: neither the open executor, nor any request.

    A reference cannot be left behind by an interrupt, as a count of running requests could.
    """


class Executor:
    def __init__(self, source: Source, policy: Policy) -> None:
        self.plan = plan = source.plan
        check_fills(plan.signature, policy.pad_values)
        self.resources = Resources(source, policy)
        self._counts = self.resources.counts
        self._branches = Branches(self.resources, plan.cases)
        self._prompts = Prompts(self.resources, plan, self._branches)
        self._outputs, self._known_outputs = list(plan.outputs), frozenset(plan.outputs)
        self._routes: dict[Any, _Found] = {}
        grows, dims = plan.state and plan.state.growing, plan.signature.dims
        self.traffic = Recorder(dims, capacity=_MOST_ROUTES) if grows else Recorder(dims)
        self._most_routes = _MOST_GROWING_ROUTES if grows else _MOST_ROUTES
        axes = {dim: (x.name, axis) for x, axis, dim in reversed([*plan.signature.axes()])}
        self._axes = [axes[dim] for dim in dims]
        self._lease: Lease | None = Lease()
        weakref.finalize(self._lease, self._free).atexit = False

    @property
    def is_open(self) -> bool:
        return self._lease is not None

    def lease(self) -> Lease:
        """Hold the result for as long as the graphs are needed."""
        if (lease := self._lease) is None:
            raise ConfigError("The session is closed. Create a new one.")
        return lease

    def run(self, output_names: Iterable[str] | None, feeds: Feeds, options: Any) -> list[Any]:
        lease, counts, began = self._lease or self.lease(), self._counts, perf_counter()
        try:
            try:
                found = self._routes.get(tuple([(n, a.shape, a.dtype) for n, a in feeds.items()]))
            except (AttributeError, TypeError):
                found = None
            if found is None:
                feeds, found = self._find(feeds)
            names = self.selected(output_names) if output_names else self._outputs
            results = found[0].run(names, feeds, options)
        finally:
            del lease  # A traceback keeps this frame, and would keep the graphs with it.
            counts.busy_seconds += (seconds := perf_counter() - began)
        counts.runs += 1
        self.traffic.add(found[1])
        if log.isEnabledFor(logging.DEBUG):
            _log(feeds, seconds)
        return results

    def work(
        self, output_names: Iterable[str] | None, feeds: Feeds, options: Any
    ) -> Work[list[Any]]:
        """The work of `run`. The caller must hold a lease, and count the time itself."""
        return self._work(self.selected(output_names), *self._find(feeds), options)

    def run_many(
        self, output_names: Iterable[str] | None, requests: Iterable[Feeds], options: Any
    ) -> list[list[Any]]:
        if isinstance(requests, Mapping):
            raise FeedError("run_many takes a list of input feeds; got one. Use `run` for it.")
        lease, began, names = self.lease(), perf_counter(), self.selected(output_names)
        try:
            works: list[Work[list[Any]]] = []
            for given in requests:
                try:
                    feeds, found = self._find(given)  # A bad request is refused before any runs.
                except REQUEST_ERRORS as error:
                    raise numbered(error, len(works)) from error.__cause__
                if not isinstance(requests, Sequence):  # A generator may refill the same arrays.
                    feeds = {name: copy(value) for name, value in feeds.items()}
                works.append(self._work(names, feeds, found, options))
            return self._in_order(works)
        finally:
            del lease
            self._counts.busy_seconds += perf_counter() - began

    def selected(self, output_names: Iterable[str] | None) -> list[str]:
        names = list(output_names or ())
        if not self._known_outputs.issuperset(names):
            unknown = next(name for name in names if name not in self._known_outputs)
            raise FeedError(f"Invalid output name:{unknown}. The outputs are {self._outputs}.")
        return names or self._outputs

    def rehearsals(self) -> list[Execution]:
        """One run for each graph that warm-up compiles, largest first within each stage."""
        every = [run for router in self._branches.routers() for run in router.rehearsals()]
        return [*{run.graph: run for run in reversed(every)}.values()][::-1]

    def warm(self, run: bool, progress: bool) -> None:
        source, pool, rehearsals = self.resources.source, self.resources.pool, self.rehearsals()
        if source.keeps_graphs and pool.max_loaded is None:
            load_together(pool, [x.graph for x in rehearsals if source.is_stored(x.graph.job)])
        warm(_shown(rehearsals, progress), run)

    def warm_in_background(self, run: bool, progress: bool, owner: object) -> threading.Thread:
        """Start a warm-up.

        Its thread keeps `owner` alive, whose collection would close the executor.
        """
        background, rehearsals = self.resources.background, _shown(self.rehearsals(), progress)

        def is_wanted(_: object = owner) -> bool:
            return self.is_open and background.wanted

        return background.warm(lambda: warm(rehearsals, run, is_wanted))

    def stats(self, submitted: int = 0) -> Stats:
        """`submitted` is the number of requests that wait for a thread, outside the executor."""
        queues = (
            each.sharing.queue for each in list(self._branches.stages.values()) if each.sharing
        )
        waiting = submitted + sum(len(queue.waiting) for queue in queues)
        return Stats._of(self._counts, self.resources.pool.graphs(), waiting)

    def close(self) -> None:
        """If requests are running, the last of them frees the graphs."""
        self._lease = None

    def _free(self) -> None:
        self._routes.clear()
        for stage in list(self._branches.stages.values()):
            stage.close()
        self.resources.close()

    def _in_order(self, works: Sequence[Work[list[Any]]]) -> list[list[Any]]:
        """The results of some works. The first that fails raises its error, with its number."""
        at_once = _REQUESTS_AT_ONCE if self.resources.policy.merge else 1
        results: list[list[Any]] = []
        for first in range(0, len(works), at_once):
            for outcome in drive(together(works[first : first + at_once], REQUEST_ERRORS)):
                if isinstance(outcome, Exception):
                    raise numbered(outcome, len(results))
                results.append(outcome)
        return results

    def _work(self, names: list[str], feeds: Feeds, found: _Found, options: Any) -> Work[list[Any]]:
        began = perf_counter()
        results = yield from found[0].work(names, feeds, options)
        self._counts.runs += 1
        self.traffic.add(found[1])
        if log.isEnabledFor(logging.DEBUG):
            _log(feeds, perf_counter() - began)
        return results

    def _find(self, given: Feeds) -> tuple[Feeds, _Found]:
        feeds, shapes = checked(self.plan.signature, given)
        key = tuple((n, s, None if s is None else feeds[n].dtype) for n, s in shapes.items())
        if (found := self._routes.get(key)) is None:
            route = self._route(feeds, shapes)
            if self.plan.signature.overridable:
                route = _WithAdapters(self, route)
            found = route, tuple(feeds[name].shape[axis] for name, axis in self._axes)
            if len(self._routes) >= self._most_routes:
                self._routes.clear()
            self._routes[key] = found
        return feeds, found

    def _route(self, feeds: Feeds, shapes: Shapes) -> Route:
        return self._prompts.route(feeds, shapes) or self._branches.route(feeds, shapes)


@dataclass(frozen=True, slots=True)
class _WithAdapters(Route):
    """The weights of a LoRA adapter are fed as overrides, so they are padded like any input."""

    executor: Executor
    route: Route
    adapted: dict[tuple[Any, ...], Route] = field(default_factory=dict)

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        executor, route = self.executor, self.route
        if options is not None and (found := executor.resources.source.adapted(options)):
            weights, options = found
            feeds, shapes = checked(executor.plan.signature, {**feeds, **weights})
            if (key := tuple(shapes.items())) not in self.adapted:
                self.adapted[key] = executor._route(feeds, shapes)
            route = self.adapted[key]
        return (yield from route.work(names, feeds, options))


def _shown(rehearsals: list[Execution], progress: bool) -> Iterable[Execution]:
    if not progress:
        return rehearsals
    from tqdm import tqdm  # Importing it would add a tenth to the start of a bundle.

    return tqdm(rehearsals, "Compiling", unit="bucket")


def _log(feeds: Feeds, seconds: float) -> None:
    shapes = {name: getattr(x, "shape", None) for name, x in feeds.items()}
    log.debug("Served %s in %.3f ms", describe(shapes), seconds * 1000)
