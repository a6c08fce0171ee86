"""Recurrent layers. Either they take the real length, or their padded steps come last.

NPUs take no lengths, so the second way is preferred. An LSTM's last cell state must then survive
the padded steps, which relies on a sigmoid that saturates. So an LSTM whose cell state is read
takes that way only on providers that need it.
"""

from collections.abc import Sequence
from typing import Any

from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import INT32, Axis, Leak, Tensor, axes_of, finite
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.ir.repairs import filled, take
from dynshape._compile.rules.standard.index import at_most
from dynshape._compile.rules.standard.slices import sliced
from dynshape._sizes import Size, at_bucket, at_least, equal, is_padded, position

_NOT_BY_DIRECTION = {"activation_alpha", "activation_beta"}  # Only some functions consume one.
_SATURATING = 10_000  # Far above what any state adds to a gate, and within half precision.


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
        reordered = not (layout or cell.keys() & _NOT_BY_DIRECTION)
        if _needs_cell(node):
            reordered &= node.builder.target.lacks_lengths and _can_hold_cell(node)
    every = [batch, steps, directions, hidden] if layout else [steps, directions, batch, hidden]
    with node.repairing("pass the real length", steps if lengths else 1):
        results = node.emit_all([every, state, state], x, w, r, bias, lengths, *rest)
    if reordered:
        with node.repairing("run the padded steps last", steps):
            found = _padding_last(node, x, w, [r, bias, None, *rest], hidden)
            results[: len(found)] = found
    return [each.but(span=span) for each in results]


def _needs_cell(node: Node) -> bool:
    return node.wants(2) and 2 not in node.unread


def _can_hold_cell(node: Node) -> bool:
    gates = node.parameters.get("activations", [])[::3]
    return "clip" not in node.parameters and all(each.lower() == "sigmoid" for each in gates)


def _padding_last(
    node: Node, x: Tensor, w: Tensor, operands: Sequence[Tensor | None], hidden: Size
) -> list[Tensor]:
    """Every step's result and the last states, from a layer of its own for each direction."""
    direction = node.parameters.get("direction", "forward")
    ways = ["forward", "reverse"] if direction == "bidirectional" else [direction]
    (steps, batch, _), functions = x.shape, node.parameters.get("activations", [])
    room, share = at_bucket(steps), len(functions) // len(ways)
    if _needs_cell(node):
        x, w = _holding_cell(node, x, w, hidden)
    every, last, cells = [], [], []
    for index, way in enumerate(ways):
        own = [each and sliced(node, each, 0, index, 1) for each in (w, *operands)]
        form = {"direction": way, "activations": functions[index * share :][:share] or None}
        source = take(node, x, 0, (position() + steps) % room, room) if way == "reverse" else x
        shapes = [[source.shape[0], 1, batch, hidden], *[[1, batch, hidden]] * 2]
        layer = node.sibling(node.type, 3 if _needs_cell(node) else 1)
        y, _, cell = layer.emit_all(shapes, source, *own, **node.parameters | form)
        every.append(take(node, y, 0, position() + room - steps, steps) if way == "reverse" else y)
        last.append(sliced(node, every[-1], 0, 0 if way == "reverse" else steps - 1, 1))
        cells += [cell] if _needs_cell(node) else []
    ends = node.op("Squeeze", node.op("Concat", *last, axis=1), axes=[0])
    results = [node.op("Concat", *every, axis=1), ends]
    return [*results, node.op("Concat", *cells, axis=0)] if cells else results


def _holding_cell(node: Node, x: Tensor, w: Tensor, hidden: Size) -> tuple[Tensor, Tensor]:
    """One more feature, set in the padded steps, shuts the input gate and opens the forget gate."""
    steps, batch, features = x.shape
    is_padding = at_least(position() // at_bucket(batch), steps)
    flag = node.builder.vector(is_padding, axes_of([steps, batch, 1]), x.dtype, shown=False)
    gate = position() // hidden % 4  # In the order input, output, forget, cell.
    pull = _SATURATING * (equal(gate, 2) - equal(gate, 0))
    column = node.builder.vector(pull, axes_of([*w.shape[:2], 1]), w.dtype)
    return (
        node.raw("Concat", x.resized(2, features + 1), flag, filled(node, x, 0, [0]), axis=2),
        node.raw("Concat", w.resized(2, features + 1), column, w, axis=2),
    )
