"""Ways to extend a random graph. They may be careless, since onnxruntime vets each node."""

import onnx

from dynshape._ir.registry import all_rules
from tests.rules.fuzz.draft import Misfit

MOVES = []

_EXACT = {"Add", "Sub", "Mul", "Neg", "Abs", "Max", "Min", "Relu", "Identity", "Sum"}
_GENTLE = _EXACT | {"Tanh", "Erf", "Sigmoid", "Softsign", "Gelu", "LeakyRelu", "Elu", "Mean"}
_FAR = 2**63 - 1


def move(weight):
    return lambda function: MOVES.extend([function] * weight) or function


def _enrolled(family, inputs):
    """The operators of a family that take this many inputs and need no attribute."""
    names = {rule.op for rule in all_rules() if rule.family == family and not rule.domain}
    schemas = [onnx.defs.get_schema(name) for name in sorted(names)]
    return [
        schema.name
        for schema in schemas
        if schema.min_input <= inputs <= schema.max_input
        and not any(each.required for each in schema.attributes.values())
        and "seed" not in schema.attributes
    ]


_UNARY, _BINARY = _enrolled("elementwise", 1), _enrolled("elementwise", 2)
_REDUCTIONS = [op for op in _enrolled("reduce", 1) if op.startswith("Reduce")]


def length(g, x=None, axis=None):
    """The size of an axis, as a vector of one element, and perhaps arithmetic on it."""
    x = x or g.pick(rank=range(1, 6))
    size = g.add("Gather", g.add("Shape", x), [g.randrange(x.rank) if axis is None else axis])
    while axis is None and g.maybe(0.45):
        op = g.choice(["Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max"])
        other = (
            length(g) if g.maybe(0.2) and op not in ("Div", "Mod") else [g.choice([1, 2, 3, -2])]
        )
        size = g.add(op, *([other, size] if op == "Sub" and g.maybe() else [size, other]))
    return size


def vector(g, parts):
    if all(isinstance(part, int) for part in parts):
        return list(parts)
    return g.add("Concat", *([p] if isinstance(p, int) else p for p in parts), axis=0)


def scalar(g, size):
    return size if isinstance(size, int) else g.with_axes("Squeeze", size, [0], 13)


def some(g, *choices, chance=0.25):
    return length(g) if g.maybe(chance) else g.choice(choices)


@move(5)
def unary(g):
    op = g.choice(_UNARY if g.maybe(0.7) else sorted(_GENTLE & {*_UNARY}))
    g.add(op, g.pick(smooth=op not in _GENTLE), rough=op not in _EXACT)


@move(7)
def binary(g):
    op = g.choice(_BINARY if g.maybe() else ["Add", "Add", "Mul", "Sub"])
    x = g.pick(smooth=op not in _GENTLE)
    pair = g.sample([x, g.partner(x, smooth=op not in _GENTLE)], 2)
    if op in ("Div", "Mod") and x.dtype.kind != "f":  # Older versions crash on a zero.
        pair = [x, g.input(x.shape[-1:], x.dtype, (1, 3))]
    g.add(op, *pair, rough=op not in _EXACT, fmod=g.randint(0, 1) if op == "Mod" else None)


@move(2)
def where(g):
    x = g.pick(smooth=True)
    condition = g.add(g.choice(["Less", "Greater", "Equal"]), x, g.partner(x, smooth=True))
    g.add("Where", condition, *g.sample([x, g.partner(x)], 2))


@move(1)
def clip(g):
    x = g.pick("fi")
    g.add("Clip", x, *(g.choice([None, f"{x.type}{{{g.randint(-2, 2)}}}"]) for _ in range(2)))


@move(3)
def cast(g):
    x = g.pick(smooth=True)
    if x.dtype.kind == "f":  # A value out of range has no defined result.
        x = g.add("Where", g.add("Less", g.add("Abs", x), f"{x.type}{{99}}"), x, f"{x.type}{{1}}")
    g.add("Cast", x, to=g.choice([1, 1, 1, 3, 6, 7, 9, 10, 11]))


