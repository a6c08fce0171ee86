"""Finding the steps on sizes that a device cannot be trusted with.

With fixed sizes, onnxruntime computes all that follows from sizes and constants beforehand, on the
CPU. In a bucket the real sizes are inputs, so a device would compute it, perhaps in halves or with
32-bit integers. There a last bit can decide a Floor, and an angle of 1000 is off by a quarter.

So such a node counts as *spoilt* unless it is shown to be harmless: it only moves numbers, or it
computes on whole numbers that are small enough to be exact, or it is a layer like any other.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dynshape._compile.ir.arithmetic import largest, whole
from dynshape._compile.ir.dependence import Claims
from dynshape._compile.ir.facts import BOOL, FLOAT64, INT32, INT64, Fact, Tensor, is_native
from dynshape._compile.ir.program import Program, Step, as_run
from dynshape._compile.ir.registry import Trait
from dynshape._compile.passes.magnitudes import Magnitudes
from dynshape._compile.passes.weights import Weights
from dynshape._plan.values import EXACT_IN_SINGLE, LARGEST_HALF
from dynshape._sizes import Expr, Scalar

_LEAST_HALF = 2**-14
_LEAST_MASK, _LARGEST_SCORE = 1e4, 256
# A layer's weights are at least so wide. Its operands are no larger, unlike raw positions.
_LEAST_WIDTH, _LARGEST_IN_LAYER = 16, 16

_CHOICES = {"Clip", "Concat", "Max", "Min", "Where"}
_MOVES = _CHOICES | {"Abs", "ConstantOfShape", "Expand", "Flatten", "Gather", "Identity", "Neg"}
_MOVES |= {"Relu", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"}
_MOVES |= {"Trilu", "Unsqueeze"}
# These count as moves only where there is leeway: see `_is_doubtful`.
_PLACING = {"Pad", "ScatterElements", "ScatterND"}
_PICKING = {"GatherElements", "GatherND", "ReduceMax", "ReduceMin"}
_CASTS = {"Cast", "CastLike"}
COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_ON_WHOLE_NUMBERS = COMPARISONS | {"Add", "And", "Mul", "Not", "Or", "Sub", "Xor"}
_JUMPING = COMPARISONS | _CASTS | {"Ceil", "Div", "Floor", "Mod", "OneHot", "Round", "Sign"}
_SCALING = {"Div", "Mul", "Reciprocal", "Sqrt"}
_LAYERS = {"Conv", "Einsum", "Gemm", "MatMul", "Resize"}
_AFTER_LAYERS = _LAYERS | {"Add", "Erf", "Gelu", "LayerNormalization", "Mul", "Sigmoid", "Tanh"}
_SMOOTH = _SCALING | _AFTER_LAYERS | {"Atan", "Cos", "Cosh", "CumSum", "Exp", "Log", "LogSoftmax"}
_SMOOTH |= {"Mean", "Pow", "QuantizeLinear", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum"}
_SMOOTH |= {"Sin", "Sinh", "Softmax", "Softplus", "Sub", "Sum", "Tan"}


class Leeway(Enum):
    """What may differ from the CPU. Each value is the last whole float that counts as exact."""

    NONE = 256  # That is so even in bfloat16.
    HALVES = 2048  # Products and quotients may be rounded to half precision.
    SINGLES = EXACT_IN_SINGLE  # Any smooth function may differ in its last bits.


class _Numbers(NamedTuple):
    """Bounds on the magnitudes of those elements of a tensor that are not 0."""

    least: float = 0
    most: float = math.inf
    is_whole: bool = False


_FLAGS = _Numbers(1, 1, True)


def spoilt(
    program: Program,
    weights: Weights,
    bucket: Mapping[str, int],
    leeway: Leeway = Leeway.NONE,
    unrounded: Collection[str] = (),
) -> list[Step]:
    """The steps that follow from real sizes alone, and are not shown to be harmless in a bucket.

    A float that is named in `unrounded` may not even be moved on the device. A merged graph has
    fewer facts, so it is judged, and these names are given, as for one request.
    """
    if not (steps := on_sizes(program)):
        return []
    found = {*Judge(program.alone or program, weights, bucket, leeway).spoilt(unrounded)}
    origins = {step.origin for step in found if program.alone}
    return [step for step in steps if step in found or step.origin in origins]


def on_sizes(program: Program) -> list[Step]:
    """The steps that a real size reaches, and no data. Some may lie in subgraphs."""
    sized, steps = {x.name for x in program.size_inputs} | program.merged_sizes, []
    data = _data(program)
    for step in as_run(program.steps):
        if data.isdisjoint(step.outputs) and not sized.isdisjoint(step.reads()):
            sized.update(step.outputs)
            steps.append(step)
    return steps


def _data(program: Program) -> set[str]:
    """The tensors that onnxruntime could not fold even if sizes were fixed."""
    data = {x.name for name, x in program.inputs.items() if name not in program.merged_sizes}
    steps = [*as_run(program.emitted)]  # A node's operand may be dropped, and its parts be read.
    data.update(x.name for step in steps for body in step.bodies for x in body.inputs)
    for step in steps:
        if step.traits & (Trait.RANDOM | Trait.DEQUANTIZES) or not data.isdisjoint(step.reads()):
            data.update(filter(None, step.outputs))
    return data


class Judge:
    """Follows bounds on numbers through the nodes that read no data."""

    def __init__(
        self,
        program: Program,
        weights: Weights,
        bucket: Mapping[str, int],
        leeway: Leeway = Leeway.NONE,
    ) -> None:
        self._program, self._weights, self._bucket, self._leeway = program, weights, bucket, leeway
        numeric = (x for x in program.size_tensors if is_native(x.dtype))
        self._known = {x.name: self._bounds(x.values, x.shape) for x in numeric}
        self._computed: set[str] = set()
        self.data = _data(program)
        self.layered: set[str] = set()  # The results of layers, which count as data does.

    def spoilt(self, unrounded: Collection[str] = ()) -> Iterator[Step]:
        # A node that reads data is never folded, and its rule has allowed for the provider.
        data, steps = self.data, as_run(self._program.steps)
        harmless = {each.claims: True for each in steps if not data.isdisjoint(each.outputs)}
        for step in (each for each in as_run(self._program.steps) if data.isdisjoint(each.outputs)):
            if (node := step.claims) not in harmless:
                read = [x.name for x in node.inputs if x]
                is_folded = bool(node.op or read) and data.isdisjoint(read)
                harmless[node] = not is_folded or self._follow(node)
            made = (self._program.tensors.get(name) for name in step.outputs if name in unrounded)
            if not harmless[node] or any(isinstance(y, Tensor) and y.is_float for y in made):
                yield step

    def _follow(self, node: Claims) -> bool:
        """Note the bounds of a node's results, and return whether it is harmless."""
        inputs, outputs = _numeric(node.inputs), _numeric(node.outputs)
        self._computed.update(y.name for y in node.outputs if y)
        if not (outputs and (operands := _operands(node, inputs, outputs[0]))):
            return False
        result = _result(node, [*map(self.numbers, operands)], outputs[0])
        self._known |= {y.name: result for y in outputs}
        if is_layer := self._is_layer(node, operands, outputs[0]):
            self.layered.update(y.name for y in outputs)
        if self._leeway is Leeway.NONE and _is_doubtful(node, [*operands, *outputs]):
            return False
        return is_layer or self._is_harmless(node, operands, outputs[0])

    def _is_harmless(self, node: Claims, operands: Sequence[Tensor], y: Tensor) -> bool:
        are_exact = all(map(self._is_exact, operands))
        if moves(node):
            return y.is_float or are_exact
        if node.op in _CASTS and y.is_float:  # It rounds once, as the device does a constant.
            return operands[0].is_float or are_exact
        is_whole = node.op in _ON_WHOLE_NUMBERS or (node.op in _CASTS and y.dtype != BOOL)
        if is_whole and are_exact and self._is_exact(y):
            return True
        if node.op == "Mul" and y.is_float and _FLAGS in map(self.numbers, operands):
            return True  # It keeps a number or clears it, as in making a mask.
        is_sign = node.op in COMPARISONS and operands[0].is_float and operands[1].uniform == 0
        if is_sign and self.numbers(operands[0]).least >= _LEAST_HALF:
            return True  # No rounding makes such a number 0.
        if node.op == "Add" and y.is_float:
            small, mask = sorted(map(self.numbers, operands), key=lambda x: x.least)
            if mask.least >= _LEAST_MASK and small.most <= _LARGEST_SCORE:
                return True  # It keeps a number or hides it.
        if self._leeway is Leeway.SINGLES:
            return self._suits_singles(node.op, operands, y)
        return self._leeway is Leeway.HALVES and self._suits_halves(node.op, operands, y)

    def _suits_halves(self, op: str, operands: Sequence[Tensor], y: Tensor) -> bool:
        """Within the range of halves, a product keeps the relative error of its factors."""
        if op == "QuantizeLinear":  # A last bit moves its result by one step at most.
            return self.numbers(operands[0]).most <= LARGEST_HALF
        ranges = map(self.numbers, (*operands, y))
        is_within = all(x.least >= _LEAST_HALF and x.most <= LARGEST_HALF for x in ranges)
        return op in _SCALING and y.is_float and is_within

    def _suits_singles(self, op: str, operands: Sequence[Tensor], y: Tensor) -> bool:
        """A result must vary smoothly, or else come from the very operands that the CPU has.

        A device takes a remainder by way of the quotient, so only one of whole numbers is exact.
        """
        if op in _SMOOTH and is_single(operands[0]):
            return True
        computed = (x for x in operands if x.name in self._computed or not is_single(x))
        are_alike = all(map(self._is_exact, operands if op == "Mod" else computed))
        return op in _JUMPING and are_alike and (is_single(y) or self._is_exact(y))

    def _is_layer(self, node: Claims, operands: Sequence[Tensor], y: Tensor) -> bool:
        """Whether it works on weights, which is what a device is for, or on the results of that."""
        others = [x for x in operands if x.name not in self.layered]
        if len(others) == len(operands):
            is_table = node.op == "Resize" and not others[0].padded_axes
            if not (is_table or (node.op in _LAYERS and any(map(_is_matrix, others)))):
                return False
        elif moves(node):
            return True
        elif node.op not in _AFTER_LAYERS and not (node.op == "Div" and operands[1] in others):
            return False
        sizes = (min(self.numbers(x).most, self.magnitudes.of(x)) for x in others)
        is_small = max(sizes, default=0) <= _LARGEST_IN_LAYER
        return y.is_float and is_small and self.magnitudes.of(y) <= LARGEST_HALF

    @cached_property
    def magnitudes(self) -> Magnitudes:
        return Magnitudes(self._program.steps, self._weights.largest)

    def _is_exact(self, x: Tensor) -> bool:
        """Whether it holds whole numbers that a device computes with as the CPU does."""
        _, most, is_whole = self.numbers(x)
        if x.is_float:
            return is_whole and most <= min(self._leeway.value, 2 / np.finfo(x.dtype).eps)
        return x.dtype in (BOOL, INT32, INT64) and most <= EXACT_IN_SINGLE

    def numbers(self, x: Tensor) -> _Numbers:
        if x.dtype == BOOL:
            return _FLAGS
        if x.value is not None:
            return self._bounds([*x.value.flat])
        if x.formula is not None:
            return self._bounds([x.formula], x.shape)
        if x.uniform is not None:
            return self._bounds([x.uniform])
        least, most, is_whole = self._known.get(x.name, _Numbers())
        most = min(most, max(map(abs, x.span))) if x.span else most
        is_whole |= not x.is_float
        return _Numbers(max(least, is_whole), most, is_whole)

    def _bounds(self, values: Sequence[Scalar], shape: Sequence[Scalar] = ()) -> _Numbers:
        sizes = [largest(each, self._bucket, shape) for each in values]
        most = math.inf if any(map(math.isnan, sizes)) else max(sizes, default=0)
        is_whole = all(whole(each) is not None for each in values)
        if any(isinstance(each, Expr) for each in values):
            return _Numbers(is_whole, most, is_whole)
        return _Numbers(min(filter(None, sizes), default=math.inf), most, is_whole)


