"""Norms. One that spans a padded axis is taken apart, so that its means can be repaired."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dynshape._compile.ir.broadcasting import broadcast
from dynshape._compile.ir.dependence import POINTWISE, SEGMENTABLE
from dynshape._compile.ir.facts import FLOAT32, Leak, Tensor, finite
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import cast, filled, widened
from dynshape._compile.rules.standard.reduce import merged_across, reduced
from dynshape._compile.rules.standard.reshape import reshaped
from dynshape._compile.rules.standard.rows import each_row
from dynshape._plan.statistics import StatisticKind
from dynshape._sizes import is_padded, product

_LEAST_HALF = 2.0**-14  # Smaller numbers lose bits in half precision, or become 0.
_MOST_UNITS = 64  # Its square leaves room below 65504, where half precision ends.


@dataclass(frozen=True)
class Statistics:
    """What a norm needs of its input, in single precision at least.

    `deviation` is the input less its mean, and `spread` is the root of the variance plus epsilon.
    Both count in multiples of `unit`, if there is one.
    """

    deviation: Tensor
    spread: Tensor
    mean: Tensor | None
    unit: Tensor | None = None

    def normalized(self, node: Node) -> Tensor:
        return node.op("Div", self.deviation, self.spread)

    def absolute(self, node: Node, x: Tensor) -> Tensor:
        return node.op("Mul", x, self.unit) if self.unit else x

    def inverse_spread(self, node: Node) -> Tensor:
        # QNN takes a Reciprocal even of an unknown shape, and then fails to compile.
        return node.op("Div", 1, self.absolute(node, self.spread))


def normalizes(node: Node, x: Tensor, axes: Sequence[int]) -> None:
    """Claim a norm over these axes. With its statistics given, it treats each position alone."""
    node.across(x, axes, POINTWISE if node.builder.statistics else SEGMENTABLE)


def statistics(
    node: Node, x: Tensor, axes: Sequence[int], epsilon: float, centre: bool = True
) -> Statistics:
    """The statistics of `x`.

    For a tile, they are those of the request, which the graph is given.
    """
    axes = list(axes)
    kinds: tuple[StatisticKind, ...] = ("mean", "spread") if centre else ("rms",)
    node.summarises(x, axes, *kinds, epsilon=epsilon)
    x = widened(node, x)
    unit: Tensor | None = None
    if given := node.builder.statistics:
        mean, spread = given.get("mean"), given[kinds[-1]]
        deviation = node.op("Sub", x, mean) if mean else x
        if node.builder.target.saturates and epsilon < _LEAST_HALF**2:
            # A device divides by way of the reciprocal, which overflows for so small a spread.
            unit = node.op("Max", spread, _LEAST_HALF)
            deviation, spread = node.op("Div", deviation, unit), node.op("Div", spread, unit)
        return Statistics(deviation, spread, mean, unit)
    mean = node.op("ReduceMean", x, axes=axes) if centre else None
    deviation = node.op("Sub", x, mean) if mean else x
    if node.type == "LayerNormalization" or (mean and node.builder.target.saturates):
        # That kernel keeps a running mean, which is exact for a flat row even if the sum is not.
        # In half precision, the rounding of a mean far from 0 is a large part of the deviation.
        deviation = node.op("Sub", deviation, node.op("ReduceMean", deviation, axes=axes))
    offset: Tensor | float = epsilon
    if node.builder.target.saturates:
        # In half precision, squares overflow from 256 on. So the largest deviation sets a unit.
        least = max(math.sqrt(max(epsilon, 0)) / _MOST_UNITS, _LEAST_HALF)
        peak = node.op("ReduceMax", _magnitude(node, deviation), axes=axes)
        unit = node.op("Max", node.op("Mul", peak, 1 / _MOST_UNITS), least)
        deviation, share = node.op("Div", deviation, unit), node.op("Div", least, unit)
        offset = node.op("Mul", node.op("Mul", share, epsilon / least**2), share)
    squares = node.op("Mul", deviation, deviation).but(span=deviation.span and (0, math.inf))
    variance = node.op("ReduceMean", squares, axes=axes)
    return Statistics(deviation, node.op("Sqrt", node.op("Add", variance, offset)), mean, unit)


def _magnitude(node: Node, x: Tensor) -> Tensor:
    if node.builder.target.runs("Abs"):
        return node.op("Abs", x)
    return node.op("Max", x, node.op("Mul", x, -1))


@rule("LayerNormalization", "RMSNormalization", traits=Trait.FACTORED | Trait.KEEPS_NAN)
def layer_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes, count = range(x.axis(axis), x.rank), product(x.shape[axis:])
    normalizes(node, x, axes)
    node.pointwise(scale, bias)
    if not is_padded(count):
        (x, *weights), _ = broadcast(node, [x, scale, *([bias] if bias else [])])
        y, *rest = node.emit_all([x.axes, reduced(x, axes), reduced(x, axes)], x, *weights)
        span = finite(x, *weights) if epsilon > 0 else None
        return [y.but(span=span), *(each.but(dtype=FLOAT32) for each in rest)]
    with node.repairing("take the norm apart", count):
        found = statistics(node, x, axes, epsilon, "Layer" in node.type)
        y = node.op("Mul", cast(node, found.normalized(node), scale.dtype), scale)
        y = node.op("Add", y, bias) if bias else y
        extras = [found.mean, found.inverse_spread(node)] if found.mean else []
        return [y, *(cast(node, each, FLOAT32) for each in extras)]


@merging_rule("LayerNormalization", "RMSNormalization")
def merge_layer_norm(merge: MergeStep, x: Value, *weights: Value, axis: int = -1) -> list[Value]:
    """The norm spans no padded axis, since its repair takes such a norm apart."""
    if merge.is_plain:
        return merge.unchanged()
    if axis >= 0 or not all(each.is_shared for each in weights):
        raise Leak("it has no form that takes other sizes for each request")
    layouts = [merge.layout(output=index) for index in range(len(merge.results))]
    return merge.again([each.tensor for each in (x, *weights)], layouts, x.lifted)


@rule("InstanceNormalization", since=6, traits=Trait.FACTORED)
def instance_norm(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    count = product(x.shape[2:])
    normalizes(node, x, range(2, x.rank))
    _per_channel(node, x, scale, bias)
    if not is_padded(count):
        return node.emit(x.axes, x, scale, bias).but(
            span=finite(x, scale, bias) if epsilon > 0 else None
        )
    with node.repairing("take the norm apart", count):
        return _by_channel(node, x, scale, bias, statistics(node, x, range(2, x.rank), epsilon))


@rule("GroupNormalization", since=21, traits=Trait.FACTORED)
def group_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    count = product(x.shape[1:])
    normalizes(node, x, range(1, x.rank))
    _per_channel(node, x, scale, bias)
    target = node.builder.target  # A portable graph may meet QNN, whose kernel mixes rows.
    if not is_padded(count) and target.runs(node.type) and not target.portable:
        return node.emit(x.axes, x, scale, bias)
    with node.repairing("take the norm apart", count):
        shape = [x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]]
        found = statistics(node, reshaped(node, x, shape), range(2, x.rank + 1), epsilon)
        y = cast(node, reshaped(node, found.normalized(node), x.shape), x.dtype)
        scale, bias = (_for_channels(node, each, x) for each in (scale, bias))
        return node.op("Add", node.op("Mul", y, scale), bias)


def _for_channels(node: Node, weights: Tensor, x: Tensor) -> Tensor:
    return reshaped(node, weights, [x.shape[1], *[1] * (x.rank - 2)])


def _by_channel(node: Node, x: Tensor, scale: Tensor, bias: Tensor, found: Statistics) -> Tensor:
    """Scale and shift in onnxruntime's order of steps, whose rounding shows in a flat row."""
    scale, bias = (widened(node, _for_channels(node, each, x)) for each in (scale, bias))
    if node.builder.target.saturates:  # That order subtracts products that overflow a half.
        y = node.op("Mul", found.normalized(node), scale)
    else:
        factor = node.op("Mul", node.op("Div", 1, found.spread), scale)
        bias = node.op("Sub", bias, node.op("Mul", found.mean, factor))
        y = node.op("Mul", widened(node, x), factor)
    return cast(node, node.op("Add", y, bias), x.dtype)


