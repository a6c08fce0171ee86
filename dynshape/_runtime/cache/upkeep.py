"""Listing and pruning a cache. Only names that dynshape writes are ever looked at."""

import os
import shutil
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from dynshape._errors import logger
from dynshape._runtime.cache import store
from dynshape._runtime.cache.entry import LAYOUT, OUR_NAME, Entry, children, lock_of, record_of
from dynshape._runtime.cache.locks import while_locked
from dynshape._signals import ignoring, unless_signalled

log = logger(__name__)


@dataclass(frozen=True)
class CacheEntry:
    """One compiled bucket. `shared_bytes` are weights that other entries may use too."""

    key: str
    model: str
    bucket: str
    provider: str
    form: str
    bytes: int
    shared_bytes: int
    last_used: datetime
    damaged: bool


@dataclass(frozen=True)
class CacheContents:
    """Entries, most recently used first, and the bytes that they and any leftovers take."""

    entries: tuple[CacheEntry, ...]
    bytes: int


def list_cache(cache_dir: str | os.PathLike[str], *, verify: bool = False) -> CacheContents:
    """What a cache holds. With `verify`, every file is read and checked against its hash."""
    survey = Inventory(cache_dir, verify)
    return CacheContents(tuple(survey.entries), survey.total)


def prune_cache(
    cache_dir: str | os.PathLike[str],
    *,
    max_bytes: int | None = None,
    unused_for: timedelta | None = None,
    verify: bool = False,
) -> CacheContents:
    """Remove entries, and return what was removed. It is safe while the cache is in use.

    Damaged entries and the leftovers of interrupted compiles always go. So do entries that were
    not used for `unused_for`, and then the least recently used, until `max_bytes` are left.
    """
    return Inventory(cache_dir, verify).prune(max_bytes, unused_for)


class Inventory:
    """The cache at one moment. Other processes may change it at any time."""

    def __init__(self, cache_dir: str | os.PathLike[str], verify: bool) -> None:
        self._root = Path(cache_dir).expanduser() / LAYOUT
        self._store = store.Store(self._root)
        # List the weights first. Whoever wrote one then either still holds a lock, or has a record.
        weights = [p for p in children(self._store.folder) if store.NAME.fullmatch(p.name)]
        self._paths = defaultdict(list)
        for path in children(self._root):
            if name := OUR_NAME.fullmatch(path.name):
                self._paths[name["key"]].append(path)
        paths = [*weights, *(path for each in self._paths.values() for path in each)]
        self._sizes = {path: size_of(path) for path in paths}
        self.total = sum(self._sizes.values())
        self.weights = {path.name for path in weights}
        self._records = {key: Entry.read(self._root, key) for key in self._paths}
        self._users = Counter(dict.fromkeys(weights, 0))
        self._users.update(path for key in self._records for path in self._weights(key))
        listed = (self._describe(key, verify) for key in self._paths)
        self.entries = sorted(filter(None, listed), key=lambda each: each.last_used, reverse=True)

    def prune(self, max_bytes: int | None, unused_for: timedelta | None = None) -> CacheContents:
        before = self.total
        self._remove_leftovers()
        now = datetime.now(UTC)
        removed = []
        for entry in sorted(self.entries, key=lambda each: (not each.damaged, each.last_used)):
            too_old = unused_for is not None and now - entry.last_used >= unused_for
            too_many = max_bytes is not None and self.total > max_bytes
            if (entry.damaged or too_old or too_many) and self._remove(entry.key):
                removed.append(entry)
        return CacheContents(tuple(reversed(removed)), before - self.total)

    def _remove_leftovers(self) -> None:
        settled = True
        for key, paths in self._paths.items():
            entry = self._records[key]
            needed = {record_of(self._root, key)}
            if entry:
                needed |= {self._root / entry.folder, lock_of(self._root, key)}
                needed |= {path for path in paths if path.suffix == ".note"}
            if leftovers := [path for path in paths if path not in needed]:
                settled &= self._remove_unless_busy(key, leftovers)
        if settled:  # Otherwise a compile may be about to use them.
            self._delete([path for path, users in self._users.items() if not users])

    def _remove(self, key: str) -> bool:
        record = record_of(self._root, key)
        if not self._remove_unless_busy(key, [record, *self._paths[key]]) or record.exists():
            return False
        self._users.subtract(self._weights(key))
        self._delete([path for path in self._weights(key) if not self._users[path]])
        return True

    def _remove_unless_busy(self, key: str, paths: list[Path]) -> bool:
        lock = lock_of(self._root, key)

        def remove() -> bool:
            if Entry.read(self._root, key) != self._records[key]:
                return False
            self._delete([path for path in paths if path != lock])
            if not record_of(self._root, key).exists():
                # At worst, a process that waits for this lock now compiles beside another.
                self._delete([lock])
            return True

        return bool(while_locked(lock, remove, wait=False))

    def _delete(self, paths: list[Path]) -> None:
        for path in paths:
            try:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()
            except FileNotFoundError:
                pass
            except PermissionError as error:
                # Windows cannot delete a file that is in use. It is a leftover for the next prune.
                log.info("Leaving %s: %s", path, error)
                continue
            self.total -= self._sizes.pop(path, 0)

    def _weights(self, key: str) -> list[Path]:
        entry = self._records[key]
        return [self._store.folder / name for name in entry.weights] if entry else []

    def _describe(self, key: str, verify: bool) -> CacheEntry | None:
        try:
            used = datetime.fromtimestamp(record_of(self._root, key).stat().st_mtime, UTC)
        except unless_signalled(OSError):
            return None
        size = sum(self._sizes[path] for path in self._paths[key])
        if (entry := self._records[key]) is None:
            return CacheEntry(key, "", "", "", "", size, 0, used, damaged=True)
        weights = self._weights(key)
        files = [*(self._root / entry.folder / name for name in entry.files), *weights]
        whole = entry.is_whole(self._store) if verify else all(map(Path.exists, files))
        shared = sum(self._sizes.get(path, 0) for path in weights)
        about = entry.model, entry.bucket, entry.provider, entry.form
        return CacheEntry(key, *about, size, shared, used, damaged=not whole)


def size_of(path: Path) -> int:
    size = 0
    with ignoring(FileNotFoundError):
        is_folder = path.is_dir() and not path.is_symlink()
        for file in filter(Path.is_file, path.rglob("*")) if is_folder else [path]:
            size += file.lstat().st_size
    return size
