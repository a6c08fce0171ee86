"""The functions that a size may call, and the evaluation of sizes.

Each works on Python numbers and on numpy arrays, so one formula gives a whole index vector.
Float arithmetic is done in double; rounding each result with `single` gives exactly float32's.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dynshape._sizes.expr import Atom, Call, Expr, Kind, Scalar, Size, Variable


def _pick(plain: Callable[..., Any], elementwise: Callable[..., Any]) -> Callable[..., Any]:
    def function(a: Any, b: Any) -> Any:
        return plain(a, b) if type(a) is type(b) is int else elementwise(a, b)

    return function


def _quietly(function: Callable[..., Any]) -> Callable[..., Any]:
    def quiet(*args: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*(np.asarray(a, np.float64) for a in args))

    return quiet


FUNCTIONS: dict[str, Callable[..., Any]] = {
    # A zero divisor fails a requirement; the quotient only has to exist until that is seen.
    "floordiv": lambda a, b: a // (b + (b == 0)),
    "min": _pick(min, np.minimum),
    "max": _pick(max, np.maximum),
    "is_natural": lambda a: (a >= 0) * 1,
    "is_zero": lambda a: (a == 0) * 1,
    "reserved": lambda size, bound: size,
    "counted": lambda count, most: count,
    "add": _quietly(np.add),
    "subtract": _quietly(np.subtract),
    "multiply": _quietly(np.multiply),
    "divide": _quietly(np.divide),
    "sqrt": _quietly(np.sqrt),
    "least": _quietly(np.minimum),
    "most": _quietly(np.maximum),
    "round": _quietly(np.rint),
    "round_down": _quietly(np.floor),
    "single": _quietly(lambda a: a.astype(np.float32).astype(np.float64)),
    "floor": _quietly(lambda a: np.floor(a).astype(np.int64)),
    "truncate": _quietly(lambda a: a.astype(np.int64)),
    "signed": lambda size, exact: exact,  # A whole float, which unlike its size may be -0.0.
    "less": lambda a, b: (a < b) * 1,
    "choose": lambda condition, a, b: np.where(condition, a, b),
}


class Point:
    """A value for each variable. It remembers the calls that it has evaluated."""

    def __init__(self, real: Mapping[str, int], bucket: Mapping[str, int] | None = None) -> None:
        allocated = real if bucket is None else bucket
        self._sizes = {Kind.REAL: real, Kind.DATA: real, Kind.BUCKET: allocated}
        self._known: dict[Atom, Any] = {}

    def __call__(self, size: Size) -> int:
        return int(self.scalar(size))

    def along(self, formula: Scalar, length: int) -> Any:
        """`formula` at positions 0 to `length` - 1, as an array."""
        point = Point(self._sizes[Kind.REAL], self._sizes[Kind.BUCKET])
        point._known[Variable("0", Kind.POSITION)] = np.arange(length, dtype=np.int64)
        return np.broadcast_to(point.scalar(formula), (length,))

    def scalar(self, size: Scalar) -> Any:
        if not isinstance(size, Expr):
            return size
        known = self._known
        total: Any = None  # Starting from 0 would lose the sign of -0.0.
        for monomial, coefficient in size.terms:
            term: Any = coefficient
            for atom in monomial:
                value = known.get(atom)
                if value is None:
                    value = known[atom] = self._atom(atom)
                term = term * value
            total = term if total is None else total + term
        return total

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Variable):
            return self._sizes[atom.kind][atom.name]
        assert isinstance(atom, Call)
        value = FUNCTIONS[atom.function](*map(self.scalar, atom.args))
        # A product of sizes may pass 64 bits, which only Python's own integers hold.
        is_numpy = isinstance(value, np.generic | np.ndarray)
        return int(value) if is_numpy and not value.ndim and value.dtype.kind == "i" else value
