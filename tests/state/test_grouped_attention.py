"""GroupQueryAttention, wired as onnxruntime-genai's builder does, with its cache in place."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from dynshape import DynshapeWarning, verify
from dynshape._session import compiling
from tests.models import assert_same, check, floats, model, plain
from tests.state.decoders import DIMS, VOCABULARY, Chat, caches, session_for

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")

FORMS = {"rotary": "do_rotary=1", "window": "local_window_size=5", "sink": "smooth_softmax=1"}


def grouped(form="do_rotary=1"):
    layers = "".join(
        f"""q{i} = MatMul(x{i}, w)
            a{i}, "present.{i}.key", "present.{i}.value" = com.microsoft.GroupQueryAttention
                <num_heads=4, kv_num_heads=2, {form}> (q{i}, , , "past_key_values.{i}.key",
                "past_key_values.{i}.value", lasts, whole {", cos, sin" * ("rotary" in form)})
            s{i} = Add(x{i}, a{i})  x{i + 1} = Tanh(s{i})
        """
        for i in range(2)
    )
    pasts, presents = caches("past_key_values", "past"), caches("present", "total")
    text = f"""g (int64[batch,seq] input_ids, int64[batch,total] attention_mask, {pasts})
        => (float[batch,seq,{VOCABULARY}] logits, {presents}) {{
        n = ReduceSum<keepdims=0>(attention_mask, axes)  last = Sub(n, one)
        lasts = Cast<to=6>(last)  shape = Shape(attention_mask)
        length = Gather(shape, one)  whole = Cast<to=6>(length)
        x0 = Gather(table, input_ids)  {layers}  logits = MatMul(x2, head) }}"""
    angles = floats(48, 8)
    weights = {"cos": np.cos(angles), "sin": np.sin(angles), "w": floats(64, 128) / 20 - 0.05}
    weights |= {"table": (VOCABULARY, 64), "head": (64, VOCABULARY)}
    source = model(text.replace(",4]", ",16]"), axes=np.array([1]), one=np.array(1), **weights)
    proto = onnx.load_from_string(source)
    proto.opset_import.add(domain="com.microsoft", version=1)
    return proto.SerializeToString()


@pytest.fixture(params=["fused", "taken apart"])
def kernel(request, monkeypatch):
    """The second is for a provider that cannot write into an input."""
    graph_of, in_place = compiling.graph_of, request.param == "fused"

    def adjusted(source, target, *rest):
        return graph_of(source, replace(target, writes_in_place=in_place), *rest)

    monkeypatch.setattr(compiling, "graph_of", adjusted)
    return request.param


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_chat_takes_two_graphs_over_one_cache(form, kernel):
    session, chat = Chat.on(grouped(form))
    session.warmup()
    assert session.stats().compiles == 2
    memory = set()
    for count in (5, 1, 19, 1, 3, 1, 16, 2):
        check(session, chat.oracle, chat.request(count) | chat.state)
        chat.say(count)
        memory.add(id(chat.stream._cells["past_key_values.0.key"].memory))
    chat.check_state()
    assert (session.stats().compiles, session.stats().cpu_runs, len(memory)) == (2, 0, 1)


def test_what_was_cut_off_or_failed_is_not_seen(kernel):
    session, chat = Chat.on(grouped(), batch=2, dims=DIMS | {"batch": 3})
    chat.say(14)
    poisoned = chat.stream.state
    for x in poisoned.values():
        x[:, :, 3:] = np.nan
    chat.stream = session.stream(poisoned)
    chat.truncate(3)
    chat.say(1)
    feeds = chat.request(12)
    feeds["input_ids"][0, -1] = VOCABULARY
    with pytest.raises(Exception, match="out of data bounds"):
        chat.stream.run(None, feeds)
    chat.check_state()
    chat.select([1, 0, 1])
    chat.fork().say(1)
    chat.say(1)
    chat.check_state()
    assert session.stats().cpu_runs == 0


def test_rows_of_unequal_length_take_the_general_graphs(kernel):
    session, chat = Chat.on(grouped(), batch=2, dims=DIMS | {"batch": 2})
    chat.say(6)
    chat.mask[1, 4:] = 0
    with pytest.warns(DynshapeWarning, match="unequal lengths"):
        chat.say(1)
    chat.say(1)
    chat.check_state()
    chat.truncate(4)
    chat.say(1)
    assert session.stats().cpu_runs == 0


def test_a_prompt_with_a_short_row_is_not_cut():
    """The operator would write a later piece of that row over an earlier one."""
    _, chat = Chat.on(grouped(), batch=2, dims=DIMS | {"batch": 2})
    feeds = chat.request(12)
    chat.fork().say(12)
    feeds["attention_mask"][1, 10:] = 0
    with pytest.warns(DynshapeWarning, match="rows that are shorter than the cache"):
        (logits,) = chat.stream.run(None, feeds)
    assert_same([logits], chat.oracle.run(["logits"], feeds | chat.state))


def test_the_graph_reports_lengths_that_no_mask_shows(kernel):
    proto = onnx.load_from_string(grouped())
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(2), "two"))
    next(node for node in proto.graph.node if node.op_type == "Sub").input[1] = "two"
    session, chat = Chat.on(proto.SerializeToString())
    chat.state = {name: floats(1, 2, 5, 16) for name in chat.state}
    chat.stream, chat.mask = session.stream(chat.state), np.ones((1, 5), np.int64)
    with pytest.warns(DynshapeWarning, match="unequal lengths"):
        chat.say(1)
    chat.check_state()


def test_a_buffer_of_the_full_length_takes_a_prompt_in_pieces():
    source = grouped()
    session, chat = session_for(source), Chat(None, plain(source))
    buffers = {name: np.zeros((1, 2, 48, 16), np.float32) for name in chat.state}
    check(session, chat.oracle, chat.request(19) | buffers)
    assert session.stats().compiles == 1


@pytest.mark.parametrize("read", ["past_key_values.0.key", "present.0.key"])
def test_a_buffer_that_another_node_reads_is_left_whole(read):
    proto = onnx.load_from_string(grouped())
    proto.graph.node.append(onnx.helper.make_node("ReduceMean", [read], ["mean"]))
    proto.graph.output.append(onnx.helper.make_tensor_value_info("mean", 1, [1, 1, 1, 1]))
    source = proto.SerializeToString()
    chat = Chat(None, plain(source))
    buffers = {name: floats(1, 2, 16, 16) + 1 for name in chat.state}
    check(session_for(source), chat.oracle, chat.request(3) | buffers)


def test_verify_tries_the_graphs_of_a_chat():
    """The general graphs would come with a warning."""
    assert verify(grouped(), dims=DIMS, state="auto", samples=4).ok
