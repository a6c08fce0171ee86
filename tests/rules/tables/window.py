from tests.rules.cases import Case

_WINDOWS = [
    "pads=[1,2]",
    "strides=[2], pads=[1,1]",
    "dilations=[2], pads=[2,2]",
    'strides=[2], auto_pad="SAME_UPPER"',
    'strides=[3], auto_pad="SAME_LOWER"',
    'strides=[2], auto_pad="VALID"',
]
_POOLS = [*_WINDOWS, "strides=[2], ceil_mode=1", "strides=[3], pads=[1,1], ceil_mode=1"]
_KERNELS = ["MaxPool<", "LpPool<", "AveragePool<", "AveragePool<count_include_pad=1, "]

CASES = [
    *(Case("float[k,2,n] x", f"Conv<{w}>(x, float[3,2,3], float[3])") for w in _WINDOWS),
    *(Case("float[k,2,n] x", f"ConvTranspose<{w}>(x, float[2,1,3], float[1])") for w in _WINDOWS),
    *(
        Case("float[1,2,n] x", f"{k}kernel_shape=[3], {w}>(x)", 19)
        for k in _KERNELS
        for w in _POOLS
    ),
    Case(
        "float[1,2,n,m] x",
        "t = Conv<pads=[1,1,1,1], group=2>(x, float[2,1,3,3], float[2]);"
        "y = Conv<pads=[0,1,1,0], strides=[2,1]>(t, float[1,2,2,2])",
    ),
    Case("float[1,1,n] x", "ConvTranspose<strides=[2], output_padding=[1]>(x, float[1,1,2])"),
    Case("float[k,2,n,m] x", "y, i = MaxPool<kernel_shape=[2,2], pads=[0,0,1,1]>(x)"),
    Case("float[1,2,n] x", "r = Relu(x); y = MaxPool<kernel_shape=[3], pads=[1,1]>(r)"),
    Case("int8[1,2,n] x", "MaxPool<kernel_shape=[3], pads=[1,1]>(x)"),
    Case("float[1,1,n] x", 'Conv<strides=[6], auto_pad="SAME_UPPER">(x, float[1,1,2])'),
    Case("uint8[1,1,n] x", 'ConvInteger<strides=[6], auto_pad="SAME_LOWER">(x, uint8[1,1,1])'),
    Case(
        "float[1,2,n] x", 'y, i = MaxPool<kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER">(x)'
    ),
    Case("float[k,2,n,m] x", "y, i = MaxPool<kernel_shape=[2,2], storage_order=1>(x)"),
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
