"""Finds the table in the first lines of a file: its separator, its header and its first row."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, filterfalse, islice

from dynshape._errors import ConfigError
from dynshape._serve.traffic_file import VERSION
from dynshape._tools.traffic.cells import (
    Columns,
    KnownDims,
    assign_columns,
    is_name,
    is_numeric,
    whole_number,
)

_SEPARATORS = "\t;, "  # Each may occur inside the cells of a file that uses an earlier one.
_SAMPLE = 200  # rows
_BARE_LIST = Columns({"": 0})

# Blank rows, the brackets of a list, comments (but not a spreadsheet's #N/A), code fences and
# Excel's separator hint.
_FILLER = re.compile(r'[\s,;"\[\]]*|\s*"?#(?![A-Z/0]+[!?]|N/A).*|```.*|"?sep=.*')
_STANDALONE_NUMBER = re.compile(r"(?<![\w:.])\d")


@dataclass(frozen=True)
class Table:
    """How to read the rows. A bare list has no `header`, and one column with an empty name."""

    separator: str
    header: Sequence[str]
    columns: Columns
    first_row: int

    def parse(self, line: str) -> tuple[tuple[int, ...], int]:
        """The sizes on a line and their count, which is 0 for a line that holds no request."""
        if not line[:1].isdecimal() and _FILLER.fullmatch(line):
            return (), 0
        cells = split(line, self.separator)
        if cells == self.header:  # Files joined end to end.
            return (), 0
        version, count = self.columns.version, self.columns.count
        if version is not None and self._number(cells, version) > VERSION:
            raise ValueError(
                f"the file has format {cells[version]}, and this release reads up to {VERSION}; "
                "upgrade dynshape"
            )
        if len(cells) > (width := len(self.header) or 1):
            raise ValueError(
                f"the row has {len(cells)} cells, but the table has {width}; "
                "name every column in a header, and write numbers in digits only"
            )
        sizes = tuple([self._number(cells, position) for position in self.columns.dims.values()])
        return sizes, 1 if count is None else self._number(cells, count)

    def _number(self, cells: list[str], position: int) -> int:
        # Where a comma separates the columns, it is not the decimal mark.
        decimal_point = self.separator == "," and len(self.header) > 1
        try:
            cell = cells[position] if position < len(cells) else ""
            return whole_number(cell, decimal_point=decimal_point)
        except ValueError as error:
            column = f"in column {self.header[position]!r}, " if self.header else ""
            raise ValueError(f"{column}{error}") from None


def split(line: str, separator: str) -> list[str]:
    """The cells of a line, without the empty ones at its end."""
    line = line.strip(" \ufeff")
    if '"' in line or separator == " ":
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:  # Too long to be a number, which is what the caller will say.
            cells = [line]
    else:
        cells = line.split(separator)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def sizes_on_one_line(lines: list[str], source: str) -> list[str]:
    """The cells of a file that is just one list, such as `[12, 36, 128]`; otherwise none."""
    content = list(islice(filterfalse(_FILLER.fullmatch, lines), 2))
    if len(content) != 1:
        return []
    line = content[0].strip()
    separator = _separator([line])
    cells = split(line.strip("[]"), separator)
    # Two bare numbers could as well be one, as in 1,500, or a size and its count.
    if not ((len(cells) > 2 or line[0] == "[") and all(map(is_numeric, cells))):
        return []
    # Nobody starts a size with a zero, or leaves out the space after only some of the commas.
    tail = r"\d{3}|0+" if separator == "," and re.search(r",\s+\d", line) else r"0\d\d"
    if separator in ", " and (found := re.search(rf"\b[1-9]\d*({separator}({tail})\b)+", line)):
        raise ConfigError(
            f"{source}: {found[0]!r} is ambiguous: it may be one size or several; write whole "
            "numbers in digits only, with a comma and a space between them"
        )
    return cells


def find_table(lines: Sequence[str], known: KnownDims, source: str) -> Table:
    """The table that starts somewhere in `lines`.

    Only titles are passed over: a bad first row is left in, to be reported like any other.
    """
    content = list(islice((at for at, x in enumerate(lines) if not _FILLER.fullmatch(x)), _SAMPLE))
    separator = _separator([lines[at] for at in content[len(content) // 2 :]])  # Clear of titles.
    rows = [_Row(at, split(lines[at], separator)) for at in content]
    numeric = _numeric_columns(rows)
    if not numeric:
        where = f", line {content[-1] + 1}" if content else ""
        raise ConfigError(f"{source}{where}: found no sizes; expected rows of whole numbers")
    first = next((row for row in rows if numeric <= row.numeric), rows[-1])
    above = rows[: rows.index(first)]
    header = _header(above, numeric, known)

    if numeric == {0} and not (header and header.is_known(known)):
        if above and above[-1].is_prose and above[-1].at < first.at - 1:  # A title, then a gap.
            return Table(separator, (), _BARE_LIST, first.at)
        if header is None:
            return Table(separator, (), _BARE_LIST, 0)
    if header is None:  # numpy.savetxt writes it as a comment.
        at = max(content[0] - 1, 0)
        header = _Row(at, split(lines[at].removeprefix("#"), separator))
        if len(header.cells) != len(first.cells) or not header.could_name(numeric):
            raise ConfigError(
                f"{source}, line {first.at + 1}: the row has {len(first.cells)} cells, but no "
                "header names them; add one, such as 'sequence_length,count'"
            )
    with_numbers = {column for row in rows if row.at > header.at for column in row.numeric}
    columns = assign_columns(header.cells, with_numbers, known, f"{source}, line {header.at + 1}")
    return Table(separator, header.cells, columns, header.at + 1)


@dataclass(frozen=True)
class _Row:
    at: int
    cells: list[str]

    @property
    def numeric(self) -> set[int]:
        return {column for column, cell in enumerate(self.cells) if is_numeric(cell)}

    @property
    def is_prose(self) -> bool:
        return any(" " in cell for cell in self.cells)

    def is_known(self, known: KnownDims) -> bool:
        return any(map(known.expects, self.cells))

    def could_name(self, columns: set[int]) -> bool:
        if len(self.cells) <= max(columns):
            return False
        if len(self.cells) == 1 and _STANDALONE_NUMBER.search(self.cells[0]):  # "about 12"
            return False
        headings = [self.cells[column] for column in columns if self.cells[column]]
        return bool(headings) and all(map(is_name, headings))


def _separator(lines: Sequence[str]) -> str:
    for separator in _SEPARATORS:
        if 2 * sum(separator in line.strip(" ") for line in lines) > len(lines):
            return separator
    return ","


def _numeric_columns(rows: Sequence[_Row]) -> set[int]:
    """The columns that hold a number in most of the rows that hold any."""
    filled = [row.numeric for row in rows if row.numeric]
    filled = filled[len(filled) // 2 :]
    votes = Counter(chain.from_iterable(filled))
    return {column for column in votes if 2 * votes[column] > len(filled)} or set(votes)


def _header(rows: Sequence[_Row], numeric: set[int], known: KnownDims) -> _Row | None:
    """Which of the rows above the numbers names the columns."""
    for row in reversed(rows):
        if row.is_known(known) and not row.numeric:
            return row
    possible = [row for row in rows if row.could_name(numeric)]
    # Of two rows of plain words, the lower may be a bad request, which must not pass unnoticed.
    if len(possible) > 1 and possible[-2].at == possible[-1].at - 1 and not possible[-2].is_prose:
        return possible[-2]
    return possible[-1] if possible else None
