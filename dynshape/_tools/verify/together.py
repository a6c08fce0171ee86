"""The requests that matched one by one, run again all at once on a merging session."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dynshape._session import InferenceSession, Stats
from dynshape._tools.oracle import Answer, Oracle
from dynshape._tools.requests import Feeds, Sizes
from dynshape._tools.verify.result import Mismatch
from dynshape._trials import compared

_MOST_KEPT = 16


class Matched(NamedTuple):
    """A request that matched when it ran alone.

    `noise` has the outputs that were compared, each with the error that it may have anyway.
    """

    sizes: Sizes
    feeds: Feeds
    answer: Answer
    noise: Mapping[str, float]
    runs: int  # How many runs of graphs the request took alone.


def graph_runs(stats: Stats) -> int:
    return stats.cpu_runs + sum(bucket.runs for bucket in stats.buckets)


def _elements(matched: Matched) -> int:
    return sum(getattr(value, "size", 0) for value in matched.feeds.values())


@dataclass
class Together:
    session: InferenceSession
    tolerance: float | None
    merged: int = 0  # How many requests were compared in runs that they shared.
    largest_error: float = 0.0
    _kept: list[Matched] = field(default_factory=list)

    def add(self, matched: Matched) -> None:
        """Keep the smallest requests, since they are the likeliest to share a row."""
        self._kept = sorted([*self._kept, matched], key=_elements)[:_MOST_KEPT]

    def compare(self, oracle: Oracle) -> Mismatch | None:
        """Run the kept requests together, each twice so that it has different neighbours."""
        kept, names = self._kept * 2, oracle.outputs
        before = graph_runs(self.session.stats())
        results = self.session.run_many(names, [each.feeds for each in kept])
        if graph_runs(self.session.stats()) - before < sum(each.runs for each in kept):
            self.merged = len(self._kept)
        for each, own in zip(kept, results, strict=True):
            for name, result in zip(names, own, strict=True):
                if name not in each.noise:
                    continue
                error, difference = compared(result, each.answer[name], self.tolerance)
                self.largest_error = max(self.largest_error, error)
                if not difference or error <= 2 * each.noise[name]:
                    continue
                if error > oracle.noise(each.feeds, each.answer, {name: error})[name]:
                    why = f"{difference}, but only when it shares a run with other requests"
                    return Mismatch(each.sizes, name, why, None, None)
        return None
