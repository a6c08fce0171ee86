"""Requests above the largest bucket, served in overlapping tiles."""

import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import dynshape
from tests.rules.cases import Case
from tests.rules.harness import check_session, plain, session_for
from tests.session.windowed import Network

SIGNAL = "float[1,2,n] x"
CONV = "Conv<pads=[1,1]>({}, float[2,2,3], float[2])"
TWO_CONVS = Case(SIGNAL, f"c = {CONV.format('x')}; y = {CONV.format('c')}")
LENGTH = "n = Shape<start=2>(x)"
ONE_OF_TWO = f"{LENGTH}; k = Mod(n, [2]); end = Add(k, [1])"
HEAD, TAIL = "Slice({}, [0], [{}], [2])", "Slice({}, [-{}], [9999999999], [2])"
IN_BLOCKS = "{0}p = Reshape({1}, [0,0,-1,{2}]); {0}q = MatMul({0}p, float[{2},{2}]);"
IN_BLOCKS += "{0} = Reshape({0}q, [0,0,-1])"
# It halves its input three times, and so takes only multiples of 8.
PYRAMID = Case(
    SIGNAL,
    f"""low = AveragePool<kernel_shape=[8], strides=[8]>(x); c = {CONV.format("low")};
    high = Resize(c, "", [1.0,1,8]); y = Add(x, high)""",
)


def serve(case, *requests, dims, **settings):
    rng, oracle = np.random.default_rng(0), plain(case.model)
    session = session_for(case.model, dims=dims, **settings)
    for sizes in requests:
        feeds = case.feeds(sizes, rng)
        expected = oracle(feeds)
        assert expected is not None
        check_session(session, feeds, expected, f"at {sizes} in {dims}: {case}")
    return session.stats()


def outcome_of_random_network(seed):
    rng = random.Random(seed)
    network = Network(rng, rank=1 + (seed % 3 == 0))
    case = network.case()
    dims = {"b": 2} | {name: rng.randint(20, 40) for name in network.dims}
    oracle, session = plain(case.model), session_for(case.model, dims=dims)
    for _ in range(3):
        sizes = {"b": rng.choice([1, 2, 3])} | {n: rng.randint(12, 100) for n in network.dims}
        sizes["h"] = dims["h"] + rng.choice([1, 2, rng.randint(3, 90)])
        feeds = case.feeds(sizes | {f"{n}2": 2 * sizes[n] for n in sizes}, np.random.default_rng(0))
        if (expected := oracle(feeds)) is None:
            return "rejected"
        try:
            check_session(session, feeds, expected, f"at {sizes} in {dims}: {case}")
        except dynshape.ShapeError as error:
            assert "too small" in str(error), case
            found = dynshape.analyze(case.model.SerializeToString()).splitting
            enough = {n: found[n].overlap + 2 * found[n].step - 1 for n in network.dims}
            assert any(dims[n] < enough[n] <= found[n].least_bucket for n in enough), case
            return "too small"
    return "one graph" if session.stats().compiles == 1 else "several graphs"


def test_random_networks_of_windows():
    outcomes = Counter(map(outcome_of_random_network, range(45)))
    assert outcomes["one graph"] >= 40, outcomes


