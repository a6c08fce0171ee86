"""What the executor needs from outside, and what all its routes share."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dynshape._config.policy import Policy
from dynshape._errors import ConfigError
from dynshape._plan import Case, Change, Condition, Path, Plan
from dynshape._runtime import Compiled, Job, Run, Verdict
from dynshape._serve.background import Background
from dynshape._serve.copying import Copiers
from dynshape._serve.fallbacks import Fallbacks
from dynshape._serve.pool import BucketGraph, Compiles, Pool
from dynshape._serve.stats import Counts


class Sample(NamedTuple):
    """One piece of a request, with its real sizes, and what a graph returned for it."""

    real: Mapping[str, int]
    feeds: Mapping[str, Any]
    results: Mapping[str, Any]


class Examiner(Protocol):
    def examine(
        self, key: str, job: Job, compiled: Compiled, samples: Sequence[Sample], coverage: int
    ) -> Verdict | None:
        """Judge a graph of the stage `key` by one run. None if the CPU rejects those pieces."""

    def held(self) -> object:
        """Keep the result to keep the examiner's CPU session open from one graph to the next."""


class Source(Compiles, Protocol):
    """Where a plan and its graphs come from: the compiler, or something that was made earlier."""

    @property
    def plan(self) -> Plan: ...

    @property
    def extend(self) -> Callable[[Path, Change], Case | Condition] | None:
        """Makes a case that the plan lacks, or gives the condition that comes before it."""

    @property
    def examiner(self) -> Examiner | None:
        """None unless new graphs are to be checked on their device."""

    @property
    def allows_cpu(self) -> bool: ...

    @property
    def keeps_graphs(self) -> bool:
        """Whether a graph that was dropped can be loaded again without a compile."""

    @property
    def threads(self) -> int:
        """As `intra_op_num_threads`."""

    @property
    def keeps_memory(self) -> bool:
        """As `enable_cpu_mem_arena`: whether large arrays are kept for later requests."""

    def job(self, key: str, label: str, bucket: Mapping[str, int]) -> Job:
        """How to load the graph of a static stage in a bucket. It compiles nothing yet."""

    def stored(self, key: str) -> list[tuple[Mapping[str, int], float]]:
        """The buckets of a stage that only have to be loaded, with the seconds of each compile."""

    def is_stored(self, job: Job) -> bool: ...

    def on_cpu(self, key: str) -> Run | None:
        """A dynamic graph of the plan, if the source has it. Its session is made on first use."""

    def adapted(self, options: Any) -> tuple[dict[str, Any], Any] | None:
        """The weights of the LoRA adapters in some RunOptions, and those options without them."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """An array that graphs can be fed, in the provider's own memory if it has any."""

    def close(self) -> None: ...


class Resources:
    def __init__(self, source: Source, policy: Policy) -> None:
        self.source, self.policy = source, policy
        self.counts = Counts()
        self.pool = Pool(source, policy.max_loaded)
        self.fallbacks = Fallbacks(policy.padding == "strict", source.allows_cpu)
        if policy.while_compiling == "cpu" and not self.fallbacks.allows_cpu:
            raise ConfigError(
                "while_compiling='cpu' runs requests on the CPU, which padding='strict' and "
                "session.disable_cpu_ep_fallback forbid. Call warmup() first instead."
            )
        self.background = Background(self.pool.load)
        self.copiers = Copiers(source.threads)
        # The tensors that the last request in passes had between its stages, for the next to use.
        self.leftovers: deque[list[NDArray[Any]]] = deque(maxlen=int(source.keeps_memory))

    def graph(
        self, key: str, bucket: Mapping[str, int], number: int, numbered: bool
    ) -> BucketGraph:
        """The pool's entry for a bucket of the stage that has this key and `number`."""
        label = ",".join(f"{name}={size}" for name, size in bucket.items()) or "static"
        label = f"stage{number + 1},{label}" if numbered else label
        return self.pool.graph(self.source.job(key, label, bucket), number)

    def close(self) -> None:
        self.background.close()
        self.pool.close()
        self.copiers.close()
        self.leftovers.clear()
        self.source.close()
