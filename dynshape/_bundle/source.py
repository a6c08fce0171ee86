"""A bundle as the source of a session: its plan, and graphs that only have to be loaded."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from dynshape._bundle.folder import Folder
from dynshape._bundle.manifest import Manifest, StoredGraph
from dynshape._config.policy import Policy
from dynshape._config.settings import SettingSource
from dynshape._errors import ConfigError, DynshapeError, ProviderError, ShapeError
from dynshape._plan.stage import size_graph_key
from dynshape._runtime import VERSION, Compiled, Factory, Form, Job, Loader, Run, differences, fork
from dynshape._runtime.options import Snapshot
from dynshape._runtime.providers.choice import parse

# An option like this may name a library to load or a place to write, so no bundle can set it.
_MAY_NAME_A_FILE = re.compile(
    r"path|dir|file|cache|dump|trace|profil|table|lib|json|[/\\]", re.IGNORECASE
)
_LIBRARY = re.compile(r"(?:lib)?(\w+)\.(?:so|dll)")
_MOST_SHOWN = 6


class BundleSource:
    """The arguments after `path` are a session's. They may add what matters only at run time."""

    extend = examiner = None
    keeps_graphs = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        sess_options: Any,
        providers: Any,
        provider_options: Any,
        policy: Policy,
        disabled_optimizers: Any = None,
    ) -> None:
        self.folder = folder = Folder(path)
        self._manifest = manifest = folder.manifest
        self.plan, self.interface = folder.plan(), manifest.interface
        self.policy = self._agreed(policy)
        given = parse(providers, provider_options)
        try:
            factory = _factory(manifest.built_for, sess_options, given, disabled_optimizers)
            self._loader = loader = Loader(factory)
            self._refuse_other_device(factory)
        except DynshapeError:
            raise
        except (LookupError, TypeError, AttributeError) as error:
            raise folder.damaged("it does not say what it was built for") from error
        self.providers, self.provider_options = loader.providers, loader.provider_options
        self.session_options, self.allows_cpu = loader.session_options, loader.allows_cpu
        self.threads: int = loader.session_options.intra_op_num_threads
        self.keeps_memory: bool = loader.session_options.enable_cpu_mem_arena
        self._graphs = {_name(each.stage, each.sizes): each for each in manifest.graphs}
        self._linked: dict[str, Compiled] = {}
        self._on_cpu: dict[str, Run] = {}
        self._lock = fork.lock()

    def job(self, key: str, label: str, bucket: Mapping[str, int]) -> Job:
        if (name := _name(key, bucket)) not in self._graphs:
            labels = [each.saved.label for each in self._manifest.graphs]
            shown = "; ".join(labels[:_MOST_SHOWN]) + "; ..." * (len(labels) > _MOST_SHOWN)
            raise ShapeError(
                f"The request needs a graph for {label}, and a bundle makes none. This one has "
                f"{shown}. Build it again with a bucket that holds the request."
            )
        return Job(label, name, _no_build, key, bucket)

    def compile(self, job: Job) -> Compiled:
        saved = self._graphs[job.key].saved
        try:
            if saved.form == Form.LINKED:
                compiled = self._from_linked(job.key)
            else:
                self.folder.graph(saved.graph, saved.home)
                compiled = self._loader.load(self.folder.path, saved)
            if name := self._manifest.cpu_graphs.get(size_graph_key(job.family, job.sizes)):
                size_graph = self._loader.load_size_graph(self.folder.graph(name))
                compiled = replace(compiled, size_graph=size_graph)
            return compiled
        except ProviderError as error:
            raise ProviderError(
                f"The graph {job.label} of the bundle {self.folder.path} does not load on "
                f"{self.providers[0]}: {str(error).strip()}"
            ) from error.__cause__ or error

    def warn_of_cpu_nodes(self, job: Job, compiled: Compiled) -> None:
        self._loader.warn_of_cpu_nodes(job, compiled)

    def stored(self, key: str) -> list[tuple[Mapping[str, int], float]]:
        return [(each.sizes, 0.0) for each in self._manifest.graphs if each.stage == key]

    def is_stored(self, job: Job) -> bool:
        return True

    def on_cpu(self, key: str) -> Run | None:
        return partial(self._run_on_cpu, key) if key in self._manifest.cpu_graphs else None

    def adapted(self, options: Any) -> None:
        """Returns None. The graphs have no inputs for an adapter, so onnxruntime refuses one."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return self._loader.zeros(shape, dtype)

    def link(self, jobs: list[Job]) -> NoReturn:
        raise ConfigError("A bundle is compiled already. Pass link=True to build instead.")

    def configuration(self) -> dict[str, Any]:
        return {"path_or_bytes": str(self.folder.path), **self._loader.configuration()}

    def close(self) -> None:
        self._linked, self._on_cpu = {}, {}
        self._loader.close()

    def _agreed(self, asked: Policy) -> Policy:
        """The policy that the bundle was built with. A caller may only make it stricter."""
        built = self._manifest
        faults = {
            "dims": any(each.source is SettingSource.ARGUMENT for each in asked.settings),
            "buckets": bool(asked.combinations),
            "padding": asked.padding != "exact" and (asked.padding == "plain") != _is_plain(built),
            "pad_values": bool(asked.pad_values) and asked.pad_values != built.pad_values,
            "overflow": asked.overflow == "grow",
            "merge": asked.merge and not built.merge,
            "state": bool(asked.state.patterns) and not (asked.state.optional or self.plan.state),
        }
        if name := next((name for name, is_fault in faults.items() if is_fault), None):
            raise ConfigError(
                f"A bundle's graphs were fixed when it was built, so {name} cannot be changed "
                "now. Leave it out, or give it to `build`."
            )
        if asked.while_compiling == "cpu" and self.plan.cases[0].key not in built.cpu_graphs:
            raise ConfigError("while_compiling='cpu' needs a bundle built with fallback=True.")
        return replace(
            asked,
            settings=(),
            padding=built.padding if asked.padding == "exact" else asked.padding,
            pad_values=built.pad_values,
            overflow=built.overflow if asked.overflow == "split" else asked.overflow,
            merge=built.merge,
        )

    def _refuse_other_device(self, factory: Factory) -> None:
        manifest = self._manifest
        is_compiled = any(map(is_compiled_code, manifest.graphs))
        # A compiler that runs on the build machine's processor names its device in the options.
        cross_compiled = not factory.first.spec.compiles_for_host and all(
            kind == "CPU"
            for each in manifest.built_for["providers"]
            for _, _, kind, *_ in each["devices"]
        )
        built, here = (
            _what_matters(each, is_compiled, cross_compiled)
            for each in (manifest.built_for, self._loader.identity)
        )
        found = differences(built, here)
        least, beyond = manifest.releases
        if (least and least > VERSION) or (beyond and beyond <= VERSION):
            then, now = manifest.built_for["onnxruntime"][0], ".".join(map(str, VERSION))
            found.append(
                f"onnxruntime: {then}, now {now}, which computes some of its nodes otherwise"
            )
        if found:
            raise ProviderError(
                f"The bundle {self.folder.path} was built for another provider, device or version. "
                f"What differs is {'; '.join(found)}. Match those here, or build it again."
            )

    def _from_linked(self, name: str) -> Compiled:
        """A graph of the linked binary. That loads whole, and stays until the session is closed."""
        with self._lock:
            if not self._linked:
                group = {n: x.saved for n, x in self._graphs.items() if x.saved.form == Form.LINKED}
                files = {saved.graph: saved for saved in group.values()}
                for file in files:
                    self.folder.graph(file)
                loaded = self._loader.load_linked(self.folder.path, [*files.values()])
                by_file = dict(zip(files, loaded, strict=True))
                self._linked = {name: by_file[saved.graph] for name, saved in group.items()}
            return self._linked[name]

    def _run_on_cpu(self, key: str, names: list[str], feeds: Any, options: Any) -> list[Any]:
        if key not in self._on_cpu:
            with self._lock:
                if key not in self._on_cpu:
                    path = self.folder.graph(self._manifest.cpu_graphs[key])
                    self._on_cpu[key] = self._loader.load_on_cpu(path)
        return self._on_cpu[key](names, feeds, options)


def is_compiled_code(graph: StoredGraph) -> bool:
    """Whether it holds a provider's own code, and not only a static ONNX graph."""
    return graph.saved.form != Form.STATIC or bool(graph.saved.home)


