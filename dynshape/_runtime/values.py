"""Arrays and OrtValues, including the types that numpy has only through ml_dtypes."""

import ctypes
from typing import Any

import numpy as np
import onnxruntime

from dynshape._errors import ConfigError
from dynshape._plan.values import dtype_named
from dynshape._signals import unless_signalled

# ONNX's element types, by the name that onnxruntime gives them: ONNX's number and numpy's name.
_NATIVE = {
    "float": (1, "float32"),
    "uint8": (2, "uint8"),
    "int8": (3, "int8"),
    "uint16": (4, "uint16"),
    "int16": (5, "int16"),
    "int32": (6, "int32"),
    "int64": (7, "int64"),
    "string": (8, "object"),
    "bool": (9, "bool"),
    "float16": (10, "float16"),
    "double": (11, "float64"),
    "uint32": (12, "uint32"),
    "uint64": (13, "uint64"),
    "complex64": (14, "complex64"),
    "complex128": (15, "complex128"),
}
# onnxruntime takes and gives these only as OrtValues. Each has its name in ml_dtypes.
_EXTENDED = {
    "bfloat16": (16, "bfloat16"),
    "float8e4m3fn": (17, "float8_e4m3fn"),
    "float8e4m3fnuz": (18, "float8_e4m3fnuz"),
    "float8e5m2": (19, "float8_e5m2"),
    "float8e5m2fnuz": (20, "float8_e5m2fnuz"),
    "float8e8m0": (24, "float8_e8m0fnu"),
}
# The same, by onnxruntime's name for a tensor of each, and then by numpy's name.
_TYPES = {f"tensor({name})": each for name, each in (_NATIVE | _EXTENDED).items()}
_BY_NUMPY_NAME = {own: (number, name) for name, (number, own) in _TYPES.items()}
FOREIGN_TYPES = {f"tensor({name})" for name in _EXTENDED}
_USER_DEFINED = 2  # What `isbuiltin` is for the types of ml_dtypes.


def dtype_for(name: str) -> np.dtype[Any] | None:
    """From onnxruntime's name for the type of a tensor, such as `tensor(float)`."""
    return dtype_named(_TYPES[name][1]) if name in _TYPES else None


def type_name(dtype: np.dtype[Any] | None) -> str:
    """onnxruntime's name for a tensor of this type, if it has one."""
    return _BY_NUMPY_NAME.get(getattr(dtype, "name", ""), (0, str(dtype)))[1]


def element_type(dtype: np.dtype[Any] | None) -> int:
    """ONNX's number for a type, or 0 if onnxruntime has no such tensors."""
    return 0 if dtype is None else _BY_NUMPY_NAME.get(dtype.name, (0,))[0]


def dtype_of(value: Any) -> np.dtype[Any]:
    """The type of the elements of an OrtValue."""
    return dtype_named(_TYPES[value.data_type()][1])


def is_foreign(array: Any) -> bool:
    is_extended = isinstance(array, np.ndarray) and array.dtype.isbuiltin == _USER_DEFINED
    return is_extended and bool(element_type(array.dtype))


def to_numpy(value: Any) -> Any:
    """The array of an OrtValue. It may be a view of the value's memory."""
    if not isinstance(value, onnxruntime.OrtValue) or not value.is_tensor():
        raise ConfigError(
            f"run_with_ort_values takes OrtValues that hold dense tensors, not {value!r}. "
            "Use `run` for anything else."
        )
    if value.data_type() not in FOREIGN_TYPES or value.device_name() != "cpu":
        return value.numpy()
    array = np.empty(value.shape(), dtype_of(value))
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def to_ort_value(array: Any) -> Any:
    try:
        array = np.require(array, requirements="C") if isinstance(array, np.ndarray) else array
        if is_foreign(array):
            bits, number = array.view(f"u{array.itemsize}"), element_type(array.dtype)
            return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, number)
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    except unless_signalled(Exception) as error:
        # Its type depends on the value and on the version.
        raise ConfigError(
            "run_with_ort_values can only return numeric tensors. Use `run` for this output."
        ) from error
