"""A step as its merging rule sees it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, helper

from dynshape._compile.ir.builder import Builder
from dynshape._compile.ir.dependence import POINTWISE
from dynshape._compile.ir.facts import INT32, Axis, Leak, Tensor, axes_of
from dynshape._compile.ir.merging.frames import Frame, Place, Scheme, Value
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import SizeTensor, Step
from dynshape._compile.ir.registry import Operator, operator
from dynshape._plan.merging import POSITION, Supply
from dynshape._sizes import (
    Expr,
    Point,
    Scalar,
    Size,
    all_dims,
    at_bucket,
    is_padded,
    product,
    variables,
)


@dataclass(eq=False)
class Draft:
    """The merged graph so far."""

    scheme: Scheme
    builder: Builder
    makers: Mapping[str, Step]  # Of the repaired graph, as `readers` is.
    readers: Mapping[str, Sequence[Step]]
    values: dict[str, Value] = field(default_factory=dict)
    supplies: dict[Supply, Tensor] = field(default_factory=dict)
    alarms: list[Tensor] = field(default_factory=list)  # NaN for a row that NaN may have crossed.
    memo: dict[Hashable, Tensor] = field(default_factory=dict)

    @property
    def lanes(self) -> list[Size]:
        """The real sizes of all lanes so far."""
        places = [place for value in self.values.values() for place in value.frame.lanes]
        places += filter(None, (supply.lane for supply in self.supplies))
        return list(dict.fromkeys(size for place in places for size in place.parts))

    def supply(self, supply: Supply) -> Tensor:
        if supply.lane and len(supply.lane.parts) > 1:
            raise Leak("it counts positions along lanes that were joined")
        if supply not in self.supplies:
            name = self.builder.name("sizes")
            self.supplies[supply] = Tensor(name, supply.dtype, axes_of(supply.shape))
        return self.supplies[supply]

    def per_seat(self, size: Size) -> Tensor:
        """[seats, 1]: `size` for each seat."""
        return self.supply(Supply(INT32, (self.scheme.rows * self.scheme.seats, 1), (size,)))

    def per_position(self, formula: Size, frame: Frame, lane: Place) -> Tensor:
        """[rows, length]: `formula` along the axis of a lane, for each position's segment."""
        length = self.scheme.allocated(frame, 1)[lane.axis]
        place = Place(0, self.scheme.with_batch(lane.inner, 1), lane.parts)
        shape = (self.scheme.rows, length)
        return self.supply(Supply(INT32, shape, along=formula, length=length, lane=place))

    def sized(self, formula: SizeTensor, axes: Sequence[Axis]) -> Value:
        """A tensor that follows from sizes: a constant, unless it differs between pieces."""
        scheme, frame = self.scheme, self.scheme.frame(axes)
        count = scheme.entries(frame)
        own = self.for_entries(formula, count)
        counts = own.along is not None and POSITION in variables(own.along)
        if not (own.is_input or (frame.lanes and counts)):
            return Value(frame, self.constant(own), formula=formula)
        if len(frame.lanes) > 1:
            raise Leak("it counts positions along two packed dims at once")
        lifted = not frame.rows and count != 1

        def flattened(place: Place) -> Place:
            """The formula counts through all axes, so a step along one passes the later ones."""
            inner = scheme.with_batch(place.inner, count) * product(own.shape[place.axis + 1 :])
            return replace(place, axis=0, inner=inner)

        rows, lane = (x and flattened(x) for x in (frame.rows, next(iter(frame.lanes), None)))
        shape = (*[count] * lifted, *own.shape)
        supply = Supply(own.dtype, shape, own.elements, own.along, product(own.shape), rows, lane)
        return Value(frame, self.supply(supply), lifted, formula=formula)

    def for_entries(self, formula: SizeTensor, count: Size) -> SizeTensor:
        """`formula` for a batch of `count` real rows."""

        def convert(size: Scalar) -> Any:
            return self.scheme.with_batch(size, count)

        return replace(
            formula,
            shape=tuple(convert(at_bucket(size)) for size in formula.shape),
            elements=tuple(map(convert, formula.elements)),
            along=None if formula.along is None else convert(formula.along),
        )

    def constant(self, formula: SizeTensor) -> Tensor:
        assert not any(map(is_padded, formula.shape))
        axes = axes_of(formula.shape)
        if formula.along is not None:
            return self.builder.vector(formula.along, axes, formula.dtype)
        elements = np.array(formula.elements, object).reshape([*map(Point({}), formula.shape)])
        flat = self.builder.constant(elements, formula.dtype)
        return Tensor(flat.name, flat.dtype, axes)


