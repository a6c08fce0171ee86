"""Surviving `os.fork`, as under `gunicorn --preload`. A child has only the thread that forked.

So a lock that another thread held stays locked, work that was in flight never ends, and freeing an
onnxruntime session waits for threads that do not exist.

Every lock here is one of Python's C locks, to be used in a `with` statement. Ctrl-C cannot fall
between taking such a lock and entering the block, as it can with any lock written in Python.
"""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any

# A compile can take minutes. What it leaves locked for a child is locked in its first moments.
_LONGEST_WAIT = 5.0


class _WeakSet:
    """A weak set that runs no Python code when a member dies, as that would swallow Ctrl-C."""

    def __init__(self) -> None:
        self._references: set[weakref.ref[Any]] = set()

    def add(self, member: object) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def members(self) -> list[Any]:
        found = [reference() for reference in self._references.copy()]
        return [member for member in found if member is not None]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.lock = threading.RLock()


_locks, _kept, _files, _busy = _WeakSet(), _WeakSet(), _WeakSet(), _WeakSet()
_this_thread = _PerThread()
_entrance: Any = threading.RLock()  # A fork holds it, so that no thread starts a postponing block.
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
    """Keep an object alive for good in each child, where freeing it would wait for lost threads."""
    _kept.add(owner_of_threads)


def close_in_child(file: IO[bytes]) -> None:
    """Close this file in each child, whose copy would keep it locked if the parent died."""
    _files.add(file)


def postponed() -> "threading.RLock":
    """A lock for a `with` block that a fork in another thread waits for, up to a few seconds.

    It is for native code that takes locks of its own. Keep the block narrow: other libraries stop
    their work before a fork too, and if the block waits for one of them the fork waits in vain.
    """
    mine = _this_thread.lock
    if not _is_mine(mine):
        with _entrance:
            _busy.add(mine)
    return mine


class Threads:
    """A pool of threads that survives a fork.

    `most` is read on first use. By default, it is a few more than there are processors.
    """

    def __init__(self, name: str, most: int | None = None) -> None:
        self._name, self.most = name, most
        # By process, since a forked child's executor would count threads that it does not have.
        self._executors: dict[int, ThreadPoolExecutor] = {}

    def submit(self, work: Callable[[], None]) -> Future[None]:
        if (process := os.getpid()) not in self._executors:
            self._executors.setdefault(process, ThreadPoolExecutor(self.most, self._name))
        return self._executors[process].submit(work)

    def close(self) -> None:
        if executor := self._executors.get(os.getpid()):
            executor.shutdown(wait=False)


def _wait_for_other_threads() -> None:
    """Takes each thread's lock, and holds them all until the fork is over."""
    _entrance.acquire()
    deadline = time.monotonic() + _LONGEST_WAIT
    for each in _busy.members():
        if each is not _this_thread.lock:
            each.acquire(timeout=max(deadline - time.monotonic(), 0))


def _let_other_threads_go_on() -> None:
    for each in (*_busy.members(), _entrance):
        if each is not _this_thread.lock and _is_mine(each):
            each.release()


def _is_mine(lock: Any) -> bool:
    return bool(lock._is_owned())  # As `threading.Condition` asks.


def _start_child() -> None:
    for each in _kept.members():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))  # A list would let go of it at exit.
    for each in (*_locks.members(), *_busy.members(), _entrance):
        if each is not _this_thread.lock:
            each._at_fork_reinit()  # As `logging` and `concurrent.futures` do with theirs.
    for file in _files.members():
        file.close()
    for owner, functions in list(_resets.items()):
        for function in functions:
            function(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_other_threads, after_in_child=_start_child)
    for _ in range(2):  # Ctrl-C can cut one call short, and Python then goes on to the next.
        os.register_at_fork(after_in_parent=_let_other_threads_go_on)
