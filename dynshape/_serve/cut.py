"""A request that is cut along one dim: into parts if its positions are independent, else tiles."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dynshape._errors import ShapeError
from dynshape._plan import Case
from dynshape._plan.pieces import LARGEST_QUERY
from dynshape._plan.tiles import MOST_PIECES, Tile, Tiling, TooSmall, overlap_along
from dynshape._plan.windows import CannotTile, Chain, Independent
from dynshape._serve.place import Region
from dynshape._serve.work import Feeds, Route, Work, together

# The route for a piece of these sizes, which may be cut again along another dim.
RouteOf = Callable[[Mapping[str, int]], Route]
# Takes an output's name, a part of it, where that part starts, and the shape of the whole.
Receiver = Callable[[str, NDArray[Any], Sequence[int], Sequence[int]], None]

_MOST_KEPT = (
    256  # Pieces whose copies a cut keeps. Those of a longer one are worked out as it runs.
)


def _region(spans: Mapping[int, tuple[int, int]]) -> Region:
    """The index for a start and a stop along some axes."""
    axes = range(max(spans, default=-1) + 1)
    return *(slice(*spans[axis]) if axis in spans else slice(None) for axis in axes), ...


class _Stretch(NamedTuple):
    """What a piece gives to an output, along one axis."""

    source: int  # Where it starts in the piece's own result.
    target: int  # Where it starts in the whole output.
    size: int
    whole: int  # The length of the whole output.


class _Share(NamedTuple):
    """What a piece gives to an output: a region of its result, for a region of the whole."""

    stretches: Mapping[int, _Stretch]  # By axis.
    source: Region
    target: Region

    @classmethod
    def of(cls, stretches: Mapping[int, _Stretch]) -> Self:
        source = {axis: (x.source, x.source + x.size) for axis, x in stretches.items()}
        target = {axis: (x.target, x.target + x.size) for axis, x in stretches.items()}
        return cls(stretches, _region(source), _region(target))

    def whole_shape(self, y: Any) -> list[int]:
        return [
            self.stretches[i].whole if i in self.stretches else n for i, n in enumerate(y.shape)
        ]


class _Copies(NamedTuple):
    """The route of one piece, what it reads of each input, and what it gives to each output."""

    route: Route
    reads: Sequence[tuple[str, Region]]
    shares: Mapping[str, _Share | None]  # None if another piece gives the same.
    others: _Share | None  # For an output that has none of the dims.


_ALL = _Share.of({})


@dataclass(frozen=True)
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

        def write(name: str, y: Any, share: _Share) -> None:
            if name == LARGEST_QUERY:
                results[name] = np.maximum(results.get(name, y), y)
                return
            if name not in results:
                results[name] = np.empty(share.whole_shape(y), y.dtype)
            results[name][share.target] = y[share.source]

        yield from self._serve(names, feeds, options, write)
        return [results[name] for name in names]

    def deliver(self, names: list[str], feeds: Feeds, options: Any, take: Receiver) -> Work[None]:
        """Give each position of each output to `take`, exactly once."""

        def hand_over(name: str, y: Any, share: _Share) -> None:
            starts = [
                share.stretches[i].target if i in share.stretches else 0 for i in range(y.ndim)
            ]
            take(name, y[share.source], starts, share.whole_shape(y))

        return self._serve(names, feeds, options, hand_over)

    def _serve(
        self, names: list[str], feeds: Feeds, options: Any, take: Callable[[str, Any, _Share], None]
    ) -> Work[None]:
        names = list(dict.fromkeys(names))
        waiting: list[tuple[_Copies, Work[list[Any]]]] = []
        numbered = list(enumerate(names))

        def distribute(piece: _Copies, outputs: list[Any]) -> None:
            for index, name in numbered:
                if share := piece.shares.get(name, _ALL if name == LARGEST_QUERY else piece.others):
                    take(name, outputs[index], share)

        for number, piece in enumerate(self._kept_copies or self._copies(), 1):
            part = {**feeds}
            for name, region in piece.reads:
                part[name] = part[name][region]
            if self.at_once == 1:
                distribute(piece, piece.route.run(names, part, options))
                continue
            waiting.append((piece, piece.route.work(names, part, options)))
            if len(waiting) == self.at_once or number == self.pieces:
                outcomes = yield from together(work for _, work in waiting)
                for (each, _), outputs in zip(waiting, outcomes, strict=True):
                    distribute(each, outputs)
                waiting.clear()

    @cached_property
    def _kept_copies(self) -> list[_Copies]:
        return list(self._copies()) if self.pieces <= _MOST_KEPT else []

    def _copies(self) -> Iterator[_Copies]:
        """The pieces of this cut and of nested cuts.

        Each is written straight to the whole output.
        """
        for number, (tile, route) in enumerate(self.tiles()):
            reads = [
                (name, _region({axis: tile.reads[name]})) for name, axis in self.inputs.items()
            ]
            inner = route._copies() if isinstance(route, Cut) else [_Copies(route, (), {}, _ALL)]
            for each in inner:
                # An output that lacks the dim is the same in every tile, so the first gives it.
                shares = dict.fromkeys(each.shares) if number else dict(each.shares)
                for name in self.outputs:
                    within = each.shares.get(name, each.others)
                    shares[name] = within and self._share(tile, name, within.stretches)
                others = None if number else each.others
                yield _Copies(each.route, [*reads, *each.reads], shares, others)

    def _share(self, tile: Tile, name: str, inner: Mapping[int, _Stretch]) -> _Share:
        """Turn a piece's share of a tile's output into its share of the whole output."""
        axis, (first, last), (target, _) = self.outputs[name], tile.keeps[name], tile.writes[name]
        source, start, size, _ = inner.get(axis, _Stretch(0, 0, last, last))
        skipped, stop = max(first - start, 0), min(start + size, last)
        size, target = max(stop - start - skipped, 0), target + start + skipped - first
        return _Share.of(
            {**inner, axis: _Stretch(source + skipped, target, size, self.lengths[name])}
        )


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
    """Cut a request into overlapping tiles, since its dim `name` is over the maximum."""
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
