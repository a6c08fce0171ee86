from dynshape._sizes import product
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
