"""Recurrent layers. Either they take the real length, or their padded steps come last.

NPUs take no lengths, so the second way is preferred. It cannot recover an LSTM's last cell state.
"""

from collections.abc import Sequence
from typing import Any

from dynshape._ir.dependence import GLOBAL
from dynshape._ir.facts import INT32, Axis, Leak, Tensor, finite
from dynshape._ir.node import Node
from dynshape._ir.registry import Trait, rule
from dynshape._ir.repairs import filled, take
from dynshape._rules.standard.layout import sliced
from dynshape._rules.standard.limits import at_most
from dynshape._sizes import Size, at_bucket, is_padded, maximum, position

_NOT_BY_DIRECTION = {"activation_alpha", "activation_beta"}  # Only some functions consume one.


@rule("LSTM", "GRU", "RNN", since=7, traits=Trait.HEAVY)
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
    node.across(x, [1 if layout else 0, 2])
    node.pointwise(lengths, *rest[:2])
    node.depends(GLOBAL, *(size for each in weights for size in each.shape))
    if any(map(is_padded, (directions, hidden, r.shape[1]))):
        raise Leak("its gates are padded", *r.shape)
    node.equal(x.shape[2], w.shape[2])
    x, w = filled(node, x, 0, [2]), filled(node, w, 0, [2])
    state = [batch, directions, hidden] if layout else [directions, batch, hidden]
    for initial in filter(None, rest[:2]):
        for pair in zip(initial.shape, state, strict=True):
            node.equal(*pair)
    span, reordered = finite(x, *weights, *rest), False
    if lengths:
        node.equal(lengths.shape[0], batch)
        lengths = at_most(node, lengths, steps, fill=1)  # Older kernels mishandle an empty row.
    elif is_padded(steps) and (direction != "forward" or any(node.wanted[1:])):
        lengths = node.builder.vector(steps, [Axis(batch)], INT32, shown=False)
        needs_cell = node.wants(2) and 2 not in node.unread
        reordered = not (needs_cell or layout or cell.keys() & _NOT_BY_DIRECTION)
    every = [batch, steps, directions, hidden] if layout else [steps, directions, batch, hidden]
    with node.repairing("pass the real length", steps if lengths else 1):
        results = node.emit_all([every, state, state], x, w, r, bias, lengths, *rest)
    if reordered:
        with node.repairing("run the padded steps last", steps):
            results[:2] = _padding_last(node, x, [w, r, bias, None, *rest], hidden)
    return [each.but(span=span) for each in results]


def _padding_last(
    node: Node, x: Tensor, operands: Sequence[Tensor | None], hidden: Size
) -> list[Tensor]:
    """Every step's result and the last one, from a layer of its own for each direction."""
    direction = node.parameters.get("direction", "forward")
    ways = ["forward", "reverse"] if direction == "bidirectional" else [direction]
    (steps, batch, _), functions = x.shape, node.parameters.get("activations", [])
    slack, share = at_bucket(steps) - steps, len(functions) // len(ways)
    every, last = [], []
    for index, way in enumerate(ways):
        own = [each and sliced(node, each, 0, index, 1) for each in operands]
        form = {"direction": way, "activations": functions[index * share :][:share] or None}
        source = x
        if way == "reverse":
            source = take(node, x, 0, maximum(position() - slack, 0), at_bucket(steps))
        shape = [source.shape[0], 1, batch, hidden]
        y = node.raw(node.type, shape, source, *own, **node.parameters | form)
        every.append(take(node, y, 0, position() + slack, steps) if way == "reverse" else y)
        last.append(sliced(node, every[-1], 0, 0 if way == "reverse" else steps - 1, 1))
    ends = node.op("Squeeze", node.op("Concat", *last, axis=1), axes=[0])
    return [node.op("Concat", *every, axis=1), ends]
