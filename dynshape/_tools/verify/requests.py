"""The requests to compare on: the edges of buckets first, then random sizes."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from dynshape._errors import ShapeError
from dynshape._plan import Plan
from dynshape._plan.samples import completed, sample_feeds
from dynshape._runtime import RUN_ERRORS
from dynshape._serve.feeds import checked
from dynshape._sizes import Point, all_dims
from dynshape._tools.arrays import read_npz

Feeds = dict[str, Any]

_FEW_ROWS, _SHORT = 3, 40  # How far a dim with no setting goes: a leading one, and any other.


def requests(
    plan: Plan, inputs: Any, rng: np.random.Generator, oracle: Callable[[Feeds], list[Any]]
) -> Iterator[tuple[dict[str, int], Feeds, list[Any] | None]]:
    """Each request with its unpadded results, or with None if the model rejects it."""
    signature, given, ceiling = plan.analysis.signature, None, None
    if inputs is not None:
        given, shapes = checked(
            signature, inputs if isinstance(inputs, Mapping) else read_npz(inputs)
        )
        ceiling = signature.sizes(shapes)
        if ceiling is None or plan.analysis.broken(ceiling):
            yield ceiling or {}, given, oracle(given)  # It is not clear how to cut this one.
            return
    for sizes in trial_sizes(plan, rng, ceiling):
        feeds, expected = {}, None
        for ids in (50, 2):  # How large an index may be is not known.
            feeds = (
                cropped(plan, given, sizes) if given else sample_feeds(signature, sizes, rng, ids)
            )
            try:
                expected = oracle(feeds)
                break
            except RUN_ERRORS:
                continue
        yield sizes, feeds, expected


def trial_sizes(
    plan: Plan, rng: np.random.Generator, ceiling: Mapping[str, int] | None = None
) -> Iterator[dict[str, int]]:
    """Distinct sizes, never above `ceiling`. The model may reject some."""
    signature = plan.analysis.signature
    names = [name for name in plan.analysis.free if name in signature.dims]
    ranges = {name: _range(plan, name, ceiling) for name in names}
    edges = {name: _edges(plan, name, *ranges[name]) for name in names}
    longest = max(map(len, edges.values()), default=1)
    ordered = ({n: sizes[i % len(sizes)] for n, sizes in edges.items()} for i in range(longest))
    random = ({n: int(rng.integers(a, b + 1)) for n, (a, b) in ranges.items()} for _ in range(500))
    seen = set()
    for sizes in itertools.chain([dict(ceiling)] if ceiling else [], ordered, random):
        point = Point(sizes)
        every = {name: point(plan.analysis.sizes[name]) for name in signature.dims}
        over = plan.excess(every) and every != ceiling
        if (key := tuple(every.values())) not in seen and not over and min(key, default=0) >= 0:
            seen.add(key)
            yield every


def cropped(plan: Plan, feeds: Mapping[str, Any], sizes: Mapping[str, int]) -> dict[str, Any]:
    result = dict(feeds)
    for each, axis, dim_name in plan.analysis.signature.axes():
        result[each.name] = result[each.name].take(range(sizes[dim_name]), axis)
    return result


def _range(plan: Plan, name: str, ceiling: Mapping[str, int] | None) -> tuple[int, int]:
    leading = all(axis == 0 for _, axis, n in plan.analysis.signature.axes() if n == name)
    needs = [r.condition for r in plan.analysis.requirements if all_dims([r.condition]) == {name}]
    try:
        least = completed(plan.analysis, {})[name]
    except ShapeError:
        least = 1
    while least > 0 and all(map(Point({name: least - 1}), needs)):
        least -= 1
    if ceiling:
        return min(least, ceiling[name]), ceiling[name]
    if name in plan.maxima:
        return min(least, plan.maxima[name][0]), plan.maxima[name][0]
    most = max(_FEW_ROWS if leading else _SHORT, 4 * least)
    return least, max(least, min(most, plan.limits.get(name, most)))


def _edges(plan: Plan, name: str, least: int, most: int) -> list[int]:
    buckets = (
        [size for size in plan.ladders[name].sizes if size <= most] if name in plan.ladders else []
    )
    near = [size + step for size in buckets[:-4:-1] for step in (-1, 0, 1)]
    sizes = dict.fromkeys([least, least + 1, most - 1, most, *near])
    return [size for size in sizes if least <= size <= most]
