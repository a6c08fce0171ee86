"""Each way of relating positions: those that look back run in pieces, and the rest whole."""

import warnings

import numpy as np
import onnx
import pytest

from dynshape import DynshapeWarning, ShapeError
from dynshape._plan.pieces import LARGEST_QUERY
from dynshape._runtime import VERSION
from tests.models import assert_same, check, floats, model, plain
from tests.state.decoders import session_for

LOWEST = np.finfo(np.float32).min
NUMBERS = {"i0": 0, "i1": 1, "i6": 6, "v0": [0], "v1": [1], "v2": [2], "back": [-1], "far": [2**62]}
FLOATS = {"f0": 0, "f1": 1, "low": LOWEST, "never": -np.inf, "weak": -20, "huge": 1e3}


def build(text, opset=18, **weights):
    weights |= {name: np.array(value) for name, value in NUMBERS.items()}
    weights |= {name: np.array(value, np.float32) for name, value in FLOATS.items()}
    proto = onnx.load_from_string(model(text, opset, **weights))
    proto.opset_import.add(domain="com.microsoft", version=1)
    return proto.SerializeToString()


def served(source, dims, state, *requests, tolerance=2e-4):
    """For each request in turn, whether it ran in its graphs. Answers and state must be right."""
    oracle, in_graphs = plain(source), []
    names = [each.name for each in oracle.get_outputs()]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", DynshapeWarning)
        session = session_for(source, dims, state)
        stream, held = session.stream(), None
        for feeds in requests:
            before, held = session.stats().cpu_runs, held or stream.state
            expected = dict(zip(names, oracle.run(None, feeds | held), strict=True))
            assert_same(stream.run(names, feeds), [*expected.values()], tolerance)
            held = {name: expected[output] for name, output in state.items()}
            in_graphs.append(session.stats().cpu_runs == before)
    assert all(in_graphs) != any("in pieces the answer might" in str(w.message) for w in said)
    return in_graphs


# Attention that is spelt out. Each form replaces some of these steps.
STEPS = {
    "inputs": "",
    "outputs": "",
    "x": "x = Identity(words)",
    "cache": "new = Concat<axis=1>(old, x)  all = Identity(new)",
    "weights": "masked = Where(causal, scores, low)  w = Softmax(masked)",
    "sum": "a = MatMul(w, all)",
    "y": "y = MatMul(a, head)",
}


def attending(**form):
    steps = STEPS | form
    return build(
        f"""g (int64[1,seq] ids, float[1,past,8] old {steps["inputs"]})
            => (float[1,?,?] y, float[1,?,8] new {steps["outputs"]}) {{
        p = Shape<start=1, end=2>(old)  s = Shape<start=1>(ids)  t = Add(p, s)
        begin = Squeeze(p)  end = Squeeze(t)  keys = Range(i0, end, i1)  own = Range(begin, end, i1)
        rows = Unsqueeze(own, v1)  causal = LessOrEqual(keys, rows)  words = Gather(table, ids)
        {steps["x"]}  {steps["cache"]}
        q = MatMul(x, wq)  turned = Transpose<perm=[0,2,1]>(all)  scores = MatMul(q, turned)
        {steps["weights"]}  {steps["sum"]}  {steps["y"]} }}""",
        table=(30, 8),
        wq=(8, 8),
        head=(8, 5),
        places=(64, 8),
        others=(64, 8),
    )


def prompt(count, **others):
    return {"ids": np.random.default_rng(count).integers(0, 29, (1, count)), **others}


def chat(source, *requests):
    return served(source, {"seq": [1, 4], "past": 40}, {"old": "new"}, *requests)


def added(low):
    return f"bias = Where(causal, f0, {low})  masked = Add(scores, bias)"


