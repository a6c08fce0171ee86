import numpy as np

from tests.rules.cases import Case
from tests.rules.families.elementwise import formula, operand
from tests.rules.families.shape import length, used
from tests.rules.generated.catalogue import generates

_FAR = 2**63 - 1


def source(g, rank=(1, 4)):
    """A tensor, which may be a list of sizes, or have an axis that falls as a dim grows."""
    if g.dtype == np.int64 and rank[0] == 1 and g.chance(0.3):
        return operand(g, [2])
    x = g.tensor(rank=rank)
    if g.opset >= 10 and g.chance(0.15):
        axis, size = g.integer(0, x.rank - 1), x.shape
        x = g.add("Slice", x, [g.choice(g.dim(), g.dim() % 3)], [_FAR], [axis])
        return x.but(shape=size)  # Later draws go by the uncut shape, and some then do not fit.
    return x


@generates("Transpose")
def transpose(g):
    x = source(g)
    g.node(x, perm=g.maybe(g.sample(range(x.rank), x.rank), 0.8))


@generates("Concat")
def concat(g):
    x = source(g)
    axis, parts = g.axis(x), [x]
    for _ in range(g.integer(0, 2)):
        shape = list(x.shape)
        if g.opset >= 9 and g.chance(0.3):
            shape[axis] = length(g)
            parts.append(g.add("Expand", g.weights([]), shape))
        else:
            shape[axis] = g.size()
            parts.append(g.tensor(shape))
    used(g, *g.node(*g.sample(parts, len(parts)), axis=axis))


@generates("Slice")
def slice_of(g):
    x = source(g)
    axes, dtype = g.axes(x), g.choice(np.int64, np.int64, np.int32)
    far = int(np.iinfo(dtype).max)

    def index():
        sized = [formula(g)] * 2 * (g.version >= 10)
        return g.choice(g.integer(-6, 6), g.integer(-2, 2), 0, far, -far, *sized)

    named = {"starts": [index() for _ in axes], "ends": [index() for _ in axes]}
    named["axes"] = None if g.chance(0.15) else axes
    if g.version >= 10:
        steps = [g.choice(1, 1, 2, -1, -3, far, g.dim(), -g.dim()) for _ in axes]
        named["steps"] = g.maybe(steps) if named["axes"] else None
        named = {name: each and g.constant(each, dtype) for name, each in named.items()}
    used(g, *g.node(x, **named))


@generates("Slice")
def slice_at_run_time(g):
    """From an offset that the request gives, or up to one. It may lie outside the axis."""
    g.require(g.version >= 10)
    x, offset = g.tensor(rank=(1, 3)), g.tensor([1], np.int64, within=(-2, 5))
    after = g.add("Add", offset, [g.choice(1, 2, g.dim())])
    starts, ends = g.choice((offset, after), (offset, after), ([0], offset), (offset, [_FAR]))
    (y,) = g.node(x, starts, ends, [g.axis(x)], g.maybe([g.choice(1, 2, -1)], 0.3))
    used(g, y)


@generates("Split")
def split(g):
    shape = [g.size() for _ in range(g.integer(1, 3))]
    axis, count = g.integer(-len(shape), len(shape) - 1), g.integer(1, 3)
    lengths = g.maybe([g.size() if g.version >= 13 else g.integer(0, 3) for _ in range(count)])
    shape[axis] = sum(lengths) if lengths else g.choice(shape[axis], count * shape[axis])
    parts = None if lengths else count
    g.node(g.tensor(shape), split=lengths, axis=axis, num_outputs=parts, outputs=count)


@generates("Tile")
def tile(g):
    x = source(g, (1, 3))
    used(g, *g.node(x, [g.choice(1, 1, 2, length(g)) for _ in x.shape]))


@generates("Pad")
def pad(g):
    x = source(g)
    axes = g.maybe(g.axes(x)) if g.version >= 18 else None
    amounts = [0, 0, 0, 1, 2, 5, -1, -2]
    pads = [
        formula(g) if g.version >= 11 and g.chance(0.15) else g.choice(*amounts)
        for _ in range(2 * len(axes or x.shape))
    ]
    mode = g.choice(None, "constant", "edge", "reflect", *["wrap"] * (g.version >= 19))
    fill = g.choice(None, g.weights([]), g.tensor([]), g.weights([1])) if g.version >= 11 else None
    used(g, *g.node(x, pads=pads, constant_value=fill, axes=axes, mode=mode))


@generates("DepthToSpace", "SpaceToDepth")
def blocks(g):
    block = g.integer(1, 3)
    batch, depth, height, width = (g.size() for _ in range(4))
    if g.op == "DepthToSpace":
        x = g.tensor([batch, depth * block**2, height, width])
    else:
        x = g.tensor([batch, depth, height * block, width * block])
    g.node(x, blocksize=block, mode=g.choice(None, "DCR", "CRD"))


CASES = [
    Case("float[n,m,2] x", "Transpose<perm=[1,2,0]>(x)"),
    Case("float[n,2] a, float[m,2] b", "Concat<axis=0>(a, float[1,2], b, a)"),
    Case("string[n,2] a, string[n,1] b", "Concat<axis=-1>(a, b)"),
    Case("float[n] x", f"a = Slice(x, [1], [{_FAR}]); b = Slice(x, [0], [-1])"),
    Case("float[n] x", "a = Slice(x, [-3], [100]); b = Slice(x, [0], [5], [0], [2])"),
    Case("float[n,m] x", f"Slice(x, [-1,-2], [-{_FAR},0], [0,1], [-1,-2])"),
    Case("float[n,m] x", "Slice<starts=[1], ends=[-1], axes=[1]>(x)", opset=9),
    Case("float[n] x", "s = Shape(x); y = Slice(float[20,2], [0], s)"),
    Case(
        "float[n] x",
        "s = Shape(x); at = Sub([20], s); t = Slice(float[20], at, [99]); y = Add(x, t)",
    ),
    Case(
        "float[n] x",
        "s = Shape(x); a = Sub([10], s); b = Add([9], s); t = Slice(float[19], a, b);"
        "y = Softmax(t)",
    ),
    Case("float[n,4] x", "a, b = Split<axis=1>(x, [1,3])"),
    Case("float[n] x", "a, b, c = Split<num_outputs=3>(x)", bucket={"n": 9}),
    Case("float[n] x", "a, b = Split(x)", opset=11),
    Case("float[n,m] x", "Tile(x, [2,3])"),
    Case("float[n] x", "s = Shape(x); y = Tile(float[3], s)"),
    *(
        Case("float[n,m] x", f'Pad<mode="{mode}">(x, [1,0,2,1])', opset=19)
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    Case("float[n,m] x, float fill", "Pad(x, [-1,2], fill, [-1])"),
    Case("float[n] x", "Pad<pads=[1,2], value=3.0>(x)", opset=10),
    Case("float[n] x, float[m] z", "s = Shape(z); p = Concat<axis=0>(s, [1]); y = Pad(x, p, 2.0)"),
    Case("float[k,8,n,m] x", "DepthToSpace<blocksize=2>(x)"),
    Case("float[1,c,2,2] x", 'DepthToSpace<blocksize=2, mode="CRD">(x)'),
    Case("float[1,c,2,2] x", "DepthToSpace<blocksize=2>(x)", static=False),
    Case("float[1,c,n,2] x", "SpaceToDepth<blocksize=2>(x)"),
    Case("string[n,m] x", "a = Concat<axis=0>(x, x); b = Flatten<axis=0>(x)"),
]
