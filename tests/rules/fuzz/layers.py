"""Moves that add the layers of a network: windows, norms, quantisation and recurrence."""

import math

from tests.rules.fuzz.draft import listed
from tests.rules.fuzz.moves import length, move, some, vector


def _image(g, dtype="float32"):
    if g.maybe(0.6):
        return g.pick(rank=[3, 4], where=lambda x: x.dtype == dtype and 0 < x.shape[1] <= 3)
    lengths = [*g.sizes.values()]
    space = [g.choice([3, *lengths * 3]) for _ in range(g.randint(1, 2))]
    return g.input([g.choice([1, *lengths]), g.randint(1, 2), *space], dtype)


def _window(g, x):
    kernel = [g.randint(1, 4) for _ in x.shape[2:]]
    window = {"kernel_shape": kernel, "strides": [g.randint(1, 3) for _ in kernel]}
    if g.maybe(0.3):
        window["dilations"] = [g.randint(1, 3) for _ in kernel]
    if g.maybe(0.3):
        return window | {"auto_pad": g.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    return window | {"pads": [g.randrange(size) for size in kernel * 2]}


@move(4)
def convolve(g):
    op = g.choice(["Conv", "Conv", "ConvTranspose", "ConvTranspose", "ConvInteger"])
    x = _image(g, "uint8" if op == "ConvInteger" else "float32")
    window = _window(g, x)
    weights = f"{x.type}{listed([x.shape[1], x.shape[1], *window['kernel_shape']])}"
    if op == "ConvTranspose" and g.maybe():
        window["output_padding"] = [g.randrange(stride) for stride in window["strides"]]
    last = "uint8{3}" if op == "ConvInteger" else f"float[{x.shape[1]}]"
    g.add(op, x, weights, last, rough=True, **window)


@move(5)
def pool(g):
    op = g.choice(["MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool"])
    x = _image(g, g.choice(["float32"] * 4 + ["uint8", "float16"]))
    if g.maybe(0.15):
        return g.add(f"Global{op}", x, rough=True)
    window = _window(g, x) | {"ceil_mode": g.choice([None, 1])}
    if op == "AveragePool":
        window["count_include_pad"] = g.randint(0, 1)
    outputs = 1 + (op == "MaxPool" and not x.rough and g.maybe(0.3))
    return g.add(op, x, rough=op != "MaxPool", outputs=outputs, **window)


@move(1)
def blocks(g):
    x = g.pick(rank=[4])
    mode = g.choice([None, "CRD"])
    g.add("DepthToSpace" if mode or g.maybe() else "SpaceToDepth", x, blocksize=2, mode=mode)


@move(3)
def normalize(g):
    x, kind = g.pick("f", range(2, 5)), g.randrange(5)
    axis, channels = g.axis(x), [g.partner(x, x.shape[1:2])] * 2 if kind in (1, 2) else []
    if kind == 0:
        op, scale = (
            g.choice(["LayerNormalization", "RMSNormalization"]),
            g.partner(x, x.shape[axis:]),
        )
        g.add(op, x, scale, axis=axis, epsilon=0.5, rough=True)
    elif kind == 1:
        g.add("InstanceNormalization", x, *channels, epsilon=0.5, rough=True)
    elif kind == 2:
        variance = g.input(x.shape[1:2], x.dtype, (1, 2))
        g.add("BatchNormalization", x, *channels, channels[0], variance, rough=True)
    elif kind == 3 and not x.rough:
        g.add("LpNormalization", x, axis=axis, p=g.randint(1, 2), rough=True)
    else:
        g.add("LRN", x, size=3, alpha=0.5, rough=True)


@move(2)
def quantize(g):
    x = g.pick("f", range(1, 5), smooth=True)
    if g.maybe():
        q, scale, zero = g.add("DynamicQuantizeLinear", x, outputs=3)
    else:
        scale, zero = 0.125, g.choice(["uint8{100}", "int8{-3}", None])
        q = g.add("QuantizeLinear", x, scale, zero)
    if g.maybe(0.7):
        g.add("DequantizeLinear", q, scale, zero, rough=scale != 0.125)
    else:
        g.add("MatMulInteger", q, g.partner(q, [q.shape[-1], 2]), zero)


@move(2)
def resize(g):
    x = _image(g)
    mode = g.choice(["nearest", "linear", "cubic"])
    way = g.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    how = {"mode": mode, "coordinate_transformation_mode": way, "rough": mode != "nearest"}
    if g.maybe():
        scales = [1.0, 1.0, *(g.choice([0.5, 1.0, 1.5, 2.0, 3.0]) for _ in x.shape[2:])]
        g.add("Resize", x, "float[0]", scales, **how)
    else:
        sizes = [length(g, x, 0), x.shape[1], *(some(g, 3, 7, chance=0.6) for _ in x.shape[2:])]
        g.add("Resize", x, None, None, vector(g, sizes), **how)


@move(1)
def fused_attention(g):
    x = g.pick("f", [4])
    keys = g.partner(x, [*x.shape[:2], g.choice([*g.sizes.values()]), x.shape[3]])
    mask = (
        g.partner(x, x.shape[2:3] + keys.shape[2:3])
        if g.maybe() and hasattr(keys, "shape")
        else None
    )
    g.add("Attention", x, keys, keys, mask, is_causal=g.randint(0, 1), rough=True)


@move(1)
def recur(g):
    x = g.pick("f", [3], where=lambda x: 0 < x.shape[2] <= 3 and math.prod(x.shape))
    op, gates = g.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction = g.choice(["forward", "reverse", "bidirectional"])
    shape = [1 + (direction == "bidirectional"), 2 * gates]
    weights = (f"float{listed([*shape, width])}" for width in (x.shape[2], 2))
    g.add(op, x, *weights, hidden_size=2, direction=direction, outputs=2, rough=True)
