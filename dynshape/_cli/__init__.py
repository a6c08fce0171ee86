"""The command line. Each verb is a function, whose docstring is its help.

A verb imports the compiler only once it runs, since a device that runs bundles may lack `onnx`.
"""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from dynshape import __version__
from dynshape._cli import cache, demo, exec, inspecting, options, preparing, tune
from dynshape._errors import DynshapeError, DynshapeWarning, printable
from dynshape._runtime import RUN_ERRORS
from dynshape._tools.patch.program import log_everything

_EXPECTED: tuple[type[Exception], ...] = (
    DynshapeError,
    UnicodeError,
    OSError,
    ModuleNotFoundError,
    *RUN_ERRORS,
)

_VERBS = (
    demo.demo_verb,
    inspecting.run_verb,
    exec.exec_verb,
    inspecting.explain_verb,
    inspecting.verify_verb,
    preparing.warmup_verb,
    tune.tune_verb,
    preparing.build_verb,
    preparing.export_verb,
    cache.cache_verb,
)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 for a check that failed, or 2 for bad input."""
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if args.verbose:
        log_everything()
    with warnings.catch_warnings():
        warnings.showwarning = _show  # type: ignore[assignment]
        try:
            options.resolve(args)
            status: int = args.verb.run(args)
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:
            sys.stdout = None  # Or Python reports the pipe again as it exits.
            return 141
        except MemoryError as error:
            return _failed(f"Out of memory. {error}. Use smaller buckets or inputs.")
        except _EXPECTED as error:
            return _failed(error)
    return status


def _failed(message: object) -> int:
    print(printable(f"dynshape: error: {message}"), file=sys.stderr)
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dynshape",
        description="Run variable-shape ONNX models on back ends that want static shapes.",
        epilog="Start with `dynshape demo`, or `dynshape explain MODEL`.",
    )
    parser.add_argument("--version", action="version", version=f"dynshape {__version__}")
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for verb in _VERBS:
        description = verb.run.__doc__ or verb.name
        summary = description.splitlines()[0].rstrip(".")
        own = verbs.add_parser(
            verb.name, help=summary[0].lower() + summary[1:], description=description
        )
        for add in verb.arguments:
            add(own)
        own.add_argument("-v", "--verbose", action="store_true", help="log what is being done")
        own.set_defaults(verb=verb)
    return parser


def _show(message: Warning | str, category: type[Warning], *place: Any) -> None:
    if issubclass(category, DynshapeWarning):
        print(f"dynshape: warning: {message}", file=sys.stderr)
    else:  # It is the program's, under `exec`.
        sys.stderr.write(warnings.formatwarning(message, category, *place[:2]))
