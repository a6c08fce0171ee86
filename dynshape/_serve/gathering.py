"""Collecting what one stage of a model passes on: whole tensors, and statistics of them."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._plan import Guard
from dynshape._plan.statistics import Statistic, Tally
from dynshape._serve.cut import Cut, join
from dynshape._serve.guards import Detour
from dynshape._serve.work import Feeds, Route, Work
from dynshape._sizes import Point

_NAN_IN_EXTREME = "A request holds NaN or infinity, and onnxruntime's maximum is then irregular."

# Large arrays that no stage needs any more. Writing to one is much quicker than to new memory.
Unused = list[NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Gathering:
    """One stage at known `sizes`. It has no `route` if it only takes statistics of its inputs."""

    route: Route | None
    statistics: Sequence[Statistic]
    sizes: Point

    def work(
        self, names: list[str], feeds: Feeds, options: Any, spare: Collection[str], unused: Unused
    ) -> Work[list[Any]]:
        """The outputs and statistics of these names.

        Outputs may take the memory of the `spare` feeds, or of `unused`. Afterwards that list holds
        the spare feeds that were not taken.
        """
        kinds = {name: kind for each in self.statistics for name, kind in each.results.items()}
        outputs = [name for name in names if name not in kinds]
        sources = dict.fromkeys(each.source for each in self.statistics)
        asked = [*outputs, *(name for name in sources if name not in (*outputs, *feeds))]
        tallies: dict[int, Tally] = {}

        def add(name: str, part: Any, starts: Sequence[int], shape: Sequence[int]) -> None:
            for number, each in enumerate(self.statistics):
                if each.source == name:
                    if number not in tallies:
                        tallies[number] = Tally(each, shape)
                    tallies[number].add(part, starts)

        if isinstance(self.route, Cut):
            joined = _Joined(self.route, {name: feeds[name] for name in spare}, unused)

            def take(name: str, part: Any, starts: Sequence[int], shape: Sequence[int]) -> None:
                add(name, part, starts, shape)
                if name in outputs:
                    joined.take(name, part, starts, shape)

            yield from self.route.deliver(asked, feeds, options, take)
            results = joined.finished()
        else:
            unused.clear()
            made = (yield from self.route.work(asked, feeds, options)) if self.route else []
            results = dict(zip(asked, made, strict=True))
            for name in sources:
                whole = results[name] if name in results else np.asarray(feeds[name])
                add(name, whole, [0] * whole.ndim, whole.shape)
        for tally in tallies.values():
            results |= tally.results(self.sizes)
        floats = (name for name in kinds if results[name].dtype.kind not in "biu")
        extremes = tuple(name for name in floats if kinds[name] in ("max", "min"))
        if not all(np.isfinite(results[name]).all() for name in extremes):
            raise Detour(Guard("finite", extremes, _NAN_IN_EXTREME, "unpadded"))
        return [results[name] for name in names]


class _Joined:
    """Puts outputs together, each in the memory of a `spare` input of its shape if there is one.

    That halves the memory of a stage. A part must not overwrite input that a later tile reads, so
    it is held back until the tiles, which come in order, have moved past its place.
    """

    def __init__(self, cut: Cut, spare: dict[str, NDArray[Any]], unused: Unused) -> None:
        self._cut, self._spare, self._unused = cut, spare, unused
        self._results: dict[str, NDArray[Any]] = {}
        self._reusing: dict[str, _Reuse] = {}

    def take(
        self, name: str, part: NDArray[Any], starts: Sequence[int], shape: Sequence[int]
    ) -> None:
        if name not in self._results:
            self._find_memory(name, part, tuple(shape))
        if not (reuse := self._reusing.get(name)):
            join(self._results, name, part, starts, shape)
        elif part.size:
            unread = reuse.reads[bisect_right(reuse.writes, starts[reuse.axis]) - 1]
            if unread > reuse.unread:
                self._write_up_to(name, unread)
            reuse.waiting.append((part, list(starts)))

    def finished(self) -> dict[str, NDArray[Any]]:
        for name, reuse in self._reusing.items():
            self._write_up_to(name, self._results[name].shape[reuse.axis])
        self._unused[:] = self._spare.values()
        return self._results

    def _find_memory(self, name: str, part: NDArray[Any], shape: tuple[int, ...]) -> None:
        cut, axis = self._cut, self._cut.outputs.get(name)
        for source, x in self._spare.items() if axis is not None else ():
            if (x.shape, x.dtype, cut.inputs.get(source)) == (shape, part.dtype, axis):
                tiles = [tile for tile, _ in cut.tiles()]
                reads = [tile.reads[source][0] for tile in tiles]
                writes = [tile.writes[name][0] for tile in tiles]
                self._results[name] = self._spare.pop(source)
                self._reusing[name] = _Reuse(cut.outputs[name], reads, writes, [])
                return
        kinds = [(x.shape, x.dtype) for x in self._unused]
        if (shape, part.dtype) in kinds:
            self._results[name] = self._unused.pop(kinds.index((shape, part.dtype)))
        else:
            self._unused.clear()  # They must not add to the memory that is taken now.

    def _write_up_to(self, name: str, stop: int) -> None:
        reuse, whole = self._reusing[name], self._results[name]
        waiting, reuse.waiting, reuse.unread = reuse.waiting, [], stop
        leading = (slice(None),) * reuse.axis
        for part, starts in waiting:
            count = max(stop - starts[reuse.axis], 0)
            join(self._results, name, part[(*leading, slice(count))], starts, whole.shape)
            if (rest := part[(*leading, slice(count, None))]).size:
                starts[reuse.axis] += count
                reuse.waiting.append((rest.copy(), starts))  # A view would hold the whole tile.


@dataclass(slots=True)
class _Reuse:
    """An output in the memory of an input. The lists give where each tile starts along `axis`."""

    axis: int
    reads: Sequence[int]
    writes: Sequence[int]
    waiting: list[tuple[NDArray[Any], list[int]]]  # Parts, each with where it starts.
    unread: int = 0  # No tile that is still to run reads the input before this position.
