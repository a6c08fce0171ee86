"""The graphs of one session: each compiled once, and the least recently used dropped first.

Ctrl-C can fall between any two bytecodes, and would leave a counter wrong. So work in progress is
marked only by a lock that a `with` statement holds, which the interpreter always releases.
"""

import itertools
import math
import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from dynshape._errors import ConfigError, ProviderError, logger, warn
from dynshape._runtime import Compiled, Job, Verdict, fork, memory

log = logger(__name__)

# How systems and drivers say that they have run out of threads, memory or files.
_SHORTAGE = re.compile(
    r"pthread_create|_beginthreadex|temporarily unavailable|too many open files|bad.alloc"
    r"|out.?of.?(device.?|host.?)?memory|(cannot|failed to) allocate|alloc(ation)?.failed",
    re.IGNORECASE,
)
_ON_A_DEVICE = re.compile(r"device.?memory|cuda|cudnn|cublas|\bhip", re.IGNORECASE)
_DEVICE_PAUSE = 30.0  # Loaded buckets hold a device's memory, so its shortage seldom passes soon.
_QUICK = 1.0


@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    until: float  # On the monotonic clock. Infinite unless the cause is a shortage.

    @classmethod
    def of(cls, error: Exception, seconds: float) -> Self:
        """A shortage is retried after a pause, so slow tries take a fifth of the time at most."""
        cause = str(error.__cause__ or error)
        pause = 4 * seconds if seconds > _QUICK else 0.0
        if _ON_A_DEVICE.search(cause):
            pause = max(pause, _DEVICE_PAUSE)
        return cls(str(error), time.monotonic() + pause if _SHORTAGE.search(cause) else math.inf)

    @property
    def is_shortage(self) -> bool:
        return self.until < math.inf

    @property
    def stands(self) -> bool:
        return time.monotonic() < self.until


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_SHORTAGE.search(str(error)))


class FaultyGraph(ProviderError):
    """A graph failed its check on the device, so its requests need another route."""


class Compiles(Protocol):
    def compile(self, job: Job) -> Compiled:
        """Compile a graph, or load its compiled form. Raises ProviderError if that fails."""

    def warn_of_cpu_nodes(self, job: Job, compiled: Compiled) -> None: ...


@dataclass(slots=True, eq=False)
class BucketGraph:
    """One bucket of one stage. It outlives eviction, and so keeps the bucket's counts.

    A request reads `compiled` once and holds that reference, so eviction cannot pull a graph
    from under a run, and a loaded graph is served without a lock.
    """

    job: Job
    stage: int = 0
    compiled: Compiled | None = None
    used: int = 0
    runs: int = 0
    compiles: int = 0
    cache_hits: int = 0
    seconds: float = 0.0
    placement: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    failed: Failure | None = None
    verdict: Verdict | None = None  # Of its check on the device.
    unanswered: int = 0  # How often the CPU has rejected the request that was to check it.
    checking: threading.Lock = field(default_factory=fork.lock, repr=False)
    loading: threading.Lock = field(default_factory=fork.lock, repr=False)

    @property
    def failure(self) -> str | None:
        """Why it cannot be loaded now."""
        failed = self.failed
        return failed.message if failed and failed.stands else None

    @property
    def is_faulty(self) -> bool:
        return self.verdict is not None and self.verdict.is_faulty

    def refuse_if_faulty(self) -> None:
        if (verdict := self.verdict) and verdict.is_faulty:
            raise FaultyGraph(verdict.message)


