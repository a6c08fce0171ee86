import numpy as np
from onnx import TensorProto, helper

from dynshape._compile.ir.registry import MICROSOFT
from tests.rules.cases import Case
from tests.rules.generated.catalogue import generates

_UNARY = """Neg Abs Floor Ceil Round Sqrt Reciprocal Log Relu Tanh Erf Sin Cos Tan Sinh Cosh Asin
Acos Asinh Acosh Atan Atanh Sign Softsign Sigmoid HardSigmoid Softplus LeakyRelu Elu Selu Celu Mish
HardSwish Swish ThresholdedRelu Shrink Exp Not IsNaN IsInf BitwiseNot Identity"""
_BINARY = """Add Sub Mul Equal Greater Less GreaterOrEqual LessOrEqual And Or Xor BitwiseAnd
BitwiseOr BitwiseXor StringConcat"""
_ON_SIZES = "int64", "int32", "float32", "float64"


def formula(g):
    """A size that may rise, fall or wrap as the dims grow, and may be negative."""
    n, number = g.dim(), g.integer(1, 5)
    forms = n, n + number, n - number, 2 * number - n, n % (number + 1), n // 2, n - g.dim()
    return g.choice(*forms, n * g.dim(), number)


def operand(g, shape, dtype=None):
    """A tensor or a constant. For a short shape it may be made of sizes, or fractions of them."""
    dtype = np.dtype(dtype or g.dtype)
    if shape not in ([], [1], [2]) or dtype.name not in (*_ON_SIZES, "bool") or g.chance(0.2):
        return g.weights(shape, dtype) if g.chance(0.2) else g.tensor(shape, dtype)
    sizes = [formula(g) for _ in range(shape[0])] if shape else formula(g)
    y = g.constant(sizes, dtype)
    if dtype.kind == "f" and g.chance(0.6):
        other = g.constant(g.choice(2, 3, 0.4, -4, formula(g)), dtype)
        y = g.add(g.choice("Div", "Mul"), *g.sample([y, other], 2)).but(shape=y.shape)
    return y


def _shape(g):
    if g.chance(0.3):
        return g.choice([], [1], [2])
    return [g.size() for _ in range(g.integer(0, 4))]


def _operands(g, count):
    shape = _shape(g)
    rest = [operand(g, g.broadcasting(shape)) for _ in range(count - 1)]
    return g.sample([operand(g, shape), *rest], count)


@generates(*_UNARY.split())
@generates("Gelu", "QuickGelu", domain=MICROSOFT)
def unary(g):
    g.node(operand(g, _shape(g)))


@generates("Gelu")
def gelu(g):
    g.node(g.tensor(), approximate=g.choice(None, "none", "tanh"))


@generates("FastGelu", "BiasGelu", domain=MICROSOFT)
def biased_gelu(g):
    x = g.tensor(rank=(1, 3))
    g.node(x, g.weights(x.shape[-1:]) if g.op == "BiasGelu" or g.chance() else None)


@generates(*_BINARY.split())
def binary(g):
    g.node(*_operands(g, 2))


@generates("Max", "Min", "Sum", "Mean")
def variadic(g):
    g.node(*_operands(g, g.integer(1, 3)))


@generates("PRelu")
def leaky(g):
    x = g.tensor()
    g.node(x, g.weights(g.broadcasting(x.shape)))


@generates("Div", "Mod")
def division(g):
    a, b = _operands(g, 2)
    if g.dtype.kind != "f" and g.chance(0.7):
        b = g.weights(b.shape, within=(-4, -1) if g.dtype.kind == "i" and g.chance() else (1, 5))
    g.node(a, b, fmod=1 if g.dtype.kind == "f" else g.choice(None, 0, 1))


@generates("Pow")
def power(g):
    x, dtype = operand(g, _shape(g)), g.dtype_of(1) if g.version >= 12 else g.dtype
    if g.chance(0.7):
        degree = g.choice(2, 3, 1, 0, 4, *[0.5, -1] * (dtype.kind == g.dtype.kind == "f"))
        g.node(x, g.constant(np.full(g.choice((), (1,)), degree, dtype)))
    else:
        g.node(x, g.weights(g.broadcasting(x.shape), dtype, within=(0, 3)))


