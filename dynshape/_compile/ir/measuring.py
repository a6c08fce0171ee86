"""Sizes that only the running graph knows, such as a count of matches or an offset in an input.

Rules treat them like any other size. But the session cannot supply what depends on them, so the
graph computes that itself, and checks what the rules assumed of them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from onnx.helper import np_dtype_to_tensor_dtype

from dynshape._compile.ir.arithmetic import LARGEST_INT32, whole
from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import BOOL, FLOAT32, INT64, Axis, DType, Fact, Leak, Tensor
from dynshape._compile.ir.lowering import Lowering
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Program, Step, as_run
from dynshape._compile.ir.repairs import filled
from dynshape._plan.values import EXACT_IN_SINGLE
from dynshape._sizes import (
    Atom,
    Call,
    Kind,
    Scalar,
    Size,
    Variable,
    at_bucket,
    has_positions,
    is_measured,
    of,
    product,
    terms,
)

# The host clamps a Slice's ends and a Loop's limit, which are often the largest int64.
_REACHING_THE_GRAPH = {"Slice": slice(1), "Loop": slice(1, None)}
_FRACTION = "it takes a fraction of a size that the data decides"
# QNN or OpenVINO computes these on integers exactly in some shapes, and as singles in others.
_ROUNDING = {"CumSum", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "ReduceMin"}
_WIDE = ("int64", "uint64", "uint32")


def measured(node: Node, x: Tensor) -> list[Size]:
    """A size for each element of a small tensor of integers."""
    count = math.prod(size for size in x.shape if isinstance(size, int))
    node.builder.compute = partial(_computed, node)
    flat = _cast(node, node.raw("Reshape", [count], x, shape=[count]), INT64)
    variables = [Variable(f"{x.name}[{index}]", Kind.DATA) for index in range(count)]
    for index, variable in enumerate(variables):
        element = node.raw("Slice", [1], flat, starts=[index], ends=[index + 1])
        node.builder.memo[variable, 1] = element if count > 1 else flat
    return [of(variable) for variable in variables]


def wide_inputs(program: Program) -> tuple[str, ...]:
    """The inputs wider than int32 that become offsets, or that reach a repair.

    The model's own node may take them whole, on the CPU. But a device with integers of 32 bits
    reads the largest int64, a common end of a slice, as -1.
    """

    def narrows(step: Step, _: Sequence[Tensor]) -> bool:
        takes_offset = step.origin.op == "offset" or (step.claims.op, step.op) == ("Trilu", "Less")
        return takes_offset or bool(step.repair)

    return _inputs_reaching(program, _WIDE, narrows)


def rounded_inputs(program: Program) -> tuple[str, ...]:
    """The inputs of integers that a device may round in a bucket, but not at their real size."""

    def rounds(step: Step, given: Sequence[Tensor]) -> bool:
        # One small operand is enough for a comparison to be exact.
        is_small = any(x.span and max(map(abs, x.span)) < EXACT_IN_SINGLE for x in given)
        is_padded = any(x.padded_axes for x in given)
        return step.op in _ROUNDING and is_padded and not (is_small or step.repair)

    return _inputs_reaching(program, (*_WIDE, "int32"), rounds)


def _inputs_reaching(
    program: Program, types: Sequence[str], is_at_risk: Callable[[Step, Sequence[Tensor]], bool]
) -> tuple[str, ...]:
    wanted: set[str] = set()
    for step in reversed(list(as_run(program.steps))):
        facts = map(program.tensors.get, step.reads(deep=False))
        given = [x for x in facts if isinstance(x, Tensor) and x.dtype.name in types]
        if is_at_risk(step, given) or not wanted.isdisjoint(step.outputs):
            wanted.update(x.name for x in given)
    return tuple(name for name, x in program.inputs.items() if x.name in wanted)


def wide_steps(program: Program) -> Iterator[Step]:
    """The steps on the model's constants of over 32 bits that fixed sizes would fold away."""
    data, wide = {x.name for x in program.inputs.values()}, set[str]()
    data.update(x.name for s in as_run(program.steps) for body in s.bodies for x in body.inputs)
    computed = {name for step in as_run(program.steps) for name in step.outputs} | data
    for step in as_run(program.steps):
        if not data.isdisjoint(step.reads()):
            data.update(step.outputs)
            continue
        given = step.claims.inputs[_REACHING_THE_GRAPH.get(step.claims.op, slice(None))]
        stored = (x for x in given if x and x.name not in computed)
        filled = step.claims.outputs if step.claims.op == "ConstantOfShape" else ()
        if any(map(_is_wide, (*stored, *filled))) or not wide.isdisjoint(step.reads()):
            made = map(program.tensors.get, step.outputs)
            wide.update(y.name for y in made if isinstance(y, Tensor) and y.dtype.name in _WIDE)
            yield step


