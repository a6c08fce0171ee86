"""Whether a warm-up did any good: its graphs are in the cache, and requests can use them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

import numpy as np

from dynshape._compile.passes import signature_of
from dynshape._compile.planning.cases import AnalysedCase
from dynshape._errors import ConfigError
from dynshape._model import load_model
from dynshape._plan import Signature, Stage
from dynshape._runtime import Job
from dynshape._session import InferenceSession, source_of
from dynshape._tools.oracle import Oracle
from dynshape._tools.requests import Domain, MadeUp

_STEPS = (1, 2, 4, 8, 16, 32, 64)
_LIKELY_SIZES = (32, 64, 256, 1024)


def not_stored(session: InferenceSession, jobs: Sequence[Job]) -> list[str]:
    """The labels of the graphs that the next start would compile again."""
    if not (backend := source_of(session).backend).cache_dir:
        return []
    families = {job.family for job in jobs}
    stored = {family: [sizes for sizes, _ in backend.stored(family)] for family in families}
    return [job.label for job in jobs if job.sizes not in stored[job.family]]


def open_ended(cases: Sequence[AnalysedCase]) -> list[str]:
    """The dims with no last bucket. Warm-up leaves most of their graphs to be compiled later."""
    names = (
        name
        for case in cases
        for stage in case.statics
        for name in stage.dims
        if not case.listed(name)
    )
    return [*dict.fromkeys(names)]


def rejected_buckets(model: str, cases: Sequence[AnalysedCase]) -> list[Mapping[str, int]]:
    """The buckets in which plain onnxruntime accepts no request, though it accepts others."""
    with closing(load_model(model)) as loaded:
        oracle, whole = Oracle(loaded), signature_of(loaded.proto.graph)
        try:
            return [bucket for case in cases for bucket in _rejected(case, oracle, whole)]
        except ConfigError:  # No request can be made up for these inputs.
            return []


def _rejected(case: AnalysedCase, oracle: Oracle, whole: Signature) -> list[Mapping[str, int]]:
    domain = Domain(case, top={})
    maker = MadeUp(whole, domain, np.random.default_rng(0))
    least = {name: domain.least(name) for name in domain.names}

    def accepts(free: Mapping[str, int]) -> bool:
        return bool(oracle.first_accepted(maker.attempts(domain.completed({**least, **free}))))

    fine: set[tuple[str, int]] = set()
    rejected: list[Mapping[str, int]] = []
    for stage in case.statics[:1]:
        for bucket in reversed([*case.buckets(stage)] if {*stage.dims} <= {*least} else []):
            # Trying each size of each dim once spares a run for every combination.
            if fine.issuperset(bucket.items()):
                continue
            if any(map(accepts, _requests_in(case, stage, bucket))):
                fine.update(bucket.items())
            else:
                rejected.append(bucket)
    likely = (
        {n: least[n] if domain.is_batch(n) else domain.nearest(n, size) for n in least}
        for size in _LIKELY_SIZES
    )
    # If the model accepts no request at all, the made-up values may be to blame, and not the sizes.
    return rejected if rejected and (fine or any(map(accepts, likely))) else []


def _requests_in(
    case: AnalysedCase, stage: Stage, bucket: Mapping[str, int]
) -> Iterator[Mapping[str, int]]:
    """The bucket's own sizes, and round ones below them that it would serve."""
    yield bucket
    for step in _STEPS:
        sizes = {name: (size - 1) // step * step or size for name, size in bucket.items()}
        if sizes != bucket and case.bucket(stage, sizes) == bucket:
            yield sizes