@pytest.mark.parametrize(
    "nodes",
    [
        'p = Pad<mode="reflect">(x, [0,0,3,0,0,3]); y = Conv(p, float[2,2,7])',
        "p = Concat<axis=2>(float[1,2,4], x); y = Conv<dilations=[2]>(p, float[2,2,3])",
        'y = Conv<auto_pad="SAME_UPPER", strides=[5]>(x, float[2,2,2])',
        "t = Transpose<perm=[1,2,0]>(x); y = STFT(t, 3, float[8])",
        "s = Shape(x); ones = Expand(1.0, s); seen = Conv<pads=[2,2]>(ones, float[2,2,5]);"
        "y = Mul(x, seen)",
        f"y = {CONV.format('x')}; same = Identity(x); fixed = Relu(float[3])",
        # A window on one input, while another is read in place.
        "z = Conv<pads=[2,4]>(x, float[2,2,5]);"
        'y = com.microsoft.FusedConv<activation="Tanh", pads=[2,0]>(x, float[2,2,1], float[2], z)',
        # Pre-emphasis, a repeated first frame, and borders that are mirrored by hand.
        f"f = {HEAD.format('x', 1)}; a = Slice(x, [1], [9999999999], [2]);"
        "b = Slice(x, [0], [-1], [2]); d = Sub(a, b); y = Concat<axis=2>(f, d)",
        f"c = {CONV.format('x')}; f = Gather<axis=2>(c, [0]); r = Tile(f, [1,1,2]);"
        "p = Concat<axis=2>(r, c); y = Conv(p, float[2,2,3])",
        f"c = {CONV.format('x')}; f = Slice(c, [2], [0], [2], [-1]); l = {TAIL.format('c', 3)};"
        "n = Neg(l); p = Concat<axis=2>(f, c, n); y = Conv(p, float[2,2,4])",
        # Assignment to a slice, as PyTorch's two exporters write it.
        f"{LENGTH}; s = Squeeze(n); e = Sub(s, 1); r = Range(2, e, 1); i = Unsqueeze(r, [1]);"
        't = Transpose(x); u = Slice(t, [0], [-3]); w = ScatterND<reduction="add">(t, i, u);'
        f"back = Transpose(w); y = {CONV.format('back')}",
        f"{LENGTH}; s = Squeeze(n); r = Range(1, s, 1); i = Reshape(r, [1,1,-1,1]);"
        "z = Mul(i, 0); tuples = Concat<axis=3>(z, z, i); u = Slice(x, [0,0], [1,-1], [1,2]);"
        "y = ScatterND(x, tuples, u)",
        # Framing by Gather, and overlap-add.
        f"{LENGTH}; s = Squeeze(n); e = Sub(s, 4); r = Range(0, e, 3); u = Unsqueeze(r, [1]);"
        "i = Add(u, [4,0,1]); y = Gather<axis=2>(x, i)",
        f"{LENGTH}; s = Squeeze(n); e = Sub(s, 3); r = Range(1, e, 2); u = Unsqueeze(r, [1]);"
        "w = Range(0, 3, 1); i = Add(u, w); y = Gather<axis=2>(x, i)",
        f"{LENGTH}; c = Conv<pads=[1,1]>(x, float[5,2,3]); t = Mul(n, [2]);"
        "s = Concat<axis=0>(t, [1]); y = Col2Im<strides=[2,1], pads=[1,0,2,0]>(c, s, [5,1])",
        f"{LENGTH}; s = Squeeze(n); f = Div(s, 4); e = Mul(f, 2); r = Range(0, e, 2);"
        "u = Unsqueeze(r, [1]); i = Add(u, [0,1,2,3]); flat = Reshape(i, [1,1,-1]);"
        "all = Expand(flat, [1,2,1]); m = Add(e, [2]); size = Concat<axis=0>([1,2], m);"
        "z = ConstantOfShape(size); end = Mul(f, [4]); cut = Slice(x, [0], end, [2]);"
        'y = ScatterElements<axis=2, reduction="add">(z, all, cut)',
        f"{LENGTH}; s = Squeeze(n); e = Add(s, 2); all = Range(0, e, 1); r = Range(0, s, 1);"
        "u = Unsqueeze(r, [1]); i = Add(u, [0,2]); f = Gather(all, i); flat = Reshape(f, [-1,1]);"
        "m = Add(n, [2]); z = ConstantOfShape(m); t = Transpose(x); frames = Reshape(t, [-1]);"
        'y = ScatterND<reduction="add">(z, flat, frames)',
        # Padding to a multiple, with zeros in front or with the last frame behind.
        f"{LENGTH}; m = Neg(n); k = Mod(m, [4]); s = Concat<axis=0>([1,2], k);"
        f"z = ConstantOfShape(s); p = Concat<axis=2>(z, x); {IN_BLOCKS.format('y', 'p', 4)}",
        f"{LENGTH}; m = Neg(n); k = Mod(m, [4]); s = Concat<axis=0>([1,2], k);"
        f"l = {TAIL.format('x', 1)}; z = Expand(l, s); p = Concat<axis=2>(x, z);"
        + IN_BLOCKS.format("y", "p", 4),
    ],
)
def test_every_size_through_one_graph(nodes):
    stats = serve(Case(SIGNAL, nodes), *({"n": n} for n in range(12, 60)), dims={"n": 16})
    assert stats.compiles == 1


