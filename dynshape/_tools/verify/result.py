"""The outcome of a verification."""

from dataclasses import asdict, dataclass
from typing import Any

from dynshape._errors import printable
from dynshape._tools.requests import spell_sizes


@dataclass(frozen=True)
class Mismatch:
    """A difference in an output.

    `node` is the first that differs, or None if none does once all tensors are made outputs.
    """

    sizes: dict[str, int]
    output: str
    difference: str
    node: str | None
    op: str | None

    def __str__(self) -> str:
        sizes = spell_sizes(self.sizes)
        culprit = f"The first node that differs is the {self.op} {self.node!r}."
        if not self.node:
            culprit = "No single node shows it; a provider's fusion may."
        return printable(f"At {sizes}, the output {self.output!r} {self.difference}. {culprit}")


@dataclass(frozen=True)
class Verification:
    """Print it for a report.

    Attributes:
        checked: The requests that were compared, of which `padded` were padded.
        graphs: The static graphs that served them.
        rejected: Requests that the model itself refuses.
        random: Whether the model draws random numbers.
        inconclusive: Why the comparisons prove nothing, and what to pass; None if they do.
        merged: With `merge`, the requests that were also compared in runs that they shared.
        excused: Why errors above the tolerance are not down to padding; None if there are none.
    """

    checked: int
    rejected: int
    largest_error: float
    random: bool
    mismatch: Mismatch | None
    padded: int = 0
    graphs: int = 0
    inconclusive: str | None = None
    merged: int | None = None
    excused: str | None = None

    @property
    def ok(self) -> bool:
        """Whether padded requests gave evidence, and no difference is down to padding."""
        return self.mismatch is None and self.inconclusive is None

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        if self.mismatch:
            return f"FAILED. {self.mismatch}"
        if self.inconclusive:
            return f"The check is inconclusive. {printable(self.inconclusive)}"
        rejected = f" The model itself rejects {self.rejected} more." if self.rejected else ""
        random = " The model is random, so what its noise decides was not compared." * self.random
        merged = f" {self.merged} were also checked in shared runs." if self.merged else ""
        if self.merged == 0:
            merged = " No two shared a run; `dynshape explain` says how the model merges."
        requests = f"{self.checked} requests, {self.padded} of them padded,"
        verdict = f"OK. {requests} match the unpadded model; the largest error is"
        if self.excused:
            verdict = f"The padding is OK, but {self.excused}. In {requests} the largest error is"
        return f"{verdict} {self.largest_error:.2g}.{merged}{rejected}{random}"
