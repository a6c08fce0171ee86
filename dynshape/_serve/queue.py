"""Calls that find a stage busy wait for it together, and then share a run.

A signal handler can raise between any two bytecodes. So a run in progress is a lock that a `with`
statement holds, and never a count. If its thread is interrupted, the lock is free again, and the
calls that it had taken go back to waiting.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import perf_counter

from dynshape._runtime import fork
from dynshape._serve.stats import Counts
from dynshape._serve.work import Piece

_FULL = 1 + 1e-9  # Shares that fill a run exactly may add up to a little more than 1.
_MOST_SKIPPED = 16  # Of calls that do not fit a run, in the search for one that does.
_LOOK_AGAIN = 0.05  # Seconds. The thread that should have woken a call may have been interrupted.
_PATIENCE = 0.15  # How long to wait for the next stream to come back, as a share of the last run.


@dataclass(slots=True, eq=False)
class _Call:
    pieces: Sequence[Piece]
    share: float
    bell: SimpleQueue[None] = field(default_factory=SimpleQueue)
    run: "threading.Lock | None" = None  # Of the last run that took it.
    taken_at: float = 0.0

    @property
    def is_done(self) -> bool:
        return all(piece.is_done for piece in self.pieces)

    @property
    def is_running(self) -> bool:
        return self.run is not None and self.run.locked()


class Queue:
    """Gathers calls into batches. It has no thread: a caller that finds a batch ready serves it.

    A call waits only while a run is in progress and the next is not full. Every batch starts with
    the oldest call, so none starves, and no more runs are in progress than there are processors.

    Streams share one cache, so `for_streams` it serves one batch at a time. It also waits briefly
    for the callers of the last batch to come back. Otherwise eight threads would settle into two
    groups that take turns, and each step would cost two runs.
    """

    def __init__(
        self, serve: Callable[[Sequence[Piece]], None], counts: Counts, for_streams: bool = False
    ) -> None:
        self._serve, self._counts, self._for_streams = serve, counts, for_streams
        self._most_running = 1 if for_streams else os.cpu_count() or 1
        # A batch of fewer calls than expected waits until the deadline. Each new call extends it.
        self._expected, self._patience, self._deadline = 0, 0.0, 0.0
        self.calls: list[_Call]  # Oldest first.
        self._reset()
        fork.in_child(self._reset)  # The threads that were waiting are not in a child.

    @property
    def waiting(self) -> list[_Call]:
        return [call for call in self.calls.copy() if not (call.is_running or call.is_done)]

    def run(self, pieces: Sequence[Piece]) -> None:
        call, began = _Call(pieces, sum(piece.shape.share for piece in pieces)), perf_counter()
        # A call that fills runs by itself would only hold others up.
        if call.share >= 1 and not self._for_streams:
            self._serve(pieces)
            return
        try:
            self._join(call)
            while not call.is_done:
                if not self._serve_a_batch():
                    self._wait(call)
            self._counts.wait_seconds += call.taken_at - began
        finally:
            for piece in pieces:
                # Cancel it, since a late run would overwrite its stream's next step.
                if not piece.is_done:
                    piece.error = InterruptedError()
            with self._lock:
                self.calls = [each for each in self.calls if not (each is call or each.is_done)]
            self.wake_oldest()

    def wake_oldest(self) -> None:
        for call in self.waiting[:1]:
            call.bell.put(None)

    def _join(self, call: _Call) -> None:
        with self._lock:
            self.calls.append(call)
            if (now := perf_counter()) < self._deadline:
                self._deadline = now + self._patience

    def _wait(self, call: _Call) -> None:
        left, timeout = self._deadline - perf_counter(), _LOOK_AGAIN
        if self._for_streams and not any(each.is_running for each in self.calls.copy()):
            timeout = min(max(left, 0), timeout)
        with suppress(Empty):
            call.bell.get(timeout=timeout)

    def _serve_a_batch(self) -> bool:
        """Returns whether there was one to serve."""
        run = threading.Lock()
        with run:
            with self._lock:
                for call in (batch := self._next_batch()):
                    call.run, call.taken_at = run, perf_counter()
            if batch:
                self.wake_oldest()  # Another batch may be full already.
                self._serve([x for call in batch for x in call.pieces if not x.is_done])
            if batch and self._for_streams:
                self._expected, now = len(batch) + len(self.waiting), perf_counter()
                self._patience = min(_PATIENCE * (now - batch[0].taken_at), _LOOK_AGAIN)
                self._deadline = now + self._patience
        for call in batch:
            call.bell.put(None)
        return bool(batch)

    def _next_batch(self) -> list[_Call]:
        """The oldest call with those that fit beside it, unless they should wait for more."""
        running = len({call.run for call in self.calls if call.is_running}) + self.lone_run.locked()
        if running >= self._most_running or not (waiting := self.waiting):
            return []
        batch: list[_Call] = []
        share, skipped, options = 0.0, 0, waiting[0].pieces[0].options
        for call in waiting:
            if not batch or (call.pieces[0].options is options and share + call.share <= _FULL):
                batch.append(call)
                share += call.share
            elif (skipped := skipped + 1) == _MOST_SKIPPED:
                break
        is_early = len(batch) < self._expected and perf_counter() < self._deadline
        return batch if not (running or is_early) or skipped or share >= 1 else []

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.calls = []
        self.lone_run = threading.Lock()  # Held by a call that found no other, and so did not join.
