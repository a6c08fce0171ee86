"""`dynshape exec`."""

import argparse
import atexit
import json
import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dynshape._cli import options
from dynshape._errors import ConfigError
from dynshape._tools.patch import hook
from dynshape._tools.patch.opener import Opener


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
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the program and its ARGS"
    )
    parser.epilog = "Example: dynshape exec --cache-dir cache ocr.py page.png"


@options.verb("exec", *options.SERVING, options.while_compiling, _exec_arguments)
def exec_verb(args: argparse.Namespace) -> int:
    """Run a Python program with dynshape under each onnxruntime session that it opens.

    The options come before the program; whatever follows it is the program's. So is the exit
    status.
    """
    program = args.program[args.program[:1] == ["--"] :]
    if not program:
        raise ConfigError("Name the program to run: dynshape exec [OPTIONS] script.py ARGS")
    name, sys.argv = program[0], program
    sys.path[0] = str(Path.cwd() if args.module else Path(name).resolve().parent)
    if not (_is_module(name) if args.module else os.access(name, os.R_OK)):
        raise ConfigError(f"Cannot find the {'module' if args.module else 'script'} {name}.")
    keywords = {
        key: value for key, value in options.session_keywords(args).items() if value is not None
    }
    opener = Opener(keywords, args.models)
    hook.set_installed(opener)
    atexit.register(_report, opener, args.stats)  # The program's threads may outlive its script.
    try:
        if args.module:
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(name, run_name="__main__")
    except Exception:  # It is the program's failure, to be shown as Python would.
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def _models(text: str) -> Any:
    def with_axes(entries: dict[str, Any]) -> dict[str | int, Any]:
        """JSON's keys are all text, and an axis is a number."""
        return {int(key) if key.isdecimal() else key: value for key, value in entries.items()}

    try:
        return json.loads(text, object_hook=with_axes)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error


def _is_module(name: str) -> bool:
    top = name.partition(".")[0]  # Looking further would run its code.
    return top.isidentifier() and find_spec(top) is not None


def _report(opener: Opener, stats: bool) -> None:
    messages = [*opener.unused_dims(), *opener.unused_patterns()]
    if not opener.seen:
        messages.append("The program's own process opened no onnxruntime session.")
    for message in messages:
        print(f"dynshape: warning: {message}", file=sys.stderr)
    for session in opener.sessions if stats else ():
        name, counts = Path(session._model_path or "(bytes)").name, session.stats()
        print(
            f"dynshape: {name}: {counts.runs} runs, {counts.compiles} compiles, "
            f"{counts.cache_hits} from the cache, waste {counts.padding_waste:.2f}"
            + f", {counts.cpu_runs} runs unpadded on the CPU"
            * bool(counts.cpu_runs),
            file=sys.stderr,
        )
