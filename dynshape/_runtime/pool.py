"""The buckets of one session: each compiled once, and the least recently used dropped first."""

import itertools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dynshape._errors import ConfigError, ProviderError
from dynshape._runtime import fork
from dynshape._runtime.failure import Failure
from dynshape._runtime.job import Compiled, Job

if TYPE_CHECKING:
    from dynshape._runtime.compiling import Backend

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Slot:
    """A bucket's place in the pool. It outlives eviction, and so keeps the bucket's counts.

    A request reads `compiled` once and holds that reference, so eviction cannot pull a bucket
    from under a run, and a loaded bucket is served without a lock.
    """

    job: Job
    compiled: Compiled | None = None
    used: int = 0
    runs: int = 0
    compiles: int = 0
    cache_hits: int = 0
    seconds: float = 0.0
    placement: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    failed: Failure | None = None
    loading: threading.Lock = field(default_factory=fork.lock, repr=False)

    @property
    def failure(self) -> str | None:
        """Why it cannot be loaded now."""
        failed = self.failed
        return failed.message if failed and failed.stands else None


class Pool:
    def __init__(self, backend: "Backend", max_loaded: int | None = None) -> None:
        self.clock = itertools.count(1)
        self._backend = backend
        self._max_loaded = max_loaded or sys.maxsize
        self._slots: dict[str, Slot] = {}
        self._actions: list[Callable[[Any], object]] = []
        self._lock = fork.lock()
        self._closed = False
        self._forget_arrivals()
        fork.in_child(self._forget_arrivals)

    def slots(self) -> list[Slot]:
        with self._lock:
            return list(self._slots.values())

    def slot(self, job: Job) -> Slot:
        """The one slot for `job.key`. Compiles nothing."""
        with self._lock:
            return self._slots.setdefault(job.key, Slot(job))

    def load(self, slot: Slot) -> Compiled:
        """Compile the bucket, or wait for the thread that does. Other buckets are not held up."""
        with slot.loading:
            if compiled := slot.compiled:
                return compiled
            if self._closed:
                raise ConfigError("The session is closed. Create a new one.")
            if failure := slot.failure:
                raise ProviderError(failure)
            with self._room_for(slot), fork.postponed():
                started = time.monotonic()
                try:
                    compiled = self._backend.compile(slot.job)
                except ProviderError as error:
                    slot.failed = Failure.of(error, time.monotonic() - started)
                    raise
                self._admit(slot, compiled)
        self._backend.warn_of_cpu_nodes(slot.job, compiled)
        return compiled

    def drop(self, slot: Slot) -> None:
        """Free a bucket once its runs are over. It may be loaded again."""
        log.debug("Dropping the bucket %s", slot.job.label)
        slot.compiled = None
        for other in self.slots():  # There may be room for them now.
            if (failed := other.failed) and failed.is_shortage:
                other.failed = None

    def for_each(self, action: Callable[[Any], object]) -> None:
        """Apply `action` to the onnxruntime session of each loaded bucket, and of later ones."""
        with self._lock:
            for slot in self._slots.values():
                if compiled := slot.compiled:
                    action(compiled.session)
            self._actions.append(action)

    def close(self) -> None:
        """Drop every bucket. Runs in progress finish."""
        with self._lock:
            self._closed = True
        for slot in self.slots():
            slot.compiled = None

    @contextmanager
    def _room_for(self, slot: Slot) -> Iterator[None]:
        """A bucket takes memory from the start of its compile, so others make way before that."""
        with self._places:
            with self._lock:
                self._arriving.add(slot)
                others = [s for s in self._slots.values() if s.compiled and s not in self._arriving]
                others.sort(key=lambda other: other.used, reverse=True)
                evicted = others[self._max_loaded - len(self._arriving) :]
            try:
                for other in evicted:  # Freeing a session takes time, so the lock is not held.
                    self.drop(other)
                yield
            finally:
                with self._lock:
                    self._arriving.discard(slot)

    def _admit(self, slot: Slot, compiled: Compiled) -> None:
        with self._lock:
            slot.cache_hits += compiled.cached
            slot.compiles += not compiled.cached
            slot.seconds += compiled.seconds
            slot.placement = compiled.placement
            slot.used = next(self.clock)
            for action in self._actions:
                action(compiled.session)
            if not self._closed:
                slot.compiled = compiled

    def _forget_arrivals(self) -> None:
        self._arriving: set[Slot] = set()
        self._places = threading.Semaphore(self._max_loaded)
