"""Dims that nobody set: a graph is compiled only when it pays."""

import math
import threading

import numpy as np
import pytest

import dynshape
from benchmarks import replay
from dynshape._runtime.compiling import Backend
from dynshape._serve.learner import Learner, Part, Space
from tests.models import centring, check, encoder, floats, model, plain, tokens

STRIDED = model(
    "g (float[1, n] x) => (float[1, 1] y) <int64[2] s = {-1, 24}> "
    "{ r = Reshape(x, s) y = ReduceMean(r) }"
)


def settle():
    for thread in threading.enumerate():
        if thread.name == "dynshape-compile":
            thread.join(60)


@pytest.fixture
def price(monkeypatch):
    """Sets the seconds that each compile is said to have taken."""
    compile_ = Backend.compile

    def set_to(seconds):
        def priced(self, job):
            object.__setattr__(compiled := compile_(self, job), "seconds", seconds)
            return compiled

        monkeypatch.setattr(Backend, "compile", priced)

    return set_to


def sizes_of(session, loaded=False):
    return [tuple(b.sizes.values()) for b in session.stats().buckets if b.loaded or not loaded]


def seconds(n):
    return 1e-3 + 1e-4 * n


def test_a_tighter_graph_comes_once_it_would_have_saved_a_compile():
    def graphs(count):
        return replay.adaptive([(500,), *[(100,)] * count], seconds, 4.0, [math.inf])[1]

    assert graphs(90) == [(500,)]  # Each request wastes 0.04 s.
    assert graphs(130) == [(500,), (100,)]


def test_a_request_waits_for_a_compile_if_that_is_quicker_than_its_padded_run():
    def graphs(price, *lengths):
        return replay.adaptive([(n,) for n in lengths], seconds, price, [math.inf])[1]

    assert graphs(1, 50_000, 50_000, 100) == [(50_000,), (100,)]
    assert graphs(10, 50_000, 50_000, 100) == [(50_000,)]
    assert graphs(1, 50_000, 100) == [(50_000,)]  # Its first run may have been the compile.


def test_a_slow_compiler_gets_fewer_graphs():
    _, requests = replay.TRAFFIC[0].read()
    counts = [len(replay.adaptive(requests, seconds, p, [512])[1]) for p in (0.01, 1, 85)]
    assert counts[0] > counts[1] > counts[2] == 2


def test_a_size_that_keeps_growing_takes_few_compiles():
    requests = [(n,) for n in range(1, 2000)]
    assert len(replay.adaptive(requests, seconds, 85, [math.inf])[1]) <= math.log2(2000)


def test_one_graph_holds_tall_and_wide_requests_only_if_a_compile_costs_more_than_a_run_of_it():
    def last_graph(price):
        requests = [(3000, 100), (100, 3000)]
        return replay.adaptive(requests, lambda h, w: 1e-6 * h * w, price, [3000, 3000])[1][-1]

    assert last_graph(85) == (3000, 3000)
    assert last_graph(1) == (100, 3000)


def test_graphs_past_the_first_few_must_save_more():
    def buys(others):
        learner = Learner(Space([True], [math.inf], None, math.prod))
        learner.timings.compiles.append(4.0)
        for _ in range(150):  # Each wastes 0.04 s.
            learner.served((100,), seconds(500), 500.0, 1)
        return any(learner.tighter([(500 + n,) for n in range(1 + others)]))

    assert buys(others=2)
    assert not buys(others=5)


def test_a_full_pool_settles_and_still_follows_a_change_of_traffic():
    rng = np.random.default_rng(0)
    steady = [(int(n),) for n in rng.integers(500, 1000, 1500)]
    early, late = (replay.adaptive(steady[:n], seconds, 0.01, [1000], 4)[1] for n in (300, 1500))
    assert len(late) <= len(early) + 1 <= 10
    assert replay.adaptive(steady + [(7,)] * 1500, seconds, 0.01, [1000], 4)[1][-1] == (7,)


def test_a_batch_is_cut_over_the_graphs_that_exist():
    learner = Learner(Space([True, True], [math.inf] * 2, 0, math.prod))
    learner.timings.fastest = {400.0: 0.41, 200.0: 0.21}
    graphs = [(4, 100), (2, 100), (16, 100), (6, 50)]
    assert learner.way((6, 80), graphs)[1] == [Part((4, 100), 4, 1), Part((2, 100), 2, 1)]
    assert learner.way((6, 101), graphs) == (math.inf, [])


def test_a_constant_size_has_no_padding():
    session = dynshape.InferenceSession(encoder())
    for _ in range(3):
        check(session, plain(encoder()), tokens(3, 9))
    assert (sizes_of(session), session.stats().padding_waste) == ([(3, 9)], 1)


def test_after_a_warm_up_no_request_waits_and_a_constant_size_ends_with_no_padding(monkeypatch):
    session, compile_, compilers = (
        dynshape.InferenceSession(centring(), dims={0: 1, 1: "adaptive:60000"}),
        Backend.compile,
        [],
    )
    session.warmup()
    assert sizes_of(session) == [(1, 60000)]

    def noted(self, job):
        compilers.append(threading.current_thread())
        return compile_(self, job)

    monkeypatch.setattr(Backend, "compile", noted)
    feeds = {"x": floats(1, 320)}
    for _ in range(100_000):
        session.run(None, feeds)
        if compilers:
            break
    settle()
    check(session, plain(centring()), feeds)
    assert session.stats().buckets[-1].sizes["seq"] == 320 and session.stats().buckets[-1].runs
    assert threading.current_thread() not in compilers


