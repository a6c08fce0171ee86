"""The buckets of one analysis."""

import copy
import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dynshape._compile.passes import Analysis, Constraints, Graph, Static, Tensor
from dynshape._compile.passes.ties import summands
from dynshape._config.buckets import Adaptive, Auto, Fixed, PerSize, ladder, rungs
from dynshape._config.settings import Setting
from dynshape._errors import ConfigError, ShapeError
from dynshape._plan.combinations import Resolved, of_stage
from dynshape._plan.costs import Work
from dynshape._plan.limits import limits_of
from dynshape._sizes import Point, Variable, at_bucket, atom_of

MOST_BUCKETS = 100_000
MOST_REQUEST_BYTES = 16 << 30

_OPEN = tuple(rungs())
_MOST_TRIES = 4096


@dataclass(frozen=True)
class Ladder:
    """The buckets of one dim."""

    sizes: tuple[int, ...]
    automatic: bool = True  # Whether a size between them may stand in for one that cannot be used.

    def above(self, real: int) -> tuple[int, ...]:
        """The buckets that fit, smallest first. Past the last, the open ladder goes on."""
        own = self.sizes[bisect_left(self.sizes, real) :]
        return own or _OPEN[bisect_left(_OPEN, real) :] or (real,)

    def candidates(self, real: int) -> list[int]:
        larger = self.above(real)
        flexible = self.automatic or real > self.sizes[-1]
        between = range(larger[0] - 1, max(real, 1) - 1, -1)[:64] if flexible else ()
        return [*larger[:4], *between]


