"""onnxruntime's own attention operators.

They stay fused, with a bias that hides the padded keys. One with a cache, or with no input for a
bias, is taken apart, so that the rules of Concat, Softmax and MatMul repair it.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from dynshape._ir.dependence import GLOBAL, SEGMENTABLE
from dynshape._ir.facts import FLOAT32, INT32, Axis, Leak, Tensor, finite
from dynshape._ir.node import Node
from dynshape._ir.registry import MICROSOFT, Trait, rule
from dynshape._ir.repairs import cast, filled, take
from dynshape._rules.standard.attention import (
    ATTENTION,
    by_head,
    finite_padding,
    fits_scores,
    heads_joined,
    keys_hidden,
    later,
    no_bias,
    nonempty,
)
from dynshape._rules.standard.layout import sliced
from dynshape._rules.standard.limits import at_most, table_rows
from dynshape._rules.standard.reshape import reshaped
from dynshape._sizes import Size, at_bucket, is_padded, position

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
    past_present_share_buffer: int = 0,
) -> list[Tensor]:
    _plain_form(node, x, weights)
    widths: Sequence[Size] = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    if past or node.wants(1):
        if past and bias:
            raise Leak("onnxruntime refuses a cache together with a bias")
        with node.repairing("take the attention apart", *x.shape, *(past.shape if past else ())):
            return _from_projection(
                node, node.op("MatMul", x, weights), offsets, widths, mask, past, bias
            )
    batch, length, _ = x.shape
    span = finite(x, weights, bias)
    mask, bias = _hiding(node, x, mask, bias, length)
    y = node.emit(
        [batch, length, widths[2]], finite_padding(node, x, 1), weights, offsets, mask, None, bias
    )
    return [y.but(span=span)]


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
    _plain_form(node, x, weights)
    width = weights.shape[1] // 3
    if not (past or node.wants(1) or is_padded(x.shape[1])):
        mask, _ = _hiding(node, x, mask, None, x.shape[1])
        inputs = x, weights, offsets, x_scale, weight_scale, mask, x_zero, weight_zero
        y = node.emit([*x.shape[:2], width], *inputs)
        return [y.but(dtype=offsets.dtype, span=finite(x_scale))]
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
    node.depends(GLOBAL, q.shape[2], k.shape[-1], v.shape[-1])
    if unidirectional:
        node.require(q.shape[1], "==", k.shape[-2])
    if not (past_k or any(node.wanted[1:])):
        span = finite(q, k, v, bias)
        mask, bias = _hiding(node, q, mask, bias, k.shape[-2])
        width = v.shape[2] if v.rank == 3 else v.shape[1] * v.shape[3]
        k, v = finite_padding(node, k, -2), finite_padding(node, v, -2)
        return [node.emit([*q.shape[:2], width], q, k, v, offsets, mask, bias).but(span=span)]
    if k.rank != 3 or (past_k and not (past_v and node.wants(1) and node.wants(2))):
        raise Leak("its rule does not know this form of cache")
    with node.repairing("take the attention apart", k.shape[1], past_k.shape[2] if past_k else 1):
        if offsets:
            parts = _cut(node, offsets, [x.shape[2] for x in (q, k, v)])
            q, k, v = (node.op("Add", *pair) for pair in zip((q, k, v), parts, strict=True))
        return _taken_apart(node, [q, k, v], [past_k, past_v], mask, bias)


def _plain_form(node: Node, x: Tensor, weights: Tensor) -> None:
    nonempty(node, x)
    if node.parameters.get("do_rotary") or node.parameters.get("past_present_share_buffer"):
        raise Leak("it rotates its keys, or writes its cache in place")
    if weights.padded_axes:
        raise Leak("its weights are padded", *weights.shape)
    node.equal(x.shape[2], weights.shape[0])
    node.depends(GLOBAL, *weights.shape)


def _hiding(
    node: Node, q: Tensor, mask: Tensor | None, bias: Tensor | None, keys: Size
) -> tuple[Tensor | None, Tensor | None]:
    """The mask and the bias for the fused operator."""
    scores = [q.shape[0], node.parameters["num_heads"], q.shape[1], keys]
    node.depends(SEGMENTABLE, keys)
    if mask:
        _fits(node, mask, scores)
        mask = filled(node, mask, 0) if mask.rank == 1 else mask  # A negative length fails.
    if bias:
        fits_scores(node, bias, scores)
    if is_padded(keys):
        bias = keys_hidden(node, bias or no_bias(node, q.shape[1], q.dtype, rank=4), keys)
    return mask, bias


def _fits(node: Node, mask: Tensor, scores: Sequence[Size]) -> None:
    """A mask has a length for each row, a flag for each key, or one for each query and key."""
    batch, _, queries, keys = scores
    forms = {1: [batch], 2: [batch, keys], 3: [batch, queries, keys]}
    if mask.rank not in forms:
        raise Leak("its rule does not know this form of mask")
    for size, expected in zip(mask.shape, forms[mask.rank], strict=True):
        if not node.guess(size, expected):  # The operator has other forms, of other sizes.
            node.require(size, "==", expected)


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
    """For the operators whose cache stacks keys and values in one tensor."""
    qkv = _cut(node, node.op("Add", projection, offsets) if offsets else projection, widths)
    pasts: list[Tensor | None] = [None, None]
    if past:
        node.equal(past.shape[0], 2)
        halves = (past.resized(0, 1)[1:] for _ in range(2))
        pasts = [
            node.raw("Gather", axes, past, node.constant(index, INT32)).but(span=past.span)
            for index, axes in enumerate(halves)
        ]
    y, *presents = _taken_apart(node, qkv, pasts, mask, bias)
    if not node.wants(1):
        return [y]
    return [y, node.op("Concat", *(reshaped(node, x, [1, *x.shape]) for x in presents), axis=0)]


def _taken_apart(
    node: Node,
    qkv: Sequence[Tensor],
    pasts: Sequence[Tensor | None],
    mask: Tensor | None,
    bias: Tensor | None,
) -> list[Tensor]:
    given = node.parameters
    q, k, v = (by_head(node, x, given["num_heads"]) for x in qkv)
    k, v = (node.op("Concat", p, x, axis=2) if p else x for p, x in zip(pasts, (k, v), strict=True))
    (batch, _, queries, width), keys = q.shape, k.shape[2]
    if not isinstance(width, int):
        raise Leak("the width of its heads is not fixed", width)
    scaled = node.op("Mul", cast(node, q, FLOAT32), given.get("scale") or 1 / math.sqrt(width))
    turned = node.op("Transpose", cast(node, k, FLOAT32), perm=[0, 1, 3, 2])
    scores = node.op("MatMul", scaled, turned)
    added = None
    if mask:
        _fits(node, mask, scores.shape)
        flags = reshaped(node, mask, [batch, 1, *(1, 1, *mask.shape[1:])[-2:]])
        floor = 0 if mask.rank > 1 else node.builder.vector(position(), [Axis(keys)], INT32)
        masked = node.constant(given.get("mask_filter_value", _MASKED), FLOAT32)
        added = node.op("Where", node.op("Less", floor, flags), 0, masked)
    if given.get("unidirectional"):
        never = node.constant(np.finfo(FLOAT32).min, FLOAT32)
        added = node.op("Where", later(node, queries, keys, keys - queries), never, added or 0)
    if bias:
        fits_scores(node, bias, scores.shape)
        bias = cast(node, bias, FLOAT32)
        added = node.op("Add", added, bias) if added else bias
    weights = node.op("Softmax", node.op("Add", scores, added) if added else scores, axis=3)
    y = node.op("MatMul", weights, cast(node, v, FLOAT32))
    return [heads_joined(node, cast(node, y, q.dtype)), k, v]


@rule("GroupQueryAttention", domain=MICROSOFT, traits=ATTENTION)
def grouped_attention(
    node: Node,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_k: Tensor | None,
    past_v: Tensor | None,
    lasts: Tensor,
    total: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
) -> list[Tensor]:
    """It takes each row's last position, so it skips padding itself.

    But it tells a prompt from a step by their shapes, so each of the two gets its own graph.
    """
    nonempty(node, q)
    (batch, length, hidden), past = q.shape, past_k.shape[2] if past_k else 0
    width = hidden // (num_heads if k else num_heads + 2 * kv_num_heads)
    cache = [batch, kv_num_heads, past + length, width]
    if is_padded(hidden) or total.value is None or not node.guess(total.value.item(), cache[2]):
        raise Leak("its width is padded, or its cache does not grow by the new tokens")
    new, old = [batch, length, kv_num_heads * width], [*cache[:2], past, width]
    for x, shape in ((k, new), (v, new), (past_k, old), (past_v, old)):
        for pair in zip(x.shape if x else shape, shape, strict=True):
            node.equal(*pair)
    node.equal(lasts.shape[0], batch)
    node.depends(GLOBAL, length, past, hidden)
    if node.decide(past, 1, real_only=True):
        if length != 1 and (
            isinstance(length, int) or node.builder.witnessed(length) not in (1, None)
        ):
            raise Leak("it adds several tokens to a cache", length, past)
        node.require(length, "==", 1, real_only=True)
        q, k, v = (
            sliced(node, q, 1, 0, 1),
            k and sliced(node, k, 1, 0, 1),
            v and sliced(node, v, 1, 0, 1),
        )
        cache[2] = past + 1
    else:
        q, k, v = (
            finite_padding(node, q, 1),
            k and finite_padding(node, k, 1),
            v and finite_padding(node, v, 1),
        )
        past_k, past_v, cache[2] = None, None, length
    for table in filter(None, (cos, sin)):
        node.require(cache[2], "<=", table.shape[0])
        node.require(table.shape[0], "==", at_bucket(table.shape[0]))
    lasts = at_most(node, lasts, cache[2] - 1)
    total = node.constant(np.full(total.value.shape, at_bucket(cache[2]), object), INT32)
    shapes = [[batch, q.shape[1], num_heads * width], cache, cache]
    y, *presents = node.emit_all(shapes, q, k, v, past_k, past_v, lasts, total, cos, sin)
    # Under the sizes that the rest of the graph knows, which are equal for this request.
    presents = [_renamed(node, x, 2, past + length) for x in presents[: len(node.wanted) - 1]]
    return [_renamed(node, y, 1, length), *presents]


def _renamed(node: Node, x: Tensor, axis: int, size: Size) -> Tensor:
    return x if x.shape[axis] == size else take(node, x, axis, position(), size)


@rule("RotaryEmbedding", domain=MICROSOFT, traits=Trait.POINTWISE)
def rotary(
    node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, **form: float
) -> Tensor:
    batch, length = x.shape[0], x.shape[-2]
    if form.get("is_packed_batching") or any(is_padded(t.shape[-1]) for t in (x, cos, sin)):
        raise Leak("its rows are packed, or its width is padded")
    node.equal(cos.shape[0], sin.shape[0])
    node.require(length, "<=", cos.shape[0])
    if positions.rank < 2:  # The first position alone: those of the padding might pass the table.
        for size in positions.shape:
            node.equal(size, 1)
        with node.repairing("spell out the positions", length):
            steps = node.builder.vector(position(), [Axis(length)], positions.dtype)
            positions = node.op("Expand", node.op("Add", steps, positions), shape=[batch, length])
    for pair in zip(positions.shape, (batch, length), strict=True):
        node.equal(*pair)
    y = node.emit(x.axes, x, table_rows(node, positions, cos.shape[0]), cos, sin)
    return y.but(span=finite(x, cos, sin))
