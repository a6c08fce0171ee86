"""onnxruntime's own quantised operators."""

import numpy as np

from dynshape._compile.ir.registry import MICROSOFT
from tests.rules.cases import Case
from tests.rules.families.attention import count
from tests.rules.families.contraction import factors
from tests.rules.families.quantization import scale, zero
from tests.rules.families.window import image, window
from tests.rules.generated.catalogue import generates


def unit(g, dtype=None):
    """A scale and a zero point."""
    return scale(g), zero(g, dtype or g.dtype)


def packed(g, *shape):
    return g.weights(shape, np.uint8, within=(0, 255))


@generates("MatMulNBits", domain=MICROSOFT)
def packed_matmul(g):
    a, bits = g.tensor([*[None] * g.integer(0, 3), 32]), g.choice(4, 8)
    g.node(
        *(a, packed(g, 3, 2, 2 * bits), g.weights([3, 2], within=(0.125, 0.25))),
        *(g.maybe(packed(g, 3, bits // 4)), None, g.maybe(g.weights([3]))),
        K=32,
        N=3,
        bits=bits,
        block_size=16,
        accuracy_level=g.choice(None, 1, 4),
        weight_prepacked=None,
    )


@generates("MatMulBnb4", domain=MICROSOFT)
def normal_float_matmul(g):
    a = g.tensor([*[None] * g.integer(0, 3), 16])
    form = {"K": 16, "N": 16, "block_size": 16, "quant_type": g.integer(0, 1)}
    g.node(a, packed(g, 128), g.weights([16]), transB=g.choice(None, 1, 1, 0), **form)


@generates("GatherBlockQuantized", domain=MICROSOFT)
def packed_gather(g):
    bits, indices = g.choice(4, 8), g.tensor(dtype=g.choice("i", "l"), rank=(0, 3), within=(-5, 4))
    g.node(
        *(packed(g, 5, 4 * bits), indices, g.weights([5, 2], g.choice("f", "e"))),
        g.maybe(packed(g, 5, bits // 4)),
        bits=bits,
        block_size=16,
        gather_axis=g.maybe(0),
        quantize_axis=g.choice(None, 1, -1),
    )


@generates("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(g):
    a, b = factors(g, ["f", g.dtype_of(1)])
    columns = g.choice((), b.shape[-1:])
    bias = g.weights(b.shape[-1:], "f") if g.chance(0.3) and b.rank > 1 else None
    g.node(a, b, scale(g, columns), zero(g, b.dtype, columns) if g.chance() else None, bias)


@generates("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_matmul(g):
    a, b = factors(g, [g.dtype, g.dtype_of(1)])
    columns = g.choice((), b.shape[-1:])
    zeros = (
        zero(g, x.dtype, shape) if g.chance() else None for x, shape in ((a, ()), (b, columns))
    )
    bias = g.weights(b.shape[-1:], "f") if g.chance(0.3) and b.rank > 1 else None
    g.node(a, b, scale(g), scale(g, columns), *zeros, bias)


@generates("QGemm", domain=MICROSOFT)
def quantized_gemm(g):
    a, turn_a, turn_b, width = g.tensor([None, None]), g.integer(0, 1), g.integer(0, 1), g.size()
    b = g.weights([a.shape[1 - turn_a], width][:: -1 if turn_b else 1], g.dtype_of(3))
    c = g.weights(g.broadcasting([a.shape[turn_a], width]), np.int32) if g.chance() else None
    result = unit(g) if g.chance() else ()
    g.node(a, *unit(g), b, *unit(g, b.dtype), c, *result, transA=turn_a, transB=turn_b)


@generates("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_lstm(g):
    x = g.tensor([count(g), g.choice(1, 2, 2, g.dim()), 3])
    direction, kind = g.choice("forward", "reverse", "bidirectional"), g.dtype_of(1)
    ways = 1 + (direction == "bidirectional")
    lengths = g.tensor(x.shape[1:2], np.int32, within=(1, x.shape[0])) if g.chance(0.3) else None
    states = (g.tensor([ways, x.shape[1], 2]) if g.chance(0.3) else None for _ in "hc")
    g.node(
        *(x, g.weights([ways, 3, 8], kind), g.weights([ways, 2, 8], kind)),
        *(g.maybe(g.weights([ways, 16])), lengths, *states, g.maybe(g.weights([ways, 6]), 0.2)),
        *[g.constant([0.125] * ways), g.constant([0] * ways, kind)] * 2,
        hidden_size=2,
        direction=direction,
        outputs=g.integer(1, 3),
        **dict.fromkeys(["activations", "activation_alpha", "activation_beta"]),
    )


@generates("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def binary(g):
    a = g.tensor()
    a, b = g.sample([a, g.tensor(g.broadcasting(a.shape))], 2)
    g.node(a, *unit(g), b, *unit(g), *unit(g))


@generates("QLinearSigmoid", "QLinearLeakyRelu", domain=MICROSOFT)
def unary(g):
    g.node(g.tensor(), *unit(g), *unit(g))


@generates("QLinearWhere", domain=MICROSOFT)
def choice(g):
    condition, kind = g.tensor(dtype=bool), g.dtype_of(1)
    a, b = (g.tensor(g.broadcasting(condition.shape), kind) for _ in "ab")
    g.node(condition, a, *unit(g, kind), b, *unit(g, kind), *unit(g, kind))


@generates("QLinearConcat", domain=MICROSOFT)
def concat(g):
    first = g.tensor(dtype=g.choice(np.uint8, np.int8), rank=(1, 3))
    axis, parts = g.axis(first), [first]
    for _ in range(g.integer(1, 2)):
        shape = list(first.shape)
        shape[axis] = g.size()
        parts.append(g.tensor(shape, first.dtype))
    inputs = [each for x in parts for each in (x, *unit(g, x.dtype))]
    g.node(*unit(g, first.dtype), *inputs, axis=axis)


@generates("QLinearSoftmax", domain=MICROSOFT)
def softmax(g):
    x = g.tensor(rank=(1, 3))
    result = g.constant(1 / 256), g.constant(0, x.dtype)
    g.node(x, *unit(g), *result, axis=g.axis(x), opset=g.choice(11, 13))


@generates("QLinearGlobalAveragePool", domain=MICROSOFT)
def mean(g):
    g.node(image(g), *unit(g), *unit(g))
    g.may_answer_refusals = True  # Such as a scale that is not finite.


@generates("QLinearAveragePool", domain=MICROSOFT)
def pool(g):
    x = g.tensor([None, None, *(g.choice(4, 5, 6, g.dim()) for _ in range(g.integer(1, 2)))])
    g.node(x, *unit(g), *unit(g), **window(g, x.rank - 2, below_kernel=True))


MS = "com.microsoft"
UNIT = "0.1, uint8{3}"  # A scale and a zero point.

CASES = [
    Case(
        "float[b,s,16] x",
        f"{MS}.MatMulNBits<K=16, N=3, bits=4, block_size=16>(x, uint8[3,1,8], float[3])",
    ),
    Case(
        "float[b,s,16] x",
        f"{MS}.MatMulBnb4<K=16, N=2, quant_type=1, block_size=16>(x, uint8[16], float[2])",
    ),
    Case("int64[b,s] i", f"{MS}.GatherBlockQuantized<block_size=16>(uint8[5,8], i, float[5,1])"),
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
]
