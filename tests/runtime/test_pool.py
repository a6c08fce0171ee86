import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from dynshape._errors import ConfigError, DynshapeWarning, ProviderError
from dynshape._runtime import Compiled, factory
from dynshape._serve.pool import Pool
from tests.runtime.kit import CPU, HEAVY, OPENVINO, QNN, Rig, mlp, need, parse, together


@pytest.mark.parametrize("provider", [CPU, QNN, OPENVINO])
def test_sixteen_threads_on_a_cold_bucket_compile_once(provider):
    rig = Rig(provider=need(provider))
    pool = Pool(rig.backend)
    together(16, lambda _: rig.check(pool.load(pool.graph(rig.job(4))), 4))
    assert ([graph.compiles for graph in pool.graphs()], rig.builds) == ([1], 1)


@pytest.mark.parametrize("cached", [False, True])
def test_buckets_compile_side_by_side(tmp_path, cached):
    rig = Rig(mlp(**HEAVY), cache_dir=tmp_path if cached else None)
    together(6, lambda index: rig.serve(index + 1))


def test_a_compile_does_not_hold_up_other_buckets(tmp_path):
    rig = Rig(cache_dir=tmp_path)
    pool, began, release = Pool(rig.backend), threading.Event(), threading.Event()

    def build_slowly():
        began.set()
        assert release.wait(300)
        return rig.job(4).build()

    with ThreadPoolExecutor() as threads:
        slow = threads.submit(pool.load, pool.graph(replace(rig.job(4), build=build_slowly)))
        began.wait()
        rig.check(pool.load(pool.graph(rig.job(8))), 8)
        release.set()
        rig.check(slow.result(), 4)


def test_a_failed_bucket_is_named_and_not_tried_again():
    rig = Rig(parse("g (float[n] x) => (float[n] y) <float[3] w = {1, 2, 3}> { y = Add(x, w) }"))
    pool = Pool(rig.backend)
    for _ in range(3):
        with pytest.raises(ProviderError, match="bucket n=2 failed"):
            pool.load(pool.graph(rig.job(2)))
    assert rig.builds == 1
    rig.check(pool.load(pool.graph(rig.job(3))), 3)


def test_eviction_frees_the_least_recently_used_once_its_run_is_over():
    class Buffer:
        pass

    rig = Rig()
    pool = Pool(rig.backend, max_loaded=2)
    a, b, c = (pool.graph(rig.job(size)) for size in (1, 2, 3))
    pool.load(a)
    running = pool.load(b)
    running.buffers.append(Buffer())
    buffer = weakref.ref(running.buffers[0])
    a.used = next(pool.clock)
    pool.load(c)
    assert [graph.compiled is not None for graph in (a, b, c)] == [True, False, True]
    rig.check(running, 2)
    del running
    gc.collect()
    assert buffer() is None


def test_an_evicted_bucket_comes_back_from_the_cache(tmp_path):
    rig = Rig(cache_dir=tmp_path)
    pool = Pool(rig.backend, max_loaded=1)
    for size in (1, 2, 1, 2):
        rig.check(pool.load(pool.graph(rig.job(size))), size)
    assert [(graph.compiles, graph.cache_hits) for graph in pool.graphs()] == [(1, 1), (1, 1)]


def test_a_closed_pool_loads_nothing():
    rig = Rig()
    pool = Pool(rig.backend)
    pool.load(graph := pool.graph(rig.job(1)))
    pool.close()
    with pytest.raises(ConfigError, match="closed"):
        pool.load(graph)


def test_nodes_left_on_the_cpu_raise_one_warning():
    model = parse("g (float[n] x) => (float[n] y) { [a] h = Relu(x) [odd] y = Sinh(h) }")
    rig = Rig(model, need(QNN))
    pool = Pool(rig.backend)
    with pytest.warns(DynshapeWarning, match="left 1 of the 2 nodes .* odd") as caught:
        for size in (4, 8):
            pool.load(pool.graph(rig.job(size)))
    assert len(caught) == 1
    assert pool.graphs()[0].placement == {QNN: ("a",), CPU: ("odd",)}


@pytest.mark.parametrize(
    "cause", ["pthread_create failed, error code: 11", "std::bad_alloc", "Too many open files"]
)
def test_a_passing_shortage_does_not_disable_a_bucket(monkeypatch, cause):
    def refuse(*arguments, **keywords):
        raise RuntimeError(cause)

    rig = Rig()
    pool = Pool(rig.backend)
    graph = pool.graph(rig.job(4))
    with monkeypatch.context() as patch, pytest.raises(ProviderError, match=cause):
        patch.setattr(factory, "InferenceSession", refuse)
        pool.load(graph)
    rig.check(pool.load(graph), 4)


@pytest.mark.parametrize("most", [1, 2])
def test_no_more_than_max_loaded_exist_even_for_a_moment(most):
    rig, alive, counts = Rig(), weakref.WeakSet(), []
    pool, compile_now = Pool(rig.backend, max_loaded=most), rig.backend.compile

    def compile_and_count(job):
        alive.add(compiled := compile_now(job).session)
        counts.append(sum(graph.compiled is not None for graph in pool.graphs()) + 1)
        return Compiled(None, False, 0.0, {}, compiled)

    rig.backend.compile = compile_and_count
    together(4, lambda index: bool(pool.load(pool.graph(rig.job(index + 1)))))
    assert max(counts) <= most == len(alive)


def test_an_action_reaches_loaded_buckets_and_later_ones():
    rig, seen = Rig(), []
    pool = Pool(rig.backend)
    pool.load(pool.graph(rig.job(1)))
    pool.for_each(lambda session: seen.append(session.get_inputs()[0].shape[0]))
    pool.load(pool.graph(rig.job(2)))
    assert seen == [1, 2]


def test_a_full_device_is_tried_again_once_a_bucket_has_made_room(monkeypatch):
    def refuse(*arguments, **keywords):
        raise RuntimeError("CUDA failure 2: out of memory")

    rig = Rig()
    pool = Pool(rig.backend)
    pool.load(small := pool.graph(rig.job(1)))
    large = pool.graph(rig.job(4))
    with monkeypatch.context() as patch, pytest.raises(ProviderError):
        patch.setattr(factory, "InferenceSession", refuse)
        pool.load(large)
    with pytest.raises(ProviderError, match="out of memory"):
        pool.load(large)
    pool.drop(small)
    rig.check(pool.load(large), 4)
