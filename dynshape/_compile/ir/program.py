"""A repaired graph that is not yet tied to a bucket."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from onnx import GraphProto, TensorProto

from dynshape._compile.ir.dependence import (
    GLOBAL,
    POINTWISE,
    SEGMENTABLE,
    Claims,
    Dependence,
)
from dynshape._compile.ir.facts import Fact, Tensor, scalars
from dynshape._compile.ir.registry import Trait
from dynshape._plan.values import Origin, Repair, SizeTensor
from dynshape._sizes import Scalar, all_dims


@dataclass(frozen=True, slots=True, eq=False)
class Body:
    """A subgraph that was analysed."""

    inputs: Sequence[Tensor]
    steps: list[Step]
    outputs: Sequence[Tensor]


@dataclass(frozen=True, slots=True, eq=False)
class Verbatim:
    """A subgraph that no padding reaches, and the present names of the values that it captures."""

    graph: GraphProto
    captures: Mapping[str, str]


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """A node of the static graph. Sizes in its attributes stand for bucket sizes."""

    op: str
    domain: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    origin: Origin
    repair: Repair | None
    traits: Trait  # Of its own operator.
    claims: Claims  # Of the node that it is a part of.
    facts: Sequence[Fact]  # Its inputs and outputs, as far as they were known when it was made.

    @property
    def dependence(self) -> dict[str, Dependence]:
        dims = all_dims(size for fact in self.facts for size in scalars(fact))
        # A dim that reaches the node only as a number may be in none of a step's own tensors.
        given = [x for x in self.claims.inputs if isinstance(x, Tensor)]
        numbers = all_dims(size for x in given if x.value is not None for size in scalars(x))
        dims |= numbers and numbers - all_dims(size for x in given for size in x.shape)
        return {dim: self.claims.along(dim) for dim in dims}

    @property
    def mixes(self) -> bool:
        return any(how is not POINTWISE for how in self.dependence.values())

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    def reads(self, deep: bool = True) -> Iterator[str]:
        """Unless `deep`, it leaves out what the steps of its bodies read."""
        yield from self.inputs
        for value in self.attributes.values():
            if isinstance(value, Verbatim):
                yield from value.captures.values()
            elif isinstance(value, Body):
                yield from (output.name for output in value.outputs)
                for step in value.steps if deep else ():
                    yield from step.reads()


def live(steps: Sequence[Step], wanted: Iterable[str]) -> tuple[list[Step], set[str]]:
    """The steps that `wanted` depends on, and every name that is needed."""
    needed, kept = set(wanted), []
    for step in reversed(steps):
        if not needed.isdisjoint(filter(None, step.outputs)):
            kept.append(step)
            needed.update(step.reads())
    return kept[::-1], needed


def nested(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies:
            yield from nested(body.steps)


def as_run(steps: Iterable[Step]) -> Iterator[Step]:
    """Like `nested`, but each step comes after those of its bodies, whose results it reads."""
    for step in steps:
        for body in step.bodies:
            yield from as_run(body.steps)
        yield step


@dataclass(frozen=True, eq=False)
class Program:
    """Everything that one static graph is made from, for any bucket."""

    inputs: Mapping[str, Fact]
    outputs: Mapping[str, Fact]
    facts: Mapping[str, Fact]  # By the names of the user's model.
    steps: Sequence[Step]
    emitted: Sequence[Step]  # All that rules made, whether they are needed or not.
    size_tensors: Sequence[SizeTensor]
    literals: Sequence[TensorProto]
    needed: frozenset[str]
    # The results that hold NaN if padding was wrongly presumed finite. The value says whether that
    # is the only way for them to hold one.
    trusted: Mapping[str, bool]
    # Dims whose sizes chose the steps. A part of a request might choose others.
    decided: frozenset[str]
    unreliable: Origin | None  # With static sizes, onnxruntime may give this node another result.
    drops_checks: bool  # A node that no rule covers was dropped, and it may reject some sizes.
    # Those of `trusted` whose NaN a later step could hide, and the probes of `passes.trust`.
    watched: Sequence[str] = ()
    merged_sizes: frozenset[str] = frozenset()  # The inputs of a merged graph that hold sizes.
    alone: Program | None = None  # What a merged graph was made from.
    off_device: frozenset[Step] = frozenset()  # Steps with sizes that need the CPU.

    def with_steps(self, steps: Sequence[Step]) -> Program:
        """This program with those of the steps that it needs. It keeps all its size inputs."""
        steps, needed = live(steps, [*(y.name for y in self.outputs.values()), *self.watched])
        return replace(
            self,
            steps=steps,
            size_tensors=[x for x in self.size_tensors if x.name in needed or x.is_input],
            literals=[x for x in self.literals if x.name in needed],
            needed=frozenset(needed),
        )

    @cached_property
    def nan_flag(self) -> str | None:
        """The name of one more output of the static graph: NaN if a watched tensor holds one."""
        names = (f"nan_flag~{number}~" for number in itertools.count())
        taken = {*self.needed, *self.facts, *self.outputs}
        return next(name for name in names if name not in taken) if self.watched else None

    @property
    def trusting(self) -> bool:
        return bool(self.trusted)

    @cached_property
    def size_inputs(self) -> list[SizeTensor]:
        return [formula for formula in self.size_tensors if formula.is_input]

    @cached_property
    def dims(self) -> frozenset[str]:
        """The dims whose bucket sizes the static graph depends on."""
        facts = (*self.inputs.values(), *self.outputs.values())
        sizes: list[Scalar] = [s for fact in facts if isinstance(fact, Tensor) for s in fact.shape]
        for formula in self.size_tensors:
            sizes += (*formula.shape, *formula.values)
        for step in nested(self.steps):
            for value in step.attributes.values():
                sizes += value if isinstance(value, list) else [value]
        return all_dims(sizes)

    @cached_property
    def repairs(self) -> list[tuple[Origin, Repair]]:
        supplied = {formula.name: formula.shown for formula in self.size_inputs}
        found: dict[tuple[Origin, Repair], None] = {}
        for step in nested(self.steps):
            if step.repair:
                found[step.origin, step.repair] = None
            elif dims := frozenset[str]().union(*(supplied.get(n, ()) for n in step.inputs)):
                found[step.origin, Repair("supply the real size", dims)] = None
        return list(found)

    @cached_property
    def tensors(self) -> dict[str, Fact]:
        """The inputs and outputs of every step, by their names in the static graph."""
        early = (fact for step in nested(self.steps) for fact in step.facts)
        return {f.name: f for f in (*early, *self.facts.values(), *self.outputs.values())}

    @cached_property
    def claimed(self) -> list[tuple[Origin, str, Dependence]]:
        """Each node and dim that is not pointwise, in the order of the graph."""
        found: list[tuple[Origin, str, Dependence]] = []
        for step in nested(self.steps):
            found += [(step.origin, *pair) for pair in step.dependence.items()]
            found += [(step.origin, dim, SEGMENTABLE) for dim in self.places_read(step)]
        for name, y in self.outputs.items():
            dims = self.shown.get(y.name, ())
            found += [(Origin(name, "output"), dim, SEGMENTABLE) for dim in dims]
        return [(origin, dim, how) for origin, dim, how in found if how is not POINTWISE]

    @cached_property
    def shown(self) -> dict[str, frozenset[str]]:
        """The size tensors, with the dims whose sizes or positions they show."""
        return {formula.name: formula.shown for formula in self.size_tensors}

    def places_read(self, step: Step) -> Iterator[str]:
        """The dims whose sizes or positions a step reads, other than to carry out a window."""
        given = {x.name for x in step.claims.inputs if x} - {*step.claims.places}
        for name in sorted(self.shown.keys() & step.reads(deep=False)):
            for dim in sorted(self.shown[name]):
                if name in given or not all(each.local(dim) for each in self._served[step]):
                    yield dim

    @cached_property
    def _served(self) -> dict[Step, set[Claims]]:
        """The nodes that each step serves. Several may share a repair that the first one made."""
        served: dict[Step, set[Claims]] = {}
        readers: dict[str, set[Claims]] = {y.name: {Claims()} for y in self.outputs.values()}
        for step in reversed(list(as_run(self.steps))):
            inner = {*step.outputs} - {y.name for y in step.claims.outputs if y} - {""}
            served[step] = {step.claims}.union(*(readers.get(name, ()) for name in inner))
            for name in step.reads(deep=False):
                readers.setdefault(name, set()).update(served[step])
        return served

    @cached_property
    def dependence(self) -> dict[str, set[Dependence]]:
        """For each dim that is not pointwise everywhere, the other dependences that it has."""
        kinds: dict[str, set[Dependence]] = {dim: {GLOBAL} for dim in self.decided}
        for _, dim, how in self.claimed:
            kinds.setdefault(dim, set()).add(how)
        return kinds
