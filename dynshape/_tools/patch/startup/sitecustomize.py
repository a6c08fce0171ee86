"""What every Python process under `dynshape exec` runs first.

It runs the `sitecustomize` that it stands in front of, if there is one. It imports dynshape only
once the process has imported onnxruntime, so other processes start as quickly as ever. Those may
run any version of Python, so this file keeps to old syntax and the standard library.
"""

from __future__ import annotations

import atexit
import importlib.util
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

TYPE_CHECKING = False  # Importing `typing` would slow the start of every process.
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "DYNSHAPE_EXEC"
FOLDER = str(Path(__file__).parent)
_SECONDS_TO_REPORT = 2


class Process:
    """A Python process under `exec`. `settings` holds the command's options, as plain data."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        self.opener: Any = None
        atexit.register(self.report)  # The program's threads may outlive its script.
        # A handler runs only when native code returns, so it can delay the end. It must come
        # first, because a server such as uvicorn passes the signal on to the handler that it found.
        if settings["stats"] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminate)

    def install(self) -> None:
        """From now on, each onnxruntime session is a dynshape session."""
        from dynshape._tools.patch.program import install

        self.opener = install(self.settings)

    def report(self) -> None:
        if self.opener:
            self.opener.report()
        if os.getpid() != self.settings["first_process"]:
            return
        try:
            Path(self.settings["marker"]).unlink()
        except OSError:
            if not (self.opener and self.opener.seen):
                _warn("The program opened no onnxruntime session.")

    def _terminate(self, number: int, frame: object) -> None:
        import threading

        signal.signal(number, signal.SIG_DFL)
        try:
            # The signal may have stopped this thread while it held a lock that the report needs.
            reporter = threading.Thread(target=self.report, daemon=True)
            reporter.start()
            reporter.join(_SECONDS_TO_REPORT)
        finally:
            os.kill(os.getpid(), number)


class _AfterImport:
    """An import hook that installs dynshape when onnxruntime has been imported.

    If dynshape itself is what imports onnxruntime, the hook waits until that import is complete.
    """

    def __init__(self, process: Process) -> None:
        self._process = process

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in ("onnxruntime", "dynshape"):
            return None
        finders: list[Any] = [each for each in sys.meta_path if each is not self]
        specs = (each.find_spec(name, path) for each in finders if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self)
        return spec

    def install(self) -> None:
        try:
            self._process.install()
        except ImportError as error:
            _warn(f"{sys.executable} runs plain onnxruntime, as it cannot import dynshape: {error}")


class _Loader:
    """Loads a module as `loader` does, and then calls the hook."""

    def __init__(self, loader: Any, hook: Any) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with suppress(ValueError):
            sys.meta_path.remove(self._hook)
        self._loader.exec_module(module)
        self._hook.install()


def _warn(message: str) -> None:
    print(f"dynshape: warning: {message}", file=sys.stderr)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    if VARIABLE in os.environ:
        sys.meta_path.insert(0, _AfterImport(Process(json.loads(os.environ[VARIABLE]))))
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = ours


if __name__ == "sitecustomize":
    _start()
