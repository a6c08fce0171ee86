"""Sizes that shrink as a dim grows, or that the data decides, through a session."""

import itertools

import numpy as np
import onnxruntime as ort
import pytest

import dynshape
from dynshape import ConfigError, DynshapeWarning
from tests.models import CPU, check, floats, model, plain
from tests.runtime.kit import QNN, TOLERANCE, need

REMAINDER = model(
    """g (float[n, 2] x) => (float[?, 2] y, float[1, 2] total)
    <int64[1] four = {4}, int64[1] zero = {0}> {
        n = Shape<end = 1>(x)
        k = Mod(n, four)
        head = Slice(x, zero, k)
        y = MatMul(head, w)
        total = ReduceSum(y, zero)
    }""",
    w=(2, 2),
)
ROWS = model(
    """g (float[n] x, int64[1] at) => (float[n] y) {
        n = Shape(x)
        end = Add(at, n)
        rows = Slice(table, at, end)
        y = Add(x, rows)
    }""",
    table=(8,),
)
PLACED = model(
    """g (float[n, 2] text, bool[n] flags, float[k, 2] image) => (float[n, 2] y) {
        found = NonZero(flags)
        places = Transpose(found)
        y = ScatterND(text, places, image)
    }"""
)


def test_a_size_that_wraps_takes_one_graph_even_where_it_is_0(tmp_path):
    session = dynshape.InferenceSession(REMAINDER, dims={"n": 8}, padding="strict")
    dynshape.export(REMAINDER, tmp_path / "static.onnx", dims={"n": 8})
    exported = plain(str(tmp_path / "static.onnx"))
    for n in range(8, 0, -1):
        for each in (session, exported):
            check(each, plain(REMAINDER), {"x": floats(n, 2)})
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


def test_an_offset_that_cuts_a_slice_short_is_run_again():
    session = dynshape.InferenceSession(ROWS, dims={"n": 4})
    for at in range(6):
        check(session, plain(ROWS), {"x": floats(3), "at": np.array([at])})
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)
    with pytest.warns(DynshapeWarning, match="an offset or a count"):
        for at in (7, -5):  # One row, which broadcasts, and rows that count from the end.
            check(session, plain(ROWS), {"x": floats(3), "at": np.array([at])})
    with pytest.raises(Exception, match="Add"):
        session.run(None, {"x": floats(3), "at": np.array([6])})


def test_a_size_that_shrinks_as_two_dims_grow_takes_one_graph():
    source = model(
        """g (float[n] x, float[m] z) => (float[20] y) <int64[1] all = {20}, float two = {2}> {
            both = Concat<axis = 0>(x, z)
            used = Shape(both)
            left = Sub(all, used)
            rest = Expand(two, left)
            y = Concat<axis = 0>(both, rest)
        }"""
    )
    session = dynshape.InferenceSession(source, dims={"n": 8, "m": 8}, padding="strict")
    for n, m in [(8, 8), (1, 1), (3, 7)]:
        check(session, plain(source), {"x": floats(n), "z": floats(m)})
    assert session.stats().compiles == 1


def test_a_size_that_is_largest_when_nothing_is_selected_has_room():
    source = model(
        """g (float[n] x, bool[n] flags) => (float[1] y) <int64[1] zero = {0}, int64[1] one = {1}> {
            kept = Compress(x, flags)
            count = Shape(kept)
            lacking = Sub(one, count)
            end = Max(lacking, zero)
            first = Slice(x, zero, end)
            joined = Concat<axis = 0>(kept, first)
            y = ReduceSum(joined)
        }"""
    )
    session = dynshape.InferenceSession(source, dims={"n": 4})
    for flags in ([0, 0, 0], [0, 1, 1]):
        check(session, plain(source), {"x": floats(3), "flags": np.array(flags, bool)})
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


