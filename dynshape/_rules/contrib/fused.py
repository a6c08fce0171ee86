"""What onnxruntime's optimisers and quantisers fuse: norms, products and quantised operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dynshape._ir.broadcasting import broadcast, broadcast_size
from dynshape._ir.dependence import GLOBAL, SEGMENTABLE
from dynshape._ir.facts import FINITE, FLOAT32, INT32, Axis, Leak, Tensor, finite
from dynshape._ir.node import Node
from dynshape._ir.registry import MICROSOFT, Trait, rule
from dynshape._ir.repairs import filled, filled_with
from dynshape._rules.standard.contraction import (
    CONTRACTION,
    contracted,
    gemm,
    matrix_product,
    zeroed,
)
from dynshape._rules.standard.index import in_range
from dynshape._rules.standard.limits import at_most
from dynshape._rules.standard.reduce import reduced
from dynshape._rules.standard.window import convolved, sweeps
from dynshape._sizes import is_padded

_ROWWISE = Trait.POINTWISE | Trait.MERGED  # Each rule then names the axes that it mixes.


def fixed(node: Node, *weights: Tensor | None) -> None:
    """Insist that these have no padding."""
    sizes = [size for each in weights if each for size in each.shape]
    node.depends(GLOBAL, *sizes)
    if any(map(is_padded, sizes)):
        raise Leak("its weights are padded", *sizes)


@rule("SimplifiedLayerNormalization", traits=_ROWWISE | Trait.KEEPS_NAN)
def root_mean_square(
    node: Node,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    fixed(node, scale, x.but(axes=x.axes[axis:]))
    y, inverse = node.emit_all([x.axes, reduced(x, range(x.axis(axis), x.rank))], x, scale)
    return [
        y.but(dtype=scale.dtype, span=finite(x, scale) if epsilon else None),
        inverse.but(dtype=FLOAT32),
    ]


@rule(
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
    domain=MICROSOFT,
    traits=_ROWWISE | Trait.KEEPS_NAN,
)
def skip_norm(
    node: Node, x: Tensor, skip: Tensor, *weights: Tensor | None, epsilon: float = 1e-12
) -> list[Tensor]:
    fixed(node, *weights)
    (x, skip, _), axes = broadcast(node, [x, skip, weights[0] or x])
    for size, full in zip(x.shape, axes, strict=True):
        node.equal(size, full.size)
    # The kernel repeats `skip` as a block, which is broadcasting only along the first axis.
    for size, full in zip(skip.shape[:-3:-1], axes[::-1], strict=False):
        node.require(size, "==", full.size)
    rows = [*axes[:-1], Axis(1)]
    y, mean, inverse, total = node.emit_all([axes, rows, rows, axes], x, skip, *weights)
    span = finite(x, skip, *weights)
    statistics = (each.but(dtype=FLOAT32) for each in (mean, inverse))
    return [y.but(span=span if epsilon else None), *statistics, total.but(span=span)]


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
    """Zeros in the padding are in range of any table, and add nothing to a mask's count."""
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


@rule("MatMulNBits", "MatMulBnb4", domain=MICROSOFT, traits=CONTRACTION)
def packed_matmul(
    node: Node, a: Tensor, *weights: Tensor | None, K: int, N: int, **packing: int
) -> Tensor:
    fixed(node, *weights)
    if not packing.get("transB", 1):
        raise Leak("its weights are transposed")
    node.across(a, [-1])
    node.equal(a.shape[-1], K)
    return node.emit(a.resized(-1, N), a, *weights).but(span=finite(a, *weights))


@rule("GatherBlockQuantized", domain=MICROSOFT, traits=_ROWWISE)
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


