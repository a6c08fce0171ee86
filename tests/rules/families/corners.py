"""Graphs that a rule can easily get wrong."""

from tests.rules.cases import Case

_FAR = 2**63 - 1
_LENGTH = "s = Shape(x); n = Gather(s, 0)"
_POSITIONS = f"{_LENGTH}; r = Range(0, n, 1)"
_MERGE = "_t = Transpose(_q); _r = Reshape(_t, [-1])"
_ROUND_TRIP = (
    "_q = QuantizeLinear(x, 0.5, {0}); d = DequantizeLinear(_q, 0.5, {0}); y = ReduceSum(d)"
)
_SHORTER = "s = Shape(x); d = Sub(s, [3])"

_NEGATIVE_SIZES = [
    Case("float[n] x", f"{_SHORTER}; y = Expand([1.0], d)"),
    Case("float[n] x", f"{_SHORTER}; y = ConstantOfShape(d)"),
    Case("float[n] x", f"{_SHORTER}; y = Tile([1.0,2.0], d)"),
    Case("float[n] x", f"{_SHORTER}; v, i = TopK(x, d)"),
    Case("float[n] x", f"{_SHORTER}; y = OneHot([0,1], d, [0.0,1.0])"),
    Case("float[n] x", "Pad(x, [-3,1])"),
]

_ARITHMETIC = [
    Case("float[n] x", f"{_POSITIONS}; one = Range(2, 3, 1); y = Add(r, one)"),
    Case("float[n] x", f"{_POSITIONS}; first = Slice(r, [0], [1]); y = Expand(first, s)"),
    Case("float[n] x", f"{_POSITIONS}; d = Add(r, 1); y = Mod(n, d)"),
    Case("float[n] x", "f = Floor([1e30]); c = Ceil([-inf]); a = Mul(x, f); b = Max(x, c)"),
    Case("float[n,2] x", f"{_LENGTH}; m = Mod(n, 2); y = CumSum(x, m)", static=False),
    Case("int32[n,2] x", "ReduceMean(x, [0])", values={"x": (2**30, 2**31 - 1)}),
    Case(
        "float16[n] x", "m = ReduceMean(x); y = Mul(m, float16{60000})", values={"x": (1e-7, 3e-7)}
    ),
    Case(
        "float[n,m] x",
        "p = Softmax(x); c = IsNaN(p); y = Where(c, float[2,1,1]{0,0}, p)",
    ),
]

_ONNXRUNTIME_QUIRKS = [
    Case(
        "uint8[1,2,1,n] x",
        'Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize", antialias=1>'
        "(x, [0,-0.25,0.25,0,1,1,0.75,1], [1.0,2,4,1])",
        static=False,
    ),
    Case("float[n] x", "_q = Cast<to=19>([1e6]); d = Cast<to=1>(_q); y = Mul(x, d)", opset=21),
    Case(
        "float[2,c,n] x", "InstanceNormalization<epsilon=0.5>(x, float[1], float[1])", empty=False
    ),
    Case("float[1,1,4] x, float[c] b", "Conv(x, float[8,1,1], b)", static=False),
    Case("float[3] x, float[c] low", "Clip(x, low)", static=False),
    *(
        Case(inputs, f"p = {op}<kernel_shape=[1], strides=[2], ceil_mode=1>(x); y = Softmax(p)")
        for op in ("MaxPool", "AveragePool")
        for inputs in ("float[1,2,n] x", "float[n,2,4] x")
    ),
    Case("float[2,n] x", f"t = Slice(x, [{_FAR},0], [-2,0], [1,0]); y = Shape(t)"),
    Case("float[n] x", f"Slice(x, [2], [{_FAR}], [0], [{_FAR}])"),
    Case("float[n] x", f"t = Slice(float[3], [-1], [{_FAR}], [0], [-1]); y = Shape(t)"),
    Case(
        "float[1,2,n] x",
        't = ConvTranspose<strides=[2], auto_pad="SAME_LOWER", output_padding=[1]>'
        "(x, float[2,2,2]); y = ReduceSum(t)",
    ),
    Case("float[1,1,n] x", 'MaxPool<kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER">(x)', 10),
    Case(
        "uint16[n,3] x",
        "d = DequantizeLinear<output_dtype=10>(x, float16{0.25}, uint16{1}); y = ReduceSum(d)",
        opset=24,
    ),
    Case("string[m,n] x, float[k] z", "s = Shape(z); r = Concat<axis=0>([0], s); y = Tile(x, r)"),
    Case("float[n,0,m] x", "u = Unsqueeze<axes=[-3]>(x); y = Shape(u)", 8, static=False),
    Case("string[n,m] x", f"{_POSITIONS}; y = Gather(x, r); z = Neg(r)"),
    Case(
        "float16[1,3,4] t, float[h] x",
        "s = Shape(x); c = Concat<axis=0>([1,1,2,2], s); y = AffineGrid<align_corners=1>(t, c)",
        opset=20,
        empty=False,
    ),
]

