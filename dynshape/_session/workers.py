"""The threads of `run_async`."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from dynshape._runtime.fork import Threads


class Workers(Threads):
    def __init__(self) -> None:
        super().__init__("dynshape")

    def submit(self, work: Callable[[], None]) -> Future[None]:
        return super().submit(partial(_reporting, work))


def _reporting(work: Callable[[], None]) -> None:
    """Nobody reads the future, so an exception goes where that of any other thread does."""
    try:
        work()
    except Exception:
        threading.excepthook(
            threading.ExceptHookArgs([*sys.exc_info(), threading.current_thread()])
        )
