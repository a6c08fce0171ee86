"""dynshape under a whole program, as `dynshape exec` puts it in each of the program's processes."""

import json
import logging
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dynshape._errors import logger, printable
from dynshape._tools.patch import hook
from dynshape._tools.patch.opener import Opener

# A server may never exit, so an unused setting is reported this long after the last model opened.
_SECONDS_TO_OPEN_MORE = 10.0


def install(settings: Mapping[str, Any]) -> "ProgramOpener":
    if settings["verbose"]:
        log_everything()
    hook.set_installed(opener := ProgramOpener(settings))
    return opener


def log_everything() -> None:
    logging.basicConfig(format="%(name)s: %(message)s")
    logger("dynshape").setLevel(logging.DEBUG)


def read_models(text: str) -> Any:
    """The `models` of `install`, from JSON, whose keys are all text. An axis is a number."""

    def with_axes(entries: dict[str, Any]) -> dict[str | int, Any]:
        return {int(key) if key.isdecimal() else key: value for key, value in entries.items()}

    return json.loads(text, object_hook=with_axes)


class ProgramOpener(Opener):
    """Opens the sessions of one process, and reports on them on standard error."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings["keywords"], read_models(settings["models"]))
        self._settings = settings
        self._warned: set[str] = set()
        self._timer: threading.Timer | None = None
        self._reported_by: int | None = None
        multiprocessing.util.register_after_fork(self, ProgramOpener._report_when_worker_ends)

    def open(self, session: Any, model: Any, arguments: dict[str, Any]) -> bool:
        if os.getpid() != self._settings["first_process"]:
            with suppress(OSError):
                Path(self._settings["marker"]).touch(exist_ok=False)
        if self._timer:
            self._timer.cancel()
        opened = super().open(session, model, arguments)
        if any(self.unused_dims()) or any(self.unused_variables()):
            self._timer = threading.Timer(_SECONDS_TO_OPEN_MORE, self._warn_of_unused_dims)
            self._timer.daemon = True
            self._timer.start()
        return opened

    def report(self) -> None:
        """Print the settings that had no effect and, if asked for, the figures of each session."""
        if self._reported_by == (process := os.getpid()):
            return
        self._reported_by = process
        self._warn_of_unused_dims()
        self._warn_once(*self.unused_patterns())
        for session in self.sessions if self._settings["stats"] else ():
            name, counts = Path(session._model_path or "(bytes)").name, session.stats()
            line = (
                f"{name}: {_counted(counts.runs, 'run')}, {_counted(counts.compiles, 'compile')}, "
                f"{counts.cache_hits} from the cache, waste {counts.padding_waste:.2f}"
            )
            if counts.cpu_runs:
                line += f", {_counted(counts.cpu_runs, 'run')} unpadded on the CPU"
            if process != self._settings["first_process"]:
                line += f" (process {process})"
            _write(line)

    def _warn_of_unused_dims(self) -> None:
        self._warn_once(*self.unused_dims(), *self.unused_variables())

    def _warn_once(self, *messages: str) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                _write(f"warning: {message}")

    def _report_when_worker_ends(self) -> None:
        """Report when a worker that `multiprocessing` forked ends, as it runs no `atexit`."""
        multiprocessing.util.Finalize(None, self.report, exitpriority=0)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _write(line: str) -> None:
    """Print a line in a single write, so that workers that end together do not mix their lines."""
    sys.stderr.write(f"dynshape: {printable(line)}\n")
