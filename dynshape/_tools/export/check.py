"""Checks an export before it is written, since an export has no fallback as a session has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from onnx import ModelProto

from dynshape._compile.passes import Static, Tensor, signature_of
from dynshape._compile.planning.cases import AnalysedCase
from dynshape._errors import ProviderError, UnsafePaddingError, warn
from dynshape._model import Model
from dynshape._plan.values import blank
from dynshape._runtime import quietly
from dynshape._runtime.compiling import reference
from dynshape._runtime.loading import loaded
from dynshape._sizes import Point, at_bucket
from dynshape._tools.export.branches import Way
from dynshape._tools.export.wrapper import FOUND_NAN
from dynshape._tools.oracle import REJECTIONS, Answer, Oracle, tolerance_on_cpu
from dynshape._tools.requests import Domain, Feeds, MadeUp, Sizes, spell_sizes
from dynshape._trials import compared

_RUNS = 3


class ExportCheck:
    """Compares one bucket of a case with the `model`, on made-up requests of ordinary sizes."""

    def __init__(self, model: Model, case: AnalysedCase, bucket: Sizes) -> None:
        self._model, self._case, self._bucket = model, case, bucket
        self._whole = signature_of(model.proto.graph)
        self._domain = domain = Domain(case, top=bucket)
        self._maker = MadeUp(self._whole, domain, np.random.default_rng(0))
        self._oracle: Oracle | None = None
        try:
            self._oracle = Oracle(model, facts=domain.facts)
        except ProviderError as error:  # Such as with operators from a library of the user's.
            warn(f"The export was not tried out, as {error}")

    def refuse_gaps(self) -> None:
        """Raise if the model accepts an ordinary request that the bucket does not serve."""
        domain = self._domain
        for sizes in domain.ordinary():
            if (fault := self._fault(sizes)) and self._accepted(sizes):
                raise _refusal(sizes, f"would fail, as {fault}")
        for name in domain.names:
            sizes = domain.just_below(name)
            notable = sizes[name] > max(self._bucket[name] // 4, 1) and domain.holds(sizes)
            if notable and self._accepted(sizes):
                warn(
                    f"The export fails if {name} is below {domain.least(name)}, though the model "
                    f"does not: {self._fault(sizes)}."
                )

    def compare(
        self, exported: ModelProto, is_core: bool, ways: Sequence[Way] = (Way({}),)
    ) -> None:
        """Raise if `exported` fails a request that it should serve, or answers it otherwise."""
        if not (oracle := self._oracle):
            return
        theirs, (stage,) = self._opened(exported), self._case.analysis.statics
        tolerance = tolerance_on_cpu(self._model)
        served = (each for way in ways for each in islice(self._served(way), _RUNS))
        for sizes, feeds, answer in served:
            run = partial(_run_core, theirs, stage, Point(sizes, self._bucket))
            try:
                results = run(feeds) if is_core else theirs(feeds)
            except REJECTIONS as error:
                if (stage.program.nan_flag or stage.failure_flag) and FOUND_NAN in str(error):
                    continue  # Made-up numbers may lie outside the domain of a Log, say.
                raise _refusal(sizes, f"would fail ({str(error).strip()})") from error
            for name in filter(results.__contains__, answer):
                error_size, difference = compared(results[name], answer[name], tolerance)
                steady = difference and not oracle.random(feeds, answer, [name])
                if steady and error_size > oracle.noise(feeds, answer, {name: error_size})[name]:
                    raise _refusal(sizes, f"would be wrong: {name} {difference}")

    def _opened(self, exported: ModelProto) -> Callable[[Feeds], Answer]:
        """Load the export with onnxruntime's default options, as a program would.

        If the model itself does not load with those, the export is loaded as the oracle loads it.
        """
        names = [value.name for value in exported.graph.output]
        try:
            run = loaded(partial(reference, self._model, exported))
        except ProviderError as error:
            try:
                loaded(partial(reference, self._model, self._model.proto))
            except ProviderError:
                return Oracle(self._model.derived(exported)).answer
            raise UnsafePaddingError(
                f"onnxruntime loads the model, and not its export: {error} Nothing was written."
            ) from error
        return lambda feeds: dict(zip(names, run(names, feeds, quietly()), strict=True))

    def _served(self, way: Way) -> Iterator[tuple[Sizes, Feeds, Answer]]:
        for own in self._domain.ordinary():
            sizes = dict.fromkeys(self._whole.dims, 1) | own
            takes_it = all(map(Point(sizes), way.conditions)) and not self._fault(own)
            if takes_it and (found := self._accepted(sizes, way.values)):
                yield sizes, *found

    def _accepted(
        self, sizes: Sizes, values: Mapping[str, Any] | None = None
    ) -> tuple[Feeds, Answer] | None:
        attempts = ({**feeds, **(values or {})} for feeds in self._maker.attempts(sizes))
        return self._oracle.first_accepted(attempts) if self._oracle else None

    def _fault(self, sizes: Sizes) -> str | None:
        """Why the export's guards would stop this request."""
        (stage,) = self._case.analysis.statics
        if fault := self._case.broken(sizes):
            return fault
        fits = stage.fits(sizes, self._bucket)
        return None if fits else "a tensor inside the model does not fit this bucket"


def _run_core(core: Callable[[Feeds], Answer], stage: Static, point: Point, feeds: Feeds) -> Answer:
    """Use a core as docs/export.md tells a program to: pad, run, slice and append."""
    padded = {each.name: each.evaluate(point) for each in stage.program.size_inputs}
    for name, x in stage.program.inputs.items():
        padded[name] = feeds[name]
        if isinstance(x, Tensor):
            padded[name] = np.full([point(at_bucket(n)) for n in x.shape], blank(x.dtype), x.dtype)
            padded[name][tuple(map(slice, feeds[name].shape))] = feeds[name]
    results = core(padded)
    if (flag := stage.program.nan_flag) and np.isnan(results[flag]).any():
        return {}
    if results.pop(stage.failure_flag, 0):
        return {}
    for name, y in stage.program.outputs.items():
        if isinstance(y, Tensor) and y.padded_axes:
            results[name] = results[name][tuple(slice(point(size)) for size in y.shape)]
    if kept := stage.kept:
        if any(results[name].any() for name in kept.must_be_zero):
            return {}  # The core says itself that it does not serve this request.
        for name in kept.empty:
            y = stage.outputs[name]
            assert isinstance(y, Tensor)
            results[name] = np.empty([*map(point, y.shape)], y.dtype)
        for name, update in kept.updates.items():
            results[name] = feeds[update.source]
            if update.axis is not None:
                results[name] = np.concatenate([results[name], results[update.new]], update.axis)
    return results


def _refusal(sizes: Sizes, outcome: str) -> UnsafePaddingError:
    return UnsafePaddingError(
        f"The model accepts a request with {spell_sizes(sizes)}, and the export {outcome}. "
        "Nothing was written. Choose other sizes in dims, or serve this model with a session."
    )
