"""`dynshape.build`: writes a session's plan and all its graphs into a folder, as a bundle."""

import json
import os
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dynshape import __version__
from dynshape._bundle.folder import MANIFEST, seal
from dynshape._bundle.manifest import PLAN, Bucket, Manifest, StoredGraph
from dynshape._bundle.report import Bundle, describe
from dynshape._compile.planning.cases import AnalysedCase
from dynshape._config.policy import Policy
from dynshape._config.settings import Environment
from dynshape._config.target import Release
from dynshape._errors import ConfigError, DynshapeWarning, ProviderError, UnsafePaddingError, warn
from dynshape._plan import Case, Plan
from dynshape._plan.buckets import Ladder
from dynshape._plan.codec import encode
from dynshape._plan.stage import size_graph_key
from dynshape._plan.windows import Whole
from dynshape._runtime import Form, Saved
from dynshape._serve.execute import Execution
from dynshape._serve.warmup import other_sides, warm
from dynshape._session import InferenceSession, executor_of, source_of
from dynshape._session.compiling import ModelSource
from dynshape._session.surface import SessionSource
from dynshape._tools.export.wrapper import can_be_wrapped, pad_graph, slice_graph
from dynshape._tools.oracle import Oracle
from dynshape._tools.requests import Domain, MadeUp
from dynshape._tools.tune.tuning import Tuning

_MOST_UNUSUAL_CASES = 4  # For each branch.


def build(
    model: str | os.PathLike[str] | bytes,
    output: str | os.PathLike[str],
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    *,
    fallback: bool = False,
    link: bool | None = None,
    progress: bool = False,
    **keywords: Any,
) -> Bundle:
    """Compile every bucket into the folder `output`, which `InferenceSession` then opens.

    It takes a session's keywords, and `dims` or `buckets` may be what `tune` returned.
    `fallback` puts the model in too, for requests that need the CPU. `link` joins the graphs into
    one binary where the provider can, by default only if this machine can load that binary.
    With `cache_dir`, a build that was interrupted resumes. The folder is whole or untouched.

    >>> dynshape.build("centre.onnx", "bundle", dims={"batch": 1, "length": [4, 16]}).buckets
    {'batch': [1], 'length': [4, 16]}
    >>> session = dynshape.InferenceSession("bundle")
    >>> session.run(None, {"x": np.float32([[1, 3]])})[0].tolist(), session.stats().compiles
    ([[-1.0, 1.0]], 0)
    """
    if tuned := next((x for x in keywords.values() if isinstance(x, Tuning)), None):
        keywords = {key: value for key, value in keywords.items() if value is not tuned}
        keywords = {"dims": tuned.dims, "buckets": tuned.buckets} | _given(keywords)
    if keywords.get("overflow") == "grow":
        raise ConfigError("A bundle never makes a new graph, so overflow cannot be 'grow'.")
    path = Path(output).expanduser().resolve()
    _refuse_overwriting(path)
    with ExitStack() as stack:
        try:
            temporary = stack.enter_context(_folder_beside(path))
            if not (keywords.get("cache_dir") or Environment.read().cache_dir):
                # Not the system's temporary folder, which may be memory.
                scratch = tempfile.TemporaryDirectory(prefix=".dynshape-", dir=path.parent)
                keywords["cache_dir"] = stack.enter_context(scratch)
            arguments = sess_options, providers, provider_options
            keywords["max_loaded"] = 1
            with _ForBundle(model, *arguments, **keywords) as session:
                manifest = _write(session, temporary, fallback, link, progress)
            seal(temporary, manifest)
            if all(each.saved.form != Form.LINKED for each in manifest.graphs):
                _try_loading(temporary, arguments)
            _refuse_overwriting(path)
            _put_in_place(temporary, path)
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror or error}.") from error
    return describe(path)


class _ForBundle(InferenceSession):
    """A session whose plan needs only the graphs that warm-up makes."""

    def _adjusted(self, policy: Policy) -> Policy:
        return replace(policy, adapts=False, while_compiling="wait")

    def _attach(self, source: SessionSource, policy: Policy) -> None:
        assert isinstance(source, ModelSource)
        cases = source.compiler.cases
        _refuse_open_dims(cases)
        unusual = [each for case in cases for each in _unusual_cases(source, case)]
        tiled = [each for case in (*cases, *unusual) for each in _sharing_statistics(source, case)]
        closed = [*map(_with_built_buckets, (*source.plan.cases, *unusual, *tiled))]
        source.plan = replace(source.plan, cases=closed)
        super()._attach(source, policy)


def _given(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if value is not None}


def _open_dims(case: Case) -> list[str]:
    return [*dict.fromkeys(n for stage in case.statics for n in stage.dims if not case.listed(n))]


def _refuse_open_dims(cases: Sequence[Case]) -> None:
    is_padded = {name: name in case.ladders for case in cases for name in _open_dims(case)}
    if not (names := [*is_padded]):
        return
    flags = " ".join(f"--dim '{name}=SIZES'" for name in names)
    unpadded = [name for name in names if not is_padded[name]]
    note = f" {unpadded[0]} is not padded, so list each of its sizes." if unpadded else ""
    raise ConfigError(
        f"A bundle holds every graph that it will need, and no last bucket is set for "
        f"{' or '.join(names)}. Give sizes, such as dims={{{names[0]!r}: [1, 64]}}, or on the "
        f"command line {flags}.{note}"
    )


