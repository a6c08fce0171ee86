"""Models of at most one node, with which the runtime questions onnxruntime or moves its memory.

They are written in protobuf's wire format here, since the `onnx` package may not be installed.
The numbers are those of the fields in onnx.proto.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dynshape._runtime.values import element_type

_IR_VERSION, _OPSET = 8, 13


def one_node(op: str, inputs: Mapping[str, Any], shape: tuple[int, ...] | None = None) -> bytes:
    """`result = op(inputs)`. `inputs` holds their types, and the result has the first one's."""
    node = b"".join(_field(1, name) for name in inputs) + _field(2, "result") + _field(4, op)
    declared = b"".join(_field(11, _tensor(name, kind, shape)) for name, kind in inputs.items())
    result = _tensor("result", next(iter(inputs.values())), shape)
    return _model(_field(1, node) + _field(2, op) + declared + _field(12, result))


def no_node() -> bytes:
    """A model that returns its input, so that no provider has anything to compile or to dump."""
    x = _tensor("x", np.float32, (1,))
    return _model(_field(2, "empty") + _field(11, x) + _field(12, x))


def _model(graph: bytes) -> bytes:
    return _field(1, _IR_VERSION) + _field(7, graph) + _field(8, _field(1, "") + _field(2, _OPSET))


def _tensor(name: str, kind: Any, shape: tuple[int, ...] | None) -> bytes:
    tensor_type = _field(1, element_type(np.dtype(kind)))
    if shape is not None:
        tensor_type += _field(2, b"".join(_field(1, _field(1, size)) for size in shape))
    return _field(1, name) + _field(2, _field(1, tensor_type))


def _field(number: int, value: int | str | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
