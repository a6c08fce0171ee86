"""A session that a child process inherits, as under `gunicorn --preload`."""

from tests.runtime.kit import finish, posix_only, start
from tests.runtime.test_fork import PRELUDE

SCRIPT = """
import threading, numpy as np, dynshape
from dynshape._runtime.compiling import Backend
from tests.models import centring, check, floats, plain

source, parent, compile_ = centring(), os.getpid(), Backend.compile
oracle, stuck, released = plain(source), threading.Event(), threading.Event()

def held(self, job):
    if os.getpid() == parent and job.sizes["seq"] == 64:
        stuck.set()
        released.wait(60)
    return compile_(self, job)

def called_back(session):
    done = threading.Event()
    session.run_async(None, {"x": floats(1, 500)}, lambda *given: done.set(), None)
    return done.wait(30)

Backend.compile, fork._LONGEST_WAIT = held, 0
session = dynshape.InferenceSession(source, dims={"batch": 1, "seq": [8, 64, 512]})
assert called_back(session)
thread = session.warmup(background=True)
assert stuck.wait(60)

def work():
    for length in (3, 50):  # The parent was compiling the second one's bucket.
        check(session, oracle, {"x": floats(1, length)})
    assert {b.sizes["seq"]: b.runs for b in session.stats().buckets} == {512: 1, 64: 1, 8: 1}
    assert called_back(session)

try:
    in_child(work)
finally:
    released.set()
thread.join()
"""


@posix_only
def test_a_child_takes_the_best_bucket_and_gets_its_callbacks_during_a_warm_up():
    finish(start(PRELUDE + SCRIPT))
