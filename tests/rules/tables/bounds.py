"""Sizes that are allocated by an upper bound, and sequences."""

from tests.rules.cases import Case

_N = "n = Shape(x)"

CASES = [
    Case("float[n] x", f"{_N}; k = Sub([9], n); z = ConstantOfShape(k); y = Concat<axis=0>(x, z)"),
    Case("float[n] x", f"{_N}; k = Mod(n, [3]); t = Tile(x, k); y = Concat<axis=0>(t, x)"),
    Case("float[n] x", f"{_N}; a = Slice(float[9], n, [9]); y = Softmax(a)"),
    Case("float[n] x", f"{_N}; k = Sub([9], n); a = Expand(1.0, k); y = Pad(a, [1,2], 5.0)"),
    Case("float[n] x", f"{_N}; o = ConstantOfShape<value=int32[1]{{1}}>(n); y = NonZero(o)"),
    Case(
        "float[n,m] x",
        "s = Shape(x); a = CumSum<exclusive=1>(s, 0); b = CumSum<reverse=1>(s, 0); y = Tile(x, b)",
        bucket={"n": 4, "m": 3},
    ),
    Case("string[n,m] x", "a = Concat<axis=0>(x, x); b = Flatten<axis=0>(x)"),
    Case("float[3,n] x", "Compress<axis=0>(x, bool[3]{1,0,1})"),
    Case(
        "float[n,2] x",
        """_e = SequenceEmpty(); _a = SequenceInsert(_e, x); _b = SequenceConstruct(x, float[1,2])
        _c = SequenceErase(_b, 0); c = SequenceAt(_c, -1); _d = SequenceInsert(_a, c, 0)
        _m = SequenceMap(_d) <body = f (float[?,2] t) => (float[?,2] u) { u = Softmax<axis=0>(t) }>
        y = ConcatFromSequence<axis=0>(_m); _s = SplitToSequence(x); k = SequenceLength(_s)""",
    ),
]
