"""Checking a request against the model's inputs, in onnxruntime's words where it has some."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dynshape._errors import ShapeError
from dynshape._plan.signature import Input, Shapes, Signature
from dynshape._runtime import onnxruntime_module, to_numpy
from dynshape._runtime.values import type_name
from dynshape._serve.cell import Cell
from dynshape._signals import unless_signalled

_InvalidArgument: Any = onnxruntime_module().capi.onnxruntime_pybind11_state.InvalidArgument


class FeedError(ShapeError, _InvalidArgument):  # type: ignore[misc]
    """Code that catches onnxruntime's error for a bad feed catches this too."""


def checked(signature: Signature, feeds: Mapping[str, Any]) -> tuple[dict[str, Any], Shapes]:
    """The request as arrays, and its shapes."""
    if not isinstance(feeds, Mapping):
        raise FeedError(f"The input feed maps input names to arrays; got {type(feeds).__name__}.")
    inputs = {**signature.inputs, **signature.overridable}
    absent = (each for name, each in signature.inputs.items() if name not in feeds)
    if missing := [each.name for each in absent if not each.optional]:
        raise FeedError(f"Required inputs ({missing}) are missing from input feed ({[*feeds]}).")
    arrays, shapes = {}, {}
    for name, value in feeds.items():
        if name not in inputs:
            raise FeedError(f"Invalid input name: {name}. The model's inputs are {[*inputs]}.")
        is_tensor = inputs[name].dtype is not None
        arrays[name] = _array(inputs[name], value) if is_tensor else value
        shapes[name] = arrays[name].shape if is_tensor else None
    return arrays, shapes


def _array(expected: Input, value: Any) -> Any:
    name, dtype = expected.name, expected.dtype
    if isinstance(value, Cell) and value.dtype == dtype and value.ndim == len(expected.declared):
        return value  # It stays where it is, which may be on a device.
    if isinstance(value, onnxruntime_module().OrtValue):
        value = to_numpy(value)
    try:
        array = np.asarray(value, dtype if isinstance(value, list | tuple) else None)
    except unless_signalled(TypeError, ValueError, OverflowError) as error:
        raise FeedError(f"The input {name} is not an array of {dtype}: {error}") from None
    if dtype == object and array.dtype.kind in "US":  # noqa: E721
        array = (
            np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
        ).astype(object)
    if array.dtype != dtype:
        raise FeedError(
            f"Unexpected input data type for {name}. Actual: ({type_name(array.dtype)}) , "
            f"expected: ({type_name(dtype)}). Convert it with .astype('{dtype}')."
        )
    if not expected.shape:  # onnxruntime does not check the shape of a declared scalar.
        return array
    if array.ndim != len(expected.shape):
        raise FeedError(
            f"Invalid rank for input: {name} Got: {array.ndim} Expected: {len(expected.shape)}. "
            f"Its shape is {array.shape}, and the model declares {list(expected.shape)}."
        )
    for axis, (size, dim) in enumerate(zip(array.shape, expected.shape, strict=True)):
        if isinstance(dim, int) and size != dim:
            raise FeedError(
                f"Got invalid dimensions for input: {name} for the following indices index: {axis} "
                f"Got: {size} Expected: {dim}. The model fixes the size of that axis."
            )
    return array


def describe(shapes: Shapes) -> str:
    listed = [f"{name} {list(shape)}" for name, shape in shapes.items() if shape is not None]
    return ", ".join(listed[:6] + ["..."] * (len(listed) > 6))


def disagreement(signature: Signature, shapes: Shapes) -> str | None:
    """Describes a dim that has two sizes in one request, if there is one."""
    seen: dict[str, tuple[str, int]] = {}
    for each, axis, dim in signature.axes():
        size = (shapes[each.name] or ())[axis]
        first, expected = seen.setdefault(dim, (each.name, size))
        if size != expected:
            return f"{dim} is {expected} in {first} but {size} in {each.name}"
    return None
