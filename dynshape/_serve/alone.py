"""Runs a piece of a request by itself, without sharing the run with other pieces."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from dynshape._plan import Case, Stage
from dynshape._plan.signature import Sizes
from dynshape._plan.windows import Independent
from dynshape._serve.checks import checked_route
from dynshape._serve.choose import Choice, Chooser, Need
from dynshape._serve.cut import in_parts
from dynshape._serve.execute import Execution
from dynshape._serve.pool import BucketGraph
from dynshape._serve.work import RUN_FAILURES, DirectRoute, Feeds, Route


class StageForm(NamedTuple):
    """The graphs of a stage in one of its forms: plain, or merged."""

    case: Case
    stage: Stage
    chooser: Chooser
    fits: Callable[[Sizes, Sizes], bool]  # Takes real sizes, and a bucket.
    place: Callable[[Sizes, BucketGraph], Execution]
    # Changes a run, such as its size inputs. The check on the device uses the unchanged run.
    altered: Callable[[Execution], Execution] = lambda run: run


class Alone(DirectRoute):
    """Pieces of one shape. Their graphs are chosen again only when the loaded ones change."""

    __slots__ = ("_chooser", "_chosen", "_form", "_need", "_real")

    def __init__(self, form: StageForm, real: Sizes, bucket: Sizes) -> None:
        """`bucket` is one that holds the piece.

        It fixes the sizes of the dims that are not adaptive.
        """
        self._form, self._chooser, self._real = form, form.chooser, real
        tightest = form.chooser.tightest(real, bucket, lambda each: form.fits(real, each))
        self._need = Need(tightest, partial(_fits, form, real, tightest))
        self._chosen: tuple[Choice, Route] | None = None

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        chooser, chosen = self._chooser, self._chosen
        if chosen is None or chosen[0].version != chooser.pool.version:
            chosen = self._choose(roomy=True)
        if not chooser.adapts:
            return chosen[1].run(names, feeds, options)
        while True:
            began = perf_counter()
            try:
                results = chosen[1].run(names, feeds, options)
            except RUN_FAILURES as error:
                if not chooser.passes_over(self._need, chosen[0], error):
                    raise
            else:
                choice, seconds = chosen[0], perf_counter() - began
                if chooser.learner.served(self._need.sizes, seconds, choice.work, choice.runs):
                    chooser.review()
                return results
            chosen = self._choose(roomy=False)

    def _choose(self, roomy: bool) -> tuple[Choice, Route]:
        last, choice = self._chosen, self._chooser.choose(self._need, roomy)
        route = last[1] if last and last[0].parts == choice.parts else self._route_of(choice)
        chosen = self._chosen = choice, route
        return chosen

    def _route_of(self, choice: Choice) -> Route:
        (case, stage, chooser, _, place_in, altered), real = self._form, self._real

        def place(sizes: Sizes, graph: BucketGraph) -> Route:
            own = place_in(sizes, graph)
            return checked_route(altered(own), own, case, stage, sizes)

        if chooser.is_whole(choice.parts[0], self._need):
            return place(real, chooser.graph(choice.parts[0].bucket))
        name = chooser.cut_dim or ""
        along = stage.along[name]
        assert isinstance(along, Independent)
        parts = [
            (size, runs, place(case.sizes_with(real, name, size), chooser.graph(bucket)))
            for bucket, size, runs in choice.parts
        ]
        return in_parts(along, parts)


def _fits(
    form: StageForm, real: Sizes, need: tuple[int, ...], bucket: Sizes, size: int | None
) -> bool:
    """Whether a bucket holds a piece, or its part of this `size` along the dim that can be cut."""
    if size is None or not (name := form.chooser.cut_dim):
        return form.fits(real, bucket)
    part = form.case.sizes_with(real, name, size)
    # The parts must add up to the real size, so a need that was rounded up cannot be cut.
    is_exact = form.chooser.named(need)[name] == real[name]
    return is_exact and not form.case.broken(part) and form.fits(part, bucket)
