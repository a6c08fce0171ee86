"""Turns stages and buckets into things that run."""

import hashlib
import threading
from collections.abc import Hashable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from dynshape._analysis import Analysis, Graph, Host, Signature, Static
from dynshape._errors import ConfigError, ShapeError, warn
from dynshape._plan.notices import describe_stage
from dynshape._plan.plan import too_large
from dynshape._plan.specialize import host_model, specialize
from dynshape._runtime import Backend, Job, Pool, Run, Slot
from dynshape._serve.buffers import ElementCounts, Feeds, PaddedShapes, Recipe
from dynshape._serve.stats import BucketStats
from dynshape._sizes import Point


class Compiler:
    def __init__(
        self, graph: Graph, backend: Backend, max_loaded: int | None, fills: Mapping[str, Any]
    ) -> None:
        self.graph, self.backend = graph, backend
        self.pool = Pool(backend, max_loaded)
        self.elements = ElementCounts()
        self._fills = fills
        self._slots: dict[str, tuple[Slot, Static, int, Mapping[str, int]]] = {}
        self._on_cpu: dict[Host | None, Run] = {}
        self._lock = threading.Lock()
        self._warned: set[Hashable] = set()

    def recipe(
        self, analysis: Analysis, stage: Static, real: Mapping[str, int], bucket: Mapping[str, int]
    ) -> Recipe:
        slot = self.slot(analysis, stage, bucket)
        layout = PaddedShapes.of(stage, Point(real, bucket), self._fills)
        recheck = self._recheck if stage.program.trusting else None
        return Recipe(layout, slot, self.pool.load, self.pool.clock, self.elements, recheck)

    def slot(self, analysis: Analysis, stage: Static, bucket: Mapping[str, int]) -> Slot:
        number = analysis.stages.index(stage)
        key = f"{_rules_version()} {analysis.identity} {number} {list(bucket.values())}"
        if key not in self._slots:
            label = ",".join(f"{name}={size}" for name, size in bucket.items()) or "static"
            label = f"stage{number + 1},{label}" if len(analysis.stages) > 1 else label
            if fault := too_large(stage, bucket):
                raise ShapeError(f"In the bucket {label}, {fault}")

            def build() -> tuple[ModelProto, dict[str, Any]]:
                static = specialize(self.graph, stage.program, bucket)
                return static, describe_stage(analysis, stage, bucket)

            self._slots[key] = self.pool.slot(Job(label, key, build)), stage, number, bucket
        return self._slots[key][0]

    def ready(self, stage: Static) -> Iterator[Mapping[str, int]]:
        """The buckets of a stage that are loaded now."""
        for slot, owner, _, bucket in list(self._slots.values()):
            if owner is stage and slot.compiled:
                yield bucket

    def on_cpu(self, stage: Host | None = None) -> Run:
        """A dynamic session of a host stage, or of the whole model as it is."""
        if stage not in self._on_cpu:
            with self._lock:
                if stage not in self._on_cpu:
                    proto = host_model(self.graph, stage) if stage else self.graph.model.proto
                    self._on_cpu[stage] = self.backend.on_cpu(proto)
        return self._on_cpu[stage]

    def unpadded(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        return self.on_cpu()(names, dict(feeds), options)

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def bucket_stats(self) -> tuple[BucketStats, ...]:
        return tuple(
            stats_of(slot, bucket, number)
            for slot, _, number, bucket in list(self._slots.values())
            if slot.compiles or slot.cache_hits
        )

    def close(self) -> None:
        self.pool.close()
        self._on_cpu.clear()
        self.backend.close()
        self.graph.model.close()

    def _recheck(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        self.warn_once(
            "nan",
            "NaN or infinity in a request may have reached the padding. Such requests are run "
            "again, unpadded and on the CPU, which is slower.",
        )
        return self.unpadded(names, feeds, options)


def stats_of(slot: Slot, bucket: Mapping[str, int], stage: int) -> BucketStats:
    counts = slot.runs, slot.compiles, slot.cache_hits, slot.seconds
    return BucketStats(dict(bucket), stage, *counts, slot.compiled is not None, slot.placement)


def checked_fills(signature: Signature, pad_values: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {name: x.dtype for name, x in signature.inputs.items() if x.dtype is not None}
    for name, value in pad_values.items():
        if name not in tensors:
            raise ConfigError(f"pad_values: no input is {name!r}. The inputs are {[*tensors]}.")
        try:
            stored = np.array(value, tensors[name]).reshape(()).item()
            fits = tensors[name].kind == "f" or stored == value
        except (TypeError, ValueError, OverflowError):
            fits = False
        if not fits or value is None or isinstance(value, str) != (tensors[name].kind == "O"):
            raise ConfigError(f"pad_values[{name!r}]: {value!r} is not one {tensors[name]} value.")
    return dict(pad_values)


@cache
def _rules_version() -> str:
    """A hash of the code that makes static graphs, so that no cache outlives a change to it."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for pattern in (
        "_ir/*.py",
        "_rules/**/*.py",
        "_analysis/*.py",
        "_sizes/*.py",
        "_plan/specialize.py",
    ):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]
