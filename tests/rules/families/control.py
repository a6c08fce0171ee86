from tests.rules.cases import Case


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
]
