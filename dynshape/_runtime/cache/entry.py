"""The layout of the cache, and the record that makes a folder in it an entry.

    dynshape-v1/KEY.json       the record, renamed into place once all that it lists is written
    dynshape-v1/KEY.RANDOM/    the entry's files; a new attempt never reuses a folder
    dynshape-v1/KEY.lock       held while KEY is compiled
    dynshape-v1/KEY.HASH.note  which bucket the entry was made for
    dynshape-v1/weights/       files that entries share

So reading takes no lock, and works on a read-only disk.
"""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath
from typing import Self

from dynshape._model.files import checksum_of_file, digest_of_json
from dynshape._runtime.cache import store
from dynshape._signals import unless_signalled

LAYOUT = "dynshape-v1"
OUR_NAME = re.compile(
    r"(?P<key>[0-9a-f]{40})\.(json|lock|[0-9a-f]{16}|(?P<family>[0-9a-f]{16})\.note)"
)


@dataclass(frozen=True)
class Entry:
    key: str
    folder: str
    form: str
    files: dict[str, str]  # The checksum of each, by its path in the folder.
    weights: list[str]
    placement: dict[str, list[str]]
    model: str
    bucket: str
    provider: str

    @classmethod
    def read(cls, root: Path, key: str) -> Self | None:
        """None unless the record is, byte for byte, one that was written for `key`."""
        try:
            text = record_of(root, key).read_bytes()
            entry = cls(**json.loads(text)["entry"])
            valid = entry.record() == text and entry.key == key and entry._stays_inside()
        except unless_signalled(OSError, ValueError, TypeError, LookupError, RecursionError):
            return None
        return entry if valid else None

    def record(self) -> bytes:
        fields = asdict(self)
        return json.dumps({"checksum": digest_of_json(fields), "entry": fields}).encode()

    def is_whole(self, weights: store.Store) -> bool:
        """Whether every file is as it was written. This reads every byte."""
        try:
            folder = weights.root / self.folder
            own = all(checksum_of_file(folder / name) == self.files[name] for name in self.files)
        except unless_signalled(OSError, ValueError):
            return False
        return own and all(map(weights.holds, self.weights))

    def _stays_inside(self) -> bool:
        paths = map(PurePath, self.files)
        return (
            bool(OUR_NAME.fullmatch(self.folder))
            and all(map(store.NAME.fullmatch, self.weights))
            and not any(path.anchor or ".." in path.parts for path in paths)
        )


def record_of(root: Path, key: str) -> Path:
    return root / f"{key}.json"


def lock_of(root: Path, key: str) -> Path:
    return root / f"{key}.lock"


def children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
