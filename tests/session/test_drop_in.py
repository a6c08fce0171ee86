"""What programs that were written for onnxruntime's session rely on."""

import gc
import threading
import tracemalloc
import weakref

import numpy as np
import onnxruntime as ort
import pytest

import dynshape
from dynshape._compile import compiler
from dynshape._runtime import VERSION
from dynshape._runtime.compiling import Backend
from dynshape._serve.cases import CaseRouter
from tests.models import assert_same, centring, check, floats, model, plain
from tests.session.test_adaptive import sizes_of
from tests.session.test_surface import described

RELU = "g (float[b, 4] x) => (y) { y = Relu(x) }"


def test_it_is_an_onnxruntime_session_with_every_method_its_own():
    assert isinstance(dynshape.InferenceSession(centring()), ort.InferenceSession)
    for name in dir(ort.InferenceSession):
        if not name.startswith("_"):
            assert getattr(dynshape.InferenceSession, name).__module__.startswith("dynshape"), name


def test_the_rarer_methods():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    ours, theirs = (
        dynshape.InferenceSession(centring(), dims={1: 8}),
        ort.InferenceSession(centring(), options),
    )
    expected = check(ours, theirs, {"x": (x := floats(2, 3))})
    for name in ("get_input_memory_infos", "get_output_memory_infos", "get_input_epdevices"):
        assert len(getattr(ours, name)()) == len(getattr(theirs, name)())
    assert ours.get_input_memory_infos()[0].name == "Cpu"
    if hasattr(theirs, "get_provider_graph_assignment_info"):
        parts = ours.get_provider_graph_assignment_info()
        assert {part.ep_name for part in parts} == {"CPUExecutionProvider"}
    assert ours.get_tuning_results() == theirs.get_tuning_results()
    assert ours.get_profiling_start_time_ns() == theirs.get_profiling_start_time_ns()
    ours.set_tuning_results([])
    if hasattr(theirs, "set_ep_dynamic_options"):
        ours.set_ep_dynamic_options({"ep.dynamic.workload_type": "Default"})
    assert ours.create_ortvalue_from_shape_and_type([2, 3], np.float32, "cpu").shape() == [2, 3]
    feeds, fetches = (ort.capi._pybind_state.OrtValueVector() for _ in range(2))
    feeds.push_back(ort.OrtValue.ortvalue_from_numpy(x)._get_c_value())
    ours.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y", "mean"], fetches, [])
    assert_same([ort.OrtValue(fetches[index]).numpy() for index in range(2)], expected)


def test_outputs_are_inferred_and_their_names_may_come_from_a_generator():
    ours, theirs = dynshape.InferenceSession(model(RELU)), plain(model(RELU))
    assert (
        described(ours.get_outputs())
        == described(theirs.get_outputs())
        == [("y", "tensor(float)", ["b", 4])]
    )
    assert ours.run((each.name for each in ours.get_outputs()), {"x": floats(3, 4)})[0].shape == (
        3,
        4,
    )


@pytest.mark.parametrize(
    "source",
    [
        model(RELU, 99),
        model("g (float[n] x, int64[n] i) => (y) { y = Add(x, i) }"),
        model("g (uint16[n] x) => (y) { y = MatMul(x, x) }"),
        model("g (float[n, 4] x) => (y) { y = MatMul(x, w) }", w=(500, 3)),
    ],
    ids=["opset", "types", "kernel", "weights"],
)
def test_a_model_that_onnxruntime_refuses_fails_at_construction(source):
    with pytest.raises(dynshape.ConfigError, match="onnxruntime refuses to load this model"):
        dynshape.InferenceSession(source)


def test_a_declared_scalar_may_be_fed_as_an_array():
    source = model(
        "g (float[n] x, float k) => (y) { m = ReduceMean<keepdims = 0>(x) y = Mul(m, k) }"
    )
    session = dynshape.InferenceSession(source, dims={"n": 8})
    for size, shape in [(3, (1,)), (4, ()), (5, (1,)), (2, (3,))]:
        check(session, plain(source), {"x": floats(size), "k": np.full(shape, 2, np.float32)})
    assert session.stats().compiles == 3


