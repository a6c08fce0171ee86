"""The answers that a graph's check compares its results with."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto

from dynshape._compile.compiler import Compiler
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.planning import reference
from dynshape._compile.planning.specialize import host_model
from dynshape._errors import ProviderError
from dynshape._plan.values import blank
from dynshape._runtime import RUN_ERRORS, Job, Run, memory, onnxruntime_module, quietly
from dynshape._runtime.compiling import Backend
from dynshape._serve.resources import Sample
from dynshape._signals import ignoring
from dynshape._sizes import Point, all_dims
from dynshape._trials import ACCELERATOR_TOLERANCE, NOISE_MARGIN, compared, zero_inputs

Answer = dict[str, Any]

FAILURES: tuple[type[Exception], ...] = (*RUN_ERRORS, RuntimeError, ProviderError, MemoryError)
_ROUNDINGS = 4
_HALF_STEP = 2.0**-11  # The relative error of one rounding to float16.
_MARK, _LARGEST_HALF = 1e30, 60000
_BRIEF = {"enable_cpu_mem_arena": False, "enable_profiling": False}
_COPIES = 3  # Of the weights, while a session on the CPU is made.


class Unpadded:
    """The model's own nodes for one static stage: on the CPU, or frozen on the provider.

    If the stage's ports are not tensors of the model, its own graph with no padding stands in.
    """

    def __init__(self, compiler: Compiler, backend: Backend, key: str) -> None:
        self._compiler, self._backend, self._key = compiler, backend, key
        self._case, self._stage = case, stage = compiler.analysed(key)
        self._sessions: dict[bool, Run] = {}
        self._is_whole = len(case.stages) == 1 and {*stage.outputs} == {*case.graph.outputs}
        self._nodes: ModelProto | None = case.graph.model.proto
        self._sizes = []
        if not self._is_whole:
            host = reference.unpadded_stage(case.graph, stage)
            self._nodes = host_model(case.graph, host) if host else None
            own = stage.program.size_inputs
            self._sizes = [each for each in host.sizes if all_dims(each.elements)] if host else own

    def answer(self, sample: Sample) -> Answer:
        return _ask(self._on_cpu(sample), [*sample.results], self._feeds(sample))

    def random(self, sample: Sample, wanted: Answer, names: list[str]) -> set[str]:
        """Those of `names` whose values change when the request is repeated."""
        again = _ask(self._on_cpu(sample), names, self._feeds(sample)) if names else {}
        return {name for name in names if compared(again[name], wanted[name])[1]}

    def beyond_noise(self, sample: Sample, wanted: Answer, names: list[str]) -> list[str]:
        """Those of `names` whose error is larger than rounding to half precision explains.

        A quantiser, an ArgMax or a threshold can turn the last bit into a large difference. A
        repair changes that bit, so the frozen model may be right by luck where the graph is not.
        """
        if not names:
            return names
        with ignoring(*FAILURES):
            run = self._on_cpu(sample, rounds_otherwise=True)
            for feeds in self._perturbed(sample):
                other = _ask(run, names, feeds)
                noise = {n: NOISE_MARGIN * distance(other[n], wanted[n]) for n in names}
                names = [n for n in names if distance(sample.results[n], wanted[n]) > noise[n]]
        return names

    def frozen(self, sample: Sample, names: list[str]) -> Answer:
        feeds = self._feeds(sample)
        proto = reference.returning(reference.frozen(self._graph(sample), feeds), names)
        return _ask(self._backend.for_trial(proto, "frozen"), names, feeds)

    def first_difference(self, sample: Sample, job: Job, output: str) -> str:
        """The first node whose result in the padded graph differs from the frozen model's.

        Both run on the provider. Returning every tensor may hide the fault, or fail, and the node
        that makes `output` is then named.
        """
        program, name, unpadded = self._stage.program, output, self._graph(sample)
        with ignoring(*FAILURES):
            static, _ = self._compiler.static_graph(self._key, job.sizes)
            names = reference.watchable([unpadded, static], program.facts)
            point = Point(sample.real, job.sizes)
            feeds = {each.name: each.evaluate(point) for each in program.size_inputs}
            feeds |= self._derived(job.sizes, feeds)
            for value in (each for each in static.graph.input if each.name not in feeds):
                shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
                feeds[value.name] = _padded(sample.feeds[value.name], shape)
            run = self._backend.for_trial(reference.returning(static, names), job.label)
            ours, theirs = _ask(run, names, feeds), self.frozen(sample, names)
            corners = {n: ours[n][_corner(theirs[n])] for n in names}
            name = next((n for n in names if difference(corners[n], theirs[n])[1]), output)
        makers = (origin_of(node) for node in unpadded.graph.node if name in node.output)
        return next((f"{each.name!r} ({each.op})" for each in makers), f"the input {name!r}")

    def _graph(self, sample: Sample) -> ModelProto:
        return self._nodes or self._compiler.static_graph(self._key, sample.real)[0]

    def _on_cpu(self, sample: Sample, rounds_otherwise: bool = False) -> Run:
        """A session on the CPU. It has no arena, since that would hold on to its working memory."""
        if run := self._sessions.get(rounds_otherwise):
            return run
        proto, fields = self._graph(sample), dict[str, object](_BRIEF)
        needed = _COPIES * self._case.graph.model.weight_bytes(proto)
        if needed > memory.available():  # Linux would end the process rather than refuse it.
            raise MemoryError(f"it would take {needed >> 20} MiB")
        if rounds_otherwise:
            # Where the optimiser changes an answer, the one without it is as right.
            levels = onnxruntime_module().GraphOptimizationLevel
            fields["graph_optimization_level"] = levels.ORT_DISABLE_ALL
            proto = reference.with_other_rounding(proto, self._stage.program.facts)
        run = self._backend.on_cpu(proto, **fields)
        return self._sessions.setdefault(rounds_otherwise, run) if self._nodes else run

    def _feeds(self, sample: Sample) -> dict[str, Any]:
        """A sample's feeds, with the size inputs, and zeros for inputs that no node reads."""
        point, signature = Point(sample.real), self._case.signature
        sizes = {each.name: each.evaluate(point) for each in self._sizes}
        derived = {} if self._nodes else self._derived(sample.real, sizes)
        feeds = {**sample.feeds, **sizes, **derived}
        unread = [n for n, x in signature.inputs.items() if n not in feeds and not x.optional]
        if self._is_whole and unread:
            layouts = signature.layouts(sample.real)
            feeds |= zero_inputs({name: layouts[name] for name in unread})
        return feeds

    def _derived(self, bucket: Mapping[str, int], sizes: Answer) -> Answer:
        proto = self._compiler.size_graph(self._key, bucket)
        return self._backend.size_graph(proto)(sizes) if proto else {}

    def _perturbed(self, sample: Sample) -> Iterator[dict[str, Any]]:
        """Feeds for the graph that rounds differently. Their floats are perturbed slightly too."""
        rng, feeds = np.random.default_rng(0), self._feeds(sample)
        floats = [
            n for n, x in sample.feeds.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"
        ]
        for factors in reference.rounding_factors(_ROUNDINGS, _HALF_STEP * 2**22):
            moved = {name: _moved(feeds[name], rng) for name in floats}
            yield feeds | moved | factors


