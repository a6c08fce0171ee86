"""Several requests in shared runs: each gets its own answer, whatever its neighbours hold."""

import logging
import warnings
from logging.handlers import BufferingHandler

import dynshape
from tests.rules.generated.undefined import is_defined
from tests.rules.harness import assert_same, poison, session_for

_REQUESTS = 6


def check_merging(trial, graph, oracle, forgiving):
    """Returns words for a long run to count."""
    g, rng = trial.g, trial.rng
    if not (session := _merging_session(trial, graph.analysis.free)):
        return set()
    cases = []
    for _ in range(_REQUESTS):
        sizes = {name: int(rng.integers(1, most + 1)) for name, most in trial.bucket.items()}
        feeds = g.feeds(sizes, rng)
        if (expected := oracle(feeds)) and is_defined(trial.exposed, feeds | expected):
            cases.append((feeds, expected))
    if len(cases) < 2:
        return set()
    # Nothing is asked of this one's own answer, which onnxruntime may leave undefined.
    wild = {
        n: poison(rng, x.shape, x.dtype) if x.dtype.kind == "f" else x for n, x in feeds.items()
    }
    neighbours = [wild] if g.chance(0.5) and expected and oracle(wild) else []
    names = list(cases[0][1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)
        results = session.run_many(names, [*(feeds for feeds, _ in cases), *neighbours])
    for (feeds, expected), own in zip(cases, results, strict=False):
        shapes = {name: x.shape for name, x in feeds.items()}
        with forgiving(feeds, expected):
            for name, result in zip(names, own, strict=True):
                assert_same(result, expected[name], f"{name}, merged, for {shapes}")
    shared = sum(bucket.runs for bucket in session.stats().buckets) < len(cases)
    return {"merged" if shared else "in turn"}


def _merging_session(trial, free):
    """Its buckets hold about three requests, or one where the model has a limit."""
    log, failures = logging.getLogger("dynshape._analysis.merging"), BufferingHandler(100)
    log.setLevel(logging.DEBUG)
    log.addHandler(failures)
    try:
        for times in (3, 1):
            bucket = trial.by_input_dim({name: times * most for name, most in trial.bucket.items()})
            dims = {name: max(bucket[name], 1) for name in free if ":" not in name}
            try:
                return session_for(trial.exposed, False, dims=dims, merge=True, overflow="grow")
            except dynshape.ConfigError as error:
                if "own limit" not in str(error):
                    raise
        return None
    finally:
        log.removeHandler(failures)
        log.setLevel(logging.NOTSET)
        for record in failures.buffer:
            raise AssertionError("a merging rule crashed") from record.exc_info[1]
