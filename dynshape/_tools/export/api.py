"""`dynshape.export`."""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto

from dynshape._compile.passes import Graph, Signature
from dynshape._config.settings import Environment, from_argument
from dynshape._config.state import StateNames
from dynshape._errors import ConfigError
from dynshape._model import Model, load_model
from dynshape._model.files import replacing
from dynshape._plan import Policy, make_plan
from dynshape._plan.notices import describe_stage
from dynshape._plan.specialize import specialize
from dynshape._plan.state import with_state_pinned
from dynshape._serve.graph import graph_of
from dynshape._tools.export.check import check
from dynshape._tools.export.graphs import every_graph, last_bucket, only_stage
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
