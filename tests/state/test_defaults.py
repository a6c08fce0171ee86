"""A decoder needs no settings: its cache is found, and a step needs only its tokens."""

import numpy as np
import onnx
import pytest

import dynshape
from dynshape import ConfigError, ShapeError
from tests.models import assert_same, check, floats, model, plain
from tests.state.decoders import (
    Chat,
    caches,
    constants,
    decoder,
    empty_cache,
    layers,
    one_thread,
    session_for,
)
from tests.state.test_cross_attention import merged, steps
from tests.state.test_grouped_attention import grouped

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")


def renamed(source, change):
    proto = onnx.load_from_string(source)
    for value in (*proto.graph.input, *proto.graph.output):
        value.name = change(value.name)
    for names in (each for node in proto.graph.node for each in (node.input, node.output)):
        names[:] = map(change, list(names))
    return proto.SerializeToString()


def test_a_cache_is_found_whatever_it_is_called():
    def change(name):
        return name.replace("past_key_values", "before").replace("present", "after")

    source = renamed(decoder(), change)
    stream, chat = session_for(source).stream(), Chat(None, plain(decoder()))
    feeds = chat.request(11)
    logits, *presents = chat.oracle.run(None, feeds | chat.state)
    assert_same(stream.run(None, feeds), [logits])
    assert list(stream.state) == [*map(change, chat.state)]
    assert_same([*stream.state.values()], presents)


@pytest.mark.parametrize(
    ("result", "nodes"),
    [
        ("float[1,n]", "all = Concat<axis=1>(PAST, x)  y = ReduceSum(all)  PRESENT = Neg(x)"),
        (
            "double[1,?]",
            "all = Concat<axis=1>(PAST, x)  y = ReduceSum(x)  PRESENT = Cast<to=11>(all)",
        ),
    ],
    ids=["only the new positions", "another type"],
)
def test_the_usual_names_alone_make_no_state(result, nodes):
    text = f"g (float[1,n] x, float[1,p] PAST) => (float[1,1] y, {result} PRESENT) {{ {nodes} }}"
    source = model(text.replace("PAST", '"past_key_values.0"').replace("PRESENT", '"present.0"'))
    session, feeds = (
        session_for(source, None),
        {"x": floats(1, 3), "past_key_values.0": floats(1, 2)},
    )
    assert_same(session.run(None, feeds), plain(source).run(None, feeds))
    with pytest.raises(ConfigError, match="no state to stream"):
        session.stream()


def test_joining_two_inputs_makes_no_state():
    text = """g (float[n,4] a, float[m,4] b) => (float[?,4] both, float[?,4] y)
        { both = Concat<axis=0>(a, b)  y = MatMul(both, w) }"""
    with pytest.raises(ConfigError, match="no state to stream"):
        session_for(model(text, w=(4, 4)), None).stream()


def with_positions():
    proto = onnx.load_from_string(decoder())
    ids = onnx.helper.make_tensor_value_info("position_ids", 7, ["batch", "seq"])
    proto.graph.input.insert(2, ids)
    index, node = next(pair for pair in enumerate(proto.graph.node) if pair[1].output[0] == "turn")
    node.input[0] = "column"
    column = onnx.helper.make_node("Unsqueeze", ["position_ids", "two"], ["column"])
    proto.graph.node.insert(index, column)
    return proto.SerializeToString()


def test_a_step_may_leave_out_its_mask_and_positions():
    source, rng = with_positions(), np.random.default_rng(0)
    stream, oracle = session_for(source, {"seq": [1, 8], "total": 48}).stream(), plain(source)
    cache = empty_cache(oracle, batch=2)
    for count, kept in ((11, 11), (1, 12), (3, 5), (1, 6)):
        held = stream.length
        feeds = {"input_ids": rng.integers(0, 20, (2, count)).tolist()}
        usual = {"attention_mask": np.ones((2, held + count), np.int64)}
        usual["position_ids"] = np.tile(np.arange(held, held + count), (2, 1))
        logits, *presents = oracle.run(None, feeds | usual | cache)
        assert_same(stream.run(None, feeds), [logits])
        assert stream.length == held + count
        stream.truncate(kept)
        cache = {name: x[:, :, :kept] for name, x in zip(cache, presents, strict=True)}
    assert stream.fork().length == 6


def echoing_positions(x, positions, old, new="Concat<axis=1>(old, x)"):
    source = model(
        f"""g (float[{x}] x, int64[{positions}] position_ids, float[{old}] old)
            => (int64[{positions}] y, float[?,?] new) {{ new = {new}  y = Neg(position_ids) }}"""
    )
    return session_for(source, None, {"old": "new"}).stream()


@pytest.mark.parametrize(
    ("form", "shape", "expected"),
    [
        (("seq,b", "seq,b", "past,b", "Concat<axis=0>(old, x)"), (2, 3), [[2, 2, 2], [3, 3, 3]]),
        (("b,1", "b", "b,past"), (3, 1), [1, 1, 1]),
        (("3,1", "3", "3,past"), (3, 1), [1, 1, 1]),
        (("1,2", "2", "1,past"), (1, 2), [2, 3]),
    ],
)
def test_positions_count_along_the_tokens_wherever_those_lie(form, shape, expected):
    stream = echoing_positions(*form)
    stream.run(None, {"x": floats(*shape)})
    assert (-stream.run(None, {"x": floats(*shape)})[0]).tolist() == expected


def test_positions_are_not_made_up_if_the_cache_does_not_count_tokens():
    stream = echoing_positions("b,seq", "b,seq", "b,past", "Concat<axis=1>(old, x, x)")
    with pytest.raises(ShapeError, match="position_ids"):
        stream.run(None, {"x": floats(1, 2)})


