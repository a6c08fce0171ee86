import numpy as np

from dynshape._compile.ir.registry import MICROSOFT
from tests.rules.cases import Case, lengths
from tests.rules.families.attention import by_head, count, harsh_mask, rotary_input
from tests.rules.generated.catalogue import generates, schema

LOWEST = float(np.finfo(np.float32).min)
_RARE = ("both ways", "sliding", "quantized")


def key_mask(g, batch, queries, keys, has_starts):
    """Flags for each key or for each query and key, or the ends of the rows and what follows."""
    if g.chance(0.3):
        return None
    if g.chance(0.6):
        shape = g.choice([batch, keys], [batch, queries, keys], [batch, 1 if has_starts else keys])
        return g.tensor(shape, np.int32, within=(0, 1))
    size = g.choice(batch, batch, 3 * batch + 2, batch * (1 + has_starts))
    return g.tensor([size], np.int32, within=(0, keys + 1))


def bias_for(g, batch, heads, queries, keys):
    shape = [g.choice(batch, 1), g.choice(heads, 1), queries, keys]
    return g.tensor(shape) if g.chance(0.3) else None


def filter_value(g):
    """Scores vanish in the last two. The default would round them, in an order of its own."""
    return g.choice(-2.0, -200.0, LOWEST, -np.inf)


@generates("Attention", "QAttention", domain=MICROSOFT)
def projected_attention(g):
    batch, length, heads, inner = count(g), count(g), g.integer(1, 2), g.integer(2, 3)
    x, quantized = g.tensor([batch, length, inner]), g.op == "QAttention"
    widths = None if quantized or g.chance(0.7) else [2 * heads, 2 * heads, 3 * heads]
    size, keys, past = sum(widths or [2 * heads] * 3), length, None
    if not widths and g.chance(0.3):
        past = g.tensor([2, batch, heads, g.size(), 2], "f")
        keys += past.shape[3]
    mask, offsets = key_mask(g, batch, length, keys, True), g.weights([size], "f")
    if quantized:
        weights = g.weights([inner, size], kind := g.dtype_of(1))
        scales = g.constant(0.25), g.constant(g.choice(0.125, [0.125] * size))
        zeros = g.maybe(g.weights([], g.dtype)), g.maybe(g.weights([], kind))
        inputs = [x, weights, offsets, *scales, mask, *zeros, past]
    else:
        bias = None if past else bias_for(g, batch, heads, length, keys)
        inputs = [x, g.weights([inner, size]), offsets, mask, past, bias]
    g.node(
        *inputs,
        num_heads=heads,
        qkv_hidden_sizes=widths,
        mask_filter_value=filter_value(g),
        outputs=2 if past or (not widths and g.chance(0.2)) else 1,
        **dict.fromkeys(["do_rotary", "rotary_embedding_dim", "past_present_share_buffer"]),
    )


