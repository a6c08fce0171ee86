"""Padding for an export that may be quantised afterwards.

A quantiser takes the range of each tensor from whole runs, padding included. One infinity there, or
one score that the zeros in a padded mask have lowered by 1e38, leaves no step for the real values.
"""

import math
from collections.abc import Iterable
from contextlib import suppress

from dynshape._compile.ir.facts import FLOAT32, Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.repairs import filled, filled_with, mask, where

# 10,000 terms that lie this far below another weigh less than a millionth of it in a softmax.
NO_WEIGHT = 24.0
NO_TIE = 2.0**-10
_STRETCH = 1 + 2.0**-6  # Moves a value that is too large for a margin to change it.
_COMPARES_FLOATS = 11  # The opset from which Equal takes them.


def is_calibrated(node: Node, x: Tensor) -> bool:
    target = node.builder.target
    can_bound = target.runs("IsNaN", "ReduceMin", "ReduceMax", "Where") and 0 not in x.shape
    return target.calibrated and x.dtype == FLOAT32 and can_bound


def outweighed(
    node: Node, x: Tensor, fill: float, along: Iterable[int], margin: float = 0
) -> Tensor:
    """Like `filled`. But an infinity may become a value that lies `margin` past all real ones."""
    axes = [axis for axis in map(x.axis, along) if x.axes[axis].padded]
    if not (axes and math.isinf(fill) and is_calibrated(node, x)):
        return filled(node, x, fill, axes)
    with node.repairing("set the padding past all real values", *(x.shape[i] for i in axes)):
        shape = [1 if index in axes else axis for index, axis in enumerate(x.axes)]
        op = "ReduceMin" if fill < 0 else "ReduceMax"
        end = node.raw(op, shape, _numbers(node, x, axes), axes=axes)
        if margin:
            end = node.op("Add", node.op("Mul", end, _STRETCH), math.copysign(margin, fill))
        return filled_with(node, x, end, axes)


def least_of(node: Node, x: Tensor) -> Tensor:
    """A scalar that is above no real number of `x`."""
    with node.repairing("set the padding past all real values", *x.shape):
        return node.raw("ReduceMin", [], _numbers(node, x, x.padded_axes), keepdims=0)


def _numbers(node: Node, x: Tensor, axes: Iterable[int]) -> Tensor:
    """`x` with zeros for its padding and for NaN, which can make a kernel lose a minimum."""
    x = filled(node, x, 0, axes)
    if node.type.endswith("Softmax"):  # A row with a NaN is all NaN, whatever its padding.
        return x
    zero = node.constant([0], x.dtype)
    if node.opset < _COMPARES_FLOATS:
        return node.raw("Where", x.axes, node.op("IsNaN", x), zero, x)
    # OpenVINO leaves IsNaN to the CPU, and may then join the parts of an export into a cycle.
    return node.raw("Where", x.axes, node.op("Equal", x, x), x, zero)


def like_its_start(node: Node, x: Tensor) -> Tensor:
    """`x` padded with its first element if it may be a mask, so no zero hides a position."""
    axes = x.padded_axes
    if x.dtype.kind not in "biu" or 0 in x.shape:
        return x
    shape = [1 if index in axes else axis for index, axis in enumerate(x.axes)]
    bounds = {"starts": [0] * len(axes), "ends": [1] * len(axes), "axes": axes}
    first = node.raw("Slice", shape, x, **bounds).but(span=x.span)
    with suppress(Leak):  # The answers are right without it.
        return where(node, mask(node, x.axes, axes), x, first)
    return x
