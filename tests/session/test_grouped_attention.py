"""GroupQueryAttention through plain `run`, wired as onnxruntime-genai's builder does."""

import numpy as np
import onnxruntime
import pytest

import dynshape
from dynshape._runtime import VERSION
from tests import models
from tests.rules.cases import Case
from tests.rules.harness import assert_same, plain
from tests.runtime.kit import NO_CPU, QNN, TOLERANCE, need, options

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")

DIMS = {"batch": 2, "seq": [1, 8], "past": 32}
TURNS = (5, 1, 3, 1, 8, 1)


def layer(form="", extras=""):
    """It ends in the fused norm that follows attention in such a model."""
    return Case(
        """float[batch,seq,64] x, int64[batch,total] mask,
        float[batch,1,past,width] old_k, float[batch,1,past,width] old_v""",
        f"""n = ReduceSum<keepdims=0>(mask, [1]); last = Sub(n, [1]); lasts = Cast<to=6>(last);
        shape = Shape(mask); size = Gather(shape, 1); total = Cast<to=6>(size);
        a, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1{form}>(
            x, "", "", old_k, old_v, lasts, total, float[32,8], float[32,8]{extras});
        y, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization(a, a, float[32])""",
        opset=22,
        outputs="y, k, v",
        values={"x": (-0.5, 0.5)},
    )


def chat(case, run, turns=TURNS, capacity=0, rows=1, tolerance=1e-4, compared="ykv"):
    """Each side is fed its own cache. With several rows, the last one's prompt is shorter."""
    rng, oracle = np.random.default_rng(0), plain(case.model)
    mask, empty = np.ones((rows, 0), np.int64), np.zeros((rows, 1, capacity, 16), np.float32)
    got = expected = {"k": empty, "v": empty}
    for count in turns:
        mask = np.pad(mask, [(0, 0), (0, count)], constant_values=1)
        mask[1:, 2 : turns[0]] = 0
        feeds = {"x": rng.uniform(-0.5, 0.5, (rows, count, 64)).astype(np.float32), "mask": mask}
        expected = oracle(feeds | {"old_k": expected["k"], "old_v": expected["v"]})
        results = run(list(expected), feeds | {"old_k": got["k"], "old_v": got["v"]})
        got = dict(zip(expected, results, strict=True))
        for name in compared:
            assert_same(got[name], expected[name], f"{name} at {mask.shape}", tolerance=tolerance)


def warmed(case, dims, *arguments):
    session = dynshape.InferenceSession(case.model.SerializeToString(), *arguments, dims=dims)
    session.warmup()
    return session


def assert_two_graphs(session):
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)


@pytest.mark.parametrize(
    "case",
    [
        layer(),
        layer(", local_window_size=3, rotary_interleaved=1"),
        layer(", local_window_size=3, softcap=1.5", ', "", "", float[2]'),
    ],
    ids=["plain", "window", "cap and sinks"],
)
def test_the_warmed_graphs_serve_a_whole_chat(case):
    session = warmed(case, DIMS)
    chat(case, session.run, (*TURNS, 8, 5))  # To the last row of the rotary tables.
    if VERSION >= (1, 32):  # Older kernels read stray memory past the end of a short prompt.
        chat(case, session.run, (5, 1, 1), rows=2)
    assert_two_graphs(session)


@pytest.mark.parametrize("dims", [DIMS, DIMS | {"total": 32}], ids=["past", "past and total"])
def test_a_buffer_of_the_maximum_length_takes_two_graphs(dims):
    session = warmed(layer(), dims)
    chat(layer(), session.run, (*TURNS, 8, 5), capacity=32)
    chat(layer(), session.run, (5, 1), capacity=20)
    if VERSION >= (1, 32):
        chat(layer(), session.run, (5, 1, 1), capacity=32, rows=2)
    assert_two_graphs(session)


def given_lengths(biased=False):
    return Case(
        """float[1,seq,16] x, int32[1] lasts, float[1,1,seq,total] bias,
        float[1,1,past,16] old_k, float[1,1,past,16] old_v""",
        f"""shape = Shape(bias); size = Gather(shape, 3); total = Cast<to=6>(size);
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
            x, x, x, old_k, old_v, lasts, total{', "", "", "", bias' * biased})""",
        outputs="y, k, v",
    ).model.SerializeToString()


def one_token(capacity, last, bias):
    old = {name: models.floats(1, 1, capacity, 16) for name in ("old_k", "old_v")}
    return old | {"x": models.floats(1, 1, 16), "lasts": np.int32([last]), "bias": bias}


