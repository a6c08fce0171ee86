"""Locks on files, which keep processes and threads from compiling one graph twice.

The lock belongs to a file object, whose `with` statement is written in C. So neither Ctrl-C nor the
death of the process can leave it held, as Ctrl-C can with libraries that count locks in Python.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

from dynshape._runtime import fork
from dynshape._signals import ignoring

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_Result = TypeVar("_Result")
_PAUSE = 0.05


def while_locked(path: Path, work: Callable[[], _Result], *, wait: bool = True) -> _Result | None:
    """What `work` returns. None if the lock is taken and `wait` is false. Raises OSError."""
    with path.open("ab", buffering=0) as file:
        fork.close_in_child(file)
        try:
            return work() if _lock(file, wait) else None
        finally:
            _unlock(file)


if sys.platform == "win32":

    def _lock(file: IO[bytes], wait: bool) -> bool:
        while True:
            with ignoring(PermissionError):
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                return True
            if not wait:
                return False
            time.sleep(_PAUSE)

    def _unlock(file: IO[bytes]) -> None:
        with ignoring(OSError):
            msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)

else:

    def _lock(file: IO[bytes], wait: bool) -> bool:
        with ignoring(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            return True
        return False

    def _unlock(file: IO[bytes]) -> None:
        """Unlock explicitly, since a child that was forked as the file opened may also hold it."""
        with ignoring(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)
