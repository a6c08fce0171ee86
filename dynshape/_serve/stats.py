"""What a session has done so far."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from dynshape._runtime.job import FULL
from dynshape._serve.pool import BucketGraph


@dataclass(slots=True)
class Counts:
    """What the routes of one session add up as they run."""

    runs: int = 0
    cpu_runs: int = 0
    real_elements: int = 0
    padded_elements: int = 0
    busy_seconds: float = 0.0  # From the start of each call to its end.
    wait_seconds: float = 0.0  # The part of that which went on waiting.


@dataclass(frozen=True)
class BucketStats:
    """One static graph. `placement` holds the names of the nodes that each provider took.

    `error` is the largest difference from the CPU's unpadded answer that the graph's check on its
    device measured. It is None before its first padded request, with no check, and where the
    CPU has no answer.
    """

    sizes: Mapping[str, int]
    stage: int
    runs: int
    compiles: int
    cache_hits: int
    compile_seconds: float
    loaded: bool
    placement: Mapping[str, tuple[str, ...]]
    error: float | None = None

    @classmethod
    def _of(cls, graph: BucketGraph) -> Self:
        counts = graph.runs, graph.compiles, graph.cache_hits, graph.seconds
        loaded = graph.compiled is not None
        verdict = graph.verdict
        error = verdict.error if verdict and (verdict.coverage > FULL or verdict.message) else None
        return cls(dict(graph.job.sizes), graph.stage, *counts, loaded, graph.placement, error)

    def __repr__(self) -> str:
        nodes = {provider: len(names) for provider, names in self.placement.items()}
        return f"<bucket {dict(self.sizes)}: {self.runs} runs, nodes {nodes}>"


@dataclass(frozen=True)
class Stats:
    """`padding_waste` is padded input elements over real ones: 1.0 is none.

    `cpu_runs` counts the requests that a dynamic CPU session served whole, for any reason.
    `waiting` requests have been accepted, and have not begun to run. Over all calls so far,
    `wait_seconds` went on waiting for a thread, a shared run or a compile, and `run_seconds` on
    the rest.
    """

    runs: int
    compiles: int
    cache_hits: int
    padding_waste: float
    buckets: tuple[BucketStats, ...]
    cpu_runs: int = 0
    waiting: int = 0
    wait_seconds: float = 0.0
    run_seconds: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """The same figures as plain data, for JSON or a metrics endpoint."""
        buckets = [
            asdict(each) | {"placement": {name: [*nodes] for name, nodes in each.placement.items()}}
            for each in self.buckets
        ]
        return vars(self) | {"buckets": buckets}

    @classmethod
    def _of(cls, counts: Counts, graphs: Iterable[BucketGraph], waiting: int) -> Self:
        buckets = tuple(
            BucketStats._of(each) for each in graphs if each.compiles or each.cache_hits
        )
        return cls(
            counts.runs,
            sum(each.compiles for each in buckets),
            sum(each.cache_hits for each in buckets),
            counts.padded_elements / counts.real_elements if counts.real_elements else 1.0,
            buckets,
            counts.cpu_runs,
            waiting,
            counts.wait_seconds,
            max(counts.busy_seconds - counts.wait_seconds, 0.0),
        )
