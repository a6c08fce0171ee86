"""The bounds that prove that a model cannot overflow."""

import math

import numpy as np
import pytest

from dynshape._compile.ir.facts import FINITE
from dynshape._compile.passes.magnitudes import Magnitudes
from tests.rules.cases import Case
from tests.rules.families import FAMILIES
from tests.rules.harness import Padded, plain

MOST = 1e6
SPELT_OUT = "s = Pow(x, 2.0); m = ReduceMean(s, [-1]); e = Add(m, 1e-6); r = Sqrt(e)"
NORMS = [
    "LayerNormalization(x, float[4]{9,9,9,9}, float[4]{9,9,9,9})",
    "RMSNormalization<axis=2>(x, float[4]{9,9,9,9})",
    "InstanceNormalization(x, float[2]{9,9}, float[2]{9,9})",
    f"{SPELT_OUT}; y = Div(x, r)",
    f"{SPELT_OUT}; i = Reciprocal(r); y = Mul(i, x)",
    f"{SPELT_OUT}; i = Div(1.0, r); y = Mul(x, i)",
]
OTHERS = [
    "Sum(x, x, x)",
    "Mul(x, x)",
    "Pow(x, 3.0)",
    "Div(x, 1e-3)",
    "LeakyRelu<alpha=50.0>(x)",
    "Pad(x, [0,0,1,0,0,0,1,0], 1e9)",
    "t = Transpose<perm=[0,1,3,2]>(x); y = MatMul(x, t)",
    "t = Transpose<perm=[0,1,3,2]>(x); y = MatMul(t, x)",
    "f = Flatten<axis=3>(x); y = Gemm<alpha=1e3>(f, float[4,1]{2,2,2,2}, float[1]{5})",
    "Conv(x, float[1,2,1,2]{3,3,3,3}, float[1]{1e7})",
    "ReduceSum(x, [2])",
    "CumSum(x, 2)",
    'Resize<mode="cubic">(x, , [1.0,1.0,2.0,2.0])',
    "Attention(x, x, x)",
    "i = Cast<to=7>(x); y = Cast<to=1>(i)",
    f"{SPELT_OUT}; t = Mul(x, 1e6); y = Div(t, r)",
    f"{SPELT_OUT}; i = Div(1e6, r); y = Mul(x, i)",
]


def bound_of(nodes, most):
    model = Case("float[1,2,n,4] x", nodes, 23, outputs="y").model
    program = Padded(model, poisoned=False).stage.program
    return model, Magnitudes(program.steps, lambda name: most).of(program.facts["y"])


@pytest.mark.parametrize("nodes", [*NORMS, *OTHERS])
def test_no_result_passes_its_bound(nodes):
    model, bound = bound_of(nodes, MOST)
    run, shape = plain(model), (1, 2, 9, 4)
    spike, signs = np.zeros(shape), np.random.default_rng(0).choice([-1, 1], shape)
    spike[..., 0, 0] = 1
    for x in (np.ones(shape), -np.ones(shape), signs, spike):
        assert (
            np.abs(run({"x": (MOST * x).astype("f")})["y"]).max() <= bound * (1 + 1e-6) < math.inf
        )


@pytest.mark.parametrize("nodes", NORMS)
def test_a_norm_bounds_any_input(nodes):
    assert bound_of(nodes, math.inf)[1] < 1e7


def test_a_model_may_be_deeper_than_the_stack():
    chain = "; ".join(f"t{i + 1} = Add(t{i}, x)" for i in range(1100))
    assert bound_of(f"t0 = Neg(x); {chain}; y = Neg(t1100)", 1)[1] < 1e4


# In these, a float may decide a size, the end of a loop, or a place that crashes older kernels.
STEERED = ("GridSample", "Loop", "Range", "Resize", "Roi", "Upsample")
CASES = [
    case
    for family in FAMILIES
    for case in getattr(family, "CASES", [])
    if case.static and "float[" in case.inputs and not any(op in case.nodes for op in STEERED)
]
EXTREMES = [[1e15], [-1e15], [0], [1e15, -1e15], [1e-30, 0, -1e-30], [1e15, 0, 1e-40, 9, -100]]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_rule_bounds_its_results_for_extreme_inputs(case):
    """A result with a span is also finite, unless some step is known to risk an overflow."""
    padded, run, rng = Padded(case.model, False), plain(case.model), np.random.default_rng(0)
    program, sizes = padded.stage.program, padded.all_sizes(case.buckets(padded.analysis.free))
    magnitudes = Magnitudes(program.steps, lambda name: 1e15)
    is_safe = not any(s.bodies or magnitudes.may_overflow(s.claims) for s in program.steps)
    for values in EXTREMES:
        feeds = case.feeds(sizes, rng)
        for x in (x for x in feeds.values() if x.dtype == "float32"):
            x[...] = rng.choice(values, x.shape)
        for name, y in (run(feeds) or {}).items():
            if getattr(y, "dtype", None) in ("float32", "float64", "int32", "int64"):
                fact, numbers = program.facts[name], y[np.isfinite(y)].astype("d")
                low, high = fact.span or FINITE
                assert ((low <= numbers) & (numbers <= high)).all(), values
                assert (np.abs(numbers) <= magnitudes.of(fact) * 1.001).all(), values
                assert numbers.size == y.size or not (fact.span and is_safe), values
