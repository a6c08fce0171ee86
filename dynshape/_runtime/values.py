"""Arrays and OrtValues, including the types that numpy has only through ml_dtypes."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime

from dynshape._errors import ConfigError
from dynshape._signals import unless_signalled

# ONNX's element types, by the name that onnxruntime gives them: ONNX's number and numpy's type.
_NATIVE: dict[str, tuple[int, Any]] = {
    "float": (1, np.float32),
    "uint8": (2, np.uint8),
    "int8": (3, np.int8),
    "uint16": (4, np.uint16),
    "int16": (5, np.int16),
    "int32": (6, np.int32),
    "int64": (7, np.int64),
    "string": (8, np.object_),
    "bool": (9, np.bool_),
    "float16": (10, np.float16),
    "double": (11, np.float64),
    "uint32": (12, np.uint32),
    "uint64": (13, np.uint64),
    "complex64": (14, np.complex64),
    "complex128": (15, np.complex128),
}
# onnxruntime takes and gives these only as OrtValues.
_EXTENDED: dict[str, tuple[int, Any]] = {
    "bfloat16": (16, ml_dtypes.bfloat16),
    "float8e4m3fn": (17, ml_dtypes.float8_e4m3fn),
    "float8e4m3fnuz": (18, ml_dtypes.float8_e4m3fnuz),
    "float8e5m2": (19, ml_dtypes.float8_e5m2),
    "float8e5m2fnuz": (20, ml_dtypes.float8_e5m2fnuz),
    "float8e8m0": (24, ml_dtypes.float8_e8m0fnu),
}
DTYPES: dict[str, np.dtype[Any]] = {
    f"tensor({name})": np.dtype(kind) for name, (_, kind) in (_NATIVE | _EXTENDED).items()
}
ELEMENT_TYPES = {np.dtype(kind): number for number, kind in (_NATIVE | _EXTENDED).values()}
FOREIGN_TYPES = {f"tensor({name})" for name in _EXTENDED}
_FOREIGN = {np.dtype(kind): number for number, kind in _EXTENDED.values()}


def dtype_of(value: Any) -> np.dtype[Any]:
    """The type of the elements of an OrtValue."""
    return DTYPES[value.data_type()]


def is_foreign(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype in _FOREIGN


def to_numpy(value: Any) -> Any:
    """It may be a view of the value's memory."""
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
            bits, number = array.view(f"u{array.itemsize}"), _FOREIGN[array.dtype]
            return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, number)
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    except unless_signalled(
        Exception
    ) as error:  # Its type depends on the value and on the version.
        raise ConfigError(
            "run_with_ort_values can only return numeric tensors. Use `run` for this output."
        ) from error
