"""Finding where a device would spoil what follows from sizes and constants alone.

With fixed sizes, onnxruntime computes all of that beforehand, on the CPU. In a bucket the real
sizes are inputs, so the device computes it, perhaps in halves or with 32-bit integers. A few
roundings do no more harm there than in any layer. But some steps magnify them: a Floor, the sine of
a large angle, a difference of large numbers, or a division that follows an overflow. In singles,
too, the last bit of a quotient can decide a Floor.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from dynshape._compile.ir.arithmetic import dims_with_buckets, largest, whole
from dynshape._compile.ir.facts import BOOL, FLOAT64, STRING, Tensor
from dynshape._compile.ir.program import Program, Step, as_run, live
from dynshape._compile.ir.registry import Trait
from dynshape._compile.rules.standard.angles import is_spare
from dynshape._compile.rules.tables import is_lookup
from dynshape._config.target import Target
from dynshape._plan.values import EXACT_IN_SINGLE
from dynshape._sizes import Expr, Scalar, has_positions, padded_dims, product

_LEAST_HALF, _EXACT_IN_HALF, _LARGEST_HALF = 2**-14, 2048, 65504
_LARGE = 8  # Halves up to this are within 0.004 of their numbers.
_MOVING = {"Abs", "Clip", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"}
_MOVING |= {"Identity", "Max", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape"}
_MOVING |= {"ScatterElements", "ScatterND", "Slice", "Split", "Squeeze", "Tile", "Transpose"}
_MOVING |= {"Cast", "CastLike", "Trilu", "Unsqueeze", "Where"}
_SUMS = {"Add", "Sub", "Sum"}
_PRODUCTS = {"Einsum", "MatMul", "Mul"}
_TOTALS = {"CumSum", "ReduceL1", "ReduceSum"}
_STEPPED = {"ArgMax", "ArgMin", "Ceil", "Floor", "Hardmax", "Mod", "OneHot", "Round", "TopK"}
_COMPARING = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign"}
_STEEP = {"Cos", "Cosh", "Exp", "Sin", "Sinh", "Tan"}
_UNBOUNDED = {"BitShift", "ReduceProd"}
_GENTLE = {"ConstantOfShape", "Erf", "LogSoftmax", "Sigmoid", "Softmax", "Tanh"}
_STEEP_NEAR_0 = {"Div", "Log", "Pow", "Reciprocal", "Sqrt"}
_UNDERSTOOD = _MOVING | _SUMS | _PRODUCTS | _TOTALS | _STEPPED | _COMPARING | _STEEP
_UNDERSTOOD |= _GENTLE | _STEEP_NEAR_0
_WIDENING = {"Pow", *_PRODUCTS, *_TOTALS, *_UNBOUNDED}


class Risk(NamedTuple):
    """The device may spoil this step once one of these dims passes the limit."""

    step: Step
    dims: frozenset[str]
    limit: int


class _Numbers(NamedTuple):
    most: float = 1  # About the largest magnitude. Weights that were left on disk count as 1.
    is_whole: bool = False
    grows: bool = False  # With a dim, though perhaps only up to a bound.
    is_rough: bool = False  # Its last bit may differ from onnxruntime's, even in singles.
    is_fusible: bool = False  # A sum or a product, which a device may join with a later factor.
    is_loose: bool = False  # Rounded numbers may have cancelled, so its error is not relative.

    @property
    def fit_halves(self) -> bool:
        return self.is_whole and self.most <= _EXACT_IN_HALF

    @property
    def is_mask(self) -> bool:
        return not self.grows and (self.most >= 1e9 or self.most in (1e4, _LARGEST_HALF))


def risk_of(program: Program, target: Target, is_packed: bool = False) -> Risk | None:
    """If requests are packed, positions are inputs too."""
    if not (target.saturates or target.narrows):
        return None
    dims = {
        x.name: dims_with_buckets([*x.values, *x.shape])
        for x in program.size_tensors
        if x.is_input or (is_packed and any(map(has_positions, x.values)) and padded_dims(x.shape))
    }
    firm = [step for step in as_run(program.steps) if not is_spare(step)]
    _, needed = live(firm, (y.name for y in program.outputs.values()))
    steps = [s for s in without_data(program, set(program.inputs)) if needed & {*s.outputs}]
    for step in steps:
        if own := frozenset[str]().union(*(dims.get(name, ()) for name in step.reads())):
            dims |= dict.fromkeys(step.outputs, own)
    risk = None
    for limit in (*(EXACT_IN_SINGLE >> power for power in range(25)), 0):
        spoilt = _spoilt(program, steps, target, limit) if limit else iter(())
        if not (found := [step for step in spoilt if step.outputs[0] in dims]):
            break
        reaching = frozenset[str]().union(*(dims[step.outputs[0]] for step in found))
        risk = Risk(found[0], reaching | (risk.dims if risk else frozenset()), limit // 2)
    return risk


def without_data(program: Program, inputs: set[str]) -> Iterator[Step]:
    """The steps that none of these inputs reach, and that onnxruntime folds if sizes are fixed."""
    data = {x.name for name, x in program.inputs.items() if name in inputs}
    data.update(x.name for s in as_run(program.steps) for body in s.bodies for x in body.inputs)
    for step in as_run(program.steps):
        if step.traits & (Trait.RANDOM | Trait.DEQUANTIZES) or not data.isdisjoint(step.reads()):
            data.update(step.outputs)
        else:
            yield step


def _spoilt(program: Program, steps: Sequence[Step], target: Target, limit: int) -> Iterator[Step]:
    """The steps that are at risk if no dim is above the limit."""
    numeric = (x for x in program.size_tensors if x.dtype != STRING)
    known = {x.name: _given(x.values, x.shape, limit) for x in numeric}

    def numbers(x: Tensor, computed: _Numbers) -> _Numbers:
        if x.dtype == BOOL:
            return _Numbers(1, True)
        if x.value is not None and x.dtype.kind in "iuf":
            return _given([*x.value.flat], (), limit)
        if x.formula is not None:
            return _given([x.formula], x.shape, limit)
        most = max(map(abs, x.span)) if x.span else math.inf
        is_stored = x.name not in known and x.name not in made
        if most < computed.most or (is_stored and most < math.inf):
            computed = computed._replace(most=most)
        return computed._replace(is_whole=computed.is_whole or not x.is_float)

    made = {name for step in steps for name in step.outputs}
    for step in steps:
        inputs, outputs = (
            [x for x in map(program.tensors.get, names) if isinstance(x, Tensor)]
            for names in (step.inputs, step.outputs)
        )
        if not (inputs and outputs):
            continue
        data = [x for x in inputs if x.is_float] if step.op in _MOVING else inputs
        data = data or [x for x in inputs if x.dtype == outputs[0].dtype] or inputs
        data = data[:1] if step.op in _TOTALS or step.op.startswith("Gather") else data
        operands = [numbers(x, known.get(x.name, _Numbers())) for x in data]
        result = _result(step, data, operands, limit)
        if step.op == "ConstantOfShape" and (element := outputs[0].uniform) is not None:
            result = _given([element], (), limit)
        known |= {y.name: numbers(y, result) for y in outputs}
        if step.repair and not is_lookup(step):  # Its rule has allowed for the provider.
            continue
        if Trait.QUANTIZES in step.traits:  # A last bit moves its result by one step at most.
            overflows = operands[0].most > _LARGEST_HALF and not operands[0].is_mask
            if target.saturates and (overflows or operands[0].is_loose):
                yield step
        elif data[0].is_float:
            # What is safe in halves is also safe in the singles that stand in for doubles.
            is_coarse = target.saturates or data[0].dtype == FLOAT64
            jumps = step.op in _STEPPED or step.op in _COMPARING or not outputs[0].is_float
            is_spoilt = is_coarse and (
                _may_cancel(step.op, data, operands)
                or _magnifies(step.op, operands, outputs[0], limit)
            )
            if is_spoilt or (jumps and any(x.is_rough for x in operands)):
                yield step
        elif _outgrows(step, operands, outputs[0], result.most, target):
            yield step


def _outgrows(step: Step, given: Sequence[_Numbers], y: Tensor, most: float, to: Target) -> bool:
    """Whether a step on integers may need more bits than the device gives it."""
    wide = [x.most > EXACT_IN_SINGLE and (to.narrows or to.rounds_integers) for x in given]
    if step.op in ("Div", "Mod"):
        return to.rounds_integers or wide[0]
    if step.op in _COMPARING:  # One small operand is enough for it to be exact.
        return all(wide)
    if y.dtype.kind not in "iu":
        return False
    if y.dtype.itemsize < 4:  # A device may saturate where the CPU wraps.
        return most > np.iinfo(y.dtype).max
    is_wide = min(most, max(map(abs, y.span or (math.inf,)))) > EXACT_IN_SINGLE
    return is_wide and y.formula is None and (step.op in _WIDENING or is_lookup(step))


def _given(values: Sequence[Scalar], shape: Sequence[Scalar], limit: int) -> _Numbers:
    most = max((largest(each, limit, shape) for each in values), default=0)
    is_whole = all(whole(each) is not None or each in (math.inf, -math.inf) for each in values)
    return _Numbers(most, is_whole, any(isinstance(each, Expr) for each in values))


def _result(step: Step, data: Sequence[Tensor], given: Sequence[_Numbers], limit: int) -> _Numbers:
    op, sizes = step.op, [each.most for each in given]
    most, grows = max(sizes), any(each.grows for each in given)
    if op in _SUMS:
        most = sum(sizes)
    elif op in _PRODUCTS:
        most = math.prod(sizes) if all(sizes) else 0
    elif op in _TOTALS:
        most, grows = most * largest(product(data[0].shape), limit), True
    elif op == "Mod":
        most = sizes[1]
    elif op == "Div":
        span = data[1].span
        most = sizes[0] / (min(map(abs, span)) if span and span[0] * span[1] > 0 else 1)
    elif op in ("Exp", "Pow"):
        base, exponent = (math.e, most) if op == "Exp" else sizes
        most = math.exp(min(math.log(max(base, 1)) * exponent, 100)) if exponent else 1
    elif op in ("Log", "Sqrt"):
        most = math.sqrt(most) if op == "Sqrt" else math.log(most + math.e)
    elif op in _UNBOUNDED and most > 1:
        most = math.inf
    stays_whole = op in _MOVING or op in _SUMS or op in _PRODUCTS or op in _TOTALS
    is_whole = op in _STEPPED - {"Mod", "TopK"} or (stays_whole and all(x.is_whole for x in given))
    # A device may divide by multiplying, join a sum with a product, or approximate a function.
    halves = op == "Div" and math.frexp(data[1].uniform or 0)[0] == 0.5
    is_kept = op in _MOVING or op == "Mul" or halves
    is_rough = any(x.is_rough for x in given) if is_kept else grows and not is_whole
    if not data[0].is_float or is_lookup(step):
        return _Numbers(most, is_whole, grows)
    is_fusible = any(x.is_fusible for x in given)
    is_rough |= op == "Mul" and is_fusible and grows and not is_whole
    is_fusible = op in _SUMS or op == "Mul" or (is_kept and is_fusible)
    cancels = (op in _SUMS or op == "Log") and any(x.grows and not x.is_whole for x in given)
    is_loose = not is_whole and (cancels or any(x.is_loose for x in given))
    return _Numbers(most, is_whole, grows, is_rough, is_fusible, is_loose)


def _may_cancel(op: str, data: Sequence[Tensor], given: Sequence[_Numbers]) -> bool:
    """Whether a step may take rounded numbers from each other, or divide by what that leaves."""
    if op in _STEEP_NEAR_0:
        return given[-1 if op == "Div" else 0].is_loose
    sums_products = op in ("Einsum", "MatMul") and data[0].shape[-1:] != (1,)
    return (sums_products or op not in _UNDERSTOOD) and any(x.grows for x in given)


def _magnifies(op: str, given: Sequence[_Numbers], y: Tensor, limit: int) -> bool:
    """Whether a step on floats may make much of their being rounded to halves."""
    are_whole = all(x.is_whole for x in given)
    if op in _COMPARING:  # One exact operand is enough among whole numbers.
        # But 2049 is rounded to 2048.
        is_exact = any(x.most < _EXACT_IN_HALF or x.is_mask for x in given)
        return not (are_whole and (is_exact or all(x.fit_halves for x in given)))
    if op == "CumSum":  # A device rounds each partial sum, and those errors add up.
        count = max((largest(size, limit) for size in y.shape), default=1)
        if count > _LARGE and not given[0]._replace(most=given[0].most * count).fit_halves:
            return True
    if all(x.fit_halves for x in given) and op != "Mod":
        return False
    if op in _STEPPED or not y.is_float:
        return not (are_whole and y.dtype == BOOL)
    if op in _SUMS:
        large = [x for x in given if x.most > _LARGE and not x.is_mask]
        return len(large) > 1 and any(x.grows for x in large)
    if op in _PRODUCTS and any(a.is_loose and b.most > _LARGE for a, b in permutations(given, 2)):
        return True
    if op.endswith("Softmax"):
        return given[0].grows and given[0].most > _LARGE
    if op in _STEEP or op == "Pow":
        if given[-1].most > _LARGE:
            return True
    elif op in _MOVING or (op == "Mul" and are_whole):
        return False
    return any(x.most > _LARGEST_HALF or 0 < x.most < _LEAST_HALF for x in given)