# Where has no kernel for most of these, so a repair must go through another type.
_TYPES = [
    *(
        Case(f"{kind}[n,m] x", "a = Pad(x, [0,1,1,1]); b = Concat<axis=0>(x, x)", opset=21)
        for kind in ("bool", "int8", "uint8", "uint32", "uint64", "float16", "double")
    ),
    *(
        Case(f"{kind}[n,m] x", "t = Transpose(x); y = Reshape(t, [-1])", opset=21)
        for kind in ("int16", "uint16", "string")
    ),
    Case("float[n,2] x", "_h = Cast<to=16>(x); _t = Concat<axis=0>(_h, _h); y = Cast<to=1>(_t)"),
    *(
        Case("float[n,m] x", _ROUND_TRIP.format(f"{kind}{{{zero}}}"), opset=21)
        for kind, zero in [("int16", 3), ("uint16", 3), ("int4", 1), ("uint4", 3)]
    ),
    *(
        Case("float[n,m] x", _ROUND_TRIP.format(f"{kind}{{0}}"), opset=21)
        for kind in ("float8e4m3fn", "float8e5m2")
    ),
    *(
        Case("float[n,m] x", f"_q = Cast<to={to}>(x); d = Cast<to=1>(_q); y = ReduceSum(d)", 21)
        for to in (16, 17, 19, 21, 22)
    ),
    *(
        Case("float[n,m] x", f"_q = Cast<to={to}>(x); {_MERGE}; y = Cast<to=1>(_r)", 21)
        for to in (16, 17, 19)
    ),
]

# Rows that lie apart in the bucket, as batch * sequence does, under rules that take no factors.
_FLAT = "f = Reshape(x, [-1,2,3])"
_FACTORED = [
    Case("float[k,n,2,3] x", f"{_FLAT}; {nodes}", empty=False)
    for nodes in (
        "c = Conv<pads=[1,1]>(f, float[2,2,3]); y = ReduceSum(c)",
        "c = Concat<axis=1>(f, f); d = Concat<axis=0>(f, f); y = Add(d, 1.0)",
        "y, places = MaxPool<kernel_shape=[2]>(f)",
        "t = Transpose<perm=[1,0,2]>(f); y, h = GRU<hidden_size=2>(t, float[1,6,3], float[1,6,2])",
        "y, h = GRU<hidden_size=2>(f, float[1,6,3], float[1,6,2])",
        "a = Pad(f, [1,0,0,0,0,0]); b = Pad(f, [0,0,1,0,0,0]); v, i = TopK<axis=0>(f, [1])",
    )
]

# Their repairs make a tensor in which those rows lie together.
_RELAID = [
    Case(
        "int64[k,n,4] i",
        "f = Reshape(i, [-1,2,2,1,1]); g = Add(f, 0); y = GatherND(float[5,2], g)",
        empty=False,
    ),
    Case(
        "float[k,n,2,3,4] x, int64[1] i",
        "f = Reshape(x, [-1,2,3,4]); "
        "y = com.microsoft.RotaryEmbedding(f, i, float[9,2], float[9,2])",
        values={"i": (1, 4)},
        empty=False,
    ),
    Case(
        "float[k,n,t,2] x",
        "s = Shape<start=2>(x); c = Concat<axis=0>([-1], s); "
        "r = Reshape(x, c); new = Neg(r); y = TensorScatter(r, new)",
        opset=24,
        empty=False,
    ),
]

CASES = [*_FACTORED, *_RELAID, *_NEGATIVE_SIZES, *_ARITHMETIC, *_ONNXRUNTIME_QUIRKS, *_TYPES]
