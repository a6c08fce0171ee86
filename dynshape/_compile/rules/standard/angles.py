"""Sines and cosines of angles that grow with a size, as rotary positions do with the cache.

With fixed sizes, onnxruntime computes them beforehand in single precision. In half precision, an
angle of 1000 is off by up to a quarter. So there an angle is taken apart into what it is for a size
of 0 and what that size adds. Both have tables that onnxruntime can compute beforehand.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, helper

from dynshape._compile.ir.facts import FLOAT32, INT64, Axis, Tensor
from dynshape._compile.ir.node import Node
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
    at_bucket,
    dim,
    has_positions,
    is_padded,
    padded_dims,
    position,
    product,
    substitute,
)

_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand")
# Operators, and the functions in formulas.
_SUMS = {*_VIEWS, "Transpose", "Concat", "Cast", "Add", "Sub", "add", "subtract", "single"}
_SUMS |= {"signed"}
_PRODUCTS = {"Mul", "MatMul", "Einsum", "multiply"}
_CURVED = 2  # The degree of whatever is not known to be a straight line.
_FAR = 1 << 16  # A slope is measured over this many positions, so that rounding hardly affects it.
_MOST_STEPS = 16
_WIDEST = 2048  # Elements in a row of a table.


@rule("Sin", "Cos", traits=POINTWISE | Trait.INFALLIBLE)
def wave(node: Node, x: Tensor) -> Tensor:
    leaves: list[SizeTensor] = []
    is_rounded = node.builder.target.saturates and x.dtype == FLOAT32
    is_narrow = product(map(_one_if_padded, x.shape)) in range(_WIDEST + 1)
    is_straight = is_rounded and is_narrow and _degree(node, x, leaves) == 1
    dims = padded_dims(value for each in leaves for value in _values(each))
    vectors = (each for each in leaves if any(map(has_positions, _values(each))))
    lengths = {n for each in vectors for n in each.shape if is_padded(n)}
    if not (is_straight and (dims or lengths)):
        return pointwise(node, [x], within(-1, 1), keeps_zero=node.type == "Sin")
    with node.repairing("look up what half precision would round", *map(dim, dims)):
        zeros = dict.fromkeys(dims, 0)
        start = _again(
            node, x, zeros, lambda n: at_bucket(n) if n in lengths else _one_if_padded(n)
        )
        cos, sin = (_spread(node, node.op(op, start), x, lengths) for op in ("Cos", "Sin"))
        near = _again(node, x, zeros, _one_if_padded)
        for name in sorted(dims):
            far = _again(node, x, zeros | {name: _FAR}, _one_if_padded)
            slope = node.op("Div", node.op("Sub", far, near), _FAR)
            rows = [Axis(at_bucket(dim(name)) + 1), *[Axis(1)] * x.rank]
            turns = node.op("Mul", node.builder.vector(position(), rows, FLOAT32), slope)
            row = node.constant(dim(name), INT64)
            c, s = (node.op("Gather", node.op(op, turns), row) for op in ("Cos", "Sin"))
            cc, cs, sc, ss = (node.op("Mul", a, b) for a in (cos, sin) for b in (c, s))
            cos, sin = node.op("Sub", cc, ss), node.op("Add", sc, cs)
        return sin if node.type == "Sin" else cos


merging_rule("Sin", "Cos")(merge_elementwise)


def _spread(node: Node, table: Tensor, x: Tensor, lengths: Collection[Size]) -> Tensor:
    """A table in the shape of `x`. It is read by position, as that restarts in a packed row."""
    for axis, size in enumerate(x.shape):
        if size in lengths:
            places = node.builder.vector(position(), [Axis(size)], INT64)
            table = node.op("Gather", table, places, axis=axis)
    return table if table.shape == x.shape else node.op("Expand", table, shape=[*x.shape])


def _values(x: SizeTensor) -> Sequence[Scalar]:
    return x.elements if x.along is None else [x.along]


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
        return max(map(_degree_of, _values(known)), default=0)
    if not (step := node.builder.makers.get(x.name)):
        return _CURVED if known or x.padded_axes else 0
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


def _again(node: Node, x: Tensor, at: Mapping[str, int], resized: Callable[[Size], Size]) -> Tensor:
    """What `x` holds if its numbers are computed `at` these sizes, with its axes `resized`."""
    given, shape = {Variable(n, Kind.REAL): at[n] for n in at}, [*map(resized, x.shape)]
    if (known := node.builder.size_tensor(x.name)) and known.along is not None:
        return node.builder.vector(substitute(known.along, given), [*map(Axis, shape)], x.dtype)
    if known:
        values = np.array([substitute(each, given) for each in known.elements], object)
        return node.constant(values.reshape(shape), x.dtype)
    if not (step := node.builder.makers.get(x.name)):
        return x
    operands = step.facts[: 1 if step.op in _VIEWS else -1]
    inputs = [_again(node, t, at, resized) for t in operands if isinstance(t, Tensor)]
    if step.op in _VIEWS:
        return node.op("Expand" if step.op == "Expand" else "Reshape", *inputs, shape=shape)
    return node.op(step.op, *inputs, **{key: _plain(v) for key, v in step.attributes.items()})


def _plain(value: Any) -> Any:
    value = helper.get_attribute_value(value) if isinstance(value, AttributeProto) else value
    return value.decode() if isinstance(value, bytes) else value
