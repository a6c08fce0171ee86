"""Lists of requests, calls that wait together, and the other settings of a merging session."""

import multiprocessing
import os
import pickle
import queue
import threading
import tracemalloc

import numpy as np
import onnxruntime as ort
import pytest

import dynshape
from dynshape._runtime import RUN_ERRORS
from dynshape._serve.execute import Execution
from dynshape._serve.queue import Queue
from dynshape._serve.sharing import Sharing
from tests.merging.kit import check_many, graph_runs, merging
from tests.models import assert_same, centring, check, encoder, floats, model, plain, shares, tokens
from tests.runtime.kit import posix_only

ONE_GRAPH = {"batch_size": 1, "sequence_length": 64}
TEXTS = [tokens(1, n) for n in (10, 30, 4, 17, 25, 12, 2, 28)]  # They fill two rows exactly.
PATIENCE = 60


def buckets(session):
    return {tuple(each.sizes.values()): each.runs for each in session.stats().buckets}


class Busy:
    """Holds the first run of a session until other calls have queued behind it."""

    def __init__(self, monkeypatch, processors=1):
        self.began, self.go = threading.Event(), threading.Event()
        self.batches, self._queued = [], threading.Semaphore(0)
        launch, serve, look = Execution.launch, Sharing.serve, Queue._next_batch
        seen = set()

        def held(execution, *arguments):
            if not self.began.is_set():
                self.began.set()
                self.batches.append(1)
                self._queued.release()
                assert self.go.wait(PATIENCE)
            return launch(execution, *arguments)

        def listed(sharing, pieces):
            self.batches += [len(pieces)] * self.began.is_set()
            serve(sharing, pieces)

        def counted(waiting):
            for _ in range(len(set(waiting.calls) - seen) * self.began.is_set()):
                self._queued.release()
            seen.update(waiting.calls)
            return look(waiting)

        monkeypatch.setattr(Execution, "launch", held)
        monkeypatch.setattr(Sharing, "serve", listed)
        monkeypatch.setattr(Queue, "_next_batch", counted)
        monkeypatch.setattr(os, "cpu_count", lambda: processors)

    def queue(self, call, *arguments):
        """Make a call that ends up in the queue, from a thread of its own."""
        outcome = queue.Queue()

        def work():
            try:
                outcome.put(call(*arguments))
            except Exception as error:
                outcome.put(error)

        threading.Thread(target=work).start()
        assert self._queued.acquire(timeout=PATIENCE) and self.began.wait(PATIENCE)
        return outcome


def test_stats_count_requests_and_runs_of_graphs():
    session = merging(encoder(), ONE_GRAPH)
    check_many(session, encoder(), TEXTS)
    stats = session.stats()
    assert (stats.runs, stats.compiles, graph_runs(session)) == (8, 1, 2)
    assert stats.padding_waste == 1


def test_the_rows_of_one_request_are_packed_in_the_same_graph():
    session = merging(encoder(), ONE_GRAPH)
    check(session, plain(encoder()), tokens(20, 6))
    check(session, plain(encoder()), tokens(1, 64))
    assert buckets(session) == {(1, 64): 3}


def test_lists_that_are_empty_lazy_or_wrong():
    session = merging(centring(), {"batch": 1, "seq": 16})
    assert session.run_many(None, []) == []

    def refilled():
        x = np.empty((1, 3), np.float32)
        for value in range(3):
            x[...] = value
            yield {"x": x}

    assert [mean.item() for (mean,) in session.run_many(["mean"], refilled())] == [0, 1, 2]
    with pytest.raises(dynshape.ShapeError, match="takes a list"):
        session.run_many(None, {"x": floats(1, 3)})
    whole_rows = merging(shares(), {"batch": 1, "seq": 16})
    with pytest.raises(dynshape.ShapeError, match=r"^Request 1: seq is 17, over its largest"):
        whole_rows.run_many(None, [{"x": floats(1, 3)}, {"x": floats(1, 17)}])
    with pytest.raises(dynshape.ConfigError, match="merge is True or False"):
        dynshape.InferenceSession(centring(), merge="yes")


def test_results_own_their_memory_and_a_long_list_takes_little_more():
    session = merging(centring(), {"batch": 2, "seq": 4096})
    requests = [{"x": floats(1, 4000 + i % 7)} for i in range(300)]
    session.run_many(None, requests[:20])
    tracemalloc.start()
    results = session.run_many(["y"], requests)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(y.base is None for (y,) in results)
    assert peak < 1.25 * sum(y.nbytes for (y,) in results)


def test_short_requests_take_narrow_rows_where_there_is_a_choice():
    session = merging(encoder(), {"batch_size": 1, "sequence_length": [16, 128, 512]})
    check_many(session, encoder(), [tokens(1, 400), tokens(1, 112), *TEXTS, *TEXTS])
    assert buckets(session) == {(1, 512): 1, (1, 128): 2}
    session.run(None, tokens(1, 9))
    assert buckets(session)[1, 16] == 1


def test_only_the_listed_combinations_are_used():
    listed = [{"batch_size": 4, "sequence_length": 16}, {"batch_size": 1, "sequence_length": 64}]
    session = merging(encoder(), None, buckets=listed)
    check_many(session, encoder(), [*TEXTS, tokens(9, 5)])
    assert buckets(session).keys() <= {(4, 16), (1, 64)}


def test_with_no_dims_a_loaded_graph_serves_what_it_holds():
    session = merging(encoder(), None)
    check_many(session, encoder(), TEXTS)
    check(session, plain(encoder()), tokens(1, 100))
    assert buckets(session) == {(1, 128): 2}


