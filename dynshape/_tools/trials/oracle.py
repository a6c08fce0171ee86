"""Plain onnxruntime on the CPU, on unpadded requests."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from dynshape._errors import ProviderError
from dynshape._model import Model
from dynshape._model.model import copy_of
from dynshape._runtime import RUN_ERRORS, Backend, Run, onnxruntime_module, quietly
from dynshape._tools.trials.compare import compared
from dynshape._tools.trials.inputs import Feeds

Answer = dict[str, Any]

REJECTIONS: tuple[type[Exception], ...] = (*RUN_ERRORS, RuntimeError, ProviderError)
_NOISE_MARGIN = 4  # Two samples of one rounding noise can be this far apart.


class Oracle:
    """Its answers hold the model's outputs, and the inner tensors named in `watched`.

    `backend` brings the caller's session options, which may add operators or weights.
    """

    def __init__(
        self, model: Model, backend: Backend | None = None, watched: Sequence[str] = ()
    ) -> None:
        self._model, self._backend = model, backend or Backend(model)
        self.outputs = [value.name for value in model.proto.graph.output]
        self._names = [*dict.fromkeys([*self.outputs, *watched])]
        self.proto = copy_of(model.proto)
        for name in self._names:
            if name not in self.outputs:
                self.proto.graph.output.add(name=name)
        self._run = self._backend.on_cpu(self.proto)

    def watching(self, names: Sequence[str]) -> "Oracle":
        return Oracle(self._model, self._backend, names)

    def answer(self, feeds: Feeds) -> Answer:
        return dict(zip(self._names, self._run(self._names, feeds, quietly()), strict=True))

    def first_accepted(self, attempts: Iterable[Feeds]) -> tuple[Feeds, Answer] | None:
        for feeds in attempts:
            try:
                return feeds, self.answer(feeds)
            except REJECTIONS:
                continue
        return None

    def is_random(self, feeds: Feeds, name: str, wanted: Any) -> bool:
        return any(compared(self.answer(feeds)[name], wanted, None)[1] for _ in range(3))

    def noise(self, feeds: Feeds, name: str, wanted: Any) -> float:
        """The error to allow, given how far onnxruntime is from itself without its optimiser."""
        try:
            (other,) = self._unoptimized([name], feeds, quietly())
        except REJECTIONS:
            return 0.0
        return _NOISE_MARGIN * compared(other, wanted, None)[0]

    @cached_property
    def _unoptimized(self) -> Run:
        runtime = onnxruntime_module()
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        return Backend(self._model, options).on_cpu(self._model.proto)
