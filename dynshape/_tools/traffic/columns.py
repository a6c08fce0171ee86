"""Decides what each column of a table of sizes stands for."""

import re
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass

from dynshape._errors import ConfigError, warn
from dynshape._session.traffic_file import COUNT_COLUMN, VERSION_COLUMN, decode_name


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
