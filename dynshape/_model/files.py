"""Hashing and writing large data."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dynshape._model.storage import Extent
from dynshape._signals import ignoring

_CHUNK = 4 << 20


def digest(extents: Iterable[Extent]) -> str:
    """A hash that names the contents.

    It tells versions of the user's own data apart, so SHA-1 is enough. On processors without
    SHA instructions it is twice as fast as SHA-256.
    """
    return _in_chunks(_sha1, extents)


def digest_of_file(path: Path) -> str:
    return digest([Extent.of_file(path)])


def digest_of_json(value: object) -> str:
    return _sha1(Extent.of(json.dumps(value, sort_keys=True).encode())).hex()


def checksum_of_file(path: Path) -> str:
    """A checksum that only detects damage, in at most half the time of a digest."""
    return _in_chunks(_crc32, [Extent.of_file(path)])


def _in_chunks(function: Callable[[Extent], bytes], extents: Iterable[Extent]) -> str:
    """Hash chunks on several cores, since a warm start waits for the result."""
    chunks = [
        extent.part(start, min(_CHUNK, extent.length - start))
        for extent in extents
        for start in range(0, extent.length, _CHUNK)
    ]
    hashes = None
    if sum(chunk.length for chunk in chunks) > 2 * _CHUNK:
        # No thread can be started once the main thread has ended.
        with ignoring(RuntimeError), ThreadPoolExecutor(None, "dynshape-hash") as threads:
            hashes = list(threads.map(function, chunks))
    return _sha1(Extent.of(b"".join(hashes or map(function, chunks)))).hex()


def _sha1(extent: Extent) -> bytes:
    return hashlib.sha1(extent.view(), usedforsecurity=False).digest()


def _crc32(extent: Extent) -> bytes:
    return zlib.crc32(extent.view()).to_bytes(4) + extent.length.to_bytes(4)
