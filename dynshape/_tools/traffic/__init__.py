"""The sizes that requests had, from a file or from memory.

A file is read as people and spreadsheets save it, and in bounded memory.
"""

import io
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from dynshape._errors import ConfigError
from dynshape._serve.recorder import Recorder
from dynshape._tools.traffic.cells import LARGEST, KnownDims, assign_columns
from dynshape._tools.traffic.table import find_table, sizes_on_one_line

InMemorySizes = Iterable[int] | Mapping[int, int] | Mapping[str, Iterable[int]]

_BLOCK = 2**20  # characters
_EXACT_COMBINATIONS = 2**17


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


def read_traffic(
    path: str | os.PathLike[str], known: KnownDims, *, progress: bool = False
) -> Traffic:
    """The traffic in a file. A cell that is bad or ambiguous is an error that names its line."""
    source = os.fspath(path)
    try:
        with Path(path).open("rb") as file:
            # Digits are the same in every code page; only titles and remarks suffer.
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "replace")
            with text:
                return _read(_blocks(text, source, progress), known, source)
    except OSError as error:
        raise ConfigError(f"cannot read the traffic file {source}: {error.strerror}") from None


def _read(blocks: Iterator[list[str]], known: KnownDims, source: str) -> Traffic:
    head = next(blocks, [])
    listed = sizes_on_one_line(head, source)
    head = listed or head
    table = find_table(head, known, source)
    recorder = Recorder(list(table.columns.dims), capacity=_EXACT_COMBINATIONS)
    lines_before = table.first_row
    for block in chain([head[table.first_row :]], blocks):
        # Traffic repeats itself, so most lines are counted without being parsed.
        for line, repeats in Counter(block).items():
            try:
                sizes, count = table.parse(line)
            except ValueError as error:
                place = f"{'item' if listed else 'line'} {lines_before + block.index(line) + 1}"
                raise ConfigError(f"{source}, {place}: {error}") from None
            if count:
                recorder.add(sizes, count * repeats)
        lines_before += len(block)

    counts = recorder.counts()
    if not counts:
        raise ConfigError(f"{source} holds no requests: every count is 0")
    return Traffic(
        recorder.names if table.header else (),
        np.array(list(counts), np.int64),
        np.array(list(counts.values()), np.float64),
    )


def _blocks(file: TextIO, source: str, progress: bool) -> Iterator[list[str]]:
    """Whole lines, a bounded number of characters at a time."""
    total = os.fstat(file.fileno()).st_size or None
    lines_before = 0
    with tqdm(
        desc="reading",
        total=total,
        unit="B",
        unit_scale=True,
        delay=1,
        leave=False,
        disable=not progress,
    ) as bar:
        while text := file.read(_BLOCK):
            rest = file.readline(_BLOCK)
            lines = (text + rest).removesuffix("\n").split("\n")
            if "\0" in text:
                raise ConfigError(f"{source} is not a text file; save the sizes as CSV")
            lines_before += len(lines)
            if len(rest) == _BLOCK:
                raise ConfigError(
                    f"{source}, line {lines_before}: the line is too long; put one request on each"
                )
            yield lines
            bar.update(len(text) + len(rest))
