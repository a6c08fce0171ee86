"""`dynshape.verify`: compares padded runs with unpadded ones."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat, starmap, zip_longest
from numbers import Real
from typing import Any, Literal

import numpy as np

from dynshape._compile.passes import Graph, signature_of
from dynshape._compile.planning.branches import Branch, listed
from dynshape._compile.planning.cases import AnalysedCase
from dynshape._config.buckets import parse_size
from dynshape._config.policy import Policy
from dynshape._errors import ConfigError, ShapeError
from dynshape._runtime import CPU
from dynshape._runtime.compiling import Backend, load_as_configured
from dynshape._serve.feeds import checked
from dynshape._session import InferenceSession, source_of
from dynshape._session.compiling import graph_of
from dynshape._tools.arrays import read_npz
from dynshape._tools.oracle import Oracle, tolerance_on_cpu, without_randomness
from dynshape._tools.requests import Domain, Feeds, MadeUp, Sizes, cropped
from dynshape._tools.verify.evidence import Evidence
from dynshape._tools.verify.judge import Judge
from dynshape._tools.verify.result import Verification
from dynshape._tools.verify.scenarios import FIRST, FURTHER, Scenario
from dynshape._tools.verify.together import Together
from dynshape._trials import ACCELERATOR_TOLERANCE

_FURTHER_SAMPLES = 4  # Requests at each larger scale, while evidence is still lacking.
_TRIES_EACH = 4


class _OnLadders(InferenceSession):
    """A session that always pads. An adaptive one would compile the first requests' own sizes."""

    def _adjusted(self, policy: Policy) -> Policy:
        return replace(policy, adapts=False)


