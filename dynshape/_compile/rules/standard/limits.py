"""Lengths and row numbers that a kernel checks. One that is wrong unpadded must stay wrong."""

from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.repairs import filled
from dynshape._compile.rules.standard.index import in_range
from dynshape._sizes import Size, at_bucket, is_padded


def at_most(node: Node, counts: Tensor, limit: Size, fill: int = 0) -> Tensor:
    """`counts` with its padding set. One that passes the real limit passes the bucket's too."""
    counts = filled(node, counts, fill)
    if not is_padded(limit):
        return counts
    with node.repairing("check against the real size", limit):
        return node.op("Where", node.op("Less", counts, limit + 1), counts, at_bucket(limit) + 1)


def table_rows(node: Node, indices: Tensor, rows: Size) -> Tensor:
    """Like `in_range`, for kernels that refuse a negative index."""
    node.depends(GLOBAL, rows)
    if not is_padded(rows) and indices.span and indices.span[0] >= 0:
        return in_range(node, indices, [rows])
    return at_most(node, indices, rows - 1)
