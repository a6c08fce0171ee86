"""Threads that help to copy a large cache. One core gets only a part of the memory's bandwidth."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress

from dynshape._runtime.fork import Threads

_MOST_THREADS = 4


class Crew:
    """`threads` counts the caller's own, and 0 means one for each processor."""

    def __init__(self, threads: int) -> None:
        self._helpers = min(threads or os.cpu_count() or 1, _MOST_THREADS) - 1
        self._threads = Threads("dynshape-copy", self._helpers)

    def share(self, work: Callable[[str], object], names: Iterable[str]) -> None:
        """Do the work for each name. It never waits for a helper that is busy with other work."""
        left = deque(names)
        helping: list[Future[None]] = []

        def take() -> None:
            while True:
                try:
                    name = left.popleft()
                except IndexError:
                    return
                work(name)

        try:
            with suppress(RuntimeError):  # No thread can be started.
                helping.extend(self._threads.submit(take) for _ in range(self._helpers))
            take()
        finally:
            left.clear()
            errors = [each.exception() for each in helping if not each.cancel()]
        for error in filter(None, errors):
            raise error

    def close(self) -> None:
        self._threads.close()
