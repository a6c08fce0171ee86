"""From a graph to something that runs on the user's providers. No model is needed for that."""

import re
import time
import weakref
from collections.abc import Callable, Set
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dynshape._errors import DynshapeError, ProviderError, warn
from dynshape._runtime import arena
from dynshape._runtime.capture import CannotCapture, Captured
from dynshape._runtime.device import Device
from dynshape._runtime.factory import Factory
from dynshape._runtime.job import Compiled, Job, Open, Opened, Run
from dynshape._runtime.options import NO_CPU, entry
from dynshape._runtime.ort import CPU, LOAD_ERRORS, native, placement_of, run_of
from dynshape._runtime.providers.spec import Form, ProviderOptions
from dynshape._runtime.runner import Runner
from dynshape._signals import ignoring, unless_signalled

# Together they join the sessions of a process into one group, in the order of their creation.
SHARE_CONTEXTS, STOP_SHARING = "ep.share_ep_contexts", "ep.stop_share_ep_contexts"


class Opening:
    """One static graph on its way to a session: its name, and its providers' options and folders.

    `key` is a hash that tells the graph from every other. `precompiled` says that the user's own
    model is an EPContext model, which may belong to a group that the user's options describe.
    """

    def __init__(
        self, factory: Factory, label: str, key: str = "", *, precompiled: bool = False
    ) -> None:
        self.label, self.key = label, key
        self.captures = factory.captures
        self.dump_folder: Path | None = None
        self._factory = factory
        self._precompiled = precompiled

    @property
    def name(self) -> str:
        # A label holds names from the model, which must not steer a path.
        words = re.findall(r"[A-Za-z0-9_=]+", self.label[:48])
        return "-".join([*words, self.key[:12]])

    def opener(self, home: Path | None = None, operators: Set[str] = frozenset()) -> Open:
        """Makes sessions for this graph. Providers keep their own caches in `home`, if given."""
        settings, ours = self._settings(home), self._entries()
        for provider in self._factory.providers:
            settings[provider.name] = provider.spec.fit_options(settings[provider.name], operators)
        return lambda graph, entries, **fields: self._factory.open(
            graph, settings, {**ours, **entries}, **fields
        )

    def own_dumps(self) -> list[Path]:
        """The folders outside `dump_dir` where providers were told to dump this bucket."""
        providers = self._factory.providers
        homes = (p.spec.own_dump and p.spec.own_dump.asked_for(p.settings) for p in providers)
        return [home / self.name for home in homes if home]

    @property
    def _gave_up_capture(self) -> bool:
        return self._factory.captures and not self.captures

    def _entries(self) -> dict[str, object]:
        """The session entries of the user's that this bucket must do without."""
        unwanted = [] if self._precompiled else [SHARE_CONTEXTS, STOP_SHARING]
        if self._gave_up_capture:
            captures = (provider.spec.capture for provider in self._factory.providers)
            unwanted += [each.entry for each in captures if each and each.entry]
        return {key: 0 for key in unwanted if entry(self._factory.options, key)}

    def _settings(self, home: Path | None) -> dict[str, ProviderOptions]:
        """Providers' own files are not safe across buckets, so each bucket gets its folders."""
        result = {}
        for index, provider in enumerate(self._factory.providers):
            settings, spec = provider.settings, provider.spec
            folders = {}
            if cache := spec.own_cache:
                asked = cache.asked_for(settings)
                folders[cache] = home / str(index) if home else asked and asked / self.name
            if dump := spec.own_dump:
                asked = dump.asked_for(settings)
                ours = None if dump.switch in settings else self.dump_folder
                folders[dump] = asked / self.name if asked else ours
            for option, folder in folders.items():
                if folder:
                    # A provider reports a folder that it cannot use, or does without.
                    with ignoring(OSError):
                        folder.mkdir(parents=True, exist_ok=True)
                    settings = option.redirect(settings, folder.absolute(), spec.spell(True))
            if not home and not self.dump_folder:
                settings = dict.fromkeys(spec.litter, "0") | settings
            if spec.key_option:
                settings = settings | {spec.key_option: self.key[:20]}
            if self._gave_up_capture and spec.capture and spec.capture.option:
                settings = settings | {spec.capture.option: spec.spell(False)}
            result[provider.name] = settings
        return result


