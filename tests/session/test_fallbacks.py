"""What happens where padding cannot be repaired, or is asked not to be."""

import numpy as np
import onnx
import pytest

import dynshape
from dynshape import DynshapeWarning, UnsafePaddingError
from tests.models import centring, check, detector, encoder, floats, model, plain, tokens

UNIQUE = model(
    "g (float[n] x, float[m] y) => (float[k] u, float[m] v) { [odd] u = Unique(x) v = Softmax(y) }"
)

# Each frame is repeated as often as the data says, and a convolution follows.
STRETCH = model(
    """g (float[1, 2, n] x) => (float[1, 2, frames] y)
    <int64 zero = {0}, int64 one = {1}, float half = {0.5}, int64 last = {2}> {
        a = Conv<pads = [1, 1]>(x, w)
        high = Greater(a, half)
        counts = Cast<to = 7>(high)
        total = ReduceSum<keepdims = 0>(counts)
        [stretch] places = Range(zero, total, one)
        shape = Shape(x)
        length = Gather(shape, last)
        wrapped = Mod(places, length)
        frames = Gather<axis = 2>(a, wrapped)
        b = Conv<pads = [1, 1]>(frames, w, bias)
        y = Conv<pads = [1, 1]>(b, w)
    }""",
    w=(2, 2, 3),
    bias=(2,),
)


def test_only_the_dims_that_reach_a_leak_are_left_unpadded():
    with pytest.warns(
        DynshapeWarning, match="Padding n would change .* Unique node 'odd'"
    ) as warned:
        session = dynshape.InferenceSession(UNIQUE, dims={"n": 8, "m": 8})
        for n, m in [(3, 2), (3, 7), (5, 4)]:
            check(session, plain(UNIQUE), {"x": floats(n), "y": floats(m)})
    assert len(warned) == 1
    assert [b.sizes for b in session.stats().buckets] == [{"n": 3, "m": 8}, {"n": 5, "m": 8}]
    assert dynshape.analyze(UNIQUE).verdicts == {"n": "unpadded", "m": "repaired"}


@pytest.mark.parametrize("source", [UNIQUE, detector(), STRETCH], ids=["unpadded", "split", "data"])
def test_strict_refuses_to_fall_back(source):
    with pytest.raises(UnsafePaddingError, match=r"node '(odd|nms|stretch)'"):
        dynshape.InferenceSession(source, padding="strict")


def test_strict_accepts_a_dim_that_is_left_exact():
    session = dynshape.InferenceSession(UNIQUE, padding="strict", dims={"n": "exact"})
    check(session, plain(UNIQUE), {"x": floats(3), "y": floats(3)})


def test_a_request_that_a_repair_does_not_cover_is_compiled_at_its_own_size():
    source = model(
        "g (float[n] x) => (float[1] y) <int64[1] from = {4}, int64[1] to = {99}> "
        "{ rest = Slice(x, from, to) y = ReduceSum(rest) }"
    )
    feeds = {"x": floats(3)}  # The slice is empty.
    with pytest.warns(DynshapeWarning, match="compiled at their own size"):
        check(dynshape.InferenceSession(source), plain(source), feeds)
    with pytest.raises(UnsafePaddingError, match="cannot be padded exactly"):
        dynshape.InferenceSession(source, padding="strict").run(None, feeds)


def test_a_node_that_is_wrong_in_any_static_graph_is_never_compiled():
    source = model(
        "g (float[1, 1, n] x) => (float[1, 1, m] y) "
        '{ [pool] y = MaxPool<kernel_shape = [2], dilations = [2], auto_pad = "SAME_UPPER">(x) }'
    )
    feeds = {"x": floats(1, 1, 7)}
    with pytest.warns(DynshapeWarning, match="'pool'"):
        check(session := dynshape.InferenceSession(source), plain(source), feeds)
    assert session.stats().compiles == 0
    with pytest.raises(UnsafePaddingError, match="wrong shape for the MaxPool node 'pool'"):
        dynshape.InferenceSession(source, padding="strict", dims={"n": "exact"}).run(None, feeds)


def test_a_newer_opset_is_never_assumed_safe():
    source = model(
        "g (float[n] x) => (float[n] y) { y = Relu(x) }", onnx.defs.onnx_opset_version() + 1
    )
    assert dynshape.analyze(source).verdicts == {"n": "unpadded"}


def test_plain_padding_uses_the_pad_values_and_warns_of_the_leak():
    with pytest.warns(DynshapeWarning, match="ReduceMean node 'average'"):
        session = dynshape.InferenceSession(
            centring(), dims={1: 4}, padding="plain", pad_values={"x": 8}
        )
    for row, mean in [([1, 1, 1, 1], 1), ([2, 2], 5)]:
        y, result = session.run(None, {"x": np.float32([row])})
        assert y.shape == (1, len(row)) and result == mean


@pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")
def test_plain_padding_is_quiet_where_it_is_safe():
    session = dynshape.InferenceSession(encoder(), dims={0: 4, 1: "exact"}, padding="plain")
    check(session, plain(encoder()), tokens(3, 5))


def test_a_detector_compiles_its_backbone_once_for_each_bucket(tmp_path):
    keywords = {"dims": {"height": [16, 32], "width": 32}, "cache_dir": tmp_path / "cache"}
    with pytest.warns(DynshapeWarning, match="NonMaxSuppression node 'nms'.*is split"):
        session = dynshape.InferenceSession(detector(), dump_dir=tmp_path / "dumps", **keywords)
        restarted = dynshape.InferenceSession(detector(), **keywords)
    for height, width in np.random.default_rng(0).integers(1, 33, (30, 2)):
        check(session, plain(detector()), {"image": floats(1, 3, height, width)})
    assert session.stats().compiles == len(list(tmp_path.glob("dumps/*/*.onnx"))) == 2
    restarted.warmup()
    assert (restarted.stats().compiles, restarted.stats().cache_hits) == (0, 2)
    explanation = dynshape.analyze(detector())
    assert explanation.verdicts == {"height": "split", "width": "split"}
    assert [stage.static for stage in explanation.stages] == [True, False]


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_size_that_the_data_decides_gets_buckets_of_its_own():
    session = dynshape.InferenceSession(STRETCH, dims={"n": 16, "places:0": [8, 32]})
    for seed, length in enumerate([*range(1, 17)] * 2):
        x = floats(1, 2, length, seed=seed)
        try:
            expected = plain(STRETCH).run(None, {"x": x})
        except Exception:  # No frame at all, which a convolution rejects.
            with pytest.raises(Exception, match="Conv"):
                session.run(None, {"x": x})
        else:
            np.testing.assert_allclose(session.run(None, {"x": x})[0], expected[0], atol=1e-4)
    sizes = sorted((b.stage, *b.sizes.values()) for b in session.stats().buckets)
    assert sizes == [(0, 16), (2, 16, 8), (2, 16, 32)]


def test_a_nan_in_a_request_does_not_spread_through_the_padding():
    source = model(
        """g (float[1, 1, n, 2] x) => (float[1, 1, n, 2] y) {
            k = Transpose<perm = [0, 1, 3, 2]>(x)
            s = MatMul(x, k)
            p = Softmax(s)
            y = MatMul(p, x)
        }"""
    )
    session, x = dynshape.InferenceSession(source, dims={"n": 8}), floats(1, 1, 3, 2)
    check(session, plain(source), {"x": x})
    x[0, 0, 1, 0] = -np.inf
    with pytest.warns(DynshapeWarning, match="NaN"):
        check(session, plain(source), {"x": x})
