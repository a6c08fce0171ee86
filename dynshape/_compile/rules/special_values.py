"""Where NaN, infinity or the sign of a zero in real data can let padding change a result."""

from collections.abc import Sequence

from onnx import NodeProto

from dynshape._compile.ir.program import Step
from dynshape._model.traverse import all_nodes

_SELECTING = {"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "TopK"}
_ORDERING = _SELECTING | {"ArgMax", "ArgMin", "Hardmax", "MaxRoiPool", "Normalizer"}
_ORDERING |= {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
_MIXING = {"DeformConv", "GridSample", "MaxRoiPool", "RoiAlign"}
_MIXING |= {"Attention", "Einsum", "GroupQueryAttention", "LinearAttention"}
_RESIZING = {"Resize", "Upsample"}

# The position of the operand at which 0.0 and -0.0 give infinities of opposite signs.
_DIVISORS = {"Div": 1, "Pow": 0, "Reciprocal": 0}
# A zero that one of these returns almost never has its sign from an operand.
_LOSING_THE_SIGN = {"Abs", "Add", "Conv", "Exp", "Gemm", "MatMul", "Shape", "Sigmoid", "Sub"}
_LOSING_THE_SIGN |= {"ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_PASSING_A_FILL = _SELECTING | {"Concat", "Pad", "ReduceProd"}


def orders_nan(step: Step) -> bool:
    """Whether onnxruntime's kernel keeps a NaN or drops it, by where it lies in memory."""
    return not _ORDERING.isdisjoint([step.op, step.origin.op])


def mixes_infinity(step: Step) -> bool:
    """Whether the kernel and its repair multiply other elements by 0, or mask them differently.

    One of them may then give NaN for an infinity where the other does not.
    """
    if step.op in _RESIZING:
        mode = step.attributes.get("mode", "nearest")
        return getattr(mode, "s", mode) not in (b"nearest", "nearest")
    if step.origin.op in _RESIZING:
        return step.op in ("Mul", "MatMul")
    return not _MIXING.isdisjoint([step.op, step.origin.op])


def may_divide_by_repaired_zero(nodes: Sequence[NodeProto]) -> bool:
    """Whether an element that has been through the Where of a repair may become a divisor."""
    repaired: set[str] = set()
    for node in all_nodes(nodes):
        if node.op_type in _DIVISORS and node.input[_DIVISORS[node.op_type]] in repaired:
            return True
        passes = node.op_type not in _LOSING_THE_SIGN and not repaired.isdisjoint(node.input)
        if passes or node.op_type in _PASSING_A_FILL:
            repaired.update(filter(None, node.output))
    return False
