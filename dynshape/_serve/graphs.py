"""The static graphs of one session: one for each stage and bucket that has been asked for."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from onnx import ModelProto

from dynshape._analysis import Static
from dynshape._errors import ShapeError
from dynshape._plan import Plan
from dynshape._plan.notices import describe_stage
from dynshape._plan.plan import too_large
from dynshape._plan.specialize import specialize
from dynshape._runtime import Backend, Compiled, Job, Pool, Slot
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
        self._entries: dict[str, _Entry] = {}

    def slot(self, plan: Plan, stage: Static, bucket: Mapping[str, int]) -> Slot:
        """Compiles nothing."""
        analysis = plan.analysis
        number = analysis.stages.index(stage)
        family = f"{plan.graph.proto.name} {analysis.identity} {number}"
        key = f"{family} {list(bucket.values())}"
        if key not in self._entries:
            label = ",".join(f"{name}={size}" for name, size in bucket.items()) or "static"
            label = f"stage{number + 1},{label}" if len(analysis.stages) > 1 else label
            if fault := too_large(stage, bucket):
                raise ShapeError(f"In the bucket {label}, {fault}")

            def build() -> tuple[ModelProto, dict[str, Any]]:
                static = specialize(plan.graph, stage.program, bucket)
                return static, describe_stage(analysis, stage, bucket)

            slot = self.pool.slot(Job(label, key, build, family, bucket))
            self._entries[key] = _Entry(slot, stage, number, bucket)
        return self._entries[key].slot

    def load(self, slot: Slot) -> Compiled:
        return self.pool.load(slot)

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