@rule("BatchNormalization", since=7, traits=Trait.POINTWISE)
def batch_norm(
    node: Node,
    x: Tensor,
    *weights: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Tensor]:
    if not spatial:
        return each_row(node, [x, *weights], shapes=[x.axes])
    _per_channel(node, x, *weights)
    if not (training_mode if node.opset >= 14 else any(node.wanted[1:])):
        return [node.emit(x.axes, x, *weights).but(span=finite(x, *weights))]
    node.across(x, range(x.rank))
    # Even with no padding, since onnxruntime's kernel may write its statistics over the weights.
    with node.repairing("take the norm apart", *x.shape):
        axes = [0, *range(2, x.rank)]
        found = statistics(node, x, axes, epsilon)
        deviation = found.absolute(node, found.deviation)
        results = [_by_channel(node, x, weights[0], weights[1], found)]
        moments = widened(node, x), node.op("Mul", deviation, deviation)
        for old, moment in zip(weights[2:], moments, strict=True):
            new = cast(node, node.op("ReduceMean", moment, axes=axes, keepdims=0), old.dtype)
            kept, added = node.op("Mul", old, momentum), node.op("Mul", new, 1 - momentum)
            results.append(node.op("Add", kept, added))
        for saved in filter(None, (found.mean, found.inverse_spread(node))):
            results.append(cast(node, reshaped(node, saved, [x.shape[1]]), x.dtype))
        return results


