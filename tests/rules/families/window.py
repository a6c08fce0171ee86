import numpy as np

from tests.rules.cases import Case
from tests.rules.generated.catalogue import generates

_PADDINGS = (None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def image(g, dtype=None, channels=None, ranks=(1, 1, 2, 2, 3)):
    """A batch of signals, images or volumes."""
    return g.tensor([None, channels, *[None] * g.choice(*ranks)], dtype)


def window(g, rank, below_kernel=False):
    """The attributes that convolution and pooling share. A stride may be well above the kernel."""

    def each(*options):
        return [g.choice(*options) for _ in range(rank)]

    kernel, padding = each(1, 2, 2, 3, 3, 4), g.choice(*_PADDINGS)
    pads = [g.integer(0, taps - 1 if below_kernel else 3) for taps in kernel * 2]
    return {
        "kernel_shape": kernel,
        "strides": g.maybe(each(1, 2, 2, 3, 4, 6), 0.7),
        "dilations": g.maybe(each(1, 2, 3), 0.25),
        "auto_pad": padding,
        "pads": g.maybe(pads, 0.8) if padding in (None, "NOTSET") else None,
    }


def convolution(g, dtypes=(None, None)):
    """An input, weights and attributes, which the quantised convolutions take too."""
    group, inputs, outputs = g.choice(1, 1, 2), g.integer(1, 2), g.integer(1, 2)
    x = image(g, dtypes[0], inputs * group)
    form = window(g, x.rank - 2) | {"group": group}
    shape = [outputs * group, inputs, *form["kernel_shape"]]
    if g.chance(0.1):
        shape[g.choice(0, 2)] = g.dim()
    form["kernel_shape"] = g.maybe(form["kernel_shape"], 0.5 * isinstance(shape[2], int))
    return x, g.choice(g.weights, g.weights, g.tensor)(shape, dtypes[1]), form


@generates("Conv")
def conv(g):
    x, w, form = convolution(g)
    g.node(x, w, g.weights(w.shape[:1]) if g.chance() else None, **form)


@generates("ConvTranspose")
def conv_transpose(g):
    group, inputs, outputs = g.choice(1, 1, 2), g.integer(1, 2), g.integer(1, 2)
    x = image(g, channels=inputs * group)
    form = window(g, x.rank - 2)
    strides, kernel = form["strides"] or [1] * (x.rank - 2), form["kernel_shape"]
    extra = g.maybe([g.integer(0, stride - 1) for stride in strides], 0.3)
    sizes = [size if isinstance(size, int) else 4 for size in x.shape[2:]]
    wanted = [n * stride + g.integer(-1, 1) for n, stride in zip(sizes, strides, strict=True)]
    if g.chance(0.1):
        kernel, form["kernel_shape"] = [g.dim(), *kernel[1:]], None
    w = g.weights([inputs * group, outputs, *kernel])
    bias = g.weights([outputs * group]) if g.chance() else None
    shape = g.maybe(wanted, 0.15)
    g.node(x, w, bias, group=group, output_padding=extra, output_shape=shape, **form)


@generates("DeformConv")
def deformable_conv(g):
    group, offset_group = g.choice(1, 2), g.choice(1, 2)
    x = image(g, channels=2, ranks=[2])
    form = window(g, 2) | {"auto_pad": None}
    strides, dilations = (form[name] or [1, 1] for name in ("strides", "dilations"))
    # Borders this wide leave a result for any size.
    widths = [(taps - 1) * step for taps, step in zip(form["kernel_shape"], dilations, strict=True)]
    befores = [g.integer(0, width) for width in widths]
    form["pads"] = [*befores, *(width - n for width, n in zip(widths, befores, strict=True))]
    counts = [(size - 1) // stride + 1 for size, stride in zip(x.shape[2:], strides, strict=True)]
    taps = offset_group * int(np.prod(form["kernel_shape"]))
    offsets = g.tensor([x.shape[0], 2 * taps, *counts])
    weights = g.tensor([x.shape[0], taps, *counts]) if g.chance() else None
    w, bias = g.weights([2, 2 // group, *form["kernel_shape"]]), g.maybe(g.weights([2]))
    g.node(x, w, offsets, bias, weights, group=group, offset_group=offset_group, **form)


_WINDOWS = [
    "pads=[1,2]",
    "strides=[2], pads=[1,1]",
    "dilations=[2], pads=[2,2]",
    'strides=[2], auto_pad="SAME_UPPER"',
    'strides=[3], auto_pad="SAME_LOWER"',
    'strides=[2], auto_pad="VALID"',
]

CASES = [
    *(Case("float[k,2,n] x", f"Conv<{w}>(x, float[3,2,3], float[3])") for w in _WINDOWS),
    *(Case("float[k,2,n] x", f"ConvTranspose<{w}>(x, float[2,1,3], float[1])") for w in _WINDOWS),
    Case(
        "float[1,2,n,m] x",
        "t = Conv<pads=[1,1,1,1], group=2>(x, float[2,1,3,3], float[2]);"
        "y = Conv<pads=[0,1,1,0], strides=[2,1]>(t, float[1,2,2,2])",
    ),
    Case("float[1,1,n] x", "ConvTranspose<strides=[2], output_padding=[1]>(x, float[1,1,2])"),
    Case("float[1,1,n] x", 'Conv<strides=[6], auto_pad="SAME_UPPER">(x, float[1,1,2])'),
    Case("uint8[1,1,n] x", 'ConvInteger<strides=[6], auto_pad="SAME_LOWER">(x, uint8[1,1,1])'),
    Case("float[k,1,3] x", "ConvTranspose<strides=[2], output_shape=[6]>(x, float[1,1,3])"),
    Case(
        "float[k,1,n,m] x",
        "o = Conv<pads=[1,0,0,0]>(x, float[8,1,2,2]);"
        "y = DeformConv<pads=[1,0,0,0]>(x, float[1,1,2,2], o)",
        opset=22,
    ),
    Case("float[1,1,n] x, float[2,1,k] w", "Conv<strides=[2], pads=[1,0]>(x, w)", empty=False),
    Case(
        "float[1,1,n] x, float[1,2,k] w",
        "ConvTranspose<strides=[2], pads=[1,0]>(x, w)",
        empty=False,
    ),
    Case("float[1,1,8] x, float[n,1,3] w", "Conv(x, w)", static=False),
]
