"""Each graph checks itself on its device. The CPU stands in for a provider that is made to lie."""

import gc
import pickle
import warnings
import weakref
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper

import dynshape
from dynshape import DynshapeWarning, UnsafePaddingError
from dynshape._runtime import Factory, Loader, factory, memory
from dynshape._runtime.providers import installation
from dynshape._session.session import executor_of, source_of
from tests.models import (
    assert_same,
    check,
    decoder,
    encoder,
    floats,
    model,
    plain,
    tokens,
)
from tests.runtime.kit import CPU, NO_CPU, QNN, need, options, together
from tests.session.test_field_cases import step
from tests.session.test_statistics import MIDDLES, between_convolutions

LIAR = "LyingExecutionProvider"
DIMS = {"batch": 2, "seq": 8}

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")


@pytest.fixture
def device(monkeypatch):
    """`lie` edits each graph that the provider is handed. `cpu` lists the sessions on the CPU."""
    state, real = (
        SimpleNamespace(lie=lambda graph: None, cpu=[], compiles=0),
        factory.InferenceSession,
    )

    def session_for(graph, settings, providers, **keywords):
        if providers == [CPU]:
            session = real(graph, settings, providers, **keywords)
            state.cpu.append(weakref.ref(session._sess))
            return session
        proto = onnx.load_from_string(graph) if isinstance(graph, bytes) else onnx.load(graph)
        state.lie(proto.graph)
        state.compiles += 1
        session = real(
            proto.SerializeToString(), options(intra_op_num_threads=1), [CPU], **keywords
        )
        session.get_providers = lambda: [LIAR, CPU]
        session._sess = Unplaced(session._sess)
        return session

    monkeypatch.setattr(installation, "is_available", lambda name: True)
    monkeypatch.setattr(factory, "InferenceSession", session_for)
    return state


class Unplaced:
    def __init__(self, native):
        self.native = native

    def get_provider_graph_assignment_info(self):
        return []

    def __getattr__(self, name):
        return getattr(self.native, name)


def is_repaired(graph):
    return any("/repair" in node.name for node in graph.node)


def scaling(op, factor=2.0, when=is_repaired):
    """The provider multiplies the result of each such node, in graphs that are repaired."""

    def lie(graph):
        nodes = []
        for node in graph.node:
            nodes.append(node)
            if node.op_type == op and when(graph):
                name, node.output[0] = node.output[0], f"{node.output[0]}~true"
                nodes.append(helper.make_node("Constant", [], [f"{name}~by"], value_float=factor))
                nodes.append(helper.make_node("Mul", [node.output[0], f"{name}~by"], [name]))
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del graph.node[:]
        graph.node.extend(nodes)

    return lie


def layered():
    return model(
        "g (float[batch, seq] x) => (float[batch, seq] y) { [first] a = Tanh(x) "
        "[mean] m = ReduceMean<axes=[1]>(a) [centre] c = Sub(a, m) [last] y = Sin(c) }"
    )


def opened(source=None, settings=None, **keywords):
    return dynshape.InferenceSession(
        source or layered(), settings, [LIAR], **{"dims": DIMS} | keywords
    )


def serve(session, *shape):
    check(session, plain(layered()), {"x": floats(*shape)})


def errors(session):
    return [each.error for each in session.stats().buckets]


def test_a_good_graph_is_checked_once_on_its_first_padded_request_and_keeps_no_memory(device):
    session = opened()
    serve(session, 2, 8)
    assert errors(session) == [None]
    del device.cpu[:]
    gc.disable()
    try:
        for length in (5, 3):
            serve(session, 1, length)
        assert [each() for each in device.cpu] == [None]
    finally:
        gc.enable()
    stats = session.stats()
    assert 0 <= stats.buckets[0].error < 1e-5
    assert (stats.runs, stats.buckets[0].runs, stats.cpu_runs, device.compiles) == (3, 3, 0, 1)
    assert stats.padding_waste == 48 / 24


def test_a_faulty_graph_serves_nothing_and_its_first_wrong_node_is_named(device):
    device.lie, session = scaling("Sub"), opened()
    with pytest.warns(DynshapeWarning, match=r"differs is 'centre' \(Sub\).*on the CPU") as caught:
        for shape in ((1, 5), (2, 8), (2, 3)):
            serve(session, *shape)
    (bucket,) = (stats := session.stats()).buckets
    assert (len(caught), stats.cpu_runs, bucket.runs, bucket.loaded) == (1, 3, 0, False)
    assert bucket.error > 0.1 and stats.compiles == 1


