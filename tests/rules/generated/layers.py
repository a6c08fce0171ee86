"""Small networks of the layers that real models have, over [batch, 2, time] or images like it.

A random graph seldom has independent rows or a bounded window, so it seldom merges or tiles. These
mostly do. Each layer keeps the rank and the two channels, so any layer can follow any other.
"""

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from dynshape._sizes import dim
from tests.rules.generated.draft import Draft, Value

FAR = 2**63 - 1
_COUNTER, _TRUTH = Value("", np.dtype(np.int64), ()), Value("", np.dtype(bool), ())
_LOWEST = {np.dtype("f"): float(np.finfo("f").min), np.dtype("float16"): -65504.0}

POINTWISE, LOCAL, GLOBAL, RESIZING = [], [], [], set()


def layer(kind, resizes=False):
    """Enrol `function(g, x)`. Unless it `resizes`, its result has the shape of `x`."""

    def enrol(function):
        kind.append(function)
        RESIZING.update([function] * resizes)
        return function

    return enrol


def network(draw, dtype):
    g = blank(draw, dtype)
    space = [g.choice(dim("m"), 3)] * g.chance(0.3)
    x = signal(g, [dim("k") if g.chance(0.85) else 1, 2, *space, dim("n")])
    kinds = g.choice([LOCAL, LOCAL, POINTWISE], [LOCAL, GLOBAL, POINTWISE], [GLOBAL, POINTWISE])
    for _ in range(g.integer(2, 4)):
        x = applied(g, g.choice(*g.choice(*kinds)), x)
    if g.chance(0.2):
        op = g.choice("ReduceMean", "ReduceMax", "ReduceSum", "ReduceL2")
        g.add(op, x, axes=[-1], keepdims=g.integer(0, 1))
    return g


def blank(draw, dtype):
    g = Draft(draw, {"": 18})
    g.opsets |= {"": g.choice(18, 17, 21), "com.microsoft": 1}
    g.opset, g.dtype = g.opsets[""], np.dtype(dtype)
    g.bucket = {"n": g.integer(12, 24), "m": g.integer(6, 9), "k": g.integer(2, 3)}
    return g


def signal(g, shape):
    """An input whose values do not tie, and whose mean is not that of the padding."""
    return g.tensor(shape, values=lambda rng, shape, at: rng.normal(0.5, 1, shape))


def applied(g, function, x):
    """The layer, perhaps inside a subgraph or beside nodes that the analysis removes."""
    if g.chance(0.1):
        _lend_shape(g, x)
    if g.chance(0.15):
        y = _in_branch(g, function, x)
    elif function not in RESIZING and g.chance(0.07):
        y = _in_loop(g, function, x)
    else:
        y = function(g, x)
    y = y.but(dtype=x.dtype, shape=x.shape)
    return unchanged(g, y) if g.chance(0.2) else y


def unchanged(g, x):
    """`x`, through a node that blocks onnxruntime's fusions only while the sizes are unknown."""
    if g.chance(0.3):
        return g.add("Slice", x, [0], length(g, x), [-1])
    return g.add(g.choice("Reshape", "Expand"), x, g.add("Shape", x))


def length(g, x, axis=-1):
    """The size of an axis, as a vector of one element."""
    return g.add("Gather", g.add("Shape", x), [axis]).but(dtype=_COUNTER.dtype, shape=(1,))


def number(g, value):
    return g.constant(value, g.dtype)


def as_float(g, x):
    return g.add("Cast", x, to=np_dtype_to_tensor_dtype(g.dtype)).but(dtype=g.dtype)


def weights(g, *shape):
    return g.weights(shape, within=(-1, 1))


def _lend_shape(g, x):
    """A result of which only the shape is read."""
    y = g.choice(*LOCAL, rows)(g, x)
    g.add("ConstantOfShape", g.add("Shape", y))