@pytest.mark.parametrize("source", [encoder(), centring()], ids=["encoder", "centring"])
def test_any_traffic_gets_right_answers_from_few_graphs(price, source):
    price(85)
    session, oracle = dynshape.InferenceSession(source), plain(source)
    for batch, length in np.random.default_rng(0).integers(1, [9, 200], (60, 2)):
        feeds = (
            tokens(batch, length) if len(oracle.get_inputs()) > 1 else {"x": floats(batch, length)}
        )
        check(session, oracle, feeds)
    assert session.stats().compiles <= 3


def test_room_to_grow_keeps_to_sizes_that_the_model_takes(price):
    price(85)
    session = dynshape.InferenceSession(STRIDED, dims={"n": "adaptive:1000"}, overflow="error")
    for count in (2, 5, 3, 40, 41):
        check(session, plain(STRIDED), {"x": floats(1, 24 * count)})
    assert all(size % 24 == 0 and size <= 1000 for (size,) in sizes_of(session))
    with pytest.raises(dynshape.ShapeError, match="over its largest bucket, 1000"):
        session.run(None, {"x": floats(1, 1008)})


def test_a_bucket_that_the_device_refuses_gives_way_to_a_smaller_one(price, monkeypatch):
    price(85)
    compile_ = Backend.compile

    def small_device(self, job):
        if job.sizes["seq"] > 50:
            raise dynshape.ProviderError("too large")
        return compile_(self, job)

    monkeypatch.setattr(Backend, "compile", small_device)
    session = dynshape.InferenceSession(centring())
    for length in (10, 45, 50):
        check(session, plain(centring()), {"x": floats(1, length)})
    with pytest.raises(dynshape.ProviderError, match="too large"):
        session.run(None, {"x": floats(1, 51)})


@pytest.mark.parametrize("most", [None, 4])
def test_the_pool_is_bounded_even_where_compiles_are_free(price, most):
    price(0)
    session = dynshape.InferenceSession(centring(), dims={0: 1}, max_loaded=most)
    for length in np.random.default_rng(0).integers(1, 5000, 150):
        session.run(None, {"x": floats(1, length)})
        settle()
        assert len(sizes_of(session, loaded=True)) <= (most or 16)
    assert session.stats().compiles <= 50


def test_a_huge_request_is_not_cut_into_crumbs():
    source = model("g (float[n] x) => (float[n] y) { y = Relu(x) }")
    session = dynshape.InferenceSession(source)
    for size in (1, 1_000_000):
        check(session, plain(source), {"x": floats(size)})
    assert sum(bucket.runs for bucket in session.stats().buckets) == 2


def test_a_restart_goes_on_from_the_cache(price, tmp_path):
    price(85)
    for lengths, compiles in [((20, 90, 50), 2), ((70, 3, 85), 0)]:
        session = dynshape.InferenceSession(centring(), cache_dir=tmp_path)
        for length in lengths:
            check(session, plain(centring()), {"x": floats(1, length)})
        assert session.stats().compiles == compiles


def test_threads_that_miss_together_share_a_compile(price):
    price(85)
    session, start = dynshape.InferenceSession(centring()), threading.Barrier(8)

    def serve():
        start.wait()
        check(session, plain(centring()), {"x": floats(2, 30)})

    threads = [threading.Thread(target=serve) for _ in range(8)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert (session.stats().runs, session.stats().compiles) == (8, 1)


def test_a_batch_is_cut_by_its_real_size_when_another_dim_is_rounded_up(price):
    price(85)
    source = model(
        """g (float[b, n] x, float[b, m] z) => (y) <int64[1] from = {0}, int64[1] axis = {1}> {
            to = Shape<start = 1>(z)  head = Slice(x, from, to, axis)  y = Add(head, z)
        }"""
    )
    session = dynshape.InferenceSession(source, dims={"m": 8})  # It holds no n below 8.
    for batch in (4, 9, 10, 0, 13):
        check(session, plain(source), {"x": floats(batch, 7), "z": floats(batch, 5)})
    assert session.stats().compiles == 1


def test_a_stored_graph_past_the_maximum_is_left_alone(tmp_path):
    for dims, length in [(None, 500), ({1: "adaptive:16"}, 5)]:
        session = dynshape.InferenceSession(centring(), dims=dims, cache_dir=tmp_path)
        check(session, plain(centring()), {"x": floats(1, length)})
    assert sizes_of(session) == [(1, 5)]


def test_sizes_that_are_multiples_of_a_long_frame_are_no_fallback(price):
    price(85)
    source = model(
        "g (float[n] x) => (y) <int64[2] s = {-1, 1000}> { r = Reshape(x, s) y = Softmax(r) }"
    )
    session = dynshape.InferenceSession(source, padding="strict")
    for frames in (3, 5, 4, 11, 7):
        check(session, plain(source), {"x": floats(1000 * frames)})
    assert session.stats().compiles == 2
