"""Judges whether a graph's results on its device are the model's, and who is to blame if not."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dynshape._compile.compiler import Compiler
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.planning import reference
from dynshape._compile.planning.specialize import host_model
from dynshape._errors import ProviderError, logger
from dynshape._plan.values import blank
from dynshape._runtime import RUN_ERRORS, Compiled, Job, Run, Verdict, fork, memory, quietly
from dynshape._runtime.compiling import Backend
from dynshape._serve.pool import is_shortage
from dynshape._serve.resources import Sample
from dynshape._signals import ignoring, unless_signalled
from dynshape._sizes import Point, all_dims
from dynshape._trials import ACCELERATOR_TOLERANCE, NOISE_MARGIN, compared, zero_inputs

log = logger(__name__)

Answer = dict[str, Any]

_FAILURES: tuple[type[Exception], ...] = (*RUN_ERRORS, RuntimeError, ProviderError, MemoryError)
_ROUNDINGS = 4
_HALF_STEP = 2.0**-11  # The relative error of one rounding to float16.
_MARK, _LARGEST_HALF = 1e30, 60000
_COPIES = 3  # Of the weights, while a session on the CPU is made.


class Examiner:
    def __init__(self, compiler: Compiler, backend: Backend) -> None:
        self._compiler, self._backend = compiler, backend
        self._held: Callable[[], _Held | None] = lambda: None
        self._lock = fork.lock()

    def held(self) -> "_Held":
        """The sessions on the CPU. They are freed once no check or warm-up holds this."""
        with self._lock:
            if not (held := self._held()):
                self._held = weakref.ref(held := _Held())
            return held

    def examine(
        self, key: str, job: Job, compiled: Compiled, samples: Sequence[Sample], coverage: int
    ) -> Verdict | None:
        held = self.held()
        if (unpadded := held.stages.get(key)) is None:
            unpadded = _Unpadded(self._compiler, self._backend, key)
            held.stages.clear()  # A warm-up takes the graphs of one stage together.
            held.stages[key] = unpadded
        try:
            verdict = self._verdict(unpadded, job, samples)
        except unless_signalled(*_FAILURES) as error:
            if not (is_shortage(error) or isinstance(error, ProviderError)):
                return None  # The CPU rejects this request, and may take the next.
            log.warning(
                "The bucket %s is not checked, as the CPU cannot run it: %s", job.label, error
            )
            if is_shortage(error):
                return Verdict(None)  # There may be room on the next start.
            verdict = Verdict(None)
        finally:
            del unpadded, held  # A traceback keeps this frame.
        if verdict.error is not None and not verdict.is_faulty:
            verdict = replace(verdict, coverage=coverage)
        self._backend.keep(compiled, verdict)
        return verdict

    def _verdict(self, unpadded: "_Unpadded", job: Job, samples: Sequence[Sample]) -> Verdict:
        errors, suspect = [], None
        for sample in samples:
            wanted = unpadded.answer(sample)
            found = {n: _compared(result, wanted[n]) for n, result in sample.results.items()}
            differing = [name for name, (_, text) in found.items() if text]
            random = unpadded.random(sample, wanted, differing)
            left = unpadded.beyond_noise(sample, wanted, [n for n in differing if n not in random])
            steady = {name: error for name, (error, _) in found.items() if name not in random}
            errors += [x for name, x in steady.items() if math.isfinite(x) or name in left]
            suspect = suspect or (left and (sample, {name: wanted[name] for name in left})) or None
        if not errors:
            log.warning("The bucket %s is not checked, as its results are random", job.label)
        error = max(errors, default=None)
        return self._blame(unpadded, job, error, *suspect) if suspect else Verdict(error)

    def _blame(
        self, unpadded: "_Unpadded", job: Job, error: float | None, sample: Sample, wanted: Answer
    ) -> Verdict:
        """For outputs that differ from the CPU's by more than rounding."""
        provider = self._backend.providers[0]

        def how(name: str) -> str:
            text = _compared(sample.results[name], wanted[name])[1]
            return f"On {provider}, the output {name!r} of the bucket {job.label} {text}"

        try:
            frozen = unpadded.frozen(sample, [*wanted])
        except unless_signalled(*_FAILURES) as failure:
            log.info("The model frozen at the sizes of a request does not run: %s", failure)
            cause = "Unpadded, the model does not run there at all, so the cause is not known."
            return Verdict(error, f"{how(next(iter(wanted)))} from the CPU's. {cause}")
        for name, right in wanted.items():
            ours, theirs = sample.results[name], frozen[name]
            if _distance(ours, right) > NOISE_MARGIN * _distance(theirs, right):
                message = (
                    f"{how(name)} from the CPU's, and the unpadded model's does not. The first "
                    f"node that differs is {unpadded.first_difference(sample, job, name)}."
                )
                return Verdict(error, message, is_faulty=True)
        cause = "The unpadded model is about as far off there, so the error is the provider's own."
        return Verdict(error, f"{how(next(iter(wanted)))} from the CPU's. {cause}")


class _Held:
    def __init__(self) -> None:
        self.stages: dict[str, _Unpadded] = {}
        weakref.finalize(self, _free, self.stages).atexit = False


def _free(stages: dict[str, "_Unpadded"]) -> None:
    if stages:
        stages.clear()
        memory.return_free()


