"""The requests that one analysis covers, and the bucket of each."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeAlias

from numpy.typing import NDArray

from dynshape._errors import ConfigError, ShapeError
from dynshape._plan.buckets import MOST_BUCKETS, OPEN_LADDER, Ladder, Maximum, nearest_first
from dynshape._plan.pieces import Proof, Refusal
from dynshape._plan.signature import Dims, Signature
from dynshape._plan.stage import Stage
from dynshape._plan.values import Origin, Port, Repair
from dynshape._plan.windows import Whole
from dynshape._sizes import Point, Size, all_dims, summands

_MOST_TRIES = 4096


@dataclass(frozen=True)
class Measure:
    """What a Shape node gives for axes `start` to `end` of an input, or a Size node if `counts`."""

    name: str
    input: str
    start: int | None
    end: int | None
    counts: bool


@dataclass(frozen=True)
class Condition:
    """What an If tests. The CPU graph `key` computes it as `output`, from inputs and sizes."""

    key: str
    output: str
    values: tuple[str, ...]
    measures: tuple[Measure, ...]


# The decisions that lead to a branch of a model, in order.
Path: TypeAlias = tuple[tuple[Condition, bool], ...]


@dataclass(frozen=True)
class Change:
    """How a case differs from the one that serves the ordinary requests of its branch."""

    trusts_nothing: bool = False  # It does not presume that padding is finite.
    copies_state: bool = False  # It leaves no state in place.
    shares_statistics: bool = False  # It has a stage for each statistic, so that it can be tiled.
    signature: Signature | None = None  # With other ranks or overrides than the model declares.
    witness: Mapping[str, int] | None = None  # A request that each of its assumptions must fit.
    is_frozen: bool = False  # `signature` has no dims, so nothing is padded.


@dataclass(frozen=True)
class LeakingNode:
    """A node whose result padding would change, and that has no repair."""

    origin: Origin
    reason: str
    dims: frozenset[str]


@dataclass(frozen=True)
class Notice:
    """The parts of a warning that a model takes a slower route."""

    cause: str
    effect: str
    remedy: str


@dataclass(frozen=True)
class SpareRoom:
    """Describes caches that a caller may allocate at full length, and fill only in part.

    In an ordinary request, the dim `context` is the sum of `cache` and `tokens`.
    """

    context: str
    cache: str
    tokens: str
    inputs: Mapping[str, int]  # Each cache, with the axis of its positions.
    outputs: Mapping[str, int]

    def used(self, sizes: Mapping[str, int]) -> int | None:
        """How many positions of its caches a request has filled, if they hold its whole context."""
        context, tokens = sizes[self.context], sizes[self.tokens]
        return context - tokens if 0 < tokens <= context <= sizes[self.cache] else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Case(Dims):
    """The requests that take the branch `when` and meet the requirements, and their stages."""

    key: str  # Names the branch as a graph for the CPU, with no padding.
    outputs: Mapping[str, Port]
    stages: Sequence[Stage]
    when: Path = ()
    example: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # Inputs that meet `when`.
    change: Change = Change()
    ladders: Mapping[str, Ladder] = field(default_factory=dict)  # Of the dims that are padded.
    unpadded_sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # If listed.
    maxima: Mapping[str, Maximum] = field(default_factory=dict)
    adaptive: frozenset[str] = frozenset()
    tokens: str | None = None  # Along this adaptive dim, a size of 1 is never padded.
    lengths: Sequence[Size] = ()  # Of every axis of every tensor in the static stages.
    repairs: Sequence[tuple[Origin, Repair]] = ()
    leaks: Sequence[LeakingNode] = ()
    notice: Notice | None = None
    unreliable: str | None = None  # Why no static graph can be trusted, even at a request's size.
    drops_checks: bool = False  # An unused node was dropped, and it may reject some sizes.
    spare_room: SpareRoom | None = None
    # For each dim of new tokens that has a maximum: whether a longer prompt can run in pieces.
    proofs: Mapping[str, Proof | Refusal] = field(default_factory=dict)

    @cached_property
    def statics(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.is_static]

    def is_independent(self, name: str) -> bool:
        return all(stage.is_independent(name) for stage in self.stages)

    def has_empty_tensor(self, sizes: Mapping[str, int]) -> bool:
        point = Point(sizes)
        return not all(point(size) for size in self.lengths if all_dims([size]) <= sizes.keys())

    def listed(self, name: str) -> tuple[int, ...]:
        """The buckets of a dim, or none if there is no last one."""
        if name in self.ladders:
            return self.ladders[name].sizes
        return self.unpadded_sizes.get(name, ())

    def warmed(self, name: str) -> tuple[int, ...]:
        """The buckets that warm-up compiles. An adaptive dim starts with its maximum alone."""
        is_learnt = name in self.adaptive and name in self.maxima
        return self.listed(name)[-1:] if is_learnt else self.listed(name)

    def excess(self, sizes: Mapping[str, int]) -> list[str]:
        """The dims that are over their maxima."""
        return [name for name, most in self.maxima.items() if sizes.get(name, 0) > most.size]

    def has_statistics(self, name: str) -> bool:
        """Whether a dim cannot be tiled here, but may be in the variant that shares statistics."""
        ways = (stage.along.get(name) for stage in self.statics)
        found = any(isinstance(way, Whole) and way.has_statistics for way in ways)
        return found and not self.change.shares_statistics

    def for_stage(self, stage: Stage) -> Self:
        """This case with the requirements and the tile sizes of one of its stages."""
        if len(self.stages) == 1 and not stage.tile_sizes:
            return self
        tiles = stage.tile_sizes
        maxima = {name: replace(self.maxima[name], size=size) for name, size in tiles.items()}
        ladders = {name: self.ladders[name].up_to(size) for name, size in tiles.items()}
        return replace(
            self,
            requirements=stage.requirements,
            maxima={**self.maxima, **maxima},
            ladders={**self.ladders, **ladders},
        )

    def overflow(self, name: str, size: int, why: str = "") -> ShapeError:
        most = self.maxima[name]
        return ShapeError(
            f"{name} is {size}, over its largest bucket, {most.size}, from {most.where}{why}. "
            "Add a larger bucket, shorten the request, or pass overflow='grow'."
        )

    def narrowed(self, sizes: Mapping[str, int]) -> Self:
        """This case or, if no entry of `buckets=` holds the sizes, one limited to the nearest."""

        def misfit(combination: Mapping[str, int]) -> tuple[bool, float]:
            over = [name for name, size in combination.items() if sizes[name] > size]
            covered = (-(-sizes[n] // size) * size for n, size in combination.items() if size)
            return not all(map(self.is_independent, over)), math.prod(covered)

        maxima: dict[str, Maximum] = {}
        for stage in self.statics:
            padded = [
                {n: each[n] for n in each if n in self.ladders and n in sizes}
                for each in stage.combinations
            ]
            if padded and not any(all(sizes[n] <= each[n] for n in each) for each in padded):
                nearest = min(padded, key=misfit)
                entry = ", ".join(f"{name}={size}" for name, size in nearest.items())
                where = f"buckets, where {entry} is the nearest entry"
                maxima |= {name: Maximum(size, where) for name, size in nearest.items()}
        return replace(self, maxima={**self.maxima, **maxima}) if maxima else self

    def bucket(self, stage: Stage, real: Mapping[str, int]) -> dict[str, int] | None:
        """The smallest bucket in which the stage is valid and has room for the request."""
        holding = [
            {name: size for name, size in each.items() if name in self.ladders}
            for each in stage.combinations
            if all(real[name] <= size for name, size in each.items() if name in self.ladders)
        ]
        if not holding:
            return self._smallest(stage, real, {})
        found = filter(None, (self._smallest(stage, real, each) for each in holding))
        return min(found, key=stage.work, default=None)

    def serves(self, stage: Stage, real: Mapping[str, int], bucket: Mapping[str, int]) -> bool:
        """Whether a request can run in this bucket, though it may not be the best."""
        exact = all(size == real[n] for n, size in bucket.items() if n not in self.ladders)
        return exact and stage.fits(real, bucket)

    def buckets(self, stage: Stage) -> Iterator[dict[str, int]]:
        """Every bucket, largest first. A dim with no last bucket takes its smallest valid one."""
        names, joint = stage.dims, stage.combinations or [{}]
        closed = {n: sizes for n in names if n not in joint[0] and (sizes := self.warmed(n))}
        if any(n not in (*self.signature.dims, *closed, *joint[0]) for n in names):
            return  # The data decides a size, so there is no telling which bucket will be needed.
        if (count := len(joint) * math.prod(map(len, closed.values()))) > MOST_BUCKETS:
            raise ConfigError(f"There are {count} buckets, and the limit is {MOST_BUCKETS}.")
        grid = [
            dict(zip(closed, each, strict=True)) for each in itertools.product(*closed.values())
        ]
        every = [{**combination, **others} for combination in joint for others in grid]
        # Ignore limits on sums, such as past + seq. A bucket whose sizes add up to more still
        # serves the requests that are within the limit.
        needed = [r for r in stage.requirements if not (r.real_only and summands(r.left))]
        # A request above the last bucket may be cut into parts of a size that no request has.
        needed = [each for each in needed if not each.spares_parts]
        for given in sorted(every, key=lambda each: math.prod(each.values()), reverse=True):
            for rung in OPEN_LADDER[:40]:
                bucket = dict.fromkeys(names, rung) | given
                if all(Point(bucket)(each.condition) for each in needed):
                    yield bucket
                    break

    def _smallest(
        self, stage: Stage, real: Mapping[str, int], settled: Mapping[str, int]
    ) -> dict[str, int] | None:
        names = stage.dims
        ladders = {n: self.ladders[n] for n in names if n in self.ladders and n not in settled}
        first = {
            n: ladders[n].above(real[n])[0] if n in ladders else settled.get(n, real[n])
            for n in names
        }
        if stage.fits(real, first):
            return first
        options = [self._candidates(n, real[n]) if n in ladders else [first[n]] for n in names]
        for sizes in itertools.islice(nearest_first(options), _MOST_TRIES):
            if stage.fits(real, bucket := dict(zip(names, sizes, strict=True))):
                return bucket
        return None

    def _candidates(self, name: str, real: int) -> list[int]:
        """Sizes to try for a bucket.

        An adaptive dim may take any size, so twice the real one is tried too: it is a multiple of
        whatever the real size is a multiple of.
        """
        own = self.ladders[name]
        doubles = name in self.adaptive and 0 < 2 * real <= own.last
        return own.candidates(real) + [2 * real] * doubles
