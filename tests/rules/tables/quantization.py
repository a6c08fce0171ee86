from tests.rules.cases import Case

_IN, _OUT = "0.1, uint8{3}", "0.05, uint8{100}"

CASES = [
    Case(
        "float[n,m] x", "q = QuantizeLinear(x, 0.1, int8{5}); y = DequantizeLinear(q, 0.1, int8{5})"
    ),
    Case(
        "float[n,2] x",
        "q = com.microsoft.QuantizeLinear(x, 0.1, uint8{9});"
        "y = com.microsoft.DequantizeLinear(q, 0.1, uint8{9})",
    ),
    Case("int8[n,m] x, float[m] s", "DequantizeLinear(x, s)"),
    Case("int8[n,4] x, float[n,2] s", "DequantizeLinear<block_size=2>(x, s)", opset=21),
    Case("int8[n] x, float[m] s", "DequantizeLinear<axis=0, block_size=3>(x, s)", opset=21),
    Case(
        "float[n,m] x",
        "q = QuantizeLinear(x, 0.1, int8{5}); d = DequantizeLinear(q, 0.1, int8{5});"
        "f = Flatten<axis=0>(d); y = Neg(f)",
        opset=21,
    ),
    Case("uint8[n,m] x", f"d = DequantizeLinear(x, {_IN}); y = ReduceSum(d)"),
    Case("float[n,m] x", "q, s, z = DynamicQuantizeLinear(x)"),
    Case("uint8[n,m] a, uint8[m,k] b", "MatMulInteger(a, b, uint8{3}, uint8{5})", empty=False),
    Case("uint8[n,m] a, uint8[m,k] b", f"QLinearMatMul(a, {_IN}, b, {_IN}, {_OUT})", empty=False),
    Case("uint8[k,2,n] x", "ConvInteger<pads=[1,1]>(x, uint8[2,2,3], uint8{3})"),
    Case("uint8[k,2,n] x", f"QLinearConv<pads=[1,1]>(x, {_IN}, uint8[2,2,3], {_IN}, {_OUT})"),
]
