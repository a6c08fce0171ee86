"""Operators that carry a state along their steps: a quantised LSTM, and linear attention."""

from collections.abc import Sequence
from typing import Any

from dynshape._compile.ir.facts import INT32, Axis, Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, rule
from dynshape._compile.ir.repairs import filled
from dynshape._compile.rules.contrib.tokens import fixed
from dynshape._compile.rules.standard.index import at_most
from dynshape._compile.rules.standard.slices import sliced
from dynshape._sizes import Size, is_padded


@rule("DynamicQuantizeLSTM", domain=MICROSOFT, traits=Trait.HEAVY | Trait.ROUNDS_TOGETHER)
def dynamic_lstm(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    *rest: Tensor | None,
    **cell: Any,
) -> list[Tensor]:
    steps, batch, features = x.shape
    if is_padded(batch):
        raise Leak("it quantises the states of all rows together", batch)
    fixed(node, w, r, bias, lengths, *rest)
    node.equal(features, w.shape[1])
    state = [r.shape[0], batch, r.shape[1]]
    if lengths:
        lengths = at_most(node, lengths, steps)
    elif is_padded(steps):
        lengths = node.builder.vector(steps, [Axis(batch)], INT32)
    inputs = filled(node, x, 0), w, r, bias, lengths, *rest
    return node.emit_all([[steps, *state], state, state], *inputs)


@rule("LinearAttention", domain=MICROSOFT, traits=Trait.HEAVY)
def linear_attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    *gates: Tensor | None,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Tensor]:
    """A step of zeros leaves the state as it is: it adds nothing, and its decay is a logarithm."""
    batch, steps, _ = q.shape
    if state_window:
        raise Leak("it returns the states of its last steps")
    for x in filter(None, (q, k, v, *gates)):
        if x.axes[2].padded:
            raise Leak("its features are padded", x.shape[2])
        node.across(x, [1, 2])
        node.equal(x.shape[0], batch)
        node.equal(x.shape[1], steps)
    key_width, width = q.shape[2] // q_num_heads, v.shape[2] // kv_num_heads
    kept = [batch, kv_num_heads, key_width, width]
    _carried(node, state, kept)
    ready = [x and filled(node, x, 0, [1]) for x in (q, k, v, *gates)]
    shapes = [[batch, steps, max(q_num_heads, kv_num_heads) * width], kept]
    return node.emit_all(shapes, *ready[:3], state, *ready[3:])


@rule("CausalConvWithState", domain=MICROSOFT, traits=Trait.HEAVY)
def causal_conv(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    ndim: int = 1,
    activation: str = "none",
    dilation: int = 1,
    state_window: int = 0,
) -> list[Tensor]:
    """No real step sees the padding, but the state must be the last real steps."""
    if state_window or x.rank != 3:
        raise Leak("its rule covers only one state of a signal")
    fixed(node, weights, bias)
    node.across(x, [1, 2])
    (batch, channels, steps), count = x.shape, (weights.shape[2] - 1) * dilation
    kept = [batch, node.equal(channels, weights.shape[0]), count]
    _carried(node, state, kept)
    y, last = node.emit_all([x.axes, kept], x, weights, bias, state)
    if is_padded(steps) and count != 0:
        with node.repairing("keep the last real steps", steps):
            before = state or node.op("Expand", node.constant(0, x.dtype), shape=kept)
            last = sliced(node, node.op("Concat", before, x, axis=2), 2, steps, count)
    return [y, last]


def _carried(node: Node, state: Tensor | None, shape: Sequence[Size]) -> None:
    if state:
        node.across(state, range(1, state.rank))
        for pair in zip(state.shape, shape, strict=True):
            node.equal(*pair)