def _is_plain(manifest: Manifest) -> bool:
    return manifest.padding == "plain"


def _name(stage: str, sizes: Mapping[str, int]) -> str:
    return f"{stage} {sorted(sizes.items())}"


def _no_build() -> NoReturn:
    raise AssertionError("A bundle has no model to make a graph from.")


def _factory(
    built_for: Any, sess_options: Any, given: Mapping[str, Any], disabled_optimizers: Any
) -> Factory:
    """The providers and options of the build, with those that the caller gives laid over them."""
    recorded = {
        each["name"]: {
            key: value
            for key, value in each["settings"].items()
            if not _MAY_NAME_A_FILE.search(f"{key} {value}")
        }
        for each in built_for["providers"]
    }
    providers = [(n, {**recorded.get(n, {}), **given.get(n, {})}) for n in given or recorded]
    if sess_options is None and (snapshot := Snapshot.with_identity(built_for["options"])):
        sess_options = snapshot
    if disabled_optimizers is None:
        disabled_optimizers = built_for["disabled_optimizers"]
    # The build turned some off for this model's sake, besides those that it was given.
    needed = list(built_for["disabled_optimizers"]).copy
    return Factory(sess_options, providers, None, disabled_optimizers, harmful_on_cpu=needed)


def _what_matters(identity: Any, is_compiled: bool, cross_compiled: bool) -> dict[str, Any]:
    """An identity, less what may differ between the build machine and the device.

    The two may have other operating systems. A graph that is not compiled yet suits any version.
    """
    ignored = set[str]() if is_compiled else {"version", "devices", "host", "calibration"}
    ignored |= {"devices"} if cross_compiled else set()
    providers = [
        {key: value for key, value in each.items() if key not in ignored}
        | {"settings": {key: _without_system(value) for key, value in each["settings"].items()}}
        for each in identity["providers"]
    ]
    release = identity["onnxruntime"][0] if is_compiled else None
    return {**identity, "onnxruntime": release, "providers": providers}


def _without_system(value: str) -> str:
    """`libQnnHtp.so` and `QnnHtp.dll` are one library."""
    return found[1] if (found := _LIBRARY.fullmatch(value)) else value
