"""Dynamic sessions on the CPU: of the whole model, and of the stages that cannot be static."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from onnx import ModelProto

from dynshape._runtime import Run, Slot, fork
from dynshape._runtime.compiling import Backend
from dynshape._serve.cell import Cell
from dynshape._serve.routes import Feeds
from dynshape._serve.stats import Counts


class CpuSessions:
    """Each is made on first use, since it takes time and memory of its own."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._runs: dict[object, Run] = {}
        self._lock = fork.lock()

    def of(self, key: object, build: Callable[[], ModelProto]) -> Run:
        """A `run` of the graph that `build` makes. `key` tells it from the others."""
        return partial(self._run, key, build)

    def close(self) -> None:
        self._runs.clear()

    def _run(
        self,
        key: object,
        build: Callable[[], ModelProto],
        names: list[str],
        feeds: Feeds,
        options: Any,
    ) -> list[Any]:
        if key not in self._runs:
            with self._lock:
                if key not in self._runs:
                    self._runs[key] = self._backend.on_cpu(build())
        arrays = {name: x.copy() if isinstance(x, Cell) else x for name, x in feeds.items()}
        return self._runs[key](names, arrays, options)


class OnCpu:
    """The model as it is, with no padding."""

    def __init__(self, uncounted: Run, counts: Counts) -> None:
        self.uncounted, self._counts = uncounted, counts

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        results = self.uncounted(names, dict(feeds), options)
        self._counts.cpu_runs += 1
        return results

    def graphs(self) -> Iterable[Slot]:
        return ()