SOFTMAX = "w = Softmax(masked)"
LOOK_BACK = {
    "chosen": {},
    "added": {"weights": f"{added('never')}  {SOFTMAX}"},
    "multiplied": {
        "weights": f"""on = Cast<to=1>(causal)  off = Sub(f1, on)  bias = Mul(off, low)
            kept = Mul(scores, on)  masked = Add(kept, bias)  {SOFTMAX}"""
    },
    "clamped, through a view": {
        "weights": """shape = Concat<axis=0>(v1, v1, s, t)  wide = Reshape(scores, shape)
            bias = Where(causal, f0, never)  both = Add(wide, bias)  least = Max(both, low)
            masked = Squeeze(least, v0)  w = Softmax(masked)"""
    },
    "a window": {
        "weights": f"""first = Sub(rows, i6)  near = Less(first, keys)  seen = And(causal, near)
            masked = Where(seen, scores, low)  {SOFTMAX}"""
    },
    "two capped products": {
        "weights": f"""other = MatMul(x, turned)  both = Add(scores, other)  soft = Tanh(both)
            wide = Mul(weak, soft)  masked = Where(causal, wide, low)  {SOFTMAX}"""
    },
    "linear": {"weights": "on = Cast<to=1>(causal)  soft = Tanh(scores)  w = Mul(soft, on)"},
    "linear, with a decay": {
        "weights": """d = Sub(keys, rows)  f = Cast<to=1>(d)  decay = Sigmoid(f)
            on = Cast<to=1>(causal)  kept = Mul(on, scores)  w = Mul(kept, decay)"""
    },
    "values from a cache that may not be finite": {
        "x": "e = Exp(words)  x = Log(e)",
        "sum": "values = MatMul(all, wq)  a = MatMul(w, values)",
    },
    "einsum": {"sum": 'a = Einsum<equation="bqk,bkd->bqd">(w, all)'},
    "a table of positions": {"x": "place = Gather(places, own)  x = Add(words, place)"},
    "a table that the length chooses": {
        "x": """long = Greater(t, i6)  chosen = Where(long, places, others)
            place = Gather(chosen, own)  x = Add(words, place)"""
    },
    "the last logits": {"y": "z = Slice(a, back, far, v1)  y = MatMul(z, head)"},
    "the last logits, by index": {"y": "i = Sub(s, v1)  z = Gather<axis=1>(a, i)  y = Relu(z)"},
    "its own share of the cache": {"y": "z = Slice(all, p, t, v1)  y = Add(z, a)"},
    "a mean of the cache": {"y": "y = ReduceMean(all, v1)"},
}
LOOK_AHEAD = {
    "no mask": {"weights": "w = Softmax(scores)"},
    "one key ahead": {
        "weights": f"""next = Add(rows, i1)  seen = LessOrEqual(keys, next)
            masked = Where(seen, scores, low)  {SOFTMAX}"""
    },
    "a weak mask": {"weights": f"{added('weak')}  {SOFTMAX}"},
    "scores that outgrow a mask": {
        "weights": f"""big = Mul(scores, huge)  under = Neg(huge)  bias = Where(causal, f0, under)
            masked = Add(big, bias)  {SOFTMAX}"""
    },
    "a cap after the mask": {"weights": f"{added('low')}  c = Tanh(masked)  w = Softmax(c)"},
    "a floor after the mask": {"weights": f"{added('low')}  c = Max(masked, weak)  w = Softmax(c)"},
    "a mask after the softmax": {"weights": "u = Softmax(scores)  w = Where(causal, u, f0)"},
    "a product with 0 that later keys overflow": {
        "weights": """d = Sub(rows, keys)  f = Cast<to=1>(d)  decay = Mul(f, weak)
            both = Add(scores, decay)  e = Exp(both)  on = Cast<to=1>(causal)  w = Mul(e, on)"""
    },
    "a division by 0 at a later key": {
        "weights": f"""{added("low")}  u = Softmax(masked)  d = Sub(keys, rows)  e = Sub(d, i6)
            f = Cast<to=1>(e)  w = Div(u, f)"""
    },
    "values that a later key makes infinite": {
        "sum": """d = Sub(keys, i6)  e = Sub(d, v2)  f = Cast<to=1>(e)  g = Unsqueeze(f, v1)
            values = Div(all, g)  b = MatMul(w, values)  a = Tanh(b)"""
    },
    "a weight that one key divides by 0": {
        "sum": """d = Sub(keys, i6)  e = Sub(d, v2)  f = Cast<to=1>(e)  g = Div(w, f)
            b = MatMul(g, all)  a = Tanh(b)"""
    },
    "a third factor that is infinite at a later key": {
        "sum": """d = Sub(keys, rows)  e = Sub(d, i6)  f = Cast<to=1>(e)  g = Reciprocal(f)
            a = Einsum<equation="bqk,qk,bkd->bqd">(w, g, all)"""
    },
    "smoothed weights": {"weights": f"{added('low')}  u = Softmax(masked)  w = Add(u, f1)"},
    "keys that the data hides": {
        "weights": f"""good = Greater(scores, f1)  kept = Where(good, scores, low)
            masked = Where(causal, kept, low)  {SOFTMAX}"""
    },
    "a softmax over the queries": {"weights": f"{added('low')}  w = Softmax<axis=1>(masked)"},
    "scaled by the length": {"y": "n = Cast<to=1>(t)  y = Div(a, n)"},
    "positions from the end": {"x": "r = Sub(end, own)  e = Gather(places, r)  x = Add(words, e)"},
    "positions from zero": {"x": "r = Sub(own, begin)  e = Gather(places, r)  x = Add(words, e)"},
    "a mean over the tokens": {"y": "m = ReduceMean(a, v1)  y = Sub(a, m)"},
    "a mean of the cache for each token": {"y": "m = ReduceMean(all, v1)  y = Sub(a, m)"},
    "the first logits": {"y": "y = Slice(a, v0, v1, v1)"},
    "the weights themselves": {"y": "y = Identity(w)"},
    "the weights in one row": {"y": "row = Flatten(w)  y = Unsqueeze(row, v0)"},
    "a cache that is changed": {"cache": "all = Concat<axis=1>(old, x)  new = Tanh(all)"},
    "a cache in reverse": {"cache": "all = Concat<axis=1>(old, x)  new = Concat<axis=1>(x, old)"},
    "a cache of other values": {
        "cache": "all = Concat<axis=1>(old, x)  n = Neg(x)  new = Concat<axis=1>(old, n)"
    },
    "a sliding memory": {
        "cache": """all = Concat<axis=1>(old, x)  keep = Mul(back, i6)
            new = Slice(all, keep, far, v1)"""
    },
    "one scale for all tokens": {
        "y": "n, scale, z = DynamicQuantizeLinear(a)  y = DequantizeLinear(n, scale, z)"
    },
}


