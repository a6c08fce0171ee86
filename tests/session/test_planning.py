"""Settings, and the buckets that they give."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynshape
from dynshape import ConfigError, DynshapeWarning, ShapeError
from dynshape._config.buckets import Auto, Fixed, Follows, PerSize, ladder
from dynshape._config.settings import SettingSource, parse_dims
from tests.models import centring, check, encoder, floats, model, plain, shares, tokens

INDEX, MAXIMUM = "ORT_MIGRAPHX_DYNAMIC_DIMENSIONS_INDEX", "ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE"


def bucket_of(batch, length, **keywords):
    session = dynshape.InferenceSession(encoder(), **keywords)
    check(session, plain(encoder()), tokens(batch, length))
    (bucket,) = session.stats().buckets
    return tuple(bucket.sizes.values())


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        (None, (3, 9)),
        ({"sequence_length": 128}, (3, 128)),
        ({"attention_mask:1": [16, 64]}, (3, 16)),
        ({1: "64, 16", 0: np.int64(5)}, (5, 16)),
        ({"sequence_length": "auto:10"}, (3, 10)),
        ({0: "auto", 1: "auto"}, (4, 12)),
        ({0: "Adaptive", 1: "adaptive:10"}, (3, 9)),
        ({"sequence_length": "exact", "batch_size": range(1, 9)}, (3, 9)),
        ("batch_size=8;sequence_length=AUTO", (8, 12)),
    ],
)
def test_forms_of_dims(dims, expected):
    assert bucket_of(3, 9, dims=dims) == expected


@pytest.mark.parametrize(
    ("variables", "dims", "expected"),
    [
        ({INDEX: "1", MAXIMUM: "128"}, None, (3, 128)),
        ({INDEX: " '0, 1' ", MAXIMUM: '"5,20"'}, None, (5, 20)),
        ({INDEX: "0,1", MAXIMUM: "20"}, None, (20, 20)),
        ({INDEX: "", MAXIMUM: " "}, None, (3, 9)),
        ({"ORT_MIGRAPHX_MAX_DYNAMIC_BATCH": "3"}, None, (4, 9)),
        (
            {"ORT_MIGRAPHX_MAX_DYNAMIC_BATCH": "8", "ORT_MIGRAPHX_COMPILE_BATCHES": "1,6"},
            None,
            (6, 9),
        ),
        (
            {"ORT_MIGRAPHX_STATIC_PAD_SEQ": "On", "ORT_MIGRAPHX_STATIC_PAD_SEQ_LEN": "32"},
            None,
            (3, 32),
        ),
        ({"DYNSHAPE_DIMS": "Sequence_Length = 20", INDEX: "0,1", MAXIMUM: "30"}, None, (30, 20)),
        ({"DYNSHAPE_DIMS": "batch_size=7;sequence_length=20"}, {1: 10}, (7, 10)),
    ],
)
def test_the_environment(monkeypatch, variables, dims, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert bucket_of(3, 9, dims=dims) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({INDEX: "1"}, f"{MAXIMUM} is not"),
        ({INDEX: "1", MAXIMUM: "many"}, f"{MAXIMUM}: 'many' is not a whole number"),
        ({INDEX: "0,1", MAXIMUM: "1,2,3"}, "3 sizes for the 2"),
        ({INDEX: "5", MAXIMUM: "8"}, "no input is dynamic on axis 5"),
        ({"DYNSHAPE_DIMS": "128"}, "DYNSHAPE_DIMS: '128' is not NAME=BUCKETS"),
        ({"ORT_MIGRAPHX_STATIC_PAD_SEQ": "perhaps"}, "neither on nor off"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        dynshape.InferenceSession(encoder())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (
            {"dims": {"seq": 8}},
            r"no dim is 'seq'. The model's dims are batch_size \(.*sequence_len",
        ),
        ({"dims": {1: 0}}, "not between 1 and"),
        ({"dims": {1: 2.5}}, "not a whole number"),
        ({"dims": {1: []}}, "lists no bucket"),
        ({"dims": {1: "atuo"}}, "cannot read 'atuo'"),
        ({"dims": {1: "sequence_length + 1"}}, "cannot follow from itself"),
        ({"dims": {1: 8, "sequence_length": 9}}, "both select sequence_length, and disagree"),
        ({"dims": {1: 600}}, "past the model's own limit for sequence_length, 512"),
        ({"dims": {1: "auto:1024"}}, "past the model's own limit"),
        ({"dims": {0: 2**31 - 1}}, "GiB, and the limit is 16 GiB"),
        ({"dims": {0: range(1, 1000), 1: range(1, 500)}}, "the limit is 100000"),
        ({"dims": {0: range(1, 10**12)}}, "more than 10000 buckets"),
        ({"dims": [16]}, "must map dims to buckets"),
        ({"padding": "zeros"}, "padding is one of 'exact', 'strict', 'plain'"),
        ({"overflow": None}, "overflow is one of"),
        ({"max_loaded": 0}, "max_loaded"),
        ({"pad_values": {"input_ids": 1}}, "needs padding='plain'"),
        ({"padding": "plain", "pad_values": {"ids": 1}}, "no input is 'ids'"),
        ({"padding": "plain", "pad_values": {"input_ids": 0.5}}, "not one int64 value"),
    ],
)
def test_a_bad_setting_is_named(keywords, message):
    with pytest.raises(ConfigError, match=message):
        dynshape.InferenceSession(encoder(), **keywords)


def test_a_padded_request_that_is_too_large_is_refused_before_allocating():
    session = dynshape.InferenceSession(centring(), dims={"batch": 2**17, "seq": 2**17})
    with pytest.raises(ShapeError, match="64 GiB"):
        session.run(None, {"x": floats(1, 1)})


def test_overflow_grows_with_one_warning():
    session = dynshape.InferenceSession(centring(), dims={"seq": 8}, overflow="grow")
    with pytest.warns(DynshapeWarning, match="over its largest bucket") as warned:
        for length in (9, 11, 20):
            check(session, plain(centring()), {"x": floats(1, length)})
    assert len(warned) == 1 and warned[0].filename.endswith("models.py")
    assert [bucket.sizes["seq"] for bucket in session.stats().buckets] == [12, 24]


@pytest.mark.parametrize(("overflow", "shape"), [("error", (5, 2)), ("split", (2, 5))])
def test_overflow_raises_unless_the_request_can_be_split(overflow, shape):
    session = dynshape.InferenceSession(shares(), dims={0: 4, 1: 4}, overflow=overflow)
    with pytest.raises(ShapeError, match="is 5, over its largest bucket, 4"):
        session.run(None, {"x": floats(*shape)})


def test_two_independent_dims_are_both_split():
    source = model("g (float[a, b] x, float[b] y) => (float[a, b] z) { z = Add(x, y) }")
    session = dynshape.InferenceSession(source, dims={"a": 4, "b": 3})
    check(session, plain(source), {"x": floats(9, 7), "y": floats(7)})
    assert (session.stats().runs, session.stats().compiles) == (1, 1)


def test_a_bucket_that_the_model_cannot_run_at_is_passed_over():
    source = model("g (float[n] x) => (float[m, 8] y) <int64[2] s = {-1, 8}> { y = Reshape(x, s) }")
    session = dynshape.InferenceSession(source, dims={"n": [12, 16]})
    check(session, plain(source), {"x": floats(8)})
    assert session.stats().buckets[0].sizes == {"n": 16}
    with pytest.raises(ShapeError, match="rejects this request"):
        session.run(None, {"x": floats(9)})


def test_a_dim_can_be_told_to_follow_others():
    source = model("g (float[a] x, float[b] y, float[c] z) => (float[c] w) { w = Softmax(z) }")
    session = dynshape.InferenceSession(source, dims={"a": 4, "b": 4, "c": "a + b"})
    for a, b, c in [(1, 1, 2), (4, 3, 7), (2, 4, 6)]:
        check(session, plain(source), {"x": floats(a), "y": floats(b), "z": floats(c)})
    assert session.stats().compiles == 1
    check(session, plain(source), {"x": floats(1), "y": floats(1), "z": floats(5)})


def test_a_real_size_of_one_broadcasts():
    source = model("g (float[a] x, float[b] y) => (float[1] z) { s = Add(x, y) z = ReduceMean(s) }")
    session = dynshape.InferenceSession(source, dims={"a": 8, "b": 8})
    for a, b in [(5, 5), (1, 5), (1, 7), (6, 1), (3, 1), (1, 1), (2, 2)]:
        check(session, plain(source), {"x": floats(a), "y": floats(b, seed=1)})
    assert session.stats().compiles == 3
    with pytest.raises(ShapeError, match="b is expected to be a"):
        session.run(None, {"x": floats(2), "y": floats(3)})


def test_warmup_compiles_every_bucket_and_counts_no_request():
    session = dynshape.InferenceSession(encoder(), dims={0: [1, 4], 1: [8, 16]})
    session.warmup()
    sizes = [tuple(bucket.sizes.values()) for bucket in session.stats().buckets]
    assert sizes == [(4, 16), (4, 8), (1, 16), (1, 8)]
    assert (session.stats().runs, session.stats().padding_waste) == (0, 1.0)
    check(session, plain(encoder()), tokens(3, 9))
    assert session.stats().compiles == 4


def test_the_ladder_pads_by_at_most_half():
    sizes = ladder(5000)
    assert sizes[:6] == (1, 2, 4, 8, 12, 16) and sizes[-1] == 5000
    assert all(larger <= 1.5 * size for size, larger in pairwise(sizes[3:]))


@given(st.sets(st.integers(1, 40), min_size=1), st.integers(1, 40))
def test_the_smallest_bucket_that_fits_is_used(sizes, length):
    session = dynshape.InferenceSession(shares(), dims={"seq": sorted(sizes, reverse=True)})
    if length > max(sizes):
        with pytest.raises(ShapeError):
            session.run(None, {"x": floats(1, length)})
    else:
        session.run(None, {"x": floats(1, length)})
        assert session.stats().buckets[0].sizes["seq"] == min(n for n in sizes if n >= length)


SIZES = st.integers(1, 2**31 - 1)
BUCKETS = st.one_of(
    st.sets(SIZES, min_size=1).map(lambda sizes: Fixed(tuple(sorted(sizes)))),
    st.builds(Auto, st.none() | SIZES),
    st.just(PerSize()),
    st.sampled_from(["past + seq", "2 * n", "max(a, b) // 2"]).map(Follows),
)
KEYS = st.integers(0, 9) | st.from_regex(r"[a-zA-Z_/]([\w.:+ ]*\w)?", fullmatch=True)


@given(st.dictionaries(KEYS, BUCKETS))
def test_settings_survive_printing_and_parsing(dims):
    text = ";".join(f"{key}={buckets}" for key, buckets in dims.items())
    settings = parse_dims(text, SettingSource.ARGUMENT, "dims")
    assert {setting.key: setting.buckets for setting in settings} == dims
