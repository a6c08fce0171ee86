"""The part of an explanation that says what becomes of a request above its largest bucket."""

from dataclasses import dataclass

from dynshape._plan import Case
from dynshape._plan.tiles import overlap_along
from dynshape._plan.windows import CannotTile, Chain, Whole


@dataclass(frozen=True)
class Splitting:
    """How `overflow="split"` serves one dim. docs/tiles.md describes the fields."""

    way: str  # "parts", "tiles" or "none".
    window: int | None = None
    overlap: int | None = None
    step: int | None = None
    least_bucket: int | None = None
    cost: float | None = None
    node: str | None = None
    reason: str | None = None

    def __str__(self) -> str:
        if self.way == "parts":
            return "cut into parts: its positions are independent"
        if self.way == "none":
            return f"cannot be split: {self.reason}"
        steps = f" and start at multiples of {self.step}" if self.step != 1 else ""
        cost = f"{self.cost:.2f} times the work in the largest bucket" if self.cost else ""
        room = cost or f"give it a bucket of {self.least_bucket} or more"
        return f"a window of {self.window}; tiles overlap by {self.overlap}{steps}; {room}"


def splitting(case: Case, dim: str) -> Splitting:
    if case.is_independent(dim):
        return Splitting("parts")
    along = next(stage.along[dim] for stage in case.statics)
    if not isinstance(along, Chain):
        assert isinstance(along, Whole)
        return Splitting("none", node=along.node.name if along.node else None, reason=along.reason)
    try:
        found = overlap_along(case, along)
    except CannotTile as fault:
        return Splitting("none", node=fault.node.name if fault.node else None, reason=str(fault))
    cost = found.cost(case.maxima[dim].size) if dim in case.maxima else None
    return Splitting("tiles", found.window, found.positions, found.step, found.least_bucket, cost)
