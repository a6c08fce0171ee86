import numpy as np
from onnx import TensorProto, helper

from dynshape._compile.ir.registry import MICROSOFT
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
