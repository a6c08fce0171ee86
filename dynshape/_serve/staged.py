"""A model in stages. Sizes that the data decides are learnt, and checked, stage by stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from dynshape._plan import Case, Guard, Port, Stage
from dynshape._plan.statistics import Statistic, Tally
from dynshape._serve.cut import Cut, join
from dynshape._serve.guards import check
from dynshape._serve.work import Feeds, Route, Work
from dynshape._sizes import Point, Variable, all_dims, atom_of

_MOST_OUTCOMES = 256
_NAN_IN_EXTREME = "A request holds NaN, and onnxruntime's maximum then depends on where it lies."

Sizes = Mapping[str, int]
# After a stage: the next, a route that starts over, the assumption that broke, or None at the end.
_Next: TypeAlias = "_Step | Route | str | None"


class StageRoutes(Protocol):
    def through(self, case: Case, stage: Stage, sizes: Sizes, /) -> Route: ...

    def with_statistics(self, case: Case, sizes: Sizes, known: Sizes, /) -> Route | None: ...

    def off_plan(self, fault: str, /) -> Route: ...


@dataclass(slots=True)
class _Step:
    """One stage at known sizes, and what follows for each shape of its results."""

    number: int
    sizes: Sizes
    route: Route
    after: dict[tuple[Any, ...], _Next] = field(default_factory=dict)


class Staged(Route):
    def __init__(self, routes: StageRoutes, case: Case, sizes: Sizes) -> None:
        self._routes, self._case, self._stages = routes, case, case.stages
        self._last_use = {n: i for i, stage in enumerate(self._stages) for n in stage.inputs}
        self._passed = [*map(self._passed_on, self._stages)]
        self._first = self._step(0, sizes)

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        values = dict(feeds)
        step: _Next = self._first
        while isinstance(step, _Step):
            step = yield from self._take(step, values, names, options)
        if step:
            other = self._routes.off_plan(step) if isinstance(step, str) else step
            return (yield from other.work(names, feeds, options))
        return [values[name] for name in names]

    def _take(
        self, step: _Step, values: dict[str, Any], wanted: list[str], options: Any
    ) -> Work[_Next]:
        stage, passed = self._stages[step.number], self._passed[step.number]
        given = {name: values[name] for name in stage.inputs if name in values}
        results = yield from step.route.work(list(passed), given, options)
        for name in given:
            if self._last_use[name] == step.number and name not in wanted:
                del values[name]
        values.update(zip(passed, results, strict=True))
        shapes = tuple(getattr(result, "shape", None) for result in results)
        try:
            return step.after[shapes]
        except KeyError:
            if len(step.after) >= _MOST_OUTCOMES:
                step.after.clear()
            return step.after.setdefault(shapes, self._following(step, shapes))

    def _following(self, step: _Step, shapes: tuple[Any, ...]) -> _Next:
        sizes, outputs = dict(step.sizes), self._passed[step.number]
        tensors = [
            (name, y.shape, shape)
            for (name, y), shape in zip(outputs.items(), shapes, strict=True)
            if y.shape is not None
        ]
        for _, formulas, shape in tensors:
            for size, real in zip(formulas, shape, strict=False):
                if isinstance(variable := atom_of(size), Variable):
                    sizes.setdefault(variable.name, real)
        point = Point(sizes)
        for name, formulas, shape in tensors:
            if not all_dims(formulas) <= sizes.keys() or shape != tuple(map(point, formulas)):
                return f"{name!r} does not have the shape {list(formulas)}"
        for each in self._case.requirements if len(sizes) > len(step.sizes) else ():
            dims = all_dims([each.condition])
            if not dims <= step.sizes.keys() and dims <= sizes.keys() and not point(each.condition):
                return str(each)
        if step.number + 1 == len(self._stages):
            return None
        tiled = self._routes.with_statistics(self._case, self._first.sizes, sizes)
        return tiled or self._step(step.number + 1, sizes)

    def _step(self, number: int, sizes: Sizes) -> _Step:
        stage = self._stages[number]
        route = self._routes.through(self._case, stage, sizes) if stage.outputs else None
        if route and not stage.statistics:
            return _Step(number, sizes, route)
        return _Step(number, sizes, Gathering(route, stage.statistics, Point(sizes)))

    def _passed_on(self, stage: Stage) -> dict[str, Port]:
        """The results of a stage. A tensor that only a statistic reads is never put together."""
        unread = {each.source for each in stage.statistics}
        unread -= {*self._last_use, *self._case.outputs}
        ports = {name: port for name, port in stage.outputs.items() if name not in unread}
        for each in stage.statistics:
            ports |= dict.fromkeys(each.results, Port(each.dtype, each.shape))
        return ports


@dataclass(frozen=True, slots=True)
class Gathering(Route):
    """A stage that also returns statistics of the whole request. It may have no graph to run."""

    route: Route | None
    statistics: Sequence[Statistic]
    sizes: Point

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        results: dict[str, Any] = {}
        tallies: dict[int, Tally] = {}

        def add(name: str, part: Any, starts: Sequence[int], shape: Sequence[int]) -> None:
            for number, each in enumerate(self.statistics):
                if each.source == name:
                    if number not in tallies:
                        tallies[number] = Tally(each, shape)
                    tallies[number].add(part, starts)

        def take(name: str, part: Any, starts: Sequence[int], shape: Sequence[int]) -> None:
            add(name, part, starts, shape)
            if name in names:
                join(results, name, part, starts, shape)

        sources = dict.fromkeys(each.source for each in self.statistics)
        gathered = {name for each in self.statistics for name in each.results}
        asked = [n for n in dict.fromkeys(names) | sources if n not in gathered]
        asked = [name for name in asked if name in names or name not in feeds]
        if isinstance(self.route, Cut):
            yield from self.route.deliver(asked, feeds, options, take)
        else:
            if self.route:
                outputs = yield from self.route.work(asked, feeds, options)
                results = dict(zip(asked, outputs, strict=True))
            for name in sources:
                whole = results[name] if name in results else feeds[name]
                add(name, whole, [0] * whole.ndim, whole.shape)
        for tally in tallies.values():
            results |= tally.results(self.sizes)
        kinds = (pair for each in self.statistics for pair in each.results.items())
        if extremes := tuple(name for name, kind in kinds if kind in ("max", "min")):
            check([Guard("no_nan", extremes, _NAN_IN_EXTREME, "unpadded")], results)
        return [results[name] for name in names]