def _numeric(facts: Sequence[Fact | None]) -> list[Tensor]:
    """Those that are given, or none unless each is known to hold plain numbers."""
    tensors = [x for x in facts if type(x) is Tensor and is_native(x.dtype)]
    return tensors if len(tensors) == len([*filter(None, facts)]) else []


def _is_doubtful(node: Claims, tensors: Sequence[Tensor]) -> bool:
    """Whether devices get some such nodes wrong. QNN crashes on many that have five axes."""
    is_across = node.op == "Gather" and node.parameters.get("axis")
    is_odd = any(x.dtype == FLOAT64 or x.rank > 4 for x in tensors)
    return is_across or node.op in _PLACING or node.op in _PICKING or is_odd


def _is_matrix(x: Tensor) -> bool:
    return sum(isinstance(size, int) and size >= _LEAST_WIDTH for size in x.shape) > 1


def is_single(x: Tensor) -> bool:
    return x.is_float and x.dtype != FLOAT64


def moves(node: Claims) -> bool:
    is_plain = node.parameters.get("reduction") in (None, "none")
    return node.op in _MOVES or node.op in _PICKING or (node.op in _PLACING and is_plain)


def _operands(node: Claims, inputs: Sequence[Tensor], y: Tensor) -> Sequence[Tensor]:
    """The inputs whose numbers go into the result, unlike a shape or an index."""
    if node.op == "ConstantOfShape":
        return [y]
    if node.op in _CHOICES or node.op in _PLACING:
        return [x for x in inputs if x.dtype == y.dtype]
    return inputs[:1] if moves(node) or node.op in _CASTS or node.op == "Resize" else inputs


