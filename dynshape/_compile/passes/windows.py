"""The path from inputs to outputs along one dim, as the windows that the rules claimed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dynshape._compile.ir.dependence import POINTWISE, Window
from dynshape._compile.ir.facts import Fact, Tensor
from dynshape._compile.ir.program import Origin, Program, Step, nested
from dynshape._compile.ir.registry import Trait
from dynshape._compile.passes.analysis import Analysis
from dynshape._sizes import Size, all_dims, is_measured, spell


class CannotTile(Exception):
    """Its text says why, as a clause. `node` is the one at fault, if one is."""

    def __init__(self, reason: str, node: Origin | None = None) -> None:
        super().__init__(f"{node} {reason}" if node else reason)
        self.node = node


@dataclass(frozen=True, slots=True)
class Link:
    """How a node makes one tensor from others. It has no window if it is pointwise."""

    origin: Origin
    window: Window | None
    sources: Sequence[str]
    result: str


@dataclass(frozen=True, slots=True)
class Port:
    """An input or an output of the model: its tensor, and the axis that the dim runs along."""

    tensor: str
    axis: int


@dataclass(frozen=True)
class Chain:
    """The tensors that have the dim and that an output needs. `links` are in the graph's order."""

    dim: str
    lengths: Mapping[str, Size]
    links: Sequence[Link]
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]


def chain_along(analysis: Analysis, name: str) -> Chain:
    """Along this dim, or the one it follows. Every node must be pointwise, or have a window."""
    if len(analysis.stages) > 1 or analysis.plain_leaks:
        leaking = analysis.leaks[0].origin if analysis.leaks else None
        raise CannotTile("runs outside the static graph" if leaking else "it has stages", leaking)
    if len(followed := all_dims([analysis.sizes[name]])) != 1:
        raise CannotTile(f"it is {spell(analysis.sizes[name])}")
    (dim,) = followed
    if not analysis.is_padded(dim):
        leaking = next((leak.origin for leak in analysis.leaks if dim in leak.dims), None)
        raise CannotTile("needs its real size" if leaking else "it is not padded", leaking)
    (stage,) = analysis.statics
    if stage.kept:
        raise CannotTile("its graph keeps state in place")
    program = stage.repaired or stage.program
    _refuse_global(program, dim)
    tracer, results = _Tracer(program, dim), {n: program.facts[n] for n in program.outputs}
    links = tracer.links([y.name for y in results.values() if _has(y, dim)])
    inputs, outputs = _ports(program.inputs, dim), _ports(results, dim)
    tracer.lengths |= {name: tracer.length(program.inputs[name], None) for name in inputs}
    return Chain(dim, tracer.lengths, links, inputs, outputs)


def _refuse_global(program: Program, dim: str) -> None:
    for origin, each, how in program.claimed:
        if each == dim and not isinstance(how, Window):
            raise CannotTile("depends on its whole length", origin)
    for step in program.steps:
        inner = list(nested(each for body in step.bodies for each in body.steps))
        if any(each.dependence.get(dim, POINTWISE) is not POINTWISE for each in inner):
            raise CannotTile("has a window inside a subgraph", step.origin)
        if any(Trait.RANDOM in each.traits for each in (step, *inner)):
            raise CannotTile("would draw other numbers in each tile", step.origin)
        made = [y for y in step.claims.outputs if y]
        if any(_has(x, dim) for x in step.claims.inputs) and not all(_has(y, dim) for y in made):
            raise CannotTile("depends on its whole length", step.origin)


def _has(fact: Fact | None, dim: str) -> bool:
    return isinstance(fact, Tensor) and dim in all_dims(fact.shape)


def _ports(facts: Mapping[str, Fact], dim: str) -> dict[str, Port]:
    ports = {}
    for name, fact in facts.items():
        if not isinstance(fact, Tensor):
            raise CannotTile(f"the shape of {name!r} is only known at run time")
        axes = [index for index, size in enumerate(fact.shape) if dim in all_dims([size])]
        if len(axes) > 1 or any(fact.axes[index].factors for index in axes):
            raise CannotTile(f"{name!r} does not have it as one axis of its own")
        if axes:
            ports[name] = Port(fact.name, axes[0])
    return ports


class _Tracer:
    """Follows the tensors of the user's model. Repairs only serve them, so it looks past those."""

    def __init__(self, program: Program, dim: str) -> None:
        self.lengths: dict[str, Size] = {}
        self._dim = dim
        self._steps = program.steps
        self._makers = {name: step for step in program.steps for name in step.outputs if name}
        self._inputs = program.inputs
        self._named = dict(program.inputs)
        self._named |= {y.name: y for step in program.steps for y in step.claims.outputs if y}

    def links(self, wanted: Sequence[str]) -> list[Link]:
        needed, links = set(wanted), []
        for step in reversed(self._steps):
            for y in step.claims.outputs:
                if y and y.name in needed and y.name in step.outputs:
                    self.lengths[y.name] = self.length(y, step.origin)
                    how, sources = step.claims.along(self._dim), [*self._sources(step)]
                    window = how if isinstance(how, Window) else None
                    if window and any(map(self._is_in_runs, sources)):
                        raise CannotTile("reads across the runs of a merged axis", step.origin)
                    links.append(Link(step.origin, window, sources, y.name))
                    needed.update(sources)
        if untraced := needed - self.lengths.keys() - self._inputs.keys():
            maker = self._makers.get(min(untraced))
            reason = "depends on its whole length" if maker else "a result depends on its size"
            raise CannotTile(reason, maker.origin if maker else None)
        return links[::-1]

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

    def _is_in_runs(self, name: str) -> bool:
        """Whether the dim is one factor of an axis, as in a flattened [channels, length]."""
        x = self._named[name]
        assert isinstance(x, Tensor)
        return self._dim in all_dims(factor for axis in x.axes for factor in axis.factors)

    def _sources(self, step: Step) -> Iterator[str]:
        """What the step reads. A node with a subgraph reads more than its inputs."""
        pending, seen = list(step.reads()), set()
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            if name not in self._named:
                pending += self._makers[name].reads() if name in self._makers else ()
            elif _has(self._named[name], self._dim):
                yield name
