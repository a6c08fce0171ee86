"""Sums of products. Both sides must be zero in the padding, since 0 times NaN is NaN."""

import re
import string
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial, reduce

from dynshape._compile.ir.broadcasting import broadcast, broadcast_size, paired
from dynshape._compile.ir.dependence import SEGMENTABLE
from dynshape._compile.ir.facts import Axis, Leak, Special, Tensor, UnreliableShape, finite
from dynshape._compile.ir.merging.layouts import TensorLayout, Value
from dynshape._compile.ir.merging.moves import (
    chosen,
    confined,
    holding,
    in_front,
    membership,
    put_back,
    repacked,
    unpacked,
    viewed,
    watched,
)
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import filled, is_dequantized
from dynshape._plan.merging import Place
from dynshape._sizes import Size, at_bucket, product, typical

CONTRACTION = Trait.FACTORED | Trait.HEAVY


def zeroed(node: Node, a: Tensor, i: int, b: Tensor, j: int) -> tuple[Tensor, Tensor]:
    """`a` and `b`, ready for a sum of products along their axes `i` and `j`."""
    if a.axes[i].padded and a.holds(Special.ZERO_OR_NAN, [i]):
        # Trust is checked by looking for NaN, which a quantiser after the product would hide.
        is_finite = is_dequantized(node.builder.makers, b) or (
            not is_dequantized(node.builder.makers, a) and node.builder.trust(b)
        )
        return a, b if is_finite else filled(node, b, 0, [j])
    return filled(node, a, 0, [i]), filled(node, b, 0, [j])


def contracted(node: Node, a: Tensor, i: int, b: Tensor, j: int) -> tuple[Tensor, Tensor]:
    """`a` and `b` in one layout along the axes `i` and `j` that a product sums over."""
    node.across(a, [i], SEGMENTABLE)
    node.across(b, [j], SEGMENTABLE)
    return paired(node, a, i, b, j)


def matrix_product(node: Node, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, list[Axis]]:
    """`a` and `b` in one layout, and the axes of their product."""
    a, b = contracted(node, a, -1, b, inner_axis(b))
    (a, b), batch = broadcast(node, [a, b], skip=2)
    return a, b, [*batch, *a.axes[-2:-1], *(b.axes[-1:] if b.rank > 1 else ())]


def inner_axis(b: Tensor) -> int:
    return max(b.rank - 2, 0)


@rule("MatMul", traits=CONTRACTION | Trait.KEEPS_NAN)
def matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    a, b, axes = matrix_product(node, a, b)
    y = node.emit(axes, *zeroed(node, a, -1, b, inner_axis(b)))
    return y.but(span=finite(a, b) if y.is_float else None)


@merging_rule("MatMul")
def merge_matmul(merge: MergeStep, a: Value, b: Value) -> list[Value] | Value:
    i, j = a.rank - 1, max(b.rank - 2, 0)
    layout = merge.layout(a.layout.without([i]), b.layout.without([j]))
    packed, other = a.layout.packed_axis(i), b.layout.packed_axis(j)
    if not (packed or other):
        if merge.is_plain:
            return merge.unchanged(layout)
        if layout.packed_axes and (a.is_per_segment or b.is_per_segment):
            return repacked(merge, _product(merge, _matrices(merge, a, b, True), layout), layout)
        return put_back(merge, _product(merge, _matrices(merge, a, b), layout), layout)
    _require_alike(packed, other)
    assert packed and other
    if not layout.packed_axes:
        fronts = _by_segment(merge, _matrices(merge, a, b), 0, -1, packed)
        return watched(merge, put_back(merge, _product(merge, fronts, layout, 2), layout))
    if len(a.layout.packed_axes) > 1:
        a = _zero_outside(merge, a, packed)
    else:
        b = _zero_outside(merge, b, other)
    if merge.is_plain and not (a.lifted or b.lifted):
        return watched(merge, merge.again([a.tensor, b.tensor], [layout])[0])
    return watched(merge, put_back(merge, _product(merge, _matrices(merge, a, b), layout), layout))


@rule("Gemm", since=7, traits=CONTRACTION | Trait.KEEPS_NAN)
def gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    i, j = int(not transA), int(bool(transB))
    a, b = contracted(node, a, i, b, j)
    node.pointwise(c)
    if c and c.rank == 2 and c.shape[0] != 1:
        a, c = paired(node, a, 1 - i, c, 0)
    if c and c.rank and c.shape[-1] != 1:
        b, c = paired(node, b, 1 - j, c, -1)
    y = node.emit([a.axes[1 - i], b.axes[1 - j]], *zeroed(node, a, i, b, j), c)
    return y.but(span=finite(a, b, c) if y.is_float else None)


