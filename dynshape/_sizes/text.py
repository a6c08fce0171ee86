"""Sizes as people read and write them."""

import operator
import re
from collections.abc import Iterable, Mapping

from dynshape._errors import ConfigError
from dynshape._sizes.algebra import maximum, minimum, substitute
from dynshape._sizes.expr import Kind, Scalar, Size, Variable, of, spell

_LONGEST = 400  # Characters of a formula that a user writes.
_SUMS = {"+": operator.add, "-": operator.sub}
_PRODUCTS = {"*": operator.mul, "//": operator.floordiv, "%": operator.mod}


def spell_with_buckets(size: Scalar, padded: Iterable[str]) -> str:
    """Like `spell`, but the allocated size of a padded dim reads `bucket.name`."""
    marked = {Variable(n, Kind.BUCKET): of(Variable(f"bucket.{n}", Kind.BUCKET)) for n in padded}
    return spell(substitute(size, marked))


def parse(text: str, names: Mapping[str, Size], where: str) -> Size:
    """Read a formula over `names`, with + - * // % min max, brackets and whole numbers."""
    if len(text) > _LONGEST:
        raise ConfigError(f"{where}: a formula has at most {_LONGEST} characters.")
    return _Parser(text, names, where).formula()


class _Parser:
    def __init__(self, text: str, names: Mapping[str, Size], where: str) -> None:
        self.text, self.names, self.where = text, names, where
        # Names may hold spaces and operators, so the longest name that fits wins.
        known = [re.escape(name) + r"(?!\w)" for name in sorted(names, key=len, reverse=True)]
        self.tokens = re.findall("|".join([r"'[^']*'", *known, r"\w+|//|\S"]), text)[::-1]

    def formula(self) -> Size:
        size = self._sum()
        if self.tokens:
            raise self._error(self.tokens[-1])
        return size

    def _sum(self) -> Size:
        size = self._product()
        while self.tokens and self.tokens[-1] in _SUMS:
            size = _SUMS[self.tokens.pop()](size, self._product())
        return size

    def _product(self) -> Size:
        size = self._operand()
        while self.tokens and self.tokens[-1] in _PRODUCTS:
            sign, other = self.tokens.pop(), self._operand()
            if sign != "*" and other == 0:
                raise ConfigError(f"{self.where}: {self.text!r} divides by zero.")
            size = _PRODUCTS[sign](size, other)
        return size

    def _operand(self) -> Size:
        token = self._next()
        if token.strip("'") in self.names:
            return self.names[token.strip("'")]
        if token.isascii() and token.isdigit():
            return int(token)
        if token == "-":
            return -self._operand()
        if token in ("min", "max"):
            self._next("(")
            first = self._sum()
            self._next(",")
            size = (minimum if token == "min" else maximum)(first, self._sum())
        elif token == "(":
            size = self._sum()
        else:
            raise self._error(token)
        self._next(")")
        return size

    def _next(self, expected: str | None = None) -> str:
        token: str = self.tokens.pop() if self.tokens else ""
        if not token or expected not in (None, token):
            raise self._error(token)
        return token

    def _error(self, token: str) -> ConfigError:
        fault = f"{token!r} is not expected" if token else "it ends too soon"
        return ConfigError(
            f"{self.where}: cannot read {self.text!r}: {fault}. Give a size (128), sizes (16,64), "
            f"'auto', 'auto:512', 'exact' or a formula over the dims: {', '.join(self.names)}."
        )
