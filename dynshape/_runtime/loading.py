"""From a graph to something that runs on the user's providers. No model is needed for that."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from dynshape._config.target import Target
from dynshape._errors import ConfigError, DynshapeError, ProviderError, warn
from dynshape._runtime import arena
from dynshape._runtime.capture import CannotCapture, Captured
from dynshape._runtime.device import Device
from dynshape._runtime.factory import Factory
from dynshape._runtime.job import Compiled, Job, Opened, Run, Saved, SizeGraph
from dynshape._runtime.opening import ONE_GROUP, Opening, open_group
from dynshape._runtime.options import NO_CPU
from dynshape._runtime.ort import (
    CPU,
    LOAD_ERRORS,
    assigned_nodes,
    half_kernels,
    placement_of,
    run_of,
)
from dynshape._runtime.runner import Runner
from dynshape._signals import unless_signalled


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
        self.is_cpu = first.name == CPU
        open_plain = partial(factory.open_plain, first)
        self._device = Device(first, open_plain, factory.exclusive) if first.spec.memory else None
        self.runs_in_place = first.spec.runs_in_place and not factory.captures
        self._release = weakref.finalize(self, arena.release)
        self._release.atexit = False

    def load(self, folder: Path, saved: Saved) -> Compiled:
        """Load a graph that `Backend.save` wrote. It writes nothing. Raises ProviderError."""
        opening = Opening(self._factory, saved.label, saved.key)
        graph, home = _inside(folder, saved.graph), _inside(folder, saved.home or ".")

        def open_() -> Opened:
            opener = opening.opener(home if saved.home else None, {*saved.operators})
            session = loaded(lambda: opener(graph, {}))
            placement = {provider: tuple(nodes) for provider, nodes in saved.placement.items()}
            return Opened(session, placement or placement_of(session), True, saved.verdict)

        return self.ready(opening, open_)

    def load_linked(self, folder: Path, group: Sequence[Saved]) -> list[Compiled]:
        """Load all the graphs that `Backend.save_linked` wrote. Raises ProviderError."""
        opening = Opening(self._factory, group[0].label, group[0].key)
        graphs = [_inside(folder, each.graph) for each in group]
        with ONE_GROUP:
            sessions = loaded(lambda: open_group(opening.opener(), graphs))
        return [
            self.ready(opening, partial(Opened, each, placement_of(each), True, saved.verdict))
            for each, saved in zip(sessions, group, strict=True)
        ]

    def load_on_cpu(
        self, graph: bytes | Path, entries: Mapping[str, object] | None = None, **fields: object
    ) -> Run:
        """A graph that is no bucket, and may be dynamic. Raises ProviderError."""
        return run_of(self._opened_on_cpu(graph, entries, **fields))

    def load_size_graph(
        self, graph: bytes | Path, entries: Mapping[str, object] | None = None
    ) -> SizeGraph:
        """It has no threads or profile of its own, since each bucket has one such small graph."""
        fields = {"intra_op_num_threads": 1, "enable_profiling": False}
        session = self._opened_on_cpu(graph, entries, **fields)
        run, names = run_of(session), [each.name for each in session.get_outputs()]
        return lambda sizes: dict(zip(names, run(names, {**sizes}, None), strict=True))

    def ready(self, opening: Opening, open_: Callable[[], Opened]) -> Compiled:
        """Call `open_`, and prepare its session to run. If capture fails, it is called again."""
        factory, spec, started = self._factory, self._factory.first.spec, time.perf_counter()

        def compiled(opened: Opened, run: Run, run_in_place: Any = None) -> Compiled:
            session, placement, cached, verdict = opened
            seconds = time.perf_counter() - started
            return Compiled(
                run, cached, seconds, placement, session, run_in_place, opening.key, verdict
            )

        if opening.captures and self._device:
            try:
                return compiled(*self._captured(open_, self._device))
            except CannotCapture as error:
                if factory.frozen:
                    raise ProviderError(f"Its graph cannot be captured, since {error}.") from error
                label, opening.captures = opening.label, False
                self._warn("capture", f"The bucket {label} runs without capture, since {error}.")
        opened = open_()
        runner = Runner(opened.session, factory.exclusive, spec)
        direct = not (self._device or factory.exclusive or runner.reshapes)
        run = runner.run_on_host_feeds if direct else runner.run
        return compiled(opened, run, runner.run_in_place)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """An array that buckets can be fed, in the provider's own memory if it has any."""
        return self._device.zeros(shape, dtype) if self._device else np.zeros(shape, dtype)

    def warn_of_cpu_nodes(self, job: Job, compiled: Compiled) -> None:
        """Warn, once, if an accelerator left nodes to the CPU."""
        provider, left = self._factory.first, compiled.placement.get(CPU)
        if not left or provider.name == CPU:
            return
        if provider.spec.offloads_quantizers and _only_quantizes_on_cpu(compiled.session):
            return
        total, most = sum(map(len, compiled.placement.values())), provider.spec.most_foreign_nodes
        names = ", ".join(left[:5]) + (", ..." if len(left) > 5 else "")
        cause = ""
        if most and len(left) == total > most:
            cause = f" It takes no node at all of a graph with more than {most} that it lacks."
        self._warn(
            "placement",
            f"{provider.name} left {len(left)} of the {total} nodes of the bucket {job.label} on "
            f"the CPU: {names}.{cause} The answers are right, but may be slow. stats() lists the "
            f"nodes; the session option {NO_CPU}=1 makes this an error.",
        )

    @cached_property
    def target(self) -> Target:
        """What the providers need of a new graph. A bundle never asks."""
        first = self._factory.first
        # Only the CPU's attention kernel is known to be right on a cache that it writes into.
        in_place = self.runs_in_place and not first.spec.memory
        halves = half_kernels() if first.name == CPU else None
        return replace(first.target, writes_in_place=in_place, half_kernels=halves)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """As JSON data, all that compiled code depends on but the graph. See `differences`."""
        return self._factory.identity()

    def configuration(self) -> dict[str, Any]:
        """`sess_options`, `providers` and `provider_options`, in a form that pickles."""
        return self._factory.configuration()

    def close(self) -> None:
        """Give back the shared arena's free memory. Graphs that are loaded keep working."""
        self._release()

    def _opened_on_cpu(
        self, graph: bytes | Path, entries: Mapping[str, object] | None, **fields: object
    ) -> Any:
        context = "onnxruntime cannot load the graph on the CPU: "
        return loaded(lambda: self._factory.open_on_cpu(graph, entries or {}, **fields), context)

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


def _inside(folder: Path, name: str) -> Path:
    """A path within `folder`. The name is checked, since anybody may have written it."""
    if "\0" in name or not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
        raise ConfigError(f"{name!r} leads outside the folder {folder}.")
    return path


def _only_quantizes_on_cpu(session: Any) -> bool:
    """Whether the CPU has no more to do than quantise the inputs and dequantise the outputs."""
    nodes = Counter(node.op_type for node in assigned_nodes(session).get(CPU, ()))
    ends = Counter(
        QuantizeLinear=len(session.get_inputs()), DequantizeLinear=len(session.get_outputs())
    )
    return bool(nodes) and nodes <= ends


class _Warnings:
    """Gives one warning on each topic."""

    def __init__(self) -> None:
        self._given: dict[str, object] = {}

    def __call__(self, topic: str, message: str) -> None:
        if self._given.setdefault(topic, mine := object()) is mine:  # One step, for threads.
            warn(message)
