import numpy as np
import onnxruntime as ort
import pytest

import dynshape
from dynshape._model import load_model
from dynshape._tools.oracle import Oracle, tolerance_on_cpu
from tests.models import centring, decoder, detector, encoder, floats, model
from tests.runtime.kit import QNN, need

pytestmark = pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")


@pytest.mark.parametrize("make", [centring, encoder, decoder, detector])
def test_exact_padding_verifies(make):
    verification = dynshape.verify(make(), samples=8)
    assert (verification.ok, verification.checked, verification.random) == (True, 8, False)
    assert verification.largest_error < 1e-4


def test_a_mismatch_names_the_first_node_that_differs():
    source = model(
        "g (float[n] x) => (float[n] y) { [a] a = Exp(x) [b] b = Softmax(a) [c] y = Neg(b) }"
    )
    verification = dynshape.verify(source, dims={"n": 8}, padding="plain")
    assert not verification
    assert (verification.mismatch.output, verification.mismatch.node) == ("y", "b")
    assert "The first node that differs is the Softmax 'b'" in str(verification)


def test_a_random_output_does_not_excuse_another():
    source = model(
        "g (float[n] x) => (float[n] r, float[n] y) { r = RandomNormalLike(x) [b] y = Softmax(x) }"
    )
    verification = dynshape.verify(source, dims={"n": 8}, padding="plain")
    assert (verification.mismatch.output, verification.mismatch.node) == ("y", "b")


def test_a_providers_own_precision_is_not_blamed_on_padding():
    verification = dynshape.verify(
        centring(), None, [need(QNN)], dims={0: 2, 1: 8}, tolerance=1e-7, samples=3
    )
    assert verification.ok and verification.largest_error > 1e-5
    assert str(verification).startswith(f"The padding is OK, but {QNN} itself differs from the CPU")


def test_a_wrong_integer_is_a_mismatch_whatever_the_tolerance():
    source = model("g (float[n] x) => (int64[1] y) { y = Shape(x) }")
    assert not dynshape.verify(source, dims={"n": 8}, padding="plain", tolerance=100)


def test_the_users_inputs_are_cut_to_smaller_sizes(tmp_path):
    np.savez(path := tmp_path / "in.npz", x=floats(1, 8))
    assert dynshape.verify(centring(), inputs=path).checked > 4
    mismatch = dynshape.verify(centring(), dims={1: 8}, padding="plain", inputs=path).mismatch
    assert mismatch.sizes["seq"] < 8  # The request itself fills its bucket.


def test_a_model_that_rejects_everything_is_not_called_verified():
    source = model(
        "g (int64[n] x) => (float[n] y) <int64 far = {99}> { i = Add(x, far) y = Gather(w, i) }",
        w=(4,),
    )
    with pytest.raises(dynshape.ShapeError, match="rejects every request"):
        dynshape.verify(source, inputs={"x": np.zeros(3, np.int64)})


MEAN = "g (float[n] x) => (float[1] y) { y = ReduceMean(x) }"
BRANCHES = """
    y = If(c) <then_branch = a () => (float[1,1] p) { p = ReduceMean(x) },
               else_branch = b () => (float[1,1] q) { q = ReduceSum(x) }> }"""
# Each is wrong under plain padding, but only for some of the requests that one might make up.
HIDDEN_FAULTS = {
    "multiples of 32": """g (float[1,n] x) => (float[1,1] y) <int64[2] s = {-1, 32}>
        { r = Reshape(x, s) y = ReduceMean(r) }""",
    "masked to zero": """g (float[1,n] x, int64[1] lens) => (float[1,1] y, int64[1] f)
        <int64 hop = {160}, int64 i = {0}, float z = {0}>
        { m = ReduceMean(x) f = Div(lens, hop) keep = Greater(f, i) y = Where(keep, m, z) }""",
    "masked to a floor, by a length with no such name": """
        g (float[b,n] x, int32[b] t) => (float[b] y) <int32 i = {400}, float z = {-23}>
        { m = ReduceMean<axes=[1], keepdims=0>(x) keep = Greater(t, i) y = Where(keep, m, z) }""",
    "a branch on a value": """g (float[1,n] x, int64 sr) => (float[1,1] y) <int64 k = {16000}>
        { c = Equal(sr, k)"""
    + BRANCHES,
    "a branch on a size": """g (float[1,n] x) => (float[1,1] y) <int64 k = {300}>
        { n = Size(x) c = Greater(n, k)"""
    + BRANCHES,
    "a branch on the data": """g (float[1,n] x) => (float[1,1] y) <float k = {-10}>
        { n = ReduceSum<keepdims=0>(x) c = Less(n, k)"""
    + BRANCHES,
    "a choice on a value": """g (float[1,n] x, int64 sr) => (float[1,1] y) <int64 k = {16000}>
        { c = Equal(sr, k) p = ReduceMean(x) q = ReduceSum(x) y = Where(c, p, q) }""",
    "under noise": """g (float[n] x) => (float[n] y)
        { r = RandomNormalLike(x) m = ReduceMean(x) y = Add(m, r) }""",
}


