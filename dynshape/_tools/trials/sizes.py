"""The sizes that a plan can pad, dim by dim."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dynshape._compile.passes import Tensor
from dynshape._plan import Plan
from dynshape._sizes import Point, Size, all_dims

Sizes = dict[str, int]

_SCANNED = 2**15  # Sizes from 0 up, and as many below a dim's top.
_LARGEST_MULTIPLE = 1024
_FEW_ROWS, _ORDINARY = 3, 256
_CACHE = re.compile(r"(?!.*(encoder|cross)).*(past|cache).*", re.IGNORECASE)


def spell_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


class Domain:
    """`top` caps some dims. By default those are the largest buckets and the model's limits."""

    def __init__(self, plan: Plan, top: Mapping[str, int] | None = None) -> None:
        self.plan, self._analysis = plan, plan.analysis
        self.names = [n for n in plan.analysis.free if n in plan.analysis.signature.dims]
        self.chosen_top = {n: most for n, (most, _) in plan.maxima.items()} if top is None else top
        self._top = {**plan.limits, **self.chosen_top}
        self.facts = {
            name: x
            for stage in plan.analysis.statics
            for name, x in stage.program.facts.items()
            if isinstance(x, Tensor)
        }
        self.usable = {name: self._usable(name) for name in self.names}

    def least(self, name: str) -> int:
        """The smallest usable size that is not empty."""
        return self.nearest(name, 1)

    def nearest(self, name: str, size: int) -> int:
        """The first usable size from this one up, or else the last."""
        sizes = self.usable[name]
        return int(sizes[min(int(sizes.searchsorted(size)), len(sizes) - 1)])

    def multiple(self, name: str) -> int | None:
        """If the usable sizes have gaps, the smallest number whose multiples avoid them all."""
        sizes = self.usable[name]
        sizes = sizes[(sizes > 0) & (sizes < _SCANNED)]
        upper = sizes[len(sizes) // 2 :]  # A gap or two among the small sizes is no pattern.
        if len(upper) < 2 or upper[-1] - upper[0] < len(upper):
            return None
        for step in range(2, _LARGEST_MULTIPLE + 1):
            multiples = np.arange(-(-sizes[0] // step) * step, sizes[-1] + 1, step)
            if len(multiples) > 1 and np.isin(multiples, sizes, kind="table").all():
                return step
        return None

    def is_batch(self, name: str) -> bool:
        axes = [(x, axis) for x, axis, dim in self._analysis.signature.axes() if dim == name]
        leads = any(axis == 0 and len(x.shape or ()) > 1 for x, axis in axes)
        return "batch" in name.lower() or (leads and len(self.names) > 1)

    def completed(self, free: Mapping[str, int]) -> Sizes:
        """With the dims that follow these."""
        point = Point(free)
        return {name: point(self._analysis.sizes[name]) for name in self._analysis.signature.dims}

    def holds(self, sizes: Sizes) -> bool:
        """Whether no size is negative, or over its top, or over each of the listed buckets."""
        if self.chosen_top and self.plan.narrowed(sizes).excess(sizes):
            return False
        return all(0 <= size <= self._top.get(name, size) for name, size in sizes.items())

    def largest_tensor(self, sizes: Sizes) -> int:
        """In elements, of those that the sizes of the inputs decide."""
        point = Point(sizes)
        return max((math.prod(map(point, shape)) for shape in self._shapes), default=0)

    def usual(self) -> Sizes:
        """Halfway up each free dim, since a limit may be on a sum, as with past and new tokens."""
        return {n: self.nearest(n, (top + 1) // 2) for n, top in self._ordinary_tops().items()}

    def just_below(self, name: str) -> Sizes:
        """The usual sizes, but one too few along this dim for the plan to pad it."""
        return self.completed(self.usual() | {name: self.least(name) - 1})

    def ordinary(self) -> Iterator[Sizes]:
        """Sizes that anyone would send, whether or not the plan can pad them.

        One dim varies at a time. Sizes below a dim's least are left out, unless they are most.
        """
        tops, usual, caches = self._ordinary_tops(), self.usual(), self._caches()
        found = [usual]
        for name, top in tops.items():
            sizes = {top, top - 1, top * 3 // 4, top // 2 + 1, top // 3}
            sizes = {size for size in sizes if size > min(self.least(name) - 1, top // 2)}
            sizes |= {1} if caches or self.is_batch(name) else set()
            sizes |= {0} if name in caches and self._takes_prompts(tops, caches) else set()
            found += (usual | {name: size} for size in sorted(sizes, reverse=True))
        unique = {tuple(free.values()): self.completed(free) for free in found}
        return filter(self.holds, unique.values())

    def _caches(self) -> set[str]:
        """The dims that count a decoder's earlier tokens."""
        labels = {dim: f"{x.name} {dim}" for x, _, dim in self._analysis.signature.axes()}
        return {n for n in self.names if _CACHE.fullmatch(labels[n]) and not self.is_batch(n)}

    def _takes_prompts(self, tops: Sizes, caches: set[str]) -> bool:
        """A graph for one token at a time, or a branch for it, never meets an empty cache."""
        new = (top for n, top in tops.items() if n not in caches and not self.is_batch(n))
        return not self.plan.example and any(top > 1 for top in new)

    def _ordinary_tops(self) -> Sizes:
        def top(name: str) -> int:
            most = _FEW_ROWS if self.is_batch(name) else max(_ORDINARY, 4 * self.least(name))
            return self.chosen_top.get(name) or min(most, self._top.get(name, most))

        return {name: top(name) for name in self.names}

    def _usable(self, name: str) -> NDArray[np.int64]:
        """Those that meet every requirement on this dim alone; if none does, all."""
        top = self._top.get(name, _SCANNED)
        sizes = np.union1d(
            np.arange(min(top, _SCANNED)), np.arange(max(top - _SCANNED, 0), top + 1)
        )
        point, meets = Point({name: sizes}), np.ones(len(sizes), bool)  # type: ignore[dict-item]
        for condition in {each.condition for each in self._analysis.requirements}:
            if all_dims([condition]) == {name}:
                meets &= point.scalar(condition) != 0
        return sizes[meets] if meets.any() else sizes

    @cached_property
    def _shapes(self) -> list[tuple[Size, ...]]:
        dims, shapes = set(self._analysis.signature.dims), {x.shape for x in self.facts.values()}
        return [shape for shape in shapes if set() < all_dims(shape) <= dims]
