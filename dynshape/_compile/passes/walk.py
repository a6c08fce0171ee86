"""One pass over a graph, applying each node's rule. No operator is named here."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

from onnx import GraphProto, NodeProto, TypeProto, helper

from dynshape._compile.ir.builder import Builder
from dynshape._compile.ir.dependence import GLOBAL, POINTWISE, Claims
from dynshape._compile.ir.factored import with_factors_settled
from dynshape._compile.ir.facts import Fact, Items, Leak, Opaque, Tensor, UnreliableShape, scalars
from dynshape._compile.ir.inference import SizeNames, captures, function_body, infer, reads
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Step, Verbatim
from dynshape._compile.ir.registry import Rule, Trait, is_random, operator_of
from dynshape._compile.passes.state import in_parts
from dynshape._compile.rules.bands import follow_band
from dynshape._compile.rules.special_values import follow_suspects
from dynshape._compile.rules.standard.loops import check_for_steps
from dynshape._errors import logger
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._plan.case import LeakingNode
from dynshape._plan.values import Origin
from dynshape._signals import unless_signalled
from dynshape._sizes import (
    Size,
    actual,
    all_dims,
    at_bucket,
    at_least,
    is_bounded,
    nesting,
    padded_dims,
)

log = logger(__name__)

MALFORMED = "its inputs and attributes do not fit together"
FAULTY_RULE = "dynshape's own rule for it failed, which is worth reporting"

# A rule may walk its subgraph several times, to try several repairs or to unroll it. With nesting
# that multiplies, so it is limited to this many times the size of the outermost node.
_MOST_REPEATS = 64
# A repair may put each subgraph inside another, and protobuf reads only about 30 levels.
_DEEPEST = 14
# Older releases of onnxruntime take twice as long to load each further level.
_LOADS_DEEP_GRAPHS, _DEEPEST_BEFORE_THAT = (1, 32), 6
# Formulas are evaluated by recursion. Each Slice that may be cut short nests one more call.
_DEEPEST_FORMULA = 64


def origin_of(proto: NodeProto) -> Origin:
    return Origin(proto.name or next(filter(None, proto.output), ""), proto.op_type)


class Walk:
    """The facts of one scope: the main graph, a subgraph or a function body."""

    def __init__(
        self, builder: Builder, facts: MutableMapping[str, Fact], parent: Node | None = None
    ) -> None:
        self.builder = builder
        self.facts = facts
        self._parent = parent
        self._size_names = SizeNames()
        self._depth = 0
        self._outermost = self
        self._visits_left = 0.0  # In the subgraphs of the node that the outermost walk is at.
        self.unread: Collection[str] = ()

    def visit(self, proto: NodeProto) -> LeakingNode | None:
        """Emit the steps of one node and record the facts of its outputs, or say why not."""
        inputs = [self.facts[name] for name in reads(proto)]
        reaching = padded_dims(size for fact in inputs for size in scalars(fact))
        if self._outermost is self:
            size = sum(1 for _ in all_nodes([proto]))
            self._visits_left = _MOST_REPEATS * size if size > 1 else math.inf
        try:
            results = self._by_rule(proto, inputs, bool(reaching))
        except Leak as leak:
            padded = any(isinstance(fact, Tensor) and fact.padded_axes for fact in inputs)
            if not padded and not any(isinstance(fact, Items) for fact in inputs):
                unreliable = isinstance(leak, UnreliableShape) or any(map(_is_empty_data, inputs))
                # If the model itself fixes these sizes, a plain session infers the same.
                if unreliable and (any(map(scalars, inputs)) or self.builder.witness is not None):
                    self.builder.unreliable = self._origin(proto)
                if any(subgraphs(proto)):
                    op = operator_of(proto, self.builder.opsets)
                    node = Node(self.builder, self, op, self._origin(proto), {})
                    check_for_steps(node, proto, self.facts)
                outputs = self.as_it_is(proto, inferred=not unreliable)
                # A real size as a value is harmless, unless it may decide a shape.
                if not reaching or all(isinstance(fact, Tensor) for fact in outputs):
                    return None
            return LeakingNode(self._origin(proto), str(leak), (leak.dims & reaching) or reaching)
        for name, result in zip(proto.output, results, strict=False):
            if name and result:
                self.facts[name] = result
        return None

    def as_it_is(
        self,
        proto: NodeProto,
        unknown: Callable[[str, int], Size | None] = lambda name, axis: None,
        declared: Mapping[str, TypeProto] | None = None,
        inferred: bool = True,
    ) -> list[Fact]:
        """Emit a node unchanged. `unknown` may name the sizes that ONNX cannot infer."""
        inputs = {name: self.facts[name] for name in reads(proto)}
        op = operator_of(proto, self.builder.opsets)
        types = infer(op, proto, inputs, self._size_names, self.builder.opsets)
        outputs: dict[str, Fact] = {}
        for name in filter(None, proto.output):
            kind = types.get(name) or TypeProto()
            if not inferred:
                for dim in kind.tensor_type.shape.dim:
                    dim.Clear()
            if declared and name in declared and not kind.tensor_type.HasField("shape"):
                kind = declared[name]
            outputs[name] = self._size_names.fact_of(
                self.builder.name(name),
                kind,
                lambda axis, name=name: unknown(name, axis),  # type: ignore[misc]
            )
        present = {name: fact.name for name, fact in inputs.items()}
        captured = {name: present[name] for name in captures(proto)}
        step = Step(
            proto.op_type,
            proto.domain,
            [present.get(name, "") for name in proto.input],
            [outputs[name].name if name else "" for name in proto.output],
            {a.name: Verbatim(a.g, captured) if a.HasField("g") else a for a in proto.attribute},
            self._origin(proto),
            self._parent.repair if self._parent else None,
            op.traits | Trait.RANDOM if is_random(proto, self.facts) else op.traits,
            Claims([*inputs.values()], [*outputs.values()]),
            [*inputs.values(), *outputs.values()],
        )
        self.builder.add(step)
        self.builder.suspect_unbounded(outputs.values())
        varies = any(isinstance(x, Opaque) or scalars(x) for x in inputs.values())
        if varies and not self.builder.conditional:
            self.builder.unchecked.append(step)
        self.facts.update(outputs)
        return list(outputs.values())

    def apply(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Run the rule of `node`.

        Its traits say what need not be checked or prepared for it first.
        """
        rule = node.operator.rule
        if not rule:
            raise Leak(f"no rule covers {node.type}")
        if Trait.SEQUENCES not in rule.traits and any(isinstance(x, Items) for x in inputs):
            raise Leak("its rule takes no sequence")
        if Trait.FACTORED in rule.traits:
            return self._applied(rule, node, inputs)
        return with_factors_settled(node, inputs, partial(self._applied, rule, node))

    def _applied(
        self, rule: Rule, node: Node, inputs: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        bounded = [] if Trait.EMPTY in rule.traits else _require_elements(node, inputs)
        try:
            rule.signature.bind(node, *inputs, **node.parameters)
        except TypeError as error:
            raise Leak(f"its rule does not cover this form of it: {error}") from None
        if Trait.POINTWISE in rule.traits:
            node.pointwise(*inputs)
        presumed = len(self.builder.presumed)
        results = rule.function(node, *inputs, **node.parameters)
        for x in inputs:
            if x and x.name not in node.mentioned:
                node.depends(GLOBAL, *x.shape)
        for size in bounded:
            may_vanish = Trait.BOUNDED_EMPTY in rule.traits or _passes_through(node, size, results)
            is_settled = may_vanish or at_least(actual(size), 1) == 1
            node.require(at_bucket(size) if is_settled else size, ">=", 1)
        made = [in_parts(node, inputs, results)] if isinstance(results, Tensor) else list(results)
        if len(self.builder.presumed) > presumed and (first := made[0]) and first.is_float:
            self.builder.trusted[first.name] = first.span is not None
        return made

    def inline(self, node: Node, graph: GraphProto, inputs: Sequence[Tensor]) -> list[Tensor]:
        self._outermost._visits_left -= len(graph.node)
        if self._outermost._visits_left < 0:
            raise Leak(f"its subgraphs would be analysed more than {_MOST_REPEATS} times over")
        is_old = () < self.builder.target.release < _LOADS_DEEP_GRAPHS
        if self._depth >= (deepest := _DEEPEST_BEFORE_THAT if is_old else _DEEPEST):
            raise Leak(f"its subgraphs are nested more than {deepest} deep")
        facts: dict[str, Fact] = {t.name: self.builder.literal(t) for t in graph.initializer}
        facts.update(zip((value.name for value in graph.input), inputs, strict=True))
        inner = Walk(self.builder, ChainMap(facts, self.facts), node)
        inner._outermost, inner._depth = self._outermost, self._depth + 1
        for proto in graph.node:
            if leaking := inner.visit(proto):
                raise Leak(f"it contains a {proto.op_type}, and {leaking.reason}")
        outputs = [inner.facts[value.name] for value in graph.output]
        tensors = [output for output in outputs if isinstance(output, Tensor)]
        if len(tensors) < len(outputs):
            raise Leak("the shape of one of its results is only known at run time")
        return tensors

    def _origin(self, proto: NodeProto) -> Origin:
        return self._parent.origin if self._parent else origin_of(proto)

    def _by_rule(
        self, proto: NodeProto, facts: Sequence[Fact], padded: bool
    ) -> list[Tensor | None]:
        if not all(isinstance(fact, Tensor) for fact in facts):
            raise Leak("the shape of one of its inputs is only known at run time")
        inputs = [x if isinstance(x := self.facts.get(n), Tensor) else None for n in proto.input]
        op = operator_of(proto, self.builder.opsets)
        node = Node(self.builder, self, op, self._origin(proto), {})
        node.wanted = [bool(name) for name in proto.output]
        node.unread = frozenset(i for i, name in enumerate(proto.output) if name in self.unread)
        node.repair = self._parent.repair if self._parent else None
        node.claims.op, node.claims.parameters = op.op, node.parameters
        node.claims.label = origin_of(proto).name
        first, known = len(self.builder.steps), len(self.builder.suspects)
        try:
            with self.builder.attempt():
                if not op.rule and padded and (body := function_body(op, proto, inputs)):
                    made = iter(self.inline(node, body, [x for x in inputs if x]))
                    return [next(made) if wanted else None for wanted in node.wanted]
                node.claims.inputs = inputs = _bind(node, proto, inputs)
                node.claims.outputs = results = self.apply(node, inputs)
                if any(node.wanted[len(results) :]):
                    raise Leak("one of its outputs has no rule")
                if deep := [
                    n for y in results for n in scalars(y) if nesting(n) > _DEEPEST_FORMULA
                ]:
                    raise Leak(
                        f"the formula for its size nests over {_DEEPEST_FORMULA} calls", *deep
                    )
                if results and results[0]:
                    results[0] = follow_band(node, inputs, results[0])
                follow_suspects(node, facts, self.builder.steps[first:], known)
                return results
        except unless_signalled(LookupError, ValueError, TypeError, ArithmeticError) as error:
            log.debug("The rule of %s failed", node.origin, exc_info=True)
            ours = isinstance(error, TypeError)
            raise Leak(f"{FAULTY_RULE}: {error}" if ours else MALFORMED) from error


def _is_empty_data(fact: Fact) -> bool:
    """Whether a tensor is empty. Kernels are laxer than ONNX then, so inference may be wrong."""
    return isinstance(fact, Tensor) and fact.value is None and 0 in fact.shape


def _require_elements(node: Node, inputs: Sequence[Tensor | None]) -> list[Size]:
    """Require each axis to have an element. Returns those with a bound, which are often empty."""
    # Beside padded data, an empty constant is a parameter that was left blank. So is an empty list
    # after any data: the rule must still see the node, since it knows where ONNX infers wrongly.
    is_padded = any(x and x.padded_axes for x in inputs)
    data = [
        x
        for index, x in enumerate(inputs)
        if x and (x.value is None or not (is_padded or (index and x.shape == (0,))))
    ]
    sizes = dict.fromkeys(size for x in data for size in x.shape)
    if 0 in sizes and Trait.FIXED_EMPTY not in node.operator.traits:
        raise Leak("one of its inputs is empty")
    for size in sizes:
        if not isinstance(size, int) and not is_bounded(size):
            node.require(size, ">=", 1)
    return list(filter(is_bounded, sizes))


def _passes_through(node: Node, size: Size, results: Tensor | Sequence[Tensor | None]) -> bool:
    """Whether the node is pointwise along `size`, so that an empty axis gives an empty result."""
    outputs = [results] if isinstance(results, Tensor) else filter(None, results)
    alone = not node.is_part and all(node.claims.along(d) is POINTWISE for d in all_dims([size]))
    return alone and all(size in y.shape for y in outputs)


def _bind(node: Node, proto: NodeProto, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Give `node` its parameters, and return the inputs that remain."""
    op, rule = node.operator, node.operator.rule
    if not rule:
        raise Leak(f"no rule covers this operator at opset {op.opset}")
    originals: dict[str, Any] = {}
    for attribute in proto.attribute:
        known = rule.takes_any_attribute and (attribute.name in op.attributes or not op.schema)
        if attribute.name not in rule.keywords and not known:
            raise Leak(f"its rule does not know the attribute {attribute.name!r}")
        originals[attribute.name] = attribute
        node.parameters[attribute.name] = _decoded(helper.get_attribute_value(attribute))
    remaining = []
    for index, x in enumerate(inputs):
        name = op.input_names[index] if index < len(op.input_names) else ""
        if name not in rule.keywords:
            remaining.append(x)
        elif x and x.value is None:
            raise Leak(f"its input {name!r} is only known at run time")
        elif x and x.value is not None:
            originals[name], node.parameters[name] = x, x.value.tolist()
    while remaining and remaining[-1] is None:
        remaining.pop()
    node.originals = originals
    return remaining


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(each) for each in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