@rule("FusedMatMul", "TransposeMatMul", domain=MICROSOFT, traits=CONTRACTION)
def fused_matmul(node: Node, a: Tensor, b: Tensor, *, alpha: float = 1, **flags: int) -> Tensor:
    if unknown := flags.keys() - {"transA", "transB", "transBatchA", "transBatchB"}:
        raise Leak(f"its rule does not know the attribute {min(unknown)!r}")
    if min(a.rank, b.rank) < 2:
        raise Leak("it multiplies by a vector")
    node.pointwise(a, b)  # But for the axes that `matrix_product` names.
    # The kernel's own transposes are free, so only the facts are turned.
    orders = [_order(x.rank, flags, side) for x, side in ((a, "A"), (b, "B"))]
    turned = [node.op("Transpose", x, perm=order) for x, order in zip((a, b), orders, strict=True)]
    left, right, axes = matrix_product(node, *turned)
    if left is not turned[0] or right is not turned[1]:
        y = node.emit(axes, *zeroed(node, left, -1, right, -2), **dict.fromkeys(flags))
    else:
        y = node.emit(axes, *zeroed(node, a, orders[0][-1], b, orders[1][-2]))
    return y.but(span=finite(a, b))


def _order(rank: int, flags: dict[str, int], side: str) -> list[int]:
    order = [*range(1, rank - 1), 0, rank - 1] if flags.get(f"transBatch{side}") else [*range(rank)]
    return [*order[:-2], *order[:-3:-1]] if flags.get(f"trans{side}") else order


@rule("FusedGemm", domain=MICROSOFT, traits=CONTRACTION)
def fused_gemm(
    node: Node, *inputs: Tensor, transA: int = 0, transB: int = 0, **rest: Any
) -> Tensor:
    y: Tensor = gemm(node, *inputs, transA=transA, transB=transB)
    return y


@rule("FusedConv", domain=MICROSOFT, traits=Trait.HEAVY)
def fused_conv(
    node: Node,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    **form: Any,
) -> Tensor:
    source, shape, changes = convolved(node, x, w)
    node.pointwise(z)
    for pair in zip(z.shape if z else shape, shape, strict=True):
        node.equal(*pair)
    return node.emit(shape, source, w, bias, z, **changes).but(span=finite(x, w, bias, z))


@rule("DynamicQuantizeMatMul", domain=MICROSOFT, traits=Trait.MERGED | Trait.HEAVY)
def dynamic_matmul(node: Node, a: Tensor, b: Tensor, *rest: Tensor | None) -> Tensor:
    """The range of `a` always takes in zero, so zeros in the padding do not widen it."""
    fixed(node, b, *rest)
    node.across(a, range(a.rank))
    a, b, axes = matrix_product(node, a, b)
    return node.emit(axes, filled(node, a, 0), b, *rest).but(span=finite(a, *rest))


@rule("DynamicQuantizeLSTM", domain=MICROSOFT, traits=Trait.HEAVY)
def dynamic_lstm(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    *rest: Tensor | None,
    **cell: Any,
) -> list[Tensor]:
    steps, batch, features = x.shape
    if is_padded(batch):
        raise Leak("it quantises the states of all rows together", batch)
    fixed(node, w, r, bias, lengths, *rest)
    node.equal(features, w.shape[1])
    state = [r.shape[0], batch, r.shape[1]]
    if lengths:
        lengths = at_most(node, lengths, steps)
    elif is_padded(steps):
        lengths = node.builder.vector(steps, [Axis(batch)], INT32)
    inputs = filled(node, x, 0), w, r, bias, lengths, *rest
    return node.emit_all([[steps, *state], state, state], *inputs)


@rule("MatMulIntegerToFloat", domain=MICROSOFT, traits=CONTRACTION)
def scaled_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    *rest: Tensor | None,
) -> Tensor:
    fixed(node, a_scale, b_scale, a_zero, *rest)
    a, b, axes = matrix_product(node, a, b)
    y = node.emit(axes, filled_with(node, a, a_zero, [-1]), b, a_scale, b_scale, a_zero, *rest)
    return y.but(dtype=a_scale.dtype, span=finite(a_scale, b_scale, *rest))


