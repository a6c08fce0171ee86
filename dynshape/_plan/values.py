"""The small records of a plan: tensors, what was assumed of sizes, and checks of a request."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dynshape._sizes import Point, Scalar, Size, all_dims, at_bucket, is_padded, spell, terms

DType = np.dtype[Any]
Relation = Literal["==", ">=", "<="]

# A larger number, such as the lowest float in place of missing data, would overflow when squared.
LARGEST_INPUT = 1e15
LARGEST_OFFSET = 2**30  # The sum of two smaller integers still fits in 32 bits.
LARGEST_HALF = 65504
EXACT_IN_SINGLE = 2**24  # Devices round larger integers in some operators.


@dataclass(frozen=True, slots=True)
class Origin:
    """A node of the user's model."""

    name: str
    op: str

    def __str__(self) -> str:
        return f"the {self.op} node {self.name!r}"


@dataclass(frozen=True, slots=True)
class Requirement:
    """Something that the analysis assumed about sizes.

    If it is `certain`, the model itself rejects a request that breaks it. Otherwise the model may
    accept such a request, but this analysis does not cover it.
    """

    condition: Size
    left: Size
    relation: Relation
    right: Size
    origin: Origin
    certain: bool
    real_only: bool  # It need not hold for the bucket's sizes, as most requirements must.
    picks_branch: bool = False  # A request that breaks it is as ordinary as one that does not.
    excuse: Size = 0  # Where this is not 0, the model accepts a request that breaks it.
    spares_parts: bool = False  # It holds of a whole request. The parts of one may break it.
    words: str = ""  # What to tell the user, if the formula would say nothing.

    def __str__(self) -> str:
        if self.words:
            return f"{self.origin} {self.words}"
        offset = dict(terms(self.left)).get((), 0) if all_dims([self.left]) else 0
        left, right = self.left - offset, self.right - offset  # "n >= 3", not "n - 3 >= 0".
        return f"{self.origin} needs {spell(left)} {self.relation} {spell(right)}"


@dataclass(frozen=True, slots=True)
class Repair:
    """Why a step was added: what it does, in the user's words, and for which dims."""

    action: str
    dims: frozenset[str]


@dataclass(frozen=True, eq=False)
class SizeTensor:
    """A small tensor that is computed from sizes: its `elements`, or one formula `along` it.

    If it depends on real sizes it is a *size input* of the static graph, and otherwise a constant.
    """

    name: str
    dtype: DType
    shape: tuple[Size, ...]
    elements: tuple[Scalar, ...] = ()
    along: Scalar | None = None
    # The dims whose sizes or positions its real elements may depend on.
    shown: frozenset[str] = frozenset()

    @property
    def values(self) -> tuple[Scalar, ...]:
        return self.elements if self.along is None else (self.along,)

    @cached_property
    def is_input(self) -> bool:
        return any(map(is_padded, self.values))

    def evaluate(self, point: Point) -> NDArray[Any]:
        shape = [point(at_bucket(size)) for size in self.shape]
        if self.along is None:
            values = [point.scalar(element) for element in self.elements]
        else:
            values = point.along(self.along, int(np.prod(shape)))
        with np.errstate(over="ignore"):
            return np.array(values, self.dtype).reshape(shape)


@dataclass(frozen=True, slots=True)
class Port:
    """An input or an output, with its real shape. A value that is no tensor has neither field."""

    dtype: DType | None = None
    shape: tuple[Size, ...] | None = None


@dataclass(frozen=True, slots=True)
class Guard:
    """A check of the real request, for something that the compiler could not prove.

    | `test`    | Holds if                                |
    | finite    | the inputs `names` lie within `LARGEST_INPUT`, or integers `largest_integer` |
    | numbers   | the inputs `names` have no NaN          |
    | nonzero   | the inputs `names` have no 0            |
    | no_nan    | the outputs `names` have no NaN         |
    | no_flag   | one more output of the graph is not NaN |
    | zero      | the outputs `names` are all 0           |
    | runs      | no node of the graph fails              |

    If it does not hold, the request is served `otherwise`: "unpadded" on the CPU, or in a graph
    that presumes nothing; with its state "copied" in and out; or "alone" in its row. A guard of the
    `scope` "row" reads an output that has one element for each row of a merged graph.
    """

    test: Literal["finite", "numbers", "nonzero", "no_nan", "no_flag", "zero", "runs"]
    names: tuple[str, ...]
    reason: str
    otherwise: Literal["unpadded", "copied", "alone"]
    scope: Literal["request", "row"] = "request"
    largest_integer: int = LARGEST_OFFSET

    @property
    def reads_inputs(self) -> bool:
        return self.test in ("finite", "numbers", "nonzero")


def blank(dtype: DType) -> int | str:
    """What inputs are padded with."""
    return "" if dtype.kind == "O" else 0


def dtype_named(name: str) -> DType:
    """numpy learns such names as bfloat16 from ml_dtypes, which is slow to import."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401
    return np.dtype(np.sctypeDict[name])
