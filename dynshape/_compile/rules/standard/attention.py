"""ONNX's fused attention.

The operator stays, and a mask of -inf hides the padded keys. On a cache that stays in place, or
where its kernel cannot take such a mask, it is taken apart.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dynshape._compile.ir.broadcasting import broadcast_size
from dynshape._compile.ir.dependence import GLOBAL, SEGMENTABLE
from dynshape._compile.ir.facts import BOOL, FLOAT32, DType, Leak, Tensor, finite
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import cast, filled, take, widened
from dynshape._compile.rules.standard.heads import (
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
    merged_with_bias,
    no_bias,
    nonempty,
    places,
    scores_of,
    shared,
    weighed,
)
from dynshape._compile.rules.standard.index import at_most
from dynshape._sizes import Size, at_bucket, at_least, call, equal, is_padded, position

_REVISED = 25  # From this opset on a mask is -inf, may be short, and may stand for all queries.
_ORDER = ("is_causal", "left_window_size", "right_window_size")


@dataclass(frozen=True)
class _Operands:
    """By head, with the cache in front of the new keys and values."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    lengths: Tensor | None  # How many keys each row has. Its last query lies at the last of them.
    start: Size  # Otherwise, the place of the first query among the keys.

    @property
    def queries(self) -> Size:
        return self.q.shape[2]

    @property
    def keys(self) -> Size:
        return self.k.shape[2]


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
    if lengths and past_k:
        raise Leak("versions of onnxruntime disagree on lengths for a cache that it extends")
    q = by_head(node, q, q_num_heads)
    k, v = (by_head(node, x, kv_num_heads) for x in (k, v))
    start = _first_place(node, q.shape[2], k.shape[2], past_k.shape[2] if past_k else 0)
    if past_k and past_v:
        k, v = node.op("Concat", past_k, k, axis=2), node.op("Concat", past_v, v, axis=2)
    given = _checked(node, _Operands(q, k, v, bias, lengths, start))
    if _is_taken_apart(node, given):
        with node.repairing("take the attention apart", given.queries, given.keys):
            y, weights = _taken_apart(node, given), None
    else:
        y, weights = _fused(node, given)
        y = y.but(span=span)
    return [heads_joined(node, y) if flat else y, k, v, weights]


def _first_place(node: Node, queries: Size, new_keys: Size, past: Size) -> Size:
    if not node.parameters.get("is_causal") or new_keys == queries or node.opset >= _REVISED:
        return past
    # After a cache, and in old kernels without one too, a single query sees every key.
    if not has_current_kernels(node):
        node.require(queries + past, ">=", 2)
    return past + new_keys * equal(queries, 1) * at_least(past, 1)


def _checked(node: Node, given: _Operands) -> _Operands:
    """State what the operator needs of its sizes, and what it mixes."""
    (batch, heads, queries, width), k = given.q.shape, given.k
    for pair in zip(k.shape[:3], given.v.shape, strict=False):
        node.equal(*pair)
    node.equal(k.shape[0], batch)
    node.equal(k.shape[3], width)
    if given.lengths:
        node.equal(given.lengths.shape[0], batch)
    node.depends(SEGMENTABLE, given.keys, queries if _is_ordered(node) else 1)
    node.depends(GLOBAL, width, heads, k.shape[1])
    scores = [batch, heads, queries, given.keys]
    return replace(given, bias=given.bias and _fitted(node, given.bias, scores))


def _is_ordered(node: Node) -> bool:
    causal, left, right = (node.parameters.get(name, -1) for name in _ORDER)
    return bool(causal > 0 or max(left, right) >= 0)


def _is_taken_apart(node: Node, given: _Operands) -> bool:
    if node.wants(3) or any(map(is_padded, [*given.q.shape[1::2], given.k.shape[1]])):
        return False
    if has_current_kernels(node):
        return is_better_apart(node, given.k)
    # Old kernels ignore the lengths, and apply a cap to the mask as well.
    is_capped = node.parameters.get("softcap")
    if given.lengths or (is_capped and (given.bias or _is_ordered(node))):
        return False
    return is_better_apart(node, given.k) or bool(is_capped and is_padded(given.keys))


