"""A prompt above the largest bucket runs in pieces, if the model gives the same that way."""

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


def test_a_mask_for_each_query_is_cut_along_both_axes():
    source = model(
        """g (float[seq,4] x, float[seq,total] bias, float[past,4] old)
            => (float[seq,4] y, float[total,4] new) {
            new = Concat<axis=0>(old, x)  keys = Transpose(new)  scores = MatMul(x, keys)
            masked = Add(scores, bias)  weights = Softmax(masked)  y = MatMul(weights, new) }"""
    )
    session = session_for(source, {"seq": 4, "total": 32}, {"old": "new"})
    bias = np.triu(np.full((10, 15), -np.inf, np.float32), 6)
    check(session, plain(source), {"x": floats(10, 4), "bias": bias, "old": floats(5, 4)})


def test_pieces_are_as_long_as_a_listed_combination_allows():
    buckets = [{"batch": 1, "seq": 8, "past": 10}, {"batch": 2, "seq": 1, "past": 40}]
    session, chat = Chat.on(decoder(), dims=None, buckets=buckets)
    chat.say(19)
    chat.truncate(2)
    chat.select([0, 0])
    chat.say(3)
    assert sorted(bucket.sizes["seq"] for bucket in session.stats().buckets) == [1, 8]
    assert [bucket.runs for bucket in session.stats().buckets if bucket.sizes["seq"] == 1] == [6]
