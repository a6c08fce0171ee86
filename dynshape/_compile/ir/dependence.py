"""How the results of a node depend on the positions along a dim. Cutting and merging read this."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from typing import TypeAlias

from dynshape._compile.ir.facts import Fact
from dynshape._sizes import Point, Scalar, Size, all_dims


class Reach(Enum):
    POINTWISE = "pointwise"  # A position depends on itself alone, wherever it lies.
    SEGMENTABLE = "segmentable"  # On others or on its place, but a mask or an offset confines that.
    GLOBAL = "global"


POINTWISE, SEGMENTABLE, GLOBAL = Reach.POINTWISE, Reach.SEGMENTABLE, Reach.GLOBAL


@dataclass(frozen=True, slots=True)
class Window:
    """With a stride of p / q, position i reads from (i p - before) / q to (i p + after) / q.

    So `before` and `after` count positions if the stride is whole. One below 1 enlarges the axis.
    Moving the input by p positions moves the result by q, and changes nothing else.
    """

    before: Size
    after: Size
    stride: Fraction | int = 1
    border: Size = 1  # What lies past an end depends on no more positions than this, at that end.
    provided: Size = 1  # The claim is only made of the sizes that meet this condition.
    segmentable: bool = False  # It only moves positions, so it is SEGMENTABLE as well.

    @staticmethod
    def of_blocks(stride: Fraction | int) -> Window:
        """Each position reads those that it covers, as when an axis is split or repeated."""
        return Window(stride.denominator - 1, stride.numerator - 1, stride)

    def reach(self, point: Point) -> tuple[Fraction, Fraction]:
        """`before` and `after` for a request, in positions of the input."""
        unit = self.stride.denominator
        return Fraction(point(self.before), unit), Fraction(point(self.after), unit)


Dependence: TypeAlias = Reach | Window


def worst(a: Dependence, b: Dependence) -> Dependence:
    return a if b in (a, POINTWISE) else b if a is POINTWISE else GLOBAL


@dataclass(eq=False)
class Claims:
    """What the rule of one node of the user's model says of each dim. Silence means global."""

    inputs: Sequence[Fact | None] = ()  # Without those that the rule takes as parameters.
    outputs: Sequence[Fact | None] = ()
    _stated: dict[str, Dependence] = field(default_factory=dict)
    _implied: dict[str, Dependence] = field(default_factory=dict)

    def state(self, how: Dependence, sizes: Iterable[Scalar]) -> None:
        for size in sizes:
            dims = all_dims([size])
            own = how
            if isinstance(how, Window) and len(dims := dims | all_dims([how.before])) > 1:
                own = SEGMENTABLE if how.segmentable else GLOBAL
            self._stated |= {dim: worst(self._stated.get(dim, own), own) for dim in dims}

    def worsen(self, how: Dependence, sizes: Iterable[Scalar]) -> None:
        """For the helpers and the other rules that a rule uses. They cannot vouch for it."""
        how = GLOBAL if isinstance(how, Window) else how
        self._implied |= {dim: worst(self._implied.get(dim, how), how) for dim in all_dims(sizes)}

    def along(self, dim: str) -> Dependence:
        """A window describes the whole node, however its repairs move the elements."""
        how = self._stated.get(dim, GLOBAL)
        return how if isinstance(how, Window) else worst(how, self._implied.get(dim, POINTWISE))