@pytest.mark.parametrize("form", LOOK_BACK.values(), ids=LOOK_BACK)
def test_attention_that_looks_back_runs_in_pieces(form):
    assert chat(attending(**form), prompt(10), prompt(1), prompt(9)) == [True] * 3


@pytest.mark.parametrize("form", LOOK_AHEAD.values(), ids=LOOK_AHEAD)
def test_anything_else_runs_whole(form):
    assert chat(attending(**form), prompt(10)) == [False]


@pytest.mark.parametrize(
    "softmax", [SOFTMAX, "wide = Cast<to=1>(masked)  u = Softmax(wide)  w = Cast<to=10>(u)"]
)
@pytest.mark.parametrize(("low", "in_pieces"), [(-65504, True), (-1e4, False)])
def test_the_lowest_half_hides_a_key_in_whatever_type_it_is_added(softmax, low, in_pieces):
    source = build(
        f"""g (float16[1,seq,8] x, float16[1,past,8] old)
            => (float16[1,seq,8] y, float16[1,?,8] new) {{
        p = Shape<start=1, end=2>(old)  s = Shape<start=1, end=2>(x)  t = Add(p, s)
        begin = Squeeze(p)  end = Squeeze(t)  keys = Range(i0, end, i1)  own = Range(begin, end, i1)
        rows = Unsqueeze(own, v1)  causal = LessOrEqual(keys, rows)  new = Concat<axis=1>(old, x)
        turned = Transpose<perm=[0,2,1]>(new)  scores = MatMul(x, turned)
        bias = Where(causal, seen, hidden)  masked = Add(scores, bias)
        {softmax}  y = MatMul(w, new) }}""",
        seen=np.array(0, np.float16),
        hidden=np.array(low, np.float16),
    )
    request = {"x": floats(1, 10, 8).astype(np.float16)}
    dims, state = {"seq": [1, 4], "past": 40}, {"old": "new"}
    assert served(source, dims, state, request, tolerance=4e-3) == [in_pieces]
    # The first token's score for the last is 80,000 above its own, which no half can hide.
    request["x"][0, :, 0] = [100] * 9 + [900]
    assert served(source, dims, state, request, tolerance=4e-3) == [False]


