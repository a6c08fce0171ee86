"""A stream equals plain onnxruntime fed its own state outputs."""

import copy
import gc
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import dynshape
from dynshape import ConfigError, DynshapeWarning, ShapeError
from dynshape._serve import in_place
from tests.models import assert_same, check, floats, model, plain
from tests.runtime.kit import NO_CPU, QNN, need, options
from tests.state.decoders import (
    DIMS,
    KEYS,
    VOCABULARY,
    WEIGHTS,
    Chat,
    decoder,
    empty_cache,
    recurrent,
    session_for,
)

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")

SOURCE = decoder()
FORMS = [{"keys": each} for each in KEYS] + [{"weights": each} for each in [*WEIGHTS][1:]]


@pytest.fixture(scope="module")
def session():
    with session_for(SOURCE, DIMS | {"batch": [1, 4]}) as shared:
        yield shared


@pytest.fixture
def chat(session):
    return Chat(session.stream(), plain(SOURCE))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_chat_takes_the_two_graphs_of_the_warm_up(form):
    session, chat = Chat.on(decoder(**form), batch=2, dims=DIMS | {"batch": 3})
    session.warmup()
    assert session.stats().compiles == 2
    for count in (5, 1, 1, 19, 1, 8, 3, 1, 8, 1):
        chat.say(count, hidden=0.2)
    chat.check_state()
    assert chat.mask.shape[1] == 48
    assert (session.stats().compiles, session.stats().cpu_runs, session.stats().runs) == (2, 0, 10)


@pytest.mark.parametrize("keys", ["repeated", "scaled through a view"])
def test_the_graph_makes_nothing_of_the_size_of_the_cache(keys, tmp_path):
    dims = {"batch": 1, "seq": 1, "total": 1000}
    session_for(decoder(keys=keys), dims, dump_dir=tmp_path).warmup(run=False)
    (path,) = tmp_path.glob("*/*.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True).graph
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.value_info, *graph.output)
    }
    large = [node for node in graph.node if np.prod(shapes[node.output[0]]) >= 2 * 1000 * 4]
    # A provider reads a transposed operand of MatMul where it lies.
    assert [node.op_type for node in large] == ["Transpose"] * 2


def test_a_token_allocates_nothing_of_the_size_of_the_cache():
    session = session_for(SOURCE, {"batch": 1, "seq": 1, "total": 50_000})
    names = [each.name for each in session.get_inputs()[2:]]
    stream = session.stream(dict.fromkeys(names, floats(1, 2, 40_000, 4)))
    mask, token = np.ones((1, 40_002), np.int64), np.ones((1, 1), np.int64)
    stream.run(None, {"input_ids": token, "attention_mask": mask[:, 1:]})
    tracemalloc.start()
    stream.run(None, {"input_ids": token, "attention_mask": mask})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40_000 * 2 * 4  # What a scan of one of them for NaN would take.


@pytest.fixture(params=["one thread", "several threads"])
def copying(request, monkeypatch):
    if request.param == "several threads":
        monkeypatch.setattr(in_place, "_WORTH_THREADS", 1)


@pytest.mark.parametrize("spoilt", [0, -1])
def test_plain_run_finds_a_nan_in_any_cache(copying, spoilt):
    session, chat = Chat.on(decoder(weights="capped, with empty rows cleared"))
    chat.say(6)
    [*chat.state.values()][spoilt][:, :, 4] = np.nan
    with pytest.warns(DynshapeWarning, match="NaN"):
        check(session, chat.oracle, chat.request(1) | chat.state)


def test_plain_run_takes_the_same_graphs(copying):
    session, chat = Chat.on(SOURCE)
    kept = []
    for count in (3, 1, 20, 1, 2):
        feeds = chat.request(count) | chat.state
        given = {name: x.copy() for name, x in feeds.items()}
        kept.append((check(session, chat.oracle, feeds), chat.oracle.run(None, feeds)))
        assert_same(list(feeds.values()), list(given.values()), 0)
        chat.say(count)
    name = "present.1.key"
    assert_same(session.run([name, name], feeds), chat.oracle.run([name], feeds) * 2)
    for results, expected in kept:  # No later run has written into them.
        assert_same(results, expected)
    assert session.stats().compiles == 2


