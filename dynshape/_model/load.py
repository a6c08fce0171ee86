"""From a path, bytes or a proto to a `Model`."""

import math
import os
import sys
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from dynshape._errors import ConfigError
from dynshape._model.external import DataFolder, embed, is_external, point
from dynshape._model.model import Model, stub_location
from dynshape._model.normalize import normalize
from dynshape._model.storage import Extent
from dynshape._model.traverse import all_tensors
from dynshape._model.wire import skim
from dynshape._signals import unless_signalled

# Tensors up to this many bytes stay in the graph, where shape inference can read them.
INLINE_LIMIT = 1024

_PACKED_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4}
_PACKED_BITS |= {"FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


def load_model(
    source: str | os.PathLike[str] | bytes | ModelProto, data_folder: str | None = None
) -> Model:
    """Load and normalise a model. Raises ConfigError if it cannot be used.

    `data_folder` holds the external data of a model that is given in memory.
    """
    origin = _origin(source)
    path = Path(origin) if isinstance(origin, str) else None
    name = f"The model {path}" if path else "The model"
    try:
        file = Extent.of(origin) if isinstance(origin, bytes) else _read(Path(origin))
    except unless_signalled(OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"{name} cannot be read: {cause}. Pass an .onnx file.") from error
    try:
        return _parse(file, origin, DataFolder(path, data_folder))
    except ConfigError:
        raise
    except unless_signalled(
        DecodeError, ValueError, RuntimeError, onnx.checker.ValidationError
    ) as error:
        raise ConfigError(f"{name} is not valid ONNX: {_diagnose(file, error)}") from error


def _read(path: Path) -> Extent:
    # Windows could neither replace nor delete the model while a session held it open.
    return Extent.of(path.read_bytes()) if sys.platform == "win32" else Extent.of_file(path)


def _origin(source: object) -> str | bytes:
    if isinstance(source, ModelProto):
        try:
            return source.SerializeToString()
        except unless_signalled(Exception) as error:  # protobuf's back ends disagree on the type.
            raise ConfigError(
                f"The model cannot be serialised: {error}. If it is over 2 GB, save it with "
                "external data and pass its path."
            ) from error
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        return str(Path(os.fsdecode(source)).absolute())
    raise ConfigError(
        f"The model must be a path, bytes or an onnx.ModelProto, not {type(source).__name__}."
    )


def _parse(file: Extent, origin: str | bytes, folder: DataFolder) -> Model:
    proto, skipped = skim(file, INLINE_LIMIT)
    if not proto.graph.output or not proto.opset_import:
        raise ValueError("it has no graph with outputs, or names no operator set")
    weights = {
        tensor.name: skipped[index]
        for index, tensor in enumerate(proto.graph.initializer)
        if index in skipped and not is_external(tensor)
    }
    proto = normalize(proto)
    for tensor in proto.graph.initializer:
        if tensor.data_type == TensorProto.STRING or (size := _byte_size(tensor)) <= INLINE_LIMIT:
            if tensor.name in weights:
                raise ValueError(f"the tensor {tensor.name!r} has more data than its shape holds")
            continue
        if tensor.name not in weights:
            weights[tensor.name] = (
                folder.find(tensor, size) if is_external(tensor) else Extent.of(_raw_data(tensor))
            )
        if (length := weights[tensor.name].length) != size:
            raise ValueError(f"the tensor {tensor.name!r} has {length} bytes instead of {size}")
        point(tensor, location=stub_location(tensor.name))
    stubs = len(proto.graph.initializer)
    for index, tensor in enumerate(all_tensors(proto)):
        if is_external(tensor) and not (index < stubs and tensor.name in weights):
            embed(tensor, folder.find(tensor, _byte_size(tensor)))
    # A message never frees what was removed from it, so start a new one.
    return Model(ModelProto.FromString(proto.SerializeToString()), weights, origin)


def _byte_size(tensor: TensorProto) -> int:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"the tensor {tensor.name!r} has the unknown type {tensor.data_type}")
    if any(size < 0 for size in tensor.dims):
        raise ValueError(f"the tensor {tensor.name!r} has a negative size")
    bits = _PACKED_BITS.get(
        TensorProto.DataType.Name(tensor.data_type),
        8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize,
    )
    return (math.prod(tensor.dims) * bits + 7) // 8


def _raw_data(tensor: TensorProto) -> bytes:
    return tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data


def _diagnose(file: Extent, error: Exception) -> str:
    head = bytes(file.view()[:64])
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`."
    if head[4:8] == b"ORTM":
        return "it is in onnxruntime's own format. Pass the .onnx file that it was made from."
    return f"{error if head else 'it is empty'}. Export or download it again."
