"""Compiling and running graphs ahead of the requests."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dynshape._errors import ProviderError, logger
from dynshape._plan import Case
from dynshape._runtime import RUN_ERRORS, fork, quietly
from dynshape._serve.execute import Execution
from dynshape._serve.pool import BucketGraph, FaultyGraph, Pool
from dynshape._signals import ignoring
from dynshape._sizes import Point, all_dims
from dynshape._trials import positive_inputs, zero_inputs

log = logger(__name__)

_LOADERS = 4
_MOST_SCANNED = 1 << 16


def warm(
    rehearsals: Iterable[Execution], run: bool, is_wanted: Callable[[], bool] = lambda: True
) -> None:
    """A graph that fails does not stop the others. The first failure is raised at the end."""
    failures, cpu_sessions = [], None
    for each in rehearsals:
        if not is_wanted():
            return
        if examiner := each.resources.source.examiner:
            cpu_sessions = cpu_sessions or examiner.held()
        try:
            each.resources.pool.load(each.graph)
            if not run or (examiner and each.check_itself and each.check_itself()):
                continue
            if each.can_rehearse:
                with fork.postponed():  # A run takes the lock of an arena that children share.
                    _rehearse(each)
        except FaultyGraph as fault:
            each.resources.fallbacks.around(str(fault))
        except ProviderError as error:
            failures.append(error)
    if failures:
        raise failures[0]


def load_together(pool: Pool, graphs: Sequence[BucketGraph]) -> None:
    """Load stored graphs on several threads. Unlike a compile, a load keeps only one core busy.

    A graph that fails to load keeps its error, and raises it when it is needed.
    """
    if len(graphs) > 1:
        # RuntimeError means that no thread can start.
        with ignoring(RuntimeError), ThreadPoolExecutor(_LOADERS, "dynshape-load") as threads:
            for graph in graphs:
                threads.submit(pool.load, graph)


def other_sides(case: Case) -> Iterator[dict[str, int]]:
    """For each bucket, sizes that take the other side of a branch that sizes alone pick."""
    free = [name for name in case.free if name in case.signature.dims]
    warmed = [bucket for stage in case.statics for bucket in case.buckets(stage)]
    largest = {name: max(case.listed(name), default=1) for name in free}
    ones = dict.fromkeys(case.signature.dims, 1)
    for choice in (each for each in case.requirements if each.picks_branch):
        names = [name for name in free if name in all_dims([choice.condition])]
        for bucket, name in itertools.product(warmed or [{}], names):
            others, ends = largest | bucket, case.listed(name) or [_MOST_SCANNED]
            for low, high in itertools.pairwise([0, *ends]):
                sizes = np.arange(max(low, high - _MOST_SCANNED), high) + 1
                scanned: dict[str, Any] = {name: sizes}
                holds = Point(others | scanned).scalar(choice.condition)
                for size in sizes[np.logical_not(holds)][-1 if case.listed(name) else 0 :][:1]:
                    yield case.sizes_with(ones | others, name, int(size))


def _rehearse(execution: Execution) -> None:
    layout = execution.layout
    for make in (positive_inputs, zero_inputs):
        try:
            execution.launch(list(layout.results[0]), [make(layout.first_piece())], quietly())
        except RUN_ERRORS as error:
            log.info("The bucket %s rejects made-up inputs: %s", execution.graph.job.label, error)
        else:
            return
