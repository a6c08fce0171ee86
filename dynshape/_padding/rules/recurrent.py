"""Recurrent layers. They take the length of each row, so padded steps are never run."""

from typing import Any

from dynshape._padding.facts import INT32, Axis, Leak, Tensor, finite
from dynshape._padding.node import Node
from dynshape._padding.registry import Trait, rule
from dynshape._padding.repairs import filled
from dynshape._padding.rules.limits import at_most
from dynshape._sizes import is_padded


@rule("LSTM", "GRU", "RNN", since=7, traits=Trait.LOCAL | Trait.HEAVY)
def recurrent(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    *rest: Tensor | None,
    direction: str = "forward",
    layout: int = 0,
    **cell: Any,
) -> list[Tensor]:
    steps, batch = x.shape[1::-1] if layout else x.shape[:2]
    directions, hidden = r.shape[0], r.shape[2]
    weights = [each for each in (w, r, bias, *rest[2:]) if each]
    node.mixes(steps, x.shape[2], *(size for each in weights for size in each.shape))
    if any(map(is_padded, (directions, hidden, r.shape[1]))):
        raise Leak("its gates are padded", *r.shape)
    node.equal(x.shape[2], w.shape[2])
    x, w = filled(node, x, 0, [2]), filled(node, w, 0, [2])
    state = [batch, directions, hidden] if layout else [directions, batch, hidden]
    for initial in filter(None, rest[:2]):
        for pair in zip(initial.shape, state, strict=True):
            node.equal(*pair)
    if lengths:
        node.equal(lengths.shape[0], batch)
        lengths = at_most(node, lengths, steps)
    elif is_padded(steps) and (direction != "forward" or any(node.wanted[1:])):
        lengths = node.builder.vector(steps, [Axis(batch)], INT32, mixes=False)
    every = [batch, steps, directions, hidden] if layout else [steps, directions, batch, hidden]
    with node.repairing("pass the real length", steps if lengths else 1):
        results = node.emit_all([every, state, state], x, w, r, bias, lengths, *rest)
    return [each.but(span=finite(x, *weights, *rest)) for each in results]
