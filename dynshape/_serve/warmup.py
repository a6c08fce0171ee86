"""Compiling and running every bucket ahead of the requests."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from dynshape._analysis import Static, Tensor
from dynshape._errors import DynshapeError, ProviderError, warn
from dynshape._runtime import RUN_ERRORS, quietly
from dynshape._serve.router import Router
from dynshape._sizes import Point

log = logging.getLogger(__name__)

Task = tuple[Static, Mapping[str, int]]


def tasks_of(router: Router) -> list[Task]:
    plan = router.plan
    return [(stage, bucket) for stage in plan.analysis.statics for bucket in plan.buckets(stage)]


def warm(
    router: Router, tasks: Iterable[Task], run: bool, going: Callable[[], bool] = lambda: True
) -> None:
    """A bucket that fails does not stop the others. The first failure is raised at the end."""
    failures = []
    for stage, bucket in tasks:
        if not going():
            return
        try:
            _warm_one(router, stage, bucket, run)
        except ProviderError as error:
            failures.append(error)
    if failures:
        raise failures[0]


def warm_in_background(
    router: Router, tasks: Iterable[Task], run: bool, going: Callable[[], bool]
) -> threading.Thread:
    def work() -> None:
        try:
            warm(router, tasks, run, lambda: going() and threading.main_thread().is_alive())
        except DynshapeError as error:
            if going():
                warn(f"The background warm-up failed: {error}")
        finally:
            router.warming -= 1

    router.warming += 1
    # Not a daemon: a compile that is cut off at exit crashes the interpreter.
    thread = threading.Thread(target=work, name="dynshape-warmup")
    thread.start()
    return thread


def _warm_one(router: Router, stage: Static, bucket: Mapping[str, int], run: bool) -> None:
    compiler, analysis, point = router.compiler, router.plan.analysis, Point(bucket)
    compiler.pool.load(compiler.slot(analysis, stage, bucket))
    tensors = {name: x for name, x in stage.inputs.items() if isinstance(x, Tensor)}
    if not run or len(tensors) < len(stage.inputs):
        return
    recipe = compiler.recipe(analysis, stage, bucket, bucket)
    for value in (1, 0):  # Ones suit masks and divisors; zeros suit indices.
        feeds = {
            name: np.full(
                [*map(point, x.shape)], str(value) if x.dtype.kind == "O" else value, x.dtype
            )
            for name, x in tensors.items()
        }
        try:
            recipe.run_padded(list(stage.outputs), feeds, quietly())
        except RUN_ERRORS as error:
            log.info("The bucket %s rejects made-up inputs: %s", bucket, error)
        else:
            return
