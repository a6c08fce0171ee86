"""What every rule for attention is made of: heads, masks, and the steps that a kernel fuses.

Keys, values and scores pass only through other operators' rules, which see to their padding.
"""

import math
from collections.abc import Callable, Hashable, Sequence

from dynshape._compile.ir.broadcasting import broadcast_size
from dynshape._compile.ir.facts import FLOAT32, INT32, Axis, DType, Leak, Tensor, axes_of
from dynshape._compile.ir.merging.layouts import TensorLayout, Value
from dynshape._compile.ir.merging.moves import aligned, confined, expanded, holding, watched
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait
from dynshape._compile.ir.repairs import above_padding, cast, filled, mask, widened
from dynshape._sizes import Size, is_padded, position

# Each rule then names the axes that it mixes. Only a cache may be empty: see `nonempty`.
ATTENTION = Trait.POINTWISE | Trait.HEAVY | Trait.EMPTY | Trait.TAKES_MASK


def has_current_kernels(node: Node) -> bool:
    """Whether this is onnxruntime 1.32 or later. Older kernels differ among themselves."""
    return node.builder.target.release >= (1, 32)


def is_better_apart(node: Node, k: Tensor) -> bool:
    """Whether to take attention apart: the provider lacks it, or it would copy the cache."""
    return node.builder.target.lacks_fused or node.builder.caches.parts_of(k) is not None


def nonempty(node: Node, *tensors: Tensor) -> None:
    for size in (size for x in tensors for size in x.shape):
        node.require(size, ">=", 1)