def test_blocks_and_windows_inside_a_branch_keep_their_phase():
    case = Case(
        f"{SIGNAL}, float[1] gain",
        f"""c = Conv<pads=[1,0]>(x, float[2,2,2]); on = Greater(gain, [0.0]);
        y = If(on) <then_branch = a () => (float[?,?,?] t) {{{IN_BLOCKS.format("t", "c", 2)}}},
        else_branch = b () => (float[?,?,?] e) {{{IN_BLOCKS.format("d", "c", 2)};
        e = {CONV.format("d")}}}>""",
        values={"gain": (-1, 1)},
    )
    assert serve(case, *({"n": n} for n in range(18, 60, 2)), dims={"n": 16}).compiles == 1


def test_tiles_overlap_no_more_than_the_window():
    # Each cut costs two positions on either side: 14 + 12 + 12 + 14.
    assert serve(TWO_CONVS, {"n": 52}, dims={"n": 16}).buckets[0].runs == 4
    assert serve(TWO_CONVS, {"n": 53}, dims={"n": 16}).buckets[0].runs == 5


def test_tiles_have_the_sizes_that_the_model_takes():
    assert serve(PYRAMID, {"n": 48}, {"n": 200}, dims={"n": 40}).compiles == 1
    with pytest.raises(dynshape.ShapeError, match="rejects"):
        session_for(PYRAMID.model, dims={"n": 40}).run(None, {"x": np.ones((1, 2, 100), "f")})


def test_a_resize_to_the_size_of_a_skip_connection():
    case = Case(
        SIGNAL,
        """low = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>(x); s = Shape(x);
        high = Resize(low, "", "", s); y = Add(x, high)""",
    )
    assert serve(case, {"n": 16}, {"n": 50}, dims={"n": 15}).compiles == 1
    with pytest.raises(dynshape.ShapeError, match="Resize node 'high' reads from places"):
        serve(case, {"n": 51}, dims={"n": 15})


def test_the_maximum_of_a_dim_that_follows_bounds_the_tiles():
    case = Case(
        "float[1,2,n] x, float[1,2,m] fine",
        f'high = Resize(x, "", [1.0,1,2]); sum = Add(high, fine); y = {CONV.format("sum")}',
    )
    stats = serve(case, {"n": 11, "m": 22}, {"n": 45, "m": 90}, dims={"n": 16, "m": 20})
    assert stats.compiles == 1


