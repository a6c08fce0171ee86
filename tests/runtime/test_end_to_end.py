"""The cache, threads, processes and eviction, as a user meets them."""

import json
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import dynshape
from dynshape._runtime import factory
from dynshape._runtime.compiling import Backend
from tests.runtime.kit import (
    CPU,
    NO_CPU,
    OPENVINO,
    QNN,
    TOLERANCE,
    files_in,
    finish,
    linux_only,
    need,
    need_restorable,
    options,
    parse,
    placed_on,
    start,
    together,
)

DIMS = {"n": [4, 8, 16]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its softmax runs along the padded axis, so every bucket needs a repair."""
    proto = parse(
        "g (float[n, 160] x) => (float[n, 160] y) { h = MatMul(x, w) y = Softmax<axis=0>(h) }"
    )
    weight = np.random.default_rng(0).standard_normal((160, 160), np.float32) / 8
    proto.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    onnx.save(proto, path)
    return path


def check(session, model, size, seed=0):
    feeds = {"x": np.random.default_rng(seed).standard_normal((size, 160), np.float32)}
    (result,) = session.run(None, feeds)
    (expected,) = ort.InferenceSession(model, providers=[CPU]).run(None, feeds)
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, atol=TOLERANCE[session.get_providers()[0]])


def counts(session):
    return session.stats().compiles, session.stats().cache_hits


@pytest.mark.parametrize("provider", [CPU, QNN, OPENVINO])
def test_sixteen_threads_on_a_cold_bucket(model, provider):
    session = dynshape.InferenceSession(model, providers=[need(provider)], dims={"n": 16})
    together(16, lambda index: [check(session, model, index + 1, seed) for seed in range(3)])
    assert counts(session) == (1, 0)
    assert list(session.stats().buckets[0].placement) == placed_on(provider)


@pytest.mark.parametrize("provider", [CPU, QNN, OPENVINO])
def test_a_restart_compiles_nothing(model, tmp_path, provider):
    providers = [need_restorable(provider)]
    for expected in ((3, 0), (0, 3)):
        with dynshape.InferenceSession(model, None, providers, dims=DIMS, cache_dir=tmp_path) as s:
            s.warmup()
            for size in (1, 7, 16):
                check(s, model, size)
            assert counts(s) == expected


def test_the_padding_mode_is_in_the_key(model, tmp_path):
    with pytest.warns(dynshape.DynshapeWarning):
        dynshape.InferenceSession(model, dims=DIMS, padding="plain", cache_dir=tmp_path).warmup()
    session = dynshape.InferenceSession(model, dims=DIMS, cache_dir=tmp_path)
    check(session, model, 3)
    assert counts(session) == (1, 0)


def test_four_processes_on_a_cold_cache(model, tmp_path):
    code = """
        import dynshape
        session = dynshape.InferenceSession(sys.argv[1], dims={"n": [4, 8, 16]})
        print(flush=True)
        input()
        session.warmup()
        print([session.stats().compiles, session.stats().cache_hits])
    """
    processes = [
        start(code, model, env={"DYNSHAPE_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": str(seed)})
        for seed in range(4)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert np.sum([json.loads(finish(process)) for process in processes], 0).tolist() == [3, 9]


@pytest.mark.download
def test_keys_do_not_depend_on_the_order_of_sets(minilm, tmp_path):
    code = """
        import dynshape
        dims = {"batch_size": 2, "sequence_length": 16}
        session = dynshape.InferenceSession(sys.argv[1], dims=dims, cache_dir=sys.argv[2])
        session.warmup()
        print(session.stats().compiles)
    """
    seeds = ({"PYTHONHASHSEED": str(seed)} for seed in range(3))
    assert [int(finish(start(code, minilm, tmp_path, env=seed))) for seed in seeds] == [1, 0, 0]


def check_and_count(session, model):
    check(session, model, 5)
    return counts(session), session.get_session_options().intra_op_num_threads


@pytest.mark.parametrize("provider", [CPU, QNN])
def test_a_session_travels_to_a_worker_as_its_configuration(model, tmp_path, provider):
    given = options(intra_op_num_threads=1)
    session = dynshape.InferenceSession(
        model, given, [need(provider)], dims=DIMS, cache_dir=tmp_path
    )
    session.warmup()
    assert len(pickle.dumps(session)) < 5000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
        assert workers.submit(check_and_count, session, model).result() == ((0, 1), 1)


def test_a_background_warm_up_serves_from_a_larger_bucket_meanwhile(model, monkeypatch):
    compile_now, waiting, release = Backend.compile, threading.Event(), threading.Event()

    def compile_later(backend, job):
        if "16" not in job.label:
            waiting.set()
            assert release.wait(300)
        return compile_now(backend, job)

    def runs():
        return {bucket.sizes["n"]: bucket.runs for bucket in session.stats().buckets}

    monkeypatch.setattr(Backend, "compile", compile_later)
    session = dynshape.InferenceSession(model, dims=DIMS)
    thread = session.warmup(background=True)
    try:
        assert waiting.wait(300)
        check(session, model, 3)
        assert runs() == {16: 1}
    finally:
        release.set()
    thread.join()
    check(session, model, 3)
    assert runs() == {16: 1, 8: 0, 4: 1}


@pytest.mark.parametrize("provider", [CPU, OPENVINO])
def test_eviction_under_load_keeps_answers_right(model, tmp_path, provider):
    cache = tmp_path if need(provider) == CPU else None
    session = dynshape.InferenceSession(
        model, None, [provider], dims=DIMS, max_loaded=1, cache_dir=cache
    )
    sizes = np.random.default_rng(0).integers(1, 17, (6, 6))
    together(6, lambda index: [check(session, model, size, index) for size in sizes[index]])
    assert sum(bucket.loaded for bucket in session.stats().buckets) == 1
    assert not cache or session.stats().compiles == 3


def test_one_bucket_that_fails_leaves_the_others(model, monkeypatch):
    real, attempts = factory.InferenceSession, []

    def refuse_eight(graph, *arguments, **keywords):
        if onnx.load_from_string(graph).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 8:
            attempts.append(graph)
            raise RuntimeError("out of device memory")
        return real(graph, *arguments, **keywords)

    monkeypatch.setattr(factory, "InferenceSession", refuse_eight)
    session = dynshape.InferenceSession(model, dims=DIMS)
    for size in (5, 6, 5):
        with pytest.raises(dynshape.ProviderError, match=r"n=8 .* out of device memory"):
            check(session, model, size)
        check(session, model, 3)
        check(session, model, 9)
    assert len(attempts) == 1


def test_qnn_dumps_beside_ours(model, tmp_path):
    session = dynshape.InferenceSession(
        model, options(NO_CPU), [need(QNN)], dims={"n": [4, 8]}, dump_dir=tmp_path
    )
    session.warmup()
    for folder in tmp_path.iterdir():
        description = json.loads((folder / "description.json").read_text())
        assert list(description["placement"]) == [QNN]
        assert len(files_in(folder)) >= 3
    assert len(list(tmp_path.iterdir())) == 2


@linux_only
def test_memory_levels_off_over_ten_thousand_requests():
    code = """
        import dynshape
        model = parse("g (float[a, b, c] x) => (float[a, b, c] y) { y = Softmax(x) }")
        dims = dict.fromkeys("abc", [8, 32])
        session = dynshape.InferenceSession(model.SerializeToString(), dims=dims)
        for sizes in np.random.default_rng(0).integers(1, 33, (10, 1000, 3)):
            for size in sizes:
                session.run(None, {"x": np.ones(size, np.float32)})
            print(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    """
    used = list(map(int, finish(start(code)).split()))
    assert max(used[5:]) - max(used[:5]) < 3 << 20