def _in_branch(g, function, x):
    if g.chance():
        size = length(g, x, g.choice(1, -1))
        condition = g.add("Greater", size, [g.choice(1, 8)])
    else:
        condition = g.add("Greater", g.tensor([1], within=(-1, 1)), number(g, -0.5))
    start = len(g.made)
    first = g.graph(lambda: [function(g, x)])
    with g.repeating(g.made[start:]):  # Both branches then give the same shape.
        second = g.graph(lambda: [g.add("Neg", function(g, x))])
    return g.add("If", condition, then_branch=first, else_branch=second)


def _in_loop(g, function, x):
    like = x.but(shape=(dim("n"),) * x.rank)
    body = g.graph(
        lambda step, going, old: [going, function(g, x.but(name=old.name))], _COUNTER, _TRUTH, like
    )
    return g.add("Loop", 2, g.constant(True, bool), x, body=body)


def _turned(g, x):
    """The channels and the last axis change places."""
    return g.add("Transpose", x, perm=[0, x.rank - 1, *range(2, x.rank - 1), 1])


def _per_axis(g, x, *options):
    return [g.choice(*options) for _ in range(x.rank - 2)]


def _window(g, x, dilates=True):
    kernel = _per_axis(g, x, 3, 2, 1, 3)
    form = {"kernel_shape": kernel, "strides": _per_axis(g, x, 1, 1, 2)}
    if g.chance(0.25):
        return form | {"auto_pad": g.choice("SAME_UPPER", "SAME_LOWER")}
    form["pads"] = [g.integer(0, taps - 1) for taps in kernel * 2]
    return form | {"dilations": _per_axis(g, x, 1, 1, 1, 2) if dilates else None}


# Layers in which each position stands alone.


@layer(POINTWISE)
def activation(g, x):
    y = g.add(g.choice("Relu", "Tanh", "Sigmoid", "LeakyRelu", "Softplus"), x)
    return g.add("Add", y, g.choice(x, number(g, 0.5)))


@layer(POINTWISE)
def dense(g, x):
    y = g.add("MatMul", _turned(g, x), weights(g, 2, 2))
    return _turned(g, g.add("Add", y, weights(g, 2)))


@layer(POINTWISE)
def rows(g, x):
    """An operator on the positions of all requests as one axis."""
    turned = _turned(g, x)
    flat = g.add("Reshape", turned, [-1, 2])
    match g.choice("Gemm", "Concat", "Conv", "TopK", "GRU", "Pad"):
        case "Gemm":
            y = g.add("Gemm", flat, weights(g, 2, 2), weights(g, 2))
        case "Concat":
            y = g.add(
                "MatMul", g.add("Concat", g.add("Tanh", flat), flat, axis=1), weights(g, 4, 2)
            )
        case "Conv":
            y = g.add("Conv", g.add("Reshape", flat, [-1, 1, 2]), weights(g, 1, 1, 3), pads=[1, 1])
        case "TopK":
            y, _ = g.add("TopK", flat, [2], outputs=["t", "_"])
        case "GRU":
            steps = g.add("Unsqueeze", flat, axes=[0])
            y = g.add("GRU", steps, weights(g, 1, 6, 2), weights(g, 1, 6, 2), hidden_size=2)
        case "Pad":
            y = g.add("MatMul", g.add("Pad", flat, [0, 1, 0, 0], mode="edge"), weights(g, 3, 2))
    return _turned(g, g.add("Reshape", y, g.add("Shape", turned)).but(shape=x.shape))


@layer(POINTWISE)
def layer_norm(g, x):
    """By the operator or by hand, in forms that onnxruntime fuses or that only look so."""
    x = _turned(g, x)
    x = g.add("Add", x, g.add("Tanh", unchanged(g, x))) if g.chance(0.3) else x
    if g.chance():
        return _turned(g, g.add("LayerNormalization", x, weights(g, 2), weights(g, 2), epsilon=0.5))
    centred = g.add("Sub", x, g.add("ReduceMean", x, axes=[-1])) if g.chance(0.7) else x
    spread = g.add("ReduceMean", g.add("Pow", centred, number(g, g.choice(2, 4))), axes=[-1])
    y = g.add("Div", centred, g.add("Sqrt", g.add("Add", spread, number(g, 0.5))))
    y = unchanged(g, y) if g.chance() else y
    return _turned(g, g.add("Add", g.add("Mul", y, weights(g, 2)), weights(g, 2)))


