"""A request on its way through merged graphs, and where its pieces lie in their arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dynshape._compile.ir.merging.frames import Value
from dynshape._plan.packing import Footprint
from dynshape._serve.routes import Feeds, Route
from dynshape._sizes import Size


@dataclass(frozen=True, eq=False)
class RequestShape:
    """Requests of one shape: `count` pieces, each with these shapes for its inputs and outputs."""

    footprint: Footprint
    count: int
    shapes: Mapping[str, tuple[int, ...]]
    elements: int  # In the inputs of a piece.
    share: float  # Of a full run, for all its pieces.


@dataclass(slots=True, eq=False)
class Request:
    """When it has been served, it has its `results` by name, an `error` or a `detour`."""

    shape: RequestShape
    names: list[str]
    feeds: Feeds
    options: Any
    results: dict[str, Any] = field(default_factory=dict)
    error: Exception | None = None
    detour: Route | None = None  # Where it goes instead, if the merged graphs cannot answer it.

    @property
    def is_open(self) -> bool:
        return not (self.error or self.detour)

    def answer(self) -> list[Any]:
        if self.error:
            raise self.error
        if self.detour:
            return self.detour.run(self.names, self.feeds, self.options)
        return [self.results[name] for name in self.names]


class Piece(NamedTuple):
    request: Request
    number: int  # Along the request's batch dim.

    @property
    def footprint(self) -> Footprint:
        return self.request.shape.footprint


class Seat(NamedTuple):
    """Where a piece lies in a run."""

    piece: Piece
    row: int
    seat: int  # Counted through all rows.
    starts: Mapping[Size, int]  # In each lane.


class Port:
    """An input or an output of a merged graph."""

    def __init__(self, name: str, value: Value) -> None:
        self.name, self.value = name, value
        self._batch = value.frame.rows.axis if value.frame.rows else None
        lanes = {lane.axis: lane.size for lane in value.frame.lanes}
        self._lanes = [lanes.get(axis) for axis in range(value.rank)]

    def entries(self, array: NDArray[Any]) -> NDArray[Any]:
        """A view with a first axis for the rows or seats, and then the axes of one piece."""
        if self._batch is None:
            return array if self.value.lifted else array[None]
        return array[None].swapaxes(0, self._batch + 1)

    def region(self, seat: Seat) -> tuple[Any, ...]:
        """The index of a piece in `entries`."""
        entry = 0 if self.value.is_shared else seat.seat if self.value.is_seated else seat.row
        starts = (0 if lane is None else seat.starts[lane] for lane in self._lanes)
        shape = seat.piece.request.shape.shapes[self.name]
        return entry, *(slice(a, a + n) for a, n in zip(starts, shape, strict=True)), ...

    def part(self, piece: Piece) -> tuple[Any, ...]:
        """The index of a piece in its request's own array."""
        if self._batch is None:
            return (...,)
        return *[slice(None)] * self._batch, slice(piece.number, piece.number + 1)

    def empty(self, shape: RequestShape, dtype: Any) -> NDArray[Any]:
        """An array for the result of a whole request."""
        sizes = shape.shapes[self.name]
        return np.empty(
            [shape.count if i == self._batch else n for i, n in enumerate(sizes)], dtype
        )
