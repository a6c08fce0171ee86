"""The sizes to compare at: padded sizes, the edges of buckets, then ever larger sizes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dynshape._sizes import Point, all_dims
from dynshape._tools.requests import Domain, Feeds, Sizes, spell_values

_FEW_ROWS, _SHORT = 3, 40  # The first tops of a batch and of other dims, without a setting.
_MOST_ELEMENTS = 2**25  # In any one tensor, at sizes that the caller did not ask for.
_MOST_DRAWS, _MOST_TURNS = 400, 6


@dataclass(frozen=True)
class Scale:
    """How many times larger than at first the sizes are, and what they are multiples of."""

    factor: int
    step: int


FIRST = Scale(1, 1)
# The multiples are for models that need them in a part that the analysis does not follow.
FURTHER = [Scale(4, 1), Scale(8, 32), Scale(16, 1), Scale(32, 64), Scale(64, 1), Scale(512, 1)]


@dataclass(eq=False)
class Scenario:
    """The requests for one branch, which the input values in `example` lead to."""

    domain: Domain
    example: Mapping[str, Any]
    attempts: Callable[[Sizes], Iterable[Feeds]]
    first: Sizes | None = None
    _seen: set[tuple[int, ...]] = field(default_factory=set)

    @property
    def label(self) -> str:
        return spell_values(self.example)

    @cached_property
    def paddable(self) -> dict[str, Any]:
        """For each dim that has some, the usable sizes that are no bucket."""
        case = self.domain.case
        compiled = {name for stage in case.analysis.statics for name in stage.dims}
        between = {
            name: np.setdiff1d(sizes[sizes > 0], case.ladders[name].sizes)
            for name, sizes in self.domain.usable.items()
            if name in case.ladders and name in compiled
        }
        return {name: sizes for name, sizes in between.items() if len(sizes)}

    def sizes(self, scale: Scale, rng: np.random.Generator) -> Iterator[Sizes]:
        """Sizes that were not tried yet. The model may reject some."""
        if self.first is not None and not self._seen:
            self._seen.add(tuple(self.first.values()))
            yield self.first
        domain = self.domain
        pools = {name: self._pool(name, scale) for name in domain.names}
        padded = {n: np.intersect1d(pool, self.paddable.get(n, ())) for n, pool in pools.items()}

        def drawn(turn: int) -> Sizes:
            """Every other draw is padded along each dim that can be."""
            chosen = {n: x if len(x) and not turn % 2 else pools[n] for n, x in padded.items()}
            return {name: int(rng.choice(pool)) for name, pool in chosen.items()}

        edges = self._edges(pools) if scale == FIRST else []
        turns = [drawn(0) | {name: size} for name, size in self._turning_points()]
        turns += [drawn(0) | step for step in self._shared_steps()]
        for free in itertools.chain([drawn(0)], turns, edges, map(drawn, range(_MOST_DRAWS))):
            sizes = domain.completed(free)
            if (key := tuple(sizes.values())) in self._seen or not domain.holds(sizes):
                continue
            asked_for = scale == FIRST and free not in turns
            if not asked_for and domain.largest_tensor(sizes) > _MOST_ELEMENTS:
                continue
            if not domain.case.broken(sizes):  # This case pads no other sizes.
                self._seen.add(key)
                yield sizes

    def _pool(self, name: str, scale: Scale) -> Any:
        domain, sizes = self.domain, self.domain.usable[name]
        if name not in domain.chosen_top:
            least = domain.least(name)
            most = _FEW_ROWS if domain.is_batch(name) else _SHORT * scale.factor
            sizes = sizes[sizes <= max(most, 4 * least if least > 1 else 1)]
        multiples = sizes[(sizes % scale.step == 0) & (sizes > 0)]
        return multiples if scale.step > 1 and len(multiples) else sizes

    def _turning_points(self) -> list[tuple[str, int]]:
        """For each test of one size that the graph makes, a padded size on either side of it."""
        tests = {
            x.value.flat[0]: None
            for x in self.domain.facts.values()
            if x.dtype == bool and x.value is not None and x.value.size == 1
        }
        found: dict[tuple[str, int], None] = {}
        for test, (name, sizes) in itertools.product(tests, self.paddable.items()):
            if all_dims([test]) == {name}:
                _, firsts = np.unique(Point({name: sizes}).scalar(test), return_index=True)
                found |= {(name, int(sizes[first])): None for first in firsts if len(firsts) > 1}
        return [*found][:_MOST_TURNS]

    def _shared_steps(self) -> Iterator[dict[str, int]]:
        """Sizes for one new token, the only request that slots pad along the batch."""
        for stage in self.domain.case.statics:
            if stage.merged and stage.in_place:
                kept = (stage.inputs[name].shape or () for name in stage.in_place.memory)
                held = all_dims(itertools.chain(*kept))
                yield {name: 1 for name in stage.dims if name not in held}

    def _edges(self, pools: Mapping[str, Any]) -> list[Sizes]:
        """The ends of each dim's range, and the sizes around its last buckets."""
        ladders, edges = self.domain.case.ladders, {}
        for name, pool in pools.items():
            buckets = [n for n in ladders[name].sizes if n <= pool[-1]] if name in ladders else []
            near = [pool.searchsorted(n) + step for n in buckets[:-4:-1] for step in (-1, 0, 1)]
            places = np.clip([0, 1, len(pool) - 2, len(pool) - 1, *near], 0, len(pool) - 1)
            edges[name] = [*dict.fromkeys(pool[places].tolist())]
        longest = max(map(len, edges.values()), default=0)
        return [{n: each[i % len(each)] for n, each in edges.items()} for i in range(longest)]
