"""Where a request lies in its bucket, and the arrays that hold it there."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._compile.passes import Signature, Static, Tensor, blank
from dynshape._errors import ConfigError
from dynshape._sizes import Point, at_bucket

Corner = tuple[slice, ...]


@dataclass(frozen=True, slots=True)
class PaddedInput:
    """The place of one input in its bucket."""

    dtype: np.dtype[Any]
    real: tuple[int, ...]
    bucket: tuple[int, ...]
    fill: Any


@dataclass(frozen=True)
class PaddedShapes:
    """How requests of one shape sit in one bucket."""

    inputs: Mapping[str, PaddedInput]
    opaque: tuple[str, ...]  # Inputs that are not tensors.
    sizes: Mapping[str, NDArray[Any]]  # The size inputs.
    corners: Mapping[str, Corner | None]  # The real part of each output, unless it is all real.
    screened: tuple[str, ...] = ()  # Inputs that must be finite.

    @cached_property
    def real_elements(self) -> int:
        return sum(math.prod(place.real) for place in self.inputs.values())

    @cached_property
    def padded_elements(self) -> int:
        return sum(math.prod(place.bucket) for place in self.inputs.values())

    @classmethod
    def of(cls, stage: Static, point: Point, fills: Mapping[str, Any]) -> "PaddedShapes":
        known: dict[Any, tuple[tuple[int, ...], tuple[int, ...]]] = {}

        def sized(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
            if (shape := x.shape) not in known:
                known[shape] = tuple(map(point, shape)), tuple(point(at_bucket(n)) for n in shape)
            return known[shape]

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
                n: corner_of(*sized(x)) if isinstance(x, Tensor) else None
                for n, x in stage.outputs.items()
            },
            stage.screened,
        )


def corner_of(real: tuple[int, ...], bucket: tuple[int, ...]) -> Corner | None:
    return None if real == bucket else tuple(map(slice, real))


class Buffers:
    """The padded inputs of one bucket. They serve one request at a time, and are reused."""

    __slots__ = ("feeds", "shapes", "views")

    def __init__(self, shapes: PaddedShapes) -> None:
        self.feeds = {n: np.full(r.bucket, r.fill, r.dtype) for n, r in shapes.inputs.items()}
        self.feeds |= {name: array.copy() for name, array in shapes.sizes.items()}
        self.shapes = shapes
        self.views = self._views()

    def arrange(self, shapes: PaddedShapes) -> None:
        """Clear what the last request wrote outside the corner of this one."""
        for name, view in self.views:
            place = shapes.inputs[name]
            for axis, (old, new) in enumerate(zip(view.shape, place.real, strict=True)):
                if old > new:
                    view[(slice(None),) * axis + (slice(new, None),)] = place.fill
        for name, array in shapes.sizes.items():
            self.feeds[name][...] = array
        self.shapes = shapes
        self.views = self._views()

    def _views(self) -> list[tuple[str, NDArray[Any]]]:
        real: dict[str, Any] = {
            n: (*map(slice, r.real), ...) for n, r in self.shapes.inputs.items()
        }
        return [(name, self.feeds[name][corner]) for name, corner in real.items()]


def check_fills(signature: Signature, pad_values: Mapping[str, Any]) -> None:
    tensors = {name: x.dtype for name, x in signature.inputs.items() if x.dtype is not None}
    for name, value in pad_values.items():
        if name not in tensors:
            raise ConfigError(f"pad_values: no input is {name!r}. The inputs are {[*tensors]}.")
        try:
            stored = np.array(value, tensors[name]).reshape(()).item()
            fits = tensors[name].kind == "f" or stored == value
        except (TypeError, ValueError, OverflowError):
            fits = False
        if not fits or value is None or isinstance(value, str) != (tensors[name].kind == "O"):
            raise ConfigError(f"pad_values[{name!r}]: {value!r} is not one {tensors[name]} value.")