def _ask(run: Run, names: list[str], feeds: Mapping[str, Any]) -> Answer:
    return dict(zip(names, run(names, {**feeds}, quietly()), strict=True)) if names else {}


def difference(result: Any, wanted: Any) -> tuple[float, str | None]:
    """The largest error, and a description of it if it is past an accelerator's tolerance.

    Models mark masked values with the lowest float. The lowest float16 counts as equal to that.
    """
    if (
        isinstance(wanted, np.ndarray)
        and wanted.dtype.kind == "f"
        and np.shape(result) == wanted.shape
    ):
        with np.errstate(over="ignore", invalid="ignore"):
            is_mark = np.abs(wanted.astype(float)) > _MARK
            result = np.where(is_mark & (result * np.sign(wanted) >= _LARGEST_HALF), wanted, result)
    return compared(result, wanted, ACCELERATOR_TOLERANCE)


def distance(result: Any, wanted: Any) -> float:
    """The largest error or, between integers, how many differ."""
    is_discrete = isinstance(wanted, np.ndarray) and wanted.dtype.kind != "f"
    if is_discrete and np.shape(result) == wanted.shape:
        return float(np.sum(result != wanted))
    return difference(result, wanted)[0]


def _moved(x: Any, rng: np.random.Generator) -> Any:
    """Perturb the last bits. Whole numbers are kept, since they may be masks or sizes."""
    with np.errstate(over="ignore"):
        moved = x * (1 + rng.uniform(-_HALF_STEP, _HALF_STEP, x.shape))
        return np.where(x == np.round(x), x, moved).astype(x.dtype)


def _corner(x: Any) -> Any:
    return (*map(slice, x.shape), ...)


def _padded(x: Any, shape: Sequence[int]) -> Any:
    if not isinstance(x, np.ndarray):
        return x
    whole = np.full(shape, blank(x.dtype), x.dtype)
    whole[_corner(x)] = x
    return whole


def is_extreme(sample: Sample, wanted: Answer) -> bool:
    """Whether sums overflow or meet a NaN, so that their order decides the answer.

    The lowest float and -inf do not count, since they are how masks are written.
    """
    arrays = (x for x in (*sample.feeds.values(), *wanted.values()) if isinstance(x, np.ndarray))
    return not all(float(x.max(initial=0)) < _MARK for x in arrays if x.dtype.kind == "f")
