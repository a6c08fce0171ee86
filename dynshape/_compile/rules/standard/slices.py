"""Slice and Split. Their bounds count within the real size, and not the bucket's."""

from itertools import accumulate

import numpy as np

from dynshape._compile.ir.allocation import allocated, require_elements
from dynshape._compile.ir.arithmetic import place
from dynshape._compile.ir.dependence import SEGMENTABLE, Edge, Local, Reach, grows
from dynshape._compile.ir.facts import INT32, Axis, Leak, Tensor, UnreliableShape
from dynshape._compile.ir.merging.gathering import gathered_per_request
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.ir.merging.moves import in_front, put_back
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, merging_rule, rule
from dynshape._compile.ir.repairs import compact, gathered, take
from dynshape._compile.rules.standard.layout import MOVE
from dynshape._plan.values import SizeTensor
from dynshape._plan.windows import Window
from dynshape._sizes import (
    Point,
    Size,
    actual,
    all_dims,
    at_bucket,
    at_least,
    ceil_divide,
    clamp,
    is_bounded,
    is_measured,
    is_padded,
    maximum,
    minimum,
    of,
    padded_dims,
    position,
    select,
    substitute,
    surely_natural,
    terms,
    typical,
)

_FAR = 2**31 - 1  # No axis is longer, so exporters write this or more for "to the end".


@rule("Slice", traits=MOVE | Trait.INFALLIBLE | Trait.FACTORED | Trait.EMPTY)
def slice_of(
    node: Node,
    x: Tensor,
    *,
    starts: list[Size],
    ends: list[Size],
    axes: list[int] | None = None,
    steps: list[Size] | None = None,
) -> Tensor:
    require_elements(node, x.shape)
    node.pointwise(*starts, *ends)  # Unless they turn out to cut something off.
    distinct = dict.fromkeys(map(x.axis, axes or range(len(starts))))
    for axis, start, end, step in zip(
        distinct, starts, ends, steps or [1] * len(starts), strict=True
    ):
        step = max(-_FAR, min(step, _FAR)) if isinstance(step, int) else step
        if step == 1 and (rows := _up_to_context(node, x, axis, start, end)):
            x = rows
            continue
        first, count = _extent(node, size := x.shape[axis], start, end, step)
        if (first, count, step) != (0, size, 1):
            node.depends(_dependence(size, first, count, step), size, first, count, step)
            x = _cut(node, x, axis, first, count, step)
    return x


def _dependence(size: Size, first: Size, count: Size, step: Size) -> Reach | Local:
    """The dependence of a slice. Along a fixed axis, a start that sizes choose is no window."""
    dims = all_dims([size])
    if len(dims) != 1 or all_dims([first, count]) - dims or not isinstance(step, int):
        return SEGMENTABLE
    if step > 0 and grows(count, *dims):
        return Window(-first, first, step, segmentable=True)
    low, high = (first, first + step * (count - 1))[:: 1 if step > 0 else -1]
    return Edge.of(size, low, high + 1) or SEGMENTABLE


def _up_to_context(node: Node, x: Tensor, axis: int, start: Size, end: Size) -> Tensor | None:
    """Rows of a table up to past + seq. Both buckets together may pass the end of the table."""
    size = x.shape[axis]
    is_sum = len(terms(end)) == len(padded_dims([end])) == 2 and not is_measured(end)
    if not (is_sum and isinstance(size, int) and surely_natural(start)):
        return None
    if not surely_natural(end - start) or (node.builder.witnessed(end) or 0) > size:
        return None
    node.require(end, "<=", size, real_only=True)
    node.claims.worsen(SEGMENTABLE, [start, end])
    if is_padded(start):
        return take(node, x, axis, start + position(), end - start)
    return gathered(node, x, axis, minimum(start + position(), size - 1), Axis(end - start))


