"""Operators that compute each element from the elements at the same position."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import Any

import numpy as np

from dynshape._compile.ir import arithmetic, spans
from dynshape._compile.ir.arithmetic import Arithmetic, folded, formula_of, moved, whole
from dynshape._compile.ir.broadcasting import broadcast
from dynshape._compile.ir.facts import (
    FINITE,
    Fill,
    Leak,
    Special,
    Tensor,
    hull,
    require_fixed,
    scalars,
)
from dynshape._compile.ir.merging.layouts import TensorLayout, Value
from dynshape._compile.ir.merging.moves import aligned, chosen, front_for, holding, put_back
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, merging_rule, rule
from dynshape._compile.ir.repairs import (
    above_padding,
    filled,
    may_hold_a_mask,
    require_few_axes,
    unfused,
)
from dynshape._compile.ir.spans import any_finite, rising, within
from dynshape._sizes import at_least, call, maximum, minimum, product, typical

POINTWISE = Trait.POINTWISE | Trait.FACTORED | Trait.EMPTY
_ARITHMETIC = POINTWISE | Trait.INFALLIBLE | Trait.KEEPS_NAN
_SLIP = 4e-6  # Kernels pass the ends of a function's range, so sqrt(1 - tanh(x)) may be NaN.


def pointwise(
    node: Node,
    inputs: Sequence[Tensor],
    span: spans.Bound | None = None,
    known: Arithmetic | None = None,
    keeps_zero: bool = False,
) -> Tensor:
    """`span` bounds the result, `known` computes it from sizes, and `keeps_zero` is f(0) == 0."""
    inputs, axes = broadcast(node, inputs)
    if refuses_to_broadcast(node.type, node.opset):
        _require_one_shape(node, inputs)
    y = node.emit(axes, *inputs)
    if known and (value := folded(node, known, inputs, y.dtype)):
        return value.but(formula=formula_of(node, known, inputs, y))
    bounds = [x.span for x in inputs]
    y = y.but(
        span=spans.of_result(span(*bounds) if span and all(bounds) else None, bounds, y.dtype),
        formula=formula_of(node, known, inputs, y) if known else None,
    )
    if keeps_zero and all(x.shape == y.shape for x in inputs):
        return y.with_fill(0, [i for i in y.padded_axes if all(x.holds(0, [i]) for x in inputs)])
    return y


def refuses_to_broadcast(op: str, opset: int) -> bool:
    return opset < 8 and op in ("Max", "Min", "Sum", "Mean")


def _require_one_shape(node: Node, inputs: Sequence[Tensor]) -> None:
    if len({tuple(size == 1 for size in x.shape) for x in inputs}) > 1:
        raise Leak(f"{node.type} does not broadcast at opset {node.opset}")
    for sizes in zip(*(x.shape for x in inputs), strict=True):
        reduce(node.equal, sizes)


def merge_elementwise(merge: MergeStep, *inputs: Value) -> list[Value]:
    layout = _broadcast_layout(merge, inputs)
    if merge.is_plain:
        return merge.unchanged(layout)
    if len(inputs) > 1 and refuses_to_broadcast(merge.step.op, merge.node.opset):
        raise Leak(f"it does not broadcast at opset {merge.node.opset}")
    operands = [aligned(merge, x, layout) for x in inputs]
    return merge.again(operands, [layout], lifted=max(x.rank for x in operands) > layout.rank)


def _broadcast_layout(merge: MergeStep, inputs: Sequence[Value]) -> TensorLayout:
    """A repair may state the shape that a result will be broadcast to, so look at the operands."""
    layout = merge.layout()
    wide = {i - x.rank for x in inputs for i, size in enumerate(x.layout.shape) if size != 1}
    return layout.without([axis for axis in range(layout.rank) if axis - layout.rank not in wide])


def elementwise(
    *ops: str, domain: str = "", since: int = 1, keeps_nan: bool = False, **facts: Any
) -> None:
    """Enrol operators that need no repair. `facts` are those of `pointwise`, and all optional."""
    traits = _ARITHMETIC if keeps_nan else POINTWISE | Trait.INFALLIBLE

    @rule(*ops, domain=domain, since=since, traits=traits)
    def apply(node: Node, *inputs: Tensor, **attributes: Any) -> Tensor:
        return pointwise(node, inputs, **facts)

    merging_rule(*ops, domain=domain)(merge_elementwise)


def on_sizes(function: Any, floats: str | None = None) -> Arithmetic:
    return Arithmetic(lambda _, *sizes: function(*sizes), partial(call, floats) if floats else None)


def ordering(strict: bool, swapped: bool) -> Arithmetic:
    sign = -1 if swapped else 1
    fractions = (lambda a, b: call("less", *(b, a)[::sign])) if strict else None
    return Arithmetic(lambda _, a, b: at_least(sign * (a - b), int(strict)), fractions)


def extreme(function: Any, floats: str) -> Arithmetic:
    return Arithmetic(
        lambda _, *sizes: reduce(function, sizes), lambda *v: reduce(partial(call, floats), v)
    )


_SUM = on_sizes(lambda a, b: a + b, "add")
_DIFFERENCE = on_sizes(lambda a, b: a - b, "subtract")
_PRODUCT = Arithmetic(
    lambda _, a, b: a * b, partial(call, "multiply"), signs_zero=arithmetic.any_may_be_negative
)
_FLOOR = Arithmetic(lambda _, a: a, partial(arithmetic.rounded, sign=1))
_CEILING = Arithmetic(lambda _, a: a, partial(arithmetic.rounded, sign=-1))
_NEAREST = on_sizes(lambda a: a, "round")
_NEGATIVE = Arithmetic(lambda _, a: -a, partial(call, "multiply", -1.0), signs_zero=lambda a: True)
_MAGNITUDE = Arithmetic(
    lambda _, a: maximum(a, -a),
    lambda a: call("most", call("add", 0.0, a), call("subtract", 0.0, a)),
)
_RECTIFIED = Arithmetic(lambda _, a: maximum(a, 0), partial(call, "most", 0.0))
_INVERSE = Arithmetic(floats=partial(call, "divide", 1.0))
_MOST, _LEAST = extreme(maximum, "most"), extreme(minimum, "least")
_ROOT = Arithmetic(floats=partial(call, "sqrt"))
_QUOTIENT = Arithmetic(arithmetic.quotient, partial(call, "divide"), closed=False)
_REMAINDER = Arithmetic(arithmetic.remainder, closed=False)
_TRUNCATED = Arithmetic(lambda node, a, b: a - b * arithmetic.quotient(node, a, b), closed=False)

elementwise("Sub", since=7, span=spans.subtracted, known=_DIFFERENCE, keeps_nan=True)
elementwise("Mul", since=7, span=spans.multiplied, known=_PRODUCT, keeps_nan=True)
elementwise("Abs", span=spans.absolute, known=_MAGNITUDE, keeps_zero=True)
elementwise("Max", span=rising(lambda *a: max(a)), known=_MOST)
elementwise("Min", span=rising(lambda *a: min(a)), known=_LEAST)
elementwise("Floor", span=any_finite, known=_FLOOR, keeps_zero=True)
elementwise("Ceil", span=any_finite, known=_CEILING, keeps_zero=True)
elementwise("Sqrt", span=spans.rooted, known=_ROOT, keeps_zero=True, keeps_nan=True)
elementwise("Round", span=any_finite, known=_NEAREST, keeps_zero=True)
elementwise("Reciprocal", span=spans.inverted, known=_INVERSE)
elementwise("Log", span=spans.logged)
elementwise("Relu", span=rising(lambda a: max(a, 0)), known=_RECTIFIED, keeps_zero=True)
elementwise("Tanh", "Erf", span=within(-1 - _SLIP, 1 + _SLIP), keeps_zero=True, keeps_nan=True)
elementwise("Sign", "Sin", span=within(-1, 1), keeps_zero=True)
elementwise("Cos", span=within(-1, 1))
elementwise("Softsign", span=within(-1 - _SLIP, 1 + _SLIP), keeps_zero=True)
elementwise("Sigmoid", span=within(0, 1 + _SLIP), keeps_nan=True)
elementwise("HardSigmoid", span=within(0, 1))
elementwise("Softplus", span=within(-_SLIP, math.inf))
elementwise("Gelu", span=any_finite, keeps_zero=True, keeps_nan=True)
elementwise("LeakyRelu", "Mish", "Swish", "Asinh", span=any_finite, keeps_zero=True)
elementwise("Elu", "Selu", "Celu", "Atan", "HardSwish", span=any_finite)  # On QNN, f(0) is not 0.
elementwise("Mean", "PRelu", "ThresholdedRelu", "Shrink", span=any_finite)
elementwise("Exp", keeps_nan=True)
elementwise("Tan", "Sinh", "Cosh", "Asin", "Acos", "Acosh", "Atanh")
elementwise("Equal", since=7, known=Arithmetic(arithmetic.is_equal))
elementwise("Greater", since=7, known=ordering(strict=True, swapped=False))
elementwise("Less", since=7, known=ordering(strict=True, swapped=True))
elementwise("GreaterOrEqual", known=ordering(strict=False, swapped=False))
elementwise("LessOrEqual", known=ordering(strict=False, swapped=True))
elementwise("Not", known=on_sizes(lambda a: 1 - a))
elementwise("And", since=7, known=on_sizes(lambda a, b: a * b))
elementwise("Or", since=7, known=on_sizes(lambda a, b: a + b - a * b))
elementwise("Xor", since=7, known=on_sizes(lambda a, b: a + b - 2 * a * b))
elementwise("IsNaN", "IsInf", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
elementwise("StringConcat", "RegexFullMatch")
elementwise("Gelu", "QuickGelu", domain=MICROSOFT, span=any_finite, keeps_nan=True)


@rule("FastGelu", "BiasGelu", domain=MICROSOFT, traits=_ARITHMETIC)
def biased_gelu(node: Node, *inputs: Tensor) -> Tensor:
    return pointwise(node, inputs, span=any_finite)


@merging_rule("FastGelu", "BiasGelu", domain=MICROSOFT)
def merge_biased_gelu(merge: MergeStep, x: Value, *bias: Value) -> list[Value]:
    if not all(each.is_shared for each in bias):
        raise Leak("its kernel takes one bias for all requests")
    return merge_elementwise(merge, x, *bias)


@rule("Add", since=7, traits=_ARITHMETIC)
def add(node: Node, a: Tensor, b: Tensor) -> Tensor:
    (a, b), _ = broadcast(node, [a, b])
    y = pointwise(node, [a, b], spans.added, _SUM, keeps_zero=True)

    def through_mask(reader: Node, fill: Fill, axes: Sequence[int]) -> Tensor | None:
        """Scores plus a mask: fill the mask, which is small and shared by every layer."""
        scores, mask = sorted((a, b), key=lambda x: -typical(product(x.shape))[0])
        back = [axis - y.rank for axis in axes]
        spanned = all(-i <= mask.rank and mask.axes[i].bare == y.axes[i].bare for i in back)
        for_softmax = fill == -math.inf and reader.type.endswith("Softmax")
        # Without infinity, a second mask in the scores could put real ones as low as the padding.
        may_tie = reader.builder.target.saturates and not reader.builder.target.portable
        if not for_softmax or not spanned or (may_tie and may_hold_a_mask(reader, scores)):
            return None
        if not reader.builder.trust(scores):
            return None
        mask = above_padding(reader, mask)
        masked = reader.raw("Add", y.axes, scores, filled(reader, mask, fill, back))
        return reader.builder.shown_in(masked, scores)

    return y.but(refill=through_mask) if y.is_float and y.rank > 2 else y


@rule("Neg", traits=_ARITHMETIC)
def negate(node: Node, x: Tensor) -> Tensor:
    if node.builder.target.rounds_integers and not x.is_float:
        return node.op("Sub", node.constant([0] if x.rank else 0, x.dtype), x)
    return pointwise(node, [x], spans.negated, _NEGATIVE, keeps_zero=True)


@rule("Sum", traits=POINTWISE | Trait.INFALLIBLE)
def add_all(node: Node, *terms: Tensor) -> Tensor:
    if any(map(scalars, terms)) and all(x.value is not None for x in terms):
        if refuses_to_broadcast(node.type, node.opset):
            _require_one_shape(node, terms)
        return reduce(partial(node.op, "Add"), terms)
    # A partial sum is rounded too, and may lose the small term that keeps the total from 0.
    return pointwise(node, terms, spans.added if len(terms) < 3 else any_finite, keeps_zero=True)


@rule("Pow", since=7, traits=_ARITHMETIC)
def power(node: Node, x: Tensor, exponent: Tensor) -> Tensor:
    degree = exponent.uniform if scalars(x) else None
    if (
        x.value is not None
        and degree is not None
        and exponent.shape in ((), (1,) * x.rank, x.shape)
    ):
        # Unlike this power, a root is NaN for -inf, and keeps the sign of a zero.
        if degree == 0.5 and x.is_float and all(map(arithmetic.is_positive, x.value.flat)):
            return node.op("Sqrt", x)
        if degree == 0.5 and x.is_float and all(whole(v) is not None for v in x.value.flat):
            return node.op("Sqrt", node.op("Add", x, 0.0))
        if degree in (1, 2, 3):
            y = reduce(partial(node.op, "Mul"), [x] * int(degree))
            for size in () if x.is_float else scalars(y):  # onnxruntime may compute in double.
                node.require(maximum(size, -size), "<=", 2**53)  # type: ignore[arg-type]
            if y.value is not None:
                return y
    return pointwise(node, [x, exponent], spans.raised)


@rule("Div", since=7, traits=POINTWISE | Trait.KEEPS_NAN)
def divide(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return _exactly(node, a, b, spans.divided, _QUOTIENT)


@rule("Mod", traits=POINTWISE)
def modulo(node: Node, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return _exactly(node, a, b, None, _TRUNCATED if fmod else _REMAINDER)


def _exactly(
    node: Node, a: Tensor, b: Tensor, span: spans.Bound | None, known: Arithmetic
) -> Tensor:
    """A division. The host does one of positions, for a provider that would round or overflow."""
    y, target = pointwise(node, _divisible(node, a, b), span, known), node.builder.target
    wide = [axis for axis, size in enumerate(y.shape) if size != 1]
    overflows = target.narrows and arithmetic.wide_magnitude(a) is not None
    if len(wide) != 1 or y.value is not None or not (target.rounds_integers or overflows):
        return y
    along = moved(y.but(formula=formula_of(node, known, [a, b], y)), {wide[0]: 0}, 1)
    if along is None:
        return y
    return y.but(name=node.builder.vector(along, y.axes, y.dtype).name)


def _divisible(node: Node, a: Tensor, b: Tensor) -> list[Tensor]:
    """Dividing integers by 0 is an error, and so is dividing the lowest by -1."""
    if a.is_float or (b.span and b.span[0] > 0):
        return [a, b]
    for size in a.shape:  # An empty `a` would let only the padding meet a real 0 in `b`.
        node.require(size, ">=", 1)
    return [a if a.span else filled(node, a, 0), filled(node, b, 1)]


@rule("Where", traits=_ARITHMETIC)
def where(node: Node, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    choice = Arithmetic(lambda _, *sizes: arithmetic.chosen(*sizes), arithmetic.chosen)  # type: ignore[arg-type]
    y = pointwise(node, [unfused(node, condition, a.dtype), a, b], known=choice)
    if y.value is not None:
        return y
    if node.repair:
        require_few_axes(node, y)
    if (
        b.fill is Special.ZERO_OR_NAN
        and a.uniform == 0
        and y.shape == b.shape
        and b.name in node.made_by(condition, "IsNaN")
    ):
        return y.but(axes=b.axes, fill=b.fill, span=(0, 1))  # A softmax, with empty rows cleared.
    return y.but(span=hull(a.span, b.span))


merging_rule("Add", "Neg", "Sum", "Pow", "Div", "Mod", "Where")(merge_elementwise)


@rule("Clip", traits=POINTWISE | Trait.INFALLIBLE)
def clip(
    node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None, **limits: float
) -> Tensor:
    require_fixed(low, high)
    ends = [
        node.constant(limits[end], x.dtype) if end in limits else None for end in ("min", "max")
    ]
    if clipped := _clipped_sizes(node, x, low or ends[0], high or ends[1]):
        return clipped
    y = node.emit(x.axes, x, low, high)
    least, most = (low.span if low else FINITE), (high.span if high else FINITE)
    if limits or not (x.span and least and most):
        return y.but(span=FINITE if limits and x.span else None)
    least, most = least if low else (-math.inf,) * 2, most if high else (math.inf,) * 2
    span = rising(lambda v, a, b: min(max(v, a), b))(x.span, least, most)
    return y.but(span=spans.of_result(span, [x.span], y.dtype))


def _clipped_sizes(node: Node, x: Tensor, *ends: Tensor | None) -> Tensor | None:
    """The clipped values, if all are known. A bound is one number, and so adds no axis."""
    y = x if x.value is not None and any(ends) else None
    for end, known, default in zip(ends, (_MOST, _LEAST), (-1, 1), strict=True):
        if y and not end and y.is_float:
            y = folded(node, _short_of_infinity(known, default * np.finfo(y.dtype).max), [y])
        elif y and end:
            if end.value is None or end.shape not in ((), (1,)):
                return None
            y = folded(node, known, [y, end.but(axes=(), value=end.value.reshape(()))])
    return y


def _short_of_infinity(known: Arithmetic, end: Any) -> Arithmetic:
    """Clipping by a bound that is left out, which is the last finite number of the type."""
    assert known.floats
    return Arithmetic(lambda _, size: size, partial(known.floats, float(end)))


@merging_rule("Clip")
def merge_clip(merge: MergeStep, x: Value, *limits: Value | None) -> list[Value] | Value:
    if all(limit.is_shared for limit in limits if limit):
        tensors = [each.tensor if each else None for each in (x, *limits)]
        return merge.again(tensors, [x.layout], x.lifted)
    if any(limit.rank > x.rank for limit in limits if limit):
        raise Leak("its limits differ between requests, and have more axes than its input")
    y = aligned(merge, x, x.layout)
    for passes, sign, limit in zip_longest(("Less", "Greater"), (-1, 1), limits):
        if limit:
            bound = put_back(merge, front_for(merge, limit, x.layout), x.layout).tensor
        elif y.is_float:  # The kernel stops short of infinity.
            bound = merge.node.constant(sign * float(np.finfo(y.dtype).max), y.dtype)
        else:
            continue
        # Max and Min would pass on a limit that is NaN, which Clip ignores.
        y = chosen(merge, merge.node.op(passes, y, bound), bound, y)
    return holding(x.layout, y)
