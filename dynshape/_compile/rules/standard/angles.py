"""Sines and cosines of angles that grow with a size, as rotary positions do with the cache.

With fixed sizes, onnxruntime computes them beforehand in single precision. In half precision, an
angle of 1000 is off by up to a quarter. So there an angle is taken apart into what each size and
position adds to it. Those have tables that onnxruntime can compute beforehand.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, helper

from dynshape._compile.ir.facts import FLOAT32, INT64, Axis, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Step
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.spans import within
from dynshape._compile.rules.standard.elementwise import POINTWISE, merge_elementwise, pointwise
from dynshape._plan.values import SizeTensor
from dynshape._sizes import (
    Call,
    Expr,
    Kind,
    Scalar,
    Size,
    Variable,
    dim,
    has_positions,
    is_padded,
    of,
    padded_dims,
    position,
    product,
    substitute,
    variables,
)

_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand")
# Operators, and the functions in formulas.
_SUMS = {*_VIEWS, "Transpose", "Concat", "Cast", "Add", "Sub", "add", "subtract", "single"}
_SUMS |= {"signed"}
_PRODUCTS = {"Mul", "MatMul", "Einsum", "multiply"}
_CURVED = 2  # The degree of whatever is not known to be a straight line.
# A slope is measured over this many positions. Rounding then hardly affects it, and the angle still
# fits a half, in case an export runs with no optimiser, which leaves the tables to the device.
_FAR = 1 << 10
_BASE, _DIGITS = 256, 3  # Tables by digit stay small, and are the same in every bucket.
_SLACK = 2**-6  # A sine this far from the tables' comes from an angle that a device has rounded.
_HAS_WHERE = 9  # An opset.
_MOST_STEPS = 16
_WIDEST = 2048  # Elements in a row of a table.


@rule("Sin", "Cos", traits=POINTWISE | Trait.INFALLIBLE)
def wave(node: Node, x: Tensor) -> Tensor:
    target, leaves = node.builder.target, list[SizeTensor]()
    is_rounded = target.saturates and x.dtype == FLOAT32 and node.opset >= _HAS_WHERE
    is_narrow = product(map(_one_if_padded, x.shape)) in range(_WIDEST + 1)
    is_straight = is_rounded and is_narrow and target.folds and _degree(node, x, leaves) == 1
    dims = padded_dims(value for each in leaves for value in each.values)
    vectors = (each for each in leaves if any(map(has_positions, each.values)))
    lengths = {n for each in vectors for n in each.shape if is_padded(n)}
    if not (is_straight and len(lengths) < 2 and (dims or lengths)):
        return pointwise(node, [x], within(-1, 1), keeps_zero=node.type == "Sin")
    with node.repairing("look up what half precision would round", *lengths, *map(dim, dims)):
        zeros: dict[Variable, Size] = {Variable(name, Kind.REAL): 0 for name in sorted(dims)}
        zeros |= dict.fromkeys(variables(position()) if lengths else (), 0)
        start = _again(node, x, zeros)
        cos, sin = node.op("Cos", start), node.op("Sin", start)
        for variable in zeros:
            rise = node.op("Sub", _again(node, x, zeros | {variable: _FAR}), start)
            length = next(iter(lengths)) if variable.kind is Kind.POSITION else None
            for c, s in _by_digit(node, x, node.op("Div", rise, _FAR), of(variable), length):
                cc, cs, sc, ss = (node.op("Mul", a, b) for a in (cos, sin) for b in (c, s))
                cos, sin = node.op("Sub", cc, ss), node.op("Add", sc, cs)
        # Rounding must not take it past 1, since the model may take the root of 1 - y * y.
        y = node.op("Min", node.op("Max", sin if node.type == "Sin" else cos, -1), 1)
        # The graph may also run in singles, where it must round the angle as onnxruntime does.
        plain, probe = pointwise(node, [x], within(-1, 1)), node.op("Add", y, 4)
        in_single = node.op("Less", probe, node.op("Add", probe, 2**-12))
        slack = node.op("Where", in_single, node.constant(_SLACK, FLOAT32), 0)
        is_close = node.op("Less", node.op("Abs", node.op("Sub", plain, y)), slack)
        return node.op("Where", is_close, plain, y).but(span=(-1, 1))


merging_rule("Sin", "Cos")(merge_elementwise)


def is_spare(step: Step) -> bool:
    """Whether a sine is either folded, or used only where the tables bear it out."""
    return step.op in ("Cos", "Sin") and step.op == step.claims.op and step.repair is not None


def _by_digit(
    node: Node, x: Tensor, slope: Tensor, count: Size, length: Size | None
) -> Iterator[list[Tensor]]:
    """For each digit of `count`, the cosine and the sine of what it adds to an angle.

    With a `length`, it counts the positions along that axis of `x`.
    """
    node.require(count if length is None else length, "<=", _BASE**_DIGITS - 1)
    axis, rank = (0, x.rank + 1) if length is None else (x.shape.index(length), x.rank)
    rows = [Axis(_BASE if index == axis else 1) for index in range(rank)]
    for unit in (_BASE**power for power in range(_DIGITS)):
        angles = node.op("Mul", node.builder.vector(position() * unit, rows, FLOAT32), slope)
        digit = count // unit % _BASE
        if length is None:
            index = node.constant(digit, INT64)
        else:
            index = node.builder.vector(digit, [Axis(length)], INT64)
        yield [node.op("Gather", node.op(op, angles), index, axis=axis) for op in ("Cos", "Sin")]


def _one_if_padded(size: Size) -> Size:
    return 1 if is_padded(size) else size


def _combined(op: str, degrees: Sequence[int]) -> int:
    if op in _SUMS:
        return max(degrees)
    is_product = op in _PRODUCTS or (op in ("Div", "divide") and not degrees[1])
    return sum(degrees) if is_product else _CURVED


def _degree_of(value: Scalar) -> int:
    def of_atom(atom: object) -> int:
        if isinstance(atom, Call):
            degrees = [*map(_degree_of, atom.args)]
            return _combined(atom.function, degrees) if any(degrees) else 0
        assert isinstance(atom, Variable)
        return {Kind.BUCKET: 0, Kind.DATA: _CURVED}.get(atom.kind, 1)

    terms = value.terms if isinstance(value, Expr) else ()
    return max((sum(map(of_atom, atoms)) for atoms, _ in terms), default=0)


def _degree(node: Node, x: Tensor, leaves: list[SizeTensor], depth: int = 0) -> int:
    """That of `x` as a polynomial in positions and real sizes. Collects their `leaves`."""
    if (known := node.builder.size_tensor(x.name)) and known.shape == x.shape:
        leaves.append(known)
        return max(map(_degree_of, known.values), default=0)
    if not (step := node.builder.makers.get(x.name)):
        return 0 if x.name in node.builder.stored else _CURVED
    *inputs, y = (each for each in step.facts if isinstance(each, Tensor))
    is_exact = x.dtype == FLOAT32 or (step.op != "Div" and x.dtype == inputs[0].dtype == INT64)
    is_plain = y.shape == x.shape and not any(a.factors for t in (y, *inputs) for a in t.axes)
    padded = [[n for n in each.shape if is_padded(n)] for each in (y, *inputs)]
    keeps_axes = all(len({*own}) == len(own) and {*own} <= {*padded[0]} for own in padded)
    if depth > _MOST_STEPS or step.domain or not (is_exact and is_plain and keeps_axes):
        return _CURVED
    if _combined(step.op, [0, 0]):  # Most operators are ruled out before their inputs are seen.
        return _CURVED
    inputs = inputs[:1] if step.op in _VIEWS else inputs
    return _combined(step.op, [_degree(node, each, leaves, depth + 1) for each in inputs])


def _again(node: Node, x: Tensor, at: Mapping[Variable, Size]) -> Tensor:
    """What `x` holds `at` these sizes and this position along its padded axes, which become 1."""
    shape = [*map(_one_if_padded, x.shape)]
    given = {v: n for v, n in at.items() if v.kind is Kind.REAL or x.padded_axes}
    if (known := node.builder.size_tensor(x.name)) and known.along is not None:
        return node.builder.vector(substitute(known.along, given), [*map(Axis, shape)], x.dtype)
    if known:
        values = np.array([substitute(each, given) for each in known.elements], object)
        return node.constant(values.reshape(shape), x.dtype)
    if not (step := node.builder.makers.get(x.name)):
        return x
    operands = step.facts[: 1 if step.op in _VIEWS else -1]
    inputs = [_again(node, t, at) for t in operands if isinstance(t, Tensor)]
    if step.op in _VIEWS:
        return node.op("Expand" if step.op == "Expand" else "Reshape", *inputs, shape=shape)
    return node.op(step.op, *inputs, **{key: _plain(v) for key, v in step.attributes.items()})


def _plain(value: Any) -> Any:
    value = helper.get_attribute_value(value) if isinstance(value, AttributeProto) else value
    return value.decode() if isinstance(value, bytes) else value
