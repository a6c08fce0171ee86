from tests.rules.cases import Case, index_into
from tests.rules.families.recurrent import lengths

GRID = "float[2,2,h,w] x, float[2,n,3,2] grid"
CACHE = "float[b,2,t,2] cache, float[b,2,s,2] new"

CASES = [
    Case(GRID, "GridSample(x, grid)"),
    Case(GRID, 'GridSample<mode="cubic", align_corners=1>(x, grid)', opset=20),
    Case(GRID, 'GridSample<padding_mode="border">(x, grid)', opset=20),
    Case(GRID, 'GridSample<padding_mode="border", align_corners=1>(x, grid)', opset=20),
    Case(GRID, 'GridSample<mode="nearest">(x, grid)', static=False),
    Case("float[b,c,3,4] x, float[b,n,3,2] grid", 'GridSample<mode="nearest">(x, grid)'),
    Case("float[1,2,d,3,w] x, float[1,2,n,2,3] grid", "GridSample(x, grid)", opset=20),
    Case(
        "float[b,c,4,4] x, float[n,4] boxes, int64[n] i",
        "RoiAlign<output_height=2>(x, boxes, i)",
        values={"boxes": (0, 4), "i": index_into("b", negative=False)},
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
