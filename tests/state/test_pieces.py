"""A prompt above the largest bucket runs in pieces where that is proven, and else whole."""

from contextlib import nullcontext

import numpy as np
import pytest

from dynshape import DynshapeWarning, ShapeError, UnsafePaddingError
from tests.models import assert_same, check, floats, model, plain
from tests.state.decoders import DIMS, Chat, decoder, session_for

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")


def runs_whole(reason="in pieces the answer might differ"):
    return pytest.warns(DynshapeWarning, match=reason)


@pytest.mark.parametrize("buckets", [[1, 8], 1])
def test_a_model_that_attends_both_ways_is_checked_for_each_request(buckets):
    session, chat = Chat.on(decoder(causal=False), dims=DIMS | {"seq": buckets})
    chat.say(1)
    # With all of its own tokens hidden, this prompt does not look ahead.
    feeds = {"input_ids": np.zeros((1, 9), int), "attention_mask": np.eye(1, 10, dtype=int)}
    check(session, chat.oracle, feeds | chat.state)
    assert session.stats().cpu_runs == 0
    with runs_whole(r"seq is 9.*does not surely hide later tokens"):
        chat.say(9)
    chat.say(1)
    chat.check_state()
    assert session.stats().cpu_runs == 1


def test_strict_refuses_a_prompt_that_cannot_be_cut_and_keeps_the_state():
    _, chat = Chat.on(decoder(causal=False), padding="strict")
    chat.say(3)
    with pytest.raises(UnsafePaddingError, match=r"seq is 9.*Add a bucket"):
        chat.stream.run(None, chat.request(9))
    chat.say(1)


def test_one_graph_for_single_tokens_takes_a_prompt():
    session, chat = Chat.on(decoder(), dims=DIMS | {"seq": 1})
    chat.say(6)
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


def test_a_prompt_takes_no_runs_but_its_own():
    session, chat = Chat.on(decoder())
    chat.say(20)
    assert sum(bucket.runs for bucket in session.stats().buckets) == 3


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


def test_each_output_is_joined_in_its_own_way_or_needs_the_whole():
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
    with runs_whole("'own' would not be"):
        check(session, oracle, feeds)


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
    with runs_whole():
        check(session, plain(source), feeds)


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
    with runs_whole():
        check(session_for(source, {"n": 8}, {"h": "hn"}), plain(source), feeds)


@pytest.mark.parametrize(
    ("ending", "is_cut"),
    [
        ("w = Cast<to=1>(weights)  y = Mul(sums, w)", True),
        ("root = Sqrt(x)  y = Add(sums, root)", True),
        ("q, s, z = DynamicQuantizeLinear(sums)  y = DequantizeLinear(q, s, z)", False),
    ],
    ids=["quantised weights", "positive inputs", "a scale that spans positions"],
)
def test_a_running_sum_is_cut_unless_a_scale_spans_it(ending, is_cut):
    source = summing(ending, weights=np.array([1, 2], np.int8))
    feeds = {"x": np.abs(floats(20, 2)), "h": floats(1, 2)}
    with nullcontext() if is_cut else runs_whole("DynamicQuantizeLinear"):
        check(session_for(source, {"n": 8}, {"h": "hn"}), plain(source), feeds)


def test_pieces_are_as_long_as_a_listed_combination_allows():
    buckets = [{"batch": 1, "seq": 8, "past": 10}, {"batch": 2, "seq": 1, "past": 40}]
    session, chat = Chat.on(decoder(), dims=None, buckets=buckets)
    chat.say(19)
    chat.truncate(2)
    chat.select([0, 0])
    chat.say(3)
    assert sorted(bucket.sizes["seq"] for bucket in session.stats().buckets) == [1, 8]
    assert [bucket.runs for bucket in session.stats().buckets if bucket.sizes["seq"] == 1] == [6]


def test_a_stored_plan_keeps_its_proof(tmp_path, monkeypatch):
    for start in ("cold", "warm"):
        session, chat = Chat.on(decoder(), cache_dir=tmp_path)
        chat.say(19)
        assert (session.stats().compiles, session.stats().cpu_runs) == (start == "cold", 0)
        monkeypatch.setattr("dynshape._compile.compiler.Flow", None)
