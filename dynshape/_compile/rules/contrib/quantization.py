"""Operators on quantised elements, each with its scales and zero points."""

from collections.abc import Sequence

from dynshape._compile.ir.broadcasting import broadcast
from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, rule
from dynshape._compile.rules.contrib.tokens import ROWWISE, fixed
from dynshape._sizes import is_padded


def quantized_elementwise(*ops: str, operands: Sequence[int]) -> None:
    """Enrol operators whose other inputs are single scales and zero points."""

    @rule(*ops, domain=MICROSOFT, traits=ROWWISE)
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
    """Each part is requantised element by element, so it can be joined afterwards."""
    parts = inputs[2::3]
    fixed(node, *(x for index, x in enumerate(inputs) if index % 3 != 2))
    lengths = [x.shape[axis] for x in parts]
    if any(map(is_padded, lengths[:-1])):
        with node.repairing("join the parts after requantising each", *lengths):
            alike = (
                node.emit(x.axes, *inputs[:2], *inputs[3 * i + 2 : 3 * i + 5]).but(dtype=x.dtype)
                for i, x in enumerate(parts)
            )
            return node.op("Concat", *alike, axis=axis)
    node.depends(GLOBAL, *lengths)
    for x in parts:
        for a, b in zip(x.resized(axis, 1), parts[0].resized(axis, 1), strict=True):
            node.equal(a.size, b.size)
    return node.emit(parts[0].resized(axis, sum(lengths)), *inputs).but(dtype=parts[0].dtype)


@rule("QLinearSoftmax", domain=MICROSOFT, traits=ROWWISE)
def quantized_softmax(
    node: Node, x: Tensor, *scales: Tensor | None, opset: int, axis: int = -1
) -> Tensor:
    sizes = [x.shape[axis]] if opset >= 13 else x.shape[axis:]
    node.depends(GLOBAL, *sizes)
    if any(map(is_padded, sizes)):
        raise Leak("no quantised score is low enough to hide the padding", *sizes)
    return node.emit(x.axes, x, *scales)
