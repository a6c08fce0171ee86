"""Runs of nodes that exporters write, which rules and onnxruntime's optimiser know by sight."""

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from dynshape._sizes import maximum, minimum

IDIOMS = []


def idiom(function):
    IDIOMS.append(function)
    return function


def _floats(g, rank):
    g.dtype = np.dtype(g.choice("f", "f", "f", "float16"))
    return g.tensor(rank=rank)


def _length(g, x):
    """The size of an axis, and perhaps arithmetic on it."""
    size = g.choice(*x.shape)
    while g.chance(0.4):
        other = g.choice(1, 2, 3, g.dim())
        forms = size + other, size - other, other - size, size * other, size // 2, size % 3
        size = g.choice(*forms, minimum(size, other), maximum(size, other))
    return size


@idiom
def size_as_a_value(g):
    x = _floats(g, (1, 4))
    size = g.constant([_length(g, x)], x.dtype)
    if g.chance():
        size = g.add(
            g.choice("Floor", "Ceil", "Sqrt"), g.add("Mul", size, g.constant(0.7, x.dtype))
        )
    g.add(g.choice("Add", "Mul", "Div"), x, size)


@idiom
def positions(g):
    """An index vector, arithmetic on it, and a lookup or a comparison by it."""
    x = _floats(g, (1, 3))
    y = g.add("Range", g.choice(0, 0, 1, -2, _length(g, x)), _length(g, x), g.choice(1, 1, 2, -1))
    while g.chance(0.4):
        y = g.add("Unsqueeze", y, axes=[1]) if g.chance(0.3) else y
        op = g.choice("Add", "Sub", "Mul", "Min", "Max", "Div", "Mod")
        y = g.add(op, y, g.integer(1, 3) if op in ("Div", "Mod") or g.chance() else _length(g, x))
    if g.chance():
        g.add("Gather", x, y, axis=g.axis(x))
    else:
        g.add("Cast", g.add("Less", y, _length(g, x)), to=np_dtype_to_tensor_dtype(x.dtype))


@idiom
def attention(g):
    x = _floats(g, (2, 4))
    turned = g.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    scores = g.add("MatMul", x, turned).but(shape=(*x.shape[:-1], x.shape[-2]))
    if g.chance():
        scores = g.add("Add", scores, g.tensor(g.broadcasting(scores.shape)))
    weights = g.add("Softmax", scores, axis=x.rank - 1)
    if g.chance(0.3):
        weights = g.add("Where", g.add("IsNaN", weights), g.constant(0, x.dtype), weights)
    g.add("MatMul", weights, g.tensor(x.shape))


@idiom
def norm_by_hand(g):
    x = _floats(g, (1, 4))
    x, axes = g.add("Add", x, g.tensor(x.shape)) if g.chance() else x, [g.choice(-1, g.axis(x))]
    centred = g.add("Sub", x, g.add("ReduceMean", x, axes=axes)) if g.chance(0.7) else x
    variance = g.add("ReduceMean", g.add("Pow", centred, g.constant(2, x.dtype)), axes=axes)
    y = g.add("Div", centred, g.add("Sqrt", g.add("Add", variance, g.constant(0.25, x.dtype))))
    g.add("Add", g.add("Mul", y, g.weights(x.shape[-1:])), g.weights(x.shape[-1:]))


@idiom
def merge_and_split(g):
    """Rows as one axis, an operator on them, and the shape restored."""
    x = _floats(g, (3, 4))
    rows = g.add("Reshape", x, [-1, x.shape[-1]])
    rows = g.add(g.choice("Relu", "Softmax", "Neg"), rows)
    g.add("Reshape", rows, g.sample(x.shape, x.rank) if g.chance(0.3) else g.add("Shape", x))


@idiom
def padded_window(g):
    """onnxruntime folds a Pad of zeros into the operator that follows."""
    g.dtype = np.dtype("f")
    x = g.tensor([None, 2, None, None])
    pads = [0, 0, g.integer(0, 1), g.integer(0, 1), 0, 0, g.integer(0, 1), g.integer(0, 1)]
    op, y = g.choice("Conv", "MaxPool", "AveragePool"), g.add("Pad", x, pads=pads)
    form = {"kernel_shape": [2, 3], "strides": g.maybe([2, 1]), "pads": g.maybe([1, 0, 0, 1])}
    form |= {"ceil_mode": g.maybe(1), "count_include_pad": g.maybe(1)}
    g.add(op, y, g.weights([2, 2, 2, 3]) if op == "Conv" else None, **form)


def requantize(g):
    """Between two of these, onnxruntime runs an operator on integers."""
    x = g.values[-1]
    g.require(x.dtype == np.float32)
    scale, zero = g.constant(np.float32(0.0517)), g.constant(g.choice(np.uint8(100), np.int8(-3)))
    g.add("DequantizeLinear", g.add("QuantizeLinear", x, scale, zero), scale, zero)
