"""The form of a stage that holds several pieces of requests, and where those lie in it.

Pieces are *stacked* as rows. Within a row they are *packed* end to end, each as one *segment*.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dynshape._plan.signature import Dims
from dynshape._plan.values import DType, Guard
from dynshape._sizes import Expr, Kind, Point, Scalar, Size, Variable, at_bucket, dim, substitute

# Besides the dims, a supply's formula may use these. No dim of a model can have such a name.
_SEAT, _POSITION = "\0seat", "\0position"
SEAT = dim(_SEAT)  # Counted through all rows.
POSITION = Variable("0", Kind.POSITION)


def start(lane: Size) -> Expr:
    """Where a segment starts in the lanes of this size."""
    return dim(_start_name(lane))


def _start_name(lane: Size) -> str:
    return f"\0start {lane}"


@dataclass(frozen=True, slots=True)
class Place:
    """A digit of the positions along an axis: the row, or the position in a lane.

    `parts` are the real sizes of a lane, and none for the rows. A lane has several where lanes were
    joined whole, so that each segment has a stretch in each. A step of the digit is `inner` long.
    """

    axis: int
    inner: Size = 1
    parts: tuple[Size, ...] = ()

    @property
    def size(self) -> Size:
        return sum(self.parts)

    def at(self, axis: int) -> "Place":
        return replace(self, axis=axis)


class Seating:
    """The real sizes of the piece in each seat of one run.

    An empty seat repeats the first of its row, so that no size in the graph is made up.
    """

    def __init__(
        self,
        merged: "MergedForm",
        bucket: Mapping[str, int],
        rows: Sequence[Sequence[Mapping[str, int]]],
    ) -> None:
        self.bucket, self.point = bucket, Point(bucket)
        self.rows, self.seats = len(rows), self.point(merged.segments)
        self._taken = np.array([len(row) for row in rows])[:, None] > np.arange(self.seats)
        firsts = np.arange(self.rows)[:, None] * self.seats
        self.sizes: dict[str, Any] = {_SEAT: (firsts + np.arange(self.seats) * self._taken).ravel()}
        for name in rows[0][0]:
            table = np.repeat([row[0][name] for row in rows], self.seats)
            table[self._taken.ravel()] = [piece[name] for row in rows for piece in row]
            self.sizes[name] = table
        point = Point(self.sizes, bucket)
        for lane in merged.packed_sizes:
            lengths = point.scalar(lane).reshape(self._taken.shape)
            starts = (lengths.cumsum(axis=1) - lengths) * self._taken
            self.sizes[_start_name(lane)] = starts.ravel()
        self._owners: dict[Size, NDArray[Any]] = {}

    def starts(self, lane: Size) -> NDArray[Any]:
        starts: NDArray[Any] = self.sizes[_start_name(lane)]
        return starts

    def owners(self, lane: Size) -> NDArray[Any]:
        """The seat of each position of each row. What is left over pads the last segment."""
        if lane not in self._owners:
            starts = self.starts(lane).reshape(self._taken.shape)
            begun = np.zeros((self.rows, self.point(at_bucket(lane)) + 1), np.int64)
            np.add.at(begun, (np.arange(self.rows)[:, None], starts), self._taken)
            first = np.arange(self.rows)[:, None] * self.seats
            self._owners[lane] = first + begun[:, :-1].cumsum(axis=1) - 1
        return self._owners[lane]


@dataclass(frozen=True)
class Supply:
    """Its `elements` for each seat, or one formula `along` its one long axis, of this `length`.

    Along a `lane`, the formula sees the sizes of each position's segment, and positions restart.
    The entries lie along that axis too if `rows` says where, and otherwise along a first one.
    """

    dtype: DType
    shape: tuple[Size, ...]
    elements: tuple[Scalar, ...] = ()
    along: Scalar | None = None
    length: Size = 1
    rows: Place | None = None
    lane: Place | None = None

    def evaluate(self, seating: Seating) -> NDArray[Any]:
        at_bucket = seating.point
        if self.along is None:
            point, count = Point(seating.sizes, seating.bucket), seating.rows * seating.seats
            values = np.stack([np.broadcast_to(point.scalar(e), count) for e in self.elements], 1)
        else:
            seats, positions = self._seats_and_positions(seating)
            sizes: dict[str, Any] = {name: seating.sizes[name][seats] for name in self._dims}
            sizes[_POSITION] = positions
            point = Point(sizes, seating.bucket)
            values = np.broadcast_arrays(point.scalar(self._formula), seats, positions)[0]
        with np.errstate(over="ignore"):
            return values.astype(self.dtype, order="C").reshape([*map(at_bucket, self.shape)])

    @cached_property
    def _formula(self) -> Any:
        assert self.along is not None
        return substitute(self.along, {POSITION: dim(_POSITION)})

    @cached_property
    def _dims(self) -> list[str]:
        used = self.along.variables if isinstance(self.along, Expr) else ()
        return [variable.name for variable in used if variable.kind is Kind.REAL]

    def _seats_and_positions(self, seating: Seating) -> tuple[NDArray[Any], NDArray[Any]]:
        positions = np.arange(seating.point(self.length))
        count = seating.rows if self.lane else seating.rows * seating.seats
        entries = np.arange(count)[:, None]
        if self.rows:
            entries = positions // seating.point(self.rows.inner) % count
        if not self.lane:
            return entries, positions
        owners, inner = seating.owners(self.lane.size), seating.point(self.lane.inner)
        seats = owners[entries, positions // inner % owners.shape[1]]
        return seats, positions - seating.starts(self.lane.size)[seats] * inner


@dataclass(frozen=True)
class MergedPort:
    """An input or an output of a merged graph.

    It has one entry `per` run, row or segment. The entries lie along `batch_axis` if there is one,
    and otherwise along an extra first axis. `packed` has, for each axis of one piece, the size
    that is packed along it, or None.
    """

    dtype: DType
    allocated: tuple[Size, ...]  # The shape of the whole tensor.
    shape: tuple[Size, ...]  # The real shape of one piece.
    per: Literal["run", "row", "segment"]
    batch_axis: int | None
    packed: tuple[Size | None, ...]


@dataclass(frozen=True, eq=False)
class MergedForm:
    """It takes the buckets of its stage. A piece has one row of the dim `batch`, if any."""

    key: str  # Names its graphs.
    batch: str | None
    packed_dims: tuple[str, ...]
    rows: Size
    segments: Size  # The most that a row holds.
    packed_sizes: Sequence[Size]  # Along each, the segments of a row must fit together.
    inputs: Mapping[str, MergedPort]
    outputs: Mapping[str, MergedPort]
    size_inputs: Mapping[str, Supply]
    piece: Dims  # What each piece must satisfy, as if it were alone.
    bucket_conditions: Sequence[Size]  # Of a piece and its bucket.
    guards: Sequence[Guard]

    @cached_property
    def alike_outputs(self) -> dict[MergedPort, list[str]]:
        """The outputs that lie alike, as the new rows of all the layers of a decoder do."""
        alike: dict[MergedPort, list[str]] = {}
        for name, port in self.outputs.items():
            alike.setdefault(port, []).append(name)
        return alike

    def fits(self, piece: Mapping[str, int], bucket: Mapping[str, int]) -> bool:
        return all(map(Point(piece, bucket), self.bucket_conditions))
