"""Work that no request waits for."""

import os
import threading
from collections.abc import Callable

from dynshape._errors import DynshapeError, warn


class Background:
    def __init__(self) -> None:
        self._threads: dict[threading.Thread, int] = {}  # Each with its process, in case of a fork.
        self._closed = False

    @property
    def busy(self) -> bool:
        return os.getpid() in list(self._threads.values())

    @property
    def wanted(self) -> bool:
        """Whether there is any point in going on."""
        return not self._closed and threading.main_thread().is_alive()

    def start(self, work: Callable[[], object], what: str) -> threading.Thread:
        def attempt() -> None:
            try:
                work()
            except DynshapeError as error:
                if self.wanted:
                    warn(f"The background {what} failed: {error}")
            finally:
                del self._threads[thread]

        # Not a daemon: a compile that is cut off at exit crashes the interpreter.
        thread = threading.Thread(target=attempt, name=f"dynshape-{what}")
        self._threads[thread] = os.getpid()
        try:
            thread.start()
        except RuntimeError:
            del self._threads[thread]
            raise
        return thread

    def close(self) -> None:
        self._closed = True
