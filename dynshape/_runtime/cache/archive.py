"""Analyses in the cache. Each is a note beside a bucket's entry, and is pruned with that."""

from dynshape._runtime.cache.notes import Note, Notes
from dynshape._runtime.cache.version import code_version


class Archive:
    """Texts that only this very version of dynshape may read back."""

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
