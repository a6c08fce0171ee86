"""Building a bundle, moving it, and opening it as a device would."""

import json
import zlib

import dynshape
from tests.runtime.kit import options

DIMS = {"batch_size": [1, 2], "sequence_length": [8, 16]}


def opened(folder, **keywords):
    return dynshape.InferenceSession(folder, options(intra_op_num_threads=1), **keywords)


def shipped(source, folder, **keywords):
    """A session on a bundle that was built in one place and then moved."""
    dynshape.build(source, folder / "built", options(intra_op_num_threads=1), **keywords)
    return opened((folder / "built").rename(folder / "moved"))


def rewrite(folder, change=lambda manifest: None):
    """Change a bundle and mend its checksums, following docs/formats.md."""
    manifest = json.loads((folder / "bundle.json").read_text())
    del manifest["crc32"]
    for name in manifest["files"]:
        data = (folder / name).read_bytes()
        manifest["files"][name] = {"bytes": len(data), "crc32": zlib.crc32(data)}
    change(manifest)
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    (folder / "bundle.json").write_text(json.dumps(manifest | {"crc32": zlib.crc32(text.encode())}))
