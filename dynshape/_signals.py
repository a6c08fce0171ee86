"""Catching errors without catching what a signal handler raises.

A program may enforce a deadline with a SIGALRM handler that raises TimeoutError or RuntimeError.
Python runs the handler in the midst of our code, where those types also stand for a full disk or a
provider's failure. The handler's exception belongs to the caller, and says nothing about a graph.
"""

import signal
import sys
import traceback
from itertools import pairwise
from types import FrameType
from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


def unless_signalled(*kinds: type[_Error]) -> tuple[type[_Error], ...]:
    """`except unless_signalled(OSError):` catches an OSError, unless a signal handler raised it."""
    error = sys.exception()
    return () if error and is_signalled(error) else kinds


class ignoring:
    """`contextlib.suppress`, except for what a signal handler raises."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return isinstance(error, self._kinds) and not is_signalled(error)


def is_signalled(error: BaseException) -> bool:
    """Whether the error passed through a signal handler on its way here."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if len(frames) < 2:
        return False
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    # A handler may have uninstalled itself, or be wrapped, so it is also recognised by its
    # arguments.
    return any(
        frame.f_code in handlers or _was_handed(frame, caller) for caller, frame in pairwise(frames)
    )


def _was_handed(frame: FrameType, caller: FrameType) -> bool:
    """Whether `frame` was called with its caller's frame, as a signal handler is.

    That frame may be the last of `*args`.
    """
    return any(
        value is caller or (type(value) is tuple and bool(value) and value[-1] is caller)
        for value in frame.f_locals.values()
    )
