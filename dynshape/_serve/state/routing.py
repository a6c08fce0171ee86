"""The routes of a model with state: those of any model, and pieces for a long prompt."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from dynshape._compile.passes import Graph, Shapes, Static
from dynshape._config.state import StateNames
from dynshape._errors import ShapeError
from dynshape._plan import Plan, Policy
from dynshape._plan.state import StateShapes
from dynshape._runtime import RUN_ERRORS, fork, quietly
from dynshape._serve.feeds import FeedError, checked
from dynshape._serve.padded import Padded
from dynshape._serve.resources import Resources
from dynshape._serve.router import Router, Routing
from dynshape._serve.routes import Feeds, Route
from dynshape._serve.state.appending import Appending
from dynshape._serve.state.crew import Crew
from dynshape._serve.state.keeping import Keeping
from dynshape._serve.state.pieces import Cutter, InPieces, Joints
from dynshape._serve.state.sample import made_up, masking_of
from dynshape._serve.state.trial import (
    Verdict,
    is_steady,
    needs_a_twin,
    side_by_side,
    tolerance_for,
    tried,
    with_another_end,
)
from dynshape._sizes import Point

_TRIAL_ON_CPU = 8  # Tokens, for a session with no graph that takes more than one.
_MOST_VERDICTS = 16
_REJECTIONS: tuple[type[Exception], ...] = (*RUN_ERRORS, ShapeError)


class KeepingRouter(Router):
    """The router of a model with state, or of one of its branches."""

    def __init__(self, resources: Resources, graph: Graph, policy: Policy) -> None:
        super().__init__(resources, graph, policy)
        self._keeping: dict[Static, Keeping] = {}
        self._crew = Crew(resources.backend.session_options.intra_op_num_threads)
        resources.on_close.callback(self._keeping.clear)
        resources.on_close.callback(self._crew.close)

    def padded(
        self, plan: Plan, stage: Static, real: Mapping[str, int], bucket: Mapping[str, int]
    ) -> Padded:
        if not stage.kept:
            return super().padded(plan, stage, real, bucket)
        if stage not in self._keeping:
            zeros = self.resources.backend.zeros
            self._keeping.setdefault(stage, Keeping(stage, stage.kept, zeros, self._in_general))
        keeping, graphs, point = self._keeping[stage], self.resources.graphs, Point(real, bucket)
        slot = graphs.slot(plan, stage, bucket)
        return Appending(
            keeping.shapes(point),
            slot,
            graphs,
            keeping=keeping,
            crew=self._crew,
            rooms=keeping.rooms(slot, point),
            lengths=keeping.lengths(point),
            if_not_finite=self._not_finite if stage.program.trusting else None,
        )

    def _in_general(self, feeds: Feeds) -> Route:
        self.resources.fallbacks.note(
            "state in place",
            "The rows of a request have unequal lengths, so this model writes into the middle of "
            "its cache. Such requests take further graphs, which copy the cache at each step.",
        )
        return self._stateless.route(*checked(self.signature, feeds))

    @cached_property
    def _stateless(self) -> Router:
        return Router(self.resources, self.graph, replace(self.policy, state=StateNames()))


class StateRouter:
    """Cuts a long prompt. It stands above the branches, since its pieces may take several."""

    def __init__(
        self, inner: Routing, state: StateShapes, resources: Resources, graph: Graph, policy: Policy
    ) -> None:
        self.state, self.plans = state, inner.plans
        self._inner, self._graph = inner, graph
        self._on_cpu = resources.cpu.of(graph, lambda: graph.model.proto)
        self._tolerance = tolerance_for(graph, is_accelerated=len(resources.backend.providers) > 1)
        plan = state.plan
        limited = state.token_dims.keys() & plan.maxima.keys() if policy.overflow == "split" else ()
        self._cutters = [Cutter(state, n) for n in limited if not plan.analysis.is_independent(n)]
        self._verdicts: dict[tuple[str, bytes], Verdict] = {}  # By dim and kind of mask.
        self._lock = fork.lock()

    def route(self, feeds: Feeds, shapes: Shapes) -> Route:
        for cutter in self._cutters:
            if cutter.count(feeds) > 1 and len(lengths := self._lengths(cutter, shapes)) > 1:
                self._refuse_misfit(cutter, shapes)
                joints = partial(self._joints, cutter, lengths[0])
                return InPieces(cutter, lengths, self._piece, joints)
        return self._inner.route(feeds, shapes)

    def warm_routes(self) -> list[Padded]:
        return list(self._inner.warm_routes())

    def _piece(self, names: list[str], feeds: dict[str, Any], options: Any) -> list[Any]:
        return self._inner.route(*checked(self.state.signature, feeds)).run(names, feeds, options)

    def _lengths(self, cutter: Cutter, shapes: Shapes) -> list[int]:
        """Each piece is as long as a bucket allows, beside the cache that it then finds."""
        plan, sizes = self.state.plan, self.state.sizes(shapes)
        combinations = [c for each in plan.combinations.values() for c in each if cutter.dim in c]
        left, lengths = sizes.pop(cutter.dim), []
        while left:
            holding = (c for c in combinations if all(sizes.get(n, 0) <= c[n] for n in c))
            most = max((c[cutter.dim] for c in holding), default=plan.maxima[cutter.dim][0])
            lengths.append(length := min(left, most))
            left -= length
            sizes |= {name: sizes[name] + length for name in self.state.cache_dims & sizes.keys()}
        return lengths

    def _refuse_misfit(self, cutter: Cutter, shapes: Shapes) -> None:
        """Cutting could hide that the inputs disagree, and would find a full context late."""
        state, plan, sizes = self.state, self.state.plan, self.state.sizes(shapes)
        for each, axis, name in state.signature.axes():
            size = (shapes[each.name] or ())[axis]
            if axis in cutter.axes.get(each.name, ()) and size != sizes[name]:
                raise FeedError(f"{name} is {size} in {each.name}, and {sizes[name]} elsewhere.")
            if axis in cutter.axes.get(each.name, ()) and size < sizes[cutter.dim]:
                raise FeedError(f"{each.name} is too short for {sizes[cutter.dim]} new positions.")
        for name, (most, _) in plan.maxima.items():
            if name not in plan.analysis.free and sizes.get(name, 0) > most:
                raise plan.overflow(name, sizes[name])

    def _joints(self, cutter: Cutter, most: int, names: list[str], feeds: Feeds) -> Joints:
        kind = cutter.dim, b"".join(x.tobytes() for x in masking_of(cutter, feeds).values())
        with self._lock:
            if kind not in self._verdicts:
                if len(self._verdicts) >= _MOST_VERDICTS:
                    self._verdicts.clear()
                self._verdicts[kind] = self._tried(cutter, most, feeds)
            verdict = self._verdicts[kind]
        if differing := verdict.differing.intersection([*names, *self.state.outputs]):
            why = (
                f", and in pieces the model gives another {min(differing)} than it does whole, as "
                "one does that looks at later positions, takes the sum of a mask for its length, "
                "or quantises all positions by one scale"
            )
            raise self.state.plan.overflow(cutter.dim, cutter.count(feeds), why)
        return verdict.joints

    def _tried(self, cutter: Cutter, most: int, feeds: Feeds) -> Verdict:
        plan, count = self.state.plan, cutter.count(feeds)
        run, names = self._piece if most > 1 else self._on_cpu, self._graph.outputs
        length = most if most > 1 else min(count, _TRIAL_ON_CPU)
        sample = made_up(cutter, feeds, length)

        def results(request: Feeds) -> Feeds:
            return dict(zip(names, run(names, dict(request), quietly()), strict=True))

        try:
            twins = (whole := results(sample)), whole
            if needs_a_twin(self._tolerance):
                twin = with_another_end(cutter, sample, made_up(cutter, feeds, length, seed=1))
                if len(plan.analysis.stages) == 1 and is_steady(self._graph):
                    twins = whole, results(twin)
                else:
                    twins = side_by_side(cutter, self._on_cpu, whole, (sample, twin))
            return tried(cutter, whole, twins, self._piece, sample, most, self._tolerance)
        except _REJECTIONS as error:
            why = f", and a trial of the model in pieces failed ({error})"
            raise plan.overflow(cutter.dim, count, why) from error
