"""GroupQueryAttention by ONNX's own operators, where its kernel cannot serve."""

import numpy as np

from dynshape._compile.ir.facts import FLOAT32, Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.repairs import cast, viewed_as, widened
from dynshape._compile.rules.contrib.grouped_attention.rows import (
    Inputs,
    Rows,
    heeded_positions,
    order_of,
    resized,
    window_of,
)
from dynshape._compile.rules.contrib.rotary import rotated
from dynshape._compile.rules.standard.heads import (
    by_head,
    heads_joined,
    in_shape,
    masked_rows_cleared,
    places,
    scores_of,
    shared,
    weighed,
)
from dynshape._compile.rules.standard.reshape import merged
from dynshape._sizes import Size, at_bucket


def can_be_taken_apart(given: Inputs) -> bool:
    return not (given.k_scale or given.v_scale or given.q_norm)


def taken_apart(node: Node, given: Inputs, rows: Rows, width: Size) -> list[Tensor]:
    if not can_be_taken_apart(given):
        raise Leak("only onnxruntime's kernel quantises its cache, or normalises its heads")
    form = node.parameters
    q, k, v = _heads(node, given, rows, width)
    k, v = _written(node, given.past_k, k, rows), _written(node, given.past_v, v, rows)
    scores = scores_of(node, q, k, form.get("scale") or None, form.get("softcap", 0))
    order = order_of(node, rows, rows.capacity)
    added = order
    if given.bias:
        added = node.op("Add", order, resized(node, widened(node, given.bias), 3, rows.capacity))
    masked = node.op("Add", scores, added)
    weights = _softmax(node, masked, given.sinks)
    y = weighed(node, weights, v)
    window, lowest = window_of(node), float(np.finfo(FLOAT32).min)
    if window == 0 or (rows.is_tiled and (given.bias or (window > 0 and rows.lasts))):
        y = masked_rows_cleared(node, y, added, lowest)
    results = [heads_joined(node, y), k, v]
    if node.wants(3):
        if form.get("qk_output") == 1:
            weights = node.op("Where", node.op("Less", order, 0), 0, masked)
        elif window == 0:
            weights = masked_rows_cleared(node, weights, added, lowest)
        results.append(cast(node, resized(node, weights, 3, rows.total), q.dtype))
    return results


def _heads(node: Node, given: Inputs, rows: Rows, width: Size) -> list[Tensor]:
    """The queries and the new keys and values, by head and rotated."""
    heads, groups = node.parameters["num_heads"], node.parameters["kv_num_heads"]
    if given.k and given.v:
        q, k, v = (by_head(node, x, x.shape[2] // width) for x in (given.q, given.k, given.v))
    else:
        packed = by_head(node, given.q, heads + 2 * groups)
        q, k, v = node.ops("Split", 3, packed, axis=1, split=[heads, groups, groups])
    if not (given.cos and given.sin):
        return [q, k, v]

    def counted() -> Tensor:
        own = places(node, rows.length, 3, rows.start)
        return in_shape(node, own, own.shape[0], rows.length)

    if given.positions:
        positions = heeded_positions(node, given.positions, rows.length, rows.total)
    else:
        positions = shared(node, ("positions", rows.key), counted)
    interleaved = bool(node.parameters.get("rotary_interleaved"))
    return [*(rotated(node, x, positions, given.cos, given.sin, interleaved) for x in (q, k)), v]


def _written(node: Node, past: Tensor | None, new: Tensor, rows: Rows) -> Tensor:
    """The cache that is returned: for each row the past up to its start, `new`, and zeros."""
    if not past:
        return resized(node, new, 2, rows.capacity)
    if rows.start == rows.past:
        return node.op("Concat", past, new, axis=2)
    batch, groups, _, width = new.shape
    old, added = at_bucket(rows.past), at_bucket(rows.length)

    def sources() -> Tensor:
        here, start = places(node, rows.capacity, 2), places(node, 1, 2, rows.start)
        offset = node.op("Sub", here, start)
        fresh = node.op("Where", node.op("Less", offset, rows.length), offset, added)
        within = node.op("Where", node.op("Less", offset, 0), here, node.op("Add", fresh, old))
        row = node.op("Mul", places(node, batch, 0), groups)
        row = node.op("Add", row, places(node, groups, 1))
        flat = node.op("Add", node.op("Mul", row, old + added + 1), within)
        return in_shape(node, flat, batch, groups, rows.capacity)

    # One gather of whole vectors, from the past, the new tokens and one of zeros, end to end.
    new = node.raw("Pad", new.resized(2, added + 1), new, pads=[0, 0, 0, 0, 0, 0, 1, 0])
    joined = node.raw("Concat", new.resized(2, old + added + 1), past, new, axis=2)
    vectors = viewed_as(node, joined, [merged(joined.shape[:3]), width])
    indices = shared(node, ("sources", rows.key, groups), sources)
    return node.raw("Gather", [*indices.shape, width], vectors, indices).with_fill(0, [2])


def _softmax(node: Node, scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A sink is one more score for each head, whose share of the weight goes nowhere."""
    if not sinks and node.parameters.get("smooth_softmax") != 1:
        return node.op("Softmax", scores, axis=3)
    sink = widened(node, in_shape(node, sinks, 1, *sinks.shape, 1, 1)) if sinks else None
    column = node.op("Expand", sink or node.constant([0], FLOAT32), shape=[*scores.shape[:3], 1])
    weights = node.op("Softmax", node.op("Concat", column, scores, axis=3), axis=3)
    return node.ops("Split", 2, weights, axis=3, split=[1, scores.shape[3]])[1]
