"""What stands behind a session: a model that is analysed and compiled for each bucket."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from onnx import ModelProto
from tqdm import tqdm

from dynshape._analysis import Shapes, Signature
from dynshape._ir.target import Target
from dynshape._model import Model
from dynshape._plan import Policy
from dynshape._runtime import Backend
from dynshape._serve import warmup
from dynshape._serve.buffers import ElementCounts, Feeds
from dynshape._serve.compiler import Compiler, checked_fills
from dynshape._serve.graph import graph_of
from dynshape._serve.router import Router
from dynshape._serve.routes import Route
from dynshape._serve.stats import BucketStats


class Engine(Protocol):
    proto: ModelProto
    signature: Signature
    elements: ElementCounts
    providers: list[str]
    provider_options: dict[str, Any]
    session_options: Any

    @property
    def settled(self) -> bool:
        """Whether a route that is chosen now will stay the best."""

    def route(self, feeds: Feeds, shapes: Shapes) -> Route: ...

    def warm(self, background: bool, run: bool, progress: bool) -> threading.Thread | None: ...

    def buckets(self) -> tuple[BucketStats, ...]: ...

    def configuration(self) -> dict[str, Any]: ...

    def close(self) -> None: ...


class DynamicEngine:
    """The engine of a dynamic model."""

    def __init__(
        self, model: Model, backend: Backend, policy: Policy, max_loaded: int | None
    ) -> None:
        self.proto = model.proto
        self.signature = Signature.of(model.proto.graph)
        self.providers = backend.providers
        self.provider_options: dict[str, Any] = backend.provider_options
        self.session_options = backend.session_options
        fills = checked_fills(self.signature, policy.pad_values)
        target = Target(True, True, True) if backend.saturates else Target()
        self.compiler = Compiler(graph_of(model, target), backend, max_loaded, fills)
        policy = replace(policy, allows_cpu=backend.allows_cpu)
        self.router = Router(self.compiler, self.signature, policy)
        self.route: Callable[[Feeds, Shapes], Route] = self.router.route
        self.elements = self.compiler.elements
        self._open = True

    @property
    def settled(self) -> bool:
        return not self.router.warming

    def warm(self, background: bool, run: bool, progress: bool) -> threading.Thread | None:
        tasks = warmup.tasks_of(self.router)
        shown = tqdm(tasks, "Compiling", unit="bucket") if progress else tasks
        if background:
            return warmup.warm_in_background(self.router, shown, run, lambda: self._open)
        warmup.warm(self.router, shown, run)
        return None

    def buckets(self) -> tuple[BucketStats, ...]:
        return self.compiler.bucket_stats()

    def configuration(self) -> dict[str, Any]:
        source = self.compiler.graph.model.source
        return {"path_or_bytes": source, **self.compiler.backend.configuration()}

    def close(self) -> None:
        self._open = False
        self.compiler.close()
