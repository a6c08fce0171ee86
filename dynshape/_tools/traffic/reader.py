"""Streams a traffic file, as people and spreadsheets save it, in bounded memory."""

import io
import json
import os
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

import numpy as np
from tqdm import tqdm

from dynshape._errors import ConfigError
from dynshape._session.recorder import Recorder
from dynshape._tools.traffic.columns import KnownDims
from dynshape._tools.traffic.table import find_table, sizes_on_one_line
from dynshape._tools.traffic.traffic import Traffic

_BLOCK = 2**20  # characters
_EXACT_COMBINATIONS = 2**17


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