@generates("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(g):
    batch, queries, heads, flat = count(g), count(g), g.integer(1, 2), g.chance(0.8)
    q, new, width = (
        by_head(g, batch, heads, queries, 2, True),
        g.choice(queries, count(g)),
        g.integer(2, 3),
    )
    k, v = (by_head(g, batch, heads, new, n, flat) for n in (2, width))
    pasts, keys = [None, None], new
    if flat and width == 2 and g.chance():
        keys += (past := g.size())
        pasts = [g.tensor([batch, heads, past, 2]) for _ in "kv"]
    cached = "t" if pasts[0] or (flat and g.chance(0.2)) else ""
    *_, scores = g.node(
        *(q, k, v, g.maybe(g.weights([heads * (4 + width)]))),
        key_mask(g, batch, queries, keys, False),
        bias_for(g, batch, heads, queries, keys),
        *pasts,
        num_heads=heads,
        mask_filter_value=filter_value(g),
        outputs=["t", cached, cached, "t"] if g.chance(0.2) else 3 if cached else 1,
    )
    g.declare(scores)


@generates("RotaryEmbedding", domain=MICROSOFT)
def rotary(g):
    x, heads, turning, width = rotary_input(g)
    rows = g.choice(24, g.dim() + 24)
    shape = g.choice([x.shape[0], x.shape[-2]], [1])
    positions = g.tensor(shape, np.int64, within=(0, rows - 1 if len(shape) == 2 else 4))
    cos, sin = (g.weights([rows, (turning or width) // 2]) for _ in "cs")
    g.node(
        *(x, positions, cos, sin),
        num_heads=(heads or x.shape[1]) if turning else None,
        rotary_embedding_dim=turning,
        is_packed_batching=None,
    )


def cache_form(g):
    """The new tokens, the length of the cache that is fed, and the total length."""
    length = g.choice(1, g.dim(), g.dim())
    form = g.choice("growing", "growing", "prompt", "buffer", "fixed")
    if form == "prompt":
        return length, g.choice(None, 0, 24), length
    earlier = g.dim()
    spare = {"growing": -length, "buffer": g.dim(), "fixed": 24 - length - earlier}[form]
    return length, earlier + length + spare, earlier + length


def last_positions(g, batch, length, total, is_current):
    """Rows of one length, or ragged ones. Old kernels read stray memory past a prompt's end."""
    if g.chance(0.3):
        return g.add("Expand", g.constant([total - 1], np.int32), [batch])

    def draw(rng, shape, at):
        is_prompt = is_current and at(total) == at(length)
        return rng.integers(0 if is_prompt else max(at(length), 1) - 1, max(at(total), 1), shape)

    return g.tensor([batch], np.int32, values=draw)


@generates("GroupQueryAttention", domain=MICROSOFT)
def grouped_attention(g):
    known = schema(MICROSOFT, g.op, 1).attributes
    is_current = "sliding_window_cache" in known
    (length, past, total), groups = cache_form(g), g.integer(1, 2)
    batch, heads, width = (
        g.choice(1, 1, 2, g.dim(), g.dim()),
        groups * g.integer(1, 2),
        g.choice(16, 32),
    )
    counts = g.choice([heads, groups, groups], [heads + 2 * groups])
    qkv = [*(by_head(g, batch, n, length, width, True) for n in counts), None, None][:3]
    window, rare = (
        g.maybe(g.integer(0, 3), 0.3),
        g.choice(*[None] * 8, *_RARE) if is_current else None,
    )
    form = dict.fromkeys(known) | {"num_heads": heads, "kv_num_heads": groups}
    cache_type, scales, norms = g.dtype, [None, None], [None, None]
    if rare == "both ways":
        form["causal"], window = 0, None
    elif rare == "sliding":
        form["sliding_window_cache"], window, past = 1, g.integer(1, 3), g.integer(3, 5)
    elif rare == "quantized" and past is not None:
        form |= {
            "k_quant_type": "PER_TENSOR",
            "v_quant_type": "PER_TENSOR",
            "kv_cache_bit_width": 8,
        }
        cache_type, scales = np.int8, [g.constant([0.125]) for _ in "kv"]
    pasts = [
        None if past is None else g.tensor([batch, groups, past, width], cache_type) for _ in "kv"
    ]
    tables, positions = [None, None], None
    if g.chance():
        form |= {"do_rotary": 1, "rotary_interleaved": g.integer(0, 1)}
        shape = [g.choice(24, 8), 8]
        tables = [g.weights(shape, within=(-1, 1)) for _ in "cs"]
        if g.chance(0.3):
            positions = g.tensor([batch, length], np.int64, within=(0, shape[0] - length))
    bias = bias_for(g, batch, heads, length, total)
    if bias and is_current and g.chance(0.3):
        bias = harsh_mask(g, bias.shape)
    form |= {
        "local_window_size": window,
        "scale": g.maybe(0.125),
        "softcap": g.maybe(1.5, 0.2),
        "smooth_softmax": g.maybe(1, 0.15),
        "qk_output": g.maybe(g.integer(1, 2), 0.1),
    }
    _, cache, *_ = g.node(
        *(*qkv, *pasts, last_positions(g, batch, length, total, is_current and rare != "sliding")),
        g.constant(total, np.int32),
        *(*tables, positions, bias, g.maybe(g.weights([heads]), 0.2), *scales, *norms),
        outputs=["t", *["_" if rare == "sliding" else "t"] * 2, *["t"] * bool(form["qk_output"])],
        **form,
    )
    if rare == "sliding":  # The kernel leaves the rest of such a cache unspecified.
        g.add("Slice", cache, [0], [1], [2])
    g.may_answer_refusals = True  # Such as several tokens on a cache, for each of several rows.


@generates("DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def decoder_attention(g):
    batch, heads, keys, is_cross = count(g), g.integer(1, 2), count(g), g.chance()
    q, buffers = g.tensor([batch, 1, heads * 4]), [None] * 3
    if is_cross:
        k, v = (g.tensor([batch, heads, keys, 4]) for _ in "kv")
    else:
        k, v, keys = g.tensor(q.shape), g.tensor(q.shape), g.integer(1, 4)
        buffers = [g.tensor([batch, heads, 4, 4]) for _ in "kv"]
        buffers.append(g.constant([keys - 1], np.int32))
    mask = g.tensor([batch, keys], np.int32, within=(0, 1)) if g.chance() else None
    g.node(
        *(
            q,
            k,
            v,
            mask,
            None if is_cross else bias_for(g, batch, heads, 1, keys),
            *buffers,
            None,
            None,
        ),
        g.maybe(g.weights([heads * 12]), 0.3),
        num_heads=heads,
        past_present_share_buffer=int(not is_cross),
        mask_filter_value=filter_value(g),
        output_qk=None,
        outputs=1 if is_cross else ["t", "_", "_"],
    )


@generates("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary(g):
    x = by_head(g, count(g), 2, count(g), 8, g.chance())
    positions = g.tensor([3, x.shape[0], x.shape[-2]], np.int64, within=(0, 19))
    g.node(
        *(x, positions, g.weights([20, 4]), g.weights([20, 4])),
        mrope_section=[2, 1, 1],
        num_heads=2,
        rotary_embedding_dim=None,
        is_packed_batching=None,
    )


MS = "com.microsoft"
FLAGS = {"m": (0, 1)}
WEIGHTS = "float[4,12], float[12]"
QUANTIZED = "int8[4,12], float[12], 0.1, 0.2"
FILTER = "mask_filter_value=-3.4028234663852886e38"
QKV = "float[b,s,4] q, float[b,t,4] k, float[b,t,6] v"

CASES = [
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
    Case("float[b,s,4] x", f"{MS}.Attention<num_heads=2, unidirectional=1>(x, {WEIGHTS})"),
    Case(
        "float[b,s,4] x, int32[b,s] m, float[1,2,s,s] bias",
        f'{MS}.Attention<num_heads=2, {FILTER}>(x, {WEIGHTS}, m, "", bias)',
        values=FLAGS,
    ),
    Case(
        "float[b,s,4] x, int32[b] m",
        f"{MS}.Attention<num_heads=2, qkv_hidden_sizes=[2,2,8], {FILTER}>(x, {WEIGHTS}, m)",
        values={"m": lengths("s")},
    ),
    Case(
        "float[2,s,4] x, int32[2,t] m, float[2,2,2,p,2] past",
        f"y, new = {MS}.Attention<num_heads=2, unidirectional=1, {FILTER}>(x, {WEIGHTS}, m, past)",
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
        f'{MS}.MultiHeadAttention<num_heads=2, {FILTER}>(q, k, v, "", m)',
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
