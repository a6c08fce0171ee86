"""onnxruntime's attention with a mask: Attention, MultiHeadAttention and their kin.

They stay fused, with a bias that hides the padded keys. One with a cache, with no input for a bias
or that the provider lacks is taken apart, for the rules of Concat, Softmax and MatMul to repair.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from dynshape._compile.ir.dependence import GLOBAL, SEGMENTABLE
from dynshape._compile.ir.facts import (
    FLOAT32,
    INT32,
    Axis,
    Leak,
    Span,
    Tensor,
    finite,
    require_fixed,
)
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.moves import (
    aligned,
    holding,
    in_front,
    put_back,
    restarting_positions,
    viewed,
)
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, merging_rule, rule
from dynshape._compile.ir.repairs import cast, filled, widened
from dynshape._compile.rules.standard.heads import (
    ATTENTION,
    by_head,
    by_row,
    finite_padding,
    fits_scores,
    heads_joined,
    in_shape,
    is_better_apart,
    keys_hidden,
    later,
    merged_with_bias,
    no_bias,
    nonempty,
    places,
    scores_of,
    weighed,
)
from dynshape._compile.rules.standard.rows import each_row
from dynshape._compile.rules.standard.slices import sliced
from dynshape._sizes import Size, at_least, is_padded, position

_MASKED = -10000.0


@rule("Attention", domain=MICROSOFT, traits=ATTENTION | Trait.KEEPS_NAN)
def projected_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = _MASKED,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Tensor]:
    mask = _plain_form(node, x, weights, mask, offsets)
    widths: Sequence[Size] = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    if past or node.wants(1) or node.builder.target.lacks_fused:
        if past and bias:
            raise Leak("onnxruntime refuses a cache together with a bias")
        with node.repairing("take the attention apart", *x.shape, *(past.shape if past else ())):
            return _from_projection(
                node, node.op("MatMul", x, weights), offsets, widths, mask, past, bias
            )
    batch, length, _ = x.shape
    span = _span(node, mask, x, weights, offsets, bias)
    mask, bias = _hiding(node, x, mask, bias, length)
    y = node.emit(
        [batch, length, widths[2]], finite_padding(node, x, 1), weights, offsets, mask, None, bias
    )
    return [y.but(span=span)]


@merging_rule("Attention", domain=MICROSOFT)
def merge_projected_attention(merge: MergeStep, x: Value, *rest: Value | None) -> list[Value]:
    batch, length, _ = x.layout.axes
    merge = _with_flags(merge, 3, batch, length, signed=False)
    return merged_with_bias(merge, 5, batch, length, length, causal="unidirectional")


@rule("QAttention", domain=MICROSOFT, traits=ATTENTION)
def quantized_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = _MASKED,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Tensor]:
    mask = _plain_form(node, x, weights, mask, offsets)
    width = weights.shape[1] // 3
    if not (past or node.wants(1) or is_padded(x.shape[1]) or node.builder.target.lacks_fused):
        mask, _ = _hiding(node, x, mask, None, x.shape[1])
        inputs = x, weights, offsets, x_scale, weight_scale, mask, x_zero, weight_zero
        y = node.emit([*x.shape[:2], width], *inputs)
        return [y.but(dtype=offsets.dtype, span=_span(node, mask, x_scale, weight_scale, offsets))]
    with node.repairing("take the attention apart", *x.shape, *(past.shape if past else ())):
        sums = cast(node, node.op("MatMulInteger", x, weights, x_zero, weight_zero), offsets.dtype)
        projection = node.op("Mul", sums, node.op("Mul", x_scale, weight_scale))
        return _from_projection(node, projection, offsets, [width] * 3, mask, past, None)


@rule("MultiHeadAttention", domain=MICROSOFT, traits=ATTENTION | Trait.KEEPS_NAN)
def multi_head_attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = _MASKED,
) -> list[Tensor]:
    nonempty(node, q, k, v)
    if q.rank != 3 or k.rank != v.rank or any(is_padded(x.shape[-1]) for x in (q, k, v)):
        raise Leak("its inputs are packed, or their width is padded")
    for pair in (*zip(k.shape[:-1], v.shape, strict=False), (q.shape[0], k.shape[0])):
        node.equal(*pair)
    if k.rank == 4:
        node.equal(k.shape[1], num_heads)
    require_fixed(offsets)
    node.depends(GLOBAL, q.shape[2], k.shape[-1], v.shape[-1])
    is_skewed = unidirectional and q.shape[1] != k.shape[-2]
    if not (past_k or any(node.wanted[1:]) or is_skewed or is_better_apart(node, k)):
        span = _span(node, mask, q, k, v, offsets, bias)
        mask, bias = _hiding(node, q, mask, bias, k.shape[-2])
        width = v.shape[2] if v.rank == 3 else v.shape[1] * v.shape[3]
        k, v = finite_padding(node, k, -2), finite_padding(node, v, -2)
        return [node.emit([*q.shape[:2], width], q, k, v, offsets, mask, bias).but(span=span)]
    returns_cache = node.wants(1) and node.wants(2)
    if (past_k and not (past_v and returns_cache)) or (k.rank == 4 and any(node.wanted[1:3])):
        raise Leak("its rule does not know this form of cache")
    with node.repairing("take the attention apart", k.shape[-2], past_k.shape[2] if past_k else 1):
        qkv = _offset(node, offsets, q, k, v)
        return _taken_apart(node, qkv, [past_k, past_v], mask, bias)


@merging_rule("MultiHeadAttention", domain=MICROSOFT)
def merge_multi_head_attention(
    merge: MergeStep, q: Value, k: Value, *rest: Value | None
) -> list[Value]:
    keys = k.layout.axes[2 if k.rank == 4 else 1]
    merge = _with_flags(merge, 4, q.layout.axes[0], keys)
    return merged_with_bias(
        merge, 5, q.layout.axes[0], q.layout.axes[1], keys, causal="unidirectional"
    )


def _offset(node: Node, offsets: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """`q`, `k` and `v` plus their offsets.

    Keys and values that come by head have theirs already.
    """
    if not offsets:
        return [q, k, v]
    if k.rank == 4:
        return [node.op("Add", q, sliced(node, offsets, 0, 0, q.shape[2])), k, v]
    parts = _cut(node, offsets, [x.shape[2] for x in (q, k, v)])
    return [node.op("Add", *pair) for pair in zip((q, k, v), parts, strict=True)]


@rule("DecoderMaskedMultiHeadAttention", domain=MICROSOFT, traits=ATTENTION)
def decoder_attention(
    node: Node,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    past_length: Tensor | None = None,
    beam_width: Tensor | None = None,
    beams: Tensor | None = None,
    offsets: Tensor | None = None,
    **form: float,
) -> list[Tensor]:
    """One token, over the keys of an encoder or over a buffer that it writes in place."""
    nonempty(node, q)
    if not (k and v) or beams or node.wants(3):
        raise Leak("its inputs are packed, its rows are beams, or it returns its scores")
    if k.rank == 4 and not any(node.wanted[1:]):
        node.depends(GLOBAL, *q.shape[1:], k.shape[1], k.shape[3], v.shape[3])
        with node.repairing("take the attention apart", k.shape[2]):
            qkv = _offset(node, offsets, q, k, v)
            return _taken_apart(node, qkv, [None, None], mask, bias)[:1]
    inputs = [q, k, v, mask, bias, past_k, past_v, past_length]
    rows = [0, 1, 2, 3, 5, 6, *([4] if bias and bias.shape[0] != 1 else [])]
    shapes = [q.shape, *(x.shape for x in (past_k, past_v) if x)]
    return each_row(node, [*inputs, beam_width, None, offsets], rows, shapes)


def _plain_form(
    node: Node, x: Tensor, weights: Tensor, mask: Tensor | None, offsets: Tensor | None
) -> Tensor | None:
    """Check an operator that projects its own input, and return the mask that it heeds."""
    nonempty(node, x)
    if node.parameters.get("do_rotary") or node.parameters.get("past_present_share_buffer"):
        raise Leak("it rotates its keys, or writes its cache in place")
    require_fixed(weights, offsets)
    node.equal(x.shape[2], weights.shape[0])
    node.depends(GLOBAL, *weights.shape)
    if not mask or mask.shape[1:] != (1,):
        return mask
    # The kernel drops a mask of one column, unless there is one key. Only -inf makes that matter.
    if not _span(node, mask):
        node.require(x.shape[1], ">=", 2)
    return None


def _span(node: Node, mask: Tensor | None, *inputs: Tensor | None) -> Span | None:
    """The result's span. None with a mask of -inf, which leaves NaN in a row that it hides."""
    if mask and not math.isfinite(node.parameters.get("mask_filter_value", _MASKED)):
        return None
    return finite(*inputs)


