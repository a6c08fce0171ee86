"""Rotary position embedding."""

from collections.abc import Sequence

from onnx import AttributeProto, helper

from dynshape._compile.ir.facts import Leak, Tensor, finite
from dynshape._compile.ir.inference import function_body
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.rules.standard.index import table_rows
from dynshape._sizes import is_padded


@rule("RotaryEmbedding", since=23, traits=Trait.POINTWISE)
def rotary(
    node: Node, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, **form: int
) -> Sequence[Tensor]:
    node.across(x, [-1])
    if any(is_padded(each.shape[-1]) for each in (x, cos, sin)):
        return _as_onnx_defines_it(node, [x, cos, sin, *([positions] if positions else [])])
    for pair in zip(cos.shape, sin.shape, strict=True):
        node.equal(*pair)
    for pair in zip((positions or cos).shape[:2], (x.shape[0], x.shape[-2]), strict=True):
        node.equal(*pair)
    if positions:
        positions = table_rows(node, positions, cos.shape[0])
        node.require(x.shape[-2], "<=", cos.shape[0])
    return [node.emit(x.axes, x, cos, sin, positions).but(span=finite(x, cos, sin))]


@merging_rule("RotaryEmbedding")
def merge_rotary(merge: MergeStep, *inputs: Value | None) -> list[Value]:
    """Positions only choose rows of a table, so they may restart in each segment."""
    return merge.pointwise()


def _as_onnx_defines_it(node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
    proto = helper.make_node(node.type, [f"input{i}" for i in range(len(inputs))], ["output"])
    proto.attribute.extend(a for a in node.originals.values() if isinstance(a, AttributeProto))
    if (body := function_body(node.operator, proto, inputs)) is None:
        raise Leak("ONNX does not define it by simpler operators")
    with node.repairing("take it apart", *(size for x in inputs for size in x.shape)):
        return node.inline(body, inputs)
