"""An output whose size the data decides is never static, so most of these go on to use theirs."""

import numpy as np

from tests.rules.cases import Case
from tests.rules.generated.catalogue import generates


def _total(g, y):
    g.add("ReduceSum", g.add("Add", g.add("Cast", y, to=1), 1.0), keepdims=0)


@generates("NonZero")
def non_zero(g):
    flags = g.tensor(rank=(0, 3), within=(0, 1)) if g.chance() else g.tensor(rank=(1, 3))
    (places,) = g.node(g.choice(flags, flags, flags, g.weights(flags.shape)))
    use = g.choice("scatter", "scatter", "rows", "total", "none")
    if use == "total" or g.opset < 11 or not flags.rank:
        _total(g, places)
    elif use != "none":
        x, places = g.tensor([*flags.shape, *[2] * g.chance()], "f"), g.add("Transpose", places)
        updates = g.add("Neg", g.add("GatherND", x, places))
        if use == "rows":  # As many of these as there are places, if there are enough.
            count = g.add("Slice", g.add("Shape", places), [0], [1])
            rows = g.tensor([g.choice(9, g.dim()), *x.shape[flags.rank :]], "f")
            updates = g.add("Slice", rows, [0], count)
        g.add("ScatterND", x, places, updates)


@generates("Compress")
def compress(g):
    x = g.tensor(rank=(1, 3))
    axis = g.maybe(g.axis(x), 0.8)
    size = g.size() if axis is None or g.chance(0.3) else x.shape[axis]
    (y,) = g.node(x, g.choice(g.tensor, g.weights)([size], np.dtype(bool)), axis=axis)
    if x.dtype.kind in "fi" and g.chance(0.8):
        _total(g, y)


_N = "n = Shape(x)"

CASES = [
    Case("float[n] x", f"{_N}; o = ConstantOfShape<value=int32[1]{{1}}>(n); y = NonZero(o)"),
    Case("float[3,n] x", "Compress<axis=0>(x, bool[3]{1,0,1})"),
]
