"""Weights in files named by their content, so that every bucket maps the same pages."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from onnx import ModelProto, TensorProto

from dynshape._model.external import append, is_external, point, reference_of
from dynshape._model.files import digest, digest_of_file
from dynshape._model.storage import Extent
from dynshape._model.traverse import all_tensors
from dynshape._signals import unless_signalled
from dynshape._writing import temporary_in

FOLDER = "weights"
NAME = re.compile(r"[0-9a-f]{40}")
# A smaller tensor is not worth a file, and shape inference may need to read it.
SMALLEST = 64 << 10


class Store:
    """A file holds one tensor, followed by the forms that onnxruntime's kernels pack it into.

    Graphs refer to the files from `root`, the folder that contains the store's.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folder = root / FOLDER
        self._checked: dict[str, tuple[int, int, int]] = {}

    def holds(self, name: str) -> bool:
        """Whether the file is there and whole. It is read again only if it has changed."""
        path = self.folder / name
        try:
            state = _state(path)
            if self._checked.get(name) != state and digest_of_file(path) != name:
                return False
        except unless_signalled(OSError, ValueError):  # The latter, if it changes while it is read.
            return False
        self._checked[name] = state
        return True

    def take(self, proto: ModelProto, exported: Path) -> None:
        """Move in the tensors that `proto` keeps in the file `exported`, or holds itself."""
        data = Extent.of_file(exported) if exported.exists() else Extent.of(b"")
        for tensor in all_tensors(proto):
            if is_external(tensor) and reference_of(tensor)["location"] == exported.name:
                self.add(tensor, *_parts(tensor, data), write_in=exported.parent)
        for tensor in proto.graph.initializer:
            if math.prod(tensor.dims) >= SMALLEST // 8 and len(raw := tensor.raw_data) >= SMALLEST:
                self.add(tensor, Extent.of(raw), {}, write_in=exported.parent)

    def has_same(self, tensor: TensorProto, data: Extent) -> bool:
        """Whether a stored tensor consists of these very bytes."""
        reference = reference_of(tensor)
        stored = Extent.of_file(self.root / reference["location"]).part(0, int(reference["length"]))
        return stored.length == data.length and digest([stored]) == digest([data])

    def add(
        self, tensor: TensorProto, data: Extent, packed: dict[str, list[Extent]], write_in: Path
    ) -> None:
        """Store the data unless it is here already, and point `tensor` at its file."""
        with temporary_in(write_in) as temporary:
            with temporary.open("wb") as file:
                append(file, data.view())
                forms = {
                    f"prepacked_{index}": "|".join(
                        [key, *(f"{append(file, part.view())};{part.length};0" for part in parts)]
                    )
                    for index, (key, parts) in enumerate(sorted(packed.items()))
                }
            name = digest_of_file(temporary)
            if not self.holds(name):
                self.folder.mkdir(exist_ok=True)
                state = _state(temporary)
                temporary.replace(self.folder / name)
                self._checked[name] = state
        point(tensor, location=f"{FOLDER}/{name}", offset=0, length=data.length, **forms)


def file_of(tensor: TensorProto) -> str:
    return reference_of(tensor)["location"].removeprefix(f"{FOLDER}/")


def files_of(proto: ModelProto) -> Iterator[str]:
    """The files of a store that a graph refers to."""
    return (file_of(tensor) for tensor in all_tensors(proto) if is_external(tensor))


def _parts(tensor: TensorProto, file: Extent) -> tuple[Extent, dict[str, list[Extent]]]:
    """onnxruntime describes each packed form as `key|offset;length;checksum|...`."""

    def part(offset: str, length: str, _checksum: str = "") -> Extent:
        if int(offset) + int(length) > file.length:
            raise OSError("the weights were not written in full")
        return file.part(int(offset), int(length))

    reference = reference_of(tensor)
    forms = [text.split("|") for field, text in reference.items() if field.startswith("prepacked")]
    packed = {key: [part(*blob.split(";")) for blob in blobs] for key, *blobs in forms}
    return part(reference.get("offset", "0"), reference["length"]), packed


def _state(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