def _is_wide(x: Fact | None) -> bool:
    if not isinstance(x, Tensor) or x.dtype.name not in _WIDE:
        return False
    known = () if x.value is None else (n for each in x.value.flat for _, n in terms(each))
    return any(LARGEST_INT32 < abs(n) < math.inf for n in (*known, *(x.span or ())))


def check_sizes(node: Node, conditions: Sequence[Size]) -> None:
    if node.builder.trusts_nothing:
        raise Leak("nothing could show that the data broke an assumption")
    check_in_graph(node, _cast(node, _InGraph(node).integer(product(conditions)), BOOL))


def check_below(node: Node, x: Tensor, most: Scalar) -> None:
    """Raise the failure flag unless each real element has a magnitude below `most`."""
    if node.builder.conditional:
        raise Leak("its repair must check the data, which a subgraph cannot do")
    x = filled(node, x, 0)  # Without their rules, these claim nothing, and each tile checks itself.
    low, high = (node.raw(op, [], x, keepdims=0) for op in ("ReduceMin", "ReduceMax"))
    check_in_graph(node, node.op("Less", node.constant([-most], x.dtype), low))
    check_in_graph(node, node.op("Less", high, node.constant([most], x.dtype)))


def check_in_graph(node: Node, holds: Tensor) -> None:
    """Raise the failure flag unless this one boolean holds. A NaN would not do on an NPU."""
    zero, one = (node.constant([each], FLOAT32) for each in (0, 1))
    if holds.rank != 1:
        holds = node.raw("Reshape", [1], holds, shape=[1])
    flag = node.raw("Where", [1], holds, node.builder.failed_check or zero, one)
    node.builder.failed_check = flag


def _computed(
    node: Node,
    dtype: DType,
    shape: Sequence[Size],
    elements: Sequence[Scalar],
    along: Scalar | None,
) -> str:
    """The name of a tensor that holds these elements, or one formula along its positions."""
    node.claims.worsen(GLOBAL, [*shape, *elements, 0 if along is None else along])
    length = at_bucket(product(shape))
    if along is None:
        parts = [_InGraph(node).typed(each, dtype) for each in elements]
        flat = node.raw("Concat", [length], *parts, axis=0) if len(parts) > 1 else parts[0]
    else:
        flat = _InGraph(node, length).typed(along, dtype)
        if flat.shape != (length,):
            flat = node.raw("Expand", [length], flat, shape=[length])
    allocated = [at_bucket(size) for size in shape]
    return node.raw("Reshape", allocated, flat, shape=allocated).name


class _InGraph(Lowering[Tensor]):
    """The host supplies every part of a size that it knows, and the graph computes the rest.

    A value that has positions is a vector of `length` elements.
    """

    def __init__(self, node: Node, length: Size = 1) -> None:
        self._node, self._length = node, length

    def typed(self, size: Scalar, dtype: DType) -> Tensor:
        return (
            self.given(size, dtype) if self.is_given(size) else self.cast(self.integer(size), dtype)
        )

    def op(self, op: str, *inputs: Tensor) -> Tensor:
        shape = next((x.shape for x in inputs if x.shape != (1,)), (1,))
        return self._node.raw(op, shape, *inputs)

    def cast(self, value: Tensor, dtype: DType) -> Tensor:
        return _cast(self._node, value, dtype)

    def is_given(self, size: Scalar) -> bool:
        return not is_measured(size)

    def given(self, size: Scalar, dtype: DType) -> Tensor:
        if has_positions(size):
            return self._node.builder.vector(size, [Axis(self._length)], dtype)
        return self._node.constant([size], dtype)

    def atom(self, atom: Atom) -> Tensor:
        memo, key = self._node.builder.memo, (atom, self._length if has_positions(of(atom)) else 1)
        if key not in memo:
            if not isinstance(atom, Call):
                raise Leak("it assumes something of a size that only a subgraph knows")
            memo[key] = self.call(atom)
        return memo[key]

    def integer(self, size: Scalar) -> Tensor:
        if (integral := whole(size)) is None:
            raise Leak(_FRACTION)
        return super().integer(integral)

    def double(self, size: Scalar) -> Tensor:
        raise Leak(_FRACTION)  # Many providers would round it to single or half precision.

    def floor_divide(self, a: Tensor, b: Tensor) -> Tensor:
        if self._node.builder.target.rounds_integers:
            raise Leak(_FRACTION)
        return super().floor_divide(a, b)


def _cast(node: Node, x: Tensor, dtype: DType) -> Tensor:
    """Emit a Cast directly, since Cast's rule would fold the value and ask for it again."""
    if x.dtype == dtype:
        return x
    return node.raw("Cast", x.shape, x, to=np_dtype_to_tensor_dtype(dtype)).but(dtype=dtype)
