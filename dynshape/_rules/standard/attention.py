"""Fused attention. The operator stays, and a mask of -inf hides the padded keys.

A model's own mask cannot do that: its masked scores are finite, so in a row that is masked all
along, the padding would weigh as much as the real keys.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, helper

from dynshape._ir.broadcasting import broadcast_size
from dynshape._ir.dependence import GLOBAL, SEGMENTABLE
from dynshape._ir.facts import INT32, Axis, DType, Leak, Tensor, finite
from dynshape._ir.inference import function_body
from dynshape._ir.node import Node
from dynshape._ir.registry import Trait, rule
from dynshape._ir.repairs import above_padding, filled, mask, take
from dynshape._rules.standard.limits import at_most, table_rows
from dynshape._rules.standard.reshape import reshaped
from dynshape._sizes import Size, at_bucket, call, is_padded, position

# Each rule then names the axes that it mixes. Only a cache may be empty: see `nonempty`.
ATTENTION = Trait.POINTWISE | Trait.HEAVY | Trait.EMPTY | Trait.TAKES_MASK


def nonempty(node: Node, *tensors: Tensor) -> None:
    for size in (size for x in tensors for size in x.shape):
        node.require(size, ">=", 1)


def expanded(node: Node, *inputs: Tensor | None) -> list[Tensor | None]:
    """The node by ONNX's own definition of it."""
    names = [f"input{index}" if x else "" for index, x in enumerate(inputs)]
    outputs = [f"output{index}" if wanted else "" for index, wanted in enumerate(node.wanted)]
    proto = helper.make_node(node.type, names, outputs)
    proto.attribute.extend(a for a in node.originals.values() if isinstance(a, AttributeProto))
    if (body := function_body(node.operator, proto, inputs)) is None:
        raise Leak("ONNX does not define it by simpler operators")
    with node.repairing("take it apart", *(size for x in inputs if x for size in x.shape)):
        made = iter(node.inline(body, [x for x in inputs if x]))
    return [next(made) if wanted else None for wanted in node.wanted]


