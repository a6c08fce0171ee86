"""Sizes as polynomials over variables and calls, in one canonical form.

A constant is always a plain number, so `size == 1` and `isinstance(size, int)` mean what they say.
"""

from __future__ import annotations

import math
import os
import re
import threading
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import lru_cache
from typing import TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

# Divisions are joined only up to this, so that a long chain of strides stays within 64 bits.
_LARGEST_DIVISOR = 2**31


class Kind(Enum):
    REAL = "real"  # The request's size along a padded dim.
    BUCKET = "bucket"  # Its allocated size. A dim that is not padded has only this one.
    POSITION = "position"  # An index along an axis of a tensor.
    DATA = "data"  # An integer that only the running graph knows. It may be negative.

    __hash__ = object.__hash__  # Enum's own is Python code, and each evaluation of a size calls it.


class Atom:
    """A factor that a polynomial cannot take apart. Equal atoms are one object."""

    __slots__ = ("__weakref__", "key", "variables")
    key: str  # Orders atoms, the same way in every process.
    variables: frozenset[Variable]


_atoms: WeakValueDictionary[object, Atom] = WeakValueDictionary()
_interning = threading.RLock()  # A finalizer or a signal handler may make a size while it is held.
_AnAtom = TypeVar("_AnAtom", bound=Atom)

if hasattr(os, "register_at_fork"):  # Or a child could inherit the lock of a thread that it lacks.
    os.register_at_fork(after_in_child=lambda: globals().update(_interning=threading.RLock()))


def _interned(identity: object, new: _AnAtom) -> _AnAtom:
    """The one atom of this identity. A weak dictionary's `setdefault` is not atomic."""
    with _interning:
        return cast(_AnAtom, _atoms.setdefault(identity, new))


class Variable(Atom):
    __slots__ = ("kind", "name")
    name: str
    kind: Kind

    def __new__(cls, name: str, kind: Kind) -> Variable:
        found = _atoms.get((name, kind))
        if isinstance(found, Variable):
            return found
        new = super().__new__(cls)
        new.name, new.kind, new.key = name, kind, f"{name}\0{kind.value}"
        new.variables = frozenset([new])
        return _interned((name, kind), new)


class Call(Atom):
    """One of `functions.FUNCTIONS`, applied to arguments."""

    __slots__ = ("args", "depth", "function")
    function: str
    args: tuple[Scalar, ...]
    depth: int

    def __new__(cls, function: str, *args: Scalar) -> Call:
        identity = (function, *(repr(a) if isinstance(a, float) else a for a in args))
        found = _atoms.get(identity)
        if isinstance(found, Call):
            return found
        new = super().__new__(cls)
        new.function, new.args = function, args
        new.depth = 1 + max(map(nesting, args), default=0)
        spelled = repr([function, *(_key(a) for a in args)])
        new.key = f"\x7f{zlib.crc32(spelled.encode()):08x}"
        new.variables = frozenset().union(*map(variables, args))
        return _interned(identity, new)


