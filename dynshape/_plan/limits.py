"""The largest sizes that a model itself allows, such as the rows of its position table."""

from bisect import bisect_left
from collections.abc import Iterable

from dynshape._config.buckets import LARGEST_SIZE
from dynshape._ir.program import Requirement
from dynshape._sizes import Point, Size, all_dims


def limits_of(requirements: Iterable[Requirement]) -> dict[str, tuple[int, Requirement]]:
    limits: dict[str, tuple[int, Requirement]] = {}
    for each in requirements:
        if each.certain and each.relation != "==":
            margin = each.left - each.right if each.relation == ">=" else each.right - each.left
            for name in all_dims([margin]):
                limit = _largest(margin, name)
                if limit and (name not in limits or limit < limits[name][0]):
                    limits[name] = limit, each
    return limits


def _largest(margin: Size, name: str) -> int | None:
    """The last size of one dim at which `margin` can be natural, whatever the other dims are."""

    def fails(size: int, others: int = 0) -> bool:
        return Point(dict.fromkeys(all_dims([margin]), others) | {name: size})(margin) < 0

    if fails(1) or not fails(LARGEST_SIZE):
        return None
    beyond = bisect_left(range(LARGEST_SIZE), True, lo=1, key=fails)
    return beyond - 1 if fails(beyond, 1) and fails(beyond, LARGEST_SIZE) else None
