from tests.padding.families.kit import Case

CASES = {
    "If on data": Case(
        """(float[b,s] x, bool c) => (y) {
            y = If(c) <then_branch = a () => (t) { t = Softmax(x) },
                       else_branch = b () => (e) { m = ReduceMean(x) e = Sub(x, m) }>
        }"""
    ),
    "If on a size": Case(
        """(float[b,s] x) => (y) <int64[1] three = {3}> {
            n = Shape<start=1>(x)
            c = Greater(n, three)
            y = If(c) <then_branch = a () => (t) { t = Softmax(x) },
                       else_branch = b () => (e) { e = Identity(x) }>
        }"""
    ),
    "If on a constant": Case(
        """(float[b,s] x) => (y) <bool c = {0}> {
            y = If(c) <then_branch = a () => (t) { t = Identity(x) },
                       else_branch = b () => (e) { e = Concat<axis=1>(x, x) }>
        }"""
    ),
    "If that squeezes": Case(
        """(float[b,s] x) => (y) <int64[1] one = {1}> {
            n = Shape<start=1>(x)
            c = Equal(n, one)
            y = If(c) <then_branch = a () => (t) { t = Squeeze(x, one) },
                       else_branch = b () => (e) { e = Identity(x) }>
        }""",
        static=False,
    ),
    "If that squeezes, never taken": Case(
        """(float[b,s] x) => (y) <int64[1] one = {1}> {
            n = Shape<start=1>(x)
            c = Equal(n, one)
            y = If(c) <then_branch = a () => (t) { t = Squeeze(x, one) },
                       else_branch = b () => (e) { e = Identity(x) }>
        }""",
        least=2,
    ),
    "If with two shapes": Case(
        """(float[b,s] x, bool c) => (y) {
            y = If(c) <then_branch = a () => (t) { t = Softmax(x) },
                       else_branch = b () => (e) { e = Concat<axis=1>(x, x) }>
        }""",
        static=False,
    ),
    "Scan in both directions": Case(
        """(float[b] start, float[b,s] x, float[s,b] z) => (last, y, sums) {
            last, y, sums = Scan(start, x, z) <
                num_scan_inputs=2, scan_input_axes=[-1,0], scan_input_directions=[0,1],
                scan_output_axes=[1,0], scan_output_directions=[1,0],
                body = step (float[?] old, float[?] p, float[?] q) => (new, each, sum) {
                    mixed = Mul(old, p)
                    added = Add(mixed, q)
                    new = Softmax(added)
                    each = Identity(new)
                    sum = ReduceSum<keepdims=0>(added)
                }>
        }"""
    ),
    "Scan whose next step would fail": Case(
        """(float[s,2] x) => (count, y) <int64 zero = {0}, int64 one = {1}> {
            count, y = Scan(zero, x) <num_scan_inputs=1,
                body = step (int64 i, float[2] row) => (int64 next, float[2] each) {
                    next = Add(i, one)
                    same = Gather(x, i)
                    each = Mul(same, row)
                }>
        }"""
    ),
    "Scan of a fixed length": Case(
        """(float[b] start, float[3,b] x) => (last) {
            last = Scan(start, x) <num_scan_inputs=1,
                body = step (float[?] old, float[?] row) => (new) {
                    added = Add(old, row)
                    new = Softmax(added)
                }>
        }"""
    ),
    "Loop over a length": Case(
        """(float[s,b] x, float[b] start) => (last, y) <int64 zero = {0}, bool yes = {1}> {
            shape = Shape(x)
            n = Gather(shape, zero)
            last, y = Loop(n, yes, start) <
                body = step (int64 i, bool go, float[?] old) => (more, new, each) {
                    more = Identity(go)
                    row = Gather(x, i)
                    added = Add(old, row)
                    new = Softmax(added)
                    each = Identity(added)
                }>
        }"""
    ),
    "Loop until a sum is small": Case(
        """(float[b,s] x) => (y) <bool yes = {1}, float half = {0.5}> {
            y = Loop("", yes, x) <body = step (int64 i, bool go, float[?,?] old) => (more, new) {
                new = Mul(old, half)
                sum = ReduceL1<keepdims=0>(new)
                more = Greater(sum, half)
            }>
        }"""
    ),
    "Loop that grows": Case(
        """(float[s] x) => (y) <int64 two = {2}> {
            y = Loop(two, "", x) <body = step (int64 i, bool go, float[?] old) => (more, new) {
                more = Identity(go)
                new = Concat<axis=0>(old, x)
            }>
        }""",
        static=False,
    ),
}
