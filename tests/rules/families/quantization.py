import numpy as np
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

from dynshape._compile.ir.registry import MICROSOFT
from dynshape._sizes import ceil_divide
from tests.rules.cases import Case
from tests.rules.families.contraction import factors
from tests.rules.families.window import convolution
from tests.rules.generated.catalogue import generates


def scale(g, shape=(), dtype="f"):
    return g.choice(g.weights, g.weights, g.tensor)(shape, dtype, within=(0.125, 0.5))


def zero(g, dtype, shape=()):
    return g.choice(g.weights, g.weights, g.tensor)(shape, dtype, within=(0, 5))


def _granularity(g, x):
    """The shape of the scales: one, one for each channel, or one for each block."""
    if not x.rank or g.version == 10 or g.chance():
        return g.choice((), (), (1,)), {"axis": None, "block_size": None}
    axis, shape = g.axis(x), list(x.shape)
    if g.version < 21 or g.chance():
        return [shape[axis]], {"axis": axis, "block_size": None}
    shape[axis] = ceil_divide(shape[axis], block := g.integer(2, 3))
    return shape, {"axis": axis, "block_size": block}


@generates("QuantizeLinear")
@generates("QuantizeLinear", domain=MICROSOFT)
def quantize(g):
    x, dtype = g.tensor(), g.dtype_of(2)
    shape, form = _granularity(g, x)
    form |= {"output_dtype": g.maybe(np_dtype_to_tensor_dtype(dtype), 0.3)}
    form |= {"precision": g.maybe(TensorProto.FLOAT, 0.2)}
    g.node(x, scale(g, shape, x.dtype), zero(g, dtype, shape) if g.chance(0.7) else None, **form)


@generates("DequantizeLinear")
@generates("DequantizeLinear", domain=MICROSOFT)
def dequantize(g):
    x, dtype = g.tensor(), g.dtype_of(1)
    shape, form = _granularity(g, x)
    form |= {"output_dtype": g.maybe(np_dtype_to_tensor_dtype(dtype), 0.3)}
    offset = zero(g, x.dtype, shape) if x.dtype != np.int32 and g.chance(0.7) else None
    (y,) = g.node(x, scale(g, shape, dtype), offset, **form)
    if g.chance():  # Its rule has a way of its own to clear the padding for a reader.
        g.add("ReduceSum", y.but(dtype=dtype))


@generates("DynamicQuantizeLinear")
def dynamic_quantize(g):
    g.node(g.tensor())


@generates("MatMulInteger")
def matmul_integer(g):
    a, b = factors(g, [g.dtype, g.dtype_of(1)])
    a_zero = zero(g, a.dtype, g.choice((), (1,), (), a.shape[-2:-1])) if g.chance(0.7) else None
    g.node(a, b, a_zero, zero(g, b.dtype, g.choice((), b.shape[-1:])) if g.chance() else None)


@generates("QLinearMatMul")
def quantized_matmul(g):
    a, b = factors(g, [g.dtype, g.dtype_of(3)])
    columns = g.choice((), (), b.shape[-1:])
    left, right = (scale(g), zero(g, a.dtype)), (scale(g, columns), zero(g, b.dtype, columns))
    g.node(a, *left, b, *right, scale(g), zero(g, a.dtype))


@generates("ConvInteger")
def conv_integer(g):
    x, w, form = convolution(g, [g.dtype, g.dtype_of(1)])
    g.node(x, w, *(zero(g, each.dtype) if g.chance(0.7) else None for each in (x, w)), **form)


@generates("QLinearConv")
def quantized_conv(g):
    x, w, form = convolution(g, [g.dtype, g.dtype_of(3)])
    channels = g.choice((), w.shape[:1])
    left, right = (scale(g), zero(g, x.dtype)), (scale(g, channels), zero(g, w.dtype))
    bias = g.weights(w.shape[:1], np.int32) if g.chance() else None
    g.node(x, *left, w, *right, scale(g), zero(g, x.dtype), bias, **form)


_IN, _OUT = "0.1, uint8{3}", "0.05, uint8{100}"

CASES = [
    Case(
        "float[n,m] x", "q = QuantizeLinear(x, 0.1, int8{5}); y = DequantizeLinear(q, 0.1, int8{5})"
    ),
    Case(
        "float[n,2] x",
        "q = com.microsoft.QuantizeLinear(x, 0.1, uint8{9});"
        "y = com.microsoft.DequantizeLinear(q, 0.1, uint8{9})",
    ),
    Case("int8[n,m] x, float[m] s", "DequantizeLinear(x, s)"),
    Case("int8[n,4] x, float[n,2] s", "DequantizeLinear<block_size=2>(x, s)", opset=21),
    Case("int8[n] x, float[m] s", "DequantizeLinear<axis=0, block_size=3>(x, s)", opset=21),
    Case(
        "float[n,m] x",
        "q = QuantizeLinear(x, 0.1, int8{5}); d = DequantizeLinear(q, 0.1, int8{5});"
        "f = Flatten<axis=0>(d); y = Neg(f)",
        opset=21,
    ),
    Case("uint8[n,m] x", f"d = DequantizeLinear(x, {_IN}); y = ReduceSum(d)"),
    Case("float[n,m] x", "q, s, z = DynamicQuantizeLinear(x)"),
    Case("uint8[n,m] a, uint8[m,k] b", "MatMulInteger(a, b, uint8{3}, uint8{5})", empty=False),
    Case("uint8[n,m] a, uint8[m,k] b", f"QLinearMatMul(a, {_IN}, b, {_IN}, {_OUT})", empty=False),
    *(
        Case(
            "uint8[n,m] a, int8[m,k] b",
            f"d = BitwiseOr(b, int8{{120}}); y = {product}",
            values={"a": (200, 255), "b": (0, 7)},
            empty=False,
        )
        for product in (  # On x86 without VNNI, the sums of two terms saturate.
            "MatMulInteger(a, d, uint8{200})",
            "com.microsoft.MatMulIntegerToFloat(a, d, 0.1, 0.1, uint8{200})",
        )
    ),
    Case(
        "uint8[2,n] a",
        "f = Reshape(a, [1,-1]); r = Reshape(a, [-1,1]); c = Cast<to=3>(r); "
        "e = BitwiseAnd(c, int8{7}); b = BitwiseOr(e, int8{120}); y = MatMulInteger(f, b)",
        values={"a": (200, 255)},
        empty=False,
    ),
    Case(
        "uint8[n,m] a, int8[n,m] b",
        "r = Reshape(a, [1,-1]); c = Reshape(b, [-1,1]); y = MatMulInteger(r, c)",
        values={"a": (100, 255), "b": (40, 127)},
        empty=False,
    ),
    Case("uint8[k,2,n] x", "ConvInteger<pads=[1,1]>(x, uint8[2,2,3], uint8{3})"),
    Case("uint8[k,2,n] x", f"QLinearConv<pads=[1,1]>(x, {_IN}, uint8[2,2,3], {_IN}, {_OUT})"),
]
