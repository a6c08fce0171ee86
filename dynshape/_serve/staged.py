"""A split model. Sizes that the data decides are learnt, and checked, stage by stage."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from dynshape._compile.passes import Host, Static, Tensor
from dynshape._plan import Plan
from dynshape._runtime import Run, Slot
from dynshape._serve.routes import Feeds, Route
from dynshape._sizes import Point, Variable, all_dims, atom_of

_MOST_OUTCOMES = 256


class StageRouter(Protocol):
    def static(self, plan: Plan, stage: Static, real: Mapping[str, int], /) -> Route: ...

    def host(self, stage: Host, /) -> Run: ...

    def off_plan(self, fault: str, /) -> Route: ...

    def while_compiling(self, route: Route, /) -> Route | None: ...


@dataclass(slots=True)
class _Leg:
    """One stage at known sizes, and the leg that follows for each shape of its results."""

    number: int
    sizes: Mapping[str, int]
    run: Run
    route: Route | None = None
    size_inputs: Feeds = field(default_factory=dict)
    after: dict[tuple[Any, ...], "_Leg | str | None"] = field(default_factory=dict)


class Staged:
    def __init__(self, router: StageRouter, plan: Plan, sizes: Mapping[str, int]) -> None:
        self._router, self._plan, self._stages = router, plan, plan.analysis.stages
        self._last_use = {n: i for i, stage in enumerate(self._stages) for n in stage.inputs}
        self._first = self._leg(0, sizes)

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        values = dict(feeds)
        leg: _Leg | str | None = self._first
        while isinstance(leg, _Leg):
            if leg.route and (other := self._router.while_compiling(leg.route)):
                return other.run(names, feeds, options)
            leg = self._run(leg, values, names, options)
        if leg:
            return self._router.off_plan(leg).run(names, feeds, options)
        return [values[name] for name in names]

    def graphs(self) -> Iterable[Slot]:
        return self._first.route.graphs() if self._first.route else ()

    def _run(
        self, leg: _Leg, values: dict[str, Any], wanted: list[str], options: Any
    ) -> _Leg | str | None:
        stage = self._stages[leg.number]
        given = {name: values[name] for name in stage.inputs if name in values}
        results = leg.run(list(stage.outputs), {**given, **leg.size_inputs}, options)
        for name in given:
            if self._last_use[name] == leg.number and name not in wanted:
                del values[name]
        values.update(zip(stage.outputs, results, strict=True))
        shapes = tuple(getattr(result, "shape", None) for result in results)
        try:
            return leg.after[shapes]
        except KeyError:
            if len(leg.after) >= _MOST_OUTCOMES:
                leg.after.clear()
            return leg.after.setdefault(shapes, self._following(leg, shapes))

    def _following(self, leg: _Leg, shapes: tuple[Any, ...]) -> _Leg | str | None:
        """The next leg, or the assumption that these results break, or None at the end."""
        sizes, results = (
            dict(leg.sizes),
            zip(self._stages[leg.number].outputs.items(), shapes, strict=True),
        )
        tensors = [(name, x, shape) for (name, x), shape in results if isinstance(x, Tensor)]
        for _, fact, shape in tensors:
            for size, real in zip(fact.shape, shape, strict=False):
                if isinstance(variable := atom_of(size), Variable):
                    sizes.setdefault(variable.name, real)
        point = Point(sizes)
        for name, fact, shape in tensors:
            if not all_dims(fact.shape) <= sizes.keys() or shape != tuple(map(point, fact.shape)):
                return f"{name!r} does not have the shape {list(fact.shape)}"
        for each in self._plan.analysis.requirements if len(sizes) > len(leg.sizes) else ():
            dims = all_dims([each.condition])
            if not dims <= leg.sizes.keys() and dims <= sizes.keys() and not point(each.condition):
                return str(each)
        return self._leg(leg.number + 1, sizes) if leg.number + 1 < len(self._stages) else None

    def _leg(self, number: int, sizes: Mapping[str, int]) -> _Leg:
        stage = self._stages[number]
        if isinstance(stage, Static):
            route = self._router.static(self._plan, stage, sizes)
            return _Leg(number, sizes, route.run, route)
        point = Point(sizes)
        given = {each.name: each.evaluate(point) for each in stage.sizes if all_dims(each.elements)}
        return _Leg(number, sizes, self._router.host(stage), size_inputs=given)
