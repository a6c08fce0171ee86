"""Requests of chosen sizes that are made up, or cut from a real one."""

import re
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from dynshape._compile.passes import Signature, Tensor
from dynshape._compile.passes.signature import Input
from dynshape._plan.samples import sample_feeds
from dynshape._tools.trials.sizes import Domain

Feeds = dict[str, Any]

_LENGTH = re.compile(r"len|size|count|num|frames|samples|valid", re.IGNORECASE)
_BURST = 16  # positions


class MadeUp:
    """Requests for the `whole` model that take the branch of a plan. Each has another style."""

    def __init__(self, whole: Signature, domain: Domain, rng: np.random.Generator) -> None:
        self._whole, self._example, self._rng = whole, domain.plan.example, rng
        self._turn = 0
        # Such a graph serves only full rows, and would otherwise never be tried.
        self._fills_masks = any(x.kept and x.kept.doubts for x in domain.plan.analysis.statics)
        self._marks = {
            name: _constants_beside(name, domain)
            for name, each in whole.inputs.items()
            if _is_parameter(each)
        }

    def attempts(self, sizes: Mapping[str, int]) -> Iterator[Feeds]:
        """The most telling first, then those that a model is more likely to accept."""
        sizes = dict.fromkeys(self._whole.dims, 1) | dict(sizes)
        turn, self._turn = self._turn, self._turn + 1
        for ids, bold in ((50, True), (50, False), (2, False)):
            feeds = sample_feeds(self._whole, sizes, self._rng, ids)
            for name, array in feeds.items():
                if _is_knob(self._whole.inputs[name]):  # A speed near 0 makes hours of speech.
                    feeds[name] = self._rng.uniform(0.4, 1.2, array.shape).astype(array.dtype)
                elif array.dtype.kind == "f" and "mask" not in name.lower():
                    feeds[name] = self._floats(array, turn) if ids > 2 else np.abs(array)
                elif self._fills_masks and "mask" in name.lower():
                    feeds[name] = np.ones_like(array)
                elif name in self._marks and ids > 2:
                    feeds[name] = self._parameter(name, array, sizes, turn if bold else 0)
            yield {name: np.asarray(array) for name, array in feeds.items()} | dict(self._example)

    def _floats(self, noise: Any, turn: int) -> Any:
        """Detectors of text or speech ignore even noise, but answer to bursts on a flat ground."""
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
        marks = [np.full(ids.shape, mark).astype(ids.dtype) for mark in self._marks[name]]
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


def _is_knob(each: Input) -> bool:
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
    graph, facts = domain.plan.graph, domain.facts
    aliases, marks = {name}, []
    for node in graph.nodes:
        if not aliases.isdisjoint(node.input):
            aliases.update(node.output if len(node.input) == 1 else ())
            for x in (facts.get(n) or graph.constants.get(n) for n in node.input):
                if isinstance(x, Tensor) and not x.rank > 1 and abs(x.uniform or 0) < 2**31:
                    marks += [int(x.uniform), int(x.uniform) + 1] if x.uniform else []
    return [*dict.fromkeys(marks)][:4]
