"""The buckets of one session: each compiled once, and the least recently used dropped first."""

import itertools
import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from dynshape._errors import ConfigError, ProviderError
from dynshape._runtime.backend import Backend
from dynshape._runtime.job import Compiled, Job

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
    failure: str | None = None
    loading: threading.Lock = field(default_factory=threading.Lock, repr=False)


class Pool:
    def __init__(self, backend: Backend, max_loaded: int | None = None) -> None:
        self.clock = itertools.count(1)
        self._backend = backend
        self._max_loaded = max_loaded
        self._slots: dict[str, Slot] = {}
        self._lock = threading.Lock()
        self._closed = False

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
            if slot.failure:
                raise ProviderError(slot.failure)
            try:
                compiled = self._backend.compile(slot.job)
            except ProviderError as error:
                slot.failure = str(error)
                raise
            self._admit(slot, compiled)
        self._backend.warn_of_cpu_nodes(slot.job, compiled)
        return compiled

    def close(self) -> None:
        """Drop every bucket. Runs in progress finish."""
        with self._lock:
            self._closed = True
            for slot in self._slots.values():
                slot.compiled = None

    def _admit(self, slot: Slot, compiled: Compiled) -> None:
        evicted = []  # Freeing a session takes time, so it happens after the lock is released.
        with self._lock:
            slot.cache_hits += compiled.cached
            slot.compiles += not compiled.cached
            slot.seconds += compiled.seconds
            slot.placement = compiled.placement
            slot.used = next(self.clock)
            if self._max_loaded is not None:
                others = [other for other in self._slots.values() if other.compiled]
                others.sort(key=lambda other: other.used, reverse=True)
                for other in others[self._max_loaded - 1 :]:
                    log.debug("Dropping the bucket %s", other.job.label)
                    evicted.append(other.compiled)
                    other.compiled = None
            if not self._closed:
                slot.compiled = compiled