def test_lora_adapters(tmp_path):
    source = model(
        "g (float[n, 4] x, float[4, r] a) => (y) { h = MatMul(x, a) y = Softmax<axis = 0>(h) }",
        a=(4, 1),
    )
    session, oracle = dynshape.InferenceSession(source, dims={"n": 8}), plain(source)
    for seed, size in enumerate((3, 5)):
        saved, adapter, options = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
        weights = floats(4, 2, seed=seed)
        saved.set_parameters({"a": ort.OrtValue.ortvalue_from_numpy(weights)})
        saved.export_adapter(path := str(tmp_path / f"{seed}.onnx_adapter"))
        adapter.Load(path)
        options.add_active_adapter(adapter)
        for each in (options, ort.RunOptions()):
            feeds = {"x": floats(size, 4)}
            assert_same(session.run(None, feeds, each), oracle.run(None, feeds, each))
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)


def test_a_free_dimension_override_is_that_dims_bucket():
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("seq", 16)
    session = dynshape.InferenceSession(centring(), options, while_compiling="cpu")
    assert session.get_inputs()[0].shape == ["batch", 16]
    check(session, plain(centring()), {"x": floats(1, 5)})
    session.warmup()
    assert sizes_of(session) == [(1, 16)]
    session = dynshape.InferenceSession(centring(), options, dims={"seq": 32})
    check(session, plain(centring()), {"x": floats(1, 20)})


@pytest.mark.skipif(VERSION < (1, 24), reason="it records no placement")
def test_disabled_optimizers_reach_the_buckets():
    source = model("g (float[n, 4] x) => (y) { h = MatMul(x, w) y = Add(h, b) }", w=(4, 4), b=(4,))
    counts = []
    for disabled in (None, ["MatMulAddFusion"]):
        session = dynshape.InferenceSession(source, disabled_optimizers=disabled)
        check(session, plain(source), {"x": floats(3, 4)})
        counts += map(len, session.stats().buckets[0].placement.values())
    assert counts == [1, 2]


def test_the_other_keywords_of_onnxruntime_are_accepted():
    keywords = {"enable_fallback": 0, "read_config_from_model": False}
    ours, theirs = (each.InferenceSession(centring(), **keywords) for each in (dynshape, ort))
    check(ours, theirs, {"x": floats(2, 3)})


def test_closing_lets_a_request_in_chunks_finish(monkeypatch):
    session, compile_ = (
        dynshape.InferenceSession(centring(), dims={0: [1, 4], 1: 8}),
        Backend.compile,
    )

    def close_meanwhile(self, job):
        session.close()
        return compile_(self, job)

    monkeypatch.setattr(Backend, "compile", close_meanwhile)
    check(session, plain(centring()), {"x": floats(9, 5)})
    assert sizes_of(session) == [(4, 8), (1, 8)] and not sizes_of(session, loaded=True)


def test_a_dropped_session_frees_its_graphs_without_the_cycle_collector(monkeypatch):
    compile_, made = Backend.compile, []

    def noted(self, job):
        made.append(weakref.ref((compiled := compile_(self, job)).session))
        return compiled

    monkeypatch.setattr(Backend, "compile", noted)
    gc.disable()
    try:
        session = dynshape.InferenceSession(centring())
        session.run(None, {"x": floats(2, 3)})
        assert made[0]() is not None
        del session
        assert made[0]() is None
    finally:
        gc.enable()


def test_an_exception_in_a_callback_is_reported(monkeypatch):
    reported, done = [], threading.Event()
    monkeypatch.setattr(
        threading, "excepthook", lambda hook: (reported.append(hook.exc_type), done.set())
    )
    dynshape.InferenceSession(centring()).run_async(
        None, {"x": floats(1, 2)}, lambda *_: 1 / 0, None
    )
    assert done.wait(60) and reported == [ZeroDivisionError]


def counted_plans(monkeypatch):
    made, make_case = [], compiler.make_case
    monkeypatch.setattr(compiler, "make_case", lambda *a, **k: made.append(a) or make_case(*a, **k))
    return made


