"""A request that is cut along a dim whose positions are independent."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dynshape._compile.passes import Fact, Static, Tensor
from dynshape._runtime import Slot
from dynshape._serve.routes import Feeds, Route
from dynshape._sizes import all_dims


class Cut:
    """`parts` holds, in order, a size along `dim`, how many parts have it, and their route."""

    def __init__(self, stage: Static, dim: str, parts: Sequence[tuple[int, int, Route]]) -> None:
        self._inputs = [(n, (slice(None),) * axis) for n, axis in _axes(stage.inputs, dim).items()]
        self._outputs = _axes(stage.outputs, dim)
        self._parts = parts

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        results, part, start = [], dict(feeds), 0
        for size, count, route in self._parts:
            for _ in range(count):
                along = slice(start, start := start + size)
                for name, leading in self._inputs:
                    part[name] = feeds[name][(*leading, along)]
                results.append(route.run(names, part, options))
        return [
            np.concatenate(pieces, self._outputs[name]) if name in self._outputs else pieces[0]
            for name, pieces in zip(names, zip(*results, strict=True), strict=True)
        ]

    def graphs(self) -> Iterable[Slot]:
        return [slot for _, _, route in self._parts for slot in route.graphs()]


def _axes(facts: Mapping[str, Fact], dim: str) -> dict[str, int]:
    return {
        name: axis
        for name, fact in facts.items()
        if isinstance(fact, Tensor)
        for axis, size in enumerate(fact.shape)
        if dim in all_dims([size])
    }
