"""The quantised LSTM."""

from typing import Any

from dynshape._ir.facts import INT32, Axis, Leak, Tensor
from dynshape._ir.node import Node
from dynshape._ir.registry import MICROSOFT, Trait, rule
from dynshape._ir.repairs import filled
from dynshape._rules.contrib.weights import fixed
from dynshape._rules.standard.limits import at_most
from dynshape._sizes import is_padded


@rule("DynamicQuantizeLSTM", domain=MICROSOFT, traits=Trait.HEAVY)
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
