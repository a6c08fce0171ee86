"""Choosing, once for each new request shape, how such requests are served."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from dynshape._compile.passes import Graph, Host, Shapes, Signature, Static
from dynshape._errors import DynshapeError
from dynshape._plan import Plan, Policy, make_plan
from dynshape._plan.branches import other_sides
from dynshape._plan.notices import dispute, fallback_notice
from dynshape._plan.samples import sample_feeds
from dynshape._plan.spare import spare_room
from dynshape._plan.specialize import host_model
from dynshape._runtime import RUN_ERRORS, Run, Slot, fork, quietly
from dynshape._serve.adaptive import Adapter
from dynshape._serve.buffers import PaddedShapes
from dynshape._serve.cpu import OnCpu
from dynshape._serve.cut import Cut
from dynshape._serve.feeds import FeedError, checked, describe, disagreement
from dynshape._serve.padded import Padded
from dynshape._serve.resources import Resources
from dynshape._serve.routes import Feeds, Route, UnlessRefused, WhenReady, is_ready
from dynshape._serve.spare import Trimmed
from dynshape._serve.staged import Staged
from dynshape._serve.tiled import Tiler
from dynshape._sizes import Point

_MOST_PLANS = 32
_REJECTIONS: tuple[type[Exception], ...] = (*RUN_ERRORS, RuntimeError)
_SEE_EXPLAIN = "`dynshape explain` lists what the model needs of its sizes."


class Routing(Protocol):
    """What a session asks of a `Router`, or of something that is built on routers."""

    @property
    def plans(self) -> Sequence[Plan]:
        """Those of ordinary requests."""

    def route(self, feeds: Feeds, shapes: Shapes, /) -> Route: ...

    def warm_routes(self) -> Sequence[Padded]:
        """A route through each graph that warm-up makes, for a request that fills it."""


class Router:
    """The first plan serves ordinary requests. One that breaks its assumptions, but that the model
    accepts, gets a plan of its own kind or, failing that, a compile at its own size.
    """

    def __init__(self, resources: Resources, graph: Graph, policy: Policy) -> None:
        self.resources, self.graph, self.policy = resources, graph, policy
        self._fallbacks = resources.fallbacks
        self.signature = Signature.of(graph.proto)
        self.plan = self._accepted(make_plan(graph, self.signature, policy))
        self.plans = [self.plan]
        self.on_cpu = OnCpu(
            resources.cpu.of(graph, lambda: graph.model.proto), resources.graphs.counts
        )
        self._tiler = Tiler(self.within)
        self._spare_room = spare_room(graph, self.plan.analysis)
        self._all_plans = [self.plan]
        self._cannot_be_empty: set[frozenset[str]] = set()
        self._lock = fork.lock()
        self._adapters: dict[Static, Adapter] = {}

    def route(self, feeds: Feeds, shapes: Shapes) -> Route:
        route = (
            self._trimmed(shapes) or self._by_known_plan(shapes) or self._by_new_plan(feeds, shapes)
        )
        if any(s.program.drops_checks for p in self._all_plans for s in p.analysis.statics):
            self._ask_model(feeds, shapes, "a node does not take these inputs")
        if self.policy.while_compiling == "cpu":
            return WhenReady(route, partial(self.while_compiling, route))
        return route

    def warm_routes(self) -> list[Padded]:
        plan = self.plan
        wanted = [(plan, s, b, b) for s in plan.analysis.statics for b in plan.buckets(s)]
        routes: dict[Slot, Padded] = {}
        for plan, stage, real, bucket in (*wanted, *self._other_branches()):
            route = self.padded(plan, stage, real, bucket)
            routes.setdefault(route.slot, route)
            if adapter := self._adapter(plan, stage):
                adapter.expect(bucket)
        return list(routes.values())

    def within(self, plan: Plan, sizes: Mapping[str, int]) -> Route:
        """The route for sizes that meet the plan's requirements."""
        self._check_overflow(plan := plan.narrowed(sizes), sizes)
        analysis, stages = plan.analysis, plan.analysis.stages
        if fault := dispute(analysis):
            return self._never_static(fault)
        if (name := plan.excess(sizes)) and self.policy.overflow == "split":
            return self._oversized(plan, sizes, name)
        if len(stages) == 1 and isinstance(stages[0], Static):
            route = self.static(plan, stages[0], sizes)
        else:
            route = Staged(self, plan, sizes)
        is_usual = analysis is self.plan.analysis
        if is_usual and not (analysis.leaks and analysis.has_empty_tensor(sizes)):
            return route
        return UnlessRefused(route, self._refused)

    def static(self, plan: Plan, stage: Static, real: Mapping[str, int]) -> Route:
        """The route of one stage, through the best bucket for these sizes."""
        from_data = real.keys() - plan.analysis.signature.dims
        self._check_overflow(plan, {name: real[name] for name in from_data})
        if (bucket := plan.bucket(stage, real)) is None:
            bucket = {name: real[name] for name in plan.dims(stage)}
            cause = f"The model cannot run at any bucket that holds {bucket}."
            effect = "Such requests are compiled at their own size."
            self._fallbacks.slower("no bucket", cause, effect, _SEE_EXPLAIN)
        adapter = self._adapter(plan, stage)
        route = adapter.route(real, bucket) if adapter else self.padded(plan, stage, real, bucket)
        if self.resources.background.warming and not is_ready(route):
            return WhenReady(route, partial(self._stand_in, plan, stage, real))
        return route

    def padded(
        self, plan: Plan, stage: Static, real: Mapping[str, int], bucket: Mapping[str, int]
    ) -> Padded:
        graphs = self.resources.graphs
        return Padded(
            slot=graphs.slot(plan, stage, bucket),
            shapes=PaddedShapes.of(stage, Point(real, bucket), self.policy.pad_values),
            loader=graphs,
            recheck=self._not_finite if stage.program.trusting else None,
            checks_data=stage.checks_data,
            # What passes between stages can be far larger than a request.
            keeps_buffers=stage.inputs.keys() <= self.signature.inputs.keys(),
        )

    def host(self, stage: Host) -> Run:
        return self.resources.cpu.of(stage, partial(host_model, self.graph, stage))

    def off_plan(self, fault: str) -> Route:
        """For a request whose data breaks an assumption halfway through a split model."""
        self._fallbacks.to_cpu(fault, f"A request cannot be padded, as {fault}.", _SEE_EXPLAIN)
        return self.on_cpu

    def while_compiling(self, route: Route) -> Route | None:
        """A route to take instead of waiting for the graphs of this one."""
        if self.policy.while_compiling != "cpu" or is_ready(route):
            return None
        for slot in route.graphs():
            if not slot.compiled:
                self.resources.background.load(slot)
        return self.on_cpu

    def _adapter(self, plan: Plan, stage: Static) -> Adapter | None:
        if stage not in self._adapters and not plan.adaptive.isdisjoint(stage.dims):
            adapter = Adapter(self.resources, plan, stage, partial(self.padded, plan, stage))
            self._adapters.setdefault(stage, adapter)
        return self._adapters.get(stage)

    def _other_branches(
        self,
    ) -> Iterator[tuple[Plan, Static, Mapping[str, int], Mapping[str, int]]]:
        """The buckets of the branches that other sizes pick, if the model runs there at all."""
        for sizes in other_sides(self.plan):
            with suppress(DynshapeError):
                feeds = sample_feeds(self.signature, sizes, np.random.default_rng(0))
                self.route(*checked(self.signature, feeds))
            for plan in [
                each for each in self._all_plans if each.analysis.signature == self.signature
            ]:
                if not plan.analysis.broken(sizes):
                    for stage in plan.analysis.statics:
                        if stage.dims <= sizes.keys() and (bucket := plan.bucket(stage, sizes)):
                            yield plan, stage, sizes, bucket
                    break

    def _trimmed(self, shapes: Shapes) -> Route | None:
        if not (room := self._spare_room) or (sizes := self.signature.sizes(shapes)) is None:
            return None
        if (used := room.used(sizes)) is None:
            return None
        filled = sizes | {room.cache: used}
        if self.plan.analysis.broken(filled):
            return None
        return Trimmed(room, used, sizes[room.cache], self.within(self.plan, filled))

    def _by_new_plan(self, feeds: Feeds, shapes: Shapes) -> Route:
        fault = "its inputs are not as the model declares them"
        if (sizes := self.signature.sizes(shapes)) is not None:
            fault = self.plan.analysis.broken(sizes) or fault
        self._ask_model(feeds, shapes, fault)
        with self._lock:  # Another thread may have added the plan meanwhile.
            return self._by_known_plan(shapes) or self._unusual(shapes, fault)

    def _by_known_plan(self, shapes: Shapes) -> Route | None:
        for plan in self._all_plans:
            if (sizes := plan.analysis.signature.sizes(shapes)) is not None:
                if not plan.analysis.broken(sizes):
                    return self.within(plan, sizes)
                if plan is self.plan:  # Its ties may not hold, so no dim has another's maximum.
                    own = (n for n, (_, by) in plan.maxima.items() if plan.settings.get(n) is by)
                    self._check_overflow(plan, {name: sizes[name] for name in own if name in sizes})
        return None

    def _oversized(self, plan: Plan, sizes: Mapping[str, int], name: str) -> Route:
        if not plan.analysis.is_independent(name):
            return self._tiler.route(plan, sizes, name)
        most, parts = plan.maxima[name][0], []
        for size, count in ((most, sizes[name] // most), (sizes[name] % most, 1)):
            if size:
                part = plan.sizes_with(sizes, name, size)
                if fault := plan.analysis.broken(part):
                    raise plan.overflow(name, sizes[name], f", and in a part of it, {fault}")
                parts.append((size, count, self.within(plan, part)))
        return Cut(plan.analysis.statics[0], name, parts)

    def _check_overflow(self, plan: Plan, sizes: Mapping[str, int]) -> None:
        overflow = self.policy.overflow
        for name, (most, _) in plan.maxima.items():
            if sizes.get(name, 0) <= most:
                continue
            if overflow == "grow":
                message = f"{name} is {sizes[name]}, over its largest bucket, {most}, so it grows."
                self._fallbacks.note(("grow", name), message)
            elif overflow == "error":
                raise plan.overflow(name, sizes[name])
            elif not plan.analysis.is_independent(name):
                self._tiler.chain(plan, name, sizes[name])

    def _stand_in(self, plan: Plan, stage: Static, real: Mapping[str, int]) -> Route | None:
        """While a warm-up is on its way to the best bucket, a larger one that is ready."""
        loaded = self.resources.graphs.loaded(stage) if self.resources.background.warming else []
        usable = [bucket for bucket in loaded if plan.serves(stage, real, bucket)]
        best = min(usable, key=lambda bucket: math.prod(bucket.values()), default=None)
        return None if best is None else self.padded(plan, stage, real, best)

    def _ask_model(self, feeds: Feeds, shapes: Shapes, fault: str) -> None:
        try:
            self.on_cpu.uncounted(self.graph.outputs, dict(feeds), quietly())
        except _REJECTIONS as error:
            raise FeedError(
                f"The model rejects this request ({describe(shapes)}): "
                f"{disagreement(self.signature, shapes) or fault}. onnxruntime says: {error}"
            ) from error

    def _unusual(self, shapes: Shapes, fault: str) -> Route:
        signature = self.signature.fitted(shapes)
        sizes = signature.sizes(shapes) or {}
        empty = frozenset(name for name, size in sizes.items() if not size)
        is_empty = bool(empty)
        if len(self._all_plans) < _MOST_PLANS and empty not in self._cannot_be_empty:
            plan = make_plan(self.graph, signature, self.policy, witness=sizes)
            if self._has_new_leak(plan, empty) and plan.analysis.has_empty_tensor(sizes):
                is_empty = True  # onnxruntime is laxer than ONNX about empty tensors.
            elif broken := plan.analysis.broken(sizes):
                fault = broken
            else:
                self._all_plans = [*self._all_plans, self._accepted(plan)]
                return self.within(plan, sizes)
        cause = f"A request ({describe(shapes)}) cannot be padded exactly: {fault}."
        if is_empty:
            self._cannot_be_empty.update(filter(None, [empty]))
            # With only empty arrays and scalars, there is no work for the provider to do.
            if any(shape and all(shape) for shape in shapes.values()):
                self._fallbacks.to_cpu(fault, cause, "Only sizes that empty a tensor do this.")
            return self.on_cpu
        own = make_plan(self.graph, signature.frozen(shapes), Policy(allows_cpu=False), witness={})
        if unreliable := dispute(own.analysis):
            return self._never_static(unreliable)
        effect = "Such requests are compiled at their own size."
        self._fallbacks.slower(fault, cause, effect, _SEE_EXPLAIN)
        return UnlessRefused(self.padded(own, own.analysis.statics[0], sizes, sizes), self._refused)

    def _has_new_leak(self, plan: Plan, empty: frozenset[str]) -> bool:
        """Whether its leaks are other than the first plan's, or keep an empty dim unpadded."""
        leaking = {leak.origin for leak in plan.analysis.leaks}
        padded = bool(empty) and all(map(plan.analysis.is_padded, empty))
        return bool(leaking - {leak.origin for leak in self.plan.analysis.leaks if padded})

    def _never_static(self, fault: str) -> Route:
        self._fallbacks.to_cpu(
            fault, fault, "Export that node in another form, such as with explicit attributes."
        )
        return self.on_cpu

    def _refused(self) -> Route:
        cause = "onnxruntime refuses a static graph at the sizes of a request."
        self._fallbacks.to_cpu("refused", cause, "Look for an axis of size 0 or 1 in its tensors.")
        return self.on_cpu

    def _not_finite(self, feeds: Feeds) -> Route:
        cause = (
            "NaN or infinity in a request may have reached the padding, or an offset or a count "
            "in its data lies outside what the static graph covers."
        )
        if self._fallbacks.allows_cpu:
            self._fallbacks.to_cpu("nan", cause, "Look for them in the inputs.")
            return self.on_cpu
        self._fallbacks.note("nan", f"{cause} Such requests run again, in a graph of their own.")
        return self._fully_repaired.route(*checked(self.signature, feeds))

    @cached_property
    def _fully_repaired(self) -> "Router":
        return type(self)(self.resources, self.graph, replace(self.policy, trusts_nothing=True))

    def _accepted(self, plan: Plan) -> Plan:
        if notice := fallback_notice(plan.analysis):
            self._fallbacks.slower(notice.cause, notice.cause, notice.effect, notice.remedy)
        return plan
