"""Arithmetic on known values, so that shape computations become sizes instead of nodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from dynshape._compile.ir.facts import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    MOST_KNOWN_ELEMENTS,
    Axis,
    DType,
    Fact,
    Tensor,
    is_float,
    scalars,
)
from dynshape._compile.ir.node import Node
from dynshape._sizes import (
    Atom,
    Call,
    Expr,
    Kind,
    Point,
    Scalar,
    Size,
    Variable,
    all_dims,
    atom_of,
    call,
    equal,
    fullest,
    has_positions,
    is_measured,
    polynomial,
    position,
    select,
    substitute,
    surely_at_least,
    surely_natural,
    terms,
    typical,
    variables,
)

_FRACTIONAL = (
    *("add", "subtract", "multiply", "divide", "sqrt", "single", "choose", "least", "most"),
    *("round", "round_down"),  # These may be infinite.
)
LARGEST_INT32 = 2**31 - 1
_SMALL = 16  # A dim that any model should take.
_FOLDED = (BOOL, INT32, INT64, FLOAT32, FLOAT64)


class Unknown(Exception):
    """A value cannot be written as a size. The graph computes it instead."""


@dataclass(frozen=True)
class Arithmetic:
    """An operator on known values: `integers` takes whole sizes, and `floats` any numbers.

    If it is `closed`, whole floats give a whole result, so `integers` serves them too.
    """

    integers: Callable[..., Size] | None = None
    floats: Callable[..., Scalar] | None = None
    closed: bool = True
    # Whether it may make -0.0 of these whole numbers. Any operator may pass one on.
    signs_zero: Callable[..., bool] = lambda *sizes: False

    def __call__(self, node: Node, dtype: DType, *values: Scalar) -> Scalar:
        wholes = [whole(value) for value in values]
        sized = any(isinstance(value, Expr) for value in values)
        exact = not is_float(dtype) or (self.closed and (sized or not self.floats))
        if self.integers and exact and not any(value is None for value in wholes):
            return in_type(node, self.integers(node, *wholes), dtype)
        if not self.floats or not is_float(dtype):
            raise Unknown
        return in_type(node, self.floats(*values), dtype)

    def as_float(self, node: Node, dtype: DType, *values: Scalar) -> Scalar:
        """The result as a float. A size has no -0.0, so the sign is carried where it matters."""
        result = self(node, dtype, *values)
        if not self.floats or whole(result) != result:
            return result
        if any(map(_may_be_minus_zero, values)) or self.signs_zero(*values):
            return _signed(result, self.floats(*values))  # type: ignore[arg-type]
        return result


def whole(value: Scalar) -> Size | None:
    """`value` as a size, if it is surely a whole number."""
    if not isinstance(value, Expr):
        return int(value) if math.isfinite(value) and value == int(value) else None
    if not isinstance(atom := atom_of(value), Call):
        return value
    if atom.function == "signed":
        return whole(atom.args[0])
    return None if atom.function in _FRACTIONAL else value


def any_may_be_negative(*values: Scalar) -> bool:
    return not all(surely_natural(x) if isinstance(x, Expr) else x >= 0 for x in values)


def _signed(size: Size, exact: Scalar) -> Scalar:
    """A value that is `exact` as a float, and `size` when it is read as a whole number."""
    if not isinstance(size, Expr) and not isinstance(exact, Expr):
        return size or exact
    if whole(exact) is not None:
        return exact
    if surely_natural(size - 1) or surely_natural(-size - 1):
        return size
    result: Scalar = call("signed", size, exact)
    return result


def _may_be_minus_zero(value: Scalar) -> bool:
    if isinstance(value, Expr):
        return whole(value) != value
    return value == 0 and math.copysign(1, value) < 0


def in_type(node: Node, value: Scalar, dtype: DType) -> Scalar:
    """`value` as a cast to `dtype` leaves it."""
    size = whole(value)
    if not isinstance(value, Expr):
        if size is None and not is_float(dtype) and not math.isfinite(value):
            raise Unknown
        with np.errstate(over="ignore"):
            number: Scalar = np.array(value, dtype).item()
        return number
    if dtype == BOOL:
        if size is None:
            raise Unknown
        return 1 - equal(size, 0)
    if is_float(dtype) and is_measured(value):
        raise Unknown
    if size is None:
        return value if dtype == FLOAT64 else _rounded(value, dtype)
    held = _within_range(node, size, dtype)
    return value if is_float(dtype) and held == size else held


def _within_range(node: Node, size: Size, dtype: DType) -> Scalar:
    """A size in a type. Sizes neither round nor wrap, so it is required to be within range."""
    limit = 2 ** (np.finfo(dtype).nmant + 1) if is_float(dtype) else np.iinfo(dtype).max
    small = Point(dict.fromkeys(all_dims([size]), _SMALL))(size)
    if max(abs(small), abs(node.builder.witnessed(size) or 0)) > limit:
        if dtype.itemsize == 8 or is_measured(size):
            raise Unknown
        wrapped = (size + limit + 1) % (2 * limit + 2) - limit - 1
        return call("single", size) if dtype == FLOAT32 else wrapped
    # A remainder is 0 at typical sizes, so they say nothing of a large multiple of it, or of a
    # size that starts near the limit.
    is_steep = any(abs(factor * (factor if atoms else 2)) > limit for atoms, factor in terms(size))
    for signed in (size, -size):
        if surely_natural(1 - signed):
            continue
        if dtype == INT32 and is_measured(fullest(size)):
            node.require(signed, "<=", limit, real_only=True)
        elif dtype == FLOAT32 or is_steep or max(typical(signed)) > limit:
            node.require(signed, "<=", limit)
    return size


def _rounded(value: Expr, dtype: DType) -> Scalar:
    result: Scalar = call("single" if dtype == FLOAT32 else "truncate", value)
    return result


def folded(
    node: Node, arithmetic: Arithmetic, inputs: Sequence[Tensor], dtype: DType | None = None
) -> Tensor | None:
    """The result as a known value, if all inputs are known. `dtype` is that of the result."""
    values = [x.value for x in inputs if x.value is not None and x.dtype in _FOLDED]
    if len(values) < len(inputs) or np.broadcast(*values).size > MOST_KNOWN_ELEMENTS:
        return None
    result = dtype or inputs[-1].dtype
    compute = arithmetic.as_float if is_float(result) else arithmetic
    function = np.frompyfunc(lambda *v: compute(node, inputs[-1].dtype, *v), len(values), 1)
    try:
        with np.errstate(all="ignore"):
            return node.constant(function(*values), result)
    except (Unknown, OverflowError):
        return None


def formula_of(
    node: Node, arithmetic: Arithmetic, inputs: Sequence[Tensor], y: Tensor
) -> Size | None:
    """The formula of the result `y`, if the inputs are index vectors and single sizes."""
    if y.dtype not in (INT32, INT64) or all(x.formula is None for x in inputs):
        return None
    formulas = [spread(x, y.shape) for x in inputs]
    if not arithmetic.integers or any(each is None for each in formulas):
        return None
    try:
        return arithmetic.integers(node, *formulas)
    except Unknown:
        return None


def formula(x: Tensor) -> Size | None:
    if x.dtype not in (INT32, INT64):
        return None
    if x.formula is None and x.value is not None and x.value.size == 1:
        return whole(x.value.item())
    return int(x.uniform) if x.formula is None and x.uniform is not None else x.formula


def spread(x: Tensor, shape: Sequence[Size]) -> Size | None:
    """The formula of `x`, broadcast to `shape`."""
    own = formula(x)
    others = [axis for axis in range(-x.rank, 0) if x.shape[axis] != shape[axis]]
    if own is None or any(x.shape[i] != 1 and place(x, i) in variables(own) for i in others):
        return None  # That size may be 1, or another spelling of the same.
    result: Size = substitute(own, {place(x, axis): 0 for axis in others})
    return result


def place(x: Tensor, axis: int) -> Variable:
    """The variable for the position along an axis in the formula of `x`."""
    return Variable(str(x.rank - 1 - x.axis(axis)), Kind.POSITION)


def moved(x: Tensor, targets: dict[int, int], rank: int) -> Size | None:
    """The formula of `x`, after each axis has moved to its target among `rank` new ones."""
    if x.formula is None:
        return None
    places = {place(x, old): position(rank - 1 - new) for old, new in targets.items()}
    result: Size = substitute(x.formula, {place(x, i): 0 for i in range(x.rank)} | places)
    return result


def bounds(x: Tensor) -> tuple[Size, Size] | None:
    """The least and the greatest real element, if the formula never falls along any axis."""
    if x.formula is None:
        return None
    ends = {place(x, axis): size - 1 for axis, size in enumerate(x.shape)}
    for variable in ends.keys() & variables(x.formula):
        step = substitute(x.formula, {variable: position(int(variable.name)) + 1}) - x.formula
        if not surely_natural(step):
            return None
    return substitute(x.formula, dict.fromkeys(ends, 0)), substitute(x.formula, ends)


def wide_magnitude(x: Fact | None) -> Size | None:
    """How large the terms of the formula of `x` get, if they may need more than 32 bits."""
    if not isinstance(x, Tensor) or x.formula is None or x.dtype != INT64:
        return None
    ends = {place(x, axis): size - 1 for axis, size in enumerate(x.shape)}
    parts = (polynomial({atoms: abs(factor)}) for atoms, factor in terms(x.formula))
    most: Size = sum(substitute(part, ends) for part in parts)
    is_known = not (is_measured(most) or has_positions(most))
    return most if is_known and max(typical(most)) > LARGEST_INT32 else None


def largest(value: Scalar, bucket: Mapping[str, int], shape: Sequence[Scalar] = ()) -> float:
    """A bound on the magnitude of `value` in a bucket, at the positions of `shape`."""

    @cache
    def of_atom(atom: Atom) -> float:
        if isinstance(atom, Variable) and atom.kind is Kind.POSITION:
            return max((largest(size, bucket) for size in shape), default=0)
        if isinstance(atom, Variable):
            return math.inf if atom.kind is Kind.DATA else bucket.get(atom.name, math.inf)
        assert isinstance(atom, Call)
        bounds = [*map(of_value, atom.args)]
        match atom.function:
            case "is_natural" | "is_zero" | "less":
                return 1
            case "add" | "subtract":
                return sum(bounds)
            case "multiply":
                return math.prod(bounds)
            case "divide" | "floordiv":
                divisor = atom.args[1]  # One that is whole and not 0 is at least 1.
                divisor = whole(divisor) is not None if isinstance(divisor, Expr) else abs(divisor)
                return (bounds[0] / divisor if divisor else math.inf) + (atom.function != "divide")
            case "floor" | "round" | "round_down":
                return bounds[0] + 1
        return math.sqrt(bounds[0]) if atom.function == "sqrt" else max(bounds)

    def of_value(part: Scalar) -> float:
        if not isinstance(part, Expr):
            return abs(part)
        return sum(abs(factor) * math.prod(map(of_atom, atoms)) for atoms, factor in part.terms)

    return of_value(value)


def plain_values(x: Tensor) -> Any:
    """The elements of `x` in its own type, if they depend on no size."""
    return None if x.value is None or scalars(x) else x.value.astype(x.dtype)


def small_shape(axes: Sequence[Axis | Size]) -> list[int] | None:
    """These sizes, if they are fixed and a tensor of them is small enough to be known."""
    sizes = [axis.size if isinstance(axis, Axis) else axis for axis in axes]
    fixed = [size for size in sizes if isinstance(size, int)]
    return fixed if len(fixed) == len(sizes) and math.prod(fixed) <= MOST_KNOWN_ELEMENTS else None


def is_natural(node: Node, size: Size) -> bool:
    """Whether `size` >= 0, by proof or as a new requirement."""
    if surely_natural(size):
        return True
    if has_positions(size):
        raise Unknown
    return node.decide(size, 0, real_only=is_measured(size))


def rounded(value: Scalar, sign: int) -> Scalar:
    """The floor, or with a `sign` of -1 the ceiling."""
    if not isinstance(value, Expr):
        return sign * float(np.floor(sign * value))
    if whole(value) is not None:
        return value
    signed = value if sign > 0 else call("multiply", value, -1.0)
    exact: Scalar = call("round_down", signed)
    exact = exact if sign > 0 else call("multiply", exact, -1.0)
    return _signed(sign * call("floor", signed), exact) if _is_finite(value) else exact


def _is_finite(value: Scalar) -> bool:
    """Whether `value` is a number for every request with no empty dim."""
    if whole(value) is not None or not isinstance(atom := atom_of(value), Call):
        return isinstance(value, Expr) or math.isfinite(value)
    if atom.function == "divide" and not is_positive(atom.args[1]):
        return (
            isinstance(divisor := atom.args[1], int | float)
            and divisor < 0
            and _is_finite(atom.args[0])
        )
    if atom.function == "sqrt":
        return is_positive(atom.args[0])
    return all(map(_is_finite, atom.args))


def is_positive(value: Scalar) -> bool:
    """Whether `value` is a number above zero for every request with no empty dim."""
    if not isinstance(value, Expr):
        return 0 < value < math.inf
    if (size := whole(value)) is not None:
        return surely_at_least(size, 1)
    atom = atom_of(value)
    assert isinstance(atom, Call)
    keeps = atom.function in ("add", "multiply", "divide", "sqrt", "single", "least", "most")
    return keeps and all(map(is_positive, atom.args))


def quotient(node: Node, a: Size, b: Size) -> Size:
    """ONNX's integer division, which rounds towards zero."""
    if b == 0:
        raise Unknown
    if not is_natural(node, b - 1):
        node.require(b, "<=", -1, certain=True)
        return -quotient(node, a, -b)
    return a // b if is_natural(node, a) else -(-a // b)


def remainder(node: Node, a: Size, b: Size) -> Size:
    """With the sign of the divisor."""
    if b == 0 or has_positions(b):
        raise Unknown
    node.require(b * b, ">=", 1, certain=True, real_only=is_measured(b))
    return a % b


def is_equal(node: Node, a: Size, b: Size) -> Size:
    """Whether a == b. Exporters compare sizes with -1, which a requirement of >= 0 settles."""
    for size, other in ((a, b), (b, a)):
        negative = isinstance(other, int) and other < 0
        if (
            negative
            and not has_positions(size)
            and not is_measured(size)
            and min(typical(size)) >= 0
        ):
            node.require(size, ">=", 0)
            return 0
    return equal(a, b)


def chosen(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if not isinstance(condition, Expr):
        return a if condition else b
    first, second = whole(a), whole(b)
    if first is None or second is None:
        result: Scalar = call("choose", condition, a, b)
        return result
    return select(condition, first, second)
