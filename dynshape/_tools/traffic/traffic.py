"""Traffic as arrays, and how sizes held in memory become that."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._errors import ConfigError
from dynshape._tools.traffic.cells import LARGEST
from dynshape._tools.traffic.columns import KnownDims, assign_columns

InMemorySizes = Iterable[int] | Mapping[int, int] | Mapping[str, Iterable[int]]


@dataclass(frozen=True)
class Traffic:
    """`counts[i]` requests had the sizes `sizes[i]`. A bare list has one column and no `names`."""

    names: tuple[str, ...]
    sizes: NDArray[np.int64]
    counts: NDArray[np.float64]


def traffic_from_memory(given: InMemorySizes, known: KnownDims) -> Traffic:
    """Traffic from a list of sizes, a histogram such as a `Counter`, or named columns."""
    names: tuple[str, ...] = ()
    counts = None
    if not isinstance(given, Mapping):
        columns = [_whole_numbers(given, "sizes")]
    elif not any(isinstance(key, str) for key in given):
        columns = [_whole_numbers(given.keys(), "the keys of sizes")]
        counts = _whole_numbers(given.values(), "the counts in sizes")
    else:
        header, values = [str(key) for key in given], list(given.values())
        roles = assign_columns(header, range(len(header)), known, "sizes")
        read = {
            position: _whole_numbers(values[position], f"sizes[{header[position]!r}]")
            for position in (*roles.dims.values(), roles.count)
            if position is not None
        }
        if len({len(column) for column in read.values()}) > 1:
            lengths = ", ".join(f"{header[at]} has {len(column)}" for at, column in read.items())
            raise ConfigError(f"sizes: the columns differ in length: {lengths}")
        names, columns = tuple(roles.dims), [read[position] for position in roles.dims.values()]
        counts = None if roles.count is None else read[roles.count]

    sizes = np.column_stack(columns)
    weights = np.ones(len(sizes)) if counts is None else counts.astype(np.float64)
    if not weights.any():
        raise ConfigError("sizes holds no requests")
    return Traffic(names, *_merged(sizes[weights > 0], weights[weights > 0]))


def _merged(
    sizes: NDArray[np.int64], counts: NDArray[np.float64]
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """One row for each combination. Several times faster than `np.unique(axis=0)`."""
    order = np.lexsort(sizes.T)
    sizes, counts = sizes[order], counts[order]
    firsts = np.flatnonzero(np.r_[True, (sizes[1:] != sizes[:-1]).any(axis=1)])
    return sizes[firsts], np.add.reduceat(counts, firsts)


def _whole_numbers(values: Any, where: str) -> NDArray[np.int64]:
    expected = f"{where} must be a flat list of whole numbers"
    if isinstance(values, str | bytes):
        raise ConfigError(f"{expected}, not {type(values).__name__}")
    try:
        array = np.asarray(values if isinstance(values, np.ndarray) else list(values))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{expected}: {error}") from None
    if array.ndim != 1:
        raise ConfigError(f"{expected}; for several dims, pass a dict with one list for each")
    if array.dtype.kind not in "iuf":
        raise ConfigError(f"{expected}, not of {array.dtype.name}")
    valid = (array >= 0) & (array <= np.float64(LARGEST)) & (array == np.floor(array))
    if not valid.all():
        position = int(valid.argmin())
        raise ConfigError(f"{expected} from 0 up, but item {position} is {array[position]}")
    return array.astype(np.int64)