HALF_ATTENTION = {
    "spelt out": "scores = MatMul(q, turned)  masked = Add(scores, bias)  w = Softmax(masked)",
    "scaled up": """small = Div(q, much)  scores = MatMul(small, turned)  big = Mul(scores, much)
        masked = Add(big, bias)  w = Softmax(masked)""",
}


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("weights", HALF_ATTENTION.values(), ids=HALF_ATTENTION)
@pytest.mark.parametrize(
    ("cache", "sizes", "merge"),
    [("float16", [1, 4], False), ("float16", [1, 4], True), ("float", [1], False)],
)
def test_a_half_query_that_could_outweigh_the_mask_runs_whole(weights, cache, sizes, merge):
    source = build(
        f"""g (float16[b,seq,8] q, {cache}[b,seq,8] x, {cache}[b,past,8] old)
            => (float16[b,seq,8] y, {cache}[b,?,8] new) {{
        p = Shape<start=1, end=2>(old)  s = Shape<start=1, end=2>(x)  t = Add(p, s)
        begin = Squeeze(p)  end = Squeeze(t)  keys = Range(i0, end, i1)  own = Range(begin, end, i1)
        rows = Unsqueeze(own, v1)  causal = LessOrEqual(keys, rows)  new = Concat<axis=1>(old, x)
        all = Cast<to=10>(new)  turned = Transpose<perm=[0,2,1]>(all)
        bias = Where(causal, seen, hidden)  {weights}  y = MatMul(w, all) }}""",
        seen=np.array(0, np.float16),
        hidden=np.array(-65504, np.float16),
        much=np.array(1024, np.float16),
    )
    kind = np.float16 if cache == "float16" else np.float32
    request = {"q": floats(2, 10, 8).astype(np.float16), "x": floats(2, 10, 8).astype(kind)}
    request["x"][..., 0], request["old"] = [-10] * 9 + [10], np.zeros((2, 0, 8), kind)
    session = session_for(source, {"b": 1, "seq": sizes, "past": 40}, {"old": "new"}, merge=merge)
    for query, cpu_runs in ((1, 0), (4000, 1)):
        request["q"][1, 1, 0] = query
        check(session, plain(source), request, 2e-2)
        assert session.stats().cpu_runs == cpu_runs


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("is_normed", [False, True])
def test_a_query_in_single_precision_is_bounded_by_a_norm_or_else_reported(is_normed, tmp_path):
    source = build(
        f"""g (float[1,seq,8] given, float[1,seq,8] x, float[1,past,8] old)
            => (float[1,seq,8] y, float[1,?,8] new) {{
        p = Shape<start=1, end=2>(old)  s = Shape<start=1, end=2>(x)  t = Add(p, s)
        begin = Squeeze(p)  end = Squeeze(t)  keys = Range(i0, end, i1)  own = Range(begin, end, i1)
        rows = Unsqueeze(own, v1)  causal = LessOrEqual(keys, rows)  new = Concat<axis=1>(old, x)
        q = {"LayerNormalization(given, gain)" if is_normed else "Neg(given)"}
        turned = Transpose<perm=[0,2,1]>(new)  scores = MatMul(q, turned)
        bias = Where(causal, f0, hidden)  masked = Add(scores, bias)  w = Softmax(masked)
        y = MatMul(w, new) }}""",
        gain=np.ones(8, "f"),
        hidden=np.array(-1e30, "f"),
    )
    request = {"given": floats(1, 10, 8), "x": floats(1, 10, 8), "old": np.zeros((1, 0, 8), "f")}
    request["x"][0, 9, 0] = 1e14
    session = session_for(source, {"seq": [1, 4], "past": 40}, {"old": "new"}, dump_dir=tmp_path)
    for query, cpu_runs in ((1, 0), (-1e17, 0 if is_normed else 1)):
        request["given"][0, 1, 0] = query
        check(session, plain(source), request)
        assert session.stats().cpu_runs == cpu_runs
    outputs = {y.name for path in tmp_path.glob("*/*.onnx") for y in onnx.load(path).graph.output}
    assert (LARGEST_QUERY in outputs) != is_normed


def test_an_image_is_cut_around_but_not_through():
    source = attending(
        inputs=", bool[1,total] image",
        weights=f"""mine = Gather<axis=1>(image, own)  column = Transpose(mine)
            both = And(column, image)  seen = Or(causal, both)
            masked = Where(seen, scores, low)  {SOFTMAX}""",
    )
    for first, in_pieces in ((4, True), (3, False)):
        image = (np.arange(10) >= first) & (np.arange(10) < first + 4)
        assert chat(source, prompt(10, image=image[None])) == [in_pieces]