class _Unpadded:
    """The model's own nodes for one static stage: on the CPU, or frozen on the provider."""

    def __init__(self, compiler: Compiler, backend: Backend, key: str) -> None:
        self._compiler, self._backend, self._key = compiler, backend, key
        self._case, self._stage = case, stage = compiler.analysed(key)
        self._sessions: dict[bool, Run] = {}
        self._proto, self._sizes = case.graph.model.proto, []
        if len(case.stages) > 1:
            host = reference.unpadded_stage(case.graph, stage)
            self._proto = host_model(case.graph, host)
            self._sizes = [each for each in host.sizes if all_dims(each.elements)]

    def answer(self, sample: Sample) -> Answer:
        return _ask(self._on_cpu(), [*sample.results], self._feeds(sample))

    def random(self, sample: Sample, wanted: Answer, names: list[str]) -> set[str]:
        """Those of `names` that come out otherwise when the request is repeated."""
        again = _ask(self._on_cpu(), names, self._feeds(sample))
        return {name for name in names if compared(again[name], wanted[name])[1]}

    def beyond_noise(self, sample: Sample, wanted: Answer, names: list[str]) -> list[str]:
        """Those of `names` that are further off than rounding to half precision moves them.

        A quantiser, an ArgMax or a threshold can turn the last bit into a large difference. A
        repair changes that bit, so the frozen model may be right by luck where the graph is not.
        """
        with ignoring(*_FAILURES):
            for feeds in self._perturbed(sample) if names else ():
                other = _ask(self._on_cpu(rounds_otherwise=True), names, feeds)
                noise = {n: NOISE_MARGIN * _distance(other[n], wanted[n]) for n in names}
                names = [n for n in names if _distance(sample.results[n], wanted[n]) > noise[n]]
        return names

    def frozen(self, sample: Sample, names: list[str]) -> Answer:
        feeds = self._feeds(sample)
        proto = reference.returning(reference.frozen(self._proto, feeds), names)
        return _ask(self._backend.for_trial(proto, "frozen"), names, feeds)

    def first_difference(self, sample: Sample, job: Job, output: str) -> str:
        """The first node whose result on the provider is not the frozen model's there.

        Returning every tensor may hide the fault, or fail. Then it is the node that makes `output`.
        """
        program, name = self._stage.program, output
        with ignoring(*_FAILURES):
            static, _ = self._compiler.static_graph(self._key, job.sizes)
            names = [*reference.watchable([self._proto, static], program.facts)]
            point = Point(sample.real, job.sizes)
            feeds = {each.name: each.evaluate(point) for each in program.size_inputs}
            for value in (each for each in static.graph.input if each.name not in feeds):
                shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
                feeds[value.name] = _padded(sample.feeds[value.name], shape)
            run = self._backend.for_trial(reference.returning(static, names), job.label)
            ours, theirs = _ask(run, names, feeds), self.frozen(sample, names)
            corners = {n: ours[n][_corner(theirs[n])] for n in names}
            name = next((n for n in names if _compared(corners[n], theirs[n])[1]), output)
        makers = (origin_of(node) for node in self._proto.graph.node if name in node.output)
        return next((f"{each.name!r} ({each.op})" for each in makers), f"the input {name!r}")

    def _on_cpu(self, rounds_otherwise: bool = False) -> Run:
        if rounds_otherwise not in self._sessions:
            proto = self._proto
            # Linux would end the process rather than refuse it memory.
            if (
                needed := _COPIES * self._case.graph.model.weight_bytes(proto)
            ) > memory.available():
                raise MemoryError(f"it would take {needed >> 20} MiB")
            if rounds_otherwise:
                proto = reference.with_other_rounding(proto, self._stage.program.facts)
            self._sessions[rounds_otherwise] = self._backend.on_cpu(proto, briefly=True)
        return self._sessions[rounds_otherwise]

    def _feeds(self, sample: Sample) -> dict[str, Any]:
        point = Point(sample.real)
        feeds = {**sample.feeds, **{each.name: each.evaluate(point) for each in self._sizes}}
        if len(self._case.stages) == 1 and (
            unread := self._case.signature.inputs.keys() - feeds.keys()
        ):
            needed = {n for n in unread if not self._case.signature.inputs[n].optional}
            layouts = self._case.signature.layouts(sample.real) if needed else {}
            feeds |= zero_inputs({name: layouts[name] for name in needed})
        return feeds

    def _perturbed(self, sample: Sample) -> Iterator[dict[str, Any]]:
        """Feeds for the graph that rounds otherwise. Their floats move in the last bits too."""
        rng, feeds = np.random.default_rng(0), self._feeds(sample)
        floats = [
            n for n, x in sample.feeds.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"
        ]
        for factors in reference.rounding_factors(_ROUNDINGS, _HALF_STEP * 2**22):
            moved = {name: _moved(feeds[name], rng) for name in floats}
            yield feeds | moved | factors


def _ask(run: Run, names: list[str], feeds: Mapping[str, Any]) -> Answer:
    return dict(zip(names, run(names, {**feeds}, quietly()), strict=True)) if names else {}


def _compared(result: Any, wanted: Any) -> tuple[float, str | None]:
    """Where a model marks a masked value with the lowest float, half precision has its own."""
    if (
        isinstance(wanted, np.ndarray)
        and wanted.dtype.kind == "f"
        and np.shape(result) == wanted.shape
    ):
        with np.errstate(over="ignore", invalid="ignore"):
            is_mark = np.abs(wanted.astype(float)) > _MARK
            result = np.where(is_mark & (result * np.sign(wanted) >= _LARGEST_HALF), wanted, result)
    return compared(result, wanted, ACCELERATOR_TOLERANCE)


def _distance(result: Any, wanted: Any) -> float:
    """The largest error or, between integers, how many differ."""
    is_discrete = isinstance(wanted, np.ndarray) and wanted.dtype.kind != "f"
    if is_discrete and np.shape(result) == wanted.shape:
        return float(np.sum(result != wanted))
    return _compared(result, wanted)[0]


def _moved(x: Any, rng: np.random.Generator) -> Any:
    """Whole numbers stay, since they may be masks or sizes, and half precision holds them."""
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
