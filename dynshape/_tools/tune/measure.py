"""Times a model on a provider at a few sizes, as a cost to tune for."""

import timeit
from collections.abc import Callable, Mapping
from itertools import islice, product

import numpy as np
from tqdm import tqdm

from dynshape._config.buckets import rungs
from dynshape._errors import ConfigError, ShapeError
from dynshape._plan import Case
from dynshape._session import InferenceSession, executor_of, source_of
from dynshape._sizes import Point
from dynshape._tools.requests import Domain, MadeUp
from dynshape._tools.tune.problem import Ints, Latency, Problem

_COMPILES = 36  # Each may take minutes on an accelerator.
_MOST_KNOTS = 12
_LEAST_RUNS = 3
_SECONDS_EACH = 0.1


def measure_latency(
    problem: Problem,
    open_session: Callable[[dict[str, list[int]]], InferenceSession],
    progress: bool,
) -> Latency:
    """The latency over the problem's sizes. `open_session` makes a session with given buckets."""
    knots = _knots(problem)
    buckets = {name: sizes.tolist() for name, sizes in zip(problem.names, knots, strict=True)}
    points = [dict(zip(buckets, point, strict=True)) for point in product(*buckets.values())]
    seconds, rejections = [], []
    with open_session(buckets) as session:
        for point in tqdm(points, "measuring", unit="size", leave=False, disable=not progress):
            try:
                seconds.append(_time(session, point))
            except ShapeError as error:  # Sizes that are valid apart may not be so together.
                seconds.append(np.inf)
                rejections.append(error)
    if len(rejections) == len(points):
        raise ConfigError(f"the model runs at none of the sizes to measure: {rejections[-1]}")
    return Latency.from_timings(knots, np.reshape(seconds, [len(sizes) for sizes in knots]))


def _knots(problem: Problem) -> list[Ints]:
    """For each dim, sizes from the smallest request to the last bucket, in even ratios."""
    pools = [
        np.union1d(candidates, [smallest])
        for candidates, smallest in zip(problem.candidates, problem.sizes.min(axis=0), strict=True)
    ]
    varying = max(sum(len(pool) > 1 for pool in pools), 1)
    each = min(max(int(_COMPILES ** (1 / varying)), 2), _MOST_KNOTS)
    return [
        pool
        if len(pool) <= each
        else np.unique(pool[pool.searchsorted(np.geomspace(pool[0], pool[-1], each))])
        for pool in pools
    ]


def _time(session: InferenceSession, sizes: Mapping[str, int]) -> float:
    case = source_of(session).compiler.cases[-1]  # Most runs of a merged decoder take the last.
    maker = MadeUp(executor_of(session).plan.signature, Domain(case), np.random.default_rng(0))
    *_, feeds = maker.attempts(_completed(case, sizes))
    timer = timeit.Timer(lambda: session.run(None, feeds))
    timer.timeit(1)  # The compile.
    runs = timer.repeat(_LEAST_RUNS, 1)
    return min(runs + timer.repeat(min(int(_SECONDS_EACH / max(runs)), 100), 1))


def _completed(case: Case, given: Mapping[str, int]) -> dict[str, int]:
    """A size for every dim. Those that are not given are as small as the model allows."""
    dims, fault = case.signature.dims, None
    for rung in islice(rungs(), 40):
        point = Point({name: given.get(name, rung) for name in dims})
        sizes = {name: point(case.sizes[name]) for name in dims}
        if not (fault := case.broken(sizes)):
            return sizes
    raise ShapeError(f"No request has the sizes {dict(given)}: {fault}.")
