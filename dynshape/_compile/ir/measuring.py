"""Sizes that only the running graph knows, such as a count of matches or an offset in an input.

Rules treat them like any other size. But the session cannot supply what depends on them, so the
graph computes that itself, and checks what the rules assumed of them.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from dynshape._compile.ir.arithmetic import whole
from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import BOOL, FLOAT32, INT64, Axis, DType, Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._sizes import (
    Atom,
    Call,
    Expr,
    Kind,
    Scalar,
    Size,
    Variable,
    at_bucket,
    has_positions,
    is_measured,
    of,
    polynomial,
    product,
)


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


def guarded(
    node: Node, results: Mapping[str, Tensor], conditions: Sequence[Size]
) -> dict[str, Tensor]:
    """`results`, turned to NaN if a condition fails. The session then runs the request unpadded."""
    if node.builder.trusts_nothing or not all(y.is_float for y in results.values()):
        raise Leak("its results could not show that the data broke an assumption")
    holds = _cast(node, _integers(node, product(conditions), 1), BOOL)
    marked = {}
    for name, y in results.items():
        for size in y.shape:
            node.require(size, ">=", 1)
        factor = node.raw("Where", [1], holds, *(node.constant([v], FLOAT32) for v in (1, np.nan)))
        factor = _cast(
            node, factor if y.rank else node.raw("Reshape", [], factor, shape=[]), y.dtype
        )
        node.builder.trusted[factor.name] = y.dtype
        marked[name] = node.raw("Mul", y.axes, y, factor)
    return marked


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
        parts = [_numbers(node, each, 1, dtype) for each in elements]
        flat = node.raw("Concat", [length], *parts, axis=0) if len(parts) > 1 else parts[0]
    else:
        flat = _numbers(node, along, length, dtype)
        if flat.shape != (length,):
            flat = node.raw("Expand", [length], flat, shape=[length])
    allocated = [at_bucket(size) for size in shape]
    return node.raw("Reshape", allocated, flat, shape=allocated).name


def _numbers(node: Node, value: Scalar, length: Size, dtype: DType) -> Tensor:
    if not is_measured(value):
        return _supplied(node, value, length, dtype)
    if (size := whole(value)) is None:
        raise Leak("it takes a fraction of a size that the data decides")
    return _cast(node, _integers(node, size, length), dtype)


def _supplied(node: Node, value: Scalar, length: Size, dtype: DType) -> Tensor:
    if has_positions(value):
        return node.builder.vector(value, [Axis(length)], dtype)
    return node.constant([value], dtype)


def _integers(node: Node, size: Size, length: Size) -> Tensor:
    """A vector of one element, or of `length` if `size` has positions."""
    if not isinstance(size, Expr) or not is_measured(size):
        return _supplied(node, size, length, INT64)
    terms, known = [], size
    for monomial, coefficient in size.terms:
        if unknown := [atom for atom in monomial if is_measured(of(atom))]:
            known -= polynomial({monomial: coefficient})  # type: ignore[assignment]
            scale = product([coefficient, *(of(a) for a in monomial if a not in unknown)])
            factors = [_atom(node, atom, length) for atom in unknown]
            factors += [_supplied(node, scale, length, INT64)] if scale != 1 else []
            terms.append(reduce(partial(_joined, node, "Mul"), factors))
    terms += [_supplied(node, known, length, INT64)] if known != 0 else []
    return reduce(partial(_joined, node, "Add"), terms)


def _atom(node: Node, atom: Atom, length: Size) -> Tensor:
    key = atom, length if has_positions(of(atom)) else 1
    if key not in node.builder.memo:
        if not isinstance(atom, Call):
            raise Leak("it assumes something of a size that only a subgraph knows")
        node.builder.memo[key] = _call(node, atom, length)
    return node.builder.memo[key]


def _call(node: Node, atom: Call, length: Size) -> Tensor:
    def argument(index: int) -> Tensor:
        if (size := whole(atom.args[index])) is None:
            raise Leak("it takes a fraction of a size that the data decides")
        return _integers(node, size, length)

    a, join = argument(0), partial(_joined, node)
    match atom.function:
        case "reserved" | "counted":
            return a
        case "is_natural":
            return _cast(node, join("Less", node.constant([-1], INT64), a), INT64)
        case "is_zero":
            return _cast(node, join("Equal", a, node.constant([0], INT64)), INT64)
        case "min":
            return join("Where", join("Less", a, argument(1)), a, argument(1))
        case "max":
            return join("Where", join("Less", a, argument(1)), argument(1), a)
        case "floordiv" if (
            not node.builder.target.rounds_integers
        ):  # Div rounds towards zero, and fails for a divisor of 0.
            zero = _cast(node, join("Equal", argument(1), node.constant([0], INT64)), INT64)
            divisor = join("Add", argument(1), zero)
            return join("Div", join("Sub", a, join("Mod", a, divisor)), divisor)
    raise Leak("it takes a fraction of a size that the data decides")


def _joined(node: Node, op: str, *vectors: Tensor) -> Tensor:
    shape = next((x.shape for x in vectors if x.shape != (1,)), (1,))
    return node.raw(op, shape, *vectors)


def _cast(node: Node, x: Tensor, dtype: DType) -> Tensor:
    """Not through Cast's rule, which would fold the value and ask for it again."""
    if x.dtype == dtype:
        return x
    return node.raw("Cast", x.shape, x, to=np_dtype_to_tensor_dtype(dtype)).but(dtype=dtype)
