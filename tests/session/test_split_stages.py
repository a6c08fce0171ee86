"""The stages of a split model, each on its own terms."""

from dataclasses import replace

import numpy as np
import pytest

import dynshape
from tests.models import model
from tests.rules.cases import Case
from tests.rules.harness import check_session, plain, session_for
from tests.session.test_tiles import serve

pytestmark = pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")

# The quantised LSTM takes its scale from the whole batch, so it runs on the host. ONNX does not
# know the shape of its result.
QUANTIZED_LSTM = Case(
    "float[b,n,2] x",
    """e = MatMul(x, float[2,2]); t = Transpose<perm=[1,0,2]>(e);
    l = com.microsoft.DynamicQuantizeLSTM<hidden_size=1>(t, int8[1,2,4], int8[1,1,4], float[1,8],
        "", "", "", "", [0.01], int8[1]{0}, [0.02], int8[1]{0});
    s = Squeeze(l, [1]); y = MatMul(s, float[1,2])""",
)


def test_a_size_that_repeats_a_dim_across_a_split_is_that_dim():
    requests = ({"b": b, "n": n} for b, n in [(1, 3), (4, 16), (2, 7), (3, 1)])
    stats = serve(QUANTIZED_LSTM, *requests, dims={"b": 4, "n": 16})
    assert [each.sizes for each in stats.buckets] == [{"b": 4, "n": 16}] * 2
    assert stats.cpu_runs == 0
    assert "from data" not in str(dynshape.analyze(QUANTIZED_LSTM.model.SerializeToString()))


# Each frame is repeated as often as the data says. Then come noise, and a vocoder.
VOICE = Case(
    "float[b,2,n] x",
    """a = Conv<pads=[1,1]>(x, float[2,2,3]); high = Greater(x, 0.0); c = Cast<to=7>(high);
    total = ReduceSum<keepdims=0>(c); end = Add(total, 1); places = Range(0, end, 1);
    s = Shape(x); length = Gather(s, 2); wrapped = Mod(places, length);
    frames = Gather<axis=2>(a, wrapped); noise = RandomNormalLike<scale=1e-9>(frames);
    z = Add(frames, noise); v = Conv<pads=[1,1]>(z, float[2,2,3], float[2]); m = Tanh(v);
    y = ConvTranspose<strides=[2]>(m, float[2,2,4])""",
)
VOICE_BUCKETS = {"b": 1, "n": 32, "range_length": 12}


def test_a_vocoder_takes_one_graph_for_any_sentence():
    stats = serve(VOICE, *({"b": 1, "n": n} for n in (2, 32, 9, 20)), dims=VOICE_BUCKETS)
    assert [each.sizes for each in stats.buckets] == [
        {"b": 1, "n": 32},
        {"b": 1, "range_length": 12},
    ]
    assert stats.buckets[1].runs > 4 and stats.cpu_runs == 0
    found = dynshape.analyze(VOICE.model.SerializeToString(), VOICE_BUCKETS).splitting
    assert found["range_length"].way == "tiles"


def test_statistics_along_a_dim_that_the_data_decides():
    norm = "m = InstanceNormalization(v, float[2], float[2]);"
    case = replace(VOICE, nodes=VOICE.nodes.replace("m = Tanh(v);", norm))
    stats = serve(case, *({"b": 1, "n": n} for n in (5, 32, 20)), dims=VOICE_BUCKETS)
    assert stats.cpu_runs == 0
    assert all(each.sizes.get("range_length", 0) <= 12 for each in stats.buckets)


def test_each_stage_is_cut_where_its_own_nodes_allow_it():
    stats = serve(QUANTIZED_LSTM, {"b": 9, "n": 40}, dims={"b": 4, "n": 16})
    assert [(each.compiles, each.runs) for each in stats.buckets] == [(1, 9)] * 2


def test_requests_share_the_runs_of_each_stage():
    rng, oracle = np.random.default_rng(0), plain(QUANTIZED_LSTM.model)
    session = session_for(QUANTIZED_LSTM.model, dims={"b": 4, "n": 16}, merge=True)
    requests = [QUANTIZED_LSTM.feeds({"b": 1, "n": n}, rng) for n in (16, 11, 14, 9)]
    for feeds, (y,) in zip(requests, session.run_many(None, requests), strict=True):
        np.testing.assert_allclose(y, oracle(feeds)["y"], atol=1e-5)
    assert [each.runs for each in session.stats().buckets] == [1, 1]
    assert dynshape.analyze(QUANTIZED_LSTM.model.SerializeToString()).merging.ways


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    "counted",
    [
        "first = Slice(found, [0], [1]); count = Size(first)",
        """k = Size(found); many = Greater(k, 4); chosen, third = If(many) <
        then_branch = a () => (int64 p, int64 q) { p = Identity(5); q = Gather(found, 2) },
        else_branch = b () => (int64 r, int64 s) { r = Identity(7); s = Identity(0) }>;
        count = Add(chosen, 1)""",
    ],
    ids=["slice", "branch"],
)
def test_a_later_stage_presumes_nothing_of_what_the_host_finds(counted):
    nodes = f"""h = MatMul(x, float[2]{{1, 0}}); on = Greater(h, 0.0); z = NonZero(on);
        found = Gather(z, 0); {counted}; gain = Cast<to=1>(count); y = Mul(h, gain)"""
    case = Case("float[n,2] x", nodes, outputs="y, found")
    session = session_for(case.model, dims={"n": 8})
    for positive in (0, 3, 6):
        feeds = {"x": np.float32([[1, 1]] * positive + [[-1, 1]])}
        check_session(session, feeds, plain(case.model)(feeds), f"with {positive}")


@pytest.mark.parametrize("name", ["kept", "p:0"])
def test_a_dim_of_a_float16_tensor_keeps_its_name(name):
    source = model(
        "g (float16[n, 2] x, bool[n] on) => (y) <float16[kept, 2] p> "
        "{ h = MatMul(x, w) p = Compress<axis = 0>(h, on) y = MatMul(p, w) }",
        w=np.eye(2, dtype=np.float16),
    )
    session = dynshape.InferenceSession(source, dims={"n": 8, name: 4})
    session.run(None, {"x": np.ones((3, 2), np.float16), "on": np.ones(3, bool)})
    assert {"kept": 4} in [each.sizes for each in session.stats().buckets]
