"""Surviving `os.fork`, as under `gunicorn --preload`. A child has only the thread that forked.

So a lock that another thread held stays locked, work that was in flight never ends, and freeing an
onnxruntime session waits for threads that do not exist.
"""

import ctypes
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

# A compile can take minutes. What it leaves locked for a child is locked in its first moments.
_LONGEST_WAIT = 5.0

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_kept: weakref.WeakSet[Any] = weakref.WeakSet()
_resets: weakref.WeakKeyDictionary[Any, list[Callable[[Any], object]]] = weakref.WeakKeyDictionary()


def lock() -> threading.Lock:
    """A plain lock, which a child finds unlocked."""
    _locks.add(made := threading.Lock())
    return made


def reentrant_lock() -> "threading.RLock":
    _locks.add(made := threading.RLock())
    return made


def in_child(method: Any) -> None:
    """Call this bound method in each child, before anything else runs, while its object lives."""
    _resets.setdefault(method.__self__, []).append(method.__func__)


def keep_in_child(owner_of_threads: object) -> None:
    """A child may use the object, but never frees it."""
    _kept.add(owner_of_threads)


@contextmanager
def postponed() -> Iterator[None]:
    """A fork in another thread waits a few seconds for this block, which may take native locks."""
    with _gate.passage():
        yield


class Threads:
    """A pool of threads that survives a fork.

    `most` is read on first use. By default, it is a few more than there are processors.
    """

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


class _Gate:
    def __init__(self) -> None:
        self._inside: Counter[int] = Counter()
        self.reset()

    def reset(self) -> None:
        me = threading.get_ident()
        self._inside = +Counter({me: self._inside[me]})
        self._changed = threading.Condition()
        self._forks = 0

    @contextmanager
    def passage(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: me in self._inside or not self._forks)
            self._inside[me] += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= Counter([me])
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._forks += 1
            me = {threading.get_ident()}
            self._changed.wait_for(lambda: self._inside.keys() <= me, _LONGEST_WAIT)

    def open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


def _start_child() -> None:
    _gate.reset()
    for each in _kept:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))  # A list would let go of it at exit.
    for each in _locks:
        each._at_fork_reinit()  # As `logging` and `concurrent.futures` do with theirs.
    for owner, functions in list(_resets.items()):
        for function in functions:
            function(owner)


_gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_start_child)