class Plan:
    def __init__(
        self,
        graph: Graph,
        analysis: Analysis,
        constraints: Constraints,
        settings: Mapping[str, Setting],
        combinations: Sequence[Resolved] = (),
    ) -> None:
        self.graph = graph
        self.example: Mapping[str, Any] = {}  # Of a branch: values of inputs that lead to it.
        self.analysis = analysis
        self.constraints = constraints  # What the analysis was asked.
        self.settings = settings
        self._limits = limits_of(analysis.requirements)
        self.limits = {name: limit for name, (limit, _) in self._limits.items()}
        self.ladders = {name: each for name in analysis.free if (each := self._ladder(name))}
        self.maxima: dict[str, tuple[int, Setting]] = {}
        for name, setting in settings.items():
            if largest := largest_bucket(setting):
                same = atom_of(analysis.sizes[name])
                name = same.name if isinstance(same, Variable) else name
                if name not in self.maxima or (setting.source, largest) < self._rank(name):
                    self.maxima[name] = largest, setting
        self.adaptive = frozenset(
            name
            for name in analysis.free
            if name not in settings or isinstance(settings[name].buckets, Adaptive)
        )
        self.combinations = {
            each: of_stage(combinations, self.dims(each)) for each in analysis.statics
        }
        self._works: dict[Static, Work] = {}
        self._refuse_excess()

    def work(self, stage: Static) -> Work:
        if stage not in self._works:
            self._works[stage] = Work(stage)
        return self._works[stage]

    def narrowed(self, sizes: Mapping[str, int]) -> "Plan":
        """For a request that no combination holds: the plan whose maxima are the nearest one."""
        plan = self
        for combinations in self.combinations.values():
            padded = [
                {n: c[n] for n in c if n in self.ladders and n in sizes} for c in combinations
            ]

            def misfit(combination: Mapping[str, int]) -> tuple[bool, float]:
                over = [name for name, size in combination.items() if sizes[name] > size]
                covered = (-(-sizes[n] // size) * size for n, size in combination.items() if size)
                return not all(map(self.analysis.is_independent, over)), math.prod(covered)

            if padded and not any(all(sizes[n] <= c[n] for n in c) for c in padded):
                nearest, plan = min(padded, key=misfit), copy.copy(plan)
                entry = ", ".join(f"{name}={size}" for name, size in nearest.items())
                where = f"buckets, where {entry} is the nearest entry"
                plan.maxima = plan.maxima | {
                    n: (nearest[n], replace(self.maxima[n][1], where=where)) for n in nearest
                }
        return plan

    def excess(self, sizes: Mapping[str, int]) -> str | None:
        """A dim that is over its maximum."""
        return next((n for n, (most, _) in self.maxima.items() if sizes.get(n, 0) > most), None)

    def overflow(self, name: str, size: int, why: str = "") -> ShapeError:
        most, setting = self.maxima[name]
        return ShapeError(
            f"{name} is {size}, over its largest bucket, {most}, from {setting.where}{why}. "
            "Add a larger bucket, shorten the request, or pass overflow='grow'."
        )

    def bucket(self, stage: Static, real: Mapping[str, int]) -> dict[str, int] | None:
        """The smallest bucket in which the stage is valid and has room for the request."""
        holding = [
            {name: size for name, size in each.items() if name in self.ladders}
            for each in self.combinations[stage]
            if all(real[name] <= size for name, size in each.items() if name in self.ladders)
        ]
        if not holding:
            return self._smallest(stage, real, {})
        found = filter(None, (self._smallest(stage, real, each) for each in holding))
        return min(found, key=self.work(stage), default=None)

    def _smallest(
        self, stage: Static, real: Mapping[str, int], settled: Mapping[str, int]
    ) -> dict[str, int] | None:
        names = self.dims(stage)
        ladders = {n: self.ladders[n] for n in names if n in self.ladders and n not in settled}
        first = {
            n: ladders[n].above(real[n])[0] if n in ladders else settled.get(n, real[n])
            for n in names
        }
        if stage.fits(real, first):
            return first
        options = [self._candidates(n, real[n]) if n in ladders else [first[n]] for n in names]
        for sizes in itertools.islice(_nearest_first(options), _MOST_TRIES):
            if stage.fits(real, bucket := dict(zip(names, sizes, strict=True))):
                return bucket
        return None

    def _candidates(self, name: str, real: int) -> list[int]:
        """An adaptive dim needs no rung. Twice a size is a multiple of all that the size is."""
        own = self.ladders[name]
        doubles = name in self.adaptive and 0 < 2 * real <= own.sizes[-1]
        return own.candidates(real) + [2 * real] * doubles

    def serves(self, stage: Static, real: Mapping[str, int], bucket: Mapping[str, int]) -> bool:
        """Whether a request can run in this bucket, though it may not be the best."""
        unpadded = all(
            size == real[name] for name, size in bucket.items() if name not in self.ladders
        )
        return unpadded and stage.fits(real, bucket)

    def sizes_with(self, sizes: Mapping[str, int], name: str, size: int) -> dict[str, int]:
        """The sizes of a request that differs in one dim, and in those that follow it."""
        point = Point({**sizes, name: size})
        return {each: point(self.analysis.sizes[each]) for each in sizes}

    def dims(self, stage: Static) -> list[str]:
        return [name for name in self.analysis.free if name in stage.dims]

    def buckets(self, stage: Static) -> Iterator[dict[str, int]]:
        """Every bucket, largest first. A dim with no last bucket takes its smallest valid one."""
        names = self.dims(stage)
        joint = self.combinations[stage] or [{}]
        closed = {n: sizes for n in names if n not in joint[0] and (sizes := self._warmed(n))}
        if any(n not in (*self.analysis.signature.dims, *closed, *joint[0]) for n in names):
            return  # The data decides a size, and the smallest is the least likely.
        if (count := len(joint) * math.prod(map(len, closed.values()))) > MOST_BUCKETS:
            raise ConfigError(f"There are {count} buckets, and the limit is {MOST_BUCKETS}.")
        grid = [
            dict(zip(closed, each, strict=True)) for each in itertools.product(*closed.values())
        ]
        every = [combination | others for combination in joint for others in grid]
        # A limit on past + seq leaves room in buckets that together pass it.
        needed = [r for r in stage.requirements if not (r.real_only and summands(r.left))]
        for given in sorted(every, key=lambda each: math.prod(each.values()), reverse=True):
            for rung in _OPEN[:40]:
                bucket = dict.fromkeys(names, rung) | given
                if all(Point(bucket)(each.condition) for each in needed):
                    yield bucket
                    break

    def listed(self, name: str) -> tuple[int, ...]:
        """The buckets of a dim, or none if there is no last one."""
        if name in self.ladders:
            return () if (sizes := self.ladders[name].sizes) is _OPEN else sizes
        buckets = self.settings[name].buckets if name in self.settings else None
        return buckets.sizes if isinstance(buckets, Fixed) else ()

    def _warmed(self, name: str) -> tuple[int, ...]:
        """An adaptive dim with a maximum has that for a start, and learns the rest."""
        has_maximum = name in self.settings and largest_bucket(self.settings[name])
        return (
            self.listed(name)[-1:] if name in self.adaptive and has_maximum else self.listed(name)
        )

    def _rank(self, name: str) -> tuple[int, int]:
        largest, setting = self.maxima[name]
        return setting.source, largest

    def _ladder(self, name: str) -> Ladder | None:
        setting = self.settings.get(name)
        limit, requirement = self._limits.get(name, (None, None))
        if setting and limit and (largest := largest_bucket(setting) or 0) > limit:
            raise ConfigError(
                f"{setting.where}: the bucket {largest} is past the model's own limit for {name}, "
                f"{limit}, since {requirement}. Use buckets up to {limit}, or 'auto'."
            )
        buckets = setting.buckets if setting else Auto()
        if not self.analysis.is_padded(name) or isinstance(buckets, PerSize):
            return None
        if isinstance(buckets, Fixed):
            return Ladder(buckets.sizes, automatic=False)
        last = (setting and largest_bucket(setting)) or limit
        return Ladder(ladder(last) if last else _OPEN)

    def _refuse_excess(self) -> None:
        chosen = {name: self.listed(name) for name in self.ladders if name in self.maxima}
        joint = {name for each in self.combinations.values() for one in each for name in one}
        counts = (len(self._warmed(name)) for name in chosen if name not in joint)
        if (count := math.prod(counts)) > MOST_BUCKETS:
            raise ConfigError(
                f"The buckets of {', '.join(chosen)} make {count} combinations, and the limit is "
                f"{MOST_BUCKETS}. List fewer."
            )
        smallest = dict.fromkeys(self.analysis.free, 1)
        for stage, name in itertools.product(self.analysis.statics, chosen):
            if fault := too_large(stage, smallest | {name: chosen[name][-1]}):
                raise ConfigError(f"{self.maxima[name][1].where}: {fault}")


def too_large(stage: Static, bucket: Mapping[str, int]) -> str | None:
    point = Point(bucket)
    tensors = [fact for fact in stage.inputs.values() if isinstance(fact, Tensor)]
    total = sum(x.dtype.itemsize * math.prod(point(at_bucket(n)) for n in x.shape) for x in tensors)
    if total <= MOST_REQUEST_BYTES:
        return None
    return (
        f"one padded request would take {total / 2**30:.0f} GiB, and the limit is "
        f"{MOST_REQUEST_BYTES >> 30} GiB. Use smaller buckets."
    )


def largest_bucket(setting: Setting) -> int | None:
    buckets = setting.buckets
    if isinstance(buckets, Fixed):
        return buckets.sizes[-1]
    return buckets.maximum if isinstance(buckets, Auto) else None


def _nearest_first(options: Sequence[Sequence[int]]) -> Iterator[tuple[int, ...]]:
    """Every combination, by the sum of its distances from the first choices."""

    def at(distance: int, rest: Sequence[Sequence[int]]) -> Iterator[tuple[int, ...]]:
        if not rest:
            yield from [()] * (distance == 0)
            return
        for step, size in enumerate(rest[0][: distance + 1]):
            yield from ((size, *others) for others in at(distance - step, rest[1:]))

    for distance in range(sum(map(len, options))):
        yield from at(distance, options)
