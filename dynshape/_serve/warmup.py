"""Compiling and running graphs ahead of the requests."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from dynshape._errors import ProviderError
from dynshape._runtime import RUN_ERRORS, fork, quietly
from dynshape._serve.padded import Padded

log = logging.getLogger(__name__)

_LOADERS = 4


def warm(routes: Iterable[Padded], run: bool, going: Callable[[], bool] = lambda: True) -> None:
    """A graph that fails does not stop the others. The first failure is raised at the end."""
    failures = []
    for route in routes:
        if not going():
            return
        try:
            route.loader.load(route.slot)
            if run and route.can_rehearse:
                with fork.postponed():  # A run takes the lock of an arena that children share.
                    _run_once(route)
        except ProviderError as error:
            failures.append(error)
    if failures:
        raise failures[0]


def load_together(routes: Sequence[Padded]) -> None:
    """For graphs in the cache: unlike a compile, a load keeps only one core busy.

    A failure stays with its slot, for whoever needs the graph.
    """
    if len(routes) > 1:
        # RuntimeError means that no thread can start.
        with suppress(RuntimeError), ThreadPoolExecutor(_LOADERS, "dynshape-load") as threads:
            for route in routes:
                threads.submit(route.loader.load, route.slot)


def _run_once(route: Padded) -> None:
    for value in (1, 0):  # Ones suit masks and divisors; zeros suit indices.
        feeds = {
            name: np.full(x.real, str(value) if x.dtype.kind == "O" else value, x.dtype)
            for name, x in route.shapes.inputs.items()
        }
        try:
            route.run_uncut(list(route.shapes.corners), feeds, quietly())
        except RUN_ERRORS as error:
            log.info("The bucket %s rejects made-up inputs: %s", route.slot.job.label, error)
        else:
            return
