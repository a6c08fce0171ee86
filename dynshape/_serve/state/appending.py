"""One run of a graph that reads its state in place, and returns only what is new."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dynshape._runtime import Compiled
from dynshape._serve.cell import Cell, Memory
from dynshape._serve.padded import Padded
from dynshape._serve.routes import Feeds, Route
from dynshape._serve.state.keeping import Keeping, Rooms


@dataclass(eq=False)
class Appending(Padded):
    """State that is fed as a `Cell` comes back as one. An array is copied in once, and out once.

    `if_not_finite` takes the place of `recheck`, which would scan the whole of each cache.
    """

    keeping: Keeping = field(kw_only=True)
    rooms: Rooms = field(kw_only=True)
    grown: Mapping[str, int] = field(kw_only=True)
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
            cells, arrays = self._placed(feeds, spare)
            found = self._run_graph(names, {**feeds, **arrays}, options)
            if any(found[name].any() for name in keeping.kept.doubts):
                return keeping.general(feeds).run(names, feeds, options)
            if self.if_not_finite and not self._is_finite(found, feeds, cells):
                return self.if_not_finite(feeds).run(names, feeds, options)
            found |= self._updated(names, found, feeds, cells)
            return [found[name] for name in names]
        finally:
            keeping.spares.append(spare)

    def run_uncut(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        rooms, zeros = self.rooms, self.keeping.zeros
        if missing := rooms.shapes.keys() - feeds.keys():  # As in a warm-up.
            feeds = {**feeds, **{n: zeros(rooms.shapes[n], rooms.dtypes[n]) for n in missing}}
        return super().run_uncut(names, feeds, options)

    def _placed(
        self, feeds: Feeds, spare: dict[str, Memory]
    ) -> tuple[dict[str, Cell], dict[str, Any]]:
        """The kept inputs, and what the graph is fed for them."""
        cells, arrays, elements = {}, {}, 0
        for name, room in self.rooms.shapes.items():
            if isinstance(cell := feeds[name], Cell):
                memory = cell.placed(room, self.keeping.zeros)
            else:
                cell = Cell.of(cell)
                memory = spare[name] = cell.placed(room, np.zeros, spare.get(name))
            if name in self.grown:
                memory.used = room  # Its operator writes past the real rows, and never reads there.
                arrays[name] = memory.bindable
            else:
                memory.clear_beyond(cell.shape)
                arrays[name] = memory.array
            cells[name] = cell
            elements += math.prod(cell.shape)
        self.loader.counts.real_elements += elements
        self.loader.counts.padded_elements += self.rooms.elements
        return cells, arrays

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

    def _is_finite(self, results: Feeds, feeds: Feeds, cells: Mapping[str, Cell]) -> bool:
        return not any(each.size and math.isnan(each.max()) for each in results.values()) and all(
            cells[name].is_finite if name in cells else np.isfinite(feeds[name]).all()
            for name in self.keeping.screened
        )

    def _updated(
        self, names: list[str], results: Feeds, feeds: Feeds, cells: Mapping[str, Cell]
    ) -> dict[str, Any]:
        """The state outputs among these names."""
        updates, state = self.keeping.kept.updates, {}
        for name in updates.keys() & names:
            source, axis = updates[name].source, updates[name].axis
            cell = cells[source]
            if axis is not None and source in self.grown:
                cell = cell.resized(axis, self.grown[source])
            elif axis is not None:
                cell = cell.appended(results[updates[name].new], axis)
            state[name] = cell if isinstance(feeds[source], Cell) else cell.copy()
        return state
