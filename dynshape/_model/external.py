"""ONNX's external data: finding it safely, and pointing tensors at it."""

import os
from pathlib import Path
from typing import BinaryIO

from onnx import TensorProto

from dynshape._errors import ConfigError
from dynshape._model.storage import Extent
from dynshape._signals import unless_signalled

_PAGE = 4096


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def reference_of(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def point(tensor: TensorProto, **reference: str | int) -> None:
    """Make `tensor` refer to external data, in place of what it held."""
    tensor.CopyFrom(
        TensorProto(
            name=tensor.name,
            dims=tensor.dims,
            data_type=tensor.data_type,
            data_location=TensorProto.EXTERNAL,
        )
    )
    for key, value in reference.items():
        tensor.external_data.add(key=key, value=str(value))


def append(file: BinaryIO, data: memoryview) -> int:
    """Write `data` at the next page boundary, from where it can be mapped. Returns its offset."""
    offset = file.seek(-file.tell() % _PAGE, os.SEEK_CUR)
    file.write(data)
    return offset


def embed(tensor: TensorProto, data: Extent) -> None:
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    tensor.raw_data = bytes(data.view())


class DataFolder:
    """The data files beside a model, each opened once."""

    def __init__(self, model: Path | None, folder: str | None) -> None:
        self._model = model
        self._folder = model.parent if model else folder and Path(folder).absolute()
        self._files: dict[str, Extent] = {}

    def find(self, tensor: TensorProto, size: int) -> Extent:
        """The `size` bytes that an external tensor refers to."""
        reference = reference_of(tensor)
        location = reference.get("location", "")
        try:
            if location not in self._files:
                self._files[location] = Extent.of_file(self._resolve(location))
            file = self._files[location]
            offset = int(reference.get("offset") or 0)
            if not 0 <= offset <= file.length - size:
                raise ValueError(
                    f"it has {file.length} bytes, and the tensor needs {size} from byte {offset}. "
                    "Copy or download the file again"
                )
            if (length := int(reference.get("length") or 0)) not in (0, size):
                raise ValueError(f"its shape needs {size} bytes, not {length}. Export it again")
        except unless_signalled(OSError, ValueError) as error:
            raise ConfigError(
                f"Cannot read the tensor {tensor.name!r} from the external data file "
                f"{location!r}: {error}."
            ) from error
        return file.part(offset, size)

    def _resolve(self, location: str) -> Path:
        if not (folder := self._folder):
            raise ValueError("a model in memory has no folder. Pass the model's path instead")
        path = (folder / location).resolve()
        # In a Hugging Face snapshot, the model and its data are both links into one other folder.
        homes = [folder.resolve(), *([self._model.resolve().parent] if self._model else [])]
        written = Path(os.path.normpath(folder / location))
        if not written.is_relative_to(os.path.normpath(folder)) or not any(
            map(path.is_relative_to, homes)
        ):
            raise ValueError(f"it lies outside the model's folder. Move it into {folder}")
        if not path.is_file():
            raise ValueError(f"there is no such file in {folder}. Put it beside the model")
        return path
