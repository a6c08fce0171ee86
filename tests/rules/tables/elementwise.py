from tests.rules.cases import Case

_UNARY = """Neg Abs Floor Ceil Sqrt Reciprocal Log Relu Tanh Erf Sin Sign Softsign Cos Sigmoid
    HardSigmoid Softplus LeakyRelu Elu Selu Celu Gelu Mish HardSwish Swish Round Atan Asinh
    ThresholdedRelu Shrink Exp Tan Sinh Cosh Asin Acos Acosh Atanh IsNaN IsInf Identity Dropout
    com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu"""
_BINARY = "Add Sub Mul Div Pow Max Min Sum Mean Equal Greater Less GreaterOrEqual LessOrEqual"
_LENGTH = "s = Shape(x); n = Gather(s, 0); f = Cast<to=1>(n)"

CASES = [
    *(Case("float[n,2] x", f"{op}(x)", opset=24) for op in _UNARY.split()),
    *(Case("float[n,1] a, float[m] b", f"{op}(a, b)") for op in _BINARY.split()),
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
