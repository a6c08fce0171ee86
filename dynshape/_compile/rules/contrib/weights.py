"""What the rules of onnxruntime's own operators share."""

from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait
from dynshape._sizes import is_padded

ROWWISE = Trait.POINTWISE | Trait.MERGED  # Each rule then names the axes that it mixes.


def fixed(node: Node, *weights: Tensor | None) -> None:
    """Insist that these have no padding."""
    sizes = [size for each in weights if each for size in each.shape]
    node.depends(GLOBAL, *sizes)
    if any(map(is_padded, sizes)):
        raise Leak("its weights are padded", *sizes)
