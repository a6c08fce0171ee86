"""Streams that share runs. Each must equal plain onnxruntime, whatever the others do."""

import gc
import inspect
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import dynshape
from dynshape import ConfigError
from dynshape._runtime import RUN_ERRORS
from tests.merging.kit import graph_runs
from tests.models import assert_same, floats, plain
from tests.runtime.kit import NO_CPU, QNN, need, options
from tests.state import test_cross_attention as cross
from tests.state.decoders import VOCABULARY, Chat, decoder, recurrent, session_for
from tests.state.test_grouped_attention import grouped, kernel  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning", "ignore:NaN or infinity")

CONTEXT = 40
DIMS = {"batch": [1, 4], "seq": [1, 8], "total": CONTEXT}
SOURCE = decoder()


def slots_for(source=SOURCE, **dims):
    return session_for(source, DIMS | dims, merge=True)


@pytest.fixture(scope="module")
def session():
    with slots_for() as shared:
        yield shared


def chats_after(session, source, prompts, tolerance=1e-4):
    oracle = plain(source)
    chats = [Chat(session.stream(), oracle, seed=n, tolerance=tolerance) for n in prompts]
    for chat, count in zip(chats, prompts, strict=True):
        chat.say(count)
    return chats


def together(session, chats, counts=None):
    """One call in which each chat says some tokens. Returns the runs that it took."""
    requests = [x.request(n) for x, n in zip(chats, counts or [1] * len(chats), strict=True)]
    before = graph_runs(session)
    results = session.run_many(None, requests, streams=[chat.stream for chat in chats])
    for chat, feeds, own in zip(chats, requests, results, strict=True):
        chat.follow(feeds, own)
    return graph_runs(session) - before


def bad_request(chat):
    return chat.request(1) | {"input_ids": np.array([[VOCABULARY]])}


def poisoned(session, chat, value):
    """A stream whose whole state holds this value, and a request for its next step."""
    state = {name: np.full_like(x, value) for name, x in chat.state.items()}
    return session.stream(state), chat.request(1)


def test_steps_share_one_run_and_warm_up_makes_every_graph_that_they_need():
    session = slots_for()
    session.warmup()
    made = {(each.sizes["batch"], each.sizes["seq"]) for each in session.stats().buckets}
    assert made == {(1, 1), (1, 8), (4, 1)}
    chats = chats_after(session, SOURCE, (3, 19, 8, 1))
    assert [together(session, chats) for _ in range(3)] == [1, 1, 1]
    assert together(session, chats, (1, 5, 1, 1)) == 2
    assert together(session, chats[1::2]) == 1
    for chat in chats:
        chat.check_state()
    assert (session.stats().compiles, session.stats().cpu_runs) == (3, 0)


@pytest.mark.parametrize(("listed", "rows"), [([1, 4], 1), (4, 4)])
def test_a_lone_stream_takes_the_fewest_rows_that_are_listed_and_a_prompt_takes_one(listed, rows):
    session = slots_for(batch=listed)
    (chat,) = chats_after(session, SOURCE, [5])
    chat.say(1)
    used = {(each.sizes["batch"], each.sizes["seq"]) for each in session.stats().buckets}
    assert used == {(1, 8), (rows, 1)}


def test_all_graphs_read_one_cache_in_place():
    session = slots_for(total=1 << 14)
    session.warmup()
    one_slot = 4 * 2 * (1 << 14) * 4 * 4
    tracemalloc.start()
    try:
        chats = chats_after(session, SOURCE, (3, 11, 8, 1))
        together(session, chats)
        chats[2].say(1)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 4 * one_slot <= held < 4.9 * one_slot