def _extent(node: Node, size: Size, start: Size, end: Size, step: Size) -> tuple[Size, Size]:
    """The first position of a slice, and its length."""

    def resolve(index: Size, low: Size, high: Size) -> Size:
        if isinstance(index, int) and abs(index) >= _FAR:
            return high if index > 0 else low
        if is_measured(index) and not surely_natural(index):  # The data gives its sign too.
            return clamp(select(at_least(index, 0), index, index + size), low, high)
        if node.decide(index, 0):
            fits_one = index == high - size + 1 and not may_be_empty  # It suits a size of 1.
            surely = fits_one or node.assumes(high, index)
            return index if surely else minimum(index, high)
        surely = (index == -1 and not may_be_empty) or node.assumes(index + size, low)
        return index + size if surely else maximum(index + size, low)

    may_be_empty, size = is_bounded(size), actual(size)
    if not (forward := node.decide(step, 1)):
        node.require(step, "<=", -1, certain=True)
    if not forward and isinstance(end, int) and end >= _FAR:
        raise UnreliableShape("versions of onnxruntime disagree on where it ends")
    if not forward and is_measured(end):
        node.require(end, "<=", _FAR - 1, real_only=True)
    if not forward and may_be_empty:
        node.require(size, ">=", 1, real_only=True)
    if forward and is_measured(start) and not is_measured(end - start):
        # From an offset that the data gives. Its length is known unless it is cut short.
        node.require(start, ">=", 0, real_only=True)
        node.require(end, "<=", size, real_only=True)
        first, last = start, end
    elif forward and _widens_in_table(node, size, start, end):
        first, last = start, minimum(end, size) if isinstance(end, int) else end
        for index in (first, last):
            node.require(index, ">=", 0)
            node.require(index, "<=", size)
    else:
        first = resolve(start, 0, size if forward else size - 1)
        last = resolve(end, 0, size) if forward else resolve(end, -1, size - 1)
    if forward and not isinstance(size, int) and not may_be_empty:
        # These clamps only ever leave nothing, so a length that is not negative can stand in.
        first = start if isinstance(start, int) and 0 <= start < _FAR else first
        last = size + end if isinstance(end, int) and -_FAR < end < 0 else last
    count = ceil_divide(last - first, step) if forward else ceil_divide(first - last, -step)
    if at_least(0, count) == 1:
        return 0, 0
    if may_be_empty or is_measured(count):
        count = maximum(count, 0)
    return first, allocated(node, count)


