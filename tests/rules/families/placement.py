import numpy as np

from dynshape._sizes import product
from tests.rules.cases import Case, lengths
from tests.rules.families.window import image, window
from tests.rules.generated.catalogue import generates


@generates("ReverseSequence")
def reverse_sequence(g):
    x, time = g.tensor(rank=(2, 4)), g.integer(0, 1)
    lengths = g.tensor([x.shape[1 - time]], np.int64, within=(0, x.shape[time] + g.chance(0.1)))
    g.node(x, lengths, time_axis=time, batch_axis=1 - time)


@generates("TensorScatter")
def tensor_scatter(g):
    cache = g.tensor(rank=(2, 4))
    axis, mode = g.integer(1, cache.rank - 1), g.choice(None, "linear", "circular")
    shape = [*cache.shape[:axis], g.choice(1, 2, g.dim()), *cache.shape[axis + 1 :]]
    last = 9 if mode == "circular" or g.chance(0.1) else cache.shape[axis] - shape[axis]
    starts = g.tensor(cache.shape[:1], np.int64, within=(0, last)) if g.chance(0.7) else None
    g.node(cache, g.tensor(shape), starts, axis=axis - cache.rank * g.chance(), mode=mode)


@generates("MaxUnpool")
def max_unpool(g):
    x = image(g)
    form = window(g, x.rank - 2, below_kernel=True)
    steps = zip(x.shape[2:], form["strides"] or [1] * 3, form["kernel_shape"], strict=False)
    pads = form["pads"] or [0]
    shape = [*x.shape[:2]]
    for axis, (size, stride, taps) in enumerate(steps):
        shape.append((size - 1) * stride + taps - sum(pads[axis :: x.rank - 2]))
    wanted = [*shape[:2], *(size + g.integer(0, 1) for size in shape[2:])]
    indices = g.tensor(x.shape, np.int64, within=(0, product(shape) - 1))
    g.node(x, indices, output_shape=g.maybe(wanted, 0.4), **form)


@generates("Col2Im")
def fold(g):
    rank = g.choice(1, 2, 2)
    form = window(g, rank)
    block, pads = form["kernel_shape"], form["pads"] or [0]
    counts, sizes = [g.size() for _ in block], []
    for axis, (count, taps) in enumerate(zip(counts, block, strict=True)):
        stride, dilation = ((form[name] or [1] * rank)[axis] for name in ("strides", "dilations"))
        covered = (count - 1) * stride + (taps - 1) * dilation + 1
        sizes.append(covered - sum(pads[axis::rank]) + g.integer(0, stride - 1))
    x = g.tensor([None, g.choice(1, 2, 2, g.dim()) * product(block), product(counts)])
    g.node(x, image_shape=sizes, block_shape=block, **form)


CACHE = "float[b,2,t,2] cache, float[b,2,s,2] new"

CASES = [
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
