"""A loaded model."""

import math
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from dynshape._errors import ConfigError
from dynshape._model import wire
from dynshape._model.external import append, embed, is_external, point, reference_of
from dynshape._model.files import digest
from dynshape._model.storage import Extent, OpenFile
from dynshape._writing import replacing

# protobuf stops at 2 GiB. The rest is room for the framing of the tensors.
_PROTOBUF_LIMIT = (2 << 30) - (16 << 20)


def stub_location(name: str) -> str:
    """The location of a stub. ONNX's checker takes one that starts with # to be in memory."""
    return f"#{name}"


class Model:
    """A normalised graph whose large initializers are stubs, and the data behind them.

    A stub has a name, dims and a type, so graphs that are derived from `proto` are cheap to make
    and to copy whatever the size of the weights. `source` is an absolute path, or bytes.
    """

    def __init__(self, proto: ModelProto, weights: dict[str, Extent], source: str | bytes) -> None:
        self.proto = proto
        self.original = proto  # The graph that was loaded, if this one is derived from it.
        self.source = source
        self._weights = {stub_location(name): extent for name, extent in weights.items()}
        self._initializers = {tensor.name: tensor for tensor in proto.graph.initializer}

    def derived(self, proto: ModelProto) -> "Model":
        """A model of another graph, whose stubs are this one's."""
        weights = {tensor.name: extent for tensor, extent in self.stubs(proto)}
        model = Model(proto, weights, self.source)
        model.original = self.original
        return model

    def array(self, name: str) -> NDArray[Any]:
        """The value of an initializer of the main graph. It may be read-only."""
        tensor = self._initializers[name]
        if is_external(tensor):
            extent = self._extent(tensor)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if extent.length == dtype.itemsize * math.prod(tensor.dims):
                return np.frombuffer(extent.view(), dtype).reshape(tensor.dims)
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type)
            embed(tensor, extent)  # Several elements to a byte: ONNX unpacks them.
        return numpy_helper.to_array(tensor)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the graph and the weights, wherever they are stored."""
        graph = Extent.of(self.proto.SerializeToString(deterministic=True))
        return digest([graph, *(extent for _, extent in self.stubs(self.proto))])

    def stubs(self, proto: ModelProto) -> Iterator[tuple[TensorProto, Extent]]:
        """Each stub of a graph derived from this model, with its data."""
        for tensor in proto.graph.initializer:
            if is_external(tensor):
                yield tensor, self._extent(tensor)

    def weight_bytes(self, proto: ModelProto) -> int:
        return sum(extent.length for _, extent in self.stubs(proto))

    def fits_one_file(self, proto: ModelProto) -> bool:
        return proto.ByteSize() + self.weight_bytes(proto) < _PROTOBUF_LIMIT

    def data_file(self, extent: Extent) -> Path | None:
        """The external data file that holds `extent`, if it is large and still in its place."""
        file = extent.holder
        if isinstance(file, OpenFile) and str(file.path) != self.source and file.is_in_place():
            file.check()
            return file.path
        return None

    def serialize(
        self, proto: ModelProto, elsewhere: Mapping[str, TensorProto] | None = None
    ) -> bytes:
        """A derived graph with its weights inside, but for stubs that `elsewhere` replaces."""
        elsewhere = elsewhere or {}
        rest = copy_of(proto)
        del rest.graph.initializer[:]
        inside = []
        for tensor in proto.graph.initializer:
            if not is_external(tensor):
                rest.graph.initializer.append(tensor)
            elif tensor.name in elsewhere:
                rest.graph.initializer.append(elsewhere[tensor.name])
            else:
                inside.append((_bare(tensor), self._extent(tensor)))
        if sum(extent.length for _, extent in inside) >= _PROTOBUF_LIMIT:
            raise ConfigError(
                "The model is over 2 GB, and its external data was moved or deleted after it was "
                "loaded, or lies in very many small files. Save it with one data file, and leave "
                "that in place while the session is in use."
            )
        # One mapping for each file, since every mapping holds a file descriptor.
        holders = {id(extent.holder): extent.holder for _, extent in inside}
        views = {key: Extent.of(holder).view() for key, holder in holders.items()}
        return wire.join(
            rest, ((t, views[id(e.holder)][e.offset :][: e.length]) for t, e in inside)
        )

    def link(self, proto: ModelProto) -> tuple[bytes, Path | None]:
        """A derived graph that refers to the model's own data files, and the folder they are in.

        Weights that lie in no such file are inside the graph.
        """
        found = [
            (_bare(tensor), extent, file)
            for tensor, extent in self.stubs(proto)
            if not may_hold_sizes(tensor) and (file := self.data_file(extent))
        ]
        if not found:
            return self.serialize(proto), None
        folder = Path(os.path.commonpath({file.parent for _, _, file in found}))
        for tensor, extent, file in found:
            location = file.relative_to(folder).as_posix()
            point(tensor, location=location, offset=extent.offset, length=extent.length)
        return self.serialize(proto, {tensor.name: tensor for tensor, _, _ in found}), folder

    def write_weights(self, proto: ModelProto, path: Path, location: str) -> ModelProto:
        """Write the weights of a derived graph. Returns a graph that finds them at `location`."""
        proto = copy_of(proto)
        with path.open("wb") as file:
            for tensor, extent in self.stubs(proto):
                offset = append(file, extent.view())
                point(tensor, location=location, offset=offset, length=extent.length)
        return proto

    def save(self, proto: ModelProto, path: str | os.PathLike[str]) -> None:
        """Write a derived graph: self-contained if it fits, else with `<path>.data` beside it."""
        with replacing(Path(path)) as graph:
            if self.fits_one_file(proto):
                # Not `serialize`: other tools should find one graph field, as they expect.
                proto = ModelProto.FromString(self.serialize(proto))
            else:
                data = Path(f"{os.fspath(path)}.data")
                with replacing(data) as weights:
                    proto = self.write_weights(proto, weights, data.name)
            graph.write_bytes(proto.SerializeToString())

    def close(self) -> None:
        """Let go of the files. Arrays that were handed out stay valid."""
        for extent in self._weights.values():
            if isinstance(extent.holder, OpenFile):
                extent.holder.close()

    def _extent(self, stub: TensorProto) -> Extent:
        return self._weights[reference_of(stub)["location"]]


def _bare(tensor: TensorProto) -> TensorProto:
    return TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)


def may_hold_sizes(tensor: TensorProto) -> bool:
    """Whether shape inference may need a tensor's values. It cannot read external ones."""
    return tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1 and tensor.dims[0] < 8192


def copy_of(proto: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(proto)
    return copy