def test_strict_raises_and_without_the_cpu_a_request_gets_a_graph_of_its_own(device):
    device.lie, strict = scaling("Sub"), opened(padding="strict")
    for act in (lambda: serve(strict, 1, 5), strict.warmup, opened(padding="strict").warmup):
        with pytest.raises(UnsafePaddingError, match="'centre'"):
            act()
    session = opened(settings=options(NO_CPU))
    with pytest.warns(DynshapeWarning, match="graphs of their own size"):
        serve(session, 1, 5)
    assert session.stats().cpu_runs == 0


def test_the_providers_own_error_gets_one_warning_with_the_figure(device):
    device.lie, session = (
        scaling("Sin", 1.25, lambda graph: True),
        opened(dims={"batch": 1, "seq": [4, 8]}),
    )
    with pytest.warns(DynshapeWarning, match=r"differs by 0\.\d+ .* provider's own") as caught:
        for length in (3, 7):
            session.run(None, {"x": floats(1, length)})
    assert len(caught) == 1 and session.stats().cpu_runs == 0 and min(errors(session)) > 0.02


@pytest.mark.parametrize("keywords", [{"check": False}, {"padding": "plain"}])
def test_nothing_is_checked_if_that_is_turned_off_or_the_padding_is_plain(device, keywords):
    device.lie = scaling("Sub")
    with warnings.catch_warnings(action="ignore"):
        session = pickle.loads(pickle.dumps(opened(**keywords)))
    del device.cpu[:]
    session.warmup()
    session.run(None, {"x": floats(1, 5)})
    assert errors(session) == [None] and not device.cpu


def test_the_cpu_provider_is_not_checked_and_a_bad_value_is_refused():
    session = dynshape.InferenceSession(layered(), dims=DIMS)
    serve(session, 1, 5)
    assert errors(session) == [None]
    with pytest.raises(dynshape.ConfigError, match="check is True or False"):
        dynshape.InferenceSession(layered(), check="no")


def test_warm_up_checks_each_graph_with_one_session_on_the_cpu(device):
    session = opened(dims={"batch": [1, 2], "seq": [4, 8]})
    del device.cpu[:]
    session.warmup()
    assert all(error < 1e-5 for error in errors(session)) and len(errors(session)) == 4
    assert [each() for each in device.cpu] == [None] and session.stats().runs == 0


@pytest.mark.parametrize("lies", [False, True])
def test_the_verdict_is_kept_in_the_cache_and_with_a_saved_graph(device, tmp_path, lies):
    device.lie = scaling("Sub", 2.0 if lies else 1.0)
    found = []
    for start in ("cold", "warm"):
        session = opened(cache_dir=tmp_path / "cache")
        before, device.cpu = device.compiles, []
        with warnings.catch_warnings(record=True, action="always") as caught:
            session.warmup()
        assert len(caught) == lies and all("'centre'" in str(x.message) for x in caught)
        assert start == "cold" or (not device.cpu and device.compiles == before + 1)
        serve(session, 1, 5)
        assert session.stats().cpu_runs == lies
        found += errors(session)
    assert found[0] == found[1] is not None
    (rehearsal,) = executor_of(session).rehearsals()
    saved = source_of(session).backend.save(rehearsal.graph.job, tmp_path / "saved")
    assert asdict(saved)["verdict"]["is_faulty"] == lies
    assert (
        Loader(Factory(providers=[LIAR])).load(tmp_path / "saved", saved).verdict == saved.verdict
    )
    unchecked = opened(cache_dir=tmp_path / "cache", check=False)
    unchecked.run(None, {"x": floats(1, 5)})
    assert unchecked.stats().cpu_runs == 0


def test_no_thread_gets_an_answer_before_the_verdict(device):
    device.lie, session = scaling("Sub"), opened()
    with pytest.warns(DynshapeWarning):
        together(4, lambda index: serve(session, 1, 3 + index))
    assert session.stats().cpu_runs == 4


@pytest.mark.parametrize(
    "keywords", [{"dims": None}, {"while_compiling": "cpu"}, {"dims": {"batch": 1, "seq": 8}}]
)
def test_a_fault_is_caught_with_adaptive_dims_background_compiles_and_cuts(device, keywords):
    device.lie, session = scaling("Sub"), opened(**keywords)
    with pytest.warns(DynshapeWarning, match="'centre'"):
        for length in (5, 7, 6, 4) * 3:
            serve(session, 3, length)
            if loader := executor_of(session).resources.background._loader:
                loader.join()
    assert session.stats().compiles <= 3


@pytest.mark.parametrize("how", ["warmup", "lone, then shared"])
@pytest.mark.parametrize("lies", [False, True])
def test_a_merged_graph_is_checked_where_requests_meet(device, how, lies):
    def mixing(graph):  # A lone request is repeated in each row, so it cannot show this.
        if (
            lies
            and is_repaired(graph)
            and graph.input[0].type.tensor_type.shape.dim[0].dim_value > 1
        ):
            name = graph.input[0].name
            for node in graph.node:
                node.input[:] = ["mixed" if each == name else each for each in node.input]
            graph.node.insert(0, helper.make_node("Gather", [name, "rows"], ["mixed"]))
            graph.node.insert(0, helper.make_node("Constant", [], ["rows"], value_ints=[0, 0]))

    device.lie, session = mixing, opened(merge=True)
    requests = [{"x": floats(1, 7, seed=seed)} for seed in range(2)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        session.warmup() if how == "warmup" else serve(session, 1, 7)
        assert len(caught) == (lies and how == "warmup")
        for feeds, results in zip(requests, session.run_many(None, requests), strict=True):
            assert_same(results, plain(layered()).run(None, feeds))
    (bucket,) = (stats := session.stats()).buckets
    assert (len(caught), stats.cpu_runs, bucket.error > 0.02) == (lies, 2 * lies, lies)
    assert bucket.runs == (how != "warmup") + (not lies)


@pytest.mark.parametrize("warms", [False, True])
@pytest.mark.parametrize("lies", [False, True])
@pytest.mark.parametrize("merge", [False, True])
def test_a_graph_with_state_is_checked_and_leaves_the_stream_right(device, merge, warms, lies):
    device.lie = scaling("Softmax", 3.0 if lies else 1.0)
    session = opened(
        decoder(),
        dims={"batch": 1 + merge, "past": 8, "seq": 4},
        state={"past*": "present*"},
        merge=merge,
    )
    oracle, feeds = plain(decoder()), step(0, 3)
    kept = [name for name in feeds if name.startswith("past")]
    with warnings.catch_warnings(record=True, action="always") as caught:
        if warms:
            session.warmup()
            assert None not in errors(session)
        stream, state = session.stream({name: feeds[name] for name in kept}), {}
        for past, new in ((0, 3), (3, 1), (4, 1)):
            feeds = step(past, new) | state
            wanted = oracle.run(None, feeds)
            given = {name: x for name, x in feeds.items() if name not in kept}
            assert_same(stream.run([oracle.get_outputs()[0].name], given), wanted[:1])
            state = dict(zip(kept, wanted[1:], strict=True))
    assert bool(caught) == lies and session.stats().cpu_runs == 3 * lies
    assert all("'x1' (MatMul)" in str(x.message) for x in caught)  # The weights lie in two parts.


@pytest.mark.parametrize("lies", [False, True])
def test_each_stage_of_a_split_model_is_checked_on_its_own_terms(device, lies):
    source = model(
        "g (float[n, 4] x) => (float[1, 4] y) <int64 first = {0}> { "
        "h = MatMul(x, w) u = Unique<axis=0>(h) k = Relu(u) "
        "p = MatMul(k, w) shape = Shape(x) n = Gather(shape, first) by = Cast<to=1>(n) "
        "q = Mul(p, by) m = ReduceMean<axes=[0]>(q) [last] y = Neg(m) }",
        w=(4, 4),
    )
    device.lie = scaling("Neg", 2.0 if lies else 1.0)
    with pytest.warns(DynshapeWarning) as caught:
        session = opened(source, dims={"n": 32})
        for length in (21, 9, 5):
            check(session, plain(source), {"x": floats(length, 4) - 0.5})
    checked = {each.stage for each in session.stats().buckets if each.error is not None}
    assert len(checked) == 2 and bool(session.stats().cpu_runs) == lies
    assert any("'last' (Neg)" in str(each.message) for each in caught) == lies


def test_a_tie_that_rounding_breaks_is_no_fault_but_a_wrong_label_is(device):
    source = model(
        "g (float[1, seq, 2] x) => (int64[1] y) { m = ReduceMean<axes=[1], keepdims=0>(x) "
        "s = Mul(m, w) y = ArgMax<axis=1, keepdims=0>(s) }",
        w=np.float32([1, 1]),
    )

    def nudging(graph):
        for weight in (t for t in graph.initializer if t.name == "w" and is_repaired(graph)):
            weight.CopyFrom(onnx.numpy_helper.from_array(np.float32([1, by]), "w"))

    device.lie = nudging
    by, near = 1.0001, {"x": np.float32([[[0.70001, 0.7]]])}
    session = opened(source, dims={"seq": 8})
    assert session.run(None, near)[0] != plain(source).run(None, near)[0]
    assert session.stats().cpu_runs == 0
    by, session = 2, opened(source, dims={"seq": 8})
    with pytest.warns(DynshapeWarning, match="differs in 1 of 1"):
        check(session, plain(source), {"x": np.float32([[[0.9, 0.7]]])})


def test_a_random_model_raises_no_alarm(device):
    source = model("g (float[1, seq] x) => (y) { r = RandomNormalLike(x) y = Add(x, r) }")

    def own_seed(graph):
        (node,) = (each for each in graph.node if each.op_type.startswith("Random"))
        node.attribute.append(helper.make_attribute("seed", 7.0))

    device.lie = own_seed
    session = opened(source, dims={"seq": 8})
    session.run(None, {"x": floats(1, 5)})
    assert errors(session) == [None] and session.stats().cpu_runs == 0


def test_without_room_on_the_cpu_the_check_is_left_for_the_next_start(
    device, tmp_path, monkeypatch, caplog
):
    assert memory.available() > 0
    with monkeypatch.context() as patch:
        patch.setattr(memory, "available", lambda: -1)
        serve(session := opened(cache_dir=tmp_path), 1, 5)
    assert errors(session) == [None] and "is not checked" in caplog.text
    serve(session := opened(cache_dir=tmp_path), 1, 5)
    assert errors(session) != [None]


def test_a_request_that_the_model_rejects_does_not_use_up_the_check(device):
    session, feeds = opened(encoder(), dims={0: 1, 1: 8}), tokens(1, 5)
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {name: x + 1000 for name, x in feeds.items()})
    assert errors(session) == [None]
    check(session, plain(encoder()), feeds)
    assert errors(session)[0] < 1e-5


