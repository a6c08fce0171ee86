"""Proving that a model's numbers cannot overflow, from bounds on its inputs and weights.

A span says that a product is finite, and overlooks that it may pass 3e38. A *magnitude* does not:
it bounds a tensor's real elements, apart from those that are NaN or infinite. The bounds are coarse
and grow with each layer, until a norm or an activation resets them. Where they prove nothing, the
graph checks the real request.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dynshape._compile.ir import spans
from dynshape._compile.ir.dependence import Claims
from dynshape._compile.ir.facts import FLOAT32, FLOAT64, INT64, STRING, Fact, Tensor
from dynshape._compile.ir.program import Step, nested
from dynshape._compile.rules.special_values import PASSING_INFINITY, presumed_span
from dynshape._sizes import Size

_MOST_TERMS = 2**31  # Stands for a count that depends on the request.

# A result is no larger than 1, or than the largest float that the node reads.
_CHOOSING = PASSING_INFINITY | {"Compress", "DepthToSpace", "GatherElements", "GatherND", "Trilu"}
_CHOOSING |= {"Gelu", "HardSwish", "Mish", "QuickGelu", "Sqrt", "Swish"}
_MEANS = {"AveragePool", "GlobalAveragePool", "ReduceMean"}
_SUMS = {"Add", "BiasGelu", "Ceil", "FastGelu", "Floor", "Mean", "Round", "Softplus", "Sub", "Sum"}
# A result is a sum of products, each of which takes at most one element of each operand.
_PRODUCTS = {"DequantizeLinear", "Elu", "LeakyRelu", "Mul", "PRelu", "RotaryEmbedding"}
_PRODUCTS |= {"DynamicQuantizeLinear"}  # Its range is the difference of two elements.
_ROW_PRODUCTS = {"DynamicQuantizeMatMul", "MatMul", "MatMulIntegerToFloat", "MatMulNBits"}
_LONG_PRODUCTS = {"Conv", "ConvTranspose", "CumSum", "Einsum", "FusedMatMul", "Gemm", "ReduceSum"}
_INTERPOLATING = {"GridSample", "Resize", "RoiAlign", "Upsample"}
_MOST_TAPS = 64
# How many of a norm's first operands have no bearing on the size of its result.
_NORMS = dict.fromkeys(("GroupNormalization", "InstanceNormalization", "LayerNormalization"), 1)
_NORMS |= dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), 1)
_NORMS |= dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), 2)


class _Bound(NamedTuple):
    """A magnitude: `factor` times what `combine` makes of those of the `operands`, and of 1."""

    factor: float
    operands: Sequence[Tensor] = ()
    combine: Callable[[list[float]], float] = math.prod


class Magnitudes:
    """The magnitudes of the tensors of these steps, each worked out when it is first asked for.

    `given` bounds a float that no step makes: an input, or a weight that was left on disk.
    """

    def __init__(self, steps: Iterable[Step], given: Callable[[str], float]) -> None:
        self._given = given
        self._known: dict[str, float] = {}
        self._makers = {
            y.name: step.claims
            for step in nested(steps)
            for y in step.claims.outputs
            if y and y.name in step.outputs
        }

    def of(self, x: Fact | None) -> float:
        if not isinstance(x, Tensor):
            return math.inf
        pending, known = [x], self._known  # A model can be deeper than Python's stack.
        while x.name not in known:
            factor, operands, combine = self._bound(pending[-1])
            if unknown := [each for each in operands if each.name not in known]:
                pending += unknown
            else:
                numbers = [max(known[each.name], 1) for each in operands]
                known[pending.pop().name] = factor * combine(numbers or [1])
        return known[x.name]

    def may_overflow(self, node: Claims) -> bool:
        """Whether a node may make an infinity of finite numbers, even in single precision."""
        results = [y for y in node.outputs if isinstance(y, Tensor) and y.is_float]
        if _factor(node) == math.inf:
            return True
        if not results or node.op in PASSING_INFINITY - {"Cast"}:
            return False
        most = max(map(self.of, results))
        if node.op in _MEANS:
            most *= _terms(node)
        elif node.op in _NORMS:
            spread = 2 * sum(map(self.of, node.inputs[: _NORMS[node.op]]))
            most = max(most, spread * spread * _terms(node))
        elif attended := _attended(node):
            largest, scale = max(map(self.of, attended)), _factor(node)
            most = max(most, largest * largest * scale * _count(attended[0].shape[-1:]))
        kind = np.finfo(FLOAT64 if results[0].dtype == FLOAT64 else FLOAT32)
        return not most / (1 + float(kind.eps) / 8) <= float(kind.max)  # So little is rounded off.

    def _bound(self, y: Tensor) -> _Bound:
        if math.isfinite(most := spans.absolute(presumed_span(y))[1]):
            return _Bound(most)
        if not y.is_float:
            return _Bound(math.inf if y.dtype == STRING else 256.0**y.dtype.itemsize)
        if not (node := self._makers.get(y.name)):
            return _Bound(self._given(y.name))
        if mean := self._mean_square_under(node):
            return _Bound(2 * math.sqrt(_terms(mean)))
        op, operands = node.op, [x for x in node.inputs if isinstance(x, Tensor)]
        factor = _factor(node)
        if (attended := _attended(node)) and y.name in (x and x.name for x in node.outputs[:3]):
            return _Bound(1, attended, max)
        if op in ("Cast", "CastLike"):
            return _Bound(1, operands[:1])
        if op in _CHOOSING or op in _MEANS:
            return _Bound(factor, [x for x in operands if x.is_float], max)
        if op in _SUMS:
            return _Bound(1, operands, lambda numbers: 1 + sum(numbers))
        if op in _PRODUCTS or op in _ROW_PRODUCTS or op in _LONG_PRODUCTS:
            terms = 2 if op in _PRODUCTS else _terms(node) + 1  # One more for a bias.
            return _Bound(factor * (1 if op == "Mul" else terms), _without_indices(operands))
        if op in _INTERPOLATING:
            return _Bound(factor * _MOST_TAPS, operands[:1])
        if op in _NORMS and y.name == getattr(node.outputs[0], "name", None):
            return _Bound(2 * math.sqrt(_terms(node)) + 1, operands[_NORMS[op] :])
        if op == "Pow" and operands[1].uniform in (2, 3):
            return _Bound(1, operands[:1] * int(operands[1].uniform))
        if op in ("Div", "Reciprocal") and (span := spans.inverted(presumed_span(operands[-1]))):
            return _Bound(spans.absolute(span)[1], operands[:-1])
        return _Bound(math.inf)

    def _mean_square_under(self, node: Claims) -> Claims | None:
        """The mean, if a node ends a norm that is spelt out: x / sqrt(mean(x * x) + epsilon)."""
        if node.op == "Div":
            return self._mean_square(*node.inputs)
        for x, factor in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
            inverse = self._maker(factor, "Reciprocal", "Div")
            if inverse and all(_number(each) == 1 for each in inverse.inputs[:-1]):
                return self._mean_square(x, inverse.inputs[-1])
        return None

    def _mean_square(self, x: Fact | None, divisor: Fact | None) -> Claims | None:
        root = self._maker(divisor, "Sqrt")
        shift = root and self._maker(root.inputs[0], "Add")
        mean = shift and self._maker(shift.inputs[0], "ReduceMean")
        square = mean and self._maker(mean.inputs[0], "Pow", "Mul")
        if not (x and shift and mean and square and _number(shift.inputs[1]) > 0):
            return None
        is_squared = square.op == "Mul" or _number(square.inputs[1]) == 2
        bases = square.inputs if square.op == "Mul" else square.inputs[:1]
        is_of_x = all(each and each.name == x.name for each in bases)
        return mean if is_squared and is_of_x and mean.parameters.get("keepdims", 1) else None

    def _maker(self, y: Fact | None, *ops: str) -> Claims | None:
        node = self._makers.get(y.name) if y else None
        return node if node and node.op in ops else None


def _number(x: Fact | None) -> float:
    return x.uniform if isinstance(x, Tensor) and x.uniform is not None else math.nan


def _factor(node: Claims) -> float:
    """The most that a node's parameters can multiply by, such as Gemm's alpha or what Pad adds."""
    lists = (each if isinstance(each, list) else [each] for each in node.parameters.values())
    floats = [abs(x) for each in lists for x in each if isinstance(x, float)]
    if node.op != "Clip" and not all(map(math.isfinite, floats)):
        return math.inf
    return math.prod(max(x, 1) for x in floats if x < math.inf)


def _attended(node: Claims) -> list[Tensor]:
    """The queries, keys and values of ONNX's Attention. Microsoft's has the attribute num_heads."""
    given = (*node.inputs[:3], *node.inputs[4:6])
    is_standard = node.op == "Attention" and "num_heads" not in node.parameters
    return [x for x in given if isinstance(x, Tensor)] if is_standard else []


def _without_indices(operands: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in operands if x.dtype != INT64]


def _terms(node: Claims) -> float:
    """The most numbers that a node adds up for one element of its result."""
    shapes = [x.shape for x in (*node.inputs[:2], *node.outputs[:1]) if isinstance(x, Tensor)]
    if node.op in _ROW_PRODUCTS or (node.op.endswith("LayerNormalization") and _is_by_rows(node)):
        return _count(shapes[0][-1:])
    if node.op in _MEANS and len(shapes[0]) == len(shapes[-1]) and node.op != "AveragePool":
        return _count([a for a, b in zip(shapes[0], shapes[-1], strict=True) if a != b])
    is_pair = node.op in ("Conv", "ConvTranspose", "FusedMatMul", "Gemm")
    return min(map(_count, shapes[:2])) if is_pair else _MOST_TERMS


def _is_by_rows(norm: Claims) -> bool:
    return bool(norm.parameters.get("axis", -1) == -1)


def _count(sizes: Sequence[Size]) -> float:
    is_fixed = all(isinstance(size, int) for size in sizes)
    return math.prod(size for size in sizes if isinstance(size, int)) if is_fixed else _MOST_TERMS
