"""Turns static graphs into sessions on the user's providers."""

import logging
import os
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from dynshape._config.settings import provider_variable
from dynshape._errors import ConfigError, DynshapeError, ProviderError, warn
from dynshape._model import Model
from dynshape._model.files import digest_of_json
from dynshape._runtime import arena, dump
from dynshape._runtime.cache.cache import DEFAULT_MAX_BYTES, Cache
from dynshape._runtime.caching import Caching
from dynshape._runtime.capture import CannotCapture, Captured
from dynshape._runtime.compilation import Compilation
from dynshape._runtime.device import Device
from dynshape._runtime.factory import Factory
from dynshape._runtime.inspection import inspected, overridden_axes, with_free_dims
from dynshape._runtime.job import Compiled, Job, Opened, Placement, Run
from dynshape._runtime.options import NO_CPU
from dynshape._runtime.ort import CPU, LOAD_ERRORS, placement_of, run_of
from dynshape._runtime.providers.spec import Form
from dynshape._runtime.runner import Runner
from dynshape._runtime.sharing import Sharing
from dynshape._runtime.weights import linked

log = logging.getLogger(__name__)

_SEE_GRAPH = "Pass dump_dir to see its graph."


class Backend:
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
        self._warn = _Warnings()
        self.dump_dir = _folder("dump_dir", dump_dir)
        self.cache_dir = _folder("cache_dir", cache_dir)
        self._factory = factory = Factory(
            model.proto, sess_options, providers, provider_options, disabled_optimizers
        )
        self.session_options = factory.options
        self.providers = factory.names
        settings = {provider.name: provider.settings for provider in factory.providers}
        self.provider_options = {name: settings.get(name, {}) for name in self.providers}
        self.allows_cpu = factory.allows_cpu
        self.overrides: dict[str, int] = {}  # Known once the model is `inspected`.
        self.target = replace(factory.first.spec.target, optimized=factory.optimizes)
        # Hashing the weights takes time, and is needless if no file is named after them.
        names_files = self.cache_dir or self.dump_dir or self.providers != [CPU]
        # All that compiled code depends on, apart from its static graph.
        self._context = (
            digest_of_json([model.fingerprint, factory.identity()]) if names_files else ""
        )
        self._caching = self._start_caching(self.cache_dir, _cap(cache_max_bytes))
        self.archive = self._caching.archive if self._caching else None
        shares = factory.first.spec.form is Form.OPTIMIZED and not factory.frozen
        self._sharing = Sharing(model) if shares else None
        first = factory.first
        open_plain = partial(factory.open_plain, first)
        self._device = Device(first, open_plain, factory.exclusive) if first.spec.memory else None
        self.runs_in_place = first.spec.runs_in_place and not factory.captures
        # Only the CPU's attention kernel is known to be right on a cache that it writes into.
        in_place = self.runs_in_place and not first.spec.memory
        self.target = replace(self.target, writes_in_place=in_place)
        self._release = weakref.finalize(self, arena.release)
        self._release.atexit = False

    def compile(self, job: Job) -> Compiled:
        """Load the bucket from the cache, or compile it. Raises ProviderError if that fails."""
        started = time.perf_counter()
        compilation = Compilation(job, self._context, self._model, self._factory)
        if self.dump_dir:
            compilation.build()
            with self._dumping():
                dump.write_graph(self.dump_dir / compilation.name, self._model, compilation)
                compilation.dump_folder = self.dump_dir / compilation.name
        try:
            opened, run, run_in_place = self._ready(compilation)
        except ProviderError as error:
            message = (
                f"The bucket {job.label} failed to compile on {self._factory.first.name}: "
                f"{str(error).strip()}\nOther buckets are not affected. "
                + (
                    f"Its graph is in {compilation.dump_folder}."
                    if compilation.dump_folder
                    else _SEE_GRAPH
                )
            )
            self._describe(compilation, {}, error=str(error))
            raise ProviderError(message) from error.__cause__ or error
        seconds = time.perf_counter() - started
        log.info("%s %s in %.2f s", "Loaded" if opened.cached else "Compiled", job.label, seconds)
        self._describe(
            compilation, opened.placement, cached=opened.cached, seconds=round(seconds, 3)
        )
        return Compiled(run, opened.cached, seconds, opened.placement, opened.session, run_in_place)

    def link(self, jobs: Iterable[Job]) -> None:
        """Compile these buckets into one binary in the cache, from which they are then loaded."""
        if not (provider := self._factory.first).spec.links:
            raise ConfigError(f"{provider.name} cannot link buckets. Leave out link=True.")
        if not self._caching:
            raise ConfigError("A linked binary is kept in the cache. Pass cache_dir.")
        if group := [Compilation(job, self._context, self._model, self._factory) for job in jobs]:
            self._caching.link(group)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """An array that buckets can be fed, in the provider's own memory if it has any."""
        return self._device.zeros(shape, dtype) if self._device else np.zeros(shape, dtype)

    def is_stored(self, job: Job) -> bool:
        return self._caching is not None and self._caching.is_stored(job)

    def stored(self, family: str) -> list[tuple[Mapping[str, int], float]]:
        """The sizes of each bucket of a family that cache_dir holds, and its compile's seconds."""
        return self._caching.stored(family) if self._caching else []

    def warn_of_cpu_nodes(self, job: Job, compiled: Compiled) -> None:
        """Warn, once, if an accelerator left nodes to the CPU."""
        provider, left = self._factory.first.name, compiled.placement.get(CPU)
        if left and provider != CPU:
            total = sum(map(len, compiled.placement.values()))
            names = ", ".join(left[:5]) + (", ..." if len(left) > 5 else "")
            self._warn(
                "placement",
                f"{provider} left {len(left)} of the {total} nodes of the bucket {job.label} on "
                f"the CPU: {names}. The answers are right, but may be slow. stats() lists the "
                f"nodes; the session option {NO_CPU}=1 makes this an error.",
            )

    def inspected(self) -> Any | None:
        """A session to ask about the model. Raises ConfigError if onnxruntime refuses the model."""
        if session := inspected(self._model, self._factory):
            self.overrides = overridden_axes(self._model.proto, session)
        return session

    def on_cpu(self, proto: ModelProto) -> Run:
        """A graph that is no bucket, and may be dynamic. It is neither cached nor dumped."""
        proto = with_free_dims(proto) if self.overrides else proto
        try:
            return run_of(self._factory.open_on_cpu(*linked(self._model, proto)))
        except DynshapeError:
            raise
        except LOAD_ERRORS as error:
            raise ProviderError(f"onnxruntime cannot load the graph on the CPU: {error}") from error

    def configuration(self) -> dict[str, Any]:
        """`sess_options`, `providers` and `provider_options`, in a form that pickles."""
        return self._factory.configuration()

    def close(self) -> None:
        """Buckets that are loaded keep working."""
        if self._sharing:
            self._sharing.close()
        if self._caching:
            self._caching.links.close()
        self._release()

    def _ready(self, compilation: Compilation) -> tuple[Opened, Run, Any]:
        """The session, its `run` and its `run_in_place`."""
        factory = self._factory
        if compilation.captures and self._device:
            try:
                return self._captured(compilation, self._device)
            except CannotCapture as error:
                if factory.frozen:
                    raise ProviderError(f"Its graph cannot be captured, since {error}.") from error
                label, compilation.captures = compilation.job.label, False
                self._warn("capture", f"The bucket {label} runs without capture, since {error}.")
        opened = self._open_or_load(compilation)
        runner = Runner(opened.session, factory.exclusive, factory.first.spec.fit_feed)
        if factory.first.spec.compiles_in_first_run:
            runner.run_once()
        direct = not (self._device or factory.exclusive or factory.first.spec.fit_feed)
        run = runner.run_on_host_feeds if direct else runner.run
        return opened, run, runner.run_in_place

    def _captured(self, compilation: Compilation, device: Device) -> tuple[Opened, Run, None]:
        try:
            opened = self._open_or_load(compilation)
        except ProviderError as error:
            if "graph capture" not in str(error):
                raise
            raise CannotCapture("it has control flow, or nodes that stay on the CPU") from error
        capture = self._factory.first.spec.capture
        one_thread = bool(capture and capture.one_thread)
        return opened, Captured(opened.session, device, one_thread).run, None

    def _open_or_load(self, compilation: Compilation) -> Opened:
        if self._caching:
            return self._caching.open(compilation, self._open)
        return self._open(compilation)

    def _open(self, compilation: Compilation) -> Opened:
        proto, _ = compilation.build()
        if self._sharing and (shared := self._sharing.open(proto, compilation.opener())):
            return shared
        try:
            session = compilation.open_static(proto)
        except DynshapeError:
            raise
        except LOAD_ERRORS as error:
            raise ProviderError(error) from error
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
        return Caching(Cache(folder, max_bytes), self._model, provider, self._context, self._warn)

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
        except OSError as error:
            self._warn("dump", f"Cannot write to dump_dir {self.dump_dir}: {error}.")


class _Warnings:
    """Gives one warning on each topic."""

    def __init__(self) -> None:
        self._given: dict[str, object] = {}

    def __call__(self, topic: str, message: str) -> None:
        if self._given.setdefault(topic, mine := object()) is mine:  # One step, for threads.
            warn(message)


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