def random_events(session, source, seed, events, tolerance=1e-4):
    """Returns how many steps shared a run with others."""
    rng, oracle, chats, shared = np.random.default_rng(seed), plain(source), [], 0
    for _ in range(events):
        room = [CONTEXT - chat.mask.shape[1] for chat in chats]
        some = [i for i in rng.permutation(len(chats)) if room[i] and rng.random() < 0.8]
        chat = chats[some[0]] if some else None
        match rng.choice(["join", "leave", "fork", "truncate", "fail", "nan", *["step"] * 6]):
            case event if len(chats) < 7 and (event == "join" or not some):
                chats.append(Chat(session.stream(), oracle, 1, rng.integers(1000), tolerance))
                chats[-1].say(rng.integers(1, 20))
            case "leave":
                chats.pop(rng.integers(len(chats))).stream.close()
            case "fork" if chat and len(chats) < 7:
                chats.append(chat.fork())
            case "truncate" if chat:
                chat.truncate(rng.integers(chat.mask.shape[1] + 1))
            case "fail" if chat:
                requests = [*(chats[i].request(1) for i in some[1:]), bad_request(chat)]
                streams = [chats[i].stream for i in (*some[1:], some[0])]
                with pytest.raises(RUN_ERRORS, match=f"^Request {len(some) - 1}: "):
                    session.run_many(None, requests, streams=streams)
            case "nan" if chat:
                stream, feeds = poisoned(session, chat, rng.choice([np.nan, np.inf, 3e38]))
                own = chat.request(1)
                on_cpu = session.stats().cpu_runs
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "A request holds NaN")
                    results = session.run_many(None, [feeds, own], streams=[stream, chat.stream])
                assert session.stats().cpu_runs <= on_cpu + 1
                chat.follow(own, results[1])
            case "step" if some:
                counts = [min(rng.choice([1] * 8 + [3, 13]), room[i]) for i in some]
                shared += together(session, [chats[i] for i in some], counts) < len(some)
    for chat in chats:
        chat.check_state()
    return shared


@pytest.mark.parametrize(
    "dims", [{}, {"batch": [1, 2, 4], "total": [12, CONTEXT]}, {"batch": 3}], ids=str
)
def test_random_joins_leaves_forks_and_failures(dims):
    assert random_events(slots_for(**dims), SOURCE, seed=len(dims), events=60) > 5


@pytest.mark.parametrize("dims", [{}, {"batch": [1, 2, 4], "total": [12, CONTEXT]}], ids=str)
def test_random_events_with_grouped_attention(dims, kernel):  # noqa: F811
    session = slots_for(source := grouped(), **dims)
    assert random_events(session, source, seed=5 + len(dims), events=50) > 5


def test_grouped_attention_leaves_an_idle_row_as_it_was():
    session = slots_for(source := grouped())
    chats = chats_after(session, source, (2, 30, 7, CONTEXT))
    assert [together(session, chats[::2]) for _ in range(9)] == [1] * 9
    for chat in chats:
        chat.check_state()


@pytest.mark.parametrize("form", [{}, {"weights": "with no softmax"}], ids=str)
def test_what_an_earlier_stream_left_in_a_slot_changes_nothing(form):
    session = slots_for(source := decoder(**form), batch=2)
    (long,) = chats_after(session, source, [30])
    for value in (1e4, 3e38):
        left = [poisoned(session, long, value) for _ in range(2)]
        session.run_many(None, [x for _, x in left], streams=[stream for stream, _ in left])
        del left
        before = session.stats().cpu_runs
        assert together(session, chats_after(session, source, (2, 5))) == 1
        assert session.stats().cpu_runs == before


def test_an_idle_stream_that_overflows_sends_no_other_to_the_cpu():
    session = slots_for(batch=3)
    chats = chats_after(session, SOURCE, (30, 5))
    wild, feeds = poisoned(session, chats[0], 3e38)
    with suppress(RUN_ERRORS):  # The failure keeps its state as it was, and so in its slot.
        wild.run(None, feeds | {"input_ids": np.array([[VOCABULARY]])})
    assert together(session, chats) == 1
    assert session.stats().cpu_runs == 0
    assert all((x == np.float32(3e38)).all() for x in wild.state.values())


def test_with_no_settings_a_few_roomy_graphs_serve_all():
    session = session_for(SOURCE, None, merge=True)
    chats = chats_after(session, SOURCE, (3, 19, 8, 2, 33))
    assert [together(session, chats) for _ in range(9)] == [1] * 9
    assert session.stats().compiles == 2


def test_with_a_batch_of_one_the_steps_are_packed_instead():
    session = slots_for(batch=1)
    assert together(session, chats_after(session, SOURCE, (3, 11, 8))) == 1


def test_steps_share_the_graph_that_a_combination_of_buckets_gives_them():
    buckets = [{"batch": 1, "seq": 8}, {"batch": 4, "seq": 1}]
    session = session_for(source := grouped(), {"total": CONTEXT}, buckets=buckets, merge=True)
    assert together(session, chats_after(session, source, (3, 11, 8))) == 1


