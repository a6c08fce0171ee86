"""Operators that move elements to the places that a tensor or a window gives."""

from fractions import Fraction

from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import INT64, Leak, Tensor, finite, hull
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.ir.repairs import along, compact, filled, viewed_as, where
from dynshape._compile.rules.standard.index import at_most
from dynshape._compile.rules.standard.reshape import merged, reshaped
from dynshape._plan.windows import Window
from dynshape._sizes import Size, all_dims, is_padded, position, product


@rule("ReverseSequence")
def reverse_sequence(
    node: Node, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    node.equal(lengths.shape[0], x.shape[batch_axis])
    node.across(x, [time_axis])
    node.pointwise(lengths)
    lengths = at_most(node, lengths, x.shape[time_axis], fill=1)
    return node.emit(x.axes, x, lengths).but(span=x.span)


@rule("TensorScatter")
def write_cache(
    node: Node,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = cache.axis(axis)
    room, count = cache.shape[axis], update.shape[axis]
    for a, b in zip(cache.resized(axis, 1), update.resized(axis, 1), strict=True):
        node.equal(a.size, b.size)
    node.pointwise(cache, update, starts)
    node.depends(GLOBAL, room, count)
    node.require(count, "<=", room, certain=True, real_only=is_padded(room) or is_padded(count))
    if starts:
        node.equal(starts.shape[0], cache.shape[0])
        starts = filled(node, starts, 0)
    if not (is_padded(room) or is_padded(count)):
        return node.emit(cache.axes, cache, update, starts).but(span=hull(cache.span, update.span))
    with node.repairing("write only the real positions", room, count):
        rows = [cache.shape[0], *[1] * (cache.rank - 1)]
        starts = reshaped(node, starts, rows) if starts else node.constant(0, INT64)
        offsets = node.op("Sub", along(node, position(), cache, axis, INT64), starts)
        invalid = node.op("Less", starts, 0)
        if mode == "circular":  # Not by Mod, which QNN computes in half precision.
            offsets = node.op("Add", offsets, node.op("Mul", node.op("Div", starts, room), room))
            behind = node.op("Less", offsets, 0)
            offsets = node.op("Where", behind, node.op("Add", offsets, room), offsets)
        else:
            invalid = node.op("Or", invalid, node.op("Less", room - count, starts))
        written = node.op("And", node.op("Less", -1, offsets), node.op("Less", offsets, count))
        # A write that the operator refuses becomes a read out of range, which fails too.
        sources = node.op("Where", invalid, count, node.op("Where", written, offsets, 0))
        sources = node.op("Expand", sources, shape=list(cache.shape))
        new = node.op("GatherElements", update, sources, axis=axis)
        return where(node, written, new, cache)


@rule("MaxUnpool")
def max_unpool(
    node: Node,
    x: Tensor,
    indices: Tensor,
    *,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    pads: list[int] | None = None,
    output_shape: list[Size] | None = None,
) -> Tensor:
    shape, rank = list(x.shape), len(kernel_shape)
    for pair in zip(x.shape, indices.shape, strict=True):
        node.equal(*pair)
    for axis, (taps, stride) in enumerate(zip(kernel_shape, strides or [1] * rank, strict=True)):
        shape[axis + 2] = (shape[axis + 2] - 1) * stride + taps - sum((pads or [])[axis::rank])
        node.require(shape[axis + 2], ">=", 1)
    if output_shape is not None:
        if len(output_shape) != x.rank:
            raise Leak("its output_shape does not have the rank of its input")
        node.require(product(output_shape), ">=", product(shape), certain=True, real_only=True)
        shape = output_shape
    if not any(map(is_padded, (*x.shape, *shape))):
        return node.emit(shape, x, indices)
    with node.repairing("scatter by offsets into the real tensor", *x.shape, *shape):
        total = product(shape)
        indices = node.op("Where", node.op("Less", indices, 0), total, indices)
        flat = (compact(node, reshaped(node, each, [product(x.shape)])) for each in (indices, x))
        zeros = node.op("Expand", node.constant([0], x.dtype), shape=[total])
        return reshaped(node, node.op("ScatterElements", zeros, *flat), shape)


@rule("Col2Im", traits=Trait.FACTORED)
def fold(
    node: Node,
    x: Tensor,
    *,
    image_shape: list[Size],
    block_shape: list[Size],
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    if any(map(is_padded, (x.shape[1], *block_shape))):
        raise Leak("its blocks are padded", x.shape[1], *block_shape)
    rank, counts, windows = len(image_shape), [], []
    for axis, (size, taps) in enumerate(zip(image_shape, block_shape, strict=True)):
        stride, dilation = ((each or [1] * rank)[axis] for each in (strides, dilations))
        (before, after), width = (pads or [0] * 2 * rank)[axis::rank], (taps - 1) * dilation + 1
        node.require(room := size + before + after - width, ">=", 0)
        node.require(size, ">=", 1)
        counts.append(room // stride + 1)
        if counts[-1] != 1 or all_dims([size]):
            windows.append(Window(width - 1 - before, before, Fraction(1, stride)))
    # Along a single axis this is overlap-add, which reads as a transposed convolution does.
    is_signal = len(windows) == len(all_dims([x.shape[2], *image_shape])) == 1
    node.across(x, [1])
    node.depends(windows[0] if is_signal else GLOBAL, x.shape[2], *image_shape)
    blocks = compact(node, reshaped(node, x, [*x.shape[:2], *counts]))
    blocks = filled(node, blocks, 0, range(2, blocks.rank))
    columns = viewed_as(node, blocks, [*x.shape[:2], merged(counts)])
    shape = [x.shape[0], x.shape[1] // product(block_shape), *image_shape]
    return node.emit(shape, columns).but(span=finite(x))
