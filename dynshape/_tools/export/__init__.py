"""`dynshape.export`: a padded model, or its static core, for programs that are not Python."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from onnx import ModelProto

from dynshape._compile.compiler import Compiler
from dynshape._compile.passes import Graph, Static, Tensor, analyse
from dynshape._compile.planning.cases import AnalysedCase, make_case
from dynshape._compile.planning.notices import describe_stage
from dynshape._compile.planning.specialize import specialize
from dynshape._compile.planning.state import with_state_pinned
from dynshape._config.policy import Policy
from dynshape._config.settings import Environment, from_argument
from dynshape._config.state import StateNames
from dynshape._config.target import Target
from dynshape._errors import ConfigError, ShapeError, UnsafePaddingError
from dynshape._model import Model, load_model
from dynshape._plan import Change
from dynshape._runtime import CPU
from dynshape._runtime.ort import half_kernels
from dynshape._runtime.providers.catalog import BUILT_IN, PLUGINS
from dynshape._runtime.providers.choice import Provider, parse
from dynshape._session.compiling import graph_of
from dynshape._sizes import Point, Size, at_bucket, at_least, shrinks, spell_with_buckets
from dynshape._tools.export.branches import ways_into
from dynshape._tools.export.check import ExportCheck
from dynshape._tools.export.tables import with_tables
from dynshape._tools.export.wrapper import OLDEST_OPSET, wrapped
from dynshape._writing import replacing

# An export cannot run a request again after a NaN, as a session does, so its repairs may presume
# nothing about the data.
_PRESUMES_NOTHING = Change(trusts_nothing=True)

FORMAT = 1
FORMAT_WITH_STATE = 2  # Several graphs, which return only the new part of their state.


def export(
    model: str | os.PathLike[str] | bytes,
    output: str | os.PathLike[str],
    *,
    dims: Mapping[Any, Any] | str | None = None,
    core: bool = False,
    state: Mapping[str, str] | str | None = None,
    providers: Any = None,
    provider_options: Any = None,
) -> dict[str, Any]:
    """Write one ONNX model that pads to the largest bucket, runs the static core, and slices.

    With `core`, write only the static graph, and its description beside it as JSON.
    With `state` too, write the graph of each bucket. Returns the description.

    The graph is made for the first of `providers`, which need not be installed. Without one, it
    is right on every provider that dynshape knows, and may be slower.

    >>> dynshape.export("centre.onnx", "padded.onnx", dims={"batch": 1, "length": 8})["sizes"]
    {'batch': 1, 'length': 8}
    >>> session = onnxruntime.InferenceSession("padded.onnx")
    >>> session.run(None, {"x": np.float32([[1, 3]])})[0].tolist()
    [[-1.0, 1.0]]
    """
    path, settings = Path(output), (*from_argument(dims), *Environment.read().settings)
    provider, options = next(iter(parse(providers, provider_options).items()), (None, {}))
    target = _target_for(provider, {str(key): str(value) for key, value in options.items()})
    if core:  # An offline compiler needs every shape, and has no CPU to leave nodes to.
        target = replace(target, static_operators=None)
    loaded = load_model(model)
    try:
        _refuse_overwriting(loaded, path)
        if path.suffix == ".json":
            raise ConfigError(f"{path} is not a name for a model. End it with .onnx.")
        is_float = all(node.op_type != "DequantizeLinear" for node in loaded.proto.graph.node)
        graph = graph_of(loaded, replace(target, calibrated=is_float))
        policy = Policy(settings, allows_cpu=False, state=StateNames.of(state))
        if not (policy := with_state_pinned(graph, policy)).state.pinned:
            description = _one_graph(graph, policy, path, core)
        elif core:
            description = _with_state(graph, policy, path)
        else:
            raise ConfigError("Only a program can keep state between runs. Export with core.")
        description["provider"] = provider
        if core:
            with replacing(path.with_suffix(".json")) as temporary:
                temporary.write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        return description
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        loaded.close()


def _target_for(provider: str | None, settings: dict[str, str]) -> Target:
    """The workarounds that a provider needs, built in or as a plugin. None means any provider."""
    specs = [*BUILT_IN.values(), *PLUGINS.values()]
    if provider is None:  # The CPU provider's spec lists no faults, only abilities.
        chosen = [spec for spec in specs if spec.name != CPU]
    elif not (chosen := [spec for spec in specs if spec.name == provider.partition(".")[0]]):
        raise ConfigError(
            f"dynshape does not know {provider}. Leave it out, for a graph that suits any "
            f"provider, or choose one of {', '.join(sorted({spec.name for spec in specs}))}."
        )
    usual = asdict(Target())
    targets = (Provider(spec.name, settings, spec, []).target for spec in chosen)
    needs = {k: v for target in targets for k, v in asdict(target).items() if v != usual[k]}
    if provider in (None, CPU):  # There, a repair between float16 nodes could add an overflow.
        needs["half_kernels"] = half_kernels()
    return Target(**needs) if provider else replace(Target(**needs), operators=None, portable=True)


def _one_graph(graph: Graph, policy: Policy, path: Path, core: bool) -> dict[str, Any]:
    case = make_case(graph, policy, _PRESUMES_NOTHING)
    only_stage(case)
    bucket = last_bucket(case)
    if not core and graph.opsets[""] < OLDEST_OPSET:
        raise ConfigError(f"Export needs opset {OLDEST_OPSET} or later. Convert the model.")
    case, proto = _core(case, bucket)
    proto = proto if core else wrapped(graph, case, proto, bucket)
    trial = ExportCheck(graph.model, case, bucket)
    trial.refuse_gaps()
    trial.compare(proto, is_core=core)
    _write_graph(graph.model, proto, path, FORMAT, bucket)
    return {"format": FORMAT, **_described(case, bucket)}


def _with_state(graph: Graph, policy: Policy, path: Path) -> dict[str, Any]:
    """Export each bucket of each branch. No file is written until all have been checked."""
    cases = Compiler(graph, policy).cases_with(_PRESUMES_NOTHING)
    for case in cases:
        only_stage(case)
        last_bucket(case)
    cores: list[tuple[ModelProto, Path, Mapping[str, int]]] = []
    graphs = []
    for branch, ways in zip(cases, ways_into(graph, cases, policy), strict=True):
        for bucket in branch.buckets(branch.statics[0]):
            own = path.with_stem(f"{path.stem}.{len(cores) + 1}") if cores else path
            _refuse_overwriting(graph.model, own)
            case, proto = _core(branch, bucket)
            ExportCheck(graph.model, case, bucket).compare(proto, is_core=True, ways=ways)
            cores.append((proto, own, bucket))
            for way in ways:
                when = {name: value.tolist() for name, value in way.values.items()}
                described = _described(case, bucket, way.conditions)
                graphs.append({"file": own.name, "when": when, **described})
    for proto, own, sizes in cores:
        _write_graph(graph.model, proto, own, FORMAT_WITH_STATE, sizes)
    return {"format": FORMAT_WITH_STATE, "state": policy.state.pinned, "graphs": graphs}


def _core(case: AnalysedCase, bucket: Mapping[str, int]) -> tuple[AnalysedCase, ModelProto]:
    """The static graph of a bucket, and the case as that graph has it."""
    case = with_tables(case, bucket)
    return case, specialize(case.graph, case.analysis.statics[0].program, bucket)


def _described(
    case: AnalysedCase, bucket: Mapping[str, int], conditions: Sequence[Size] = ()
) -> dict[str, Any]:
    """The description of a core, whose requirements hold all that a session would test."""
    analysis, (stage,) = case.analysis, case.analysis.statics
    description = describe_stage(analysis, stage, bucket)
    # Most tensors fit whenever the dims do. One that shrinks as a dim grows may not.
    roomy = [at_least(at_bucket(size), size) for size in stage.extents if shrinks(size)]
    description["requirements"] += [
        f"{spell_with_buckets(each, analysis.free)} >= 1"
        for each in dict.fromkeys([*conditions, *roomy])
        if each != 1
    ]
    for field, test in ("must_be_finite", "finite"), ("must_not_be_nan", "numbers"):
        guards = (guard for guard in case.statics[0].guards if guard.test == test)
        description[field] = [*dict.fromkeys(name for guard in guards for name in guard.names)]
    description["nan_flag"] = stage.program.nan_flag
    description["failure_flag"] = stage.failure_flag or None
    return description


def _refuse_overwriting(model: Model, path: Path) -> None:
    if isinstance(model.source, str) and path.exists() and path.samefile(model.source):
        raise ConfigError(f"{path} is the model itself. Choose another output.")


def _write_graph(
    model: Model, proto: ModelProto, path: Path, version: int, bucket: Mapping[str, int]
) -> None:
    proto.metadata_props.extend(e for e in model.proto.metadata_props if e.key != "dynshape")
    proto.metadata_props.add(key="dynshape", value=json.dumps({"format": version, "sizes": bucket}))
    model.save(proto, path)


def only_stage(case: AnalysedCase) -> Static:
    if notice := case.notice:
        cause = _data_check(case) or notice.cause
        advice = " For a named provider it may be." if case.graph.target.portable else ""
        raise UnsafePaddingError(f"{cause} Such a model cannot be exported as one graph.{advice}")
    if fault := case.unreliable:
        raise UnsafePaddingError(f"{fault} Such a model cannot be exported.")
    if len(case.stages) > 1:
        raise UnsafePaddingError(
            "The data decides a size in this model, so some of its nodes run on the host. Such a "
            "model cannot be exported as one graph."
        )
    (stage,) = case.analysis.statics
    for name, fact in stage.inputs.items():
        if not isinstance(fact, Tensor):
            raise ConfigError(f"The input {name} has no declared shape, so it cannot be padded.")
    return stage


def _data_check(case: AnalysedCase) -> str | None:
    """Why a repair that checks the data cannot be exported, if the model needs one.

    An export presumes nothing, so its analysis finds a leak where a session would check the data.
    """
    as_in_a_session = replace(case.constraints, trusts_nothing=False)
    analysis = analyse(case.graph, case.signature, as_in_a_session)
    checks, exported = ([s.failure_flag for s in x.statics] for x in (analysis, case.analysis))
    if not any(checks) or any(exported):  # The check that a loop takes a step can be exported.
        return None
    origin = analysis.statics[0].program.steps[-1].origin  # The check comes after all other steps.
    return (
        f"The repair of {origin} checks the data, and only a session can "
        "run a request again if it fails that check."
    )


def last_bucket(case: AnalysedCase) -> dict[str, int]:
    analysis = case.analysis
    if endless := [n for n in analysis.free if n not in case.ladders or not case.listed(n)]:
        example = " ".join(f"--dim '{name}=N'" for name in endless)
        raise ConfigError(
            f"An exported model has one bucket, and {' and '.join(endless)} has no largest size. "
            f"Give one in dims, or with {example}."
        )
    bucket = {name: case.listed(name)[-1] for name in analysis.free}
    for requirement in analysis.requirements:
        if not requirement.real_only and not Point(bucket)(requirement.condition):
            raise ShapeError(f"The model cannot run at the bucket {bucket}: {requirement}.")
    return bucket
