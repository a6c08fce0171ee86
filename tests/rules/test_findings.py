"""Small graphs on which generated tests found a fault."""

import numpy as np
import pytest

import dynshape
from tests import models
from tests.rules.cases import Case
from tests.rules.generated.providers import Device
from tests.rules.harness import assert_same, check_session, plain, session_for
from tests.runtime.kit import QNN, TOLERANCE, need


def test_a_dim_that_only_gives_a_position_is_not_cut():
    """No tensor of the attention has the dim, whose size says where the new token is written."""
    nodes = """n = Shape(seen); last = Cast<to=6>(n); more = Add(last, int32{1});
        total = Squeeze(more);
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(
            x, "", "", k, k, last, total)"""
    case = Case("float[1,1,24] x, float[1,1,16,8] k, float[m] seen", nodes)
    session, rng = session_for(case.model, dims={"m": 4}), np.random.default_rng(0)
    check_session(session, feeds := case.feeds({"m": 3}, rng), plain(case.model)(feeds))
    with pytest.raises(dynshape.ShapeError, match="cannot be split"):
        session.run(None, case.feeds({"m": 6}, rng))


def test_a_bias_that_differs_between_requests_is_not_merged():
    case = Case("float[n,m] x, float[m] bias", "com.microsoft.BiasGelu(x, bias)")
    session = session_for(case.model, dims={"n": 8, "m": 8}, merge=True)
    requests = [case.feeds({"n": 2, "m": m}, np.random.default_rng(m)) for m in (2, 3)]
    for feeds, (y,) in zip(requests, session.run_many(None, requests), strict=True):
        np.testing.assert_allclose(y, plain(case.model)(feeds)["y"], atol=1e-5)


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize(
    "centred", ["m = ReduceMean<axes=[-1]>(x); d = Sub(x, m)", "d = Identity(x)"]
)
def test_a_norm_by_hand_in_half_precision_compiles(centred, opset):
    """onnxruntime's optimiser would fuse it with the Cast that puts its nodes in float32."""
    nodes = f"""{centred}; p = Pow(d, float16{{2}}); v = ReduceMean<axes=[-1]>(p);
        e = Add(v, float16{{0.5}}); q = Sqrt(e); n = Div(d, q); k = Mul(n, float16[2]);
        y = Add(k, float16[2])"""
    case = Case("float16[n,3,2] x", nodes, opset)
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    check_session(session_for(case.model, dims={"n": 4}), feeds, plain(case.model)(feeds))


def test_a_border_on_flattened_rows_is_right_on_qnn():
    nodes = """t = Transpose<perm=[0,2,1]>(x); f = Reshape(t, [-1,2]);
        y = Pad<mode="edge">(f, [0,1,0,0])"""
    case = Case("float16[k,2,n] x", nodes)
    feeds = case.feeds({"k": 1, "n": 13}, np.random.default_rng(0))
    (y,) = Device(need(QNN)).session(case.model, dims={"k": 2, "n": 15}).run(None, feeds)
    assert_same(y, plain(case.model)(feeds)["y"])


def check_on_qnn(source, dims, feeds):
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims=dims, check=False)
    models.check(session, models.plain(source), feeds, TOLERANCE[QNN])
    assert not session.stats().cpu_runs


@pytest.mark.filterwarnings("ignore:.*nodes of the bucket:dynshape.DynshapeWarning")
def test_the_fill_of_int64_is_still_low_when_qnn_passes_it_to_the_cpu():
    source = models.model("g (int64[n] x) => (y) { y = ArgMax<select_last_index = 1>(x) }")
    check_on_qnn(source, {"n": 4}, {"x": np.array([-4, -2, -8])})


@pytest.mark.parametrize("room", ["n", 2501])
def test_a_write_to_a_long_circular_cache_on_qnn(room):
    source = models.model(
        f"g (float[2, {room}, 1] old, float[2, m, 1] new, int64[2] at) => (y) "
        '{ y = TensorScatter<mode = "circular">(old, new, at) }',
        opset=24,
    )
    feeds = {"old": models.floats(2, 2501, 1), "new": models.floats(2, 3, 1)}
    dims = {"m": 4, "n": 2600} if room == "n" else {"m": 4}
    check_on_qnn(source, dims, feeds | {"at": np.array([2500, 70027])})


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_norm_with_no_epsilon_keeps_the_precision_of_the_cpu_on_qnn():
    case = Case("float[1,2,n] x", "MeanVarianceNormalization<axes=[2]>(x)")
    source = case.model.SerializeToString()
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 64}, check=False)
    models.check(session, models.plain(source), {"x": models.floats(1, 2, 5) * 1e-6})
