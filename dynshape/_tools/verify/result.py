"""The outcome of a verification."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Mismatch:
    """`node` is the first that differs. It is None if none does once all are made outputs."""

    sizes: dict[str, int]
    output: str
    difference: str
    node: str | None
    op: str | None

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        culprit = f"The first node that differs is the {self.op} {self.node!r}."
        return f"At {sizes}, the output {self.output!r} {self.difference}. " + (
            culprit if self.node else "No single node shows it; a provider's fusion may."
        )


@dataclass(frozen=True)
class Verification:
    """`rejected` counts requests that the model itself refuses. Print it for a report."""

    checked: int
    rejected: int
    largest_error: float
    random: bool
    mismatch: Mismatch | None

    @property
    def ok(self) -> bool:
        """Whether no difference is down to padding."""
        return self.mismatch is None

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}

    def __str__(self) -> str:
        if self.mismatch:
            return f"FAILED. {self.mismatch}"
        if self.random:
            return (
                "The model is random: two unpadded runs of one request differ, so its values "
                f"cannot be compared. {self.checked} padded requests ran. To compare values, give "
                "inputs that turn the noise off."
            )
        rejected = f" The model itself rejects {self.rejected} more." if self.rejected else ""
        return (
            f"OK. {self.checked} padded requests match the unpadded model; the largest error is "
            f"{self.largest_error:.2g}.{rejected}"
        )
