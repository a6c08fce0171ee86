"""One cache for all the streams of a stage. Each stream's state stays in a row of it, its slot."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dynshape._runtime import to_ort_value
from dynshape._serve.cell import Cell, Memory, Shape, Zeros
from dynshape._serve.place import Allocation

Cells = Mapping[str, Cell]
Corner = tuple[slice, ...]


@dataclass(slots=True, eq=False)
class Slot:
    """One row of the shared cache. Cells refer to its `views` through the memory in `lent`.

    A slot is free once no cell does, so a stream that is closed or dropped need not say so. Nothing
    else records who holds it, so an interrupt cannot leave two records that disagree.
    """

    row: int
    views: Mapping[str, Any]
    dirty: Mapping[str, Shape]  # The corner outside which a view is zero, where that is known.
    lent: dict[str, weakref.ref[Memory]] = field(default_factory=dict)
    bucket: Mapping[str, int] = field(default_factory=dict)  # What its last step needed.
    last_used: int = 0

    @property
    def is_free(self) -> bool:
        return not any(map(self.memory, self.lent))

    def memory(self, name: str) -> Memory | None:
        """The memory that this slot has lent for an input, if a cell still uses it."""
        memory = self.lent[name]() if name in self.lent else None
        return memory if memory and memory.array is self.views[name] else None

    def holds(self, cells: Cells) -> bool:
        return all(cells[name].memory.array is view for name, view in self.views.items())

    def vacate(self) -> None:
        """Free the slot. The stream that holds it, if any, keeps a copy of its state."""
        for memory in filter(None, map(self.memory, self.lent)):
            memory.detach()

    def clear(self) -> bool:
        """Vacate it, and set it to zero. Returns whether it held anything."""
        self.vacate()
        dirty, held = self.dirty, False
        for name, view in self.views.items():
            if all(corner := dirty.get(name, view.shape)):
                view[tuple(map(slice, corner))], held = 0, True
        self.dirty = {name: (0,) * len(view.shape) for name, view in self.views.items()}
        return held

    def admit(self, cells: Cells) -> None:
        self.vacate()
        dirty, self.dirty = self.dirty, {}
        for name, view in self.views.items():
            memory = Memory(view, dirty.get(name, view.shape), is_lent=True)
            self.lent[name] = weakref.ref(memory)
            cells[name].move_to(memory)


class SharedCache:
    """The state arrays of all slots. `axes` gives the axis of the rows in each of `allocations`.

    A graph with fewer rows reads some that lie side by side, so all graphs share these arrays.
    """

    def __init__(
        self, allocations: Mapping[str, Allocation], axes: Mapping[str, int], zeros: Zeros
    ) -> None:
        self.allocations = allocations
        self._arrays = {name: zeros(x.shape, x.dtype) for name, x in allocations.items()}
        self._axes, self._clock = axes, itertools.count(1)
        self._fed: dict[tuple[str, range], Any] = {}
        clean = {name: (0,) * len(x.shape) for name, x in allocations.items()}
        count = min(x.shape[axes[name]] for name, x in allocations.items())
        self.slots = [
            Slot(row, {name: self._view(name, row) for name in axes}, clean) for row in range(count)
        ]

    def slot_of(self, cells: Cells) -> Slot | None:
        return next((slot for slot in self.slots if slot.holds(cells)), None)

    def gather(self, streams: Sequence[Cells], width: int) -> tuple[range, list[Slot]]:
        """Bring these streams into `width` rows that lie side by side, moving as few as it can.

        Returns those rows, and each stream's slot.
        """
        found = [self.slot_of(cells) for cells in streams]
        rows = self._best_rows({slot.row for slot in found if slot}, len(streams), width)
        others = [slot for slot in self.slots[rows.start : rows.stop] if slot not in found]
        if not all(slot and slot.row in rows for slot in found):
            others.sort(key=_cost_of_taking)
        slots = []
        for cells, slot in zip(streams, found, strict=True):
            if not slot or slot.row not in rows:
                slot = others.pop(0)
                slot.admit(cells)
            slot.last_used = next(self._clock)
            slots.append(slot)
        return rows, slots

    def fed(self, name: str, rows: range, bindable: bool) -> Any:
        """Some rows of an array, for a graph. If it writes into them, they must be `bindable`."""
        array, axis = self._arrays[name], self._axes[name]
        corner = _rows(axis, rows.start, rows.stop)
        if not isinstance(array, np.ndarray):  # A device has no views, so it copies a part.
            return array if len(rows) == len(self.slots) else array.part(corner)
        if (name, rows) not in self._fed:
            self._fed[name, rows] = to_ort_value(array[corner]) if bindable else array[corner]
        return self._fed[name, rows]

    def _best_rows(self, held: set[int], count: int, width: int) -> range:
        last = len(self.slots) - width
        if len(held) == count and max(held) - min(held) < width:
            return range(start := min(*held, last), start + width)

        def cost(rows: range) -> tuple[int, list[int]]:
            others = sorted(_cost_of_taking(self.slots[row]) for row in rows if row not in held)
            moves = count - len(held.intersection(rows))
            return moves, others[:moves][::-1]

        return min((range(start, start + width) for start in range(last + 1)), key=cost)

    def _view(self, name: str, row: int) -> Any:
        array, axis = self._arrays[name], self._axes[name]
        if isinstance(array, np.ndarray):
            return array[_rows(axis, row, row + 1)]
        return _RowOnDevice(array, axis, row)


class _RowOnDevice:
    """Stands in for a view of an array in a device's memory."""

    def __init__(self, array: Any, axis: int, row: int) -> None:
        self._array, self._axis, self._row = array, axis, row
        self.shape, self.dtype = (*array.shape[:axis], 1, *array.shape[axis + 1 :]), array.dtype

    def __getitem__(self, corner: Corner) -> Any:
        return self._array[self._in_array(corner)]

    def __setitem__(self, corner: Corner, values: Any) -> None:
        self._array[self._in_array(corner)] = values

    def _in_array(self, corner: Corner) -> Corner:
        axis, (start, stop, _) = self._axis, corner[self._axis].indices(1)
        return *corner[:axis], slice(self._row + start, self._row + stop), *corner[axis + 1 :]


def _cost_of_taking(slot: Slot) -> int:
    """A free slot is taken first, and then that of the stream which has been idle longest."""
    return 0 if slot.is_free else slot.last_used


def _rows(axis: int, start: int, stop: int) -> Corner:
    return *[slice(None)] * axis, slice(start, stop)
