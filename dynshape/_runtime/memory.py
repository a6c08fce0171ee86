"""OrtValues in the caller's memory, on the host or on a device."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from dynshape._runtime.options import idle_session
from dynshape._runtime.ort import TURN, native
from dynshape._runtime.values import ELEMENT_TYPES, to_numpy, to_ort_value
from dynshape._runtime.values import dtype_of as dtype_of


def value_at(
    device_type: str, device_id: int, element_type: Any, shape: Sequence[int], pointer: int
) -> Any:
    """A view of memory that somebody else owns. Only a binding can make one."""
    binding = native.SessionIOBinding(_any_session())
    device = onnxruntime.OrtDevice.make(device_type, device_id)._get_c_device()
    binding.bind_output("x", device, element_type, shape, pointer)
    return onnxruntime.OrtValue(binding.get_outputs()[0])


def value_on(device_type: str, device_id: int, array: Any) -> Any:
    if device_type == "cpu":
        return to_ort_value(array)
    kind = ELEMENT_TYPES[array.dtype]
    with TURN:
        value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(
            array.shape, kind, device_type, device_id
        )
    write(array, value)
    return value


def read(value: Any) -> Any:
    if value.device_name() == "cpu":
        return to_numpy(value)
    with TURN:
        return to_numpy(value)


def write(array: NDArray[Any], value: Any) -> None:
    """They have one shape and one type."""
    array = np.require(array, requirements="C")
    if array.size and value.device_name() == "cpu":
        ctypes.memmove(value.data_ptr(), array.ctypes.data, array.nbytes)
    elif array.size:
        with TURN:
            value.update_inplace(array)


def value_vector(values: Sequence[Any]) -> Any:
    vector = native.OrtValueVector()
    for value in values:
        vector.push_back(value._ortvalue)
    return vector


def divert_bindings(choose: Callable[[Any], type | None]) -> None:
    """Make `onnxruntime.IOBinding(session)` an instance of the class that `choose` gives, if any.

    Libraries call that constructor themselves, and its native half lets nobody read what is bound.
    """

    def new(cls: type, session: Any = None, *arguments: Any, **keywords: Any) -> Any:
        return object.__new__((cls is onnxruntime.IOBinding and choose(session)) or cls)

    onnxruntime.IOBinding.__new__ = staticmethod(new)


@cache
def _any_session() -> Any:
    return idle_session()
