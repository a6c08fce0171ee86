"""Loop. ONNX infers no shape for its results, so most become a Scan."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, reduce

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto

from dynshape._compile.ir.allocation import allocated
from dynshape._compile.ir.arithmetic import LARGEST_INT32
from dynshape._compile.ir.facts import (
    BOOL,
    INT32,
    INT64,
    Axis,
    Fact,
    Items,
    Leak,
    Tensor,
    UnreliableShape,
)
from dynshape._compile.ir.inference import needed_nodes
from dynshape._compile.ir.measuring import check_in_graph, measured
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.ir.repairs import viewed_as
from dynshape._compile.rules.standard.control import either, known, subgraph
from dynshape._compile.rules.standard.reshape import reshaped
from dynshape._compile.rules.standard.scan import loop_body, scanned
from dynshape._compile.rules.standard.sequences import items
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._sizes import (
    Size,
    all_dims,
    arguments,
    at_bucket,
    at_least,
    counted,
    dim,
    exact_quotient,
    is_bounded,
    is_measured,
    maximum,
    minimum,
    position,
    substitute,
    variables,
)

_MOST_COUNTED_TRIPS = 1 << 16  # A Scan needs a stored vector of this length.
_MOST_UNROLLED_TRIPS = 32
_ENDLESS = LARGEST_INT32  # Exporters write this many trips, or more, for a while loop.
_STEP = dim("\0step", padded=False)  # The number of any step, in a trial of the body.
_GAIN = dim("\0gain", padded=False)  # What a state has gained by then.


@rule("Loop", traits=Trait.POINTWISE | Trait.SEQUENCES)
def loop(
    node: Node,
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *states: Tensor,
    body: GraphProto,
) -> list[Tensor]:
    return _Loop(node, body, states).results(trips, condition)


def check_for_steps(node: Node, proto: NodeProto, facts: Mapping[str, Fact]) -> None:
    """Watch the loops in a node that is emitted as it is.

    With no step, what a loop collects has its inferred shape, which static sizes change.
    """
    nodes = list(all_nodes([proto]))
    stored = {t.name: t for each in nodes for body in subgraphs(each) for t in body.initializer}
    for each in nodes:
        if each.op_type != "Loop" or len(each.output) <= len(each.input[2:]):
            continue
        for name in filter(None, each.input[:2]):
            x = node.builder.literal(stored[name]) if name in stored else facts.get(name)
            if not isinstance(x, Tensor) or set(x.shape) - {1}:
                node.builder.unreliable = node.origin
            elif known(starts := x if x.dtype == BOOL else node.op("Less", 0, x)) == 1:
                continue
            elif node.builder.conditional:
                node.builder.unreliable = node.origin
            else:
                check_in_graph(node, starts)


class _Loop:
    def __init__(self, node: Node, body: GraphProto, states: Sequence[Tensor]) -> None:
        self.node, self.body, self.states = node, body, states
        # onnxruntime gives the body its counter and its condition in the rank that it declares.
        self.ones = [[1] * len(value.type.tensor_type.shape.dim) for value in body.input[:2]]
        self.collects = len(body.output) > len(states) + 1
        self._gathers = self.collects or any(isinstance(x, Items) for x in states)
        self.yes = node.constant(np.ones(self.ones[1]), BOOL)

    def results(self, trips: Tensor | None, condition: Tensor | None) -> list[Tensor]:
        node, most = self.node, known(trips) if trips else _ENDLESS
        starts = known(condition) if condition else 1
        if most is None or starts is None:
            return self._open_ended(trips, condition)
        if self.collects and (starts == 0 or at_least(0, most) == 1):
            raise UnreliableShape("with no step, its shapes are those that onnxruntime inferred")
        leaks = []
        # Try first the ways that need no checks in the graph.
        for way in (self._counted, self._unrolled, self._measured):
            try:
                with node.builder.attempt():
                    node.require(starts, "==", 1, because="it takes no step")
                    return way(most)
            except Leak as leak:
                leaks.append(leak)
        with suppress(Leak), node.builder.attempt():
            return self._open_ended(trips, condition)
        raise leaks[0]

    def _counter(self, value: Size) -> Tensor:
        return self.node.constant(np.full(self.ones[0], value, object), INT64)

    def _counters(self, count: Size) -> Tensor:
        return self.node.builder.vector(position(), [*map(Axis, (count, *self.ones[0]))], INT64)

    def _step(self, counter: Tensor, going: Tensor, *carried: Tensor) -> list[Tensor]:
        counter = counter.but(span=(0, np.iinfo(INT64).max))
        results = self.node.inline(self.body, [counter, going, *carried])
        if any(old.shape != new.shape for old, new in zip(carried, results[1:], strict=False)):
            raise Leak("its state changes shape")
        return results

    def _measured(self, most: Size) -> list[Tensor]:
        with self._measuring():
            return self._counted(most, measures=True)

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        """Refuse a body whose sizes depend on the step, unless the walk uses upper bounds."""
        builder = self.node.builder
        assumed, noted = len(builder.requirements), len(builder.extents)
        yield
        conditions = (each.condition for each in builder.requirements[assumed:])
        sizes = (*conditions, *[*builder.extents][noted:])
        if not builder.uses_upper_bounds and any(map(is_measured, sizes)):
            raise Leak("a size in its body depends on the step")

    def _at_step(self, step: Size, counter: Tensor, carried: Sequence[Tensor]) -> list[Tensor]:
        """The counter and the states, with the values that those which count have at this step."""
        values = {index: start + rise * step for index, (start, rise) in self._counting.items()}
        states = [_holding(x, values[i]) if i in values else x for i, x in enumerate(carried)]
        return [_holding(counter, step), *states]

    def _counted(self, most: Size, measures: bool = False) -> list[Tensor]:
        """A Scan over the counter. A sequence that gains an item in each step is collected."""
        node, states = self.node, self.states
        lists = {i: x for i, x in enumerate(states) if isinstance(x, Items)}
        if any(x.tensors or x.after for x in lists.values()):
            raise Leak("its sequence does not start empty")
        tensors = [i for i in range(len(states)) if i not in lists]
        grown = {i: items(node, [], after=x.name) for i, x in lists.items()}
        until = self._steps_until_stop(self.body.output[0].name)
        count = _fewest(most, until)
        if isinstance(count, int) and count > _MOST_COUNTED_TRIPS:
            raise Leak("it takes too many steps to count them")
        count = allocated(node, max(count, 0) if isinstance(count, int) else count)
        # With no step, onnxruntime has its own shapes for what the steps would have collected.
        collects = bool(lists) or self.collects
        needed = at_bucket(count) if is_bounded(count) and not collects else count
        node.require(needed, ">=", 1, because="it takes no step")

        def step(*given: Tensor) -> list[Tensor]:
            counter, by_index = given[-1], dict(zip(tensors, given, strict=False)) | grown
            carried = [by_index[i] for i in sorted(by_index)]
            if measures:
                now = counted(measured(node, counter)[0], count - 1)
                counter, *carried = self._at_step(now, counter, carried)
            going, *made = self._step(counter, self.yes, *carried)
            if until is None and known(going) != 1:
                raise Leak("it may stop early")
            added = [_one_more(made[i], lists[i].name) for i in lists]
            return [*(made[i] for i in tensors), *added, *made[len(states) :]]

        made = scanned(node, [states[i] for i in tensors], [self._counters(count)], step)
        final = dict(zip([*tensors, *lists], made, strict=False))
        final |= {i: items(node, [final[i]], stacked=True) for i in lists}
        return [*(final[i] for i in sorted(final)), *made[len(states) :]]

    def _any_states(self) -> list[Tensor]:
        node = self.node
        return [
            items(node, [], after=x.name) if isinstance(x, Items) else node.argument(x)
            for x in self.states
        ]

    @cached_property
    def _counting(self) -> dict[int, tuple[Size, int]]:
        """The states that count: where each starts, and what it gains in every step."""
        found, step = {}, self._counter(_STEP)
        for index, x in enumerate(self.states):
            if x.dtype in (INT32, INT64) and (start := known(x)) is not None:
                given = self._any_states()
                given[index] = _holding(given[index], start + _GAIN)
                name = self.body.output[1 + index].name
                new, assumed = self._trial([step, self.yes, *given], name)
                rise = None if new is None or assumed else new - start - _GAIN
                if isinstance(rise, int) and rise >= 0:
                    found[index] = start, rise
        return found

    def _steps_until_stop(self, condition: str) -> Size | None:
        """The steps until this value of the body is false, if it counts up to a size."""
        node = self.node
        counter, *states = self._at_step(_STEP, self._counter(_STEP), self._any_states())
        truth, assumed = self._trial([counter, self.yes, *states], condition)
        if truth is None or (last := _last_true_step(truth)) is None:
            return None
        count: Size = last + 2  # The step at which it is false is still taken.
        # A body that compares its counter as a float, as TensorFlow's do, assumes that it is small.
        limits = [each for each in map(_last_true_step, assumed) if isinstance(each, int)]
        if len(limits) < len(assumed) or min(limits, default=0) < 0:
            return None
        if limits:
            node.require(count, "<=", min(limits) + 1)
        return count if node.assumes(count, 1) else maximum(count, 1)

    def _trial(self, given: Sequence[Tensor], name: str) -> tuple[Size | None, list[Size]]:
        """A value of the body for any step, if it follows from sizes. It emits no step.

        The list holds the conditions that it assumes of the step, such as that it is not 0.
        Only the nodes that it needs are walked, or each nested loop would double the work.
        """
        outputs = [ValueInfoProto(name=name)]
        nodes, needed = needed_nodes(self.body.node, [name])
        stored = [tensor for tensor in self.body.initializer if tensor.name in needed]
        part = GraphProto(node=nodes, input=self.body.input, output=outputs, initializer=stored)
        builder, value, assumed = self.node.builder, None, []
        with suppress(Leak), builder.attempt(), self.node.body():
            builder.decided, before = frozenset(), len(builder.requirements)
            (result,) = self.node.inline(part, given)
            conditions = (each.condition for each in builder.requirements[before:])
            assumed = [each for each in conditions if all_dims([each]) & all_dims([_STEP, _GAIN])]
            value = None if builder.decided else known(result)
            raise Leak("it was a trial")
        return value, assumed

    def _unrolled(self, most: Size) -> list[Tensor]:
        """A few steps, one after the other, so that the state may change its shape."""
        node, states, rows = self.node, list(self.states), []
        if not isinstance(most, int) or most < 1:
            raise Leak("the number of its steps is not fixed")
        for index in range(most):
            if index == _MOST_UNROLLED_TRIPS:
                raise Leak("it takes too many steps to unroll")
            going, *made = node.inline(self.body, [self._counter(index), self.yes, *states])
            states, row = made[: len(states)], made[len(states) :]
            rows.append([node.op("Unsqueeze", y, axes=[0]) for y in row])
            if known(going) == 0:
                break
            if known(going) != 1:
                raise Leak("it may stop early")
        return [*states, *(node.op("Concat", *ys, axis=0) for ys in zip(*rows, strict=True))]

    def _open_ended(self, trips: Tensor | None, condition: Tensor | None) -> list[Tensor]:
        """A loop that the data may stop, as it stops a decoder. The body may still see the step."""
        try:
            with self.node.builder.attempt():
                return self._as_loop(trips, condition)
        except Leak:
            if self._gathers or (trips and known(trips) is None):
                raise
            limits = map(self._steps_until_stop, _conjuncts(self.body, self.body.output[0].name))
            most = _fewest(known(trips), *limits)
            if isinstance(most, int) and not 0 < most <= _MOST_COUNTED_TRIPS:
                raise
        with self._measuring():
            return self._until_stopped(most, condition or self.yes)

    def _until_stopped(self, most: Size, condition: Tensor) -> list[Tensor]:
        """A Scan over the most steps that it can take, which skips those after it has stopped."""
        node = self.node
        count = allocated(node, most)
        node.require(count, ">=", 1, because="it takes no step")

        def step(going: Tensor, *given: Tensor) -> list[Tensor]:
            *carried, counter = given

            def run() -> list[Tensor]:
                now = counted(measured(node, counter)[0], count - 1)
                valued, *states = self._at_step(now, counter, carried)
                more, *made = self._step(valued, self.yes, *states)
                return [reshaped(node, more, []), *made]

            skip = subgraph(node, [], lambda: [going, *carried])
            return either(node, going, subgraph(node, [], run), skip)

        states = [reshaped(node, condition, []), *self.states]
        return scanned(node, states, [self._counters(count)], step)[1:]

    def _as_loop(self, trips: Tensor | None, condition: Tensor | None) -> list[Tensor]:
        node, states = self.node, self.states
        if self._gathers:
            raise Leak("the number of its steps is only known at run time")
        for size in (size for each in (trips, condition) if each for size in each.shape):
            node.equal(size, 1)
        formals = [node.argument(each) for each in (self._counter(0), self.yes, *states)]
        results = node.sibling("Loop", len(states)).emit_all(
            [x.shape for x in states],
            trips,
            condition,
            *states,
            body=loop_body(node, formals, self._step),
        )
        pairs = zip(results, states, strict=True)
        return [viewed_as(node, y.but(dtype=x.dtype), x.shape) for y, x in pairs]


def _last_true_step(condition: Size) -> Size | None:
    """The step up to which a condition holds, if it says that the step has not passed a size."""
    if not (margin := arguments(condition, "is_natural")):
        return None
    first = substitute(margin[0], dict.fromkeys(variables(_STEP), 0))
    fall = exact_quotient(first - margin[0], _STEP)
    return first // fall if isinstance(fall, int) and fall >= 1 else None


def _holding(x: Tensor, value: Size) -> Tensor:
    return x.but(value=np.full([1] * x.rank, value, object))


def _fewest(*limits: Size | None) -> Size:
    """The least of these limits on the steps. None, or a huge number, is no limit."""
    real = [n for n in limits if n is not None and not (isinstance(n, int) and n >= _ENDLESS)]
    return reduce(minimum, real) if real else _ENDLESS


def _conjuncts(body: GraphProto, name: str) -> list[str]:
    """The values of `body` that must all be true for the one of this name to be."""
    joins = {
        n.output[0]: n.input for n in body.node if n.op_type in ("And", "Identity") and not n.domain
    }
    names = [name]
    for each in names:
        names += [part for part in joins.get(each, ()) if part not in names]
    return [each for each in names if each not in joins]


def _one_more(sequence: Tensor, name: str) -> Tensor:
    """The item that a step appended to the sequence of this name."""
    if not isinstance(sequence, Items) or sequence.after != name or len(sequence.tensors) != 1:
        raise Leak("its steps do not each append one item to its sequence")
    return sequence.tensors[0]
