"""A second walk, which allocates by upper bounds and takes sequences apart.

That pays only if the result is one static stage, and is sound only if a bucket as large as a
request still serves it. So it is tried only where the first walk leaves a node to the host or a
tensor without room, and its result is kept or dropped as a whole.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dynshape._compile.ir.facts import INT32, INT64, Fact, Items, Leak, Tensor, scalars
from dynshape._compile.ir.measuring import check_sizes
from dynshape._compile.ir.registry import operator_of
from dynshape._compile.passes.stages import Static
from dynshape._compile.passes.survey import Survey
from dynshape._plan.values import Requirement
from dynshape._sizes import Point, at_bucket, fullest, is_measured, shrinks

_MOST_OFFSETS = 8  # In one tensor.
_SAMPLES = 512


def falls_short(survey: Survey) -> bool:
    """Whether a node needs real sizes, or a bucket may lack room for a tensor."""
    fed = (size for fact in survey.inputs.values() for size in scalars(fact))
    cramped = any(map(shrinks, survey.builder.extents)) and not any(map(shrinks, fed))
    return bool(survey.hosts) or cramped


def offsets_of(survey: Survey) -> frozenset[str]:
    """The small integer tensors that rules would need to know, and those that they come from."""
    graph, wanted = survey.graph, set[str]()
    for index, node in reversed(list(enumerate(graph.nodes))):
        op = operator_of(node, graph.opsets)
        if index in survey.hosts and op.rule:
            named = zip(op.input_names, node.input, strict=False)
            given = (name for role, name in named if name and role in op.rule.keywords)
            wanted.update(name for name in given if _is_offset(survey.facts[name]))
        elif not wanted.isdisjoint(node.output):
            facts = {name: survey.facts[name] for name in graph.reads[index]}
            unknown = [n for n, x in facts.items() if not isinstance(x, Tensor) or x.value is None]
            if all(_is_offset(facts[name]) for name in unknown):
                wanted.update(unknown)
    return frozenset(wanted)


def bounded_stage(survey: Survey, outputs: Sequence[str]) -> Static | None:
    """The stage of a second walk, if it can be kept."""
    made = (survey.facts.get(name) for node in survey.graph.nodes for name in node.output)
    if survey.leaks or not all(isinstance(fact, Tensor | None) for fact in made):
        return None
    results = {name: y for name in outputs if isinstance(y := survey.facts[name], Tensor)}
    if any(isinstance(y, Items) or any(map(is_measured, y.shape)) for y in results.values()):
        return None
    if checks := {r.condition: r for r in survey.requirements() if is_measured(r.condition)}:
        if len(results) < len(outputs) or survey.builder.caches.state:
            return None
        node = survey.node_for(next(iter(checks.values())).origin)
        try:
            with node.repairing("check the sizes that the data decides", *checks):
                check_sizes(node, list(checks))
        except Leak:
            return None
    stage = survey.stage(outputs)
    extents = list(dict.fromkeys(map(fullest, stage.extents)))
    requirements = list(_on_the_host(stage.requirements))
    stage = replace(stage, requirements=requirements, extents=extents)
    if any(map(is_measured, (*extents, *(each.condition for each in stage.requirements)))):
        return None
    return stage if _serves_own_size(stage) and not any(map(shrinks, extents)) else None


def _is_offset(fact: Fact) -> bool:
    if not isinstance(fact, Tensor) or fact.value is not None or fact.dtype not in (INT32, INT64):
        return False
    return fact.rank <= 1 and fact.shape[:1] in [(), *((n + 1,) for n in range(_MOST_OFFSETS))]


def _on_the_host(requirements: Iterable[Requirement]) -> Iterable[Requirement]:
    """The requirements left to the host.

    Of one that the graph checks, that is the bucket's part.
    """
    for each in requirements:
        if not is_measured(each.condition):
            yield each
        elif not each.real_only and (condition := at_bucket(each.condition)) != 1:
            left, right = at_bucket(each.left), at_bucket(each.right)
            yield replace(each, condition=condition, left=left, right=right, certain=False)


def _serves_own_size(stage: Static) -> bool:
    """Whether sample requests that meet the requirements fit a bucket of their own sizes."""
    rng = np.random.default_rng(0)
    alike = np.concatenate([np.arange(1, _SAMPLES // 2), 2 ** np.arange(8, 15)])
    sizes: dict[str, Any] = {
        name: np.concatenate([alike, rng.integers(1, 41, _SAMPLES)]) for name in sorted(stage.dims)
    }
    point, valid, fitting = Point(sizes), np.True_, np.True_
    for each in stage.requirements:
        valid = valid & (point.scalar(each.condition) != 0)
    for condition in stage.bucket_conditions:
        fitting = fitting & (point.scalar(condition) != 0)
    return bool(np.any(valid) and np.all(fitting | ~valid))
