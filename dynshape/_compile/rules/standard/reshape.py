"""Operators that keep the order of the elements, and change the axes.

A layout is a list of *runs*. Each run is a stretch of real elements with padding after it, so only
its leading factor may be padded. Two shapes with the same runs are the same allocation.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dynshape._compile.ir.allocation import allocated, require_elements
from dynshape._compile.ir.arithmetic import moved, small_shape
from dynshape._compile.ir.facts import Axis, Leak, Tensor, UnreliableShape
from dynshape._compile.ir.merging.layouts import TensorLayout, Value
from dynshape._compile.ir.merging.moves import viewed
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import digits, gathered, linear, viewed_as
from dynshape._plan.merging import Place
from dynshape._sizes import (
    Expr,
    Size,
    Variable,
    actual,
    at_bucket,
    at_least,
    atom_of,
    exact_quotient,
    is_bounded,
    is_padded,
    position,
    product,
    shrinks,
    surely_at_least,
    surely_natural,
    terms,
    typical,
)

_VIEW = Trait.POINTWISE | Trait.FACTORED | Trait.INFALLIBLE | Trait.KEEPS_NAN | Trait.EMPTY


def runs_of(factors: Iterable[Size]) -> list[Size]:
    runs: list[Size] = []
    for factor in factors:
        if runs and not is_padded(factor):
            runs[-1] = runs[-1] * factor
        elif factor != 1:
            runs.append(factor)
    return runs


def merged(factors: Sequence[Size]) -> Axis:
    """The axis that is laid out as these factors."""
    runs = runs_of(factors)
    return Axis(product(runs), tuple(runs) if len(runs) > 1 else ())


def factors_of(axes: Iterable[Axis]) -> list[Size]:
    return [factor for axis in axes for factor in axis.factors or [axis.size]]


def reshaped(node: Node, x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """`x` in this shape: a view where the layouts allow one, and else a re-index."""
    if tuple(sizes) == x.shape:
        return x
    old, new = product(x.shape), product(sizes)
    if (is_bounded(old) or is_bounded(new)) and at_bucket(old) != at_bucket(new):
        node.require(actual(old), "==", actual(new), certain=True, real_only=True)
        return _reindexed(node, x, sizes)
    # What is assumed of the other axes says nothing of a batch that both shapes start with.
    kept = int(x.shape[:1] == tuple(sizes[:1]) and surely_at_least(sizes[0], 1))
    node.equal(product(x.shape[kept:]), product(sizes[kept:]))
    if x.value is not None and (fixed := small_shape(sizes)) is not None:
        return _keeping_facts(x, node.constant(x.value.reshape(fixed), x.dtype))
    if 1 in (old, new):
        for size in (*x.shape, *sizes):
            node.equal(size, 1)
        return viewed_as(node, x, [1] * len(sizes))
    if (axes := _as_view(node, runs_of(factors_of(x.axes)), sizes)) is None:
        return _reindexed(node, x, sizes)
    return _keeping_facts(x, viewed_as(node, x, axes))


def _as_view(node: Node, runs: list[Size], sizes: Sequence[Size]) -> list[Axis] | None:
    """Cut `sizes` out of `runs`, from the back."""
    axes, pending, assumed = [], list(sizes), []
    while pending:
        size, factors = pending.pop(), []
        while size != 1 and runs:
            run = runs.pop()
            if typical(run) == typical(size):
                assumed.append((run, size))
                factors.append(size)
                size = 1
            elif not is_padded(size):
                rest = exact_quotient(run, size)
                if rest is None:  # Plausible only if the target itself keeps the quotient apart.
                    rest = run // size
                    if runs and not any(typical(rest) == typical(other) for other in pending):
                        return None
                    assumed.append((run, rest * size))
                runs += [rest] if rest != 1 else []
                factors.append(size)
                size = 1
            elif (rest := exact_quotient(size, run)) is not None:
                factors.append(run)
                size = rest
            else:
                return None
        if size != 1 and is_padded(size):
            return None
        axes.append(merged([size, *factors[::-1]]))
    for a, b in assumed:
        node.equal(a, b)
    return axes[::-1]


def _reindexed(node: Node, x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Gather once, between the runs that both layouts start with and the factor that ends both."""
    # An axis that both start with stays out of it, so that its positions remain independent.
    outer = [size for size in sizes[:1] if x.rank > 1 < len(sizes) and x.axes[0].bare == Axis(size)]
    old = runs_of(factors_of(x.axes[len(outer) :])) or [1]
    new = runs_of(sizes[len(outer) :]) or [1]
    while len(old) > 1 and len(new) > 1 and old[0] == new[0]:
        outer.append(old.pop(0))
        del new[0]
    inner = math.gcd(*(factor for run in (old[-1], new[-1]) for _, factor in terms(run)))
    old[-1], new[-1] = old[-1] // inner, new[-1] // inner
    places = digits(position(), map(at_bucket, new))
    inside = product(at_least(size - 1, place) for place, size in zip(places, new, strict=True))
    source = linear(digits(linear(places, new), old), map(at_bucket, old))
    flat = viewed_as(node, x, [merged(outer), merged(old), Axis(inner)])
    return viewed_as(node, gathered(node, flat, 1, source * inside, merged(new)), sizes)


def _keeping_facts(x: Tensor, y: Tensor) -> Tensor:
    old, new = ([i for i, size in enumerate(t.shape) if size != 1] for t in (x, y))
    if [x.axes[i].bare for i in old] == [y.axes[i] for i in new]:
        targets = dict(zip(old, new, strict=True))
        kept = y.with_fill(x.fill, [targets[i] for i in old if x.axes[i].filled])
        return kept.but(formula=moved(x, targets, y.rank))
    if x.rank and y.rank and x.axes[-1].bare == y.axes[-1] and x.axes[-1].filled:
        y = y.with_fill(x.fill, [-1])
    if isinstance(x.fill, int | float | str) and x.holds(x.fill, x.padded_axes):
        return y.with_fill(x.fill, y.padded_axes)
    return y


