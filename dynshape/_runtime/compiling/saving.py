"""Copying compiled graphs from the cache into a folder that needs neither cache nor model.

KEY.onnx      a static graph
KEY/          an EPContext model with its code, or a static graph's providers' own caches
weights/      the tensors of all the `KEY.onnx` files, each once
"""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto, TensorProto

from dynshape._errors import ProviderError
from dynshape._model import Model
from dynshape._model.external import embed, point, reference_of
from dynshape._model.files import digest
from dynshape._model.model import copy_of, may_hold_sizes
from dynshape._model.storage import Extent
from dynshape._runtime.cache.cache import Cache
from dynshape._runtime.cache.entry import Entry
from dynshape._runtime.cache.store import FOLDER, SMALLEST, Store
from dynshape._runtime.compiling.caching import GRAPH, Caching
from dynshape._runtime.compiling.compilation import Compilation
from dynshape._runtime.compiling.linking import graph_in_group
from dynshape._runtime.job import Saved
from dynshape._runtime.providers.spec import Form

_SMALL, _ALIGNMENT = f"{FOLDER}/small", 64
_LEAST_SHARED = 256  # Bytes. Shape inference may need to read a smaller tensor.
_NAME_LENGTH = 16  # Of a key. Paths on Windows must be short.


class Weights:
    """Saves graphs of one model, with each of their tensors once in the folder beside them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # By folder, and by the model's own data or a hash of any other.
        self._saved: dict[tuple[Path, Extent | str], dict[str, str]] = {}

    def save(self, proto: ModelProto, path: Path) -> None:
        proto = copy_of(proto)
        stubs = {stub.name: extent for stub, extent in self._model.stubs(proto)}
        for tensor in proto.graph.initializer:
            data = stubs.get(tensor.name) or Extent.of(tensor.raw_data)
            if data.length < _LEAST_SHARED or may_hold_sizes(tensor):
                if tensor.name in stubs:
                    embed(tensor, data)
                continue
            key = path.parent, data if tensor.name in stubs else digest([data])
            if key not in self._saved:
                self._saved[key] = _stored(tensor, data, path.parent)
            point(tensor, **self._saved[key])
        path.write_bytes(proto.SerializeToString())


def _stored(tensor: TensorProto, data: Extent, folder: Path) -> dict[str, str]:
    """Write a tensor's data, and return where it lies. The small ones share a file."""
    if data.length >= SMALLEST:
        Store(folder).add(tensor, data, {}, write_in=folder)
        return reference_of(tensor)
    (folder / FOLDER).mkdir(exist_ok=True)
    with (folder / _SMALL).open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        file.write(data.view())
    return {"location": _SMALL, "offset": str(offset), "length": str(data.length)}


def save(
    caching: Caching | None, weights: Weights, compilation: Compilation, folder: Path
) -> Saved:
    """Save a bucket. If the cache lacks it, the provider will compile it when it is loaded."""
    proto, key = compilation.build()[0], compilation.key
    name, entry = key[:_NAME_LENGTH], caching.cache.find(key) if caching else None
    saved = Saved(compilation.label, key, Form.STATIC.value, f"{name}.onnx")
    folder.mkdir(parents=True, exist_ok=True)
    if caching and entry:
        source = caching.cache.root / entry.folder
        saved = replace(saved, placement=entry.placement, verdict=caching.verdict(key))
        if entry.form == Form.CONTEXT:
            shutil.copytree(source, folder / name, dirs_exist_ok=True)
            return replace(saved, form=entry.form, graph=f"{name}/{GRAPH}")
        if entry.files.keys() - {GRAPH}:
            others = shutil.ignore_patterns(GRAPH)
            shutil.copytree(source, folder / name, ignore=others, dirs_exist_ok=True)
            saved = replace(saved, home=name)
    weights.save(proto, folder / saved.graph)
    return replace(saved, operators=sorted({node.op_type for node in proto.graph.node}))


def save_linked(caching: Caching, members: Sequence[Compilation], folder: Path) -> list[Saved]:
    entry = _entry(caching.cache, caching.link(members))
    name = Path(entry.key[:_NAME_LENGTH])
    shutil.copytree(caching.cache.root / entry.folder, folder / name, dirs_exist_ok=True)
    files = [graph_in_group(name, each.key).as_posix() for each in members]
    return [
        Saved(each.label, each.key, entry.form, file, verdict=caching.verdict(each.key))
        for each, file in zip(members, files, strict=True)
    ]


def _entry(cache: Cache, key: str) -> Entry:
    if (entry := cache.find(key)) is None:
        raise ProviderError(f"The compiled graph could not be kept in the cache {cache.folder}.")
    return entry
