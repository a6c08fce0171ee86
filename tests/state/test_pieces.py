"""A prompt above the largest bucket runs in pieces, if the model gives the same that way."""

from contextlib import nullcontext

import numpy as np
import pytest

from dynshape import ShapeError
from tests.models import assert_same, check, floats, model, plain
from tests.state.decoders import DIMS, Chat, decoder, session_for

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")


@pytest.mark.parametrize("buckets", [[1, 8], 1])
def test_a_model_that_attends_both_ways_is_refused(buckets):
    _, chat = Chat.on(decoder(causal=False), dims=DIMS | {"seq": buckets})
    chat.say(1)
    for _ in range(2):
        # Tokens that are all alike and hidden would not show it.
        feeds = {"input_ids": np.zeros((1, 9), int), "attention_mask": np.eye(1, 10, dtype=int)}
        with pytest.raises(ShapeError, match=r"seq is 9.*in pieces the model gives another"):
            chat.stream.run(None, feeds)
    chat.say(1)


def test_one_graph_for_single_tokens_takes_a_prompt():
    session, chat = Chat.on(decoder(), dims=DIMS | {"seq": 1})
    chat.say(6)
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


def test_the_model_is_tried_once():
    session, chat = Chat.on(decoder())
    chat.say(9)
    before = sum(bucket.runs for bucket in session.stats().buckets)
    chat.say(20)
    assert sum(bucket.runs for bucket in session.stats().buckets) == before + 3


@pytest.mark.parametrize("keywords", [{"state": None}, {"overflow": "error"}])
def test_pieces_need_state_and_leave_to_split(keywords):
    source = decoder()
    chat = Chat(None, plain(source))
    with pytest.raises(ShapeError, match="seq is 9, over its largest bucket, 8"):
        session_for(source, **keywords).run(None, chat.request(9) | chat.state)


def test_a_mask_of_the_wrong_length_is_not_cut_to_fit():
    _, chat = Chat.on(decoder())
    chat.say(9)
    for length, message in ((19, "too short for 20"), (20, "model rejects"), (30, "model rejects")):
        with pytest.raises(ShapeError, match=message):
            chat.stream.run(None, chat.request(20) | {"attention_mask": np.ones((1, length), int)})


def test_each_output_is_joined_or_refused_in_its_own_way():
    source = model(
        """g (float[1,n] x, float[1,p] old)
            => (float[1,n] sums, float[1,1] total, float[1,1] own, float[1,q] new) {
            new = Concat<axis=1>(old, x)  before = ReduceSum(old, one)  run = CumSum(x, axis)
            sums = Add(before, run)  total = ReduceSum(new, one)  own = ReduceSum(x, one) }""",
        one=np.array([1]),
        axis=np.array(1),
    )
    session, oracle = session_for(source, {"n": 4, "p": 16}, {"old": "new"}), plain(source)
    feeds, names = {"x": floats(1, 11), "old": floats(1, 3)}, ["total", "new", "sums"]
    assert_same(session.run(names, feeds), oracle.run(names, feeds))
    with pytest.raises(ShapeError, match="another own"):
        session.run(None, feeds)


def test_a_mask_for_each_query_is_cut_along_both_axes_unless_it_looks_ahead():
    source = model(
        """g (float[seq,4] x, float[seq,total] bias, float[past,4] old)
            => (float[seq,4] y, float[total,4] new) {
            new = Concat<axis=0>(old, x)  keys = Transpose(new)  scores = MatMul(x, keys)
            masked = Add(scores, bias)  weights = Softmax(masked)  y = MatMul(weights, new) }"""
    )
    session = session_for(source, {"seq": 4, "total": 32}, {"old": "new"})
    bias = np.triu(np.full((10, 15), -np.inf, np.float32), 6)
    feeds = {"x": floats(10, 4), "bias": bias, "old": floats(5, 4)}
    check(session, plain(source), feeds)
    bias[7, 13] = 0
    with pytest.raises(ShapeError, match="another y"):
        session.run(None, feeds)


