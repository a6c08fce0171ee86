"""`dynshape exec`."""

import argparse
import json
import os
import runpy
import secrets
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dynshape._cli import options
from dynshape._errors import ConfigError
from dynshape._tools.patch.opener import Opener
from dynshape._tools.patch.program import read_models
from dynshape._tools.patch.startup.sitecustomize import FOLDER, VARIABLE, Process


def _exec_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        type=_models,
        metavar="JSON",
        help="keywords for the models whose file name matches, such as "
        """'{"*_det*.onnx": {"dims": "2=960;3=960"}}'""",
    )
    parser.add_argument(
        "--stats", action="store_true", help="at the end, print each session's runs and compiles"
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="the program is a module, as in python -m"
    )
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="PROGRAM ...", help="the program and its ARGS"
    )
    parser.epilog = "Example: dynshape exec --cache-dir cache --stats uvicorn app:app --workers 2"


@options.verb("exec", *options.SERVING, options.while_compiling, _exec_arguments)
def exec_verb(args: argparse.Namespace) -> int:
    """Run a program with dynshape under each onnxruntime session that it opens.

    The program is a Python script, a module, or an installed command such as uvicorn. The Python
    processes that it starts get dynshape too. The options come before the program; whatever
    follows it is the program's. So is the exit status.
    """
    program = args.program[args.program[:1] == ["--"] :]
    if not program:
        raise ConfigError("Name the program to run: dynshape exec [OPTIONS] script.py ARGS")
    name, command = program[0], None
    if args.module or _is_script(Path(name)):
        sys.argv = program
        sys.path[0] = str(Path.cwd() if args.module else Path(name).resolve().parent)
        if args.module and not _is_module(name):
            raise ConfigError(f"Cannot find the module {name}.")
    elif not (command := _command(name)):
        raise ConfigError(f"Cannot find the script or command {name}.")
    keywords = {
        key: value for key, value in options.session_keywords(args).items() if value is not None
    }
    for folder in keywords.keys() & {"cache_dir", "dump_dir"}:  # A worker may start elsewhere.
        keywords[folder] = str(Path(keywords[folder]).expanduser().absolute())
    Opener(keywords, args.models)  # This refuses bad settings before the program starts.
    settings = _pass_on(keywords, args.models, args.stats, args.verbose)
    if command:
        if os.name == "posix":  # The command keeps this process, so it gets the signals.
            os.execv(command, [command, *program[1:]])
        return subprocess.call([command, *program[1:]])
    Process(settings).install()
    try:
        if args.module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except Exception:  # It is the program's failure, to be shown as Python would.
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def _pass_on(
    keywords: Mapping[str, Any], models: object, stats: bool, verbose: bool
) -> dict[str, Any]:
    """Put the settings in the environment, where each new Python process will find them."""
    settings = {
        "keywords": keywords,
        "models": json.dumps(models),
        "stats": stats,
        "verbose": verbose,
        "first_process": os.getpid(),
        # Another process creates this file when it opens a session, and the first one removes it.
        "marker": str(Path(tempfile.gettempdir(), f"dynshape-exec-{secrets.token_hex(8)}")),
    }
    os.environ[VARIABLE] = json.dumps(settings)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [FOLDER, os.getenv("PYTHONPATH")]))
    return settings


def _models(text: str) -> Any:
    try:
        return read_models(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error


def _is_module(name: str) -> bool:
    top = name.partition(".")[0]  # Looking further would run its code.
    return top.isidentifier() and find_spec(top) is not None


def _is_script(path: Path) -> bool:
    """Whether this Python should run it. A binary or a shell script is a command."""
    if not os.access(path, os.R_OK):
        return False
    if path.is_dir():
        return (path / "__main__.py").exists()
    if path.suffix in (".py", ".pyc", ".pyz") or not (path.is_file() and os.access(path, os.X_OK)):
        return True
    with path.open("rb") as file:
        start = file.read(256)
    if start.startswith(b"#!"):
        return b"python" in start.splitlines()[0]
    return b"\0" not in start


def _command(name: str) -> str | None:
    """Find a command, looking first beside dynshape, since the Python there can import it."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
