"""Which pieces of which requests share a run, and in what bucket."""

import math
from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from dynshape._plan import Case, Stage
from dynshape._plan.merging import MergedForm
from dynshape._sizes import Point, at_bucket

# Attention costs the square of a row's width, while each run has a fixed overhead. Where the
# settings leave the choice, this width and number of rows balance the two.
_BEST_WIDTH = 128
_BEST_ROWS = 8

# How many rows with room along the fullest size are tried for room along the other sizes too.
_MOST_TRIES = 8
_MOST_REMEMBERED = 4096


@dataclass(frozen=True, eq=False)
class MergedBucket:
    """A bucket of a merged graph. `room` is the length of a row along each packed size."""

    sizes: Mapping[str, int]
    rows: int
    segments: int
    room: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Footprint:
    """What one piece of a request needs: its real sizes, and its length along each packed size."""

    sizes: Mapping[str, int]
    lengths: tuple[int, ...]
    alone: MergedBucket
    fits: dict[MergedBucket, bool] = field(default_factory=dict)


class PackedRun(NamedTuple):
    bucket: MergedBucket
    rows: list[list[int]]  # The numbers of the pieces in each.


@dataclass(slots=True)
class _Row:
    bucket: MergedBucket
    room: list[int]
    pieces: list[int]


