"""What the analysis knows about each value of a graph.

Every tensor of the static graph holds the real tensor in its leading corner. The rest is padding,
and may hold anything unless a fact here says otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from onnx import TypeProto

from dynshape._sizes import Expr, Scalar, Size, is_padded, padded_dims

MOST_KNOWN_ELEMENTS = 256

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
STRING = np.dtype(object)

DType: TypeAlias = np.dtype[Any]
Span: TypeAlias = tuple[float, float]
FINITE: Span = (-math.inf, math.inf)


class Leak(Exception):
    """Padding would change what a node computes, and no repair is known.

    `sizes` are the ones at fault. Without them, every padded dim that reaches the node is.
    """

    def __init__(self, reason: str, *sizes: Scalar) -> None:
        super().__init__(reason)
        self.dims = padded_dims(sizes)


class UnreliableShape(Leak):
    """onnxruntime departs from ONNX here, so not even ONNX's inference knows the result's shape."""


class Special(Enum):
    # What a softmax leaves in its padding: zero, or NaN where the whole real row is NaN as well.
    # A sum along that axis cannot tell it from zero.
    ZERO_OR_NAN = "zero or NaN"


Fill: TypeAlias = float | str | Special


@dataclass(frozen=True, slots=True)
class Axis:
    """One axis. A merged one, such as batch times sequence, has padding inside each factor."""

    size: Size
    factors: tuple[Size, ...] = ()
    filled: bool = False

    @property
    def padded(self) -> bool:
        return is_padded(self.size)

    @property
    def bare(self) -> Axis:
        return Axis(self.size, self.factors) if self.filled else self


Shape: TypeAlias = Sequence[Axis | Size]


def axes_of(shape: Shape) -> tuple[Axis, ...]:
    return tuple(axis if isinstance(axis, Axis) else Axis(axis) for axis in shape)


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A tensor of the static graph.

    fill     held by each element that is padding along a `filled` axis and real along the others
    span     bounds every element, padding too. Floats within it are finite; None promises nothing
    value    the elements of a small tensor, as an object array of numbers and sizes
    formula  gives every element from its position; positions count from the last axis
    refill   makes this tensor with another fill, more cheaply than a Where of its full size
    """

    name: str
    dtype: DType
    axes: tuple[Axis, ...]
    fill: Fill | None = None
    span: Span | None = None
    value: NDArray[Any] | None = None
    formula: Size | None = None
    refill: Callable[[Any, Fill, Sequence[int]], Tensor | None] | None = None
    shape: tuple[Size, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple([axis.size for axis in self.axes]))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def padded_axes(self) -> list[int]:
        return [index for index, axis in enumerate(self.axes) if axis.padded]

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def uniform(self) -> float | None:
        """The one value of all elements, if they are known to have one."""
        return self.span[0] if self.span and self.span[0] == self.span[1] else None

    def axis(self, index: int) -> int:
        """`index` counted from the front."""
        if isinstance(index, Expr):
            raise Leak("a size chooses its axis", index)
        return range(self.rank)[index]

    def holds(self, fill: Fill, along: Iterable[int]) -> bool:
        """Whether the padding along these axes is known to be `fill`."""
        if self.uniform == fill or 0 in self.shape:
            return True
        return all(
            not axis.padded or (axis.filled and self.fill == fill)
            for axis in map(self.axes.__getitem__, along)
        )

    def but(self, **changes: Any) -> Tensor:
        return replace(self, **changes)

    def with_fill(self, fill: Fill | None, along: Iterable[int]) -> Tensor:
        """This tensor, known to hold `fill` along exactly these axes."""
        marked = set() if fill is None else {self.axis(index) for index in along}
        axes = tuple(Axis(a.size, a.factors, i in marked) for i, a in enumerate(self.axes))
        return replace(self, axes=axes, fill=fill)

    def resized(self, index: int, size: Size) -> list[Axis]:
        """The axes of this tensor, with one replaced."""
        axes = list(self.axes)
        axes[index] = Axis(size)
        return axes


@dataclass(frozen=True, slots=True, eq=False)
class Items(Tensor):
    """A sequence. It has no step and no axes, and only a rule with `Trait.SEQUENCES` takes it.

    tensors  its items
    stacked  there is one tensor instead, whose first axis runs over the items
    after    in a loop, the name of the sequence of earlier steps, which `tensors` continue
    """

    tensors: tuple[Tensor, ...] = ()
    stacked: bool = False
    after: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class Opaque:
    """A value with no padding in it, whose shape is unknown or which is not a tensor."""

    name: str
    type: TypeProto


Fact: TypeAlias = Tensor | Opaque


def scalars(fact: Fact | None) -> list[Scalar]:
    """Every size that `fact` has in its shape or its value."""
    if not isinstance(fact, Tensor):
        return []
    known = () if fact.value is None else fact.value.flat
    return [size for size in (*fact.shape, *known) if isinstance(size, Expr)]


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def is_native(dtype: DType) -> bool:
    """Whether numpy itself computes in this type. Some 8-bit floats only claim its kind."""
    return dtype.kind in "biuf" and not dtype.name.startswith("float8")


def lowest(dtype: DType) -> float:
    if dtype == BOOL:
        return False
    return -math.inf if is_float(dtype) else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float:
    if dtype == BOOL:
        return True
    return math.inf if is_float(dtype) else int(np.iinfo(dtype).max)


def span_of(array: NDArray[Any]) -> Span | None:
    if not is_native(array.dtype) or not array.size:
        return None
    low, high = array.min().item(), array.max().item()
    return (low, high) if math.isfinite(low) and math.isfinite(high) else None


def hull(*spans: Span | None) -> Span | None:
    """The smallest span that holds all of these."""
    known = [span for span in spans if span]
    if not known or len(known) < len(spans):
        return None
    return min(low for low, _ in known), max(high for _, high in known)


def require_fixed(*parameters: Tensor | None) -> None:
    """Raise `Leak` if one of these is padded. For rules that cannot repair a bias, say."""
    if sizes := [x.shape[axis] for x in parameters if x for axis in x.padded_axes]:
        raise Leak("its parameters are padded", *sizes)


def finite(*tensors: Tensor | None) -> Span | None:
    """The span of sums and products of these. It overlooks overflow: see `Builder.trust`."""
    present = [tensor for tensor in tensors if tensor]
    return FINITE if all(t.span or not t.is_float for t in present) else None
