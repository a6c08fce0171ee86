"""Runs of a graph that reads its state in place, and returns only what is new."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._plan import Stage
from dynshape._plan.pieces import LARGEST_QUERY
from dynshape._plan.stage import InPlace, Update
from dynshape._runtime import Compiled
from dynshape._serve.cell import Cell, Memory, Zeros
from dynshape._serve.copying import Recycler
from dynshape._serve.execute import Execution
from dynshape._serve.guards import Guards, check
from dynshape._serve.place import Allocation, Layout, in_corner
from dynshape._serve.pool import BucketGraph
from dynshape._serve.resources import Resources
from dynshape._serve.work import Feeds
from dynshape._sizes import Point, Size, at_bucket

_WORTH_THREADS = 4 << 20  # Bytes.


class InPlaceState:
    """What all the runs of an in-place stage share.

    Each token has a shape, and so a route, of its own. What does not depend on the shape is
    therefore worked out here, once.
    """

    def __init__(self, resources: Resources, stage: Stage, ports: InPlace) -> None:
        self.kept = kept = ports.kept
        self._resources, self._stage, self._ports = resources, stage, ports
        self.spares: list[dict[str, Memory]] = []  # For state that comes as arrays.
        self.recyclers = {name: Recycler() for name in kept.updates}
        self.written = {u.new: u.source for u in kept.updates.values() if u.room is not None}
        self.overwritten = frozenset(self.written.values())
        # `Appending` tests the inputs itself, while they are cells that remember if they are
        # finite.
        self.on_inputs = [each for each in stage.guards if each.reads_inputs]
        self.finite = {n for each in self.on_inputs if each.test == "finite" for n in each.names}
        self._guards = Guards([each for each in stage.guards if not each.reads_inputs])
        self._fed = {name: x for name, x in stage.inputs.items() if name not in ports.memory}
        self._by_length: dict[Size, list[str]] = {}
        for name, update in kept.updates.items():
            if update.axis is not None and (shape := stage.outputs[name].shape):
                self._by_length.setdefault(shape[update.axis], []).append(update.source)
        self._memory: dict[tuple[int, ...], dict[str, Allocation]] = {}

    @property
    def new_lengths(self) -> list[Size]:
        """What the inputs that grow have grown to after a run."""
        return list(self._by_length)

    def place(self, point: Point, graph: BucketGraph) -> Execution:
        layout = in_corner(self._fed, self._ports.returned, self._stage.size_inputs, point, {})
        return self.execution(layout, graph, self.lengths(point))

    def execution(
        self, layout: Layout, graph: BucketGraph, lengths: Mapping[str, int]
    ) -> Execution:
        """`layout` places the inputs that are not kept."""
        layout = replace(layout, unpadded=layout.unpadded + self.kept.inputs)
        memory = self.memory(graph.job.sizes)
        return Appending(
            self._resources, graph, layout, self._guards, state=self, memory=memory, lengths=lengths
        )

    def memory(self, bucket: Mapping[str, int]) -> Mapping[str, Allocation]:
        """The shape and type that the graph of a bucket takes for each kept input."""
        if (key := tuple(bucket[name] for name in self._stage.dims)) not in self._memory:
            point = Point(bucket)
            self._memory[key] = {
                name: Allocation(x.dtype, tuple(point(at_bucket(n)) for n in x.shape or ()), 0)
                for name, x in self._ports.memory.items()
                if x.dtype is not None
            }
        return self._memory[key]

    def lengths(self, point: Point) -> dict[str, int]:
        """The length, after a run, of each input that grows."""
        lengths: dict[str, int] = {}
        for size, names in self._by_length.items():
            lengths |= dict.fromkeys(names, point(size))
        return lengths

    def needed(self, names: Sequence[str]) -> list[str]:
        """The graph's outputs that are needed to make these outputs of the model."""
        updates = self.kept.updates
        needed = (updates[name].new if name in updates else name for name in names)
        return [name for name in needed if name in self._ports.returned or name == LARGEST_QUERY]

    def updated(
        self,
        update: Update,
        found: Feeds,
        old: Cell,
        lengths: Mapping[str, int],
        finite: bool = False,
    ) -> Cell:
        """A state output, in the memory of its input. `found` holds the outputs of the graph."""
        if update.axis is None:
            return old
        if update.room is None:
            return old.appended(found[update.new], update.axis, finite)
        return old.resized(update.axis, lengths[update.source])

    def plain_result(self, name: str, found: Feeds) -> Any:
        """One of the outputs that were `found`, or an empty one that the graph leaves out."""
        if name not in self.kept.empty:
            return found[name]
        port = self._stage.outputs[name]
        return np.empty([*map(Point({}), port.shape or ())], port.dtype)

    def copied_out(self, name: str, cell: Cell) -> NDArray[Any]:
        """A state output as an array."""
        array = self.recyclers[name].empty(cell.shape, cell.dtype)
        array[...] = cell.memory.array[tuple(map(slice, cell.shape))]
        return array


