"""ONNX's fused attention. The operator stays, and a mask of -inf hides the padded keys."""

import math
from typing import Any

import numpy as np

from dynshape._ir.broadcasting import broadcast_size
from dynshape._ir.dependence import GLOBAL, SEGMENTABLE
from dynshape._ir.facts import BOOL, DType, Leak, Tensor, finite
from dynshape._ir.node import Node
from dynshape._ir.registry import Trait, rule
from dynshape._ir.repairs import cast, filled, take, widened
from dynshape._rules.standard.heads import (
    ATTENTION,
    by_head,
    by_row,
    finite_padding,
    fits_scores,
    has_current_kernels,
    heads_joined,
    is_better_apart,
    keys_hidden,
    later,
    masked_rows_cleared,
    no_bias,
    nonempty,
    places,
    scores_of,
    shared,
    weighed,
)
from dynshape._rules.standard.limits import at_most
from dynshape._sizes import Size, at_bucket, at_least, call, equal, is_padded, position

_REVISED = 25  # From this opset on a mask is -inf, may be short, and may stand for all queries.
_ORDER = ("is_causal", "left_window_size", "right_window_size")


@rule("Attention", since=23, traits=ATTENTION | Trait.KEEPS_NAN)
def attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor | None]:
    flat, span = q.rank == 3, finite(q, k, v, bias, past_k, past_v)
    nonempty(node, q, k, v)
    q, k, v = (
        by_head(node, x, n) for x, n in ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
    )
    (batch, heads, queries, width), current = q.shape, has_current_kernels(node)
    ordered = is_causal or max(left_window_size, right_window_size) >= 0
    past = past_k.shape[2] if past_k else 0
    start: Size | Tensor = past
    if is_causal and k.shape[2] != queries and node.opset < _REVISED:
        # After a cache, and in old kernels without one, a single query sees every key.
        if not current:
            node.require(queries + past, ">=", 2)
        start = past + k.shape[2] * equal(queries, 1) * at_least(past, 1)
    if past_k and past_v:
        k, v = node.op("Concat", past_k, k, axis=2), node.op("Concat", past_v, v, axis=2)
    keys, presents = k.shape[2], [k, v]
    for pair in (
        *zip(k.shape[:3], v.shape, strict=False),
        (k.shape[0], batch),
        (k.shape[3], width),
    ):
        node.equal(*pair)
    node.depends(SEGMENTABLE, keys, queries if ordered else 1)
    node.depends(GLOBAL, width, heads, k.shape[1])
    scores = [batch, heads, queries, keys]
    bias = bias and _fitted(node, bias, scores)
    if lengths:
        node.equal(lengths.shape[0], batch)
    if lengths and past_k:
        raise Leak("versions of onnxruntime disagree on lengths for a cache that it extends")
    # Old kernels ignore the lengths, and apply the cap to the mask too.
    is_settled = current or not (lengths or (softcap and (bias or ordered)))
    is_moved = bool(lengths and ordered and (is_padded(queries) or is_padded(keys)))
    caps_padding = bool(softcap) and is_padded(keys) and not current
    is_apart = caps_padding or is_better_apart(node, k)
    is_apart &= is_settled and not node.wants(3) and not any(map(is_padded, [heads, width]))
    if lengths and (is_moved or is_apart):  # The last query lies at the last key that they leave.
        with node.repairing("place the queries by their real number", queries, keys):
            start = node.op("Sub", by_row(node, lengths), queries)
    if is_apart:
        with node.repairing("take the attention apart", queries, keys):
            own = _folded(node, bias, q.dtype, queries, keys, start) if bias or ordered else None
            y = _taken_apart(node, [q, k, v], own, lengths, may_hide_all=bool(bias or lengths))
            return [heads_joined(node, y) if flat else y, *presents]
    if caps_padding or (is_moved and not current):
        raise Leak("old versions of onnxruntime depart from ONNX for this form", queries, keys)
    lengths = lengths and at_most(node, lengths, keys)
    changes: dict[str, Any] = {"q_num_heads": None, "kv_num_heads": None}
    if is_causal and not (bias or past_k or lengths or node.wants(3)) and queries == keys:
        k, v = filled(node, k, 0, [2]), finite_padding(node, v, 2)  # No real query sees padding.
    elif is_padded(keys) or is_moved or (ordered and past_k):
        bias = keys_hidden(node, _folded(node, bias, q.dtype, queries, keys, start), keys)
        k, v = finite_padding(node, k, 2), finite_padding(node, v, 2)
        changes |= dict.fromkeys(_ORDER)
    q, k, v = _aligned(node, q, k, v, rescale=scale is None)
    shapes = [[*scores[:3], v.shape[3]], k.shape, v.shape, scores]
    y, _, _, weights = node.emit_all(shapes, q, k, v, bias, None, None, lengths, **changes)
    y = y.but(span=span)
    return [heads_joined(node, y) if flat else y, *presents, weights]


