import numpy as np

from tests.rules.cases import Case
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
    axis = g.maybe(g.axis(x), 0.8)
    lacks_default = x.rank == 1 and g.version < 13  # An old softmax takes axis 1.
    g.node(x, axis=0 if axis is None and lacks_default else axis)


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


_REDUCTIONS = "Sum L1 L2 SumSquare LogSum Prod Max Min LogSumExp Mean"
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")

CASES = [
    *(Case("float[n,m] x", f"Reduce{op}(x, [1])") for op in _REDUCTIONS.split()),
    *(Case("float[n,m] x", f"Reduce{op}<keepdims=0>(x)", 11) for op in _REDUCTIONS.split()),
    *(Case("int32[n,2] x", f"Reduce{op}(x, [0])") for op in _REDUCTIONS.split()),
    Case("float16[n,m] x", "ReduceMean(x)"),
    Case("bool[n,m] x", "a = ReduceMax(x, [0]); b = ReduceMin(x, [1])", opset=20),
    Case("int8[n,m] x", "a = ReduceMax(x, [0]); b = ReduceMin(x, [1])"),
    Case("float[n,m] x", "ReduceSumSquare<noop_with_empty_axes=1>(x)"),
    Case("float[n,m] x", "s = Shape(x); a = ReduceProd(s); b = ReduceMax(s); c = ReduceSum(s)"),
    *(Case("float[k,2,n,m] x", f"Global{op}Pool(x)") for op in ("Average", "Max", "Lp")),
    *(
        Case("int32[n,m] x", f"{op}<axis=1, select_last_index={last}>(x)")
        for op in ("ArgMax", "ArgMin")
        for last in (0, 1)
    ),
    Case("float[n,m] x", "v, i = TopK(x, [2])"),
    Case("int64[n,m] x", "s = Shape<end=1>(x); v, i = TopK<axis=0, largest=0>(x, s)"),
    Case("float[n] x", "v, i = TopK<sorted=0>(x, [2])", static=False),
    Case("float[n,m] x", "CumSum(x, 1)"),
    Case("float[n,m] x", "CumSum<reverse=1, exclusive=1>(x, -2)"),
    Case("float[n,m] x", "CumProd<reverse=1>(x, 0)", opset=26),
    *(Case("float[n,m,2] x", f"{op}<axis=1>(x)", v) for op in _SOFTMAXES for v in (11, 13)),
    Case("float[k,2,n,m] x", "Softmax(x)"),
    Case("float[k,n,m] x, float[k,1,m] bias", "s = Add(x, bias); y = Softmax(s)"),
]
