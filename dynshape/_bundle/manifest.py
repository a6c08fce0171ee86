"""What `bundle.json` holds, besides its format and its list of files.

This and the records of `_plan` are format 1. A field may be added if it has a default, but none
may be renamed or removed: tests/released/bundles must keep loading.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dynshape._plan.plan import Interface
from dynshape._runtime import Saved

PLAN = "plan.json"


@dataclass(frozen=True)
class StoredGraph:
    """One bucket of the stage whose key is `stage`."""

    stage: str
    sizes: Mapping[str, int]
    saved: Saved


@dataclass(frozen=True)
class Bucket:
    """For programs in other languages: three ONNX files to run in turn, and what they take."""

    sizes: Mapping[str, int]
    inputs: Mapping[str, Sequence[int]]  # The largest shape of each.
    pad: str
    graph: str
    slice: str


@dataclass(frozen=True)
class Manifest:
    dynshape: str  # The release that built it.
    built_for: Any  # `Loader.identity`: providers, their options, devices and versions.
    # Its graphs are right from the first of these releases of onnxruntime, up to the second.
    releases: tuple[tuple[int, ...] | None, tuple[int, ...] | None]
    padding: Literal["exact", "strict", "plain"]
    pad_values: Mapping[str, Any]
    overflow: Literal["split", "error"]
    merge: bool
    interface: Interface
    graphs: Sequence[StoredGraph]
    cpu_graphs: Mapping[str, str]  # The file behind each of the plan's keys for the CPU.
    buckets: Sequence[Bucket]  # Cheapest first. Empty unless the model is simply padded.