def _fused(node: Node, given: _Operands) -> tuple[Tensor, Tensor]:
    """The result and the scores."""
    q, k, v, bias, lengths = given.q, given.k, given.v, given.bias, given.lengths
    queries, keys, form = given.queries, given.keys, node.parameters
    # The kernel would place the queries by the bucket's sizes, or without the cache.
    is_moved = _is_ordered(node) and (given.start != 0 or bool(lengths and is_padded(queries)))
    changes: dict[str, Any] = {"q_num_heads": None, "kv_num_heads": None}
    if not has_current_kernels(node):
        _refuse_old_forms(node, given)
    is_triangle = form.get("is_causal") and queries == keys and not is_moved
    if is_triangle and not (bias or lengths or node.wants(3)):
        k, v = filled(node, k, 0, [2]), finite_padding(node, v, 2)  # No real query sees padding.
    elif is_padded(keys) or is_moved:
        bias = keys_hidden(node, _folded(node, given), keys)
        k, v = finite_padding(node, k, 2), finite_padding(node, v, 2)
        changes |= dict.fromkeys(_ORDER)
    q, k, v = _aligned(node, q, k, v, rescale="scale" not in form)
    shapes = [[*q.shape[:3], v.shape[3]], k.shape, v.shape, [*q.shape[:3], keys]]
    lengths = lengths and at_most(node, lengths, keys)
    # The cache is joined already, and an old kernel refuses to return one that it was not given.
    bare = replace(node, wanted=[node.wants(0), *[False, False, True] * node.wants(3)])
    y, _, _, scores = bare.emit_all(shapes, q, k, v, bias, None, None, lengths, **changes)
    return y, scores


def _refuse_old_forms(node: Node, given: _Operands) -> None:
    queries, keys = given.queries, given.keys
    if given.lengths and _is_ordered(node) and (is_padded(queries) or is_padded(keys)):
        raise Leak("old versions of onnxruntime disagree on where its queries lie", queries, keys)
    is_folded = is_padded(keys) or given.start != 0
    if node.wants(3) and (given.bias or _is_ordered(node)) and is_folded:
        raise Leak("old versions of onnxruntime give its masked scores values of their own", keys)
    lacks_a_mask = given.q.dtype != FLOAT32 and (given.lengths or node.wants(3))
    if is_padded(keys) and (node.parameters.get("softcap") or lacks_a_mask):
        raise Leak("old versions of onnxruntime cannot mask the keys of this form", keys)


def _taken_apart(node: Node, given: _Operands) -> Tensor:
    form, masked = node.parameters, _masked(node, given.q.dtype)
    scores = scores_of(node, given.q, given.k, form.get("scale"), form.get("softcap", 0))
    if not (given.bias or given.lengths or _is_ordered(node)):
        return weighed(node, node.op("Softmax", scores), given.v)
    bias = _folded(node, given)
    if given.lengths:
        within = node.op("Less", places(node, given.keys, 3), by_row(node, given.lengths))
        bias = node.op("Where", within, bias, masked)
    y = weighed(node, node.op("Softmax", node.op("Add", scores, widened(node, bias))), given.v)
    may_hide_all = given.bias or given.lengths or form.get("left_window_size", -1) >= 0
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


def _folded(node: Node, given: _Operands) -> Tensor:
    """One float mask that stands for the node's own, its causal order and its window."""
    bias, lengths, queries, keys = given.bias, given.lengths, given.queries, given.keys
    dtype, masked = given.q.dtype, _masked(node, given.q.dtype)
    causal, left, right = (node.parameters.get(name, -1) for name in _ORDER)

    def fold() -> Tensor:
        start = node.op("Sub", by_row(node, lengths), queries) if lengths else given.start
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

    names = [x and x.name for x in (bias, lengths)]
    key = ("folded mask", *names, dtype, queries, keys, given.start, causal, left, right)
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


@merging_rule("Attention")
def merge_attention(merge: MergeStep, q: Value, k: Value, *rest: Value | None) -> list[Value]:
    if q.rank != 4:
        return _only_stacked(merge)
    return merged_with_bias(
        merge, 3, q.layout.axes[0], q.layout.axes[2], k.layout.axes[2], causal="is_causal"
    )


def _only_stacked(merge: MergeStep) -> list[Value]:
    if any(x.layout.packed_axes for x in merge.inputs if x):
        raise Leak("it is not in the form that its repair gives it")
    return merge.unchanged()