def summing(ending, **constants):
    """`y` is a running sum that `ending` changes."""
    return model(
        f"""g (float[n,2] x, float[1,2] h) => (float[n,2] y, float[1,2] hn) {{
            run = CumSum(x, axis)  sums = Add(run, h)  all = ReduceSum(x, first)  hn = Add(h, all)
            {ending} }}""",
        axis=np.array(0),
        first=np.array([0]),
        **constants,
    )


@pytest.mark.parametrize(
    "source",
    [
        summing("ahead = Add(sums, hn)  y = Add(ahead, ban)", ban=np.array([0, -1e9], np.float32)),
        summing(
            "w = DequantizeLinear(weights, scale)  little = Mul(hn, w)  y = Add(sums, little)",
            weights=np.array([1, 2], np.int8),
            scale=np.array(0.02, np.float32),
        ),
    ],
    ids=["beside a banned token", "by less than a quantiser's rounding"],
)
def test_a_slight_look_ahead_is_found(source):
    feeds = {"x": floats(20, 2) - 0.5, "h": floats(1, 2)}
    with pytest.raises(ShapeError, match="another y"):
        session_for(source, {"n": 8}, {"h": "hn"}).run(None, feeds)


@pytest.mark.parametrize(
    ("ending", "tolerance"),
    [
        ("w = Cast<to=1>(weights)  y = Mul(sums, w)", 1e-4),
        ("root = Sqrt(x)  y = Add(sums, root)", 1e-4),
        ("q, s, z = DynamicQuantizeLinear(sums)  y = DequantizeLinear(q, s, z)", 0.2),
    ],
    ids=["quantised weights", "positive inputs", "a scale that spans positions"],
)
def test_a_model_that_only_looks_back_is_not_refused(ending, tolerance):
    source = summing(ending, weights=np.array([1, 2], np.int8))
    feeds = {"x": np.abs(floats(20, 2)), "h": floats(1, 2)}
    results = session_for(source, {"n": 8}, {"h": "hn"}).run(None, feeds)
    assert_same(results, plain(source).run(None, feeds), tolerance)


@pytest.mark.parametrize("ahead", [0, 0.05])
def test_a_look_ahead_is_told_from_the_scale_of_a_dynamic_quantiser(ahead):
    source = model(
        """g (int64[b,n] ids, float[b,1] h) => (float[b,n] y, float[b,1] hn) {
            x = Gather(table, ids)
            run = CumSum(x, axis)  sums = Add(run, h)  all = ReduceSum(x, one)  hn = Add(h, all)
            little = Mul(hn, ahead)  mixed = Add(sums, little)
            q, s, z = DynamicQuantizeLinear(mixed)  r = DequantizeLinear(q, s, z)
            w = Cast<to=1>(weights)  unit = ReduceMax(w)  y = Mul(r, unit) }""",
        axis=np.array(1),
        one=np.array([1]),
        ahead=np.array(ahead, np.float32),
        weights=np.array([0, 1], np.int8),
        table=floats(40) - 0.5,
    )
    session = session_for(source, {"n": 8}, {"h": "hn"})
    feeds = {"ids": np.arange(10, 30)[None], "h": floats(1, 1)}  # They could pass for positions.
    with pytest.raises(ShapeError, match="another y") if ahead else nullcontext():
        assert_same(session.run(None, feeds), plain(source).run(None, feeds), 0.2)


def test_pieces_are_as_long_as_a_listed_combination_allows():
    buckets = [{"batch": 1, "seq": 8, "past": 10}, {"batch": 2, "seq": 1, "past": 40}]
    session, chat = Chat.on(decoder(), dims=None, buckets=buckets)
    chat.say(19)
    chat.truncate(2)
    chat.select([0, 0])
    chat.say(3)
    assert sorted(bucket.sizes["seq"] for bucket in session.stats().buckets) == [1, 8]
    assert [bucket.runs for bucket in session.stats().buckets if bucket.sizes["seq"] == 1] == [6]
