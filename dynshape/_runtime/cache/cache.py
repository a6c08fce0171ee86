"""Reading and writing entries of the cache."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynshape._errors import logger
from dynshape._model.files import checksum_of_file
from dynshape._runtime.cache.entry import LAYOUT, Entry, lock_of, record_of
from dynshape._runtime.cache.locks import while_locked
from dynshape._runtime.cache.store import Store
from dynshape._runtime.cache.upkeep import Inventory, size_of
from dynshape._runtime.job import Placement
from dynshape._signals import ignoring
from dynshape._writing import replacing

log = logger(__name__)

DEFAULT_MAX_BYTES = 32 << 30
_SURVEYED_PER_WRITE = 4  # Entries, on average, whatever the size of the cache.


class Cache:
    """Creates nothing until something is written. Writing raises OSError."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self.root = folder / LAYOUT
        self.store = Store(self.root)

    def has(self, key: str) -> bool:
        """A quick guess: it checks no file."""
        return os.access(record_of(self.root, key), os.R_OK)

    def find(self, key: str) -> Entry | None:
        """The entry, if all its files are as they were written."""
        entry = Entry.read(self.root, key)
        if entry is None or not entry.is_whole(self.store):
            return None
        with ignoring(OSError):
            os.utime(record_of(self.root, key))
        return entry

    def locked(self, key: str, work: Callable[[], Any]) -> Any:
        """Do `work` once no other process or thread compiles `key`."""
        self.root.mkdir(parents=True, exist_ok=True)
        return while_locked(lock_of(self.root, key), work)

    @contextmanager
    def new_folder(self, key: str) -> Iterator[Path]:
        """A new folder to fill under the lock. It is removed unless it is committed."""
        if record_of(self.root, key).exists():
            log.warning("Replacing the damaged entry %s of %s", key, self.folder)
        folder = self.root / f"{key}.{secrets.token_hex(8)}"
        folder.mkdir()
        try:
            yield folder
        finally:
            entry = Entry.read(self.root, key)
            if entry is None or entry.folder != folder.name:
                shutil.rmtree(folder, ignore_errors=True)

    def commit(
        self, folder: Path, form: str, weights: Iterable[str], placement: Placement, **about: str
    ) -> None:
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        entry = Entry(
            key=folder.stem,
            folder=folder.name,
            form=form,
            files={path.relative_to(folder).as_posix(): checksum_of_file(path) for path in files},
            weights=sorted(set(weights)),
            placement={provider: list(nodes) for provider, nodes in placement.items()},
            **about,
        )
        with replacing(record_of(self.root, entry.key), write_in=folder) as record:
            record.write_bytes(entry.record())

    def trim(self, added: str) -> set[str]:
        """Keep to the size cap, after a write. Returns the keys that were removed."""
        with ignoring(OSError):
            usage, entry = _usages.get(self.root), Entry.read(self.root, added)
            if usage and entry and usage.add(entry, self.store) <= self.max_bytes and usage.writes:
                return set()
            survey = Inventory(self.folder, verify=False)
            writes = len(survey.entries) // _SURVEYED_PER_WRITE
            # A large cache that is full would otherwise be surveyed again on the very next write.
            crowded = writes >= _SURVEYED_PER_WRITE and survey.total > self.max_bytes
            removed = survey.prune(self.max_bytes - (self.max_bytes // 10 if crowded else 0))
            _usages[self.root] = _Usage(survey.total, survey.weights, writes)
            return {each.key for each in removed.entries}
        return set()


@dataclass
class _Usage:
    """The last survey of a folder, and what this process has written since.

    Others write too, so it is trusted for only so many `writes`.
    """

    bytes: int
    weights: set[str]
    writes: int

    def add(self, entry: Entry, store: Store) -> int:
        new = [store.folder / name for name in entry.weights if name not in self.weights]
        own = store.root / entry.folder, record_of(store.root, entry.key)
        self.bytes += sum(map(size_of, [*own, *new]))
        self.weights.update(entry.weights)
        self.writes = max(self.writes - 1, 0)
        return self.bytes


_usages: dict[Path, _Usage] = {}
