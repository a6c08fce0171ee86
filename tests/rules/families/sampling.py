import numpy as np

from tests.rules.cases import Case, index_into
from tests.rules.families.window import image
from tests.rules.generated.catalogue import generates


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


GRID = "float[2,2,h,w] x, float[2,n,3,2] grid"

CASES = [
    Case(GRID, "GridSample(x, grid)"),
    Case(GRID, 'GridSample<mode="cubic", align_corners=1>(x, grid)', opset=20),
    Case(GRID, 'GridSample<padding_mode="border">(x, grid)', opset=20),
    Case(GRID, 'GridSample<padding_mode="border", align_corners=1>(x, grid)', opset=20),
    Case(GRID, 'GridSample<mode="nearest">(x, grid)'),
    Case(GRID, 'GridSample<mode="cubic", padding_mode="border">(x, grid)', opset=20),
    Case(GRID, 'GridSample<mode="cubic", padding_mode="reflection">(x, grid)', opset=20),
    Case(GRID, 'GridSample<padding_mode="reflection", align_corners=1>(x, grid)', opset=20),
    Case("float[b,c,3,4] x, float[b,n,3,2] grid", 'GridSample<mode="nearest">(x, grid)'),
    Case("float[1,2,d,3,w] x, float[1,2,n,2,3] grid", "GridSample(x, grid)", opset=20),
    Case(
        "float[b,c,4,4] x, float[n,4] boxes, int64[n] i",
        "RoiAlign<output_height=2>(x, boxes, i)",
        values={"boxes": (0, 4), "i": index_into("b", negative=False)},
    ),
    *(
        Case(
            "float[b,2,h,w] x, float[n,4] boxes, int64[n] i",
            f"RoiAlign<output_height=2, output_width=3, sampling_ratio=2, {how}>(x, boxes, i)",
            opset=opset,
            values={"boxes": (-3, 9), "i": index_into("b", negative=False)},
        )
        for opset, how in ((16, "spatial_scale=0.5"), (10, 'mode="max"'))
    ),
    Case(
        "float[b,c,5,6] x, float[n,5] regions",
        "MaxRoiPool<pooled_shape=[2,2], spatial_scale=5.0>(x, regions)",
        values={"regions": (0, 0.9)},
        empty=False,
    ),
    Case("float[b,2,3] theta, float[b,1,h,w] x", "s = Shape(x); y = AffineGrid(theta, s)", 20),
    Case(
        "float[1,3,4] theta, float[1,1,d,2,w] x",
        "s = Shape(x); y = AffineGrid<align_corners=1>(theta, s)",
        opset=20,
    ),
]
