"""The request path: copy in, run, copy out. Everything else was worked out once for the shape."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._runtime import RUN_ERRORS, Compiled, SizeGraph, quietly
from dynshape._serve.guards import Guards, check
from dynshape._serve.place import Layout
from dynshape._serve.pool import BucketGraph
from dynshape._serve.resources import Resources
from dynshape._serve.stats import Counts
from dynshape._serve.work import DirectRoute, Feeds


class Buffers:
    """The padded inputs of one graph. They serve one run at a time, and are used again."""

    __slots__ = ("copies", "feeds", "layout", "repeats", "size_graph")

    def __init__(self, layout: Layout, size_graph: SizeGraph | None) -> None:
        self.size_graph = size_graph
        self.feeds = {n: np.full(x.shape, x.fill, x.dtype) for n, x in layout.inputs.items()}
        self.feeds |= {name: array.copy() for name, array in self._sizes(layout).items()}
        self._take(layout)

    def arrange(self, layout: Layout) -> None:
        """Clear what the last run wrote, so that the padding holds its fill again."""
        if layout.real_elements != layout.padded_elements:  # Or else the copies cover it all.
            for name, view, _ in (*self.copies, *self.repeats):
                view[...] = layout.inputs[name].fill
        for name, array in self._sizes(layout).items():
            self.feeds[name][...] = array
        self._take(layout)

    def _sizes(self, layout: Layout) -> Mapping[str, NDArray[Any]]:
        sizes = layout.size_inputs
        return {**sizes, **self.size_graph(sizes)} if self.size_graph else sizes

    def _take(self, layout: Layout) -> None:
        feeds = self.feeds
        self.copies = [(name, feeds[name][to], piece) for name, to, piece in layout.copies]
        self.repeats: list[tuple[str, NDArray[Any], Any]] = [
            (name, feeds[name][to], feeds[name][source]) for name, to, source in layout.repeats
        ]
        self.layout = layout


@dataclass(slots=True, eq=False)
class Execution(DirectRoute):
    """Runs of one graph, with pieces where `layout` puts them. As a route, it serves one piece."""

    resources: Resources
    graph: BucketGraph
    layout: Layout
    guards: Guards
    keeps_buffers: bool = True
    is_counted: bool = True
    # In a rehearsal: checks the graph on a made-up request, and returns whether the graph ran.
    check_itself: Callable[[], bool] | None = None

    @property
    def can_rehearse(self) -> bool:
        """Whether inputs for it can be made up."""
        return not self.layout.unpadded

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        guards = self.guards
        if guards.before:
            check(guards.before, feeds)
        asked = [*names, *guards.fetched] if guards.fetched else names
        try:
            results = self.launch(asked, (feeds,), options)
        except RUN_ERRORS as error:
            if guards.on_failure:
                raise guards.failure(error) from error
            raise
        layout, counts = self.layout, self.resources.counts
        regions = layout.results[0]
        for index, name in enumerate(asked):
            if region := regions.get(name):
                results[index] = results[index][region].copy()
        self.graph.runs += self.is_counted  # As `count` does. A call would add 2% to a small run.
        counts.real_elements += layout.real_elements
        counts.padded_elements += layout.padded_elements
        if guards.after:
            check(guards.after, dict(zip(asked, results, strict=True)))
            del results[len(names) :]
        return results

    def trial(self, names: list[str], pieces: Sequence[Feeds]) -> list[list[Any]]:
        """The outputs of each piece, from a run that no statistic counts. It may raise `Detour`."""
        quiet = copy(self)
        quiet.is_counted, quiet.resources = False, copy(self.resources)
        quiet.resources.counts = Counts()
        if len(pieces) == 1:
            return [quiet.run(names, pieces[0], quietly())]
        guards = self.guards
        for feeds in pieces:
            check(guards.before, feeds)
        asked = [*names, *guards.fetched, *(name for each in guards.of_rows for name in each.names)]
        outputs = dict(zip(asked, quiet.launch(asked, pieces, quietly()), strict=True))
        check((*guards.after, *guards.of_rows), outputs)
        return [[outputs[name][own[name]] for name in names] for own in self.layout.results]

    def launch(self, names: list[str], pieces: Sequence[Feeds], options: Any) -> list[Any]:
        """The outputs of the graph, with their padding."""
        graph, layout, pool = self.graph, self.layout, self.resources.pool
        compiled = graph.compiled or pool.load(graph)
        graph.used = next(pool.clock)
        try:
            buffers: Buffers = compiled.buffers.pop()
        except IndexError:
            if layout.is_large and not self.resources.source.keeps_memory:
                pool.free_memory_beside(graph)
            buffers = Buffers(layout, compiled.size_graph)
        if buffers.layout is not layout:
            buffers.arrange(layout)
        try:
            for name, view, piece in buffers.copies:
                view[...] = pieces[piece][name]
            if buffers.repeats:
                for _, view, source in buffers.repeats:
                    view[...] = source
            fed: Mapping[str, Any] = buffers.feeds
            if layout.unpadded:
                fed = {**fed, **{n: pieces[0][n] for n in layout.unpadded if n in pieces[0]}}
            return self._call(compiled, names, fed, options)
        finally:
            if self.keeps_buffers:
                compiled.buffers.append(buffers)

    def count(self) -> None:
        """Add a run that served requests to the statistics."""
        counts, layout = self.resources.counts, self.layout
        self.graph.runs += self.is_counted
        counts.real_elements += layout.real_elements
        counts.padded_elements += layout.padded_elements

    def _call(self, compiled: Compiled, names: list[str], fed: Any, options: Any) -> list[Any]:
        return compiled.run(names, fed, options)
