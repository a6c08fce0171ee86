"""Requests whose values choose a branch. Each branch is routed as a model of its own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dynshape._compile.passes import Graph, Shapes
from dynshape._plan import Policy
from dynshape._plan.branches import Branch, branching, listed, policy_for, refuse_unused
from dynshape._runtime import Slot
from dynshape._serve.feeds import FeedError
from dynshape._serve.padded import Padded
from dynshape._serve.router import Routing
from dynshape._serve.routes import Feeds, Route

MakeRouting = Callable[[Graph, Policy], Routing]

_MOST_VALUES = 256


def by_branch(graph: Graph, policy: Policy, make: MakeRouting) -> Routing:
    """What `make` gives for the model, or for each of its branches."""
    root = branching(graph, policy)
    return BranchRouter(root, policy, make) if root and listed(root) else make(graph, policy)


class BranchRouter:
    def __init__(self, root: Branch, policy: Policy, make: MakeRouting) -> None:
        self.root = root
        self._policy, self._make = policy, make
        self._routings: dict[Branch, Routing] = {}
        for example, branch in listed(root):
            for plan in self.routing(branch).plans:
                plan.example = example
        self.plans = [plan for each in self._routings.values() for plan in each.plans]
        refuse_unused(root.graph, policy, self.plans)

    def route(self, feeds: Feeds, shapes: Shapes) -> Route:
        return Branched(self, shapes)

    def warm_routes(self) -> list[Padded]:
        return [route for each in list(self._routings.values()) for route in each.warm_routes()]

    def routing(self, branch: Branch) -> Routing:
        if branch not in self._routings:
            policy = policy_for(branch.graph, self.root.graph, self._policy)
            self._routings.setdefault(branch, self._make(branch.graph, policy))
        return self._routings[branch]


class Branched:
    """Looks up the route by the values that decide, and makes it when they are new."""

    def __init__(self, router: BranchRouter, shapes: Shapes) -> None:
        self._router, self._shapes = router, shapes
        self._deciding = router.root.deciding
        self._by_values: dict[tuple[bytes, ...], tuple[Sequence[str], Route]] = {}
        self._by_branch: dict[Branch, tuple[Sequence[str], Route]] = {}

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        route, read = self.taken(feeds)
        return route.run(names, read, options)

    def taken(self, feeds: Feeds) -> tuple[Route, Feeds]:
        """The route of the branch that a request takes, and the inputs that it reads."""
        key = tuple([feeds[name].tobytes() for name in self._deciding if name in feeds])
        if (found := self._by_values.get(key)) is None:
            if len(self._by_values) >= _MOST_VALUES:
                self._by_values.clear()
            found = self._by_values[key] = self._route(feeds)
        read, route = found
        return route, {name: feeds[name] for name in read}

    def graphs(self) -> Iterable[Slot]:
        return [slot for _, route in list(self._by_branch.values()) for slot in route.graphs()]

    def _route(self, feeds: Feeds) -> tuple[Sequence[str], Route]:
        if (branch := self._router.root.taken_by(feeds)) is None:
            shown = {name: feeds[name].tolist() for name in self._deciding if name in feeds}
            raise FeedError(f"The model cannot choose a branch for the inputs {shown}.")
        if branch not in self._by_branch:
            read = [value.name for value in branch.graph.proto.input if value.name in feeds]
            own, shapes = {n: feeds[n] for n in read}, {n: self._shapes[n] for n in read}
            self._by_branch[branch] = read, self._router.routing(branch).route(own, shapes)
        return self._by_branch[branch]
