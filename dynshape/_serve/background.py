"""Work that no request waits for: a warm-up, and graphs that are loaded one after another."""

import threading
from collections.abc import Callable
from functools import partial

from dynshape._errors import DynshapeError, warn
from dynshape._runtime import fork
from dynshape._serve.pool import BucketGraph
from dynshape._signals import ignoring


class Background:
    def __init__(self, load: Callable[[BucketGraph], object]) -> None:
        self._load = load
        self._lock = fork.lock()
        self._closed = False
        self._loader: threading.Thread | None
        self._forget_threads()
        fork.in_child(self._forget_threads)

    @property
    def warming(self) -> bool:
        return any(thread.is_alive() for thread in self._warm_ups.copy())

    @property
    def busy(self) -> bool:
        return self.warming or self._is_loading

    @property
    def wanted(self) -> bool:
        """False once the session is closed or the main thread has ended."""
        return not self._closed and threading.main_thread().is_alive()

    def warm(self, work: Callable[[], object]) -> threading.Thread:
        def then_leave() -> None:
            try:
                self._attempt(work, "warm-up")
            finally:
                self._warm_ups.discard(thread)

        self._warm_ups.add(thread := _thread(then_leave, "dynshape-warmup"))
        thread.start()
        return thread

    def load(self, graph: BucketGraph) -> None:
        with self._lock, ignoring(RuntimeError):  # With no thread to be had, a later call tries.
            if not graph.loading.locked():
                self._queue[graph] = None
            if self._queue and not self._is_loading:
                first = next(iter(self._queue))
                self._loader = _thread(partial(self._load_all, first), "dynshape-compile")
                self._loader.start()
                del self._queue[first]

    def withdraw(self, graph: BucketGraph) -> bool:
        """Take back a `load` that has not begun. Returns whether there was one."""
        with self._lock:
            return self._queue.pop(graph, False) is None

    def close(self) -> None:
        self._closed = True

    @property
    def _is_loading(self) -> bool:
        return (loader := self._loader) is not None and loader.is_alive()

    def _load_all(self, graph: BucketGraph | None) -> None:
        while graph:
            self._attempt(partial(self._load, graph), "compile")
            with self._lock:
                if graph := next(iter(self._queue), None) if self.wanted else None:
                    del self._queue[graph]
                else:
                    self._loader = None

    def _attempt(self, work: Callable[[], object], what: str) -> None:
        try:
            work()
        except DynshapeError as error:
            if self.wanted:
                warn(f"The background {what} failed: {error}")

    def _forget_threads(self) -> None:
        self._warm_ups: set[threading.Thread] = set()
        self._queue: dict[BucketGraph, None] = {}
        self._loader = None


def _thread(target: Callable[[], object], name: str) -> threading.Thread:
    """A thread that is never a daemon, since Python aborts if it exits during a compile."""
    return threading.Thread(target=target, name=name, daemon=False)
