"""The cheapest buckets for one dim, exactly, by dynamic programming."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_FAN_OUT = 8


@dataclass(frozen=True)
class Partition:
    """Which candidates are buckets, as ascending indices that end with the last, and the cost."""

    chosen: Ints
    cost: float


def best_partitions(demand: Floats, price: Floats) -> Iterator[Partition]:
    """The best partition with at most 1, 2, 3 ... buckets, up to one for every candidate.

    Both arguments have a row for each candidate size, in ascending order. The requests whose
    smallest fit is candidate `i` cost `demand[i] @ price[j]` in bucket `j`, and that must not fall
    as `j` grows. Each further bucket takes O(n log n) time.

    >>> sizes, requests = np.array([[10.0], [12.0], [99.0]]), np.ones((3, 1))
    >>> [(best.chosen.tolist(), best.cost) for best in best_partitions(requests, sizes)]
    [([2], 297.0), ([1, 2], 123.0), ([0, 1, 2], 121.0)]
    """
    none = np.zeros((1, demand.shape[1]))
    served = np.vstack([none, demand.cumsum(axis=0)])
    price = np.vstack([none, price])
    cost = np.r_[0.0, np.full(len(demand), np.inf)]
    starts = []
    for _ in range(len(demand)):
        cost, start = _add_bucket(cost, served, price)
        starts.append(start.astype(np.int32))  # These are most of the memory.
        ends = [len(demand)]
        for earlier in reversed(starts):
            if end := int(earlier[ends[-1]]):
                ends.append(end)
        yield Partition(np.array(ends[::-1]) - 1, float(cost[-1]))


def _add_bucket(cost: Floats, served: Floats, price: Floats) -> tuple[Floats, Ints]:
    """For each `end`: the least cost of the first `end` candidates, given one bucket more than
    `cost` had, and where the range of that last bucket starts.

    Since prices never fall, the best start never moves left as the end moves right. So a few ends
    are solved first, and each narrows the search for those between them.
    """
    n = len(cost) - 1
    best, start = np.zeros(n + 1), np.zeros(n + 1, np.int64)
    stride = 1
    while stride * _FAN_OUT <= n:
        stride *= _FAN_OUT
    while stride:
        ends = np.arange(stride, n + 1, stride)
        solved = stride * _FAN_OUT
        left, right = ends // solved * solved, -(-ends // solved) * solved
        low = start[left]
        high = np.where(right <= n, start[np.minimum(right, n)], n).clip(low, ends - 1)

        widths = high - low + 1
        offsets = widths.cumsum() - widths
        starts = np.arange(widths.sum()) + (low - offsets).repeat(widths)
        last_bucket = served[ends].repeat(widths, axis=0) - served.take(starts, axis=0)
        totals = cost[starts] + np.einsum("ij,ij->i", last_bucket, price[ends].repeat(widths, 0))

        best[ends] = np.minimum.reduceat(totals, offsets)
        winners = np.flatnonzero(totals == best[ends].repeat(widths))
        start[ends] = starts[winners[winners.searchsorted(offsets)]]
        stride //= _FAN_OUT
    return best, start
