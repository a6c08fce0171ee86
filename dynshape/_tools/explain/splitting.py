"""The part of an explanation that says what becomes of a request above its largest bucket."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from dynshape._plan import Case, Stage
from dynshape._plan.pieces import Refusal
from dynshape._plan.statistics import Statistic
from dynshape._plan.tiles import Overlap, overlap_along
from dynshape._plan.windows import CannotTile, Chain, Whole
from dynshape._sizes import all_dims


@dataclass(frozen=True)
class Splitting:
    """How `overflow="split"` serves one dim. docs/tiles.md describes the fields."""

    way: str  # "parts", "tiles" or "none"; for a decoder's prompt, "pieces" or "whole".
    window: int | None = None
    overlap: int | None = None
    step: int | None = None
    least_bucket: int | None = None
    cost: float | None = None
    node: str | None = None
    reason: str | None = None
    passes: int = 1
    statistics: int = 0

    def __str__(self) -> str:
        if self.way == "parts":
            return "cut into parts: its positions are independent"
        if self.way == "pieces":
            return "run in pieces, if the prompt's masks and positions allow; else whole on the CPU"
        if self.way == "whole":
            return f"run whole on the CPU: {self.reason}"
        if self.way == "none":
            return f"cannot be split: {self.reason}"
        shared = f"{self.statistics} shared statistic{'s' * (self.statistics > 1)}"
        passes = f"{self.passes} pass{'es' * (self.passes != 1)}"
        start = (
            f"{passes} with {shared}; " if self.statistics else f"{passes}; " * (self.passes > 1)
        )
        steps = f" and start at multiples of {self.step}" if self.step != 1 else ""
        cost = f"{self.cost:.2f} times the work in the largest bucket" if self.cost else ""
        room = cost or f"give it a bucket of {self.least_bucket} or more"
        return f"{start}a window of {self.window}; tiles overlap by {self.overlap}{steps}; {room}"


def splitting(case: Case, dim: str) -> Splitting:
    """How a request above the largest bucket of `dim` is split.

    With several stages, it gives the widest window, and the mean cost weighted by their work.
    """
    if isinstance(proof := case.proofs.get(dim), Refusal):
        return Splitting("whole", reason=proof.reason)
    if proof and proof.refused:
        return Splitting("whole", reason=next(iter(proof.refused.values())))
    if proof:
        return Splitting("pieces")
    stages = [stage for stage in case.statics if dim in stage.along]
    statistics = sum(
        _is_along(each, stage, dim) for stage in case.stages for each in stage.statistics
    )
    if not statistics and all(stage.is_independent(dim) for stage in stages):
        return Splitting("parts")
    try:
        found = [_overlap(case, stage, dim) for stage in stages] or [Overlap(dim, 1, 0, 1)]
    except CannotTile as fault:
        return Splitting("none", node=fault.node.name if fault.node else None, reason=str(fault))
    return Splitting(
        "tiles",
        max(each.window for each in found),
        max(each.positions for each in found),
        max(each.step for each in found),
        max(each.least_bucket for each in found),
        _cost(case, stages, found, dim) if stages and dim in case.maxima else None,
        passes=len(stages),
        statistics=statistics,
    )


def _is_along(statistic: Statistic, stage: Stage, dim: str) -> bool:
    shape = {**stage.inputs, **stage.outputs}[statistic.source].shape or ()
    return dim in all_dims(shape[axis] for axis in statistic.axes)


def _overlap(case: Case, stage: Stage, dim: str) -> Overlap:
    if isinstance(along := stage.along[dim], Whole):
        fault = CannotTile(along.reason)
        fault.node = along.node
        raise fault
    return (
        overlap_along(case.for_stage(stage), along)
        if isinstance(along, Chain)
        else Overlap(dim, 1, 0, 1)
    )


def _cost(case: Case, stages: Sequence[Stage], found: Sequence[Overlap], dim: str) -> float | None:
    sizes = {n: case.maxima[n].size if n in case.maxima else 1 for n in case.free}
    tiles = (case.for_stage(stage).maxima[dim].size for stage in stages)
    costs = [each.cost(tile) or 0.0 for each, tile in zip(found, tiles, strict=True)]
    if not all(costs):
        return None
    weights = [float(stage.work(sizes)) for stage in stages]
    return costs[0] if len(costs) == 1 else fmean(costs, weights)
