"""Ordinary requests that a plan does not serve, and what a session would do with them."""

from collections.abc import Mapping

from dynshape._compile.ir.program import Requirement
from dynshape._plan import Plan, Policy, make_plan
from dynshape._plan.notices import dispute, fallback_notice
from dynshape._sizes import Point, all_dims
from dynshape._tools.explain.explanation import Fallback
from dynshape._tools.trials import Domain

_MOST_ANALYSES = 4
_TINY = 16  # Few would send sizes below this to a model that wants more.
_PER_SIZE = "Each such size takes a compile."
_ON_CPU = "Such requests run unpadded on the CPU."


def fallbacks_of(plan: Plan, policy: Policy) -> list[Fallback]:
    """One example for each cause."""
    found: dict[str, Fallback | None] = {}
    domain = Domain(plan)
    too_small = (domain.just_below(name) for name in domain.names if domain.least(name) > _TINY)
    for sizes in (*domain.ordinary(), *filter(domain.holds, too_small)):
        broken = _broken(plan, sizes)
        if any(each.certain for each in broken):
            continue  # The model itself rejects it.
        if fault := dispute(plan.analysis):
            return [Fallback(sizes, fault, _ON_CPU)]
        if not broken and not _has_bucket(plan, sizes):
            cause = "the model cannot run at any bucket that holds it"
            found.setdefault(cause, Fallback(sizes, cause, f"{_PER_SIZE} Choose other buckets."))
        elif broken and (cause := str(broken[0])) not in found and len(found) < _MOST_ANALYSES:
            effect = _effect(plan, policy, sizes)
            found[cause] = Fallback(sizes, cause, effect) if effect else None
    return [each for each in found.values() if each]


def _broken(plan: Plan, sizes: Mapping[str, int]) -> list[Requirement]:
    point, requirements = Point(sizes), plan.analysis.requirements
    return [
        r for r in requirements if all_dims([r.condition]) <= {*sizes} and not point(r.condition)
    ]


def _has_bucket(plan: Plan, sizes: Mapping[str, int]) -> bool:
    stages = (stage for stage in plan.analysis.statics if stage.dims <= {*sizes})
    return all(plan.bucket(stage, sizes) is not None for stage in stages)


def _effect(plan: Plan, policy: Policy, sizes: Mapping[str, int]) -> str | None:
    """What comes of the plan that a session makes for such a request. None if it is rejected."""
    other = make_plan(plan.graph, plan.analysis.signature, policy, witness=sizes)
    analysis, broken = other.analysis, _broken(other, sizes)
    if any(each.certain for each in broken):
        return None
    leaks = {each.origin for each in analysis.leaks} - {each.origin for each in plan.analysis.leaks}
    if dispute(analysis) or ((leaks or broken) and analysis.has_empty_tensor(sizes)):
        return _ON_CPU
    if broken or not _has_bucket(other, sizes):
        return _PER_SIZE
    if leaks and (notice := fallback_notice(analysis)):
        return notice.effect
    return "Such requests are padded in graphs of their own, which warm-up does not compile."
