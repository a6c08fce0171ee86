"""OrtValues in the caller's memory, on the host or on a device, and how much the host has."""

import ctypes
import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from dynshape._runtime.options import idle_session
from dynshape._runtime.ort import TURN, native
from dynshape._runtime.values import element_type, to_numpy, to_ort_value
from dynshape._signals import ignoring


def available() -> float:
    """The bytes that this process can still take, within its container. Infinite but on Linux."""

    def number(path: str, pattern: str = r"^(\d+)$", unit: int = 1) -> float | None:
        with ignoring(OSError):
            if found := re.search(pattern, Path(path).read_text(), re.MULTILINE):
                return int(found[1]) * unit
        return None

    room = number("/proc/meminfo", r"^MemAvailable: +(\d+) kB", 1024)
    room = math.inf if room is None else room
    if limit := number("/sys/fs/cgroup/memory.max"):
        # Cached files count against the limit too, but the system frees them when it must.
        room = min(room, limit - (number("/sys/fs/cgroup/memory.stat", r"^anon (\d+)") or 0))
    return room


def return_free() -> None:
    """Give the system what glibc would keep for itself after copies of the weights are freed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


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
    kind = element_type(array.dtype)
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
    """Copy an array into an OrtValue of the same shape and type."""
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
