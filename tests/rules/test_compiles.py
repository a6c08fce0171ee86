"""What the table of cases cannot show: how many compiles a run of requests takes."""

import numpy as np
import pytest

from tests.rules.cases import Case
from tests.rules.harness import check_session, plain, session_for

GROUPED = Case(
    "float[b,s,32] q, float[b,s,16] k, float[b,1,p,16] past, int32[b,t] m",
    """n = ReduceSum<keepdims=0>(m, [1]); lasts = Sub(n, int32{1});
    shape = Shape(m); size = Gather(shape, 1); total = Cast<to=6>(size);
    one = Div(q, q); dirty = Mul(q, one);
    y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
        dirty, k, k, past, past, lasts, total, float[32,8], float[32,8])""",
    values={"m": (1, 1)},
)


def serve(case, dims, requests):
    """The number of compiles, once every answer has been compared with onnxruntime's."""
    rng, oracle = np.random.default_rng(0), plain(case.model)
    session = session_for(case.model, dims=dims)
    for sizes in requests:
        feeds = case.feeds(sizes, rng)
        check_session(session, feeds, oracle(feeds), f"at {sizes}")
    return session.stats().compiles


def test_grouped_attention_compiles_once_for_prompts_and_steps():
    prompts = [{"b": b, "s": s, "p": 0, "t": s} for b in (1, 2) for s in (8, 5, 2)]
    steps = [{"b": b, "s": 1, "p": p, "t": p + 1} for b in (1, 2) for p in (12, 11, 3, 1)]
    assert serve(GROUPED, {"b": 3, "s": 8, "p": 12}, prompts + steps) == 1


def test_grouped_attention_is_right_for_a_prompt_after_a_cache():
    requests = [{"b": 1, "s": 3, "p": 4, "t": 7}, {"b": 1, "s": 1, "p": 0, "t": 1}]
    assert serve(GROUPED, {"b": 3, "s": 8, "p": 12}, requests) == 1


def test_several_rows_take_a_prompt_after_a_cache_as_each_would_alone():
    feeds = GROUPED.feeds({"b": 2, "s": 3, "p": 4, "t": 7}, np.random.default_rng(0))
    oracle, session = plain(GROUPED.model), session_for(GROUPED.model, dims={"b": 3, "s": 8})
    rows = [oracle({name: x[row : row + 1] for name, x in feeds.items()}) for row in range(2)]
    check_session(session, feeds, {n: np.concatenate([row[n] for row in rows]) for n in rows[0]})


def test_a_shape_that_an_if_picks_costs_one_compile_for_each_side():
    case = Case(
        "float[n] x",
        """s = Shape(x); c = Greater(s, 4);
        y = If(c) <then_branch = a () => (t) { t = Softmax(x) },
                   else_branch = b () => (e) { e = Concat<axis=0>(x, x) }>""",
    )
    assert serve(case, {"n": 8}, [{"n": n} for n in range(1, 9)]) == 2


def test_every_chunk_takes_the_branch_that_the_whole_request_picks():
    case = Case(
        "float[n,2] x",
        """s = Shape<end=1>(x); c = Greater(s, 4);
        y = If(c) <then_branch = a () => (t) { t = Neg(x) },
                   else_branch = b () => (e) { e = Concat<axis=1>(x, x) }>""",
    )
    assert serve(case, {"n": 8}, [{"n": 9}, {"n": 19}]) == 1


@pytest.mark.parametrize(
    "attributes",
    [
        'mode="linear"',
        'nearest_mode="floor", coordinate_transformation_mode="asymmetric"',
        'nearest_mode="floor", coordinate_transformation_mode="align_corners"',
    ],
)
def test_resize_rounds_as_onnxruntime_does_at_long_sizes(attributes):
    case = Case(
        "float[1,1,n] x, float[m] other",
        f's = Shape(other); y = Resize<axes=[2], {attributes}>(x, "", "", s)',
    )
    pairs = np.random.default_rng(0).integers(1, 701, (150, 2)).tolist()
    assert serve(case, {"n": 700, "m": 700}, [{"n": n, "m": m} for n, m in pairs]) == 1


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil"])
def test_resize_is_right_near_ties(rounding):
    case = Case(
        "float[n] x, float[m] other",
        f's = Shape(other); y = Resize<nearest_mode="{rounding}">(x, "", "", s)',
    )
    serve(case, {"n": 30, "m": 30}, [{"n": n, "m": m} for n in (2, 14, 20) for m in range(1, 31)])
