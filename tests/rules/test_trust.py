"""Attention presumes that its padding is finite. A request that belies this is still answered."""

import numpy as np
import pytest

from dynshape._compile.ir.registry import Trait, all_rules
from tests.rules.cases import Case
from tests.rules.harness import Padded, check_session, plain, session_for


def attention(ending, kind="float"):
    """The padded scores are (0 + shift) * q, and the real ones are (x + shift) * q."""
    inputs = f"{kind}[1,1,1,n] x, {kind}[1] shift, {kind}[1] q"
    return Case(inputs, f"k = Add(x, shift); s = Mul(k, q); p = Softmax(s); {ending}", opset=20)


ENDINGS = [
    "y = Neg(p)",
    "c = Greater(p, shift); y = Where(c, p, q)",
    "c = IsNaN(p); y = Where(c, shift, p)",
    "c = Less(p, shift); y = Cast<to=1>(c)",
    "y = ArgMax<axis=3>(p)",
]


@pytest.mark.parametrize("ending", ENDINGS)
def test_half_precision_overflows_in_the_padding_alone(ending):
    model = attention(ending, "float16").model
    feeds = {"x": [[[[-300.25, -300]]]], "shift": [300], "q": [300]}
    feeds = {name: np.array(values, np.float16) for name, values in feeds.items()}
    program = Padded(model, poisoned=False).stage.program
    assert program.trusting == (ending == ENDINGS[0])
    check_session(session_for(model, dims={"n": 4}), feeds, plain(model)(feeds))


@pytest.mark.parametrize("ending", ["y = Neg(o)", "c = IsNaN(o); y = Cast<to=1>(c)"])
def test_infinity_in_a_request_reaches_the_padding(ending):
    """The padded values are 0 * inf, which is NaN. The real ones are inf, and so is the result."""
    nodes = f"p = Softmax(s); v = Mul(x, scale); o = MatMul(p, v); {ending}"
    model = Case("float[2,n] s, float[n,1] x, float[1] scale", nodes).model
    session = session_for(model, dims={"n": 4})
    assert Padded(model, poisoned=False).stage.program.trusting
    for scale in (np.inf, 2):
        feeds = {
            "s": np.ones((2, 3), "f"),
            "x": np.ones((3, 1), "f"),
            "scale": np.full(1, scale, "f"),
        }
        check_session(session, feeds, plain(model)(feeds))


def test_a_mask_may_hold_infinity():
    layer = "s{0} = Add(x, mask); p{0} = Softmax(s{0}); o{0} = MatMul(p{0}, {1})"
    nodes = f"{layer.format(1, 'v')}; {layer.format(2, 'o1')}; y = Max(o2, 0.0)"
    case = Case("float[2,n,n2] x, float[1,1,n2] mask, float[2,n2,3] v", nodes)
    assert Padded(case.model, poisoned=False).stage.screened == ("x", "v")


def test_a_zero_factor_does_not_make_a_constant():
    model = Case("float[n] x, float f", "z = Mul(f, 0.0); y = Pad(x, [0,2], z)").model
    feeds = {"x": np.ones(2, "f"), "f": np.array(np.inf, "f")}
    check_session(session_for(model, dims={"n": 4}), feeds, plain(model)(feeds))


_COMPUTING = {
    **{
        op: f"{op}(x)" for op in ("Neg", "Sqrt", "Exp", "Erf", "Tanh", "Sigmoid", "Gelu", "Softmax")
    },
    "LogSoftmax": "LogSoftmax(x)",
    **{op: f"{op}(x, 2.0)" for op in ("Add", "Sub", "Mul", "Div", "Pow")},
    **{
        op: f"{op}(x, [-1])"
        for op in ("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare")
    },
    **{op: f"com.microsoft.{op}(x)" for op in ("FastGelu", "QuickGelu")},
    **{op: f"{op}(x, float[37])" for op in ("LayerNormalization", "RMSNormalization", "MatMul")},
    "BiasGelu": "com.microsoft.BiasGelu(x, float[37])",
    "Attention": "Attention<q_num_heads=1, kv_num_heads=1>(x, x, x)",
}


KEEPING_NAN = {rule.op for rule in all_rules() if Trait.KEEPS_NAN in rule.traits}


@pytest.mark.parametrize("op", sorted(_COMPUTING.keys() & KEEPING_NAN))
def test_onnxruntime_keeps_nan_in_every_vector_lane(op):
    x = np.ones((37, 1, 37), "f")
    x[range(37), 0, range(37)] = np.nan
    y = plain(Case("float[37,1,37] x", _COMPUTING[op], opset=23).model)({"x": x})["y"]
    assert np.isnan(y.reshape(37, -1)).any(axis=1).all()
