"""Requests that the static graph must not serve, or must not be cut into parts for."""

import numpy as np
import pytest

import dynshape
from dynshape._config.target import Target
from tests.rules.cases import Case
from tests.rules.harness import Padded, check_case, check_session, plain, session_for

_RESTORED = "s = Shape(x); e = Add(r, m); y = Reshape(e, s)"


def serve(case, dims, **sizes):
    session = session_for(case.model, dims=dims)
    feeds = case.feeds(sizes, np.random.default_rng(0))
    check_session(session, feeds, plain(case.model)(feeds))
    return session


def test_a_size_wraps_as_its_type_does():
    nodes = "s = Shape(x); i = Cast<to=6>(s); h = Mul(i, int32{500000000}); y = Div(h, i)"
    serve(Case("float[n] x", nodes), {"n": 8}, n=6)


@pytest.mark.parametrize(
    "large",
    [
        "m = Mod(c, int32{4}); p = Mul(m, int32{1000000000})",
        "m = Mul(c, int32{100000000}); k = Concat<axis=0>(m, m, m, m); p = ReduceSum(k)",
        "m = Mod(c, int32{8}); p = Add(m, int32{2147483645})",
    ],
)
def test_a_size_may_overflow_only_for_some_requests(large):
    nodes = f"s = Shape(x); c = Cast<to=6>(s); {large}; y = Div(p, int32{{7}})"
    serve(Case("float[n] x", nodes), {"n": 8}, n=7)


@pytest.mark.parametrize(
    "large",
    [
        "d = Sub(9223372036854775807, s); p = Add(d, 4)",
        "m = Mod(s, 4); k = Mul(m, 3000000000000000000); c = Concat<axis=0>(k, k);p = CumSum(c, 0)",
    ],
)
def test_a_size_of_int64_may_overflow_too(large):
    serve(Case("float[n] x", f"s = Shape(x); {large}; y = Div(p, 7)"), {"n": 8}, n=3)


def test_a_short_half_precision_request_keeps_its_mean():
    case = Case("float16[n] x", "ReduceMean(x)", values={"x": (1, 2)})
    serve(case, {"n": 100_000}, n=1)


def test_a_slice_that_names_an_axis_twice_is_rejected():
    case = Case("float[n] x", "Slice(x, [0,1], [3,3], [0,0])")
    with pytest.raises(dynshape.ConfigError, match="Axis 0 is referred to more than once"):
        session_for(case.model, dims={"n": 8})


def test_only_the_padding_would_divide_by_zero():
    serve(Case("int64[n] a, int64 b", "Div(a, b)", values={"b": (0, 0)}), {"n": 4}, n=0)


def test_an_empty_part_of_a_concatenation_may_have_any_shape():
    case = Case("float[n,3] a, float[m,k] b", "Concat<axis=0>(a, b)")
    serve(case, {"n": 4, "m": 4}, n=2, m=0, k=2)


@pytest.mark.parametrize(
    "window",
    [
        'kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER"',
        "kernel_shape=[1], strides=[3], dilations=[7], ceil_mode=1",
    ],
)
def test_a_shape_that_onnx_infers_wrongly(window):
    nodes = f"p = MaxPool<{window}>(x); s = Shape(p); y = ConstantOfShape(s)"
    serve(Case("float[1,1,n] x", nodes), {"n": 8}, n=6)


@pytest.mark.parametrize("n", [7, 8])
@pytest.mark.parametrize(
    "size",
    ["m = Mod(s, [2]); k = Add(m, [1])", "k = Min(s, [1])", "m = Add(s, [1]); k = Div(m, [8])"],
)
@pytest.mark.parametrize("other", ["x", "float[3]"])
def test_a_size_that_broadcasts_as_1_sets_no_limit(size, other, n):
    nodes = f"s = Shape(x); {size}; c = ConstantOfShape(k); y = Add(c, {other})"
    serve(Case("float[n] x", nodes), {"n": 8}, n=n)


