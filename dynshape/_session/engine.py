"""What stands behind a session: a model that is analysed, and compiled for each bucket."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

from onnx import ModelProto
from tqdm import tqdm

from dynshape._compile.passes import Graph, Shapes, Signature
from dynshape._config.buckets import Fixed
from dynshape._config.settings import Setting, Source
from dynshape._model import Model
from dynshape._plan import Policy
from dynshape._plan.state import StateShapes, with_state_pinned
from dynshape._runtime.compiling import Backend
from dynshape._serve.branched import by_branch
from dynshape._serve.buffers import check_fills
from dynshape._serve.graph import graph_of
from dynshape._serve.lora import WithAdapters
from dynshape._serve.merging.router import MergingRouter
from dynshape._serve.padded import Padded
from dynshape._serve.resources import Resources
from dynshape._serve.router import Router, Routing
from dynshape._serve.routes import Feeds, Route
from dynshape._serve.state.routing import KeepingRouter, StateRouter
from dynshape._serve.stats import BucketStats, Counts
from dynshape._serve.warmup import load_together, warm
from dynshape._session.metadata import Interface


class Engine(Protocol):
    proto: ModelProto
    signature: Signature
    interface: Interface
    counts: Counts
    providers: list[str]
    provider_options: dict[str, Any]
    session_options: Any
    state: StateShapes | None

    def route(self, feeds: Feeds, shapes: Shapes) -> Route: ...

    def warm(self, run: bool, progress: bool) -> None: ...

    def link(self) -> None: ...

    def warm_in_background(
        self, run: bool, progress: bool, going: Callable[[], bool]
    ) -> threading.Thread | None: ...

    def buckets(self) -> tuple[BucketStats, ...]: ...

    def sessions(self) -> list[Any]:
        """onnxruntime's, of the loaded graphs. The one that ran last comes first."""

    def for_each(self, action: Callable[[Any], object]) -> None:
        """Apply `action` to each of those sessions, and to each later one."""

    def configuration(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class DynamicEngine:
    """The engine of a model with dynamic axes."""

    def __init__(self, model: Model, backend: Backend, policy: Policy) -> None:
        self.model, self.proto = model, model.proto
        self.signature = Signature.of(model.proto.graph)
        self.interface = Interface.of(model.proto, backend.inspected())
        self.policy = policy = _with_overrides(policy, backend.overrides)
        self.providers = backend.providers
        self.provider_options: dict[str, Any] = backend.provider_options
        self.session_options = backend.session_options
        check_fills(self.signature, policy.pad_values)
        self.resources = Resources(backend, policy)
        self.counts = self.resources.graphs.counts
        policy = replace(policy, allows_cpu=backend.allows_cpu)
        graph = graph_of(model, backend.target, backend.archive)
        policy = with_state_pinned(graph, policy)
        self.routing = by_branch(graph, policy, self._routing_for)
        self.state: StateShapes | None = None
        if policy.state.pinned:
            self.state = StateShapes(graph, policy.state.pinned, self.routing.plans)
            self.routing = StateRouter(self.routing, self.state, self.resources, graph, policy)

    def route(self, feeds: Feeds, shapes: Shapes) -> Route:
        route = self.routing.route(feeds, shapes)
        if self.signature.overridable:
            return WithAdapters(route, self.routing, self.signature, self.resources.cpu)
        return route

    def warm(self, run: bool, progress: bool) -> None:
        backend = self.resources.backend
        if backend.cache_dir and self.policy.max_loaded is None:
            load_together([r for r in self.routing.warm_routes() if backend.is_stored(r.slot.job)])
        warm(self._warm_routes(progress), run)

    def link(self) -> None:
        self.resources.backend.link(route.slot.job for route in self.routing.warm_routes())

    def warm_in_background(
        self, run: bool, progress: bool, going: Callable[[], bool]
    ) -> threading.Thread:
        background = self.resources.background
        routes = self._warm_routes(progress)
        return background.warm(lambda: warm(routes, run, lambda: going() and background.wanted))

    def buckets(self) -> tuple[BucketStats, ...]:
        return self.resources.graphs.stats()

    def sessions(self) -> list[Any]:
        slots = sorted(self.resources.graphs.pool.slots(), key=lambda slot: -slot.used)
        return [compiled.session for slot in slots if (compiled := slot.compiled)]

    def for_each(self, action: Callable[[Any], object]) -> None:
        self.resources.graphs.pool.for_each(action)

    def configuration(self) -> dict[str, Any]:
        return {"path_or_bytes": self.model.source, **self.resources.backend.configuration()}

    def close(self) -> None:
        self.resources.close()
        self.model.close()

    def _routing_for(self, graph: Graph, policy: Policy) -> Routing:
        """Of the model, or of one of its branches."""
        if policy.state.pinned:  # Its graphs keep each stream's state in place, so they hold one.
            return KeepingRouter(self.resources, graph, policy)
        return (MergingRouter if policy.merge else Router)(self.resources, graph, policy)

    def _warm_routes(self, progress: bool) -> Iterable[Padded]:
        routes = self.routing.warm_routes()
        return tqdm(routes, "Compiling", unit="bucket") if progress else routes


def _with_overrides(policy: Policy, overrides: Mapping[str, int]) -> Policy:
    """A free-dimension override in the session options is the one bucket of its dim."""
    settings = (
        Setting(axis, Fixed((size,)), Source.SESSION_OPTIONS, f"the override of {axis}")
        for axis, size in overrides.items()
    )
    return replace(policy, settings=(*policy.settings, *settings))