def _per_channel(node: Node, x: Tensor, *weights: Tensor) -> None:
    if x.axes[1].factors or any(each.axes[0].factors for each in weights):
        raise Leak("its channels are a merged axis", x.shape[1])
    for each in weights:
        node.pointwise(each)
        node.equal(each.shape[0], x.shape[1])


@rule("MeanVarianceNormalization", since=9, traits=Trait.FACTORED)
def standardize(node: Node, x: Tensor, *, axes: Sequence[int] = (0, 2, 3)) -> Tensor:
    """It adds no epsilon, as onnxruntime adds none, although ONNX's definition does."""
    count = product(x.shape[axis] for axis in axes)
    normalizes(node, x, axes)
    if not is_padded(count):
        return node.emit(x.axes, x)
    target = node.builder.target
    stays_on_cpu = target.static_operators and node.opset >= 10  # See `planning.off_device`.
    if target.saturates and not (target.portable or stays_on_cpu):
        raise Leak("with no epsilon, it would magnify the rounding of half precision")
    with node.repairing("take the norm apart", count):
        return cast(node, statistics(node, x, axes, 0).normalized(node), x.dtype)


@rule("LpNormalization", traits=Trait.FACTORED)
def lp_norm(node: Node, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    node.across(x, [axis], SEGMENTABLE)
    return node.emit(x.axes, filled(node, x, 0, [axis]))


@merging_rule("LpNormalization")
def merge_lp_norm(merge: MergeStep, x: Value, *, axis: int = -1, p: int = 2) -> list[Value]:
    return merged_across(merge, x, [x.axis(axis)], 0, axis=x.axis(axis) + 1, p=p)


@rule("LRN")
def local_response(node: Node, x: Tensor, **window: float) -> Tensor:
    node.across(x, [1])
    return node.emit(x.axes, filled(node, x, 0, [1]))