def test_plain_run_reuses_only_the_memory_that_the_caller_has_dropped():
    session, oracle = session_for(SOURCE, {"batch": 1, "seq": 1, "total": 4096}), plain(SOURCE)
    cache, views, addresses = dict.fromkeys(empty_cache(oracle), floats(1, 2, 4000, 4)), [], set()
    for step in range(12):
        mask = np.ones((1, 4001 + step), np.int64)
        feeds = {"input_ids": mask[:, :1], "attention_mask": mask} | cache
        cache = dict(zip(cache, check(session, oracle, feeds)[1:], strict=True))
        key, value = cache["past_key_values.0.key"], cache["past_key_values.0.value"]
        key[:, :, step] = step  # The next step must see the edit.
        views.append((value[0, 1].T[1:], value[0, 1].T[1:].copy()))
        addresses.add(key.ctypes.data)
        assert key.flags.c_contiguous
    assert all(np.array_equal(view, seen) for view, seen in views)
    assert len(addresses) == 2


def test_closing_frees_the_caches_of_plain_run():
    session = session_for(SOURCE, {"batch": 1, "seq": 1, "total": 50_000})
    mask = np.ones((1, 40_001), np.int64)
    feeds = dict.fromkeys(empty_cache(session), floats(1, 2, 40_000, 4))
    session.warmup()
    tracemalloc.start()
    session.run(None, feeds | {"input_ids": mask[:, :1], "attention_mask": mask})
    session.close()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 40_000 * 2 * 4 * 4  # One of them.


def test_past_the_context_is_an_error_that_keeps_the_state(chat):
    chat.say(45)
    for count in (4, 20):
        with pytest.raises(
            ShapeError, match=rf"total is {45 + count}, over its largest bucket, 48"
        ):
            chat.stream.run(None, chat.request(count))
    chat.check_state()
    chat.say(3)
    chat.truncate(40)
    chat.say(8)
    chat.check_state()


def test_a_list_of_contexts_is_a_ladder():
    session, chat = Chat.on(SOURCE, dims=DIMS | {"total": [10, 40]})
    for count in (8, 1, 1, 1, 1, 8, 1):
        chat.say(count)
    chat.truncate(4)
    chat.say(1)
    chat.check_state()
    assert {bucket.sizes["past"] for bucket in session.stats().buckets} == {10, 40}


@pytest.mark.parametrize("keywords", [{"dims": None}, {"dims": {"past": "exact"}}])
def test_a_stream_needs_no_buckets(keywords):
    _, chat = Chat.on(SOURCE, **keywords)
    for count in (3, 1, 1):
        chat.say(count)
    chat.check_state()


def test_a_context_that_is_never_padded_takes_a_long_prompt():
    _, chat = Chat.on(SOURCE, dims={"seq": 2, "total": "exact"})
    with pytest.warns(DynshapeWarning, match="compiled at their own size"):
        chat.say(3)
    chat.check_state()


def test_a_batch_over_its_bucket_is_cut():
    _, chat = Chat.on(SOURCE, batch=3, dims=DIMS | {"batch": 2})
    for count in (3, 1, 11):
        chat.say(count)
    chat.check_state()


def test_a_nan_is_served_exactly_and_can_be_truncated_away():
    session, chat = Chat.on(decoder(weights="capped, with empty rows cleared"))
    chat.say(6)
    for x in chat.state.values():
        x[:, :, 4] = np.nan
    chat.stream = session.stream(chat.state)
    with pytest.warns(DynshapeWarning, match="NaN"):
        chat.say(1)
    chat.truncate(4)
    assert np.isfinite(chat.say(2)).all()
    assert session.stats().cpu_runs == 1


