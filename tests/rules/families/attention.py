import numpy as np

from dynshape._runtime import VERSION
from tests.rules.cases import Case, index_into
from tests.rules.families.recurrent import lengths

SELF = "float[b,2,s,4] q, float[b,2,s,4] k, float[b,2,s,2] v"
CROSS = "float[2,2,s,4] q, float[2,1,t,4] k, float[2,1,t,2] v"
CACHED = "float[1,s,8] q, float[1,s,4] k, float[1,s,4] v, float[1,1,p,4] pk, float[1,1,p,4] pv"
HEADS = "q_num_heads=2, kv_num_heads=1"


def harsh(rng, shape, sizes):
    """Weak, finite and infinite masks, with rows that are masked all along."""
    return rng.choice([0, -1e4, np.finfo(np.float32).min, -np.inf], shape, p=[0.2, 0.1, 0.4, 0.3])


def attention(inputs, nodes, opset=24, **rest):
    return Case(inputs, nodes, opset, **rest)


CASES = [
    attention(SELF, "Attention(q, k, v)", 23),
    attention(SELF, "Attention<is_causal=1, scale=0.3>(q, k, v)"),
    attention(SELF.replace("float", "float16"), "Attention<is_causal=1>(q, k, v)"),
    attention(f"{SELF}, bool[b,1,s,s] m", "Attention<is_causal=1>(q, k, v, m)"),
    attention(CROSS, "Attention<is_causal=1>(q, k, v)"),
    attention(f"{CROSS}, bool[2,1,s,t] m", "Attention(q, k, v, m)"),
    attention(f"{CROSS}, float[s,t] m", "Attention<is_causal=1>(q, k, v, m)", values={"m": harsh}),
    attention(CROSS, "Attention<softcap=1.5>(q, k, v)"),
    attention(CROSS, "Attention<softcap=1.5, is_causal=1>(q, k, v)", static=VERSION >= (1, 32)),
    attention(CROSS, "Attention<left_window_size=1, right_window_size=2>(q, k, v)", 25),
    attention(
        f"{CROSS}, int64[2] n", 'Attention(q, k, v, "", "", "", n)', values={"n": lengths("t")}
    ),
    attention("float[1,h,3,w] q, float[1,h,s,w] k", "Attention(q, k, k)"),
    attention("float[1,h,3,2] q, float[1,2,s,2] k", "Attention(q, k, k)"),
    attention("float[b,3,8] q, float[b,5,4] k", f"Attention<{HEADS}, is_causal=1>(q, k, k)"),
    attention(CACHED, f'y, nk, nv = Attention<{HEADS}, is_causal=1>(q, k, v, "", pk, pv)'),
    attention(
        f"{CACHED}, bool[s,t] m", f"y, nk, nv = Attention<{HEADS}, is_causal=1>(q, k, v, m, pk, pv)"
    ),
    attention(
        CACHED,
        f'y, nk, nv = Attention<{HEADS}, is_causal=1, left_window_size=2>(q, k, v, "", pk, pv)',
        25,
    ),
    *(
        attention(
            f"{CROSS}, bool[s,t] m",
            f'y, "", "", w = Attention<is_causal=1, qk_matmul_output_mode={mode}>(q, k, v, m)',
        )
        for mode in (0, 2, 3)
    ),
    attention(
        "float[b,2,s,4] x, int64[b,s] i",
        "RotaryEmbedding(x, float[9,2], float[9,2], i)",
        values={"i": (0, 8)},
    ),
    attention(
        "float[2,2,8] x, float[n,2] t, int64[2,2] i",
        "RotaryEmbedding<num_heads=2>(x, t, t, i)",
        values={"i": index_into("n", negative=False)},
    ),
    attention(
        "float[b,s,8] x, float[b,s,1] t",
        "RotaryEmbedding<num_heads=2, rotary_embedding_dim=2, interleaved=1>(x, t, t)",
    ),
    attention(
        "float[1,2,s,w] x, float[1,s,1] t", "RotaryEmbedding<rotary_embedding_dim=2>(x, t, t)"
    ),
]
