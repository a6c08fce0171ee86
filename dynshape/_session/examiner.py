"""Compares a graph's results on its device with the CPU's, and finds the cause if they differ."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace

from dynshape._compile.compiler import Compiler
from dynshape._errors import ProviderError, logger
from dynshape._runtime import Compiled, Job, Verdict, fork, memory
from dynshape._runtime.compiling import Backend
from dynshape._serve.pool import is_shortage
from dynshape._serve.resources import Sample
from dynshape._session.unpadded import FAILURES, Answer, Unpadded, difference, distance, is_extreme
from dynshape._signals import unless_signalled
from dynshape._trials import NOISE_MARGIN

log = logger(__name__)


class CpuExaminer:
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
            unpadded = Unpadded(self._compiler, self._backend, key)
            held.stages.clear()  # A warm-up takes the graphs of one stage together.
            held.stages[key] = unpadded
        try:
            verdict = self._verdict(unpadded, job, samples)
        except unless_signalled(*FAILURES) as error:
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
        if not verdict:
            return None
        if verdict.error is not None and not verdict.is_faulty:
            verdict = replace(verdict, coverage=coverage)
        self._backend.keep(compiled, verdict)
        return verdict

    def _verdict(self, unpadded: Unpadded, job: Job, samples: Sequence[Sample]) -> Verdict | None:
        errors, suspect, told = [], None, False
        for sample in samples:
            wanted = unpadded.answer(sample)
            found = {n: difference(result, wanted[n]) for n, result in sample.results.items()}
            differing = [name for name, (_, text) in found.items() if text]
            if differing and is_extreme(sample, wanted):
                continue
            told = True
            random = unpadded.random(sample, wanted, differing)
            left = unpadded.beyond_noise(sample, wanted, [n for n in differing if n not in random])
            steady = {name: error for name, (error, _) in found.items() if name not in random}
            errors += [x for name, x in steady.items() if math.isfinite(x) or name in left]
            suspect = suspect or (left and (sample, {name: wanted[name] for name in left})) or None
        if not told:
            return None
        if not errors:
            log.warning("The bucket %s is not checked, as its results are random", job.label)
        error = max(errors, default=None)
        return self._blame(unpadded, job, error, *suspect) if suspect else Verdict(error)

    def _blame(
        self, unpadded: Unpadded, job: Job, error: float | None, sample: Sample, wanted: Answer
    ) -> Verdict:
        """Decide whether padding or the provider makes outputs differ by more than rounding."""
        provider = self._backend.providers[0]

        def how(name: str) -> str:
            text = difference(sample.results[name], wanted[name])[1]
            return f"On {provider}, the output {name!r} of the bucket {job.label} {text}"

        try:
            frozen = unpadded.frozen(sample, [*wanted])
        except unless_signalled(*FAILURES) as failure:
            log.info("The model frozen at the sizes of a request does not run: %s", failure)
            cause = "Unpadded, the model does not run there at all, so the cause is not known."
            return Verdict(error, f"{how(next(iter(wanted)))} from the CPU's. {cause}")
        for name, right in wanted.items():
            ours, theirs = sample.results[name], frozen[name]
            if distance(ours, right) > NOISE_MARGIN * distance(theirs, right):
                message = (
                    f"{how(name)} from the CPU's, and the unpadded model's does not. The first "
                    f"node that differs is {unpadded.first_difference(sample, job, name)}."
                )
                return Verdict(error, message, is_faulty=True)
        cause = "The unpadded model is about as far off there, so the error is the provider's own."
        return Verdict(error, f"{how(next(iter(wanted)))} from the CPU's. {cause}")


class _Held:
    def __init__(self) -> None:
        self.stages: dict[str, Unpadded] = {}
        weakref.finalize(self, _free, self.stages).atexit = False


def _free(stages: dict[str, Unpadded]) -> None:
    if stages:
        stages.clear()
        memory.return_free()