class Loader:
    """Runs graphs on one set of providers. Its methods may be called from several threads."""

    def __init__(self, factory: Factory) -> None:
        self._factory, first = factory, factory.first
        self._warn = _Warnings()
        self.session_options = factory.options
        self.providers = factory.names
        settings = {provider.name: provider.settings for provider in factory.providers}
        self.provider_options = {name: settings.get(name, {}) for name in self.providers}
        self.allows_cpu = factory.allows_cpu
        open_plain = partial(factory.open_plain, first)
        self._device = Device(first, open_plain, factory.exclusive) if first.spec.memory else None
        self.runs_in_place = first.spec.runs_in_place and not factory.captures
        # Only the CPU's attention kernel is known to be right on a cache that it writes into.
        in_place = self.runs_in_place and not first.spec.memory
        self.target = replace(
            first.spec.target, optimized=factory.optimizes, writes_in_place=in_place
        )
        self._release = weakref.finalize(self, arena.release)
        self._release.atexit = False

    def load(
        self,
        graph: Path,
        form: Form,
        label: str,
        key: str,
        *,
        home: Path | None = None,
        operators: Set[str] = frozenset(),
    ) -> Compiled:
        """Load a graph that was saved in `form`, with its data files beside it.

        A graph in `Form.STATIC` also needs the folder of its providers' own caches, if it has one,
        and the operators of its nodes. Raises ProviderError.
        """
        opening = Opening(self._factory, label, key)
        as_it_is = {"graph_optimization_level": native.GraphOptimizationLevel.ORT_DISABLE_ALL}

        def open_() -> Opened:
            fields = as_it_is if form is Form.OPTIMIZED else {}
            session = loaded(lambda: opening.opener(home, operators)(graph, {}, **fields))
            return Opened(session, placement_of(session), cached=True)

        return self.ready(opening, open_)

    def load_on_cpu(self, graph: bytes | Path, **entries: object) -> Run:
        """A graph that is no bucket, and may be dynamic. Raises ProviderError."""
        context = "onnxruntime cannot load the graph on the CPU: "
        return run_of(loaded(lambda: self._factory.open_on_cpu(graph, entries), context))

    def ready(self, opening: Opening, open_: Callable[[], Opened]) -> Compiled:
        """Call `open_`, and prepare its session to run. If capture fails, it is called again."""
        factory, spec, started = self._factory, self._factory.first.spec, time.perf_counter()

        def compiled(opened: Opened, run: Run, run_in_place: Any = None) -> Compiled:
            session, placement, cached = opened
            seconds = time.perf_counter() - started
            return Compiled(run, cached, seconds, placement, session, run_in_place)

        if opening.captures and self._device:
            try:
                return compiled(*self._captured(open_, self._device))
            except CannotCapture as error:
                if factory.frozen:
                    raise ProviderError(f"Its graph cannot be captured, since {error}.") from error
                label, opening.captures = opening.label, False
                self._warn("capture", f"The bucket {label} runs without capture, since {error}.")
        opened = open_()
        runner = Runner(opened.session, factory.exclusive, spec.vector_scalars)
        if spec.compiles_in_first_run:
            runner.run_once()
        direct = not (self._device or factory.exclusive or runner.vectors)
        run = runner.run_on_host_feeds if direct else runner.run
        return compiled(opened, run, runner.run_in_place)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """An array that buckets can be fed, in the provider's own memory if it has any."""
        return self._device.zeros(shape, dtype) if self._device else np.zeros(shape, dtype)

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

    def configuration(self) -> dict[str, Any]:
        """`sess_options`, `providers` and `provider_options`, in a form that pickles."""
        return self._factory.configuration()

    def close(self) -> None:
        """Graphs that are loaded keep working."""
        self._release()

    def _captured(self, open_: Callable[[], Opened], device: Device) -> tuple[Opened, Run]:
        try:
            opened = open_()
        except ProviderError as error:
            if "graph capture" not in str(error):
                raise
            raise CannotCapture("it has control flow, or nodes that stay on the CPU") from error
        capture = self._factory.first.spec.capture
        one_thread = bool(capture and capture.one_thread)
        return opened, Captured(opened.session, device, one_thread).run


def loaded(make: Callable[[], Any], context: str = "") -> Any:
    """The session that `make` returns. Whatever onnxruntime raises becomes a ProviderError."""
    try:
        return make()
    except DynshapeError:
        raise
    except unless_signalled(*LOAD_ERRORS) as error:
        raise ProviderError(f"{context}{error}") from error


class _Warnings:
    """Gives one warning on each topic."""

    def __init__(self) -> None:
        self._given: dict[str, object] = {}

    def __call__(self, topic: str, message: str) -> None:
        if self._given.setdefault(topic, mine := object()) is mine:  # One step, for threads.
            warn(message)
