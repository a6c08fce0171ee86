"""The path from inputs to outputs along one dim, as the windows that the rules claimed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dynshape._compile.ir.dependence import POINTWISE, Band, Edge, grows
from dynshape._compile.ir.facts import Fact, Tensor
from dynshape._compile.ir.program import Program, Step, nested
from dynshape._compile.ir.registry import Trait
from dynshape._plan.values import Origin
from dynshape._plan.windows import CannotTile, Chain, Link, TiledAxis, Window
from dynshape._sizes import Size, all_dims, is_measured
from dynshape._sizes import dim as of_dim

_WHOLE = "depends on its whole length"
_PLACES = "depends on its length, or on where a position lies"


class NeedsStatistics(CannotTile):
    """The node at fault takes a statistic, so tiles that share it may serve."""


def chain_of(program: Program, dim: str) -> Chain:
    """Along a dim that follows no other. Raises `CannotTile`, which names the node at fault."""
    tracer, results = _Tracer(program, dim), {n: program.facts[n] for n in program.outputs}
    tracer.trace(results)
    inputs, outputs = _ports(program.inputs, dim), _ports(results, dim)
    tracer.lengths |= {x.tensor: tracer.length(program.inputs[n], None) for n, x in inputs.items()}
    return Chain(dim, tracer.lengths, tracer.links, inputs, outputs)


def global_nodes(program: Program, dim: str) -> set[Origin]:
    """Those that keep a dim from being tiled, even by tiles that share their statistics."""
    tracer = _Tracer(program, dim)
    return {s.origin for s in tracer.needed() if not s.claims.summary and tracer.why_global(s)}


def _has(fact: Fact | None, dim: str) -> bool:
    return isinstance(fact, Tensor) and dim in all_dims(fact.shape)


def _ports(facts: Mapping[str, Fact], dim: str) -> dict[str, TiledAxis]:
    ports = {}
    for name, fact in facts.items():
        if not isinstance(fact, Tensor):
            raise CannotTile(f"the shape of {name!r} is only known at run time")
        axes = [index for index, size in enumerate(fact.shape) if dim in all_dims([size])]
        is_bounded = bool(axes) and not _grows(fact, dim)
        if is_bounded or len(axes) > 1 or any(fact.axes[index].factors for index in axes):
            raise CannotTile(f"{name!r} does not have it as one axis of its own")
        if axes:
            ports[name] = TiledAxis(fact.name, axes[0])
    return ports


def _grows(fact: Fact | None, dim: str) -> bool:
    return isinstance(fact, Tensor) and any(grows(size, dim) for size in fact.shape)


def _repeats(step: Step) -> bool:
    """Whether its bodies are those of a loop, whose results come round as their inputs."""
    return any(body.inputs for body in step.bodies)


def _unfolded(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps of a branch run once at most, so they are followed like any others."""
    for step in steps:
        for body in () if _repeats(step) else step.bodies:
            yield from _unfolded(body.steps)
        yield step


@dataclass(frozen=True, slots=True)
class _Border:
    """A tensor that may only be concatenated to a tiled one, as that tensor's border.

    If it was cut from an end of another, only the tile at that end has its true values.
    """

    origin: Origin
    at_end: frozenset[bool]  # The ends that it was cut from.


