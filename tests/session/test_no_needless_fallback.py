"""Ordinary models that could easily fall back, and must keep to their static graphs."""

import numpy as np
import pytest

import dynshape
from tests.models import floats
from tests.rules.cases import Case
from tests.rules.harness import assert_same, check_session, plain, session_for
from tests.rules.test_hazards import load


def served(model, requests, **settings):
    """The figures of a session that has answered these requests rightly."""
    session, oracle = session_for(model, **settings), plain(model)
    for feeds in requests:
        expected = oracle(feeds)
        assert expected is not None
        check_session(session, feeds, expected)
    return session.stats()


def test_an_expert_with_no_token():
    model, _ = load("composite__experts_by_nonzero")
    requests = [{"x": floats(1, tokens, 2) + shift} for tokens in (1, 3) for shift in (-2, 0, 2)]
    stats = served(model, requests, dims={"batch": 1, "seq": 4}, padding="strict")
    assert (stats.compiles, stats.cpu_runs) == (1, 0)


def test_a_selection_that_is_empty_is_reshaped_and_indexed():
    nodes = """c = Greater(x, 0.0); z = NonZero(c); i = Gather(z, 0); n = Shape(i);
        shape = Concat<axis=0>(n, [1]); column = Reshape(i, shape); picked = GatherND(x, column);
        size = Size(i); order = Range(0, size, 1); again = Gather(picked, order);
        y = ScatterND<reduction="add">(x, column, again)"""
    requests = [{"x": np.float32(each)} for each in ([1, -1, 2], [-1, -2, -3], [-1])]
    stats = served(Case("float[n] x", nodes).model, requests, dims={"n": 4})
    assert (stats.compiles, stats.cpu_runs) == (1, 0)


@pytest.mark.parametrize(
    "layer",
    [
        "c = Conv<pads=[1,1]>(f, float[2,2,3])",
        "j = Concat<axis=2>(f, f); c = MatMul(j, float[6,3])",
        "t = Transpose<perm=[1,0,2]>(f); g = GRU<hidden_size=3>(t, float[1,9,3], float[1,9,3]);"
        "q = Squeeze(g, [1]); c = Transpose<perm=[1,0,2]>(q)",
    ],
    ids=["Conv", "Concat", "GRU"],
)
def test_a_flattened_batch_is_cut_and_stacked(layer):
    nodes = f"s = Shape(x); f = Reshape(x, [-1,2,3]); {layer}; y = Reshape(c, s)"
    model, dims = Case("float[batch,seq,2,3] x", nodes).model, {"batch": 4, "seq": 5}
    stats = served(model, [{"x": floats(9, 3, 2, 3)}], dims=dims)
    assert (stats.compiles, stats.cpu_runs) == (1, 0)
    session = session_for(model, dims=dims, merge=True)
    requests = [{"x": floats(1, length, 2, 3)} for length in (5, 4, 3, 5)]
    for feeds, (y,) in zip(requests, session.run_many(None, requests), strict=True):
        assert_same(y, plain(model)(feeds)["y"])
    assert [bucket.runs for bucket in session.stats().buckets] == [1]


GRID = Case(
    "float[patches,2] x, int64[2] grid",
    """h = Gather(grid, 0); w = Gather(grid, 1); rows = Range(0, h, 1); columns = Range(0, w, 1);
    tall = Unsqueeze(rows, [1]); both = Add(tall, columns); flat = Reshape(both, [-1,1]);
    angles = Cast<to=1>(flat); turn = Cos(angles); e = MatMul(x, float[2,2]); q = Mul(e, turn);
    k = Transpose(q); s = MatMul(q, k); p = Softmax(s); y = MatMul(p, e)""",
)


def test_patches_with_any_grid_share_one_graph():
    grids = (4, 4), (2, 3), (3, 2), (1, 7), (1, 1)
    requests = [{"x": floats(h * w, 2), "grid": np.array([h, w])} for h, w in grids]
    stats = served(GRID.model, requests, dims={"patches": 16}, padding="strict")
    assert (stats.compiles, stats.cpu_runs) == (1, 0)


