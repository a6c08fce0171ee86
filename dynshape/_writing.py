"""Writing a file so that a reader finds all of it or none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """A new path to write to. The file is removed, unless it has been moved."""
    draft = folder / f".draft-{os.urandom(8).hex()}"
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, *, drafts: Path | None = None) -> Iterator[Path]:
    """A path to write to, which then becomes `path` in one step, or is removed on an error."""
    with draft_in(drafts or path.parent) as draft:
        yield draft
        draft.replace(path)
