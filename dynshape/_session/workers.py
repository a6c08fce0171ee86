"""The threads of `run_async`."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


class Workers:
    def __init__(self) -> None:
        self.most: int | None = None  # Threads. By default, a few more than there are processors.
        # By process: a forked child has none of its parent's threads, but their executor's count.
        self._executors: dict[int, ThreadPoolExecutor] = {}

    def submit(self, work: Callable[[], None]) -> None:
        if (process := os.getpid()) not in self._executors:
            self._executors.setdefault(process, ThreadPoolExecutor(self.most, "dynshape"))
        self._executors[process].submit(_reporting, work)

    def close(self) -> None:
        if executor := self._executors.get(os.getpid()):
            executor.shutdown(wait=False)


def _reporting(work: Callable[[], None]) -> None:
    """Nobody reads the future, so an exception goes where that of any other thread does."""
    try:
        work()
    except Exception:
        threading.excepthook(
            threading.ExceptHookArgs([*sys.exc_info(), threading.current_thread()])
        )