def test_positions_from_the_host_are_not_exported(tmp_path):
    with pytest.raises(dynshape.UnsafePaddingError, match="cannot be exported"):
        dynshape.export(GRID.model.SerializeToString(), tmp_path / "y.onnx", dims={"patches": 4})


def test_a_grid_that_disagrees_with_the_patches_gets_onnxruntimes_outcome():
    session, oracle = session_for(GRID.model, dims={"patches": 16}), plain(GRID.model)
    for grid in ([1, 1], [2, 2]):  # The first broadcasts, and the second is rejected.
        feeds = {"x": floats(6, 2), "grid": np.array(grid)}
        check_session(session, feeds, oracle(feeds))


def decoder(trips, going):
    """It writes step i into a buffer of six rows, and stops once its state has grown."""
    return Case(
        "float[batch,frames,2] x, float[batch,6,2] buffer",
        f"""start = ReduceMean(x, [1]);
        state, filled, count = Loop({trips}, bool{{1}}, start, buffer, [0]) <
        body = step (int64 i, bool go, float[?,1,2] h, float[?,6,2] old, int64[1] at)
            => (more, h2, new, next) {{
            k = Transpose<perm=[0,2,1]>(x); s = MatMul(h, k); p = Softmax(s); a = MatMul(p, x);
            h2 = Add(h, a); next = Add(at, [1]); row = Slice(old, at, next, [1]); z = Shape(row);
            places = Expand(at, z); new = ScatterElements<axis=1>(old, places, h2);
            top = ReduceMax<keepdims=0>(h2); small = Less(top, 4.0); {going} }}>;
        y = Slice(filled, [0], count, [1])""",
        outputs="y",
    ).model


def decoder_requests():
    return [
        {"x": scale * floats(rows, frames, 2), "buffer": np.zeros((rows, 6, 2), np.float32)}
        for rows, frames, scale in ((2, 8, 0.1), (1, 3, 1), (2, 5, 3))
    ]


@pytest.mark.parametrize(
    ("trips", "going"),
    [(6, "more = Identity(small)"), ('""', "room = Less(i, 5); more = And(room, small)")],
    ids=["for", "while"],
)
def test_a_decoder_loop_writes_into_a_buffer(trips, going):
    dims = {"batch": 2, "frames": 8}
    stats = served(decoder(trips, going), decoder_requests(), dims=dims, padding="strict")
    assert (stats.compiles, stats.cpu_runs) == (1, 0)


def test_a_dim_whose_only_bucket_is_one_splits_nothing():
    nodes = """e = MatMul(x, float[2,2]); t = Transpose<perm=[1,0,2]>(e);
        h = com.microsoft.DynamicQuantizeLSTM<hidden_size=1>(
            t, int8[1,2,4], int8[1,1,4], "", "", "", "", "", [0.1], int8[1]{0}, [0.1], int8[1]{0});
        y = MatMul(h, float[1,2])"""
    model, dims = Case("float[batch,frames,2] x", nodes).model, {"batch": 1, "frames": 8}
    requests = [{"x": floats(1, frames, 2)} for frames in (3, 1, 8)]
    stats = served(model, requests, dims=dims, padding="strict")
    assert (stats.compiles, stats.cpu_runs) == (1, 0)
    with pytest.raises(dynshape.ShapeError, match="batch is 3, over its largest bucket"):
        served(model, [{"x": floats(3, 4, 2)}], dims=dims)
    served(model, [{"x": floats(3, 4, 2)}], dims=dims, overflow="grow")


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("buckets", [1, [1, 2]])
def test_a_squeeze_with_no_axes_is_warmed_and_cut(buckets, merge):
    nodes = "m = ReduceMean<keepdims=0>(x, [1]); s = MatMul(m, float[2,1]); y = Squeeze(s)"
    model, dims = Case("float[batch,frames,2] x", nodes).model, {"batch": buckets, "frames": 8}
    session, oracle = session_for(model, dims=dims, merge=merge), plain(model)
    session.warmup()
    warmed = session.stats().compiles
    for batch in (1, 3, 2, 5):
        check_session(session, feeds := {"x": floats(batch, 5, 2)}, oracle(feeds))
    assert (session.stats().compiles, session.stats().cpu_runs) == (warmed, 0)
