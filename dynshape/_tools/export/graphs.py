"""The static graphs that an export holds."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from onnx import ModelProto

from dynshape._compile.passes import Graph, Static, Tensor, analyse
from dynshape._errors import ConfigError, ShapeError, UnsafePaddingError
from dynshape._plan import Plan, Policy
from dynshape._plan.branches import plans_of
from dynshape._plan.notices import describe_stage, dispute, fallback_notice
from dynshape._plan.specialize import specialize
from dynshape._sizes import Point


def every_graph(graph: Graph, policy: Policy) -> Iterator[tuple[ModelProto, dict[str, Any]]]:
    """Each bucket of each branch, with its description. No graph comes before all are valid."""
    plans = plans_of(graph, policy)
    for plan in plans:
        only_stage(plan)
        last_bucket(plan)
    for plan in plans:
        (stage,) = plan.analysis.statics
        when = {name: value.tolist() for name, value in plan.example.items()}
        for bucket in plan.buckets(stage):
            description = {"when": when, **describe_stage(plan.analysis, stage, bucket)}
            yield specialize(plan.graph, stage.program, bucket), description


def only_stage(plan: Plan) -> Static:
    if notice := fallback_notice(plan.analysis):
        cause = _data_check(plan) or notice.cause
        raise UnsafePaddingError(f"{cause} Such a model cannot be exported as one graph.")
    if fault := dispute(plan.analysis):
        raise UnsafePaddingError(f"{fault} Such a model cannot be exported.")
    (stage,) = plan.analysis.statics
    for name, fact in stage.inputs.items():
        if not isinstance(fact, Tensor):
            raise ConfigError(f"The input {name} has no declared shape, so it cannot be padded.")
    return stage


def _data_check(plan: Plan) -> str | None:
    """An export presumes nothing, so it finds a leak where a session would check the data."""
    as_in_a_session = replace(plan.constraints, trusts_nothing=False)
    analysis = analyse(plan.graph, plan.analysis.signature, as_in_a_session)
    if not any(stage.checks_data for stage in analysis.statics):
        return None
    origin, _ = analysis.repairs[-1]  # The check comes after all other steps.
    return (
        f"The repair of {origin} checks the data, and only a session can "
        "run a request again if it fails that check."
    )


def last_bucket(plan: Plan) -> dict[str, int]:
    analysis = plan.analysis
    if endless := [n for n in analysis.free if n not in plan.ladders or not plan.listed(n)]:
        example = " ".join(f"--dim '{name}=N'" for name in endless)
        raise ConfigError(
            f"An exported model has one bucket, and {' and '.join(endless)} has no largest size. "
            f"Give one in dims, or with {example}."
        )
    bucket = {name: plan.listed(name)[-1] for name in analysis.free}
    for requirement in analysis.requirements:
        if not requirement.real_only and not Point(bucket)(requirement.condition):
            raise ShapeError(f"The model cannot run at the bucket {bucket}: {requirement}.")
    return bucket
