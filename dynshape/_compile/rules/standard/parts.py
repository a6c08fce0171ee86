"""Attention over a cache that stays in two parts.

Moves and scalings of the cache are deferred. A matrix product then runs on each part, with grouped
heads folded into its other operand, and only the softmax joins the small scores.
"""

from collections.abc import Sequence
from dataclasses import replace

from dynshape._compile.ir.facts import Axis, Leak, Special, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.parts import Arrangement, Parts, Repeat
from dynshape._compile.ir.registry import MICROSOFT, parts_rule
from dynshape._compile.rules.qdq.grids import Grid, grid_of
from dynshape._compile.rules.standard.heads import in_shape
from dynshape._compile.rules.standard.slices import sliced
from dynshape._compile.rules.standard.softmax import hidden
from dynshape._sizes import Size, at_bucket, is_padded, product

_ELEMENTWISE = ("Add", "Sub", "Where", "Max", "Min", "Cast", "Tanh", "IsNaN", "Neg", "Exp")


@parts_rule("Concat")
def appended(node: Node, y: Tensor, old: Tensor, *rest: Tensor) -> Parts | None:
    axis = y.axis(node.parameters["axis"])
    if not node.builder.caches.is_cache(old) or len(rest) != 1 or not is_padded(old.shape[axis]):
        return None
    return Parts.of(old, rest[0], axis)


@parts_rule("DequantizeLinear")
@parts_rule("DequantizeLinear", domain=MICROSOFT)
def dequantized(node: Node, y: Tensor, x: Tensor, *parameters: Tensor | None) -> None:
    """Note a dequantised cache.

    Its parts are not kept, since two products and a sum need floats.
    """
    if node.builder.caches.is_state(x):
        node.builder.caches.dequantized[y.name] = x


@parts_rule("QuantizeLinear")
@parts_rule("QuantizeLinear", domain=MICROSOFT)
def quantized(node: Node, y: Tensor, x: Tensor, *parameters: Tensor | None) -> Parts | None:
    """A cache of integers comes back as it was if it is quantised as it was dequantised."""
    caches = node.builder.caches
    parts = caches.parts_of(x)
    if not (parts and parts.is_plain and (cache := caches.dequantized.get(parts.old.name))):
        return None
    grid = _grid(node, y)
    if not grid or grid != _grid(node, parts.old):
        return None
    new = node.emit(parts.new.axes, parts.new, *parameters).but(dtype=y.dtype)
    return Parts.of(cache, new, parts.axis)


def _grid(node: Node, result: Tensor) -> Grid | None:
    step = node.builder.makers[result.name]
    return grid_of(step, {x.name: x.uniform for x in step.facts if isinstance(x, Tensor)}.get)


@parts_rule("Transpose")
def transposed(node: Node, y: Tensor, x: Tensor) -> Parts | None:
    if not (parts := node.builder.caches.parts_of(x)):
        return None
    order = node.parameters.get("perm") or reversed(range(x.rank))
    return replace(parts, arrangement=tuple(parts.arrangement[axis] for axis in order))


@parts_rule("Expand", "Tile")
def repeated(node: Node, y: Tensor, x: Tensor) -> Parts | None:
    if not (parts := node.builder.caches.parts_of(x)):
        return None
    added = y.rank - x.rank
    arrangement = []
    before = [1] * added + [*x.shape]
    for own, old, new in zip(((),) * added + parts.arrangement, before, y.shape, strict=True):
        if old not in (1, new):
            return None
        arrangement.append(own if old == new else (Repeat(new),))
    return replace(parts, arrangement=tuple(arrangement))


@parts_rule("Reshape", "Unsqueeze", "Squeeze", "Flatten")
def regrouped(node: Node, y: Tensor, x: Tensor) -> Parts | None:
    if not (parts := node.builder.caches.parts_of(x)):
        return None
    if (arrangement := _regrouped(parts, y.shape)) and (parts.axis,) in arrangement:
        return replace(parts, arrangement=arrangement)
    before, length = product(x.shape[: parts.seam]), x.shape[parts.seam]
    seams = (i for i, n in enumerate(y.shape) if n == length and product(y.shape[:i]) == before)
    if (seam := next(seams, None)) is None or not (plain := _plain(node, x)):
        return None
    return _viewed(node, plain.halves, parts.lengths, y.shape, seam)


