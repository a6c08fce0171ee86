"""Running trials in child processes, so that a crash or a hang of onnxruntime costs only one."""

import multiprocessing
import os
import signal
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

from tests.rules.generated.choices import seeded, shrink
from tests.rules.generated.draft import Misfit

_MOST_FAILURES = 25  # Then a run stops.
_BATCH = 250
_PATIENCE = 10  # Seconds of CPU time for one trial.
_in_onnxruntime = SimpleNamespace(value=False)  # A child shares it with its parent.


@contextmanager
def blaming_onnxruntime():
    """If the process ends meanwhile, plain onnxruntime ended it, with no help from dynshape."""
    _in_onnxruntime.value = True
    try:
        yield
    finally:
        _in_onnxruntime.value = False


@dataclass
class Report:
    seen: dict = field(default_factory=lambda: defaultdict(Counter))  # By subject.
    failures: list = field(default_factory=list)
    count: int = 0

    @property
    def totals(self):
        return sum(self.seen.values(), Counter())


def run(jobs, workers=1, shrunk=3, on_failure=lambda text: None):
    """Each job has a `subject`, `draft(draw)` and `check(draft)`, and its name is its seed.

    The first `shrunk` failures are reduced to the simplest graph that still fails.
    """
    report, context = Report(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([type(job).__module__ for job in jobs[:1]])

    def work(own):
        while own and len(report.failures) < _MOST_FAILURES:
            outcomes = _in_child(context, own, _attempt)
            if not outcomes[-1][0] and len(outcomes) > 1:
                outcomes.pop()  # An earlier trial may have spoilt the heap, so try it afresh.
            for job, (words, failure) in zip(own, outcomes, strict=False):
                report.seen[job.subject].update(
                    words or ["FAILED" if failure else "onnxruntime crashed"]
                )
                report.count += 1
                if failure:
                    if len(report.failures) < shrunk and words:
                        failure = _in_child(context, [job], _shrunk)[0][1] or failure
                    report.failures.append(f"{job}: {failure}")
                    on_failure(report.failures[-1])
            own = own[len(outcomes) :]

    batches = [jobs[start : start + _BATCH] for start in range(0, len(jobs), _BATCH)]
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, batches))
    return report


def _in_child(context, jobs, function):
    """The words and the failure of each job, up to one that ends the process and has no words."""
    ours, theirs = context.Pipe(duplex=False)
    flag, outcomes = context.RawValue("b"), []
    child = context.Process(target=_serve, args=(jobs, function, theirs, flag))
    child.start()
    theirs.close()
    try:
        while len(outcomes) < len(jobs):
            outcomes.append(ours.recv())
    except EOFError:
        child.join()
        outcomes.append(
            (None, None if flag.value else f"the process ended with status {child.exitcode}")
        )
    child.join()
    return outcomes


def _serve(jobs, function, pipe, flag):
    global _in_onnxruntime
    _in_onnxruntime = flag
    for descriptor in (1, 2):  # Providers write there whatever their log level.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    for job in jobs:
        signal.setitimer(signal.ITIMER_PROF, _PATIENCE * (6 if function is _shrunk else 1))
        signal.alarm(30 * _PATIENCE)  # For one that only waits.
        pipe.send(function(job))


def attempt(job, draw):
    """Returns the words of one trial. An error gets the graph as a note."""
    try:
        draft = job.draft(draw)
    except Misfit:
        return {"misfit"}
    try:
        return job.check(draft)
    except BaseException as error:
        error.graph, error.made = str(draft), draft.made
        raise


def _attempt(job):
    try:
        return attempt(job, seeded(str(job))), None
    except BaseException as error:
        return {"FAILED"}, _described(error)


def _shrunk(job):
    try:
        try:
            attempt(job, seeded(str(job)))
        except BaseException as error:
            shrink(lambda draw: attempt(job, draw), error.made)
    except BaseException as error:
        return {"FAILED"}, hasattr(error, "graph") and _described(error)
    return {"FAILED"}, None


def _described(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(f"{type(error).__name__} in {place.name}: {error}".split())
    return f"{message[:500]}\n{getattr(error, 'graph', traceback.format_exc())}"
