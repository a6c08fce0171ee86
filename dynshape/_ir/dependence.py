"""How the results of a node depend on the positions along a dim. Cutting and merging read this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from typing import TypeAlias

from dynshape._ir.facts import Fact
from dynshape._sizes import Scalar, all_dims


class Reach(Enum):
    POINTWISE = "pointwise"  # A position depends on itself alone, wherever it lies.
    SEGMENTABLE = "segmentable"  # On others or on its place, but a mask or an offset confines that.
    GLOBAL = "global"


POINTWISE, SEGMENTABLE, GLOBAL = Reach.POINTWISE, Reach.SEGMENTABLE, Reach.GLOBAL


@dataclass(frozen=True, slots=True)
class Window:
    """Position i reads from floor(i * stride) - before to floor(i * stride) + after.

    It does so alike at each i where i * stride is whole. A stride below 1 enlarges the axis.
    """

    before: int
    after: int
    stride: Fraction | int = 1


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
            own = GLOBAL if isinstance(how, Window) and len(dims) > 1 else how
            self._stated |= {dim: worst(self._stated.get(dim, own), own) for dim in dims}

    def worsen(self, how: Dependence, sizes: Iterable[Scalar]) -> None:
        """For the helpers and the other rules that a rule uses. They cannot vouch for it."""
        how = GLOBAL if isinstance(how, Window) else how
        self._implied |= {dim: worst(self._implied.get(dim, how), how) for dim in all_dims(sizes)}

    def along(self, dim: str) -> Dependence:
        """A window describes the whole node, however its repairs move the elements."""
        how = self._stated.get(dim, GLOBAL)
        return how if isinstance(how, Window) else worst(how, self._implied.get(dim, POINTWISE))