@generates("BitShift")
def shift(g):
    x = g.tensor()
    by = g.weights(g.broadcasting(x.shape), within=(0, 3))
    g.node(x, by, direction=g.choice("LEFT", "RIGHT"))


@generates("RegexFullMatch")
def match(g):
    g.node(g.tensor(), pattern=g.choice("[0-3]", ".*", ""))


@generates("Where")
def where(g):
    shape, dtype = _shape(g), g.dtype_of(1)
    shapes = g.sample([shape, g.broadcasting(shape), g.broadcasting(shape)], 3)
    g.node(operand(g, shapes[0]), *(operand(g, each, dtype) for each in shapes[1:]))


@generates("Clip")
def clip(g):
    x = operand(g, _shape(g))
    if g.version < 11:
        g.node(x, min=g.choice(None, -1, 0.5, 3), max=g.choice(None, 1, 0, 4))
    else:
        g.node(x, *(g.maybe(operand(g, g.choice([], [1])), 0.7) for _ in range(2)))


@generates("Cast", "CastLike")
def cast(g):
    like = g.dtype_of(0)
    # C leaves open what a float becomes in an integer type that cannot hold it.
    narrow = g.dtype.kind in "fO" and like.kind in "iu"
    x = g.tensor(within=(0, 7)) if narrow else operand(g, _shape(g))
    if narrow and g.dtype.kind == "f" and like.itemsize >= 4 and like.kind == "i" and g.chance():
        x = g.add("Mul", g.constant(formula(g), g.dtype), g.constant(g.choice(0.4, 1.5), g.dtype))
    if g.op == "Cast":
        g.node(x, to=helper.np_dtype_to_tensor_dtype(like), round_mode=None)
    else:
        g.node(x, g.tensor(dtype=like), round_mode=None)


@generates("Dropout")
def dropout(g):
    x = g.tensor()
    if g.version < 12:
        g.node(x)
    else:
        training = g.choice(None, False, True)
        ratio = g.constant(0.0 if training else 0.25, np.float32)
        g.node(x, ratio if training is not None else g.maybe(ratio), training, seed=g.maybe(3))


@generates("RandomNormalLike", "RandomUniformLike", "Bernoulli")
def random_like(g):
    dtype = g.choice(None, TensorProto.FLOAT, TensorProto.DOUBLE)
    g.node(g.tensor(within=(0, 1)), dtype=dtype, low=None, high=g.maybe(2.0))


_OF_ONE = """Neg Abs Floor Ceil Sqrt Reciprocal Log Relu Tanh Erf Sin Sign Softsign Cos Sigmoid
    HardSigmoid Softplus LeakyRelu Elu Selu Celu Gelu Mish HardSwish Swish Round Atan Asinh
    ThresholdedRelu Shrink Exp Tan Sinh Cosh Asin Acos Acosh Atanh IsNaN IsInf Identity Dropout
    com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu"""
_OF_TWO = "Add Sub Mul Div Pow Max Min Sum Mean Equal Greater Less GreaterOrEqual LessOrEqual"
_LENGTH = "s = Shape(x); n = Gather(s, 0); f = Cast<to=1>(n)"

