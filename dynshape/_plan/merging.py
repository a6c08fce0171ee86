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

# Besides the dims, a size input's formula may use these. No model can name a dim this way.
_SEGMENT, _POSITION = "\0segment", "\0position"
SEGMENT = dim(_SEGMENT)  # Counted through all rows.
POSITION = Variable("0", Kind.POSITION)


def start(packed: Size) -> Expr:
    """Where a segment starts along the packed axes of this size."""
    return dim(_start_name(packed))


def _start_name(packed: Size) -> str:
    return f"\0start {packed}"


@dataclass(frozen=True, slots=True)
class Place:
    """Where the row number, or the position along a packed axis, lies within a tensor's `axis`.

    A Reshape can join several axes into one, so this is like one digit of the index: it advances
    once in every `inner` positions. `parts` are the real sizes of a packed axis, and are empty for
    the rows. There are several after a Concat, and each segment then has a stretch in each.
    """

    axis: int
    inner: Size = 1
    parts: tuple[Size, ...] = ()

    @property
    def size(self) -> Size:
        return sum(self.parts)

    def at(self, axis: int) -> "Place":
        return replace(self, axis=axis)


class RunSizes:
    """The real sizes of the piece in each segment of one run.

    An unused segment repeats the first of its row, so that no size in the graph is made up.
    """

    def __init__(
        self,
        merged: "MergedForm",
        bucket: Mapping[str, int],
        rows: Sequence[Sequence[Mapping[str, int]]],
    ) -> None:
        self.bucket, self.point = bucket, Point(bucket)
        self.rows, self.segments = len(rows), self.point(merged.segments)
        self._taken = np.array([len(row) for row in rows])[:, None] > np.arange(self.segments)
        firsts = np.arange(self.rows)[:, None] * self.segments
        self.sizes: dict[str, Any] = {
            _SEGMENT: (firsts + np.arange(self.segments) * self._taken).ravel()
        }
        for name in rows[0][0]:
            table = np.repeat([row[0][name] for row in rows], self.segments)
            table[self._taken.ravel()] = [piece[name] for row in rows for piece in row]
            self.sizes[name] = table
        point = Point(self.sizes, bucket)
        for packed in merged.packed_sizes:
            lengths = point.scalar(packed).reshape(self._taken.shape)
            starts = (lengths.cumsum(axis=1) - lengths) * self._taken
            self.sizes[_start_name(packed)] = starts.ravel()
        self._owners: dict[Size, NDArray[Any]] = {}

    def starts(self, packed: Size) -> NDArray[Any]:
        starts: NDArray[Any] = self.sizes[_start_name(packed)]
        return starts

    def owners(self, packed: Size) -> NDArray[Any]:
        """The segment that each position of each row belongs to.

        Padding belongs to the last one.
        """
        if packed not in self._owners:
            starts = self.starts(packed).reshape(self._taken.shape)
            begun = np.zeros((self.rows, self.point(at_bucket(packed)) + 1), np.int64)
            np.add.at(begun, (np.arange(self.rows)[:, None], starts), self._taken)
            first = np.arange(self.rows)[:, None] * self.segments
            self._owners[packed] = first + begun[:, :-1].cumsum(axis=1) - 1
        return self._owners[packed]


@dataclass(frozen=True)
class MergedSizeInput:
    """A size input of a merged graph: `elements` for each segment, or a formula `along` an axis.

    That axis has this `length`. On a `packed_axis`, the formula sees the sizes of each position's
    segment, and positions restart in each segment. If `rows` is given, the rows lie along the same
    axis. Otherwise they lie along an extra first one.
    """

    dtype: DType
    shape: tuple[Size, ...]
    elements: tuple[Scalar, ...] = ()
    along: Scalar | None = None
    length: Size = 1
    rows: Place | None = None
    packed_axis: Place | None = None

    def evaluate(self, run_sizes: RunSizes) -> NDArray[Any]:
        at_bucket = run_sizes.point
        if self.along is None:
            point, count = (
                Point(run_sizes.sizes, run_sizes.bucket),
                run_sizes.rows * run_sizes.segments,
            )
            values = np.stack([np.broadcast_to(point.scalar(e), count) for e in self.elements], 1)
        else:
            segments, positions = self._segments_and_positions(run_sizes)
            sizes: dict[str, Any] = {name: run_sizes.sizes[name][segments] for name in self._dims}
            sizes[_POSITION] = positions
            point = Point(sizes, run_sizes.bucket)
            values = np.broadcast_arrays(point.scalar(self._formula), segments, positions)[0]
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

    def _segments_and_positions(self, run_sizes: RunSizes) -> tuple[NDArray[Any], NDArray[Any]]:
        positions = np.arange(run_sizes.point(self.length))
        count = run_sizes.rows if self.packed_axis else run_sizes.rows * run_sizes.segments
        entries = np.arange(count)[:, None]
        if self.rows:
            entries = positions // run_sizes.point(self.rows.inner) % count
        if not self.packed_axis:
            return entries, positions
        owners, inner = (
            run_sizes.owners(self.packed_axis.size),
            run_sizes.point(self.packed_axis.inner),
        )
        segments = owners[entries, positions // inner % owners.shape[1]]
        return segments, positions - run_sizes.starts(self.packed_axis.size)[segments] * inner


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
    """The merged graphs of a stage, in its buckets.

    A piece has one row of the dim `batch`, if any.
    """

    key: str  # Names its graphs.
    batch: str | None
    packed_dims: tuple[str, ...]
    rows: Size
    segments: Size  # The most that a row holds.
    packed_sizes: Sequence[Size]  # Along each, the segments of a row must fit together.
    inputs: Mapping[str, MergedPort]
    outputs: Mapping[str, MergedPort]
    size_inputs: Mapping[str, MergedSizeInput]
    piece: Dims  # What each piece must satisfy, as if it were alone.
    bucket_conditions: Sequence[Size]  # Of a piece and its bucket.
    guards: Sequence[Guard]

    @cached_property
    def alike_outputs(self) -> dict[MergedPort, list[str]]:
        """The outputs, grouped by their layout.

        The new rows of all a decoder's layers share one.
        """
        alike: dict[MergedPort, list[str]] = {}
        for name, port in self.outputs.items():
            alike.setdefault(port, []).append(name)
        return alike

    def fits(self, piece: Mapping[str, int], bucket: Mapping[str, int]) -> bool:
        return all(map(Point(piece, bucket), self.bucket_conditions))
