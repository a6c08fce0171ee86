"""Running requests through the merged graphs of one plan, so that none affects another."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._compile.ir.merging.supplies import Seating
from dynshape._compile.passes import blank
from dynshape._compile.passes.merging import Merged
from dynshape._plan import Plan
from dynshape._plan.packing import Bucket, Footprint, Packer
from dynshape._runtime import RUN_ERRORS, Slot
from dynshape._serve.buffers import PaddedShapes
from dynshape._serve.merging.choice import MergedGraphs
from dynshape._serve.merging.requests import Piece, Port, Request, RequestShape, Seat
from dynshape._serve.padded import Padded, mistrusts
from dynshape._serve.resources import Resources
from dynshape._serve.routes import Feeds, Route
from dynshape._sizes import Point

_MOST_LONE_SEATINGS = 32

Rows = Sequence[Sequence[Piece]]
_Layout = tuple[Seating, dict[str, NDArray[Any]]]


class Server:
    """`recheck` gives the route for a request whose own padding may not have been finite.

    `meanwhile` serves requests that are not to wait for a compile.
    """

    def __init__(
        self,
        resources: Resources,
        plan: Plan,
        merged: Merged,
        recheck: Callable[[Feeds], Route],
        meanwhile: Route | None,
    ) -> None:
        self.graphs = MergedGraphs(resources, plan, merged, waits=meanwhile is None)
        self._loader, self._merged = resources.graphs, merged
        self._recheck, self._meanwhile = recheck, meanwhile
        self._packer = Packer(plan, merged)
        self._inputs = [Port(*each) for each in merged.inputs.items()]
        self._outputs = {name: Port(name, value) for name, value in merged.outputs.items()}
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

    def filled(self, sizes: Mapping[str, int]) -> Padded:
        """A run of one bucket in which a request fills each row, for a warm-up."""
        bucket, batch = self._packer.bucket(sizes), self._merged.scheme.batch
        piece = Footprint({**sizes, **({batch: 1} if batch else {})}, bucket.room, bucket)
        _, supplies = self._layout(bucket, [[piece]])
        shapes = replace(PaddedShapes.of(self.graphs.static, Point(sizes), {}), sizes=supplies)
        return Padded(shapes, self.graphs.slot(bucket), self._loader, keeps_buffers=False)

    def serve(self, requests: Sequence[Request]) -> None:
        """Give each its results, its own error or a detour. All have the same run options."""
        pieces = [Piece(each, number) for each in requests for number in range(each.shape.count)]
        for bucket, rows in self._packer.runs([piece.footprint for piece in pieces]):
            self._run_in_any_graph(bucket, [[pieces[number] for number in row] for row in rows])
        (stage,) = self._merged.analysis.statics
        for request in requests if stage.program.trusting else ():
            if request.is_open and mistrusts(request.answer(), request.feeds, stage.screened):
                request.detour = _Recheck(self._recheck)

    def _run_in_any_graph(self, best: Bucket, rows: Rows) -> None:
        def holds(bucket: Bucket) -> bool:
            return all(self._packer.holds(bucket, [x.footprint for x in row]) for row in rows)

        if not (bucket := self.graphs.choose(best, holds)):
            for piece in chain(*rows):
                piece.request.detour = self._meanwhile
            return
        firsts, began = range(0, len(rows), bucket.rows), perf_counter()
        for first in firsts:
            self._run(bucket, rows[first : first + bucket.rows])
        if bucket is not best:
            self.graphs.stood_in(bucket, len(firsts), best, perf_counter() - began)

    def _run(self, bucket: Bucket, rows: Rows) -> None:
        """If a run fails, halve it until the failure is one piece's own."""
        rows = [kept for row in rows if (kept := [x for x in row if x.request.is_open])]
        try:
            doubtful = self._run_once(bucket, rows) if rows else []
        except Exception as error:
            if not isinstance(error, RUN_ERRORS) or sum(map(len, rows)) == 1:
                for piece in chain(*rows):
                    piece.request.error = error
                return
            doubtful = [rows]
        for half in chain(*map(_halves, doubtful)):
            self._run(bucket, half)

    def _run_once(self, bucket: Bucket, rows: Rows) -> list[Rows]:
        """Deliver the results, but for the rows that a NaN may have crossed. Those are returned."""
        compiled, counts, first = self.graphs.load(bucket), self._loader.counts, rows[0][0].request
        footprints = [[piece.footprint for piece in row] for row in rows]
        lone = len(rows) == len(rows[0]) == 1
        seating, supplies = (
            self._lone(bucket, *footprints[0]) if lone else self._layout(bucket, footprints)
        )
        seats = self._seats(seating, rows)
        feeds = {port.name: self._fed(port, seating, seats, rows) for port in self._inputs}
        names = list(dict.fromkeys(name for seat in seats for name in seat.piece.request.names))
        alarm = [self._merged.alarm] if self._merged.alarm and len(seats) > len(rows) else []
        results = compiled.run([*names, *alarm], feeds | supplies, first.options)
        self.graphs.slot(bucket).runs += 1
        counts.real_elements += sum(seat.piece.request.shape.elements for seat in seats)
        counts.padded_elements += sum(array.size for array in feeds.values())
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


@dataclass(frozen=True)
class _Recheck:
    """The route is chosen in the caller's own thread, which then gets any warning or error."""

    route_for: Callable[[Feeds], Route]

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        return self.route_for(feeds).run(names, feeds, options)

    def graphs(self) -> Iterable[Slot]:
        return ()


def _halves(rows: Rows) -> list[Rows]:
    if len(rows) > 1:
        return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    (row,) = rows
    return [[row[: len(row) // 2]], [row[len(row) // 2 :]]]
