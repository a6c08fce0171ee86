import numpy as np
from onnx import helper

from tests.rules.cases import Case
from tests.rules.families.elementwise import formula
from tests.rules.generated.catalogue import generates
from tests.rules.generated.draft import Value

_COUNTER, _TRUTH = Value("", np.dtype(np.int64), ()), Value("", np.dtype(bool), ())


def _changed(g, x):
    """A tensor of the same shape, which may depend on every position of `x`."""
    kind = g.choice("Neg", "ReduceMax", "ReduceSum", "Concat")
    if kind == "Neg" or not x.rank:
        return g.add("Neg", x)
    if kind == "Concat":  # Rotated by one.
        axis = [g.integer(0, x.rank - 1)]
        ends = ([1], [99]), ([0], [1])
        parts = [g.add("Slice", x, starts=a, ends=b, axes=axis) for a, b in ends]
        return g.add("Concat", *parts, axis=axis[0])
    return g.add("Sub", x, g.add(kind, x, axes=[g.integer(0, x.rank - 1)]))


def _above(g, size, number):
    return g.add("Greater", g.constant(size, "f"), g.constant(number, "f")).but(dtype=_TRUTH.dtype)


@generates("If")
def branch(g):
    x = g.tensor(dtype="f", rank=(0, 3))
    on_data = g.tensor(g.choice([], [1]), bool)
    condition = g.choice(on_data, _above(g, formula(g), 2), g.constant(g.chance(), bool))

    def side():
        y = _changed(g, x)
        return [g.add("ReduceMax", y) if g.chance(0.1) else y, g.constant(formula(g))]

    g.node(condition, then_branch=g.graph(side), else_branch=g.graph(side), outputs=2)


@generates("Scan")
def scan(g):
    state, steps, count = g.tensor(dtype="f", rank=(0, 2)), g.size(), g.integer(1, 2)
    axes = [g.integer(0, state.rank) for _ in range(count + 1)]
    rows = [g.tensor([*state.shape[:i], steps, *state.shape[i:]], "f") for i in axes[1:]]
    axes = [axis - (state.rank + 1) * (g.version >= 11 and g.chance(0.3)) for axis in axes]

    def body(old, *given):
        new = g.add("Max", _changed(g, given[0]), old, *given[1:])
        return [new, _changed(g, new)]

    g.node(
        state,
        *rows,
        body=g.graph(body, *[state] * (count + 1)),
        num_scan_inputs=count,
        scan_input_axes=axes[1:],
        scan_input_directions=g.maybe([g.integer(0, 1) for _ in rows]),
        scan_output_axes=g.maybe(axes[:1]),
        scan_output_directions=g.maybe([g.integer(0, 1)]),
        outputs=2,
    )


@generates("Loop")
def loop(g):
    """It counts, or runs while a counter is below a size, or while the data says so."""
    x = g.tensor([g.size(), *(g.size() for _ in range(g.integer(0, 1)))], "f")
    stop = (
        g.choice("never", "never", "counter", "step", "data", "data") if g.opset >= 9 else "never"
    )
    limit, rise, collects = g.choice(x.shape[0], formula(g)), g.integer(1, 2), g.chance()
    trips = g.choice(x.shape[0], 3, formula(g), *[None, 2**63 - 1] * (stop in ("counter", "step")))
    work = g.choice("same", "same", "grow", *["row", "prefix", "window"] * (g.opset >= 11))

    def body(step, going, counter, old):
        counter, new = g.add("Add", counter, rise), _changed(g, old)
        if work == "grow":
            new = g.add("Concat", new, x, axis=0)
        elif work == "row":
            new = g.add("Max", new, g.add("Gather", x, step))
        elif work == "prefix":
            first = g.add("Slice", x, [0], g.add("Add", step, [1]), [0])
            new = g.add("Max", new, g.add("ReduceSum", first, axes=[0]))
        elif work == "window":  # At the counter, in a table that may be too short for it.
            table, end = g.weights([g.choice(9, 4, 40)], "f"), g.add("Add", counter, [1])
            new = g.add("Max", new, g.add("Slice", table, g.add("Add", counter, [0]), end, [0]))
        if stop == "data":
            going = g.add("Less", g.add("ReduceMax", new, keepdims=0), 1.5)
            going = g.add("And", going, g.add("Less", step, 2)) if g.chance(0.3) else going
        elif stop != "never":
            going = g.add("Less", counter if stop == "counter" else step, g.constant(limit))
        return [going, counter, new, *[g.add("ReduceMin", new)] * collects]

    state = x.but(shape=(g.dim(), *x.shape[1:]))
    graph = g.graph(body, _COUNTER, _TRUTH, _COUNTER, state)
    starts = g.choice(g.constant(True, bool), _above(g, limit, 0), *[None] * (stop == "never"))
    trips = None if trips is None else g.constant(trips)
    g.node(trips, starts, g.integer(0, 1), x, body=graph, outputs=2 + collects)


