"""What the cells of a traffic table hold, and what each of its columns stands for."""

import re
import unicodedata
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from decimal import Decimal

from dynshape._errors import ConfigError, warn
from dynshape._serve.traffic_file import COUNT_COLUMN, VERSION_COLUMN, decode_name

LARGEST = 10**15  # Exact as a float, and far from overflowing an int64.

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,3})?")
_SPACED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([ _']\d{3})+")
_MARKED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_NUMERIC = re.compile(r"[+-]?[.,]?\d[\d.,_' ]*([eE][+-]?\d+)?")
_MISSING = re.compile(r"[+-]?(nan|inf|infinity)|n/a|na|null|none|#.*|\W*", re.IGNORECASE)


def is_numeric(cell: str) -> bool:
    """Whether the cell is meant as a number, be it a valid size or not."""
    return _NUMERIC.fullmatch(unicodedata.normalize("NFKC", cell)) is not None


def is_name(cell: str) -> bool:
    """Whether the cell could head a column: it is neither a number nor a missing one."""
    return cell == "'" or not (is_numeric(cell) or _MISSING.fullmatch(cell))


def whole_number(cell: str, *, decimal_point: bool = False) -> int:
    """The size or count in a cell. Raises `ValueError` with the reason if there is none.

    `12.000` is twelve thousand in much of the world, so it is refused unless the file is known to
    use a `decimal_point`.
    """
    if cell.isdecimal() and len(cell) < 16:
        return int(cell)
    if not cell:
        raise ValueError("the cell is empty; fill it in or delete the row")
    text = unicodedata.normalize("NFKC", cell)
    shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
    if _SPACED_THOUSANDS.fullmatch(text):
        text = re.sub(r"\D", "", text)
    if _MARKED_THOUSANDS.fullmatch(text) and not (decimal_point and "," not in text):
        raise ValueError(
            f"{shown} is ambiguous: its separator may mark thousands or decimals; "
            "write whole numbers in digits only"
        )
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{shown} is not a number; correct it, or put # before a remark")
    value = Decimal(text.replace(",", "."))
    if value < 0:
        raise ValueError(f"{shown} is negative")
    if value > LARGEST:
        raise ValueError(f"{shown} is too large")
    if value != int(value):
        raise ValueError(f"{shown} is not a whole number")
    return int(value)


@dataclass(frozen=True)
class KnownDims:
    """The dim names that the caller knows of. With a model, there are no others: `complete`."""

    names: Collection[str] = ()
    complete: bool = False

    def match(self, heading: str) -> str | None:
        """The dim that a heading names, forgiving letter case and `Batch Size` for `batch_size`."""
        name = decode_name(heading)
        if name in self.names:
            return name
        alike = [known for known in self.names if _folded(known) == _folded(name)]
        return alike[0] if len(alike) == 1 else None

    def expects(self, heading: str) -> bool:
        """Whether this heading has a meaning, whatever its column holds."""
        return heading.casefold() in (COUNT_COLUMN, VERSION_COLUMN) or bool(self.match(heading))


@dataclass(frozen=True)
class Columns:
    """The position of each column that matters."""

    dims: dict[str, int]
    count: int | None = None
    version: int | None = None


def assign_columns(
    header: Sequence[str], numeric: Container[int], known: KnownDims, where: str
) -> Columns:
    """Give each heading its role. `numeric` has the positions of the columns that hold numbers."""
    dims: dict[str, int] = {}
    ours: dict[str, int] = {}
    ignored = []
    for position, heading in enumerate(header):
        if heading.casefold() in (COUNT_COLUMN, VERSION_COLUMN):
            roles, name = ours, heading.casefold()
        elif (match := known.match(heading)) is not None:
            roles, name = dims, match
        elif not heading:  # A row index, as pandas and R write it.
            continue
        elif position in numeric and not known.complete:
            roles, name = dims, decode_name(heading)
        else:
            ignored.append(heading)
            continue
        if roles.setdefault(name, position) != position:
            raise ConfigError(f"{where}: two columns are called {name!r}; keep one")

    reason = "holds sizes"
    if known.complete:
        reason = f"names a dim of the model ({', '.join(known.names)})"
    if not dims:
        raise ConfigError(f"{where}: none of the columns ({', '.join(header)}) {reason}")
    if ignored:
        warn(f"{where}: ignoring {', '.join(map(repr, ignored))}: a column is read if it {reason}")
    return Columns(dims, ours.get(COUNT_COLUMN), ours.get(VERSION_COLUMN))


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