class Pool:
    def __init__(self, source: Compiles, max_loaded: int | None = None) -> None:
        self.clock = itertools.count(1)
        self.version = 0  # It changes whenever a graph may have been loaded or dropped.
        self.max_loaded = max_loaded
        self._source = source
        self._graphs: dict[str, BucketGraph] = {}
        self._actions: list[Callable[[Any], object]] = []
        self._lock = fork.lock()
        self._closed = False
        self._warned: dict[str, Verdict] = {}
        # A graph takes memory from the start of its compile. To keep within `max_loaded`, each
        # compile holds one of these locks.
        self._places: dict[threading.Lock, BucketGraph] = {}

    def graphs(self) -> list[BucketGraph]:
        return list(self._graphs.copy().values())

    def graph(self, job: Job, stage: int = 0) -> BucketGraph:
        """The one graph for `job.key`. It compiles nothing."""
        return self._graphs.get(job.key) or self._graphs.setdefault(
            job.key, BucketGraph(job, stage)
        )

    def load(self, graph: BucketGraph) -> Compiled:
        """Compile the graph, or wait for the thread that does. Other graphs are not held up."""
        with graph.loading:
            if compiled := graph.compiled:
                return compiled
            if self._closed:
                raise ConfigError("The session is closed. Create a new one.")
            if failure := graph.failure:
                raise ProviderError(failure)
            graph.refuse_if_faulty()
            with self._place_for(graph):
                self._make_room(graph)
                compiled = self._compile(graph)
                graph.verdict = graph.verdict or compiled.verdict
                self._admit(graph, compiled)
        if compiled.verdict and graph.verdict is compiled.verdict:
            self.settle(graph, compiled.verdict)
        graph.refuse_if_faulty()
        self._source.warn_of_cpu_nodes(graph.job, compiled)
        return compiled

    def settle(self, graph: BucketGraph, verdict: Verdict) -> None:
        """Act on the check of a graph. Raises `FaultyGraph` if it must serve nothing."""
        graph.verdict = verdict
        if verdict.is_faulty:
            self.drop(graph)
            graph.refuse_if_faulty()
        elif verdict.message and self._warned.setdefault("provider", verdict) is verdict:
            warn(verdict.message)

    def drop(self, graph: BucketGraph) -> None:
        """Free a graph once its runs are over. It may be loaded again."""
        log.debug("Dropping the bucket %s", graph.job.label)
        graph.compiled = None
        self.version = next(self.clock)
        for other in self.graphs():  # There may be room for them now.
            if (failed := other.failed) and failed.is_shortage:
                other.failed = None

    def free_memory_beside(self, graph: BucketGraph) -> None:
        """Free the padded inputs of the stage's other buckets, and what their runs have left.

        A static graph takes one block for all its tensors. If that does not fit in the memory that
        glibc has kept from other buckets, the two add up. For a bucket of under half the largest,
        they still set no new peak, so it is spared the cost of fresh pages.
        """
        family = [each for each in self.graphs() if each.job.family == graph.job.family]
        for other in family:
            if other is not graph and (compiled := other.compiled):
                compiled.buffers.clear()
        volumes = {each: math.prod(each.job.sizes.values()) for each in family}
        if 2 * volumes[graph] > max(volumes[each] for each in family if each.runs or each is graph):
            memory.return_free()

    def for_each(self, action: Callable[[Any], object]) -> None:
        """Apply `action` to the onnxruntime session of each loaded graph, and of later ones."""
        with self._lock:
            for graph in self.graphs():
                if compiled := graph.compiled:
                    action(compiled.session)
            self._actions.append(action)

    def close(self) -> None:
        """Drop every graph. Runs in progress finish."""
        with self._lock:
            self._closed = True
        for graph in self.graphs():
            graph.compiled = None

    def _place_for(self, graph: BucketGraph) -> threading.Lock:
        """A lock to compile under. There are at most `max_loaded`, so the caller may wait."""
        with self._lock:
            for place, last in self._places.items():
                if last is graph or not last.loading.locked():
                    self._places[place] = graph
                    return place
            if self.max_loaded and len(self._places) >= self.max_loaded:
                return next(iter(self._places))
            self._places[place := fork.lock()] = graph
            return place

    def _make_room(self, graph: BucketGraph) -> None:
        if not self.max_loaded:
            return
        with self._lock:
            graphs = self.graphs()
            arriving = {each for each in graphs if each.loading.locked() and not each.compiled}
            loaded = sorted((each for each in graphs if each.compiled), key=lambda each: -each.used)
        # Freeing a session takes time, so the lock is not held.
        for other in loaded[max(self.max_loaded - len(arriving | {graph}), 0) :]:
            self.drop(other)

    def _compile(self, graph: BucketGraph) -> Compiled:
        started = time.monotonic()
        try:
            return self._source.compile(graph.job)
        except ProviderError as error:
            graph.failed = Failure.of(error, time.monotonic() - started)
            self.version = next(self.clock)
            raise

    def _admit(self, graph: BucketGraph, compiled: Compiled) -> None:
        with self._lock:
            graph.cache_hits += compiled.cached
            graph.compiles += not compiled.cached
            graph.seconds += compiled.seconds
            graph.placement = compiled.placement
            for action in self._actions:
                action(compiled.session)
            if not self._closed and not graph.is_faulty:
                graph.compiled = compiled
            graph.used = self.version = next(self.clock)
