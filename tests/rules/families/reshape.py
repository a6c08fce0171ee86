from dynshape._sizes import product
from tests.rules.cases import Case
from tests.rules.generated.catalogue import generates


@generates("Reshape")
def reshape(g):
    """The same factors, in the same order or another, grouped anew."""
    factors = [g.size() for _ in range(g.integer(0, 4))]
    x = g.tensor(_grouped(g, factors))
    shape = _grouped(g, g.sample(factors, len(factors)) if g.chance(0.3) else factors)
    if x.rank == 1 and g.chance(0.3):
        shape = g.sample([-1, g.choice(2, 3, g.dim())], 2)
    elif shape and g.chance():
        shape[g.integer(0, len(shape) - 1)] = -1
    pairs = enumerate(shape)
    g.node(x, [0 if x.shape[i : i + 1] == (size,) and g.chance(0.3) else size for i, size in pairs])


def _grouped(g, factors):
    shape = []
    for factor in factors:
        shape += [product([shape.pop(), factor]) if shape and g.chance(0.3) else factor]
        shape += [1] * g.chance(0.1)
    return shape


@generates("Flatten")
def flatten(g):
    x = g.tensor(rank=(1, 4))
    g.node(x, axis=g.maybe(g.integer(-x.rank * (g.version >= 11), x.rank), 0.8))


@generates("Squeeze")
def squeeze(g):
    x = g.tensor([g.choice(1, None) for _ in range(g.integer(1, 4))])
    axes = [axis for axis in g.axes(x) if x.shape[axis] == 1 or g.chance(0.1)]
    g.node(x, axes=g.maybe(axes, 0.8))


@generates("Unsqueeze")
def unsqueeze(g):
    x, count = g.tensor(rank=(0, 3)), g.integer(1, 2)
    axes = [
        g.integer(0, x.rank + count - 1) - (x.rank + count) * g.chance(0.3) for _ in range(count)
    ]
    g.node(x, axes=axes)


_MERGED = "r = Reshape(x, [-1,2])"

CASES = [
    Case("float[n,m,2] x", f"{_MERGED}; s = Shape(x); t = Sigmoid(r); y = Reshape(t, s)"),
    Case("float[n,m,2] x", f"{_MERGED}; a = Softmax<axis=0>(r); b = CumSum(r, 0)"),
    Case("float[n,6] x", "Reshape(x, [0,2,3])"),
    Case(
        "float[3,n] x",
        "s = Shape<start=1>(x); t = Concat<axis=0>([0], s); y = Reshape<allowzero=1>(x, t)",
        static=False,
    ),
    Case("float[n,6] x", "Reshape(x, [3,-1])"),
    Case("float[n] x", "Reshape(x, [-1,2])"),
    Case("float[n,m] x", "t = Transpose(x); s = Shape(t); y = Reshape(x, s)"),
    Case("float[2,n,m] x", "a = Flatten(x); b = Flatten<axis=-1>(x); c = Flatten<axis=0>(x)"),
    Case("float[n,1,m] x", "a = Squeeze(x, [1]); b = Squeeze(x); c = Unsqueeze(x, [0,-1])"),
    Case("float[n,1] x", "a = Squeeze<axes=[1]>(x); b = Unsqueeze<axes=[1]>(x)", opset=11),
]
