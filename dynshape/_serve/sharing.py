"""Running the pieces of several requests in the merged graphs of one stage."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any

from dynshape._plan import Case, Stage
from dynshape._plan.merging import MergedForm
from dynshape._plan.signature import Sizes
from dynshape._runtime import RUN_ERRORS
from dynshape._serve.alone import Alone, StageForm
from dynshape._serve.checks import Trial, check_first, check_made_up
from dynshape._serve.choose import Chooser, Need
from dynshape._serve.execute import Execution
from dynshape._serve.guards import Detour, Guards, check, holds
from dynshape._serve.packing import Footprint, MergedBucket, Packer
from dynshape._serve.place import in_rows
from dynshape._serve.pool import BucketGraph, is_shortage
from dynshape._serve.queue import Queue
from dynshape._serve.resources import Resources
from dynshape._serve.work import REQUEST_ERRORS, Feeds, Piece, Route, Work

Rows = Sequence[Sequence[Piece]]

OUTCOMES: tuple[type[Exception], ...] = (Detour, *REQUEST_ERRORS)


@dataclass(frozen=True, slots=True, eq=False)
class Shared(Route):
    """Pieces of one shape, which can share a run with any others of their stage."""

    queue: Queue
    guards: Guards
    footprint: Footprint
    share: float  # How much of a full run one takes.
    alone: Alone | None  # The quick way for a piece that finds no other, if there is one.

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        queue = self.queue
        if not self.alone or queue.calls or queue.lone_run.locked():
            return Route.run(self, names, feeds, options)
        try:
            with queue.lone_run:
                return self.alone.run(names, feeds, options)
        finally:
            if queue.calls:
                queue.wake_oldest()

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        check(self.guards.before, feeds)
        yield [piece := Piece(self.queue, self, names, feeds, options)]
        if piece.error:
            raise piece.error
        assert piece.results is not None
        return piece.results


class Sharing:
    """Runs pieces together.

    No piece changes another's answer, and an error stays with its piece.
    """

    def __init__(self, resources: Resources, case: Case, stage: Stage, merged: MergedForm) -> None:
        self.merged, self._resources = merged, resources
        self.queue = Queue(self.serve, resources.counts)
        self._guards = Guards(merged.guards)
        self._packer = Packer(case, stage, merged)
        self._chooser = Chooser(resources, case, stage, merged.key)
        self._form = StageForm(case, stage, self._chooser, merged.fits, self._place_one)

    def route(self, sizes: Sizes) -> Shared | None:
        """The route for a piece of one row. None if no merged graph holds it."""
        if self.merged.piece.broken(sizes, is_part=True) or not (
            footprint := self._packer.footprint(sizes)
        ):
            return None
        alone = Alone(self._form, sizes, footprint.alone.sizes)
        return Shared(self.queue, self._guards, footprint, self._packer.share(footprint), alone)

    def rehearsal(self, bucket: Sizes) -> Execution | None:
        """A run in which a piece fills each row. None if the bucket has no merged graph."""
        if not self.merged.fits(bucket, bucket):
            return None
        piece = {**bucket, self.merged.batch: 1} if self.merged.batch else bucket
        rehearsal = self._place_one(piece, graph := self._chooser.expect(bucket))
        crowded, (case, stage, *_) = partial(self._crowded, graph), self._form
        rehearsal.check_itself = partial(
            check_made_up, self._resources, case, stage, graph, crowded, piece
        )
        return rehearsal

    def serve(self, pieces: Sequence[Piece]) -> None:
        """Give each piece its outcome. They all have the same run options."""
        if len(pieces) == 1:
            (piece,) = pieces
            try:
                piece.results = piece.shape.alone.run(piece.names, piece.feeds, piece.options)
            except OUTCOMES as error:
                piece.error = error
            return
        for best, numbers in self._packer.runs([piece.shape.footprint for piece in pieces]):
            rows = [[pieces[number] for number in row] for row in numbers]
            # If their graph fails to load or is too large, each half is tried by itself below.
            with suppress(*REQUEST_ERRORS):
                self._serve_rows(best, rows)
            left = [piece for piece in chain(*rows) if not piece.is_done]
            for half in filter(None, (left[: len(left) // 2], left[len(left) // 2 :])):
                self.serve(half)

    def close(self) -> None:
        """Free the memory that it keeps from run to run."""

    def _serve_rows(self, best: MergedBucket, rows: Rows) -> None:
        chooser, need = self._chooser, self._need(best, rows)
        try:
            choice = chooser.choose(need)
        except Detour:
            for piece in chain(*rows):
                piece.error = Detour()
            return
        began, remaining = perf_counter(), list(rows)
        try:
            for part in choice.parts:
                count = len(rows) if chooser.is_whole(part, need) else part.size
                for _ in range(part.runs):
                    if remaining:
                        self._run(chooser.graph(part.bucket), remaining[:count])
                    del remaining[:count]
        except REQUEST_ERRORS as error:
            chooser.passes_over(need, choice, error)
            raise
        seconds = perf_counter() - began
        if chooser.adapts and chooser.learner.served(need.sizes, seconds, choice.work, choice.runs):
            chooser.review()

    def _need(self, best: MergedBucket, rows: Rows) -> Need:
        merged, footprints = self.merged, [[x.shape.footprint for x in row] for row in rows]

        def fits(sizes: Sizes, count: int | None = None) -> bool:
            bucket = self._packer.bucket(sizes)
            holds_each = partial(self._packer.holds, bucket)
            return (count or len(rows)) <= bucket.rows and all(map(holds_each, footprints))

        def total(name: str) -> int:
            if name == merged.batch:
                return len(rows)
            join = sum if name in merged.packed_dims else max
            return max(join(piece.sizes[name] for piece in row) for row in footprints)

        preferred = self._chooser.sizes(best.sizes)
        if not self._chooser.adapts:
            return Need(preferred, fits)
        totals = {name: total(name) for name in best.sizes}
        return Need(self._chooser.tightest(totals, best.sizes, fits), fits, preferred)

    def _run(self, graph: BucketGraph, rows: Rows) -> None:
        """If a run fails, halve it until the failure is one piece's own."""
        try:
            again = self._run_once(graph, rows)
        except RUN_ERRORS as error:
            if is_shortage(error):
                raise
            if sum(map(len, rows)) == 1:
                rows[0][0].error = self._guards.failure(error)
                return
            again = [rows]
        for half in chain(*map(_halves, again)):
            self._run(graph, half)

    def _run_once(self, graph: BucketGraph, rows: Rows) -> list[Rows]:
        """Run once, and deliver the results.

        Returns the rows that broke a guard and must run again.
        """
        pieces, guards = list(chain(*rows)), self._guards
        execution = self._place([[x.shape.footprint.sizes for x in row] for row in rows], graph)
        sizes = [piece.shape.footprint.sizes for piece in pieces]
        feeds = [piece.feeds for piece in pieces]
        check_first(self._resources, self._form.stage, graph, execution.trial, sizes, feeds)
        of_rows = guards.of_rows if len(pieces) > len(rows) else []
        flags = [*guards.fetched, *(name for guard in of_rows for name in guard.names)]
        names = list(dict.fromkeys(chain(*(piece.names for piece in pieces), flags)))
        arrays = execution.launch(names, feeds, pieces[0].options)
        execution.count()
        outputs, regions = dict(zip(names, arrays, strict=True)), iter(execution.layout.results)
        if len(pieces) > 1 and guards.is_flagged(outputs):
            return [rows]
        again: list[Rows] = []
        for number, row in enumerate(rows):
            own = [next(regions) for _ in row]
            tested = (
                (g, outputs[n].ravel()[number : number + 1]) for g in of_rows for n in g.names
            )
            if len(row) > 1 and not all(holds(guard, flag) for guard, flag in tested):
                again.append([row])
                continue
            for piece, region in zip(row, own, strict=True):
                wanted = (*piece.names, *guards.fetched)
                self._deliver(
                    piece, {name: outputs[name][region.get(name, ...)].copy() for name in wanted}
                )
        return again

    def _deliver(self, piece: Piece, results: Mapping[str, Any]) -> None:
        try:
            check(self._guards.after, results)
        except Detour as detour:
            piece.error = detour
        else:
            piece.results = [results[name] for name in piece.names]

    def _crowded(self, graph: BucketGraph, sizes: Sizes) -> tuple[Trial, int] | None:
        """A trial in which pieces of these sizes have neighbours, and how many pieces it holds."""
        bucket, footprint = self._packer.bucket(graph.job.sizes), self._packer.footprint(sizes)
        for count in (
            (2, 1) if footprint and not self.merged.piece.broken(sizes, is_part=True) else ()
        ):
            if footprint and self._packer.holds(bucket, [footprint] * count):
                rows = [[sizes] * count] * min(bucket.rows, 2)
                return self._place(rows, graph).trial, count * len(rows)
        return None

    def _place_one(self, sizes: Sizes, graph: BucketGraph) -> Execution:
        return self._place([[sizes]], graph)

    def _place(self, rows: Sequence[Sequence[Sizes]], graph: BucketGraph) -> Execution:
        layout = in_rows(self.merged, graph.job.sizes, rows)
        return Execution(self._resources, graph, layout, self._guards)


def _halves(rows: Rows) -> list[Rows]:
    if len(rows) > 1:
        return [rows[: len(rows) // 2], rows[len(rows) // 2 :]]
    (row,) = rows
    return [[row[: len(row) // 2]], [row[len(row) // 2 :]]]
