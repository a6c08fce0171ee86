from tests.rules.cases import Case

_REDUCTIONS = "Sum L1 L2 SumSquare LogSum Prod Max Min LogSumExp Mean"
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")

CASES = [
    *(Case("float[n,m] x", f"Reduce{op}(x, [1])") for op in _REDUCTIONS.split()),
    *(Case("float[n,m] x", f"Reduce{op}<keepdims=0>(x)", 11) for op in _REDUCTIONS.split()),
    *(Case("int32[n,2] x", f"Reduce{op}(x, [0])") for op in _REDUCTIONS.split()),
    Case("float16[n,m] x", "ReduceMean(x)"),
    Case("bool[n,m] x", "a = ReduceMax(x, [0]); b = ReduceMin(x, [1])", opset=20),
    Case("int8[n,m] x", "a = ReduceMax(x, [0]); b = ReduceMin(x, [1])"),
    Case("float[n,m] x", "ReduceSumSquare<noop_with_empty_axes=1>(x)"),
    Case("float[n,m] x", "s = Shape(x); a = ReduceProd(s); b = ReduceMax(s); c = ReduceSum(s)"),
    *(Case("float[k,2,n,m] x", f"Global{op}Pool(x)") for op in ("Average", "Max", "Lp")),
    *(
        Case("int32[n,m] x", f"{op}<axis=1, select_last_index={last}>(x)")
        for op in ("ArgMax", "ArgMin")
        for last in (0, 1)
    ),
    Case("float[n,m] x", "v, i = TopK(x, [2])"),
    Case("int64[n,m] x", "s = Shape<end=1>(x); v, i = TopK<axis=0, largest=0>(x, s)"),
    Case("float[n] x", "v, i = TopK<sorted=0>(x, [2])", static=False),
    Case("float[n,m] x", "CumSum(x, 1)"),
    Case("float[n,m] x", "CumSum<reverse=1, exclusive=1>(x, -2)"),
    Case("float[n,m] x", "CumProd<reverse=1>(x, 0)", opset=26),
    *(Case("float[n,m,2] x", f"{op}<axis=1>(x)", v) for op in _SOFTMAXES for v in (11, 13)),
    Case("float[k,2,n,m] x", "Softmax(x)"),
    Case("float[k,n,m] x, float[k,1,m] bias", "s = Add(x, bias); y = Softmax(s)"),
]
