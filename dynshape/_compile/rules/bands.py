"""Attention under a band mask, which is a window although each of its nodes is global.

The walk follows the tensors that pair each query with each key, and what they hold far from the
diagonal. If a softmax gives those pairs no weight, the product with the values has a window.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from dynshape._compile.ir import spans
from dynshape._compile.ir.arithmetic import place, spread
from dynshape._compile.ir.dependence import POINTWISE, Band, Known, Pairs, Score
from dynshape._compile.ir.facts import BOOL, FINITE, Tensor, scalars
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.repairs import filled
from dynshape._compile.rules.special_values import LARGEST_OPERAND
from dynshape._compile.rules.standard.contraction import labels_of
from dynshape._plan.windows import Window
from dynshape._sizes import (
    Point,
    Size,
    Variable,
    all_dims,
    at_least,
    of,
    position,
    substitute,
    variables,
)

_WIDEST = 1 << 14  # The farthest distance at which a mask is searched for its edge.
_LOWEST = -1e37  # Exporters mask with the lowest float. No score makes up for that.
_LARGEST_SCORE = 1e30  # Added to any finite number, this is rounded off before it overflows.
_OF_POSITIONS = Score(2.0**63)
_PRODUCT = Score(LARGEST_OPERAND**2 * 2**20)  # Each run checks that its operands are no larger.
_VIEWS = ("Identity", "Expand", "Reshape", "Unsqueeze", "Squeeze", "Tile", "Dropout")
_PRODUCTS = ("MatMul", "Einsum")
_KEEP_SCORES = ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Tanh", "Cast", "Transpose", "Gather")

_COMPARISONS: dict[str, Callable[[Size, Size], Size]] = {
    "Less": lambda a, b: at_least(b, a + 1),
    "LessOrEqual": lambda a, b: at_least(b, a),
    "Greater": lambda a, b: at_least(a, b + 1),
    "GreaterOrEqual": at_least,
    "Equal": lambda a, b: at_least(a, b) * at_least(b, a),
}
_ON_NUMBERS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(("And", "Min"), min),
    **dict.fromkeys(("Or", "Max"), max),
    "Not": operator.not_,
    "Xor": operator.ne,
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
}
_ABSORBING = {"And": 0, "Or": 1}  # The result, whatever the other operand is.


def follow_band(node: Node, inputs: Sequence[Tensor | None], y: Tensor) -> Tensor:
    """After a node's rule: note what is known of its pairs, or claim the window that they give.

    Returns the tensor that takes the place of the node's result `y`.
    """
    given, known, weights = [x for x in inputs if x], node.builder.pairs, None
    if y.name in known or node.operator.domain:
        return y
    if node.type == "Attention":
        weights = _fused(node, given[:3], inputs[3:])
    elif axes := _paired_axes(y):
        if (pairs := _pairs(node, given, y, *axes)) and not _may_outweigh(y, pairs):
            known[y.name] = pairs
    elif node.type in _PRODUCTS and len(given) == 2 and given[0].name in known:
        weights = known[given[0].name] if _sums_over_keys(node, *given) else None
    if not (weights and weights.is_weighted and weights.values[::2] == (0, 0)):
        return y
    return _claimed(node, weights, given[2 if node.type == "Attention" else 1], y)


def _may_outweigh(y: Tensor, pairs: Pairs) -> bool:
    """Whether a distant score may overflow float16. No mask that is added hides an infinity."""
    is_masked = all(isinstance(x, int | float) for x in pairs.values[::2])
    return y.dtype == "float16" and not (is_masked or pairs.is_weighted)


def _sums_over_keys(node: Node, p: Tensor, v: Tensor) -> bool:
    """Whether a product weighs the values `v` by each query's row of `p`."""
    if not _is_on_last_axes(p) or _paired_axes(v):
        return False
    if node.type == "MatMul":
        return v.shape[-2:-1] == p.shape[-1:]
    (pairs, values), kept = labels_of(node.parameters["equation"], [p.rank, v.rank])
    query, key = pairs[-2:]
    return query in kept and query not in values and key in values and key not in kept


def _claimed(node: Node, weights: Pairs, v: Tensor, y: Tensor) -> Tensor:
    """Claim the window of a band for the node, and have each run check its result for NaN.

    The window presumes that every key and value is finite, since any other reaches every query,
    even at a weight of 0. It also presumes that no distant score outweighs the mask.
    """
    if node.builder.trusts_nothing or not y.is_float:
        return y
    y = y if y.span else filled(node, y, 0)  # A row of the padding may be all masked.
    node.builder.trusted[y.name] = True
    window, sources = Window(weights.before, weights.after), sorted({*weights.sources, v.name})
    node.claims.band = Band(weights.dim, window, sources, weights.factors)
    return y


def _paired_axes(x: Tensor) -> tuple[int, int] | None:
    """The two axes that run along one dim, if no other does."""
    for first, axis in enumerate(x.axes):
        if axis.size in x.shape[first + 1 :] and len(dims := all_dims([axis.size])) == 1:
            having = [index for index, size in enumerate(x.shape) if dims & all_dims([size])]
            if len(having) == 2 and not any(x.axes[index].factors for index in having):
                return having[0], having[1]
    return None


