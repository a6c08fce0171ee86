"""What one cell of a traffic file holds, however it was typed or saved."""

import re
import unicodedata
from decimal import Decimal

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
