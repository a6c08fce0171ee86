"""Where the pieces of several requests lie in a tensor."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dynshape._compile.ir.facts import Axis, Leak, Tensor
from dynshape._plan.merging import Place
from dynshape._plan.values import SizeTensor
from dynshape._sizes import (
    Kind,
    Scalar,
    Size,
    Variable,
    all_dims,
    at_bucket,
    clamp,
    dim,
    exact_quotient,
    is_measured,
    maximum,
    minimum,
    padded_dims,
    product,
    substitute,
    terms,
)

# Each segment that a row has room for costs a pass over the row, and a run of the later nodes, even
# if it is unused.
_POSITIONS_PER_SEGMENT = 8
_LEAST_SEGMENTS, _MOST_SEGMENTS = 16, 64
_MOST_SEGMENTS_TIMES_POSITIONS = 1 << 18


@dataclass(frozen=True, slots=True)
class TensorLayout:
    """The axes of a value in the repaired graph, and the places of the pieces in them."""

    axes: tuple[Axis, ...]
    places: tuple[Place, ...] = ()

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def shape(self) -> list[Size]:
        return [axis.size for axis in self.axes]

    @property
    def rows(self) -> Place | None:
        return next((place for place in self.places if not place.parts), None)

    @property
    def packed_axes(self) -> list[Place]:
        return [place for place in self.places if place.parts]

    def on(self, axis: int) -> list[Place]:
        return [place for place in self.places if place.axis == axis]

    def packed_axis(self, axis: int) -> Place | None:
        """The packed axis that an axis consists of, if any."""
        match self.on(axis):
            case []:
                return None
            case [place] if place.parts and place.size == self.shape[axis]:
                return place
        raise Leak("it works along an axis in which positions are interleaved")

    def without(self, axes: Collection[int]) -> "TensorLayout":
        """This layout, with these axes reduced to one position."""
        kept = tuple(Axis(1) if i in axes else axis for i, axis in enumerate(self.axes))
        return TensorLayout(kept, tuple(place for place in self.places if place.axis not in axes))


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """A value of the repaired graph, as the merged graph holds it."""

    layout: TensorLayout
    tensor: Tensor
    lifted: bool = False  # Whether `tensor` has a new first axis for its rows or segments.
    fact: Tensor | None = None  # What the step that reads it knew of it.
    formula: SizeTensor | None = None  # If it follows from sizes alone.

    @property
    def rank(self) -> int:
        return self.layout.rank

    @property
    def is_shared(self) -> bool:
        """Whether one tensor serves every row."""
        return not (self.lifted or self.layout.rows)

    @property
    def is_per_segment(self) -> bool:
        """Whether it has an entry for each segment."""
        return not (self.is_shared or self.layout.packed_axes)

    def axis(self, index: int) -> int:
        return range(self.rank)[index]


@dataclass(frozen=True)
class Batching:
    """How requests share a graph: the dim of its rows, and the dims that are packed."""

    batch: str | None
    packed: frozenset[str] = frozenset()

    @cached_property
    def rows(self) -> Size:
        return dim(self.batch, padded=False) if self.batch else 1

    @cached_property
    def segments(self) -> Size:
        """How many a row has room for."""
        if not self.packed:
            return 1
        room = sum(dim(name, padded=False) for name in self.packed)
        wanted = minimum(
            clamp(room // _POSITIONS_PER_SEGMENT, _LEAST_SEGMENTS, _MOST_SEGMENTS), room
        )
        return maximum(minimum(wanted, _MOST_SEGMENTS_TIMES_POSITIONS // room), 1)

    def entries(self, layout: TensorLayout) -> Size:
        return self.rows if layout.packed_axes else self.rows * self.segments

    def with_batch(self, size: Scalar, count: Size) -> Any:
        """`size`, where every one of `count` rows is real."""
        kinds = (Kind.REAL, Kind.BUCKET) if self.batch else ()
        return substitute(size, {Variable(self.batch or "", kind): count for kind in kinds})

    def allocated(self, layout: TensorLayout, count: Size) -> list[Size]:
        return [self.with_batch(at_bucket(size), count) for size in layout.shape]

    def layout(self, axes: Sequence[Axis], *sources: TensorLayout) -> TensorLayout:
        """The layout of a result. An axis is laid out as those of its size in `sources` are."""
        irregular = {
            (axis.size, tuple(place.at(0) for place in source.on(index)))
            for source in sources
            for index, axis in enumerate(source.axes)
            if source.on(index) != self._regular(axis, index)
        }
        places: list[Place] = []
        for index, axis in enumerate(axes):
            if inherited := _inherited(axis.size, sources):
                places += [place.at(index) for place in inherited]
            elif (own := self._regular(axis, index)) is None:
                raise Leak("it makes an axis along which requests cannot be told apart")
            else:
                places += own
        if not {size for size, _ in irregular} <= {axis.size for axis in axes}:
            raise Leak("it changes an axis in which positions are interleaved")
        if sum(not place.parts for place in places) > 1:
            raise Leak("its result has the batch on two axes")
        return TensorLayout(tuple(axes), tuple(places))

    def _regular(self, axis: Axis, index: int) -> list[Place] | None:
        """The places in an axis whose layout follows from its factors. None if it has none such."""
        places, factors = [], axis.factors or (axis.size,)
        for number, factor in enumerate(factors):
            inner, dims = (
                at_bucket(product(factors[number + 1 :])),
                all_dims([factor, at_bucket(factor)]),
            )
            if self.batch in dims:
                rest = exact_quotient(at_bucket(factor), self.rows)
                if (
                    rest is None
                    or is_measured(factor)
                    or padded_dims([factor]) - {self.batch}
                    or dims & self.packed
                ):
                    return None
                places.append(Place(index, inner * rest))
            elif dims & self.packed:
                if at_bucket(factor) == factor or is_measured(factor):
                    return None
                scale = math.gcd(*(coefficient for _, coefficient in terms(factor)))
                places.append(Place(index, inner * scale, (factor // scale,)))
        return places


def _inherited(size: Size, sources: Iterable[TensorLayout]) -> tuple[Place, ...]:
    found = {
        tuple(place.at(0) for place in source.on(index))
        for source in sources
        for index, own in enumerate(source.shape)
        if own == size
    }
    if len(found) > 1:
        raise Leak("its inputs order their positions differently")
    return next(iter(found), ())
