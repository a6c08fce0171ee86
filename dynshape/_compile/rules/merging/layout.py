"""Steps that compute element by element, or only move elements."""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from dynshape._compile.ir.facts import INT32, Axis, Leak, Tensor
from dynshape._compile.ir.merging.frames import Frame, Place, Value
from dynshape._compile.ir.merging.moves import (
    aligned,
    chosen,
    expanded,
    front_for,
    holding,
    in_front,
    put_back,
    viewed,
    with_entries,
)
from dynshape._compile.ir.merging.site import Site, merging_rule
from dynshape._compile.ir.program import SizeTensor
from dynshape._compile.ir.registry import all_rules
from dynshape._compile.ir.repairs import cast
from dynshape._compile.rules.standard.elementwise import refuses_to_broadcast
from dynshape._sizes import Size, at_bucket, exact_quotient, position, product, typical

_NOT_BROADCASTING = ("Clip", "Dropout", "RandomNormalLike", "RandomUniformLike", "Bernoulli")
_ELEMENTWISE = {
    rule.op
    for rule in all_rules()
    if rule.family == "elementwise" and not rule.domain and rule.op not in _NOT_BROADCASTING
}


@merging_rule(*_ELEMENTWISE)
def elementwise(site: Site, *inputs: Value) -> list[Value]:
    frame = _broadcast(site, inputs)
    if site.is_plain:
        return site.unchanged(frame)
    if len(inputs) > 1 and refuses_to_broadcast(site.step.op, site.node.opset):
        raise Leak(f"it does not broadcast at opset {site.node.opset}")
    operands = [aligned(site, x, frame) for x in inputs]
    return site.again(operands, [frame], lifted=max(x.rank for x in operands) > frame.rank)


def _broadcast(site: Site, inputs: Sequence[Value]) -> Frame:
    """A repair may state the shape that a result will be broadcast to, so look at the operands."""
    frame = site.frame()
    wide = {i - x.rank for x in inputs for i, size in enumerate(x.frame.shape) if size != 1}
    return frame.without([axis for axis in range(frame.rank) if axis - frame.rank not in wide])


@merging_rule("Clip")
def clip(site: Site, x: Value, *limits: Value | None) -> list[Value] | Value:
    if all(limit.is_shared for limit in limits if limit):
        tensors = [each.tensor if each else None for each in (x, *limits)]
        return site.again(tensors, [x.frame], x.lifted)
    if any(limit.rank > x.rank for limit in limits if limit):
        raise Leak("its limits differ between requests, and have more axes than its input")
    y = aligned(site, x, x.frame)
    for passes, sign, limit in zip_longest(("Less", "Greater"), (-1, 1), limits):
        if limit:
            bound = put_back(site, front_for(site, limit, x.frame), x.frame).tensor
        elif y.is_float:  # The kernel stops short of infinity.
            bound = site.node.constant(sign * float(np.finfo(y.dtype).max), y.dtype)
        else:
            continue
        # Max and Min would pass on a limit that is NaN, which Clip ignores.
        y = chosen(site, site.node.op(passes, y, bound), bound, y)
    return holding(x.frame, y)


@merging_rule("Expand")
def expand(site: Site, x: Value, shape: Value) -> list[Value] | Value:
    frame = site.frame(x.frame)
    if site.is_plain:
        return site.unchanged(frame)
    source, count = aligned(site, x, frame), site.scheme.entries(frame)
    lifted = source.rank > frame.rank
    target = [*[count] * lifted, *site.scheme.allocated(frame, count)]
    return Value(frame, expanded(site, source, target), lifted)


@merging_rule("Transpose")
def transpose(site: Site, x: Value, *, perm: list[int] | None = None) -> list[Value] | Value:
    order = perm or list(reversed(range(x.rank)))
    places = tuple(place.at(order.index(place.axis)) for place in x.frame.places)
    frame = Frame(site.results[0].axes, tuple(sorted(places, key=lambda place: place.axis)))
    if not x.lifted:
        return site.unchanged(frame)
    return Value(
        frame, site.node.op("Transpose", x.tensor, perm=[0, *(i + 1 for i in order)]), True
    )


@merging_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(site: Site, x: Value, *shape: Value) -> list[Value] | Value:
    axes = site.results[0].axes
    places = sorted(
        (_relocated(site, x.frame, place, axes) for place in x.frame.places),
        key=lambda place: (place.axis, -typical(place.inner)[0]),
    )
    frame = Frame(axes, tuple(places))
    if not x.lifted:
        return site.unchanged(frame)
    return Value(
        frame, viewed(site, x.tensor, [x.tensor.shape[0], *site.scheme.allocated(frame, 1)]), True
    )


