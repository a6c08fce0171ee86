"""A child of `os.fork` has none of its parent's other threads."""

from tests.runtime.kit import finish, posix_only, start

PRELUDE = """
import gc, signal, time
from dataclasses import replace
from dynshape._runtime import fork
from dynshape._serve.pool import Pool

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
"""

EVICTS = """
rig = Rig(sess_options=options(intra_op_num_threads=2))
pool = Pool(rig.backend, max_loaded=1)
pool.load(pool.graph(rig.job(1)))

def work():
    for size in (1, 2, 3):
        rig.check(pool.load(pool.graph(rig.job(size))), size)
    pool.close()
    gc.collect()

in_child(work)
"""

IN_FLIGHT = """
rig, began, release = Rig(), threading.Event(), threading.Event()
pool, parent = Pool(rig.backend, max_loaded=1), os.getpid()

def build():
    began.set()
    assert os.getpid() != parent or release.wait(300)
    return rig.job(4).build()

slot = pool.graph(replace(rig.job(4), build=build))
threading.Thread(target=pool.load, args=[slot]).start()
began.wait()
fork._LONGEST_WAIT = 0
try:
    in_child(lambda: rig.check(pool.load(slot), 4))
finally:
    release.set()
"""

WAITS = """
began, ended = threading.Event(), []

def work():
    with fork.postponed():
        began.set()
        time.sleep(0.2)
        with fork.postponed():
            ended.append(True)

threading.Thread(target=work).start()
began.wait()
fork._LONGEST_WAIT = 300
in_child(lambda: ended[0])
"""


@posix_only
def test_a_child_evicts_and_compiles_whatever_its_parent_was_doing():
    finish(start(PRELUDE + EVICTS + IN_FLIGHT + WAITS))