def test_a_slice_between_any_two_offsets_takes_one_graph():
    source = model(
        """g (int64[n] x, int64[1] start, int64[1] end) => (int64[1] y) {
            part = Slice(x, start, end)
            y = ReduceSum(part)
        }"""
    )
    session, oracle = dynshape.InferenceSession(source, dims={"n": 6}), plain(source)
    offsets = np.array([-(2**63), -7, -2, 0, 1, 4, 9, 2**63 - 1]).reshape(-1, 1)
    for n, start, end in itertools.product((6, 3, 1), offsets, offsets):
        check(session, oracle, {"x": 2 ** np.arange(n), "start": start, "end": end})
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)


@pytest.mark.parametrize(
    ("trips", "part"),
    [
        ("Sub(nine, n)", "Identity(s)"),
        ("Mod(n, three)", "Identity(s)"),
        ("Size(x)", "Slice(x, at, all)"),
        ("Size(x)", "Slice(x, back, all)"),  # All of it in step 0, and then ever more.
    ],
)
def test_a_loop_whose_trips_or_slices_shrink_takes_one_graph(trips, part):
    source = model(
        f"""g (float[n] x) => (float[n] y)
        <int64 nine = {{9}}, int64 three = {{3}}, int64[1] zero = {{0}}, bool yes = {{1}}> {{
            n = Size(x)
            all = Shape(x)
            trips = {trips}
            y = Loop(trips, yes, x)
            <body = b (int64 i, bool go, float[n] s) => (bool on, float[n] t) {{
                on = Identity(go)
                at = Unsqueeze(i, zero)
                back = Neg(at)
                part = {part}
                total = ReduceSum(part)
                t = Add(s, total)
            }}>
        }}"""
    )
    session = dynshape.InferenceSession(source, dims={"n": 8}, padding="strict")
    for n in range(8, 0, -1):
        check(session, plain(source), {"x": floats(n)})
    assert session.stats().compiles == 1


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_an_offset_that_makes_the_graph_fail_is_run_again():
    source = model(
        """g (float[n] x, int64[1] at) => (float[?] y) {
            n = Shape(x)
            end = Add(at, n)
            places = Slice(order, at, end)
            y = Gather(x, places)
        }""",
        order=np.array([9, 2, 1, 0, 1, 2]),
    )
    session = dynshape.InferenceSession(source, dims={"n": 4})
    for at in (1, -4):  # The graph reads the 9 for a negative offset, and the model does not.
        check(session, plain(source), {"x": floats(3), "at": np.array([at])})
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 1)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"x": floats(3), "at": np.array([0])})


def test_a_gather_of_the_first_half_is_not_taken_for_the_whole():
    source = model(
        """g (float[n] x) => (float[?] y) <int64 zero = {0}, int64 one = {1}, int64 two = {2}> {
            n = Size(x)
            half = Div(n, two)
            end = Add(half, one)
            places = Range(zero, end, one)
            y = Gather(x, places)
        }"""
    )
    session = dynshape.InferenceSession(source, dims={"n": 8}, padding="strict")
    for n in range(1, 9):
        check(session, plain(source), {"x": floats(n)})
    assert session.stats().compiles == 1