def test_dims_that_cancel_only_when_they_are_equal_set_no_limit():
    nodes = "s = Shape(z); r = Slice(x, s, [9223372036854775807], [2]); y = Conv<pads=[1,1]>(r, w)"
    case = Case("float[1,2,n] x, float[m] z, float[2,2,k] w", nodes)
    serve(case, {"n": 8, "m": 4, "k": 4}, n=6, m=2, k=3)


def test_a_merged_axis_of_one_element_is_spread():
    nodes = "f = Reshape(x, [-1]); s = Shape(z); e = Expand(f, s); y = ReduceSum(e)"
    case = Case("float[n,m] x, float[k] z", nodes)
    assert serve(case, {"n": 3, "m": 4, "k": 8}, n=1, m=1, k=5).stats().cpu_runs == 0


def test_rows_and_their_mask_may_be_merged_from_other_dims():
    nodes = """f = Reshape(x, [-1,3,4]); g = Reshape(z, [-1,3]);
        y = com.microsoft.MultiHeadAttention<num_heads=2>(f, f, f, "", g)"""
    case = Case("float[n,m,3,4] x, int32[k,j,3] z", nodes)
    assert serve(case, dict.fromkeys("nmkj", 4), n=2, m=3, k=3, j=2).stats().cpu_runs == 0


def test_scores_are_not_floored_by_a_maximum_that_cannot_broadcast():
    case = Case("float[2,n] x", "m = Max(x, x); y = Softmax(m)", opset=7)
    (leak,) = Padded(case.model, poisoned=False, target=Target(saturates=True)).analysis.leaks
    assert "does not broadcast" in leak.reason


@pytest.mark.parametrize("lacks_fused", [False, True])
def test_a_lone_key_that_its_bias_hides(lacks_fused):
    case = Case(
        "float[1,1,32] q, float[1,1,8,8] k, float[1,1,8,8] v, float[1,2,1,t] bias",
        """s = Shape(bias); n = Gather(s, 3); total = Cast<to=6>(n);
        y, a, b = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            q, "", "", k, v, int32[1]{0}, total, "", "", "", bias)""",
    )
    rng = np.random.default_rng(0)
    feeds = case.feeds({"t": 1}, rng)
    feeds["bias"][0, 0] = -np.inf
    graph = Padded(case.model, poisoned=False, target=Target(lacks_fused=lacks_fused))
    assert graph.check(feeds, plain(case.model)(feeds), {"t": 1}, {"t": 4}, rng)


def test_branches_of_different_shapes_at_an_opset_that_forbids_them():
    nodes = """m = ReduceSum<keepdims=0>(x); c = Less(m, 0.0); y = If(c) <
        then_branch = a () => (p) { p = ReduceMax(x) }, else_branch = b () => (q) { q = Neg(x) }>"""
    serve(Case("float[n] x", nodes, opset=10), {"n": 8}, n=3)


def test_a_loop_with_no_step_keeps_the_shape_that_onnxruntime_gives_it():
    nodes = """y = Loop(0, "") <body = step (int64 i, bool go) => (more, each) {
        more = Identity(go); each = Neg(x)
    }>"""
    serve(Case("float[n] x", nodes), {"n": 8}, n=3)


def test_a_one_sided_transform_of_complex_numbers():
    nodes = "s = Shape(x); r = Reshape(x, s); y = DFT<onesided=1>(r, 4)"
    serve(Case("float[1,n,c] x", nodes, 17), {"n": 8}, n=3, c=2)


def test_an_unusual_request_sets_no_limit():
    nodes = "s = Shape(x); i = Sub(s, [2]); y = Gather(x, i)"
    serve(Case("float[n] x", nodes), {"n": 8}, n=1)


def test_independent_rows_are_cut_into_parts():
    session = serve(Case("float[n,m] x", "Softmax(x)"), {"n": 4, "m": 8}, n=9, m=5)
    assert session.stats().buckets[0].runs == 3


