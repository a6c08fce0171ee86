"""One copy of the weights for all the buckets on the CPU provider.

Its kernels pack each weight into a layout of their own, so mapping the model's file shares too
little. But onnxruntime can export an optimised graph with its packed weights, and then maps them
where it would have kept its own.
"""

import tempfile
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto

from dynshape._errors import logger
from dynshape._model import Model
from dynshape._model.external import is_external
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._runtime import fork, memory
from dynshape._runtime.cache.scratch import Scratch
from dynshape._runtime.cache.store import SMALLEST, Store, file_of
from dynshape._runtime.compiling.weights import FILE_ERRORS, linked
from dynshape._runtime.job import Open, Opened, Placement
from dynshape._runtime.ort import DATA_FOLDER, native, placement_of
from dynshape._signals import unless_signalled

log = logger(__name__)

_WORTH_SHARING = 8 << 20
_LOOKUPS = ("Gather", "GatherBlockQuantized")
_EXPORTED = "exported.data"
_EXPORT = {
    "session.optimized_model_external_initializers_file_name": _EXPORTED,
    "session.optimized_model_external_initializers_min_size_in_bytes": SMALLEST,
    "session.save_external_prepacked_constant_initializers": 1,
}


def is_worth_sharing(model: Model, proto: ModelProto) -> bool:
    """Whether each bucket would copy many weights. Tables in external files are only mapped."""
    computed_with = {
        name
        for node in all_nodes(proto.graph.node)
        for name in node.input[node.op_type in _LOOKUPS :]
    }
    private = (
        extent.length
        for tensor, extent in model.stubs(proto)
        if tensor.name in computed_with or not model.data_file(extent)
    )
    return sum(private) >= _WORTH_SHARING


def is_shared_already(model: Model, proto: ModelProto) -> bool:
    return model.weight_bytes(proto) >= _WORTH_SHARING and not is_worth_sharing(model, proto)


class Optimizer:
    """Makes optimised graphs whose weights lie in a store."""

    def __init__(self, model: Model, store: Store) -> None:
        self._model = model
        self._store = store
        # The model's weights that an export left unchanged. They need not be exported again.
        self._stored: dict[str, TensorProto] = {}

    def optimize(
        self, proto: ModelProto, open_: Open, folder: Path
    ) -> tuple[ModelProto, Placement]:
        """The optimised graph and its placement. `folder` is used for work, and left empty."""
        shortcut = self.link(proto)
        graph, entries = shortcut or linked(self._model, proto)
        output, exported = folder / "optimized.onnx", folder / _EXPORTED
        placement = placement_of(
            open_(
                graph,
                entries if shortcut else entries | _EXPORT,
                optimized_model_filepath=str(output),
                enable_profiling=False,
                log_severity_level=3,  # It warns that the graph suits only this processor.
            )
        )
        del graph
        optimized = ModelProto.FromString(output.read_bytes())
        _drop_repeats(optimized)
        self._store.take(optimized, exported)
        output.unlink()
        exported.unlink(missing_ok=True)
        if not shortcut:
            self._remember(proto, optimized)
            if self._model.weight_bytes(proto) >= _WORTH_SHARING:
                memory.return_free()
        return optimized, placement

    def open(self, optimized: bytes, open_: Open) -> Any:
        level = native.GraphOptimizationLevel.ORT_DISABLE_ALL
        return open_(optimized, {DATA_FOLDER: self._store.root}, graph_optimization_level=level)

    def link(self, proto: ModelProto) -> tuple[bytes, dict[str, object]] | None:
        """The graph as it is, with its weights in the store, if nearly all of them are there."""
        stored = {name: t for name, t in self._stored.items() if self._store.holds(file_of(t))}
        rest = sum(e.length for t, e in self._model.stubs(proto) if t.name not in stored)
        if not stored or rest > self._model.weight_bytes(proto) // 10:
            return None
        return self._model.serialize(proto, stored), {DATA_FOLDER: self._store.root}

    def _remember(self, proto: ModelProto, optimized: ModelProto) -> None:
        # Some optimisations change a weight and keep its name.
        kept = {t.name: t for t in optimized.graph.initializer if is_external(t)}
        self._stored = {
            stub.name: TensorProto.FromString(tensor.SerializeToString())
            for stub, extent in self._model.stubs(proto)
            if (tensor := kept.get(stub.name))
            and (tensor.dims, tensor.data_type) == (stub.dims, stub.data_type)
            and self._store.has_same(tensor, extent)
        }


class WeightSharing:
    """Shares weights where there is no cache to hold them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._lock = fork.lock()
        self._buckets = 0
        self._scratch: Scratch | None = None
        self._optimizer: Optimizer | None = None
        self._ended = False

    def open(self, proto: ModelProto, open_: Open) -> Opened | None:
        """A session on shared weights. None if there is nothing to gain, or no way to."""
        try:
            if not is_worth_sharing(self._model, proto) or not (started := self._start()):
                return None
            scratch, optimizer = started
            if shortcut := optimizer.link(proto):
                session = open_(*shortcut)
                return Opened(session, placement_of(session))
            with tempfile.TemporaryDirectory(dir=scratch.path) as folder:
                optimized, placement = optimizer.optimize(proto, open_, Path(folder))
            return Opened(optimizer.open(optimized.SerializeToString(), open_), placement)
        except unless_signalled(*FILE_ERRORS) as error:
            log.info("This bucket keeps its own copy of the weights: %s", error)
            return None

    def close(self) -> None:
        with self._lock:
            self._ended = True
            if self._scratch:
                self._scratch.close()

    def _start(self) -> tuple[Scratch, Optimizer] | None:
        with self._lock:
            self._buckets += 1
            if self._ended or self._buckets == 1:  # A lone bucket has nobody to share with.
                return None
            if not self._scratch or not self._optimizer:
                # The export and the store each hold the weights twice: as given, and packed.
                self._scratch = Scratch(4 * self._model.weight_bytes(self._model.proto))
                self._optimizer = Optimizer(self._model, Store(self._scratch.path))
            return self._scratch, self._optimizer


def _drop_repeats(exported: ModelProto) -> None:
    """onnxruntime 1.24 writes a subgraph's initializers twice. The second are the exported ones."""
    for node in all_nodes(exported.graph.node):
        for body in subgraphs(node):
            last = {tensor.name: index for index, tensor in enumerate(body.initializer)}
            for index in reversed(range(len(body.initializer))):
                if last[body.initializer[index].name] != index:
                    del body.initializer[index]