def _with_built_buckets(case: Case) -> Case:
    """`case` with each automatic ladder fixed to the buckets that are built.

    A session may add a size between the rungs of such a ladder, but a bundle cannot.
    """
    ladders = dict(case.ladders)
    for name in (name for name, own in ladders.items() if own.automatic):
        stages = (stage for stage in case.statics if name in stage.dims)
        sizes = {bucket[name] for stage in stages for bucket in case.buckets(stage)}
        ladders[name] = Ladder(tuple(sorted(sizes)) or ladders[name].sizes, automatic=False)
    return replace(case, ladders=ladders)


def _unusual_cases(source: ModelSource, first: AnalysedCase) -> list[Case]:
    """Cases for ordinary requests that `first` does not cover, and that the model accepts.

    A session makes these when such a request comes, as for a batch of 1 under a Squeeze.
    """
    domain, found = Domain(first), list[Case]()
    maker = MadeUp(source.plan.signature, domain, np.random.default_rng(0))
    oracle = None
    for sizes in (*other_sides(first), *domain.ordinary()):
        if len(found) == _MOST_UNUSUAL_CASES or not all(c.broken(sizes) for c in (first, *found)):
            continue
        with suppress(ConfigError, ProviderError):  # No request can be made up, or run on the CPU.
            oracle = oracle or Oracle(source.model, source.backend)
            if oracle.first_accepted(maker.attempts(sizes)):
                change = replace(first.change, signature=first.signature, witness=sizes)
                case = source.compiler.extend(first.when, change)
                assert isinstance(case, Case)
                is_empty = bool(case.leaks) and case.has_empty_tensor(sizes)
                if not (case.broken(sizes) or is_empty or _open_dims(case)):
                    found.append(case)
    return found


def _sharing_statistics(source: ModelSource, first: Case) -> list[Case]:
    """The case that tiles with shared statistics, if requests above the buckets need it."""
    names = [name for name in first.maxima if first.has_statistics(name)]
    if not names or source.policy.overflow != "split":
        return []
    case = source.compiler.extend(first.when, replace(first.change, shares_statistics=True))
    assert isinstance(case, Case)
    refused = {
        n for each in case.statics for n, way in each.along.items() if isinstance(way, Whole)
    }
    return [] if refused.issuperset(names) else [case]


def _write(
    session: InferenceSession, folder: Path, fallback: bool, link: bool | None, progress: bool
) -> Manifest:
    source, executor = source_of(session), executor_of(session)
    plan, backend, policy = source.plan, source.backend, source.policy
    if link and not backend.spec.links:
        raise ConfigError(f"{backend.providers[0]} cannot link graphs. Leave out link=True.")
    if not fallback and (fault := next(filter(None, (c.unreliable for c in plan.cases)), None)):
        raise UnsafePaddingError(f"{fault} Only the CPU can run it. Build with fallback=True.")
    if not (runs := executor.rehearsals()) and any(case.statics for case in plan.cases):
        raise ConfigError("The model can run at none of the buckets. `dynshape explain` says why.")
    saved = _save_graphs(source, runs, folder, fallback, progress)
    saved = _linked(source, runs, saved, folder, link)
    jobs = (run.graph.job for run in runs)
    graphs = [StoredGraph(j.family, j.sizes, each) for j, each in zip(jobs, saved, strict=True)]
    whole = {case.key for case in plan.cases}
    keys = [key for key in source.compiler.dynamic_keys() if fallback or key not in whole]
    protos = {key: source.compiler.dynamic_graph(key) for key in keys}
    for graph in graphs:
        if proto := source.compiler.size_graph(graph.stage, graph.sizes):
            protos[size_graph_key(graph.stage, graph.sizes)] = proto
    cpu_graphs = {key: f"cpu-{number}.onnx" for number, key in enumerate(protos)}
    for key, name in cpu_graphs.items():
        backend.save_for_cpu(protos[key], folder / name)
    (folder / PLAN).write_text(encode(plan, Plan), encoding="utf-8")
    release = source.compiler.graph.target.release
    assert isinstance(release, Release)
    return Manifest(
        dynshape=__version__,
        built_for=backend.identity,
        releases=release.alike(),
        padding=policy.padding,  # type: ignore[arg-type]
        pad_values={name: np.asarray(x).tolist() for name, x in policy.pad_values.items()},
        overflow=policy.overflow,  # type: ignore[arg-type]
        merge=policy.merge,
        interface=source.interface,
        graphs=graphs,
        cpu_graphs=cpu_graphs,
        buckets=[] if policy.pad_values else _for_other_languages(source, graphs, folder),
    )