def test_threads_that_meet_an_unusual_shape_share_one_plan(monkeypatch):
    source = model("g (float[a] x, float[b] y) => (z) { s = Add(x, y) z = ReduceMean(s) }")
    session, start = dynshape.InferenceSession(source, dims={"a": 8, "b": 8}), threading.Barrier(6)
    made, ask = counted_plans(monkeypatch), CaseRouter.ask_model
    monkeypatch.setattr(CaseRouter, "ask_model", lambda *a: (ask(*a), start.wait(60)))
    requests = [{"x": floats(1), "y": floats(size)} for size in range(2, 8)]
    threads = [threading.Thread(target=session.run, args=(None, feeds)) for feeds in requests]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert (len(made), session.stats().runs) == (1, 6)


EMPTY_PAST = model(
    "g (float[p] past, float[n] x) => (y) { a = ReduceProd(past) b = Unique(past) "
    "c = ReduceSum(b) d = Add(a, c) y = Add(x, d) }"
)


@pytest.mark.filterwarnings("ignore:Padding p would")
def test_a_request_on_the_cpu_is_warned_of_counted_and_analysed_once(monkeypatch):
    session, made = dynshape.InferenceSession(EMPTY_PAST), counted_plans(monkeypatch)
    with pytest.warns(dynshape.DynshapeWarning, match="run unpadded on the CPU") as warned:
        for size in (1, 2, 3):
            check(session, plain(EMPTY_PAST), {"past": floats(0), "x": floats(size)})
    assert (len(warned), len(made), session.stats().cpu_runs) == (1, 1, 3)


def test_strict_never_takes_the_cpu_or_a_compile_for_each_size():
    session = dynshape.InferenceSession(EMPTY_PAST, dims={"p": "exact"}, padding="strict")
    with pytest.raises(dynshape.UnsafePaddingError, match="allow the CPU"):
        session.run(None, {"past": floats(0), "x": floats(3)})
    source = model("g (float[n] x) => (y) <int64[2] s = {-1, 3}> { y = Reshape(x, s) }")
    session = dynshape.InferenceSession(source, dims={"n": [6, 20]}, padding="strict")
    with pytest.raises(dynshape.UnsafePaddingError, match="cannot run at any bucket"):
        session.run(None, {"x": floats(9)})


def test_an_input_of_fixed_shape_is_work_for_the_provider():
    source = model("g (float[p] past, float[1] x) => (y) { a = ReduceMax(past) y = Max(x, a) }")
    feeds = {"past": floats(0), "x": floats(1)}
    with pytest.warns(dynshape.DynshapeWarning, match="run unpadded on the CPU"):
        check(dynshape.InferenceSession(source), plain(source), feeds)
    with pytest.raises(dynshape.UnsafePaddingError, match="allow the CPU"):
        dynshape.InferenceSession(source, padding="strict").run(None, feeds)


def test_under_strict_a_nan_is_rerun_in_a_static_graph():
    source = model(
        """g (float[1, 1, n, 2] x) => (y) {
            k = Transpose<perm = [0, 1, 3, 2]>(x)
            s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, x)
        }"""
    )
    session, x = (
        dynshape.InferenceSession(source, dims={"n": 8}, padding="strict"),
        floats(1, 1, 3, 2),
    )
    x[0, 0, 1, 0] = -np.inf
    with pytest.warns(dynshape.DynshapeWarning, match="a graph of their own"):
        check(session, plain(source), {"x": x})
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_split_model_keeps_nothing_that_passed_between_its_stages():
    source = model(
        """g (float[1, 1, n] x) => (y) {
            a = Conv(x, w)  u = Unique(a)  m = ReduceMax(u)  b = Add(a, m)  y = Conv(b, v)
        }""",
        w=(64, 1, 1),
        v=(1, 64, 1),
    )
    session = dynshape.InferenceSession(source, dims={"n": "auto"})
    tracemalloc.start()
    for size in (1000, 2000, 4000):
        session.run(None, {"x": np.ones((1, 1, size), np.float32)})
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(sizes_of(session)) == 6 and held < 64 * 4000 * 4 / 2
