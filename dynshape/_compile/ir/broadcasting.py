"""Making the axes of several tensors agree."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from dynshape._compile.ir.allocation import refitted
from dynshape._compile.ir.facts import Axis, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.repairs import compact
from dynshape._sizes import Size, equal, is_bounded, typical


def broadcast_size(node: Node, a: Size, b: Size) -> Size:
    """The size of a broadcast axis. Two dynamic sizes are assumed equal, unless one is 1.

    A size counts as 1 if it is so in the witness or, with no witness, at typical sizes.
    """
    for one, other in ((a, b), (b, a)):
        if one in (1, other):
            return other
    for one, other in ((a, b), (b, a)):
        if node.builder.witnessed(one) == 1 and node.builder.witnessed(other) not in (1, None):
            node.equal(one, 1)
            return other
    for one, other in ((a, b), (b, a)):
        if node.builder.witness is None and not is_bounded(one) and set(typical(one)) == {1}:
            node.require(one, "==", 1)
            return other
    assumed, before = node.builder.requirements, len(node.builder.requirements)
    size, excuse = node.equal(a, b), equal(a, 1) + equal(b, 1)
    assumed[before:] = [replace(each, excuse=excuse) for each in assumed[before:]]
    return size


def broadcast(
    node: Node, inputs: Sequence[Tensor], skip: int = 0
) -> tuple[list[Tensor], list[Axis]]:
    """The inputs in one layout, and the axes of the result, less the last `skip` of each."""
    tensors, axes = list(inputs), []
    for back in range(max(x.rank for x in tensors), skip, -1):
        wide = [i for i, x in enumerate(tensors) if x.rank >= back and x.shape[-back] != 1]
        spread = [i for i in wide if node.builder.witnessed(tensors[i].shape[-back]) != 1]
        room = min((tensors[i].shape[-back] for i in spread), key=is_bounded, default=1)
        for i in spread:
            tensors[i] = refitted(node, tensors[i], -back, room)
        if len({tensors[i].axes[-back].factors for i in wide}) > 1:
            for i in wide:
                tensors[i] = compact(node, tensors[i], [tensors[i].axis(-back)])
        met = [tensors[i].axes[-back] for i in wide] or [Axis(1)]
        size = reduce(partial(broadcast_size, node), (axis.size for axis in met))
        axes.append(Axis(size, met[0].factors))
    return tensors, axes


def paired(node: Node, a: Tensor, i: int, b: Tensor, j: int) -> tuple[Tensor, Tensor]:
    """`a` and `b`, with axis `i` of one and `j` of the other in the same size and layout."""
    room = min(a.shape[i], b.shape[j], key=is_bounded)
    a, b = refitted(node, a, i, room), refitted(node, b, j, room)
    if a.axes[i].factors != b.axes[j].factors:
        a, b = compact(node, a, [a.axis(i)]), compact(node, b, [b.axis(j)])
    node.equal(a.shape[i], b.shape[j])
    return a, b