@dataclass(eq=False)
class Appending(Execution):
    """A run that leaves state in place.

    State that is fed as a `Cell` comes back as one. State that is fed as an array is copied in
    once, and out once.
    """

    state: InPlaceState = field(kw_only=True)
    memory: Mapping[str, Allocation] = field(kw_only=True)  # What the graph takes for each input.
    lengths: Mapping[str, int] = field(kw_only=True)  # Of each input that grows, after the step.

    @property
    def can_rehearse(self) -> bool:
        return len(self.layout.unpadded) == len(self.memory)

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        try:
            spare = self.state.spares.pop()
        except IndexError:
            spare = {}
        try:
            return self._step(names, feeds, options, spare)
        finally:
            self.state.spares.append(spare)

    def launch(self, names: list[str], pieces: Sequence[Feeds], options: Any) -> list[Any]:
        (feeds, *others), zeros = pieces, self.resources.source.zeros
        if missing := self.memory.keys() - feeds.keys():  # As in a warm-up.
            made = {
                name: zeros(self.memory[name].shape, self.memory[name].dtype) for name in missing
            }
            feeds = {**feeds, **made}
        return super().launch(names, [feeds, *others], options)

    def _step(
        self, names: list[str], feeds: Feeds, options: Any, spare: dict[str, Memory]
    ) -> list[Any]:
        state, updates, counts = self.state, self.state.kept.updates, self.resources.counts
        wanted = {updates[name].source: name for name in names if name in updates}
        cells = {name: Cell.of(feeds[name]) for name in self.memory}
        fed, begun = dict(feeds), {}

        def take(name: str) -> None:
            """Scan and copy one array in one go, while it is still in the core's cache."""
            if name in state.finite and not cells[name].is_finite:
                return
            fed[name] = self._placed(name, cells[name], np.zeros, spare.get(name))
            spare[name] = cells[name].memory
            if name in wanted:
                begun[name] = self._begun(wanted[name], feeds[name])

        arrays = [name for name, cell in cells.items() if cell is not feeds[name]]
        if sum(feeds[name].nbytes for name in arrays) >= _WORTH_THREADS:
            self.resources.copiers.share(take, arrays)
        else:
            for name in arrays:
                take(name)
        check(state.on_inputs, {**feeds, **cells})
        for name, cell in cells.items():
            if cell is feeds[name]:
                fed[name] = self._placed(name, cell, self.resources.source.zeros, None)
        counts.real_elements += sum(math.prod(x.shape) for x in cells.values())
        counts.padded_elements += sum(math.prod(x.shape) for x in self.memory.values())
        found = self._run_graph(names, fed, options)
        for source, name in wanted.items():
            found[name] = self._updated(updates[name], found, cells[source], begun.get(source))
        return [state.plain_result(name, found) for name in names]

    def _placed(self, name: str, cell: Cell, zeros: Zeros, spare: Memory | None) -> Any:
        """What the graph is fed for a kept input."""
        memory = cell.placed(shape := self.memory[name].shape, zeros, spare)
        if name in self.state.overwritten:
            memory.used = shape  # Its operator writes past the real rows, and never reads there.
            return memory.bindable
        memory.clear_beyond(cell.shape)
        return memory.array

    def _begun(self, name: str, old: NDArray[Any]) -> NDArray[Any]:
        """The array for a state output, still without the new positions."""
        update, shape = self.state.kept.updates[name], [*old.shape]
        if update.axis is not None:
            shape[update.axis] = self.lengths[update.source]
        array = self.state.recyclers[name].empty(tuple(shape), old.dtype)
        array[tuple(map(slice, old.shape))] = old
        return array

    def _run_graph(self, names: list[str], feeds: Feeds, options: Any) -> dict[str, Any]:
        asked = self.state.needed(names)
        asked = asked if asked or self.guards.fetched else [*self.layout.results[0]][:1]
        return dict(zip(asked, super().run(asked, feeds, options), strict=True))

    def _call(self, compiled: Compiled, names: list[str], fed: Any, options: Any) -> list[Any]:
        if not (written := self.state.written):
            return compiled.run(names, fed, options)
        return [*compiled.run_in_place(names, fed, options, written)]

    def _updated(self, update: Update, found: Feeds, old: Cell, begun: NDArray[Any] | None) -> Any:
        """A state output: the array that was `begun` for it, or else a cell."""
        if begun is None:
            return self.state.updated(update, found, old, self.lengths)
        if update.axis is not None:
            new = old.following(update.axis, self.lengths[update.source])
            begun[new] = found[update.new] if update.room is None else old.memory.array[new]
        return begun
