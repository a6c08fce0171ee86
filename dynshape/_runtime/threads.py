"""A pool of threads that survives a fork."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Threads:
    """`most` is read on first use. By default, it is a few more than there are processors."""

    def __init__(self, name: str, most: int | None = None) -> None:
        self._name, self.most = name, most
        # By process: a forked child has none of its parent's threads, but their executor's count.
        self._executors: dict[int, ThreadPoolExecutor] = {}

    def submit(self, work: Callable[[], None]) -> Future[None]:
        if (process := os.getpid()) not in self._executors:
            self._executors.setdefault(process, ThreadPoolExecutor(self.most, self._name))
        return self._executors[process].submit(work)

    def close(self) -> None:
        if executor := self._executors.get(os.getpid()):
            executor.shutdown(wait=False)
