"""Calls that find a graph busy wait for it together, and then share a run."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dynshape._runtime import fork
from dynshape._serve.merging.requests import Request

_FULL = 1 + 1e-9  # Shares that fill a run exactly may add up to a little more than 1.
_MOST_SKIPPED = 16  # Of calls that do not fit a run, in the search for one that does.


@dataclass(slots=True, eq=False)
class _Call:
    request: Request
    woken: threading.Event = field(default_factory=threading.Event)
    batch: list["_Call"] | None = None  # Those that its thread is to serve, itself first.


class Queue:
    """It has no thread of its own: the oldest call of a batch serves it.

    A call waits only while a run is in progress and the next is not full. Every batch starts with
    the oldest call, so none starves, and no more runs are in progress than there are processors.
    """

    def __init__(self, serve: Callable[[Sequence[Request]], None]) -> None:
        self._serve = serve
        self._most_running = os.cpu_count() or 1
        self._reset()
        fork.in_child(self._reset)  # The threads that were waiting are not in a child.

    def run(self, request: Request) -> None:
        if request.shape.share >= 1:  # It fills runs by itself, and would only hold others up.
            self._serve([request])
            return
        call, served = _Call(request), False
        try:
            with self._lock:
                self._waiting.append(call)
                self._start_batches()
            call.woken.wait()
            if call.batch:
                self._serve([each.request for each in call.batch])
            served = True
        finally:
            self._leave(call, served)

    def _leave(self, call: _Call, served: bool) -> None:
        """A thread that was interrupted leaves the rest of its batch to the others."""
        if served and not call.batch:
            return
        with self._lock:
            if call.batch:
                self._running -= 1
                for other in reversed(call.batch[1:]):
                    if served:
                        other.woken.set()
                    else:
                        self._waiting.appendleft(other)
                call.batch = None  # Or the cycle would keep the arrays until a collection.
            elif call in self._waiting:
                self._waiting.remove(call)
            self._start_batches()

    def _start_batches(self) -> None:
        while self._waiting and self._running < self._most_running:
            batch, full = self._next_batch()
            if self._running and not full:
                return
            for call in batch:
                self._waiting.remove(call)
            self._running += 1
            batch[0].batch = batch
            batch[0].woken.set()

    def _next_batch(self) -> tuple[list[_Call], bool]:
        """The oldest call with those that fit beside it, and whether waiting could add no more."""
        batch: list[_Call] = []
        share, skipped, options = 0.0, 0, self._waiting[0].request.options
        for call in self._waiting:
            if call.request.options is options and share + call.request.shape.share <= _FULL:
                batch.append(call)
                share += call.request.shape.share
            elif (skipped := skipped + 1) == _MOST_SKIPPED:
                break
        return batch, bool(skipped) or share >= 1

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[_Call] = deque()
        self._running = 0