class _Tracer:
    """Follows a dim through the tensors of the user's model, and skips those of the repairs."""

    def __init__(self, program: Program, dim: str) -> None:
        self.lengths: dict[str, Size] = {}
        self.links: list[Link] = []
        self._program, self._dim = program, dim
        self._steps = list(_unfolded(program.steps))
        self._makers = {name: step for step in self._steps for name in step.outputs if name}
        self._named = {x.name: x for x in program.inputs.values()}
        self._traced = set(self._named)
        self._named |= {y.name: y for step in self._steps for y in self._results(step)}
        self._borders: dict[str, _Border] = {}

    def trace(self, results: Mapping[str, Fact]) -> None:
        steps = self.needed()
        self._refuse_global(steps)
        for step in steps:
            for y in self._results(step):
                self._follow(step, y)
                self._traced.add(y.name)
        for y in results.values():
            if border := self._borders.get(y.name):
                raise CannotTile(_WHOLE, border.origin)
            if self._dim in self._program.shown.get(y.name, ()):
                raise CannotTile("a result depends on its size")
            if _has(y, self._dim):
                self._require_traced(y.name)

    def length(self, x: Fact, origin: Origin | None) -> Size:
        """The size of the one axis, or factor of a merged axis, that has the dim."""
        assert isinstance(x, Tensor)
        factors = [size for axis in x.axes for size in axis.factors or [axis.size]]
        having = [size for size in factors if self._dim in all_dims([size])]
        if len(having) > 1:
            raise CannotTile("pairs each of its positions with every other", origin)
        if is_measured(having[0]):
            raise CannotTile("has a size that the data decides", origin)
        return having[0]

    def _results(self, step: Step) -> list[Fact]:
        return [y for y in step.claims.outputs if y and y.name in step.outputs]

    def _band(self, step: Step) -> Band | None:
        return band if (band := step.claims.band) and band.dim == self._dim else None

    def _reads(self, step: Step) -> list[str]:
        if band := self._band(step):
            return list(band.sources)
        return [n for n in step.reads(deep=_repeats(step)) if n and n not in step.claims.places]

    def needed(self) -> list[Step]:
        needed, steps = {y.name for y in self._program.outputs.values()}, []
        for step in reversed(self._steps):
            if not needed.isdisjoint(step.outputs):
                steps.append(step)
                needed.update(self._reads(step))
        return steps[::-1]

    def _refuse_global(self, steps: Sequence[Step]) -> None:
        """Raise if a node keeps the dim from being tiled, and name the most telling one.

        That is one that mixes the request's positions and takes no statistic. A mask or a table of
        positions may exist only to serve such a node, and tiles can share a statistic.
        """
        from_request, faults = {x.name for x in self._program.inputs.values()}, []
        for step in steps:
            if reads_request := not from_request.isdisjoint(self._reads(step)):
                from_request.update(filter(None, step.outputs))
            if reason := self.why_global(step):
                mixes = reason == _WHOLE and any(_has(x, self._dim) for x in step.claims.inputs)
                if reads_request and mixes and not step.claims.summary:
                    raise CannotTile(reason, step.origin)
                faults.append((step, reason))
        for step, reason in faults:
            if step.claims.summary:
                raise NeedsStatistics(reason, step.origin)
        if faults:
            raise CannotTile(faults[0][1], faults[0][0].origin)

    def why_global(self, step: Step) -> str | None:
        if self._band(step):
            return None
        dim, inner = self._dim, list(nested([step]))[1:] if _repeats(step) else []
        for each in (step, *inner):
            if Trait.RANDOM in each.traits:
                return "would draw other numbers in each tile"
            if each.claims.along(dim) is not POINTWISE and dim in each.dependence:
                if not each.claims.local(dim):
                    return _WHOLE
                if each is not step:
                    return "has a window inside a loop"
            if dim in self._program.places_read(each):
                return _PLACES
        # Blocks of two sizes would mix a little farther on each trip.
        made = (y for each in (step, *inner) for y in self._results(each) if inner)
        if len({self.length(y, step.origin) for y in made if _has(y, dim)}) > 1:
            return "cuts it into blocks inside a loop"
        return None

    def _follow(self, step: Step, y: Fact) -> None:
        """Link a result to the tensors that it is made from."""
        local, origin = step.claims.local(self._dim), step.origin
        given = [x.name for x in step.claims.inputs if x and x.name not in step.claims.places]
        sources = given if local else self._sources(step)
        if band := self._band(step):
            self._follow_band(step, y, band)
            return
        borders = {name: self._borders[name] for name in sources if name in self._borders}
        growing = [name for name in sources if _grows(self._fact(step, name), self._dim)]
        for name in growing:
            self._require_traced(name)
        if local and (not growing or any(map(self._is_in_runs, growing))):
            raise CannotTile("reads across the runs of a merged axis", origin)
        if not _grows(y, self._dim):
            self._follow_border(step, y, growing, borders)
            return
        for name, border in borders.items():
            sides = {bool(side) for side, names in enumerate(step.claims.borders) if name in names}
            if not (local and sides) or (border.at_end and len(sides | border.at_end) > 1):
                raise CannotTile(_WHOLE, border.origin)
        if isinstance(local, Edge):
            raise CannotTile(_WHOLE, origin)
        self.lengths[y.name] = self.length(y, origin)
        for name in step.claims.places:  # Tiles must start where a frame does.
            if _grows(places := self._named.get(name), self._dim) and places:
                self.lengths[name] = self.length(places, origin)
        if local and len(growing) > 1:
            seen = self._link(origin, local, growing[:1], self.lengths[y.name])
            local, growing = None, [seen, *growing[1:]]
        self.links.append(Link(origin, local, growing, y.name))

    def _follow_band(self, step: Step, y: Fact, band: Band) -> None:
        growing = [name for name in band.sources if _has(self._named.get(name), self._dim)]
        for name in band.sources:
            if name in self._borders or self._dim in self._program.shown.get(name, ()):
                raise CannotTile(_PLACES, step.origin)
        for name in growing:
            self._require_traced(name)
        self.lengths[y.name] = self.length(y, step.origin)
        self.links.append(Link(step.origin, band.window, growing, y.name))

    def _follow_border(
        self, step: Step, y: Fact, growing: Sequence[str], borders: Mapping[str, _Border]
    ) -> None:
        """Follow a result that does not grow. What tiles must agree on becomes an unread link."""
        edge, found = step.claims.local(self._dim), list(borders.values())
        if isinstance(edge, Edge) and len(growing) == 1:
            window = Window(edge.near, edge.far, border=edge.far)
            self._link(step.origin, window, growing, self.length(self._named[growing[0]], None))
            found.append(_Border(step.origin, frozenset([edge.at_end])))
        elif growing:
            raise CannotTile(_WHOLE, step.origin)
        if _has(y, self._dim):
            self._link(step.origin, Window(self.length(y, step.origin), 0), [], of_dim(self._dim))
            found.append(_Border(step.origin, frozenset()))
        if found:
            ends = frozenset[bool]().union(*(each.at_end for each in found))
            self._borders[y.name] = _Border(found[0].origin, ends)

    def _link(self, origin: Origin, window: Window, sources: Sequence[str], length: Size) -> str:
        """Add a link whose result is no tensor of the graph, and return the name of that."""
        name = f"{origin.name}~link~{len(self.links)}"
        self.lengths[name] = length
        self.links.append(Link(origin, window, sources, name))
        return name

    def _require_traced(self, name: str) -> None:
        if name not in self._traced:
            maker = self._makers.get(name)
            reason = _WHOLE if maker else "a result depends on its size"
            raise CannotTile(reason, maker.origin if maker else None)

    def _is_in_runs(self, name: str) -> bool:
        """Whether the dim is one factor of an axis, as in a flattened [channels, length]."""
        x = self._named[name]
        assert isinstance(x, Tensor)
        return self._dim in all_dims(factor for axis in x.axes for factor in axis.factors)

    def _fact(self, step: Step, name: str) -> Fact | None:
        given = (x for x in step.claims.inputs if x and x.name == name)
        return self._named.get(name) or next(given, None)

    def _sources(self, step: Step) -> list[str]:
        """What the step reads. A node with a subgraph reads more than its inputs."""
        pending, seen = self._reads(step), dict[str, None]()
        while pending:
            if (name := pending.pop()) not in seen:
                seen[name] = None
                if name not in self._named and name in self._makers:
                    pending += self._reads(self._makers[name])
        return [name for name in seen if name in self._named]
