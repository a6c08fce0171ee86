import numpy as np

from tests.rules.generated.catalogue import generates

_SUMS = "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"


@generates(*_SUMS, "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
def reduction(g):
    if g.op == "ReduceProd":  # A long product overflows in one order and not in another.
        x = g.tensor(
            values=lambda rng, shape, at: rng.choice([1, 1, 1, 1, -1], shape) * _few(shape)
        )
    elif g.op == "ReduceMean" and g.dtype.kind == "i" and g.chance(0.3):
        unit = 2 ** (8 * g.dtype.itemsize - 32)  # Sums overflow the type, and are exact as doubles.
        x = g.tensor(values=lambda rng, shape, at: rng.integers(2**29, 2**30, shape) * unit)
    else:
        x = g.tensor()
    (y,) = g.node(x, axes=g.choice(g.axes(x), g.axes(x), g.axes(x), None, []))
    if g.op == "ReduceMean" and x.dtype.kind == "f":
        g.add("Ceil", g.add("Mul", y, g.constant(8, x.dtype)))  # It shows a last bit.


def _few(shape):
    factors = np.ones(shape)
    factors.flat[:3] = 2
    return factors


@generates("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(g):
    g.node(g.tensor(rank=(3, 4)), p=g.choice(None, 1, 2, 3))


@generates("ArgMax", "ArgMin", "Softmax", "LogSoftmax", "Hardmax")
def along_an_axis(g):
    x = g.tensor(rank=(1, 4))
    if x.dtype.kind == "f" and g.chance(0.3):
        x = g.add("Add", x, g.tensor(g.broadcasting(x.shape)))
    g.node(x, axis=g.maybe(g.axis(x), 0.8))


@generates("TopK")
def top_k(g):
    x = g.tensor(rank=(1, 3))
    axis = g.axis(x)
    count = g.choice(1, 2, 0, x.shape[axis], x.shape[axis] - 1, g.dim())
    g.node(x, k=[count] if g.version > 1 else count, axis=axis)


@generates("CumSum", "CumProd")
def cumulative(g):
    x = g.tensor(rank=(1, 3), within=(-1, 1) if g.op == "CumProd" and g.dtype.kind != "u" else None)
    g.node(x, axis=g.constant(g.choice(g.axis(x), [g.axis(x)]), g.dtype_of(1)))
