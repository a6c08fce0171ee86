"""A request that is served in overlapping tiles, along a dim that the model sees in windows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dynshape._compile.passes import Analysis
from dynshape._compile.passes.tiling import Tile, Tiling, TooSmall, overlap_along
from dynshape._compile.passes.windows import CannotTile, Chain, chain_along
from dynshape._errors import ShapeError
from dynshape._plan import Plan
from dynshape._runtime import Slot
from dynshape._serve.routes import Feeds, Route


class Tiler:
    """Makes the routes of requests in which a dim is over its maximum, or says why it cannot.

    `within` gives the route of a tile, which may in turn be cut along another dim.
    """

    def __init__(self, within: Callable[[Plan, Mapping[str, int]], Route]) -> None:
        self._within = within
        self._chains: dict[tuple[Analysis, str], Chain] = {}

    def chain(self, plan: Plan, name: str, size: int) -> Chain:
        """Raises ShapeError if no request can be tiled along this dim, or the one it follows."""
        if (key := (plan.analysis, name)) not in self._chains:
            try:
                self._chains[key] = chain_along(*key)
            except CannotTile as fault:
                raise _refusal(plan, name, size, fault) from None
        return self._chains[key]

    def route(self, plan: Plan, sizes: Mapping[str, int], name: str) -> Route:
        chain = self.chain(plan, name, sizes[name])
        try:
            tiling = Tiling(plan.analysis, chain, sizes)
            most = tiling.longest({each: most for each, (most, _) in plan.maxima.items()})
            tiles = tiling.tiles(most)
        except CannotTile as fault:
            raise _refusal(plan, name, sizes[name], fault) from None
        parts = {n: plan.sizes_with(sizes, chain.dim, n) for n in {tile.length for tile in tiles}}
        routes = {length: self._within(plan, part) for length, part in parts.items()}
        return Tiled(chain, tiling.lengths(), [(tile, routes[tile.length]) for tile in tiles])


def _refusal(plan: Plan, name: str, size: int, fault: CannotTile) -> ShapeError:
    why = f", and it cannot be split: {fault}"
    if isinstance(fault, TooSmall):
        with suppress(CannotTile):
            overlap = overlap_along(plan.analysis, name)
            why += (
                f". Tiles along {overlap.dim} must overlap by {overlap.positions}, "
                f"and a bucket of {overlap.least_bucket} serves any size"
            )
    return plan.overflow(name, size, why)


@dataclass(frozen=True, slots=True)
class Tiled:
    """Each tile writes what it keeps into the results, which have these `lengths` along the dim."""

    chain: Chain
    lengths: Mapping[str, int]
    tiles: Sequence[tuple[Tile, Route]]

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        part, results = dict(feeds), dict[str, Any]()
        for tile, route in self.tiles:
            for name, port in self.chain.inputs.items():
                part[name] = feeds[name][_along(port.axis, tile.reads[name])]
            for name, piece in zip(names, route.run(names, part, options), strict=True):
                if name not in self.lengths:
                    results[name] = piece
                    continue
                axis = self.chain.outputs[name].axis
                if name not in results:
                    shape = (*piece.shape[:axis], self.lengths[name], *piece.shape[axis + 1 :])
                    results[name] = np.empty(shape, piece.dtype)
                kept = piece[_along(axis, tile.keeps[name])]
                results[name][_along(axis, tile.writes[name])] = kept
        return [results[name] for name in names]

    def graphs(self) -> Iterable[Slot]:
        routes = {tile.length: route for tile, route in self.tiles}
        return [slot for route in routes.values() for slot in route.graphs()]


def _along(axis: int, part: tuple[int, int]) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(*part))