def test_the_state_is_copied_in_and_out(session, chat):
    chat.say(4)
    initial = chat.stream.state
    chat.stream = session.stream(initial)
    for x in (*initial.values(), *chat.stream.state.values()):
        x[...] = 7
    feeds = chat.request(1)
    (key,) = chat.fork().stream.run(["present.0.key"], feeds)
    chat.rng = np.random.default_rng(0)
    assert_same([key], chat.oracle.run(["present.0.key"], feeds | chat.state))
    chat.say(1)


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_steps_equals_onnxruntime(session, seed):
    rng = np.random.default_rng(seed)
    chats = [Chat(session.stream(), plain(SOURCE), int(rng.integers(1, 5)), seed)]
    chats[0].say(2)
    for _ in range(30):
        chat = chats[rng.integers(len(chats))]
        rows, length = chat.mask.shape
        count = int(rng.choice([1, 1, 1, 3, 8, 9, 21]))
        action = rng.choice(["run", "run", "run", "truncate", "select", "fork", "fail"])
        if action == "truncate":
            chat.truncate(int(rng.integers(length + 1)))
        elif action == "select":
            chat.select(rng.integers(rows, size=rng.integers(1, 5)))
        elif action == "fork":
            chats.append(chat.fork())
        elif length + count > 48:
            with pytest.raises(ShapeError):
                chat.stream.run(None, chat.request(count))
        elif action == "fail":
            feeds = chat.request(count)
            feeds["input_ids"][-1, -1] = VOCABULARY  # The last piece fails, inside the graph.
            with pytest.raises(Exception, match="out of data bounds"):
                chat.stream.run(None, feeds)
        else:
            chat.say(count, hidden=0.2)
        for each in chats:
            each.check_state()


def test_eight_streams_on_eight_threads_equal_eight_in_turn(session):
    def talk(seed):
        chat = Chat(session.stream(), oracle, seed=seed)
        return [chat.say(count) for count in (3 + 2 * seed, *[1] * 10, 9, 1, 1)]

    oracle = plain(SOURCE)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(talk, range(8)))
    for seed, results in enumerate(together):
        assert_same(results, talk(seed), 0)


def test_recurrent_state_starts_as_zeros():
    source = recurrent()
    session = session_for(source, {"steps": 4, "batch": 4}, {"h": "hn", "c": "cn"})
    stream, oracle = session.stream(), plain(source)
    state = dict.fromkeys("hc", np.zeros((1, 3, 4), np.float32))
    for steps, rows in ((2, [0, 1, 2]), (11, [2, 0]), (1, [1, 1, 0, 0]), (4, [0])):
        feeds = {"x": floats(steps, state["h"].shape[1], 3)}
        y, *new = oracle.run(None, feeds | state)
        assert_same(stream.run(None, feeds), [y])
        stream.select(rows)
        state = {name: x[:, rows] for name, x in zip("hc", new, strict=True)}
        assert_same(list(stream.state.values()), list(state.values()))
    assert session.stats().compiles == 1
    with pytest.raises(ShapeError, match="h does not keep each position"):
        stream.truncate(1)


def test_a_sliding_window_starts_empty():
    source = model(
        """g (float[1,n] x, float[1,p] old) => (float[1,1] y, float[1,q] new) {
            all = Concat<axis=1>(old, x)  y = ReduceSum(all, one)
            new = Slice(all, back, end, one) }""",
        one=np.array([1]),
        back=np.array([-3]),
        end=np.array([2**62]),
    )
    stream, oracle = session_for(source, None, {"old": "new"}).stream(), plain(source)
    old = np.zeros((1, 0), np.float32)
    for count in (2, 2, 5, 1):
        y, old = oracle.run(None, {"x": floats(1, count), "old": old})
        assert_same(stream.run(None, {"x": floats(1, count)}), [y])
    assert_same([stream.state["old"]], [old])


def test_a_memory_of_only_the_last_step_starts_empty_whatever_the_batch():
    source = model(
        """g (float[b,n] x, float[b,m] old) => (float[b,1] y, float[b,n] new) {
            all = Concat<axis=1>(old, x)  y = ReduceMean<axes=[1]>(all)  new = Tanh(x) }"""
    )
    stream, oracle = session_for(source, None, {"old": "new"}).stream(), plain(source)
    old = np.zeros((3, 0), np.float32)
    for count in (2, 5):
        y, old = oracle.run(None, {"x": floats(3, count), "old": old})
        assert_same(stream.run(None, {"x": floats(3, count)}), [y])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_stream_is_a_fork(chat, duplicate):
    chat.say(3)
    other = copy.copy(chat)
    other.stream = duplicate(chat.stream)
    for each in (chat, other, chat, other):
        each.say(1)
    with pytest.raises(TypeError, match="Store its `state`"):
        pickle.dumps(chat.stream)