def _result(node: Claims, given: Sequence[_Numbers], y: Tensor) -> _Numbers:
    least, most = [x.least for x in given], [x.most for x in given]
    is_whole = all(x.is_whole for x in given)
    has_own_numbers = node.op == "Pad" or (node.op == "Clip" and node.parameters)
    if (moves(node) and not has_own_numbers) or (node.op in _CASTS and y.dtype.kind != "u"):
        return _Numbers(min(least) if y.is_float else 1, max(most), is_whole)
    match node.op:
        case "Add" | "Sub":
            return _Numbers(is_whole, sum(most), is_whole)
        case "Mul":
            return _Numbers(
                math.prod(least) if all(least) else 0, math.prod(most) if all(most) else 0, is_whole
            )
        case "Div" | "Reciprocal":
            low, high = (least[0], most[0]) if node.op == "Div" else (1, 1)
            lowest = low / most[-1] if y.is_float and 0 < most[-1] < math.inf else 0
            return _Numbers(lowest, high / least[-1] if 0 < least[-1] < math.inf else math.inf)
        case "Sqrt":
            return _Numbers(math.sqrt(least[0]), math.sqrt(most[0]))
        case "Ceil" | "Floor" | "Round":
            return _Numbers(1, most[0] + 1, True)
        case "Mod":
            return _Numbers(is_whole, most[1], is_whole)
    return _Numbers()