def _hiding(
    node: Node, q: Tensor, mask: Tensor | None, bias: Tensor | None, keys: Size
) -> tuple[Tensor | None, Tensor | None]:
    """The mask and the bias for the fused operator."""
    scores = [q.shape[0], node.parameters["num_heads"], q.shape[1], keys]
    node.depends(SEGMENTABLE, keys)
    if mask:
        mask = _fitted(node, mask, scores)
        mask = filled(node, mask, 0) if mask.rank == 1 else mask  # A negative length fails.
    if bias:
        fits_scores(node, bias, scores)
    if is_padded(keys):
        bias = keys_hidden(node, bias or no_bias(node, q.shape[1], q.dtype), keys)
    return mask, bias


def _fitted(node: Node, mask: Tensor, scores: Sequence[Size]) -> Tensor:
    """The mask as a length for each row, a flag for each key, or one for each query and key."""
    batch, _, queries, keys = scores
    if mask.rank > 1:
        shape = [batch, keys] if mask.rank == 2 else [batch, queries, keys]
        for size, expected in zip(mask.shape, shape, strict=True):
            if not node.guess(size, expected):
                node.require(size, "==", expected)
        return mask
    # After the ends of the rows may come their starts, or offsets that only some kernels read.
    (size,), forms = mask.shape, (batch, 2 * batch, 3 * batch + 2)
    form = size if size in forms else next((n for n in forms if node.guess(size, n)), None)
    if form is None:
        raise Leak("its rule does not know this form of mask")
    ends = sliced(node, mask, 0, 0, batch)
    if form != 2 * batch:
        return ends
    node.across(mask, [0])
    with node.repairing("spell out the mask", batch, keys):
        starts, here = by_row(node, sliced(node, mask, 0, batch, batch)), places(node, keys, 3)
        begun = node.op("Not", node.op("Less", here, starts))
        flags = node.op("And", begun, node.op("Less", here, by_row(node, ends)))
        return in_shape(node, cast(node, flags, INT32), batch, keys)