def _taken_apart(
    node: Node, qkv: list[Tensor], bias: Tensor | None, lengths: Tensor | None, may_hide_all: bool
) -> Tensor:
    (q, k, v), form = qkv, node.parameters
    scores = scores_of(node, q, k, form.get("scale"), form.get("softcap", 0))
    masked = _masked(node, q.dtype)
    if lengths:
        within = node.op("Less", places(node, k.shape[2], 3), by_row(node, lengths))
        bias = node.op("Where", within, bias or node.constant(0, q.dtype), masked)
    if not bias:
        return weighed(node, node.op("Softmax", scores), v)
    y = weighed(node, node.op("Softmax", node.op("Add", scores, widened(node, bias))), v)
    may_hide_all |= form.get("left_window_size", -1) >= 0
    if may_hide_all and has_current_kernels(node):
        return masked_rows_cleared(node, y, bias, masked)
    return y


def _masked(node: Node, dtype: DType) -> float:
    return -math.inf if node.opset >= _REVISED else float(np.finfo(dtype).min)


def _fitted(node: Node, bias: Tensor, scores: list[Size]) -> Tensor:
    """The node's own mask, with an element for each key."""
    if node.opset < _REVISED:
        fits_scores(node, bias, scores)
        return bias
    for size, full in zip(bias.shape[-2::-1], scores[-2::-1], strict=False):
        node.equal(broadcast_size(node, size, full), full)
    given, keys = bias.shape[-1], scores[-1]
    if isinstance(given, int) == isinstance(keys, int) and node.guess(given, keys):
        return bias
    node.require(given, "<=", keys)
    hidden = node.constant(False if bias.dtype == BOOL else -math.inf, bias.dtype)
    with node.repairing("extend the mask to all keys", given, keys):
        return node.op("Pad", bias, hidden, pads=[*[0] * (2 * bias.rank - 1), keys - given])


def _folded(
    node: Node, bias: Tensor | None, dtype: DType, queries: Size, keys: Size, start: Size | Tensor
) -> Tensor:
    """One float mask that stands for the node's own, its causal order and its window."""
    masked = _masked(node, dtype)
    causal, left, right = (node.parameters.get(name, -1) for name in _ORDER)

    def fold() -> Tensor:
        if bias and bias.dtype == BOOL:
            whole = node.op("Where", bias, node.constant(0, dtype), masked)
        else:
            whole = cast(node, bias, dtype) if bias else no_bias(node, queries, dtype)
        if causal > 0:
            whole = node.op("Where", later(node, queries, keys, start), masked, whole)
        if left >= 0:
            whole = node.op("Where", later(node, queries, keys, start, -left - 1), whole, masked)
        if right >= 0:
            whole = node.op("Where", later(node, queries, keys, start, right), masked, whole)
        return whole

    first = start.name if isinstance(start, Tensor) else start
    key = ("folded mask", bias and bias.name, dtype, queries, keys, first, causal, left, right)
    with node.repairing("mask the padded keys", queries, keys):
        return shared(node, key, fold)


def _aligned(
    node: Node, q: Tensor, k: Tensor, v: Tensor, rescale: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Repairs for the rare model whose heads vary in number or in width."""
    heads, groups, width = q.shape[1], k.shape[1], q.shape[3]
    if heads != groups:
        node.require(heads % groups, "==", 0, certain=True, real_only=True)
        if is_padded(heads) or is_padded(groups):
            k, v = (take(node, x, 1, position() * groups // heads, heads) for x in (k, v))
    q, k = filled(node, q, 0, [3]), filled(node, k, 0, [3])
    if rescale and is_padded(width):
        with node.repairing("scale by the real width", width):
            q = node.op("Mul", q, call("sqrt", call("divide", at_bucket(width), width)))
    return q, k, v
