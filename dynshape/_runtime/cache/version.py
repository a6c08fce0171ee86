"""A hash of the code that analyses models and writes static graphs."""

import hashlib
import platform
import time
from collections.abc import Iterator
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

import numpy as np
import onnx

_IMPORTED = time.time()


def code_version() -> str | None:
    """None if dynshape's own files cannot be read. Its stored results are then not reused."""
    source = _source_digest()
    return source and f"{source} {onnx.__version__} {np.__version__} {platform.python_version()}"


@cache
def _source_digest() -> str | None:
    digest, files = hashlib.sha256(), list(_modules(resources.files("dynshape")))
    for file in files:
        # It was upgraded while this process ran.
        if isinstance(file, Path) and file.stat().st_mtime > _IMPORTED:
            return None
        digest.update(file.read_bytes())
    return digest.hexdigest()[:32] if files else None


def _modules(folder: Traversable) -> Iterator[Traversable]:
    """The source files under a folder, which may be in a zip archive."""
    for child in sorted(folder.iterdir(), key=lambda each: each.name):
        if child.name.endswith((".py", ".pyc")):
            yield child
        elif child.is_dir() and child.name != "__pycache__":
            yield from _modules(child)