@pytest.mark.parametrize(
    "nodes",
    [
        f"r = Reshape(x, [-1,2]); m = ReduceSum(r, [1]); {_RESTORED}",
        "s = Shape(x); d = Sub(s, [2]); c = ConstantOfShape(d); y = Neg(x)",
    ],
)
def test_parts_have_sizes_that_the_model_takes(nodes):
    assert serve(Case("float[n] x", nodes), {"n": 4}, n=10).stats().compiles == 1


def test_parts_that_would_differ_from_the_whole_are_refused():
    nodes = f"r = Reshape(x, [2,-1]); m = ReduceSum(r, [0]); {_RESTORED}"
    with pytest.raises(dynshape.ShapeError, match="largest bucket"):
        serve(Case("float[n] x", nodes), {"n": 4}, n=10)


def test_plain_padding_cuts_only_what_is_independent():
    nodes = f"r = Reshape(x, [2,-1]); m = ReduceSum(r, [0]); {_RESTORED}"
    session = session_for(Case("float[n,2] x", nodes).model, dims={"n": 2}, padding="plain")
    with pytest.raises(dynshape.ShapeError, match="largest bucket"):
        session.run(None, {"x": np.ones((4, 2), "f")})


def test_a_dim_that_is_not_padded_is_not_cut():
    nodes = f"r = Reshape(x, [2,-1]); m = ReduceSum(r, [0]); {_RESTORED}"
    unused = "v, i = TopK<sorted=0>(x, [1])"
    case = Case("float[n] x", f"{nodes}; {unused}", outputs="y")
    with pytest.raises(dynshape.ShapeError, match="largest bucket"):
        serve(case, {"n": 4}, n=8)


@pytest.mark.parametrize("blank", ['""', "float[0]"])
def test_a_blank_parameter_does_not_hide_a_shape_that_onnx_infers_wrongly(blank):
    resize = 'Resize<axes=[-3,-1,1], keep_aspect_ratio_policy="not_smaller">'
    nodes = f"r = ReduceMax(x); t = {resize}(r, {blank}, {blank}, [2,5,1]); y = Size(t)"
    case = Case("float[n,1,1] x", nodes)
    feeds = case.feeds({"n": 3}, np.random.default_rng(0))
    session = session_for(case.model, optimized=False, dims={"n": 4})
    check_session(session, feeds, plain(case.model, optimized=False)(feeds))


def test_running_statistics_do_not_carry_over_to_the_next_request():
    nodes = (
        "y, a, b = BatchNormalization<training_mode=1>(x, [1.0], [1.0], [1.0], [2.0]); z = Neg(b)"
    )
    case = Case("float[2,1,n] x", nodes)
    session, feeds = session_for(case.model, dims={"n": 4}), {"x": np.ones((2, 1, 3), np.float32)}
    for _ in range(3):
        check_session(session, feeds, plain(case.model)(feeds))


def test_a_range_may_start_where_the_data_says():
    nodes = "s = Shape(x); n = Gather(s, 0); end = Add(start, 3); y = Range(start, end, 1)"
    check_case(Case("float[n] x, int64 start", nodes))


def test_a_node_without_a_rule_rejects_sizes_even_if_only_its_shape_is_read():
    nodes = "_s = SplitToSequence(x); _e = SequenceErase(_s); t = SequenceAt(_e, 0); y = Shape(t)"
    for size in (2, 1):
        serve(Case("float[n,2] x", nodes), {"n": 4}, n=size)
    nodes = "s = Shape<end=1>(x); k = Concat<axis=0>(s, [0]); t = Reshape(x, k); y = Shape(t)"
    serve(Case("float[n,m,0] x", nodes), {"n": 4, "m": 4}, n=1, m=2)


