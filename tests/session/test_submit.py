"""`submit`, and the figures that a server watches."""

import asyncio
import json
import logging
import threading

import numpy as np
import pytest

import dynshape
from dynshape._serve.execute import Execution
from dynshape._session.workers import Workers
from tests.models import assert_same, centring, encoder, floats, model, plain, tokens
from tests.state.decoders import decoder, session_for

PATIENCE = 60


@pytest.fixture
def gate(monkeypatch):
    """No graph runs until it is set."""
    gate, launch = threading.Event(), Execution.launch

    def held(*arguments):
        assert gate.wait(PATIENCE)
        return launch(*arguments)

    monkeypatch.setattr(Execution, "launch", held)
    yield gate
    gate.set()


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "dynshape"]


def test_a_coroutine_gets_outputs_and_typed_errors():
    session, feeds = dynshape.InferenceSession(centring()), {"x": floats(2, 5)}

    async def serve():
        with pytest.raises(dynshape.ShapeError, match="Invalid rank"):
            await asyncio.wrap_future(session.submit(None, {"x": floats(3)}))
        return await asyncio.wrap_future(session.submit(None, feeds))

    assert_same(asyncio.run(serve()), plain(centring()).run(None, feeds))


def test_a_hundred_requests_share_a_few_runs_and_threads(gate):
    dims, oracle = {"batch_size": 1, "sequence_length": 128}, plain(encoder())
    session = dynshape.InferenceSession(encoder(), dims=dims, merge=True)
    requests = [tokens(1, 3 + number % 8) for number in range(100)]
    futures = [session.submit(None, each) for each in requests]
    assert len(workers()) <= 4
    gate.set()
    for future, feeds in zip(futures, requests, strict=True):
        assert_same(future.result(PATIENCE), oracle.run(None, feeds))
    stats = session.stats()
    assert stats.runs == 100 and sum(each.runs for each in stats.buckets) <= 12


def test_a_cancelled_request_is_dropped_and_close_fails_none_that_was_accepted(gate):
    session = dynshape.InferenceSession(centring(), dims={"batch": 1, "seq": 8})
    futures = [session.submit(None, {"x": floats(3, 4)}) for _ in range(10)]
    assert session.stats().waiting >= 6 and futures.pop().cancel()
    session.close()
    with pytest.raises(dynshape.ConfigError, match="closed"):
        session.submit(None, {"x": floats(1, 4)})
    threads = workers()
    gate.set()
    assert all(each.result(PATIENCE)[0].shape == (3, 4) for each in futures)
    for thread in threads:
        thread.join(PATIENCE)
    stats = session.stats()
    assert (stats.runs, stats.waiting, stats.buckets[0].loaded) == (9, 0, False)


def test_the_steps_of_a_stream_run_in_the_order_of_their_calls():
    source = model(
        "g (float[1] x, float[1] h) => (y, hn) { d = Add(h, h) hn = Add(d, x) y = Abs(hn) }"
    )
    stream = dynshape.InferenceSession(source, state={"h": "hn"}).stream()
    bits = [1, 0, 1, 1, 0, 0, 1, 0, 1, 1]
    futures = [stream.submit(["y"], {"x": np.float32([bit])}) for bit in bits]
    assert stream.run(["y"], {"x": np.float32([0])})[0].item() == 0b10110010110
    assert futures[-1].result(PATIENCE)[0].item() == 0b1011001011


def test_statistics_are_plain_data_and_each_request_is_logged(caplog):
    session = dynshape.InferenceSession(centring(), dims={"batch": 1, "seq": 8})
    with caplog.at_level(logging.DEBUG, "dynshape"):
        session.run(None, {"x": floats(1, 5)})
        session.run_many(None, [{"x": floats(1, 6)}])
    assert [m.split(" in ")[0] for m in caplog.messages if m.startswith("Served")] == [
        "Served x [1, 5]",
        "Served x [1, 6]",
    ]
    data = session.stats().to_dict()
    assert json.loads(json.dumps(data)) == data
    assert (data["runs"], data["waiting"], data["buckets"][0]["sizes"]["seq"]) == (2, 0, 8)
    assert data["wait_seconds"] >= data["buckets"][0]["compile_seconds"] > 0 < data["run_seconds"]


def steps_on_one_thread(monkeypatch):
    """Two streams, and a step of each that one thread drives side by side."""
    session = session_for(decoder(), {"batch": 2, "seq": 1, "total": 8}, merge=True)
    streams, feeds = [session.stream(), session.stream()], {"input_ids": np.array([[1]])}
    with monkeypatch.context() as patched:
        patched.setattr(Workers, "_start_thread", lambda self: None)
        futures = [stream.submit(None, feeds) for stream in streams]
    return streams, futures, threading.Thread(target=session._workers._serve, daemon=True)


def test_a_callback_may_use_another_stream_of_its_run(monkeypatch):
    streams, futures, worker = steps_on_one_thread(monkeypatch)
    for future, other in zip(futures, streams[::-1], strict=True):
        future.add_done_callback(lambda _, other=other: other.close())
    worker.start()
    assert all(future.result(PATIENCE) for future in futures)


def test_an_error_of_a_whole_run_leaves_its_streams_usable(monkeypatch):
    streams, futures, worker = steps_on_one_thread(monkeypatch)
    monkeypatch.setattr(Execution, "launch", lambda *_: 1 / 0)
    worker.start()
    assert all(type(future.exception(PATIENCE)) is ZeroDivisionError for future in futures)
    assert not any(stream._lock.locked() for stream in streams)
