import numpy as np

from tests.rules.cases import Case, index_into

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
