"""A request that is cut along one dim: into parts if its positions are independent, else tiles."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dynshape._errors import ShapeError
from dynshape._plan import Case
from dynshape._plan.tiles import MOST_PIECES, Tile, Tiling, TooSmall, overlap_along
from dynshape._plan.windows import CannotTile, Chain, Independent
from dynshape._serve.work import Feeds, Route, Work, together

# The route for a piece of these sizes, which may be cut again along another dim.
RouteOf = Callable[[Mapping[str, int]], Route]
# Takes an output's name, a part of it, where that part starts, and the shape of the whole.
Receiver = Callable[[str, NDArray[Any], Sequence[int], Sequence[int]], None]


class _Stretch(NamedTuple):
    """What a piece gives to an output, along one axis."""

    source: int  # Where it starts in the piece's own result.
    target: int  # Where it starts in the whole output.
    size: int
    whole: int  # The length of the whole output.


_Shares: TypeAlias = dict[str, dict[int, _Stretch]]  # By output, and then by axis.


@dataclass(frozen=True, slots=True)
class Cut(Route):
    """`inputs` and `outputs` give the dim's axis in those that have it.

    `at_once` pieces are worked on together, so that they can share runs.
    """

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    lengths: Mapping[str, int]  # Of the whole outputs along that axis.
    tiles: Callable[[], Iterable[tuple[Tile, Route]]]
    pieces: int  # Those of further cuts included.
    at_once: int = 1

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        results: dict[str, Any] = {}
        yield from self.deliver(names, feeds, options, partial(join, results))
        return [results[name] for name in names]

    def deliver(self, names: list[str], feeds: Feeds, options: Any, take: Receiver) -> Work[None]:
        """Give each position of each output to `take`, exactly once."""
        remaining = self._leaves(names, feeds)
        while some := list(itertools.islice(remaining, self.at_once)):
            works = (route.work(names, part, options) for route, part, _ in some)
            for (_, _, shares), outputs in zip(some, (yield from together(works)), strict=True):
                for name, y in dict(zip(names, outputs, strict=True)).items():
                    if name in shares:
                        take(name, *_kept(y, shares[name]))

    def _leaves(self, names: list[str], feeds: Feeds) -> Iterator[tuple[Route, Feeds, _Shares]]:
        """The pieces of this cut and of any further ones, so that no strip is ever joined."""
        for number, (tile, route) in enumerate(self.tiles()):
            read = {n: feeds[n][_along(axis, tile.reads[n])] for n, axis in self.inputs.items()}
            part, whole = {**feeds, **read}, _Shares({name: {} for name in names})
            inner = route._leaves(names, part) if isinstance(route, Cut) else [(route, part, whole)]
            for leaf, given, shares in inner:
                # An output that lacks the dim is the same in every tile.
                kept = (name for name in shares if name in self.outputs or not number)
                yield leaf, given, {name: self._share(tile, name, shares[name]) for name in kept}

    def _share(self, tile: Tile, name: str, inner: dict[int, _Stretch]) -> dict[int, _Stretch]:
        """What a piece of a tile gives to the whole output, from what it gives to the tile's."""
        if (axis := self.outputs.get(name)) is None:
            return inner
        (first, last), (target, _) = tile.keeps[name], tile.writes[name]
        source, start, size, _ = inner.get(axis, _Stretch(0, 0, last, last))
        skipped, stop = max(first - start, 0), min(start + size, last)
        size, target = max(stop - start - skipped, 0), target + start + skipped - first
        return {**inner, axis: _Stretch(source + skipped, target, size, self.lengths[name])}


def _kept(y: Any, stretches: Mapping[int, _Stretch]) -> tuple[Any, list[int], list[int]]:
    """The part of a piece's result that it keeps, where that starts, and the whole's shape."""
    starts, shape = [0] * y.ndim, list(y.shape)
    for axis, each in stretches.items():
        y = y[_along(axis, (each.source, each.source + each.size))]
        starts[axis], shape[axis] = each.target, each.whole
    return y, starts, shape


def join(
    results: dict[str, Any], name: str, part: Any, starts: Sequence[int], shape: Sequence[int]
) -> None:
    """A `Receiver` that puts the parts together in `results`."""
    if name not in results:
        results[name] = np.empty(shape, part.dtype)
    spans = (slice(start, start + size) for start, size in zip(starts, part.shape, strict=True))
    results[name][(*spans, ...)] = part


def in_parts(along: Independent, parts: Sequence[tuple[int, int, Route]], at_once: int = 1) -> Cut:
    """`parts` holds, in order, a size along the dim, how many parts have it, and their route."""

    def tiles() -> Iterator[tuple[Tile, Route]]:
        start = 0
        for size, count, route in parts:
            keeps = dict.fromkeys(along.outputs, (0, size))
            for _ in range(count):
                part = start, (start := start + size)
                reads, writes = dict.fromkeys(along.inputs, part), dict.fromkeys(keeps, part)
                yield Tile(size, reads, keeps, writes), route

    lengths = dict.fromkeys(along.outputs, sum(size * count for size, count, _ in parts))
    pieces = _within_limit(sum(count * _pieces(route) for _, count, route in parts))
    return Cut(along.inputs, along.outputs, lengths, tiles, pieces, at_once)


def in_tiles(
    case: Case, chain: Chain, sizes: Mapping[str, int], name: str, route_of: RouteOf, at_once: int
) -> Cut:
    """For a request in which the dim `name` is over its maximum."""
    try:
        tiling = Tiling(case, chain, sizes)
        tiles = tiling.tiles(tiling.longest({n: most.size for n, most in case.maxima.items()}))
    except CannotTile as fault:
        why = f", and it cannot be split: {fault}"
        if isinstance(fault, TooSmall):
            with suppress(CannotTile):
                overlap = overlap_along(case, chain)
                why += (
                    f". Tiles along {overlap.dim} must overlap by {overlap.positions}, "
                    f"and a bucket of {overlap.least_bucket} serves any size"
                )
        raise case.overflow(name, sizes[name], why) from None
    lengths = dict.fromkeys(tile.length for tile in tiles)
    routes = {length: route_of(case.sizes_with(sizes, chain.dim, length)) for length in lengths}
    return tiled(tiling, [(tile, routes[tile.length]) for tile in tiles], at_once)


def tiled(tiling: Tiling, tiles: Sequence[tuple[Tile, Route]], at_once: int = 1) -> Cut:
    inputs = {name: x.axis for name, x in tiling.chain.inputs.items()}
    outputs = {name: y.axis for name, y in tiling.chain.outputs.items()}
    pieces = _within_limit(sum(_pieces(route) for _, route in tiles))
    return Cut(inputs, outputs, tiling.lengths(), lambda: tiles, pieces, at_once)


def _pieces(route: Route) -> int:
    return route.pieces if isinstance(route, Cut) else 1


def _within_limit(pieces: int) -> int:
    if pieces > MOST_PIECES:
        raise ShapeError(
            f"The request would be cut into {pieces} pieces, and the limit is {MOST_PIECES}. "
            "Use larger buckets, or send it in parts."
        )
    return pieces


def _along(axis: int, part: tuple[int, int]) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(*part))
