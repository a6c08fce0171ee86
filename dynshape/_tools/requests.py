"""Requests to try a model on: sizes that its case can pad, and inputs of those sizes."""

import math
import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._compile.passes import Tensor
from dynshape._compile.planning.cases import AnalysedCase
from dynshape._plan import Signature
from dynshape._plan.signature import Input
from dynshape._sizes import Point, Size, all_dims
from dynshape._trials import varied_inputs

Sizes = dict[str, int]

_SCANNED = 2**15  # How many sizes of a dim are examined from 0 up, and from its top down.
_LARGEST_MULTIPLE = 1024
_FEW_ROWS, _ORDINARY = 3, 256
_CACHE = re.compile(r"(?!.*(encoder|cross)).*(past|cache).*", re.IGNORECASE)

Feeds = dict[str, Any]

_LENGTH = re.compile(r"len|size|count|num|frames|samples|valid", re.IGNORECASE)
_BURST = 16  # positions


def spell_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


class Domain:
    """The sizes that a case can pad. `top` caps some dims, by default at their largest buckets."""

    def __init__(self, case: AnalysedCase, top: Mapping[str, int] | None = None) -> None:
        self.case, self._analysis = case, case.analysis
        self.names = [n for n in case.free if n in case.signature.dims]
        self.chosen_top = {n: most.size for n, most in case.maxima.items()} if top is None else top
        self._top = {**case.limits, **self.chosen_top}
        self.facts = {
            name: x
            for stage in case.analysis.statics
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
        """The sizes of all dims, from those of the free ones."""
        point = Point(free)
        return {name: point(self._analysis.sizes[name]) for name in self._analysis.signature.dims}

    def holds(self, sizes: Sizes) -> bool:
        """Whether no size is negative, or over its top, or over each of the listed buckets."""
        if self.chosen_top and self.case.narrowed(sizes).excess(sizes):
            return False
        return all(0 <= size <= self._top.get(name, size) for name, size in sizes.items())

    def largest_tensor(self, sizes: Sizes) -> int:
        """The elements of the largest tensor whose shape follows from the sizes of the inputs."""
        point = Point(sizes)
        return max((math.prod(map(point, shape)) for shape in self._shapes), default=0)

    def usual(self) -> Sizes:
        """Halfway up each free dim, since a limit may be on a sum, as with past and new tokens."""
        return {n: self.nearest(n, (top + 1) // 2) for n, top in self._ordinary_tops().items()}

    def just_below(self, name: str) -> Sizes:
        """The usual sizes, but with this dim one below the least that the case can pad."""
        return self.completed(self.usual() | {name: self.least(name) - 1})

    def ordinary(self) -> Iterator[Sizes]:
        """Sizes that anyone would send, whether or not the case can pad them.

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
        """Whether the case can meet an empty cache. A graph or branch for single tokens cannot."""
        new = (top for n, top in tops.items() if n not in caches and not self.is_batch(n))
        return not self.case.example and any(top > 1 for top in new)

    def _ordinary_tops(self) -> Sizes:
        def top(name: str) -> int:
            most = _FEW_ROWS if self.is_batch(name) else max(_ORDINARY, 4 * self.least(name))
            return self.chosen_top.get(name) or min(most, self._top.get(name, most))

        return {name: top(name) for name in self.names}

    def _usable(self, name: str) -> NDArray[np.int64]:
        """The sizes that meet every requirement on this dim alone, or all if none does."""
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


class MadeUp:
    """Makes up requests for the `whole` model that take a case's branch, in varying styles."""

    def __init__(self, whole: Signature, domain: Domain, rng: np.random.Generator) -> None:
        self._whole, self._example, self._rng = whole, domain.case.example, rng
        self._turn = 0
        self._avoids_zeros = _divides_by_data(domain)
        # A graph that writes its cache in place serves only masks of ones, so make those.
        self._fills_masks = any(
            x.kept and x.kept.must_be_zero for x in domain.case.analysis.statics
        )
        self._constants = {
            name: _constants_beside(name, domain)
            for name, each in whole.inputs.items()
            if _is_parameter(each)
        }

    def attempts(self, sizes: Mapping[str, int]) -> Iterator[Feeds]:
        """Requests to try until one is accepted. Those most likely to show a fault come first."""
        sizes = dict.fromkeys(self._whole.dims, 1) | dict(sizes)
        turn, self._turn = self._turn, self._turn + 1
        for ids, bold in ((50, True), (50, False), (2, False)):
            feeds = varied_inputs(self._whole.layouts(sizes), self._rng, ids)
            for name, array in feeds.items():
                if _is_setting(self._whole.inputs[name]):  # A speed near 0 makes hours of speech.
                    feeds[name] = self._rng.uniform(0.4, 1.2, array.shape).astype(array.dtype)
                elif array.dtype.kind == "f" and "mask" not in name.lower():
                    feeds[name] = self._floats(array, turn) if ids > 2 else np.abs(array)
                elif self._fills_masks and "mask" in name.lower():
                    feeds[name] = np.ones_like(array)
                elif name in self._constants and ids > 2:
                    feeds[name] = self._parameter(name, array, sizes, turn if bold else 0)
                if self._avoids_zeros and array.dtype.kind in "iu":
                    feeds[name] = np.where(feeds[name] == 0, 1, feeds[name]).astype(array.dtype)
            yield {name: np.asarray(array) for name, array in feeds.items()} | dict(self._example)

    def _floats(self, noise: Any, turn: int) -> Any:
        """`noise`, or on every other turn bursts of it on a flat background.

        Detectors of text or speech ignore uniform noise, but respond to bursts.
        """
        if turn % 2:
            return noise
        long = [size > _BURST for size in noise.shape]
        coarse = [
            -(-n // _BURST) if is_long else 1 for n, is_long in zip(noise.shape, long, strict=True)
        ]
        loud = np.asarray(self._rng.random(coarse) < 0.3)
        loud.flat[:1] = True
        for axis in np.flatnonzero(long):
            loud = loud.take(np.arange(noise.shape[axis]) // _BURST, axis)
        return (noise * loud + (-1 if turn % 8 == 6 else 1)).astype(noise.dtype)

    def _parameter(self, name: str, ids: Any, sizes: Mapping[str, int], turn: int) -> Any:
        """Lengths that agree with the data, an id, or a number that the model looks for."""
        dim = _measured_dim(self._whole, name)
        lengths = ids
        if dim:
            lengths = self._rng.integers(sizes[dim] // 2 + 1, sizes[dim] + 2, ids.shape)
            lengths = np.array(np.minimum(lengths, sizes[dim]), ids.dtype)
            lengths.flat[:1] = sizes[dim]  # A batch is as long as its longest row.
        if dim and _LENGTH.search(name):
            return lengths
        marks = [np.full(ids.shape, mark).astype(ids.dtype) for mark in self._constants[name]]
        choices = [ids, lengths, *marks]
        return choices[turn % len(choices)]


def spell_values(example: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value.tolist()}" for name, value in example.items())


def cropped(
    signature: Signature, feeds: Feeds, given: Mapping[str, int], sizes: Mapping[str, int]
) -> Feeds:
    """A request of the sizes `given`, cut to `sizes`. Lengths in it are cut too."""
    result = dict(feeds)
    for each, axis, dim in signature.axes():
        result[each.name] = result[each.name].take(range(sizes.get(dim, given[dim])), axis)
    for name, each in signature.inputs.items():
        if _is_parameter(each) and (measured := _measured_dim(signature, name)) in sizes:
            longest = feeds[name].max(initial=0)
            if longest == given[measured] or (longest < given[measured] and _LENGTH.search(name)):
                result[name] = np.asarray(np.minimum(result[name], sizes[measured]), each.dtype)
    return result


def _divides_by_data(domain: Domain) -> bool:
    """Whether an integer of a request may be a divisor. A 0 there kills some onnxruntimes."""
    nodes = (node for node in domain.case.graph.nodes if node.op_type in ("Div", "Mod"))
    divisors = (domain.facts.get(node.input[1]) for node in nodes)
    return any(
        x and x.dtype.kind in "iu" and x.value is None and x.uniform is None for x in divisors
    )


def _is_setting(each: Input) -> bool:
    """Whether it is a few floats that set how the model works, such as a threshold."""
    few = each.shape in [(), (1,), (2,), (3,), (1, 1)]
    return few and each.dtype is not None and each.dtype.kind == "f"


def _is_parameter(each: Input) -> bool:
    """Whether it is one integer for the request, or for each row."""
    whole = each.dtype is not None and each.dtype.kind in "iu" and each.dtype.itemsize > 1
    return whole and each.shape is not None and all(size == 1 for size in each.shape[1:])


def _measured_dim(signature: Signature, name: str) -> str:
    """The dim whose lengths an input may hold: the last of the input with the nearest name."""
    own = signature.inputs[name].shape or ()
    last = {each.name: (axis, dim) for each, axis, dim in signature.axes() if dim not in own}

    def likeness(other: str) -> tuple[bool, float]:
        return last[other][0] > 0, SequenceMatcher(None, name, other).ratio()

    return last[max(last, key=likeness)][1] if last else ""


def _constants_beside(name: str, domain: Domain) -> list[int]:
    """The numbers that the graph combines with an input, as a test of a sample rate does."""
    graph, facts = domain.case.graph, domain.facts
    aliases, marks = {name}, []
    for node in graph.nodes:
        if not aliases.isdisjoint(node.input):
            aliases.update(node.output if len(node.input) == 1 else ())
            for x in (facts.get(n) or graph.constants.get(n) for n in node.input):
                if isinstance(x, Tensor) and not x.rank > 1 and abs(x.uniform or 0) < 2**31:
                    marks += [int(x.uniform), int(x.uniform) + 1] if x.uniform else []
    return [*dict.fromkeys(marks)][:4]