def test_a_session_with_state_pickles(session):
    chat = Chat(pickle.loads(pickle.dumps(session)).stream(), plain(SOURCE))
    chat.say(10)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("always", "does not name any state"),
        (["past"], "does not name any state"),
        ({"past_key_values.*": 1}, "must be names"),
        ({"past_key_values.*": "present"}, r"as many \*"),
        ({"cache.*": "present.*"}, "no input is 'cache"),
        ({"past_key_values.*": "new.*"}, "no output is 'new"),
        ({"input_ids": "logits"}, "logits cannot be fed back as input_ids"),
        ({f"past_key_values.{i}.key": "present.0.key" for i in (0, 1)}, "of several inputs"),
    ],
)
def test_bad_state_is_refused(state, message):
    with pytest.raises(ConfigError, match=message):
        session_for(SOURCE, state=state)


@pytest.mark.parametrize("state", [None, "auto"])
def test_a_session_without_state_has_no_stream(state):
    with pytest.raises(ConfigError, match="no state to stream"):
        dynshape.InferenceSession(recurrent(), state=state).stream()


def test_misuse_is_refused_and_keeps_the_state(session, chat):
    chat.say(4)
    stream, feeds, key = chat.stream, chat.request(1), "past_key_values.0.key"
    for call, message in [
        (lambda: stream.truncate(5), "has 4 positions"),
        (lambda: stream.truncate(-1), "has 4 positions"),
        (lambda: stream.truncate(1.5), "not a whole number"),
        (lambda: stream.select([1]), "has 1 rows"),
        (lambda: stream.select([False]), "not a whole number"),
        (lambda: stream.select([]), "list of rows"),
        (lambda: stream.select(0), "list of rows"),
        (lambda: stream.run(None, feeds | chat.state), "is state, which the stream feeds"),
        (lambda: stream.run(None, {"attention_mask": feeds["attention_mask"]}), "input_ids"),
        (lambda: stream.run(["logit"], feeds), "Invalid output name"),
        (lambda: stream.run(None, [feeds]), "maps input names"),
        (lambda: session.stream({"past": chat.state[key]}), "no state input is 'past'"),
        (lambda: session.stream({key: chat.state[key].astype(int)}), "data type"),
    ]:
        with pytest.raises(dynshape.DynshapeError, match=message):
            call()
    chat.say(1)
    with stream:
        chat.check_state()
    with pytest.raises(ConfigError, match="stream is closed"):
        stream.run(None, feeds)


def test_memory_is_flat_over_ten_thousand_tokens():
    source = model(
        """g (float[1,n] x, float[1,p] old) => (float[1,1] y, float[1,q] new)
            { new = Concat<axis=1>(old, x)  y = ReduceSum(new, one) }""",
        one=np.array([1]),
    )
    stream, blocks = session_for(source, {"n": 1, "p": 200}, {"old": "new"}).stream(), []
    for _ in range(5):
        for length in (*[50] * 36, 200):  # The long one has more shapes than a session remembers.
            stream.truncate(0)
            for _ in range(length):
                (total,) = stream.run(None, {"x": np.ones((1, 1), np.float32)})
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert total == 200
    assert blocks[-1] - blocks[1] < 200


def test_a_stream_on_qnn_leaves_nothing_on_the_cpu(tmp_path):
    session = dynshape.InferenceSession(
        SOURCE, options(NO_CPU), [need(QNN)], dims=DIMS, state="auto", dump_dir=tmp_path
    )
    chat = Chat(session.stream(), plain(SOURCE), tolerance=0.1)
    for count in (5, 1, 11):
        chat.say(count)
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)
    # With the rotary keys of a real model, this form crashes the emulator.
    graph = onnx.load(min(tmp_path.glob("*/*.onnx"))).graph
    turned = {node.input[0] for node in graph.node if node.op_type == "Transpose"}
    assert turned.isdisjoint(each.name for each in graph.output)


def test_a_cache_that_no_node_reads_is_not_cut_into_tiles():
    source = model(
        """g (float[1,n] x, float[1,p] old) => (float[1,n] y, float[1,q] new)
            { new = Concat<axis=1>(old, x)  y = Relu(x) }"""
    )
    session = session_for(source, {"n": 2, "p": 4}, {"old": "new"})
    check(session, plain(source), {"x": floats(1, 3), "old": floats(1, 2)})
    with pytest.raises(ShapeError, match="p is 9, over its largest bucket"):
        session.run(None, {"x": floats(1, 1), "old": floats(1, 9)})


