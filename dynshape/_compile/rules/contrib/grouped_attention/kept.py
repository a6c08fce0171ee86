"""GroupQueryAttention on a cache that a session keeps in place.

Only a step that adds to the end of every row leaves the rest of the cache as it was. The graph is
made for such steps. It reports any other request, which then takes the general graph.
"""

from dataclasses import replace

from dynshape._compile.ir.facts import FLOAT32, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.repairs import cast
from dynshape._compile.rules.contrib.grouped_attention.rows import Inputs, Rows
from dynshape._compile.rules.standard.heads import shared
from dynshape._sizes import Size, all_dims, at_bucket, is_padded, maximum


def is_kept(node: Node, given: Inputs, rows: Rows) -> bool:
    grows = is_padded(rows.past) and rows.total == rows.capacity == rows.past + rows.length
    is_state = all(map(node.builder.caches.is_state, (given.past_k, given.past_v)))
    return grows and is_state and not node.builder.conditional


def at_the_end(node: Node, given: Inputs, rows: Rows) -> Rows:
    """The rows, presumed to be full."""
    if isinstance(rows.start, Tensor):

        def shortfall() -> Tensor:
            return cast(node, node.op("Sub", given.lasts, rows.total - 1), FLOAT32)

        missing = shared(node, ("shortfall", given.lasts.name, rows.total), shortfall)
        node.builder.caches.must_be_zero[missing.name] = missing
    return replace(rows, start=rows.past, lasts=None)


def room_to_write(node: Node, given: Inputs, rows: Rows) -> Size | None:
    """The length of the memory that the kernel takes as both its past and its present, if it may.

    It writes a whole bucket of tokens. With room for the largest, all graphs share that memory.
    """
    caches, pasts = node.builder.caches, (given.past_k, given.past_v)
    if not all(x and x.name in caches.writable for x in pasts):
        return None
    most = max((caches.largest.get(name, 1) for name in all_dims([rows.length])), default=1)
    room: Size = at_bucket(rows.past) + maximum(most, at_bucket(rows.length))
    return room