def test_verify_reaches_the_graph_of_the_shared_steps():
    result = dynshape.verify(SOURCE, dims=DIMS, merge=True, samples=4)
    assert result.ok, result
    assert result.merged


def test_more_streams_than_slots(session):
    chats = chats_after(session, SOURCE, range(1, 11))
    assert [together(session, chats) for _ in range(3)] == [3, 3, 3]


def test_a_failure_leaves_every_stream_of_the_call_as_it_was(session):
    for each in (session, session_for(SOURCE, DIMS)):
        chats = chats_after(each, SOURCE, (3, 9, 5))
        requests = [chats[0].request(11), bad_request(chats[1]), chats[2].request(1)]
        with pytest.raises(RUN_ERRORS, match=r"^Request 1: "):
            each.run_many(None, requests, streams=[chat.stream for chat in chats])
        together(each, chats)


def test_the_streams_must_match_the_requests(session):
    a, b, feeds = session.stream(), session.stream(), Chat(None, plain(SOURCE)).request(1)
    b.close()
    assert session.run_many(None, [], streams=[]) == []
    for streams, message in [
        ([a], "2 input feeds for 1 streams"),
        ([a, a], r"streams\[0\] and streams\[1\] are the same"),
        ([a, slots_for().stream()], r"streams\[1\] is not a stream of this session"),
        ([a, None], r"streams\[1\] is not a stream"),
        (a, "a list of streams"),
        ([a, b], "Request 1: The stream is closed"),
    ]:
        with pytest.raises(ConfigError, match=message):
            session.run_many(None, [feeds, feeds], streams=streams)
    a.run(None, feeds)


def test_caches_that_come_as_arrays_share_the_same_graphs(session):
    chats = chats_after(session, SOURCE, (3, 9, 5, 6))
    requests, before = [chat.request(1) | chat.state for chat in chats[:3]], graph_runs(session)
    for feeds, own in zip(requests, session.run_many(None, requests), strict=True):
        assert_same(own, chats[0].oracle.run(None, feeds))
    assert graph_runs(session) == before + 1
    together(session, chats)
    beams = Chat(session.stream(), chats[0].oracle, batch=3)
    beams.say(4)
    beams.select([2, 0, 0])
    beams.say(1)
    assert session.stats().compiles == 3


def test_steps_that_wait_on_threads_share_a_run_and_an_error_stays_with_its_own(session):
    chats = chats_after(session, SOURCE, (3, 9, 5, 6))
    (sharing,) = (each.sharing for each in session._executor._branches.stages.values())

    def fail(chat):
        with pytest.raises(RUN_ERRORS):
            chat.stream.run(None, bad_request(chat))

    def waited_for(calls):
        before = graph_runs(session)
        with ThreadPoolExecutor(4) as threads:
            with sharing.queue.lone_run:  # As while another run is in progress.
                futures = [threads.submit(*call) for call in calls]
                while session.stats().waiting < len(calls):
                    threading.Event().wait(0.001)
            [future.result() for future in futures]
        return graph_runs(session) - before

    assert waited_for([(chat.say, 1) for chat in chats]) == 1
    waited_for([(fail, chats[0]), *((chat.say, 1) for chat in chats[1:])])
    together(session, chats)


@pytest.mark.parametrize("source", [SOURCE, grouped()], ids=["concat", "grouped"])
def test_many_threads_with_prompts_forks_and_too_few_slots(source):
    session, oracle = slots_for(source, batch=[1, 3]), plain(source)

    def talk(seed):
        chat = Chat(session.stream(), oracle, seed=seed)
        for count in (3 + 2 * seed, 1, 1, 1, 9, 1, 1, 1):
            chat.say(count)
            chat.check_state()
        feeds = (other := chat.fork()).request(1)
        other.follow(feeds, other.stream.submit(None, feeds).result())

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(talk, range(6)))


