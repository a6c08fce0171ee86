"""Ctrl-C and signal handlers' errors reach the caller from anywhere, and leave nothing held."""

import functools
import gc
import itertools
import signal
import sys
import threading
from pathlib import Path

import pytest

from dynshape import _runtime
from dynshape._runtime import fork
from dynshape._runtime.cache.locks import while_locked
from dynshape._runtime.ort import TURN
from dynshape._signals import ignoring, unless_signalled
from tests.runtime.kit import Rig, finish, options, parse, posix_only, start

RELU = parse("g (float[n] x) => (float[n] y) { y = Relu(x) }")
RUNTIME = str(Path(_runtime.__file__).parent)


def plain(number, frame):
    raise TimeoutError


def forgetful(number, frame):
    del number, frame
    raise TimeoutError


def once(*arguments):
    signal.signal(arguments[0], signal.SIG_IGN)
    raise TimeoutError


@pytest.mark.parametrize("handler", [plain, forgetful, once, functools.partial(plain)])
def test_a_handlers_error_is_told_from_an_ordinary_one(handler):
    def caught(work):
        try:
            with ignoring(OSError):
                work()
        except unless_signalled(OSError):
            pytest.fail("It is the caller's.")

    earlier = signal.signal(signal.SIGINT, handler)
    try:
        caught(Path("no such file").read_bytes)
        with pytest.raises(TimeoutError):
            caught(lambda: signal.raise_signal(signal.SIGINT))
    finally:
        signal.signal(signal.SIGINT, earlier)


def interrupted(work, error, seen, within=RUNTIME):
    """Raise `error`, as a handler would, at the first place `within` some code and not in `seen`.

    Python runs handlers when a function starts and when a call returns. Returns whether it fell.
    """
    fell = []

    def handler(frame, event, _):
        code, caller = frame.f_code, frame.f_back
        ours = code.co_filename.startswith(within) and code.co_name != "__del__"
        place = code, frame.f_lasti, event, caller.f_code
        # An error from a profile function cannot be thrown into a generator that is being closed.
        if ours and event in ("call", "c_return") and place not in seen and "<" not in code.co_name:
            seen.add(place)
            fell.append(place)
            raise error

    sys.setprofile(handler)
    try:
        work()
    except BaseException as raised:
        assert raised is error, fell
    else:
        assert not fell, f"{error!r} was swallowed"
    finally:
        sys.setprofile(None)
    return bool(fell)


def is_free(lock):
    """To another thread, since some locks are reentrant."""
    taken = []
    thread = threading.Thread(target=lambda: lock.acquire(False) and taken.append(lock.release()))
    thread.start()
    thread.join()
    return bool(taken)


class Deadline(TimeoutError, RuntimeError, ValueError):
    """It has each type that also stands for a failure of the disk or of a provider."""


@pytest.mark.parametrize("kind", [KeyboardInterrupt, Deadline])
def test_an_interrupt_anywhere_in_a_cached_compile(tmp_path, kind):
    given, seen = options(intra_op_num_threads=1, inter_op_num_threads=3), set()
    Rig(RELU, sess_options=given).serve(1)
    gc.collect()
    gc.disable()  # The finalizer of an earlier backend would swallow the interrupt.
    try:
        for attempt in itertools.count():
            folder, error = tmp_path / str(attempt), kind("deadline")
            rig = Rig(RELU, sess_options=given, cache_dir=folder)
            job = rig.job(4)
            # The error keeps its traceback, and so every frame, as a REPL does.
            if not interrupted(lambda: rig.backend.compile(job), error, seen):  # noqa: B023
                break
            assert is_free(fork.postponed()) and is_free(TURN)
            assert not any(
                each.locked()
                for each in fork._locks.members()
                if each is not TURN and hasattr(each, "locked")
            )
            for lock in folder.rglob("*.lock"):
                assert while_locked(lock, lambda: True, wait=False)
            if attempt % 8 == 0:
                rig.serve(4)
    finally:
        gc.enable()
    assert attempt > 100


def test_an_interrupt_leaves_the_users_options_as_they_were():
    given, seen = options(intra_op_num_threads=3, inter_op_num_threads=2), set()
    while interrupted(lambda: _runtime.options.copy_options(given), KeyboardInterrupt(), seen):
        assert (given.intra_op_num_threads, given.inter_op_num_threads) == (3, 2)
    assert len(seen) > 5


@posix_only
def test_a_fork_does_not_wait_for_a_compile_that_waits_for_the_cache(tmp_path):
    code = """
        from dynshape._runtime import fork
        from dynshape._runtime.cache.locks import while_locked

        fork._LONGEST_WAIT = 600
        rig = Rig(cache_dir=sys.argv[1])
        rig.serve(4)
        (record,) = Path(sys.argv[1]).rglob("*.json")
        record.unlink()
        lock = record.with_suffix(".lock")
        waiting = threading.Thread(target=rig.serve, args=[4])

        def fork_meanwhile():
            waiting.start()
            waiting.join(0.1)
            assert waiting.is_alive()
            if not (child := os.fork()):
                os._exit(any(not file.closed for file in fork._files.members()))
            assert os.waitpid(child, 0)[1] == 0
            assert not while_locked(lock, lambda: True, wait=False)

        while_locked(lock, fork_meanwhile)
        waiting.join()
    """
    finish(start(code, tmp_path))