@layer(POINTWISE)
def threshold(g, x):
    """It turns a NaN back into a number."""
    return g.add("Where", g.add("Greater", x, number(g, 0)), x, number(g, 0))


# Layers that look at a window.


@layer(LOCAL, resizes=True)
@layer(LOCAL, resizes=True)
def convolution(g, x):
    form = _window(g, x)
    return g.add("Conv", x, weights(g, 2, 2, *form["kernel_shape"]), weights(g, 2), **form)


@layer(LOCAL)
def residual(g, x):
    space = x.rank - 2
    pads = [1] * 2 * space if g.chance() else [2] * space + [0] * space
    y = g.add("Conv", x, weights(g, 2, 2, *[3] * space), weights(g, 2), pads=pads)
    return g.add("Add", g.add("Relu", y), x)


@layer(LOCAL, resizes=True)
def fused_residual(g, x):
    """Two convolutions with different windows, whose results are equally long."""
    if g.dtype != np.float32:
        return residual(g, x)
    flat, extra = [0] * (x.rank - 3), g.integer(0, 2)
    wide, narrow = (weights(g, 2, 2, *[1] * len(flat), taps) for taps in (5, 1))
    z = g.add("Conv", x, wide, pads=[*flat, 2, *flat, 2 + extra])
    form = {"domain": "com.microsoft", "activation": "Tanh", "pads": [*flat, extra, *flat, 0]}
    return g.add("FusedConv", x, narrow, weights(g, 2), z, **form)


