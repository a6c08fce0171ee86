"""Running requests through the merged graphs of one plan, so that none affects another."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._analysis import Static, blank
from dynshape._analysis.merging import Merged
from dynshape._ir.merging.supplies import Seating
from dynshape._plan import Plan
from dynshape._plan.packing import Bucket, Footprint, Packer
from dynshape._runtime import RUN_ERRORS, Slot
from dynshape._serve.buffers import PaddedShapes
from dynshape._serve.graphs import Graphs
from dynshape._serve.merging.requests import Piece, Port, Request, RequestShape, Seat
from dynshape._serve.padded import Padded, mistrusts
from dynshape._serve.routes import Feeds, Route
from dynshape._sizes import Point

_MOST_LONE_SEATINGS = 256

Rows = Sequence[Sequence[Piece]]
_Layout = tuple[Seating, dict[str, NDArray[Any]]]


class Server:
    """`recheck` gives the route for a request whose own padding may not have been finite."""

    def __init__(
        self, plan: Plan, merged: Merged, graphs: Graphs, recheck: Callable[[Feeds], Route]
    ) -> None:
        self._plan, self._merged, self._graphs, self._recheck = plan, merged, graphs, recheck
        self._packer = Packer(plan, merged)
        self._inputs = [Port(*each) for each in merged.inputs.items()]
        self._outputs = {name: Port(name, value) for name, value in merged.outputs.items()}
        fed = {name: value.tensor for name, value in merged.inputs.items()}
        self._static = Static(merged.program, fed, merged.program.outputs, (), ())
        self._slots: dict[Bucket, Slot] = {}
        self._lone = lru_cache(_MOST_LONE_SEATINGS)(lambda bucket, x: self._layout(bucket, [[x]]))

    def shape_of(self, sizes: Mapping[str, int], count: int) -> RequestShape | None:
        """For `count` pieces of these sizes. None if no bucket holds one."""
        if not (footprint := self._packer.footprint(sizes)):
            return None
        point, values = Point(sizes), {**self._merged.inputs, **self._merged.outputs}
        shapes = {name: tuple(map(point, value.frame.shape)) for name, value in values.items()}
        elements = sum(math.prod(shapes[name]) for name in self._merged.inputs)
        return RequestShape(
            footprint, count, shapes, elements, count * self._packer.share(footprint)
        )

    def slot(self, bucket: Bucket) -> Slot:
        if bucket not in self._slots:
            stage = self._merged.stage
            self._slots[bucket] = self._graphs.slot(self._plan, stage, bucket.sizes, self._static)
        return self._slots[bucket]

    def filled(self, sizes: Mapping[str, int]) -> Padded:
        """A run of one bucket in which a request fills each row, for a warm-up."""
        bucket, batch = self._packer.bucket(sizes), self._merged.scheme.batch
        piece = Footprint({**sizes, **({batch: 1} if batch else {})}, bucket.room, bucket)
        _, supplies = self._layout(bucket, [[piece]])
        shapes = replace(PaddedShapes.of(self._static, Point(sizes), {}), sizes=supplies)
        return Padded(shapes, self.slot(bucket), self._graphs, keeps_buffers=False)

    def serve(self, requests: Sequence[Request]) -> None:
        """Give each its results or its own error. All have the same run options."""
        pieces = [Piece(each, number) for each in requests for number in range(each.shape.count)]
        for bucket, rows in self._packer.runs([piece.request.shape.footprint for piece in pieces]):
            self._run(bucket, [[pieces[number] for number in row] for row in rows])
        stage = self._merged.stage
        for request in requests if stage.program.trusting else ():
            if not request.error and mistrusts(request.answer(), request.feeds, stage.screened):
                self._run_unpadded(request)

    def _run_unpadded(self, request: Request) -> None:
        names, feeds = list(request.names), request.feeds
        try:
            results = self._recheck(feeds).run(names, feeds, request.options)
            request.results = dict(zip(names, results, strict=True))
        except Exception as error:
            request.error = error

    def _run(self, bucket: Bucket, rows: Rows) -> None:
        """If a run fails, halve it until the failure is one piece's own."""
        rows = [kept for row in rows if (kept := [p for p in row if not p.request.error])]
        try:
            doubtful = self._run_once(bucket, rows) if rows else []
        except Exception as error:
            if not isinstance(error, RUN_ERRORS) or sum(map(len, rows)) == 1:
                for piece in (piece for row in rows for piece in row):
                    piece.request.error = error
                return
            doubtful = [rows]
        for each in doubtful:
            for half in _halves(each):
                self._run(bucket, half)

    def _run_once(self, bucket: Bucket, rows: Rows) -> list[Rows]:
        """Deliver the results, but for the rows that a NaN may have crossed. Those are returned."""
        slot, graphs, first = self.slot(bucket), self._graphs, rows[0][0].request
        compiled = slot.compiled or graphs.load(slot)
        slot.used = next(graphs.clock)
        footprints = [[piece.request.shape.footprint for piece in row] for row in rows]
        lone = len(rows) == len(rows[0]) == 1
        seating, supplies = (
            self._lone(bucket, *footprints[0]) if lone else self._layout(bucket, footprints)
        )
        seats = self._seats(seating, rows)
        feeds = {port.name: self._fed(port, seating, seats, rows) for port in self._inputs}
        names = list(dict.fromkeys(name for seat in seats for name in seat.piece.request.names))
        alarm = [self._merged.alarm] if self._merged.alarm and len(seats) > len(rows) else []
        results = compiled.run([*names, *alarm], feeds | supplies, first.options)
        slot.runs += 1
        graphs.counts.real_elements += sum(seat.piece.request.shape.elements for seat in seats)
        graphs.counts.padded_elements += sum(array.size for array in feeds.values())
        rang = np.flatnonzero(np.isnan(results.pop())).tolist() if alarm else []
        doubtful = {row for row in rang if row < len(rows) and len(rows[row]) > 1}
        self._deliver(
            dict(zip(names, results, strict=True)), [s for s in seats if s.row not in doubtful]
        )
        return [[rows[row]] for row in sorted(doubtful)]

    def _layout(self, bucket: Bucket, rows: Sequence[Sequence[Footprint]]) -> _Layout:
        """A row that is left over repeats the first, so that it can fail only if that one does."""
        merged, sizes = self._merged, [[piece.sizes for piece in row] for row in rows]
        sizes += sizes[:1] * (bucket.rows - len(rows))
        seating = Seating(merged.scheme, merged.lanes, bucket.sizes, sizes)
        return seating, {name: each.evaluate(seating) for name, each in merged.supplies.items()}

    def _seats(self, seating: Seating, rows: Rows) -> list[Seat]:
        starts = {lane: seating.starts(lane).tolist() for lane in self._merged.lanes}
        return [
            Seat(piece, row, seat, {lane: each[seat] for lane, each in starts.items()})
            for row, pieces in enumerate(rows)
            for seat, piece in enumerate(pieces, row * seating.seats)
        ]

    def _fed(self, port: Port, seating: Seating, seats: Sequence[Seat], rows: Rows) -> NDArray[Any]:
        x = port.value.tensor
        array = np.full([*map(seating.point, x.shape)], blank(x.dtype), x.dtype)
        entries = port.entries(array)
        for seat in seats:
            entries[port.region(seat)] = seat.piece.request.feeds[port.name][port.part(seat.piece)]
        each = len(entries) // seating.rows
        for number, row in enumerate(rows if each > 1 else ()):
            entries[number * each + len(row) : (number + 1) * each] = entries[number * each]
        for number in range(len(rows), seating.rows):
            entries[number * each : (number + 1) * each] = entries[:each]
        return array

    def _deliver(self, arrays: Mapping[str, NDArray[Any]], seats: Sequence[Seat]) -> None:
        views = {name: self._outputs[name].entries(array) for name, array in arrays.items()}
        for seat in seats:
            request = seat.piece.request
            for name in request.names:
                port, view = self._outputs[name], views[name]
                if name not in request.results:
                    request.results[name] = port.empty(request.shape, view.dtype)
                request.results[name][port.part(seat.piece)] = view[port.region(seat)]


def _halves(rows: Rows) -> list[Rows]:
    if len(rows) > 1:
        return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    (row,) = rows
    return [[row[: len(row) // 2]], [row[len(row) // 2 :]]]
