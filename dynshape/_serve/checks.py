"""Each graph checks itself on its device, before it serves its first padded request.

The graph runs that request once as a trial. The source's examiner compares the results with the
CPU's, and gives a verdict. From then on, the check costs one comparison for each request.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dynshape._errors import logger
from dynshape._plan import Case, Stage
from dynshape._plan.signature import Sizes
from dynshape._runtime import Verdict, fork
from dynshape._runtime.job import FULL, PADDED, SHARED
from dynshape._serve.cell import as_arrays
from dynshape._serve.execute import Execution
from dynshape._serve.guards import Detour
from dynshape._serve.pool import BucketGraph
from dynshape._serve.resources import Resources, Sample
from dynshape._serve.work import RUN_FAILURES, DirectRoute, Feeds, Route
from dynshape._sizes import Point
from dynshape._trials import attempts

log = logger(__name__)

_NO_RESULTS: tuple[type[Exception], ...] = (Detour, *RUN_FAILURES)
_MOST_UNANSWERED = 8
_MOST_COMPARED = 4  # Of the pieces of one shared run.
_FILLS = (0.4, 0.7)  # Of a bucket, for a made-up request. Two of the first fit one row.
_MOST_STEPS = 64  # Below a size, to find one that the model accepts.

# Takes names of outputs, and pieces. It runs them, and returns the outputs of each.
Trial = Callable[[list[str], Sequence[Feeds]], list[list[Any]]]


def checked_route(route: Route, run: Execution, case: Case, stage: Stage, real: Sizes) -> Route:
    """`route`, preceded by a trial of `run` if the graph has not been checked yet.

    A piece that fills the bucket meets the repairs too, so it is not served unchecked either.
    """
    coverage = _coverage(run.graph, [real])
    if not (run.resources.source.examiner and _is_padded(case, stage)):
        return route
    # An altered piece may have sizes at which the model itself takes another branch.
    is_own = route is run or not case.broken(real)
    return (
        _Checked(route, run, stage, real, coverage)
        if is_own and _awaits(run.graph, coverage)
        else route
    )


@dataclass(frozen=True, slots=True)
class _Checked(DirectRoute):
    route: Route
    own: Execution
    stage: Stage
    real: Sizes
    coverage: int

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        if _awaits((own := self.own).graph, self.coverage):
            check_first(own.resources, self.stage, own.graph, own.trial, [self.real], [feeds])
        own.graph.refuse_if_faulty()  # Another thread may be about to drop it.
        return self.route.run(names, feeds, options)


def _is_padded(case: Case, stage: Stage) -> bool:
    """Whether the stage pads any dim.

    If not, its graphs are the frozen model, and need no check.
    """
    return not case.ladders.keys().isdisjoint(stage.dims)


def _coverage(graph: BucketGraph, sizes: Sequence[Sizes]) -> int:
    if len(sizes) > 1:
        return SHARED
    return PADDED if any(sizes[0][n] != size for n, size in graph.job.sizes.items()) else FULL


def _awaits(graph: BucketGraph, coverage: int) -> bool:
    return (verdict := graph.verdict) is None or verdict.coverage < coverage


def check_first(
    resources: Resources,
    stage: Stage,
    graph: BucketGraph,
    trial: Trial,
    sizes: Sequence[Sizes],
    pieces: Sequence[Feeds],
) -> bool:
    """Check the graph on these pieces, if that is still to do. Raises `FaultyGraph`.

    Other threads wait meanwhile, so that no request gets an unchecked answer. Returns false
    if the pieces tell nothing, because they break a guard or because a run fails.
    """
    coverage = _coverage(graph, sizes)
    if not (examiner := resources.source.examiner) or not _awaits(graph, coverage):
        graph.refuse_if_faulty()
        return True
    with graph.checking:
        compiled = resources.pool.load(graph)  # The cache may hold its verdict.
        if not _awaits(graph, coverage):
            return True
        names, arrays = [*stage.outputs], [as_arrays(feeds) for feeds in pieces]
        try:
            with fork.postponed():  # A run takes the lock of an arena that children share.
                results = trial(names, arrays)
        except _NO_RESULTS:
            return False
        samples = [
            Sample(real, feeds, dict(zip(names, outputs, strict=True)))
            for real, feeds, outputs in zip(sizes, arrays, results, strict=True)
        ]
        del samples[_MOST_COMPARED // 2 : -_MOST_COMPARED // 2]
        if not (verdict := examiner.examine(stage.key, graph.job, compiled, samples, coverage)):
            graph.unanswered += 1
            if graph.unanswered < _MOST_UNANSWERED:
                return False
            log.warning(
                "The bucket %s is not checked: the CPU rejects its requests", graph.job.label
            )
            verdict = Verdict(None)
        resources.pool.settle(graph, verdict)
    return True


def check_made_up(
    resources: Resources,
    case: Case,
    stage: Stage,
    graph: BucketGraph,
    place: Callable[[Sizes], tuple[Trial, int] | None],
    most: Sizes,
) -> bool:
    """Check a graph on a padded request that is made up, for a warm-up. Returns whether it did.

    `place` gives the trial for pieces of some sizes and how many it holds, or None if they do not
    fit. `most` has the sizes of the largest piece.
    """
    if not (_is_padded(case, stage) or stage.merged) or any(
        x.dtype is None for x in stage.inputs.values()
    ):
        return False
    for real in _padded_sizes(case, stage, most):
        if placed := place(real):
            break
    else:
        return False
    trial, count = placed
    if not _awaits(graph, _coverage(graph, [real] * count)):
        return False
    point = Point(real)
    layouts = {
        name: ([*map(point, x.shape or ())], x.dtype)
        for name, x in stage.inputs.items()
        if x.dtype is not None
    }
    for pieces in zip(*(attempts(layouts, seed=seed) for seed in range(count)), strict=True):
        if check_first(resources, stage, graph, trial, [real] * count, pieces):
            return True
    graph.unanswered = 0  # Real requests may do better.
    return False


def _padded_sizes(case: Case, stage: Stage, most: Sizes) -> Iterator[dict[str, int]]:
    """Sizes that the model accepts, up to `most`. Those that pad every dim come first."""
    padded = [name for name in most if name in case.ladders]

    def valid(free: Sizes) -> dict[str, int] | None:
        point = Point(dict.fromkeys(case.free, 1) | {**free})
        real = {name: point(size) for name, size in case.sizes.items()}
        if not all(point(each.condition) for each in stage.requirements):
            return None
        return None if len(case.stages) == 1 and case.broken(real) else real

    shrunk = [{**most, **{n: max(int(most[n] * fill), 1) for n in padded}} for fill in _FILLS]
    for start in shrunk:
        yield from filter(None, [valid(start)] if start != most else ())
    # A dim may have to be a multiple of something, so each is lowered in turn from a valid size.
    sizes = {**most}
    for name in padded:
        lower = ({**sizes, name: size} for size in range(most[name] - 1, most[name] // 2, -1))
        halved = {**sizes, name: max(most[name] // 2, 1)}
        candidates = itertools.chain([halved], itertools.islice(lower, _MOST_STEPS))
        sizes = next(filter(valid, candidates), sizes)
    yield from filter(None, map(valid, [sizes, most]))
