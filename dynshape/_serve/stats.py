"""What a session has done so far."""

from collections.abc import Mapping
from dataclasses import dataclass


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

    def __repr__(self) -> str:
        nodes = {provider: len(names) for provider, names in self.placement.items()}
        return f"<bucket {dict(self.sizes)}: {self.runs} runs, nodes {nodes}>"


@dataclass(frozen=True)
class Stats:
    """`padding_waste` is padded input elements over real ones: 1.0 is none."""

    runs: int
    compiles: int
    cache_hits: int
    padding_waste: float
    buckets: tuple[BucketStats, ...]