@pytest.mark.parametrize("text", HIDDEN_FAULTS.values(), ids=HIDDEN_FAULTS)
def test_a_fault_that_few_requests_show_is_found(text):
    assert dynshape.verify(model(text), padding="plain").mismatch
    assert dynshape.verify(model(text), samples=4).ok


@pytest.mark.parametrize(
    ("text", "keywords", "reason"),
    [
        (MEAN, {"dims": {"n": "exact"}}, "Nothing was padded"),
        (MEAN, {"dims": {"n": [1, 2, 3]}}, "Nothing was padded"),
        (MEAN, {"inputs": {"x": floats(2)}}, "Nothing was padded"),
        (MEAN, {"inputs": {"x": np.zeros(9, "f")}}, "output 'y'"),
        (MEAN.replace("[n]", "[4]"), {}, "Nothing was padded"),
        (
            "g (float[n] x) => (float[n] y, float[n] z) <float far = {100}> "
            "{ y = Neg(x) d = Sub(x, far) z = Relu(d) }",
            {},
            "output 'z'",
        ),
        (
            "g (float[n] x) => (float[n] y) { p = Sigmoid(x) y = Bernoulli(p) }",
            {},
            "is random",
        ),
        (
            "g (float[1,n] x) => (float[1,1] y) <float k = {1e9}> "
            "{ n = ReduceMax<keepdims=0>(x) c = Greater(n, k) [choice]" + BRANCHES,
            {"dims": {"n": 8}},
            "condition of 'choice' True",
        ),
        (
            "g (int64[n] x) => (float[n] y) <int64 far = {99}, float[2] w = {1, 2}> "
            "{ i = Add(x, far) y = Gather(w, i) }",
            {},
            "rejects every request",
        ),
    ],
)
def test_with_no_evidence_it_is_inconclusive(text, keywords, reason):
    verification = dynshape.verify(model(text), samples=4, **keywords)
    assert not verification.ok and not verification.mismatch
    assert reason in verification.inconclusive and "inconclusive" in str(verification)


def test_lengths_are_cut_with_the_data():
    source = model(
        """g (float[1,n] x, int64[1] x_lens) => (float[1,1] y) <int64[1] one = {1}> {
            last = Sub(x_lens, one) y = Gather<axis=1>(x, last) }"""
    )
    verification = dynshape.verify(source, inputs={"x": floats(1, 16), "x_lens": [16]})
    assert verification.ok and not verification.rejected
    assert not dynshape.verify(source).rejected


def test_the_reference_has_the_callers_weights():
    source = model("g (float[n, 2] x) => (float[n, 2] y) { y = Mul(x, w) }", w=(2,))
    options, weights = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(floats(2))
    options.add_initializer("w", weights)
    assert dynshape.verify(source, options, samples=2).largest_error == 0


def test_a_real_request_verifies_a_model_that_declares_no_rank():
    source = model("g (float[] x) => (float[] y) { y = Softmax(x) }")
    assert dynshape.verify(source, inputs={"x": floats(3, 5)}).ok
    assert dynshape.verify(source, inputs={"x": floats(3, 5)}, padding="plain").mismatch


def test_padding_along_a_dim_that_the_data_decides_is_evidence():
    source = model(
        "g (float[5] x) => (float[m] y) <int64[1] last = {1}> { u = Unique(x) "
        "c = Unsqueeze(u, last) h = MatMul(c, w) e = Softmax<axis=0>(h) "
        "y = ReduceSum<keepdims=0>(e, last) }",
        w=(1, 4),
    )
    assert dynshape.verify(source, inputs={"x": floats(5)}).ok


