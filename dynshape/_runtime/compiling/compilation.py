"""One bucket of a model on its way to a session: its static graph, and the key of that graph."""

from pathlib import Path
from typing import Any

from onnx import ModelProto

from dynshape._model import Model
from dynshape._model.files import digest, digest_of_json
from dynshape._model.model import copy_of
from dynshape._model.storage import Extent
from dynshape._runtime.compiling.fitting import fitted
from dynshape._runtime.compiling.weights import is_precompiled, linked
from dynshape._runtime.factory import Factory
from dynshape._runtime.job import Job
from dynshape._runtime.opening import Opening


class Compilation(Opening):
    """A bucket that is being compiled. `key` is a hash of its static graph and its `context`.

    So the key does not depend on dynshape's version. It is read from a note of the cache, or is
    computed when the graph is built.
    """

    def __init__(self, job: Job, context: str, model: Model, factory: Factory) -> None:
        super().__init__(factory, job.label, precompiled=is_precompiled(model.proto))
        self.job = job
        self._context = context
        self._model = model
        self._built: tuple[ModelProto, dict[str, Any]] | None = None

    def build(self) -> tuple[ModelProto, dict[str, Any]]:
        """The static graph and its description, made at most once."""
        if self._built is None:
            proto, description = self.job.build()
            proto = copy_of(proto)
            # Some providers name their files after the graph, and ignore its weights.
            proto.graph.name = f"dynshape_{self._hash(proto)[:20]}"
            for provider in self._factory.providers:
                proto = fitted(proto, provider)
            self.key = self._hash(proto)
            self._built = proto, description
        return self._built

    def open_static(self, proto: ModelProto, entry: Path | None = None, **entries: object) -> Any:
        graph, needed = linked(self._model, proto)
        operators = {node.op_type for node in proto.graph.node}
        return self.opener(entry, operators)(graph, needed | entries)

    def _hash(self, proto: ModelProto) -> str:
        graph = digest([Extent.of(proto.SerializeToString(deterministic=True))])
        return digest_of_json([self._context, graph])