def _is_on_last_axes(x: Tensor) -> bool:
    return _paired_axes(x) == (x.rank - 2, x.rank - 1)


def _pairs(node: Node, inputs: list[Tensor], y: Tensor, query: int, key: int) -> Pairs | None:
    length = y.shape[query]
    (dim,) = all_dims([length])
    if found := _from_positions(node, inputs, y, query, key):
        return Pairs(dim, frozenset(), *found)
    parts = [_operand(node, x, dim, length) for x in inputs]
    if len(own := [each for each in parts if each]) < len(parts):
        return None
    sources = frozenset[str]().union(*(each.sources for each in own))
    factors = frozenset[str]().union(*(each.factors for each in own))
    before, after = (max((getattr(x, n) for x in own), default=0) for n in ("before", "after"))
    is_weighted = any(x.is_weighted for x in own)
    pairs = Pairs(dim, sources, (None,) * 3, before, after, is_weighted, factors)
    if node.type == "Softmax":
        axis = y.axis(node.parameters.get("axis", -1 if node.opset >= 13 else 1))
        return _weighted(own[0]) if axis == key == y.rank - 1 else None
    if node.type == "Trilu":
        is_plain = _is_on_last_axes(y) and not pairs.is_weighted
        return _triangle(node, own[0], *inputs[1:]) if is_plain else None
    if node.claims.along(dim) is not POINTWISE:
        return None
    if pairs.is_weighted and not y.is_float:
        # In a row that is all masked, the weights outside the band are NaN and not 0.
        return pairs if _hides_no_distant_nan(node, inputs[0]) else None
    keeps_rows = node.type in (*_VIEWS, *_ON_NUMBERS, "Cast", "Where")
    if pairs.is_weighted and not keeps_rows:
        return None
    if node.type in _PRODUCTS:
        is_plain = len(inputs) == 2 and sources == {x.name for x in inputs}
        return replace(pairs, values=(_PRODUCT,) * 3, factors=sources) if is_plain else pairs
    behind, diagonal, ahead = (_value(node, y, [x.values[i] for x in own]) for i in range(3))
    return replace(pairs, values=(behind, diagonal, ahead))


def _operand(node: Node, x: Tensor, dim: str, length: Size) -> Pairs | None:
    """An input as pairs. One that has the dim once is read at the query's place or the key's."""
    if (pairs := node.builder.pairs.get(x.name)) and pairs.dim == dim:
        return pairs
    having = [axis for axis in x.axes if dim in all_dims([axis.size])]
    if len(having) > 1 or any(axis.size != length or axis.factors for axis in having):
        return None
    only = x.value.flat[0] if x.value is not None and len({*x.value.flat}) == 1 else x.uniform
    own = frozenset([x.name])
    if x.span == FINITE and x.name not in node.builder.makers and not scalars(x):  # A large weight.
        return Pairs(dim, own, (Score(LARGEST_OPERAND),) * 3, factors=own)
    is_checked = x.is_float and x.value is None
    score = Score(spans.absolute(x.span or FINITE)[1]) if x.span or is_checked else None
    return Pairs(dim, own, (only if isinstance(only, int | float) else score,) * 3)


def _hides_no_distant_nan(node: Node, weights: Tensor) -> bool:
    """Whether a test of a softmax's result can only meet a NaN that comes from inside the band.

    A mask that is added lets through the NaN of any key, unless each run checks the scores.
    """
    if not (scores := node.made_by(weights, "Softmax")):
        return False
    given = node.builder.makers[weights.name].claims.inputs[0]
    is_selected = isinstance(given, Tensor) and node.made_by(given, "Where")
    return bool(is_selected) or scores[0] in node.builder.trusted


def _value(node: Node, y: Tensor, operands: Sequence[Known]) -> Known:
    """What an elementwise node makes of these operands."""
    op, numbers = node.type, [x for x in operands if isinstance(x, int | float)]
    if op in _VIEWS:
        return operands[0]
    if op == "ConstantOfShape":
        element = node.parameters.get("value")
        return float(numpy_helper.to_array(element).item()) if element else 0.0
    if op == "Where":
        condition, a, b = operands
        if isinstance(condition, int | float):
            return a if condition else b
        if a == b or y.dtype.kind != "f" or math.inf in (a, b) or None in (a, b):
            return a if a == b else None
        return Score(max(map(_magnitude, (a, b))))
    if len(numbers) == len(operands) and op in (*_ON_NUMBERS, "Cast"):
        with np.errstate(all="ignore"):
            exact = numbers[0] if op == "Cast" else _ON_NUMBERS[op](*numbers)
            return float(np.array(exact).astype(y.dtype)) if y.dtype.kind in "biuf" else None
    if op in _ABSORBING and _ABSORBING[op] in numbers:
        return _ABSORBING[op]
    if None in operands or math.inf in numbers or op not in _KEEP_SCORES:
        return None
    sizes = [*map(_magnitude, operands)]
    if op == "Add" and -math.inf in numbers:
        return -math.inf
    if op == "Add" and min(sizes) < _LARGEST_SCORE:
        return min(numbers) if min(numbers, default=0) <= _LOWEST else Score(sum(sizes))
    if op == "Div":
        sizes[1] = 1 / sizes[1] if sizes[1] and operands[1] in numbers else math.inf
    most = 1 if op == "Tanh" else math.prod(sizes) if op in ("Mul", "Div") else sum(sizes)
    return Score(most) if most < _LARGEST_SCORE else None


