"""The room that an axis gets, where a full bucket would not give it enough."""

from collections.abc import Iterable

from dynshape._compile.ir.facts import Axis, Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.repairs import compact, gathered
from dynshape._sizes import (
    Size,
    actual,
    at_bucket,
    fullest,
    is_bounded,
    is_measured,
    minimum,
    position,
    reserved,
)


def allocated(node: Node, size: Size, *, certain: bool = False) -> Size:
    """`size` as the size of a new axis. If `certain`, the model rejects a negative one."""
    room = reserved(size) if node.builder.uses_upper_bounds else size
    if is_measured(fullest(room)):
        raise Leak("nothing bounds the size of its result")
    node.require(actual(size), ">=", 0, certain=certain, real_only=is_bounded(room))
    return room


def require_elements(node: Node, sizes: Iterable[Size]) -> None:
    """For a rule that is right for an empty axis as long as the bucket's is not empty."""
    for size in dict.fromkeys(sizes):
        if size == 0:
            raise Leak("one of its inputs is empty")
        node.require(at_bucket(size) if is_bounded(size) else size, ">=", 1)


def refitted(node: Node, x: Tensor, axis: int, size: Size) -> Tensor:
    """`x` with as much room as `size` along an axis of equal length, if either has a bound."""
    own = x.shape[axis]
    if not (is_bounded(own) or is_bounded(size)) or at_bucket(own) == at_bucket(size):
        return x
    node.require(actual(own), "==", actual(size), certain=True, real_only=True)
    node.require(at_bucket(own), ">=", 1)
    if not node.builder.conditional:
        node.builder.ties.append(own - size)
    source = minimum(position(), at_bucket(own) - 1)
    return gathered(node, compact(node, x, [x.axis(axis)]), x.axis(axis), source, Axis(size))