@pytest.mark.parametrize(
    ("nodes", "culprit"),
    [
        ("g = GlobalAveragePool(c); s = Mul(c, g); y = CumSum(s, 2)", "y"),
        ("y = Softmax(c)", "y"),
        ("s = Softmax(c); y = InstanceNormalization(s, float[2], float[2])", "s"),
        ("y = CumSum(c, 2)", "y"),
        ('y = Pad<mode="wrap">(c, [0,0,1,0,0,1])', "y"),
        ("y = Slice(c, [-3], [100000], [2])", "y"),
        ("y = Slice(c, [-1], [-1000000000000], [2], [-1])", "y"),
        ("y = Concat<axis=2>(c, c)", "y"),
        ("y, places = MaxPool<kernel_shape=[2]>(c)", "y"),
        ('y = Resize<coordinate_transformation_mode="align_corners">(c, "", [1.0,1,2])', "y"),
        ("n = Size(c); f = Cast<to=1>(n); y = Div(c, f)", "y"),
        ("t = Transpose<perm=[0,2,1]>(c); y = MatMul(t, c)", "y"),
        ("noise = RandomNormalLike(c); y = Add(c, noise)", "noise"),
        ("noise = RandomNormal<shape=[2,1]>(); y = Add(c, noise)", "noise"),
        (f"{ONE_OF_TWO}; y = Slice(c, k, end, [1])", "y"),
        (f"{ONE_OF_TWO}; gain = Slice(float[2], k, end); y = Mul(c, gain)", "gain"),
        (f"{LENGTH}; f = Flatten(c); end = Add(n, [1]); y = Slice(f, [1], end, [1])", "y"),
        (
            f"{LENGTH}; f = Flatten(c); less = Sub([1], n); p = Concat<axis=0>([0,-1,0], less);"
            "y = Pad(f, p)",
            "y",
        ),
        (
            f"{ONE_OF_TWO}; a = Concat<axis=0>(k, [1]); b = Concat<axis=0>(end, [9999999999]);"
            "y = Slice(c, a, b, [1,2])",
            "y",
        ),
        (f"{LENGTH}; k = Div(n, [3]); y = Tile(float[3], k)", "y"),
        (f"f = {HEAD.format('c', 1)}; y = Sub(c, f)", "f"),
        (f"f = {HEAD.format('c', 2)}; y = Concat<axis=2>(c, f)", "f"),
        (f"f = {HEAD.format('c', 1)}; y = Concat<axis=2>(f, c, f)", "f"),
        (
            f"f = {HEAD.format('c', 1)}; l = {TAIL.format('c', 1)}; s = Add(f, l);"
            "y = Concat<axis=2>(s, c)",
            "l",
        ),
        ("f = Gather<axis=2>(c, [0,-1]); y = Concat<axis=2>(f, c)", "f"),
        (
            f"{LENGTH}; s = Squeeze(n); r = Range(0, s, 1); i = Sub(r, 1);y = Gather<axis=2>(c, i)",
            "y",
        ),
        (  # Only the shape of the Slice is read, and the result has time on a merged axis.
            "f = Reshape(c, [-1,1]); d = Slice(f, [1], [9999999999]); s = Shape(d);"
            "z = ConstantOfShape(s); y = Concat<axis=1>(f, f)",
            "y",
        ),
        (
            f"""y = Loop(40, "", c) <body = b (int64 i, bool on, float[1,2,?] v)
            => (bool go, float[1,2,?] u) {{go = Identity(on); {IN_BLOCKS.format("t", "v", 2)};
            {IN_BLOCKS.format("w", "t", 4)}; s = Shape(v); u = Reshape(w, s)}}>""",
            "y",
        ),
        ("s = Shape<start=2>(c); half = Div(s, 2); y = Slice(c, half, s, [2])", "y"),
    ],
)
def test_a_global_node_is_named(nodes, culprit):
    case = Case(SIGNAL, f"c = {CONV.format('x')}; {nodes}", opset=19)
    with pytest.raises(dynshape.ShapeError, match=f"cannot be split: the \\w+ node '{culprit}'"):
        session_for(case.model, dims={"n": 16}).run(None, {"x": np.ones((1, 2, 40), "f")})
    splitting = dynshape.analyze(case.model.SerializeToString()).splitting["n"]
    assert (splitting.way, splitting.node) == ("none", culprit)


