"""The route through one static stage, for a request of known sizes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import NDArray

from dynshape._plan import Case, Stage
from dynshape._plan.signature import Sizes
from dynshape._plan.windows import Chain, Independent, Whole
from dynshape._serve.alone import Alone, StageForm
from dynshape._serve.checks import Trial, check_made_up
from dynshape._serve.choose import Chooser
from dynshape._serve.cut import in_parts, in_tiles
from dynshape._serve.execute import Execution
from dynshape._serve.guards import Guards
from dynshape._serve.in_place import InPlaceState
from dynshape._serve.place import in_corner
from dynshape._serve.pool import BucketGraph
from dynshape._serve.resources import Resources
from dynshape._serve.sharing import Sharing
from dynshape._serve.streams import SharingInPlace
from dynshape._serve.work import Route
from dynshape._sizes import Point

SEE_EXPLAIN = "`dynshape explain` lists what the model needs of its sizes."

_PIECES_AT_ONCE = 256  # Enough to fill shared runs well, and few enough to hold their results.
_TILES_AT_ONCE = 16  # If the batch has no last bucket.


class StageRouter:
    def __init__(self, resources: Resources, case: Case, stage: Stage) -> None:
        self._resources, self._case, self._stage = resources, case, stage
        self._guards = Guards(stage.guards)
        self._state = InPlaceState(resources, stage, stage.in_place) if stage.in_place else None
        self.sharing: Sharing | None = None
        if stage.merged and self._state:
            self.sharing = SharingInPlace(resources, case, stage, stage.merged, self._state)
        elif stage.merged:
            self.sharing = Sharing(resources, case, stage, stage.merged)
        self._forms: dict[bool, StageForm] = {}  # By whether it is that of single tokens.
        self._at_once = _PIECES_AT_ONCE if stage.merged else 1

    def route(self, real: Sizes) -> Route:
        return self._shared(real) or self._cut(real) or self._alone(real)

    def with_size_inputs(self, real: Sizes, chosen: Mapping[str, NDArray[Any]]) -> Route:
        """One run of the plain graph, in which some size inputs have these values."""

        def altered(run: Execution) -> Execution:
            size_inputs = {**run.layout.size_inputs, **chosen}
            return replace(run, layout=replace(run.layout, size_inputs=size_inputs))

        return self._alone(real, self._form_for(real)._replace(altered=altered))

    def rehearsal(self, real: Sizes, bucket: Sizes) -> Execution:
        """A run of a bucket's graph, for a warm-up."""
        if self.sharing and (filled := self.sharing.rehearsal(bucket)):
            return filled
        rehearsal = self._place(real, graph := self._form_for(bucket).chooser.expect(bucket))

        def place(sizes: Sizes) -> tuple[Trial, int] | None:
            return (self._place(sizes, graph).trial, 1) if self._stage.fits(sizes, bucket) else None

        most = {name: real[name] for name in bucket}
        rehearsal.check_itself = partial(
            check_made_up, self._resources, self._case, self._stage, graph, place, most
        )
        return rehearsal

    def close(self) -> None:
        """Free the large arrays now. Routers form cycles, so they would wait for the collector."""
        if self.sharing:
            self.sharing.close()
        if self._state:
            self._state.spares.clear()
            self._state.recyclers.clear()

    def _form_for(self, sizes: Sizes) -> StageForm:
        """The form for these sizes. Single tokens are too common to pad, so they have their own."""
        case, stage = self._case, self._stage
        is_token = case.tokens is not None and sizes.get(case.tokens) == 1
        if is_token not in self._forms:
            own = replace(case, adaptive=case.adaptive - {case.tokens}) if is_token else case
            chooser = Chooser(self._resources, own, stage, stage.key)
            self._forms.setdefault(
                is_token, StageForm(case, stage, chooser, stage.fits, self._place)
            )
        return self._forms[is_token]

    def _shared(self, real: Sizes) -> Route | None:
        """A route with each row as a piece of a merged graph.

        None if no merged graph holds a row.
        """
        if not self.sharing:
            return None
        batch, overflow = self.sharing.merged.batch, self._resources.policy.overflow
        if not batch and self._case.broken(real):
            return None  # A graph that packs single rows is made for whole requests of one row.
        row, count = (self._case.sizes_with(real, batch, 1), real[batch]) if batch else (real, 1)
        checked = real if overflow == "error" else row
        check_overflow(self._resources, case := self._case.narrowed(checked), checked)
        if not count or (overflow == "split" and self._excess(case, row)):
            return None
        if not (shared := self.sharing.route(row)) or count == 1:
            return shared
        along = self._stage.along[batch or ""]
        assert isinstance(along, Independent)
        return in_parts(along, [(1, count, shared)], self._at_once)

    def _cut(self, real: Sizes) -> Route | None:
        """Pieces along the first dim that is over its maximum, if one is."""
        check_overflow(self._resources, case := self._case.narrowed(real), real)
        if self._resources.policy.overflow != "split" or not (name := self._excess(case, real)):
            return None
        if isinstance(along := self._stage.along[name], Chain):
            # A tile fills a row, and its results are large. So only one run's worth is held.
            batch = self._stage.merged.batch if self._stage.merged else None
            rows = max(case.listed(batch), default=_TILES_AT_ONCE) if batch else 1
            return in_tiles(case, along, real, name, self.route, rows)
        assert isinstance(along, Independent)
        most, parts = case.maxima[name].size, []
        for size, count in ((most, real[name] // most), (real[name] % most, 1)):
            if size:
                part = case.sizes_with(real, name, size)
                if fault := case.broken(part, is_part=True):
                    raise case.overflow(name, real[name], f", and in a part of it, {fault}")
                parts.append((size, count, self.route(part)))
        return in_parts(along, parts, self._at_once)

    def _excess(self, case: Case, sizes: Sizes) -> str | None:
        return next((name for name in case.excess(sizes) if name in self._stage.along), None)

    def _alone(self, real: Sizes, form: StageForm | None = None) -> Route:
        if (bucket := self._case.bucket(self._stage, real)) is None:
            bucket = {name: real[name] for name in self._stage.dims}
            cause = f"The model cannot run at any bucket that holds {bucket}."
            effect = "Such requests are compiled at their own size."
            self._resources.fallbacks.slower("no bucket", cause, effect, SEE_EXPLAIN)
        return Alone(form or self._form_for(real), real, bucket)

    def _place(self, real: Sizes, graph: BucketGraph) -> Execution:
        stage, point = self._stage, Point(real, graph.job.sizes)
        if self._state:
            return self._state.place(point, graph)
        fills = self._resources.policy.pad_values
        layout = in_corner(stage.inputs, stage.outputs, stage.size_inputs, point, fills)
        # What passes between stages can be far larger than a request, so it is not kept. A small
        # tile is, since the next one follows at once.
        is_first = stage.inputs.keys() <= self._case.signature.inputs.keys()
        keeps = is_first or (self._case.change.shares_statistics and not layout.is_large)
        return Execution(self._resources, graph, layout, self._guards, keeps_buffers=keeps)


def check_overflow(resources: Resources, case: Case, sizes: Sizes) -> None:
    """Raise if a dim is over its maximum, unless the request can be cut along it or may grow."""
    overflow = resources.policy.overflow
    for name in case.excess(sizes):
        if overflow == "grow":
            most = case.maxima[name].size
            message = f"{name} is {sizes[name]}, over its largest bucket, {most}, so it grows."
            resources.fallbacks.note(("grow", name), message)
        elif overflow == "error":
            raise case.overflow(name, sizes[name])
        else:
            for stage in case.statics:
                if isinstance(along := stage.along.get(name), Whole):
                    why = f", and it cannot be split: {along.reason}"
                    raise case.overflow(name, sizes[name], why)
