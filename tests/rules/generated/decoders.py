"""Small models with state. Many have a trait for which a long prompt must not run in pieces."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import dynshape
from dynshape._sizes import dim
from tests.rules.generated import layers
from tests.rules.generated.layers import FAR, as_float, length, number, signal, weights

CONTEXT = 48


@dataclass(frozen=True)
class State:
    """`select(x, rows)` picks rows of it. If it is a cache, its positions lie along `axis`."""

    output: str
    select: Callable
    axis: int | None = None


def decoder(draw):
    """Its tokens are [batch, new, 2]. `state` describes each state input."""
    g = layers.blank(draw, "f")
    g.bucket |= {"n": g.integer(3, 6), "m": CONTEXT}
    if g.chance(0.2):
        g.opset = g.opsets[""] = 24
    blocks = [_cache] * 5 + [_convolution, _recurrence, _stacked] + [_fused] * 6 * (g.opset > 22)
    g.state, batch = {}, dim("k") if g.chance(0.7) else 1
    x = signal(g, [batch, dim("n"), 2])
    for _ in range(g.integer(1, 2)):
        x = g.choice(*blocks)(g, x).but(shape=x.shape)
        if g.chance(0.4):
            kind = g.choice(layers.POINTWISE, layers.POINTWISE, layers.LOCAL, layers.GLOBAL)
            function = g.choice(*(each for each in kind if each not in layers.RESIZING))
            y = layers.applied(g, function, g.add("Transpose", x, perm=[0, 2, 1]))
            x = g.add("Transpose", y, perm=[0, 2, 1])
    if g.chance(0.15):  # As `logits_to_keep` does.
        x = g.add("Slice", x, [-g.integer(1, 2)], [FAR], [1])
    g.add("MatMul", x, weights(g, 2, 3))
    return g


def _keep(g, old, new, axis=None, select=lambda x, rows: x[rows]):
    g.state[old.name] = State(new.name, select, axis)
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
    if g.chance(0.3):
        mask = g.tensor([x.shape[0], dim("m") + dim("n")], np.int64, values=_left_padding)
        masks.append(g.add("Unsqueeze", g.add("Greater", mask, 0), axes=[1]))
    slides = g.chance(0.15) and not g.state
    _keep(
        g,
        past,
        g.add("Slice", memory, [-g.integer(4, 12)], [FAR], [1]) if slides else memory,
        axis=1,
    )
    return g.add("Add", x, layers.attended(g, new, memory, masks))


def _left_padding(rng, shape, at):
    return np.arange(shape[1]) >= rng.choice([0, 0, 0, 1, 3], (shape[0], 1))


def _fused(g, x):
    """The Attention operator, with a cache of its own."""
    old = [signal(g, [x.shape[0], 1, dim("m"), 2]) for _ in range(2)]
    form = {"is_causal": int(g.chance(0.8)), "q_num_heads": 1, "kv_num_heads": 1}
    keys = g.add("MatMul", x, weights(g, 2, 2))
    y, *new = g.add("Attention", x, keys, x, None, *old, outputs=3, **form)
    for pair in zip(old, new, strict=True):
        _keep(g, *pair, axis=2)
    return y


def _stacked(g, x):
    """The sums of two layers lie one after the other along the first axis of one state."""
    old, sums = signal(g, [2 * x.shape[0], 1, 2]), g.add("ReduceSum", x, axes=[1])
    new = g.add("Add", old, g.add("Concat", sums, g.add("Tanh", sums), axis=0))
    _keep(g, old, new, select=lambda x, rows: x.reshape(2, -1, 1, 2)[:, rows].reshape(-1, 1, 2))
    first, second = g.add("Split", new, num_outputs=2, outputs=2)
    return g.add("Add", x, g.add("Tanh", g.add("Sub", first, second)))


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
    _keep(g, old, new, select=lambda x, rows: x[:, rows])
    return g.add("Transpose", g.add("Squeeze", y, axes=[1]), perm=[1, 0, 2])


class Chat:
    """A stream of a decoder, and the state that it must hold."""

    def __init__(self, g, stream, rows, rng):
        self.stream, self.length = stream, 0
        self._g, self._rows, self._rng = g, rows if "k" in g.dims.values() else 1, rng
        start = g.feeds({"k": rows, "n": 1, "m": 0}, rng)
        self.state = {name: np.zeros_like(start[name]) for name in g.state}

    def feeds(self, count):
        """The inputs of a step, without the state. The tokens come first."""
        g = self._g
        cached = (self.state[n].shape[each.axis] for n, each in g.state.items() if each.axis)
        sizes = {"k": self._rows, "n": count, "m": next(cached, 0)}
        return g.feeds(sizes, self._rng, [x for x in g.inputs if x.name not in g.state])

    def select(self):
        rows = self._rng.integers(self._rows, size=self._rows).tolist()
        state = {name: self._g.state[name].select(x, rows) for name, x in self.state.items()}
        return {"selected"} if self._becomes(state, lambda: self.stream.select(rows)) else set()

    def truncate(self):
        """Only caches that still hold every position can go back."""
        axes, kept = {name: each.axis for name, each in self._g.state.items()}, self.length - 1
        if kept < 0:
            return set()
        state = None
        if all(axis and self.state[n].shape[axis] == self.length for n, axis in axes.items()):
            state = {n: self.state[n].take(range(kept), axis) for n, axis in axes.items()}
        if not self._becomes(state, lambda: self.stream.truncate(kept)):
            return set()
        self.length = kept
        return {"truncated"}

    def _becomes(self, state, change):
        """Whether the stream made the change. If it refuses, it must stay as it was."""
        try:
            change()
        except dynshape.ShapeError:
            np.testing.assert_equal(self.stream.state, self.state)
            return False
        assert state is not None, "the stream went back to a state that it no longer held"
        np.testing.assert_equal(self.stream.state, state)
        self.state = state
        return True