def _save_graphs(
    source: ModelSource, runs: Sequence[Execution], folder: Path, fallback: bool, progress: bool
) -> list[Saved]:
    """Each graph is compiled and checked on its own, even if it is then linked with the others."""
    saved = []
    _kept_for_all_checks = source.examiner and source.examiner.held()
    for run in tqdm(runs, "Compiling", unit="graph", disable=not progress):
        if not source.backend.is_cpu:
            warm([run], run=source.policy.check)
        if not fallback and (verdict := run.graph.verdict) and verdict.is_faulty:
            raise UnsafePaddingError(
                f"{verdict.message} Build with fallback=True, to run its requests on the CPU."
            )
        own = source.backend.save(run.graph.job, folder)
        saved.append(replace(own, verdict=run.graph.verdict or own.verdict))
    if source.backend.spec.form is Form.CONTEXT and any(x.form == Form.STATIC for x in saved):
        warn(
            f"{source.providers[0]} saved no code that it can load again for some graphs. The "
            "bundle holds them as static ONNX, which the provider compiles as it loads them."
        )
    return saved


def _linked(
    source: ModelSource,
    runs: Sequence[Execution],
    saved: list[Saved],
    folder: Path,
    link: bool | None,
) -> list[Saved]:
    """Replace the `saved` graphs by one binary, if that is asked for or if it loads here."""
    backend, jobs = source.backend, [run.graph.job for run in runs]
    if link is False or not (link or (len(jobs) > 1 and backend.loads_linked)):
        return saved
    linked = backend.save_linked(jobs, folder)
    unwanted = saved
    if link is None:
        try:
            backend.load_linked(folder, linked)
        except ProviderError as error:
            warn(f"The linked binary does not load, so each graph has its own weights: {error}")
            unwanted = linked
    for name in {Path(each.graph).parts[0] for each in unwanted}:
        shutil.rmtree(folder / name) if (folder / name).is_dir() else (folder / name).unlink()
    if unwanted is linked:
        return saved
    return [replace(own, form=x.form, graph=x.graph) for own, x in zip(saved, linked, strict=True)]


def _for_other_languages(
    source: ModelSource, graphs: Sequence[StoredGraph], folder: Path
) -> list[Bucket]:
    """Write the graphs that pad and slice, if that is all that the plan does."""
    plan, spec = source.plan, source.backend.spec
    case = plan.cases[0]
    if plan.state or case.when or case.unreliable or not can_be_wrapped(case):
        return []
    (stage,) = case.stages
    own = sorted((x for x in graphs if x.stage == stage.key), key=lambda x: stage.work(x.sizes))
    if any(x.saved.verdict and x.saved.verdict.is_faulty for x in own):
        return []  # Only dynshape would know to send its requests to the CPU.
    buckets = []
    for number, graph in enumerate(own):
        size_graph = source.compiler.size_graph(graph.stage, graph.sizes)
        pad, shapes = pad_graph(case, graph.sizes, spec.vector_scalars, size_graph)
        ends = {f"pad-{number}.onnx": pad, f"slice-{number}.onnx": slice_graph(case, graph.sizes)}
        for name, proto in ends.items():
            try:
                source.backend.load_on_cpu(data := source.model.serialize(proto))
            except ProviderError as error:  # Such as for a type that the CPU cannot pad.
                warn(f"Only dynshape can run this bundle, since {error}")
                return []
            (folder / name).write_bytes(data)
        first, last = ends
        buckets.append(Bucket(graph.sizes, shapes, first, graph.saved.graph, last))
    return buckets


def _try_loading(folder: Path, arguments: tuple[Any, ...]) -> None:
    """Load each graph as the device will, without repeating the build's warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DynshapeWarning)
        with InferenceSession(folder, *arguments, max_loaded=1) as session:
            session.warmup(run=False)


def _refuse_overwriting(path: Path) -> None:
    """Raise unless `path` is absent, empty, or a bundle with no other file in it."""
    if not path.exists():
        return
    listed: set[str] = set()
    with suppress(OSError, ValueError, LookupError, TypeError):
        listed = {MANIFEST, *json.loads((path / MANIFEST).read_bytes())["files"]}
    names = (each.relative_to(path).as_posix() for each in path.rglob("*") if not each.is_dir())
    foreign = next((name for name in names if name not in listed), None)
    if foreign or not path.is_dir():
        what = f"holds {foreign}, which is no part of a bundle" if foreign else "is a file"
        raise ConfigError(f"{path} {what}. Choose another output, or remove it.")


@contextmanager
def _folder_beside(path: Path) -> Iterator[Path]:
    """A new folder beside `path`. It is removed, unless it has been moved."""
    temporary = path.with_name(f".dynshape-{secrets.token_hex(8)}")
    temporary.mkdir(parents=True)
    try:
        yield temporary
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _put_in_place(temporary: Path, path: Path) -> None:
    """Move the finished folder to `path`.

    A rename cannot replace a folder, so an earlier bundle is moved aside first, and moved back on a
    failure.
    """
    with _folder_beside(path) as aside:
        try:
            if path.exists():
                path.rename(aside / path.name)
            temporary.rename(path)
        finally:
            if not path.exists() and (aside / path.name).exists():
                (aside / path.name).rename(path)
