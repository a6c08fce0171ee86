"""Cutting a dim into tiles that overlap.

A tile is an ordinary request, made of a stretch of the inputs. If it starts at a multiple of every
stride, each of its tensors is a stretch of the whole request's tensor, except where a window has
passed an end that the cut made. So follow, through the graph, the part that is still exact.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

from dynshape._plan.signature import Dims
from dynshape._plan.windows import CannotTile, Chain, Link, Window
from dynshape._sizes import Point, Size, all_dims

MOST_PIECES = 1_000_000  # That one request is cut into.

_FAR = 2**48  # A size at which borders and rounding no longer show in a ratio of sizes.
_LONGEST_STRIDE = 10**6
_MOST_TRIES = 1024
_SAMPLE_SIZES = (2**11, 2**16, 2**21)
_SIZED = "reads from places that depend on its whole length"

Interval: TypeAlias = tuple[int, int]  # A start and a stop.


class TooSmall(CannotTile):
    """A longer tile would do."""

    def __init__(self) -> None:
        super().__init__("the bucket is too small for the model's window along it")


@dataclass(frozen=True, slots=True)
class Tile:
    """A tile `reads` a part of each input, `keeps` a part of each result, and `writes` it there."""

    length: int
    reads: Mapping[str, Interval]
    keeps: Mapping[str, Interval]
    writes: Mapping[str, Interval]


@dataclass(frozen=True, slots=True)
class Overlap:
    """What tiles along a dim cost, in positions of that dim."""

    dim: str
    window: int  # A position of a result depends on no more than this many.
    positions: int  # A tile computes this many that it cannot keep.
    step: int  # Tiles start at its multiples.

    @property
    def least_bucket(self) -> int:
        """The smallest bucket that serves any size. The last tile may be up to a step shorter.

        It is a whole number of steps, since many models take no other size.
        """
        return math.ceil((self.positions + 2 * self.step - 1) / self.step) * self.step

    def cost(self, bucket: int) -> float | None:
        """The work on a long request, over the work with no overlap. None if there is no room."""
        advance = (bucket - self.positions) // self.step * self.step
        return bucket / advance if advance > 0 else None


class Tiling:
    """The tiles of one request. `sizes` holds the dims that follow no other, at least."""

    def __init__(self, dims: Dims, chain: Chain, sizes: Mapping[str, int]) -> None:
        self.chain = chain
        self._dims, self._sizes, self._size = dims, sizes, sizes[chain.dim]
        self._whole = self._at(self._size)
        far, distinct = self._at(self._size + _FAR), set(chain.lengths.values())
        # Each tensor's positions for each position of the dim. It is an estimate, which `_fault`
        # checks.
        self._rates = {
            n: Fraction(far(n) - self._whole(n), _FAR).limit_denominator(_LONGEST_STRIDE)
            for n in distinct
        }
        self.step = math.lcm(*(rate.denominator for rate in self._rates.values()))
        self._windows = [self._window(link) for link in chain.links]
        # A dim that the data decides in a later stage has no size yet.
        read = ((each, all_dims([each.condition])) for each in dims.requirements)
        self._requirements = [r for r, own in read if chain.dim in own and own <= sizes.keys()]

    def lengths(self) -> dict[str, int]:
        """The length of each output that has the dim."""
        return {n: self._whole(self.chain.lengths[y.tensor]) for n, y in self.chain.outputs.items()}

    def longest(self, maxima: Mapping[str, int]) -> int:
        """The longest tile in which the dim, and those that follow it, are within their maxima."""
        own = {n: s for n, s in self._dims.sizes.items() if self.chain.dim in all_dims([s])}

        def is_over(length: int) -> bool:
            return any(self._at(length)(own[name]) > maxima[name] for name in own.keys() & maxima)

        return bisect_right(range(1, self._size), False, key=is_over)

    def tiles(self, most: int) -> list[Tile]:
        """The fewest tiles that cover the request, none longer than `most`."""
        last = self._last_length(most)
        ending = self._exact(last, cut_before=True, cut_after=False)
        lengths = [last] if most == last or self._fault(most) else [most, last]
        inner = {n: self._exact(n, cut_before=True, cut_after=True) for n in lengths}
        tiles, start, done = [], 0, dict.fromkeys(self.chain.outputs, 0)
        while True:
            length = next((n for n in lengths if self._lies_inside(start, n)), last)
            exact = (
                inner[length] if start else self._exact(length, cut_before=False, cut_after=True)
            )
            tiles.append(self._tile(start, length, exact, done))
            done = {name: stop for name, (_, stop) in tiles[-1].writes.items()}
            if self._latest_start(ending, done) >= self._size - last:
                return [*tiles, self._tile(self._size - last, last, ending, done)]
            previous, start = start, min(self._latest_start(n, done) for n in inner.values())
            if start <= previous:
                raise TooSmall
            if self._size > MOST_PIECES * start / len(tiles) + most:
                raise CannotTile(f"it would take more than {MOST_PIECES} tiles")

    def overlap(self) -> Overlap:
        """The overlap, measured on this request, which must be longer than the window."""
        exact = self._exact(self._size, cut_before=True, cut_after=True)
        lost = {
            n: self._size - (stop - start) / self._rate(n) for n, (start, stop) in exact.items()
        }
        # Behind a stride, a position depends on its whole step, even if the result is scaled up.
        own = {name: self.step if self.step > 1 else 1 / self._rate(name) for name in lost}
        window = max((lost[name] + own[name] for name in lost), default=1)
        positions = max([Fraction(0), *lost.values()])
        return Overlap(self.chain.dim, math.ceil(window), math.ceil(positions), self.step)

    def check(self) -> None:
        """Raise unless the rules' claims hold for the request itself."""
        if fault := self._fault(self._size):
            raise fault

    def _at(self, length: int) -> Point:
        return Point({**self._sizes, self.chain.dim: length})

    def _rate(self, output: str) -> Fraction:
        return self._rates[self.chain.lengths[self.chain.outputs[output].tensor]]

    def _offset(self, length: Size, start: int) -> int:
        return int(self._rates[length] * start)

    def _window(self, link: Link) -> Window:
        """The window of a link.

        Even a pointwise node has a stride, if it joins the axis to another.
        """
        own = self._rates[self.chain.lengths[link.result]]
        rates = {self._rates[self.chain.lengths[name]] for name in link.sources} or {own}
        if len(rates) == 1 and min(own, *rates) > 0:
            stride = rates.pop() / own
            if not link.window or stride == link.window.stride:
                return link.window or Window.of_blocks(stride)
        raise CannotTile(_SIZED, link.origin)

    def _fault(self, length: int) -> CannotTile | None:
        """Why a tile of this length would not compute what the whole request does."""
        point, lengths = self._at(length), self.chain.lengths
        for each in self._requirements:
            if not point(each.condition):
                return CannotTile(f"in a tile of {length}, {each}")
        for link, window in zip(self.chain.links, self._windows, strict=True):
            if link.window:
                alike = window.reach(point) == window.reach(self._whole) and point(window.provided)
            else:
                covered = window.stride * point(lengths[link.result])
                alike = all(point(lengths[name]) == covered for name in link.sources)
            if not alike:
                return CannotTile(_SIZED, link.origin)
        return None

    def _last_length(self, most: int) -> int:
        """The longest tile that ends as the request does, in every tensor."""
        self.check()
        first = -((most - self._size) // self.step) * self.step
        faults = []
        for start in range(first, self._size, self.step)[:_MOST_TRIES]:
            point = self._at(self._size - start)
            if all(self._offset(n, start) + point(n) == self._whole(n) for n in self._rates):
                faults.append(self._fault(self._size - start))
                if not faults[-1]:
                    return self._size - start
        raise next(filter(None, faults), None) or TooSmall()

    def _lies_inside(self, start: int, length: int) -> bool:
        point = self._at(length)
        return all(self._offset(n, start) + point(n) <= self._whole(n) for n in self._rates)

    def _exact(self, length: int, *, cut_before: bool, cut_after: bool) -> dict[str, Interval]:
        """The part of each result of a tile that equals the whole request's."""
        point, lengths = self._at(length), self.chain.lengths
        parts = {x.tensor: (0, point(lengths[x.tensor])) for x in self.chain.inputs.values()}
        for link, window in zip(self.chain.links, self._windows, strict=True):
            start, stop = 0, point(lengths[link.result])
            before, after = window.reach(point)
            for low, high in map(parts.__getitem__, link.sources):
                if not (cut_before and cut_after) and high - low < point(window.border):
                    raise TooSmall
                if cut_before:
                    start = max(start, (low - 1 + before) // window.stride + 1)
                if cut_after:
                    stop = min(stop, -((after - high) // window.stride))
            parts[link.result] = start, stop
        return {name: parts[y.tensor] for name, y in self.chain.outputs.items()}

    def _latest_start(self, exact: Mapping[str, Interval], done: Mapping[str, int]) -> int:
        """Where a tile with these exact parts may start, and leave no gap."""
        starts = ((done[name] - start) // self._rate(name) for name, (start, _) in exact.items())
        return min(starts, default=self._size) // self.step * self.step

    def _tile(
        self, start: int, length: int, exact: Mapping[str, Interval], done: Mapping[str, int]
    ) -> Tile:
        point, reads, keeps, writes = self._at(length), {}, {}, {}
        for name, x in self.chain.inputs.items():
            offset = self._offset(self.chain.lengths[x.tensor], start)
            reads[name] = offset, offset + point(self.chain.lengths[x.tensor])
        for name, (_, stop) in exact.items():
            offset = int(self._rate(name) * start)
            writes[name] = done[name], max(done[name], offset + stop)
            keeps[name] = writes[name][0] - offset, writes[name][1] - offset
        return Tile(length, reads, keeps, writes)


def overlap_along(dims: Dims, chain: Chain) -> Overlap:
    """The overlap of tiles, at a long request that the model accepts. Raises `CannotTile`."""
    faults = []
    for size in _SAMPLE_SIZES:
        with suppress(TooSmall):
            for tiling in _samples(dims, chain, size):
                try:
                    tiling.check()
                except CannotTile as fault:
                    faults.append(fault)
                    continue
                tiling.tiles(size // 2)
                return tiling.overlap()
    raise faults[0] if faults else CannotTile("its window is too wide")


def _samples(dims: Dims, chain: Chain, size: int) -> Iterator[Tiling]:
    """Requests from this size on, a step apart."""
    for _ in range(64):
        tiling = Tiling(dims, chain, dict.fromkeys(dims.free, size))
        yield tiling
        size = (size // tiling.step + 1) * tiling.step