def _widens_in_table(node: Node, size: Size, start: Size, end: Size) -> bool:
    """Whether a slice grows around a point of a table, as `table[middle - n : middle + n]` does.

    Relative positions are read that way, or as `table[length - n :]`. The start is negative for
    large requests, but the model is not meant for those.
    """
    if not isinstance(size, int) or typical(start)[0] >= 0 or any(map(is_bounded, (start, end))):
        return False
    smallest = Point(dict.fromkeys(all_dims([start, end]), 1))
    ends = [start, minimum(end, size) if isinstance(end, int) else end]
    seen = [*map(smallest, ends), *filter(None, map(node.builder.witnessed, ends))]
    return smallest(start) >= max(size // 2 - 1, 1) and all(0 <= each <= size for each in seen)


def sliced(node: Node, x: Tensor, axis: int, first: Size, count: Size, step: Size = 1) -> Tensor:
    """`count` positions along an axis, which must all be real."""
    size = x.shape[axis]
    if (first, count, step) == (0, size, 1):
        return x
    node.claims.worsen(SEGMENTABLE, [size, first, count, step])
    return _cut(node, x, axis, first, count, step)


def _cut(node: Node, x: Tensor, axis: int, first: Size, count: Size, step: Size) -> Tensor:
    size = x.shape[axis]
    if x.value is not None and all(isinstance(each, int) for each in (first, count, step)):
        places = [first + step * index for index in range(np.array(count).item())]
        return node.constant(x.value.take(np.array(places, int), axis), x.dtype)
    x = compact(node, x, [axis])
    end = first + step * count
    if (
        is_padded(first)
        or not isinstance(step, int)
        or (step < 0 and is_padded(count))
        or ((is_bounded(size) or is_bounded(count)) and not surely_natural(at_bucket(size - end)))
    ):
        return take(node, x, axis, first + step * position(), count)
    ends = [end if step > 0 else select(at_least(end, 0), end, -_FAR)]
    bounds = {
        "starts": [first],
        "ends": ends,
        "axes": [axis],
        "steps": None if step == 1 else [step],
    }
    y = node.raw("Slice", x.resized(axis, count), x, **bounds)
    here = place(x, axis)
    shifted = None if x.formula is None else substitute(x.formula, {here: first + step * of(here)})
    return y.but(axes=tuple(x.resized(axis, count)), fill=x.fill, span=x.span, formula=shifted)


@merging_rule("Slice")
def merge_slice(
    merge: MergeStep,
    x: Value,
    *,
    starts: list[Size],
    ends: list[Size],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> list[Value] | Value:
    cut = [x.axis(axis) for axis in axes or range(len(starts))]
    layout = merge.layout(x.layout.without(cut))
    if not any(each.on(axis) for each in (x.layout, layout) for axis in cut):
        if merge.is_plain:
            return merge.unchanged(layout)
        bounds = {
            "starts": starts,
            "ends": ends,
            "axes": [axis + 1 for axis in cut],
            "steps": steps,
        }
        front = in_front(merge, x)
        shape = [front.shape[0], *merge.batching.allocated(layout, 1)]
        return put_back(merge, merge.node.raw("Slice", shape, front, **bounds), layout)
    if len(cut) > 1 or at_least(starts[0], 0) != 1:
        raise Leak("it is not in the form that its repair gives it")
    count, along = layout.shape[cut[0]], starts[0] + (steps or [1])[0] * position()
    indices = merge.graph.sized(SizeTensor("slice", INT32, (count,), along=along), [Axis(count)])
    return gathered_per_request(merge, x, indices, cut[0], layout)


@rule("Split", since=2, traits=MOVE | Trait.FACTORED)
def split_up(
    node: Node, x: Tensor, *, axis: int = 0, split: list[Size] | None = None, num_outputs: int = 0
) -> list[Tensor]:
    axis, count = x.axis(axis), len(node.wanted)
    size = x.shape[axis]
    if not split and num_outputs:
        chunk = ceil_divide(size, count)
        split = [*[chunk] * (count - 1), size - chunk * (count - 1)]
        node.require(split[-1], ">=", 1)
    split = split or [size // count] * count
    if len(split) != count:
        raise ValueError("as many lengths as outputs are needed")
    node.equal(actual(sum(split)), actual(size))
    if x.value is None and not any(map(is_padded, [size, *split])):
        node.across(x, [axis], SEGMENTABLE)
        return [y.but(span=x.span) for y in node.emit_all([x.resized(axis, n) for n in split], x)]
    pairs = zip(accumulate([0, *split]), split, strict=False)
    return [sliced(node, x, axis, first, allocated(node, n)) for first, n in pairs]


@merging_rule("Split")
def merge_split(merge: MergeStep, x: Value, *sizes: Value, axis: int = 0) -> list[Value]:
    axis = x.axis(axis)
    if x.layout.on(axis):
        raise Leak("it cuts the positions of a request into parts")
    layouts = [merge.layout(x.layout, output=i) for i in range(len(merge.results))]
    if not x.lifted:
        return merge.unchanged(*layouts)
    lengths: list[Size] = [at_bucket(y.shape[axis]) for y in merge.results]
    parts = merge.node.ops("Split", len(layouts), x.tensor, axis=axis + 1, split=lengths)
    return [Value(layout, part, True) for layout, part in zip(layouts, parts, strict=True)]
