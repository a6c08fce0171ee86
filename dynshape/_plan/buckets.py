"""The sizes that a dim's buckets may have."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dynshape._config.buckets import rungs

MOST_BUCKETS = 100_000
OPEN_LADDER = tuple(rungs())


@dataclass(frozen=True)
class Ladder:
    """The buckets of one padded dim. One that lists no `sizes` has no last bucket."""

    sizes: tuple[int, ...] = ()
    automatic: bool = True  # Whether a size between them may stand in for one that cannot be used.

    @property
    def last(self) -> int:
        return (self.sizes or OPEN_LADDER)[-1]

    def above(self, real: int) -> tuple[int, ...]:
        """The buckets that hold `real`, smallest first. Past the last, those of the open ladder."""
        own = self.sizes[bisect_left(self.sizes, real) :]
        return own or OPEN_LADDER[bisect_left(OPEN_LADDER, real) :] or (real,)

    def up_to(self, last: int) -> "Ladder":
        return Ladder((*self.sizes[: bisect_left(self.sizes, last)], last), self.automatic)

    def candidates(self, real: int) -> list[int]:
        larger = self.above(real)
        flexible = self.automatic or real > self.last
        between = range(larger[0] - 1, max(real, 1) - 1, -1)[:64] if flexible else ()
        return [*larger[:4], *between]


@dataclass(frozen=True)
class Maximum:
    """The largest size of a dim that one graph takes, and the setting that gave it."""

    size: int
    where: str
    is_own: bool = True  # If not, the setting is that of a dim which the model ties to this one.


def nearest_first(options: Sequence[Sequence[int]]) -> Iterator[tuple[int, ...]]:
    """Every combination, by the sum of its distances from the first choices."""

    def at(distance: int, rest: Sequence[Sequence[int]]) -> Iterator[tuple[int, ...]]:
        if not rest:
            yield from [()] * (distance == 0)
            return
        for step, size in enumerate(rest[0][: distance + 1]):
            yield from ((size, *others) for others in at(distance - step, rest[1:]))

    for distance in range(sum(map(len, options))):
        yield from at(distance, options)
