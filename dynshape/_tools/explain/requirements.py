"""Of the hundreds of things that an analysis assumes about sizes, the few that exclude any."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dynshape._compile.ir.program import Requirement
from dynshape._config.buckets import LARGEST_SIZE
from dynshape._sizes import Point, all_dims

_SIZES = np.arange(1, 2**15)
_POINTS = 2048


def worth_stating(requirements: Iterable[Requirement], multiples: Mapping[str, int]) -> list[str]:
    """Those that some sizes from 1 up break while meeting the ones stated before."""
    by_dims: dict[tuple[str, ...], dict[Any, Requirement]] = {}
    for each in requirements:
        if not (isinstance(each.right, int) and each.right >= LARGEST_SIZE):
            names = tuple(sorted(all_dims([each.condition])))
            by_dims.setdefault(names, {}).setdefault(each.condition, each)
    lines: list[str] = []
    left: dict[str, Any] = {}
    rng = np.random.default_rng(0)
    for names in sorted(by_dims, key=len):
        group = [*by_dims[names].values()]
        if len(names) == 1:
            (name,) = names
            telling = [*_telling(group, {name: _SIZES})]
            left[name] = _SIZES[np.all([_SIZES > 0, *(holds for _, holds in telling)], axis=0)]
            lines += dict.fromkeys(_on_one_dim(name, multiples.get(name), telling))
        elif names:
            points = {name: _spread(left.get(name, _SIZES), rng) for name in names}
            lines += (str(each) for each, _ in _telling(group, points))
        else:
            lines += (str(each) for each in group if not each.condition)
    return lines


def _telling(
    group: Iterable[Requirement], sizes: Mapping[str, Any]
) -> Iterator[tuple[Requirement, Any]]:
    """The strictest first, each with where it holds."""
    point, met = Point(sizes), np.True_
    tested = [(each, point.scalar(each.condition) != 0) for each in group]
    for each, holds in sorted(tested, key=lambda pair: np.sum(pair[1])):
        if np.any(met & ~holds):
            met = met & holds
            yield each, holds


def _on_one_dim(
    name: str, multiple: int | None, telling: Iterable[tuple[Requirement, Any]]
) -> Iterator[str]:
    uneven = None
    for each, holds in telling:
        sizes = _SIZES[holds]
        if not len(sizes) or sizes[-1] - sizes[0] >= len(sizes):
            uneven = uneven or each.origin
            summary = f"{uneven} takes only some sizes of {name}, such as multiples of {multiple}"
            yield summary if multiple else str(each)
        elif len(sizes) == 1:
            yield f"{each.origin} needs {name} == {sizes[0]}"
        else:
            least, most = f"{name} >= {sizes[0]}", f"{name} <= {sizes[-1]}"
            bounds = [least] * (not holds[0]) + [most] * (not holds[-1])
            yield f"{each.origin} needs {' and '.join(bounds)}"


def _spread(sizes: Any, rng: np.random.Generator) -> Any:
    """As many small as large ones, since requirements tend to fail at the ends."""
    sizes = sizes if len(sizes) else _SIZES
    return sizes[(len(sizes) ** rng.random(_POINTS)).astype(int) - 1]
