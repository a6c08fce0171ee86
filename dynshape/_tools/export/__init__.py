"""`dynshape.export`: a padded model, or its static core, for programs that are not Python."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto

from dynshape._compile.passes import Graph, Signature, Static, Tensor, analyse
from dynshape._config.settings import Environment, from_argument
from dynshape._config.state import StateNames
from dynshape._errors import ConfigError, ShapeError, UnsafePaddingError
from dynshape._model import Model, load_model
from dynshape._model.files import replacing
from dynshape._plan import Plan, Policy, make_plan
from dynshape._plan.branches import plans_of
from dynshape._plan.notices import describe_stage, dispute, fallback_notice
from dynshape._plan.specialize import specialize
from dynshape._plan.state import with_state_pinned
from dynshape._serve.graph import graph_of
from dynshape._sizes import Point
from dynshape._tools.export.check import check
from dynshape._tools.export.wrapper import wrapped

FORMAT = 1
FORMAT_WITH_STATE = 2  # Several graphs, which return only the new part of their state.
_OLDEST_OPSET = 11  # Pad takes its widths as an input from here on.


def export(
    model: str | os.PathLike[str] | bytes,
    output: str | os.PathLike[str],
    *,
    dims: Mapping[Any, Any] | str | None = None,
    core: bool = False,
    state: Mapping[str, str] | str | None = None,
) -> dict[str, Any]:
    """Write one ONNX model that pads to the largest bucket, runs the static core, and slices.

    With `core`, write only the static graph, and its description beside it as JSON.
    With `state` too, write the graph of each bucket. Returns the description.
    """
    path, settings = Path(output), (*from_argument(dims), *Environment.read().settings)
    loaded = load_model(model)
    try:
        _refuse_overwriting(loaded, path)
        if path.suffix == ".json":
            raise ConfigError(f"{path} is not a name for a model. End it with .onnx.")
        graph = graph_of(loaded)
        # Nothing checks an exported model's results for NaN, so it may presume nothing.
        policy = Policy(settings, allows_cpu=False, trusts_nothing=True, state=StateNames.of(state))
        if (policy := with_state_pinned(graph, policy)).state.pinned:
            if not core:
                raise ConfigError("Only a program can keep state between runs. Export with core.")
            return _with_state(graph, policy, path)
        plan = make_plan(graph, Signature.of(graph.proto), policy)
        stage, bucket = only_stage(plan), last_bucket(plan)
        description = {"format": FORMAT, **describe_stage(plan.analysis, stage, bucket)}
        can_wrap = graph.opsets[""] >= _OLDEST_OPSET
        if not (core or can_wrap):
            raise ConfigError(f"Export needs opset {_OLDEST_OPSET} or later. Convert the model.")
        static = partial(specialize, graph, stage.program, bucket)
        whole = wrapped(graph, plan.analysis, static(), bucket) if can_wrap else None
        check(loaded, plan, bucket, whole)
        _write_graph(loaded, static() if core or not whole else whole, path, FORMAT, bucket)
        if core:
            _write_description(description, path)
        return description
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        loaded.close()


def _with_state(graph: Graph, policy: Policy, path: Path) -> dict[str, Any]:
    graphs = []
    for number, (proto, description) in enumerate(every_graph(graph, policy), 1):
        own = path if number == 1 else path.with_stem(f"{path.stem}.{number}")
        _refuse_overwriting(graph.model, own)
        _write_graph(graph.model, proto, own, FORMAT_WITH_STATE, description["sizes"])
        graphs.append({"file": own.name, **description})
    whole = {"format": FORMAT_WITH_STATE, "state": policy.state.pinned, "graphs": graphs}
    _write_description(whole, path)
    return whole


def _refuse_overwriting(model: Model, path: Path) -> None:
    if isinstance(model.source, str) and path.exists() and path.samefile(model.source):
        raise ConfigError(f"{path} is the model itself. Choose another output.")


def _write_graph(
    model: Model, proto: ModelProto, path: Path, version: int, bucket: Mapping[str, int]
) -> None:
    proto.metadata_props.extend(e for e in model.proto.metadata_props if e.key != "dynshape")
    proto.metadata_props.add(key="dynshape", value=json.dumps({"format": version, "sizes": bucket}))
    model.save(proto, path)


def _write_description(description: Mapping[str, Any], path: Path) -> None:
    with replacing(path.with_suffix(".json")) as draft:
        draft.write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")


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
