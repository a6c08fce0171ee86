"""Hashing and writing large data."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from dynshape._model.storage import Extent

_CHUNK = 4 << 20


def digest(extents: Iterable[Extent]) -> str:
    """A hash of the contents, taken on several cores, since a warm start waits for it.

    It tells versions of the user's own data apart, so SHA-1 is enough. On processors without
    SHA instructions it is twice as fast as SHA-256.
    """
    chunks = [
        extent.part(start, min(_CHUNK, extent.length - start))
        for extent in extents
        for start in range(0, extent.length, _CHUNK)
    ]
    if sum(chunk.length for chunk in chunks) <= _CHUNK:
        hashes = list(map(_sha1, chunks))
    else:
        with ThreadPoolExecutor(thread_name_prefix="dynshape-hash") as threads:
            hashes = list(threads.map(_sha1, chunks))
    return _sha1(Extent.of(b"".join(hashes))).hex()


def _sha1(extent: Extent) -> bytes:
    return hashlib.sha1(extent.view(), usedforsecurity=False).digest()


@contextmanager
def replacing(path: Path, *, drafts: Path | None = None) -> Iterator[Path]:
    """A path to write to, which then becomes `path` in one step, or is removed on an error."""
    draft = (drafts or path.parent) / f".draft-{secrets.token_hex(8)}"
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
