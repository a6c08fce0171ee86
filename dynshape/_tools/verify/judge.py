"""Runs one request padded and unpadded, and decides whether a difference is down to padding."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from dynshape._compile.passes import Graph, signature_of
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.planning.cases import make_case
from dynshape._compile.planning.reference import is_real_in_corner
from dynshape._config.policy import Policy
from dynshape._config.state import CACHE_SWITCH
from dynshape._errors import DynshapeError, DynshapeWarning, ShapeError
from dynshape._plan.state import State
from dynshape._runtime import CPU
from dynshape._session import InferenceSession, Stats, executor_of
from dynshape._sizes import all_dims
from dynshape._tools.oracle import REJECTIONS, Answer, Oracle
from dynshape._tools.requests import Feeds, Sizes
from dynshape._tools.verify.evidence import Evidence
from dynshape._tools.verify.result import Mismatch
from dynshape._tools.verify.scenarios import Scenario
from dynshape._tools.verify.together import Matched, Together, graph_runs
from dynshape._trials import compared


@dataclass
class Judge:
    graph: Graph
    session: InferenceSession
    oracle: Oracle
    evidence: Evidence
    tolerance: float | None
    open_padded: Callable[[bytes], InferenceSession]  # Another model, with the same settings.
    reopen: Callable[..., InferenceSession]  # The same model, with other settings.
    rejected: int = 0
    largest_error: float = 0.0
    excused: str | None = None
    mismatch: Mismatch | None = None
    together: Together | None = None

    def compare(self, scenario: Scenario, sizes: Sizes) -> None:
        attempts = iter(scenario.attempts(sizes))
        if not (first := [*islice(attempts, 1)]):
            return
        if not (accepted := self.oracle.first_accepted(chain(first, attempts))):
            self.rejected += 1
            return
        feeds, answer = accepted
        before, padding = self.session.stats(), self._padding()
        results = self.session.run(self.oracle.outputs, feeds)
        padded = _padded_dims(before, after := self.session.stats(), sizes)
        if self._padding() > padding and after.cpu_runs == before.cpu_runs:
            padded = padded or {"a dim that the data decides"}
        errors, differences = self._differences(feeds, answer, results)
        noise = dict.fromkeys(self.oracle.outputs, 0.0) | self._noise(feeds, answer, errors)
        for name in errors:
            if errors[name] > noise[name]:
                node = first_difference(
                    self.graph, self.oracle, self.open_padded, feeds, self.tolerance
                )
                self.mismatch = Mismatch(sizes, name, differences[name], *node)
                return
        if found := difference_in_stream(self.session, feeds, self.tolerance):
            self.mismatch = Mismatch(sizes, *found, None, None)
            return
        self.evidence.add(scenario, sizes, padded, answer, noise)
        if self.together:
            steady = {name: noise[name] for name in noise.keys() - self.evidence.random}
            runs = graph_runs(after) - graph_runs(before)
            self.together.add(Matched(sizes, feeds, answer, steady, runs))

    def _padding(self) -> int:
        """How many elements of padding the session has fed to its graphs."""
        counts = executor_of(self.session).resources.counts
        return counts.padded_elements - counts.real_elements

    def _differences(
        self, feeds: Feeds, answer: Answer, results: list[Any]
    ) -> tuple[dict[str, float], dict[str, str]]:
        """For each output that differs and is not random, the error and a description."""
        pairs = zip(self.oracle.outputs, results, strict=True)
        found = {name: compared(result, answer[name], self.tolerance) for name, result in pairs}
        texts = {name: text for name, (_, text) in found.items() if text}
        random = self.evidence.random
        random |= self.oracle.random(feeds, answer, texts.keys() - random)
        errors = {name: found[name][0] for name in found if name not in random or name not in texts}
        self.largest_error = max([self.largest_error, *errors.values()])
        return {name: errors[name] for name in texts if name not in random}, texts

    def _noise(self, feeds: Feeds, answer: Answer, errors: dict[str, float]) -> dict[str, float]:
        """The error that is there with no padding at all: onnxruntime's own, or the provider's."""
        noise = self.oracle.noise(feeds, answer, errors)
        left = [name for name in errors if errors[name] > noise[name]]
        if errors and not self.excused:
            self.excused = "the model amplifies rounding, so onnxruntime differs from itself too"
        if left and (provider := self.session.get_providers()[0]) != CPU:
            self.excused = f"{provider} itself differs from the CPU, even with no padding"
            unpadded = dict.fromkeys(signature_of(self.graph.proto).dims, "exact")
            with self.reopen(dims=unpadded) as own:
                for name, result in zip(left, own.run(left, feeds), strict=True):
                    noise[name] = 2 * compared(result, answer[name], self.tolerance)[0]
        return noise


def _padded_dims(before: Stats, after: Stats, sizes: Sizes) -> set[str]:
    """The dims along which a graph that ran between the two snapshots exceeds the request."""

    def runs(stats: Stats) -> Counter[tuple[str, int]]:
        counts: Counter[tuple[str, int]] = Counter()
        for bucket in stats.buckets:
            counts.update(dict.fromkeys(bucket.sizes.items(), bucket.runs))
        return counts

    if after.cpu_runs > before.cpu_runs:
        return set()
    return {name for name, size in runs(after) - runs(before) if size > sizes.get(name, size)}


def first_difference(
    graph: Graph,
    oracle: Oracle,
    padded: Callable[[bytes], InferenceSession],
    feeds: Feeds,
    tolerance: float | None,
) -> tuple[str | None, str | None]:
    """The name and operator of the first node at which a padded run differs.

    Both the padded and the plain model run again, with every tensor as an output.
    """
    analysis = make_case(graph, Policy()).analysis
    facts = {name: x for stage in analysis.statics for name, x in stage.program.facts.items()}
    makers = {
        name: origin_of(node)
        for node in graph.nodes
        for name in node.output
        if is_real_in_corner(facts.get(name))
    }
    makers |= {
        n: origin_of(node) for node in graph.nodes for n in node.output if n in graph.outputs
    }
    oracle = oracle.watching([*makers])
    if not graph.model.fits_one_file(oracle.proto):
        return None, None
    expected = oracle.answer(feeds)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DynshapeWarning)
        try:
            with padded(graph.model.serialize(oracle.proto)) as session:
                results = session.run([*makers], feeds)
        except DynshapeError:  # The mismatch stands, whatever goes wrong with so many outputs.
            return None, None
    pairs = zip(makers, results, strict=True)
    differing = [name for name, result in pairs if compared(result, expected[name], tolerance)[1]]
    random = oracle.random(feeds, expected, differing)
    origins = (makers[name] for name in differing if name not in random)
    return next(((origin.name, origin.op) for origin in origins), (None, None))


def difference_in_stream(
    session: InferenceSession, feeds: Feeds, tolerance: float | None
) -> tuple[str, str] | None:
    """Compare a stream, whose state stays in place, with `run`, which is handed that state.

    The request's last token is sent on its own. Returns the first output that differs, and how.
    """
    if not (state := executor_of(session).plan.state):
        return None
    counts = {dim: feeds[name].shape[axis] for dim, (name, axis) in state.token_dims.items()}
    if not (dim := next((dim for dim, count in counts.items() if count > 1), None)):
        return None
    names, steps = [each.name for each in session.get_outputs()], _two_steps(state, dim, feeds)
    held = initial = {name: feeds[name] for name in state.tensors}
    try:
        for step in steps:
            expected = dict(zip(names, session.run(names, step | held), strict=True))
            held = held | {
                name: expected[output]
                for output, name in state.outputs.items()
                if not state.is_unchanged(name, held[name].shape, expected[output].shape)
            }
    except REJECTIONS:  # Not every model takes its tokens one at a time.
        return None
    except ShapeError:  # The first step has grown the cache past its largest bucket.
        return None
    with session.stream(initial) as stream:
        for step in steps:
            results = dict(zip(names, stream.run(names, step), strict=True))
    for name in names:
        if difference := compared(results[name], expected[name], tolerance)[1]:
            return name, f"{difference} in a stream"
    return None


def _two_steps(state: State, dim: str, feeds: Feeds) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs that are not state, for all tokens but the last, and then for that one."""
    first, last = ({name: feeds[name] for name in state.fed} for _ in range(2))
    for each, axis, name in state.signature.axes():
        if each.name in state.fed and dim in all_dims([state.size(name)]):
            first[each.name] = np.delete(first[each.name], -1, axis)
            if state.size(name) == state.size(dim):
                last[each.name] = last[each.name].take([-1], axis)
    if CACHE_SWITCH in last:
        last[CACHE_SWITCH] = np.ones_like(last[CACHE_SWITCH])
    return first, last
