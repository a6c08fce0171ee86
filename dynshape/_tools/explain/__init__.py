"""`dynshape.analyze`: what padding does to a model, for people and for programs.

Each part of the report is a field of `Explanation`, which `explain` fills in from a plan.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeVar

from dynshape._compile.passes import Graph, Host, Signature, Tensor
from dynshape._compile.passes.analysis import VERDICTS
from dynshape._compile.passes.merging import merging_of
from dynshape._config.settings import Environment, from_argument, from_combinations
from dynshape._model import load_model
from dynshape._plan import Plan, Policy
from dynshape._plan.branches import plans_of
from dynshape._serve.graph import graph_of
from dynshape._sizes import spell
from dynshape._tools.explain.explanation import (
    Explanation,
    MergingSummary,
    StageSummary,
    axes_of,
    grouped,
)
from dynshape._tools.explain.findings import fallbacks_of, worth_stating
from dynshape._tools.explain.splitting import splitting
from dynshape._tools.requests import Domain, spell_values

Value = TypeVar("Value")


def analyze(
    model: str | os.PathLike[str] | bytes,
    dims: Mapping[Any, Any] | str | None = None,
    *,
    buckets: Iterable[Mapping[Any, int] | str] | None = None,
) -> Explanation:
    """Say how each dim of a model would be padded. Nothing is compiled or run."""
    settings = (*from_argument(dims), *Environment.read().settings)
    policy = Policy(settings, combinations=from_combinations(buckets))
    with closing(load_model(model)) as loaded:
        graph = graph_of(loaded)
        plans = plans_of(graph, policy)
        explanations = [explain(plan, policy) for plan in plans]
        return combined(graph, plans, explanations) if len(plans) > 1 else explanations[0]


def explain(plan: Plan, policy: Policy) -> Explanation:
    analysis, unbounded = plan.analysis, Domain(plan, top={})
    dims = analysis.signature.dims
    follows = {name: spell(analysis.sizes[name]) for name in dims if name not in analysis.free}
    compiled = {name for stage in analysis.statics for name in stage.dims}
    multiples = {name: step for name in unbounded.names if (step := unbounded.multiple(name))}
    return Explanation(
        verdicts=dict(analysis.verdicts),
        buckets={
            name: follows.get(name) or _buckets(plan, name)
            for name in analysis.sizes
            if name in dims or name in compiled
        },
        limits={name: limit for name, limit in plan.limits.items() if name in dims},
        follows=follows,
        outputs={
            name: [n if isinstance(n, int) else spell(n) for n in x.shape]
            if isinstance(x, Tensor)
            else None
            for name, x in analysis.outputs.items()
        },
        requirements=worth_stating(analysis.requirements, multiples),
        repairs=grouped((origin, each.action, each.dims) for origin, each in analysis.repairs),
        leaks=grouped((each.origin, each.reason, each.dims) for each in analysis.leaks),
        stages=[
            StageSummary(False, stage.node_count, ())
            if isinstance(stage, Host)
            else StageSummary(True, stage.node_count, tuple(plan.dims(stage)))
            for stage in analysis.stages
        ],
        axes=axes_of(analysis.signature),
        adaptive=[name for name in plan.ladders if name in plan.adaptive],
        combinations=[each for listed in plan.combinations.values() for each in listed],
        multiples=multiples,
        fallbacks=fallbacks_of(plan, policy),
        splitting={name: splitting(plan, name) for name in dims if name in analysis.free},
        merging=_merging(plan),
    )


def _merging(plan: Plan) -> MergingSummary:
    merging = merging_of(plan.graph, plan.analysis, plan.constraints)
    obstacles = (merging.not_stacked, merging.not_packed)
    return MergingSummary(merging.ways, *(str(each) if each else None for each in obstacles))


def _buckets(plan: Plan, name: str) -> list[int] | str:
    if name not in plan.ladders:
        return "exact"
    if name in plan.adaptive and name in plan.settings:
        return str(plan.settings[name].buckets)
    return list(plan.listed(name)) or ("adaptive" if name in plan.adaptive else "auto")


def combined(graph: Graph, plans: Sequence[Plan], parts: Sequence[Explanation]) -> Explanation:
    """Each dim has its worst verdict. What holds for some branches only is left to those."""
    whole = Signature.of(graph.proto)

    def agreed(field: Callable[[Explanation], Mapping[str, Value]]) -> dict[str, Value]:
        """The entries that are the same in each branch that has their dim."""
        entries = {name: value for part in parts for name, value in field(part).items()}
        return {
            name: value
            for name, value in entries.items()
            if all(field(part).get(name) == value for part in parts if name in part.buckets)
        }

    def joined(field: Callable[[Explanation], Sequence[Any]]) -> list[Any]:
        every = [each for part in parts for each in field(part)]
        return [each for index, each in enumerate(every) if each not in every[:index]]

    first, free = (
        parts[0],
        [(n, b) for p in parts for n, b in p.buckets.items() if n not in p.follows],
    )
    return Explanation(
        verdicts={
            name: max((part.verdicts.get(name, "safe") for part in parts), key=VERDICTS.index)
            for name in whole.dims
        },
        buckets=dict.fromkeys(whole.dims, "unread") | agreed(lambda x: x.buckets) | dict(free),
        limits=agreed(lambda part: part.limits),
        follows=agreed(lambda part: part.follows),
        outputs={
            name: shape if all(part.outputs[name] == shape for part in parts) else None
            for name, shape in first.outputs.items()
        },
        requirements=[r for r in first.requirements if all(r in p.requirements for p in parts)],
        repairs=joined(lambda part: part.repairs),
        leaks=joined(lambda part: part.leaks),
        stages=[stage for part in parts for stage in part.stages],
        axes=axes_of(whole),
        adaptive=joined(lambda part: part.adaptive),
        combinations=joined(lambda part: part.combinations),
        multiples=agreed(lambda part: part.multiples),
        splitting=agreed(lambda part: part.splitting),
        merging=first.merging if all(part.merging == first.merging for part in parts) else None,
        fallbacks=joined(lambda part: part.fallbacks),
        branches={
            f"{number}, for {spell_values(plan.example) or 'some sizes'}": part
            for number, (plan, part) in enumerate(zip(plans, parts, strict=True), 1)
        },
    )
