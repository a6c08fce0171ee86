"""The parts of an explanation that take a search: fallbacks, and the requirements that matter."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from dynshape._compile.planning.cases import AnalysedCase, make_case
from dynshape._compile.planning.notices import dispute, fallback_notice
from dynshape._config.buckets import LARGEST_SIZE
from dynshape._config.policy import Policy
from dynshape._plan import Change
from dynshape._plan.values import Requirement
from dynshape._sizes import Point, all_dims
from dynshape._tools.explain.explanation import Fallback
from dynshape._tools.requests import Domain

_MOST_ANALYSES = 4
_TINY = 16  # Few would send sizes below this to a model that wants more.
_PER_SIZE = "Each such size takes a compile."
_ON_CPU = "Such requests run unpadded on the CPU."

_SIZES = np.arange(1, 2**15)
_POINTS = 2048


def fallbacks_of(case: AnalysedCase, policy: Policy) -> list[Fallback]:
    """Ordinary requests that the case does not serve: one example for each cause."""
    found: dict[str, Fallback | None] = {}
    domain = Domain(case)
    too_small = (domain.just_below(name) for name in domain.names if domain.least(name) > _TINY)
    for sizes in (*domain.ordinary(), *filter(domain.holds, too_small)):
        broken = _broken(case, sizes)
        if any(each.certain for each in broken):
            continue  # The model itself rejects it.
        if fault := dispute(case.analysis):
            return [Fallback(sizes, fault, _ON_CPU)]
        if not broken and not _has_bucket(case, sizes):
            cause = "the model cannot run at any bucket that holds it"
            found.setdefault(cause, Fallback(sizes, cause, f"{_PER_SIZE} Choose other buckets."))
        elif broken and (cause := str(broken[0])) not in found and len(found) < _MOST_ANALYSES:
            effect = _effect(case, policy, sizes)
            found[cause] = Fallback(sizes, cause, effect) if effect else None
    return [each for each in found.values() if each]


def _broken(case: AnalysedCase, sizes: Mapping[str, int]) -> list[Requirement]:
    point, requirements = Point(sizes), case.requirements
    return [
        r for r in requirements if all_dims([r.condition]) <= {*sizes} and not point(r.condition)
    ]


def _has_bucket(case: AnalysedCase, sizes: Mapping[str, int]) -> bool:
    stages = (stage for stage in case.statics if {*stage.dims} <= {*sizes})
    return all(case.bucket(stage, sizes) is not None for stage in stages)


def _effect(case: AnalysedCase, policy: Policy, sizes: Mapping[str, int]) -> str | None:
    """What happens to a request of these sizes, which needs a case of its own.

    None means that the model itself rejects the request.
    """
    other = make_case(case.graph, policy, Change(signature=case.signature, witness=sizes))
    analysis, broken = other.analysis, _broken(other, sizes)
    if any(each.certain for each in broken):
        return None
    leaks = {each.origin for each in analysis.leaks} - {each.origin for each in case.analysis.leaks}
    if dispute(analysis) or ((leaks or broken) and other.has_empty_tensor(sizes)):
        return _ON_CPU
    if broken or not _has_bucket(other, sizes):
        return _PER_SIZE
    if leaks and (notice := fallback_notice(analysis)):
        return notice.effect
    if all(each.picks_branch for each in _broken(case, sizes)):
        return "Such requests are padded in graphs of their own, which warm-up compiles too."
    return "Such requests are padded in graphs of their own, which warm-up does not compile."


def worth_stating(requirements: Iterable[Requirement], multiples: Mapping[str, int]) -> list[str]:
    """Of the hundreds of requirements, the few that exclude sizes which the others allow."""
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
            excluding = [*_excluding(group, {name: _SIZES})]
            left[name] = _SIZES[np.all([_SIZES > 0, *(holds for _, holds in excluding)], axis=0)]
            lines += dict.fromkeys(_on_one_dim(name, multiples.get(name), excluding))
        elif names:
            points = {name: _spread(left.get(name, _SIZES), rng) for name in names}
            lines += (str(each) for each, _ in _excluding(group, points))
        else:
            lines += (str(each) for each in group if not each.condition)
    return lines


def _excluding(
    group: Iterable[Requirement], sizes: Mapping[str, Any]
) -> Iterator[tuple[Requirement, Any]]:
    """The requirements that exclude further sizes, strictest first, each with where it holds."""
    point, met = Point(sizes), np.True_
    tested = [(each, point.scalar(each.condition) != 0) for each in group]
    for each, holds in sorted(tested, key=lambda pair: np.sum(pair[1])):
        if np.any(met & ~holds):
            met = met & holds
            yield each, holds


def _on_one_dim(
    name: str, multiple: int | None, excluding: Iterable[tuple[Requirement, Any]]
) -> Iterator[str]:
    uneven = None
    for each, holds in excluding:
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
    """A sample with as many small sizes as large, since requirements fail at the ends."""
    sizes = sizes if len(sizes) else _SIZES
    return sizes[(len(sizes) ** rng.random(_POINTS)).astype(int) - 1]
