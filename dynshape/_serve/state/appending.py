"""One run of a graph that reads its state in place, and returns only what is new."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._compile.passes.state import Update
from dynshape._runtime import Compiled
from dynshape._serve.cell import Cell, Memory, Zeros
from dynshape._serve.padded import Padded, mistrusts
from dynshape._serve.routes import Feeds, Route
from dynshape._serve.state.crew import Crew
from dynshape._serve.state.keeping import Keeping, Rooms

_WORTH_THREADS = 4 << 20  # Bytes.


@dataclass(eq=False)
class Appending(Padded):
    """State that is fed as a `Cell` comes back as one. An array is copied in once, and out once.

    `if_not_finite` takes the place of `recheck`, which would scan the whole of each cache.
    """

    keeping: Keeping = field(kw_only=True)
    crew: Crew = field(kw_only=True)
    rooms: Rooms = field(kw_only=True)
    lengths: Mapping[str, int] = field(kw_only=True)
    if_not_finite: Callable[[Feeds], Route] | None = field(kw_only=True)

    @property
    def can_rehearse(self) -> bool:
        return len(self.shapes.opaque) == len(self.rooms.shapes)

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        keeping = self.keeping
        if not all(feeds[name].all() for name in keeping.masks):
            return keeping.general(feeds).run(names, feeds, options)
        try:
            spare = keeping.spares.pop()
        except IndexError:
            spare = {}
        try:
            outcome = self._step(names, feeds, options, spare)
        finally:
            keeping.spares.append(spare)
        return outcome if isinstance(outcome, list) else outcome.run(names, feeds, options)

    def run_uncut(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        rooms, zeros = self.rooms, self.keeping.zeros
        if missing := rooms.shapes.keys() - feeds.keys():  # As in a warm-up.
            feeds = {**feeds, **{n: zeros(rooms.shapes[n], rooms.dtypes[n]) for n in missing}}
        return super().run_uncut(names, feeds, options)

    def _step(
        self, names: list[str], feeds: Feeds, options: Any, spare: dict[str, Memory]
    ) -> list[Any] | Route:
        """The results, or else the route that the request turns out to need."""
        keeping, updates = self.keeping, self.keeping.kept.updates
        wanted = {updates[name].source: name for name in names if name in updates}
        cells = {name: Cell.of(feeds[name]) for name in self.rooms.shapes}
        fed, begun = dict(feeds), {}
        screened = keeping.screened.intersection(cells) if self.if_not_finite else ()

        def take(name: str) -> None:
            """Memory sets the pace, so an array is scanned and copied while a core holds it."""
            if name in screened and not cells[name].is_finite:
                return
            fed[name] = self._placed(name, cells[name], np.zeros, spare.get(name))
            spare[name] = cells[name].memory
            if name in wanted:
                begun[name] = self._begun(wanted[name], feeds[name])

        arrays = [name for name, cell in cells.items() if cell is not feeds[name]]
        if sum(feeds[name].nbytes for name in arrays) >= _WORTH_THREADS:
            self.crew.share(take, arrays)
        else:
            for name in arrays:
                take(name)
        if self.if_not_finite and not all(cells[name].is_finite for name in screened):
            return self.if_not_finite(feeds)
        for name, cell in cells.items():
            if cell is feeds[name]:
                fed[name] = self._placed(name, cell, keeping.zeros, None)
        self.loader.counts.real_elements += sum(math.prod(x.shape) for x in cells.values())
        self.loader.counts.padded_elements += self.rooms.elements
        found = self._run_graph(names, fed, options)
        if any(found[name].any() for name in keeping.kept.doubts):
            return keeping.general(feeds)
        if self.if_not_finite and mistrusts(found.values(), feeds, keeping.screened - {*cells}):
            return self.if_not_finite(feeds)
        for source, name in wanted.items():
            found[name] = self._updated(updates[name], found, cells[source], begun.get(source))
        return [found[name] for name in names]

    def _placed(self, name: str, cell: Cell, zeros: Zeros, spare: Memory | None) -> Any:
        """What the graph is fed for a kept input."""
        memory = cell.placed(room := self.rooms.shapes[name], zeros, spare)
        if name in self.keeping.overwritten:
            memory.used = room  # Its operator writes past the real rows, and never reads there.
            return memory.bindable
        memory.clear_beyond(cell.shape)
        return memory.array

    def _begun(self, name: str, old: NDArray[Any]) -> NDArray[Any]:
        """The array for a state output, still without the new positions."""
        update, shape = self.keeping.kept.updates[name], [*old.shape]
        if update.axis is not None:
            shape[update.axis] = self.lengths[update.source]
        array = self.keeping.recyclers[name].empty(tuple(shape), old.dtype)
        array[tuple(map(slice, old.shape))] = old
        return array

    def _run_graph(self, names: list[str], feeds: Feeds, options: Any) -> dict[str, Any]:
        """The outputs of the graph that these of the model need."""
        kept, outputs = self.keeping.kept, self.shapes.corners
        needed = [kept.updates[name].new if name in kept.updates else name for name in names]
        asked = [name for name in (*needed, *kept.doubts) if name in outputs] or [*outputs][:1]
        return dict(zip(asked, super().run(asked, feeds, options), strict=True))

    def _submit(
        self, compiled: Compiled, names: list[str], padded: dict[str, Any], options: Any
    ) -> list[Any]:
        if not (written := self.keeping.written):
            return compiled.run(names, padded, options)
        return [*compiled.run_in_place(names, padded, options, written)]

    def _updated(self, update: Update, found: Feeds, old: Cell, begun: NDArray[Any] | None) -> Any:
        """A state output: the array that was `begun` for it, or else a cell."""
        if (axis := update.axis) is None:
            return old if begun is None else begun
        length, is_written = self.lengths[update.source], update.room is not None
        if begun is None:
            return (
                old.resized(axis, length) if is_written else old.appended(found[update.new], axis)
            )
        new = old.following(axis, length)
        begun[new] = old.memory.array[new] if is_written else found[update.new]
        return begun