def _magnitude(x: Known) -> float:
    return x.most if isinstance(x, Score) else math.inf if x is None else abs(x)


def _from_positions(
    node: Node, inputs: Sequence[Tensor], y: Tensor, query: int, key: int
) -> tuple[tuple[Known, Known, Known], int, int] | None:
    """For a result that follows from the distance between the query and the key alone."""
    formula = y.formula
    if y.dtype == BOOL and node.type in _COMPARISONS:
        a, b = (spread(x, y.shape) for x in inputs)
        formula = None if a is None or b is None else _COMPARISONS[node.type](a, b)
    if formula is None or all_dims([formula]):
        return None
    i, j = place(y, query), place(y, key)
    if substitute(formula, {i: of(i) + 1, j: of(j) + 1}) != formula:
        return None
    (behind, before), (ahead, after) = (
        _far(substitute(formula, {near: 0}), far) for near, far in ((j, i), (i, j))
    )
    diagonal = substitute(formula, {i: 0, j: 0})
    return (behind, diagonal if isinstance(diagonal, int) else _OF_POSITIONS, ahead), before, after


def _far(formula: Size, distance: Variable) -> tuple[Known, int]:
    """What a formula is at every distance past some last one, and that distance."""
    if variables(formula) - {distance}:
        return _OF_POSITIONS, 0
    values = np.asarray(Point({}).along(substitute(formula, {distance: position()}), _WIDEST))
    last = int(np.max(np.flatnonzero(values != values[-1]), initial=0))
    beyond = substitute(formula, {distance: of(distance) + last + 1})  # This is the proof.
    return (beyond, last) if isinstance(beyond, int) else (_OF_POSITIONS, 0)


def _triangle(node: Node, x: Pairs, k: Tensor | None = None) -> Pairs | None:
    offset = 0 if k is None else None if k.value is None else k.value.item()
    if not isinstance(offset, int):
        return None
    behind, diagonal, ahead = x.values
    before, after = max(x.before, -offset), max(x.after, offset)
    if node.parameters.get("upper", 1):
        values: tuple[Known, Known, Known] = 0, diagonal if offset <= 0 else 0, ahead
    else:
        values = behind, diagonal if offset >= 0 else 0, 0
    return replace(x, values=values, before=before, after=after)


def _weighted(scores: Pairs) -> Pairs | None:
    """The weights that a softmax makes of `scores`, if they are 0 outside the band.

    A finite mask needs an unmasked diagonal, since a row that is all masked by a finite number
    shares its weight among every key.
    """
    behind, diagonal, ahead = scores.values
    most = _LOWEST if _magnitude(diagonal) < _LARGEST_SCORE else -math.inf
    if scores.is_weighted or not all(isinstance(x, float) and x <= most for x in (behind, ahead)):
        return None
    return replace(scores, values=(0, None, 0), is_weighted=True)


def _fused(node: Node, operands: Sequence[Tensor], others: Sequence[Tensor | None]) -> Pairs | None:
    """The weights of ONNX's Attention, whose band comes from its mask, its attributes or both."""
    q, k, v = operands
    mask, length, form = others[0] if others else None, q.shape[-2], node.parameters
    if any(others[1:]) or any(node.wanted[1:]) or len(dims := all_dims([length])) != 1:
        return None
    (dim,) = dims
    if any(x.shape[-2] != length or not _operand(node, x, dim, length) for x in (q, k, v)):
        return None
    if q.dtype == "float16" or abs(form.get("scale", 1)) > 1e3:
        return None
    scores = Pairs(dim, frozenset(), (_PRODUCT,) * 3)
    if mask:
        if not (given := node.builder.pairs.get(mask.name)) or not _is_on_last_axes(mask):
            return None
        hidden: dict[Known, Known] = {0: float(np.finfo(q.dtype).min), 1: _PRODUCT}
        behind, diagonal, ahead = (hidden.get(x) if mask.dtype == BOOL else x for x in given.values)
        scores = replace(given, values=(behind, diagonal, ahead))
    (behind, diagonal, ahead), lowest = scores.values, float(np.finfo(q.dtype).min)
    left = form.get("left_window_size", -1)
    right = 0 if form.get("is_causal") else form.get("right_window_size", -1)
    scores = replace(
        scores,
        sources=scores.sources | {q.name, k.name},
        factors=scores.factors | {q.name, k.name},
        values=(behind if left < 0 else lowest, diagonal, ahead if right < 0 else lowest),
        before=scores.before if left < 0 else left,
        after=scores.after if right < 0 else right,
    )
    return None if form.get("softcap") else _weighted(scores)
