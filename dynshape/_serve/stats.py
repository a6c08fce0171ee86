"""What a session has done so far."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from dynshape._runtime import Slot


@dataclass(slots=True)
class Counts:
    """What the routes of one session add up as they run."""

    real_elements: int = 0
    padded_elements: int = 0
    cpu_runs: int = 0


@dataclass(frozen=True)
class BucketStats:
    """One static graph. `placement` holds the names of the nodes that each provider took."""

    sizes: Mapping[str, int]
    stage: int
    runs: int
    compiles: int
    cache_hits: int
    compile_seconds: float
    loaded: bool
    placement: Mapping[str, tuple[str, ...]]

    @classmethod
    def _of(cls, slot: Slot, bucket: Mapping[str, int], stage: int) -> Self:
        counts = slot.runs, slot.compiles, slot.cache_hits, slot.seconds
        return cls(dict(bucket), stage, *counts, slot.compiled is not None, slot.placement)

    def __repr__(self) -> str:
        nodes = {provider: len(names) for provider, names in self.placement.items()}
        return f"<bucket {dict(self.sizes)}: {self.runs} runs, nodes {nodes}>"


@dataclass(frozen=True)
class Stats:
    """`padding_waste` is padded input elements over real ones: 1.0 is none.

    `cpu_runs` counts the requests that a dynamic CPU session served whole, for any reason.
    """

    runs: int
    compiles: int
    cache_hits: int
    padding_waste: float
    buckets: tuple[BucketStats, ...]
    cpu_runs: int = 0

    @classmethod
    def _of(cls, runs: int, counts: Counts, buckets: tuple[BucketStats, ...]) -> Self:
        compiles, hits = sum(b.compiles for b in buckets), sum(b.cache_hits for b in buckets)
        waste = counts.padded_elements / counts.real_elements if counts.real_elements else 1.0
        return cls(runs, compiles, hits, waste, buckets, counts.cpu_runs)
