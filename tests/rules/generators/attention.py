import numpy as np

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
