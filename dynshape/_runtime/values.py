"""Arrays and OrtValues, including the types that numpy has only through ml_dtypes."""

import ctypes
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from dynshape._errors import ConfigError

# onnxruntime takes and gives these only as OrtValues.
_FOREIGN = {
    helper.tensor_dtype_to_np_dtype(number): number
    for name, number in TensorProto.DataType.items()
    if name.startswith(("BFLOAT", "FLOAT8"))
}
FOREIGN_TYPES = {f"tensor({TensorProto.DataType.Name(n).lower()})" for n in _FOREIGN.values()}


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
    array = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def to_ort_value(array: Any) -> Any:
    try:
        array = np.require(array, requirements="C") if isinstance(array, np.ndarray) else array
        if is_foreign(array):
            bits, number = array.view(f"u{array.itemsize}"), _FOREIGN[array.dtype]
            return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, number)
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    except Exception as error:  # Its type depends on the value and on the version.
        raise ConfigError(
            "run_with_ort_values can only return numeric tensors. Use `run` for this output."
        ) from error
