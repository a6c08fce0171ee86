"""How the results of a node depend on the positions along a dim. Cutting and merging read this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import reduce
from typing import Any, TypeAlias

from dynshape._compile.ir.facts import Fact, Tensor
from dynshape._plan.statistics import StatisticKind
from dynshape._plan.windows import Window
from dynshape._sizes import Point, Scalar, Size, all_dims, is_measured

_SMALL, _FAR = 64, 2**40


class Reach(Enum):
    POINTWISE = "pointwise"  # A position depends on itself alone, wherever it lies.
    # It depends on other positions or on its own place, but a mask or an offset can confine that to
    # one request.
    SEGMENTABLE = "segmentable"
    GLOBAL = "global"


POINTWISE, SEGMENTABLE, GLOBAL = Reach.POINTWISE, Reach.SEGMENTABLE, Reach.GLOBAL


Dependence: TypeAlias = Reach | Window


@dataclass(frozen=True, slots=True)
class Edge:
    """The result is made of the positions from `near` up to `far`, counted from one end."""

    at_end: bool
    near: Size
    far: Size

    @staticmethod
    def of(size: Size, low: Size, high: Size) -> Edge | None:
        """For the positions from `low` up to `high` of an axis, if they stay close to one end."""
        dims = all_dims([size, low, high])
        if len(dims) != 1 or not grows(size, *dims):
            return None
        if not grows(high, *dims):
            return Edge(False, low, high)
        return None if grows(size - low, *dims) else Edge(True, size - high, size - low)


Local: TypeAlias = Window | Edge


@dataclass(frozen=True, slots=True, eq=False)
class Summary:
    """A node reads `x` along these axes only through statistics, which tiles can share.

    `kinds` names them, as a `Statistic` does. A norm has an `epsilon`, and goes on to apply them.
    Any other node returns its one statistic. With no kinds, only its own kernel can compute that.
    """

    x: Tensor
    axes: Sequence[int]
    kinds: Sequence[StatisticKind]
    epsilon: float | None = None


@dataclass(frozen=True, slots=True)
class Score:
    """Any number up to this magnitude. Where that is infinite, it may be -inf, but not +inf."""

    most: float


Known: TypeAlias = float | Score | None  # What an element is known to hold.


@dataclass(frozen=True, slots=True)
class Pairs:
    """A tensor with an element for each query and key along `dim`, such as a mask or scores.

    An element depends on the distance between the two, and on the tensors `sources` at their
    places. `values` are those of keys more than `before` behind the query, of the query's own key,
    and of keys more than `after` ahead. They presume that the sources are finite, and that the
    `factors` among them are small.
    """

    dim: str
    sources: frozenset[str]
    values: tuple[Known, Known, Known]
    before: int = 0
    after: int = 0
    is_weighted: bool = False  # After a softmax, an element depends on all of its row in the band.
    factors: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Band:
    """The node ends an attention whose mask confines it to a window of the tensors `sources`."""

    dim: str
    window: Window
    sources: Sequence[str]
    factors: frozenset[str]  # As in `Pairs`.


def grows(size: Size, dim: str) -> bool:
    """Whether a size has no bound as the dim grows. `min(n, 3)` and `n % 4` have one."""
    if dim not in (dims := all_dims([size])) or is_measured(size):
        return dim in dims
    near, far = (Point(dict.fromkeys(dims, _SMALL) | {dim: n})(size) for n in (_FAR, 2 * _FAR))
    return abs(far - near) > _FAR >> 24


def worst(a: Reach, b: Reach) -> Reach:
    return a if b in (a, POINTWISE) else b if a is POINTWISE else GLOBAL


def as_reach(how: Reach | Local) -> Reach:
    """A claim as a plain `Reach`, for where a window or an edge cannot be used."""
    if isinstance(how, Reach):
        return how
    return SEGMENTABLE if isinstance(how, Edge) or how.segmentable else GLOBAL


@dataclass(eq=False)
class Claims:
    """What one node's rule says of each dim. A dim that it does not mention is global.

    A window or an edge says how the node reads one input: the first that grows along the dim.
    It is kept apart from the other claims, and stands only while all of those are pointwise.
    So it cannot hide one of them.
    """

    inputs: Sequence[Fact | None] = ()  # Without those that the rule takes as parameters.
    outputs: Sequence[Fact | None] = ()
    op: str = ""  # The node's operator. In a subgraph, its origin is the node around it.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    label: str = ""  # The node's own name, also in a subgraph.
    # The inputs that a Concat puts before, and after, the one that grows.
    borders: tuple[Sequence[str], Sequence[str]] = ((), ())
    places: Sequence[str] = ()  # What holds nothing but the positions that the window describes.
    summary: Summary | None = None
    band: Band | None = None
    _stated: dict[str, Reach] = field(default_factory=dict)
    _implied: dict[str, Reach] = field(default_factory=dict)
    _of_repairs: dict[str, Reach] = field(default_factory=dict)
    _local: dict[str, Local] = field(default_factory=dict)

    def state(self, how: Reach | Local, sizes: Iterable[Scalar]) -> None:
        for size in sizes:
            dims, reach = all_dims([size, how.before if isinstance(how, Window) else 0]), how
            if not isinstance(how, Reach) and len(dims) == 1:
                is_only = self._local.setdefault(min(dims), how) == how
                reach = POINTWISE if is_only else GLOBAL
            _lower(self._stated, dims, as_reach(reach))

    def worsen(self, how: Reach | Local, sizes: Iterable[Scalar], repair: bool = False) -> None:
        """Add a claim of a helper, or of another rule that a rule uses. It can only make it worse.

        A `repair` moves elements only so that the node computes what it always did. So its claims
        say nothing about a node whose rule has stated a window.
        """
        _lower(self._of_repairs if repair else self._implied, all_dims(sizes), as_reach(how))

    def retract(self) -> None:
        """Drop every claim so far, for a rule that knows better than the rules that it has used."""
        self._stated, self._implied, self._of_repairs, self._local = {}, {}, {}, {}

    def local(self, dim: str) -> Local | None:
        """The window or the edge along a dim, if the node depends on nothing else along it."""
        return self._local.get(dim) if self._reach(dim) is POINTWISE else None

    def along(self, dim: str) -> Dependence:
        if isinstance(window := self.local(dim), Window):
            return window
        others = as_reach(self._local.get(dim, POINTWISE)), self._of_repairs.get(dim, POINTWISE)
        return reduce(worst, others, self._reach(dim))

    def _reach(self, dim: str) -> Reach:
        return worst(self._stated.get(dim, GLOBAL), self._implied.get(dim, POINTWISE))


def _lower(claims: dict[str, Reach], dims: Iterable[str], how: Reach) -> None:
    claims |= {dim: worst(claims.get(dim, how), how) for dim in dims}
