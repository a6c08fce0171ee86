"""Distances, crops and inverses."""

from dynshape._compile.ir.facts import Leak, Tensor, require_fixed
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, rule
from dynshape._compile.ir.repairs import filled
from dynshape._compile.rules.standard.contraction import contracted
from dynshape._compile.rules.standard.limits import table_rows
from dynshape._compile.rules.standard.rows import by_rows
from dynshape._sizes import Size, is_padded

by_rows("Inverse", domain=MICROSOFT, shapes=lambda node, x: [_matrices(x)])


def _matrices(x: Tensor) -> tuple[Size, ...]:
    if x.rank < 3:
        require_fixed(x)
    return x.shape


@rule("CDist", domain=MICROSOFT, traits=Trait.HEAVY)
def distances(node: Node, a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    a, b = contracted(node, a, 1, b, 1)
    return node.emit([a.axes[0], b.axes[0]], filled(node, a, 0, [1]), filled(node, b, 0, [1]))


@rule("CropAndResize", domain=MICROSOFT, traits=Trait.HEAVY)
def crops(
    node: Node, x: Tensor, boxes: Tensor, images: Tensor, size: Tensor, **sampling: float | str
) -> Tensor:
    if size.value is None or any(map(is_padded, [*x.shape[2:], *size.value.flat])):
        raise Leak("its boxes and its crops are relative to real sizes")
    node.across(x, [0, 2, 3])
    node.across(boxes, [1])
    node.pointwise(images)
    node.equal(boxes.shape[1], 4)
    shape = [node.equal(boxes.shape[0], images.shape[0]), x.shape[1], *size.value.flat]
    return node.emit(shape, x, filled(node, boxes, 0), table_rows(node, images, x.shape[0]), size)