CASES = [
    *(Case("float[n,2] x", f"{op}(x)", opset=24) for op in _OF_ONE.split()),
    *(Case("float[n,1] a, float[m] b", f"{op}(a, b)") for op in _OF_TWO.split()),
    *(Case("bool[n,m] a, bool[m] b", f"{op}(a, b)") for op in ("And", "Or", "Xor")),
    *(Case("int32[n,m] a, int32[m] b", f"Bitwise{op}(a, b)") for op in ("And", "Or", "Xor")),
    Case("int32[n] x", "BitwiseNot(x)"),
    Case("bool[n] x", "Not(x)"),
    Case("uint8[n] a, uint8[n] b", 'BitShift<direction="LEFT">(a, b)'),
    Case("float[n,m] a, float[m] b", "PRelu(a, b)"),
    Case("float[n,3] x", "com.microsoft.BiasGelu(x, float[3])"),
    Case("string[n,1] a, string[m] b", "StringConcat(a, b)", opset=20),
    Case("string[n] x", 'RegexFullMatch<pattern="[0-3]">(x)', opset=20),
    Case("int64[n,m] a, int64[m] b", "Div(a, b)", values={"b": (1, 3)}),
    Case("int32[n,m] a, int32[n,1] b", "Mod(a, b)", values={"b": (-3, -1)}),
    Case("float[n] a, float[n] b", "Mod<fmod=1>(a, b)"),
    Case("bool[n,1] c, float[m] a, float[n,m] b", "Where(c, a, b)"),
    Case("float[n] x", "Clip(x, -0.5, 1.0)"),
    Case("float[n] x", 'Clip(x, "", 1.0)'),
    Case("float[n] x", "Clip<min=0.5>(x)", opset=10),
    Case("float[n] x", "a = Cast<to=7>(x); b = Cast<to=9>(x); c = Cast<to=10>(x)"),
    Case("string[n] x", "Cast<to=1>(x)"),
    Case("int64[n] x", "Cast<to=8>(x)"),
    Case("int64[n] a, float[m] b", "CastLike(a, b)"),
    Case("float[n] x", "y, kept = Dropout(x)"),
    Case("float[n] x", "Dropout<seed=1>(x, 0.0, bool{1})"),
    Case("float[n] x", "RandomNormalLike<mean=2.0, scale=1e-9>(x)"),
    Case("float[n] x", "RandomUniformLike<low=2.0, high=2.0>(x)"),
    Case("float[n] x", "Bernoulli(x)", values={"x": (1, 1)}),
    Case("float[n] x", f"{_LENGTH}; r = Sqrt(f); y = Div(x, r)"),
    Case("float[n] x", f"{_LENGTH}; h = Mul(f, 0.3); a = Ceil(h); b = Floor(h); c = Cast<to=7>(h)"),
    Case("float[n] x", f"{_LENGTH}; d = Sub(3, n); q = Div(d, 2); r = Mod(d, 3); a = Abs(d)"),
    # Dividing by a zero shows its sign.
    *(
        Case("float[n] x", f"{_LENGTH}; d = Sub(f, 4.0); z = {zero}; y = Div(x, z)")
        for zero in ("Mul(d, 0.0)", "Mul(f, -0.0)", "Mul(d, -2.0)", "Neg(d)")
    ),
    *(
        Case("float[n] x", f"{_LENGTH}; h = Div(f, -8.0); c = Ceil(h); z = {zero}; y = Div(1.0, z)")
        for zero in ("Mul(f, -4.0)", "Neg(f)", "Floor(h)", "Add(c, c)", "Abs(c)", "Pow(c, 0.5)")
    ),
    Case(
        "float[n] x",
        f"{_LENGTH}; g = Neg(f); h = Div(g, 2.0); c = Ceil(h); d = Neg(c); i = Cast<to=7>(d);"
        "e = Unsqueeze(i, [0]); y = ConstantOfShape(e)",
    ),
    # Sizes that give an infinity.
    *(
        Case("float[n] x", f"{_LENGTH}; d = Sub(f, 4.0); q = Div({top}, d); y = {last}")
        for top, last in [
            ("1.0", "Clip(q, 0.0)"),
            ("-1.0", 'Clip(q, "", 0.0)'),
            ("-1.0", "Pow(q, 0.5)"),
        ]
    ),
    # A number beside a size is cast as well.
    Case(
        "float[n] x",
        "s = Shape(x); a = Concat<axis=0>(s, [5]); b = Cast<to=9>(a); y = Xor(b, bool{1})",
    ),
    Case(
        "float[n] x",
        "s = Shape(x); f = Cast<to=1>(s); a = Concat<axis=0>(f, [2.5]); i = Cast<to=7>(a);"
        "y = Mul(i, 2)",
    ),
    # These broadcast only from opset 8 on.
    Case("float[n,m] a, float[n,m] b", "Sum(a, b)", opset=7),
    *(
        Case("float[n] a, float[1] b", f"{op}(a, b)", opset=7, static=False)
        for op in ("Max", "Min", "Sum", "Mean")
    ),
]
