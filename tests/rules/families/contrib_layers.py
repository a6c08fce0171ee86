"""onnxruntime's own operators on floats, but for attention."""

import numpy as np

from dynshape._compile.ir.registry import MICROSOFT
from tests.rules.cases import Case, index_into
from tests.rules.families.attention import count
from tests.rules.families.window import convolution
from tests.rules.generated.catalogue import generates, schema


def defaults(g):
    """Every attribute left out, for operators whose attributes must agree with their inputs."""
    return dict.fromkeys(schema(MICROSOFT, g.op, 1).attributes)


@generates("SimplifiedLayerNormalization")
def root_mean_square(g):
    x = g.tensor(rank=(1, 4))
    axis = g.axis(x)
    g.node(x, g.weights(x.shape[axis:]), axis=axis, stash_type=g.maybe(1), outputs=g.integer(1, 2))


@generates("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_norm(g):
    x = g.tensor([*[None] * g.integer(1, 2), g.choice(3, 4, g.dim())])
    skip = g.tensor(g.choice(x.shape, x.shape, x.shape[-2:], [1, *x.shape[1:]]))
    extras = [g.weights(x.shape[-1:]) if g.chance() else None for _ in "bb"]
    extras = extras[: 1 if "Simplified" in g.op else 2]
    outputs = g.choice(1, ["t", "", "", "t"], ["t", "", "", "t"], ["t", "_", "_", "t"])
    g.node(x, skip, g.weights(x.shape[-1:]), *extras, outputs=outputs)


def tokens(g):
    """Words, segments and a mask."""
    shape = [count(g), count(g)]
    flags = (g.tensor(shape, np.int32, within=(0, 1)) if g.chance() else None for _ in "sm")
    return g.tensor(shape, np.int32, within=(0, 4)), *flags


@generates("EmbedLayerNormalization", domain=MICROSOFT)
def embed_norm(g):
    (words, segments, mask), rows, positions = tokens(g), g.choice(20, 6), None
    if g.chance(0.3):
        shape = [g.choice(1, words.shape[0]), words.shape[1]]
        positions = g.tensor(shape, np.int32, within=(0, rows - 1))
    tables = [g.weights([n, 4], "f") for n in (5, rows)] + [segments and g.weights([2, 4], "f")]
    scales = [g.weights([4], "f") for _ in "gb"]
    g.node(words, segments, *tables, *scales, mask, positions, outputs=g.integer(2, 3))


@generates("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_norm(g):
    (words, segments, mask), kind = tokens(g), g.choice(np.uint8, np.int8)
    used = [True, True, segments, True, True]
    shapes = zip(used, [[5, 4], [g.choice(20, 6), 4], [2, 4], [4], [4]], strict=True)
    g.node(
        *(words, segments, *(each and g.weights(shape, kind) for each, shape in shapes), mask),
        *(each and g.constant(0.25) for each in used),
        *(each and g.constant(3, kind) for each in used),
    )


@generates("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(g):
    batch, inner, flags, factors = [g.size() for _ in range(g.integer(0, 2))], g.size(), {}, []
    may_turn_batch = g.op == "FusedMatMul" and batch and g.chance()
    for side, matrix in (("A", [g.size(), inner]), ("B", [inner, g.size()])):
        turned, first = g.integer(0, 1), g.integer(0, 1) if may_turn_batch else 0
        rows, columns = matrix[:: -1 if turned else 1]
        own = batch if may_turn_batch or side == "A" else g.broadcasting(batch)
        factors.append(g.tensor([rows, *own, columns] if first else [*own, rows, columns]))
        flags |= {f"trans{side}": turned, f"transBatch{side}": first}
    g.node(*factors, **flags)


@generates("FusedGemm", domain=MICROSOFT)
def fused_gemm(g):
    a, turn_a, turn_b, width = g.tensor([None, None]), g.integer(0, 1), g.integer(0, 1), g.size()
    b = g.weights([a.shape[1 - turn_a], width][:: -1 if turn_b else 1])
    c = g.weights(g.broadcasting([a.shape[turn_a], width])) if g.chance() else None
    form = {"activation": g.choice("Relu", "Sigmoid", "Softplus"), "alpha": g.maybe(0.5)}
    g.node(a, b, c, **defaults(g) | form | {"transA": turn_a, "transB": turn_b})


@generates("FusedConv", domain=MICROSOFT)
def fused_conv(g):
    x, w, form = convolution(g)
    added = None
    if g.chance(0.3):
        form |= {"auto_pad": "SAME_UPPER", "pads": None, "strides": None, "dilations": None}
        added = g.tensor([x.shape[0], w.shape[0], *x.shape[2:]])
    activation, parameters = g.choice(("Relu", None), ("Sigmoid", None), ("Clip", [0.5, 2.0]))
    bias = g.weights(w.shape[:1]) if g.chance() else None
    g.node(x, w, bias, added, activation=activation, activation_params=parameters, **form)


@generates("CDist", domain=MICROSOFT)
def distances(g):
    a = g.tensor([None, None])
    g.node(a, g.tensor([None, a.shape[1]]), metric=g.choice("sqeuclidean", "euclidean"))


@generates("Inverse", domain=MICROSOFT)
def inverse(g):
    def regular(rng, shape, at):
        return rng.uniform(-1, 1, shape) + 16 * np.eye(shape[-1])

    size = g.choice(2, 3, g.dim())
    g.node(g.tensor([*[None] * g.integer(0, 2), size, size], values=regular))


@generates("CropAndResize", domain=MICROSOFT)
def crops(g):
    x, boxes = g.tensor([count(g), None, g.choice(3, 3, g.dim()), 4]), g.size()
    g.node(
        *(x, g.tensor([boxes, 4], within=(-0.25, 1.25))),
        g.tensor([boxes], np.int32, within=(0, x.shape[0] - 1)),
        g.constant([g.integer(1, 3), 2], np.int32),
        mode=g.choice(None, "nearest"),
    )


@generates("UnfoldTensor", domain=MICROSOFT)
def unfold(g):
    x = g.tensor(rank=(1, 3))
    g.node(x, dim=g.axis(x), size=g.integer(1, 3), step=g.choice(None, 2, 3))


@generates("MoE", "QMoE", domain=MICROSOFT)
def mixture_of_experts(g):
    leading = [count(g) for _ in range(g.integer(1, 2))]
    x = g.tensor([*leading, 8])
    scores = g.tensor([np.prod(np.array(leading, object)), 3])
    form = {"k": g.integer(1, 2), "normalize_routing_weights": g.integer(0, 1)}
    biases = [g.maybe(g.weights([3, n])) for n in (16, 8)]
    if g.op == "MoE":
        form["activation_type"] = g.choice("relu", "gelu", "silu")
        weights = [g.weights([3, 16, 8]), biases[0], g.weights([3, 8, 16]), biases[1]]
    else:
        form |= {"activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": 8}
        weights = [
            each
            for rows, bias in zip((16, 8), biases, strict=True)
            for each in (
                g.weights([3, rows, 8], np.uint8, within=(120, 136)),
                g.weights([3, rows], within=(0.125, 0.25)),
                bias,
            )
        ]
        weights += [*[None] * 6, g.tensor(scores.shape, within=(0.125, 1))] if g.chance(0.3) else []
    g.node(x, scores, *weights, **defaults(g) | form)


@generates("GatedAdd", "GatedRMSNorm", "LinearAttentionGate", "ScaledSiLU", domain=MICROSOFT)
def gate(g):
    x = g.tensor([None, None, width := g.choice(2, 4, 4, g.dim())])
    if g.op == "GatedAdd":
        weights = g.maybe(g.weights([3, 1]), 0.2)
        g.node(x, g.tensor(x.shape), g.tensor([*x.shape[:2], 3 if weights else 1]), weights)
    elif g.op == "GatedRMSNorm":
        scale = g.weights([g.choice(2, width)])
        g.node(x, scale, g.tensor(x.shape), activation=g.choice(None, "sigmoid"))
    elif g.op == "ScaledSiLU":
        g.node(x, g.maybe(g.weights([])))
    else:
        rates = g.tensor(x.shape) if g.chance() else None
        g.node(x, *(g.weights([width], "f") for _ in "bs"), rates, outputs=2 if rates else 1)


@generates("LinearAttention", domain=MICROSOFT)
def linear_attention(g):
    batch, steps, groups = count(g), count(g), g.integer(1, 2)
    heads, rule = (
        g.choice(groups, 2 * groups, 1),
        g.choice("linear", "gated", "delta", "gated_delta"),
    )
    q, k = (g.tensor([batch, steps, 2 * n], within=(-0.5, 0.5)) for n in (heads, groups))
    decay, rate = None, None
    if "gated" in rule:
        decay = g.tensor([batch, steps, groups * g.integer(1, 2)], within=(-1, 0))
    if "delta" in rule:
        rate = g.tensor([batch, steps, g.choice(1, groups)], within=(0, 1))
    window = g.maybe(2, 0.1)
    state = g.tensor([batch, groups, 2, 3]) if not window and g.chance() else None
    g.node(
        *(q, k, g.tensor([batch, steps, 3 * groups]), state, decay, rate),
        q_num_heads=heads,
        kv_num_heads=groups,
        update_rule=rule,
        chunk_size=g.maybe(4),
        state_window=window,
    )


@generates("CausalConvWithState", domain=MICROSOFT)
def causal_conv(g):
    x, taps, dilation = g.tensor([count(g), 2, count(g)]), g.integer(1, 4), g.choice(1, 1, 2)
    state = g.tensor([x.shape[0], 2, (taps - 1) * dilation]) if g.chance() else None
    form = {"activation": g.choice(None, "silu"), "dilation": dilation if dilation > 1 else None}
    weights = g.weights([2, 1, taps]), g.maybe(g.weights([2]))
    g.node(x, *weights, state, outputs=2, **defaults(g) | form)


MS = "com.microsoft"


def _invertible(rng, shape, sizes):
    return rng.uniform(-1, 1, shape) + 4 * np.eye(shape[-1])


CASES = [
    Case("float[n,k] a, float[m,k] b", f'{MS}.CDist<metric="sqeuclidean">(a, b)'),
    Case("float[b,n] x", f"{MS}.UnfoldTensor<size=3, step=2>(x)"),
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
        "float[b,k,n] a, float[b,m,k] z", f"{MS}.FusedMatMul<transA=1, transB=1, alpha=0.5>(a, z)"
    ),
    Case("float[n,b,k] a, float[k,b,2] z", f"{MS}.FusedMatMul<transBatchA=1, transBatchB=1>(a, z)"),
    Case("float[n,m,2] a", f"f = Flatten<axis=2>(a); y = {MS}.TransposeMatMul<transA=1>(f, f)"),
    Case("float[n,k] a, float[m,k] z", f'{MS}.FusedGemm<transB=1, activation="Relu">(a, z)'),
    Case(
        "float[b,2,h,w] x",
        f'{MS}.FusedConv<pads=[1,1,1,1], activation="Relu">(x, float[2,2,3,3], float[2], x)',
    ),
]
