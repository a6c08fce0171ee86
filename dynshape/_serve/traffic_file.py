"""The traffic file as dynshape writes it. Every later release must open these files.

Version 1 is plain UTF-8 CSV: a header, one column per dim, and `count`. It carries no marker, so
that any table of sizes is a valid file. A release that changes what a file means must add the
column `dynshape_format` with its version, and every earlier release then refuses the file.
"""

import csv
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

from dynshape._writing import replacing

VERSION = 1
VERSION_COLUMN = "dynshape_format"
COUNT_COLUMN = "count"
TEXT_MARK = "'"

_PLAIN_NAME = re.compile(r"[^\W\d]([\w .:/*+()-]*[\w)])?")


def encode_name(name: str) -> str:
    """A header cell that is neither a formula, a number nor one of our own columns.

    Separators are percent-encoded, not quoted: a spreadsheet that expects semicolons ignores the
    quotes of a comma-separated file, and would find a formula in `a;=1+1`.

    >>> [encode_name(name) for name in ("batch_size", "count", "=a;b")]
    ['batch_size', "'count", "'%3Da%3Bb"]
    """
    if _PLAIN_NAME.fullmatch(name) and name.casefold() not in (COUNT_COLUMN, VERSION_COLUMN):
        return name
    return TEXT_MARK + quote(name, safe=":/*+()", errors="surrogatepass")


def decode_name(cell: str) -> str:
    """The dim that a header cell names."""
    if cell.startswith(TEXT_MARK):
        return unquote(cell.removeprefix(TEXT_MARK), errors="surrogatepass")
    return cell


def write_traffic(
    path: str | os.PathLike[str], names: Sequence[str], counts: Mapping[tuple[int, ...], int]
) -> None:
    """Replace the file in one step, so that no reader sees half of it."""
    target = Path(path).resolve()
    try:
        with (
            replacing(target) as temporary,
            temporary.open("x", encoding="utf-8", newline="") as file,
        ):
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow([*map(encode_name, names), COUNT_COLUMN])
            writer.writerows((*sizes, count) for sizes, count in sorted(counts.items()))
            if target.is_file():
                shutil.copymode(target, temporary)
    except OSError as error:  # Name the caller's path, and not the temporary one.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
