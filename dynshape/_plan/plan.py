"""The plan of a whole model."""

from collections.abc import Sequence
from dataclasses import dataclass

from dynshape._plan.case import Case
from dynshape._plan.signature import Signature
from dynshape._plan.state import State


@dataclass(frozen=True, eq=False)
class Plan:
    """A model's inputs, outputs and state, and one case for each branch that inputs can choose."""

    signature: Signature
    outputs: tuple[str, ...]
    cases: Sequence[Case]
    state: State | None = None
