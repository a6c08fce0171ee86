import numpy as np

from tests.rules.cases import Case, index_into

MS = "com.microsoft"


def _invertible(rng, shape, sizes):
    return rng.uniform(-1, 1, shape) + 4 * np.eye(shape[-1])


CASES = [
    Case("float[n,k] a, float[m,k] b", f'{MS}.CDist<metric="sqeuclidean">(a, b)'),
    Case("float[n,3,3] x", f"{MS}.Inverse(x)", values={"x": _invertible}),
    Case(
        "float[b,2,3,4] x, float[n,4] boxes, int32[n] i",
        f"{MS}.CropAndResize(x, boxes, i, int32[2]{{3,2}})",
        values={"boxes": (-0.25, 1.25), "i": index_into("b", negative=False)},
    ),
    Case("float[b,s,4] x, float[b,s,4] z, float[b,s,1] g", f"{MS}.GatedAdd(x, z, g)"),
    Case("float[b,s,4] x, float[b,s,4] g", f"{MS}.GatedRMSNorm(x, float[2], g)"),
    Case("float[b,s,4] x", f"{MS}.ScaledSiLU(x, 0.5)"),
    Case(
        "float[b,s,2] x, float[b,s,2] r",
        f"decay, rate = {MS}.LinearAttentionGate(x, float[2], float[2], r)",
    ),
    Case(
        """float[b,s,4] q, float[b,s,2] k, float[b,s,3] v, float[b,1,2,3] past,
           float[b,s,1] decay, float[b,s,1] rate""",
        f"""y, state = {MS}.LinearAttention<q_num_heads=2, kv_num_heads=1>(
            q, k, v, past, decay, rate)""",
        values={"k": (-0.5, 0.5), "decay": (-1, 0), "rate": (0, 1)},
    ),
    Case(
        "float[b,2,s] x, float[b,2,2] past",
        f"y, state = {MS}.CausalConvWithState(x, float[2,1,3], float[2], past)",
    ),
    Case(
        "float[n,8] x, float[n,3] scores",
        f"{MS}.MoE<k=2>(x, scores, float[3,16,8], float[3,16], float[3,8,16])",
    ),
    Case(
        "float[n,8] x, float[n,3] scores",
        f"""{MS}.QMoE<k=2, activation_type="swiglu", swiglu_fusion=1, expert_weight_bits=8>(
            x, scores, uint8[3,16,8], float[3,16], "", uint8[3,8,8], float[3,8])""",
        values={"x": (-0.01, 0.01)},
    ),
    Case(
        "float[b,1,8] q, float[b,2,t,4] k, float[b,2,t,4] v, int32[b,t] m",
        f"{MS}.DecoderMaskedMultiHeadAttention<num_heads=2>(q, k, v, m)",
        values={"m": (0, 1)},
    ),
    Case(
        "float[b,2,s,8] x, int64[3,b,s] p",
        f"{MS}.MRotaryEmbedding<mrope_section=[2,1,1]>(x, p, float[20,4], float[20,4])",
        values={"p": (0, 19)},
    ),
]
