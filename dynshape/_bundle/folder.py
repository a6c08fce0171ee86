"""The files of a bundle, read as untrusted data.

`bundle.json` lists every file with its length and its CRC-32. Lengths are checked when the folder
is opened, and a checksum when its file is first needed, so that a start reads only what it uses.
"""

import json
import mmap
import os
import re
import stat
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from dynshape._bundle.manifest import PLAN, Manifest
from dynshape._errors import ConfigError
from dynshape._plan import Plan
from dynshape._plan.codec import CodecError, decode, from_data, to_data
from dynshape._signals import unless_signalled
from dynshape._wire import DELIMITED, Field, fields, varint

FORMAT = 1
MANIFEST = "bundle.json"

_JUNCTION = 0xA0000003  # Windows' tag for a link to a folder.
_LONGEST_MANIFEST = 64 << 20
# A name has no drive, no root, no backslash and no part that is only dots.
_NAME = re.compile(r"(?!(.*/)?\.+(/|$))[^/\\:\0\n]+(/[^/\\:\0\n]+)*")

# The numbers of the fields through which each of ONNX's messages can hold a tensor or a node.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
    "entry": {},
}
_NAMES_A_FILE = re.compile(rb"location|ep_cache_context|onnx_model_filename")


def is_bundle(source: object) -> bool:
    """Whether a session's first argument names a folder, which no model is."""
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)  # noqa: PTH112


def seal(folder: Path, manifest: Manifest) -> None:
    """Write the manifest of a folder that holds all the other files of a bundle."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {path.relative_to(folder).as_posix(): _described(path) for path in paths}
    entries = {"format": FORMAT, **to_data(manifest, Manifest), "files": files}
    text = json.dumps(entries | {"crc32": _checksum(entries)}, indent=1)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def _checksum(entries: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(entries, sort_keys=True, separators=(",", ":")).encode())


def _described(path: Path) -> dict[str, int]:
    """What the manifest says of a file."""
    length, checksum = path.stat().st_size, 0
    if length:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            checksum = zlib.crc32(data)
    return {"bytes": length, "crc32": checksum}


class Folder:
    """Every method raises ConfigError for a bundle that is damaged, cut short or too new."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        entries = self._read_manifest()
        self.files: dict[str, dict[str, int]] = entries["files"]
        self._checked: dict[str, tuple[int, ...]] = {}
        for name, about in self.files.items():
            if (length := self._status(name).st_size) != about["bytes"]:
                raise self.damaged(f"{name!r} has {length} bytes instead of {about['bytes']}")
        if entries.pop("crc32", None) != _checksum(entries):
            raise self.damaged(f"{MANIFEST} has the wrong checksum")
        del entries["format"], entries["files"]
        self._release = entries.get("dynshape")
        with self._decoding():
            self.manifest = from_data(entries, Manifest)
        # Some providers name their files after a graph's key.
        if not all(each.saved.key.isalnum() for each in self.manifest.graphs):
            raise self.damaged("the key of a graph is no hash")

    def plan(self) -> Plan:
        with self._decoding():
            plan = decode(self.file(PLAN).read_bytes(), Plan)
        if not plan.cases or not all(case.stages for case in plan.cases):
            raise self.damaged(f"{PLAN} holds nothing to run")
        return plan

    def damaged(self, fault: str) -> ConfigError:
        return ConfigError(f"The bundle {self.path} is damaged: {fault}. Copy or build it again.")

    def file(self, name: str) -> Path:
        """The path of a listed file, once its checksum is right."""
        if name not in self.files:
            raise self.damaged(f"it refers to {name!r}, which is not one of its files")
        status = self._status(name)
        # A new build may have taken the folder's place since the file was last checked.
        if self._checked.get(name) != (
            state := (status.st_ino, status.st_size, status.st_mtime_ns)
        ):
            try:
                found = _described(self.path / name)
            except unless_signalled(OSError, ValueError) as error:
                raise self.damaged(f"{name!r} cannot be read ({error})") from error
            if not found.items() <= self.files[name].items():
                raise self.damaged(f"{name!r} has the wrong checksum")
            self._checked[name] = state
        return self.path / name

    def graph(self, name: str, home: str = "") -> Path:
        """The path of an ONNX file, once it and every file that onnxruntime will open are right.

        `home` is the folder of the providers' own caches, whose files no graph names.
        """
        path, beside = self.file(name), PurePosixPath(name).parent
        if path.suffix != ".onnx":  # onnxruntime would read another format.
            raise self.damaged(f"{name!r} is no ONNX model")
        try:
            referred = set(
                _files_named(data := memoryview(path.read_bytes()), "model", 0, len(data))
            )
        except unless_signalled(OSError, ValueError, RecursionError) as error:
            raise self.damaged(f"{name!r} is no ONNX model ({error})") from error
        folders = tuple(f"{each}/" for each in (home, *beside.parts[:1]) if each)
        cached = (each for each in self.files if each.startswith(folders))
        for each in (*((beside / each).as_posix() for each in referred), *cached):
            self.file(each)
        return path

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """Report a decoding error as a later release's data, since the checksums were right."""
        try:
            yield
        except CodecError as error:
            raise ConfigError(
                f"The bundle {self.path} was built by dynshape {self._release}, and this release "
                f"does not understand it. Upgrade dynshape, or build it again. {error}"
            ) from error

    def _read_manifest(self) -> dict[str, Any]:
        if not os.path.lexists(self.path / MANIFEST):
            raise ConfigError(
                f"{self.path} is a folder with no {MANIFEST}. Pass an .onnx file, or a folder that "
                "`dynshape build` wrote."
            )
        if self._status(MANIFEST).st_size > _LONGEST_MANIFEST:
            raise self.damaged(f"{MANIFEST} is far too long")
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
        except unless_signalled(OSError, ValueError, RecursionError) as error:
            raise self.damaged(f"{MANIFEST} cannot be read ({error})") from error
        match manifest:
            case {"format": int(version)} if version > FORMAT:
                raise ConfigError(
                    f"The bundle {self.path} has format {version}, and this release of dynshape "
                    f"reads up to {FORMAT}. Upgrade dynshape, or build it with this release."
                )
            case {"format": 1, "files": dict(files)} if all(map(_is_description, files.values())):
                return dict(manifest)
        raise self.damaged(f"{MANIFEST} lacks its format or its list of files")

    def _status(self, name: str) -> os.stat_result:
        """The status of a plain file inside the folder, with no link on the way to it."""
        if not _NAME.fullmatch(name):
            raise self.damaged(f"{name!r} leads outside its folder")
        path = str(self.path)
        for part in name.split("/"):
            try:
                status = os.lstat(path := f"{path}/{part}")
            except unless_signalled(OSError, ValueError) as error:
                raise self.damaged(f"{name!r} is missing") from error
            if stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION:
                raise self.damaged(f"{name!r} lies behind a link, which could lead anywhere")
        if not stat.S_ISREG(status.st_mode):
            raise self.damaged(f"{name!r} is not a plain file")
        return status


