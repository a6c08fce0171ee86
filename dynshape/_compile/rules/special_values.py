"""Where NaN, infinity or the sign of a zero in real data can let padding change a result."""

import math
from collections.abc import Iterator, Mapping, Sequence

from onnx import NodeProto

from dynshape._compile.ir import spans
from dynshape._compile.ir.arithmetic import is_positive, whole
from dynshape._compile.ir.facts import (
    FINITE,
    FLOAT32,
    STRING,
    Fact,
    Leak,
    Span,
    Tensor,
    hull,
    scalars,
)
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Step, nested
from dynshape._compile.ir.registry import Trait
from dynshape._model.traverse import all_nodes
from dynshape._sizes import Call, Expr, Scalar, atom_of, padded_dims

_SELECTING = {"GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "TopK"}
_ORDERING = _SELECTING | {"ArgMax", "ArgMin", "Hardmax", "MaxRoiPool", "Normalizer"}
_ORDERING |= {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"}
_MIXING = {"DeformConv", "Det", "GridSample", "MaxRoiPool", "RoiAlign"}
_WEIGHING_ZEROS = {"ConvTranspose", "Einsum"}  # Even a constant may meet the padding's zeros.
_MIXING |= _WEIGHING_ZEROS | {"Attention", "GroupQueryAttention", "LinearAttention"}
_RESIZING = {"Resize", "Upsample"}
# Taken apart, these overflow elsewhere than their kernels, which may use doubles or other sums.
_SQUARING = {"GroupNormalization", "LayerNormalization", "RMSNormalization"}
_SQUARING |= {"MeanVarianceNormalization", "Normalizer", "SimplifiedLayerNormalization"}
_SQUARING |= {"SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}

# These can make NaN or infinity of finite numbers. Some have a function that says when they do not.
_UNBOUNDED: dict[str, spans.Bound | None] = {
    "Div": spans.divided,
    "Mod": spans.divided,
    "Reciprocal": spans.inverted,
    "Log": spans.logged,
    "Sqrt": spans.rooted,
    "Pow": spans.raised,
    **dict.fromkeys(("Exp", "Sinh", "Cosh", "Tan", "Asin", "Acos", "Acosh", "Atanh")),
    **dict.fromkeys(("ReduceLogSum", "ReduceProd", "CumProd", "Inverse", "BitCast")),
    **dict.fromkeys(("Constant", "ConstantOfShape", "MeanVarianceNormalization")),
}
_ON_SIZES: dict[str, spans.Bound] = {"add": spans.added, "multiply": spans.multiplied}
_ON_SIZES |= {"divide": spans.divided, "sqrt": spans.rooted}
_ANY_SIZE: Span = (1, 2.0**40)
LARGEST_OPERAND = 4e9  # A sum of products of three such numbers stays finite.
_LARGEST_SINGLE = 3.4028234e38
_LARGEST_POOLED = 3.4e38  # Short of the lowest float, at which older kernels find no maximum.
# These make no NaN of an infinity, and do not overflow.
PASSING_INFINITY = _SELECTING | {"Abs", "Cast", "Clip", "Max", "Min", "Neg", "Relu", "Where"}
PASSING_INFINITY |= {"Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape"}
PASSING_INFINITY |= {"Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}

# The position of the operand at which 0.0 and -0.0 give infinities of opposite signs.
_DIVISORS = {"Div": 1, "Pow": 0, "Reciprocal": 0}
# A zero that one of these returns almost never has its sign from an operand.
_LOSING_THE_SIGN = {"Abs", "Add", "Conv", "Exp", "Gemm", "MatMul", "Shape", "Sigmoid", "Sub"}
_LOSING_THE_SIGN |= {"ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
_PASSING_A_FILL = _SELECTING | {"Concat", "Pad", "ReduceProd"}


def orders_nan(step: Step) -> bool:
    """Whether onnxruntime's kernel keeps a NaN or drops it, by where it lies in memory."""
    return not _ORDERING.isdisjoint([step.op, step.claims.op])


def mixes_infinity(step: Step, x: Tensor | None = None) -> bool:
    """Whether the kernel and its repair multiply other elements by 0, or mask them differently.

    One of them may then give NaN for an infinity where the other does not. Tiles of attention
    under a band leave out the products with far keys. A bias, given as `x`, may be infinite.
    """
    if x and x is _ordered_bias(step):
        return False
    if step.claims.band or (step.repair and step.claims.op in _SQUARING):
        return True
    if step.op == "MaxPool":  # The index of a maximum of -inf may point at the border.
        return any(step.outputs[1:])
    if step.op in _RESIZING:
        mode = step.attributes.get("mode", "nearest")
        return getattr(mode, "s", mode) not in (b"nearest", "nearest")
    if step.claims.op in _RESIZING:
        return step.op in ("Mul", "MatMul")
    return not _MIXING.isdisjoint([step.op, step.claims.op])


def _ordered_bias(step: Step) -> Tensor | None:
    """In float32, this kernel hides a row if its maximum loses a NaN, as it may before padding."""
    given = step.claims.inputs[10:11] if step.claims.op == "GroupQueryAttention" else ()
    return next((x for x in given if isinstance(x, Tensor) and x.dtype == "float32"), None)


def largest_operand(step: Step, x: Tensor) -> float:
    """The most that a step which mixes infinity may be given, or it might overflow by itself."""
    if step.op == "Einsum" and len(step.inputs) > 3:
        return float(LARGEST_OPERAND ** (3 / len(step.inputs)))
    if step.op == "MaxPool":
        return _LARGEST_POOLED
    is_factor = not step.claims.band or x.name in step.claims.band.factors
    return LARGEST_OPERAND if is_factor else _LARGEST_SINGLE


def passes_infinity(step: Step) -> bool:
    return step.op in PASSING_INFINITY


def may_overflow_halves(step: Step, tensors: Mapping[str, Fact]) -> bool:
    """Whether a step may round a finite number to infinity, as ordinary data does in float16."""
    if passes_infinity(step) and step.op != "Cast":
        return False
    results = (y for y in map(tensors.get, step.outputs) if isinstance(y, Tensor))
    return any(y.dtype == "float16" and math.inf in map(abs, y.span or FINITE) for y in results)


def sensitive_operands(step: Step, tensors: Mapping[str, Fact]) -> Iterator[Tensor]:
    """The operands of a step's node whose NaN or infinity could let padding change its result."""
    is_padded = padded_dims(size for x in step.facts for size in scalars(x))
    if is_padded and (orders_nan(step) or mixes_infinity(step)):
        # Attention's mask and cache come after its queries, keys and values.
        takes_all = step.op == "Einsum" or step.claims.op in _SQUARING
        own, band = step.claims.inputs[: None if takes_all else 3], step.claims.band
        if step.op == "LinearAttention":  # Its decay may be -inf, unlike its rate.
            own = [*own, *step.claims.inputs[5:]]
        if bias := _ordered_bias(step):  # It may hide all keys after a cached one that is NaN.
            own = [*step.claims.inputs[:4], bias]
        if step.claims.op == "ConvTranspose":
            own = own[1:2]
        for x in map(tensors.get, band.sources) if band else own:
            if not (isinstance(x, Tensor) and x.is_float) or 0 in x.shape:
                continue
            if x.value is None or (step.op in _WEIGHING_ZEROS and not (band or scalars(x))):
                yield x


def follow_suspects(node: Node, read: Sequence[Fact], steps: Sequence[Step], known: int) -> None:
    """After a node's rule: note the results that may not be finite, though the model's inputs are.

    The rule emitted `steps`, and before that there were `known` suspects. A suspect that may reach
    a sensitive node in a subgraph is a leak, since an NPU would lose the NaN that reports it.
    """
    suspects, given = node.builder.suspects, [x for x in read if isinstance(x, Tensor)]
    inherits = len(suspects) > known or any(x.name in suspects or _is_special(x) for x in given)
    if node.claims.band or not (inherits or _makes_special(node, given)):  # A band is checked.
        return
    results = (y for y in node.claims.outputs if isinstance(y, Tensor) and y.is_float)
    # A span may overlook an operand, as a convolution's does its weights, and so may all after it.
    is_hidden = any(x.span and x.name in suspects for x in given)
    may_overlook = is_hidden or Trait.HEAVY in node.operator.traits
    suspects.update(y.name for y in results if may_overlook or not y.span)
    for inner in nested(each for step in steps for body in step.bodies for each in body.steps):
        if inner.mixes and not all(x.span for x in sensitive_operands(inner, {})):
            raise Leak(f"a NaN or an infinity of its own may reach the {inner.claims.op} in it")


def _is_special(x: Tensor) -> bool:
    values = () if x.value is None or x.span else x.value.flat
    return any(isinstance(each, float) and not math.isfinite(each) for each in values)


def _makes_special(node: Node, inputs: Sequence[Tensor]) -> bool:
    if node.type in ("Cast", "CastLike"):  # Its result then lacks a span only if it overflows.
        wraps = node.parameters.get("saturate") == 0
        return inputs[0].dtype == STRING or bool(inputs[0].span) or wraps
    if node.type.startswith("Reduce") and 0 in inputs[0].shape:
        return True
    if node.type not in _UNBOUNDED:
        return bool(node.parameters.get("epsilon", 1) <= 0)
    bound = _UNBOUNDED[node.type]
    return not (bound and bound(*map(presumed_span, inputs)))


def presumed_span(x: Tensor) -> Span:
    """A tensor that is no suspect has finite real elements, even if its padding has not."""
    if x.span or x.value is None or not all(map(is_positive, x.value.flat)):
        return x.span or FINITE
    return hull(*map(_span_of_positive, x.value.flat)) or FINITE


def _span_of_positive(value: Scalar) -> Span | None:
    if not isinstance(value, Expr):
        return value, value
    if whole(value) is not None or not isinstance(atom := atom_of(value), Call):
        return _ANY_SIZE
    parts = [*map(_span_of_positive, atom.args)]
    span = _ON_SIZES.get(atom.function, hull)(*parts) if all(parts) else None
    return spans.in_type(span, FLOAT32)


def may_divide_by_repaired_zero(nodes: Sequence[NodeProto], constants: Mapping[str, Fact]) -> bool:
    """Whether an element that has been through the Where of a repair may become a divisor."""
    repaired: set[str] = set()
    for node in all_nodes(nodes):
        exponent = constants.get(node.input[1]) if node.op_type == "Pow" else None
        multiplies = isinstance(exponent, Tensor) and (exponent.span or FINITE)[0] >= 0
        divides = node.op_type in _DIVISORS and not multiplies
        if divides and node.input[_DIVISORS[node.op_type]] in repaired:
            return True
        passes = node.op_type not in _LOSING_THE_SIGN and not repaired.isdisjoint(node.input)
        if passes or node.op_type in _PASSING_A_FILL:
            repaired.update(filter(None, node.output))
    return False
