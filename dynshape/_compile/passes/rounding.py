"""Finding the steps on sizes that a device cannot be trusted with.

With fixed sizes, onnxruntime computes all that follows from sizes and constants beforehand, on the
CPU. In a bucket the real sizes are inputs, so a device would compute it, perhaps in halves or with
32-bit integers. There a last bit can decide a Floor, and an angle of 1000 is off by a quarter.

So such a step counts as *spoilt* unless it is shown to be harmless: it only moves numbers, or it
computes on whole numbers that are small enough to be exact, or it is a layer like any other.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto, helper

from dynshape._compile.ir.arithmetic import largest, whole
from dynshape._compile.ir.facts import BOOL, FLOAT64, INT32, INT64, Tensor, is_native
from dynshape._compile.ir.program import Program, Step, as_run
from dynshape._compile.ir.registry import Trait
from dynshape._compile.passes.magnitudes import Magnitudes
from dynshape._compile.passes.weights import Weights
from dynshape._plan.values import EXACT_IN_SINGLE
from dynshape._sizes import Expr, Scalar

_LEAST_HALF, _LARGEST_HALF = 2**-14, 65504
_LEAST_WIDTH = 16  # Of the weights of a layer.

_CHOICES = {"Clip", "Concat", "Max", "Min", "Where"}
_MOVES = _CHOICES | {"Abs", "ConstantOfShape", "Expand", "Flatten", "Gather", "Identity", "Neg"}
_MOVES |= {"Relu", "Reshape", "Slice", "Squeeze", "Transpose", "Trilu", "Unsqueeze"}
# Devices get some forms of these wrong, so they count as moves only where there is leeway.
_PLACING = {"Pad", "ScatterElements", "ScatterND"}
_PICKING = {"GatherElements", "GatherND", "ReduceMax", "ReduceMin", "Split", "Tile"}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_ON_WHOLE_NUMBERS = _COMPARISONS | {"Add", "And", "Mul", "Not", "Or", "Sub", "Xor"}
_SCALING = {"Div", "Mul", "Reciprocal", "Sqrt"}
_SMOOTH = _SCALING | {"Add", "Atan", "Conv", "Cos", "Cosh", "CumSum", "Einsum", "Erf", "Exp"}
_SMOOTH |= {"Gemm", "LayerNormalization", "Log", "LogSoftmax", "MatMul", "Mean", "Pow", "ReduceL1"}
_SMOOTH |= {"ReduceL2", "ReduceMean", "ReduceSum", "Sigmoid", "Sin", "Sinh", "Softmax", "Softplus"}
_SMOOTH |= {"Gelu", "Sub", "Sum", "Tan", "Tanh"}
_JUMPING = _COMPARISONS | {"Cast", "Ceil", "Div", "Floor", "Mod", "OneHot", "Round", "Sign"}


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
    fewer facts, so its nodes are judged, and these names are given, as they are for one request.
    """
    if not (steps := on_sizes(program)):
        return []
    found = {*_Judge(program.alone or program, weights, bucket, leeway).spoilt(unrounded)}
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
    data.update(x.name for s in as_run(program.steps) for body in s.bodies for x in body.inputs)
    for step in as_run(program.steps):
        if step.traits & (Trait.RANDOM | Trait.DEQUANTIZES) or not data.isdisjoint(step.reads()):
            data.update(filter(None, step.outputs))
    return data