def verify(
    model: str | os.PathLike[str] | bytes,
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    *,
    dims: Mapping[Any, Any] | str | None = None,
    buckets: Iterable[Mapping[Any, int] | str] | None = None,
    padding: str = "exact",
    pad_values: Mapping[str, Any] | None = None,
    overflow: str = "split",
    merge: bool = False,
    state: Mapping[str, str] | str | Literal[False] | None = "auto",
    inputs: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    samples: int = 16,
    tolerance: float | None = None,
    seed: int = 0,
) -> Verification:
    """Compare padded runs with plain onnxruntime's, at the edges of buckets and at random sizes.

    `inputs`, a request or an .npz file of one, is cut to smaller sizes; without it, inputs are made
    up. Integers must be equal. Floats may differ by `tolerance` times the largest value, or 1.
    With `merge`, the requests are then run all at once, and compared again.
    The result is `ok` only if the requests could have shown a fault.

    >>> dynshape.verify("centre.onnx", dims={"batch": 1, "length": 8}).ok
    True
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and tolerance >= 0):
        raise ConfigError(f"tolerance is a number from 0 up; got {tolerance!r}.")
    samples = parse_size(samples, "samples")
    rng = np.random.default_rng(parse_size(seed, "seed", 0))
    real = inputs if inputs is None or isinstance(inputs, Mapping) else read_npz(inputs)
    model, is_random = _repeatable(model, sess_options)
    options = sess_options, providers, provider_options

    def opened(source: Any, **keywords: Any) -> InferenceSession:
        return _OnLadders(source, *options, **keywords)

    buckets = [*buckets] if isinstance(buckets, Iterator) else buckets  # It is read twice.
    padded = partial(
        opened,
        dims=dims,
        buckets=buckets,
        padding=padding,
        pad_values=pad_values,
        overflow=overflow,
        state=state,
        max_loaded=4,
        check=False,  # A graph that failed its check would be passed over, and hide its fault.
        merge=merge,
    )
    loaded, configured = load_as_configured(model, sess_options)
    with closing(loaded), padded(model) as session:
        if tolerance is None:
            is_cpu = session.get_providers()[0] == CPU
            tolerance = tolerance_on_cpu(loaded) if is_cpu else ACCELERATOR_TOLERANCE
        graph, cases = graph_of(loaded), source_of(session).compiler.cases
        scenarios = _made_up(graph, cases, rng) if real is None else [_cut(graph, cases, real)]
        evidence = Evidence(graph, scenarios, real is not None, tolerance)
        facts = {name: x for scenario in scenarios for name, x in scenario.domain.facts.items()}
        backend = Backend(loaded, configured, *options[1:])
        oracle = Oracle(loaded, backend, [*evidence.conditions], facts)
        judge = Judge(graph, session, oracle, evidence, tolerance, padded, partial(opened, model))
        judge.together = together = Together(session, tolerance) if merge else None
        _compare(judge, scenarios, samples, rng)
        if together and not judge.mismatch:
            judge.mismatch = together.compare(oracle)
            judge.largest_error = max(judge.largest_error, together.largest_error)
        graphs = len(session.stats().buckets)
    if real is not None and not evidence.checked and not judge.mismatch:
        raise ShapeError("The model rejects every request that was tried. Check the inputs.")
    return Verification(
        checked=evidence.checked + bool(judge.mismatch),
        rejected=judge.rejected,
        largest_error=judge.largest_error,
        random=is_random or bool(evidence.random),
        mismatch=judge.mismatch,
        padded=evidence.padded,
        merged=together.merged if together else None,
        graphs=graphs,
        excused=None if judge.mismatch else judge.excused,
        inconclusive=None if judge.mismatch else evidence.lacking(),
    )


def _compare(
    judge: Judge, scenarios: Sequence[Scenario], samples: int, rng: np.random.Generator
) -> None:
    """Compare the samples, then more for each branch that lacks evidence. Stop at a mismatch."""
    evidence = judge.evidence

    def some(trials: Iterator[tuple[Scenario, Sizes]], count: int) -> None:
        goal = evidence.checked + count
        for scenario, sizes in islice(trials, _TRIES_EACH * count):
            judge.compare(scenario, sizes)
            if judge.mismatch or evidence.checked == goal:
                return

    each = [zip(repeat(scenario), scenario.sizes(FIRST, rng)) for scenario in scenarios]
    some(filter(None, chain.from_iterable(zip_longest(*each))), samples)
    for scale in (FIRST, *FURTHER):
        for scenario in scenarios:
            if not judge.mismatch and evidence.wants(scenario):
                some(zip(repeat(scenario), scenario.sizes(scale, rng)), _FURTHER_SAMPLES)


def _repeatable(model: Any, sess_options: Any) -> tuple[Any, bool]:
    """The model with its random operators made constant, and whether it has any."""
    with closing(load_as_configured(model, sess_options)[0]) as loaded:
        proto = without_randomness(loaded)
        if proto and loaded.fits_one_file(proto):
            return loaded.serialize(proto), True
    return model, bool(proto)


def _made_up(
    graph: Graph, cases: Sequence[AnalysedCase], rng: np.random.Generator
) -> list[Scenario]:
    whole, root = signature_of(graph.proto), Branch(graph, graph.model.proto)
    branches = [branch for _, branch in listed(root)] if len(cases) > 1 else []

    def scenario(case: AnalysedCase, branch: Branch | None) -> Scenario:
        maker = MadeUp(whole, domain := Domain(case), rng)

        def attempts(sizes: Sizes) -> Iterator[Feeds]:
            """Made-up requests that take this branch, which may depend on the sizes as well."""
            return (x for x in maker.attempts(sizes) if not branch or root.taken_by(x) is branch)

        return Scenario(domain, case.example, attempts)

    return [*starmap(scenario, zip_longest(cases, branches[: len(cases)]))]


def _cut(graph: Graph, cases: Sequence[AnalysedCase], real: Mapping[str, Any]) -> Scenario:
    whole = signature_of(graph.proto)
    feeds, shapes = checked(whole, real)
    root = Branch(graph, graph.model.proto)
    taken = root.taken_by(feeds)
    case = next((p for p in cases if root.taken_by({**feeds, **p.example}) is taken), cases[0])
    given = whole.sizes(shapes)
    if given is None or case.broken(given):  # It is not clear how to cut this one.
        own = {dim: feeds[each.name].shape[axis] for each, axis, dim in whole.fitted(shapes).axes()}
        return Scenario(Domain(case), {}, lambda sizes: [feeds] * (sizes is own), own)
    tops = given | {name: case.maxima[name].size for name in case.excess(given)}
    return Scenario(Domain(case, tops), {}, lambda s: [cropped(whole, feeds, given, s)], given)