@pytest.mark.parametrize(
    "attending",
    [
        "y, k, v = Attention<is_causal=1>(x, x, x, , pk, pv)",
        "k = Concat<axis=2>(pk, x)  v = Concat<axis=2>(pv, x)  y = Attention(x, k, v)",
    ],
    ids=["its own cache", "the model's cache"],
)
def test_onnxs_attention_reads_the_cache_in_place(attending, tmp_path):
    source = model(
        f"""g (float[1,2,n,4] x, float[1,2,p,4] pk, float[1,2,p,4] pv)
            => (float[1,2,n,4] y, float[1,2,t,4] k, float[1,2,t,4] v) {{ {attending} }}""",
        opset=23,
    )
    session = session_for(source, {"n": 4, "p": 16}, {"pk": "k", "pv": "v"}, dump_dir=tmp_path)
    stream, oracle = session.stream(), plain(source)
    state = stream.state
    for count in (3, 1, 4):
        feeds = {"x": floats(1, 2, count, 4)}
        y, state["pk"], state["pv"] = oracle.run(None, feeds | state)
        assert_same(stream.run(None, feeds), [y])
    (path,) = tmp_path.glob("*/*.onnx")
    readers = {node.op_type for node in onnx.load(path).graph.node if {*node.input} & {*state}}
    assert readers == {"Transpose", "MatMul"}


def test_a_state_may_become_empty():
    source = model(
        """g (float[n] x, float[p] old) => (float[k] frames, float[r] rest) {
            all = Concat<axis=0>(old, x)  size = Shape(all)  count = Div(size, four)
            end = Mul(count, four)  frames = Slice(all, zero, end)
            rest = Slice(all, end, size) }""",
        four=np.array([4]),
        zero=np.array([0]),
    )
    stream = session_for(source, {"n": 8, "p": 8}, {"old": "rest"}).stream()
    samples = floats(16)
    frames = [stream.run(None, {"x": x})[0] for x in np.split(samples, [5, 8, 14])]
    assert_same([np.concatenate(frames)], [samples])


def test_select_finds_the_batch_behind_another_dim():
    source = model(
        """g (float[b,3] x, float[e,b,3] memory) => (float[e,b,3] y, float[e,b,3] same) {
            y = Add(memory, x)  same = Identity(memory) }"""
    )
    stream = session_for(source, None, {"memory": "same"}).stream({"memory": floats(5, 2, 3)})
    stream.select([1, 0])
    assert_same([stream.state["memory"]], [floats(5, 2, 3)[:, [1, 0]]])


def test_select_does_not_guess_between_fixed_axes():
    source = model("g (float[2,3] x, float[2,2,3] h) => (float[2,2,3] hn) { hn = Add(h, x) }")
    with pytest.raises(ShapeError, match="which axis of its state is the batch"):
        session_for(source, None, {"h": "hn"}).stream().select([1, 0])


READS_ITS_STATE = {
    "to choose a branch": (
        "int64[1]",
        """is_first = Equal(h, zero)  hn = Add(h, one)
        y = If(is_first) <then_branch = a () => (float[?,4] p) { p = MatMul(x, w) },
                          else_branch = b () => (float[?,4] q) { q = Relu(x) }>""",
    ),
    "for a statistic": ("float[b,4]", "m = ReduceMean(h, zero)  hn = Add(x, m)  y = Relu(hn)"),
}


@pytest.mark.parametrize(("kind", "nodes"), READS_ITS_STATE.values(), ids=READS_ITS_STATE)
def test_the_host_can_read_the_values_of_the_state(kind, nodes):
    text = f"g (float[b,4] x, {kind} h) => (float[b,4] y, {kind} hn) {{ {nodes} }}"
    source = model(text, 18, w=(4, 4), zero=np.array([0]), one=np.array([1]))
    state = floats(3, 4) if kind.startswith("float") else np.array([0])
    session, oracle = session_for(source, {"b": 2}, {"h": "hn"}), plain(source)
    stream = session.stream({"h": state})
    for _ in range(2):
        y, state = oracle.run(None, {"x": floats(3, 4), "h": state})
        assert_same(stream.run(None, {"x": floats(3, 4)}), [y])
    assert session.stats().cpu_runs == 0
