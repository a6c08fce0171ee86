"""A model in stages. Sizes that the data decides are learnt, and checked, stage by stage."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from dynshape._plan import Case, Port, Stage
from dynshape._plan.signature import Sizes
from dynshape._serve.cut import Cut
from dynshape._serve.gathering import Gathering, Unused
from dynshape._serve.work import Feeds, Route, Work
from dynshape._sizes import Point, Variable, all_dims, atom_of

_MOST_OUTCOMES = 256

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
    stage: Gathering
    after: dict[tuple[Any, ...], _Next] = field(default_factory=dict)


class Staged(Route):
    def __init__(
        self, routes: StageRoutes, case: Case, sizes: Sizes, leftovers: deque[Unused]
    ) -> None:
        self._routes, self._case, self._stages = routes, case, case.stages
        self._leftovers = leftovers
        self._last_use = {n: i for i, stage in enumerate(self._stages) for n in stage.inputs}
        self._passed = [*map(self._passed_on, self._stages)]
        self._first = self._step(0, sizes)

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        values, joined = dict(feeds), set[str]()
        try:
            unused = self._leftovers.pop()
        except IndexError:
            unused = []
        step: _Next = self._first
        while isinstance(step, _Step):
            step = yield from self._take(step, values, joined, unused, names, options)
        if unused:
            self._leftovers.append(unused)
        if step:
            other = self._routes.off_plan(step) if isinstance(step, str) else step
            return (yield from other.work(names, feeds, options))
        return [values[name] for name in names]

    def _take(
        self,
        step: _Step,
        values: dict[str, Any],
        joined: set[str],
        unused: Unused,
        wanted: list[str],
        options: Any,
    ) -> Work[_Next]:
        """Run a stage. The values that were `joined` from pieces are in memory of their own."""
        stage, passed = self._stages[step.number], self._passed[step.number]
        given = {name: values[name] for name in stage.inputs if name in values}
        done = [n for n in given if self._last_use[n] == step.number and n not in wanted]
        spare = [name for name in done if name in joined]
        results = yield from step.stage.work(list(passed), given, options, spare, unused)
        for name in done:
            del values[name]
        joined.update(passed if isinstance(step.stage.route, Cut) else ())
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
        return _Step(number, sizes, Gathering(route, stage.statistics, Point(sizes)))

    def _passed_on(self, stage: Stage) -> dict[str, Port]:
        """The results of a stage. A tensor that only a statistic reads is never put together."""
        unread = {each.source for each in stage.statistics}
        unread -= {*self._last_use, *self._case.outputs}
        ports = {name: port for name, port in stage.outputs.items() if name not in unread}
        for each in stage.statistics:
            ports |= dict.fromkeys(each.results, Port(each.dtype, each.shape))
        return ports