@generates("Loop")
def collecting_loop(g):
    """A list that gains an item in each step."""
    g.require(g.version >= 13)
    x = g.tensor(dtype="f", rank=(2, 3))

    def body(step, going, items):
        row = g.add("Gather", x, step).but(shape=x.shape[1:])
        return [going, g.add("SequenceInsert", items, _changed(g, row), outputs=["_"])]

    graph = g.graph(body, _COUNTER, _TRUTH, x)
    graph.input[2].type.CopyFrom(
        helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, None))
    )
    trips, empty = g.constant(g.choice(x.shape[0], 2)), g.add("SequenceEmpty", outputs=["_"])
    (items,) = g.node(trips, g.constant(True, bool), empty, body=graph, outputs=["_"])
    g.add("ConcatFromSequence", items, axis=g.choice(0, -1), new_axis=g.integer(0, 1))


def branches(then, otherwise):
    return f"""y = If(c) <then_branch = a () => (t) {{ t = {then} }},
                          else_branch = b () => (e) {{ e = {otherwise} }}>"""


CASES = [
    Case("float[n,m] x, bool c", branches("Softmax(x)", "CumSum<reverse=1>(x, 0)")),
    Case(
        "float[n,m] x",
        "s = ReduceMax<keepdims=0>(x); r = Neg(s); c = Less(r, s);"
        + branches("Softmax(x)", "Concat<axis=1>(x, x)"),
        static=False,
    ),
    Case("float[n,m] x", "c = Less(1, 0);" + branches("Identity(x)", "Concat<axis=1>(x, x)")),
    Case(
        "float[n,m] x",
        "s = Shape<start=1>(x); c = Greater(s, 3);" + branches("Softmax(x)", "Identity(x)"),
    ),
    Case(
        "float[n,m] x",
        "s = Shape<start=1>(x); c = Equal(s, 1);" + branches("Squeeze(x, [1])", "Identity(x)"),
    ),
    Case(
        "float[b] start, float[b,s] x, float[s,b] z",
        """last, y, sums = Scan(start, x, z) <
            num_scan_inputs=2, scan_input_axes=[-1,0], scan_input_directions=[0,1],
            scan_output_axes=[1,0], scan_output_directions=[1,0],
            body = step (float[?] old, float[?] p, float[?] q) => (new, each, sum) {
                mixed = Mul(old, p); added = Add(mixed, q); new = Softmax(added);
                each = Identity(new); sum = ReduceSum<keepdims=0>(added)
            }>""",
        empty=False,
    ),
    # One step past the real end would read out of range.
    Case(
        "float[s,2] x",
        """count, y = Scan(0, x) <num_scan_inputs=1,
            body = step (int64 i, float[2] row) => (int64 next, float[2] each) {
                next = Add(i, 1); same = Gather(x, i); each = Mul(same, row)
            }>""",
    ),
    Case(
        "float[b] start, float[3,b] x",
        """last = Scan(start, x) <num_scan_inputs=1,
            body = step (float[?] old, float[?] row) => (new) {
                added = Add(old, row); new = Softmax(added)
            }>""",
    ),
    Case(
        "float[s,b] x, float[b] start",
        """shape = Shape(x); n = Gather(shape, 0);
        last, y = Loop(n, bool{1}, start) <
            body = step (int64 i, bool go, float[?] old) => (more, new, each) {
                more = Identity(go); row = Gather(x, i); each = Add(old, row); new = Softmax(each)
            }>""",
    ),
    Case(
        "float[b,s] x",
        """y = Loop("", bool{1}, x) <body = step (int64 i, bool go, float[?,?] old) => (more, new) {
            new = Mul(old, 0.5); sum = ReduceL1<keepdims=0>(new); more = Greater(sum, 0.5)
        }>""",
    ),
    Case(
        "float[s] x",
        """y = Loop(2, "", x) <body = step (int64 i, bool go, float[?] old) => (more, new) {
            more = Identity(go); new = Concat<axis=0>(old, x)
        }>""",
    ),
    # TensorFlow's loops compare their counter with the length as floats.
    Case(
        "float[s] x",
        """n = Size(x); length = Cast<to=1>(n);
        y, end, seen = Loop("", bool{1}, 0.0, 0) <
            body = step (int64 i, bool go, float old, int64 at) => (more, new, next, v) {
                v = Gather(x, at); new = Add(old, v); next = Add(at, 1);
                now = Cast<to=1>(next); more = Less(now, length)
            }>""",
    ),
    # The count of steps must not presume that a number is natural, which it is only in late steps.
    *(
        Case(
            "float[s] x",
            f"""y, end = Loop(20, "", x, 0) <
                body = step (int64 i, bool go, float[?] old, int64 at) => (more, new, next) {{
                    new = Add(old, 1.0); {counting}; more = Less(next, 12)
                }}>""",
        )
        for counting in (
            "a = Sub(i, 3); third = Equal(a, -1); rise = Where(third, 5, 1); next = Add(at, rise)",
            "a = Sub(i, 1); r = Mod<fmod=1>(a, 2); m = Mod(a, 2); first = Sub(m, r);"
            "leap = Mul(first, 20); next = Add(i, leap)",
        )
    ),
]
