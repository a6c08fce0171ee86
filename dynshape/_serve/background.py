"""Work that no request waits for: a warm-up, and graphs that are loaded one after another."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from dynshape._errors import DynshapeError, warn
from dynshape._runtime import Slot, fork


class Background:
    def __init__(self, load: Callable[[Slot], object]) -> None:
        self._load = load
        self._lock = fork.lock()
        self._closed = False
        self._warm_ups: set[threading.Thread] = set()
        self._queue: dict[Slot, None] = {}
        self._loading: Slot | None = None
        fork.in_child(self._forget_threads)

    @property
    def warming(self) -> bool:
        return bool(self._warm_ups)

    @property
    def busy(self) -> bool:
        return bool(self._warm_ups or self._loading)

    @property
    def wanted(self) -> bool:
        """Whether there is any point in going on."""
        return not self._closed and threading.main_thread().is_alive()

    def warm(self, work: Callable[[], object]) -> threading.Thread:
        def then_leave() -> None:
            try:
                self._attempt(work, "warm-up")
            finally:
                self._warm_ups.discard(thread)

        # No thread here is a daemon: a compile that is cut off at exit crashes the interpreter.
        self._warm_ups.add(thread := threading.Thread(target=then_leave, name="dynshape-warmup"))
        try:
            thread.start()
        except RuntimeError:
            self._warm_ups.discard(thread)
            raise
        return thread

    def load(self, slot: Slot) -> None:
        with self._lock, suppress(RuntimeError):  # With no thread to be had, a later call tries.
            if slot is not self._loading:
                self._queue[slot] = None
            if not self._loading:
                threading.Thread(
                    target=self._load_all, args=[slot], name="dynshape-compile"
                ).start()
                self._loading = slot
                del self._queue[slot]

    def withdraw(self, slot: Slot) -> bool:
        """Take back a `load` that has not begun. Returns whether there was one."""
        with self._lock:
            return self._queue.pop(slot, False) is None

    def close(self) -> None:
        self._closed = True

    def _load_all(self, slot: Slot | None) -> None:
        try:
            while slot:
                self._attempt(partial(self._load, slot), "compile")
                slot = self._take_next()
        finally:
            if slot:  # Something unforeseen was raised. The next `load` starts afresh.
                with self._lock:
                    self._loading = None

    def _take_next(self) -> Slot | None:
        with self._lock:
            self._loading = next(iter(self._queue), None) if self.wanted else None
            if self._loading:
                del self._queue[self._loading]
            return self._loading

    def _attempt(self, work: Callable[[], object], what: str) -> None:
        try:
            work()
        except DynshapeError as error:
            if self.wanted:
                warn(f"The background {what} failed: {error}")

    def _forget_threads(self) -> None:
        self._warm_ups, self._queue, self._loading = set(), {}, None
