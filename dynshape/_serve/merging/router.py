"""The routes of a session whose graphs hold several requests."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dynshape._compile.passes import Graph, Shapes
from dynshape._compile.passes.merging import merging_of
from dynshape._plan import Plan, Policy
from dynshape._runtime import Slot
from dynshape._serve.merging.queue import Queue
from dynshape._serve.merging.requests import Request, RequestShape
from dynshape._serve.merging.server import Server
from dynshape._serve.padded import Padded
from dynshape._serve.resources import Resources
from dynshape._serve.router import Router
from dynshape._serve.routes import Feeds, Route, WhenReady


@dataclass(frozen=True, slots=True)
class Merges:
    """Requests of one shape, which can share runs with any others of the same server."""

    shape: RequestShape
    server: Server
    queue: Queue

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        request = Request(self.shape, names, feeds, options)
        self.queue.run(request)
        return request.answer()

    def graphs(self) -> Iterable[Slot]:
        return (self.server.graphs.slot(self.shape.footprint.alone),)


class MergingRouter(Router):
    """Requests that the first plan does not fit, or that cannot be merged, run in turn."""

    def __init__(self, resources: Resources, graph: Graph, policy: Policy) -> None:
        super().__init__(resources, graph, policy)
        self._merged = merging_of(graph, self.plan.analysis, self.plan.constraints).merged
        if self._merged:
            meanwhile = self.on_cpu if policy.while_compiling == "cpu" else None
            self._server = Server(resources, self.plan, self._merged, self._not_finite, meanwhile)
            self._queue = Queue(self._server.serve)

    def route(self, feeds: Feeds, shapes: Shapes) -> Route:
        route = super().route(feeds, shapes)
        # Which graph a request waits for depends on its neighbours, so the server sees to that.
        if isinstance(route, WhenReady) and isinstance(route.route, Merges):
            return route.route
        return route

    def within(self, plan: Plan, sizes: Mapping[str, int]) -> Route:
        if plan.analysis is not self.plan.analysis or not self._merged:
            return super().within(plan, sizes)
        batch = self._merged.scheme.batch
        piece, count = (plan.sizes_with(sizes, batch, 1), sizes[batch]) if batch else (sizes, 1)
        checked = sizes if self.policy.overflow == "error" else piece
        self._check_overflow(narrowed := self.plan.narrowed(checked), checked)
        too_large = self.policy.overflow == "split" and narrowed.excess(piece)
        merges = count and not too_large and not self._merged.analysis.broken(piece)
        if merges and (shape := self._server.shape_of(piece, count)):
            return Merges(shape, self._server, self._queue)
        return super().within(plan, sizes)

    def warm_routes(self) -> list[Padded]:
        if not self._merged:
            return super().warm_routes()
        stage, fits = self._merged.stage, self._merged.fits
        return [
            self._server.filled(each)
            if fits(each, each)
            else self.padded(self.plan, stage, each, each)
            for each in self.plan.buckets(stage)
        ]