class Packer:
    def __init__(self, case: Case, stage: Stage, merged: MergedForm) -> None:
        self._case, self._stage, self._merged = case, stage, merged
        self._dims = stage.dims
        self._buckets: dict[tuple[int, ...], MergedBucket] = {}
        self._holding = lru_cache(_MOST_REMEMBERED)(self._smallest)

    def footprint(self, sizes: Mapping[str, int]) -> Footprint | None:
        """None if no bucket holds a piece of these sizes."""
        point = Point(sizes)
        alone = self._holding(*(sizes[name] for name in self._dims))
        return (
            Footprint(sizes, tuple(map(point, self._merged.packed_sizes)), alone) if alone else None
        )

    def bucket(self, sizes: Mapping[str, int]) -> MergedBucket:
        """The one object for these bucket sizes."""
        if (key := tuple(sizes[name] for name in self._dims)) not in self._buckets:
            point, merged = Point(sizes), self._merged
            room = tuple(point(at_bucket(size)) for size in self._merged.packed_sizes)
            new = MergedBucket(sizes, point(merged.rows), point(merged.segments), room)
            self._buckets.setdefault(key, new)
        return self._buckets[key]

    def share(self, piece: Footprint) -> float:
        """The fraction of a full run that this piece takes."""
        row = self._row_for(piece, dict.fromkeys(self._merged.packed_dims, _BEST_WIDTH))
        parts = (
            length / room for length, room in zip(piece.lengths, row.room, strict=True) if room
        )
        return max([1 / row.segments, *parts]) / self._with_rows(row, math.inf).rows

    def holds(self, bucket: MergedBucket, row: Sequence[Footprint]) -> bool:
        """Whether these pieces fit one row of a bucket together."""
        totals = map(sum, zip(*(piece.lengths for piece in row), strict=True))
        roomy = all(total <= room for total, room in zip(totals, bucket.room, strict=True))
        return roomy and len(row) <= bucket.segments and all(self._fits(x, bucket) for x in row)

    def runs(self, pieces: Sequence[Footprint]) -> Iterator[PackedRun]:
        """Pack pieces into runs by best fit, longest first, in nearly linear time."""
        if len(pieces) == 1:
            yield PackedRun(pieces[0].alone, [[0]])
            return
        waiting: dict[MergedBucket, deque[_Row]] = defaultdict(deque)
        for row in self._rows(pieces):
            waiting[row.bucket].append(row)
        order = deque(sorted(waiting, key=lambda each: -math.prod(each.sizes.values())))
        while order:
            own = waiting[narrow := order.popleft()]
            while own:
                bucket = self._with_rows(narrow, len(own))
                if not self._holds(bucket, own[0], pieces):
                    bucket = narrow
                rows = [own.popleft()]
                # Rows that would stay empty cost nothing, so smaller buckets may fill them.
                for queue in (own, *(waiting[each] for each in order if len(own) < bucket.rows)):
                    while (
                        queue and len(rows) < bucket.rows and self._holds(bucket, queue[0], pieces)
                    ):
                        rows.append(queue.popleft())
                yield PackedRun(bucket, [row.pieces for row in rows])

    def _rows(self, pieces: Sequence[Footprint]) -> list[_Row]:
        if not self._merged.packed_sizes:
            return [_Row(piece.alone, [], [number]) for number, piece in enumerate(pieces)]
        widths = {
            name: min(sum(piece.sizes[name] for piece in pieces), _BEST_WIDTH)
            for name in self._merged.packed_dims
        }
        totals = map(sum, zip(*(piece.lengths for piece in pieces), strict=True))
        fullness = [
            total / max(room, 1) for total, room in zip(totals, pieces[0].alone.room, strict=True)
        ]
        fullest = fullness.index(max(fullness))
        rows: list[_Row] = []
        # For each row that has room along that size: the room and the row's index, in sorted order.
        spare: list[tuple[int, int]] = []
        for number in sorted(range(len(pieces)), key=lambda n: -pieces[n].lengths[fullest]):
            piece = pieces[number]
            first = bisect_left(spare, (piece.lengths[fullest], 0))
            for place, (_, index) in enumerate(spare[first : first + _MOST_TRIES], first):
                if self._has_room(rows[index], piece):
                    del spare[place]
                    break
            else:
                bucket, index = self._row_for(piece, widths), len(rows)
                rows.append(_Row(bucket, list(bucket.room), []))
            row = rows[index]
            row.pieces.append(number)
            row.room = [room - length for room, length in zip(row.room, piece.lengths, strict=True)]
            if len(row.pieces) < row.bucket.segments:
                insort(spare, (row.room[fullest], index))
        return rows

    def _has_room(self, row: _Row, piece: Footprint) -> bool:
        roomy = all(length <= room for length, room in zip(piece.lengths, row.room, strict=True))
        return roomy and self._fits(piece, row.bucket)

    def _holds(self, bucket: MergedBucket, row: _Row, pieces: Sequence[Footprint]) -> bool:
        return bucket is row.bucket or self.holds(bucket, [pieces[n] for n in row.pieces])

    def _fits(self, piece: Footprint, bucket: MergedBucket) -> bool:
        if bucket not in piece.fits:
            merged, sizes = self._merged, (piece.sizes, bucket.sizes)
            piece.fits[bucket] = self._case.serves(self._stage, *sizes) and merged.fits(*sizes)
        return piece.fits[bucket]

    def _row_for(self, piece: Footprint, widths: Mapping[str, int]) -> MergedBucket:
        """The bucket of a row that this piece opens."""
        wished = {n: max(piece.sizes[n], min(width, self._most(n))) for n, width in widths.items()}
        wide = self.listed(*(wished.get(name, piece.sizes[name]) for name in self._dims))
        return wide if wide and self._fits(piece, wide) else piece.alone

    def _with_rows(self, bucket: MergedBucket, count: float) -> MergedBucket:
        """The bucket for the next run, when `count` rows like those of `bucket` are left."""
        if not (batch := self._merged.batch):
            return bucket
        if not self._case.listed(batch):  # Each size would be a compile, so only two are used.
            count = _BEST_ROWS if 2 * count > _BEST_ROWS and not self._merged.packed_dims else 1
        rows = min(count, self._most(batch))
        while rows > bucket.rows:
            sizes = (int(rows) if name == batch else bucket.sizes[name] for name in self._dims)
            if larger := self.listed(*sizes):
                return larger
            rows //= 2
        return bucket

    def _most(self, name: str) -> int:
        return max(self._case.listed(name), default=_BEST_WIDTH)

    def listed(self, *sizes: int) -> MergedBucket | None:
        """The smallest bucket that holds these sizes, or None if `buckets=` leaves it out."""
        bucket = self._holding(*sizes)
        return bucket if bucket and self._case.narrowed(bucket.sizes) is self._case else None

    def _smallest(self, *sizes: int) -> MergedBucket | None:
        real = dict(zip(self._dims, sizes, strict=True))
        found = self._case.bucket(self._stage, real)
        return self.bucket(found) if found is not None and self._merged.fits(real, found) else None
