"""Several buckets in one binary, which holds their weights once.

The sessions that write or load it form a group, through state that the provider keeps for the whole
process. A group that is left open aborts the process at its exit.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dynshape._errors import ProviderError
from dynshape._model import Model
from dynshape._model.files import digest_of_json
from dynshape._runtime import probes
from dynshape._runtime.cache.cache import Cache
from dynshape._runtime.cache.notes import Note, Notes
from dynshape._runtime.compiling.compilation import Compilation
from dynshape._runtime.compiling.weights import context_entries
from dynshape._runtime.job import Open, Opened
from dynshape._runtime.opening import ONE_GROUP, joining, open_group
from dynshape._runtime.ort import LOAD_OR_DISK_ERRORS, placement_of
from dynshape._runtime.providers.spec import Form
from dynshape._signals import ignoring, unless_signalled

_LINKED = Form.LINKED.value  # The form of such an entry, and the family of its note.
_CLOSER = probes.one_node("Relu", {"x": "float32"}, (1,))


class Links:
    """Writes and loads linked binaries. The note of such an entry lists its buckets' keys."""

    def __init__(self, cache: Cache, notes: Notes, warn: Callable[[str, str], None]) -> None:
        self._cache, self._notes, self._warn = cache, notes, warn
        self._loaded: dict[str, dict[str, Any]] = {}  # Sessions by bucket, for each entry.

    def write(self, model: Model, members: Sequence[Compilation], about: dict[str, str]) -> str:
        """Link buckets into one entry of the cache, and return its key."""
        keys = " ".join(sorted(each.key for each in members))
        key = digest_of_json(keys)

        def add() -> None:
            with ONE_GROUP:
                if not self._cache.find(key):
                    with self._cache.new_folder(key) as folder:
                        _compile_group(model, members, folder)
                        self._cache.commit(folder, _LINKED, [], {}, **about)

        try:
            self._cache.locked(key, add)
        except unless_signalled(*LOAD_OR_DISK_ERRORS) as error:
            raise ProviderError(f"The buckets could not be linked: {error}") from error
        self._notes.write(_LINKED, Note(key, keys, None))
        self._cache.trim(key)
        return key

    def open(self, member: Compilation) -> Opened | None:
        """A bucket from a linked binary, if any. That loads whole, and stays until `close`."""
        notes = [each for each in [*self._notes.of(_LINKED).values()] if member.key in each.job]
        for note in sorted(notes, key=lambda each: len(each.job), reverse=True):
            with ONE_GROUP:
                if note.key not in self._loaded:
                    self._loaded[note.key] = self._load(note, member.opener())
            if session := self._loaded[note.key].get(member.key):
                return Opened(session, placement_of(session), cached=True)
        return None

    def close(self) -> None:
        self._loaded = {key: {} for key in self._loaded}

    def _load(self, note: Note, open_: Open) -> dict[str, Any]:
        if not (entry := self._cache.find(note.key)):
            return {}
        folder, keys = self._cache.root / entry.folder, note.job.split()
        try:
            sessions = open_group(open_, [graph_in_group(folder, key) for key in keys])
            return dict(zip(keys, sessions, strict=True))
        except unless_signalled(*LOAD_OR_DISK_ERRORS) as error:
            self._warn(
                "link",
                f"The linked binary in {folder} does not load on this machine, so each bucket is "
                f"compiled on its own here: {str(error).strip()}",
            )
            return {}


def _compile_group(model: Model, members: Sequence[Compilation], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        try:
            for each in members:
                # The provider names a graph after its file, and the names must differ.
                model.save(each.build()[0], source := graph_in_group(Path(scratch), each.key))
                saved = graph_in_group(folder, each.key)
                each.opener()(source, context_entries(saved) | joining(each is members[-1]))
                if not saved.exists():
                    raise RuntimeError(f"the provider takes no node of {each.job.label}")
                source.unlink()
        except BaseException:
            with ignoring(*LOAD_OR_DISK_ERRORS):
                entries = context_entries(Path(scratch, "last.onnx")) | joining(last=True)
                members[0].opener()(_CLOSER, entries)
            raise


def graph_in_group(folder: Path, key: str) -> Path:
    return folder / f"{digest_of_json(key)[:16]}.onnx"  # Short, and safe whatever a note says.
