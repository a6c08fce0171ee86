"""The session behaves as onnxruntime's does."""

import pickle
import threading

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import dynshape
from tests.models import assert_same, centring, check, encoder, floats, model, plain, shares, tokens


def described(arguments):
    return [(each.name, each.type, each.shape) for each in arguments]


def test_the_public_names():
    public = {name for name in dir(dynshape) if not name.startswith("_")}
    assert all(getattr(dynshape, name).__name__ == name for name in public)
    assert (
        public
        == set(dynshape.__all__)
        == {
            *("InferenceSession", "wrap", "patch", "analyze", "verify", "tune", "export"),
            *("Stats", "Stream", "BucketStats", "Explanation", "Verification", "Tuning"),
            *("DynshapeError", "ConfigError", "ShapeError", "UnsafePaddingError", "ProviderError"),
            *("DynshapeWarning", "install", "uninstall", "build", "Bundle"),
        }
    )


def test_it_describes_the_users_model():
    ours, theirs = dynshape.InferenceSession(encoder(), dims={1: 16}), plain(encoder())
    assert described(ours.get_inputs()) == described(theirs.get_inputs())
    assert described(ours.get_outputs()) == described(theirs.get_outputs())
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_provider_options() == theirs.get_provider_options()
    for field in ("graph_name", "producer_name", "version", "custom_metadata_map"):
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)


def test_some_outputs_in_any_order():
    session, feeds = dynshape.InferenceSession(centring()), {"x": floats(3, 5)}
    for names in (["mean"], ("mean", "y"), ["y", "y"], []):
        expected = dict(zip(["y", "mean"], plain(centring()).run(None, feeds), strict=True))
        assert_same(session.run(names, feeds), [expected[name] for name in names or expected])


def test_run_options_reach_the_bucket():
    session, options = dynshape.InferenceSession(centring()), ort.RunOptions()
    options.terminate = True
    with pytest.raises(Exception, match="terminate"):
        session.run(None, {"x": floats(1, 3)}, options)
    check(session, plain(centring()), {"x": floats(1, 3)})


def test_run_async_reports_results_and_errors():
    session = dynshape.InferenceSession(shares(), dims={"seq": 4})
    calls, done = {}, threading.Semaphore(0)

    def callback(results, label, error):
        calls[label] = results, error
        done.release()

    session.run_async(None, {"x": floats(1, 3)}, callback, "fits")
    session.run_async(None, {"x": floats(1, 5)}, callback, "too long")
    assert done.acquire(timeout=60) and done.acquire(timeout=60)
    assert_same(calls["fits"][0], plain(shares()).run(None, {"x": floats(1, 3)}))
    assert calls["fits"][1] == "" and "seq is 5" in calls["too long"][1]


def test_ort_values_and_lists():
    session, x = dynshape.InferenceSession(centring()), floats(2, 3)
    expected, value = plain(centring()).run(None, {"x": x}), ort.OrtValue.ortvalue_from_numpy(x)
    assert_same([v.numpy() for v in session.run_with_ort_values(None, {"x": value})], expected)
    assert_same(session.run(None, {"x": value}), expected)
    assert_same(session.run(None, {"x": x.tolist()}), expected)


def test_an_initializer_can_be_overridden():
    source = model(
        "g (float[n] x, float[1] scale) => (float y) "
        "{ a = Mul(x, scale) y = ReduceMin<keepdims = 0>(a) }",
        scale=np.float32([2]),
    )
    session, oracle = dynshape.InferenceSession(source), plain(source)
    assert described(session.get_overridable_initializers()) == [("scale", "tensor(float)", [1])]
    assert [each.name for each in session.get_inputs()] == ["x"]
    for extra in ({}, {"scale": np.float32([7])}, {}, {"scale": np.float32([9])}):
        check(session, oracle, {"x": np.float32([1, 2, 3]), **extra})
    assert session.stats().compiles == 2


def test_an_input_with_no_declared_shape_is_padded_at_each_rank():
    source = model("g (float[] x) => (float[] y) { y = Softmax(x) }")
    session, oracle = dynshape.InferenceSession(source, dims={0: 8, 1: "auto"}), plain(source)
    for shape in [(3,), (5,), (3, 7), (5, 6)]:
        check(session, oracle, {"x": floats(*shape)})
    assert [bucket.sizes for bucket in session.stats().buckets] == [
        {"x:0": 8},
        {"x:0": 8, "x:1": 8},
    ]


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_values_that_are_not_tensors():
    source = model(
        """g (float[n, 2] x, seq(float[?]) more) => (seq(map(int64, float)) y, seq(float[?]) same) {
            p = Softmax(x)
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(p)
            same = Identity(more)
        }"""
    )
    feeds = {"x": floats(3, 2), "more": [floats(2), floats(5)]}
    session = dynshape.InferenceSession(source)
    (maps, same), (expected, _) = session.run(None, feeds), plain(source).run(None, feeds)
    assert maps == expected
    assert_same(same, feeds["more"])
    assert described(session.get_outputs())[1][1] == "seq(tensor(float))"


DTYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
    "O",
]


@pytest.mark.parametrize("dtype", [*map(np.dtype, DTYPES)], ids=str)
def test_every_dtype(dtype):
    kind = helper.tensor_dtype_to_string(helper.np_dtype_to_tensor_dtype(dtype))[12:].lower()
    source = model(f"g ({kind}[n] x) => ({kind}[m] y) {{ y = Concat<axis = 0>(x, x) }}")
    session, oracle = dynshape.InferenceSession(source, dims={"n": 8}), plain(source)
    for length in (8, 0, 1, 5):
        x = np.arange(1, length + 1)
        check(session, oracle, {"x": (x.astype(str) if dtype.kind == "O" else x).astype(dtype)})
    assert session.stats().compiles == 1


def test_unicode_arrays_are_strings():
    source = model("g (string[n] x) => (string[n] y) { y = Identity(x) }")
    check(dynshape.InferenceSession(source), plain(source), {"x": np.array(["a", "ünï", ""])})


def test_awkward_arrays_go_in_and_plain_ones_come_out():
    session, oracle = dynshape.InferenceSession(centring()), plain(centring())
    frozen = floats(4, 8)
    frozen.flags.writeable = False
    for x in (frozen, frozen[::2, ::-3], floats(5, 3).T, np.broadcast_to(floats(5), (2, 5))):
        before = x.copy()
        for result in check(session, oracle, {"x": x}):
            assert result.flags.c_contiguous and result.flags.writeable
            result[...] = 0
        np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0, 0), (1, 1)])
def test_sizes_zero_and_one(shape):
    source = model(
        "g (float[a, b] x) => (float[a, 1] y) <int64[1] i = {1}> { y = ReduceSum(x, i) }"
    )
    check(dynshape.InferenceSession(source), plain(source), {"x": floats(*shape)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": None}, r"Required inputs \(\['input_ids'\]\) are missing"),
        ({"extra": np.zeros(1)}, "Invalid input name: extra"),
        (
            {"input_ids": np.ones(3, np.int64)},
            "Invalid rank for input: input_ids Got: 1 Expected: 2",
        ),
        (
            {"input_ids": np.ones((2, 3), np.int32)},
            r"Actual: \(tensor\(int32\)\).*astype\('int64'\)",
        ),
        ({"input_ids": [[1, 2], [3]]}, "input_ids is not an array"),
        (
            {"input_ids": np.ones((2, 4), np.int64)},
            "sequence_length is 4 in input_ids but 3 in atten",
        ),
    ],
)
def test_a_bad_request_is_named_and_harms_nothing(change, message):
    session = dynshape.InferenceSession(encoder())
    feeds = {name: x for name, x in (tokens(2, 3) | change).items() if x is not None}
    with pytest.raises(dynshape.ShapeError, match=message) as raised:
        session.run(None, feeds)
    assert isinstance(raised.value, InvalidArgument)
    check(session, plain(encoder()), tokens(2, 3))


def test_bad_values_and_output_names_fail_as_in_onnxruntime():
    session = dynshape.InferenceSession(encoder())
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        session.run(None, tokens(1, 3) | {"input_ids": np.array([[1, 100, 2]])})
    with pytest.raises(dynshape.ShapeError, match="Invalid output name:logits"):
        session.run(["logits"], tokens(1, 3))
    check(session, plain(encoder()), tokens(1, 3))


@pytest.mark.parametrize("method", ["set_providers", "end_profiling"])
def test_what_cannot_work_says_so(method):
    with pytest.raises(dynshape.ConfigError, match=f"does not offer {method}"):
        getattr(dynshape.InferenceSession(centring()), method)()


def test_a_closed_session_refuses_requests_and_keeps_its_stats():
    with dynshape.InferenceSession(centring(), dims={"seq": 8}) as session:
        session.run(None, {"x": floats(1, 2)})
    with pytest.raises(dynshape.ConfigError, match="closed"):
        session.run(None, {"x": floats(1, 2)})
    stats = session.stats()
    assert (stats.runs, stats.compiles, stats.padding_waste) == (1, 1, 4.0)
    assert [(b.sizes, b.runs, b.loaded) for b in stats.buckets] == [
        ({"batch": 1, "seq": 8}, 1, False)
    ]


def test_a_pickled_session_keeps_the_environment_that_it_was_made_in(monkeypatch):
    monkeypatch.setenv("DYNSHAPE_DIMS", "seq=6")
    stored = pickle.dumps(dynshape.InferenceSession(centring()))
    monkeypatch.setenv("DYNSHAPE_DIMS", "seq=9")
    session = pickle.loads(stored)
    check(session, plain(centring()), {"x": floats(1, 2)})
    assert session.stats().buckets[0].sizes["seq"] == 6
