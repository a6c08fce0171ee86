"""onnxruntime's rotary position embedding, alone and as a step of attention."""

from typing import Any

from dynshape._compile.ir.facts import Axis, Leak, Tensor, finite
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, merging_rule, rule
from dynshape._compile.ir.repairs import take
from dynshape._compile.rules.contrib.tokens import fixed
from dynshape._compile.rules.standard.heads import by_head, heads_joined, in_shape, shared
from dynshape._compile.rules.standard.index import table_rows
from dynshape._compile.rules.standard.rotary import merge_rotary
from dynshape._compile.rules.standard.slices import sliced
from dynshape._sizes import Size, is_padded, position


@rule("RotaryEmbedding", domain=MICROSOFT, traits=Trait.POINTWISE)
def rotary(
    node: Node,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Tensor:
    batch, length = x.shape[0], x.shape[-2]
    node.across(x, [-1])
    if is_packed_batching or any(is_padded(t.shape[-1]) for t in (x, cos, sin)):
        raise Leak("its rows are packed, or its width is padded")
    for pair in zip(cos.shape, sin.shape, strict=True):
        node.equal(*pair)
    node.require(length, "<=", cos.shape[0])
    # Only the first position is given, and the padding's might pass the table.
    if positions.rank < 2:
        for size in positions.shape:
            node.equal(size, 1)
        node.across(x, [-2])
        with node.repairing("spell out the positions", length):
            steps = node.builder.vector(position(), [Axis(length)], positions.dtype)
            positions = node.op("Expand", node.op("Add", steps, positions), shape=[batch, length])
    for pair in zip(positions.shape, (batch, length), strict=True):
        node.equal(*pair)
    if not node.builder.target.lacks_fused:
        y = node.emit(x.axes, x, table_rows(node, positions, cos.shape[0]), cos, sin)
        return y.but(span=finite(x, cos, sin))
    half = rotary_embedding_dim // 2 or cos.shape[1]
    heads = by_head(node, x, num_heads if rotary_embedding_dim else x.shape[-1] // (2 * half))
    cos, sin = (sliced(node, table, 1, 0, half) for table in (cos, sin))
    y = rotated(node, heads, positions, cos, sin, bool(interleaved))
    return y if x.rank == 4 else heads_joined(node, y)


merging_rule("RotaryEmbedding", domain=MICROSOFT)(merge_rotary)


@rule("MRotaryEmbedding", domain=MICROSOFT, traits=Trait.POINTWISE)
def multimodal_rotary(
    node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, **form: Any
) -> Tensor:
    """Each token has a position in time, in height and in width."""
    if form.get("is_packed_batching") or x.axes[-1].padded:
        raise Leak("its rows are packed, or its width is padded")
    fixed(node, cos, sin)
    node.across(x, [-1])
    for pair in zip(positions.shape, (3, x.shape[0], x.shape[-2]), strict=True):
        node.equal(*pair)
    node.require(x.shape[-2], "<=", cos.shape[0])
    return node.emit(x.axes, x, table_rows(node, positions, cos.shape[0]), cos, sin)


def rotated(
    node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor:
    """[batch, heads, length, width], with pairs of its leading features turned by their angles."""
    half, width = cos.shape[1], x.shape[3]
    turning = sliced(node, x, 3, 0, 2 * half)
    if interleaved:
        partners = take(node, turning, 3, position() + 1 - position() % 2 * 2, 2 * half)
    else:
        halves = (sliced(node, x, 3, first, half) for first in (half, 0))
        partners = node.op("Concat", *halves, axis=3)
    y = node.op(
        "Add",
        node.op("Mul", turning, _factors(node, cos, positions, interleaved, signed=False)),
        node.op("Mul", partners, _factors(node, sin, positions, interleaved, signed=True)),
    )
    if width == 2 * half:
        return y
    return node.op("Concat", y, sliced(node, x, 3, 2 * half, width - 2 * half), axis=3)


def _factors(
    node: Node, table: Tensor, positions: Tensor, interleaved: bool, signed: bool
) -> Tensor:
    """The table's element for each feature. If `signed`, the first of each pair is negated."""
    (batch, length), half = positions.shape, table.shape[1]

    def look_up() -> Tensor:
        rows = in_shape(node, node.op("Gather", table, positions), batch, 1, length, half)
        both = node.op("Concat", node.op("Neg", rows) if signed else rows, rows, axis=3)
        zipped: Size = position() // 2 + position() % 2 * half
        return take(node, both, 3, zipped, 2 * half) if interleaved else both

    return shared(node, ("angles", table.name, positions.name, interleaved, signed), look_up)