@rule("Reshape", since=5, traits=_VIEW)
def reshape(node: Node, x: Tensor, *, shape: list[Size], allowzero: int = 0) -> Tensor:
    require_elements(node, x.shape)
    for index, size in enumerate(shape):
        # To Reshape, a size of 0 means "as it is", and -1 means "the rest".
        is_as_it_is = index < x.rank and actual(x.shape[index]) == size
        if (
            isinstance(size, Expr)
            and not is_as_it_is
            and not (allowzero and surely_natural(size) and is_bounded(size))
        ):
            node.require(size, ">=", 1, real_only=node.builder.uses_upper_bounds and shrinks(size))
    sizes = [size if isinstance(size, int) else allocated(node, size) for size in shape]
    sizes = [x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(sizes)]
    if 0 in sizes:
        raise Leak("its result is always empty")
    if -1 in sizes:
        rest, known = product(x.shape), product(size for size in sizes if size != -1)
        if is_bounded(known):
            node.require(known, ">=", 1)
        sizes[sizes.index(-1)] = _divided(rest, known)
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError("a negative size")
    return reshaped(node, x, sizes)


def _divided(total: Size, known: Size) -> Size:
    """total // known, with their common dims cancelled first."""
    common = math.gcd(*(factor for _, factor in terms(known)))
    rest = exact_quotient(total, known // common)
    return total // known if rest is None else rest // common


@rule("Flatten", traits=_VIEW)
def flatten(node: Node, x: Tensor, *, axis: int = 1) -> Tensor:
    require_elements(node, x.shape)
    if not -x.rank <= axis <= x.rank:
        raise ValueError("no such axis")
    return reshaped(node, x, [product(x.shape[:axis]), product(x.shape[axis:])])


@rule("Squeeze", traits=_VIEW)
def squeeze(node: Node, x: Tensor, *, axes: list[int] | None = None) -> Tensor:
    if axes == []:
        raise UnreliableShape(
            "versions of onnxruntime disagree on what an empty list of axes means"
        )
    require_elements(node, x.shape)
    if axes is None:
        axes = [index for index, size in enumerate(x.shape) if not _stays(node, size)]
    dropped = {x.axis(axis) for axis in _listed(axes)}
    for axis in dropped:
        node.equal(x.shape[axis], 1)
    return reshaped(node, x, [size for i, size in enumerate(x.shape) if i not in dropped])


def _stays(node: Node, size: Size) -> bool:
    """Whether a Squeeze with no axes leaves an axis of this size.

    A request with a batch of 1 is an ordinary one, which gets a graph of its own. In the graph for
    larger batches the axis always stays, so that graph is right for a part of one row too.
    """
    builder = node.builder
    before, decided = len(builder.requirements), builder.decided
    stays = node.decide(size, 2)
    if stays and isinstance(atom_of(size), Variable) and is_padded(size) and not is_bounded(size):
        builder.requirements[before:] = [
            replace(each, real_only=True, picks_branch=True, spares_parts=True)
            for each in builder.requirements[before:]
        ]
        builder.decided = decided
    return stays


@rule("Unsqueeze", traits=_VIEW)
def unsqueeze(node: Node, x: Tensor, *, axes: list[int]) -> Tensor:
    require_elements(node, x.shape)
    sizes, places = list(x.shape), range(x.rank + len(_listed(axes)))
    added = {places[axis] for axis in _listed(axes)}
    if x.rank + len(added) < len(places):
        raise ValueError("an axis is named twice")
    for axis in sorted(added):
        sizes.insert(axis, 1)
    return reshaped(node, x, sizes)


def _listed(axes: list[int] | int) -> list[int]:
    return axes if isinstance(axes, list) else [axes]


@merging_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def merge_reshape(merge: MergeStep, x: Value, *shape: Value) -> list[Value] | Value:
    axes = merge.results[0].axes
    places = sorted(
        (_relocated(merge, x.layout, place, axes) for place in x.layout.places),
        key=lambda place: (place.axis, -typical(place.inner)[0]),
    )
    layout = TensorLayout(axes, tuple(places))
    if not x.lifted:
        return merge.unchanged(layout)
    return Value(
        layout,
        viewed(merge, x.tensor, [x.tensor.shape[0], *merge.batching.allocated(layout, 1)]),
        True,
    )


def _relocated(merge: MergeStep, old: TensorLayout, place: Place, axes: Sequence[Axis]) -> Place:
    """Where a place lies after a reshape: on the axis where it has the same stride."""
    sizes = [at_bucket(axis.size) for axis in axes]
    stride = place.inner * at_bucket(product(old.shape[place.axis + 1 :]))
    extent = at_bucket(place.size) if place.parts else merge.batching.rows
    for axis in range(len(sizes)):
        after = product(sizes[axis + 1 :])
        inner = exact_quotient(stride, after)
        if inner is not None and exact_quotient(sizes[axis], inner * extent) is not None:
            return Place(axis, inner, place.parts)
    # Sizes that the graph forces to be equal may be spelled differently. The rows are still whole.
    having = [axis for axis, size in enumerate(sizes) if exact_quotient(size, extent) is not None]
    if place.parts or len(having) != 1:
        raise Leak("it cuts the positions of a request into blocks")
    (axis,) = having
    leads = exact_quotient(at_bucket(product(old.shape)), stride) == extent
    if leads and product(sizes[:axis]) == 1:
        return Place(axis, sizes[axis] // extent)
    return Place(axis, stride // product(sizes[axis + 1 :]))
