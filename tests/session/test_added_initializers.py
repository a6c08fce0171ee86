"""Weights that SessionOptions replace reach the rules, the cache key and a pickle."""

import pickle

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import dynshape
from tests.models import model

X = {"x": np.arange(3, dtype="f")}
FORMS = [
    ("y = Gather(x, w)", np.array([0]), np.array([2])),
    ("p = Constant<value_ints=[0,1]>() y = Pad(x, p, w)", np.array(0, "f"), np.array(9, "f")),
    ("y = Resize(x, , w)", np.array([1], "f"), np.array([2], "f")),
    (
        "z = Unsqueeze(x, a) m = Mul(z, w) y = ReduceSum<keepdims=0>(m, a)",
        *np.eye(2, 600, dtype="f") * [[1], [2]],
    ),
]


def source_of(body, old):
    return model(f"g (float[n] x) => (float[k] y) {{ {body} }}", w=old, a=np.array([1]))


def replacing(new, external=False):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(new)
    if external:
        options.add_external_initializers(["w"], [value])
    else:
        options.add_initializer("w", value)
    return options, value  # The options do not keep the value alive.


@pytest.mark.parametrize("body, old, new", FORMS)
def test_an_added_initializer_is_the_one_that_counts(body, old, new, tmp_path):
    old, new = (each.astype("f") if each.dtype == float else each for each in (old, new))
    source, (options, _value) = source_of(body, old), replacing(new)
    expected = ort.InferenceSession(source, options).run(None, X)
    before = dynshape.InferenceSession(source, cache_dir=tmp_path).run(None, X)
    assert not np.array_equal(before[0], expected[0])
    session = dynshape.InferenceSession(source, options, cache_dir=tmp_path)
    for each in (session, pickle.loads(pickle.dumps(session))):
        np.testing.assert_array_equal(each.run(None, X)[0], expected[0])


@pytest.mark.parametrize("has_file", [True, False])
def test_an_external_initializer_needs_no_file(has_file, tmp_path):
    proto = onnx.load_from_string(
        model("g (float[n] x) => (float[k] y) { y = Mul(x, w) }", w=np.ones(1, "f"))
    )
    onnx.save(
        proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, location="w"
    )
    if not has_file:
        (tmp_path / "w").unlink()
    options, _value = replacing(np.full(1, 5, "f"), external=True)
    (y,) = dynshape.InferenceSession(tmp_path / "m.onnx", options).run(None, X)
    assert y.tolist() == [0, 5, 10]


def test_an_external_initializer_that_the_model_lacks_is_an_error():
    options, _value = replacing(np.ones(1, "f"), external=True)
    with pytest.raises(dynshape.ConfigError, match="external initializers"):
        dynshape.InferenceSession(source_of(*FORMS[0][:2]), options)


def test_a_weight_that_onnxruntime_would_fold_from_its_old_value_is_refused():
    options, _value = replacing(np.full(1, 5, "f"))
    with pytest.raises(dynshape.ConfigError, match="from the old value"):
        dynshape.InferenceSession(source_of("v = Neg(w) y = Mul(x, v)", np.ones(1, "f")), options)