def test_padding_is_cut_unless_it_hides_every_key_from_a_position():
    source = attending(
        inputs=", bool[1,total] real",
        weights=f"seen = And(causal, real)  masked = Where(seen, scores, low)  {SOFTMAX}",
    )
    for padding, in_pieces in ((slice(7, 10), True), (slice(2, 6), True), (slice(0, 2), False)):
        real = np.ones((1, 10), bool)
        real[:, padding] = False
        assert chat(source, prompt(10, real=real)) == [in_pieces]


@pytest.mark.parametrize(
    "hiding",
    [
        "seen = Cast<to=9>(flags)  kept = Where(seen, scores, low)",
        "off = Sub(f1, flags)  padding = Mul(off, low)  kept = Add(scores, padding)",
    ],
)
def test_padding_that_is_kept_in_the_state_may_hide_every_key(hiding):
    source = attending(
        inputs=", float[1,seq] real, float[1,past] earlier",
        outputs=", float[1,?] flags",
        weights=f"""flags = Concat<axis=1>(earlier, real)  {hiding}
            bias = Where(causal, f0, low)  masked = Add(kept, bias)  {SOFTMAX}""",
    )
    request = prompt(10, real=(np.arange(10) >= 2)[None].astype(np.float32))
    state = {"old": "new", "earlier": "flags"}
    assert served(source, {"seq": [1, 4], "past": 40}, state, request) == [False]


def test_the_last_logits_come_from_the_last_piece_if_it_has_them():
    source = attending(inputs=", int64[1] keep", y="i = Neg(keep)  y = Slice(a, i, far, v1)")
    requests = [prompt(10, keep=np.array([count])) for count in (1, 3, 0)]
    assert chat(source, *requests) == [True, False, False]


def test_a_later_nan_reaches_earlier_tokens_as_in_the_whole():
    source = attending(inputs=", float[1,seq,8] soft", x="x = Add(words, soft)", y="y = Relu(x)")
    soft = floats(1, 10, 8)
    soft[0, 9] = np.inf
    assert chat(source, prompt(10, soft=soft)) == [False]


@pytest.mark.parametrize(("rows", "graphs"), [(64, 2), (12, 4)])
@pytest.mark.parametrize("lengths", [(20, 1, 6), (3, 1, 14, 1)])
def test_pieces_take_the_rotary_tables_of_the_whole_prompt(rows, graphs, lengths):
    """As in Phi-3, whose tables for a short context may also have fewer rows."""
    source = build(
        f"""g (float[1,seq,16] x, int64[1,total] mask, float[1,1,past,16] k, float[1,1,past,16] v)
            => (float[1,seq,16] y, float[1,1,total,16] kn, float[1,1,total,16] vn) {{
        sum = ReduceSum<keepdims=0>(mask, v1)  last = Sub(sum, i1)  lasts = Cast<to=6>(last)
        shape = Shape(mask)  n = Gather(shape, i1)  whole = Cast<to=6>(n)  long = Greater(n, most)
        cos, sin = If(long) <
            then_branch = a () => (float[64,8] c, float[64,8] s)
                {{ c = Identity(cos1)  s = Identity(sin1) }},
            else_branch = b () => (float[{rows},8] c, float[{rows},8] s)
                {{ c = Identity(cos0)  s = Identity(sin0) }}>
        y, kn, vn = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1, do_rotary=1>
            (x, x, x, k, v, lasts, whole, cos, sin) }}""",
        most=np.array(12),
        **dict.fromkeys(["cos0", "sin0"], (rows, 8)),
        **dict.fromkeys(["cos1", "sin1"], (64, 8)),
    )
    session = session_for(source, {"seq": [1, 4], "total": 32}, {"k": "kn", "v": "vn"})
    session.warmup()
    stream, oracle = session.stream(), plain(source)
    state = stream.state
    for count, total in zip(lengths, np.cumsum(lengths), strict=True):
        feeds = {"x": floats(1, count, 16), "mask": np.ones((1, total), np.int64)}
        y, state["k"], state["v"] = oracle.run(None, feeds | state)
        assert_same(stream.run(None, feeds), [y])
    assert (session.stats().compiles, session.stats().cpu_runs) == (graphs, 0)


