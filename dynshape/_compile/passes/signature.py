"""The inputs of a model, with a dim for each dynamic axis."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from onnx import GraphProto, TypeProto, ValueInfoProto, helper

from dynshape._compile.ir.facts import DType

Shapes = Mapping[str, tuple[int, ...] | None]  # Of a request. None is a value that is no tensor.

# These say that an axis is dynamic, and nothing about which axes are equal.
_PLACEHOLDER = re.compile(r"|\?+|\*|-?\d+|none|null|dynamic|dyn|unk|unknown|any", re.IGNORECASE)


def is_placeholder(name: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(name.strip()))


@dataclass(frozen=True)
class Input:
    """`shape` holds a size or a dim for each axis, and is None if the rank is not declared."""

    name: str
    type: TypeProto
    dtype: DType | None
    shape: tuple[int | str, ...] | None
    declared: tuple[str, ...]

    @classmethod
    def of(cls, value: ValueInfoProto) -> Self:
        tensor = value.type.tensor_type
        kind = tensor.elem_type
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind)) if kind else None
        names = tuple(dim.dim_param for dim in tensor.shape.dim)
        dims: list[int | str] = []
        for axis, (dim, name) in enumerate(zip(tensor.shape.dim, names, strict=True)):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                dims.append(dim.dim_value)
            elif is_placeholder(name) or name in dims:
                dims.append(f"{value.name}:{axis}")
            else:
                dims.append(name)
        known = dtype is not None and tensor.HasField("shape")
        return cls(value.name, value.type, dtype, tuple(dims) if known else None, names)


@dataclass(frozen=True)
class Signature:
    """Axes that share a declared name share a dim, until a request shows that they differ."""

    inputs: Mapping[str, Input]
    overridable: Mapping[str, Input]  # Initializers that a request may replace.

    @classmethod
    def of(cls, graph: GraphProto) -> Self:
        stored = {tensor.name for tensor in graph.initializer}
        inputs = [Input.of(value) for value in graph.input]
        return cls(
            {each.name: each for each in inputs if each.name not in stored},
            {each.name: each for each in inputs if each.name in stored},
        )

    def axes(self) -> Iterator[tuple[Input, int, str]]:
        """Each dynamic axis: its input, its index and its dim."""
        for each in self.inputs.values():
            for axis, dim in enumerate(each.shape or ()):
                if isinstance(dim, str):
                    yield each, axis, dim

    @cached_property
    def dims(self) -> list[str]:
        return list(dict.fromkeys(dim_name for _, _, dim_name in self.axes()))

    def sizes(self, shapes: Shapes) -> dict[str, int] | None:
        """The size of each dim in a request, or None if the request needs another signature."""
        if any(name not in self.inputs for name in shapes):
            return None
        sizes: dict[str, int] = {}
        for each in self.inputs.values():
            if each.dtype is None:
                continue
            shape = shapes.get(each.name)
            if shape is None or each.shape is None or len(shape) != len(each.shape):
                return None
            for dim, size in zip(each.shape, shape, strict=True):
                if size != (dim if isinstance(dim, int) else sizes.setdefault(dim, size)):
                    return None
        return sizes

    def fitted(self, shapes: Shapes) -> Self:
        """A signature that this request has: its ranks, its overrides, its unequal namesakes."""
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
