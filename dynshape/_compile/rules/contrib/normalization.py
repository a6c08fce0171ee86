"""onnxruntime's own norms."""

from collections.abc import Sequence

from dynshape._compile.ir.broadcasting import broadcast
from dynshape._compile.ir.dependence import SEGMENTABLE
from dynshape._compile.ir.facts import FLOAT32, Axis, Leak, Tensor, finite
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, rule
from dynshape._compile.ir.repairs import cast
from dynshape._compile.rules.contrib.tokens import ROWWISE
from dynshape._compile.rules.standard.normalization import normalizes, statistics
from dynshape._compile.rules.standard.reduce import reduced
from dynshape._sizes import is_padded, product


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
    axes, count = range(x.axis(axis), x.rank), product(x.shape[axis:])
    normalizes(node, x, axes)
    if is_padded(count):
        with node.repairing("take the norm apart", count):
            found = statistics(node, x, axes, epsilon, centre=False)
            y = node.op("Mul", cast(node, found.normalized(node), scale.dtype), scale)
            return [y, cast(node, found.inverse_spread(node), FLOAT32)]
    (x, scale), _ = broadcast(node, [x, scale])
    y, inverse = node.emit_all([x.axes, reduced(x, axes)], x, scale)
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
) -> Sequence[Tensor | None]:
    node.across(x, [-1], SEGMENTABLE)
    for each in filter(None, weights):
        node.equal(each.shape[0], x.shape[-1])
    (x, skip), axes = broadcast(node, [x, skip])
    for size, full in zip(x.shape, axes, strict=True):
        node.equal(size, full.size)
    # The kernel repeats `skip` as a block, which is broadcasting only along the first axis.
    for size, full in zip(skip.shape[:-3:-1], axes[::-1], strict=False):
        node.require(size, "==", full.size)
    if axes[-1].padded or (node.builder.target.lacks_fused and not any(node.wanted[1:3])):
        return _added_then_normed(node, x, skip, weights, epsilon)
    rows = [*axes[:-1], Axis(1)]
    y, mean, inverse, total = node.emit_all([axes, rows, rows, axes], x, skip, *weights)
    span = finite(x, skip, *weights)
    moments = (each.but(dtype=FLOAT32) for each in (mean, inverse))
    return [y.but(span=span if epsilon else None), *moments, total.but(span=span)]


def _added_then_normed(
    node: Node, x: Tensor, skip: Tensor, weights: Sequence[Tensor | None], epsilon: float
) -> Sequence[Tensor | None]:
    """The norm itself stays one operator, since its squares would overflow in half precision."""
    if any(node.wanted[1:3]):
        raise Leak("its width is padded, and its statistics are read", x.shape[-1])
    norm = node.type.removeprefix("Skip")
    count = 1 if norm.startswith("Simplified") else 2
    with node.repairing("take the norm apart", x.shape[-1]):
        total = node.op("Add", x, skip)
        for bias in filter(None, weights[count:]):
            total = node.op("Add", total, bias)
        y = node.op(norm, total, *weights[:count], axis=-1, epsilon=epsilon)
    return [y, None, None, total]