@pytest.mark.parametrize(("sizes", "in_pieces"), [([1], False), ([1, 2], True)])
def test_a_bias_that_hides_the_first_key_from_grouped_attention(sizes, in_pieces):
    source = build(
        """g (float[1,seq,16] x, float[1,1,seq,total] bias, float[1,1,past,16] k,
            float[1,1,past,16] v) => (float[1,seq,16] y, float[1,1,?,16] kn, float[1,1,?,16] vn) {
        n = Shape<start=3>(bias)  last = Sub(n, v1)  lasts = Cast<to=6>(last)  whole = Cast<to=6>(n)
        y, kn, vn = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>
            (x, x, x, k, v, lasts, whole, , , , bias) }"""
    )
    request = {"x": floats(1, 3, 16), "bias": floats(1, 1, 3, 3)}
    request["bias"][..., 0] = LOWEST
    dims = {"seq": sizes, "past": 8}
    assert served(source, dims, {"k": "kn", "v": "vn"}, request) == [in_pieces]


def test_no_piece_is_told_its_tables_in_a_graph_that_cannot_be_trusted():
    source = build(
        """g (float[1,n,8] x, float[1,p,8] old, float[1,1,m] z)
            => (float[1,n,64] y, float[1,?,8] new, float[1,1,?] pooled) {
        new = Concat<axis=1>(old, x)  t = Shape<start=1, end=2>(new)  long = Greater(t, i6)
        chosen = Where(long, a, b)  y = MatMul(x, chosen)
        pooled = MaxPool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(z) }""",
        a=(8, 64),
        b=(8, 64),
    )
    request = {"x": floats(1, 10, 8), "z": floats(1, 1, 9)}
    assert served(source, {"n": 4, "p": 16, "m": "exact"}, {"old": "new"}, request) == [False]


MHA = "com.microsoft.MultiHeadAttention<num_heads=2"
FUSED = {
    "causal": ("y, kn, vn = Attention<is_causal=1, {heads}>(x, x, x, , k, v)", True),
    "masked": ("y, kn, vn = Attention<{heads}>(x, x, x, causal, k, v)", True),
    "unmasked": ("y, kn, vn = Attention<{heads}>(x, x, x, , k, v)", False),
    "unidirectional": (f"y, kn, vn = {MHA}, unidirectional=1>(x, x, x, , , , k, v)", True),
    "biased": (f"y, kn, vn = {MHA}>(x, x, x, , , bias, k, v)", True),
    "both ways": (f"y, kn, vn = {MHA}>(x, x, x, , , , k, v)", False),
    "crossed": (f"y, vn, kn = {MHA}, unidirectional=1>(x, x, z, , , , k, v)", False),
}


@pytest.mark.parametrize(("node", "in_pieces"), FUSED.values(), ids=FUSED)
def test_attention_in_one_operator(node, in_pieces):
    source = build(
        f"""g (float[1,seq,8] x, float[1,2,past,4] k, float[1,2,past,4] v)
            => (float[1,seq,8] y, float[1,2,?,4] kn, float[1,2,?,4] vn) {{
        p = Shape<start=2, end=3>(k)  s = Shape<start=1, end=2>(x)  t = Add(p, s)  z = Neg(x)
        begin = Squeeze(p)  end = Squeeze(t)  keys = Range(i0, end, i1)  own = Range(begin, end, i1)
        rows = Unsqueeze(own, v1)  causal = LessOrEqual(keys, rows)
        flat = Where(causal, f0, never)  front = Concat<axis=0>(v0, v1)
        bias = Unsqueeze(flat, front)
        {node.replace("{heads}", "q_num_heads=2, kv_num_heads=2")} }}""",
        opset=23,
    )
    requests = ({"x": floats(1, count, 8)} for count in (9, 6))
    assert (
        served(source, {"seq": 4, "past": 20}, {"k": "kn", "v": "vn"}, *requests) == [in_pieces] * 2
    )


GRU = "GRU<hidden_size=3{}>"
LAYERS = f"""a, b = Split<num_outputs=2>(h)  u, an = {GRU.format("")}(x, w, r, , , a)
    mid = Squeeze(u, v1)  z, bn = {GRU.format("")}(mid, w, r, , , b)  y = Squeeze(z, v1)"""
KEEP = "first = Neg(v2)  hn = Slice(all, first, far, v0)"
CONVOLVED = (
    "t = Transpose<perm=[1,2,0]>(all)  c = Conv{}(t, kernel)  y = Transpose<perm=[2,0,1]>(c)"
)
SCAN = """hn, y = Scan<num_scan_inputs=1 {}, body = step (float[2,1,3] s, float[1,3] e)
    => (float[2,1,3] n, float[2,1,3] o) {{ both = Add(s, e)  n = Tanh(both)  o = Neg(n) }}>(h, x)"""
