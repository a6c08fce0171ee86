"""Trying an export before it is written. It has no fallback, so what a session survives, fails."""

from itertools import islice
from typing import Any

import numpy as np
from onnx import ModelProto

from dynshape._errors import ProviderError, UnsafePaddingError, warn
from dynshape._model import Model
from dynshape._plan import Plan
from dynshape._sizes import Point
from dynshape._tools.oracle import REJECTIONS, Oracle
from dynshape._tools.requests import Domain, Feeds, MadeUp, Sizes, spell_sizes
from dynshape._trials import compared

_RUNS = 3


def check(model: Model, plan: Plan, bucket: Sizes, exported: ModelProto | None) -> None:
    """Raise if the model accepts an ordinary request that `exported` fails or answers otherwise."""
    domain = Domain(plan, top=bucket)
    try:
        oracle = Oracle(model, facts=domain.facts)
    except ProviderError as error:  # Such as with operators from a library of the user's.
        warn(f"The export was not tried out, as {error}")
        return
    maker = MadeUp(plan.analysis.signature, domain, np.random.default_rng(0))
    ordinary = [(sizes, _fault(plan, bucket, sizes)) for sizes in domain.ordinary()]
    for sizes, fault in ordinary:
        if fault and oracle.first_accepted(maker.attempts(sizes)):
            raise _refusal(sizes, f"would fail, as {fault}")

    if exported:
        theirs, served = Oracle(model.derived(exported)), [x for x, fault in ordinary if not fault]
        tried = ((sizes, oracle.first_accepted(maker.attempts(sizes))) for sizes in served)
        for sizes, found in islice(((x, found) for x, found in tried if found), _RUNS):
            if difference := _difference(oracle, theirs, *found):
                raise _refusal(sizes, difference)

    for name in domain.names:
        sizes = domain.just_below(name)
        notable = sizes[name] > max(bucket[name] // 4, 1) and domain.holds(sizes)
        if notable and oracle.first_accepted(maker.attempts(sizes)):
            warn(
                f"The export fails if {name} is below {domain.least(name)}, though the model does "
                f"not: {_fault(plan, bucket, sizes)}."
            )


def _fault(plan: Plan, bucket: Sizes, sizes: Sizes) -> str | None:
    """Why the export's guards would stop this request."""
    (stage,) = plan.analysis.statics
    if fault := plan.analysis.broken(sizes):
        return fault
    roomy = all(map(Point(sizes, bucket), stage.bucket_conditions))
    return None if roomy else "a tensor inside the model does not fit this bucket"


def _difference(oracle: Oracle, theirs: Oracle, feeds: Feeds, answer: dict[str, Any]) -> str | None:
    try:
        results = theirs.answer(feeds)
    except REJECTIONS as error:
        return f"would fail ({str(error).strip()})"
    for name, wanted in answer.items():
        error_size, difference = compared(results[name], wanted, None)
        steady = difference and not oracle.random(feeds, answer, [name])
        if steady and error_size > oracle.noise(feeds, answer, {name: error_size})[name]:
            return f"would be wrong: {name} {difference}"
    return None


def _refusal(sizes: Sizes, outcome: str) -> UnsafePaddingError:
    return UnsafePaddingError(
        f"The model accepts a request with {spell_sizes(sizes)}, and the export {outcome}. "
        "Nothing was written. Choose other sizes in dims, or serve this model with a session."
    )
