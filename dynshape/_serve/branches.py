"""Requests whose values choose a branch. Each branch is routed as a model of its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dynshape._errors import ShapeError
from dynshape._plan import Case, Change, Condition, Path, Shapes
from dynshape._runtime import RUN_ERRORS, quietly
from dynshape._serve.cases import CaseRouter
from dynshape._serve.feeds import FeedError
from dynshape._serve.resources import Resources
from dynshape._serve.stage import StageRouter
from dynshape._serve.work import Feeds, Route, Work

_MOST_TRUTHS = 4096


@dataclass(eq=False)
class _Decision:
    """A condition, what it gave for the values seen so far, and what lies on its two sides."""

    path: Path
    condition: Condition
    truths: dict[tuple[Any, ...], bool] = field(default_factory=dict)
    sides: dict[bool, "_Decision | CaseRouter"] = field(default_factory=dict)


class Branches:
    """The tree of a plan's decisions. For most models it is a single case."""

    def __init__(self, resources: Resources, cases: Sequence[Case]) -> None:
        self._resources = resources
        self.stages: dict[str, StageRouter] = {}
        top: dict[bool, _Decision | CaseRouter] = {}
        for case in cases:
            sides, side = top, True
            for depth, (condition, truth) in enumerate(case.when):
                decision = sides.setdefault(side, _Decision(case.when[:depth], condition))
                assert isinstance(decision, _Decision)
                sides, side = decision.sides, truth
            if isinstance(router := sides.get(side), CaseRouter):
                router.include(case)
            else:
                sides[side] = CaseRouter(resources, case, self.stages)
        self._root = top[True]

    def route(self, feeds: Feeds, shapes: Shapes) -> Route:
        root = self._root
        return root.route(feeds, shapes) if isinstance(root, CaseRouter) else Branched(self, shapes)

    def routers(self) -> Iterator[CaseRouter]:
        pending = [self._root]
        while pending:
            if isinstance(node := pending.pop(0), CaseRouter):
                yield node
            else:
                pending[:0] = list(node.sides.values())

    def router_of(self, case: Case) -> CaseRouter:
        """The router whose first case is this case of the plan."""
        return next(router for router in self.routers() if router.first is case)

    def taken_by(self, feeds: Feeds) -> CaseRouter:
        node = self._root
        while isinstance(node, _Decision):
            truth = self._holds(node, feeds)
            node = node.sides.get(truth) or node.sides.setdefault(truth, self._new(node, truth))
        return node

    def _new(self, decision: _Decision, truth: bool) -> _Decision | CaseRouter:
        if not (extend := self._resources.source.extend):
            raise ShapeError("The request takes a branch that this session has no graph for.")
        path = (*decision.path, (decision.condition, truth))
        if isinstance(found := extend(path, Change()), Condition):
            return _Decision(path, found)
        return CaseRouter(self._resources, found, self.stages)

    def _holds(self, decision: _Decision, feeds: Feeds) -> bool:
        condition = decision.condition
        values = (np.asarray(feeds[name]).tobytes() for name in condition.values)
        key = *values, *(feeds[each.input].shape for each in condition.measures)
        if (truth := decision.truths.get(key)) is None:
            if len(decision.truths) >= _MOST_TRUTHS:
                decision.truths.clear()
            truth = decision.truths[key] = self._evaluated(condition, feeds)
        return truth

    def _evaluated(self, condition: Condition, feeds: Feeds) -> bool:
        given = {name: np.asarray(feeds[name]) for name in condition.values}
        refusal = "The model cannot choose a branch for the inputs "
        refusal += f"{ {name: x.tolist() for name, x in given.items()} }."
        for each in condition.measures:
            shape = feeds[each.input].shape
            sizes = math.prod(shape) if each.counts else shape[each.start : each.end]
            given[each.name] = np.array(sizes, np.int64)
        run = self._resources.source.on_cpu(condition.key)
        assert run, "A source has the conditions of its own plan."
        try:
            (result,) = run([condition.output], given, quietly())
        except RUN_ERRORS as error:
            raise FeedError(refusal) from error
        if result.size != 1:
            raise FeedError(refusal)
        return bool(result.item())


class Branched(Route):
    """Requests of one shape. The route of each branch is made when a request first takes it."""

    def __init__(self, branches: Branches, shapes: Shapes) -> None:
        self._branches, self._shapes = branches, shapes
        self._routes: dict[CaseRouter, tuple[list[str], Route]] = {}

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        route, read = self._taken(feeds)
        return route.run(names, read, options)

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        route, read = self._taken(feeds)
        return (yield from route.work(names, read, options))

    def _taken(self, feeds: Feeds) -> tuple[Route, Feeds]:
        """The route of the branch that a request takes, and the inputs that it reads."""
        if (router := self._branches.taken_by(feeds)) not in self._routes:
            signature = router.first.signature
            read = [name for name in (*signature.inputs, *signature.overridable) if name in feeds]
            own, shapes = {n: feeds[n] for n in read}, {n: self._shapes[n] for n in read}
            self._routes[router] = read, router.route(own, shapes)
        read, route = self._routes[router]
        return route, {name: feeds[name] for name in read}
