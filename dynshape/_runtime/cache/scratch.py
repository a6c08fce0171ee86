"""A folder that does not outlive its process, however the process ends.

onnxruntime shares packed weights only through files with real names, so an anonymous file will
not do. Instead, a shell waits on a pipe from this process and removes the folder once it closes.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path

from dynshape._signals import ignoring

if sys.platform != "win32":
    import fcntl

_PREFIX = "dynshape-weights-"
_MEMORY = Path("/dev/shm")
_MEMORY_LIMIT = 4 << 30  # Unlike a file on disk, this cannot be paged out.
_JANITOR = 'trap "" HUP INT TERM; read -r _; command -p rm -rf -- "$1"'


class Scratch:
    """A private folder with room for `size` bytes, in memory if possible. Raises OSError."""

    def __init__(self, size: int) -> None:
        if sys.platform == "win32":
            raise OSError("Windows cannot remove a file that is mapped")
        home = _home(size)
        _sweep(home)
        self.path = home / f"{_PREFIX}{secrets.token_hex(8)}"
        janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "dynshape-janitor", self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        held: list[int] = []
        self.close = weakref.finalize(self, _remove, self.path, janitor, held, os.getpid())
        self.path.mkdir(mode=0o700)
        held.append(os.open(self.path, os.O_RDONLY))
        fcntl.flock(held[0], fcntl.LOCK_SH)


def _home(size: int) -> Path:
    with ignoring(OSError):
        fits = size <= min(_MEMORY_LIMIT, shutil.disk_usage(_MEMORY).free // 2)
        if fits and os.access(_MEMORY, os.W_OK):
            return _MEMORY
    home = Path(tempfile.gettempdir())
    if shutil.disk_usage(home).free < 2 * size:
        raise OSError(f"{home} has too little free space")
    return home


def _remove(path: Path, janitor: "subprocess.Popen[bytes]", held: list[int], owner: int) -> None:
    if os.getpid() == owner:  # Not a forked child.
        shutil.rmtree(path, ignore_errors=True)
        janitor.kill()
    janitor.communicate()
    for descriptor in held:
        os.close(descriptor)


def _sweep(home: Path) -> None:
    """Remove folders whose janitor died along with their process, as in a power cut."""
    for path in home.glob(_PREFIX + "[0-9a-f]" * 16):
        with ignoring(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(descriptor)
                # A new folder is not locked yet.
                if status.st_uid == os.getuid() and status.st_mtime < time.time() - 60:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path)
            finally:
                os.close(descriptor)
