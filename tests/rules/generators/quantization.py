import numpy as np
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

from dynshape._compile.ir.registry import MICROSOFT
from dynshape._sizes import ceil_divide
from tests.rules.generated.catalogue import generates
from tests.rules.generators.contraction import factors
from tests.rules.generators.window import convolution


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
