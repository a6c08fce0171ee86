import numpy as np

from tests.rules.generated.catalogue import generates
from tests.rules.generators.window import image


@generates("GridSample")
def grid_sample(g):
    x = image(g, ranks=(2, 2, 2, 3) if g.version >= 20 else [2])
    grid = g.tensor([x.shape[0], *[None] * (x.rank - 2), x.rank - 2])
    prefix = "bi" * (g.version < 20)
    mode = g.choice(None, f"{prefix}linear", "nearest", f"{prefix}cubic")
    g.node(x, grid, mode=mode, padding_mode=g.choice(None, "zeros", "border", "reflection"))


@generates("AffineGrid")
def affine_grid(g):
    rank = g.choice(2, 2, 3)
    theta = g.tensor([None, rank, rank + 1])
    g.node(theta, size=[theta.shape[0], 1, *(g.size() for _ in range(rank))])


@generates("RoiAlign")
def roi_align(g):
    x, count = image(g, ranks=[2]), g.size()
    g.node(
        x,
        g.tensor([count, 4], within=(-2, 9)),
        g.tensor([count], np.int64, within=(0, x.shape[0] - g.chance(0.9))),
        output_height=g.maybe(g.integer(1, 3)),
        output_width=g.maybe(g.integer(1, 3)),
        sampling_ratio=g.choice(None, 1, 2, 2, 3),
        mode=g.choice(None, "avg", "max"),
        coordinate_transformation_mode=g.choice(None, "half_pixel", "output_half_pixel"),
    )


@generates("MaxRoiPool")
def max_roi_pool(g):
    x, spare = image(g, ranks=[2]), g.chance(0.1)

    def regions(rng, shape, at):
        images = rng.integers(0, max(at(x.shape[0]), 1) + spare, (shape[0], 1))
        return np.hstack([images, rng.integers(-1, 8, (shape[0], 4))])

    g.node(x, g.tensor([None, 5], values=regions), pooled_shape=[g.integer(1, 3), g.integer(1, 3)])