@parts_rule("Mul", "Div")
def scaled(node: Node, y: Tensor, a: Tensor, b: Tensor) -> Parts | Tensor | None:
    for x, other in [(a, b), (b, a)] if node.type == "Mul" else [(a, b)]:
        parts = node.builder.caches.parts_of(x)
        if parts and x.is_float and x.shape == y.shape and (number := other.uniform):
            scale = parts.scale * number if node.type == "Mul" else parts.scale / number
            return replace(parts, scale=scale)
    return elementwise(node, y, a, b)


@parts_rule(*_ELEMENTWISE)
def elementwise(node: Node, y: Tensor, *inputs: Tensor) -> Parts | None:
    found = [(x, parts) for x in inputs if (parts := node.builder.caches.parts_of(x))]
    if not found:
        return None
    first, parts = found[0]
    if len(inputs) == 1 and parts.scale == 1:  # It commutes with the arrangement.
        old, new = (node.op(node.type, half, **node.parameters) for half in parts.halves)
        return replace(parts, old=old, new=new)
    seam = parts.seam - first.rank
    cuts = [_halves(node, x, seam, parts.lengths) for x in inputs]
    old, new = (node.op(node.type, *each, **node.parameters) for each in zip(*cuts, strict=True))
    return Parts.of(old, new, y.axis(seam))


@parts_rule("Softmax")
def softmax(node: Node, y: Tensor, x: Tensor) -> Parts | None:
    last = x.rank - 1
    axis = x.axis(node.parameters.get("axis", -1 if node.opset >= 13 else 1))
    if not (parts := _plain(node, x)) or not axis == parts.axis == last:
        return None
    if len({tuple(axis.bare for axis in half.axes[:last]) for half in parts.halves}) > 1:
        return None
    scores = [hidden(node, h, [last]) if h.axes[last].padded else h for h in parts.halves]
    # The padding of the old part stays where it is, between the two.
    axes = [*parts.old.axes[:last], Axis(at_bucket(x.shape[last]))]
    weights = node.emit(axes, node.raw("Concat", axes, *scores, axis=last))
    shapes = [half.axes for half in parts.halves]
    halves = node.sibling("Split", 2).emit_all(shapes, weights, axis=last, split=[*parts.lengths])
    old, new = (h.but(span=y.span).with_fill(Special.ZERO_OR_NAN, [last]) for h in halves)
    return Parts.of(old, new, last)


