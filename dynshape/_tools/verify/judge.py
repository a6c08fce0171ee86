"""Runs one request both ways, and decides whether a difference is down to padding."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from dynshape._compile.passes import Graph, Signature
from dynshape._runtime import CPU
from dynshape._session import InferenceSession, Stats
from dynshape._tools.trials import Feeds, Oracle, compared
from dynshape._tools.trials.oracle import Answer
from dynshape._tools.trials.sizes import Sizes
from dynshape._tools.verify.evidence import Evidence
from dynshape._tools.verify.locate import first_difference
from dynshape._tools.verify.requests import Case
from dynshape._tools.verify.result import Mismatch
from dynshape._tools.verify.streamed import difference_in_stream
from dynshape._tools.verify.together import Matched, Together, graph_runs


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
    mismatch: Mismatch | None = None
    together: Together | None = None

    def compare(self, case: Case, sizes: Sizes) -> None:
        attempts = iter(case.attempts(sizes))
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
        self.evidence.add(case, sizes, padded, answer, noise)
        if self.together:
            steady = {name: noise[name] for name in noise.keys() - self.evidence.random}
            runs = graph_runs(after) - graph_runs(before)
            self.together.add(Matched(sizes, feeds, answer, steady, runs))

    def _padding(self) -> int:
        """How many elements of padding the session has fed to its graphs."""
        counts = self.session._engine.counts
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
        if left and self.session.get_providers()[0] != CPU:
            unpadded = dict.fromkeys(Signature.of(self.graph.proto).dims, "exact")
            with self.reopen(dims=unpadded) as own:
                for name, result in zip(left, own.run(left, feeds), strict=True):
                    noise[name] = 2 * compared(result, answer[name], self.tolerance)[0]
        return noise


def _padded_dims(before: Stats, after: Stats, sizes: Sizes) -> set[str]:
    """Those along which a graph that has run since is larger than the request."""

    def runs(stats: Stats) -> Counter[tuple[str, int]]:
        counts: Counter[tuple[str, int]] = Counter()
        for bucket in stats.buckets:
            counts.update(dict.fromkeys(bucket.sizes.items(), bucket.runs))
        return counts

    if after.cpu_runs > before.cpu_runs:
        return set()
    return {name for name, size in runs(after) - runs(before) if size > sizes.get(name, size)}
