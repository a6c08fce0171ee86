"""Which way a graph merges, and that its answers are then those of each request alone."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import dynshape
from dynshape._runtime import RUN_ERRORS
from tests.merging.kit import attention, check_many, check_shared, graph_runs, merging, sequence
from tests.models import centring, decoder, encoder, floats, model, plain, tokens
from tests.rules import test_hazards as hazards
from tests.rules.cases import Case

CONSTANTS = """
    <int64 i0 = {0}, int64 i1 = {1}, int64 last = {-1}, int64[1] v0 = {0}, int64[1] v1 = {1},
     int64[1] v2 = {2}, int64[1] back = {-1}, int64[1] far = {9999999999}, int64[2] rows = {-1, 4},
     int64[1] before = {-9999999999}, float half = {0.5}, float never = {-inf}>
"""
LENGTH = "shape = Shape(x) n = Gather(shape, i1)"
SCORES = "t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t)"
ROW_AND_PLACE = """
    shape = Shape(x) b = Gather(shape, i0) r = Range(i0, b, i1) row = Unsqueeze(r, v1)
    sums = ReduceSum<keepdims = 0>(x, v2) place = ArgMax<axis = 1>(sums)
    at = Concat<axis = 1>(row, place)
"""

PACKED = {
    "first token": "y = Gather<axis = 1>(x, i0)",
    "last token": "y = Gather<axis = 1>(x, last)",
    "a slice of the last token": "y = Slice(x, back, far, v1)",
    "all but the first token": "y = Slice(x, v1, far, v1)",
    "reversed": "y = Slice(x, back, before, v1, back)",
    "a token that the data picks": """
        m = ArgMax<axis = 1>(x) y = GatherElements<axis = 1>(x, m)""",
    "a token that the data picks, by its row and its place": f"""{ROW_AND_PLACE}
        y = GatherND(x, at)""",
    "mean": "y = ReduceMean<axes = [1]>(x)",
    "maximum, then a dense layer": "m = ReduceMax<axes = [1], keepdims = 0>(x) y = Gemm(m, w)",
    "less the mean": "m = ReduceMean<axes = [1, 2]>(x) y = Sub(x, m)",
    "over the length": f"{LENGTH} f = Cast<to = 1>(n) y = Div(x, f)",
    "the length itself": f"{LENGTH} y = Identity(n)",
    "positions from a range": f"{LENGTH} r = Range(i0, n, i1) p = Gather(table, r) y = Add(x, p)",
    "positions from a running sum": """
        on = Greater(x, half) ones = Cast<to = 7>(on) y = CumSum(ones, i1)""",
    "softmax over the positions": "y = Softmax<axis = 1>(x)",
    "learned pooling": f"{SCORES} m = MatMul(w, t) p = Softmax(m) y = MatMul(p, x)",
    "pooling by Einsum": 'y = Einsum<equation = "bti,btj->bij">(x, x)',
    "attention by Einsum": """
        s = Einsum<equation = "bqd,bkd->bqk">(x, x) p = Softmax(s)
        y = Einsum<equation = "bqk,bkd->bqd">(p, x)""",
    "attention with no softmax": f"{SCORES} y = MatMul(s, x)",
    "attention weights": f"{SCORES} y = Softmax(s)",
    "weights of the keys alone, spread over the queries": f"""{SCORES}
        m = ReduceMax<axes = [1]>(t) p = Softmax(m) shape = Shape(s) e = Expand(p, shape)
        y = MatMul(e, x)""",
    "sums in two precisions": """
        a = ReduceSum(x, v1) d = Cast<to = 11>(x) b = ReduceSum(d, v1) c = Cast<to = 1>(b)
        y = Add(a, c)""",
    "a softmax written out": f"""{SCORES}
        m = ReduceMax<axes = [2]>(s) d = Sub(s, m) e = Exp(d) z = ReduceSum(e, v2) y = Div(e, z)""",
    "a causal mask": f"{SCORES} c = Trilu<upper = 0>(s) y = MatMul(c, x)",
    "clipped at the length": f"{LENGTH} f = Cast<to = 1>(n) g = Div(half, f) y = Clip(x, g, f)",
    "a scatter among the features": """
        m = ArgMax<axis = 2>(x) v = ReduceMean<axes = [1]>(x) z = Sub(x, v) u = Slice(z, v0, v1, v2)
        y = ScatterElements<axis = 2>(x, m, u)""",
    "weights that are repeated for each row": """
        b = Shape<end = 1>(x) copies = Concat<axis = 0>(b, v1) r = Tile(w, copies)
        shape = Concat<axis = 0>(b, rows) each = Reshape(r, shape) y = MatMul(x, each)""",
    "tokens as rows": """
        f = Reshape(x, rows) g = Gemm(f, w) shape = Shape(x) h = Reshape(g, shape)
        y = ReduceMean<axes = [1]>(h)""",
}
STACKED = {
    "convolutions": """
        t = Transpose<perm = [0, 2, 1]>(x) a = Conv<pads = [1, 1]>(t, taps)
        b = Conv<pads = [1, 1], strides = [2]>(a, taps) y = GlobalAveragePool(b)""",
    "a recurrent layer both ways": """
        t = Transpose<perm = [1, 0, 2]>(x)
        y = RNN<direction = "bidirectional", hidden_size = 4>(t, cell, cell)""",
    "padded to a fixed length": """
        n = Shape<start = 1, end = 2>(x) most = Constant<value = int64[1] {20}>()
        rest = Sub(most, n) pads = Concat<axis = 0>(v0, v0, v0, v0, rest, v0) y = Pad(x, pads)""",
    "an Einsum over unpaired positions": 'y = Einsum<equation = "bkd,bqd->bq">(x, x)',
    "a view that mixes positions and features": """
        t = Transpose<perm = [0, 2, 1]>(x) shape = Shape(x) y = Reshape(t, shape)""",
    "a token that is overwritten": f"""{ROW_AND_PLACE}
        u = ReduceMean<axes = [1], keepdims = 0>(x) y = ScatterND(x, at, u)""",
    "a token in front": """
        a = Slice(x, v0, v1, v1) b = Concat<axis = 1>(a, x) y = Softmax<axis = 1>(b)""",
}
IN_TURN = {
    "a dynamic quantiser": "[culprit] y, scale, zero = DynamicQuantizeLinear(x)",
    "a convolution of the batch's mean": """
        [culprit] m = ReduceMean<axes = [0]>(x) t = Transpose<perm = [0, 2, 1]>(m)
        y = Conv<pads = [1, 1]>(t, taps)""",
}
LENGTHS = [5, 9, 2, 7, 3, 16, 4, 2, 6, 11]


def graph(body, batch="batch"):
    weights = {"w": (4, 4), "table": (64, 4), "taps": (4, 4, 3), "cell": (2, 4, 4)}
    return model(f"g (float[{batch}, seq, 4] x) => (y) {CONSTANTS} {{ {body} }}", **weights)


def requests(batches=(1, 2)):
    return [{"x": floats(batches[i % len(batches)], n, 4, seed=i)} for i, n in enumerate(LENGTHS)]


@pytest.mark.parametrize("name", PACKED)
def test_what_a_mask_or_an_offset_confines_is_packed(name):
    source = graph(PACKED[name])
    session = merging(source, {"batch": 2, "seq": 32})
    check_many(session, source, requests())
    assert dynshape.analyze(source).merging.ways == ("stack", "pack")
    assert (graph_runs(session), session.stats().compiles) == (2, 1)


@pytest.mark.parametrize("name", PACKED)
def test_a_model_with_a_fixed_batch_is_packed(name):
    source = graph(PACKED[name], batch=1)
    session = merging(source, {"seq": 40})
    check_many(session, source, requests([1]))
    assert graph_runs(session) == 2


@pytest.mark.parametrize("name", STACKED)
def test_rows_have_sizes_of_their_own(name):
    source = graph(STACKED[name])
    session = merging(source, {"batch": 8, "seq": 16})
    check_many(session, source, requests())
    assert dynshape.analyze(source).merging.ways == ("stack",)
    assert (graph_runs(session), session.stats().compiles) == (2, 1)


@pytest.mark.parametrize("name", IN_TURN)
def test_a_node_that_couples_rows_makes_requests_run_in_turn_and_is_named(name):
    source = graph(IN_TURN[name])
    session = merging(source, {"batch": 2, "seq": 32})
    check_many(session, source, requests())
    assert graph_runs(session) == len(LENGTHS)
    report = dynshape.analyze(source)
    assert report.merging.ways == ()
    assert "in turn" in str(report) and "'culprit'" in report.merging.not_stacked


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceL1"])
def test_a_reduced_scalar_stays_with_its_request(op):
    source = model(f"g (float[n] x, float z) => (a, b) {{ a = Neg(x) b = {op}(z) }}")
    session = merging(source, {"n": 8})
    check_many(session, source, [{"x": floats(n), "z": np.array(n - 2, "f")} for n in (1, 3, 2)])
    assert graph_runs(session) == 1


def test_requests_of_one_row_are_packed_whatever_the_model_does_with_its_batch():
    # PyTorch's x[arange(batch), at]. An index of -1 reads the row before, or else the last.
    source = model(
        f"""g (float[batch, seq, 4] x, int64[batch] at) => (y) {CONSTANTS} {{
            {LENGTH} b = Gather(shape, i0) r = Range(i0, b, i1) [culprit] starts = Mul(r, n)
            index = Add(starts, at) p = Softmax<axis = 1>(x) f = Reshape(p, rows)
            y = Gather(f, index)
        }}"""
    )
    session = merging(source, {"batch": [1, 2], "seq": 40})
    session.warmup()
    given = [each | {"at": np.array([i % 3 - 1])} for i, each in enumerate(requests([1]))]
    before = graph_runs(session)
    check_many(session, source, [*given, {"x": floats(2, 5, 4), "at": np.array([-1, -1])}])
    assert (graph_runs(session) - before, session.stats().compiles) == (3, 2)
    found = dynshape.analyze(source).merging
    assert found.ways == ("pack",) and "'culprit'" in found.not_stacked
    with pytest.raises(RUN_ERRORS, match=r"^Request 1: "):
        session.run_many(None, [given[0], given[2] | {"at": np.array([2])}, given[1]])


def test_an_operator_that_does_not_broadcast_gets_no_shared_operand():
    case = Case("float[n] x, float z", "a = Neg(x); b = Mean(z, 2.0)", opset=7)
    source = case.model.SerializeToString()
    given = [{"x": floats(n), "z": np.array(n, "f")} for n in (1, 3)]
    check_many(merging(source, {"n": 8}), source, given)


def test_one_mask_serves_all_layers(tmp_path):
    source = attention(masked=-1e4)
    session = merging(source, {"batch": 1, "seq": 32}, dump_dir=tmp_path)
    check_many(session, source, [sequence(n) for n in LENGTHS])
    (dump,) = tmp_path.rglob("*.onnx")
    nodes = onnx.load(dump).graph.node
    makers = {name: node for node in nodes for name in node.output}
    masks = {makers[node.input[0]].input[1] for node in nodes if node.op_type == "Softmax"}
    assert len(masks) == 1


def test_an_encoder_with_a_position_table_and_a_weak_mask():
    session = merging(encoder(), {"batch_size": 1, "sequence_length": 64})
    given = [tokens(2, n) for n in LENGTHS]
    for feeds in given:
        feeds["attention_mask"][1, 1:] = 0
    given[3]["attention_mask"][0] = 0
    check_many(session, encoder(), given)
    assert graph_runs(session) == 3


def test_prompts_and_steps_with_caches_of_different_lengths():
    def step(past, new):
        caches = {f"past{n}": floats(1, past, 8, seed=n) for n in range(2)}
        return tokens(1, new) | {"attention_mask": np.ones((1, past + new), np.int64)} | caches

    session = merging(decoder(), {"batch": 1, "seq": 16, "past": 32})
    check_many(session, decoder(), [step(*s) for s in [(0, 5), (9, 1), (0, 3), (14, 2), (3, 1)]])
    assert graph_runs(session) == 1


def test_an_input_without_a_batch_is_each_requests_own():
    source = model(
        "g (float[batch, seq] x, float scale) => (float[batch, seq] y) {y = Mul(x, scale)}"
    )
    session = merging(source, {"batch": 2, "seq": 16})
    given = [{"x": floats(2, n), "scale": np.array(n, np.float32)} for n in (3, 5, 7)]
    check_many(session, source, given)
    assert graph_runs(session) == 1


def test_a_row_takes_no_more_requests_than_it_has_segments():
    session = merging(centring(), {"batch": 1, "seq": 64})
    check_many(session, centring(), [{"x": floats(1, 1, seed=i)} for i in range(40)])
    assert graph_runs(session) == 3


def test_a_bucket_that_empties_a_tensor_serves_requests_in_turn():
    source = graph(PACKED["all but the first token"])
    session = merging(source, {"batch": 2, "seq": [1, 8]})
    session.warmup()
    check_many(session, source, [{"x": floats(1, 1, 4)}] * 2)
    check_many(session, source, [{"x": floats(1, n, 4)} for n in (3, 4)])


def test_indices_that_are_positions_are_not_taken_for_pointwise():
    source = model(
        """
        g (float[seq, 2] x, float[seq] u) => (y)
        <int64 i0 = {0}, int64 i1 = {1}, int64[1] v1 = {1}> {
            shape = Shape(u)
            n = Gather(shape, i0)
            range = Range(i0, n, i1)
            rows = Unsqueeze(range, v1)
            columns = Mul(rows, i0)
            at = Concat<axis = 1>(rows, columns)
            y = ScatterND(x, at, u)
        }
        """
    )
    given = [{"x": floats(n, 2), "u": floats(n)} for n in (3, 5, 4)]
    check_many(merging(source, {"seq": 16}), source, given)


def test_a_reshape_that_assumes_a_height_leaves_the_batch_independent():
    source = model(
        """
        g (float[batch, height, width] x) => (y) <int64[2] front = {0, 1}> {
            line = AveragePool<kernel_shape = [1]>(x)
            t = Transpose<perm = [0, 2, 1]>(line)
            half = MaxPool<kernel_shape = [2], strides = [2]>(t)
            columns = Shape<start = 2>(x)
            target = Concat<axis = 0>(front, columns)
            y = Reshape(half, target)
        }
        """
    )
    session = merging(source, {"batch": 4, "height": 2, "width": 16})
    check_many(session, source, [{"x": floats(1, 2, n)} for n in (5, 16, 9)])
    assert graph_runs(session) == 1


def with_contrib(text, **weights):
    proto = onnx.load_from_string(model(text, **weights))
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto.SerializeToString()


@pytest.mark.parametrize("batch", ["batch", 1])
@pytest.mark.parametrize(
    "call", ["Attention<{}>(x, w, b, ends)", "MultiHeadAttention<{}>(x, x, x, b, ends)"]
)
def test_fused_attention_whose_mask_is_a_length_for_each_row(call, batch):
    text = f"""g (float[{batch}, seq, 4] x, int32[{batch}] ends) => (y) {{
        y = com.microsoft.{call.format("num_heads = 2")}
    }}"""
    source = with_contrib(text, w=(4, 12), b=(12,))
    given = [
        each | {"ends": np.array([i % 3 + 1], np.int32)} for i, each in enumerate(requests([1]))
    ]
    session = merging(source, {"seq": 40})
    check_many(session, source, given)
    assert graph_runs(session) == 2
    if call.startswith("Attention"):
        with pytest.raises(InvalidArgument):
            session.run(None, given[0] | {"ends": np.array([-1], np.int32)})


def test_causal_attention_in_half_precision_gets_a_mask_of_four_axes():
    case = Case("float16[1,2,seq,4] x", "Attention<is_causal=1>(x, x, x)", 23)
    source, rng = case.model.SerializeToString(), np.random.default_rng(0)
    session = merging(source, {"seq": 8})
    given = [case.feeds({"seq": n}, rng) for n in (2, 3)]
    results = session.run_many(None, given)
    assert graph_runs(session) == 1
    for feeds, (y,) in zip(given, results, strict=True):
        np.testing.assert_allclose(y, plain(source).run(None, feeds)[0], atol=1e-2)


@pytest.mark.parametrize("mask", [", mask", ""])
def test_a_fused_embedding_restarts_its_positions_and_counts_each_mask(mask):
    text = f"""
        g (int32[batch, seq] ids, int32[batch, seq] mask) => (y, count) {{
            y, count = com.microsoft.EmbedLayerNormalization(ids, , table, table, , w, w{mask})
        }}
        """
    source = with_contrib(text, table=(32, 4), w=(4,))
    ids = [np.arange(n, dtype=np.int32)[None] for n in LENGTHS]
    session = merging(source, {"batch": 3, "seq": 32})
    check_many(session, source, [{"ids": x, "mask": (x < 4).astype(np.int32)} for x in ids])
    assert graph_runs(session) == 1


def test_independent_positions_behind_a_fixed_batch_are_packed_whole():
    source = graph("y = MatMul(x, w)", batch=1)
    session = merging(source, {"seq": 40})
    check_many(session, source, requests([1]))
    assert (dynshape.analyze(source).merging.ways, graph_runs(session)) == (("pack",), 2)
    check_many(session, source, [{"x": floats(1, n, 4)} for n in (3, 95, 0, 4)])
    assert session.stats().compiles == 1


@pytest.mark.parametrize("limits", ["z", '"", z'])
def test_a_limit_that_clip_lacks_still_stops_short_of_infinity(limits):
    source = model(f"g (float[b, n] x, float z) => (y) {{ y = Clip(x, {limits}) }}")
    x = np.float32([[np.inf, -np.inf, 1]])
    feeds = [{"x": x, "z": np.array(z, np.float32)} for z in (0, 2)]
    check_many(merging(source, {"b": 2, "n": 8}), source, feeds)


@pytest.mark.parametrize(
    "name", ["resize__antialias_packed_frames", "strings__gather_elements", "strings__prefix_each"]
)
def test_sizes_along_two_axes_and_rows_of_strings_are_packed(name):
    (source, dims), rng = hazards.load(name), np.random.default_rng(0)
    sizes = [dict.fromkeys(dims, length) | {"batch": 1} for length in (11, 4, 7)]
    given = [
        {x.name: hazards.array_for(x, each, rng) for x in source.graph.input} for each in sizes
    ]
    source = source.SerializeToString()
    check_shared(merging(source, dict.fromkeys(dims, 32) | {"batch": 1}), source, given)
