"""Fused and quantised lookups in a table."""

from collections.abc import Sequence

import numpy as np

from dynshape._compile.ir.broadcasting import broadcast_size
from dynshape._compile.ir.dependence import SEGMENTABLE
from dynshape._compile.ir.facts import FLOAT32, INT32, Leak, Tensor, finite
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.moves import (
    aligned,
    expanded,
    put_back,
    restarting_positions,
    unpacked,
)
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, merging_rule, rule
from dynshape._compile.ir.repairs import cast, filled
from dynshape._compile.rules.contrib.tokens import ROWWISE, fixed
from dynshape._compile.rules.standard.index import in_range


@rule("EmbedLayerNormalization", domain=MICROSOFT, traits=Trait.POINTWISE)
def embed_norm(
    node: Node,
    ids: Tensor,
    segments: Tensor | None,
    words: Tensor,
    places: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    weights = words, places, segment_table, scale, bias
    ids, segments, mask = _tokens(node, weights, ids, segments, mask)
    (batch, length), shape = ids.shape, [*ids.shape, words.shape[1]]
    if positions:
        node.equal(positions.shape[1], length)
        node.equal(broadcast_size(node, positions.shape[0], batch), batch)
        positions = filled(node, positions, 0)
    else:
        node.require(length, "<=", places.shape[0], certain=True)
    y, counts, total = node.emit_all(
        [shape, [batch], shape], ids, segments, *weights, mask, positions
    )
    known = {"dtype": words.dtype, "span": finite(*weights) if epsilon else None}
    return [y.but(**known), counts.but(dtype=INT32), total.but(**known)]


@merging_rule("EmbedLayerNormalization", domain=MICROSOFT)
def merge_embed_norm(merge: MergeStep, ids: Value, *rest: Value | None) -> list[Value]:
    """Give the operator positions that restart, and count the ones of its mask by segment."""
    if not ids.layout.packed_axes:
        return merge.unchanged()
    given: list[Value | None] = [ids, *rest, *[None] * (8 - len(rest))]
    *others, mask, positions = given
    if not ids.layout.packed_axis(1) or any(x.lifted for x in (*others, mask) if x):
        raise Leak("this form of it cannot take other sizes for each request")
    positions = positions or restarting_positions(merge, ids.layout.axes[1])
    places = expanded(merge, aligned(merge, positions, ids.layout), ids.tensor.shape)
    layouts = [merge.layout(output=i) for i in range(len(merge.results))]
    results = merge.again([*(x.tensor if x else None for x in others), None, places], layouts)
    if len(results) > 1:
        ones = unpacked(merge, mask or ids)
        ones = cast(merge.node, merge.node.op("Equal", ones, 1), INT32)
        counts = merge.node.op("ReduceSum", ones, axes=[2], keepdims=0)
        results[1] = put_back(
            merge, counts if mask else merge.node.op("Mul", counts, 0), layouts[1]
        )
    return results


@rule("QEmbedLayerNormalization", domain=MICROSOFT, traits=Trait.POINTWISE)
def quantized_embed_norm(
    node: Node,
    ids: Tensor,
    segments: Tensor | None,
    words: Tensor,
    places: Tensor,
    *rest: Tensor | None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    weights, mask, scales = (words, places, *rest[:3]), rest[3], rest[4:]
    fixed(node, *scales)
    ids, segments, mask = _tokens(node, weights, ids, segments, mask)
    node.require(ids.shape[1], "<=", places.shape[0], certain=True)
    shapes = [[*ids.shape, words.shape[1]], ids.shape[:1]]
    y, counts = node.emit_all(shapes, ids, segments, *weights, mask, *scales)
    return [
        y.but(dtype=FLOAT32, span=finite(*scales) if epsilon else None),
        counts.but(dtype=INT32),
    ]


def _tokens(
    node: Node,
    weights: Sequence[Tensor | None],
    ids: Tensor,
    segments: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The inputs padded with zeros, which fit any table and add nothing to a mask's count."""
    fixed(node, *weights)
    node.across(ids, [1], SEGMENTABLE)
    for each in filter(None, (segments, mask)):
        for pair in zip(each.shape, ids.shape, strict=True):
            node.equal(*pair)
    return (
        filled(node, ids, 0),
        segments and filled(node, segments, 0),
        mask and filled(node, mask, 0),
    )


@rule("GatherBlockQuantized", domain=MICROSOFT, traits=ROWWISE)
def packed_gather(
    node: Node,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    fixed(node, table, scales, zeros)
    axis, sizes = table.axis(gather_axis), list(table.shape)
    if table.dtype == np.uint8:
        sizes[-1] *= 8 // bits
    axes = [*sizes[:axis], *indices.axes, *sizes[axis + 1 :]]
    y = node.emit(axes, table, in_range(node, indices, [sizes[axis]]), scales, zeros)
    return y.but(dtype=scales.dtype, span=finite(scales))
