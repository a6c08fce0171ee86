from tests.rules.cases import Case, index_into
from tests.rules.families.recurrent import lengths

GRID = "float[2,2,h,w] x, float[2,n,3,2] grid"
CACHE = "float[b,2,t,2] cache, float[b,2,s,2] new"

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
    Case("float[s,b,2] x, int64[b] n", "ReverseSequence(x, n)", values={"n": lengths("s", 1)}),
    Case(CACHE, "TensorScatter(cache, new)", opset=24),
    Case(f"{CACHE}, int64[b] i", "TensorScatter(cache, new, i)", opset=24, values={"i": (0, 1)}),
    Case(
        f"{CACHE}, int64[b] i",
        'TensorScatter<mode="circular">(cache, new, i)',
        opset=24,
        values={"i": (0, 9)},
    ),
    Case(
        "float[b,5,w] cache, float[b,2,w] new, int64[b] i",
        "TensorScatter(cache, new, i)",
        opset=24,
        values={"i": (0, 3)},
    ),
    Case(
        "float[b,2,h,w] x",
        """p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x);
        q = Relu(p); n = Size(q); k = Mod(i, n);
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(q, k)""",
    ),
    Case(
        "float[b,4,h,w] x",
        """size = Shape<start=2>(x); image = Add(size, 1); columns = Reshape(x, [0,0,-1]);
        y = Col2Im(columns, image, [2,2])""",
    ),
]