def test_a_flat_row_whose_sum_is_rounded_normalises_to_zero():
    source = model("g (float[n] x, float[n] w) => (float[n] y) { y = LayerNormalization(x, w) }")
    session = dynshape.InferenceSession(source, dims={"n": 64})
    for n in range(1, 65):
        (y,) = session.run(None, {"x": np.full(n, 1000.1, np.float32), "w": floats(n)})
        assert not y.any()


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_features_are_placed_at_flags_in_one_graph():
    session = dynshape.InferenceSession(PLACED, dims={"n": 8, "k": 4})
    for flags in ([1, 0, 1, 1, 0, 0, 0, 1], [0, 1, 0], [1]):
        feeds = {"text": floats(len(flags), 2), "flags": np.array(flags, bool)}
        check(session, plain(PLACED), feeds | {"image": floats(sum(flags), 2, seed=1)})
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)
    with pytest.raises(Exception, match="ScatterND"):
        session.run(None, feeds | {"image": floats(2, 2)})


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_a_size_is_rounded_as_the_model_says_at_every_optimisation_level(level):
    """The optimiser would compute 45 / 15, and get 3."""
    source = model(
        """g (float[n] x) => (float[1] y) <float one = {1}, float three = {3}> {
            shape = Shape(x)
            n = Cast<to = 1>(shape)
            inverse = Div(one, n)
            triple = Mul(n, three)
            product = Mul(inverse, triple)
            y = Ceil(product)
        }"""
    )
    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    session = dynshape.InferenceSession(source, options, dims={"n": 16})
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    (y,) = check(session, ort.InferenceSession(source, options, CPU), {"x": floats(15)})
    assert y == 4


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(("declared", "name"), [("unk__3", "unique_length"), ("kinds", "kinds")])
def test_a_dim_that_the_data_decides_has_a_readable_name(declared, name):
    source = model(
        f"""g (float[n] x) => (float[{declared}] u, float[?, 2] y) <int64[1] last = {{1}}> {{
            u = Unique(x)
            rows = Unsqueeze(u, last)
            y = MatMul(rows, w)
        }}""",
        w=(1, 2),
    )
    for key in (name, "u:0"):
        session = dynshape.InferenceSession(source, dims={key: 8})
        check(session, plain(source), {"x": floats(3)})
        assert [bucket.sizes for bucket in session.stats().buckets] == [{name: 8}]
    with pytest.raises(ConfigError, match=rf"{name} \(from the data\)"):
        dynshape.InferenceSession(source, dims={"other": 8})


def test_a_requirement_that_cannot_hold_says_why():
    source = model(
        """g (float[n, 2] x) => (float[n, 2] y) <int64[4] pads = {0, -2, 0, 2}> {
            y = Pad(x, pads)
        }"""
    )
    assert "it crops a whole axis away" in str(dynshape.analyze(source))


