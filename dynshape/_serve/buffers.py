"""The request path: copy in, run, copy out. Everything else was worked out once for the shape."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._analysis import Static, Tensor, blank
from dynshape._runtime import Compiled, Slot
from dynshape._sizes import Point, at_bucket

Feeds = Mapping[str, Any]
Corner = tuple[slice, ...]


@dataclass(frozen=True, slots=True)
class PaddedInput:
    """The place of one input in its bucket."""

    dtype: np.dtype[Any]
    real: tuple[int, ...]
    bucket: tuple[int, ...]
    fill: Any


@dataclass(frozen=True, slots=True)
class PaddedShapes:
    """How requests of one shape sit in one bucket."""

    inputs: Mapping[str, PaddedInput]
    opaque: tuple[str, ...]  # Inputs that are not tensors.
    sizes: Mapping[str, NDArray[Any]]  # The size inputs.
    cuts: Mapping[str, Corner | None]  # The real part of each output, unless that is all of it.
    screened: tuple[str, ...] = ()  # Inputs that must be finite.

    @classmethod
    def of(cls, stage: Static, point: Point, fills: Mapping[str, Any]) -> "PaddedShapes":
        shapes: dict[Any, tuple[tuple[int, ...], tuple[int, ...]]] = {}

        def sized(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
            if (shape := x.shape) not in shapes:
                shapes[shape] = tuple(map(point, shape)), tuple(point(at_bucket(n)) for n in shape)
            return shapes[shape]

        inputs = {
            name: PaddedInput(x.dtype, *sized(x), fills.get(name, blank(x.dtype)))
            for name, x in stage.inputs.items()
            if isinstance(x, Tensor)
        }
        return cls(
            inputs,
            tuple(name for name in stage.inputs if name not in inputs),
            {formula.name: formula.evaluate(point) for formula in stage.program.size_inputs},
            {
                n: cut(*sized(x)) if isinstance(x, Tensor) else None
                for n, x in stage.outputs.items()
            },
            stage.screened,
        )


def cut(real: tuple[int, ...], bucket: tuple[int, ...]) -> Corner | None:
    return None if real == bucket else tuple(map(slice, real))


class Buffers:
    """The padded inputs of one bucket. They serve one request at a time, and are reused."""

    __slots__ = ("feeds", "layout", "views")

    def __init__(self, layout: PaddedShapes) -> None:
        self.feeds = {n: np.full(r.bucket, r.fill, r.dtype) for n, r in layout.inputs.items()}
        self.feeds |= {name: array.copy() for name, array in layout.sizes.items()}
        self.layout = layout
        self.views = self._views()

    def arrange(self, layout: PaddedShapes) -> None:
        """Clear what the last request wrote outside the corner of this one."""
        for name, view in self.views:
            room = layout.inputs[name]
            for axis, (old, new) in enumerate(zip(view.shape, room.real, strict=True)):
                if old > new:
                    view[(slice(None),) * axis + (slice(new, None),)] = room.fill
        for name, array in layout.sizes.items():
            self.feeds[name][...] = array
        self.layout = layout
        self.views = self._views()

    def _views(self) -> list[tuple[str, NDArray[Any]]]:
        corners: dict[str, Any] = {
            n: (*map(slice, r.real), ...) for n, r in self.layout.inputs.items()
        }
        return [(name, self.feeds[name][corner]) for name, corner in corners.items()]


@dataclass(slots=True)
class ElementCounts:
    """Input elements so far."""

    real: int = 0
    padded: int = 0


class Recipe:
    """Serves requests of one shape. `recheck` takes over a request whose result holds a NaN."""

    __slots__ = ("_clock", "_elements", "_layout", "_load", "_padded", "_real", "_recheck", "_slot")

    def __init__(
        self,
        layout: PaddedShapes,
        slot: Slot,
        load: Callable[[Slot], Compiled],
        clock: Iterator[int],
        elements: ElementCounts,
        recheck: Callable[[list[str], Feeds, Any], list[Any]] | None = None,
    ) -> None:
        self._layout, self._slot, self._load, self._clock = layout, slot, load, clock
        self._elements, self._recheck = elements, recheck
        self._real = sum(math.prod(room.real) for room in layout.inputs.values())
        self._padded = sum(math.prod(room.bucket) for room in layout.inputs.values())

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        slot, elements, cuts = self._slot, self._elements, self._layout.cuts
        results = self.run_padded(names, feeds, options)
        for index, name in enumerate(names):
            if (corner := cuts[name]) is not None:
                results[index] = results[index][corner].copy()
        slot.runs += 1
        elements.real += self._real
        elements.padded += self._padded
        if self._recheck and (
            any(each.size and math.isnan(each.max()) for each in results)
            or not all(np.isfinite(feeds[name]).all() for name in self._layout.screened)
        ):
            return self._recheck(names, feeds, options)
        return results

    def run_padded(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        slot, layout = self._slot, self._layout
        compiled = slot.compiled or self._load(slot)
        slot.used = next(self._clock)
        try:
            buffers: Buffers = compiled.buffers.pop()
        except IndexError:
            buffers = Buffers(layout)
        if buffers.layout is not layout:
            buffers.arrange(layout)
        try:
            for name, view in buffers.views:
                view[...] = feeds[name]
            padded = buffers.feeds
            if layout.opaque:
                padded = padded | {name: feeds[name] for name in layout.opaque if name in feeds}
            return compiled.run(names, padded, options)
        finally:
            compiled.buffers.append(buffers)
