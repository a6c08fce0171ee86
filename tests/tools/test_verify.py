import numpy as np
import pytest

import dynshape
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
