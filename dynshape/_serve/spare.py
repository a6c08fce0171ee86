"""A request whose caches have spare room, served by the graphs for caches that grow."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dynshape._plan.spare import SpareRoom
from dynshape._runtime import Slot
from dynshape._serve.routes import Feeds, Route


@dataclass(frozen=True, slots=True)
class Trimmed:
    """`route` takes the `used` positions of each cache. Zeros bring it back to its `length`."""

    room: SpareRoom
    used: int
    length: int
    route: Route

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        trimmed = {n: feeds[n][_first(self.used, axis)] for n, axis in self.room.inputs.items()}
        results = self.route.run(names, {**feeds, **trimmed}, options)
        for index, (name, y) in enumerate(zip(names, results, strict=True)):
            if (axis := self.room.outputs.get(name)) is not None:
                whole = np.zeros((*y.shape[:axis], self.length, *y.shape[axis + 1 :]), y.dtype)
                whole[_first(y.shape[axis], axis)] = y
                results[index] = whole
        return results

    def graphs(self) -> Iterable[Slot]:
        return self.route.graphs()


def _first(count: int, axis: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(count))
