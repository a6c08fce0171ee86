"""The few kinds of repair that rules are made of. Each does nothing where it already holds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from onnx.helper import np_dtype_to_tensor_dtype

from dynshape._compile.ir.facts import (
    BOOL,
    FINITE,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    STRING,
    Axis,
    DType,
    Fact,
    Fill,
    Leak,
    Shape,
    Special,
    Tensor,
    axes_of,
    highest,
    hull,
    lowest,
    scalars,
)
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Step
from dynshape._compile.ir.registry import Trait
from dynshape._plan.values import blank
from dynshape._sizes import (
    Scalar,
    Size,
    at_bucket,
    at_least,
    clamp,
    is_bounded,
    is_measured,
    is_padded,
    position,
    product,
    substitute,
    surely_at_least,
    typical,
    variables,
)

# Where has no kernel for other types in some versions of onnxruntime.
_SELECTABLE = {"float16", "float32", "float64", "int32", "int64", "uint8", STRING.name}
_NARROW_ENDS: Mapping[object, tuple[str, float]] = {
    lowest(INT64): ("Min", lowest(INT32) + 1),  # QNN widens the lowest int32 to 2**31.
    highest(INT64): ("Max", highest(INT32)),
}
_MOST_JOINED_AXES = 4  # Some NPUs have no And for more.
_LEAST_SCORE = -60000.0  # Well above -65504, where half precision ends, and rounded as coarsely.
_MOST_BIAS = 1000  # A few of these, added to that score, stay above where half precision ends.


def filled(node: Node, x: Tensor, fill: Fill, along: Iterable[int] | None = None) -> Tensor:
    """`x` with `fill` in its padding along these axes, or along all."""
    axes = x.padded_axes if along is None else sorted({x.axis(index) for index in along})
    missing = tuple(index for index in axes if not x.holds(fill, [index]))
    if not missing:
        return x
    key = ("fill", x.name, repr(fill), missing)
    if key not in node.builder.memo:
        kept = [i for i, axis in enumerate(x.axes) if axis.filled and x.fill == fill]
        with node.repairing(f"set the padding to {fill!r}", *(x.shape[i] for i in missing)):
            result = x.refill(node, fill, missing) if x.refill and not kept else None
            result = result or _filled_anew(node, x, fill, missing)
        node.builder.memo[key] = result.with_fill(fill, [*kept, *missing])
    return node.builder.memo[key]


def _filled_anew(node: Node, x: Tensor, fill: Fill, along: Sequence[int]) -> Tensor:
    """Fill the padding with Where or, if the target lacks that, with Concat and Gather.

    Multiplying by a mask would not do, since it keeps a NaN.
    """
    target, on_host = node.builder.target, not any(map(is_measured, x.shape))
    is_number = isinstance(fill, int | float) and x.dtype.kind in "fiu"
    if target.runs("Where") or not (target.runs("Concat", "Gather") and on_host and is_number):
        return where(node, mask(node, x.axes, along), x, fill)
    assert isinstance(fill, int | float)
    span = hull(x.span, node.constant(fill, x.dtype).span)
    for axis in along:
        end, real = at_bucket(x.shape[axis]), _is_real(x.axes[axis], position())
        slab = node.builder.vector(fill, axes_of(x.resized(axis, 1)), x.dtype, shown=False)
        longer = node.raw("Concat", x.resized(axis, end + 1), x, slab, axis=axis)
        source = real * position() + (1 - real) * end
        indices = node.builder.vector(source, [x.axes[axis].bare], INT32, shown=False)
        x = node.raw("Gather", x.axes, longer, indices, axis=axis)
    return x.but(span=span)


def filled_with(node: Node, x: Tensor, fill: Tensor | None, along: Iterable[int]) -> Tensor:
    """Like `filled`, for a fill that the graph supplies, such as a zero point. None means 0."""
    axes = [index for index in map(x.axis, along) if x.axes[index].padded]
    if fill is None or fill.uniform is not None or not axes:
        return filled(node, x, (fill and fill.uniform) or blank(x.dtype), axes)
    with node.repairing("set the padding to a value of the graph", *(x.shape[i] for i in axes)):
        only = fill.value.item() if fill.value is not None and fill.value.size == 1 else None
        if isinstance(only, int | float) and not node.builder.target.runs("Where"):
            return _filled_anew(node, x, only, axes)
        return where(node, mask(node, x.axes, axes), x, fill)


def is_dequantized(makers: Mapping[str, Step], x: Fact) -> bool:
    """Whether `x` is made from integers and constant scales, so that it is surely finite."""
    maker = makers.get(x.name)
    has_ends = isinstance(x, Tensor) and x.span not in (None, FINITE)
    return has_ends and maker is not None and Trait.DEQUANTIZES in maker.traits


def may_tie_with_padding(node: Node, scores: Tensor) -> bool:
    is_high = (
        is_dequantized(node.builder.makers, scores)
        and scores.span
        and scores.span[0] > _LEAST_SCORE
    )
    return node.builder.target.saturates and not is_high


def may_hold_a_mask(node: Node, scores: Tensor) -> bool:
    """Whether scores may come from more than products and small numbers, and so be very low."""
    pending, seen = [scores], set[str]()
    while pending:
        x = pending.pop()
        is_small = x.span and max(map(abs, x.span)) <= _MOST_BIAS
        if x.name in seen or is_small or (x.value is not None and scalars(x)):
            continue
        seen.add(x.name)
        if not (step := node.builder.makers.get(x.name)):
            return True
        if Trait.HEAVY not in step.traits:
            operands = (y for y in step.facts if y.name in step.inputs)
            pending += [y for y in operands if isinstance(y, Tensor) and y.is_float]
    return False


def above_padding(node: Node, scores: Tensor) -> Tensor:
    """Scores for a softmax, none of which can tie with a padding of -inf.

    A provider that saturates has one value for -inf and for the lowest float, so a row that is
    all masked would share its weight with the padding. Other providers can tell such low scores
    apart, so a portable graph leaves them as they are, and mends the weights after the softmax.
    """
    target = node.builder.target
    if not may_tie_with_padding(node, scores) or target.portable:
        return scores
    if (key := ("above padding", scores.name)) not in node.builder.memo:
        with node.repairing("keep masked scores above the padding", *scores.shape):
            least = node.constant([_LEAST_SCORE], scores.dtype)
            floored = node.op("Max", scores, least)
            node.builder.memo[key] = floored.but(span=hull(scores.span, least.span))
    return node.builder.memo[key]


def for_the_cpu(step: Step) -> Step:
    """`step` without what `above_padding` does, since single precision keeps such scores apart."""
    least = step.facts[1] if step.op == "Max" and step.repair and step.facts else None
    is_floor = isinstance(least, Tensor) and least.uniform == _LEAST_SCORE
    return replace(step, op="Identity", inputs=step.inputs[:1]) if is_floor else step


def mask(node: Node, axes: Sequence[Axis], along: Iterable[int]) -> Tensor:
    """True where a tensor with these axes is real along the given ones. It broadcasts to them."""
    along = [index for index in along if axes[index].padded]
    shape = tuple(a.bare if i in along else Axis(1) for i, a in enumerate(axes))
    if ("mask", shape) not in node.builder.memo:
        joins = len(along) > 1 or shape[along[0]].factors
        on_host = not any(is_measured(axis.size) for axis in shape)
        if on_host and not node.builder.target.runs("Less", "And"):
            places = digits(position(), (at_bucket(axis.size) for axis in shape))
            real = product([_is_real(shape[index], places[index]) for index in along])
            parts = [node.builder.vector(real, shape, BOOL, shown=False)]
        elif joins and len(along) <= _MOST_JOINED_AXES < len(shape):
            few = mask(node, [shape[index] for index in along], range(len(along)))
            parts = [viewed_as(node, few, shape)]
        elif len(along) > 1:
            parts = [mask(node, axes, [index]) for index in along]
        else:
            parts = list(_factor_masks(node, shape, along[0]))
        both = reduce(lambda a, b: node.raw("And", shape, a, b), parts)
        node.builder.memo["mask", shape] = both.but(span=(0, 1))
    return node.builder.memo["mask", shape]


def _is_real(axis: Axis, place: Size) -> Size:
    """1 if this position of the axis holds a real element, else 0."""
    factors = axis.factors or (axis.size,)
    places = zip(factors, digits(place, map(at_bucket, factors)), strict=True)
    return product([at_least(factor - 1, digit) for factor, digit in places if is_padded(factor)])


def _factor_masks(node: Node, shape: Sequence[Axis], index: int) -> Iterable[Tensor]:
    factors = shape[index].factors or (shape[index].size,)
    for factor, digit in zip(factors, digits(position(), map(at_bucket, factors)), strict=True):
        if is_padded(factor):
            places = node.builder.vector(digit, shape, INT32, shown=False)
            count = node.builder.constant([factor], INT32, shown=False)
            yield node.raw("Less", shape, places, count)


def where(node: Node, condition: Tensor, x: Tensor, other: Fill | Tensor) -> Tensor:
    """`x` where `condition` holds, else `other`. Both must broadcast to `x`."""
    if isinstance(other, Special):
        raise Leak("its padding cannot be set")
    if not isinstance(other, Tensor):
        other = node.constant([other] if x.rank else other, x.dtype)
    if x.dtype == BOOL and other.uniform == 0:
        chosen = node.raw("And", x.axes, condition, x)
    elif x.dtype == "float16" and node.builder.target.half_kernels is not None:
        # If onnxruntime widened it, it would also drop the rounding that came before.
        single = cast(node, x, FLOAT32).but(axes=x.axes)  # A cast constant has only its own.
        chosen = where(node, condition, single, cast(node, other, FLOAT32))
        chosen = cast(node, chosen, x.dtype)
    elif x.is_float and x.dtype.name in _SELECTABLE and node.builder.target.keeps_signed_zeros:
        # onnxruntime's Where turns -0.0 into 0.0, but only in its first choice, so `x` goes second.
        # Xor negates the condition, since onnxruntime would fuse a Not and swap them back.
        opposite = node.raw("Xor", condition.axes, condition, node.constant(True, BOOL))
        chosen = node.raw("Where", x.axes, opposite, other, x)
    elif x.dtype.name in _SELECTABLE:
        chosen = node.raw("Where", x.axes, unfused(node, condition, x.dtype), x, other)
        require_few_axes(node, chosen)
    else:
        wide = FLOAT32 if x.is_float else INT32 if x.dtype.itemsize < 4 else INT64
        condition = unfused(node, condition, wide)
        chosen = node.raw("Where", x.axes, condition, cast(node, x, wide), cast(node, other, wide))
        require_few_axes(node, chosen)
        chosen = cast(node, chosen, x.dtype)
    if node.builder.target.rounds_integers and x.dtype == INT64 and other.uniform in _NARROW_ENDS:
        # QNN keeps only the low 32 bits, unless it leaves the node to the CPU. This suits both.
        op, end = _NARROW_ENDS[other.uniform]
        chosen = node.raw(op, x.axes, chosen, where(node, condition, x, end))
    return chosen.but(span=hull(x.span, other.span))


def require_few_axes(node: Node, *tensors: Tensor) -> None:
    """QNN takes most nodes on integers of five axes, and then fails to compile or crashes."""
    is_at_risk = any(x.rank == 5 and x.dtype in (INT32, INT64) for x in tensors)
    if is_at_risk and node.builder.target.rounds_integers:
        raise Leak("the provider would have to compute on integers of five axes")


def unfused(node: Node, condition: Tensor, dtype: DType) -> Tensor:
    """A condition that the provider cannot fuse with a Where, which would round integers."""
    is_at_risk = node.builder.target.fuses_where and dtype in (INT32, INT64)
    if not (is_at_risk and node.made_by(condition, "Less")):
        return condition
    return condition.but(name=node.raw("And", condition.axes, condition, condition).name)


def cast(node: Node, x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else node.op("Cast", x, to=np_dtype_to_tensor_dtype(dtype))


def take(node: Node, x: Tensor, axis: int, source: Size, size: Size) -> Tensor:
    """Re-index an axis: position i of its `size` real ones comes from position `source` of `x`."""
    axis = x.axis(axis)
    inside = at_least(size - 1, position()) if is_padded(size) else 1
    result = gathered(node, x, axis, source * inside, Axis(size))
    return result.with_fill(x.fill, [i for i, a in enumerate(x.axes) if a.filled and i != axis])


def gathered(node: Node, x: Tensor, axis: int, source: Size, new: Axis) -> Tensor:
    """Like `take`, but `source` must be in range for the padding too."""
    if x.dtype == STRING and (inner := at_bucket(product(x.shape[axis + 1 :]))) != 1:
        # Of a row of strings, onnxruntime's Gather copies only the first.
        flat = viewed_as(node, x, [product(x.shape[:axis]), x.shape[axis] * inner])
        row = substitute(source, dict.fromkeys(variables(position()), position() // inner))
        y = gathered(node, flat, 1, row * inner + position() % inner, Axis(new.size * inner))
        return viewed_as(node, y, [*x.axes[:axis], new, *x.axes[axis + 1 :]])
    key = ("take", x.name, axis, source, new)
    if key not in node.builder.memo:
        with node.repairing("re-index", source, new.size, x.shape[axis]):
            if is_measured(source):  # Data that breaks an assumption must not stop the run.
                source = clamp(source, 0, at_bucket(x.shape[axis]) - 1)
            indices = node.builder.vector(source, [new], INT32)
            axes = [*x.axes[:axis], new, *x.axes[axis + 1 :]]
            risky = node.builder.target.misreads and x.rank > 2
            if risky and all(min(typical(at_bucket(n))) > 0 for n in (*x.shape, new.size)):
                # onnxruntime may transpose any axis to the last but one, but not through this view.
                outer, inner = product(x.shape[:axis]), product(x.shape[axis + 1 :])
                rows = viewed_as(
                    node, x, [outer, x.shape[axis], *([1, inner] if inner != 1 else [])]
                )
                rows = node.raw("Gather", rows.resized(1, new.size), rows, indices, axis=1)
                node.builder.memo[key] = viewed_as(node, rows, axes)
            else:
                node.builder.memo[key] = node.raw("Gather", axes, x, indices, axis=axis)
    return node.builder.memo[key].but(span=x.span)


def compact(node: Node, x: Tensor, along: Iterable[int] | None = None) -> Tensor:
    """`x` with the real elements of these merged axes, or of all, moved to the front."""
    if 0 in x.shape:  # There is nothing to move.
        return x.but(axes=tuple(Axis(axis.size) if axis.factors else axis for axis in x.axes))
    for index in range(x.rank) if along is None else along:
        if factors := x.axes[index].factors:
            source = linear(digits(position(), factors), map(at_bucket, factors))
            x = take(node, x, index, source, x.shape[index])
    return x


def viewed_as(node: Node, x: Tensor, shape: Shape) -> Tensor:
    """The same allocation under other axes. The caller knows that the real elements match."""
    sizes = [axis.size if isinstance(axis, Axis) else axis for axis in shape]
    if any(size == 0 for size in sizes):
        raise Leak("it reshapes an empty tensor")
    for size in (at_bucket(each) if is_bounded(each) else each for each in sizes):
        if not surely_at_least(size, 1):  # To Reshape, a bucket size of 0 means "as it is".
            node.require(size, ">=", 1)
    return node.raw("Reshape", shape, x, shape=sizes).but(span=x.span)


def along(node: Node, formula: Scalar, like: Tensor, axis: int, dtype: DType) -> Tensor:
    """`formula` at each position of one axis of `like`, shaped to broadcast to it."""
    axis = like.axis(axis)
    axes = [each.bare if index == axis else Axis(1) for index, each in enumerate(like.axes)]
    return node.builder.vector(formula, axes, dtype)


def widened(node: Node, x: Tensor) -> Tensor:
    """`x` in single precision at least, as onnxruntime's fused kernels compute."""
    return x if x.dtype == FLOAT64 else cast(node, x, FLOAT32)


def digits(index: Size, sizes: Iterable[Size]) -> list[Size]:
    """The position along each axis of a row-major `index`."""
    sizes = list(sizes)
    places = [index // product(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return places[:1] + [place % size for place, size in zip(places[1:], sizes[1:], strict=True)]


def linear(places: Iterable[Size], sizes: Iterable[Size]) -> Size:
    """The row-major index of a position."""
    index: Size = 0
    for place, size in zip(places, sizes, strict=True):
        index = index * size + place
    return index
