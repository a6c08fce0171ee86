import numpy as np

from tests.rules.cases import Case, index_into
from tests.rules.families.elementwise import formula
from tests.rules.families.layout import source
from tests.rules.families.shape import length
from tests.rules.generated.catalogue import generates


def _into(g, shape, size, dtype):
    """Indices from either end of an axis, and now and then one too far."""
    beyond = g.chance(0.1)
    within = g.choice(0, -size - beyond), size - 1 + beyond
    return (
        g.weights(shape, dtype, within) if g.chance(0.3) else g.tensor(shape, dtype, within=within)
    )


def _tuples(g, shape, sizes, distinct=False):
    """Places in axes of these sizes. A scatter leaves open which of two updates to one wins."""
    negative = g.chance()

    def draw(rng, shape, at):
        ends = np.maximum([at(size) for size in sizes], 1)
        count, total = int(np.prod(shape[:-1])), int(ends.prod())
        flat = (
            rng.permutation(max(count, total))[:count]
            if distinct
            else rng.integers(total, size=count)
        )
        places = np.stack(np.unravel_index(flat % total, ends), -1)
        places -= ends * rng.integers(0, 1 + negative, places.shape)
        places[flat >= total] = ends  # There are too few places, so the request is refused.
        return places.reshape(shape)

    return g.tensor([*shape, len(sizes)], np.int64, values=draw)


def _grid(g, x, depth):
    """The indices of `x[a:b, c:d]`, as PyTorch exports them."""
    ranges = [(g.choice(0, 0, 1), g.choice(size, size, size - 1, 1)) for size in x.shape[:depth]]
    shape, parts = [end - start for start, end in ranges], []
    for axis, (start, end) in enumerate(ranges):
        places = g.add("Range", g.constant(start), g.constant(end), g.constant(1))
        places = g.add("Reshape", places, [-1, *[1] * (depth - 1 - axis)])
        parts.append(g.add("Unsqueeze", g.add("Expand", places, shape), axes=[-1]))
    return g.add("Concat", *parts, axis=-1).but(shape=(*shape, depth))


@generates("Gather")
def gather(g):
    x, dtype = source(g, (1, 3)), g.dtype_of(1)
    axis = g.axis(x)
    size, kind = x.shape[axis], g.choice("data", "data", "sizes", "range")
    if kind == "range" and g.opset >= 11:
        ends = g.choice((0, size, 1), (size - 1, -1, -1), (formula(g), formula(g), 1))
        indices = g.add("Range", *(g.constant(each, dtype) for each in ends))
    elif kind == "sizes":
        indices = g.constant(g.choice(formula(g), [size - 1, 0], [-1, formula(g)], []), dtype)
    else:
        indices = _into(g, [g.size() for _ in range(g.integer(0, 2))], size, dtype)
    g.node(x, indices, axis=axis)


def _part_of(g, x, axis):
    shape = [g.choice(size, size, size, 1, g.dim()) for size in x.shape]
    shape[axis] = g.size()
    return shape


@generates("GatherElements")
def gather_elements(g):
    x = source(g, (1, 3))
    axis = g.axis(x)
    g.node(x, _into(g, _part_of(g, x, axis), x.shape[axis], g.dtype_of(1)), axis=axis)


@generates("GatherND")
def gather_nd(g):
    x = g.tensor(rank=(1, 4))
    batch = g.integer(0, x.rank - 1) if g.version >= 12 else 0
    depth = g.integer(1, x.rank - batch)
    if not batch and g.chance(0.3):
        indices = _grid(g, x, depth)
    else:
        shape = [*x.shape[:batch], *(g.size() for _ in range(g.integer(0, 4 - batch)))]
        indices = _tuples(g, shape, x.shape[batch : batch + depth])
    g.node(x, indices, batch_dims=batch or None)


def _reduction(g):
    if g.dtype.kind not in "fiu" or g.version < 16:
        return None
    return g.choice(None, "none", "add", "mul", *["max", "min"] * (g.version >= 18))


@generates("Scatter", "ScatterElements")
def scatter_elements(g):
    x = source(g, (1, 3))
    axis, reduction, dtype = g.axis(x), _reduction(g), g.dtype_of(1)
    shape = _part_of(g, x, axis)  # Its kernel goes in order, so the last update to a place wins.
    updates = g.weights(shape, within=(0, 1) if reduction == "mul" else None)
    g.node(x, _into(g, shape, x.shape[axis], dtype), updates, axis=axis, reduction=reduction)


