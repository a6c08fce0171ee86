"""A loaded model."""

import hashlib
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from dynshape._model.external import embed, is_external, point, reference_of
from dynshape._model.storage import Extent, OpenFile

# protobuf stops at 2 GiB. The rest is room for the framing of the tensors.
_PROTOBUF_LIMIT = (2 << 30) - (16 << 20)
_ALIGNMENT = 4096


def stub_location(name: str) -> str:
    """To ONNX's checker, a location that starts with # is in memory."""
    return f"#{name}"


class Model:
    """A normalised graph whose large initializers are stubs, and the data behind them.

    A stub has a name, dims and a type, so graphs that are derived from `proto` are cheap to make
    and to copy whatever the size of the weights. `source` is an absolute path, or bytes.
    """

    def __init__(self, proto: ModelProto, weights: dict[str, Extent], source: str | bytes) -> None:
        self.proto = proto
        self.source = source
        self._weights = {stub_location(name): extent for name, extent in weights.items()}
        self._initializers = {tensor.name: tensor for tensor in proto.graph.initializer}

    def array(self, name: str) -> NDArray[Any]:
        """The value of an initializer of the main graph. It may be read-only."""
        tensor = self._initializers[name]
        if is_external(tensor):
            extent = self._extent(tensor)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if extent.length == dtype.itemsize * np.prod(tensor.dims):
                return np.frombuffer(extent.view(), dtype).reshape(tensor.dims)
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type)
            embed(tensor, extent)  # Several elements to a byte: ONNX unpacks them.
        return numpy_helper.to_array(tensor)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the graph and the weights, wherever they are stored."""
        digest = hashlib.sha256(self.proto.SerializeToString(deterministic=True))
        for _, extent in self.stubs(self.proto):
            digest.update(extent.view())
        return digest.hexdigest()

    def stubs(self, proto: ModelProto) -> Iterator[tuple[TensorProto, Extent]]:
        """Each stub of a graph derived from this model, with its data."""
        for tensor in proto.graph.initializer:
            if is_external(tensor):
                yield tensor, self._extent(tensor)

    def weight_bytes(self, proto: ModelProto) -> int:
        return sum(extent.length for _, extent in self.stubs(proto))

    def fits_one_file(self, proto: ModelProto) -> bool:
        return proto.ByteSize() + self.weight_bytes(proto) < _PROTOBUF_LIMIT

    def serialize(self, proto: ModelProto) -> bytes:
        """A derived graph with its weights inside. It must fit one file."""
        whole = copy_of(proto)
        for tensor, extent in self.stubs(whole):
            embed(tensor, extent)
        return whole.SerializeToString()

    def save(self, proto: ModelProto, path: str | os.PathLike[str]) -> None:
        """Write a derived graph: self-contained if it fits, else with `<path>.data` beside it."""
        path = Path(path)
        files = {}
        try:
            # The target may be the very file that the weights are read from.
            files[path] = path.with_name(f".{path.name}.{os.getpid()}")
            if self.fits_one_file(proto):
                files[path].write_bytes(self.serialize(proto))
            else:
                data = path.with_name(f"{path.name}.data")
                files[data] = data.with_name(f".{data.name}.{os.getpid()}")
                proto = copy_of(proto)
                with files[data].open("wb") as file:
                    for tensor, extent in self.stubs(proto):
                        offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                        file.write(extent.view())
                        point(tensor, location=data.name, offset=offset, length=extent.length)
                files[path].write_bytes(proto.SerializeToString())
            for target, draft in files.items():
                draft.replace(target)
        finally:
            for draft in files.values():
                draft.unlink(missing_ok=True)

    def close(self) -> None:
        """Let go of the files. Arrays that were handed out stay valid."""
        for extent in self._weights.values():
            if isinstance(extent.holder, OpenFile):
                extent.holder.close()

    def _extent(self, stub: TensorProto) -> Extent:
        return self._weights[reference_of(stub)["location"]]


def copy_of(proto: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(proto)
    return copy
