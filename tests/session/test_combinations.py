"""`buckets=` and `while_compiling=`."""

import pickle
import threading

import numpy as np
import pytest

import dynshape
from dynshape import ConfigError, ShapeError
from dynshape._runtime.compiling import Backend
from tests.models import centring, check, detector, floats, model, plain
from tests.session.test_adaptive import settle, sizes_of
from tests.session.test_branches import MERGED
from tests.session.test_fallbacks import STRETCH

PAGE = model("g (float[b, h, w] x) => (float[b, 1, 1] y) { y = ReduceMean<axes = [1, 2]>(x) }", 13)
TURNED = [{"h": 8, "w": 16}, {"h": 16, "w": 8}, {"h": 4, "w": 4}]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((7, 9), (8, 16)), ((9, 7), (16, 8)), ((1, 4), (4, 4)), ((5, 16), (8, 16))],
)
def test_the_cheapest_combination_that_fits_is_used(shape, expected):
    session = dynshape.InferenceSession(PAGE, buckets=TURNED, dims={"b": 2, "h": 99})
    check(session, plain(PAGE), {"x": floats(1, *shape)})
    assert sizes_of(session) == [(2, *expected)]


def test_warmup_makes_only_the_combinations_and_a_pickle_keeps_them():
    session = dynshape.InferenceSession(
        PAGE, buckets=["h=8,w=16", {1: 16, "x:2": 8}], dims={0: [1, 2]}
    )
    session = pickle.loads(pickle.dumps(session))
    session.warmup()
    assert sorted(sizes_of(session)) == [(1, 8, 16), (1, 16, 8), (2, 8, 16), (2, 16, 8)]


def test_a_request_that_fits_each_dim_but_no_combination_overflows():
    feeds = {"x": floats(1, 12, 12)}
    with pytest.raises(ShapeError, match=r"is 12, over its largest bucket, .* the nearest entry"):
        dynshape.InferenceSession(PAGE, buckets=TURNED, overflow="error").run(None, feeds)
    check(dynshape.InferenceSession(PAGE, buckets=TURNED), plain(PAGE), feeds)
    with pytest.warns(dynshape.DynshapeWarning, match="so it grows"):
        check(dynshape.InferenceSession(PAGE, buckets=TURNED, overflow="grow"), plain(PAGE), feeds)


def test_a_batch_is_cut_to_the_combination_that_holds_its_length():
    session = dynshape.InferenceSession(centring(), buckets=[{0: 8, 1: 4}, {0: 2, 1: 16}])
    check(session, plain(centring()), {"x": floats(7, 10)})
    assert [(tuple(b.sizes.values()), b.runs) for b in session.stats().buckets] == [((2, 16), 4)]


def decoding(step):
    return {"x": floats(1, 2, 4), "cache": floats(1, step, 4), "cached": np.array([step > 1])}


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    ("source", "request_of"),
    [
        (PAGE, lambda n: {"x": floats(n % 3 + 1, n, 20 - n)}),
        (MERGED, decoding),
        (STRETCH, lambda n: {"x": np.abs(floats(1, 2, n + 8, seed=n))}),
    ],
    ids=["one graph", "branches", "stages"],
)
def test_what_an_adaptive_session_has_learnt_can_be_frozen(source, request_of):
    def serve(**keywords):
        session = dynshape.InferenceSession(source, **keywords)
        for size in (1, 9, 4, 15, 2):
            check(session, plain(source), request_of(size))
            settle()
        return [bucket.sizes for bucket in session.stats().buckets]

    learnt = serve()
    assert all(sizes in learnt for sizes in serve(buckets=learnt))


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        ({"h": 8}, "is a list of combinations"),
        ([8], r"buckets\[0\] must map dims to sizes"),
        ([{"h": [8, 16]}], "not a whole number"),
        ([{"hight": 8}], r"buckets\[0\]\['hight'\]: no dim is 'hight'"),
        ([{"h": 8}, {"w": 8}], "no entry has a size for each of h, w"),
        (["h:8"], "is not NAME=BUCKETS"),
    ],
)
def test_bad_buckets_are_named(buckets, message):
    with pytest.raises(ConfigError, match=message):
        dynshape.InferenceSession(PAGE, buckets=buckets)


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("dims", [None, 16])
@pytest.mark.parametrize(
    ("source", "feeds"),
    [
        (PAGE, {"x": floats(2, 5, 7)}),
        (MERGED, decoding(3)),
        (detector(), {"image": floats(1, 3, 9, 11)}),
        (STRETCH, {"x": np.abs(floats(1, 2, 7))}),
    ],
    ids=["one graph", "branches", "split", "data"],
)
def test_no_request_waits_for_a_compile(monkeypatch, source, feeds, dims):
    compile_, allowed, compilers = Backend.compile, threading.Event(), set()

    def held(self, job):
        compilers.add(threading.current_thread())
        assert allowed.wait(60)
        return compile_(self, job)

    monkeypatch.setattr(Backend, "compile", held)
    session = dynshape.InferenceSession(
        source, dims=dims and {2 - (source is MERGED): dims}, while_compiling="cpu"
    )
    for _ in range(2):
        check(session, plain(source), feeds)
    assert (session.stats().cpu_runs, session.stats().compiles) == (2, 0)
    allowed.set()
    for _ in range(2):  # A later stage learns its sizes only when the earlier ones have run.
        settle()
        check(session, plain(source), feeds)
    before = session.stats().cpu_runs
    check(session, plain(source), feeds)
    assert session.stats().cpu_runs == before <= 3
    assert threading.current_thread() not in compilers


def test_the_cpu_is_refused_at_construction_where_it_is_forbidden():
    with pytest.raises(ConfigError, match=r"while_compiling=.cpu..*strict"):
        dynshape.InferenceSession(PAGE, while_compiling="cpu", padding="strict")
    with pytest.raises(ConfigError, match="while_compiling is one of 'wait', 'cpu'"):
        dynshape.InferenceSession(PAGE, while_compiling="gpu")


BROADCAST = model("g (float[m] x, float[n] z) => (y) { sum = Add(x, z) y = Softmax(sum) }")


def test_the_buckets_of_dims_that_are_one_in_some_requests_can_be_frozen():
    def serve(**keywords):
        session = dynshape.InferenceSession(BROADCAST, **keywords)
        for m, n in ((9, 9), (1, 7), (9, 1)):
            check(session, plain(BROADCAST), {"x": floats(m), "z": floats(n)})
        return [bucket.sizes for bucket in session.stats().buckets]

    learnt = serve()
    assert all(sizes in learnt for sizes in serve(buckets=learnt))


@pytest.mark.parametrize(("small", "large"), [("x", "z"), ("z", "x")])
def test_a_maximum_does_not_pass_through_a_tie_that_the_request_breaks(small, large):
    session = dynshape.InferenceSession(BROADCAST, dims={f"{small}:0": 4})
    check(session, plain(BROADCAST), {small: floats(1), large: floats(5)})
    with pytest.raises(ShapeError, match="is 5, over its largest bucket"):
        session.run(None, {small: floats(5), large: floats(1)})