@move(2)
def size_as_a_value(g):
    x, size = g.pick("fi"), length(g)
    size = g.add("Cast", size, to=onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
    if x.dtype.kind == "f" and g.maybe():
        size = g.add(g.choice(["Floor", "Ceil", "Neg"]), g.add("Mul", size, f"{x.type}{{0.7}}"))
    g.add(g.choice(["Add", "Mul", "Max"]), x, size)


@move(5)
def reduce(g):
    op = g.choice(_REDUCTIONS)
    x = g.pick(smooth=op in ("ReduceLogSum", "ReduceProd"))
    if op == "ReduceProd" and x.sample.size > 32:  # It would overflow in one order and not another.
        raise Misfit
    axes, since = g.axes(x) if g.maybe(0.85) else None, 13 if op == "ReduceSum" else 18
    rough = op not in ("ReduceMax", "ReduceMin")
    g.with_axes(op, x, axes, since, keepdims=g.randint(0, 1), rough=rough)


@move(2)
def rank_along(g):
    x = g.pick(smooth=True)
    if g.maybe():
        last = g.choice([None, 1])
        g.add(g.choice(["ArgMax", "ArgMin"]), x, axis=g.axis(x), select_last_index=last)
    else:
        count = vector(g, [some(g, 1, 2, 3)])
        g.add("TopK", x, count, axis=g.axis(x), largest=g.choice([None, 0]), outputs=2)


@move(1)
def cumulative(g):
    x, flags = g.pick("fi"), {"exclusive": g.randint(0, 1), "reverse": g.randint(0, 1)}
    g.add(g.choice(["CumSum", "CumSum", "CumProd"]), x, g.axis(x), rough=True, **flags)


@move(3)
def softmax(g):
    op = g.choice(["Softmax", "Softmax", "Softmax", "LogSoftmax", "Hardmax"])
    x = g.pick("f", smooth=op == "Hardmax")
    g.add(op, x, axis=g.axis(x), rough=True)


@move(2)
def attention(g):
    x = g.pick("f", range(2, 5))
    scores = g.add(
        "MatMul", x, g.add("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    )
    scores = g.add("Add", scores, g.partner(scores)) if g.maybe() else scores
    p = g.add("Softmax", scores, axis=x.rank - 1, rough=True)
    p = g.add("Where", g.add("IsNaN", p), f"{x.type}{{0}}", p) if g.maybe(0.3) else p
    g.add("MatMul", p, g.partner(x, x.shape))


@move(3)
def contract(g):
    x, width = g.pick("fi", range(1, 5)), g.choice([2, 3, *g.sizes.values()])
    if x.rank == 2 and g.maybe():
        a, b = g.randint(0, 1), g.randint(0, 1)
        other = g.partner(x, [x.shape[1 - a], width][:: -1 if b else 1])
        bias = g.partner(x, g.choice([[width], [x.shape[a], 1], [x.shape[a], width], []]))
        g.add("Gemm", x, other, bias, transA=a, transB=b, rough=True)
    else:
        batch = x.shape[g.randint(0, x.rank) : -2]
        shape = [*batch, x.shape[-1], width] if g.maybe(0.85) else x.shape[-1:]
        g.add("MatMul", x, g.partner(x, shape), rough=True)


@move(1)
def einsum(g):
    x = g.pick("f", range(1, 5))
    own = dict(zip(g.sample("abcAB", x.rank), x.shape, strict=True))
    other = g.sample([*own], g.randint(1, x.rank))
    kept = g.sample([*own], g.randint(0, x.rank))
    equation = f"{''.join(own)},{''.join(other)}" + f"->{''.join(kept)}" * g.maybe(0.7)
    y = g.partner(x, [own[label] if g.maybe(0.9) else 1 for label in other])
    g.add("Einsum", x, y, equation=equation, rough=True)


@move(3)
def transpose(g):
    x = g.pick(rank=range(2, 6))
    g.add("Transpose", x, perm=g.sample(range(x.rank), x.rank))


@move(7)
def reshape(g):
    x, kind = g.pick(rank=range(1, 6)), g.randrange(4)
    if kind == 0:
        g.add("Flatten", x, axis=g.randint(0, x.rank))
    elif kind == 1:
        like = g.pick(where=lambda y: y.sample.size == x.sample.size and y.shape != x.shape)
        g.add("Reshape", x, g.add("Shape", like))
    else:
        parts = [
            g.choice([0, 1, 2, 3, None]) if kind == 2 else None for _ in range(g.randint(0, x.rank))
        ]
        axes = g.sample(range(x.rank), x.rank) if g.maybe() else range(x.rank)
        parts = [length(g, x, a) if p is None else p for p, a in zip(parts, axes, strict=False)]
        parts.insert(g.randint(0, len(parts)), -1)
        g.add("Reshape", x, vector(g, parts))


@move(2)
def squeeze(g):
    x = g.pick()
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    if g.maybe(0.7 if ones else 0.1):
        g.with_axes("Squeeze", x, ones[: g.randint(0, 2)], 13)
    else:
        g.with_axes("Unsqueeze", x, [g.randint(0, x.rank)], 13)


@move(3)
def concat(g):
    x = g.pick()
    axis, parts = g.axis(x), [x]
    for _ in range(g.randint(1, 2)):
        shape = list(x.shape)
        shape[axis] = g.choice([0, 1, 2, shape[axis], *g.sizes.values()])
        parts.append(g.partner(x, shape))
    g.add("Concat", *g.sample(parts, len(parts)), axis=axis)


@move(5)
def slice_of(g):
    x = g.pick(rank=range(1, 6))
    axes = g.axes(x)[:2]
    starts = [some(g, 0, 0, 1, 2, -1, -3, 6, -9, -_FAR, _FAR, chance=0.15) for _ in axes]
    ends = [some(g, _FAR, _FAR, -1, -2, 0, 1, 3, 6, 50, -9, -_FAR, chance=0.2) for _ in axes]
    steps = [g.choice([1, 1, 1, 1, 2, 3, -1, -1, -2, _FAR]) for _ in axes]
    y = g.add("Slice", x, vector(g, starts), vector(g, ends), axes, steps)
    if not y.sample.size and g.maybe(0.9):
        raise Misfit


@move(1)
def split(g):
    x, count = g.pick(), g.randint(2, 3)
    axis = g.axis(x)
    if g.maybe():
        g.add("Split", x, axis=axis, num_outputs=count if g.opset > 17 else None, outputs=count)
    else:
        parts = g.sample([2, g.add("Sub", length(g, x, axis), [2])], 2)
        g.add("Split", x, vector(g, parts), axis=axis, outputs=2)


@move(3)
def repeat(g):
    x = g.pick(rank=range(1, 4))
    if g.maybe(0.4):
        g.add("Tile", x, vector(g, [some(g, 1, 1, 2, 3, chance=0.15) for _ in x.shape]))
    else:
        shape = [1] * g.randint(0, 1) + list(x.shape)
        g.add("Expand", x, vector(g, [some(g, 1, 2, chance=0.6) if n == 1 else 1 for n in shape]))


@move(3)
def pad(g):
    x, mode = g.pick(rank=range(1, 5)), g.choice(["constant"] * 3 + ["edge", "reflect", "wrap"])
    widths = [some(g, 0, 0, 0, 0, 1, 2, 3, -1, -2, chance=0.07) for _ in range(2 * x.rank)]
    fill = g.choice([None, f"{x.type}{{1}}", g.partner(x, [])]) if mode == "constant" else None
    g.add("Pad", x, vector(g, widths), fill, mode=mode)


@move(3)
def from_sizes(g):
    kind = g.randrange(4)
    if kind == 0:
        shape = vector(g, [some(g, 1, 2, chance=0.7) for _ in range(g.randint(1, 3))])
        g.add("Add", g.add("ConstantOfShape", shape), g.choice([0.0, 1.0]))
    elif kind == 1:
        x = g.pick(rank=range(2, 5))
        g.add("Trilu", x, scalar(g, some(g, 0, 1, -1)), upper=g.randint(0, 1))
    elif kind == 2:
        g.add("EyeLike", g.pick(rank=[2]), k=g.randint(-1, 1))
    else:
        positions(g)


def positions(g):
    """An index vector, as exporters build them."""
    start, limit = scalar(g, some(g, 0, 0, 0, 1, -2)), scalar(g, some(g, 1, 3, chance=0.8))
    y = g.add("Range", start, limit, g.choice([1, 1, 1, 2, -1]))
    while g.maybe(0.4):
        y = g.with_axes("Unsqueeze", y, [1], 13) if g.maybe(0.3) else y
        op = g.choice(["Add", "Add", "Sub", "Mul", "Min", "Max", "Div", "Mod"])
        plain = op in ("Div", "Mod") or g.maybe(0.4)
        y = g.add(op, y, g.choice([1, 2, 3]) if plain else g.choice([length, positions])(g))
    return y


def indices(g, shape, size):
    reach = g.choice([1, 2, size]) if size else 1
    return g.input(shape, "int64", (-reach * g.maybe(), reach - 1))


@move(5)
def gather(g):
    x, kind = g.pick(rank=range(1, 5)), g.randrange(6)
    axis, width = g.axis(x), g.choice([1, 2, *g.sizes.values()])
    if kind < 2:
        g.add("Gather", x, positions(g), axis=axis)
    elif kind == 2:
        g.add("Gather", x, g.choice([0, -1, 2, [1, -2], length(g)]), axis=axis)
    elif kind == 3:
        g.add("Gather", x, indices(g, [width], x.shape[axis]), axis=axis)
    elif kind == 4:
        shape = [g.choice([size, size, 1]) for size in x.shape]
        shape[axis] = width
        g.add("GatherElements", x, indices(g, shape, x.shape[axis]), axis=axis)
    else:
        batch = g.randrange(x.rank)
        shape = [*x.shape[:batch], width, g.randint(1, x.rank - batch)]
        g.add("GatherND", x, indices(g, shape, min(x.shape)), batch_dims=batch or None)


@move(2)
def scatter(g):
    x, width = g.pick(rank=range(1, 4)), g.choice([1, 2, *g.sizes.values()])
    axis, reduction = g.axis(x), g.choice([None, "add", "max", "min"])
    if g.maybe():
        shape = list(x.shape)
        shape[axis] = width
        inputs = indices(g, shape, x.shape[axis]), g.partner(x, shape)
        g.add("ScatterElements", x, *inputs, axis=axis, reduction=reduction, rough=True)
    else:
        depth = g.randint(1, x.rank)
        inputs = indices(g, [width, depth], min(x.shape)), g.partner(x, [width, *x.shape[depth:]])
        g.add("ScatterND", x, *inputs, reduction=reduction, rough=True)


@move(1)
def one_hot(g):
    x = g.pick("i", range(3))
    g.add("OneHot", x, scalar(g, some(g, 2, 3, chance=0.6)), [0.5, 2.0], axis=g.randint(-1, x.rank))
