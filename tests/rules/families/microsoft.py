from tests.rules.cases import Case
from tests.rules.families.recurrent import lengths

MS = "com.microsoft"
UNIT = "0.1, uint8{3}"  # A scale and a zero point.
FLAGS = {"m": (0, 1)}
WEIGHTS = "float[4,12], float[12]"
QUANTIZED = "int8[4,12], float[12], 0.1, 0.2"
LOWEST = "mask_filter_value=-3.4028234663852886e38"
QKV = "float[b,s,4] q, float[b,t,4] k, float[b,t,6] v"

CASES = [
    Case("float[b,s,4] x", "LayerNormalization<axis=-1>(x, float[4], float[4])", opset=14),
    Case("float[b,s,4] x", "LayerNormalization<axis=1>(x, x)", opset=14),
    Case("float[b,s,4] x", "SimplifiedLayerNormalization<axis=-1>(x, float[4])", opset=14),
    Case(
        "float[b,s,4] x, float[b,s,4] z",
        f'y, "", "", sum = {MS}.SkipLayerNormalization(x, z, float[4], float[4], float[4])',
    ),
    Case("float[b,s,4] x, float[s,4] z", f"{MS}.SkipSimplifiedLayerNormalization(x, z, float[4])"),
    Case(
        "int32[b,s] i, int32[b,s] g, int32[b,s] m",
        f"""y, n = {MS}.EmbedLayerNormalization(
            i, g, float[5,4], float[9,4], float[2,4], float[4], float[4], m)""",
        values={"i": (0, 4), "g": (0, 1), "m": (0, 1)},
    ),
    Case(
        "int32[b,s] i, int32[1,s] p",
        f"""y, n, sum = {MS}.EmbedLayerNormalization(
            i, "", float[5,4], float[9,4], "", float[4], float[4], "", p)""",
        values={"i": (0, 4), "p": (0, 8)},
    ),
    Case(
        "int32[b,s] i, int32[b,s] m",
        f"""y, n = {MS}.QEmbedLayerNormalization(
            i, m, uint8[5,4], uint8[9,4], uint8[2,4], uint8[4], uint8[4], m,
            {"0.1, " * 5} {", ".join(["uint8{3}"] * 5)})""",
        values={"i": (0, 4), "m": (0, 1)},
    ),
    Case(
        "float[b,s,16] x",
        f"{MS}.MatMulNBits<K=16, N=3, bits=4, block_size=16>(x, uint8[3,1,8], float[3])",
    ),
    Case(
        "float[b,s,16] x",
        f"{MS}.MatMulBnb4<K=16, N=2, quant_type=1, block_size=16>(x, uint8[16], float[2])",
    ),
    Case("int64[b,s] i", f"{MS}.GatherBlockQuantized<block_size=16>(uint8[5,8], i, float[5,1])"),
    Case(
        "float[b,k,n] a, float[b,m,k] z", f"{MS}.FusedMatMul<transA=1, transB=1, alpha=0.5>(a, z)"
    ),
    Case("float[n,b,k] a, float[k,b,2] z", f"{MS}.FusedMatMul<transBatchA=1, transBatchB=1>(a, z)"),
    Case("float[n,m,2] a", f"f = Flatten<axis=2>(a); y = {MS}.TransposeMatMul<transA=1>(f, f)"),
    Case("float[n,k] a, float[m,k] z", f'{MS}.FusedGemm<transB=1, activation="Relu">(a, z)'),
    Case(
        "float[b,2,h,w] x",
        f'{MS}.FusedConv<pads=[1,1,1,1], activation="Relu">(x, float[2,2,3,3], float[2], x)',
    ),
    Case("float[b,s,4] x", f"{MS}.DynamicQuantizeMatMul(x, int8[4,3], 0.1, int8{{1}}, float[3])"),
    Case(
        "uint8[n,k] a, uint8[k,m] z",
        f"{MS}.MatMulIntegerToFloat(a, z, 0.1, 0.2, uint8{{3}}, uint8{{2}})",
        empty=False,
    ),
    Case(
        "float[s,2,3] x",
        f"""y, h, c = {MS}.DynamicQuantizeLSTM<hidden_size=2, direction="bidirectional">(
            x, int8[2,3,8], int8[2,2,8], "", "", "", "", "",
            [0.1,0.2], int8[2]{{0,0}}, [0.1,0.2], int8[2]{{0,0}})""",
        empty=False,
    ),
    Case("uint8[n,2,4] a", f"{MS}.QLinearAveragePool<kernel_shape=[2]>(a, {UNIT}, {UNIT})"),
    Case("uint8[n,4] a", f"{MS}.QGemm(a, {UNIT}, uint8[4,3], {UNIT}, int32[3], {UNIT})"),
    Case("uint8[4,n] a", f"{MS}.QGemm<transA=1>(a, {UNIT}, uint8[4,3], {UNIT})"),
    Case("uint8[n,1] a, uint8[m] z", f"{MS}.QLinearAdd(a, {UNIT}, z, {UNIT}, {UNIT})"),
    Case("uint8[n,m] a, uint8[m] z", f"{MS}.QLinearMul(a, {UNIT}, z, {UNIT}, {UNIT})"),
    Case("uint8[n,m] a", f"{MS}.QLinearSigmoid(a, {UNIT}, {UNIT})"),
    Case("uint8[n,m] a", f"{MS}.QLinearLeakyRelu<alpha=0.5>(a, {UNIT}, {UNIT})"),
    Case(
        "bool[n,m] c, uint8[n,m] a, uint8[m] z",
        f"{MS}.QLinearWhere(c, a, {UNIT}, z, {UNIT}, {UNIT})",
    ),
    Case("uint8[n,2] a, uint8[n,m] z", f"{MS}.QLinearConcat<axis=1>({UNIT}, a, {UNIT}, z, {UNIT})"),
    Case("uint8[n,3] a", f"{MS}.QLinearSoftmax<opset=13>(a, {UNIT}, 0.004, uint8{{0}})"),
    Case("uint8[n,2,3,3] a", f"{MS}.QLinearGlobalAveragePool(a, {UNIT}, {UNIT})"),
    Case("float[b,s,4] x", f"{MS}.Attention<num_heads=2, unidirectional=1>(x, {WEIGHTS})"),
    Case(
        "float[b,s,4] x, int32[b,s] m, float[1,2,s,s] bias",
        f'{MS}.Attention<num_heads=2, {LOWEST}>(x, {WEIGHTS}, m, "", bias)',
        values=FLAGS,
    ),
    Case(
        "float[b,s,4] x, int32[b] m",
        f"{MS}.Attention<num_heads=2, qkv_hidden_sizes=[2,2,8], {LOWEST}>(x, {WEIGHTS}, m)",
        values={"m": lengths("s")},
    ),
    Case(
        "float[2,s,4] x, int32[2,t] m, float[2,2,2,p,2] past",
        f"y, new = {MS}.Attention<num_heads=2, unidirectional=1, {LOWEST}>(x, {WEIGHTS}, m, past)",
        values=FLAGS,
    ),
    Case(
        "uint8[b,s,4] x, int32[b] m",
        f"{MS}.QAttention<num_heads=2>(x, {QUANTIZED}, m, uint8{{3}}, int8{{0}})",
        values={"m": lengths("s", 1)},
        empty=False,
    ),
    Case("uint8[b,3,4] x", f"{MS}.QAttention<num_heads=2>(x, {QUANTIZED})", empty=False),
    Case(QKV, f"{MS}.MultiHeadAttention<num_heads=2>(q, k, v, float[14])"),
    Case(
        f"{QKV}, int32[b,s,t] m",
        f'{MS}.MultiHeadAttention<num_heads=2, {LOWEST}>(q, k, v, "", m)',
        values=FLAGS,
    ),
    Case("float[b,s,4] q, float[b,2,t,2] k", f"{MS}.MultiHeadAttention<num_heads=2>(q, k, k)"),
    Case(
        "float[2,s,4] q, float[2,2,p,2] past, float[2,1,s,t] bias",
        f"""y, nk, nv = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1, scale=0.3>(
            q, q, q, float[12], "", bias, past, past)""",
    ),
    Case(
        "float[b,s,8] x, int64[b,s] i",
        f"{MS}.RotaryEmbedding(x, i, float[9,2], float[9,2])",
        values={"i": (0, 8)},
    ),
    Case(
        "float[b,2,s,4] x, int64[1] i",
        f"{MS}.RotaryEmbedding<interleaved=1>(x, i, float[9,2], float[9,2])",
        values={"i": (0, 1)},
    ),
    Case(
        "float[b,s,32] q, float[b,s,16] k, int32[b,s] m",
        f"""n = ReduceSum(m, [1]); l = Sub(n, int32{{1}}); lasts = Reshape(l, [-1]);
        shape = Shape(m); size = Gather(shape, 1); total = Cast<to=6>(size);
        y, nk, nv = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
            q, k, k, "", "", lasts, total, float[9,8], float[9,8])""",
        values={"m": (1, 1)},
        empty=False,
    ),
]
