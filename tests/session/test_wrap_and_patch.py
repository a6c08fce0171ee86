import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession as ImportedEarlier

import dynshape
from dynshape import ConfigError, ShapeError
from tests.models import CPU, centring, check, encoder, floats, model, plain, tokens

STATIC = model(
    "g (float[2, 8] x, float[2, 8] mask) => (float[2, 8] y, float[2, 8] z) "
    "{ y = Mul(x, mask) z = Softmax(x) }"
)
AXES = {"x:1": "seq", "mask:1": "seq", "y:1": "seq"}


def test_wrap_keeps_the_options_of_a_dynamic_session(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(centring())
    for source in (centring(), path):
        session = dynshape.wrap(original := plain(source), dims={"seq": 8})
        check(session, original, {"x": floats(2, 5)})
        assert session.get_session_options().intra_op_num_threads == 1
        assert session.stats().buckets[0].sizes == {"batch": 2, "seq": 8}


def test_wrap_reuses_a_static_session():
    session = dynshape.wrap(plain(STATIC), padding="plain", axes=AXES, pad_values={"x": -np.inf})
    for length in (8, 3, 5):
        x = floats(2, length)
        y, z = session.run(None, {"x": x, "mask": x})
        np.testing.assert_array_equal(y, x * x)
        assert z.shape == (2, 8) and not z[:, length:].any()  # Its axis was not named.
    assert (session.stats().runs, session.stats().compiles) == (3, 0)
    for x, mask, message in [(9, 9, "static session holds 8"), (3, 4, "3 in x but 4 in mask")]:
        with pytest.raises(ShapeError, match=message):
            session.run(None, {"x": floats(2, x), "mask": floats(2, mask)})
    with pytest.raises(ShapeError, match="index: 0 Got: 1 Expected: 2"):
        session.run(None, {"x": floats(1, 3), "mask": floats(1, 3)})


def test_the_environment_can_name_the_axes_of_a_static_session(monkeypatch):
    for name, value in {"SEQ": "1", "SEQ_LEN": "8", "INPUTS": "x,mask:1", "OUTPUTS": "y"}.items():
        monkeypatch.setenv(f"ORT_MIGRAPHX_STATIC_PAD_{name}", value)
    session = dynshape.wrap(plain(STATIC), padding="plain")
    assert session.run(["y"], {"x": floats(2, 3), "mask": floats(2, 3)})[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        (STATIC, {"axes": AXES}, "Pass padding='plain'"),
        (STATIC, {"dims": {1: 8}}, "every input of this model has a fixed shape"),
        (STATIC, {"padding": "plain", "axes": {"x:2": "seq"}}, "inputs and outputs are"),
        (STATIC, {"padding": "plain", "axes": {"x:0": "n", "y:1": "n"}}, "one fixed size"),
        (STATIC, {"padding": "plain", "axes": {"y:1": "n"}}, "no input has an axis named 'n'"),
        (STATIC, {"padding": "plain", "axes": AXES, "dims": {1: 8}}, "leave out dims"),
        (centring(), {"padding": "plain", "axes": {"x:1": "n"}}, "fixed size"),
    ],
    ids=lambda value: "model" if isinstance(value, bytes) else None,
)
def test_wrap_names_a_bad_argument(source, keywords, message):
    with pytest.raises(ConfigError, match=message):
        dynshape.wrap(plain(source), **keywords)


def test_wrap_takes_only_a_session():
    with pytest.raises(ConfigError, match=r"use dynshape\.InferenceSession"):
        dynshape.wrap("model.onnx")


def test_patch_reaches_sessions_however_the_class_was_imported():
    with dynshape.patch(dims={"seq": 8, "sequence_length": 16}) as sessions:
        first, second = ort.InferenceSession(centring()), ImportedEarlier(encoder(), providers=CPU)
    assert sessions == [first, second]
    assert isinstance(first, ort.InferenceSession) and isinstance(first, dynshape.InferenceSession)
    after = plain(centring())
    assert type(after) is ort.InferenceSession
    check(first, after, {"x": floats(1, 3)})
    check(second, plain(encoder()), tokens(1, 3))
    assert [[*s.stats().buckets[0].sizes.values()] for s in sessions] == [[1, 8], [1, 16]]


def test_patch_nests_and_survives_errors():
    with pytest.raises(KeyError), dynshape.patch(dims={1: 8}):
        with dynshape.patch(dims={1: 6}):
            inner = ort.InferenceSession(centring())
        outer = ort.InferenceSession(centring())
        for session, size in [(inner, 6), (outer, 8)]:
            session.run(None, {"x": floats(1, 3)})
            assert session.stats().buckets[0].sizes["seq"] == size
        raise KeyError
    assert type(plain(centring())) is ort.InferenceSession


def test_patch_reports_what_had_no_effect():
    with (
        pytest.raises(ConfigError, match="Their dims are batch, seq"),
        dynshape.patch(dims={"sqe": 8}),
    ):
        ort.InferenceSession(centring())
    with pytest.warns(dynshape.DynshapeWarning, match="No onnxruntime session"), dynshape.patch():
        pass
    with pytest.raises(ConfigError, match="not bucket"), dynshape.patch(bucket=8):
        pass