RECURRENT = {
    "stacked layers": (f"{LAYERS}  hn = Concat<axis=0>(an, bn)", True),
    "swapped layers": (f"{LAYERS}  hn = Concat<axis=0>(bn, an)", False),
    "a state that decays": (f"{LAYERS}  both = Concat<axis=0>(an, bn)  hn = Tanh(both)", False),
    "both directions": (
        f"""ww = Concat<axis=0>(w, w)  rr = Concat<axis=0>(r, r)
        y, hn = {GRU.format(', direction="bidirectional"')}(x, ww, rr, , , h)""",
        False,
    ),
    "a causal convolution": (f"all = Concat<axis=0>(h, x)  {KEEP}  {CONVOLVED.format('')}", True),
    "a padded convolution": (
        f"all = Concat<axis=0>(h, x)  {KEEP}  {CONVOLVED.format('<pads=[0,1]>')}",
        False,
    ),
    "a convolution that keeps the wrong end": (
        f"all = Concat<axis=0>(h, x)  hn = Slice(all, v0, v2, v0)  {CONVOLVED.format('')}",
        False,
    ),
    "a scan": (SCAN.format(""), True),
    "a scan backwards": (SCAN.format(", scan_input_directions=[1]"), False),
}


@pytest.mark.parametrize(("nodes", "in_pieces"), RECURRENT.values(), ids=RECURRENT)
def test_recurrences(nodes, in_pieces):
    text = f"g (float[n,1,3] x, float[2,1,3] h) => (float[] y, float[2,1,3] hn) {{ {nodes} }}"
    source = build(text, w=(1, 9, 3), r=(1, 9, 3), kernel=(3, 3, 3))
    requests = ({"x": floats(count, 1, 3)} for count in (9, 6))
    assert served(source, {"n": 4}, {"h": "hn"}, *requests) == [in_pieces] * 2


@pytest.mark.skipif(VERSION < (1, 32), reason="older versions lack these operators")
def test_the_recurrences_of_a_hybrid_model():
    source = build(
        """g (float[1,n,2] x, float[1,2,2] c, float[1,1,2,2] h)
            => (float[1,n,2] y, float[1,2,2] cn, float[1,1,2,2] hn) {
        t = Transpose<perm=[0,2,1]>(x)  u, cn = com.microsoft.CausalConvWithState(t, kernel, , c)
        q = Transpose<perm=[0,2,1]>(u)
        y, hn = com.microsoft.LinearAttention<q_num_heads=1, kv_num_heads=1, update_rule="linear">
            (q, q, q, h) }""",
        kernel=(2, 1, 3),
    )
    requests = ({"x": floats(1, count, 2) / 2} for count in (9, 6))
    assert served(source, {"n": 4}, {"c": "cn", "h": "hn"}, *requests) == [True, True]


def test_a_window_does_not_run_over_the_seam_of_two_sequences():
    source = build(
        """g (float[1,2,n] x, float[1,2,1] h) => (float[1,2,?] y, float[1,2,1] hn) {
        all = Concat<axis=2>(h, x)  hn = Slice(all, back, far, v2)
        flat = Concat<axis=0>(v1, v1, back)  row = Reshape(all, flat)  c = Conv(row, kernel)
        pairs = Concat<axis=0>(v1, back, v2)  z = Reshape(c, pairs)
        y = Transpose<perm=[0,2,1]>(z) }""",
        kernel=(1, 1, 3),
    )
    assert served(source, {"n": 4}, {"h": "hn"}, {"x": floats(1, 2, 9)}) == [False]


NOT_ROWS = {
    "layers along the batch": ("rows,2", "n = Neg(x)  m = Concat<axis=0>(x, n)  hn = Add(h, m)"),
    "rows in reverse": ("b,2", "s = Neg(far)  m = Slice(x, back, s, v0, back)  hn = Add(h, m)"),
    "reshaped, not turned": (
        "b,2",
        "t = Transpose(x)  s = Shape(x)  m = Reshape(t, s)  hn = Add(h, m)",
    ),
    "turned at one size only": (
        "b,2",
        """u = Add(h, x)  n = Shape<end=1>(x)  is_two = Equal(n, v2)  hn = If(is_two) <
            then_branch = a () => (float[?,?] o) { o = Transpose(u) },
            else_branch = b () => (float[?,?] o) { o = Identity(u) }>""",
    ),
    "a pair of rows": ("b,c", "t = Transpose(x)  m = MatMul(x, t)  hn = Add(h, m)"),
}


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(("shape", "nodes"), NOT_ROWS.values(), ids=NOT_ROWS)
def test_select_refuses_axes_that_are_not_rows(shape, nodes):
    source = build(f"g (float[b,2] x, float[{shape}] h) => (float[?,?] hn) {{ {nodes} }}")
    stream = session_for(source, None, {"h": "hn"}).stream()
    stream.run(["hn"], {"x": floats(2, 2)})
    with pytest.raises(ShapeError, match=r"select: .* rows"):
        stream.select([1, 0])


