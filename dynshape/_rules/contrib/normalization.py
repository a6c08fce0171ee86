"""onnxruntime's own norms."""

from dynshape._ir.broadcasting import broadcast
from dynshape._ir.facts import FLOAT32, Axis, Tensor, finite
from dynshape._ir.node import Node
from dynshape._ir.registry import MICROSOFT, Trait, rule
from dynshape._rules.contrib.weights import ROWWISE, fixed
from dynshape._rules.standard.reduce import reduced


@rule("SimplifiedLayerNormalization", traits=ROWWISE | Trait.KEEPS_NAN)
def root_mean_square(
    node: Node,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    fixed(node, scale, x.but(axes=x.axes[axis:]))
    y, inverse = node.emit_all([x.axes, reduced(x, range(x.axis(axis), x.rank))], x, scale)
    return [
        y.but(dtype=scale.dtype, span=finite(x, scale) if epsilon else None),
        inverse.but(dtype=FLOAT32),
    ]


@rule(
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
    domain=MICROSOFT,
    traits=ROWWISE | Trait.KEEPS_NAN,
)
def skip_norm(
    node: Node, x: Tensor, skip: Tensor, *weights: Tensor | None, epsilon: float = 1e-12
) -> list[Tensor]:
    fixed(node, *weights)
    (x, skip, _), axes = broadcast(node, [x, skip, weights[0] or x])
    for size, full in zip(x.shape, axes, strict=True):
        node.equal(size, full.size)
    # The kernel repeats `skip` as a block, which is broadcasting only along the first axis.
    for size, full in zip(skip.shape[:-3:-1], axes[::-1], strict=False):
        node.require(size, "==", full.size)
    rows = [*axes[:-1], Axis(1)]
    y, mean, inverse, total = node.emit_all([axes, rows, rows, axes], x, skip, *weights)
    span = finite(x, skip, *weights)
    statistics = (each.but(dtype=FLOAT32) for each in (mean, inverse))
    return [y.but(span=span if epsilon else None), *statistics, total.but(span=span)]
