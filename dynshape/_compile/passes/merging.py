"""Turning a repaired graph into one that holds several requests. No operator is named here."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

from dynshape._compile.ir.builder import Builder
from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import Fact, Leak, Tensor, axes_of, scalars
from dynshape._compile.ir.merging.layouts import Batching, TensorLayout, Value
from dynshape._compile.ir.merging.step import MergedGraph, MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Body, Program, Step, Verbatim
from dynshape._compile.ir.registry import operator
from dynshape._compile.passes.analysis import Analysis, Constraints, analyse
from dynshape._compile.passes.stages import Static
from dynshape._compile.passes.survey import Graph
from dynshape._compile.passes.walk import Walk
from dynshape._errors import DynshapeError
from dynshape._plan.merging import MergedSizeInput
from dynshape._plan.values import Origin
from dynshape._signals import unless_signalled
from dynshape._sizes import Size, all_dims, dim, equal, has_positions

# An input with no packed axis is stored and computed on once for each segment, even unused ones.
_MOST_ELEMENTS_PER_SEGMENT = 4096


@dataclass(frozen=True)
class Obstacle:
    """Why requests cannot share a graph in some way, and the node at fault if there is one."""

    reason: str
    origin: Origin | None = None

    def __str__(self) -> str:
        return f"at {self.origin}, {self.reason}" if self.origin else self.reason


@dataclass(frozen=True, eq=False)
class Merged:
    """A stage that holds several requests. Its program takes `size_inputs` as inputs."""

    batching: Batching
    analysis: Analysis  # Each piece must meet its assumptions, as if it were alone.
    program: Program
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    size_inputs: Mapping[str, MergedSizeInput]
    packed_sizes: Sequence[Size]  # In each, the segments of a row must fit together.
    conditions: Sequence[Size]  # Of a bucket, besides the stage's: no tensor may be empty.
    nan_flag: str | None  # An output that is NaN for each row in which a NaN may have crossed over.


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
    """How each static stage merges. Host stages run for each request alone."""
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
            merged = _merge(graph, analysis, Batching(None, frozenset(padded)))
            return Merging(merged, Obstacle("its batch is fixed at 1"))
    not_stacked = None if batch else _coupling(stage, padded)
    packed = frozenset(padded) - {batch}
    not_packed = Obstacle("it has no padded dim besides its batch")
    if packed:
        try:
            return Merging(_merge(graph, analysis, Batching(batch, packed)), not_stacked)
        except _Refused as refused:
            not_packed = refused.obstacle
    if batch:
        try:
            return Merging(_merge(graph, analysis, Batching(batch)), None, not_packed)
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
    """How a model with state in place merges. Each stream takes a whole row, so none is packed."""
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
        return Merging(_merge(graph, analysis, Batching(batch)), None, not_packed)
    except _Refused as refused:
        return Merging(None, refused.obstacle, not_packed)


def _merge_single_rows(
    graph: Graph, analysis: Analysis, constraints: Constraints, padded: Sequence[str]
) -> Merged:
    """Pack requests into a batch of one row, for a model whose rows are not independent."""
    batch, *packed = padded
    follows = {**constraints.follows, batch: ("1", "merge")}
    single = analyse(graph, analysis.signature, replace(constraints, follows=follows))
    if obstacle := _whole_model_obstacle(single):
        raise _Refused(obstacle)
    if [name for name in single.free if single.is_padded(name)] != packed:
        raise _Refused(Obstacle("it pads other dims for a batch of 1"))
    merged = _merge(graph, single, Batching(None, frozenset(packed)))
    conditions = [*merged.conditions, equal(dim(batch, padded=False), 1)]
    return replace(merged, conditions=conditions)


def _whole_model_obstacle(analysis: Analysis) -> Obstacle | None:
    if analysis.plain:
        return Obstacle("padding='plain' makes no repairs, so nothing keeps requests apart")
    if len(analysis.stages) != 1 or not analysis.statics:
        origin = next((leak.origin for leak in analysis.leaks), None)
        return Obstacle("the model is split into stages", origin)
    stage = analysis.statics[0]
    if origin := stage.program.unreliable:
        return Obstacle("no static graph is known to run it rightly", origin)
    if stage.failure_flag:
        return Obstacle("its graph checks sizes that the data decides")
    for name, fact in (*stage.inputs.items(), *stage.outputs.items()):
        if not isinstance(fact, Tensor):
            return Obstacle(f"{name!r} is not a tensor of a known shape")
    return None


def _first_sizes(stage: Static, name: str) -> set[Size]:
    """The size of axis 0 in each input that has this dim."""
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


def _merge(graph: Graph, analysis: Analysis, batching: Batching) -> Merged:
    (stage,) = analysis.statics
    merger = _Merger(graph, stage.program, batching)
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
    except unless_signalled(LookupError, ValueError, TypeError, ArithmeticError) as error:
        raise DynshapeError(
            f"dynshape's own rule for merging {origin or 'the inputs and outputs'} failed, which "
            f"is worth reporting: {error!r}. The model runs with merge=False."
        ) from error


class _Merger:
    """One pass over the steps of a repaired graph."""

    def __init__(self, graph: Graph, program: Program, batching: Batching) -> None:
        made = {name: step for step in program.steps for name in step.outputs}
        readers: dict[str, list[Step]] = defaultdict(list)
        for step in program.steps:
            for name in step.inputs:
                readers[name].append(step)
        builder = Builder(graph.opsets, {*graph.names, *program.needed, *made}, graph.target)
        self._graph = MergedGraph(batching, builder, made, readers)
        self._program, self._batching = program, batching
        self._formulas = {formula.name: formula for formula in program.size_tensors}
        identity = operator("", "Identity", graph.opsets[""])
        self._node = Node(builder, Walk(builder, {}), identity, Origin("nan_flag", "output"), {})

    def fed(self, x: Tensor) -> Value:
        layout = self._batching.layout(x.axes)
        count = self._batching.entries(layout)
        if not all(layout.packed_axis(packed.axis) for packed in layout.packed_axes):
            raise Leak(f"the input {x.name!r} has a multiple of a dim on one axis")
        if self._batching.batch and len({packed.parts for packed in layout.packed_axes}) > 1:
            raise Leak(f"the input {x.name!r} has two packed dims, and would be mostly padding")
        own = math.prod(size for size in x.shape if isinstance(size, int))
        if self._batching.packed and not layout.packed_axes and own > _MOST_ELEMENTS_PER_SEGMENT:
            raise Leak(f"the input {x.name!r} is large, and has none of the packed dims")
        lifted = not layout.rows and count != 1
        shape = [*[count] * lifted, *self._batching.allocated(layout, count)]
        self._graph.values[x.name] = Value(layout, Tensor(x.name, x.dtype, axes_of(shape)), lifted)
        return self._graph.values[x.name]

    def visit(self, step: Step) -> None:
        tensors = {fact.name: fact for fact in step.facts if isinstance(fact, Tensor)}
        has_subgraphs = any(isinstance(each, Body | Verbatim) for each in step.attributes.values())
        if len(tensors) < len({fact.name for fact in step.facts}) or has_subgraphs:
            self._keep(step)
            return
        given = [name for name in step.inputs if name]
        results = [self._typed(y) for y in step.facts[len(given) :] if isinstance(y, Tensor)]
        inputs = [self._value(tensors[name]) if name else None for name in step.inputs]
        merge = MergeStep(
            self._graph, replace(self._node, origin=step.origin), step, inputs, results
        )
        values = self._apply(merge)
        for result, value in zip(results, values, strict=True):
            self._graph.values[result.name] = value

    def finished(self, analysis: Analysis, inputs: Mapping[str, Value]) -> Merged:
        (stage,), graph, outputs = analysis.statics, self._graph, {}
        for name, fact in stage.program.outputs.items():
            assert isinstance(fact, Tensor)
            outputs[name] = value = self._value(fact)
            if value.layout != self._batching.layout(value.layout.axes) or not all(
                value.layout.packed_axis(packed.axis) for packed in value.layout.packed_axes
            ):
                raise Leak(f"the positions of the output {name!r} are interleaved")
        results = {name: value.tensor for name, value in outputs.items()}
        add = partial(self._node.op, "Add")  # QNN does not take every Sum.
        nan_flag = reduce(add, graph.nan_flags) if graph.nan_flags else None
        results |= {nan_flag.name: nan_flag} if nan_flag else {}
        named = {
            name: graph.values[fact.name].tensor
            for name, fact in self._program.facts.items()
            if fact.name in graph.values
        }
        fed = {name: x.tensor for name, x in inputs.items()}
        probes = (  # One in a subgraph has stayed as it is.
            graph.values[name].tensor if name in graph.values else self._program.tensors[name]
            for name in self._program.watched
        )
        watched = {x.name: x for x in probes}
        # Its steps know only the shapes of one request.
        made = {x.tensor.name: x.tensor for x in graph.values.values()}
        program = graph.builder.program(fed, watched | results, named | watched | made)
        size_inputs = {
            x.name: size_input
            for size_input, x in graph.size_inputs.items()
            if x.name in program.needed
        }
        constants = [graph.for_entries(f, self._batching.rows) for f in self._formulas.values()]
        program = replace(
            program,
            outputs=results,
            watched=list(watched),
            merged_sizes=frozenset(size_inputs),
            alone=self._program,
            inputs={**program.inputs, **{n: graph.size_inputs[s] for n, s in size_inputs.items()}},
            size_tensors=[
                *program.size_tensors,
                *(f for f in constants if f.name in program.needed),
            ],
            literals=[each for each in self._program.literals if each.name in program.needed],
        )
        return Merged(
            self._batching,
            analysis,
            program,
            inputs,
            outputs,
            size_inputs,
            graph.packed_sizes,
            list(dict.fromkeys(each.condition for each in graph.builder.requirements)),
            nan_flag.name if nan_flag else None,
        )

    def _apply(self, merge: MergeStep) -> Sequence[Value]:
        step = merge.step
        if (
            all(x.is_shared and not x.layout.places for x in merge.inputs if x)
            and not merge.is_shaped
        ):
            return merge.unchanged()
        rule = merge.operator.merging
        if not rule:
            # A rule may call a node pointwise because it knows each index to be its own position.
            if self._batching.packed and any(map(self._counts_positions, step.claims.inputs)):
                raise Leak("it takes positions as indices, and those restart for each request")
            return merge.pointwise()
        names = merge.operator.input_names
        given = [
            x
            for i, x in enumerate(merge.inputs)
            if i >= len(names) or names[i] not in rule.keywords
        ]
        parameters: dict[str, Any] = {name: merge.parameter(name) for name in rule.keywords}
        values = rule.function(
            merge, *given, **{n: v for n, v in parameters.items() if v is not None}
        )
        return [values] if isinstance(values, Value) else list(values)

    def _counts_positions(self, x: Fact | None) -> bool:
        counts = isinstance(x, Tensor) and x.formula is not None and has_positions(x.formula)
        return counts and not self._batching.packed.isdisjoint(all_dims(scalars(x)))

    def _keep(self, step: Step) -> None:
        """A step with subgraphs, or with values that are not tensors, can only stay as it is."""
        batching, values = self._batching, self._graph.values
        for name in step.reads():
            formula, value = self._formulas.get(name), values.get(name)
            if formula and self._graph.for_entries(formula, batching.rows).is_input:
                raise Leak("it has no form that takes other sizes for each request")
            if value and (value.lifted or (batching.packed and value.layout.places)):
                raise Leak("it has no form that takes other sizes for each request")
        sizes = [size for fact in step.facts if isinstance(fact, Tensor) for size in fact.shape]
        if batching.packed and all_dims(sizes) & {batching.batch, *batching.packed}:
            raise Leak("it has no form that takes packed requests")
        for name in dict.fromkeys(step.reads()):
            if name in values and name in self._graph.makers and values[name].tensor.name != name:
                self._graph.builder.add(self._alias(step, values[name].tensor, name))
        self._graph.builder.add(step)
        layouts = [values[name].layout for name in step.reads() if name in values]
        for y in step.facts:
            if isinstance(y, Tensor) and y.name in step.outputs:
                layout = batching.layout(y.axes, *layouts)
                shape = axes_of(batching.allocated(layout, batching.rows))
                values[y.name] = Value(layout, Tensor(y.name, self._typed(y).dtype, shape))

    def _alias(self, step: Step, x: Tensor, name: str) -> Step:
        return replace(
            step, op="Identity", domain="", inputs=[x.name], outputs=[name], attributes={}
        )

    def _value(self, fact: Tensor) -> Value:
        values = self._graph.values
        if formula := self._formulas.get(fact.name):
            axes = fact.axes if fact.shape == formula.shape else axes_of(formula.shape)
            value = self._graph.sized(formula, axes)
        elif fact.name in values:
            value = values[fact.name]
        else:
            value = values[fact.name] = Value(TensorLayout(fact.axes), fact)  # A stored constant.
        return replace(value, fact=fact)

    def _typed(self, y: Tensor) -> Tensor:
        """A result with its final type, since a rule may correct that after it emits the step."""
        known = self._program.tensors[y.name]
        return Tensor(y.name, known.dtype if isinstance(known, Tensor) else y.dtype, y.axes)
