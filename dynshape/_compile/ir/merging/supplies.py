"""The size inputs of a merged graph. The host works each out for all pieces at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._compile.ir.facts import DType
from dynshape._compile.ir.merging.frames import Place, Scheme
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


class Seating:
    """The real sizes of the piece in each seat of one run.

    An empty seat repeats the first of its row, so that no size in the graph is made up.
    """

    def __init__(
        self,
        scheme: Scheme,
        lanes: Sequence[Size],
        bucket: Mapping[str, int],
        rows: Sequence[Sequence[Mapping[str, int]]],
    ) -> None:
        self.bucket, self.point = bucket, Point(bucket)
        self.rows, self.seats = len(rows), self.point(scheme.seats)
        self._taken = np.array([len(row) for row in rows])[:, None] > np.arange(self.seats)
        firsts = np.arange(self.rows)[:, None] * self.seats
        self.sizes: dict[str, Any] = {_SEAT: (firsts + np.arange(self.seats) * self._taken).ravel()}
        for name in rows[0][0]:
            table = np.repeat([row[0][name] for row in rows], self.seats)
            table[self._taken.ravel()] = [piece[name] for row in rows for piece in row]
            self.sizes[name] = table
        point = Point(self.sizes, bucket)
        for lane in lanes:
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