@pytest.mark.parametrize(
    ("inputs", "nodes", "size"),
    [
        ("float[n,1] x", "s = Squeeze(x); y = ArgMax<keepdims=0>(s)", 1),
        ("float[0,n,2,2] x", "GlobalMaxPool(x)", 0),
    ],
)
def test_sizes_that_a_kernel_takes_and_the_inference_of_shapes_refuses(inputs, nodes, size):
    assert serve(Case(inputs, nodes), {"n": 4}, n=size).stats().cpu_runs == 1


def test_positions_that_a_bounded_size_takes_over_are_not_independent():
    nodes = "n = Shape(z); k = Sub([8], n); s = Concat<axis=0>(k, n); y = Reshape(x, s)"
    graph = Padded(Case("float[m,n] x, float[n] z", nodes).model, poisoned=False)
    assert graph.analysis.is_padded("m") and "m" in graph.stage.dependence


def test_a_stage_that_only_lends_its_shapes_is_left_out():
    nodes = (
        "p = MatMul(x, float[2,2]); s = Shape(p); "
        'y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(z, [0.,0.,.5,1.], "", s)'
    )
    serve(Case("float[n,2] x, float[m,2] z", nodes), {"n": 4, "m": 4}, n=3, m=2)


def test_a_dim_that_is_squeezed_away_after_the_batch():
    case = Case("float[n,m,1,1] x", "Squeeze(x, [1,3])")
    assert not Padded(case.model, poisoned=False).crashes
    serve(case, {"n": 4}, n=3, m=1)


_STEP = "g (int64 i, bool c) => (bool d, float[?] o) {d = Identity(c) o = Gather(x, i)}"
_LOOP = f"Loop<body={_STEP}>(n, bool{{1}})"


@pytest.mark.parametrize(
    "nodes",
    [
        _LOOP,
        f"If<then_branch=a () => (p) {{p = {_LOOP}}}, else_branch=b () => (q) {{q = Neg(x)}}>(e)",
    ],
)
def test_a_loop_over_what_the_data_keeps_may_take_no_step(nodes):
    nodes = f"x = Compress<axis=0>(z, keep); s = Shape(x); n = Gather(s, 0); y = {nodes}"
    case = Case("float[j,b] z, bool[j] keep", f"m = ReduceSum(z); e = Less(0.0, m); {nodes}")
    session = session_for(case.model, dims={"j": 4, "b": 4})
    for keeps in (True, False):
        feeds = {"z": np.ones((2, 3), "f"), "keep": np.full(2, keeps)}
        check_session(session, feeds, plain(case.model)(feeds))
        assert session.stats().cpu_runs == (not keeps)


@pytest.mark.parametrize("buckets", [4, "exact"])
def test_a_branch_that_is_not_taken_may_not_suit_the_sizes(buckets):
    sides = "then_branch=a () => (p) {p = Squeeze(x, [1])}, else_branch=b () => (q) {q = Neg(x)}"
    test = "s = Shape(x); n = Gather(s, 1); e = Equal(n, 1)"
    nodes = f"x = Compress<axis=0>(z, keep); {test}; y = If<{sides}>(e)"
    serve(Case("float[j,b] z, bool[j] keep", nodes), {"j": buckets, "b": buckets}, j=3, b=3)


@pytest.mark.parametrize("given", ['steps, ""', "3, going", "steps, long"])
def test_a_loop_that_the_data_gives_no_step_has_the_shapes_that_onnxruntime_infers(given):
    body = "g (int64 i, bool c) => (bool d, float[?,2] o) {d = Identity(c) o = Neg(x)}"
    tests = "going = Less(0, steps); s = Size(x); long = Less(4, s)"
    nodes = f"{tests}; y = Loop<body={body}>({given}); z = Shape(y)"
    model = Case("float[n,2] x, int64 steps", nodes, outputs="y, z").model
    session = session_for(model, dims={"n": 8})
    for steps in (2, 0):
        feeds = {"x": np.ones((3, 2), "f"), "steps": np.array(steps)}
        check_session(session, feeds, plain(model)(feeds))
        assert session.stats().cpu_runs == (steps == 0)