def by_head(node: Node, x: Tensor, heads: Size) -> Tensor:
    """[batch, length, hidden] as [batch, heads, length, width]."""
    if x.rank == 4:
        return x
    batch, length, hidden = x.shape
    split = reshaped(node, x, [batch, length, heads, hidden // heads])
    return node.op("Transpose", split, perm=[0, 2, 1, 3])


def heads_joined(node: Node, x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    joined = node.op("Transpose", x, perm=[0, 2, 1, 3])
    return reshaped(node, joined, [batch, length, heads * width])


def finite_padding(node: Node, x: Tensor, axis: int) -> Tensor:
    """`x` with finite padding along an axis, so that a weight of 0 cancels it."""
    return x if not x.axes[axis].padded or node.builder.trust(x) else filled(node, x, 0, [axis])


def later(node: Node, queries: Size, keys: Size, offset: Size) -> Tensor:
    """[queries, keys]: whether a key's position exceeds the query's by more than `offset`."""
    rows = node.builder.vector(position() + offset, [Axis(queries), Axis(1)], INT32)
    return node.op("Less", rows, node.builder.vector(position(), [Axis(1), Axis(keys)], INT32))


def no_bias(node: Node, queries: Size, dtype: DType, rank: int = 2) -> Tensor:
    axes = [*[Axis(1)] * (rank - 2), Axis(queries), Axis(1)]
    return node.builder.vector(0, axes, dtype, shown=False)


def keys_hidden(node: Node, bias: Tensor, keys: Size) -> Tensor:
    """`bias` for all `keys`, and -inf for the padded ones. Every layer shares the result."""
    axes = bias.resized(-1, keys)
    if not is_padded(keys):
        return bias
    if (key := ("hidden keys", bias.name, keys)) not in node.builder.memo:
        with node.repairing("mask the padded keys", keys):
            real, never = mask(node, axes, [bias.rank - 1]), node.constant([-math.inf], bias.dtype)
            node.builder.memo[key] = node.raw("Where", axes, real, above_padding(node, bias), never)
    return node.builder.memo[key]


def fits_scores(node: Node, bias: Tensor, scores: Sequence[Size]) -> None:
    """A bias is broadcast over rows and heads, but never over queries or keys."""
    for back, (size, full) in enumerate(zip(bias.shape[::-1], scores[::-1], strict=False)):
        node.equal(size if back < 2 else broadcast_size(node, size, full), full)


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
    given, flat = (q, k, v, bias, past_k, past_v, lengths), q.rank == 3
    nonempty(node, q, k, v)
    q, k, v = (
        by_head(node, x, n) for x, n in ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
    )
    (batch, heads, queries, width), past = q.shape, past_k.shape[2] if past_k else 0
    ordered = is_causal or max(left_window_size, right_window_size) >= 0
    if is_causal and k.shape[2] != queries:
        node.require(queries, ">=", 2)  # Versions of onnxruntime disagree on a single query.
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
    if bias:
        fits_scores(node, bias, scores)
    if softcap and is_padded(keys):
        if bias or ordered or lengths:
            raise Leak(
                "versions of onnxruntime disagree on whether its cap applies to a mask", keys
            )
        return expanded(node, *given)
    if lengths:
        node.equal(lengths.shape[0], batch)
        lengths = at_most(node, lengths, keys)
    changes: dict[str, Any] = {"q_num_heads": None, "kv_num_heads": None}
    if lengths and ordered:
        if past_k or is_padded(queries) or is_padded(keys):
            raise Leak("versions of onnxruntime disagree on where its queries lie", queries, keys)
    elif is_causal and not (bias or past_k or node.wants(3)) and queries == keys:
        k, v = (
            filled(node, k, 0, [2]),
            finite_padding(node, v, 2),
        )  # No real query sees a padded key.
    elif is_padded(keys) or (ordered and past_k):
        bias = keys_hidden(node, _folded(node, bias, q.dtype, queries, keys, past), keys)
        k, v = finite_padding(node, k, 2), finite_padding(node, v, 2)
        changes |= dict.fromkeys(("is_causal", "left_window_size", "right_window_size"))
    span = finite(q, k, v, given[3])
    q, k, v = _aligned(node, q, k, v, rescale=scale is None)
    shapes = [[*scores[:3], v.shape[3]], k.shape, v.shape, scores]
    y, _, _, weights = node.emit_all(shapes, q, k, v, bias, None, None, lengths, **changes)
    y = y.but(span=span)
    return [heads_joined(node, y) if flat else y, *presents, weights]


def _folded(
    node: Node, bias: Tensor | None, dtype: DType, queries: Size, keys: Size, past: Size
) -> Tensor:
    """One float mask that stands for the node's own, its causal order and its window."""
    masked = float(np.finfo(dtype).min)
    with node.repairing("mask the padded keys", keys, past):
        if bias and not bias.is_float:
            bias = node.op("Where", bias, node.constant(0, dtype), masked)
        bias = bias or no_bias(node, queries, dtype)
        if node.parameters.get("is_causal"):
            bias = node.op("Where", later(node, queries, keys, past), masked, bias)
        if (left := node.parameters.get("left_window_size", -1)) >= 0:
            bias = node.op("Where", later(node, queries, keys, past - left - 1), bias, -math.inf)
        if (right := node.parameters.get("right_window_size", -1)) >= 0:
            bias = node.op("Where", later(node, queries, keys, past + right), -math.inf, bias)
    return bias


def _aligned(
    node: Node, q: Tensor, k: Tensor, v: Tensor, rescale: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Repairs for the rare model whose heads vary in number or in width."""
    heads, shared, width = q.shape[1], k.shape[1], q.shape[3]
    if heads != shared:
        node.require(heads % shared, "==", 0, certain=True, real_only=True)
        if is_padded(heads) or is_padded(shared):
            k, v = (take(node, x, 1, position() * shared // heads, heads) for x in (k, v))
    q, k = filled(node, q, 0, [3]), filled(node, k, 0, [3])
    if rescale and is_padded(width):
        with node.repairing("scale by the real width", width):
            q = node.op("Mul", q, call("sqrt", call("divide", at_bucket(width), width)))
    return q, k, v


@rule("RotaryEmbedding", since=23, traits=Trait.POINTWISE)
def rotary(
    node: Node, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, **form: int
) -> Sequence[Tensor | None]:
    if any(is_padded(each.shape[-1]) for each in (x, cos, sin)):
        return expanded(node, x, cos, sin, positions)
    for pair in zip(cos.shape, sin.shape, strict=True):
        node.equal(*pair)
    for pair in zip((positions or cos).shape[:2], (x.shape[0], x.shape[-2]), strict=True):
        node.equal(*pair)
    if positions:
        positions = table_rows(node, positions, cos.shape[0])
        node.require(x.shape[-2], "<=", cos.shape[0])
    return [node.emit(x.axes, x, cos, sin, positions).but(span=finite(x, cos, sin))]