def _relocated(site: Site, old: Frame, place: Place, axes: Sequence[Axis]) -> Place:
    """A view keeps each element's offset, so the digit is the one with the same stride."""
    sizes = [at_bucket(axis.size) for axis in axes]
    stride = place.inner * at_bucket(product(old.shape[place.axis + 1 :]))
    extent = at_bucket(place.size) if place.parts else site.scheme.rows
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


@merging_rule("Concat")
def concat(site: Site, *parts: Value, axis: int) -> list[Value] | Value:
    axis = parts[0].axis(axis)
    lanes = [x.frame.lane(axis) for x in parts]
    frame = site.frame(*(x.frame.without([axis]) for x in parts))
    if any(lanes):
        if not all(lanes):
            raise Leak("it adds positions of its own to each request")
        joined = Place(axis, 1, tuple(size for lane in lanes if lane for size in lane.parts))
        others = [place for place in frame.places if place.axis != axis]
        frame = Frame(frame.axes, tuple(sorted([*others, joined], key=lambda place: place.axis)))
    if site.is_plain:
        return site.unchanged(frame)
    fronts = with_entries(site, site.scheme.entries(frame), [in_front(site, x) for x in parts])
    return put_back(site, site.node.op("Concat", *fronts, axis=axis + 1), frame)


@merging_rule("Split")
def split(site: Site, x: Value, *sizes: Value, axis: int = 0) -> list[Value]:
    axis = x.axis(axis)
    if x.frame.on(axis):
        raise Leak("it cuts the positions of a request into parts")
    frames = [site.frame(x.frame, output=i) for i in range(len(site.results))]
    if not x.lifted:
        return site.unchanged(*frames)
    lengths: list[Size] = [at_bucket(y.shape[axis]) for y in site.results]
    parts = site.node.ops("Split", len(frames), x.tensor, axis=axis + 1, split=lengths)
    return [Value(frame, part, True) for frame, part in zip(frames, parts, strict=True)]


@merging_rule("Tile")
def tile(site: Site, x: Value, *, repeats: list[Size]) -> list[Value] | Value:
    repeated = [axis for axis, count in enumerate(repeats) if count != 1]
    if all(x.frame.shape[axis] == 1 for axis in repeated):
        return expand(site, x, x)
    frame = site.frame(x.frame)
    if any(map(x.frame.on, repeated)):
        raise Leak("it repeats the positions of a request")
    if site.is_plain or any(map(frame.on, repeated)):
        return site.unchanged(frame)
    counts = [1, *map(at_bucket, repeats)]
    return put_back(site, site.node.op("Tile", in_front(site, x), repeats=counts), frame)


@merging_rule("Pad")
def pad(
    site: Site,
    x: Value,
    fill: Value | None = None,
    *,
    pads: list[Size],
    axes: list[int] | None = None,
    mode: str = "constant",
    value: float | None = None,
) -> list[Value] | Value:
    frame, chosen_axes = site.frame(), [x.axis(axis) for axis in axes or range(x.rank)]
    widths = dict(zip(chosen_axes, zip(pads, pads[len(pads) // 2 :], strict=False), strict=True))
    changed = [axis for axis, width in widths.items() if width != (0, 0)]
    if any(each.on(axis) for each in (x.frame, frame) for axis in changed):
        raise Leak("it adds positions of its own to each request")
    if site.is_plain or (fill and not fill.is_shared):
        return site.unchanged(frame)
    flat = [widths.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(-1, x.rank)]
    given = [in_front(site, x), *([fill.tensor] if fill else [])]
    form = {"value": value} if value else {}
    return put_back(site, site.node.op("Pad", *given, pads=flat, mode=mode, **form), frame)


@merging_rule("Trilu")
def triangle(
    site: Site, x: Value, k: Value | None = None, *, upper: int = 1
) -> list[Value] | Value:
    lanes = [x.frame.lane(axis) for axis in (x.rank - 2, x.rank - 1)]
    if site.is_plain and not any(lanes):
        return site.unchanged(x.frame)
    rows, columns = (front_for(site, _positions(site, x, back), x.frame) for back in (2, 1))
    offset = site.node.op("Sub", columns, rows)
    limit: Tensor | int = 0
    if k:
        offset, limit = cast(site.node, offset, k.tensor.dtype), front_for(site, k, x.frame)
    dropped = site.node.op("Less" if upper else "Greater", offset, limit)
    kept = chosen(site, site.node.op("Not", dropped), in_front(site, x), 0)
    return put_back(site, kept, x.frame)


def _positions(site: Site, x: Value, back: int) -> Value:
    axes = [x.frame.axes[-back], *[Axis(1)] * (back - 1)]
    formula = SizeTensor("positions", INT32, tuple(axis.size for axis in axes), along=position())
    return site.draft.sized(formula, axes)
