"""Sizes that a full bucket does not make largest, such as 20 - n, n % 4 or a count of matches.

Such a size is paired with an upper bound that never falls as a dim grows, in a call that algebra
does not look into. So whatever a rule computes from it holds at the bound as it does at the size.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from dynshape._sizes.algebra import TRUTHS, call, maximum, minimum, rewritten, surely_natural
from dynshape._sizes.expr import (
    BOUNDED,
    Call,
    Expr,
    Kind,
    Scalar,
    Size,
    Variable,
    exact_quotient,
    is_measured,
    is_padded,
    of,
    polynomial,
    sizes_in,
)
from dynshape._sizes.functions import Point

_PROBE_STARTS = (0, 130, *(2**power for power in range(8, 20)))
_PROBED = np.array(sorted({start + n for start in _PROBE_STARTS for n in range(1, 131)}))
_OTHERS = (67, 1031)  # What the other dims are meanwhile.
_MOST_ELIMINATIONS = 8


def counted(count: Size, most: Size) -> Size:
    """A count that the graph makes, and that surely lies between 0 and `most`."""
    result: Size = call("counted", count, most)
    return result


def reserved(size: Size) -> Size:
    """`size` in a form for which a bucket has room, if one is known. It must not be negative."""
    plain: Size = actual(size)
    if not shrinks(plain) or (bound := _upper_bound(plain, _MOST_ELIMINATIONS)) is None:
        return plain
    result: Size = call("reserved", plain, bound)
    return result


def actual(size: Scalar) -> Any:
    """`size` without the room that was reserved for its parts, so that it simplifies again."""
    return _actual(size) if is_padded(size) else size


def fullest(size: Size) -> Size:
    """`size` when each part that only the graph knows is at its bound."""

    def bound(atom: Call) -> Scalar | None:
        measured = atom.function in BOUNDED and is_measured(of(atom))
        return fullest(sizes_in(atom)[1]) if measured else None

    return rewritten(size, bound) if is_measured(size) else size


def is_bounded(size: Size) -> bool:
    """Whether a bucket allocates some part of `size` by a bound."""
    return is_measured(size) or actual(size) != size


@lru_cache(maxsize=4096)
def _actual(size: Expr) -> Any:
    def inner(atom: Call) -> Any:
        if atom.function == "counted":
            return of(atom)  # Its bound keeps its room.
        return actual(atom.args[0]) if atom.function == "reserved" else None

    return rewritten(size, inner)


@lru_cache(maxsize=4096)
def shrinks(size: Size) -> bool:
    """Whether `size` was seen to fall as a variable grew.

    This chooses what is allocated. That a request's own sizes have room is checked when it comes.
    """
    full = rewritten(size, lambda atom: atom.args[1] if atom.function == "reserved" else None)
    if not is_padded(full):
        return False
    if is_measured(fullest(full)):
        return True  # Nothing says how large an offset may be.
    for variable in (each for each in full.variables if each.kind is not Kind.BUCKET):
        runs = [_probed(full, variable, others) for others in _OTHERS]
        if not any(np.ptp(np.maximum(values, 0)) for values in runs):
            runs.append(_probed(full, variable, 1))  # As in 20 - n - m, it needs small others.
        if any(((values[1:] < values[:-1]) & (values[1:] >= 0)).any() for values in runs):
            return True
    return False


def _probed(size: Expr, growing: Variable, others: int) -> Any:
    """`size` as one variable grows. Counts are one less than dims, since they start at 0."""
    sizes = {
        each.name: (_PROBED if each.name == growing.name else others) - (each.kind is Kind.DATA)
        for each in size.variables
    }
    return np.atleast_1d(Point(sizes).scalar(size))


def _upper_bound(size: Size, budget: int) -> Size | None:
    """A size that is at least `size`, and that does not shrink."""
    if not isinstance(size, Expr):
        return size
    if not is_measured(size) and not _falls(size):
        return size
    if budget:
        for atom, factor, rest in _linear_calls(size):
            if (bound := _eliminated(atom, factor, rest, budget - 1)) is not None:
                return bound
    # Dropping a term that is surely negative can only make the size larger.
    kept = polynomial({m: c for m, c in size.terms if not m or not _is_taken_off(m, c)})
    return None if kept == size else _upper_bound(kept, budget)


def _falls(size: Expr) -> bool:
    """Like `shrinks`, but negative values count too, since a part of a bound may be negative."""
    return shrinks(size + 2**40)


def _is_taken_off(monomial: Any, coefficient: int) -> bool:
    term = polynomial({monomial: -coefficient})
    return is_padded(term) and surely_natural(term)


def _linear_calls(size: Expr) -> Iterator[tuple[Call, Size, Size]]:
    """Each way to write `size` as call * factor + rest, outermost calls first."""
    calls = {a for m, _ in size.terms for a in m if isinstance(a, Call) and is_padded(of(a))}
    for atom in sorted(calls, key=lambda each: (-_depth(each), each.key)):
        if all(monomial.count(atom) <= 1 for monomial, _ in size.terms):
            rest = polynomial({m: c for m, c in size.terms if atom not in m})
            if (factor := exact_quotient(size - rest, of(atom))) is not None:
                yield atom, factor, rest


def _depth(atom: Call) -> int:
    inner = (a for arg in atom.args if isinstance(arg, Expr) for m, _ in arg.terms for a in m)
    return 1 + max((_depth(each) for each in inner if isinstance(each, Call)), default=0)


def _eliminated(atom: Call, factor: Size, rest: Size, budget: int) -> Size | None:
    """An upper bound of atom * factor + rest, from what the call can be."""
    rising, falling = surely_natural(factor), surely_natural(-factor)

    def at(*values: Size, pick: Any = maximum) -> Size | None:
        bounds = [_upper_bound(rest + factor * value, budget) for value in values]
        known = [bound for bound in bounds if bound is not None]
        if not known or (len(known) < len(bounds) and pick is maximum):
            return None
        result: Size = pick(known[0], known[-1])
        return result

    if atom.function in TRUTHS:
        return at(0, 1)
    if atom.function == "counted":
        return at(0, sizes_in(atom)[1])
    if atom.function in ("min", "max"):
        below_both = rising if atom.function == "min" else falling
        return at(*sizes_in(atom), pick=minimum if below_both else maximum)
    if atom.function != "floordiv" or not (rising or falling):
        return None
    a, b = sizes_in(atom)
    multiple = a if rising else a - b + 1  # What b * (a // b) is at most, or at least.
    if isinstance(b, int):
        scaled = _upper_bound(b * rest + factor * multiple, budget)
        return None if scaled is None else scaled // b
    if not surely_natural(b):
        return None
    if (times := exact_quotient(factor, b)) is not None:
        return _upper_bound(rest + times * multiple, budget)
    return at(maximum(a, 0) if rising else minimum(a, 0))
