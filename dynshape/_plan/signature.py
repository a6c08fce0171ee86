"""The inputs of a model, with a dim for each dynamic axis, and how those dims relate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from dynshape._errors import ConfigError
from dynshape._plan.values import DType, Requirement
from dynshape._sizes import Point, Size, all_dims, spell
from dynshape._sizes import dim as size_of

Sizes = Mapping[str, int]  # The size of each dim, in a request or in a bucket.
Shapes = Mapping[str, tuple[int, ...] | None]  # Of a request. None is a value that is no tensor.


@dataclass(frozen=True)
class Input:
    """`shape` holds a size or a dim for each axis, and is None if the rank is not declared."""

    name: str
    dtype: DType | None
    shape: tuple[int | str, ...] | None
    declared: tuple[str, ...]  # The names that the model gives its axes.
    optional: bool = False


@dataclass(frozen=True)
class Signature:
    """Axes that share a declared name share a dim, until a request shows that they differ."""

    inputs: Mapping[str, Input]
    overridable: Mapping[str, Input]  # Initializers that a request may replace.

    def axes(self) -> Iterator[tuple[Input, int, str]]:
        """Each dynamic axis: its input, its index and its dim."""
        return iter(self._axes)

    @cached_property
    def _axes(self) -> list[tuple[Input, int, str]]:
        places = ((x, *pair) for x in self.inputs.values() for pair in enumerate(x.shape or ()))
        return [(each, axis, dim) for each, axis, dim in places if isinstance(dim, str)]

    @cached_property
    def dims(self) -> list[str]:
        return list(dict.fromkeys(dim_name for _, _, dim_name in self.axes()))

    def layouts(self, sizes: Mapping[str, int]) -> dict[str, tuple[list[int], DType]]:
        """The shape and type of each input at these sizes, so that a request can be made up."""
        layouts = {}
        for name, each in self.inputs.items():
            if each.shape is None or each.dtype is None:
                raise ConfigError(
                    f"The input {name} has no declared shape, so none can be made up."
                )
            layouts[name] = [sizes[n] if isinstance(n, str) else n for n in each.shape], each.dtype
        return layouts

    def sizes(self, shapes: Shapes) -> dict[str, int] | None:
        """The size of each dim in a request, or None if the request needs another signature."""
        if any(name not in self.inputs for name in shapes):
            return None
        sizes: dict[str, int] = {}
        last = None
        for each in self.inputs.values():
            if each.dtype is None:
                continue
            shape = shapes.get(each.name)
            if (each.shape, shape) == last:  # As for the caches of all the layers of a decoder.
                continue
            last = each.shape, shape
            if shape is None or each.shape is None or len(shape) != len(each.shape):
                return None
            for dim, size in zip(each.shape, shape, strict=True):
                if size != (dim if isinstance(dim, int) else sizes.setdefault(dim, size)):
                    return None
        return sizes

    def fitted(self, shapes: Shapes) -> Self:
        """A signature that fits a request, with its ranks and its overridden initializers.

        Axes that share a name, but differ in size in this request, get dims of their own.
        """
        overrides = {name: each for name, each in self.overridable.items() if name in shapes}
        inputs, seen = {**self.inputs, **overrides}, dict[str, int]()
        for name, each in inputs.items():
            if (shape := shapes.get(name)) is None or each.dtype is None:
                continue
            own = tuple(f"{name}:{axis}" for axis in range(len(shape)))
            declared = shape if each.shape == () else each.shape or own  # A scalar may be an array.
            dims = tuple(
                dim if isinstance(dim, int) or seen.setdefault(dim, size) == size else dim_name
                for dim, size, dim_name in zip(declared, shape, own, strict=True)
            )
            inputs[name] = replace(each, shape=dims, declared=each.declared or ("",) * len(shape))
        return replace(self, inputs=inputs)

    def frozen(self, shapes: Shapes) -> Self:
        """The signature of this very request, with no dynamic axis."""
        inputs = self.fitted(shapes).inputs
        return replace(self, inputs={n: replace(x, shape=shapes.get(n)) for n, x in inputs.items()})


@dataclass(frozen=True, eq=False)
class Dims:
    """The dims of some requests: which follow others, and what their sizes must satisfy."""

    signature: Signature
    sizes: Mapping[str, Size]  # Each dim, in terms of those that follow no other.
    requirements: Sequence[Requirement]

    @cached_property
    def free(self) -> list[str]:
        """The dims that follow no other: those of the inputs, then those that the data decides."""
        return [n for n, s in self.sizes.items() if s in (size_of(n), size_of(n, padded=False))]

    def is_padded(self, name: str) -> bool:
        return self.sizes[name] == size_of(name)

    def sizes_with(self, sizes: Mapping[str, int], name: str, size: int) -> dict[str, int]:
        """The sizes of a request that differs in one dim, and in those that follow it."""
        point = Point({**sizes, name: size})
        return {each: point(self.sizes[each]) for each in sizes}

    def broken(self, sizes: Mapping[str, int], is_part: bool = False) -> str | None:
        """The first assumption that these sizes break, if any.

        `is_part` marks a part of a request.
        """
        point = Point(sizes)
        for name in self.signature.dims:
            if point(self.sizes[name]) != sizes[name]:
                return f"{name} is expected to be {spell(self.sizes[name])}"
        for requirement in self._on_inputs:
            if not point(requirement.condition) and not (is_part and requirement.spares_parts):
                return str(requirement)
        return None

    @cached_property
    def _on_inputs(self) -> list[Requirement]:
        dims = set(self.signature.dims)
        unique = {(r.condition, r.spares_parts): r for r in reversed(self.requirements)}
        kept = [r for r in self.requirements if unique[r.condition, r.spares_parts] is r]
        return [each for each in kept if all_dims([each.condition]) <= dims]
