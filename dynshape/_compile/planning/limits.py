"""The sizes that a model itself allows, such as up to the rows of its position table."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

import numpy as np

from dynshape._config.buckets import LARGEST_SIZE, Auto, Fixed
from dynshape._config.settings import Setting
from dynshape._errors import ConfigError
from dynshape._plan.values import Requirement
from dynshape._sizes import Point, Size, all_dims, substitute, surely_natural, variables

_NEARBY = 2**14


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


def refuse_unusable(name: str, setting: Setting, requirements: Iterable[Requirement]) -> None:
    """Raise if the model rejects each size that a setting allows for a dim's buckets."""
    buckets = setting.buckets
    if isinstance(buckets, Fixed):
        sizes: Sequence[int] = buckets.sizes
    elif isinstance(buckets, Auto) and buckets.maximum and buckets.maximum < _NEARBY:
        sizes = range(1, buckets.maximum + 1)
    else:
        return
    own = (r for r in requirements if r.certain and not r.real_only)
    needs = {r.condition + r.excuse: r for r in own if all_dims([r.condition, r.excuse]) == {name}}
    if any(all(map(Point({name: size}), needs)) for size in reversed(sizes)):
        return
    above = np.arange(sizes[-1], sizes[-1] + _NEARBY)
    holds = [Point({name: above}).scalar(each) != 0 for each in needs]  # type: ignore[dict-item]
    broken = next(each for each, where in zip(needs.values(), holds, strict=True) if not where[0])
    usable = above[np.all(holds, axis=0)]
    raise ConfigError(
        f"{setting.where}: the model cannot run at any of these sizes of {name}, since {broken}. "
        + (f"The next size that it takes is {usable[0]}." if len(usable) else "Use smaller ones.")
    )


def _largest(margin: Size, name: str) -> int | None:
    """The largest size of one dim at which `margin` can be 0 or more, whatever the others are."""

    def fails(size: int) -> bool:
        return Point(dict.fromkeys(all_dims([margin]), 0) | {name: size})(margin) < 0

    if fails(1) or not fails(LARGEST_SIZE):
        return None
    beyond = bisect_left(range(LARGEST_SIZE), True, lo=1, key=fails)
    own = {variable: beyond for variable in variables(margin) if variable.name == name}
    return beyond - 1 if surely_natural(-1 - substitute(margin, own)) else None
