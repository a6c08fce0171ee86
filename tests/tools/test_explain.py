"""What `explain` says must be what a session then does."""

import json

import numpy as np
import pytest

import dynshape
from tests.models import centring, check, decoder, encoder, floats, model, plain

# Down by 2 five times, with a skip connection around each step, as in a text detector.
PYRAMID = model(
    """g (float[1, 1, "Dim.1"] x0) => (float[1, 1, m] y0) <float[3] twice = {1, 1, 2}> {"""
    + "".join(f"x{n + 1} = Conv<strides=[2], pads=[1, 1]>(x{n}, w) " for n in range(5))
    + "y5 = Relu(x5) "
    + "".join(
        f"u{n} = Resize(y{n + 1}, , twice) c{n} = Concat<axis=1>(u{n}, x{n}) y{n} = Conv(c{n}, v) "
        for n in range(4, -1, -1)
    )
    + "}",
    w=(1, 1, 3),
    v=(1, 2, 1),
)
# The shapes of the two sides differ, so one graph cannot hold both.
MERGED = model(
    """g (float[1, 1, 4] x, float[1, past, 4] c, bool[1] cached) => (float[1, n, 4] y) {
        y = If(cached) <then_branch = a () => (float[1, p, 4] t) { t = Concat<axis=1>(c, x) },
                        else_branch = b () => (float[1, 1, 4] e) { e = Relu(x) }> }"""
)


def test_axes_and_multiples_are_named():
    explanation = dynshape.analyze(PYRAMID)
    assert (explanation.axes, explanation.multiples) == ({"Dim.1": ["x0:2"]}, {"Dim.1": 32})
    assert "Dim.1 (x0:2)" in str(explanation) and "wants multiples of 32" in str(explanation)
    assert len(explanation.requirements) == 1 and not explanation.fallbacks


def test_only_requirements_that_exclude_something_are_listed():
    assert dynshape.analyze(centring()).requirements == []
    assert any("past + seq" in line for line in dynshape.analyze(decoder()).requirements)
    stack = model(
        "g (float[1,1,n] x) => (float[1,1,m] y) { a = Conv<strides=[2]>(x, w) y = Conv(a, w) }",
        w=(1, 1, 5),
    )
    (line,) = dynshape.analyze(stack).requirements
    assert line.endswith("needs n >= 13")


def test_a_long_ladder_is_abridged_in_the_text_only():
    explanation = dynshape.analyze(encoder(), {"sequence_length": "auto"})
    assert len(explanation.buckets["sequence_length"]) == 16
    assert "buckets 1, 2, 4 ... 384, 512 (16 in all)" in str(explanation)


def test_adaptive_dims_and_listed_buckets_are_shown():
    explanation = dynshape.analyze(encoder(), {"batch_size": "adaptive:8"})
    assert explanation.adaptive == ["batch_size", "sequence_length"]
    assert "buckets adaptive:8\n" in str(explanation) and "buckets adaptive;" in str(explanation)
    buckets = [{"batch": 8, "seq": 16}, {"batch": 1, "seq": 128}]
    explanation = dynshape.analyze(centring(), buckets=buckets)
    assert explanation.combinations == buckets and "batch=1, seq=128" in str(explanation)
    assert not explanation.fallbacks


@pytest.mark.parametrize("make", [centring, encoder, decoder])
def test_a_model_that_pads_every_request_has_no_fallbacks(make):
    assert dynshape.analyze(make()).fallbacks == []


def test_sizes_that_no_bucket_serves_are_reported():
    source = model("g (float[n] x) => (float[m, 3] y) <int64[2] s = {-1, 3}> { y = Reshape(x, s) }")
    explanation = dynshape.analyze(source, {"n": [6, 16]})
    (fallback,) = explanation.fallbacks
    assert "takes a compile" in fallback.effect and str(fallback) in str(explanation)
    session = dynshape.InferenceSession(source, dims={"n": [6, 16]})
    with pytest.warns(dynshape.DynshapeWarning, match="compiled at their own size"):
        check(session, plain(source), {"x": floats(fallback.sizes["n"])})


def test_an_assumption_that_ordinary_requests_break_is_reported():
    """Squeeze with no axes drops each of size 1, so the rank changes with the batch."""
    source = model(
        "g (float[batch, n] x) => (float y) { s = Squeeze(x) y = ReduceSum<keepdims=0>(s) }"
    )
    explanation = dynshape.analyze(source, {"batch": 4, "n": 8})
    (fallback,) = explanation.fallbacks
    assert fallback.sizes["batch"] == 1 and "Squeeze" in fallback.cause
    session = dynshape.InferenceSession(source, dims={"batch": 4, "n": 8})
    session.warmup()
    warmed = session.stats().compiles
    check(session, plain(source), {"x": np.ones([*fallback.sizes.values()], "f")})
    assert session.stats().compiles == warmed and "warm-up compiles too" in fallback.effect


def test_a_size_that_the_model_takes_below_those_that_are_padded_is_reported():
    """onnxruntime pools once over an axis that is a little shorter than the window."""
    source = model(
        "g (float[1,1,n] x) => (float[1,1,m] y) { y = MaxPool<kernel_shape=[33], strides=[2]>(x) }"
    )
    (fallback,) = dynshape.analyze(source).fallbacks
    assert fallback.sizes == {"n": 32} and fallback.cause.endswith("needs n >= 33")
    with pytest.warns(dynshape.DynshapeWarning, match=fallback.effect) as warnings:
        check(dynshape.InferenceSession(source), plain(source), {"x": floats(1, 1, 32)})
    assert len(warnings) == 1


def test_buckets_below_the_one_size_that_the_model_takes_are_refused():
    source = model("g (float[n] x) => (float[n] y) { y = Add(x, w) }", w=(4,))
    with pytest.raises(dynshape.ConfigError, match="ends at 2, and the model needs n=4"):
        dynshape.InferenceSession(source, dims={"n": 2})


def test_each_branch_is_explained():
    explanation = dynshape.analyze(MERGED, {"past": 8})
    first, later = explanation.branches.values()
    assert (first.outputs["y"], later.outputs["y"]) == ([1, 1, 4], [1, "past + 1", 4])
    assert explanation.verdicts == later.verdicts == {"past": "repaired"}
    assert explanation.buckets == {"past": [8]} and explanation.outputs == {"y": None}
    assert "Branch 2, for cached=[True]" in str(explanation)
    assert len(json.loads(json.dumps(explanation.to_dict()))["branches"]) == 2


@pytest.mark.parametrize("opened", [dynshape.analyze, dynshape.InferenceSession])
@pytest.mark.parametrize("buckets", [100, [50, 100], "auto:16"])
def test_a_setting_that_can_never_be_used_is_refused(opened, buckets):
    with pytest.raises(dynshape.ConfigError, match=r"dims\['Dim.1'\]: .* next size") as error:
        opened(PYRAMID, dims={"Dim.1": buckets})
    usable = int(str(error.value).rstrip(".").split()[-1])
    session = dynshape.InferenceSession(PYRAMID, dims={"Dim.1": [100, usable]}, padding="strict")
    check(session, plain(PYRAMID), {"x0": floats(1, 1, 32)})
