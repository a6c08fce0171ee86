"""A node as its rule sees it: the means to emit steps and to state assumptions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from onnx import GraphProto, NodeProto, TypeProto

from dynshape._compile.ir.builder import Builder
from dynshape._compile.ir.dependence import GLOBAL, POINTWISE, Claims, Local, Reach, Summary
from dynshape._compile.ir.facts import (
    BOOL,
    FLOAT32,
    INT64,
    Axis,
    DType,
    Leak,
    Shape,
    Tensor,
    axes_of,
    scalars,
)
from dynshape._compile.ir.inference import SizeNames, infer
from dynshape._compile.ir.program import Body, Step
from dynshape._compile.ir.registry import Operator, operator
from dynshape._plan.statistics import StatisticKind
from dynshape._plan.values import Origin, Relation, Repair, Requirement
from dynshape._sizes import (
    Expr,
    Scalar,
    Size,
    all_dims,
    arguments,
    at_bucket,
    at_least,
    equal,
    padded_dims,
    surely_at_least,
    terms,
    typical,
)

_ONLY_TYPE = {"tensor(bool)": BOOL, "tensor(int64)": INT64, "tensor(float)": FLOAT32}


class Scope(Protocol):
    """The part of the walk that a rule may call back into."""

    def apply(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor | None]: ...

    def inline(self, node: Node, graph: GraphProto, inputs: Sequence[Tensor]) -> list[Tensor]: ...


@dataclass(eq=False)
class Node:
    builder: Builder
    scope: Scope
    operator: Operator
    origin: Origin
    parameters: dict[str, Any]  # Attributes, and the values of inputs that the rule names.
    originals: Mapping[str, Any] = field(default_factory=dict)  # Their protos and tensors.
    wanted: Sequence[bool] = (True,)  # Which outputs the graph asks for.
    repair: Repair | None = None
    claims: Claims = field(default_factory=Claims)
    mentioned: set[str] = field(default_factory=set)  # The tensors that its rule made a claim of.
    is_part: bool = False  # Whether another rule emits it.
    unread: frozenset[int] = frozenset()  # Outputs that have a name, but surely no reader.
    # By size, the axes with factors that its rule is being tried on: see `factored`.
    factored: Mapping[Size, Axis] = field(default_factory=dict)

    @property
    def type(self) -> str:
        return self.operator.op

    @property
    def opset(self) -> int:
        return self.builder.opsets[""]

    def wants(self, index: int) -> bool:
        return index < len(self.wanted) and self.wanted[index]

    # Emitting steps. Keyword values become attributes or constant inputs, as the opset has them,
    # and sizes in them are bucket sizes. None leaves one out.

    def emit(self, shape: Shape, /, *inputs: Tensor | None, **changes: Any) -> Tensor:
        """This node's own operator on these inputs. Nothing is known of the result's elements."""
        if any(self.wanted[1:]):
            raise Leak("only its first output has a rule")
        return self.emit_all([shape], *inputs, **changes)[0]

    def emit_all(
        self, shapes: Sequence[Shape], /, *inputs: Tensor | None, **changes: Any
    ) -> list[Tensor]:
        """Like `emit`, with a shape for each output. Those that are not wanted are not computed."""
        slots, attributes = self._arrange(inputs, changes)
        if not self.operator.accepts([x.dtype if x else None for x in slots]):
            raise Leak(f"its repair needs a form of {self.type} that opset {self.opset} lacks")
        names = [self.builder.name(self.origin.name) for _ in shapes]
        outputs = [
            Tensor(
                name, self._output_type(index, slots), tuple(map(self._laid_out, axes_of(shape)))
            )
            for index, (name, shape) in enumerate(zip(names, shapes, strict=True))
        ]
        step = Step(
            self.type,
            self.operator.domain,
            [tensor.name if tensor else "" for tensor in slots],
            [name if wanted else "" for name, wanted in zip(names, self.wanted, strict=False)],
            attributes,
            self.origin,
            self.repair,
            self.operator.traits,
            self.claims,
            [*filter(None, slots), *outputs],
        )
        self.builder.add(step)
        self.builder.note(outputs)
        return outputs

    def inferred(self, *inputs: Tensor | None) -> list[Tensor]:
        """The types and shapes that ONNX infers for this node's outputs, given these inputs."""
        slots, attributes = self._arrange(inputs, {})
        outputs = [f"{index}~output" for index in range(len(self.wanted))]
        proto = NodeProto(op_type=self.type, domain=self.operator.domain, output=outputs)
        proto.input.extend(x.name if x else "" for x in slots)
        proto.attribute.extend(attributes.values())
        names, given = SizeNames(), {x.name: x for x in slots if x}
        types = infer(self.operator, proto, given, names, self.builder.opsets)
        facts = [names.fact_of(n, types.get(n) or TypeProto(), lambda axis: None) for n in outputs]
        if len(tensors := [each for each in facts if isinstance(each, Tensor)]) < len(facts):
            raise Leak("ONNX cannot infer the shape of its result")
        return tensors

    def raw(self, op: str, shape: Shape, /, *inputs: Tensor | None, **parameters: Any) -> Tensor:
        """Emit another operator without its rule.

        The caller must make sure that padding is safe.
        """
        return self._child(op, parameters, 1).emit(shape, *inputs)

    def op(self, op: str, /, *inputs: Tensor | Scalar | None, **parameters: Any) -> Tensor:
        """Another operator, through its rule. Numbers and real sizes take the tensors' type."""
        (result,) = self.ops(op, 1, *inputs, **parameters)
        return result

    def ops(
        self, op: str, count: int, /, *inputs: Tensor | Scalar | None, **parameters: Any
    ) -> list[Tensor]:
        """Like `op`, for an operator with `count` outputs."""
        dtype = [each for each in inputs if isinstance(each, Tensor)][-1].dtype
        tensors = [
            each if each is None or isinstance(each, Tensor) else self.constant(each, dtype)
            for each in inputs
        ]
        results = self.scope.apply(self._child(op, parameters, count), tensors)
        return [result for result in results[:count] if result]

    def sibling(self, op: str, outputs: int) -> Node:
        """Another operator with several outputs, ready for `emit_all`."""
        return self._child(op, {}, outputs)

    def constant(self, values: Any, dtype: DType) -> Tensor:
        """A small tensor of numbers and real sizes."""
        return self.builder.constant(values, dtype)

    def inline(self, graph: GraphProto, inputs: Sequence[Tensor] = ()) -> list[Tensor]:
        """Emit the nodes of a subgraph here, and return its outputs."""
        return self.scope.inline(self, graph, inputs)

    @contextmanager
    def body(self) -> Iterator[list[Step]]:
        """Collect the steps that are emitted meanwhile, for a `Body`."""
        with self.builder.subgraph() as steps:
            yield steps

    def argument(self, like: Tensor, shape: Shape | None = None) -> Tensor:
        """A new input of a `Body`."""
        axes = axes_of(like.axes if shape is None else shape)
        self.builder.fed.add(name := self.builder.name("argument"))
        return Tensor(name, like.dtype, tuple(a.bare for a in axes))

    @contextmanager
    def repairing(self, action: str, *sizes: Scalar) -> Iterator[None]:
        """Report the steps that are emitted meanwhile as a repair.

        If nested, the outer one counts.
        """
        outer = self.repair
        if not outer and (dims := padded_dims(sizes)):
            self.repair = Repair(action, dims)
        try:
            yield
        finally:
            self.repair = outer

    def made_by(self, tensor: Tensor, op: str) -> Sequence[str]:
        """The names of the inputs of the `op` that made `tensor`; none if another did."""
        step = self.builder.makers.get(tensor.name)
        return step.inputs if step and (step.domain, step.op) == ("", op) else ()

    # Stating dependence. If a dim gets several claims, the worst holds. An input or a dim that no
    # claim mentions is global.

    def pointwise(self, *things: Tensor | Scalar | None) -> None:
        """Along these sizes, and all axes of these tensors, a position depends on itself alone."""
        for each in things:
            if isinstance(each, Tensor):
                self.across(each, ())
            elif each is not None:
                self.depends(POINTWISE, each)

    def across(self, x: Tensor | None, axes: Iterable[int], how: Reach | Local = GLOBAL) -> None:
        """The results depend on `x` in this way along these axes, and pointwise along the rest."""
        if x:
            self.mentioned.add(x.name)
            self.depends(POINTWISE, *x.shape)
            self.depends(how, *(x.shape[axis] for axis in axes))

    def depends(self, how: Reach | Local, *sizes: Scalar) -> None:
        if self.is_part:
            self.claims.worsen(how, sizes, repair=self.repair is not None)
        else:
            self.claims.state(how, sizes)

    def summarises(
        self, x: Tensor, axes: Sequence[int], *kinds: StatisticKind, epsilon: float | None = None
    ) -> None:
        """Along these axes the node reads only these statistics of `x`. See `Summary`."""
        if not self.is_part:
            kinds = () if 0 in x.shape else kinds  # Only the kernel says what no elements give.
            self.claims.summary = Summary(x, sorted({*map(x.axis, axes)}), kinds, epsilon)

    # Stating assumptions.

    def require(
        self,
        left: Size,
        relation: Relation,
        right: Size,
        *,
        certain: bool = False,
        real_only: bool = False,
        because: str = "",
    ) -> None:
        """Assume this of the real sizes and, unless `real_only`, of the bucket sizes.

        `because` says, in the user's words, what is the matter if it can never hold.
        """
        if relation == "==":
            condition = equal(left, right)
        else:
            condition = at_least(left, right) if relation == ">=" else at_least(right, left)
        if condition == 0:
            raise Leak(because or _unmet(left, relation, right, certain))
        if condition != 1:
            ours, theirs = all_dims([left]), all_dims([right])
            if relation == "==" and ours != theirs and (certain or (ours and theirs)):
                # Until the two dims are tied, their positions do not line up.
                self.claims.worsen(GLOBAL, [left, right])
            # A requirement that follows from a witness's decisions is not a limit of the model.
            certain = certain and not self.builder.conditional and self.builder.witness is None
            self.builder.requirements.append(
                Requirement(condition, left, relation, right, self.origin, certain, real_only)
            )

    def equal(self, a: Size, b: Size) -> Size:
        """Assume that two sizes are one, and return the simpler. This may tie dims together."""
        if a == b:
            return a
        if self.builder.witnessed(a - b):
            raise Leak(f"its repair takes the sizes {a} and {b} to be equal, and here they differ")
        for whole, part in ((a, b), (b, a)):
            if (both := arguments(part, "min")) and whole in both:
                self.require(whole, "<=", both[both.index(whole) - 1], certain=True)
                return whole
        self.require(a, "==", b, certain=True)
        if not self.builder.conditional:
            self.builder.ties.append(a - b)
        return min(a, b, key=lambda size: (isinstance(size, Expr), len(terms(size))))

    def guess(self, a: Size, b: Size) -> bool:
        """Like `equal`, for sizes that are only likely to be one. Returns whether it is assumed."""
        if a == b or self.builder.conditional or self.builder.witnessed(a - b) or equal(a, b) == 0:
            return a == b
        self.require(a, "==", b)
        self.builder.ties.append(a - b)
        return True

    def assumes(self, a: Size, b: Size) -> bool:
        """Whether a >= b in every request with no empty dim. If so, it becomes a requirement."""
        if proven := surely_at_least(a, b):
            self.require(a, ">=", b)
        return proven

    def decide(self, a: Size, b: Size, *, real_only: bool = False) -> bool:
        """Whether a >= b for the witness, or else for large requests. It becomes a requirement."""
        margin = self.builder.witnessed(a - b)
        if margin is None:
            margin = typical(a - b)[0]
        if isinstance(at_least(a, b), Expr) and not surely_at_least(a, b):
            self.builder.decided |= all_dims([a - b])
        if margin >= 0:
            self.require(a, ">=", b, real_only=real_only)
        else:
            self.require(a, "<=", b - 1, real_only=real_only)
        return margin >= 0

    def _laid_out(self, axis: Axis) -> Axis:
        return axis.bare if axis.factors else self.factored.get(axis.size, axis.bare)

    def _child(self, op: str, parameters: dict[str, Any], outputs: int) -> Node:
        other = operator("", op, self.opset)
        if not (other.schema or other.rule):
            raise Leak(f"its repair needs {op}, which opset {self.opset} lacks")
        fresh: dict[str, Any] = {"originals": {}, "wanted": (True,) * outputs, "mentioned": set()}
        return replace(self, operator=other, parameters=parameters, is_part=True, **fresh)

    def _arrange(
        self, inputs: Sequence[Tensor | None], changes: Mapping[str, Any]
    ) -> tuple[list[Tensor | None], dict[str, Any]]:
        names, rule = self.operator.input_names, self.operator.rule
        slots, attributes = list(inputs), {}
        named: dict[int, Tensor | None] = {
            names.index(name): None for name in (rule.keywords if rule else ()) if name in names
        }
        for name, value in (self.parameters | dict(changes)).items():
            original = None if name in changes else self.originals.get(name)
            if value is None:
                continue
            if name in names and name not in self.operator.attributes:
                named[names.index(name)] = self._as_input(value, original)
            elif name in self.operator.attributes or not self.operator.schema:
                attributes[name] = (
                    value if original is None or isinstance(value, Body) else original
                )
            else:
                raise Leak(f"its repair needs {self.type} to take {name!r}")
        for index in sorted(named):
            slots += [None] * (index - len(slots))
            slots.insert(index, named[index])
        while slots and slots[-1] is None:
            slots.pop()
        return slots, attributes

    def _as_input(self, value: Any, original: Tensor | None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        if original and not scalars(original):
            return original
        sizes = np.array(value, object)
        elements = [at_bucket(size) for size in sizes.flat]
        dtype = FLOAT32 if any(isinstance(element, float) for element in elements) else INT64
        values = np.array(elements, object).reshape(sizes.shape)
        return self.builder.constant(values, original.dtype if original else dtype, shown=False)

    def _output_type(self, index: int, slots: Sequence[Tensor | None]) -> DType:
        """As the schema has it, or else the first input's. A rule corrects it with `but`."""
        present = [tensor for tensor in slots if tensor]
        if schema := self.operator.schema:
            wanted = self.operator.output_types[: index + 1][-1]
            for kind, tensor in zip(self.operator.input_types, slots, strict=False):
                if tensor and kind == wanted:
                    return tensor.dtype
            allowed = schema.outputs[: index + 1][-1].types
            if len(allowed) == 1 and allowed <= _ONLY_TYPE.keys():
                return _ONLY_TYPE[next(iter(allowed))]
        return present[0].dtype if present else FLOAT32


def _unmet(left: Size, relation: Relation, right: Size, certain: bool) -> str:
    wanted = {"==": "", ">=": "at least ", "<=": "at most "}[relation]
    if certain:
        return (
            f"it takes a size of {wanted}{right} and gets {left}, so check the shapes that the "
            "model declares, and any formula in dims"
        )
    if relation == ">=" and right == 1:
        return "one of its tensors is always empty"
    return (
        f"its repair covers a size or an amount of {wanted}{right}, and this node's attributes "
        f"and fixed sizes give {left}"
    )
