"""Loaded buckets share their working memory, and start no threads but their own."""

import tracemalloc

import numpy as np
import pytest

import dynshape
from tests.runtime.kit import finish, linux_only, options, parse, start

# A run needs 16 KB for each row.
PRELUDE = """
def status(key):
    return int(Path("/proc/self/status").read_text().split(key + ":")[1].split()[0])

model = parse(
    "g (float[n, 1] x) => (float y) <int64[2] wide = {1, 4096}>"
    "{ h = Expand(x, wide) y = ReduceMax<keepdims=0>(h) }"
)
"""


@linux_only
def test_eight_buckets_need_the_memory_of_one_and_give_it_back():
    code = """
rig = Rig(model, sess_options=options(intra_op_num_threads=2))
loaded = [rig.backend.compile(rig.job(1))]
memory, threads = status("VmRSS"), status("Threads")
for rows in range(2000, 2008):
    loaded.append(rig.backend.compile(rig.job(rows)))
    for _ in range(2):
        loaded[-1].run(["y"], rig.feeds(rows), None)
print((status("VmRSS") - memory) >> 10, status("Threads") - threads)
rig.backend.close()
print((status("VmRSS") - memory) >> 10)
"""
    megabytes, threads, left = map(int, finish(start(PRELUDE + code)).split())
    assert (30 < megabytes < 3 * 32, threads, left < 16) == (True, 8, True)


def test_an_arena_that_the_program_registered_stays_its_own():
    code = """
kind, memory = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, ort.OrtMemType.DEFAULT
small = ort.OrtArenaCfg({"max_mem": 4 << 20})
ort.create_and_register_allocator(ort.OrtMemoryInfo("Cpu", kind, 0, memory), small)
rig = Rig(model)
rig.serve(2000)
theirs = options({"session.use_env_allocators": "1"}, log_severity_level=4)
with pytest.raises(Exception, match="Available memory"):
    ort.InferenceSession(rig.model.source, theirs, [CPU]).run(None, rig.feeds(2000))
"""
    finish(start(PRELUDE + code))


@pytest.mark.parametrize(("arena", "kept"), [(True, 3), (False, 1)])
def test_with_no_arena_only_the_last_large_bucket_keeps_its_padded_input(arena, kept):
    model = parse("g (float[n] x) => (float y) { y = ReduceSum<keepdims=0>(x) }")
    buckets = [3_000_000, 3_000_001, 3_000_002]
    settings = options(enable_cpu_mem_arena=arena)
    session = dynshape.InferenceSession(model.SerializeToString(), settings, dims={"n": buckets})
    tracemalloc.start()
    try:
        for n in [*buckets, 5]:
            assert session.run(None, {"x": np.ones(n, np.float32)}) == [n]
        traced = round(tracemalloc.get_traced_memory()[0] / (4 * buckets[0]))
    finally:
        tracemalloc.stop()
    assert traced == kept
