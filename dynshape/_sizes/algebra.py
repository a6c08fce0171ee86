"""Building sizes: each function simplifies what it can prove, and otherwise makes a call.

Truth values are the sizes 0 and 1, so `a * b` is "and" and `1 - a` is "not".
"""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from dynshape._sizes.expr import (
    BOUNDED,
    Atom,
    Call,
    Expr,
    Kind,
    Scalar,
    Size,
    Variable,
    all_dims,
    atom_of,
    floor_divide,
    is_padded,
    of,
    sizes_in,
    terms,
    variables,
)
from dynshape._sizes.functions import FUNCTIONS, Point

TRUTHS = ("is_natural", "is_zero", "less")
_PROOF_DEPTH = 4


def call(function: str, *args: Scalar) -> Any:
    """`function` of `args`, with no simplification beyond folding constants."""
    if any(isinstance(arg, Expr) for arg in args):
        return of(Call(function, *args))
    return np.asarray(FUNCTIONS[function](*args)).item()


def minimum(a: Size, b: Size) -> Size:
    if surely_natural(b - a):
        return a
    return b if surely_natural(a - b) else of(Call("min", *_ordered(a, b)))


def maximum(a: Size, b: Size) -> Size:
    if surely_natural(a - b):
        return a
    return b if surely_natural(b - a) else of(Call("max", *_ordered(a, b)))


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def at_least(a: Size, b: Size) -> Size:
    """1 if a >= b, else 0."""
    if surely_natural(a - b):
        return 1
    return 0 if surely_natural(b - a - 1) else of(Call("is_natural", a - b))


def equal(a: Size, b: Size) -> Size:
    """1 if a == b, else 0."""
    difference = a - b
    if isinstance(difference, int):
        return int(difference == 0)
    if surely_natural(difference - 1) or surely_natural(-difference - 1):
        return 0
    return of(Call("is_zero", difference if difference.terms[0][1] > 0 else -difference))


def select(condition: Size, a: Size, b: Size) -> Size:
    return b + condition * (a - b)


