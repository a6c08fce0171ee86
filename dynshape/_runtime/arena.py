"""One arena of working memory for all of dynshape's sessions on the CPU.

An arena keeps the most that a run has needed. With one for each bucket that adds up to gigabytes,
and with none, each run pays for fresh pages and can take twice as long. onnxruntime shares only
the arena that is registered with its environment, among the sessions that ask for it. Others never
see it. A program that has registered its own keeps it to itself.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from dynshape._runtime import fork, probes
from dynshape._runtime.ort import CPU, LOAD_ERRORS, InferenceSession, native, quietly
from dynshape._signals import ignoring

_SHARE = "session.use_env_allocators"
# Weights bypass the arena, so that their memory goes back to the system with their bucket.
_ENTRIES = {_SHARE: "1", "session.use_device_allocator_for_initializers": "1"}
_PROBE = probes.one_node("Abs", {"x": np.float32}, (1,))
_registering = fork.lock()
_ours: list[bool] = []  # Not empty once we have set out to register the arena.


def entries() -> dict[str, str]:
    """The session entries that join the shared arena. Empty if the program has one of its own."""
    with _registering:
        return _ENTRIES if _keeper() else {}


def release() -> None:
    """Give back to the system what no run is using."""
    with ignoring(*LOAD_ERRORS):
        if _keeper.cache_info().currsize and (keeper := _keeper()):
            _shrink(keeper)


@cache
def _keeper() -> Any:
    """Registers our arena, and returns a session on it. Only a run can shrink an arena."""
    with suppress(native.InvalidArgument):
        _shrink(keeper := _probe())  # It fails unless an arena is registered.
        return keeper if _ours else None  # It is ours if Ctrl-C ended an earlier call.
    _ours.append(True)
    kind = native.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = native.OrtMemoryInfo("Cpu", kind, 0, native.OrtMemType.DEFAULT)
    native.create_and_register_allocator(memory, None)
    keeper = _probe()
    _shrink(keeper)  # An arena never frees its first block, so let that be a small one.
    return keeper


def _probe() -> Any:
    options = native.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.add_session_config_entry(_SHARE, "1")
    return InferenceSession(_PROBE, options, [CPU], enable_fallback=0)


def _shrink(session: Any) -> None:
    options = quietly()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    session.run(None, {"x": np.zeros(1, np.float32)}, options)
