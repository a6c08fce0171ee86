"""One part of a model. Most models are one static stage."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dynshape._plan.merging import MergedForm
from dynshape._plan.statistics import Statistic
from dynshape._plan.values import Guard, Port, Requirement, SizeTensor
from dynshape._plan.windows import Along, Independent
from dynshape._sizes import Point, Size, at_bucket

MOST_REQUEST_BYTES = 16 << 30


@dataclass(frozen=True, slots=True)
class Update:
    """How an output follows from the input `source`. With no `axis`, it is that input.

    Otherwise it has further positions along that axis. The graph's output `new` holds only those
    or, if it has `room` for them, is the memory of `source` with those written into it.
    """

    source: str
    axis: int | None = None
    new: str = ""
    room: Size | None = None  # The length of that memory.


@dataclass(frozen=True)
class Kept:
    """The inputs of a graph that its caller keeps from run to run."""

    inputs: tuple[str, ...]
    updates: Mapping[str, Update]  # The outputs of the model that the graph does not return.
    must_be_zero: tuple[str, ...]  # Outputs. If one is not, the request needs another graph.
    empty: tuple[str, ...] = ()  # Outputs of the model with no element, which the graph leaves out.


@dataclass(frozen=True)
class InPlace:
    """The ports of a graph that leaves its state in place. They differ from those of its stage."""

    kept: Kept
    memory: Mapping[str, Port]  # For each kept input, what the graph takes.
    returned: Mapping[str, Port]  # The outputs that are not written into that memory.


@dataclass(frozen=True, eq=False)
class Stage:
    """A static stage is padded, and compiled for each bucket. Any other runs on the CPU."""

    key: str  # Names its graphs.
    is_static: bool
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    size_inputs: Sequence[SizeTensor] = ()
    node_count: int = 0
    dims: tuple[str, ...] = ()  # A bucket has a size for each.
    requirements: Sequence[Requirement] = ()
    bucket_conditions: Sequence[Size] = ()  # The graph is valid, and has room for the request.
    combinations: Sequence[Mapping[str, int]] = ()  # The entries of `buckets=` that apply.
    elements: Sequence[tuple[Size, int]] = ()  # Each size of tensor in it, and how many have it.
    guards: Sequence[Guard] = ()
    along: Mapping[str, Along] = field(default_factory=dict)
    in_place: InPlace | None = None
    merged: MergedForm | None = None
    statistics: Sequence[Statistic] = ()  # Of its inputs or outputs, for the stages after it.
    tile_sizes: Mapping[str, int] = field(default_factory=dict)  # If less than a dim's maximum.

    def fits(self, real: Mapping[str, int], bucket: Mapping[str, int]) -> bool:
        return all(map(Point(real, bucket), self.bucket_conditions))

    def is_independent(self, dim: str) -> bool:
        """Whether a request can be cut along a dim, and the results of its parts joined."""
        return isinstance(self.along.get(dim), Independent)

    def work(self, bucket: Mapping[str, Any]) -> Any:
        """The elements that a run reads and computes, which its time grows with.

        The sizes may be arrays, for several buckets at once.
        """
        point = Point(bucket)
        return 1.0 + sum(1.0 * point.scalar(size) * count for size, count in self.elements)

    def too_large(self, bucket: Mapping[str, int]) -> str | None:
        """Why no graph is made for a bucket, if its inputs alone would exhaust memory."""
        point = Point(bucket)
        total = sum(
            x.dtype.itemsize * math.prod(point(at_bucket(size)) for size in x.shape or ())
            for x in self.inputs.values()
            if x.dtype is not None
        )
        if total <= MOST_REQUEST_BYTES:
            return None
        return (
            f"one padded request would take {total / 2**30:.0f} GiB, and the limit is "
            f"{MOST_REQUEST_BYTES >> 30} GiB. Use smaller buckets."
        )


def size_graph_key(key: str, bucket: Mapping[str, int]) -> str:
    """Names the size graph that goes with the graph of this key in a bucket."""
    return f"sizes of {key} {sorted(bucket.items())}"