def test_positions_are_not_made_up_if_either_axis_could_be_the_tokens():
    stream = echoing_positions("2,2", "2,2", "past,2", "Concat<axis=0>(old, x)")
    with pytest.raises(ShapeError, match="position_ids"):
        stream.run(None, {"x": floats(2, 2)})


def test_positions_are_not_made_up_for_a_cache_with_spare_room():
    session = session_for(with_positions(), {"seq": [1, 8], "total": 48})
    stream = session.stream(empty_cache(session, past=16))
    with pytest.raises(ShapeError, match=r"Required inputs.*position_ids"):
        stream.run(None, {"input_ids": [[1, 2]], "attention_mask": [[1, 1]]})


def test_the_mask_of_an_encoder_is_never_made_up():
    source = model(
        """g (float[1,n] x, float[1,m] attention_mask, float[1,m] memory, float[1,p] old)
            => (float[1,1] y, float[1,q] new)
            { new = Concat<axis=1>(old, x)  z = Mul(memory, attention_mask)  y = ReduceSum(z) }"""
    )
    stream = session_for(source, None, {"old": "new"}).stream()
    with pytest.raises(ShapeError, match="attention_mask"):
        stream.run(None, {"x": floats(1, 2), "memory": floats(1, 3)})


@pytest.fixture
def variables(monkeypatch):
    monkeypatch.setenv("ORT_MIGRAPHX_DYNAMIC_DIMENSIONS_INDEX", "1")
    monkeypatch.setenv("ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE", "40")


def generate(session, chat, counts):
    """As Optimum does: `run` is handed the whole cache at each step."""
    for count in counts:
        feeds = chat.request(count)
        _, *presents = check(session, chat.oracle, feeds | chat.state)
        chat.state, chat.mask = (
            dict(zip(chat.state, presents, strict=True)),
            feeds["attention_mask"],
        )


def graphs_of(session, *dims):
    assert session.stats().cpu_runs == 0
    return sorted(tuple(each.sizes.get(name) for name in dims) for each in session.stats().buckets)


def with_a_sliced_mask():
    """As Optimum exports OPT, GPT-J and BLOOM: nothing ties the mask's length to the cache."""
    text = layers().replace("total = Shape<start=1>(attention_mask)", "total = Add(held, count)")
    text = text.replace("count = Shape<start=1>(input_ids)", "")
    text = text.replace("Cast<to=9>(attention_mask)", "Cast<to=9>(cut)")
    lead = """count = Shape<start=1>(input_ids)
        held = Shape<start=2, end=3>("past_key_values.0.key")
        whole = Add(held, count)  start = Sub(one, one)
        cut = Slice(attention_mask, start, whole, one)"""
    return model(
        f"""g (int64[batch,seq] input_ids, int64[batch,total] attention_mask,
               {caches("past_key_values", "past")})
            => (float[batch,seq,20] logits, {caches("present", "total")}) {{ {lead} {text} }}""",
        **constants(),
    )


DECODERS = {"concat": decoder, "grouped": grouped, "a sliced mask": with_a_sliced_mask}


@pytest.mark.parametrize("make", DECODERS.values(), ids=DECODERS)
def test_the_two_variables_give_a_graph_for_one_token_and_one_context(variables, make):
    session = dynshape.InferenceSession(source := make(), one_thread())
    session.warmup()
    generate(session, Chat(None, plain(source)), (7, 1, 1, 20, *[1] * 11))
    assert graphs_of(session, "seq", "past") == [(1, 40), (40, 40)]


def test_the_two_variables_give_a_merged_decoder_two_graphs(variables):
    source = merged("Constant<value = float[0,1,4] {}>()")
    session = dynshape.InferenceSession(source, one_thread())
    stream = session.stream()
    for feeds, y, _ in steps(plain(source), [1] * 30, floats(2, 5, 4)):
        assert_same(stream.run(None, feeds), [y])
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)


def test_listed_sizes_and_state_false_stand(variables):
    source = decoder()
    for keywords, graphs in (({"dims": {"seq": 8}}, [(8, 40)]), ({"state": False}, [(40, 40)])):
        session = dynshape.InferenceSession(source, one_thread(), **keywords)
        generate(session, Chat(None, plain(source)), (7, 1))
        assert graphs_of(session, "seq", "past") == graphs
    with pytest.raises(ConfigError, match="no state to stream"):
        session.stream()


def test_a_maximum_for_the_batch_is_no_context(variables, monkeypatch):
    monkeypatch.setenv("ORT_MIGRAPHX_DYNAMIC_DIMENSIONS_INDEX", "0")
    monkeypatch.setenv("ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE", "2")
    session = dynshape.InferenceSession(source := decoder(), one_thread())
    generate(session, Chat(None, plain(source)), (7, 1))
    assert graphs_of(session, "batch", "past") == [(2, 512)] * 2


@pytest.mark.parametrize(("prompt", "contexts"), [(9, [512]), (400, [512, 768])])
def test_with_no_settings_200_tokens_take_at_most_three_graphs(prompt, contexts):
    session = dynshape.InferenceSession(source := decoder(), one_thread())
    generate(session, Chat(None, plain(source)), (prompt, *[1] * 199))
    *tokens, (_, first) = graphs_of(session, "seq", "past")
    assert (tokens, first) == ([(1, context) for context in contexts], 512)


def test_explain_shows_a_sessions_buckets_and_that_a_decoder_can_be_packed(variables):
    explanation = dynshape.analyze(decoder())
    assert explanation.merging.ways == ("stack", "pack")
    assert (explanation.buckets["seq"], explanation.splitting["seq"].way) == ([1, 40], "pieces")
