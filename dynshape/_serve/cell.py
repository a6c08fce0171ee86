"""One tensor of state, in memory that has the shape of a bucket."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._plan.values import LARGEST_INPUT
from dynshape._runtime import to_ort_value

Shape = tuple[int, ...]

# Makes an array of zeros, on the host or on a device. Only its slices are read and written.
Zeros = Callable[[Shape, np.dtype[Any]], Any]


@dataclass(slots=True, weakref_slot=True, eq=False)
class Memory:
    """`array` is zero outside the corner that is `used`.

    `zeros` is what allocated the array. It is None for an array that came from elsewhere, which is
    never written to. Memory that `is_lent` is a slot of a shared cache, and another thread may
    `detach` it from that slot at any time.
    """

    array: Any
    used: Shape
    zeros: Zeros | None = None
    is_lent: bool = False
    _value: Any = None

    @property
    def bindable(self) -> Any:
        """`array`, wrapped once. Wrapping each cache for each token takes a millisecond."""
        if self._value is None:
            on_host = isinstance(self.array, np.ndarray)
            self._value = to_ort_value(self.array) if on_host else self.array
        return self._value

    def read(self, shape: Shape) -> NDArray[Any]:
        """The leading corner. From a slot it is a copy, taken again if the slot changed hands."""
        corner = tuple(map(slice, shape))
        while self.is_lent:
            values = np.array((array := self.array)[corner], order="C")
            if array is self.array:
                return values
        return np.asarray(self.array[corner])

    def detach(self) -> None:
        """Move from a slot into an array of its own."""
        self.array = self.read(self.used)
        self.is_lent = False

    def write(self, corner: tuple[slice, ...], values: Any, end: Shape) -> None:
        self.use(end)
        self.array[corner] = values

    def use(self, shape: Shape) -> None:
        is_larger = all(map(operator.ge, shape, self.used))  # As for each token, and quicker.
        self.used = shape if is_larger else tuple(map(max, self.used, shape))

    def clear_beyond(self, shape: Shape) -> None:
        for axis, size in enumerate(shape):
            if self.used[axis] > size:
                corner = [*map(slice, self.used)]
                corner[axis] = slice(size, self.used[axis])
                self.array[tuple(corner)] = 0
                self.used = _resized(self.used, axis, size)


class Cell:
    """A state tensor, held in the leading corner of a `Memory`. Other code can read it as an array.

    Its value never changes. A longer or a shorter cell shares its memory, so a step that fails
    has nothing to undo. Of such cells, only the last one that was `placed` may be used further.
    """

    __slots__ = ("_finite", "_spare", "dtype", "memory", "shape")

    def __init__(self, memory: Memory, shape: Shape, finite: bool | None = None) -> None:
        self.memory, self.shape, self.dtype = memory, shape, memory.array.dtype
        self._finite = finite
        self._spare: Memory | None = None  # Where it moves when it is next placed.

    @classmethod
    def of(cls, array: NDArray[Any] | Cell) -> Cell:
        """A cell that refers to an array. The array is not copied yet, and is never written to."""
        return array if isinstance(array, Cell) else cls(Memory(array, array.shape), array.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_finite(self) -> bool:
        """Whether it has no NaN, and no magnitude that counts as infinity.

        After the first scan, only appended rows are scanned.
        """
        if self._finite is None:
            self._finite = is_finite(np.asarray(self))
        return self._finite

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        real = self.memory.read(self.shape)
        return np.array(real, dtype, order="C") if copy else np.asarray(real, dtype)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def copy(self) -> NDArray[Any]:
        return self.__array__(copy=True)

    def placed(self, shape: Shape, zeros: Zeros, spare: Memory | None = None) -> Memory:
        """The cell's memory, in this shape.

        If need be, it first moves to `spare` or a new array.
        """
        if self.memory.zeros is None or self.memory.array.shape != shape:
            spare, self._spare = spare or self._spare, None
            if spare is None or spare.array.shape != shape:
                spare = Memory(zeros(shape, self.dtype), (0,) * len(shape), zeros)
            self.move_to(spare)
        return self.memory

    def move_to(self, memory: Memory) -> None:
        memory.write(tuple(map(slice, self.shape)), np.asarray(self), self.shape)
        self.memory = memory

    def appended(self, rows: NDArray[Any], axis: int, are_finite: bool = False) -> Cell:
        shape = _resized(self.shape, axis, self.shape[axis] + rows.shape[axis])
        finite = self._finite and (are_finite or is_finite(rows))
        if shape[axis] > self.memory.array.shape[axis]:  # The next step takes a larger bucket.
            return Cell(Cell.of(np.concatenate([self, rows], axis)).memory, shape, finite)
        self.memory.write(self.following(axis, shape[axis]), rows, shape)
        return Cell(self.memory, shape, finite)

    def resized(self, axis: int, size: int) -> Cell:
        """Its first positions, or these and further ones that a graph has written in place."""
        shape = _resized(self.shape, axis, size)
        finite: bool | None = self._finite or None  # What is cut off may have been the NaN.
        if finite and size > self.shape[axis]:
            finite = is_finite(self.memory.array[self.following(axis, size)])
        return Cell(self.memory, shape, finite)

    def taken(self, indices: NDArray[Any], axis: int) -> Cell:
        """A copy of these entries along an axis. Once placed, it overwrites this cell's memory."""
        array = np.asarray(self).take(indices, axis)
        cell = Cell(Memory(array, array.shape), array.shape, self._finite or None)
        cell._spare = self.memory if self.memory.zeros else self._spare
        return cell

    def following(self, axis: int, end: int) -> tuple[slice, ...]:
        """The positions that come after its own along an axis."""
        corner = [*map(slice, self.shape)]
        corner[axis] = slice(self.shape[axis], end)
        return tuple(corner)


def as_arrays(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The feeds with each cell copied into an array, for a session that cannot read cells."""
    return {name: x.copy() if isinstance(x, Cell) else x for name, x in feeds.items()}


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def is_finite(array: NDArray[Any]) -> bool:
    """Whether all elements lie within `LARGEST_INPUT`."""
    # One pass settles it for a token's few numbers. For many, BLAS might start threads.
    if array.dtype == np.float32 and array.size < 4096 and np.vdot(array, array) < LARGEST_INPUT:
        return True
    if array.dtype == np.float16 or array.dtype.itemsize == 1 or not array.size:
        return bool(np.isfinite(array).all())
    return float(array.min()) > -LARGEST_INPUT and float(array.max()) < LARGEST_INPUT
