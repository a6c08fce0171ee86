"""Fused and quantised convolution and pooling, and other windows."""

from typing import Any

from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import FLOAT32, INT32, Leak, Tensor, finite
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, rule
from dynshape._compile.ir.repairs import cast, filled
from dynshape._compile.rules.contrib.tokens import ROWWISE, fixed
from dynshape._compile.rules.standard.index import table_rows
from dynshape._compile.rules.standard.reduce import reduced
from dynshape._compile.rules.standard.reshape import reshaped
from dynshape._compile.rules.standard.window import convolved, sweeps
from dynshape._plan.windows import Window
from dynshape._sizes import is_padded, product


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


@rule("QLinearAveragePool", domain=MICROSOFT)
def quantized_pool(
    node: Node, x: Tensor, *scales: Tensor | None, kernel_shape: list[int], **window: Any
) -> Tensor:
    if window.get("channels_last") or window.get("ceil_mode") or any(map(is_padded, x.shape[2:])):
        raise Leak("its rule covers only padded rows and channels", *x.shape[2:])
    fixed(node, *scales)
    counts = [sweep.count for sweep in sweeps(node, x, kernel_shape)]
    return node.emit([*x.shape[:2], *counts], x, *scales)


@rule("QLinearGlobalAveragePool", domain=MICROSOFT, traits=ROWWISE)
def quantized_mean(node: Node, x: Tensor, *scales: Tensor, channels_last: int = 0) -> Tensor:
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    sizes = [x.shape[axis] for axis in space]
    node.depends(GLOBAL, *sizes)
    node.summarises(x, space)
    if not any(map(is_padded, sizes)):
        return node.emit(reduced(x, space), x, *scales)
    x_scale, x_zero, y_scale, y_zero = (reshaped(node, each, []) for each in scales)
    with node.repairing("divide the sum by the real count", *sizes):
        # The kernel's own steps, in its order, so that the same halves are rounded.
        offsets = node.op("Sub", cast(node, x, INT32), cast(node, x_zero, INT32))
        if node.builder.target.saturates:  # The sum of 257 elements may overflow a half.
            total = node.op("ReduceMean", cast(node, offsets, FLOAT32), axes=[*space])
        else:
            total = cast(node, node.op("ReduceSum", offsets, axes=[*space]), FLOAT32)
            y_scale = node.op("Mul", y_scale, product(sizes))
        mean = node.op("Mul", total, node.op("Div", x_scale, y_scale))
        return node.op("QuantizeLinear", mean, node.constant(1, FLOAT32), y_zero)


@rule("CropAndResize", domain=MICROSOFT, traits=Trait.HEAVY)
def crops(
    node: Node, x: Tensor, boxes: Tensor, images: Tensor, size: Tensor, **sampling: float | str
) -> Tensor:
    if size.value is None or any(map(is_padded, [*x.shape[2:], *size.value.flat])):
        raise Leak("its boxes and its crops are relative to real sizes")
    node.across(x, [0, 2, 3])
    node.across(boxes, [1])
    node.pointwise(images)
    node.equal(boxes.shape[1], 4)
    shape = [node.equal(boxes.shape[0], images.shape[0]), x.shape[1], *size.value.flat]
    return node.emit(shape, x, filled(node, boxes, 0), table_rows(node, images, x.shape[0]), size)


@rule("UnfoldTensor", domain=MICROSOFT)
def unfold(node: Node, x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    """Each real window lies within the real positions, so the padding needs no repair."""
    node.require(x.shape[dim], ">=", size, certain=True)
    node.across(x, [dim], Window(0, size - 1, step))
    count = (x.shape[dim] - size) // step + 1
    return node.emit([*x.resized(dim, count), size], x).but(span=x.span)
