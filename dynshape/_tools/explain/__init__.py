"""`dynshape.analyze`: what padding does to a model, for people and for programs.

Each part of the report is a field of `Explanation`, which `explain` fills in from a case.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

from dynshape._compile.compiler import Compiler
from dynshape._compile.passes import Graph, Tensor, analyse, signature_of
from dynshape._compile.passes.analysis import VERDICTS
from dynshape._compile.passes.merging import merging_by_stage
from dynshape._compile.planning.cases import AnalysedCase, make_case
from dynshape._compile.rules.qdq import is_quantized, left_in_floats
from dynshape._config.policy import Policy
from dynshape._config.settings import Environment, from_argument, from_combinations
from dynshape._config.state import StateNames
from dynshape._model import load_model
from dynshape._runtime.providers.catalog import BUILT_IN
from dynshape._session.compiling import graph_of
from dynshape._sizes import spell
from dynshape._tools.explain.explanation import (
    Explanation,
    MergingSummary,
    NodeGroup,
    StageSummary,
    axes_of,
    grouped,
)
from dynshape._tools.explain.findings import fallbacks_of, worth_stating
from dynshape._tools.explain.splitting import Splitting, splitting
from dynshape._tools.requests import Domain, spell_values

Value = TypeVar("Value")

_ANY_BUCKET = 4096  # Stands for the sizes of a dim that has no largest bucket.


def analyze(
    model: str | os.PathLike[str] | bytes,
    dims: Mapping[Any, Any] | str | None = None,
    *,
    buckets: Iterable[Mapping[Any, int] | str] | None = None,
) -> Explanation:
    """Say how each dim of a model would be padded. Nothing is compiled or run.

    >>> dynshape.analyze("centre.onnx").verdicts
    {'batch': 'safe', 'length': 'repaired'}
    """
    settings = (*from_argument(dims), *Environment.read().settings)
    # A decoder gets a session's buckets. Its cache is not left in place, which would hide packing.
    state = replace(StateNames.of("auto"), is_copied=True)
    policy = Policy(settings, combinations=from_combinations(buckets), state=state)
    with closing(load_model(model)) as loaded:
        graph = graph_of(loaded)
        cases = Compiler(graph, policy).cases
        explanations = [explain(case, policy) for case in cases]
        return combined(graph, cases, explanations) if len(cases) > 1 else explanations[0]


def explain(case: AnalysedCase, policy: Policy) -> Explanation:
    analysis, unbounded = case.analysis, Domain(case, top={})
    dims = analysis.signature.dims
    follows = {name: spell(analysis.sizes[name]) for name in dims if name not in analysis.free}
    compiled = {name for stage in analysis.statics for name in stage.dims}
    multiples = {name: step for name in unbounded.names if (step := unbounded.multiple(name))}
    return Explanation(
        verdicts=dict(analysis.verdicts),
        buckets={
            name: follows.get(name) or _buckets(case, name)
            for name in analysis.sizes
            if name in dims or name in compiled
        },
        limits={name: limit for name, limit in case.limits.items() if name in dims},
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
            StageSummary(stage.is_static, stage.node_count, stage.dims) for stage in case.stages
        ],
        axes=axes_of(analysis.signature),
        adaptive=[name for name in case.ladders if name in case.adaptive],
        combinations=[dict(each) for stage in case.statics for each in stage.combinations],
        multiples=multiples,
        fallbacks=fallbacks_of(case, policy),
        splitting=_splitting(case, policy),
        merging=_merging(case),
        in_floats=_in_floats(case),
    )


def _in_floats(case: AnalysedCase) -> list[NodeGroup]:
    """The repairs of quantised nodes that compute on floats on an NPU.

    They are found for QNN, which keeps the most repairs in integers, at the largest buckets, where
    it keeps the fewest.
    """
    if not case.repairs or not any(is_quantized(each.program) for each in case.analysis.statics):
        return []
    graph = graph_of(case.graph.model, BUILT_IN["QNNExecutionProvider"].target)
    analysis = analyse(graph, case.analysis.signature, case.constraints)
    listed = {name: case.listed(name) for name in case.ladders}
    bucket = {name: (listed.get(name) or [_ANY_BUCKET])[-1] for name in analysis.sizes}
    left = {
        origin
        for stage in analysis.statics
        for origin in left_in_floats(stage.program, graph.target, graph.opsets[""], bucket)
    }
    return grouped(
        (node, each.action, each.dims) for node, each in analysis.repairs if node in left
    )


def _splitting(case: AnalysedCase, policy: Policy) -> dict[str, Splitting]:
    """How each dim is split: the inputs' dims, and those from the data that have buckets."""
    compiled = {name for stage in case.statics for name in stage.dims}
    names = [name for name in case.free if name in case.signature.dims or name in compiled]
    tiled = case
    if any(map(case.has_statistics, names)):
        tiled = make_case(case.graph, policy, replace(case.change, shares_statistics=True))
    return {name: splitting(tiled if case.has_statistics(name) else case, name) for name in names}


def _merging(case: AnalysedCase) -> MergingSummary:
    """How requests merge. For a model in stages, this describes the largest that merges."""
    found = merging_by_stage(case.graph, case.analysis, case.constraints)
    merging = found[max(found, key=lambda stage: (bool(found[stage].ways), stage.node_count))]
    obstacles = (merging.not_stacked, merging.not_packed)
    return MergingSummary(merging.ways, *(str(each) if each else None for each in obstacles))


def _buckets(case: AnalysedCase, name: str) -> list[int] | str:
    if name not in case.ladders:
        return "exact"
    if name in case.adaptive and name in case.settings:
        return str(case.settings[name].buckets)
    return list(case.listed(name)) or ("adaptive" if name in case.adaptive else "auto")


def combined(
    graph: Graph, cases: Sequence[AnalysedCase], parts: Sequence[Explanation]
) -> Explanation:
    """One explanation for all the branches of a model.

    Each dim gets its worst verdict. What holds for some branches only is in their own explanations.
    """
    whole = signature_of(graph.proto)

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
        in_floats=joined(lambda part: part.in_floats),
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
            f"{number}, for {spell_values(case.example) or 'some sizes'}": part
            for number, (case, part) in enumerate(zip(cases, parts, strict=True), 1)
        },
    )
