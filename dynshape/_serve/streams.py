"""Shared runs of a stage that leaves its state in place. Each piece is one row, in its own slot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from dynshape._plan import Case, Stage
from dynshape._plan.merging import MergedForm
from dynshape._plan.signature import Sizes
from dynshape._runtime import RUN_ERRORS, fork, quietly
from dynshape._serve.cell import Cell, is_finite
from dynshape._serve.checks import Trial, check_first
from dynshape._serve.choose import Need
from dynshape._serve.execute import Execution
from dynshape._serve.guards import Detour, check
from dynshape._serve.in_place import InPlaceState
from dynshape._serve.place import in_rows
from dynshape._serve.pool import BucketGraph, is_shortage
from dynshape._serve.queue import Queue
from dynshape._serve.resources import Resources
from dynshape._serve.sharing import OUTCOMES, Shared, Sharing
from dynshape._serve.slots import Cells, SharedCache, Slot
from dynshape._serve.work import Feeds, Piece
from dynshape._sizes import Point, all_dims

_SLOTS = 8  # If the settings give the batch no size.
_ROOMY = (64, 256, 1024)  # The buckets of a dim that has no setting. From there on, they double.


class SharingInPlace(Sharing):
    """A *step* has the fewest new tokens that a graph takes, and shares a run with other steps.

    A piece with more is a prompt, which runs between the steps in a graph of one row. State that
    comes as arrays borrows a slot for one run. Only one run uses the cache at a time.
    """

    def __init__(
        self,
        resources: Resources,
        case: Case,
        stage: Stage,
        merged: MergedForm,
        state: InPlaceState,
    ) -> None:
        # All graphs must agree on the shape of the cache, so none is fitted to recent traffic.
        super().__init__(resources, replace(case, adaptive=frozenset()), stage, merged)
        assert merged.batch
        self.queue = Queue(self.serve, resources.counts, for_streams=True)
        self._case, self._stage, self._state, self._batch = case, stage, state, merged.batch
        self._axes = {name: merged.inputs[name].batch_axis or 0 for name in state.kept.inputs}
        self._copied = replace(
            merged,
            inputs={name: x for name, x in merged.inputs.items() if name not in self._axes},
            outputs={name: y for name, y in merged.outputs.items() if name not in state.written},
        )
        shapes = {name: stage.inputs[name].shape or () for name in self._axes}
        self._cache_dims = all_dims(chain(*shapes.values())) - {self._batch}
        tokens = all_dims(state.new_lengths) - self._cache_dims
        self._step_sizes = {name: min(case.listed(name), default=1) for name in tokens}
        # For each input that an operator writes into: the axis, and the dim of its length.
        self._written = {
            update.source: (update.axis, min(all_dims([shapes[update.source][update.axis]])))
            for update in state.kept.updates.values()
            if update.axis is not None and update.room is not None
        }
        scanned = {name for guard in state.on_inputs for name in guard.names}
        self._new_rows = [x.new for x in state.kept.updates.values() if x.source in scanned]
        self._most_rows = max(case.listed(self._batch), default=_SLOTS)
        self._cache: SharedCache | None = None
        self._lock = fork.lock()

    def route(self, sizes: Sizes) -> Shared | None:
        if not (footprint := self._packer.footprint(sizes)):
            return None
        share = 1 / self._most_rows if self._is_step(sizes) else 1
        return Shared(self.queue, self._guards, footprint, share, None)

    def rehearsal(self, bucket: Sizes) -> Execution | None:
        return super().rehearsal(bucket if self._is_step(bucket) else self._for_prompt(bucket))

    def serve(self, pieces: Sequence[Piece]) -> None:
        with self._lock:
            pieces = [piece for piece in pieces if not piece.is_done]
            steps = [x for x in pieces if self._is_step(x.shape.footprint.sizes)]
            if len(steps) > self._most_rows:  # Those with a slot go first, before they lose it.
                steps.sort(key=lambda piece: not self._has_slot(piece))
            for first in range(0, len(steps), self._most_rows):
                self._serve_together(steps[first : first + self._most_rows])
            for piece in pieces:
                if not piece.is_done:
                    self._serve_together([piece])

    def close(self) -> None:
        self._cache = None

    def _serve_together(self, pieces: Sequence[Piece]) -> None:
        """If a run fails, halve it until the failure is one piece's own."""
        try:
            if bucket := self._bucket(pieces):
                graph, shapes = self._loaded(bucket), [piece.shape for piece in pieces]
                sizes, feeds = [x.footprint.sizes for x in shapes], [x.feeds for x in pieces]
                trial = partial(self._trial, graph, shapes)
                check_first(self._resources, self._stage, graph, trial, sizes, feeds)
                self._count(*self._run_in_slots(pieces, graph, self._cache_for(bucket)))
        except OUTCOMES as error:
            if len(pieces) == 1:
                is_of_run = isinstance(error, RUN_ERRORS) and not is_shortage(error)
                pieces[0].error = self._guards.failure(error) if is_of_run else error
        left = [piece for piece in pieces if not piece.is_done]
        for half in filter(None, (left[: len(left) // 2], left[len(left) // 2 :])):
            self._serve_together(half)

    def _trial(
        self, graph: BucketGraph, shapes: Sequence[Shared], names: list[str], feeds: Sequence[Feeds]
    ) -> list[list[Any]]:
        """A run for the graph's check. It has a cache of its own, so no stream loses its slot."""
        options, zeros = quietly(), self._resources.source.zeros
        pieces = [
            Piece(self.queue, x, names, own, options) for x, own in zip(shapes, feeds, strict=True)
        ]
        for own in feeds:
            check(self._guards.before, own)
        cache = SharedCache(self._state.memory(graph.job.sizes), self._axes, zeros)
        self._run_in_slots(pieces, graph, cache)
        if error := next((piece.error for piece in pieces if piece.error), None):
            raise error
        return [piece.results or [] for piece in pieces]

    def _crowded(self, graph: BucketGraph, sizes: Sizes) -> tuple[Trial, int] | None:
        shape, bucket = self.route(sizes), self._packer.bucket(graph.job.sizes)
        if not shape or not self._packer.holds(bucket, [shape.footprint]):
            return None
        count = min(bucket.rows, 2)
        return partial(self._trial, graph, [shape] * count), count

    def _is_step(self, sizes: Sizes) -> bool:
        return all(sizes[name] <= most for name, most in self._step_sizes.items())

    def _has_slot(self, piece: Piece) -> bool:
        cells = {name: Cell.of(piece.feeds[name]) for name in self._axes}
        return bool(self._cache and self._cache.slot_of(cells))

    def _bucket(self, pieces: Sequence[Piece]) -> Sizes | None:
        """A bucket that holds the pieces and, if it can, the idle streams, so none must move."""
        footprints = [piece.shape.footprint for piece in pieces]
        own = [each.sizes for each in footprints]
        roomy, is_step = (
            [self._roomy(x.sizes) for x in footprints],
            self._is_step(footprints[0].sizes),
        )
        idle = [x.bucket for x in self._cache.slots if not x.is_free] if self._cache else []
        is_open = self._batch in self._case.adaptive and len(pieces) > 1
        rows = {self._batch: self._most_rows if is_open else len(pieces)}
        for wanted in ([*own, *roomy, *idle], [*own, *idle], own):
            least = {n: max(each.get(n, 0) for each in wanted) for n in self._stage.dims} | rows
            bucket = self._packer.listed(*least.values())
            if bucket and all(self._packer.holds(bucket, [each]) for each in footprints):
                break
        else:
            if len(pieces) > 1:
                return None
            bucket = footprints[0].alone
        return bucket.sizes if is_step else self._for_prompt(bucket.sizes)

    def _roomy(self, sizes: Sizes) -> Sizes:
        """A generous size along each adaptive dim, so that few graphs are compiled.

        It is the dim's maximum if it has one, since warm-up compiles that bucket.
        """
        tight = {self._batch, *(self._step_sizes if self._is_step(sizes) else ())}
        roomy = {}
        for name in self._case.adaptive.intersection(self._stage.dims) - tight:
            doubled = 1 << (sizes[name] - 1).bit_length()
            rung = next((each for each in _ROOMY if each >= sizes[name]), doubled)
            last = max(self._case.listed(name), default=rung)  # It may be the model's own limit.
            roomy[name] = last if name in self._case.maxima else min(rung, last)
        return roomy

    def _for_prompt(self, bucket: Sizes) -> Sizes:
        """The same bucket with one row, unless `buckets=` spells out its batch."""
        single = {**bucket, self._batch: 1}
        is_spelt_out = any(self._batch in each for each in self._stage.combinations)
        return single if self.merged.fits(single, single) and not is_spelt_out else bucket

    def _loaded(self, bucket: Sizes) -> BucketGraph:
        sizes = self._chooser.sizes(bucket)
        self._chooser.choose(Need(sizes, lambda other, _: other == bucket))
        return self._chooser.graph(sizes)

    def _cache_for(self, bucket: Sizes) -> SharedCache:
        """The shared cache for a bucket.

        A bucket with another context length replaces the cache, and each stream moves into the new
        one at its next step.
        """
        most = max(self._most_rows, bucket[self._batch])
        allocations = self._state.memory({**bucket, self._batch: most})
        if not self._cache or self._cache.allocations != allocations:
            for slot in self._cache.slots if self._cache else ():
                slot.vacate()
            self._cache = None  # The old arrays are freed before the new ones are made.
            self._cache = SharedCache(allocations, self._axes, self._resources.source.zeros)
        return self._cache

    def _run_in_slots(
        self, pieces: Sequence[Piece], graph: BucketGraph, cache: SharedCache
    ) -> tuple[Execution, list[dict[str, Cell]]]:
        """Give each piece its outcome. Returns the run, and the state that each piece brought."""
        state, bucket = self._state, graph.job.sizes
        cells = [{name: Cell.of(piece.feeds[name]) for name in self._axes} for piece in pieces]
        rows, slots = cache.gather(cells, bucket[self._batch])
        placed = sorted(zip(slots, pieces, cells, strict=True), key=lambda each: each[0].row)
        sizes = {slot.row: piece.shape.footprint.sizes for slot, piece, _ in placed}
        for slot, piece, own in placed:
            self._prepare(slot, piece, own)
        idle = {
            row - rows.start: self._idle_sizes(cache.slots[row], sizes[min(sizes)], bucket)
            for row in (rows if self._written else ())
            if row not in sizes
        }
        execution = self._place([[sizes[n]] if n in sizes else [] for n in rows], graph, idle)
        feeds = [piece.feeds for _, piece, _ in placed]
        feeds[0] = {**feeds[0], **{n: cache.fed(n, rows, n in self._written) for n in self._axes}}
        needed = [[*state.needed(x.names), *self._guards.fetched] for _, x, _ in placed]
        names = list(dict.fromkeys(chain(*needed))) or [*self._copied.outputs][:1]
        outputs = dict(zip(names, execution.launch(names, feeds, pieces[0].options), strict=True))
        if self._guards.is_flagged(outputs):
            # The NaN flag is for the whole run, so what lies in an idle row may have set it.
            if sum(cache.slots[row].clear() for row in rows if row not in sizes):
                return self._run_in_slots(pieces, graph, cache)
            if len(pieces) > 1:
                return execution, cells  # No piece is done, so they run again in halves.
        # One scan of an output costs less than one for each row, and it is almost always finite.
        finite = {n for n in self._new_rows if n in outputs and is_finite(outputs[n])}
        for each, wanted, regions in zip(placed, needed, execution.layout.results, strict=True):
            found = {name: outputs[name][regions.get(name, ...)] for name in wanted}
            self._finish(*each, found, finite)
        return execution, cells

    def _prepare(self, slot: Slot, piece: Piece, cells: Cells) -> None:
        """Clear what lies past the state: a truncated end, a failed step, or an earlier stream."""
        footprint = piece.shape.footprint
        needed = {**footprint.alone.sizes, **self._roomy(footprint.sizes)}
        slot.dirty, slot.bucket = {}, {name: needed[name] for name in self._cache_dims}
        for name, cell in cells.items():
            if name in self._written:  # Its operator never reads past the real positions.
                cell.memory.used = cell.shape
            elif cell.memory.used != cell.shape:
                cell.memory.clear_beyond(cell.shape)

    def _idle_sizes(self, slot: Slot, like: Sizes, bucket: Sizes) -> Sizes:
        """The sizes to give a row that takes no part in a run.

        An operator that writes in place does so in every row, idle ones too. So an idle row is
        given the true length of its state, and the write falls after it. If that is past the
        bucket, the state is moved out of its slot.
        """
        ends = {dim: 0 for _, dim in self._written.values()}
        for name, (axis, dim) in self._written.items():
            if memory := slot.memory(name):
                ends[dim] = max(ends[dim], memory.used[axis])
        if any(end > bucket[dim] for dim, end in ends.items()):
            slot.vacate()
            ends = dict.fromkeys(ends, 0)
        return {**like, **ends}

    def _finish(
        self, slot: Slot, piece: Piece, cells: Cells, found: dict[str, Any], finite: set[str]
    ) -> None:
        """Give a piece its results.

        `found` holds views of its outputs, of which some are `finite`.
        """
        state, updates = self._state, self._state.kept.updates
        try:
            check(self._guards.after, {n: y for n, y in found.items() if n not in finite})
        except Detour as detour:
            piece.error = detour
            return
        lengths, results = state.lengths(Point(piece.shape.footprint.sizes)), []
        for name in piece.names:
            if not (update := updates.get(name)):
                results.append(state.plain_result(name, found).copy())
                continue
            cell = state.updated(update, found, cells[update.source], lengths, update.new in finite)
            if update.source in self._written:
                cell.memory.used = cell.shape
            is_stream = isinstance(piece.feeds[update.source], Cell)
            results.append(cell if is_stream else state.copied_out(name, cell))
        slot.dirty = {name: cell.memory.used for name, cell in cells.items()}
        piece.results = results

    def _count(self, execution: Execution, streams: Sequence[Cells]) -> None:
        counts, memory = self._resources.counts, self._state.memory(execution.graph.job.sizes)
        execution.count()
        counts.real_elements += sum(math.prod(x.shape) for own in streams for x in own.values())
        counts.padded_elements += sum(math.prod(x.shape) for x in memory.values())

    def _place(
        self,
        rows: Sequence[Sequence[Sizes]],
        graph: BucketGraph,
        idle: Mapping[int, Sizes] | None = None,
    ) -> Execution:
        return self._state.execution(in_rows(self._copied, graph.job.sizes, rows, idle), graph, {})
