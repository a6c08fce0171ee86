"""Speeds up the copies of a large cache in plain `run`, with threads and with reused memory."""

import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._runtime.fork import Threads
from dynshape._serve.cell import Shape
from dynshape._signals import ignoring

_SMALL = 1 << 16  # Bytes. The system's allocator recycles these by itself.
_MOST_KEPT = 2
_MOST_THREADS = 4


class Recycler:
    """Allocates the arrays of one output from blocks that earlier results have released.

    A cache grows with each step, so the system's allocator often maps fresh pages for it, and
    touching those takes several times as long as the copy.
    """

    def __init__(self) -> None:
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_KEPT)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        if (size := math.prod(shape) * dtype.itemsize) < _SMALL:
            return np.empty(shape, dtype)
        block = self._block(size)
        # numpy makes this array the base of all its views, so the block is not recycled before the
        # last view is gone.
        array = np.frombuffer(block.data[:size], dtype)
        weakref.finalize(array, self._free.append, block)
        return array.reshape(shape)

    def _block(self, size: int) -> NDArray[np.uint8]:
        try:
            while not size <= len(block := self._free.pop()) <= 2 * size:
                pass
        except IndexError:
            return np.empty(size + size // 4, np.uint8)
        return block


class Copiers:
    """Threads that help to copy, since one core gets only a part of the memory's bandwidth.

    `threads` counts the caller's own, and 0 means one for each processor.
    """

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
            with ignoring(RuntimeError):  # No thread can be started.
                helping.extend(self._threads.submit(take) for _ in range(self._helpers))
            take()
        finally:
            left.clear()
            errors = [each.exception() for each in helping if not each.cancel()]
        for error in filter(None, errors):
            raise error

    def close(self) -> None:
        self._threads.close()
