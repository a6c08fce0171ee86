"""What all the routes share of a stage that keeps some of its inputs in place."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from dynshape._compile.ir.facts import DType
from dynshape._compile.passes import Fact, Static, Tensor
from dynshape._compile.passes.state import Kept
from dynshape._compile.passes.ties import summands
from dynshape._runtime import Slot
from dynshape._serve.buffers import PaddedShapes
from dynshape._serve.cell import Memory, Shape, Zeros
from dynshape._serve.routes import Feeds, Route
from dynshape._serve.state.recycling import Recycler
from dynshape._sizes import Point, Size, at_bucket


@dataclass(frozen=True)
class Rooms:
    """The memory that one graph takes for the kept inputs."""

    shapes: Mapping[str, Shape]
    dtypes: Mapping[str, DType]
    elements: int


class Keeping:
    """Each token of a stream has a route of its own, so as much as can be is worked out here.

    `general` gives the route for a request that the stage's graphs were not made for.
    """

    def __init__(
        self, stage: Static, kept: Kept, zeros: Zeros, general: Callable[[Feeds], Route]
    ) -> None:
        self.kept, self.zeros, self.general = kept, zeros, general
        self.screened = frozenset(stage.screened)
        self.spares: list[dict[str, Memory]] = []  # For state that comes as arrays.
        self.recyclers = {name: Recycler() for name in kept.updates}
        self.written = {u.new: u.source for u in kept.updates.values() if u.room is not None}
        self.overwritten = frozenset(self.written.values())
        self._inputs = {
            name: x for name in kept.inputs if isinstance(x := stage.program.inputs[name], Tensor)
        }
        fed = {name: x for name, x in stage.inputs.items() if name not in self._inputs}
        returned = {n: y for n, y in stage.program.outputs.items() if n not in self.written}
        self._rest = replace(stage, inputs=fed, outputs=returned)
        # A zero in a mask over the whole context tells beforehand that a doubt would come true.
        self.masks = [n for n, x in fed.items() if kept.doubts and _is_mask_of_context(x)]
        self._by_length: dict[Size, list[str]] = {}
        for name, update in kept.updates.items():
            y = stage.outputs[name]
            if update.axis is not None and isinstance(y, Tensor):
                self._by_length.setdefault(y.shape[update.axis], []).append(update.source)
        self._rooms: dict[Slot, Rooms] = {}

    def shapes(self, point: Point) -> PaddedShapes:
        """Those of the other inputs. The kept ones pass as they are."""
        shapes = PaddedShapes.of(self._rest, point, {})
        return replace(shapes, opaque=shapes.opaque + self.kept.inputs)

    def rooms(self, slot: Slot, point: Point) -> Rooms:
        if slot not in self._rooms:
            inputs = self._inputs.items()
            shapes = {name: tuple(point(at_bucket(n)) for n in x.shape) for name, x in inputs}
            dtypes = {name: x.dtype for name, x in inputs}
            self._rooms[slot] = Rooms(shapes, dtypes, sum(map(math.prod, shapes.values())))
        return self._rooms[slot]

    def lengths(self, point: Point) -> dict[str, int]:
        """The new length of each input that grows."""
        lengths: dict[str, int] = {}
        for size, names in self._by_length.items():
            lengths |= dict.fromkeys(names, point(size))
        return lengths


def _is_mask_of_context(x: Fact) -> bool:
    return isinstance(x, Tensor) and not x.is_float and any(map(summands, x.shape))