def ceil_divide(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def surely_natural(size: Size) -> bool:
    """Whether `size` >= 0 for every request. False means only that no proof was found."""
    return size >= 0 if isinstance(size, int) else _proves_natural(size, _PROOF_DEPTH)


def surely_at_least(a: Size, b: Size) -> bool:
    """Whether a >= b for every request in which no dim is 0."""
    difference = a - b
    dims = (v for v in variables(difference) if v.kind in (Kind.REAL, Kind.BUCKET))
    shifted = {variable: of(variable) + 1 for variable in dims}
    return surely_natural(substitute(difference, shifted))


def substitute(size: Scalar, values: Mapping[Variable, Size]) -> Any:
    """`size` with some variables replaced, all at once."""
    done: dict[Atom, Any] = dict(values.items())

    def replace(atom: Atom) -> Any:
        if atom not in done:
            if isinstance(atom, Call) and not atom.variables.isdisjoint(values):
                done[atom] = _rebuilt(atom, map(visit, atom.args))
            else:
                done[atom] = of(atom)
        return done[atom]

    def visit(part: Scalar) -> Any:
        if not isinstance(part, Expr) or part.variables.isdisjoint(values):
            return part
        return sum(math.prod(map(replace, monomial)) * factor for monomial, factor in part.terms)

    return visit(size)


def rewritten(size: Scalar, instead: Callable[[Call], Scalar | None]) -> Any:
    """`size` with each outermost call replaced by what `instead` gives for it, if anything."""

    @cache
    def replace(atom: Atom) -> Any:
        if not isinstance(atom, Call):
            return of(atom)
        if (other := instead(atom)) is not None:
            return other
        args = tuple(map(visit, atom.args))
        return of(atom) if args == atom.args else _rebuilt(atom, args)

    def visit(part: Scalar) -> Any:
        if not isinstance(part, Expr) or all(replace(a) == of(a) for m, _ in part.terms for a in m):
            return part
        return sum(math.prod(map(replace, monomial)) * factor for monomial, factor in part.terms)

    return visit(size)


def _rebuilt(atom: Call, args: Iterable[Scalar]) -> Any:
    return (_BUILDERS.get(atom.function) or partial(call, atom.function))(*args)


def at_bucket(size: Scalar) -> Any:
    """What a bucket allocates for `size`: its value when every dim and every bound is full."""
    return _at_bucket(size) if is_padded(size) else size


def typical(size: Size) -> tuple[int, ...]:
    """`size` at a few large, highly divisible requests, for guesses and never for proofs."""
    return (size,) * 3 if isinstance(size, int) else _typical(size)


@lru_cache(maxsize=4096)
def _at_bucket(size: Expr) -> Any:
    full = rewritten(size, lambda a: at_bucket(a.args[1]) if a.function in BOUNDED else None)
    real = (variable for variable in variables(full) if variable.kind is Kind.REAL)
    return substitute(full, {v: of(Variable(v.name, Kind.BUCKET)) for v in real})


@lru_cache(maxsize=4096)
def _typical(size: Expr) -> tuple[int, ...]:
    def point(seed: int) -> Point:
        spread = {name: zlib.crc32(f"{seed}{name}".encode()) % 97 for name in all_dims([size])}
        return Point({name: 2**10 * 315 * (2 + value) for name, value in spread.items()})

    return tuple(point(seed)(size) for seed in range(3))


@lru_cache(maxsize=16384)
def _proves_natural(size: Size, depth: int) -> bool:
    unproven = [
        (monomial, factor)
        for monomial, factor in terms(size)
        if factor < 0 or not all(map(_is_natural_atom, monomial))
    ]
    if not unproven or depth == 0:
        return not unproven
    for monomial, factor in terms(size):
        atom = monomial[0] if len(monomial) == 1 else None
        if not isinstance(atom, Call):
            continue
        rest = size - factor * of(atom)
        if atom.function in ("min", "max"):
            # The call equals one of its arguments, and each argument bounds it on one side.
            one_is_enough = (atom.function == "max") == (factor > 0)
            proofs = (_proves_natural(rest + factor * arg, depth - 1) for arg in sizes_in(atom))
            if any(proofs) if one_is_enough else all(proofs):
                return True
        elif atom.function == "floordiv" and isinstance(divisor := atom.args[1], int):
            bound = sizes_in(atom)[0] - (divisor - 1 if factor > 0 else 0)
            if _proves_natural(divisor * rest + factor * bound + divisor - 1, depth - 1):
                return True
        elif atom.function in (*TRUTHS, "counted"):
            most = 1 if atom.function in TRUTHS else sizes_in(atom)[1]
            if _proves_natural(rest + min(factor, 0) * most, depth - 1):
                return True
    return False


def _is_natural_atom(atom: Atom) -> bool:
    if isinstance(atom, Variable):
        return atom.kind is not Kind.DATA
    assert isinstance(atom, Call)
    if atom.function in (*TRUTHS, *BOUNDED):
        return True
    if atom.function == "max":
        return any(map(surely_natural, sizes_in(atom)))
    return atom.function in ("min", "floordiv") and all(map(surely_natural, sizes_in(atom)))


def _ordered(a: Size, b: Size) -> list[Size]:
    def key(size: Size) -> tuple[bool, list[tuple[list[str], int]]]:
        return isinstance(size, int), [([x.key for x in m], c) for m, c in terms(size)]

    return sorted((a, b), key=key)


def arguments(size: Size, function: str) -> list[Size] | None:
    """The arguments of `size`, if it is one call of `function`."""
    atom = atom_of(size)
    return sizes_in(atom) if isinstance(atom, Call) and atom.function == function else None


_BUILDERS: dict[str, Callable[..., Size]] = {
    "floordiv": lambda a, b: floor_divide(a, b) if b != 0 else 0,
    "reserved": lambda size, bound: call("reserved", size, bound) if is_padded(size) else size,
    "min": minimum,
    "max": maximum,
    "is_natural": lambda a: at_least(a, 0),
    "is_zero": lambda a: equal(a, 0),
}