def _is_description(about: object) -> bool:
    return isinstance(about, dict) and all(type(about.get(n)) is int for n in ("bytes", "crc32"))


def _files_named(data: memoryview, message: str, start: int, end: int) -> Iterator[str]:
    """The files that a part of an ONNX model refers to: external data, and compiled code."""
    if not _NAMES_A_FILE.search(data, start, end):
        return
    own = list(fields(data, start, end))
    if message == "entry" and _text(data, own, 1) == b"location":
        yield _text(data, own, 2).decode()
    if message == "node":
        attributes = [[*fields(data, x.payload, x.end)] for x in own if x.is_delimited(5)]
        named = [(_text(data, each, 1), each) for each in attributes]
        modes = [_number(data, each, 3) for name, each in named if name == b"embed_mode"]
        is_embedded = all(mode == 1 for mode in modes)  # Then the attribute is the code itself.
        for name, each in named:
            is_path = name == b"onnx_model_filename" or (
                name == b"ep_cache_context" and not is_embedded
            )
            if is_path and (path := _text(data, each, 4)):
                yield path.decode()
    for field in own:
        if field.tag & 7 == DELIMITED and (child := _CHILDREN[message].get(field.tag >> 3)):
            yield from _files_named(data, child, field.payload, field.end)


def _text(data: memoryview, own: list[Field], number: int) -> bytes:
    """As in protobuf, the last of several values counts."""
    last = [field for field in own if field.is_delimited(number)][-1:]
    return b"".join(data[field.payload : field.end] for field in last)


def _number(data: memoryview, own: list[Field], number: int) -> int:
    values = [varint(data, x.payload, x.end)[0] for x in own if x.tag == number << 3]
    return values[-1] if values else 0
