"""`dynshape.export`."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from dynshape._analysis import Signature, Static, Tensor
from dynshape._config.settings import Environment, from_argument
from dynshape._errors import ConfigError, ShapeError, UnsafePaddingError
from dynshape._model import load_model
from dynshape._model.files import replacing
from dynshape._plan import Plan, Policy, make_plan
from dynshape._plan.notices import describe_stage, dispute, fallback_notice
from dynshape._plan.specialize import specialize
from dynshape._serve.graph import graph_of
from dynshape._sizes import Point
from dynshape._tools.export.check import check
from dynshape._tools.export.wrapper import wrapped

FORMAT = 1
_OLDEST_OPSET = 11  # Pad takes its widths as an input from here on.


def export(
    model: str | os.PathLike[str] | bytes,
    output: str | os.PathLike[str],
    *,
    dims: Mapping[Any, Any] | str | None = None,
    core: bool = False,
) -> dict[str, Any]:
    """Write one ONNX model that pads to the largest bucket, runs the static core, and slices.

    With `core`, write only the static graph, and its description beside it as JSON.
    Returns that description.
    """
    path, settings = Path(output), (*from_argument(dims), *Environment.read().settings)
    loaded = load_model(model)
    try:
        if isinstance(loaded.source, str) and path.exists() and path.samefile(loaded.source):
            raise ConfigError(f"{path} is the model itself. Choose another output.")
        if path.suffix == ".json":
            raise ConfigError(f"{path} is not a name for a model. End it with .onnx.")
        graph = graph_of(loaded)
        # Nothing checks an exported model's results for NaN, so it may presume nothing.
        policy = Policy(settings, allows_cpu=False, trusts_nothing=True)
        plan = make_plan(graph, Signature.of(graph.proto), policy)
        stage, bucket = _only_stage(plan), _largest_bucket(plan)
        description = {"format": FORMAT, **describe_stage(plan.analysis, stage, bucket)}
        can_wrap = graph.opsets[""] >= _OLDEST_OPSET
        if not (core or can_wrap):
            raise ConfigError(f"Export needs opset {_OLDEST_OPSET} or later. Convert the model.")
        static = partial(specialize, graph, stage.program, bucket)
        whole = wrapped(graph, plan.analysis, static(), bucket) if can_wrap else None
        check(loaded, plan, bucket, whole)
        proto = static() if core or not whole else whole
        proto.metadata_props.extend(e for e in loaded.proto.metadata_props if e.key != "dynshape")
        proto.metadata_props.add(
            key="dynshape", value=json.dumps({"format": FORMAT, "sizes": bucket})
        )
        try:
            loaded.save(proto, path)
            if core:
                with replacing(path.with_suffix(".json")) as draft:
                    draft.write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
        return description
    finally:
        loaded.close()


def _only_stage(plan: Plan) -> Static:
    if notice := fallback_notice(plan.analysis):
        raise UnsafePaddingError(f"{notice.cause} Such a model cannot be exported as one graph.")
    if fault := dispute(plan.analysis):
        raise UnsafePaddingError(f"{fault} Such a model cannot be exported.")
    (stage,) = plan.analysis.statics
    for name, fact in stage.inputs.items():
        if not isinstance(fact, Tensor):
            raise ConfigError(f"The input {name} has no declared shape, so it cannot be padded.")
    return stage


def _largest_bucket(plan: Plan) -> dict[str, int]:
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