@parts_rule("MatMul")
def matmul(node: Node, y: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    caches = node.builder.caches
    if not (parts := caches.parts_of(b)) or min(a.rank, b.rank) < 2 or parts.seam < b.rank - 2:
        return None
    summed = parts.seam == b.rank - 2
    folded = _without_repeats(node, parts, b) if a.shape[:-2] == b.shape[:-2] else None
    if not (right := folded or _plain(node, b)):
        return None
    lefts = _halves(node, a, -1, parts.lengths) if summed else (_times(node, a, right.scale),) * 2
    products = []
    for left, half in zip(lefts, right.halves, strict=True):
        if folded:  # The heads that share their keys become further rows of one product.
            groups = product(f.count for f in _factors(parts.arrangement) if isinstance(f, Repeat))
            left = in_shape(node, left, *half.shape[:-2], groups * a.shape[-2], left.shape[-1])
        if folded and not summed and half is right.new and not node.builder.target.turns_outputs:
            result = _by_rows(node, left, parts)
        else:
            result = node.op("MatMul", left, half)
        products.append(in_shape(node, result, *y.shape[:-1], half.shape[-1]))
    if summed:
        return _times(node, node.op("Add", *products), right.scale)
    # A reader that needs whole scores joins these small products, and not the keys.
    whole = node.op("Concat", *products, axis=y.rank - 1)
    caches.parts[whole.name] = Parts.of(products[0], products[1], y.rank - 1)
    return whole


def _by_rows(node: Node, queries: Tensor, keys: Parts) -> Tensor:
    """The scores of the new keys, as the transpose of the product the other way round.

    The graph returns those keys. If they were rotated, to transpose them too can crash a provider.
    """
    *outer, width, length = keys.arrangement
    rows = _in_order(node, replace(keys, arrangement=(*outer, length, width))).new
    order = [*range(rows.rank - 2), rows.rank - 1, rows.rank - 2]
    scores = node.op("MatMul", rows, node.op("Transpose", queries, perm=order))
    return node.op("Transpose", scores, perm=order)


def _halves(node: Node, x: Tensor, axis: int, lengths: Sequence[Size]) -> Sequence[Tensor]:
    """The old and the new positions of `x` along an axis, which counts from the back."""
    if x.rank < -axis or x.shape[axis] == 1:
        return x, x
    axis, (old, new) = x.axis(axis), lengths
    if x.shape[axis] != old + new:
        raise Leak("its operands are not known to be of one length")
    if (parts := _plain(node, x)) and (parts.axis, parts.lengths) == (axis, (old, new)):
        return parts.halves
    keys = [("part", x.name, axis, first, count) for first, count in ((0, old), (old, new))]
    for key in keys:  # Every layer reads the same mask.
        if key not in node.builder.memo:
            node.builder.memo[key] = sliced(node, x, axis, *key[3:])
    return [node.builder.memo[key] for key in keys]


def _plain(node: Node, x: Tensor) -> Parts | None:
    """The parts of `x` with its deferred steps done. None if that would repeat them."""
    parts = node.builder.caches.parts_of(x)
    if not parts or parts.is_plain:
        return parts
    if any(isinstance(factor, Repeat) for factor in _factors(parts.arrangement)):
        return None
    halves = [_times(node, half, parts.scale) for half in _in_order(node, parts).halves]
    return _viewed(node, halves, parts.lengths, x.shape, parts.seam)


def _without_repeats(node: Node, parts: Parts, x: Tensor) -> Parts | None:
    """The distinct matrices of `x`, if the repeats of each lie side by side."""
    repeats = [isinstance(factor, Repeat) for factor in _factors(parts.arrangement[:-2])]
    inner = [own[0] if len(own) == 1 else None for own in parts.arrangement[-2:]]
    if repeats != sorted(repeats) or not all(isinstance(factor, int) for factor in inner):
        return None
    ordered = _in_order(node, parts)
    return ordered if 1 not in ordered.old.shape[-2:] else None


def _in_order(node: Node, parts: Parts) -> Parts:
    """The parts with their axes in the order of the arrangement. Those of size 1 stay."""
    moving = iter(factor for factor in _factors(parts.arrangement) if isinstance(factor, int))
    order = [axis if size == 1 else next(moving) for axis, size in enumerate(parts.old.shape)]
    old, new = (
        half if order == sorted(order) else node.op("Transpose", half, perm=order)
        for half in parts.halves
    )
    return replace(Parts.of(old, new, order.index(parts.axis)), scale=parts.scale)


def _regrouped(parts: Parts, shape: Sequence[Size]) -> Arrangement | None:
    """The same factors in the same order, if whole ones make up each of these sizes."""
    pending, arrangement = _factors(parts.arrangement), []
    for size in shape:
        counts = range(len(pending) + 1)
        fitting = (n for n in counts if product(map(parts.size_of, pending[:n])) == size)
        if (count := next(fitting, None)) is None:
            return None
        arrangement.append(tuple(pending[:count]))
        del pending[:count]
    return tuple(arrangement)


def _viewed(
    node: Node, halves: Sequence[Tensor], lengths: Sequence[Size], shape: Sequence[Size], seam: int
) -> Parts | None:
    """Each half in the shape of the whole, if that moves no element: one of them may be empty."""
    views = [
        in_shape(node, half, *shape[:seam], length, *shape[seam + 1 :])
        for half, length in zip(halves, lengths, strict=True)
    ]
    for half, view in zip(halves, views, strict=True):
        if half.name not in (view.name, *node.made_by(view, "Reshape")):
            return None
    return Parts.of(views[0], views[1], seam)


def _times(node: Node, x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else node.op("Mul", x, scale)


def _factors(arrangement: Arrangement) -> list[int | Repeat]:
    return [factor for own in arrangement for factor in own]
