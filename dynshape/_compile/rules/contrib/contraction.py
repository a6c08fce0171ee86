"""Fused and quantised matrix products, inverses and distances."""

from typing import Any

from dynshape._compile.ir.facts import FINITE, FLOAT32, Leak, Tensor, finite, require_fixed
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, rule
from dynshape._compile.ir.repairs import filled
from dynshape._compile.rules.contrib.tokens import fixed
from dynshape._compile.rules.standard.contraction import (
    CONTRACTION,
    contracted,
    gemm,
    matrix_product,
    zeroed,
)
from dynshape._compile.rules.standard.quantization import with_neutral_padding
from dynshape._compile.rules.standard.rows import by_rows
from dynshape._sizes import Size


@rule("MatMulNBits", "MatMulBnb4", domain=MICROSOFT, traits=CONTRACTION)
def packed_matmul(
    node: Node, a: Tensor, *weights: Tensor | None, K: int, N: int, **packing: int
) -> Tensor:
    fixed(node, *weights)
    if not packing.get("transB", 1):
        raise Leak("its weights are transposed")
    node.across(a, [-1])
    node.equal(a.shape[-1], K)
    return node.emit(a.resized(-1, N), a, *weights).but(span=finite(a, *weights))


@rule("FusedMatMul", "TransposeMatMul", domain=MICROSOFT, traits=CONTRACTION)
def fused_matmul(node: Node, a: Tensor, b: Tensor, *, alpha: float = 1, **flags: int) -> Tensor:
    if unknown := flags.keys() - {"transA", "transB", "transBatchA", "transBatchB"}:
        raise Leak(f"its rule does not know the attribute {min(unknown)!r}")
    if min(a.rank, b.rank) < 2:
        raise Leak("it multiplies by a vector")
    node.pointwise(a, b)  # `matrix_product` then names the axes that are summed.
    # The kernel's own transposes are free, so these only serve to work out the facts.
    orders = [_order(x.rank, flags, side) for x, side in ((a, "A"), (b, "B"))]
    turned = [node.op("Transpose", x, perm=order) for x, order in zip((a, b), orders, strict=True)]
    left, right, axes = matrix_product(node, *turned)
    if left is not turned[0] or right is not turned[1]:
        y = node.emit(axes, *zeroed(node, left, -1, right, -2), **dict.fromkeys(flags))
    else:
        y = node.emit(axes, *zeroed(node, a, orders[0][-1], b, orders[1][-2]))
    return y.but(span=finite(a, b))


def _order(rank: int, flags: dict[str, int], side: str) -> list[int]:
    order = [*range(1, rank - 1), 0, rank - 1] if flags.get(f"transBatch{side}") else [*range(rank)]
    return [*order[:-2], *order[:-3:-1]] if flags.get(f"trans{side}") else order


@rule("FusedGemm", domain=MICROSOFT, traits=CONTRACTION)
def fused_gemm(
    node: Node, *inputs: Tensor, transA: int = 0, transB: int = 0, **rest: Any
) -> Tensor:
    y: Tensor = gemm(node, *inputs, transA=transA, transB=transB)
    return y


@rule(
    "DynamicQuantizeMatMul",
    domain=MICROSOFT,
    traits=Trait.FACTORED | Trait.HEAVY | Trait.ROUNDS_TOGETHER,
)
def dynamic_matmul(node: Node, a: Tensor, b: Tensor, *rest: Tensor | None) -> Tensor:
    """The range of `a` always includes zero, so zeros in the padding do not widen it."""
    fixed(node, b, *rest)
    _per_column(node, b, *rest)
    node.across(a, range(a.rank))
    a, b, axes = matrix_product(node, a, b)
    return node.emit(axes, filled(node, a, 0), b, *rest).but(span=finite(a, *rest))


@rule("MatMulIntegerToFloat", domain=MICROSOFT, traits=CONTRACTION)
def scaled_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    *rest: Tensor | None,
) -> Tensor:
    fixed(node, a_scale, b_scale, a_zero, *rest)
    _per_column(node, b, b_scale, *rest)
    a, b, axes = matrix_product(node, a, b)
    a, b = with_neutral_padding(node, a, a_zero, b)
    y = node.emit(axes, a, b, a_scale, b_scale, a_zero, *rest)
    return y.but(dtype=a_scale.dtype, span=finite(a_scale, b_scale, *rest))


def _per_column(node: Node, b: Tensor, *parameters: Tensor | None) -> None:
    """Scales, zero points and biases may have an element for each column of `b`."""
    for x in filter(None, parameters):
        if x.rank and x.shape[-1] != 1:
            if b.rank < 2:
                raise Leak("it scales a product with a vector by columns")
            node.equal(x.shape[-1], b.shape[-1])


@rule("QGemm", domain=MICROSOFT, traits=CONTRACTION)
def quantized_gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    *rest: Tensor | None,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    fixed(node, a_scale, a_zero, b, *rest)
    i, j = int(not transA), int(bool(transB))
    a, b = contracted(node, a, i, b, j)
    if (c := rest[2] if len(rest) > 2 else None) and c.rank == 2 and c.shape[0] != 1:
        node.equal(a.shape[1 - i], c.shape[0])
    y = node.emit([a.axes[1 - i], b.axes[1 - j]], a, a_scale, a_zero, b, *rest)
    y_zero = rest[4] if len(rest) > 4 else None
    return y.but(dtype=y_zero.dtype) if y_zero else y.but(dtype=FLOAT32, span=FINITE)


by_rows("Inverse", domain=MICROSOFT, shapes=lambda node, x: [_matrices(x)])


def _matrices(x: Tensor) -> tuple[Size, ...]:
    if x.rank < 3:
        require_fixed(x)
    return x.shape


@rule("CDist", domain=MICROSOFT, traits=Trait.HEAVY)
def distances(node: Node, a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    a, b = contracted(node, a, 1, b, 1)
    return node.emit([a.axes[0], b.axes[0]], filled(node, a, 0, [1]), filled(node, b, 0, [1]))