# The optimiser moves both factors into the MatMul. Left apart, the first one loses digits.
SCALED = """g (float[3,n] x) => (float[3,3] y) <float tiny = {1e-42}, float huge = {1e37},
    float back = {1e5}> {
    e = Exp(x) t = Transpose(e) small = Mul(e, tiny) large = Mul(t, huge)
    [product] p = MatMul(small, large) a = Abs(p) y = Mul(a, back) }"""


def test_what_onnxruntime_differs_from_itself_is_allowed(monkeypatch):
    keywords = {"dims": {"n": 8}, "samples": 4, "tolerance": 1e-6}
    verification = dynshape.verify(model(SCALED), **keywords)
    assert verification.ok and verification.largest_error > 1e-4
    assert dynshape.verify(model(SCALED), padding="plain", **keywords).mismatch.node == "product"
    monkeypatch.setattr(Oracle, "noise", lambda *arguments: dict.fromkeys(arguments[-1], 0.0))
    assert dynshape.verify(model(SCALED), **keywords).mismatch


@pytest.fixture
def rounding_otherwise(monkeypatch):
    """Which bits padding changes depends on the processor, so here the inputs' last bit does."""

    def nudged(session, names, feeds):
        return run(session, names, {"x": np.nextafter(feeds["x"], np.float32(9))})

    run = dynshape.InferenceSession.run
    monkeypatch.setattr(dynshape.InferenceSession, "run", nudged)


def test_rounding_that_the_model_amplifies_is_no_mismatch(rounding_otherwise):
    source = model(
        """g (float[n, 300] x) => (float[n, 16] y, float[1, 16] z) <float gain = {100}> {
            h = MatMul(x, w) a = Mul(h, gain) y = Sin(a) z = ReduceMean<axes = [0]>(y) }""",
        w=(300, 16),
    )
    verification = dynshape.verify(source, dims={"n": 8}, samples=4)
    assert verification.ok and verification.largest_error > 1e-4
    assert "but the model amplifies rounding" in str(verification)
    assert dynshape.verify(source, dims={"n": 8}, padding="plain").mismatch.output == "z"


def test_a_request_over_the_buckets_follows_overflow():
    keywords = {"dims": {"n": 4}, "inputs": {"x": floats(7)}}
    with pytest.raises(dynshape.ShapeError, match="overflow='grow'"):
        dynshape.verify(model(MEAN), overflow="error", **keywords)
    assert dynshape.verify(model(MEAN), **keywords).ok
    assert dynshape.verify(model(MEAN), overflow="grow", **keywords).ok


def test_a_model_that_runs_in_turn_is_not_said_to_be_checked_in_shared_runs():
    source = model("g (float[n] x) => (uint8[n] y) { y, s, z = DynamicQuantizeLinear(x) }")
    verification = dynshape.verify(source, merge=True, samples=2)
    assert verification.merged == 0 and "No two shared a run" in str(verification)


def test_an_output_that_is_all_noise_is_not_passed_on_the_word_of_another(rounding_otherwise):
    source = model(
        """g (float[n, 300] x) => (float[n, 16] y, float[n, 300] z) <float gain = {1e7}> {
            h = MatMul(x, w) a = Mul(h, gain) y = Sin(a) z = Relu(x) }""",
        w=(300, 16),
    )
    verification = dynshape.verify(source, samples=4)
    assert verification.checked == 4  # Larger requests would tell no more.
    assert not verification.mismatch and "'y' differs, but" in verification.inconclusive


@pytest.mark.parametrize(
    ("nodes", "tolerance"),
    [
        ("h = Cast<to=10>(x)  p = MatMul(h, w)  y = Cast<to=1>(p)", 4e-3),
        ("s = Cast<to=1>(w)  y = MatMul(x, s)", None),
    ],
)
def test_a_float32_output_has_the_tolerance_of_the_type_that_computed_it(nodes, tolerance):
    source = model(f"g (float[n,2] x) => (y) {{ {nodes} }}", w=np.eye(2, dtype=np.float16))
    assert tolerance_on_cpu(load_model(source)) == tolerance
