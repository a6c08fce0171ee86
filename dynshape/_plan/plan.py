"""The plan of a whole model, and that model as onnxruntime's session describes it."""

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


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Interface:
    inputs: list[NodeArg]
    overridable: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata
