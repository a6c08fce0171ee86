"""The command line. Each verb is a module with a docstring, `add_arguments` and `run`."""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from dynshape import __version__
from dynshape._cli import cache, demo, exec, explain, export, options, run, tune, verify, warmup
from dynshape._errors import DynshapeError, DynshapeWarning
from dynshape._runtime import RUN_ERRORS

_EXPECTED: tuple[type[Exception], ...] = (DynshapeError, UnicodeError, OSError, *RUN_ERRORS)

_SESSION = (options.dims, options.buckets, options.providers, options.padding, options.merge)
_SERVING = (*_SESSION, options.state, options.folders, options.overflow)

_VERBS: list[tuple[Any, tuple[options.Adder, ...]]] = [
    (demo, ()),
    (run, (options.model, *_SERVING)),
    (exec, (*_SERVING, options.while_compiling)),
    (explain, (options.model, options.dims, options.buckets, options.providers, options.as_json)),
    (verify, (options.model, *_SESSION, options.state, options.overflow, options.as_json)),
    (warmup, (options.model, *_SESSION, options.state, options.folders, options.as_json)),
    (tune, (options.optional_model, options.dims, options.providers, options.as_json)),
    (export, (options.model, options.dims, options.state, options.as_json)),
    (cache, ()),
]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 for a check that failed, or 2 for bad input."""
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if args.verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("dynshape").setLevel(logging.DEBUG)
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
    print(f"dynshape: error: {message}", file=sys.stderr)
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dynshape",
        description="Run variable-shape ONNX models on back ends that want static shapes.",
        epilog="Start with `dynshape demo`, or `dynshape explain MODEL`.",
    )
    parser.add_argument("--version", action="version", version=f"dynshape {__version__}")
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for module, shared in _VERBS:
        summary = module.__doc__.strip()
        first_line = summary.splitlines()[0].rstrip(".")
        name = module.__name__.rpartition(".")[2]
        verb = verbs.add_parser(
            name, help=first_line[0].lower() + first_line[1:], description=summary
        )
        for add in (*shared, module.add_arguments):
            add(verb)
        verb.add_argument("-v", "--verbose", action="store_true", help="log what is being done")
        verb.set_defaults(verb=module)
    return parser


def _show(message: Warning | str, category: type[Warning], *place: Any) -> None:
    if issubclass(category, DynshapeWarning):
        print(f"dynshape: warning: {message}", file=sys.stderr)
    else:  # It is the program's, under `exec`.
        sys.stderr.write(warnings.formatwarning(message, category, *place[:2]))