@pytest.mark.parametrize("source", [SOURCE, grouped()], ids=["concat", "grouped"])
def test_an_interrupt_advances_all_streams_or_none(source):
    session = slots_for(source, batch=2)
    first = chats_after(session, source, (3, 9, 5))

    def interrupted(chats, requests, calls):
        """Signals arrive as a function starts or as a built-in one returns."""

        def count(frame, event, argument):
            nonlocal calls
            is_ours = "dynshape" in frame.f_globals["__name__"]
            is_start = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
            if is_ours and (is_start or event == "c_return") and (calls := calls - 1) == 0:
                raise KeyboardInterrupt

        sys.setprofile(count)
        try:
            session.run_many(None, requests, streams=[chat.stream for chat in chats])
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    for calls in range(1, 100_000, 307):
        chats = [chat.fork() for chat in first]
        together(session, chats)
        requests = [chat.request(1) for chat in chats]
        was_interrupted = interrupted(chats, requests, calls)
        lengths = [x.stream.state["past_key_values.1.value"].shape[2] for x in chats]
        assert lengths in ([4, 10, 6], [5, 11, 7])
        for chat, feeds in zip(chats, requests, strict=True) if lengths[0] == 5 else ():
            chat.follow(feeds)
        together(session, chats)
        if not was_interrupted:
            break
    assert 1000 < calls < 99_000


@pytest.mark.parametrize("source", cross.MERGED, ids=["no rows", "passed on"])
def test_an_encoder_decoder_whose_sources_differ_in_length(source):
    session, oracle = session_for(source, cross.DIMS, merge=True), plain(source)
    encoded = [floats(1, length, 4, seed=length) for length in (8, 3, 5)]
    streams = [session.stream() for _ in encoded]
    states = [{cross.OWN: floats(1, 0, 4), cross.CROSS: np.zeros_like(x)} for x in encoded]
    for step, counts in enumerate([(2, 1, 4), (1, 1, 1), (1, 3, 1), (1, 1, 1)]):
        pairs, before = zip(counts, encoded, strict=True), graph_runs(session)
        requests = [{"x": floats(1, n, 4, seed=step), "encoded": x} for n, x in pairs]
        results = session.run_many(["y"], requests, streams=streams)
        for feeds, state, own in zip(requests, states, results, strict=True):
            switch = {"use_cache_branch": np.array([step > 0])}
            y, state[cross.OWN], computed = oracle.run(None, feeds | state | switch)
            state[cross.CROSS] = state[cross.CROSS] if step else computed
            assert_same(own, [y])
    assert graph_runs(session) == before + 1


def test_recurrent_state():
    source, names = recurrent(), {"h": "hn", "c": "cn"}
    session = session_for(source, {"batch": 4, "steps": 4}, names, merge=True)
    streams, oracle = [session.stream() for _ in range(3)], plain(source)
    states = [dict.fromkeys(names, np.zeros((1, 1, 4), np.float32)) for _ in streams]
    for step in range(3):
        requests = [{"x": floats(1 + (step + n) % 4, 1, 3, seed=n)} for n in range(3)]
        results = session.run_many(None, requests, streams=streams)
        for feeds, state, own in zip(requests, states, results, strict=True):
            y, state["h"], state["c"] = oracle.run(None, feeds | state)
            assert_same(own, [y])
    assert graph_runs(session) == 3


def test_slots_run_whole_on_qnn():
    warnings.filterwarnings("ignore", ".*the error is the provider's own")
    session = dynshape.InferenceSession(
        SOURCE, options(NO_CPU), [need(QNN)], dims=DIMS, merge=True, state="auto"
    )
    chats = chats_after(session, SOURCE, (3, 11, 6), tolerance=0.1)
    assert [together(session, chats) for _ in range(2)] == [1, 1]
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)


@pytest.mark.parametrize(
    "wave",
    [
        "a = Mul(turn, turn)  b = Mul(a, a)  wave = Sin(b)",
        "a = Mul(turn, turn)  w = Gather(table, step)  b = Mul(a, w)  c = Mul(b, a)  wave = Sin(c)",
    ],
    ids=["from a table", "on the CPU"],
)
def test_slots_keep_what_follows_from_positions_exact_on_qnn(wave):
    warnings.filterwarnings("ignore", ".*nodes of the bucket")
    source, keywords = decoder(wave=wave), {"dims": DIMS, "merge": True, "check": False}
    session = dynshape.InferenceSession(source, None, [need(QNN)], **keywords)
    chats = chats_after(session, source, (3, 21, 6), tolerance=0.1)
    assert [together(session, chats) for _ in range(2)] == [1, 1]
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)
