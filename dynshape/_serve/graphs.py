"""The static graphs of one session: one for each stage and bucket that has been asked for."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from onnx import ModelProto

from dynshape._compile.passes import Static
from dynshape._errors import ShapeError
from dynshape._plan import Plan
from dynshape._plan.notices import describe_stage
from dynshape._plan.plan import too_large
from dynshape._plan.specialize import specialize
from dynshape._runtime import Compiled, Job, Pool, Slot
from dynshape._runtime.compiling import Backend
from dynshape._serve.stats import BucketStats, Counts


class _Entry(NamedTuple):
    slot: Slot
    stage: Static
    number: int
    bucket: Mapping[str, int]


class Graphs:
    def __init__(self, backend: Backend, max_loaded: int | None) -> None:
        self.pool = Pool(backend, max_loaded)
        self.clock: Iterator[int] = self.pool.clock
        self.counts = Counts()
        self.max_loaded = max_loaded
        self.keeps_on_disk = backend.cache_dir is not None
        self.version = 0  # It changes whenever a graph may have been loaded or dropped.
        self._versions = itertools.count(1)
        self._backend = backend
        self._entries: dict[str, _Entry] = {}

    def slot(
        self, plan: Plan, stage: Static, bucket: Mapping[str, int], merged: Static | None = None
    ) -> Slot:
        """Compiles nothing. `merged` is the form of the stage that holds several requests."""
        analysis = plan.analysis
        number = analysis.stages.index(stage)
        family = _family(plan, stage) + " merged" * bool(merged)
        key = f"{family} {list(bucket.values())}"
        if key not in self._entries:
            label = ",".join(f"{name}={size}" for name, size in bucket.items()) or "static"
            label = f"stage{number + 1},{label}" if len(analysis.stages) > 1 else label
            if fault := too_large(stage, bucket):
                raise ShapeError(f"In the bucket {label}, {fault}")

            def build() -> tuple[ModelProto, dict[str, Any]]:
                static = specialize(plan.graph, (merged or stage).program, bucket)
                return static, describe_stage(analysis, stage, bucket)

            slot = self.pool.slot(Job(label, key, build, family, bucket))
            self._entries[key] = _Entry(slot, merged or stage, number, bucket)
        return self._entries[key].slot

    def load(self, slot: Slot) -> Compiled:
        try:
            return self.pool.load(slot)
        finally:
            self.version = next(self._versions)

    def drop(self, slot: Slot) -> None:
        self.pool.drop(slot)
        self.version = next(self._versions)

    def stored(self, plan: Plan, stage: Static) -> list[tuple[Mapping[str, int], float]]:
        """The buckets of a stage that are in cache_dir, each with the seconds of its compile."""
        return self._backend.stored(_family(plan, stage))

    def loaded(self, stage: Static) -> list[Mapping[str, int]]:
        """The buckets of a stage that are loaded now."""
        entries = list(self._entries.values())
        return [each.bucket for each in entries if each.stage is stage and each.slot.compiled]

    def stats(self) -> tuple[BucketStats, ...]:
        return tuple(
            BucketStats._of(slot, bucket, number)
            for slot, _, number, bucket in list(self._entries.values())
            if slot.compiles or slot.cache_hits
        )


def _family(plan: Plan, stage: Static) -> str:
    """Tells a stage from those of the model's other plans and branches."""
    return f"{plan.graph.proto.name} {plan.analysis.identity} {plan.analysis.stages.index(stage)}"