def test_select_moves_the_heads_of_a_row_together_and_leaves_what_has_no_rows():
    source = build(
        """g (float[b,2] x, float[heads] h, float[1] steps) => (float[?] hn, float[1] next) {
            m = Reshape(x, back)  hn = Add(h, m)  next = Add(steps, f1) }"""
    )
    stream = session_for(source, None, {"h": "hn", "steps": "next"}).stream()
    stream.run(["hn"], {"x": floats(3, 2)})
    stream.select([2, 0])
    assert_same([*stream.state.values()], [floats(3, 2)[[2, 0]].ravel(), np.ones(1, np.float32)])


def test_select_refuses_a_constant_state_whose_layers_lie_along_the_batch():
    source = build(
        """g (float[b] x, float[rows] h) => (float[2,b] y, float[rows] same) {
            b = Shape(x)  s = Concat<axis=0>(v2, b)  m = Reshape(h, s)  y = Add(m, x)
            same = Identity(h) }"""
    )
    stream = session_for(source, None, {"h": "same"}).stream({"h": floats(4)})
    with pytest.raises(ShapeError, match=r"select: .* rows"):
        stream.select([1, 0])


def test_select_does_not_take_the_length_of_a_source_for_the_batch():
    source = build(
        """g (float[1,n] x, float[1,m] mask, float[1,m] memory, float[1,p] old)
            => (float[1,m] y, float[1,m] same, float[1,q] new)
            { y = Mul(mask, memory)  same = Identity(memory)  new = Concat<axis=1>(old, x) }"""
    )
    session = session_for(source, None, {"memory": "same", "old": "new"})
    stream = session.stream({"memory": floats(1, 3)})
    stream.select([0])
    assert_same([stream.state["memory"]], [floats(1, 3)])
    with pytest.raises(ShapeError, match="has 1 rows"):
        stream.select([1, 0])


def test_select_does_not_take_a_single_head_for_the_batch():
    source = build(
        """g (float[b,1,n] x, float[b,1,p] old, float[1,q] log)
            => (float[b,1,?] new, float[1,?] more)
            { new = Concat<axis=2>(old, x)  more = Concat<axis=1>(log, entry) }""",
        entry=(1, 1),
    )
    stream = session_for(source, None, {"old": "new", "log": "more"}).stream()
    stream.run(["new"], {"x": floats(3, 1, 2)})
    with pytest.raises(ShapeError, match="which axis of its state is the batch"):
        stream.select([0])


NOT_POSITIONS = {
    "prepended": "new = Concat<axis=1>(x, old)",
    "rescaled": "all = Concat<axis=1>(old, x)  new = Softmax(all)",
    "evicted by an input": "all = Concat<axis=1>(old, x)  new = Slice(all, start, far, v1)",
    "evicted by single tokens": """all = Concat<axis=1>(old, x)  s = Shape<start=1>(x)
        is_one = Equal(s, v1)  new = If(is_one) <
            then_branch = a () => (float[1,?] o) { o = Slice(all, v1, far, v1) },
            else_branch = b () => (float[1,?] o) { o = Identity(all) }>""",
    "reversed": "all = Concat<axis=1>(old, x)  s = Neg(far)  new = Slice(all, back, s, v1, back)",
}


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("nodes", NOT_POSITIONS.values(), ids=NOT_POSITIONS)
def test_truncate_refuses_a_cache_that_is_not_only_appended_to(nodes):
    text = f"g (float[1,n] x, int64[1] start, float[1,p] old) => (float[1,q] new) {{ {nodes} }}"
    stream = session_for(build(text), None, {"old": "new"}).stream()
    stream.run(["new"], {"x": floats(1, 3), "start": np.array([-4])})
    with pytest.raises(ShapeError, match="old does not keep each position"):
        stream.truncate(2)
