"""Sums of products. Both sides must be zero in the padding, since 0 times NaN is NaN."""

import re
from collections import Counter, defaultdict
from functools import partial, reduce

from dynshape._compile.ir.broadcasting import broadcast, broadcast_size, paired
from dynshape._compile.ir.dependence import SEGMENTABLE
from dynshape._compile.ir.facts import Axis, Leak, Special, Tensor, UnreliableShape, finite
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.ir.repairs import filled
from dynshape._sizes import Size

CONTRACTION = Trait.MERGED | Trait.HEAVY


def zeroed(node: Node, a: Tensor, i: int, b: Tensor, j: int) -> tuple[Tensor, Tensor]:
    """`a` and `b`, ready for a sum of products along their axes `i` and `j`."""
    if a.axes[i].padded and a.holds(Special.ZERO_OR_NAN, [i]):
        return a, b if node.builder.trust(b) else filled(node, b, 0, [j])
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
