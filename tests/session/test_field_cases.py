"""Failures that people have reported from padding by hand and from static compilation."""

import numpy as np
import pytest

import dynshape
from tests.models import assert_same, check, decoder, encoder, floats, model, plain, tokens

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")

TWO_CONVOLUTIONS = model(
    """g (float[1, 3, height, width] image) => (float[1, 16, h, w] map) {
        a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, w1, b1)
        b = Relu(a)
        map = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(b, w2)
    }""",
    w1=(4, 3, 3, 3),
    b1=(4,),
    w2=(16, 4, 3, 3),
)


def test_many_image_sizes_take_no_more_compiles_than_buckets():
    session = dynshape.InferenceSession(TWO_CONVOLUTIONS, dims={2: [32, 64], 3: [32, 64]})
    oracle = plain(TWO_CONVOLUTIONS)
    for height, width in np.random.default_rng(0).integers(1, 65, (200, 2)):
        check(session, oracle, {"image": floats(1, 3, height, width)})
    assert session.stats().compiles == 4


def test_more_rows_than_the_largest_batch():
    session = dynshape.InferenceSession(encoder(), dims={0: [8, 32], 1: 16})
    session.warmup()
    feeds = tokens(70, 11)
    feeds["attention_mask"][::3, 6:] = 0
    check(session, plain(encoder()), feeds)
    assert session.stats().compiles == 2


def test_a_short_request_after_a_long_one():
    session, oracle = dynshape.InferenceSession(encoder(), dims={0: 2, 1: 16}), plain(encoder())
    first = check(session, oracle, tokens(2, 16))
    check(session, oracle, tokens(1, 3))
    check(session, oracle, tokens(2, 16) | {"input_ids": np.ones((2, 16), np.int64)})
    assert_same(first, oracle.run(None, tokens(2, 16)))


def step(past, new):
    mask = np.ones((1, past + new), np.int64)
    cache = {"past0": floats(1, past, 8), "past1": floats(1, past, 8, seed=1)}
    return tokens(1, new) | {"attention_mask": mask} | cache


def test_a_mask_whose_declared_length_is_false():
    session = dynshape.InferenceSession(decoder(), dims={"past": 16, "seq": 4})
    for past, new in [(8, 4), (0, 4), (0, 1), (16, 2)]:
        assert check(session, plain(decoder()), step(past, new))[1].shape == (1, past + new, 8)
    assert session.stats().compiles == 1
    assert dynshape.analyze(decoder()).follows == {"past + 1": "past + seq"}
    with pytest.raises(dynshape.ShapeError, match="rejects this request"):
        session.run(None, step(8, 4) | {"attention_mask": np.ones((1, 9), np.int64)})


@pytest.mark.parametrize(
    "names",
    [
        ("dynamic",) * 3,
        ("-1", "?", "?"),
        ("None",) * 3,
        ("batch size", "side", "side"),
        tuple(f"p2o.DynamicDimension.{n}" for n in (0, 1, 1)),
    ],
)
def test_axes_that_share_a_name_may_differ(names):
    declared = 'float["{}", 3, "{}", "{}"]'.format(*names)
    source = model(f"g ({declared} x) => (float[?, 3, 1, 1] y) {{ y = GlobalAveragePool(x) }}")
    session = dynshape.InferenceSession(source, dims={0: 2, 2: 8, 3: 12})
    for shape in [(1, 3, 5, 9), (2, 3, 8, 2), (2, 3, 2, 2)]:
        check(session, plain(source), {"x": floats(*shape)})
    assert session.stats().compiles == 1


def test_inputs_that_share_a_name_may_differ():
    source = model("g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis = 0>(a, b) }")
    session = dynshape.InferenceSession(source, dims={"n": 8})
    for a, b in [(3, 3), (2, 5), (7, 1), (4, 4)]:
        check(session, plain(source), {"a": floats(a), "b": floats(b, seed=1)})
    assert session.stats().compiles == 2


def test_decoding_across_bucket_boundaries():
    session = dynshape.InferenceSession(decoder(), dims={"past": [8, 16, 32], "seq": [1, 4]})
    oracle, feeds = plain(decoder()), step(0, 3)
    for _ in range(21):
        logits, past0, past1 = check(session, oracle, feeds)
        mask = np.ones((1, past0.shape[1] + 1), np.int64)
        following = {"input_ids": logits[:, -1:].argmax(-1), "attention_mask": mask}
        feeds = following | {"past0": past0, "past1": past1}
    assert session.stats().compiles == 4


def test_decoding_up_to_the_last_position():
    session = dynshape.InferenceSession(decoder())
    for past, new in [(63, 1), (50, 14)]:
        check(session, plain(decoder()), step(past, new))
    with pytest.raises(dynshape.ShapeError):
        session.run(None, step(60, 5))


def test_one_token_too_many_is_never_cropped():
    session = dynshape.InferenceSession(encoder(), dims={"sequence_length": 16})
    with pytest.raises(dynshape.ShapeError, match="sequence_length is 17"):
        session.run(None, tokens(1, 17))


def test_rounding_up_stops_at_the_position_table():
    source = encoder(positions=100)
    session = dynshape.InferenceSession(source, dims={1: "auto"})
    check(session, plain(source), tokens(1, 97))
    assert session.stats().buckets[0].sizes["sequence_length"] == 100
    with pytest.raises(dynshape.ShapeError, match="sequence_length <= 100"):
        session.run(None, tokens(1, 101))


def test_a_fixed_axis_that_equals_the_bucket_stays_whole():
    session = dynshape.InferenceSession(TWO_CONVOLUTIONS, dims={2: 16, 3: 16})
    for width in range(1, 17):
        (result,) = check(session, plain(TWO_CONVOLUTIONS), {"image": floats(1, 3, 9, width)})
        assert result.shape == (1, 16, 3, (width + 3) // 4)


def test_a_random_model_is_not_blamed_on_padding():
    source = model("g (float[n] x) => (float[n] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    verification = dynshape.verify(source)
    assert verification.random and verification.ok and "is random" in str(verification)


@pytest.mark.parametrize("mask", [[0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]])
def test_unusual_masks(mask):
    feeds = tokens(2, 5) | {"attention_mask": np.array([mask, [1] * 5])}
    check(dynshape.InferenceSession(encoder()), plain(encoder()), feeds)
    feeds = step(3, 2) | {"attention_mask": np.array([mask])}
    check(dynshape.InferenceSession(decoder(), dims={"past": 8, "seq": 4}), plain(decoder()), feeds)


def test_a_mean_of_integers_wraps_wherever_onnxruntime_does():
    source = model("g (int32[n] x) => (y) { y = ReduceMean(x) }")
    session = dynshape.InferenceSession(source, dims={"n": 8})
    check(session, plain(source), {"x": np.full(5, 2**30, np.int32)})
