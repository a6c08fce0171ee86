from tests.rules.cases import Case

_LENGTH = "s = Shape(x); n = Gather(s, 0)"

CASES = [
    Case("float[n,m,2] x", "a = Shape(x); b = Shape<start=-2, end=-1>(x); c = Size(x)"),
    Case("float[n,m] x", "s = Shape(x); y = ConstantOfShape<value=int32[1]{3}>(s)"),
    Case("float[n,1] x, float[m] z", "s = Shape(z); y = Expand(x, s)"),
    Case("float[n] x", "Expand(x, [2,1])"),
    Case("float[n] x", f"{_LENGTH}; a = Range(0, n, 1); b = Range(n, 0, -2); c = Range(2, n, 3)"),
    Case("float[n] x", f"{_LENGTH}; f = Cast<to=1>(n); y = Range(1.0, f, 1.0)"),
    Case("float[n] x", f"{_LENGTH}; f = Cast<to=1>(n); y = Range(0.0, f, 0.5)"),
    Case("float[n,m] x", "EyeLike<k=1>(x)"),
    Case("float[n,m] x", "a = Trilu(x); b = Trilu<upper=0>(x, -1)"),
    Case("float[n,m] x", f"{_LENGTH}; k = Sub(n, 3); y = Trilu(x, k)"),
    Case("float[n] x", "c = Constant<value_floats=[2.0]>(); y = Mul(x, c)"),
]
