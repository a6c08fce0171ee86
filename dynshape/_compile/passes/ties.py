"""Dims that the graph forces to follow from others, such as a mask of length past + new."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import reduce
from operator import and_
from typing import Any

from dynshape._sizes import (
    Kind,
    Scalar,
    Size,
    Variable,
    all_dims,
    atom_of,
    exact_quotient,
    is_padded,
    of,
    polynomial,
    product,
    substitute,
    summands,
    terms,
    typical,
    variables,
)


def solve(
    differences: Iterable[Size],
    sizes: dict[str, Size],
    weakness: Callable[[str], Any],
    may_follow: Callable[[str, str], bool],
    is_context: Callable[[str, frozenset[str]], bool],
) -> bool:
    """Put what makes each difference zero into `sizes`. Returns whether any dim was tied.

    Of the dims that could follow, the weakest does. An equation that no dim solves stays a
    requirement.
    """
    solved: dict[Variable, Size] = {}
    for difference in dict.fromkeys(differences):
        options = _solutions(_without_common_factor(substitute(difference, solved)))
        allowed = [v for v in options if all(may_follow(v.name, d) for d in all_dims([options[v]]))]
        sums = [v for v in allowed if summands(options[v])]
        contexts = [v for v in sums if is_context(v.name, all_dims([options[v]]))]
        if allowed:
            follower = max(contexts or allowed, key=lambda variable: weakness(variable.name))
            solution = {follower: options[follower]}
            solved = {v: substitute(size, solution) for v, size in solved.items()} | solution
    for name, size in sizes.items():
        sizes[name] = substitute(size, solved)
    return bool(solved)


def tied_as_a_whole(
    differences: Iterable[Size], sizes: Iterable[Scalar], given: Collection[str]
) -> set[Size]:
    """Those `sizes` that the data decides, and that equal a size of the `given` dims.

    The height and the width of a grid of patches follow from no input's shape, but their product
    does. Once that is a dim of its own, it can be tied.
    """
    parts: set[Size] = set()
    for difference in differences:
        own = polynomial(
            {m: c for m, c in terms(difference) if m and all_dims(map(of, m)).isdisjoint(given)}
        )
        rest = all_dims([difference - own])
        if all_dims([own]) and rest and rest <= {*given}:
            parts |= {own, -own}
    return {size for size in parts.intersection(sizes) if not isinstance(atom_of(size), Variable)}


def _solutions(difference: Size) -> dict[Variable, Size]:
    options = {}
    for monomial, factor in terms(difference):
        if len(monomial) != 1 or not isinstance(variable := monomial[0], Variable):
            continue
        solution = exact_quotient(factor * of(variable) - difference, factor)
        if solution is None or variable in variables(solution) or min(typical(solution)) < 0:
            continue
        if variable.kind is Kind.REAL or not is_padded(solution):
            options[variable] = solution
    return options


def _without_common_factor(difference: Size) -> Size:
    """a n == b n means a == b, for the requests that are not empty."""
    if isinstance(difference, int):
        return difference
    common = reduce(and_, (Counter(monomial) for monomial, _ in difference.terms))
    quotient = exact_quotient(difference, product(map(of, common.elements())))
    return difference if quotient is None else quotient
