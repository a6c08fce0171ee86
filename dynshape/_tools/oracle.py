"""Plain onnxruntime on the CPU, on unpadded requests, and how much its own answers vary."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, helper

from dynshape._compile.ir.registry import operator_of
from dynshape._compile.passes import Tensor
from dynshape._compile.planning.reference import returning, rounding_factors, with_other_rounding
from dynshape._compile.rules.halves import mentions_halves
from dynshape._errors import ProviderError
from dynshape._model import Model
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes
from dynshape._runtime import RUN_ERRORS, Run, onnxruntime_module, quietly
from dynshape._runtime.compiling import Backend
from dynshape._tools.requests import Feeds
from dynshape._trials import HALF_TOLERANCE, NOISE_MARGIN, compared

Answer = dict[str, Any]

REJECTIONS: tuple[type[Exception], ...] = (*RUN_ERRORS, RuntimeError, ProviderError)
_REPEATS, _MOST_ROUNDINGS = 3, 8

_NEGLIGIBLE = 1e-30  # A deviation of 0 aborts the process.


class Oracle:
    """Runs the model. An answer holds the model's outputs, and the inner tensors in `watched`.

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
        self.proto = returning(model.proto, self._names)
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
        """For each output in `errors`, how far onnxruntime is from itself under other rounding."""
        noise = dict.fromkeys(errors, 0.0)
        for factors in rounding_factors(_MOST_ROUNDINGS):
            if all(errors[name] <= noise[name] for name in errors):
                break
            try:
                results = self._rounding_otherwise([*errors], feeds | factors, quietly())
            except REJECTIONS:
                break
            for name, result in zip(errors, results, strict=True):
                own = NOISE_MARGIN * compared(result, answer[name], None)[0]
                noise[name] = max(noise[name], own)
        return noise

    @cached_property
    def _rounding_otherwise(self) -> Run:
        runtime = onnxruntime_module()
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        return Backend(self._model, options).on_cpu(
            with_other_rounding(self._model.proto, self._facts)
        )


def tolerance_on_cpu(model: Model) -> float | None:
    """That of float16, even for wider outputs, unless the model only stores weights in it."""
    graph = model.proto.graph
    computed_with = {
        x for node in all_nodes(graph.node) if node.op_type != "Cast" for x in node.input
    }
    weights = (x for x in graph.initializer if x.name in computed_with)
    rest = GraphProto(input=graph.input, node=graph.node, initializer=weights)
    return HALF_TOLERANCE if mentions_halves(rest) else None


def without_randomness(model: Model) -> ModelProto | None:
    """The graph with each random operator narrowed to one value, or None if it has none."""
    proto, changed = copy_of(model.proto), False
    opsets = {each.domain: each.version for each in proto.opset_import}
    for node in all_nodes(proto.graph.node):
        known = operator_of(node, opsets).attributes
        given = {each.name: each.f for each in node.attribute}
        if {"seed", "mean", "scale"} <= known:
            _set(node, mean=given.get("mean", 0) + given.get("scale", 1) / 4, scale=_NEGLIGIBLE)
        elif {"seed", "low", "high"} <= known:
            middle = (given.get("low", 0) + given.get("high", 1)) / 2
            _set(node, low=middle, high=middle)
        else:
            continue
        changed = True
    return proto if changed else None


def _set(node: NodeProto, **values: float) -> None:
    kept = [each for each in node.attribute if each.name not in values]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*pair) for pair in values.items())])