@rule("QGemm", domain=MICROSOFT, traits=CONTRACTION)
def quantized_gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    *rest: Tensor | None,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    fixed(node, a_scale, a_zero, b, *rest)
    i, j = int(not transA), int(bool(transB))
    a, b = contracted(node, a, i, b, j)
    if (c := rest[2] if len(rest) > 2 else None) and c.rank == 2 and c.shape[0] != 1:
        node.equal(a.shape[1 - i], c.shape[0])
    y = node.emit([a.axes[1 - i], b.axes[1 - j]], a, a_scale, a_zero, b, *rest)
    y_zero = rest[4] if len(rest) > 4 else None
    return y.but(dtype=y_zero.dtype) if y_zero else y.but(dtype=FLOAT32, span=FINITE)


def quantized_elementwise(*ops: str, operands: Sequence[int]) -> None:
    """Enrol operators whose other inputs are single scales and zero points."""

    @rule(*ops, domain=MICROSOFT, traits=_ROWWISE)
    def apply(node: Node, *inputs: Tensor | None, alpha: float = 0) -> Tensor:
        fixed(node, *(x for index, x in enumerate(inputs) if index not in operands))
        tensors, axes = broadcast(node, [x for index in operands if (x := inputs[index])])
        laid = dict(zip(operands, tensors, strict=True))
        y = node.emit(axes, *(laid.get(index, x) for index, x in enumerate(inputs)))
        return y.but(dtype=tensors[-1].dtype)


quantized_elementwise("QLinearAdd", "QLinearMul", operands=[0, 3])
quantized_elementwise("QLinearSigmoid", "QLinearLeakyRelu", operands=[0])
quantized_elementwise("QLinearWhere", operands=[0, 1, 4])


@rule("QLinearConcat", domain=MICROSOFT, traits=Trait.POINTWISE)
def quantized_concat(node: Node, *inputs: Tensor, axis: int) -> Tensor:
    parts = inputs[2::3]
    lengths = [x.shape[axis] for x in parts]
    node.depends(GLOBAL, *lengths)
    if any(map(is_padded, lengths[:-1])):
        raise Leak("it joins along a padded axis", *lengths)
    for x in parts:
        for a, b in zip(x.resized(axis, 1), parts[0].resized(axis, 1), strict=True):
            node.equal(a.size, b.size)
    return node.emit(parts[0].resized(axis, sum(lengths)), *inputs).but(dtype=parts[0].dtype)


@rule("QLinearSoftmax", domain=MICROSOFT, traits=_ROWWISE)
def quantized_softmax(
    node: Node, x: Tensor, *scales: Tensor | None, opset: int, axis: int = -1
) -> Tensor:
    sizes = [x.shape[axis]] if opset >= 13 else x.shape[axis:]
    node.depends(GLOBAL, *sizes)
    if any(map(is_padded, sizes)):
        raise Leak("no quantised score is low enough to hide the padding", *sizes)
    return node.emit(x.axes, x, *scales)


@rule("QLinearGlobalAveragePool", domain=MICROSOFT, traits=_ROWWISE)
def quantized_mean(node: Node, x: Tensor, *scales: Tensor, channels_last: int = 0) -> Tensor:
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    sizes = [x.shape[axis] for axis in space]
    node.depends(GLOBAL, *sizes)
    if any(map(is_padded, sizes)):
        raise Leak("its rounding depends on the number of elements", *sizes)
    return node.emit(reduced(x, space), x, *scales)


@rule("QLinearAveragePool", domain=MICROSOFT)
def quantized_pool(
    node: Node, x: Tensor, *scales: Tensor | None, kernel_shape: list[int], **window: Any
) -> Tensor:
    if window.get("channels_last") or window.get("ceil_mode") or any(map(is_padded, x.shape[2:])):
        raise Leak("its rule covers only padded rows and channels", *x.shape[2:])
    counts = [sweep.count for sweep in sweeps(node, x, kernel_shape)]
    return node.emit([*x.shape[:2], *counts], x, *scales)