def _cut(node: Node, x: Tensor, widths: Sequence[Size]) -> list[Tensor]:
    node.equal(x.shape[-1], sum(widths))
    starts = accumulate([0, *widths])
    return [sliced(node, x, x.rank - 1, *pair) for pair in zip(starts, widths, strict=False)]


def _from_projection(
    node: Node,
    projection: Tensor,
    offsets: Tensor | None,
    widths: Sequence[Size],
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
) -> list[Tensor]:
    """Attention from one projection, for operators whose cache stacks keys and values."""
    qkv = _cut(node, node.op("Add", projection, offsets) if offsets else projection, widths)
    pasts: list[Tensor | None] = [None, None]
    if past:
        node.equal(past.shape[0], 2)
        halves = (past.resized(0, 1)[1:] for _ in range(2))
        pasts = [
            node.raw("Gather", axes, past, node.constant(index, INT32)).but(span=past.span)
            for index, axes in enumerate(halves)
        ]
    y, *presents, _ = _taken_apart(node, qkv, pasts, mask, bias)
    if not node.wants(1):
        return [y]
    return [y, node.op("Concat", *(in_shape(node, x, 1, *x.shape) for x in presents), axis=0)]


def _taken_apart(
    node: Node,
    qkv: Sequence[Tensor],
    pasts: Sequence[Tensor | None],
    mask: Tensor | None,
    bias: Tensor | None,
) -> list[Tensor]:
    """The result, the keys, the values and the masked scores."""
    given = node.parameters
    q, k, v = (by_head(node, x, given["num_heads"]) for x in qkv)
    k, v = (node.op("Concat", p, x, axis=2) if p else x for p, x in zip(pasts, (k, v), strict=True))
    scores = scores_of(node, q, k, given.get("scale") or None)
    batch, _, queries, keys = scores.shape
    added = None
    if mask:
        mask = _fitted(node, mask, scores.shape)
        flags = in_shape(node, mask, batch, 1, *(1, 1, *mask.shape[1:])[-2:])
        floor = 0 if mask.rank > 1 else places(node, keys, 3)
        masked = node.constant(given.get("mask_filter_value", _MASKED), FLOAT32)
        added = node.op("Where", node.op("Less", floor, flags), 0, masked)
    if given.get("unidirectional"):
        # The last query sees every key, even if there are more new keys than queries.
        start = (pasts[0].shape[2] if pasts[0] else 0) + keys * at_least(position(), queries - 1)
        start = keys - queries if qkv[1].shape[-2] == queries else start
        never = node.constant(np.finfo(FLOAT32).min, FLOAT32)
        added = node.op("Where", later(node, queries, keys, start), never, added or 0)
    if bias:
        fits_scores(node, bias, scores.shape)
        added = node.op("Add", added, widened(node, bias)) if added else widened(node, bias)
    scores = node.op("Add", scores, added) if added else scores
    y = weighed(node, node.op("Softmax", scores, axis=3), v)
    return [heads_joined(node, y), k, v, cast(node, scores, q.dtype)]


def _with_flags(
    merge: MergeStep, slot: int, batch: Axis, keys: Axis, signed: bool = True
) -> MergeStep:
    """The step with its mask as flags, since one length cannot describe a packed row."""
    given, layout = list(merge.inputs), merge.batching.layout([batch, keys])
    ends = given[slot] if slot < len(given) else None
    if not (ends and ends.rank == 1 and layout.packed_axes):
        return merge
    if (key := ("flags", ends.tensor.name, keys.size, signed)) not in merge.graph.memo:
        column, front = layout.without([1]), in_front(merge, ends)
        if not signed:  # Its kernel fails on a negative length, and so does this Gather.
            op, zero = merge.node.op, merge.node.constant([0], INT32)
            front = op(
                "Add", front, op("Gather", zero, cast(merge.node, op("Less", front, 0), INT32))
            )
        limits = put_back(merge, viewed(merge, front, [*front.shape, 1]), column)
        places = restarting_positions(merge, keys)
        flags = merge.node.op(
            "Less", aligned(merge, places, layout), aligned(merge, limits, layout)
        )
        merge.graph.memo[key] = cast(merge.node, flags, INT32)
    given[slot] = holding(layout, merge.graph.memo[key])
    return replace(merge, inputs=given)