@generates("ScatterND")
def scatter_nd(g):
    x, reduction = g.tensor(rank=(1, 4)), _reduction(g)
    depth = g.integer(1, x.rank)
    if g.chance(0.4):
        indices = _grid(g, x, depth)
    else:
        shape = [g.choice(1, g.size()) for _ in range(g.integer(0, 4))]
        indices = _tuples(g, shape, x.shape[:depth], distinct=reduction in (None, "none", "mul"))
    g.node(x, indices, g.tensor([*indices.shape[:-1], *x.shape[depth:]]), reduction=reduction)


@generates("OneHot")
def one_hot(g):
    kinds = (
        ("i8", "i8", "i8"),
        ("i8", "i8", "f"),
        ("f", "i8", "i8"),
        ("i4", "f", "f"),
        ("f", "f", "f"),
    )
    of_indices, of_depth, of_values = g.choice(*kinds)  # Those that onnxruntime has kernels for.
    indices, depth = g.tensor(dtype=of_indices, rank=(0, 3), within=(-6, 6)), length(g)
    depth = g.constant(g.choice(depth, [depth]), of_depth)
    values = g.choice(g.weights, g.tensor)([2], of_values)
    g.node(indices, depth, values, axis=g.maybe(g.integer(-indices.rank - 1, indices.rank)))


_INTO_N = {"i": index_into("n")}
_POSITIONS = "s = Shape(x); n = Gather(s, 0); r = Range(0, n, 1)"


def _distinct(rng, shape, sizes):
    """Scatters leave open which of two updates to one place wins."""
    return np.resize(rng.permutation(max(sizes["n"], shape[0])), shape[::-1]).T


CASES = [
    Case("int64[n,m] i", "Gather(float[5,2], i)"),
    Case("float[n,2] x, int64[m] i", "Gather(x, i)", values=_INTO_N),
    Case("float[n,2] x, int32[m] i", "Gather(x, i)", values={"i": (-6, 5)}),
    Case("float[n,m] x", "a = Gather(x, -1); b = Gather<axis=1>(x, [0,-2,1])"),
    Case("float[n] x", f"{_POSITIONS}; y = Gather(float[8,2], r)"),
    Case("float[n] x", f"{_POSITIONS}; t = Add(r, n); y = Gather(float[16,2], t)"),
    Case("float[n] x", f"{_POSITIONS}; y = Gather(x, r)"),
    Case("float[n,k] x, int64[m,k] i", "GatherElements(x, i)", values=_INTO_N),
    Case("float[n,3] x, int64[m,2] i", "GatherElements<axis=1>(x, i)", values={"i": (-3, 2)}),
    Case("float[n,n2,2] x, int64[m,2] i", "GatherND(x, i)", values={"i": (-3, 2)}),
    Case("float[k,n,2] x, int64[k,m,1] i", "GatherND<batch_dims=1>(x, i)", values=_INTO_N),
    Case(
        "float[n,2] x, int64[m,2] i, float[m,2] u",
        'ScatterElements<reduction="add">(x, i, u)',
        values=_INTO_N,
    ),
    Case("float[n] x, int64[m] i, float[m] u", "Scatter(x, i, u)", 10, values={"i": _distinct}),
    Case("float[n,2] x, int64[m,1] i, float[m,2] u", "ScatterND(x, i, u)", values={"i": _distinct}),
    Case(
        "float[n,k] x, int64[m,2] i, float[m] u",
        'ScatterND<reduction="mul">(x, i, u)',
        values={"i": (-2, 1)},
    ),
    *(
        Case(
            "float[n,k,2] x, int64[n,1] i, float[n,2] u",
            f"""{_POSITIONS}; rows = Unsqueeze(r, [1]); t = Transpose<perm=[{order}]>(x);
            at = Concat<axis=1>({entries}); y = GatherND(t, at); z = ScatterND(t, at, u)""",
            values={"i": index_into("k")},
        )
        for order, entries in (("0,1,2", "rows, i"), ("1,0,2", "i, rows"))
    ),
    Case("int64[n] i", "OneHot(i, 3, [0.0,1.0])"),
    Case("float[n] x, int64[m] i", "s = Shape(x); y = OneHot<axis=0>(i, s, [2.0,5.0])"),
]
