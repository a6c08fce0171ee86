"""Which bucket each entry was made for. Notes only spare work: any of them may be lost.

An entry's key is a hash of its static graph. A note lets a session find the entry without writing
that graph, as long as dynshape is unchanged, and tells it which buckets the cache holds.
"""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from dynshape._model.files import digest_of_json
from dynshape._runtime.cache.entry import OUR_NAME, children
from dynshape._runtime.cache.version import code_version
from dynshape._signals import ignoring

_CONFIGURATIONS = "configurations"


@dataclass(frozen=True)
class Note:
    key: str
    job: str
    code: str | None  # The version of the code that turned `job` into the graph of `key`.
    sizes: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0  # Of its compile.
    text: str = ""  # A plan, a verdict or a configuration, in a note that is of no bucket.


class Notes:
    """The notes of one `owner`: a model on its providers. The folder is listed once."""

    def __init__(self, root: Path, owner: str) -> None:
        self._root, self._owner = root, owner
        self._keys: dict[str, list[str]] | None = None
        self._families: dict[str, dict[str, Note]] = {}

    def of(self, family: str) -> dict[str, Note]:
        """The notes of a family, by their job."""
        if family not in self._families:
            notes = (self._read(family, key) for key in self._listing().get(self._tag(family), ()))
            self._families.setdefault(family, {note.job: note for note in notes if note})
        return self._families[family]

    def write(self, family: str, note: Note) -> None:
        earlier = self.of(family).get(note.job)
        self.of(family)[note.job] = note
        if note != earlier or not self._path(family, note.key).exists():
            with ignoring(OSError):
                self._path(family, note.key).write_bytes(self._text(family, note))
                if earlier and earlier.key != note.key:
                    self._path(family, earlier.key).unlink()

    def _listing(self) -> dict[str, list[str]]:
        if self._keys is None:
            keys = defaultdict(list)
            with ignoring(OSError):
                for path in children(self._root):
                    if (name := OUR_NAME.fullmatch(path.name)) and name["family"]:
                        keys[name["family"]].append(name["key"])
            self._keys = keys
        return self._keys

    def _read(self, family: str, key: str) -> Note | None:
        with ignoring(OSError, ValueError, TypeError, LookupError, RecursionError):
            text = self._path(family, key).read_bytes()
            note = Note(**json.loads(text)["note"])
            if note.key == key and self._text(family, note) == text:
                return note
        return None

    def _text(self, family: str, note: Note) -> bytes:
        checksum = digest_of_json([self._owner, family, asdict(note)])
        return json.dumps({"version": 1, "checksum": checksum, "note": asdict(note)}).encode()

    def _tag(self, family: str) -> str:
        return digest_of_json([self._owner, family])[:16]

    def _path(self, family: str, key: str) -> Path:
        return self._root / f"{key}.{self._tag(family)}.note"


class Configurations:
    """The options and versions with which a model was compiled, to explain a miss."""

    def __init__(self, root: Path, model: str, identity: dict[str, Any]) -> None:
        self._notes, self._identity = Notes(root, model), identity
        self._job = digest_of_json(identity)

    def others(self) -> list[Any]:
        """The identities of the model's entries, unless one of them has this very identity."""
        notes = self._notes.of(_CONFIGURATIONS)
        return [] if self._job in notes else [json.loads(each.text) for each in [*notes.values()]]

    def keep_beside(self, entry: str) -> None:
        note = Note(entry, self._job, None, text=json.dumps(self._identity))
        self._notes.write(_CONFIGURATIONS, note)


class NoteArchive:
    """Plans and host graphs, which only this very version of dynshape may read back.

    Each is a note beside a bucket's entry, and is pruned with that entry.
    """

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._waiting: dict[str, str] = {}
        self._entry: str | None = None

    def get(self, key: str) -> str | None:
        note, code = self._notes.of(key).get(""), code_version()
        return note.text if note and code and note.code == code else None

    def put(self, key: str, text: str) -> None:
        self._waiting[key] = text
        if self._entry:
            self.keep_beside(self._entry)

    def keep_beside(self, entry: str) -> None:
        self._entry = entry
        for key in list(self._waiting):
            if (text := self._waiting.pop(key, None)) and (code := code_version()):
                self._notes.write(key, Note(entry, "", code, text=text))
