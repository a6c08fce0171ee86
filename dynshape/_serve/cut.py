"""A request that is cut along one dim: into parts if its positions are independent, else tiles."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dynshape._errors import ShapeError
from dynshape._plan import Case
from dynshape._plan.tiles import MOST_PIECES, Tile, Tiling, TooSmall, overlap_along
from dynshape._plan.windows import CannotTile, Chain, Independent
from dynshape._serve.work import Feeds, Route, Work, together

# The route for a piece of these sizes, which may be cut again along another dim.
RouteOf = Callable[[Mapping[str, int]], Route]


@dataclass(frozen=True, slots=True)
class Cut(Route):
    """`inputs` and `outputs` give the dim's axis in those that have it.

    `at_once` tiles are worked on together, so that they can share runs.
    """

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    lengths: Mapping[str, int]  # Of the whole outputs along that axis.
    tiles: Callable[[], Iterable[tuple[Tile, Route]]]
    pieces: int  # Those of further cuts included.
    at_once: int = 1

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        results: dict[str, Any] = {}
        remaining = iter(self.tiles())
        while some := list(itertools.islice(remaining, self.at_once)):
            works = (route.work(names, self._read(tile, feeds), options) for tile, route in some)
            for (tile, _), outputs in zip(some, (yield from together(works)), strict=True):
                for name, y in zip(names, outputs, strict=True):
                    self._write(tile, name, y, results)
        return [results[name] for name in names]

    def _read(self, tile: Tile, feeds: Feeds) -> Feeds:
        parts = {n: feeds[n][_along(axis, tile.reads[n])] for n, axis in self.inputs.items()}
        return {**feeds, **parts}

    def _write(self, tile: Tile, name: str, y: Any, results: dict[str, Any]) -> None:
        if (axis := self.outputs.get(name)) is None:
            results.setdefault(name, y)
            return
        if name not in results:
            shape = (*y.shape[:axis], self.lengths[name], *y.shape[axis + 1 :])
            results[name] = np.empty(shape, y.dtype)
        results[name][_along(axis, tile.writes[name])] = y[_along(axis, tile.keeps[name])]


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
