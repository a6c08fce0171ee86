"""Writing a file so that a reader finds all of it or none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def temporary_in(folder: Path) -> Iterator[Path]:
    """A new path to write to. The file is removed, unless it has been moved."""
    temporary = folder / f".draft-{os.urandom(8).hex()}"
    try:
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, *, write_in: Path | None = None) -> Iterator[Path]:
    """A path to write to, which then becomes `path` in one step, or is removed on an error."""
    with temporary_in(write_in or path.parent) as temporary:
        yield temporary
        temporary.replace(path)