class _Judge:
    """Follows bounds on numbers through the steps that read no data."""

    def __init__(
        self, program: Program, weights: Weights, bucket: Mapping[str, int], leeway: Leeway
    ) -> None:
        self._program, self._weights, self._bucket, self._leeway = program, weights, bucket, leeway
        self._makers: dict[str, Step] = {}
        numeric = (x for x in program.size_tensors if is_native(x.dtype))
        self._known = {x.name: self._bounds(x.values, x.shape) for x in numeric}

    def spoilt(self, unrounded: Collection[str]) -> Iterator[Step]:
        data = _data(self._program)
        for step in (each for each in as_run(self._program.steps) if data.isdisjoint(each.outputs)):
            self._makers |= dict.fromkeys(step.outputs, step)
            inputs, outputs = self._numeric(step.inputs), self._numeric(step.outputs)
            if is_understood := bool(inputs and outputs) and not step.domain:
                operands = _operands(step, inputs, outputs[0])
                result = _result(step, [*map(self._numbers, operands)], outputs[0])
                self._known |= {y.name: result for y in outputs}
            # A node that reads data is never folded, and its rule has allowed for the provider.
            read = [x.name for x in step.claims.inputs if x]
            is_folded = bool(step.claims.op or read) and data.isdisjoint(read)
            if any(y.is_float and y.name in unrounded for y in outputs) or (
                is_folded and not (is_understood and self._is_harmless(step, operands, outputs[0]))
            ):
                yield step

    def _is_harmless(self, step: Step, operands: Sequence[Tensor], y: Tensor) -> bool:
        are_exact, is_strict = all(map(self._is_exact, operands)), self._leeway is Leeway.NONE
        if is_strict and any(x.dtype == FLOAT64 for x in (*operands, y)):
            return False
        if _moves(step):
            is_across = step.op == "Gather" and not step.repair and _attribute(step, "axis")
            is_doubtful = is_across or step.op not in _MOVES
            return (y.is_float or are_exact) and not (is_strict and is_doubtful)
        if step.op == "Cast" and y.is_float:  # It rounds once, as the device does a constant.
            return operands[0].is_float or are_exact
        is_whole = step.op in _ON_WHOLE_NUMBERS or (step.op == "Cast" and y.dtype != BOOL)
        if is_whole and are_exact and self._is_exact(y):
            return True
        if step.op == "Mul" and y.is_float and _FLAGS in map(self._numbers, operands):
            return True  # It keeps a number or clears it, as in making a mask.
        if self._is_layer(step) or (step.op == "Add" and self._adds_bias(operands)):
            return True
        if self._leeway is Leeway.SINGLES:
            return self._suits_singles(step, operands, y)
        return not is_strict and self._suits_halves(step, operands, y)

    def _suits_halves(self, step: Step, operands: Sequence[Tensor], y: Tensor) -> bool:
        """Within the range of halves, a product keeps the relative error of its factors."""
        if Trait.QUANTIZES in step.traits:  # A last bit moves its result by one step at most.
            return self._numbers(operands[0]).most <= _LARGEST_HALF
        ranges = map(self._numbers, (*operands, y))
        is_within = all(x.least >= _LEAST_HALF and x.most <= _LARGEST_HALF for x in ranges)
        return step.op in _SCALING and y.is_float and is_within

    def _suits_singles(self, step: Step, operands: Sequence[Tensor], y: Tensor) -> bool:
        """A result must vary smoothly, or else come from the very operands that the CPU has."""
        if (step.op in _SMOOTH or Trait.QUANTIZES in step.traits) and _is_single(operands[0]):
            return True
        computed = (x for x in operands if x.name in self._makers or not _is_single(x))
        are_alike = all(map(self._is_exact, computed))
        return step.op in _JUMPING and are_alike and (_is_single(y) or self._is_exact(y))

    def _is_layer(self, step: Step) -> bool:
        """Whether it applies a matrix of weights. Such work is what a device is for."""
        floats = [x for x in self._numeric(step.inputs) if x.is_float]
        widths = ([n for n in x.shape if isinstance(n, int) and n >= _LEAST_WIDTH] for x in floats)
        if Trait.HEAVY not in step.traits or not any(len(each) > 1 for each in widths):
            return False
        sizes = (min(self._numbers(x).most, self._magnitudes.of(x)) for x in floats)
        return max(sizes) <= _LARGEST_HALF

    def _adds_bias(self, operands: Sequence[Tensor]) -> bool:
        makers = [self._makers[x.name] for x in operands if x.name in self._makers]
        return len(makers) == 1 and self._is_layer(makers[0])

    @cached_property
    def _magnitudes(self) -> Magnitudes:
        return Magnitudes(self._program.steps, self._weights.largest)

    def _is_exact(self, x: Tensor) -> bool:
        """Whether it holds whole numbers that a device computes with as the CPU does."""
        _, most, is_whole = self._numbers(x)
        if x.is_float:
            return is_whole and most <= min(self._leeway.value, 2 / np.finfo(x.dtype).eps)
        return x.dtype in (BOOL, INT32, INT64) and most <= EXACT_IN_SINGLE

    def _numbers(self, x: Tensor) -> _Numbers:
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
        return _Numbers(1, most, True) if is_whole or not x.is_float else _Numbers(least, most)

    def _bounds(self, values: Sequence[Scalar], shape: Sequence[Scalar] = ()) -> _Numbers:
        sizes = [largest(each, self._bucket, shape) for each in values]
        most = math.inf if any(map(math.isnan, sizes)) else max(sizes, default=0)
        if all(whole(each) is not None for each in values):
            return _Numbers(1, most, True)
        varies = any(isinstance(each, Expr) for each in values)
        return _Numbers(0 if varies else min(filter(None, sizes)), most)

    def _numeric(self, names: Sequence[str]) -> list[Tensor]:
        """The facts of these tensors, or none unless each is known to hold plain numbers."""
        facts = [self._program.tensors.get(name) for name in names if name]
        tensors = [x for x in facts if isinstance(x, Tensor) and is_native(x.dtype)]
        return tensors if len(tensors) == len(facts) else []


def _is_single(x: Tensor) -> bool:
    return x.is_float and x.dtype != FLOAT64


def _moves(step: Step) -> bool:
    is_plain = _attribute(step, "reduction") in (None, "none", b"none")
    return step.op in _MOVES or step.op in _PICKING or (step.op in _PLACING and is_plain)


def _operands(step: Step, inputs: Sequence[Tensor], y: Tensor) -> Sequence[Tensor]:
    """The inputs whose numbers go into the result, unlike a shape or an index."""
    if step.op == "ConstantOfShape":
        return [y]
    if step.op in _CHOICES or step.op in _PLACING:
        return [x for x in inputs if x.dtype == y.dtype]
    return inputs[:1] if _moves(step) else inputs


def _result(step: Step, given: Sequence[_Numbers], y: Tensor) -> _Numbers:
    least, most = [x.least for x in given], [x.most for x in given]
    is_whole = all(x.is_whole for x in given)
    if (_moves(step) and step.op != "Pad") or (step.op == "Cast" and y.dtype.kind != "u"):
        return _Numbers(min(least, default=0), max(most, default=math.inf), is_whole)
    match step.op:
        case "Add" | "Sub":
            return _Numbers(is_whole, sum(most), is_whole)
        case "Mul":
            return _Numbers(math.prod(least), math.prod(most) if all(most) else 0, is_whole)
        case "Div" | "Reciprocal":
            low, high = (least[0], most[0]) if step.op == "Div" else (1, 1)
            return _Numbers(low / (most[-1] or 1), high / least[-1] if least[-1] else math.inf)
        case "Sqrt":
            return _Numbers(math.sqrt(least[0]), math.sqrt(most[0]))
        case "Ceil" | "Floor" | "Round":
            return _Numbers(1, most[0] + 1, True)
        case "Mod":
            return _Numbers(is_whole, most[1], is_whole)
    return _Numbers()


def _attribute(step: Step, name: str) -> object:
    value = step.attributes.get(name)
    return helper.get_attribute_value(value) if isinstance(value, AttributeProto) else value
