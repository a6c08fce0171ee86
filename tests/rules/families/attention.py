import numpy as np

from dynshape._runtime import VERSION
from tests.rules.cases import Case, index_into, lengths
from tests.rules.generated.catalogue import generates


def count(g):
    """Mostly a dim. A number is never 0."""
    return g.dim() if g.chance(0.7) else g.integer(1, 3)


def by_head(g, batch, heads, length, width, flat):
    return g.tensor([batch, length, heads * width] if flat else [batch, heads, length, width])


def harsh_mask(g, shape):
    """Weak, finite and infinite masks, with rows that are masked all along."""
    choices = [0, -1, np.finfo(g.dtype).min, -np.inf]
    return g.tensor(shape, values=lambda rng, shape, at: rng.choice(choices, shape))


@generates("Attention")
def attention(g):
    batch, queries, flat = count(g), count(g), g.chance(0.3)
    varying = not flat and g.chance(0.1)
    groups, width = (g.size() if varying else g.integer(1, 2) for _ in range(2))
    heads, new = groups * g.integer(1, 2), g.choice(queries, count(g))
    q = by_head(g, batch, heads, queries, width, flat)
    k, v = (by_head(g, batch, groups, new, n, flat) for n in (width, g.choice(width, 3)))
    pasts, lengths, keys = [None, None], None, new
    if g.chance(0.3):
        keys += (past := g.size())
        pasts = [
            g.tensor([batch, groups, past, x.shape[-1] // (groups if flat else 1)]) for x in (k, v)
        ]
    elif g.version >= 24 and g.chance(0.35):
        lengths = g.tensor([batch], np.int64, within=(0, keys))
    shape = [*g.broadcasting([batch, heads]), queries, keys]
    if g.version >= 25:
        shape[-2:] = g.choice(queries, 1), g.choice(keys, keys, count(g))
    kind = g.choice(None, None, bool, bool, "harsh", g.dtype)
    mask = kind and (harsh_mask(g, shape) if kind == "harsh" else g.tensor(shape, kind))
    causal, cached = g.integer(0, 1), "t" if pasts[0] else ""
    g.node(
        *(q, k, v, mask, *pasts, lengths),
        q_num_heads=heads if flat else None,
        kv_num_heads=groups if flat else None,
        is_causal=causal,
        softcap=g.maybe(1.5, 0.25),
        softmax_precision=g.maybe(1, 0.1),
        qk_matmul_output_mode=g.maybe(g.integer(0, 3)),
        left_window_size=g.maybe(g.integer(0, 2), 0.3),
        right_window_size=g.maybe(g.integer(0, 2 - 2 * causal), 0.3),
        outputs=["t", cached, cached, "t"] if g.chance(0.3) else 3 if cached else 1,
    )


def rotary_input(g):
    """An input, its heads if it has no axis for them, and how many of their features turn."""
    heads, width, flat = g.integer(1, 2), g.choice(2, 4), g.chance()
    x = by_head(g, count(g), heads, count(g), width, flat)
    return x, heads if flat else None, g.maybe(2, 0.3), width


@generates("RotaryEmbedding")
def rotary(g):
    x, heads, turning, width = rotary_input(g)
    if turning and x.rank == 4 and g.chance(0.3):
        x = g.tensor([*x.shape[:3], 2 + 2 * g.dim()])
    tokens, rows = [x.shape[0], x.shape[-2]], g.choice(20, g.dim() + 8)
    positions = g.tensor(tokens, np.int64, within=(0, rows - 1)) if g.chance() else None
    cos, sin = (
        g.weights([*([rows] if positions else tokens), (turning or width) // 2]) for _ in "cs"
    )
    g.node(x, cos, sin, positions, num_heads=heads, rotary_embedding_dim=turning)


SELF = "float[b,2,s,4] q, float[b,2,s,4] k, float[b,2,s,2] v"
CROSS = "float[2,2,s,4] q, float[2,1,t,4] k, float[2,1,t,2] v"
CACHED = "float[1,s,8] q, float[1,s,4] k, float[1,s,4] v, float[1,1,p,4] pk, float[1,1,p,4] pv"
HEADS = "q_num_heads=2, kv_num_heads=1"


def harsh(rng, shape, sizes):
    """Weak, finite and infinite masks, with rows that are masked all along."""
    return rng.choice([0, -1e4, np.finfo(np.float32).min, -np.inf], shape, p=[0.2, 0.1, 0.4, 0.3])


def attending(inputs, nodes, opset=24, **rest):
    return Case(inputs, nodes, opset, **rest)


CASES = [
    attending(SELF, "Attention(q, k, v)", 23),
    attending(SELF, "Attention<is_causal=1, scale=0.3>(q, k, v)"),
    attending(SELF.replace("float", "float16"), "Attention<is_causal=1>(q, k, v)"),
    attending(f"{SELF}, bool[b,1,s,s] m", "Attention<is_causal=1>(q, k, v, m)"),
    attending(CROSS, "Attention<is_causal=1>(q, k, v)"),
    attending(f"{CROSS}, bool[2,1,s,t] m", "Attention(q, k, v, m)"),
    attending(f"{CROSS}, float[s,t] m", "Attention<is_causal=1>(q, k, v, m)", values={"m": harsh}),
    attending(CROSS, "Attention<softcap=1.5>(q, k, v)"),
    attending(CROSS, "Attention<softcap=1.5, is_causal=1>(q, k, v)", static=VERSION >= (1, 32)),
    attending(CROSS, "Attention<left_window_size=1, right_window_size=2>(q, k, v)", 25),
    attending(
        f"{CROSS}, int64[2] n", 'Attention(q, k, v, "", "", "", n)', values={"n": lengths("t")}
    ),
    attending("float[1,h,3,w] q, float[1,h,s,w] k", "Attention(q, k, k)"),
    attending("float[1,h,3,2] q, float[1,2,s,2] k", "Attention(q, k, k)"),
    attending("float[b,3,8] q, float[b,5,4] k", f"Attention<{HEADS}, is_causal=1>(q, k, k)"),
    attending(CACHED, f'y, nk, nv = Attention<{HEADS}, is_causal=1>(q, k, v, "", pk, pv)'),
    attending(
        f"{CACHED}, bool[s,t] m", f"y, nk, nv = Attention<{HEADS}, is_causal=1>(q, k, v, m, pk, pv)"
    ),
    attending(
        CACHED,
        f'y, nk, nv = Attention<{HEADS}, is_causal=1, left_window_size=2>(q, k, v, "", pk, pv)',
        25,
    ),
    *(
        attending(
            f"{CROSS}, bool[s,t] m",
            f'y, "", "", w = Attention<is_causal=1, qk_matmul_output_mode={mode}>(q, k, v, m)',
        )
        for mode in (0, 2, 3)
    ),
    attending(
        "float[b,2,s,4] x, int64[b,s] i",
        "RotaryEmbedding(x, float[9,2], float[9,2], i)",
        values={"i": (0, 8)},
    ),
    attending(
        "float[2,2,8] x, float[n,2] t, int64[2,2] i",
        "RotaryEmbedding<num_heads=2>(x, t, t, i)",
        values={"i": index_into("n", negative=False)},
    ),
    attending(
        "float[b,s,8] x, float[b,s,1] t",
        "RotaryEmbedding<num_heads=2, rotary_embedding_dim=2, interleaved=1>(x, t, t)",
    ),
    attending(
        "float[1,2,s,w] x, float[1,s,1] t", "RotaryEmbedding<rotary_embedding_dim=2>(x, t, t)"
    ),
]
