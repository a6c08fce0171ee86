"""A session under the strains of a server: interrupts, requests that are too large, and exit."""

import gc
import threading
from pathlib import Path

import numpy as np
import pytest

import dynshape
from dynshape._serve.execute import Execution
from tests.models import assert_same, centring, check, floats, model, plain
from tests.runtime.kit import finish, start
from tests.runtime.test_interrupts import interrupted
from tests.state.decoders import one_thread

PACKAGE = Path(dynshape.__file__).parent
EXECUTOR = (str(PACKAGE / "_serve"), str(PACKAGE / "_session"))

TWO_SUMS = model("""
    g (float[b, s] x, float[b, 1] h, float[b, 1] c, float[b, p] old, float[b, p] older)
        => (y, hn, cn, new, newer) {
        m = ReduceMax<axes = [1]>(x)  hn = Add(h, m)  cn = Add(c, m)  y = Sub(h, c)
        new = Concat<axis = 1>(old, x)  newer = Concat<axis = 1>(older, x)
    }""")
CACHES = model("""
    g (float[b, s] x, float[b, p] old, float[b, p] older) => (y, new, newer) {
        new = Concat<axis = 1>(old, x)  newer = Concat<axis = 1>(older, x)  y = Relu(x)
    }""")
PAIRS = {"old": "new", "older": "newer"}


@pytest.fixture(autouse=True)
def no_finalizers():
    """One that runs in the midst of a test would swallow its interrupt."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def on_another_thread(work):
    outcome = []
    thread = threading.Thread(target=lambda: outcome.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    assert outcome, "It hangs."
    return outcome[0]


@pytest.mark.parametrize(("merge", "kind"), [(False, KeyboardInterrupt), (True, TimeoutError)])
def test_an_interrupt_anywhere_in_a_call_leaves_the_session_working(merge, kind):
    dims, seen, kept = {"batch": 2, "seq": [4, 8, 16]}, set(), []
    session = dynshape.InferenceSession(
        centring(), one_thread(), dims=dims, merge=merge, max_loaded=2
    )
    requests = [{"x": floats(rows, n)} for rows, n in [(1, 3), (3, 7), (1, 12)]]
    expected = [plain(centring()).run(None, each) for each in requests]

    def work():
        return [*(session.run(None, each) for each in requests), *session.run_many(None, requests)]

    while True:
        kept.append(kind())  # An error keeps its traceback, and so every frame, as a REPL does.
        if not interrupted(work, kept[-1], seen, EXECUTOR):
            break
        for results, wanted in zip(on_another_thread(work), expected * 2, strict=True):
            assert_same(results, wanted)
    assert len(kept) > 50


def test_an_interrupt_anywhere_in_a_step_leaves_the_state_before_or_after_it():
    state, seen = {"h": "hn", "c": "cn"} | PAIRS, set()
    dims = {"b": 1, "s": 2, "p": 2048}
    stream = dynshape.InferenceSession(TWO_SUMS, one_thread(), dims=dims, state=state).stream()
    feeds = {"x": np.ones((1, 1), np.float32)}
    stream.run(None, feeds)
    while interrupted(lambda: stream.run(None, feeds), KeyboardInterrupt(), seen, EXECUTOR):
        now = on_another_thread(lambda: stream.state)
        assert now["h"].item() == now["c"].item() == now["old"].sum() == now["older"].shape[1]
    assert len(seen) > 30


@pytest.mark.parametrize("change", [lambda s: s.select([1, 0]), lambda s: s.truncate(2)])
def test_an_interrupt_tears_neither_select_nor_truncate(change):
    dims, seen = {"b": 2, "s": 4, "p": 8}, set()
    session = dynshape.InferenceSession(CACHES, one_thread(), dims=dims, state=PAIRS)
    while True:
        stream = session.stream()
        stream.run(None, {"x": floats(2, 3)})
        fell = interrupted(lambda: change(stream), KeyboardInterrupt(), seen, EXECUTOR)  # noqa: B023
        stream.run(None, {"x": floats(2, 1)})
        np.testing.assert_array_equal(*stream.state.values())
        if not fell:
            break
    assert len(seen) > 5


@pytest.fixture
def little_memory(monkeypatch):
    """A graph for more than 1000 positions fails as it runs."""
    call = Execution._call

    def limited(execution, *arguments):
        if execution.graph.job.sizes["seq"] > 1000:
            raise MemoryError
        return call(execution, *arguments)

    monkeypatch.setattr(Execution, "_call", limited)


@pytest.mark.parametrize("merge", [False, True])
def test_a_request_that_is_too_large_fails_alone(little_memory, tmp_path, merge):
    oracle = plain(centring())
    for sends_it in (True, False):  # The second session finds its graph in the cache.
        session = dynshape.InferenceSession(centring(), merge=merge, cache_dir=tmp_path)
        check(session, oracle, {"x": floats(1, 5)})
        if sends_it:
            with pytest.raises(MemoryError):
                session.run(None, {"x": floats(1, 5000)})
            futures = [session.submit(None, {"x": floats(1, n)}) for n in (3, 6000, 4, 90)]
            assert [bool(each.exception(60)) for each in futures] == [False, True, False, False]
        for length in (100, 900, 5):
            check(session, oracle, {"x": floats(1, length)})
        assert all(each.sizes["seq"] <= 1000 for each in session.stats().buckets if each.loaded)


@pytest.mark.parametrize("merge", [False, True])
def test_a_billion_rows_are_refused_at_once(merge):
    session = dynshape.InferenceSession(centring(), dims={"batch": 2, "seq": 4}, merge=merge)
    with pytest.raises(dynshape.ShapeError, match="pieces, and the limit is 1000000"):
        session.run(None, {"x": np.broadcast_to(np.float32(1), (10**9, 4))})


def test_a_billion_positions_are_not_tiled_without_end():
    source = model("g (float[1, 1, n] x) => (y) { y = MaxPool<kernel_shape = [3]>(x) }")
    with pytest.raises(dynshape.ShapeError, match="more than 1000000 tiles"):
        feeds = {"x": np.broadcast_to(np.float32(1), (1, 1, 10**9))}
        dynshape.InferenceSession(source, dims={"n": 16}).run(None, feeds)


def test_merging_with_few_graphs_and_no_waiting_settles():
    session = dynshape.InferenceSession(
        centring(), one_thread(), merge=True, while_compiling="cpu", max_loaded=2
    )
    lengths, compiles = np.random.default_rng(0).integers(1, 40, 150), []
    for _ in range(2):
        for length in lengths:
            session.run(None, {"x": floats(1, length)})
            for thread in threading.enumerate():
                if thread.name == "dynshape-compile":
                    thread.join(60)
        compiles.append(session.stats().compiles)
    assert compiles[1] - compiles[0] <= 3


def test_work_that_a_server_thread_starts_ends_cleanly_after_the_main_thread(tmp_path):
    (tmp_path / "model.onnx").write_bytes(centring())
    code = """
        import threading, numpy as np, dynshape
        session = dynshape.InferenceSession("model.onnx", while_compiling="cpu")
        feeds = {"x": np.ones((1, 3), np.float32)}
        def handle():
            session.run(None, feeds)
            print([each.daemon for each in threading.enumerate() if "dynshape" in each.name])
        def outlive():
            threading.main_thread().join()
            print(session.submit(None, feeds).result(60)[0].shape)
        (thread := threading.Thread(target=handle, daemon=True)).start()
        thread.join()
        threading.Thread(target=outlive).start()
    """
    output = finish(start(code, cwd=tmp_path))
    assert "True" not in output and "(1, 3)" in output
