"""How the positions along a dim depend on each other, and so how a request can be cut."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

from dynshape._plan.values import Origin
from dynshape._sizes import Point, Size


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


class CannotTile(Exception):
    """A dim cannot be tiled.

    The text gives the reason as a clause, and `node` the cause, if any.
    """

    def __init__(self, reason: str, node: Origin | None = None) -> None:
        super().__init__(f"{node} {reason}" if node else reason)
        self.node = node


@dataclass(frozen=True, slots=True)
class Link:
    """How a node makes one tensor from others. It has no window if it is pointwise."""

    origin: Origin
    window: Window | None
    sources: Sequence[str]
    result: str


@dataclass(frozen=True, slots=True)
class TiledAxis:
    """An input or an output of the model: its tensor, and the axis that the dim runs along."""

    tensor: str
    axis: int


@dataclass(frozen=True)
class Chain:
    """The tensors that have the dim and that an output needs. `links` are in the graph's order."""

    dim: str
    lengths: Mapping[str, Size]
    links: Sequence[Link]
    inputs: Mapping[str, TiledAxis]
    outputs: Mapping[str, TiledAxis]


@dataclass(frozen=True)
class Independent:
    """No position depends on another. The dim runs along these axes of the inputs and outputs."""

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True)
class Whole:
    """A request cannot be cut along the dim. The `reason` is a clause that names `node`, if any."""

    reason: str
    node: Origin | None = None
    has_statistics: bool = False  # If so, the case that shares statistics may still tile it.


Along: TypeAlias = Independent | Chain | Whole
