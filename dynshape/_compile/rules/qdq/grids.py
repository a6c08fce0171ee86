"""The values that a quantised tensor can hold."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from onnx import AttributeProto

from dynshape._compile.ir.facts import DType, Tensor, is_native
from dynshape._compile.ir.program import Step
from dynshape._compile.ir.registry import Trait

UINT16 = np.dtype(np.uint16)
_MOST_UINT16 = 65535


@dataclass(frozen=True)
class Grid:
    """The numbers `(q - zero) * scale` of the type `real`, for each `q` of the type `stored`."""

    scale: float
    zero: int
    stored: DType
    real: DType
    domain: str = field(default="", compare=False)  # Of the operators that convert to and from it.
    has_room: bool = False  # Whether it reaches below all real elements, with room for padding.

    @property
    def ends(self) -> tuple[int, int]:
        limits = np.iinfo(self.stored)
        return int(limits.min), int(limits.max)

    @property
    def width(self) -> float:
        low, high = self.ends
        return (high - low) * self.scale

    @property
    def is_reversible(self) -> bool:
        """Whether quantising a number of the grid surely gives back its integer."""
        (low, high), floats = self.ends, np.finfo(self.real)
        is_normal = float(floats.tiny) <= self.scale and self.width <= float(floats.max)
        return is_normal and (high - low) * float(floats.eps) < 0.25

    def quantized(self, value: float) -> int:
        with np.errstate(over="ignore"):
            steps = np.rint(self.real.type(value) / self.real.type(self.scale))
        return int(np.clip(float(steps) + self.zero, *self.ends))

    def nearest(self, value: float) -> float:
        return float(self.real.type(self.quantized(value) - self.zero) * self.real.type(self.scale))

    def in_16_bits(self, room_below: float = 0) -> Self:
        """The finest grid of 16 bits that spans this one, and this much more below it.

        Where there is room, it divides this grid's steps, and so holds its numbers.
        """
        low, high = self.ends
        parts = _MOST_UINT16 // (high - low + math.ceil(room_below / self.scale))
        if parts:
            scale, above = self.scale / parts, (high - self.zero) * parts
        else:
            scale = (self.width + room_below) / (_MOST_UINT16 - 1)
            above = math.ceil((high - self.zero) * self.scale / scale)
        scale, zero = float(self.real.type(scale)), _MOST_UINT16 - above
        return type(self)(scale, zero, UINT16, self.real, has_room=room_below > 0)


def grid_of(step: Step, number: Callable[[str], float | None]) -> Grid | None:
    """The grid of a quantiser, if it has one constant scale, and loses nothing on that grid."""
    quantizes, given = Trait.QUANTIZES in step.traits, [*filter(None, step.inputs)]
    types = [x.dtype for x in step.facts[: len(given)] if isinstance(x, Tensor)]
    form = {name for name in step.attributes if attribute(step, name, 0)}
    if quantizes and len(given) == 3:
        form.discard("output_dtype")  # It can only repeat the type of the zero point.
    if len(types) < len(given) or form - {"axis", "saturate"}:
        return None
    stored = types[2] if len(types) == 3 else np.dtype(np.uint8) if quantizes else types[0]
    scale, zero = number(given[1]), number(given[2]) if len(given) == 3 else 0
    if scale is None or zero is None or (quantizes and types[0] != types[1]):
        return None
    if stored.kind not in "iu" or stored.itemsize > 2 or not is_native(types[1]):
        return None
    grid = Grid(scale, int(zero), stored, types[1], step.domain)
    return grid if types[1].kind == "f" and grid.is_reversible else None


def attribute(step: Step, name: str, default: int) -> int:
    value = step.attributes.get(name, default)
    return value.i if isinstance(value, AttributeProto) else int(value)