def shared(node: Node, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """What `make` gives, computed once for all layers."""
    if key not in node.builder.memo:
        node.builder.memo[key] = make()
    return node.builder.memo[key]


def in_shape(node: Node, x: Tensor, *sizes: Size) -> Tensor:
    return x if x.shape == sizes else node.op("Reshape", x, shape=[*sizes])


def by_head(node: Node, x: Tensor, heads: Size) -> Tensor:
    """[batch, length, hidden] as [batch, heads, length, width]."""
    if x.rank == 4:
        return x
    batch, length, hidden = x.shape
    split = in_shape(node, x, batch, length, heads, hidden // heads)
    return node.op("Transpose", split, perm=[0, 2, 1, 3])


def heads_joined(node: Node, x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    joined = node.op("Transpose", x, perm=[0, 2, 1, 3])
    return in_shape(node, joined, batch, length, heads * width)


def scores_of(node: Node, q: Tensor, k: Tensor, scale: float | None, softcap: float = 0) -> Tensor:
    """[batch, heads, queries, keys], in single precision at least."""
    if scale is None:
        if not isinstance(width := q.shape[3], int):
            raise Leak("the width of its heads is not fixed", width)
        scale = 1 / math.sqrt(width)
    scaled = node.op("Mul", widened(node, q), scale / (softcap or 1))
    scores = _grouped(node, scaled, node.op("Transpose", widened(node, k), perm=[0, 1, 3, 2]))
    return node.op("Mul", node.op("Tanh", scores), softcap) if softcap else scores


def weighed(node: Node, weights: Tensor, v: Tensor) -> Tensor:
    return cast(node, _grouped(node, weights, widened(node, v)), v.dtype)


def _grouped(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """A product for each head. Heads that share `b` become further rows, so it is not repeated."""
    (batch, heads, rows, inner), groups = a.shape, b.shape[1]
    stacked = in_shape(node, a, batch, groups, heads // groups * rows, inner)
    return in_shape(node, node.op("MatMul", stacked, b), batch, heads, rows, b.shape[3])


def places(node: Node, count: Size, axis: int, start: Size | Tensor = 0) -> Tensor:
    """`count` positions along one axis of the scores. A tensor has a start for each row."""
    axes = [Axis(count if index == axis else 1) for index in range(4)]
    if isinstance(start, Tensor):
        return node.op("Add", places(node, count, axis), start)
    return node.builder.vector(position() + start, axes, INT32)


def by_row(node: Node, x: Tensor) -> Tensor:
    """One whole number for each row of the batch, shaped to broadcast to the scores."""
    return in_shape(node, cast(node, x, INT32), x.shape[0], 1, 1, 1)


def later(node: Node, queries: Size, keys: Size, start: Size | Tensor, by: int = 0) -> Tensor:
    """Whether a key lies more than `by` after a query, if the first query lies at `start`."""
    return node.op("Less", places(node, queries, 2, start), places(node, keys, 3, -by))


def finite_padding(node: Node, x: Tensor, axis: int) -> Tensor:
    """`x` with finite padding along an axis, so that a weight of 0 cancels it."""
    return x if not x.axes[axis].padded or node.builder.trust(x) else filled(node, x, 0, [axis])


def no_bias(node: Node, queries: Size, dtype: DType) -> Tensor:
    return node.builder.vector(0, [Axis(1), Axis(1), Axis(queries), Axis(1)], dtype, shown=False)


def keys_hidden(node: Node, bias: Tensor, keys: Size) -> Tensor:
    """`bias` for all `keys`, and -inf for the padded ones.

    A model's own mask cannot do that: its masked scores may be finite, so in a row that is masked
    all along, the padding would weigh as much as the real keys.
    """
    axes = bias.resized(-1, keys)

    def hide() -> Tensor:
        with node.repairing("mask the padded keys", keys):
            real, never = mask(node, axes, [bias.rank - 1]), node.constant([-math.inf], bias.dtype)
            return node.raw("Where", axes, real, above_padding(node, bias), never)

    return shared(node, ("hidden keys", bias.name, keys), hide) if is_padded(keys) else bias


def masked_rows_cleared(node: Node, x: Tensor, bias: Tensor, masked: float) -> Tensor:
    """`x` with 0 for each query whose `bias` is `masked` or less for every key."""

    def sees_a_key() -> Tensor:
        hidden = node.op("LessOrEqual", bias, masked)  # NaN hides no key, and so spreads.
        visible = cast(node, node.op("Not", hidden), FLOAT32)
        return node.op("Less", 0, node.op("ReduceSum", visible, axes=[bias.rank - 1]))

    return node.op("Where", shared(node, ("sees a key", bias.name, masked), sees_a_key), x, 0)


def fits_scores(node: Node, bias: Tensor, scores: Sequence[Size]) -> None:
    """Require a bias to fit the scores. It may broadcast over rows and heads only."""
    for back, (size, full) in enumerate(zip(bias.shape[::-1], scores[::-1], strict=False)):
        node.equal(size if back < 2 else broadcast_size(node, size, full), full)


def merged_with_bias(
    merge: MergeStep, slot: int, batch: Axis, queries: Axis, keys: Axis, causal: str
) -> list[Value]:
    """Merge an attention whose input number `slot` is a bias of [batch, heads, queries, keys]."""
    given = [*merge.inputs, *[None] * (slot + 1 - len(merge.inputs))]
    bias, others = given[slot], [x for index, x in enumerate(given) if x and index != slot]
    heads = bias.layout.axes[-3] if bias and bias.rank > 2 else Axis(1)
    scores = merge.batching.layout([batch, heads, queries, keys])
    if not scores.packed_axes and merge.is_plain:
        return merge.unchanged()
    if (
        any(x.lifted or (scores.packed_axes and x.is_per_segment) for x in others)
        or not merge.step.outputs[0]
    ):
        raise Leak("this form of it cannot take other sizes for each request")
    if scores.packed_axes:
        packed = scores.packed_axis(3)
        if not packed or any(len(each.parts) > 1 for x in others for each in x.layout.packed_axes):
            raise Leak("its queries and its keys are not packed alike")
        if queries != keys and merge.parameter(causal):
            raise Leak("its causal order counts from the start of the row")
        if merge.node.builder.target.saturates:
            raise Leak("on this provider, a large score of one request could outweigh its mask")
        bias = holding(scores, confined(merge, bias or _zero(merge), scores, packed, -math.inf))
    assert bias
    full = aligned(merge, bias, scores)
    if full.rank > scores.rank:
        raise Leak("its bias differs between requests, but it has no batch")
    shape = [*[1] * (4 - full.rank), *full.shape[:-2], *merge.batching.allocated(scores, 1)[2:]]
    tensors = [x.tensor if x else None for x in given]
    tensors[slot] = expanded(merge, full, shape)
    layouts = [
        merge.layout(*(x.layout for x in others), output=i) for i in range(len(merge.results))
    ]
    y, *rest = merge.again(tensors, layouts)
    return [watched(merge, y) if scores.packed_axes else y, *rest]


def _zero(merge: MergeStep) -> Value:
    return Value(TensorLayout(axes_of([1])), merge.node.constant([0], merge.results[0].dtype))
