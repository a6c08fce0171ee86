"""Sizes as polynomials over variables and calls, in one canonical form.

A constant is always a plain number, so `size == 1` and `isinstance(size, int)` mean what they say.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import TypeAlias
from weakref import WeakValueDictionary


class Kind(Enum):
    REAL = "real"  # The request's size along a padded dim.
    BUCKET = "bucket"  # Its allocated size. A dim that is not padded has only this one.
    POSITION = "position"  # An index along an axis of a tensor.


class Atom:
    """A factor that a polynomial cannot take apart. Equal atoms are one object."""

    __slots__ = ("__weakref__", "key", "variables")
    key: str  # Orders atoms, the same way in every process.
    variables: frozenset[Variable]


_atoms: WeakValueDictionary[object, Atom] = WeakValueDictionary()


class Variable(Atom):
    __slots__ = ("kind", "name")
    name: str
    kind: Kind

    def __new__(cls, name: str, kind: Kind) -> Variable:
        found = _atoms.get((name, kind))
        if not isinstance(found, Variable):
            new = super().__new__(cls)
            new.name, new.kind, new.key = name, kind, f"{name}\0{kind.value}"
            new.variables = frozenset([new])
            found = _atoms.setdefault((name, kind), new)
        assert isinstance(found, Variable)
        return found


class Call(Atom):
    """One of `functions.FUNCTIONS`, applied to arguments."""

    __slots__ = ("args", "function")
    function: str
    args: tuple[Scalar, ...]

    def __new__(cls, function: str, *args: Scalar) -> Call:
        identity = (function, *(repr(a) if isinstance(a, float) else a for a in args))
        found = _atoms.get(identity)
        if not isinstance(found, Call):
            new = super().__new__(cls)
            new.function, new.args = function, args
            spelled = repr([function, *(_key(a) for a in args)])
            new.key = f"\x7f{zlib.crc32(spelled.encode()):08x}"
            new.variables = frozenset().union(*map(variables, args))
            found = _atoms.setdefault(identity, new)
        assert isinstance(found, Call)
        return found


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A sum of products of atoms, with integer coefficients, that is not a constant."""

    __slots__ = ("_hash", "padded", "terms", "variables")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms  # Highest degree first; the constant, if any, last.
        self.variables = frozenset[Variable]().union(*(a.variables for m, _ in terms for a in m))
        self.padded = any(variable.kind is Kind.REAL for variable in self.variables)
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError("a size that depends on the request is neither true nor false")

    def __add__(self, other: Size) -> Size:
        total = dict(self.terms)
        for monomial, coefficient in terms(other):
            total[monomial] = total.get(monomial, 0) + coefficient
        return polynomial(total)

    def __mul__(self, other: Size) -> Size:
        total: dict[Monomial, int] = {}
        for left, a in self.terms:
            for right, b in terms(other):
                monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
                total[monomial] = total.get(monomial, 0) + a * b
        return polynomial(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        from dynshape._sizes.algebra import floor_divide

        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        from dynshape._sizes.algebra import floor_divide

        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        from dynshape._sizes.text import spell

        return spell(self)


Size: TypeAlias = int | Expr
Scalar: TypeAlias = int | float | Expr  # A float-valued Expr is always a single call.


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Expr):
        return size.terms
    return (((), int(size)),) if size else ()


def polynomial(coefficients: Mapping[Monomial, int]) -> Size:
    kept = [term for term in coefficients.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return coefficients.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [atom.key for atom in term[0]]))
    return Expr(tuple(kept))


def of(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def atom_of(size: Scalar) -> Atom | None:
    """The atom that `size` consists of, if it is no more than that."""
    if isinstance(size, Expr) and len(size.terms) == 1:
        ((monomial, coefficient),) = size.terms
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def dim(name: str, *, padded: bool = True) -> Expr:
    return of(Variable(name, Kind.REAL if padded else Kind.BUCKET))


def position(axis: int = 0) -> Expr:
    return of(Variable(str(axis), Kind.POSITION))


def variables(size: Scalar) -> frozenset[Variable]:
    return size.variables if isinstance(size, Expr) else frozenset()


def is_padded(size: Scalar) -> bool:
    """Whether `size` can differ between two requests that share a bucket."""
    return isinstance(size, Expr) and size.padded


def padded_dims(sizes: Iterable[Scalar]) -> frozenset[str]:
    return frozenset(v.name for size in sizes for v in variables(size) if v.kind is Kind.REAL)


def all_dims(sizes: Iterable[Scalar]) -> frozenset[str]:
    return frozenset(v.name for s in sizes for v in variables(s) if v.kind is not Kind.POSITION)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def _key(value: Scalar) -> object:
    if isinstance(value, Expr):
        return [([atom.key for atom in monomial], factor) for monomial, factor in value.terms]
    return value
