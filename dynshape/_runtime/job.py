"""What goes into a compile, and what comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

# (output names, feeds, run options or None) -> outputs
Run = Callable[[list[str], dict[str, Any], Any], list[Any]]
# From the size inputs of a static graph to those of its inputs that follow from them.
SizeGraph = Callable[[Mapping[str, Any]], dict[str, Any]]


class Open(Protocol):
    """Makes a session, with these config entries and fields added to the user's options."""

    def __call__(
        self, graph: bytes | Path, entries: Mapping[str, object], **fields: object
    ) -> Any: ...


# The names of the nodes that each provider took.
Placement = Mapping[str, tuple[str, ...]]


class Opened(NamedTuple):
    session: Any
    placement: Placement
    cached: bool = False
    verdict: "Verdict | None" = None


@dataclass(frozen=True, slots=True)
class Job:
    """A static graph to compile.

    `label` names the bucket to people, and `key` identifies the graph among those of its model.
    `build` makes the ModelProto and a description for dumps; a cache hit spares the call.
    The buckets of one stage form a `family`, whose `sizes` the cache can list after a restart.
    """

    label: str
    key: str
    build: Callable[[], tuple[Any, dict[str, Any]]]
    family: str = ""
    sizes: Mapping[str, int] = field(default_factory=dict)


# How much of a graph a run exercises: one request that fills it, one that is padded, or several.
FULL, PADDED, SHARED = range(3)


@dataclass(frozen=True, slots=True)
class Verdict:
    """What the check of a graph on its device found.

    `error` is the largest difference from the CPU's unpadded answer. It is infinite if integers or
    shapes differ, and None if the CPU has no answer. If it is more than rounding, `message` says
    so, and `is_faulty` whether the graph is to blame, and not the provider. A graph is checked
    again by the first run that has a greater `coverage`.
    """

    error: float | None
    message: str = ""
    is_faulty: bool = False
    coverage: int = SHARED


@dataclass(frozen=True, slots=True)
class Saved:
    """A graph that `Backend.save` has put into a folder. Its fields are plain data.

    `graph` is its file and `home` the folder of its providers' own caches, or "". Both are
    relative, with forward slashes. `key` is a hash of the static graph and of its configuration.
    """

    label: str
    key: str
    form: str  # A `Form`.
    graph: str
    home: str = ""
    operators: Sequence[str] = ()
    placement: Mapping[str, Sequence[str]] = field(default_factory=dict)
    verdict: Verdict | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Compiled:
    """A bucket that is ready to run. `buffers` is the caller's, and is dropped with the bucket."""

    run: Run
    cached: bool
    seconds: float
    placement: Placement
    session: Any = None  # onnxruntime's.
    # Takes `run`'s arguments, and {output: the input whose memory it is written to}.
    run_in_place: Any = None
    key: str = ""  # Of its compiled code.
    verdict: Verdict | None = None  # From an earlier start.
    size_graph: SizeGraph | None = None
    buffers: list[Any] = field(default_factory=list)