def test_an_expand_to_nothing_is_not_optimised_away():
    source = model(
        """g (float[n] x) => (float[?] y) <int64[1] one = {1}> {
            n = Shape(x)
            k = Sub(n, one)
            top = ReduceMax(x)
            rest = Expand(top, k)
            y = Concat<axis = 0>(rest, x)
        }"""
    )
    session = dynshape.InferenceSession(source, dims={"n": [1, 4]})
    for n in (1, 3):
        check(session, plain(source), {"x": floats(n)})


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_failed_check_shows_on_a_device_that_has_no_nan():
    source = model(
        "g (float[n] x, int64[1] at) => (y) "
        "{ s = Shape(x) end = Add(at, s) rows = Slice(table, at, end) y = Add(x, rows) }",
        table=(12,),
    )
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 8}, check=False)
    for at, cpu_runs in ((9, 0), (11, 1)):  # The last row alone broadcasts.
        check(session, plain(source), {"x": floats(3), "at": np.array([at])}, TOLERANCE[QNN])
        assert session.stats().cpu_runs == cpu_runs


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_loop_with_no_step_shows_on_a_device_that_has_no_nan():
    source = model(
        "g (float[n] x, int64 steps) => (y, z) { z = Relu(x) y = Loop <body = b (int64 i, bool c)"
        ' => (bool d, float[?] o) { d = Identity(c) o = Neg(x) }> (steps, "") }'
    )
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 8}, check=False)
    for steps, cpu_runs in ((2, 0), (0, 1)):
        check(session, plain(source), {"x": floats(3), "steps": np.array(steps)}, TOLERANCE[QNN])
        assert session.stats().cpu_runs == cpu_runs


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    "nodes",
    [
        "end = Reshape(a, one) part = Slice(x, zero, end) y = ReduceSum(part)",
        "k = Squeeze(a) y = Trilu <upper = 0> (x, k)",
    ],
)
def test_a_large_offset_on_a_device_with_32_bits(nodes):
    constants = "<int64[1] zero = {0}, int64[1] one = {1}>"
    source = model(f"g (float[n, 4] x, int64[1, 1] a) => (y) {constants} {{ {nodes} }}")
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 8}, check=False)
    for offset, cpu_runs in ((2, 0), (2**62 - 1, 1), (2**31, 2)):
        feeds = {"x": floats(5, 4), "a": np.array([[offset]])}
        check(session, plain(source), feeds, TOLERANCE[QNN])
        assert session.stats().cpu_runs == cpu_runs


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_large_unsigned_offset_on_a_device_with_32_bits():
    source = model(
        "g (float[n, 4] x, uint32[1] a) => (y) <int64[1] zero = {0}>"
        " { end = Cast <to = 7> (a) part = Slice(x, zero, end) y = ReduceSum(part) }"
    )
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 8}, check=False)
    for offset, cpu_runs in ((2, 0), (2**31, 1)):
        feeds = {"x": floats(5, 4), "a": np.array([offset], np.uint32)}
        check(session, plain(source), feeds, TOLERANCE[QNN])
        assert session.stats().cpu_runs == cpu_runs


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("merge", [False, True])
def test_large_data_in_a_repair_on_a_device_with_32_bits(merge):
    source = model(
        "g (int64[1, n] x) => (y) <int64[4] pads = {0, 1, 0, 1}>"
        ' { y = Pad <mode = "edge"> (x, pads) }'
    )
    keywords = {"dims": {"n": 8}, "merge": merge, "check": False}
    session = dynshape.InferenceSession(source, None, [need(QNN)], **keywords)
    for start, cpu_runs in ((2, 0), (2**40, 1)):
        check(session, plain(source), {"x": start + np.arange(5)[None]})
        assert session.stats().cpu_runs == cpu_runs


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    "nodes",
    [
        "near = Less(r, two)  w = Where(near, r, far)  y = ReduceMin(w)",
        "w = Expand(far, s)  y = ReduceMax(w)",
        "w = ConstantOfShape <value = int64[1] {1099511627776}> (s)  y = ReduceMax(w)",
    ],
)
def test_a_large_constant_on_a_device_with_32_bits(nodes):
    source = model(
        "g (float[n, 4] x) => (y, z) { s = Shape <end = 1> (x)  n = Squeeze(s)"
        f" r = Range(zero, n, one)  {nodes}  z = Relu(x) }}",
        **{name: np.array(n) for n, name in enumerate(["zero", "one", "two"])},
        far=np.array(2**63 - 1),
    )
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 8}, check=False)
    check(session, plain(source), {"x": floats(5, 4)}, TOLERANCE[QNN])


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_large_state_in_a_repair_on_a_device_with_32_bits():
    source = model(
        "g (int64[1, n] x, int64[1, past] old) => (y, int64[1, ?] new)"
        " { new = Concat <axis = 1> (old, x)  y = ReduceMax(new) }"
    )
    keywords = {"dims": {"n": 2, "past": 8}, "state": {"old": "new"}, "check": False}
    session = dynshape.InferenceSession(source, None, [need(QNN)], **keywords)
    stream = session.stream()
    for value, most, cpu_runs in ((3, 3, 0), (2**40, 2**40, 1), (5, 2**40, 2)):
        assert stream.run(["y"], {"x": np.array([[value]])})[0].item() == most
        assert session.stats().cpu_runs == cpu_runs


def test_positions_that_the_data_counts_are_no_large_constant():
    source = model(
        "g (int64[1, n] ids) => (y) { real = Greater(ids, zero)  ones = Cast <to = 7> (real)"
        " at = CumSum(ones, one)  y = Gather(table, at) }",
        zero=np.array(0),
        one=np.array(1),
        table=(16, 4),
    )
    session = dynshape.InferenceSession(source, None, [need(QNN)], dims={"n": 8}, check=False)
    for n in (3, 5):
        check(session, plain(source), {"ids": np.ones((1, n), np.int64)}, TOLERANCE[QNN])
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)
