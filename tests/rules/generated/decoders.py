"""Small models with state. Many have a trait for which a long prompt must not run in pieces."""

from dynshape._sizes import dim
from tests.rules.generated import layers
from tests.rules.generated.layers import FAR, as_float, length, number, signal, weights

CONTEXT = 48


def decoder(draw):
    """Its tokens are [batch, new, 2]. `state` maps each state input to its output."""
    g = layers.blank(draw, "f")
    g.bucket |= {"n": g.integer(3, 6), "m": CONTEXT}
    g.state, batch = {}, dim("k") if g.chance(0.7) else 1
    x = signal(g, [batch, dim("n"), 2])
    for _ in range(g.integer(1, 2)):
        x = g.choice(_cache, _cache, _cache, _convolution, _recurrence)(g, x).but(shape=x.shape)
        if g.chance(0.4):
            kind = g.choice(layers.POINTWISE, layers.POINTWISE, layers.LOCAL, layers.GLOBAL)
            function = g.choice(*(each for each in kind if each not in layers.RESIZING))
            y = layers.applied(g, function, g.add("Transpose", x, perm=[0, 2, 1]))
            x = g.add("Transpose", y, perm=[0, 2, 1])
    if g.chance(0.15):  # As `logits_to_keep` does.
        x = g.add("Slice", x, [-g.integer(1, 2)], [FAR], [1])
    g.add("MatMul", x, weights(g, 2, 3))
    return g


def _keep(g, old, new):
    g.state[old.name] = new.name
    g.returned.add(new.name)


def _cache(g, x):
    past = signal(g, [x.shape[0], dim("m"), 2])
    start = length(g, past, 1)
    total = g.add("Add", start, length(g, x, 1))
    end = g.add("Squeeze", total)
    own, keys = g.add("Range", g.add("Squeeze", start), end, 1), g.add("Range", 0, end, 1)
    rate = number(g, 0.25)
    if g.chance(0.2):  # As LongRoPE does, it changes its table when the context passes a length.
        rate = g.add("Where", g.add("Greater", total, [g.integer(6, 20)]), rate, number(g, 0.5))
    angles = g.add("Mul", as_float(g, g.add("Unsqueeze", own, axes=[1])), rate)
    new = g.add("Add", x, g.add("Sin", angles))
    if g.chance(0.1):
        codes, scale, zero = g.add("DynamicQuantizeLinear", new, outputs=3)
        new = g.add("DequantizeLinear", codes, scale, zero)
    memory = g.add("Concat", past, new, axis=1)
    kinds = g.choice(["causal"], ["causal"], ["causal"], ["causal", "window"], ["band"], [])
    masks = [layers.distance_mask(g, own, keys, kind) for kind in kinds]
    if masks and g.chance(0.15):  # Tokens of one kind, such as an image's, also see later ones.
        marks = g.add("Greater", g.add("ReduceMin", memory, axes=[2], keepdims=0), number(g, 1))
        masks[0] = g.add("Or", masks[0], g.add("Unsqueeze", marks, axes=[1]))
    slides = g.chance(0.15) and not g.state
    _keep(g, past, g.add("Slice", memory, [-g.integer(4, 12)], [FAR], [1]) if slides else memory)
    return g.add("Add", x, layers.attended(g, new, memory, masks))


def _convolution(g, x):
    """A causal one, whose state is the last two positions."""
    last = signal(g, [x.shape[0], 2, 2])
    joined = g.add("Concat", last, g.add("Transpose", x, perm=[0, 2, 1]), axis=2)
    _keep(g, last, g.add("Slice", joined, [-2], [FAR], [2]))
    return g.add("Transpose", g.add("Conv", joined, weights(g, 2, 2, 3)), perm=[0, 2, 1])


def _recurrence(g, x):
    old, steps = signal(g, [1, x.shape[0], 2]), g.add("Transpose", x, perm=[1, 0, 2])
    operands = steps, weights(g, 1, 6, 2), weights(g, 1, 6, 2), None, None, old
    direction = g.choice("forward", "forward", "forward", "reverse")
    y, new = g.add("GRU", *operands, hidden_size=2, direction=direction, outputs=2)
    _keep(g, old, new)
    return g.add("Transpose", g.add("Squeeze", y, axes=[1]), perm=[1, 0, 2])