@pytest.mark.parametrize(
    "noise",
    ["RandomNormal<shape=[2]>()", "RandomUniformLike(float[2])", "Dropout(float[2], 0.5, bool{1})"],
)
def test_rows_that_share_random_numbers_are_not_cut(noise):
    case = Case("float[n,2] x", f"noise = {noise}; y = Add(x, noise)")
    with pytest.raises(dynshape.ShapeError, match="'noise' would draw other numbers"):
        session_for(case.model, dims={"n": 16}).run(None, {"x": np.ones((40, 2), "f")})


def test_a_window_on_one_axis_does_not_hide_an_offset_on_another():
    case = Case(
        "float[n,400] x, float[past] p",
        """n = Shape<end=1>(x); m = Shape(p); e = Add(n, m); a = Concat<axis=0>([1], n);
        b = Concat<axis=0>([9999999999], e); y = Slice(x, a, b, [0,1])""",
    )
    with pytest.raises(dynshape.ShapeError, match="cannot be split: the Slice node 'y'"):
        serve(case, {"n": 17, "past": 3}, dims={"n": 16, "past": 16})


def test_a_bucket_that_is_too_small_says_which_would_do():
    with pytest.raises(dynshape.ShapeError, match=r"too small .* overlap by 4, .* bucket of 5"):
        serve(TWO_CONVS, {"n": 30}, dims={"n": 4})
    assert serve(TWO_CONVS, {"n": 30}, dims={"n": 5}).compiles == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"dims": {"h": "adaptive:16", "w": "adaptive:24"}},
        {"dims": {"h": "auto:16", "w": [12, 24]}},
        {"dims": None, "buckets": [{"h": 16, "w": 24}, {"h": 24, "w": 16}]},
        {"dims": {"h": 16, "w": 24}, "merge": True},
    ],
)
def test_two_dims_with_any_kind_of_bucket(settings):
    conv = "Conv<pads=[1,1,1,1]>({}, float[2,2,3,3], float[2])"
    case = Case("float[1,2,h,w] x", f"c = {conv.format('x')}; y = {conv.format('c')}")
    requests = {"h": 41, "w": 67}, {"h": 70, "w": 30}
    assert serve(case, *requests, **settings).compiles <= len(settings.get("buckets", [1]))


def test_the_tiles_of_one_request_share_runs():
    conv = "Conv<pads=[1,1,1,1]>({}, float[2,2,3,3], float[2])"
    case = Case("float[b,2,h,w] x", f"c = {conv.format('x')}; y = {conv.format('c')}")
    stats = serve(case, {"b": 1, "h": 28, "w": 52}, dims={"b": 8, "h": 16, "w": 16}, merge=True)
    assert [each.runs for each in stats.buckets] == [1]  # Two rows of four tiles.


def test_overflow_error_tiles_nothing():
    with pytest.raises(dynshape.ShapeError, match="over its largest bucket, 16"):
        serve(TWO_CONVS, {"n": 17}, dims={"n": 16}, overflow="error")


def test_explain_gives_the_window_and_its_cost():
    explanation = dynshape.analyze(TWO_CONVS.model.SerializeToString(), {"n": 16})
    found = explanation.splitting["n"]
    assert (found.way, found.window, found.overlap, found.cost) == ("tiles", 5, 4, 16 / 12)
    assert "a window of 5; tiles overlap by 4; 1.33 times the work" in str(explanation)
    found = dynshape.analyze(PYRAMID.model.SerializeToString()).splitting["n"]
    assert (found.window, found.overlap, found.step, found.least_bucket) == (24, 16, 8, 32)
    assert serve(PYRAMID, {"n": 104}, dims={"n": found.least_bucket}).compiles == 1


def test_a_tiled_request_holds_little_more_than_its_result():
    session = session_for(TWO_CONVS.model, dims={"n": 4096})
    x = np.ones((1, 2, 400_000), np.float32)
    session.run(None, {"x": x})
    tracemalloc.start()
    try:
        session.run(None, {"x": x})
        assert tracemalloc.get_traced_memory()[1] < 1.2 * x.nbytes
    finally:
        tracemalloc.stop()