def test_warm_up_makes_the_graphs_that_serve_and_the_cache_keeps_them(tmp_path):
    session = merging(encoder(), ONE_GRAPH, cache_dir=tmp_path)
    session.warmup()
    check_many(session, encoder(), TEXTS)
    copy = pickle.loads(pickle.dumps(session))
    check_many(copy, encoder(), TEXTS)
    apart = dynshape.InferenceSession(encoder(), dims=ONE_GRAPH, cache_dir=tmp_path)
    check_many(apart, encoder(), TEXTS)
    counts = [
        (s.stats().compiles, s.stats().cache_hits, graph_runs(s)) for s in (session, copy, apart)
    ]
    assert counts == [(1, 0, 2), (0, 1, 2), (1, 0, 8)]


def test_requests_need_not_wait_for_a_compile():
    session = merging(encoder(), ONE_GRAPH, while_compiling="cpu")
    check_many(session, encoder(), TEXTS[:2])
    assert session.stats().cpu_runs == 2
    session.warmup(run=False)
    check_many(session, encoder(), TEXTS)
    assert (session.stats().cpu_runs, graph_runs(session)) == (2, 2)


def test_a_library_gains_under_patch_unedited():
    with dynshape.patch(dims=ONE_GRAPH, merge=True) as sessions:
        theirs = ort.InferenceSession(encoder())
    check(theirs, plain(encoder()), tokens(16, 8))
    assert graph_runs(sessions[0]) == 2


def test_requests_merge_within_each_branch():
    source = model(
        """
        g (float[batch, seq] x, bool centre) => (float[batch, seq] y) {
            y = If(centre) <
                then_branch = a () => (z) { m = ReduceMean<axes = [1]>(x) z = Sub(x, m) },
                else_branch = b () => (z) { z = Softmax(x) }>
        }
        """
    )
    session = merging(source, {"batch": 1, "seq": 32})
    given = [{"x": floats(1, n), "centre": np.array(n % 2 == 0)} for n in range(2, 10)]
    check_many(session, source, given)
    assert graph_runs(session) == 2


def test_calls_behind_a_busy_graph_share_runs_and_keep_their_own_outputs_and_errors(monkeypatch):
    busy, oracle = Busy(monkeypatch), plain(encoder())
    session = merging(encoder(), ONE_GRAPH)
    bad = tokens(1, 5) | {"input_ids": np.full((1, 5), 10_000)}
    calls = [(None, TEXTS[0]), (["hidden"], TEXTS[2]), (None, bad), (["embedding"], TEXTS[3])]
    outcomes = [busy.queue(session.run, *call) for call in calls]
    busy.go.set()
    results = [each.get(timeout=PATIENCE) for each in outcomes]
    assert isinstance(results.pop(2), RUN_ERRORS)
    for call, own in zip(calls[:2] + calls[3:], results, strict=True):
        assert_same(own, oracle.run(*call))
    assert busy.batches == [1, 3]


def test_the_oldest_call_goes_first_and_others_fill_its_run(monkeypatch):
    busy, session = Busy(monkeypatch), merging(encoder(), ONE_GRAPH)
    outcomes = [busy.queue(session.run, None, tokens(1, n)) for n in (5, 60, 10, 20, 4, 30)]
    busy.go.set()
    assert [each.get(timeout=PATIENCE)[0].shape[1] for each in outcomes] == [5, 60, 10, 20, 4, 30]
    assert busy.batches == [1, 2, 3]


def test_a_full_run_does_not_wait_while_a_processor_is_free(monkeypatch):
    busy, session = Busy(monkeypatch, processors=2), merging(encoder(), ONE_GRAPH)
    first, *others = [busy.queue(session.run, None, tokens(1, 32)) for _ in range(3)]
    assert all(each.get(timeout=PATIENCE) for each in others) and first.empty()
    busy.go.set()
    assert first.get(timeout=PATIENCE)


def test_calls_with_other_run_options_run_apart(monkeypatch):
    busy, session, stopped = Busy(monkeypatch), merging(encoder(), ONE_GRAPH), ort.RunOptions()
    stopped.terminate = True
    outcomes = [busy.queue(session.run, None, TEXTS[0], each) for each in (None, stopped, None)]
    busy.go.set()
    failed = [isinstance(each.get(timeout=PATIENCE), Exception) for each in outcomes]
    assert failed == [False, True, False]


def test_asynchronous_calls_share_runs(monkeypatch):
    busy, session, done = Busy(monkeypatch), merging(encoder(), ONE_GRAPH), queue.Queue()
    for number in range(13):
        session.run_async(None, tokens(1, 5), lambda *given: done.put(given), number)
        assert busy.began.wait(PATIENCE)
    busy.go.set()
    for results, _, error in (done.get(timeout=PATIENCE) for _ in range(13)):
        assert not error
        assert_same(results, plain(encoder()).run(None, tokens(1, 5)))
    assert graph_runs(session) <= 3  # The first, those that found a thread, and all the others.


def test_many_threads_get_their_own_answers():
    session, oracle, failures = merging(encoder(), ONE_GRAPH), plain(encoder()), []

    def work(seed):
        for length in np.random.default_rng(seed).integers(1, 40, 12):
            try:
                check(session, oracle, tokens(1 + seed % 2, length))
            except Exception as error:
                failures.append(error)

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert not failures and not any(thread.is_alive() for thread in threads)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_run(monkeypatch):
    session = merging(encoder(), ONE_GRAPH)
    session.warmup()
    busy = Busy(monkeypatch)
    outcome = busy.queue(session.run, None, TEXTS[0])
    child = multiprocessing.get_context("fork").Process(target=session.run, args=[None, TEXTS[1]])
    child.start()
    child.join(PATIENCE)
    child.kill()
    busy.go.set()
    assert child.exitcode == 0 and outcome.get(timeout=PATIENCE)
