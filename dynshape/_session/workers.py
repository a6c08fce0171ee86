"""The threads behind `submit` and `run_async`."""

import operator
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from dynshape._runtime import fork
from dynshape._serve.executor import Executor, Lease
from dynshape._serve.work import Work, drive, together

_MOST_THREADS = 4
_MOST_TOGETHER = 256  # Requests that one thread takes at a time, if they can share runs.


@dataclass(slots=True, eq=False)
class _Task:
    """Tasks that have the same `sequence`, such as the steps of a stream, run in order."""

    start: Callable[[], Work[list[Any]]]
    sequence: object
    lease: Lease | None
    order: int  # Streams are locked in this order, so that two threads cannot deadlock. Else 0.
    future: Future[list[Any]] = field(default_factory=Future)
    submitted: float = field(default_factory=perf_counter)


class Workers:
    """Runs submitted tasks on threads that live only while there is work.

    The threads are not daemons, so work that was accepted always finishes.

    With merging, a thread takes all the tasks that wait and drives them side by side.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._at_once = _MOST_TOGETHER if executor.resources.policy.merge else 1
        self._threads: set[threading.Thread]
        self._reset()
        fork.in_child(self._reset)

    @property
    def waiting(self) -> int:
        return sum(not task.future.cancelled() for task in self._tasks.copy())

    def submit(
        self,
        start: Callable[[], Work[list[Any]]],
        sequence: object = None,
        when_done: Callable[[Future[list[Any]]], object] | None = None,
    ) -> Future[list[Any]]:
        """`when_done` is called on the thread that has done the work."""
        order = id(sequence) if sequence else 0
        task = _Task(start, sequence or object(), self._executor.lease(), order)
        if when_done:
            task.future.add_done_callback(when_done)
        with self._lock:
            self._threads = {thread for thread in self._threads if thread.is_alive()}
            if len(self._threads) < _MOST_THREADS:
                self._start_thread()
            self._tasks[task] = None
        return task.future

    def wait_for(self, sequence: object) -> None:
        """Wait for the tasks of a sequence. A callback does not, since it holds them up."""
        if not (self._tasks or self._busy) or threading.current_thread() in self._threads:
            return
        with self._lock:
            tasks = [*self._tasks, *self._busy.values()]
        wait([task.future for task in tasks if task.sequence is sequence])

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name="dynshape", daemon=False)
        self._threads.add(thread)
        thread.start()

    def _serve(self) -> None:
        tasks: list[_Task] = []
        while tasks := self._next(done=tasks):
            self._run_together(sorted(tasks, key=lambda task: task.order))

    def _run_together(self, tasks: list[_Task]) -> None:
        # A future runs its callbacks on this thread. One that used a stream whose step is still
        # in progress here would wait for ever, so the outcomes then wait for all the steps.
        deferred: list[Callable[[], object]] = []
        has_steps = any(task.order for task in tasks)
        works = [self._work(x, deferred.append if has_steps else operator.call) for x in tasks]
        failure = None
        try:
            drive(together(works))
        except BaseException as error:  # It belongs to no one request, and none may hang.
            failure = error
        for work in works:
            work.close()  # The traceback would keep it suspended, with its stream's lock.
        for deliver in deferred:
            deliver()
        for task in tasks:
            if failure and not task.future.done():
                task.future.set_exception(failure)

    def _next(self, done: list[_Task]) -> list[_Task]:
        for task in done:
            task.lease = None
        with self._lock:
            for task in done:
                self._busy.pop(task.sequence, None)
            taken = []
            for task in self._tasks:
                if task.sequence not in self._busy:
                    self._busy[task.sequence] = task
                    taken.append(task)
                    if len(taken) == self._at_once:
                        break
            for task in taken:
                del self._tasks[task]
            if not taken:
                self._threads.discard(threading.current_thread())
            return taken

    def _work(self, task: _Task, deliver: Callable[[Callable[[], object]], object]) -> Work[None]:
        if not task.future.set_running_or_notify_cancel():
            return
        counts = self._executor.resources.counts
        counts.wait_seconds += perf_counter() - task.submitted
        try:
            outcome = partial(task.future.set_result, (yield from task.start()))
        except Exception as error:
            outcome = partial(task.future.set_exception, error)
        counts.busy_seconds += perf_counter() - task.submitted
        deliver(outcome)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._tasks: dict[_Task, None] = {}  # Oldest first.
        self._busy: dict[object, _Task] = {}  # The task in progress of each sequence.
        self._threads = set()