@dataclass(frozen=True, eq=False)
class Site:
    """One step of the repaired graph. `node` emits steps of the merged one, at bucket sizes."""

    draft: Draft
    node: Node
    step: Step
    inputs: Sequence[Value | None]
    results: Sequence[Tensor]  # The facts of its outputs.

    @property
    def scheme(self) -> Scheme:
        return self.draft.scheme

    @property
    def operator(self) -> Operator:
        step = self.step
        return operator(step.domain, step.op, self.draft.builder.opsets.get(step.domain, 1))

    def parameter(self, name: str) -> Any:
        """An attribute, or the value of the input of this name. None if it is not given."""
        value = self.step.attributes.get(name)
        if isinstance(value, AttributeProto):
            value = helper.get_attribute_value(value)
        for own, x in zip(self.operator.input_names, self.inputs, strict=False):
            if own == name and x:
                if not x.fact or x.fact.value is None or not x.is_shared:
                    raise Leak(f"its input {name!r} differs between requests")
                value = x.fact.value.tolist()
        return value.decode() if isinstance(value, bytes) else value

    def frame(self, *sources: Frame, output: int = 0) -> Frame:
        """The frame of an output, whose axes come from these frames, or else from any input."""
        frames = sources or [x.frame for x in self.inputs if x]
        return self.scheme.frame(self.results[output].axes, *frames)

    @property
    def is_plain(self) -> bool:
        """Whether its inputs and outputs have their entries where the step expects its batch."""
        given = [x for x in self.inputs if x]
        packed = any(x.frame.lanes for x in given) or self._makes_lanes
        return not any(x.lifted or (packed and x.is_seated) for x in given)

    @property
    def is_shaped(self) -> bool:
        """Whether the batch or a packed dim is in the shape of a result."""
        dims = all_dims(size for result in self.results for size in result.shape)
        return not dims.isdisjoint({self.scheme.batch, *self.scheme.packed})

    def pointwise(self) -> list[Value]:
        """The step itself, if its node is known to treat each position of a lane alone."""
        dependence = self.step.dependence
        if any(dependence.get(name, POINTWISE) is not POINTWISE for name in self.scheme.packed):
            raise Leak("it relates the positions along a dim, and no mask confines that")
        return self.unchanged()

    def unchanged(self, *frames: Frame) -> list[Value]:
        """The step itself. For seats, its sizes are those of a batch with a row for each."""
        if not self.is_plain:
            raise Leak("it has no form that takes other sizes for each request")
        frames = frames or tuple(self.frame(output=i) for i in range(len(self.results)))
        packed = self._makes_lanes or any(x.frame.lanes for x in self.inputs if x)
        if packed and not all(frame.lanes for frame in frames):
            raise Leak("it gives one result for a whole row, and not one for each request")
        count = self.scheme.rows * (1 if packed else self.scheme.seats)
        inputs = [self._for_entries(x, count) if x else None for x in self.inputs]
        return self.again(inputs, frames, count=count)

    def again(
        self,
        inputs: Sequence[Tensor | None],
        frames: Sequence[Frame],
        lifted: bool = False,
        count: Size | None = None,
    ) -> list[Value]:
        """The step's operator and attributes on other inputs."""
        values, scheme = [], self.scheme
        for result, frame in zip(self.results, frames, strict=True):
            entries = scheme.entries(frame)
            shape = [*[entries] * lifted, *scheme.allocated(frame, entries)]
            values.append(Value(frame, Tensor(result.name, result.dtype, axes_of(shape)), lifted))
        attributes = {
            name: _with_batch(scheme, value, scheme.rows if count is None else count)
            for name, value in self.step.attributes.items()
        }
        names = [x.name if x else "" for x in inputs]
        self.draft.builder.add(replace(self.step, inputs=names, attributes=attributes))
        return values

    @property
    def _makes_lanes(self) -> bool:
        sizes = (size for result in self.results for size in result.shape)
        return not self.scheme.packed.isdisjoint(all_dims(sizes))

    def _for_entries(self, x: Value, count: Size) -> Tensor:
        if x.formula and not x.frame.places:
            return self.draft.constant(self.draft.for_entries(x.formula, count))
        return x.tensor


def _with_batch(scheme: Scheme, value: Any, count: Size) -> Any:
    if isinstance(value, list):
        return [_with_batch(scheme, each, count) for each in value]
    return scheme.with_batch(value, count) if isinstance(value, Expr) else value
