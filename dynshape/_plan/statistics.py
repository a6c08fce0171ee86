"""Statistics of a whole request, gathered from its tiles."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dynshape._sizes import Point, Size

# "spread" is the root of the variance plus epsilon, and "rms" that of the mean square plus epsilon.
StatisticKind: TypeAlias = Literal["sum", "mean", "max", "min", "spread", "rms"]

_MOST_AT_ONCE = 1 << 17  # Elements. The temporary arrays of this many stay in a core's cache.
_SHORT_ROW = 512
_EXTREMES = {"max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Statistic:
    """Values that summarise the tensor `source` over `axes`. Each of `results` has this `shape`.

    If that has fewer elements than the other axes of the source, neighbours are pooled. That is how
    a group norm pools its channels.
    """

    source: str
    axes: tuple[int, ...]
    results: Mapping[str, StatisticKind]
    shape: tuple[Size, ...]
    dtype: np.dtype[Any]
    epsilon: float = 0.0


class Tally:
    """One statistic of one request. Each position of its source must be added exactly once.

    Sums are kept in double precision. Squares are summed about each block's own mean, and blocks
    are joined as Chan, Golub and LeVeque do it, so a large mean does not swamp the variance.
    """

    def __init__(self, statistic: Statistic, source_shape: Sequence[int]) -> None:
        self._statistic, self._axes = statistic, statistic.axes
        self._kinds = set(statistic.results.values())
        shape = [1 if axis in self._axes else size for axis, size in enumerate(source_shape)]
        is_exact = statistic.dtype.kind in "biu" or not self._kinds.isdisjoint(_EXTREMES)
        self._total = np.zeros(shape, statistic.dtype if is_exact else np.float64)
        self._count = np.zeros(shape, np.int64)
        self._squares = np.zeros(shape, np.float64)

    def add(self, part: NDArray[Any], starts: Sequence[int]) -> None:
        """`part` lies in the source from `starts` on."""
        with np.errstate(all="ignore"):
            for block, corner in _blocks(part, list(starts)):
                spans = enumerate(zip(corner, block.shape, strict=True))
                here = tuple(
                    slice(1) if i in self._axes else slice(a, a + n) for i, (a, n) in spans
                )
                self._add(block, self._total[here], self._count[here], self._squares[here])

    def results(self, point: Point) -> dict[str, NDArray[Any]]:
        statistic = self._statistic
        shape = [point(size) for size in statistic.shape]
        parts = self._total, self._count, self._squares
        totals, counts, squares = (each.reshape(math.prod(shape), -1) for each in parts)
        with np.errstate(all="ignore"):
            return {
                name: _finished(kind, totals, counts, squares, statistic.epsilon)
                .astype(statistic.dtype)
                .reshape(shape)
                for name, kind in statistic.results.items()
            }

    def _add(
        self, block: NDArray[Any], total: NDArray[Any], count: NDArray[Any], squares: NDArray[Any]
    ) -> None:
        """Update these views of the running values."""
        added = block.size // total.size
        if extreme := _EXTREMES.get(min(self._kinds)):
            found = extreme.reduce(block, self._axes, keepdims=True)
            total[...] = np.where(count > 0, extreme(total, found), found)
        elif total.dtype != np.float64:
            total += block.sum(self._axes, total.dtype, keepdims=True)
        else:
            block = block.astype(np.float32) if block.itemsize < 4 else block
            own = self._sum(block)
            if "rms" in self._kinds:
                squares += self._sum(np.square(block))
            if "spread" in self._kinds:
                guess = (own / added).astype(block.dtype)
                deviations = block - guess
                error = self._sum(deviations)  # What rounding left in the guess of the mean.
                own = guess.astype(np.float64) * added + error
                squares += self._sum(np.square(deviations, out=deviations)) - error**2 / added
                gap = own / added - total / np.maximum(count, 1)
                squares += gap**2 * (count / (count + added) * added)
            total += own
        count += added

    def _sum(self, block: NDArray[Any]) -> Any:
        """Rows are added in their own precision: short ones by einsum, which is quicker, and long
        ones pairwise, which stays accurate.
        """
        if block.ndim - 1 in self._axes:
            is_short = block.shape[-1] <= _SHORT_ROW
            block = (np.einsum("...i->...", block) if is_short else block.sum(-1))[..., None]
        return block.sum(self._axes, np.float64, keepdims=True)


def _blocks(part: NDArray[Any], starts: list[int]) -> Iterator[tuple[NDArray[Any], list[int]]]:
    """`part` in small blocks, each with its place in the source."""
    if part.size <= _MOST_AT_ONCE:
        yield from [(part, starts)] if part.size else []
        return
    axis = next(axis for axis, size in enumerate(part.shape) if size > 1)
    step = max(_MOST_AT_ONCE * part.shape[axis] // part.size, 1)
    for first in range(0, part.shape[axis], step):
        corner = [*starts[:axis], starts[axis] + first, *starts[axis + 1 :]]
        yield from _blocks(part[(*[slice(None)] * axis, slice(first, first + step))], corner)


def _finished(
    kind: StatisticKind,
    totals: NDArray[Any],
    counts: NDArray[Any],
    squares: NDArray[Any],
    epsilon: float,
) -> Any:
    """One value for each row, whose columns are the neighbours that are pooled."""
    if extreme := _EXTREMES.get(kind):
        return extreme.reduce(totals, 1)
    total, count = totals.sum(1, totals.dtype), counts.sum(1)
    if kind in ("sum", "mean"):
        return total if kind == "sum" else total / count
    if kind == "spread":
        squares = squares + counts * (totals / counts - (total / count)[:, None]) ** 2
    return np.sqrt(np.maximum(squares.sum(1), 0) / count + epsilon)