@merging_rule("Gemm")
def merge_gemm(
    merge: MergeStep,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> list[Value] | Value:
    if a.layout.on(int(not transA)) or b.layout.on(int(bool(transB))):
        raise Leak("it sums over the positions of a request")
    layout = merge.layout()
    if merge.is_plain:
        return merge.unchanged(layout)
    per_row = c and not (c.is_shared and product(c.layout.shape[:-1]) == 1)
    if transA or per_row or b.layout.places or not b.is_shared:
        raise Leak("it has no form that takes other sizes for each request")
    front = in_front(merge, a)
    rows = viewed(merge, front, [product(front.shape[:2]), front.shape[2]])
    given = [rows, b.tensor, *([c.tensor] if c else [])]
    y = merge.node.op("Gemm", *given, alpha=alpha, beta=beta, transB=transB)
    return put_back(merge, viewed(merge, y, [*front.shape[:2], y.shape[1]]), layout)


@rule("Einsum", traits=Trait.HEAVY | Trait.KEEPS_NAN)
def einsum(node: Node, *operands: Tensor, equation: str) -> Tensor:
    labels, kept = labels_of(equation, [x.rank for x in operands])
    terms = equation.partition("->")[0].split(",")
    dotted = (own for own, text in zip(labels, terms, strict=True) if "..." in text)
    if len({sum(map(str.isdigit, own)) for own in dotted}) > 1:
        raise UnreliableShape("ONNX refuses ellipses of different lengths once it knows the ranks")
    sizes: dict[str, list[Size]] = defaultdict(list)
    for own, x in zip(labels, operands, strict=True):
        for label, size in zip(own, x.shape, strict=True):
            sizes[label].append(size)
        node.across(x, [axis for axis, label in enumerate(own) if own.count(label) > 1])
    size_of = {label: reduce(partial(broadcast_size, node), all) for label, all in sizes.items()}
    summed = [label for label in sizes if label not in kept]
    node.depends(SEGMENTABLE, *(size for label in summed for size in sizes[label]))
    ready = [
        filled(node, x, 0, [axis for axis, label in enumerate(own) if label in summed])
        for own, x in zip(labels, operands, strict=True)
    ]
    y = node.emit([size_of[label] for label in kept], *ready)
    return y.but(span=finite(*operands) if y.is_float else None)


def labels_of(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The label of each axis of each operand, and of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    labels = [_labels(text, rank) for text, rank in zip(left.split(","), ranks, strict=True)]
    uses = Counter(label for own in labels for label in own)
    batch = sum(label.isdigit() for label in uses)
    if not arrow:
        right = "..." + "".join(sorted(n for n in uses if n.isalpha() and uses[n] == 1))
    return labels, _labels(right, len(right.replace("...", "")) + batch * ("..." in right))


def _labels(text: str, rank: int) -> list[str]:
    """One label for each axis. Those that an ellipsis stands for are numbered from the back."""
    if not (match := re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", text)):
        raise Leak(f"its rule cannot read {text!r}")
    before, _, after = match.groups()
    return [*before, *map(str, reversed(range(rank - len(before + after)))), *after]


@merging_rule("Einsum")
def merge_einsum(merge: MergeStep, *operands: Value, equation: str) -> list[Value] | Value:
    labels, kept = labels_of(equation, [x.rank for x in operands])
    summed = [[i for i, label in enumerate(own) if label not in kept] for own in labels]
    pairs = list(zip(operands, summed, strict=True))
    layout = merge.layout(*(x.layout.without(axes) for x, axes in pairs))
    packed_axes = [
        (n, packed)
        for n, (x, axes) in enumerate(pairs)
        for i in axes
        if (packed := x.layout.packed_axis(i))
    ]
    if not packed_axes and merge.is_plain:
        return merge.unchanged(layout)
    _require_alike(*(packed for _, packed in packed_axes))
    per_segment = any(x.is_per_segment for x in operands) and bool(
        packed_axes or layout.packed_axes
    )
    if per_segment or len({labels[n][packed.axis] for n, packed in packed_axes}) > 1:
        raise Leak("it sums over whole segments in a way that no mask confines")
    extra, values = 1, list(operands)
    if packed_axes and layout.packed_axes:
        paired = [
            (n, packed)
            for n, packed in packed_axes
            if operands[n].layout.without(summed[n]).packed_axes
        ]
        if not paired:
            raise Leak("none of its operands pairs the positions that it sums with those it keeps")
        n, keys = paired[0]
        values[n] = _zero_outside(merge, operands[n], keys)
    fronts = [in_front(merge, x) for x in values]
    if packed_axes and not layout.packed_axes:
        n, packed = min(
            packed_axes, key=lambda pair: typical(product(operands[pair[0]].layout.shape))
        )
        extra, fronts = 2, _by_segment(merge, fronts, n, packed.axis + 2, packed)
    y = _einsum(merge, fronts, labels, kept, extra)
    result = put_back(merge, viewed(merge, y, [product(y.shape[:extra]), *y.shape[extra:]]), layout)
    return watched(merge, result) if packed_axes else result


def _einsum(
    merge: MergeStep,
    fronts: Sequence[Tensor],
    labels: Sequence[Sequence[str]],
    kept: Sequence[str],
    extra: int,
) -> Tensor:
    """The operands have `extra` new axes in front. Those of size 1 are left out."""
    names = dict.fromkeys(label for own in labels for label in own)
    letters = dict(zip([*range(extra), *names], string.ascii_letters, strict=False))
    texts, operands = [], []
    leading: list[Size] = [1] * extra
    for x, own in zip(fronts, labels, strict=True):
        wide = [axis for axis in range(extra) if x.shape[axis] != 1]
        texts.append("".join(letters[label] for label in (*wide, *own)))
        operands.append(viewed(merge, x, [*(x.shape[axis] for axis in wide), *x.shape[extra:]]))
        leading = [x.shape[axis] if axis in wide else size for axis, size in enumerate(leading)]
    wide = [axis for axis in range(extra) if leading[axis] != 1]
    result = "".join(letters[label] for label in (*wide, *kept))
    y = merge.node.op("Einsum", *operands, equation=f"{','.join(texts)}->{result}")
    return viewed(merge, y, [*leading, *y.shape[len(wide) :]])


def _require_alike(*packed_axes: Place | None) -> None:
    if not all(packed_axes) or any(packed and len(packed.parts) > 1 for packed in packed_axes):
        raise Leak("its operands order their positions differently")


def _zero_outside(merge: MergeStep, x: Value, keys: Place) -> Value:
    if x.fact and x.fact.holds(Special.ZERO_OR_NAN, [keys.axis]) and _is_confined(merge, x.fact):
        return x
    return holding(x.layout, confined(merge, x, x.layout, keys, 0))


def _is_confined(merge: MergeStep, weights: Tensor) -> bool:
    """Whether weights come from a softmax over queries and keys, which hid other segments.

    A softmax over the keys alone has weights for every segment, however it is broadcast later.
    """
    maker = merge.graph.makers.get(weights.name)
    if not maker or len(merge.graph.values[weights.name].layout.packed_axes) < 2:
        return False
    sources = [
        x
        for x in maker.facts
        if isinstance(x, Tensor) and x.name in maker.inputs and x.fill is Special.ZERO_OR_NAN
    ]
    inherits = bool(sources) and all(_is_confined(merge, x) for x in sources)
    return maker.op == "Softmax" or inherits


def _matrices(merge: MergeStep, a: Value, b: Value, apart: bool = False) -> list[Tensor]:
    """Front forms of one rank, in which a vector is a matrix."""
    rank = max(a.rank, b.rank, 2)
    left, right = (
        unpacked(merge, x, 0, rank) if apart else in_front(merge, x, rank) for x in (a, b)
    )
    if b.rank == 1:
        right = viewed(merge, right, [*right.shape[:-2], right.shape[-1], 1])
    return [left, right]


def _product(
    merge: MergeStep, fronts: Sequence[Tensor], layout: TensorLayout, extra: int = 1
) -> Tensor:
    """The product of front forms. Their `extra` leading axes become one."""
    left, right = fronts
    if product(right.shape[:-2]) == 1:  # Weights stay a matrix, which is what providers prepare.
        right = viewed(merge, right, right.shape[-2:])
    y = merge.node.op("MatMul", left, right)
    return viewed(merge, y, [product(y.shape[:extra]), *merge.batching.allocated(layout, 1)])


def _by_segment(
    merge: MergeStep, fronts: Sequence[Tensor], masked: int, axis: int, packed: Place
) -> list[Tensor]:
    """Front forms with a second axis for the segments. One is zero outside each segment."""
    wider = [viewed(merge, x, [x.shape[0], 1, *x.shape[1:]]) for x in fronts]
    shape = [merge.batching.rows, merge.batching.segments, *[1] * (wider[masked].rank - 2)]
    shape[axis] = at_bucket(packed.size)
    own = viewed(merge, membership(merge, packed), shape)
    wider[masked] = chosen(merge, own, wider[masked], 0)
    return wider