# Calls of a size and an upper bound. They are the size for a request, and the bound for a bucket.
BOUNDED = ("reserved", "counted")

Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A sum of products of atoms, with integer coefficients, that is not a constant."""

    __slots__ = ("_hash", "padded", "terms", "variables")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms  # Highest degree first; the constant, if any, last.
        self.variables = frozenset[Variable]().union(*(a.variables for m, _ in terms for a in m))
        self.padded = any(v.kind is Kind.REAL or v.kind is Kind.DATA for v in self.variables)
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __bool__(self) -> bool:
        raise TypeError("a size that depends on the request is neither true nor false")

    def __add__(self, other: Size) -> Size:
        return _sum(self, other)

    def __mul__(self, other: Size) -> Size:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __repr__(self) -> str:
        return spell(self)


Size: TypeAlias = int | Expr
Scalar: TypeAlias = int | float | Expr  # A float-valued Expr is always a single call.


@lru_cache(maxsize=8192)  # Every layer of a model works out the same sizes.
def _sum(a: Expr, b: Size) -> Size:
    total = dict(a.terms)
    for monomial, coefficient in terms(b):
        total[monomial] = total.get(monomial, 0) + coefficient
    return polynomial(total)


@lru_cache(maxsize=8192)
def _product(first: Expr, second: Size) -> Size:
    total: dict[Monomial, int] = {}
    for left, a in first.terms:
        for right, b in terms(second):
            monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
            total[monomial] = total.get(monomial, 0) + a * b
    return polynomial(total)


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


def nesting(size: Scalar) -> int:
    """How deeply the calls in `size` are nested."""
    atoms = (atom for m, _ in size.terms for atom in m) if isinstance(size, Expr) else ()
    return max((atom.depth for atom in atoms if isinstance(atom, Call)), default=0)


def is_padded(size: Scalar) -> bool:
    """Whether `size` can differ between two requests that share a bucket."""
    return isinstance(size, Expr) and size.padded


def is_measured(size: Scalar) -> bool:
    """Whether only the running graph knows `size`."""
    return any(variable.kind is Kind.DATA for variable in variables(size))


def has_positions(size: Scalar) -> bool:
    return any(variable.kind is Kind.POSITION for variable in variables(size))


def padded_dims(sizes: Iterable[Scalar]) -> frozenset[str]:
    return frozenset(v.name for size in sizes for v in variables(size) if v.kind is Kind.REAL)


def all_dims(sizes: Iterable[Scalar]) -> frozenset[str]:
    return frozenset(v.name for s in sizes for v in variables(s) if v.kind is not Kind.POSITION)


def summands(size: Size) -> list[str]:
    """The two dims whose sum is `size`, if there are such."""
    parts = sorted(variables(size), key=lambda variable: variable.name)
    return [part.name for part in parts] if len(parts) == 2 and sum(map(of, parts)) == size else []


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def floor_divide(a: Size, b: Size) -> Size:
    """a // b, for a divisor that is not zero."""
    if isinstance(b, Expr):
        quotient = exact_quotient(a, b)
        return of(Call("floordiv", a, b)) if quotient is None else quotient
    if isinstance(a, int):
        return a // b
    if b < 0:
        return floor_divide(-a, -b)
    whole = polynomial({monomial: factor // b for monomial, factor in a.terms})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole
    for monomial, factor in rest.terms:
        inner = monomial[0] if factor == 1 and len(monomial) == 1 else None
        if isinstance(inner, Call) and inner.function == "floordiv":
            numerator, divisor = sizes_in(inner)
            # (x // c + y) // b is (x + c y) // (c b).
            if isinstance(divisor, int) and divisor * b <= _LARGEST_DIVISOR:
                return whole + (numerator + divisor * (rest - of(inner))) // (divisor * b)
    common = math.gcd(b, *(factor for monomial, factor in rest.terms if monomial))
    reduced = polynomial({monomial: factor // common for monomial, factor in rest.terms})
    return whole + of(Call("floordiv", reduced, b // common))


def exact_quotient(a: Size, b: Size) -> Size | None:
    """a / b if the polynomials divide with no remainder."""
    if b == 0:
        return None
    leading, scale = terms(b)[0]
    quotient: Size = 0
    while a != 0:
        monomial, factor = terms(a)[0]
        if factor % scale or Counter(leading) - Counter(monomial):
            return None
        step = polynomial({_without(monomial, leading): factor // scale})
        quotient, a = quotient + step, a - step * b
    return quotient


def sizes_in(atom: Call) -> list[Size]:
    return [arg for arg in atom.args if not isinstance(arg, float)]


def _without(monomial: Monomial, atoms: Monomial) -> Monomial:
    rest = list(monomial)
    for atom in atoms:
        rest.remove(atom)
    return tuple(rest)


def spell(size: Scalar) -> str:
    """`size` as a Python expression over dim names."""
    if not isinstance(size, Expr):
        return repr(size)
    text = ""
    for monomial, factor in sorted(size.terms, key=lambda term: (not term[0], term[1] < 0)):
        alone = len(monomial) == 1 and (factor == 1 or (factor == -1 and bool(text)))
        parts = [_spell_atom(atom, alone) for atom in monomial]
        if abs(factor) != 1 or not parts:
            parts.insert(0, str(abs(factor)))
        sign = (" - " if text else "-") if factor < 0 else (" + " if text else "")
        text += sign + " * ".join(parts)
    return text


def _spell_atom(atom: Atom, alone: bool) -> str:
    if isinstance(atom, Variable):
        if atom.kind is Kind.POSITION:
            return "i" if atom.name == "0" else f"i{atom.name}"
        return atom.name if re.fullmatch(r"[\w.:]+", atom.name) else f"'{atom.name}'"
    assert isinstance(atom, Call)
    if atom.function in BOUNDED:
        return _operand(atom.args[0])
    if atom.function == "floordiv":
        text = " // ".join(map(_operand, atom.args))
        return text if alone else f"({text})"
    return f"{atom.function}({', '.join(map(spell, atom.args))})"


def _operand(size: Scalar) -> str:
    simple = not isinstance(size, Expr) or isinstance(atom_of(size), Variable)
    return spell(size) if simple else f"({spell(size)})"


def _key(value: Scalar) -> object:
    if isinstance(value, Expr):
        return [([atom.key for atom in monomial], factor) for monomial, factor in value.terms]
    return value
