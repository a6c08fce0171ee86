"""Checking that windows hold at every place: onnxruntime's tiles must join to its own whole."""

from dataclasses import dataclass

from dynshape._compile.passes.tiling import Tiling
from dynshape._compile.passes.windows import CannotTile, chain_along
from dynshape._plan.notices import dispute
from dynshape._serve.tiled import Tiled
from tests.rules.harness import assert_same


class RejectedTile(AssertionError):
    def __init__(self, feeds):
        super().__init__(f"a tile is rejected: {[x.shape for x in feeds.values()]}")
        self.feeds = feeds


@dataclass
class Unpadded:
    """A route through plain onnxruntime."""

    oracle: object

    def run(self, names, feeds, options):
        if (results := self.oracle(feeds)) is None:
            raise RejectedTile(feeds)
        return [results[name] for name in names]


def check_tiles(analysis, name, request, most, oracle):
    """Returns whether the request can be served in tiles of up to `most` along the dim `name`."""
    if request.sizes[name] <= most or analysis.broken(request.sizes) or dispute(analysis):
        return False
    try:
        tiling = Tiling(analysis, chain_along(analysis, name), request.sizes)
        tiles = tiling.tiles(most)
    except CannotTile:
        return False
    route = Tiled(tiling.chain, tiling.lengths(), [(tile, Unpadded(oracle)) for tile in tiles])
    names = list(analysis.outputs)
    for key, y in zip(names, route.run(names, request.feeds, None), strict=True):
        assert_same(
            y, request.expected[key], f"{key} at {request.sizes}, {name} in tiles of {most}"
        )
    return True