def test_a_row_that_ends_in_the_spare_room_of_a_buffer():
    session = dynshape.InferenceSession(given_lengths(), dims={"seq": 4, "past": 16})
    feeds = one_token(9, 5, models.floats(1, 1, 1, 4))
    models.check(session, models.plain(given_lengths()), feeds)
    assert not session.stats().cpu_runs


@pytest.mark.parametrize(("past", "bias"), [(0, -np.inf), (0, np.inf), (2, -np.inf)])
def test_a_single_token_in_a_larger_bucket_whose_bias_is_not_finite(past, bias):
    source = given_lengths(biased=True)
    session = dynshape.InferenceSession(source, dims={"seq": 4, "past": 16})
    feeds = one_token(past, past, np.full((1, 1, 1, past + 1), bias, np.float32))
    models.check(session, models.plain(source), feeds)
    assert not session.stats().cpu_runs


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("nan", ["a row of the bias", "its last key", "the cache"])
def test_a_nan_among_the_scores_that_no_visible_key_follows(nan, tokens):
    """The kernel gives NaN or 0 for such a query, by how many hidden keys come after it."""
    source, past = given_lengths(biased=True), 8 - tokens
    feeds = one_token(past, 7, np.zeros((1, 1, tokens, 8), np.float32))
    feeds["x"] = models.floats(1, tokens, 16)
    if nan == "the cache":
        feeds["old_k"][:], feeds["bias"][..., past:] = np.nan, -np.inf
    else:
        feeds["bias"][..., -1 if nan == "its last key" else 0 :] = np.nan
    session = dynshape.InferenceSession(source, dims={"seq": 4, "past": 16})
    with pytest.warns(dynshape.DynshapeWarning, match="NaN"):
        models.check(session, models.plain(source), feeds)


@pytest.mark.skipif(VERSION < (1, 32), reason="needs a kernel that takes padded tokens")
def test_a_cache_that_slides():
    case = layer(", local_window_size=4, sliding_window_cache=1")
    session = warmed(case, DIMS | {"past": 6, "total": 32})
    chat(case, session.run, capacity=6, compared="y")
    assert_two_graphs(session)


def test_an_exported_model_serves_prompts_and_steps(tmp_path):
    path = tmp_path / "padded.onnx"
    dynshape.export(layer().model.SerializeToString(), path, dims=DIMS | {"seq": 8})
    chat(layer(), onnxruntime.InferenceSession(path).run)


@pytest.mark.parametrize(("rows", "turns"), [(1, (5, 1, 3)), (2, (5, 1))])
def test_qnn_runs_every_node_of_both_graphs(rows, turns):
    session = warmed(layer(), DIMS | {"batch": rows, "past": 12}, options(NO_CPU), [need(QNN)])
    chat(layer(), session.run, turns, rows=rows, tolerance=TOLERANCE[QNN])
    assert_two_graphs(session)


@pytest.mark.skipif(VERSION < (1, 32), reason="older kernels count the window otherwise")
def test_a_window_of_no_keys_gives_weights_of_zero():
    case = Case(
        "float[1,seq,32] x",
        """s = Shape(x); size = Gather(s, 1); total = Cast<to=6>(size);
        last = Sub(total, int32[1]{1});
        y, k, v, w = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1,
            local_window_size=0, qk_output=2>(x, "", "", "", "", last, total)""",
    )
    feeds = case.feeds({"seq": 3}, np.random.default_rng(0))
    (weights,) = warmed(case, {"seq": 8}).run(["w"], feeds)
    assert_same(weights, plain(case.model)(feeds)["w"])


@pytest.mark.parametrize("scores", ["", ", scores"])
def test_standard_attention_that_returns_its_cache(scores):
    """onnxruntime 1.23 returns no cache unless it takes one, and masks a score twice over."""
    source = models.model(
        "g (float[1, 2, n, 4] q, float[1, 1, n, 4] k, float[1, 1, past, 4] old, bool[n, t] m) "
        f"=> (y, keys, values{scores}) {{ y, keys, values{scores} = "
        "Attention<is_causal = 1, qk_matmul_output_mode = 2>(q, k, k, m, old, old) }",
        opset=23,
    )
    q, k, old = models.floats(1, 2, 3, 4), models.floats(1, 1, 3, 4), models.floats(1, 1, 2, 4)
    feeds = {"q": q, "k": k, "old": old, "m": np.tri(3, 5, dtype=bool)}
    dims = {"n": 4, "past": 4}
    if scores and VERSION < (1, 32):
        dims = dict.fromkeys(["n", "past", "t"], "exact")
    session = dynshape.InferenceSession(source, dims=dims)
    models.check(session, models.plain(source), feeds)
    assert not session.stats().cpu_runs
