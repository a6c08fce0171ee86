import numpy as np
from onnx import TensorProto, numpy_helper

from dynshape._sizes import maximum
from tests.rules.cases import Case
from tests.rules.families.elementwise import formula
from tests.rules.generated.catalogue import generates


def length(g):
    """A size for a new axis, which may fall or wrap as a dim grows."""
    return maximum(formula(g), 0) if g.chance(0.4) else g.size()


def used(g, y):
    """A reader that is wrong if the padding of `y` is taken for real."""
    if y.dtype.kind == "f" and y.rank and g.chance():
        g.add("ReduceSum", g.add("Add", y, g.constant(1, y.dtype)))


@generates("Shape", "Size")
def shape_of(g):
    g.node(g.tensor(), start=g.maybe(g.integer(-5, 5)), end=g.maybe(g.integer(-5, 5)))


@generates("Constant")
def constant(g):
    forms = {"value": numpy_helper.from_array(np.arange(2, dtype=g.choice("f", "i8", "f2")))}
    if g.version >= 12:
        forms |= {"value_float": 0.5, "value_floats": [1.0, 2.0], "value_int": 3, "value_ints": [1]}
        forms |= {"value_string": "a", "value_strings": ["a", "b"]}
    name = g.choice(*forms)
    # Only in a subgraph does the walk meet one. Elsewhere it has become an initializer.
    unset = dict.fromkeys([*forms, "sparse_value"])

    def branch():
        return g.node(**unset | {name: forms[name]})

    condition = g.tensor([], bool)
    g.add("If", condition, then_branch=g.graph(branch), else_branch=g.graph(branch))
    g.add("Identity", g.tensor([g.dim()], "f"))


@generates("ConstantOfShape")
def constant_of_shape(g):
    dtype = np.dtype(g.choice("f", "i8", "i4", "?", "f2", "u1"))
    value = g.maybe(numpy_helper.from_array(np.full(1, g.integer(0, 2), dtype)), 0.8)
    shape = [length(g) for _ in range(g.integer(0, 3))]
    (y,) = g.node(shape, value=value)
    used(g, y.but(dtype=dtype if value else np.dtype("f"), shape=tuple(shape)))


@generates("Expand")
def expand(g):
    shape = [length(g) if g.chance(0.2) else g.size() for _ in range(g.integer(0, 3))]
    own = [size if size in g.dims or isinstance(size, int) else 1 for size in g.broadcasting(shape)]
    x = g.tensor(g.choice(own, g.broadcasting(shape)))
    target = [1 if g.chance(0.15) else size for size in shape]
    used(g, *g.node(x, target[g.chance(0.15) :]))


@generates("Range")
def counting(g):
    fractions = [0.25, 0.1, -0.3] * (g.dtype.kind == "f")
    start, limit = g.choice(0, 0, formula(g), *fractions), formula(g)
    delta = g.choice(1, 1, 2, -1, -2, g.dim(), *fractions)
    given = [g.constant(each, g.dtype) for each in (start, limit, delta)]
    if g.chance(0.25):  # From an offset that the request gives.
        offset = g.tensor([], within=(-3, 9))
        given[:2] = offset, g.add("Add", offset, given[1])
    used(g, g.node(*given, stash_type=None)[0].but(shape=(None,)))


@generates("EyeLike")
def eye_like(g):
    dtype = g.choice(None, TensorProto.FLOAT, TensorProto.INT64)
    g.node(g.tensor([None, None]), k=g.maybe(g.integer(-3, 3)), dtype=dtype)


@generates("Trilu")
def triangle(g):
    k = g.choice(None, g.constant(formula(g)), g.tensor([], np.int64), g.constant([-1]))
    g.node(g.tensor(rank=(2, 4)), k)


_LENGTH = "s = Shape(x); n = Gather(s, 0)"
_N = "n = Shape(x)"

CASES = [
    Case("float[n,m,2] x", "a = Shape(x); b = Shape<start=-2, end=-1>(x); c = Size(x)"),
    Case("float[n,m] x", "s = Shape(x); y = ConstantOfShape<value=int32[1]{3}>(s)"),
    Case("float[n,1] x, float[m] z", "s = Shape(z); y = Expand(x, s)"),
    Case("float[n] x", "Expand(x, [2,1])"),
    Case("float[n] x", f"{_LENGTH}; a = Range(0, n, 1); b = Range(n, 0, -2); c = Range(2, n, 3)"),
    Case("float[n] x", f"{_LENGTH}; f = Cast<to=1>(n); y = Range(1.0, f, 1.0)"),
    Case("float[n] x", f"{_LENGTH}; f = Cast<to=1>(n); y = Range(0.0, f, 0.5)"),
    Case("float[n,m] x", "EyeLike<k=1>(x)"),
    Case("float[n,m] x", "a = Trilu(x); b = Trilu<upper=0>(x, -1)"),
    Case("float[n,m] x", f"{_LENGTH}; k = Sub(n, 3); y = Trilu(x, k)"),
    Case("float[n] x", "c = Constant<value_floats=[2.0]>(); y = Mul(x, c)"),
    Case("float[n] x", f"{_N}; k = Sub([9], n); z = ConstantOfShape(k); y = Concat<axis=0>(x, z)"),
    Case("float[n] x", f"{_N}; k = Mod(n, [3]); t = Tile(x, k); y = Concat<axis=0>(t, x)"),
    Case("float[n] x", f"{_N}; a = Slice(float[9], n, [9]); y = Softmax(a)"),
    Case("float[n] x", f"{_N}; k = Sub([9], n); a = Expand(1.0, k); y = Pad(a, [1,2], 5.0)"),
    Case(
        "float[n,m] x",
        "s = Shape(x); a = CumSum<exclusive=1>(s, 0); b = CumSum<reverse=1>(s, 0); y = Tile(x, b)",
        bucket={"n": 4, "m": 3},
    ),
]
