"""Where the bytes of a model lie: in memory, or in a file that is mapped on demand."""

import mmap
import os
import weakref
from dataclasses import dataclass
from pathlib import Path

from dynshape._errors import ConfigError
from dynshape._signals import unless_signalled

# A file up to this size is read at once, so that nothing that happens to it later matters.
_READ_LIMIT = 4 << 20


class OpenFile:
    """A file as it was when opened. It may be renamed or deleted, but not rewritten."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)

    def __len__(self) -> int:
        return self._status.st_size

    def check(self) -> None:
        """Raise if the file is closed or rewritten, so that no old graph gets new weights."""
        if not self.close.alive:
            raise ConfigError(f"{self.path} has been closed. Create a new session.")
        now = os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns):
            raise ConfigError(
                f"{self.path} was rewritten after the model was loaded. Create a new session. "
                "To replace a model that is in use, write a new file and rename it over the old."
            )

    def is_in_place(self) -> bool:
        """Whether `path` still leads to this file."""
        try:
            return os.path.samestat(self.path.stat(), self._status)
        except unless_signalled(OSError):
            return False

    def view(self, offset: int, length: int) -> memoryview:
        self.check()
        if not length:
            return memoryview(b"")
        lead = offset % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(
            self._descriptor, lead + length, offset=offset - lead, access=mmap.ACCESS_READ
        )
        return memoryview(mapping)[lead:]


@dataclass(frozen=True, eq=False)
class Extent:
    """A run of bytes."""

    holder: bytes | OpenFile
    offset: int
    length: int

    @classmethod
    def of(cls, holder: bytes | OpenFile) -> "Extent":
        return cls(holder, 0, len(holder))

    @classmethod
    def of_file(cls, path: Path) -> "Extent":
        return cls.of(path.read_bytes() if path.stat().st_size <= _READ_LIMIT else OpenFile(path))

    def part(self, offset: int, length: int) -> "Extent":
        return Extent(self.holder, self.offset + offset, length)

    def view(self) -> memoryview:
        """The bytes, read-only and not copied. A file stays mapped only while the view lives."""
        if isinstance(self.holder, OpenFile):
            return self.holder.view(self.offset, self.length)
        return memoryview(self.holder)[self.offset : self.offset + self.length]