@layer(LOCAL, resizes=True)
def transposed_convolution(g, x):
    kernel, strides = _per_axis(g, x, 2, 3, 4), _per_axis(g, x, 2, 1)
    pads = [g.integer(0, taps // 3) for taps in kernel * 2]
    return g.add("ConvTranspose", x, weights(g, 2, 2, *kernel), strides=strides, pads=pads)


@layer(LOCAL, resizes=True)
def pool(g, x):
    form = _window(g, x, dilates=False)
    form |= {"ceil_mode": g.maybe(1) if "pads" in form else None, "count_include_pad": g.maybe(1)}
    return g.add(g.choice("MaxPool", "AveragePool"), x, **form)


@layer(LOCAL, resizes=True)
def border(g, x):
    if g.chance():
        return g.add("Slice", x, [g.integer(0, 2)], [g.choice(FAR, -1)], [-1], [g.integer(1, 2)])
    others = [0] * (x.rank - 1)
    pads = [*others, g.integer(0, 2), *others, g.integer(0, 2)]
    return g.add("Pad", x, pads, mode=g.choice("constant", "edge", "reflect"))


@layer(LOCAL, resizes=True)
def resize(g, x):
    mode = g.choice("nearest", "linear", "cubic" if x.rank == 4 else "linear")
    scales = [1.0, 1.0, *_per_axis(g, x, 2.0, 0.5, 0.75, 1.0)]
    smooths = mode != "nearest" and x.rank == 4 and g.dtype == np.float32 and g.chance()
    form = {"antialias": 1, "exclude_outside": g.maybe(1)} if smooths else {}
    return g.add("Resize", x, None, scales, mode=mode, **form)


@layer(LOCAL)
def blocks(g, x):
    """It mixes each pair of positions, so a tile must start at an even one."""
    pairs = g.add("Reshape", x, [*[0] * (x.rank - 1), -1, 2])
    return g.add("Reshape", g.add("MatMul", pairs, weights(g, 2, 2)), [*[0] * (x.rank - 1), -1])


@layer(LOCAL)
def difference(g, x):
    """Pre-emphasis, which repeats the first position."""
    first, rest = g.add("Slice", x, [0], [1], [-1]), g.add("Slice", x, [0], [-1], [-1])
    return g.add("Sub", x, g.add("Mul", g.add("Concat", first, rest, axis=-1), number(g, 0.75)))


# Layers that look at every position.


@layer(GLOBAL)
@layer(GLOBAL)
def statistic(g, x):
    """Squeeze-and-excite, or a mean that is taken off."""
    op = g.choice("GlobalAveragePool", "ReduceMean", "ReduceMax", "GlobalMaxPool")
    y = g.add(op, x, axes=g.choice([-1], [*range(2, x.rank)]))
    return g.add("Sub", x, y) if g.chance() else g.add("Mul", x, g.add("Sigmoid", y))


@layer(GLOBAL)
def instance_norm(g, x):
    """Its input may be large enough for squares to overflow half precision."""
    x = g.add("Mul", x, number(g, 200)) if g.chance(0.3) else x
    if g.chance(0.7):
        return g.add("InstanceNormalization", x, weights(g, 2), weights(g, 2), epsilon=0.5)
    group = g.add("Reshape", x, [0, 1, -1])  # A group norm, as PyTorch exports it.
    y = g.add("InstanceNormalization", group, weights(g, 1), weights(g, 1), epsilon=0.5)
    return g.add("Reshape", y, g.add("Shape", x))


@layer(GLOBAL)
def along_time(g, x):
    match g.choice("Softmax", "CumSum", "reverse", "length"):
        case "Softmax":
            return g.add("Softmax", x, axis=-1)
        case "CumSum":
            return g.add("Tanh", g.add("CumSum", x, -1, reverse=g.maybe(1)))
        case "reverse":
            return g.add("Slice", x, [-1], [-FAR], [-1], [-1])
    return g.add("Div", x, g.add("Sqrt", as_float(g, length(g, x))))


@layer(GLOBAL, resizes=True)
def overflow(g, x):
    """Numbers above 65504, which onnxruntime keeps in single precision between two nodes."""
    large = g.add("Exp", g.add("Mul", g.add("Tanh", x), number(g, 13)))
    match g.choice("Concat", "ReduceMax", "ReduceSum"):
        case "Concat":
            return g.add("Log", g.add("Concat", large, g.add("Exp", g.add("Tanh", x)), axis=-1))
        case op:
            return g.add("Sub", x, g.add("Log", g.add(op, large, axes=[-1])))


@layer(GLOBAL)
def attention(g, x):
    x = _turned(g, x)
    positions = g.add("Range", 0, g.add("Squeeze", length(g, x, 1)), 1)
    if x.rank == 4:
        return _turned(g, attended(g, x, x, []))
    masks = [
        distance_mask(g, positions, positions, kind) for kind in g.sample(MASKS, g.integer(0, 2))
    ]
    return _turned(g, g.add("Add", x, attended(g, x, x, masks)))


MASKS = ("causal", "window", "band")


def distance_mask(g, queries, keys, kind):
    """Which keys each query sees, given the positions of both."""
    back = g.add("Sub", g.add("Unsqueeze", queries, axes=[1]), keys)
    if kind == "band":
        return g.add("Less", g.add("Abs", back), 3)
    return g.add("Less", back, 4) if kind == "window" else g.add("GreaterOrEqual", back, 0)


def attended(g, x, memory, masks):
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    queries = g.add("MatMul", x, weights(g, 2, 2))
    scores = g.add("MatMul", queries, g.add("Transpose", memory, perm=order))
    for visible in masks:
        lowest = number(g, g.choice(_LOWEST[g.dtype], -1e4, -np.inf))
        if g.chance():
            scores = g.add("Where", visible, scores, lowest)
        else:
            scores = g.add("Add", scores, g.add("Where", visible, number(g, 0), lowest))
    return g.add("MatMul", g.add("Softmax", scores, axis=-1), memory).but(
        dtype=x.dtype, shape=x.shape
    )


@layer(GLOBAL)
def recurrence(g, x):
    if x.rank != 3:
        return statistic(g, x)
    op, gates = g.choice(("GRU", 6), ("LSTM", 8))
    matrices = weights(g, 1, gates, 2), weights(g, 1, gates, 2)
    steps = g.add("Transpose", x, perm=[2, 0, 1])
    y = g.add(op, steps, *matrices, hidden_size=2, direction=g.choice("forward", "reverse"))
    return g.add("Transpose", g.add("Squeeze", y, axes=[1]), perm=[1, 2, 0])
