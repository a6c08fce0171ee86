"""Several requests in shared runs: each gets its own answer, whatever its neighbours hold."""

import logging
import warnings
from logging.handlers import BufferingHandler

import dynshape
from tests.rules.generated.undefined import is_unusable
from tests.rules.harness import assert_same, poison, session_for

_REQUESTS = 6


def check_merging(trial, graph):
    """Returns words for a long run to count."""
    g, rng = trial.g, trial.rng
    if not (session := _merging_session(trial, graph.analysis.free)):
        return set()
    requests = (trial.any_request() for _ in range(_REQUESTS))
    if len(cases := [each for each in requests if each.expected and each.is_defined]) < 2:
        return set()
    # Nothing is asked of this one's own answer, which onnxruntime may leave undefined.
    last = cases[-1].feeds
    wild = {n: poison(rng, x.shape, x.dtype) if x.dtype.kind == "f" else x for n, x in last.items()}
    neighbours = [wild] if g.chance(0.5) and trial.inner(wild) else []
    names = list(cases[0].expected)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)
        results = session.run_many(names, [*(each.feeds for each in cases), *neighbours])
    for case, own in zip(cases, results, strict=False):
        with trial.forgiving(case):
            for name, result in zip(names, own, strict=True):
                assert_same(result, case.expected[name], f"{name}, merged, at {case.sizes}")
    shared = sum(bucket.runs for bucket in session.stats().buckets) < len(cases)
    return {"merged" if shared else "in turn"}


def _merging_session(trial, free):
    """Its buckets hold about three requests, or one where the model has a limit."""
    log, failures = logging.getLogger("dynshape._compile.passes.merging"), BufferingHandler(100)
    log.setLevel(logging.DEBUG)
    log.addHandler(failures)
    try:
        for times in (3, 1):
            bucket = trial.by_input_dim(
                {name: times * most for name, most in trial.g.bucket.items()}
            )
            dims = {name: max(bucket[name], 1) for name in free if ":" not in name}
            try:
                return session_for(trial.exposed, False, dims=dims, merge=True, overflow="grow")
            except dynshape.ConfigError as error:
                if not is_unusable(error):
                    raise
        return None
    finally:
        log.removeHandler(failures)
        log.setLevel(logging.NOTSET)
        for record in failures.buffer:
            raise AssertionError("a merging rule crashed") from record.exc_info[1]
