"""Turning a repaired graph into one that holds several requests. No operator is named here."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from dynshape._compile.ir.builder import Builder
from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import Fact, Leak, Tensor, axes_of, scalars
from dynshape._compile.ir.merging.frames import Frame, Scheme, Value
from dynshape._compile.ir.merging.site import Draft, Site
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Body, Origin, Program, Step, Verbatim
from dynshape._compile.ir.registry import operator
from dynshape._compile.passes.analysis import Analysis, Constraints, analyse
from dynshape._compile.passes.stages import Static
from dynshape._compile.passes.survey import Graph
from dynshape._compile.passes.walk import Walk
from dynshape._errors import DynshapeError
from dynshape._plan.merging import Supply
from dynshape._sizes import Point, Size, all_dims, dim, equal, has_positions

# An input with no lane is stored, and worked on, once for every seat, whether it is taken or not.
_MOST_SEATED_ELEMENTS = 4096


@dataclass(frozen=True)
class Obstacle:
    """Why requests cannot share a graph in some way, and the node at fault if there is one."""

    reason: str
    origin: Origin | None = None

    def __str__(self) -> str:
        return f"at {self.origin}, {self.reason}" if self.origin else self.reason


@dataclass(frozen=True, eq=False)
class Merged:
    """A stage that holds several requests. Its program takes `supplies` as inputs."""

    scheme: Scheme
    stage: Static  # The one whose buckets it takes.
    analysis: Analysis  # Each piece must meet its assumptions, as if it were alone.
    program: Program
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    supplies: Mapping[str, Supply]
    lanes: Sequence[Size]  # In each, the segments of a row must fit together.
    conditions: Sequence[Size]  # Of a bucket, besides the stage's: no tensor may be empty.
    alarm: str | None  # An output that is NaN for each row in which a NaN may have crossed over.

    def fits(self, piece: Mapping[str, int], bucket: Mapping[str, int]) -> bool:
        is_valid = all(map(Point(bucket), self.conditions))
        return is_valid and self.analysis.statics[0].fits(piece, bucket)


@dataclass(frozen=True)
class Merging:
    """How a model merges. `merged` is None if its requests run in turn."""

    merged: Merged | None
    not_stacked: Obstacle | None = None
    not_packed: Obstacle | None = None

    @property
    def ways(self) -> tuple[str, ...]:
        refusals = (("stack", self.not_stacked), ("pack", self.not_packed))
        return tuple(way for way, obstacle in refusals if not obstacle)


class _Refused(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def merging_by_stage(
    graph: Graph, analysis: Analysis, constraints: Constraints
) -> dict[Static, Merging]:
    """Each static stage merges on its own terms. The host runs its nodes for each request alone."""
    if len(analysis.stages) == 1:
        return {stage: merging_of(graph, analysis, constraints) for stage in analysis.statics}
    return {
        stage: merging_of(graph, replace(analysis, stages=[stage], requirements=stage.requirements))
        for stage in analysis.statics
    }


def merging_of(graph: Graph, analysis: Analysis, constraints: Constraints | None = None) -> Merging:
    """Pack and stack if the model allows both, and else whichever it allows.

    With `constraints`, the model may be analysed again for a batch of 1.
    """
    if obstacle := _whole_model_obstacle(analysis):
        return Merging(None, obstacle, obstacle)
    stage = analysis.statics[0]
    padded = [name for name in analysis.free if analysis.is_padded(name) and name in stage.dims]
    batch = next(filter(analysis.is_independent, padded), None)
    if stage.kept:
        return _merging_of_streams(graph, analysis, padded)
    if batch and _first_sizes(stage, batch) <= {1}:
        with suppress(_Refused):  # Stacking would cut each request into single positions.
            merged = _merge(graph, analysis, Scheme(None, frozenset(padded)))
            return Merging(merged, Obstacle("its batch is fixed at 1"))
    not_stacked = None if batch else _coupling(stage, padded)
    packed = frozenset(padded) - {batch}
    not_packed = Obstacle("it has no padded dim besides its batch")
    if packed:
        try:
            return Merging(_merge(graph, analysis, Scheme(batch, packed)), not_stacked)
        except _Refused as refused:
            not_packed = refused.obstacle
    if batch:
        try:
            return Merging(_merge(graph, analysis, Scheme(batch)), None, not_packed)
        except _Refused as refused:
            not_stacked = refused.obstacle
    has_rows = len(padded) > 1 and _first_sizes(stage, padded[1]) <= {1, dim(padded[0])}
    if not_stacked and constraints and has_rows:
        try:
            merged = _merge_single_rows(graph, analysis, constraints, padded)
        except _Refused as refused:
            return Merging(None, not_stacked, refused.obstacle)
        reason = f"{not_stacked.reason}, so only a bucket of {padded[0]}=1 is packed"
        return Merging(merged, replace(not_stacked, reason=reason))
    return Merging(None, not_stacked, not_packed)


def _merging_of_streams(graph: Graph, analysis: Analysis, padded: Sequence[str]) -> Merging:
    """State that stays in place takes a whole row, its slot, so such a model is only stacked."""
    (stage,), not_packed = analysis.statics, Obstacle("each stream keeps its state in a row")
    assert stage.kept
    shapes = {n: x.shape for n in stage.kept.inputs if isinstance(x := stage.inputs[n], Tensor)}
    everywhere = [name for name in padded if all(dim(name) in shape for shape in shapes.values())]
    if not (batch := next(filter(analysis.is_independent, everywhere), None)):
        no_batch = Obstacle("its state has no padded dim for the batch")
        return Merging(None, _coupling(stage, everywhere) if everywhere else no_batch, not_packed)
    written = (each for each in stage.kept.updates.values() if each.room is not None)
    for each in written:  # The host must be able to say where the state of an idle row ends.
        if shapes[each.source][each.axis or 0] not in [dim(name) for name in padded]:
            return Merging(None, Obstacle(f"the length of {each.source!r} is no dim"), not_packed)
    try:
        return Merging(_merge(graph, analysis, Scheme(batch)), None, not_packed)
    except _Refused as refused:
        return Merging(None, refused.obstacle, not_packed)


def _merge_single_rows(
    graph: Graph, analysis: Analysis, constraints: Constraints, padded: Sequence[str]
) -> Merged:
    """Whatever a model does with the rows of its batch, a request of one row has no others."""
    batch, *packed = padded
    follows = {**constraints.follows, batch: ("1", "merge")}
    single = analyse(graph, analysis.signature, replace(constraints, follows=follows))
    if obstacle := _whole_model_obstacle(single):
        raise _Refused(obstacle)
    if [name for name in single.free if single.is_padded(name)] != packed:
        raise _Refused(Obstacle("it pads other dims for a batch of 1"))
    merged = _merge(graph, single, Scheme(None, frozenset(packed)))
    conditions = [*merged.conditions, equal(dim(batch, padded=False), 1)]
    return replace(merged, stage=analysis.statics[0], conditions=conditions)


def _whole_model_obstacle(analysis: Analysis) -> Obstacle | None:
    if analysis.plain:
        return Obstacle("padding='plain' makes no repairs, so nothing keeps requests apart")
    if len(analysis.stages) != 1 or not analysis.statics:
        origin = next((leak.origin for leak in analysis.leaks), None)
        return Obstacle("the model is split into stages", origin)
    stage = analysis.statics[0]
    if origin := stage.program.unreliable:
        return Obstacle("no static graph is known to run it rightly", origin)
    for name, fact in (*stage.inputs.items(), *stage.outputs.items()):
        if not isinstance(fact, Tensor):
            return Obstacle(f"{name!r} is not a tensor of a known shape")
    return None


def _first_sizes(stage: Static, name: str) -> set[Size]:
    """Of the inputs that have this dim."""
    shapes = [x.shape for x in stage.inputs.values() if isinstance(x, Tensor)]
    return {shape[0] for shape in shapes if name in all_dims(shape)}


def _coupling(stage: Static, padded: Sequence[str]) -> Obstacle:
    """Why the first padded dim, which is the batch by custom, does not hold independent rows."""
    if not padded:
        return Obstacle("it has no padded dim")
    claimed = [(origin, how) for origin, name, how in stage.program.claimed if name == padded[0]]
    origins = [origin for origin, how in claimed if how is GLOBAL] or [o for o, _ in claimed]
    reason = f"the positions along {padded[0]} are not independent of each other"
    return Obstacle(reason, next(iter(origins), None))


def _merge(graph: Graph, analysis: Analysis, scheme: Scheme) -> Merged:
    (stage,) = analysis.statics
    merger = _Merger(graph, stage.program, scheme)
    origin = None
    try:
        fed = stage.program.inputs.items()
        inputs = {name: merger.fed(x) for name, x in fed if isinstance(x, Tensor)}
        for step in stage.program.steps:
            origin = step.origin
            merger.visit(step)
        origin = None
        return merger.finished(analysis, inputs)
    except Leak as leak:
        raise _Refused(Obstacle(str(leak), origin)) from leak
    except (LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise DynshapeError(
            f"dynshape's own rule for merging {origin or 'the inputs and outputs'} failed, which "
            f"is worth reporting: {error!r}. The model runs with merge=False."
        ) from error


class _Merger:
    """One pass over the steps of a repaired graph."""

    def __init__(self, graph: Graph, program: Program, scheme: Scheme) -> None:
        made = {name: step for step in program.steps for name in step.outputs}
        readers: dict[str, list[Step]] = defaultdict(list)
        for step in program.steps:
            for name in step.inputs:
                readers[name].append(step)
        builder = Builder(graph.opsets, {*graph.names, *program.needed, *made}, graph.target)
        self._draft = Draft(scheme, builder, made, readers)
        self._program, self._scheme = program, scheme
        self._formulas = {formula.name: formula for formula in program.size_tensors}
        identity = operator("", "Identity", graph.opsets[""])
        self._node = Node(builder, Walk(builder, {}), identity, Origin("alarm", "output"), {})

    def fed(self, x: Tensor) -> Value:
        frame = self._scheme.frame(x.axes)
        count = self._scheme.entries(frame)
        if not all(frame.lane(lane.axis) for lane in frame.lanes):
            raise Leak(f"the input {x.name!r} has a multiple of a dim on one axis")
        if self._scheme.batch and len({lane.parts for lane in frame.lanes}) > 1:
            raise Leak(f"the input {x.name!r} has two packed dims, and would be mostly padding")
        own = math.prod(size for size in x.shape if isinstance(size, int))
        if self._scheme.packed and not frame.lanes and own > _MOST_SEATED_ELEMENTS:
            raise Leak(f"the input {x.name!r} is large, and has none of the packed dims")
        lifted = not frame.rows and count != 1
        shape = [*[count] * lifted, *self._scheme.allocated(frame, count)]
        self._draft.values[x.name] = Value(frame, Tensor(x.name, x.dtype, axes_of(shape)), lifted)
        return self._draft.values[x.name]

    def visit(self, step: Step) -> None:
        tensors = {fact.name: fact for fact in step.facts if isinstance(fact, Tensor)}
        has_subgraphs = any(isinstance(each, Body | Verbatim) for each in step.attributes.values())
        if len(tensors) < len({fact.name for fact in step.facts}) or has_subgraphs:
            self._keep(step)
            return
        given = [name for name in step.inputs if name]
        results = [self._typed(y) for y in step.facts[len(given) :] if isinstance(y, Tensor)]
        inputs = [self._value(tensors[name]) if name else None for name in step.inputs]
        site = Site(self._draft, replace(self._node, origin=step.origin), step, inputs, results)
        values = self._apply(site)
        for result, value in zip(results, values, strict=True):
            self._draft.values[result.name] = value

    def finished(self, analysis: Analysis, inputs: Mapping[str, Value]) -> Merged:
        (stage,), draft, outputs = analysis.statics, self._draft, {}
        for name, fact in stage.program.outputs.items():
            assert isinstance(fact, Tensor)
            outputs[name] = value = self._value(fact)
            if value.frame != self._scheme.frame(value.frame.axes) or not all(
                value.frame.lane(lane.axis) for lane in value.frame.lanes
            ):
                raise Leak(f"the positions of the output {name!r} are interleaved")
        results = {name: value.tensor for name, value in outputs.items()}
        alarm = self._node.op("Sum", *draft.alarms) if draft.alarms else None
        results |= {alarm.name: alarm} if alarm else {}
        named = {
            name: draft.values[fact.name].tensor
            for name, fact in self._program.facts.items()
            if fact.name in draft.values
        }
        fed = {name: x.tensor for name, x in inputs.items()}
        watched = {x.name: x for x in (draft.values[name].tensor for name in self._program.watched)}
        program = draft.builder.program(fed, watched | results, named | watched)
        supplies = {
            x.name: supply for supply, x in draft.supplies.items() if x.name in program.needed
        }
        constants = [draft.for_entries(f, self._scheme.rows) for f in self._formulas.values()]
        program = replace(
            program,
            outputs=results,
            watched=list(watched),
            inputs={**program.inputs, **{n: draft.supplies[s] for n, s in supplies.items()}},
            size_tensors=[
                *program.size_tensors,
                *(f for f in constants if f.name in program.needed),
            ],
            literals=[each for each in self._program.literals if each.name in program.needed],
        )
        return Merged(
            self._scheme,
            stage,
            analysis,
            program,
            inputs,
            outputs,
            supplies,
            draft.lanes,
            list(dict.fromkeys(each.condition for each in draft.builder.requirements)),
            alarm.name if alarm else None,
        )

    def _apply(self, site: Site) -> Sequence[Value]:
        step = site.step
        if all(x.is_shared and not x.frame.places for x in site.inputs if x) and not site.is_shaped:
            return site.unchanged()
        rule = site.operator.merging
        if not rule:
            # A rule may call a node pointwise because it knows each index to be its own position.
            if self._scheme.packed and any(map(self._counts_positions, step.claims.inputs)):
                raise Leak("it takes positions as indices, and those restart for each request")
            return site.pointwise()
        names = site.operator.input_names
        given = [
            x for i, x in enumerate(site.inputs) if i >= len(names) or names[i] not in rule.keywords
        ]
        parameters: dict[str, Any] = {name: site.parameter(name) for name in rule.keywords}
        values = rule.function(
            site, *given, **{n: v for n, v in parameters.items() if v is not None}
        )
        return [values] if isinstance(values, Value) else list(values)

    def _counts_positions(self, x: Fact | None) -> bool:
        counts = isinstance(x, Tensor) and x.formula is not None and has_positions(x.formula)
        return counts and not self._scheme.packed.isdisjoint(all_dims(scalars(x)))

    def _keep(self, step: Step) -> None:
        """A step with subgraphs, or with values that are not tensors, can only stay as it is."""
        scheme, values = self._scheme, self._draft.values
        for name in step.reads():
            formula, value = self._formulas.get(name), values.get(name)
            if formula and self._draft.for_entries(formula, scheme.rows).is_input:
                raise Leak("it has no form that takes other sizes for each request")
            if value and (value.lifted or (scheme.packed and value.frame.places)):
                raise Leak("it has no form that takes other sizes for each request")
        sizes = [size for fact in step.facts if isinstance(fact, Tensor) for size in fact.shape]
        if scheme.packed and all_dims(sizes) & {scheme.batch, *scheme.packed}:
            raise Leak("it has no form that takes packed requests")
        for name in dict.fromkeys(step.reads()):
            if name in values and name in self._draft.makers and values[name].tensor.name != name:
                self._draft.builder.add(self._alias(step, values[name].tensor, name))
        self._draft.builder.add(step)
        frames = [values[name].frame for name in step.reads() if name in values]
        for y in step.facts:
            if isinstance(y, Tensor) and y.name in step.outputs:
                frame = scheme.frame(y.axes, *frames)
                shape = axes_of(scheme.allocated(frame, scheme.rows))
                values[y.name] = Value(frame, Tensor(y.name, self._typed(y).dtype, shape))

    def _alias(self, step: Step, x: Tensor, name: str) -> Step:
        return replace(
            step, op="Identity", domain="", inputs=[x.name], outputs=[name], attributes={}
        )

    def _value(self, fact: Tensor) -> Value:
        values = self._draft.values
        if formula := self._formulas.get(fact.name):
            axes = fact.axes if fact.shape == formula.shape else axes_of(formula.shape)
            value = self._draft.sized(formula, axes)
        elif fact.name in values:
            value = values[fact.name]
        else:
            value = values[fact.name] = Value(Frame(fact.axes), fact)  # A stored constant.
        return replace(value, fact=fact)

    def _typed(self, y: Tensor) -> Tensor:
        """A rule corrects the type of a result after it has emitted the step."""
        known = self._program.tensors[y.name]
        return Tensor(y.name, known.dtype if isinstance(known, Tensor) else y.dtype, y.axes)
