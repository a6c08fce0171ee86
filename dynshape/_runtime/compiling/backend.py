"""Turns static graphs into sessions on the user's providers."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from onnx import ModelProto

from dynshape._config.settings import provider_variable
from dynshape._errors import ConfigError, ProviderError, logger
from dynshape._model import Model
from dynshape._model.files import digest_of_json
from dynshape._runtime.cache.cache import DEFAULT_MAX_BYTES, Cache
from dynshape._runtime.compiling import dump, saving
from dynshape._runtime.compiling.blame import blame
from dynshape._runtime.compiling.caching import Caching
from dynshape._runtime.compiling.compilation import Compilation
from dynshape._runtime.compiling.inspection import (
    harmful_optimizers,
    has_custom_operators,
    inspected,
    overridden_axes,
    with_free_dims,
)
from dynshape._runtime.compiling.sharing import WeightSharing
from dynshape._runtime.compiling.weights import linked
from dynshape._runtime.factory import Factory
from dynshape._runtime.job import Compiled, Job, Opened, Placement, Run, Saved, SizeGraph, Verdict
from dynshape._runtime.loading import Loader, loaded
from dynshape._runtime.ort import CPU, placement_of
from dynshape._runtime.providers.spec import Form
from dynshape._signals import unless_signalled

log = logger(__name__)

_SEE_GRAPH = "Pass dump_dir to see its graph."


class Backend(Loader):
    """One model on one set of providers. `compile` may be called from several threads."""

    def __init__(
        self,
        model: Model,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        cache_dir: Any = None,
        dump_dir: Any = None,
        cache_max_bytes: int | None = None,
        disabled_optimizers: Any = None,
    ) -> None:
        self._model = model
        self.dump_dir = _folder("dump_dir", dump_dir)
        self.cache_dir = _folder("cache_dir", cache_dir)
        factory = Factory(
            sess_options,
            providers,
            provider_options,
            disabled_optimizers,
            custom_operators=has_custom_operators(model.proto),
            harmful_on_cpu=partial(harmful_optimizers, model.proto),
        )
        super().__init__(factory)
        self.spec = factory.first.spec
        # An emulator writes a linked binary, but only the device itself loads one.
        has_npu = any(each.device.type.name == "NPU" for each in factory.first.devices)
        self.loads_linked = self.spec.links and has_npu
        self._weights = saving.Weights(model)
        self.overrides: dict[str, int] = {}  # Known once the model is `inspected`.
        # Hashing the weights takes time, and is needless if no file is named after them.
        names_files = self.cache_dir or self.dump_dir or self.providers != [CPU]
        # All that compiled code depends on, apart from its static graph.
        self._context = digest_of_json([model.fingerprint, self.identity]) if names_files else ""
        self._caching = self._start_caching(self.cache_dir, _cap(cache_max_bytes))
        self.archive = self._caching.archive if self._caching else None
        shares = factory.first.spec.form is Form.OPTIMIZED and not factory.frozen
        self._sharing = WeightSharing(model) if shares else None

    def compile(self, job: Job) -> Compiled:
        """Load the bucket from the cache, or compile it. Raises ProviderError if that fails."""
        started = time.perf_counter()
        compilation = self._compilation(job)
        if self.dump_dir:
            compilation.build()
            with self._dumping():
                dump.write_graph(self.dump_dir / compilation.name, self._model, compilation)
                compilation.dump_folder = self.dump_dir / compilation.name
        try:
            compiled = self.ready(compilation, partial(self._open_or_load, compilation))
        except ProviderError as error:
            message = (
                f"The bucket {job.label} failed to compile on {self._factory.first.name}: "
                f"{str(error).strip()}\n{blame(compilation, str(error))}"
                "Other buckets are not affected. "
                + (
                    f"Its graph is in {compilation.dump_folder}."
                    if compilation.dump_folder
                    else _SEE_GRAPH
                )
            )
            self._describe(compilation, {}, error=str(error))
            raise ProviderError(message) from error.__cause__ or error
        seconds = time.perf_counter() - started
        cached = compiled.cached
        log.info("%s %s in %.2f s", "Loaded" if cached else "Compiled", job.label, seconds)
        self._describe(compilation, compiled.placement, cached=cached, seconds=round(seconds, 3))
        return replace(compiled, seconds=seconds)

    def link(self, jobs: Iterable[Job]) -> None:
        """Compile these buckets into one binary in the cache, from which they are then loaded."""
        caching = self._linking_cache()
        if group := [*map(self._compilation, jobs)]:
            caching.link(group)

    def save(self, job: Job, folder: Path) -> Saved:
        """Put a bucket into `folder`, for `Loader.load`. It is compiled unless the cache has it.

        The CPU's optimised graphs suit one processor, and hold each weight twice, so its graphs
        are saved as they are.
        """
        caching, compilation = None, self._compilation(job)
        compilation.build()
        if self.spec.form is not Form.OPTIMIZED:
            caching = self._cache_for("A saved graph")
            if not caching.cache.find(compilation.key):
                self.compile(job)
        return saving.save(caching, self._weights, compilation, folder)

    def save_for_cpu(self, proto: ModelProto, path: Path) -> None:
        """Save a graph that is no bucket, beside the buckets that share its weights."""
        self._weights.save(with_free_dims(proto) if self.overrides else proto, path)

    def save_linked(self, jobs: Iterable[Job], folder: Path) -> list[Saved]:
        """Put these buckets into `folder` as one binary, for `Loader.load_linked`."""
        caching, group = self._linking_cache(), [*map(self._compilation, jobs)]
        return saving.save_linked(caching, group, folder)

    def is_stored(self, job: Job) -> bool:
        return self._caching is not None and self._caching.is_stored(job)

    def stored(self, family: str) -> list[tuple[Mapping[str, int], float]]:
        """The sizes of each bucket of a family that cache_dir holds, and its compile's seconds."""
        return self._caching.stored(family) if self._caching else []

    def inspected(self) -> Any | None:
        """A session that describes the model.

        Raises ConfigError if onnxruntime refuses the model.
        """
        if session := inspected(self._model, self._factory):
            self.overrides = overridden_axes(self._model.proto, session)
        return session

    def on_cpu(self, proto: ModelProto, **fields: object) -> Run:
        """A graph that is no bucket, and may be dynamic. It is neither cached nor dumped.

        `fields` replace those of the user's session options.
        """
        proto = with_free_dims(proto) if self.overrides else proto
        graph, entries = linked(self._model, proto)
        return self.load_on_cpu(graph, entries, **fields)

    def size_graph(self, proto: ModelProto) -> SizeGraph:
        return self.load_size_graph(*linked(self._model, proto))

    def for_trial(self, proto: ModelProto, label: str) -> Run:
        """A static graph on the provider, for a run or two. It is neither cached nor dumped."""
        proto = with_free_dims(proto) if self.overrides else proto
        compilation = self._compilation(Job(label, label, lambda: (proto, {})))
        compilation.captures = False
        return self.ready(compilation, partial(self._open, compilation)).run

    def keep(self, compiled: Compiled, verdict: Verdict) -> None:
        """Put the verdict of a bucket's check into the cache, if there is one."""
        if self._caching:
            self._caching.keep(compiled.key, verdict)

    def close(self) -> None:
        """Release what was kept for compiling. Buckets that are loaded keep working."""
        if self._sharing:
            self._sharing.close()
        if self._caching:
            self._caching.links.close()
        super().close()

    def _compilation(self, job: Job) -> Compilation:
        return Compilation(job, self._context, self._model, self._factory)

    def _linking_cache(self) -> Caching:
        if not (provider := self._factory.first).spec.links:
            raise ConfigError(f"{provider.name} cannot link buckets. Leave out link=True.")
        return self._cache_for("A linked binary")

    def _cache_for(self, what: str) -> Caching:
        if not self._caching:
            raise ConfigError(f"{what} is kept in the cache. Pass cache_dir.")
        return self._caching

    def _open_or_load(self, compilation: Compilation) -> Opened:
        if self._caching:
            return self._caching.open(compilation, self._open)
        return self._open(compilation)

    def _open(self, compilation: Compilation) -> Opened:
        proto, _ = compilation.build()
        if self._sharing and (shared := self._sharing.open(proto, compilation.opener())):
            return shared
        session = loaded(partial(compilation.open_static, proto))
        return Opened(session, placement_of(session))

    def _start_caching(self, folder: Path | None, max_bytes: int) -> Caching | None:
        if folder is None:
            return None
        if reason := self._factory.why_not_cached:
            self._warn("cache", f"cache_dir is not used, since {reason}")
            return None
        provider = self._factory.first
        for name in filter(provider_variable, provider.spec.cache_variables):
            self._warn(
                name,
                f"{name} makes {provider.name} keep its compiled code there instead of in "
                "cache_dir, where it would be checked and pruned. Unset the variable.",
            )
        cache = Cache(folder, max_bytes)
        return Caching(cache, self._model, provider, self._context, self.identity, self._warn)

    def _describe(self, compilation: Compilation, placement: Placement, **outcome: object) -> None:
        if compilation.dump_folder:
            with self._dumping():
                dump.write_description(
                    compilation.dump_folder,
                    compilation,
                    placement,
                    providers=self.providers,
                    **outcome,
                )

    @contextmanager
    def _dumping(self) -> Iterator[None]:
        try:
            yield
        except unless_signalled(OSError) as error:
            self._warn("dump", f"Cannot write to dump_dir {self.dump_dir}: {error}.")


def _folder(name: str, value: object) -> Path | None:
    if value is None or value == "":
        return None
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise ConfigError(f"{name} must be the path of a folder, not {value!r}.")
    return Path(os.fsdecode(value)).expanduser().absolute()


def _cap(value: object) -> int:
    if value is None:
        return DEFAULT_MAX_BYTES
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ConfigError(f"cache_max_bytes must be a whole number of bytes, not {value!r}.")
    return int(value)
