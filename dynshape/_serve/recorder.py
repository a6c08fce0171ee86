"""Counts how often each combination of sizes occurs, in bounded memory."""

import os
import threading
from collections import Counter
from collections.abc import Sequence

from dynshape._serve.traffic_file import write_traffic

SizeTuple = tuple[int, ...]

_ALL_BITS = 64


class Recorder:
    """A thread-safe histogram of requests, each with one size for each of `names`.

    It is exact up to `capacity` distinct combinations. Past that, the dim with the most distinct
    sizes keeps fewer significant bits. Sizes round up, though never past the largest seen, so
    buckets that hold the record also hold the real traffic.
    """

    def __init__(self, names: Sequence[str], *, capacity: int = 2**16) -> None:
        self.names = tuple(names)
        self._capacity = capacity
        self._lock = threading.Lock()
        self._counts: dict[SizeTuple, int] = {}
        # Both stay empty while the record is exact, which keeps `add` to one dictionary update.
        self._bits: SizeTuple = ()
        self._largest: SizeTuple = ()

    @property
    def exact(self) -> bool:
        """Whether every size is still as it arrived."""
        return not self._bits

    def add(self, sizes: SizeTuple, count: int = 1) -> None:
        """Record `count` requests of these sizes."""
        with self._lock:
            if self._bits:
                self._largest = tuple(map(max, self._largest, sizes))
                sizes = tuple(map(_round_up, sizes, self._bits))
            counts = self._counts
            counts[sizes] = counts.get(sizes, 0) + count
            if len(counts) > self._capacity:
                self._coarsen()

    def copy(self) -> "Recorder":
        """An independent recorder that holds the same traffic."""
        twin = Recorder(self.names, capacity=self._capacity)
        with self._lock:
            twin._counts = self._counts.copy()
            twin._bits, twin._largest = self._bits, self._largest
        return twin

    def counts(self) -> dict[SizeTuple, int]:
        """The number of requests so far, for each combination of sizes."""
        snapshot = self.copy()
        if snapshot.exact:
            return snapshot._counts
        counts: Counter[SizeTuple] = Counter()
        for sizes, count in snapshot._counts.items():
            counts[tuple(map(min, sizes, snapshot._largest))] += count
        return counts

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the traffic as CSV, atomically."""
        write_traffic(path, self.names, self.counts())

    def _coarsen(self) -> None:
        columns = list(zip(*self._counts, strict=True))
        if self.exact:
            self._largest = tuple(map(max, columns))
        bits = list(self._bits or [_ALL_BITS] * len(columns))
        distinct = [len(set(column)) for column in columns]
        # Going well below the capacity makes the next pass rare.
        while len(set(zip(*columns, strict=True))) > max(self._capacity * 3 // 4, 1):
            dim = distinct.index(max(distinct))
            bits[dim] = max(min(bits[dim], self._largest[dim].bit_length()) - 1, 0)
            rounded = {size: _round_up(size, bits[dim]) for size in set(columns[dim])}
            columns[dim] = tuple(map(rounded.__getitem__, columns[dim]))
            distinct[dim] = len(set(rounded.values()))
        counts: dict[SizeTuple, int] = {}
        for sizes, count in zip(zip(*columns, strict=True), self._counts.values(), strict=True):
            counts[sizes] = counts.get(sizes, 0) + count
        self._counts, self._bits = counts, tuple(bits)


def _round_up(size: int, bits: int) -> int:
    """The next number with only `bits` significant bits. With none, all sizes become one."""
    if bits == 0:
        return 1 << _ALL_BITS
    shift = max(size.bit_length() - bits, 0)
    return -(-size >> shift) << shift
