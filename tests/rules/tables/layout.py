from tests.rules.cases import Case

_FAR = 2**63 - 1
_MERGED = "r = Reshape(x, [-1,2])"

CASES = [
    Case("float[n,m,2] x", "Transpose<perm=[1,2,0]>(x)"),
    Case("float[n,m,2] x", f"{_MERGED}; s = Shape(x); t = Sigmoid(r); y = Reshape(t, s)"),
    Case("float[n,m,2] x", f"{_MERGED}; a = Softmax<axis=0>(r); b = CumSum(r, 0)"),
    Case("float[n,6] x", "Reshape(x, [0,2,3])"),
    Case(
        "float[3,n] x",
        "s = Shape<start=1>(x); t = Concat<axis=0>([0], s); y = Reshape<allowzero=1>(x, t)",
        static=False,
    ),
    Case("float[n,6] x", "Reshape(x, [3,-1])"),
    Case("float[n] x", "Reshape(x, [-1,2])"),
    Case("float[n,m] x", "t = Transpose(x); s = Shape(t); y = Reshape(x, s)"),
    Case("float[2,n,m] x", "a = Flatten(x); b = Flatten<axis=-1>(x); c = Flatten<axis=0>(x)"),
    Case("float[n,1,m] x", "a = Squeeze(x, [1]); b = Squeeze(x); c = Unsqueeze(x, [0,-1])"),
    Case("float[n,1] x", "a = Squeeze<axes=[1]>(x); b = Unsqueeze<axes=[1]>(x)", opset=11),
    Case("float[n,2] a, float[m,2] b", "Concat<axis=0>(a, float[1,2], b, a)"),
    Case("string[n,2] a, string[n,1] b", "Concat<axis=-1>(a, b)"),
    Case("float[n] x", f"a = Slice(x, [1], [{_FAR}]); b = Slice(x, [0], [-1])"),
    Case("float[n] x", "a = Slice(x, [-3], [100]); b = Slice(x, [0], [5], [0], [2])"),
    Case("float[n,m] x", f"Slice(x, [-1,-2], [-{_FAR},0], [0,1], [-1,-2])"),
    Case("float[n,m] x", "Slice<starts=[1], ends=[-1], axes=[1]>(x)", opset=9),
    Case("float[n] x", "s = Shape(x); y = Slice(float[20,2], [0], s)"),
    Case(
        "float[n] x",
        "s = Shape(x); at = Sub([20], s); t = Slice(float[20], at, [99]); y = Add(x, t)",
    ),
    Case(
        "float[n] x",
        "s = Shape(x); a = Sub([10], s); b = Add([9], s); t = Slice(float[19], a, b);"
        "y = Softmax(t)",
    ),
    Case("float[n,4] x", "a, b = Split<axis=1>(x, [1,3])"),
    Case("float[n] x", "a, b, c = Split<num_outputs=3>(x)", bucket={"n": 9}),
    Case("float[n] x", "a, b = Split(x)", opset=11),
    Case("float[n,m] x", "Tile(x, [2,3])"),
    Case("float[n] x", "s = Shape(x); y = Tile(float[3], s)"),
    *(
        Case("float[n,m] x", f'Pad<mode="{mode}">(x, [1,0,2,1])', opset=19)
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    Case("float[n,m] x, float fill", "Pad(x, [-1,2], fill, [-1])"),
    Case("float[n] x", "Pad<pads=[1,2], value=3.0>(x)", opset=10),
    Case("float[n] x, float[m] z", "s = Shape(z); p = Concat<axis=0>(s, [1]); y = Pad(x, p, 2.0)"),
    Case("float[k,8,n,m] x", "DepthToSpace<blocksize=2>(x)"),
    Case("float[1,c,2,2] x", 'DepthToSpace<blocksize=2, mode="CRD">(x)'),
    Case("float[1,c,2,2] x", "DepthToSpace<blocksize=2>(x)", static=False),
    Case("float[1,c,n,2] x", "SpaceToDepth<blocksize=2>(x)"),
]
