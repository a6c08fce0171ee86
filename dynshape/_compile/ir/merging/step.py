"""A step as its merging rule sees it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, helper

from dynshape._compile.ir.builder import Builder
from dynshape._compile.ir.dependence import POINTWISE
from dynshape._compile.ir.facts import INT32, Axis, Leak, Tensor, axes_of
from dynshape._compile.ir.merging.layouts import Batching, TensorLayout, Value
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Step
from dynshape._compile.ir.registry import Operator, operator
from dynshape._plan.merging import POSITION, MergedSizeInput, Place
from dynshape._plan.values import SizeTensor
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
class MergedGraph:
    """The merged graph so far."""

    batching: Batching
    builder: Builder
    makers: Mapping[str, Step]  # Of the repaired graph, as `readers` is.
    readers: Mapping[str, Sequence[Step]]
    values: dict[str, Value] = field(default_factory=dict)
    size_inputs: dict[MergedSizeInput, Tensor] = field(default_factory=dict)
    # NaN for a row that NaN may have crossed.
    nan_flags: list[Tensor] = field(default_factory=list)
    memo: dict[Hashable, Tensor] = field(default_factory=dict)

    @property
    def packed_sizes(self) -> list[Size]:
        """The real sizes of all packed axes so far."""
        places = [place for value in self.values.values() for place in value.layout.packed_axes]
        places += filter(None, (size_input.packed_axis for size_input in self.size_inputs))
        return list(dict.fromkeys(size for place in places for size in place.parts))

    def size_input(self, size_input: MergedSizeInput) -> Tensor:
        if size_input.packed_axis and len(size_input.packed_axis.parts) > 1:
            raise Leak("it counts positions along packed axes that were joined")
        if size_input not in self.size_inputs:
            name = self.builder.name("sizes")
            self.size_inputs[size_input] = Tensor(name, size_input.dtype, axes_of(size_input.shape))
        return self.size_inputs[size_input]

    def per_segment(self, size: Size) -> Tensor:
        """[segments, 1]: `size` for each segment."""
        return self.size_input(
            MergedSizeInput(INT32, (self.batching.rows * self.batching.segments, 1), (size,))
        )

    def per_position(self, formula: Size, layout: TensorLayout, packed: Place) -> Tensor:
        """[rows, length]: `formula` along a packed axis, for each position's segment."""
        length = self.batching.allocated(layout, 1)[packed.axis]
        place = Place(0, self.batching.with_batch(packed.inner, 1), packed.parts)
        shape = (self.batching.rows, length)
        return self.size_input(
            MergedSizeInput(INT32, shape, along=formula, length=length, packed_axis=place)
        )

    def sized(self, formula: SizeTensor, axes: Sequence[Axis]) -> Value:
        """A tensor that follows from sizes: a constant, unless it differs between pieces."""
        batching, layout = self.batching, self.batching.layout(axes)
        count = batching.entries(layout)
        own = self.for_entries(formula, count)
        counts = own.along is not None and POSITION in variables(own.along)
        if not (own.is_input or (layout.packed_axes and counts)):
            return Value(layout, self.constant(own), formula=formula)
        if len(layout.packed_axes) > 1:
            raise Leak("it counts positions along two packed dims at once")
        lifted = not layout.rows and count != 1

        def flattened(place: Place) -> Place:
            """The formula counts through all axes, so a step along one passes the later ones."""
            inner = batching.with_batch(place.inner, count) * product(own.shape[place.axis + 1 :])
            return replace(place, axis=0, inner=inner)

        rows, packed = (
            x and flattened(x) for x in (layout.rows, next(iter(layout.packed_axes), None))
        )
        shape = (*[count] * lifted, *own.shape)
        size_input = MergedSizeInput(
            own.dtype, shape, own.elements, own.along, product(own.shape), rows, packed
        )
        return Value(layout, self.size_input(size_input), lifted, formula=formula)

    def for_entries(self, formula: SizeTensor, count: Size) -> SizeTensor:
        """`formula` for a batch of `count` real rows."""

        def convert(size: Scalar) -> Any:
            return self.batching.with_batch(size, count)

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
class MergeStep:
    """One step of the repaired graph. `node` emits steps of the merged one, at bucket sizes."""

    graph: MergedGraph
    node: Node
    step: Step
    inputs: Sequence[Value | None]
    results: Sequence[Tensor]  # The facts of its outputs.

    @property
    def batching(self) -> Batching:
        return self.graph.batching

    @property
    def operator(self) -> Operator:
        step = self.step
        return operator(step.domain, step.op, self.graph.builder.opsets.get(step.domain, 1))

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

    def layout(self, *sources: TensorLayout, output: int = 0) -> TensorLayout:
        """The layout of an output, whose axes come from these layouts, or else from any input."""
        layouts = sources or [x.layout for x in self.inputs if x]
        return self.batching.layout(self.results[output].axes, *layouts)

    @property
    def is_plain(self) -> bool:
        """Whether its inputs and outputs have their entries where the step expects its batch."""
        given = [x for x in self.inputs if x]
        packed = any(x.layout.packed_axes for x in given) or self._makes_packed_axes
        return not any(x.lifted or (packed and x.is_per_segment) for x in given)

    @property
    def is_shaped(self) -> bool:
        """Whether the batch or a packed dim is in the shape of a result."""
        dims = all_dims(size for result in self.results for size in result.shape)
        return not dims.isdisjoint({self.batching.batch, *self.batching.packed})

    def pointwise(self) -> list[Value]:
        """The step itself, if its node is known to treat each packed position alone."""
        dependence = self.step.dependence
        if any(dependence.get(name, POINTWISE) is not POINTWISE for name in self.batching.packed):
            raise Leak("it relates the positions along a dim, and no mask confines that")
        return self.unchanged()

    def unchanged(self, *layouts: TensorLayout) -> list[Value]:
        """Emit the step unchanged. If it works on segments, each is a row of its batch."""
        if not self.is_plain:
            raise Leak("it has no form that takes other sizes for each request")
        layouts = layouts or tuple(self.layout(output=i) for i in range(len(self.results)))
        packed = self._makes_packed_axes or any(x.layout.packed_axes for x in self.inputs if x)
        if packed and not all(layout.packed_axes for layout in layouts):
            raise Leak("it gives one result for a whole row, and not one for each request")
        count = self.batching.rows * (1 if packed else self.batching.segments)
        inputs = [self._for_entries(x, count) if x else None for x in self.inputs]
        return self.again(inputs, layouts, count=count)

    def again(
        self,
        inputs: Sequence[Tensor | None],
        layouts: Sequence[TensorLayout],
        lifted: bool = False,
        count: Size | None = None,
    ) -> list[Value]:
        """The step's operator and attributes on other inputs."""
        values, batching = [], self.batching
        for result, layout in zip(self.results, layouts, strict=True):
            entries = batching.entries(layout)
            shape = [*[entries] * lifted, *batching.allocated(layout, entries)]
            values.append(Value(layout, Tensor(result.name, result.dtype, axes_of(shape)), lifted))
        attributes = {
            name: _with_batch(batching, value, batching.rows if count is None else count)
            for name, value in self.step.attributes.items()
        }
        names = [x.name if x else "" for x in inputs]
        self.graph.builder.add(replace(self.step, inputs=names, attributes=attributes))
        return values

    @property
    def _makes_packed_axes(self) -> bool:
        sizes = (size for result in self.results for size in result.shape)
        return not self.batching.packed.isdisjoint(all_dims(sizes))

    def _for_entries(self, x: Value, count: Size) -> Tensor:
        if x.formula and not x.layout.places:
            return self.graph.constant(self.graph.for_entries(x.formula, count))
        return x.tensor


def _with_batch(batching: Batching, value: Any, count: Size) -> Any:
    if isinstance(value, list):
        return [_with_batch(batching, each, count) for each in value]
    return batching.with_batch(value, count) if isinstance(value, Expr) else value
