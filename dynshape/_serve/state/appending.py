"""One run of a graph that reads its state in place, and returns only what is new."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dynshape._analysis import Fact, Static, Tensor
from dynshape._analysis.state import Kept
from dynshape._analysis.ties import summands
from dynshape._runtime import Compiled, Slot
from dynshape._serve.buffers import PaddedShapes
from dynshape._serve.cell import Cell, Memory, Shape, Zeros
from dynshape._serve.padded import Loader, Padded
from dynshape._serve.routes import Feeds, Route
from dynshape._sizes import Point, Size, at_bucket


class Keeping:
    """What all the routes share of a stage that keeps some of its inputs.

    `general` gives the route for a request that the stage's graphs were not made for.
    """

    def __init__(
        self, stage: Static, kept: Kept, zeros: Zeros, general: Callable[[Feeds], Route]
    ) -> None:
        self.kept, self.zeros, self.general, self.screened = kept, zeros, general, stage.screened
        self.spares: list[dict[str, Memory]] = []  # For state that comes as arrays.
        self.written = {u.new: u.source for u in kept.updates.values() if u.room is not None}
        fed = {name: x for name, x in stage.inputs.items() if name not in kept.inputs}
        returned = {n: y for n, y in stage.program.outputs.items() if n not in self.written}
        self._rest = replace(stage, inputs=fed, outputs=returned)
        # A zero in a mask over the whole context tells beforehand that a doubt would come true.
        self.masks = [n for n, x in fed.items() if kept.doubts and _is_mask_of_context(x)]
        self._grown = {
            update.source: y.shape[update.axis]
            for name, update in kept.updates.items()
            if update.room is not None and update.axis is not None
            if isinstance(y := stage.outputs[name], Tensor)
        }
        self.dtypes = {}
        self._by_shape: dict[tuple[Size, ...], list[str]] = {}
        for name in kept.inputs:
            x = stage.program.inputs[name]
            assert isinstance(x, Tensor)
            self.dtypes[name] = x.dtype
            self._by_shape.setdefault(tuple(map(at_bucket, x.shape)), []).append(name)

    def route(
        self, slot: Slot, loader: Loader, point: Point, recheck: Callable[[Feeds], Route] | None
    ) -> "Appending":
        rooms: dict[str, Shape] = {}
        for shape, names in self._by_shape.items():
            rooms |= dict.fromkeys(names, tuple(map(point, shape)))
        shapes = PaddedShapes.of(self._rest, point, {})
        shapes = replace(shapes, opaque=(*shapes.opaque, *rooms))
        lengths = {size: point(size) for size in {*self._grown.values()}}
        grown = {name: lengths[size] for name, size in self._grown.items()}
        return Appending(
            shapes, slot, loader, keeping=self, rooms=rooms, grown=grown, if_not_finite=recheck
        )


@dataclass(eq=False)
class Appending(Padded):
    """State that is fed as a `Cell` comes back as one. An array is copied in once, and out once."""

    keeping: Keeping = field(kw_only=True)
    rooms: Mapping[str, Shape] = field(kw_only=True)  # The shapes of the kept inputs in the graph.
    grown: Mapping[str, int] = field(kw_only=True)  # The new lengths of those that it writes to.
    if_not_finite: Callable[[Feeds], Route] | None = field(kw_only=True)

    @property
    def can_rehearse(self) -> bool:
        return len(self.shapes.opaque) == len(self.rooms)

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        if not all(feeds[name].all() for name in self.keeping.masks):
            return self.keeping.general(feeds).run(names, feeds, options)
        try:
            spare = self.keeping.spares.pop()
        except IndexError:
            spare = {}
        try:
            return self._run(names, feeds, options, spare)
        finally:
            self.keeping.spares.append(spare)

    def run_uncut(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        if missing := self.rooms.keys() - feeds.keys():  # As in a warm-up.
            zeros, dtypes = self.keeping.zeros, self.keeping.dtypes
            feeds = {**feeds, **{name: zeros(self.rooms[name], dtypes[name]) for name in missing}}
        return super().run_uncut(names, feeds, options)

    def _run(
        self, names: list[str], feeds: Feeds, options: Any, spare: dict[str, Memory]
    ) -> list[Any]:
        keeping, updates, given, cells = self.keeping, self.keeping.kept.updates, dict(feeds), {}
        for name, room in self.rooms.items():
            cell = cells[name] = Cell.of(feeds[name])
            if cell is feeds[name]:
                memory = cell.placed(room, keeping.zeros)
            else:
                memory = spare[name] = cell.placed(room, np.zeros, spare.get(name))
            if name in self.grown:
                memory.used = room  # Its operator writes past the real rows, and never reads there.
            else:
                memory.clear_beyond(cell.shape)
            given[name] = memory.array
        asked = [updates[name].new if name in updates else name for name in names]
        asked = [name for name in (*asked, *keeping.kept.doubts) if name in self.shapes.corners]
        asked = asked or [*self.shapes.corners][:1]
        found = dict(zip(asked, super().run(asked, given, options), strict=True))
        self._count(cells)
        if any(found[name].any() for name in keeping.kept.doubts):
            return keeping.general(feeds).run(names, feeds, options)
        if self.if_not_finite and not self._is_finite(found, feeds, cells):
            return self.if_not_finite(feeds).run(names, feeds, options)
        for name in updates.keys() & names:
            update = updates[name]
            cell = cells[update.source]
            if update.axis is not None and update.source in self.grown:
                cell = cell.resized(update.axis, self.grown[update.source])
            elif update.axis is not None:
                cell = cell.appended(found[update.new], update.axis)
            found[name] = cell if isinstance(feeds[update.source], Cell) else cell.copy()
        return [found[name] for name in names]

    def _submit(
        self, compiled: Compiled, names: list[str], padded: dict[str, Any], options: Any
    ) -> list[Any]:
        if not (written := self.keeping.written):
            return compiled.run(names, padded, options)
        return [*compiled.run_in_place(names, padded, options, written)]

    def _count(self, cells: Mapping[str, Cell]) -> None:
        counts = self.loader.counts
        counts.real_elements += sum(math.prod(cell.shape) for cell in cells.values())
        counts.padded_elements += sum(map(math.prod, self.rooms.values()))

    def _is_finite(self, results: Feeds, feeds: Feeds, cells: Mapping[str, Cell]) -> bool:
        return not any(each.size and math.isnan(each.max()) for each in results.values()) and all(
            cells[name].is_finite if name in cells else np.isfinite(feeds[name]).all()
            for name in self.keeping.screened
        )


def _is_mask_of_context(x: Fact) -> bool:
    return isinstance(x, Tensor) and not x.is_float and any(map(summands, x.shape))
