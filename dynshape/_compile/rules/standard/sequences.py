"""Sequences. The analysis takes them apart into tensors, since no static graph holds one."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from onnx import GraphProto

from dynshape._compile.ir.arithmetic import plain_values
from dynshape._compile.ir.facts import FLOAT32, INT64, Items, Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.rules.standard.index import require_whole_rows
from dynshape._compile.rules.standard.layout import moved_axis
from dynshape._compile.rules.standard.reshape import reshaped
from dynshape._compile.rules.standard.slices import sliced
from dynshape._sizes import Size

_LISTING = Trait.POINTWISE | Trait.FACTORED | Trait.EMPTY | Trait.SEQUENCES
_MOST_PARTS = 256


def items(node: Node, parts: Sequence[Tensor], stacked: bool = False, after: str = "") -> Items:
    if not node.builder.uses_upper_bounds:
        raise Leak("a static graph cannot hold its sequence")
    name = node.builder.name("sequence")
    return Items(name, FLOAT32, (), tensors=tuple(parts), stacked=stacked, after=after)


def _listed(sequence: Items) -> list[Tensor]:
    if sequence.stacked or sequence.after:
        raise Leak("the length of its sequence is not fixed")
    return list(sequence.tensors)


def _index(position: Tensor, count: int, *, or_end: bool = False) -> int:
    if (value := plain_values(position)) is None:
        raise Leak("its position in the sequence is only known at run time")
    index = int(value.item())
    return count if or_end and index == count else range(count)[index]


def _stacked(node: Node, sequence: Items) -> Tensor:
    """The items along a new first axis."""
    if sequence.stacked:
        return sequence.tensors[0]
    parts = _listed(sequence)
    if len({x.shape for x in parts}) != 1:
        raise Leak("the items of its sequence differ in shape")
    return node.op("Concat", *(node.op("Unsqueeze", x, axes=[0]) for x in parts), axis=0)


@rule("SequenceEmpty", traits=_LISTING)
@rule("SequenceConstruct", traits=_LISTING)
def construct(node: Node, *parts: Tensor, dtype: int = 0) -> Items:
    return items(node, parts)


@rule("SequenceInsert", traits=_LISTING)
def insert(node: Node, sequence: Items, x: Tensor, position: Tensor | None = None) -> Items:
    if position is None and not sequence.stacked:
        return items(node, [*sequence.tensors, x], after=sequence.after)
    parts = _listed(sequence)
    parts.insert(_index(position, len(parts), or_end=True) if position else len(parts), x)
    return items(node, parts)


@rule("SequenceErase", traits=_LISTING)
def erase(node: Node, sequence: Items, position: Tensor | None = None) -> Items:
    parts = _listed(sequence)
    del parts[_index(position, len(parts)) if position else -1]
    return items(node, parts)


@rule("SequenceAt", traits=_LISTING)
def item(node: Node, sequence: Items, position: Tensor) -> Tensor:
    node.pointwise(*sequence.tensors)
    if sequence.stacked or plain_values(position) is None:
        stack = _stacked(node, sequence)
        require_whole_rows(stack)
        return node.op("Gather", stack, reshaped(node, position, []))
    parts = _listed(sequence)
    return parts[_index(position, len(parts))]


@rule("SequenceLength", traits=_LISTING)
def length(node: Node, sequence: Items) -> Tensor:
    count = sequence.tensors[0].shape[0] if sequence.stacked else len(_listed(sequence))
    return node.constant(count, INT64)


@rule("ConcatFromSequence", traits=_LISTING)
def concat_items(node: Node, sequence: Items, *, axis: int, new_axis: int = 0) -> Tensor:
    node.pointwise(*sequence.tensors)
    if not sequence.stacked:
        parts = [node.op("Unsqueeze", x, axes=[axis]) if new_axis else x for x in _listed(sequence)]
        return node.op("Concat", *parts, axis=axis)
    stack = sequence.tensors[0]
    node.require(stack.shape[0], ">=", 1, certain=True)
    axis = range(stack.rank - (not new_axis))[axis]
    y = moved_axis(node, stack, 0, axis)
    if new_axis:
        return y
    joined = y.shape[axis] * y.shape[axis + 1]
    return node.op("Reshape", y, shape=[*y.shape[:axis], joined, *y.shape[axis + 2 :]])


@rule("SplitToSequence", traits=Trait.POINTWISE | Trait.FACTORED)
def split_to_items(
    node: Node, x: Tensor, *, split: Any = None, axis: int = 0, keepdims: int = 1
) -> Items:
    axis = x.axis(axis)
    size, drops = x.shape[axis], not isinstance(split, list) and not keepdims
    chunk = 1 if split is None else split
    if isinstance(chunk, list):
        node.equal(sum(chunk), size)
        lengths: list[Size] = chunk
    elif chunk == 1 and not (isinstance(size, int) and size <= _MOST_PARTS):
        stack = moved_axis(node, x, axis, 0)
        return items(node, [stack if drops else node.op("Unsqueeze", stack, axes=[axis + 1])], True)
    elif isinstance(size, int) and isinstance(chunk, int) and 0 < size <= chunk * _MOST_PARTS:
        lengths = np.diff([*range(0, size, chunk), size]).tolist()
    else:
        raise Leak("the length of its sequence is not fixed", size, chunk)
    parts = []
    for first, count in zip(accumulate([0, *lengths]), lengths, strict=False):
        node.require(count, ">=", 0, certain=True)
        parts.append(sliced(node, x, axis, first, count))
    return items(node, [node.op("Squeeze", y, axes=[axis]) for y in parts] if drops else parts)


@rule("SequenceMap", traits=_LISTING)
def map_items(node: Node, first: Items, *others: Tensor, body: GraphProto) -> list[Items]:
    count = len(_listed(first))
    columns = [_listed(x) if isinstance(x, Items) else [x] * count for x in (first, *others)]
    rows = [node.inline(body, given) for given in zip(*columns, strict=True)]
    return [items(node, [row[index] for row in rows]) for index in range(len(body.output))]