def test_qnn_passes_with_its_half_precision():
    session = dynshape.InferenceSession(encoder(), options(NO_CPU), [need(QNN)], dims={0: 1, 1: 8})
    session.warmup()
    assert 0 < errors(session)[0] < 0.05


@pytest.mark.parametrize("lies", [False, True])
def test_streams_that_share_a_step_are_checked_and_keep_their_state(device, lies):
    device.lie = scaling("Softmax", 3.0, lambda graph: lies and is_repaired(graph))
    dims = {"batch": 2, "past": 8, "seq": [1, 4]}
    session, oracle = (
        opened(decoder(), dims=dims, state={"past*": "present*"}, merge=True),
        plain(decoder()),
    )
    states = [{name: floats(1, past, 8) for name in ("past0", "past1")} for past in (2, 5)]
    streams = [session.stream(state) for state in states]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            steps = [step(state["past0"].shape[1], 1) | state for state in states]
            given = [{n: x for n, x in feeds.items() if "past" not in n} for feeds in steps]
            answers = session.run_many(["logits"], given, streams=streams)
            for feeds, state, results in zip(steps, states, answers, strict=True):
                logits, state["past0"], state["past1"] = oracle.run(None, feeds)
                assert_same(results, [logits])
    (bucket,) = session.stats().buckets
    assert (len(caught), bucket.runs, bucket.error > 0.02) == (lies, 0 if lies else 2, lies)


@pytest.mark.parametrize("middle", ["squeeze and excite", "instance norm", "tokens"])
@pytest.mark.parametrize("lies", [False, True])
def test_tiles_that_share_statistics_are_checked(device, middle, lies):
    def is_padded(graph):
        return lies and graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2

    device.lie, case = scaling("Conv", when=is_padded), between_convolutions(MIDDLES[middle])
    source = case.model.SerializeToString()
    session = opened(source, dims={"b": 2, "h": 16, "w": 16})
    with warnings.catch_warnings(record=True, action="always") as caught:
        check(session, plain(source), {"x": floats(1, 4, 20, 9)}, tolerance=1e-3)
    assert (len(caught), session.stats().cpu_runs) == (lies, lies)
    served = [each.error for each in session.stats().buckets if each.runs]
    assert len(served) == (0 if lies else 2) and None not in served


def test_a_request_that_overflows_convicts_no_graph(device):
    source = model("g (float[1, seq] x) => (y) { s = ReduceMean<axes=[1]>(x) y = Mul(s, x) }")
    device.lie, session = scaling("Mul", 0.5), opened(source, dims={"seq": 8})
    session.run(None, {"x": np.float32([[3e38, -3e38, 3]])})
    assert errors(session) == [None]
    with pytest.warns(DynshapeWarning, match="serves nothing"):
        check(session, plain(source), {"x": floats(1, 5) + 1})


def test_the_answer_without_the_optimiser_is_as_right(device):
    source = model(
        "g (float[n] x) => (y) <int64 back = {-1}, int64 first = {0}> { s = Shape(x) "
        "n = Gather(s, first) last = Add(n, back) r = Range(last, back, back) y = Gather(w, r) }",
        w=(9,),
    )
    session = opened(source, dims={"n": 8})
    assert session.run(None, {"x": floats(4)})[0].shape == (4,)
