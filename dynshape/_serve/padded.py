"""The request path: copy in, run, copy out. Everything else was worked out once for the shape."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dynshape._runtime import RUN_ERRORS, Compiled, Slot
from dynshape._serve.buffers import Buffers, PaddedShapes
from dynshape._serve.routes import Feeds, Route
from dynshape._serve.stats import Counts


class Loader(Protocol):
    clock: Iterator[int]
    counts: Counts

    def load(self, slot: Slot, /) -> Compiled: ...


def mistrusts(results: Iterable[Any], feeds: Feeds, screened: Iterable[str]) -> bool:
    """Whether padding that was presumed finite may not have been."""
    return any(each.size and math.isnan(each.max()) for each in results) or not all(
        np.isfinite(feeds[name]).all() for name in screened
    )


@dataclass(slots=True, eq=False)
class Padded:
    """One run of one static graph.

    `recheck` gives the route for a request whose padding may not have been finite, as presumed.
    If the graph `checks_data`, it also serves one that made it fail, which the model may accept.
    """

    shapes: PaddedShapes
    slot: Slot
    loader: Loader
    recheck: Callable[[Feeds], Route] | None = None
    keeps_buffers: bool = True
    checks_data: bool = False

    @property
    def can_rehearse(self) -> bool:
        """Whether a request for it can be made up."""
        return not self.shapes.opaque

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        shapes, counts = self.shapes, self.loader.counts
        try:
            results = self.run_uncut(names, feeds, options)
        except RUN_ERRORS:
            if not (self.checks_data and self.recheck):
                raise
            return self.recheck(feeds).run(names, feeds, options)
        for index, name in enumerate(names):
            if (corner := shapes.corners[name]) is not None:
                results[index] = results[index][corner].copy()
        self.slot.runs += 1
        counts.real_elements += shapes.real_elements
        counts.padded_elements += shapes.padded_elements
        if self.recheck and mistrusts(results, feeds, shapes.screened):
            return self.recheck(feeds).run(names, feeds, options)
        return results

    def run_uncut(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        """The outputs with their padding. It is not counted as a run."""
        slot, shapes = self.slot, self.shapes
        compiled = slot.compiled or self.loader.load(slot)
        slot.used = next(self.loader.clock)
        try:
            buffers: Buffers = compiled.buffers.pop()
        except IndexError:
            buffers = Buffers(shapes)
        if buffers.shapes is not shapes:
            buffers.arrange(shapes)
        try:
            for name, view in buffers.views:
                view[...] = feeds[name]
            padded = buffers.feeds
            if shapes.opaque:
                padded = padded | {name: feeds[name] for name in shapes.opaque if name in feeds}
            return self._submit(compiled, names, padded, options)
        finally:
            if self.keeps_buffers:
                compiled.buffers.append(buffers)

    def graphs(self) -> Iterable[Slot]:
        return (self.slot,)

    def _submit(
        self, compiled: Compiled, names: list[str], padded: dict[str, Any], options: Any
    ) -> list[Any]:
        return compiled.run(names, padded, options)
