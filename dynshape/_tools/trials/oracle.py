"""Plain onnxruntime on the CPU, on unpadded requests."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from dynshape._compile.passes import Tensor
from dynshape._errors import ProviderError
from dynshape._model import Model
from dynshape._model.model import copy_of
from dynshape._runtime import RUN_ERRORS, Backend, Run, onnxruntime_module, quietly
from dynshape._tools.trials.compare import compared
from dynshape._tools.trials.inputs import Feeds
from dynshape._tools.trials.noise import shaken, shakes

Answer = dict[str, Any]

REJECTIONS: tuple[type[Exception], ...] = (*RUN_ERRORS, RuntimeError, ProviderError)
_NOISE_MARGIN = 4  # Two samples of one rounding noise can be this far apart.
_REPEATS, _MOST_SHAKES = 3, 8


class Oracle:
    """Its answers hold the model's outputs, and the inner tensors named in `watched`.

    `backend` brings the caller's session options, which may add operators or weights.
    `facts` has the types of inner tensors, for `noise`.
    """

    def __init__(
        self,
        model: Model,
        backend: Backend | None = None,
        watched: Sequence[str] = (),
        facts: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._model, self._backend, self._facts = model, backend or Backend(model), facts or {}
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

    def random(self, feeds: Feeds, answer: Answer, names: Iterable[str]) -> set[str]:
        """Those of `names` that come out otherwise when the request is repeated."""
        steady, found = {*names}, set[str]()
        for _ in range(_REPEATS):
            again = self.answer(feeds) if steady else {}
            found |= {name for name in steady if compared(again[name], answer[name], None)[1]}
            steady -= found
        return found

    def noise(self, feeds: Feeds, answer: Answer, errors: Mapping[str, float]) -> dict[str, float]:
        """The error to allow in each output that has one: how far onnxruntime is from itself."""
        noise = dict.fromkeys(errors, 0.0)
        for shake in shakes(_MOST_SHAKES):
            if all(errors[name] <= noise[name] for name in errors):
                break
            try:
                results = self._rounding_otherwise([*errors], feeds | shake, quietly())
            except REJECTIONS:
                break
            for name, result in zip(errors, results, strict=True):
                own = _NOISE_MARGIN * compared(result, answer[name], None)[0]
                noise[name] = max(noise[name], own)
        return noise

    @cached_property
    def _rounding_otherwise(self) -> Run:
        runtime = onnxruntime_module()
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        return Backend(self._model, options).on_cpu(shaken(self._model, self._facts))
