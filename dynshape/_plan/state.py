"""The shapes of a model's state: how it starts, where it grows, and where its rows are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._config.state import CACHE_SWITCH, MASK, POSITIONS
from dynshape._plan.signature import Input, Shapes, Signature
from dynshape._plan.values import DType
from dynshape._sizes import Point, Size, Variable, all_dims, atom_of


@dataclass(frozen=True)
class StateTensor:
    """`is_recurrent` says that a step may change what it holds, and not only add to it."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    output: str | None
    growth: int | None  # The axis that starts empty.
    is_recurrent: bool
    added: Size | None = None  # How much a step lengthens that axis, where that is known.


@dataclass(frozen=True)
class Axes:
    """For some state tensors, an axis, and how many entries along it make one row or position.

    With a `fault`, no such axes could be proven.
    """

    found: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    fault: str = ""


@dataclass(frozen=True, eq=False)
class State:
    """What a step does to the state, read from the branch in which most of the state grows."""

    signature: Signature  # Of the whole model.
    case: int  # The number of that branch among the plan's cases.
    tensors: Mapping[str, StateTensor]
    formulas: Mapping[str, Size]  # Each dim, in terms of those that follow no other.
    free: tuple[str, ...]  # The dims that follow no other.
    rows: Axes
    positions: Axes

    @cached_property
    def fed(self) -> dict[str, Input]:
        """The inputs that are not state."""
        return {name: x for name, x in self.signature.inputs.items() if name not in self.tensors}

    @cached_property
    def outputs(self) -> dict[str, str]:
        """Each state output, with the input that it becomes."""
        return {x.output: x.name for x in self.tensors.values() if x.output}

    @cached_property
    def growing(self) -> dict[str, int]:
        """Each input that grows, with its axis."""
        return {name: x.growth for name, x in self.tensors.items() if x.growth is not None}

    def size(self, each: int | str) -> Size:
        """An entry of a declared shape, in terms of the dims that follow no other."""
        return each if isinstance(each, int) else self.formulas[each]

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        """The size of each dim, as the first input that has it gives it."""
        axes = reversed([*self.signature.axes()])
        return {name: (shapes[each.name] or ())[axis] for each, axis, name in axes}

    @cached_property
    def cache_dims(self) -> frozenset[str]:
        """The dims along which the state grows."""
        return all_dims(self.size(self.tensors[n].shape[axis]) for n, axis in self.growing.items())

    @cached_property
    def token_dims(self) -> dict[str, tuple[str, int]]:
        """The dims that no state has, each with an input and the axis that has it."""
        held = all_dims(self.size(n) for x in self.tensors.values() for n in x.shape)
        return {
            name: (each.name, axis)
            for each, axis, name in self.signature.axes()
            if name in self.free and name not in held
        }

    def first_shape(self, x: StateTensor, given: Mapping[str, Sequence[int]]) -> tuple[int, ...]:
        """The shape that a state tensor starts with, beside inputs of the `given` shapes."""
        known = self._known(given)
        batch = next((given[name][0] for name in self.fed if given.get(name)), 1)

        def start(each: int | str) -> int:
            if all_dims([size := self.size(each)]) <= known.keys():
                return Point(known)(size)
            # No input gives this size. Either it counts rows, or the first step computes the
            # tensor.
            return known.get(str(each), batch if x.is_recurrent or each == x.shape[0] else 0)

        return tuple(0 if axis == x.growth else start(n) for axis, n in enumerate(x.shape))

    def usual_inputs(self, given: Mapping[str, Sequence[int]]) -> dict[str, NDArray[Any]]:
        """Inputs for a step that leaves them out: a mask of ones, and the next positions.

        Neither is made up unless the `given` shapes, which include the state's, determine it.
        """
        known, made = self._known(given), {}
        point = Point(known)
        for name, real in known.items():
            # The step takes another branch, or its cache is a buffer with spare room.
            dims = all_dims([size := self.size(name)])
            if (
                (not dims or dims & self.cache_dims)
                and dims <= known.keys()
                and point(size) != real
            ):
                return {}
        for name in self.fed.keys() & {MASK, POSITIONS} - given.keys():
            x = self.fed[name]
            sizes = [self.size(each) for each in x.shape or ()]
            if not sizes or not all_dims(sizes) <= known.keys():
                continue
            shape, is_context = [*map(point, sizes)], bool(all_dims(sizes[-1:]) & self.cache_dims)
            if name == MASK and is_context and len(shape) <= 2:
                made[name] = np.ones(shape, x.dtype)
            # A cache that drops positions does not tell how many came before.
            elif name == POSITIONS and self.positions.found:
                added = self.tensors[min(self.positions.found)].added
                added = sizes[-1] if added is None else added
                if (sizes.count(added) == 1 or added == 1) and not is_context:
                    steps = np.zeros(shape) if added == 1 else np.indices(shape)[sizes.index(added)]
                    made[name] = (self.length(given) + steps).astype(x.dtype)
        return made

    def length(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """How many positions a state of these shapes holds."""
        held = (shapes[name][axis] if name in shapes else 0 for name, axis in self.growing.items())
        return min(held, default=0)

    def is_unchanged(self, name: str, before: Sequence[int], after: Sequence[int]) -> bool:
        """Whether a step returned an empty tensor to mean "unchanged", as a merged decoder does."""
        x = self.tensors[name]
        is_constant = CACHE_SWITCH in self.fed or (x.growth is None and not x.is_recurrent)
        return is_constant and tuple(after[:1]) == (0,) != tuple(before[:1])

    def _known(self, given: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The sizes of the dims that inputs of these shapes show."""
        known: dict[str, int] = {}
        for each, axis, name in self.signature.axes():
            if name not in known and len(shape := given.get(each.name, ())) > axis:
                known[name] = shape[axis]
                if isinstance(same := atom_of(self.size(name)), Variable):
                    known.setdefault(same.name, shape[axis])
        return known
