"""Reading the scales of a program's quantisers, and writing further ones."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dynshape._compile.ir.dependence import Claims
from dynshape._compile.ir.facts import INT64, DType, Tensor
from dynshape._compile.ir.program import Program, Step, nested
from dynshape._compile.ir.registry import MICROSOFT, Trait
from dynshape._compile.rules.qdq.grids import Grid, grid_of
from dynshape._config.target import Target
from dynshape._plan.values import SizeTensor
from dynshape._sizes import Point, Size, at_bucket, product

_HAS_16_BITS = 21  # Before this opset, only Microsoft's quantisers take 16 bits.
_TRAITS = {"QuantizeLinear": Trait.QUANTIZES, "DequantizeLinear": Trait.DEQUANTIZES}


class Writer:
    """Each method that makes a tensor appends its steps to `steps`, and returns its name."""

    def __init__(self, program: Program, target: Target, opset: int, point: Point) -> None:
        self.target, self.opset = target, opset
        self.steps: list[Step] = []
        self.grids: dict[str, Grid] = {}  # Each tensor that is known to lie on one.
        self.dequantized: set[str] = set()  # Also those with a scale for each channel.
        own = (program.alone or program).facts  # A merged graph has facts of inner tensors too.
        self.in_model = {fact.name for name, fact in program.facts.items() if name in own}
        self._program, self._point = program, point
        self._constants = {each.name: each for each in program.size_tensors}
        self.makers = {name: step for step in nested(program.steps) for name in step.outputs}
        self._taken = {*program.needed, *program.facts, *self.makers}
        self._numbers = itertools.count()

    def program(self, steps: Sequence[Step]) -> Program:
        return replace(self._program, size_tensors=[*self._constants.values()]).with_steps(steps)

    # Reading.

    def number(self, name: str) -> float | None:
        """The one value of all elements of a constant."""
        values: set[Any] = set()
        if formula := self._constants.get(name):
            values = set(formula.elements if formula.along is None else [formula.along])
        elif isinstance(x := self._program.tensors.get(name), Tensor) and x.value is not None:
            values = set(x.value.flat)
        value = values.pop() if len(values) == 1 else None
        return value if isinstance(value, int | float) and not math.isnan(value) else None

    def is_stored(self, name: str) -> bool:
        """Whether a tensor is a weight, as it is stored or dequantised."""
        maker = self.makers.get(name)
        if maker and Trait.DEQUANTIZES in maker.traits:
            return self.is_stored(maker.inputs[0])
        return not maker and name not in self._program.inputs

    def shape(self, name: str) -> tuple[Size, ...]:
        found = self._constants.get(name) or self._program.tensors[name]
        assert isinstance(found, SizeTensor | Tensor)
        return found.shape

    def count(self, shape: Sequence[Size]) -> int:
        """The elements that the bucket has in this shape."""
        return self._point(at_bucket(product(shape)))

    def grid_of(self, step: Step) -> Grid | None:
        return grid_of(step, self.number)

    @property
    def rescales(self) -> bool:
        """Whether steps may get new scales. A provider with true floats is more exact without."""
        return self.target.integer_groups and not self.target.portable

    # Writing.

    def name(self, base: str) -> str:
        while (name := f"{base}~q{next(self._numbers)}") in self._taken:
            pass
        return name

    @contextmanager
    def collecting(self) -> Iterator[list[Step]]:
        """Collect the steps of one graph or subgraph."""
        outer, self.steps = self.steps, []
        yield self.steps
        self.steps = outer

    def add(
        self, like: Step, op: str, *inputs: str, domain: str = "", result: str = "", **form: Any
    ) -> str:
        """A step of the same node and repair as `like`. `result` is a name that it must make."""
        name, traits = result or self.name(like.outputs[0]), _TRAITS.get(op, Trait.NONE)
        step = replace(like, op=op, domain=domain, inputs=inputs, outputs=[name], traits=traits)
        self.steps.append(replace(step, attributes=form, claims=Claims(), facts=()))
        return name

    def add_with_axes(
        self, like: Step, op: str, x: str, axis: int, since: int, result: str = ""
    ) -> str:
        """Like `add`, for an operator whose axes are an input from the opset `since` on."""
        if self.opset < since:
            return self.add(like, op, x, result=result, axes=[axis])
        return self.add(like, op, x, self.constant(axis, INT64, (1,)), result=result)

    def add_slice(self, like: Step, x: str, end: int, result: str = "") -> str:
        """The last axis of `x`, up to `end`."""
        bounds = (self.constant(each, INT64, (1,)) for each in (0, end, -1))
        return self.add(like, "Slice", x, *bounds, result=result)

    def constant(self, value: float, dtype: DType, shape: tuple[Size, ...] = ()) -> str:
        name = self.name("constant")
        self._constants[name] = SizeTensor(name, dtype, shape, along=value)
        return name

    def shape_of(self, x: str) -> str:
        """The shape that the bucket gives a tensor, as a constant."""
        name, sizes = self.name("shape"), tuple(self.count([size]) for size in self.shape(x))
        self._constants[name] = SizeTensor(name, INT64, (len(sizes),), sizes)
        return name

    def constant_on(self, like: Step, value: float, grid: Grid, shape: tuple[Size, ...]) -> str:
        """The number of the grid that is nearest to `value`, as the result of a dequantiser."""
        stored = self.constant(grid.quantized(value), grid.stored, shape)
        return self._dequantized(like, stored, grid, self._parameters(grid))

    def rounded(self, like: Step, name: str, grid: Grid, result: str = "") -> str:
        """A tensor after a quantiser and a dequantiser."""
        parameters = self._parameters(grid)
        stored = self.add(like, "QuantizeLinear", name, *parameters, domain=self._domain(grid))
        return self._dequantized(like, stored, grid, parameters, result)

    def _dequantized(
        self, like: Step, stored: str, grid: Grid, parameters: Sequence[str], result: str = ""
    ) -> str:
        domain = self._domain(grid)
        name = self.add(like, "DequantizeLinear", stored, *parameters, domain=domain, result=result)
        self.grids[name] = grid
        self.dequantized.add(name)
        return name

    def _parameters(self, grid: Grid) -> tuple[str, str]:
        """A new scale and zero point, since OpenVINO may change a zero point that pairs share."""
        return self.constant(grid.scale, grid.real), self.constant(grid.zero, grid.stored)

    def _domain(self, grid: Grid) -> str:
        is_too_wide = grid.stored.itemsize > 1 and self.opset < _HAS_16_BITS
        return MICROSOFT if is_too_wide or self.opset < 10 else grid.domain
