"""Operators of which only the batch may be padded. Each row is computed apart from the others."""

from collections.abc import Callable, Sequence
from typing import Any

from dynshape._compile.ir.facts import Leak, Shape, Tensor, require_fixed
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.ir.repairs import filled
from dynshape._plan.values import blank

ShapeRule = Callable[..., Sequence[Shape]]


def by_rows(
    *ops: str, rows: Sequence[int] = (0,), shapes: ShapeRule | None = None, **how: Any
) -> None:
    """Enrol operators whose inputs at `rows`, and all results, have the batch as their first axis.

    `shapes(node, *inputs)` gives those of the results, where ONNX cannot. `how` is for `rule`.
    """

    @rule(*ops, traits=Trait.HEAVY, **how)
    def apply(node: Node, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
        return each_row(node, inputs, rows, shapes and shapes(node, *inputs))


def each_row(
    node: Node,
    inputs: Sequence[Tensor | None],
    rows: Sequence[int] = (0,),
    shapes: Sequence[Shape] | None = None,
) -> list[Tensor]:
    """What `by_rows` does, for a rule that needs it for some forms only."""
    batched = {i: x for i, x in enumerate(inputs) if x and i in rows}
    require_fixed(*(x for i, x in enumerate(inputs) if i not in batched))
    for x in batched.values():
        if sizes := [x.shape[axis] for axis in x.padded_axes if axis]:
            raise Leak("its rule covers only a padded batch", *sizes)
        node.equal(x.shape[0], batched[min(batched)].shape[0])
        node.across(x, range(1, x.rank))
    # A row of zeros is in range of any table, and no kernel refuses it.
    ready = [x and filled(node, x, blank(x.dtype)) for x in inputs]
    if shapes is not None:
        return node.emit_all(shapes, *ready)
    likes = node.inferred(*ready)
    results = node.emit_all([like.axes for like in likes], *ready)
    return [y.but(dtype=like.dtype) for y, like in zip(results, likes, strict=True)]
