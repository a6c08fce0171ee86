"""Copying compiled graphs from the cache into a folder that needs neither cache nor model.

KEY.onnx      a graph in the optimised or the static form
KEY/          an EPContext model with its code, or a static graph's providers' own caches
weights/      the large tensors of all the `KEY.onnx` files, each once
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from onnx import TensorProto

from dynshape._errors import ProviderError
from dynshape._model import Model
from dynshape._runtime.cache.cache import Cache
from dynshape._runtime.cache.entry import Entry
from dynshape._runtime.cache.store import SMALLEST, Store
from dynshape._runtime.compiling.caching import GRAPH, Caching
from dynshape._runtime.compiling.compilation import Compilation
from dynshape._runtime.compiling.linking import graph_in_group
from dynshape._runtime.job import Saved
from dynshape._runtime.providers.spec import Form

_NAME_LENGTH = 16  # Of a key. Paths on Windows must be short.


def save(caching: Caching, model: Model, compilation: Compilation, folder: Path) -> Saved:
    cache = caching.cache
    entry, name = _entry(cache, compilation.key), compilation.key[:_NAME_LENGTH]
    source, store = cache.root / entry.folder, Store(folder)
    graph, home, operators = f"{name}.onnx", "", []
    folder.mkdir(parents=True, exist_ok=True)
    if entry.form == Form.CONTEXT:
        graph = f"{name}/{GRAPH}"
        shutil.copytree(source, folder / name, dirs_exist_ok=True)
    elif entry.form == Form.OPTIMIZED:
        shutil.copyfile(source / GRAPH, folder / graph)
        for weight in (each for each in entry.weights if not (store.folder / each).exists()):
            store.folder.mkdir(exist_ok=True)
            shutil.copyfile(cache.store.folder / weight, store.folder / weight)
    else:
        proto, stored = compilation.build()[0], {}
        for stub, extent in model.stubs(proto):
            if extent.length >= SMALLEST:
                stored[stub.name] = TensorProto.FromString(stub.SerializeToString())
                store.add(stored[stub.name], extent, {}, drafts=folder)
        (folder / graph).write_bytes(model.serialize(proto, stored))
        operators = sorted({node.op_type for node in proto.graph.node})
        if entry.files.keys() - {GRAPH}:
            home, others = name, shutil.ignore_patterns(GRAPH)
            shutil.copytree(source, folder / home, ignore=others, dirs_exist_ok=True)
    return Saved(
        compilation.label,
        entry.key,
        entry.form,
        graph,
        home,
        operators,
        entry.placement,
        caching.verdict(entry.key),
    )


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
