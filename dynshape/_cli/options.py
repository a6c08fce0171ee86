"""What a verb is, and the options that verbs share."""

import argparse
import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from dynshape._errors import ConfigError, printable

Adder = Callable[[argparse.ArgumentParser], None]


class Verb(NamedTuple):
    name: str
    arguments: tuple[Adder, ...]
    run: Callable[[argparse.Namespace], int]  # It returns the exit status.


def verb(name: str, *arguments: Adder) -> Callable[[Callable[[argparse.Namespace], int]], Verb]:
    """Make a function a verb of the command line, with these arguments."""
    return lambda run: Verb(name, arguments, run)


def model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the .onnx file")


def optional_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help="the .onnx file, for its dim names and limits"
    )


def dims(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        metavar="NAME=BUCKETS",
        help="the buckets of a dim: 128, 16,64, adaptive (the default), adaptive:512, auto, "
        "auto:512, exact, or a formula such as 'past + seq'. "
        "NAME is a dim's name, input:axis or an axis number (repeatable)",
    )


def buckets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bucket",
        action="append",
        dest="buckets",
        metavar="NAME=SIZE,...",
        help="one of the only combinations of these dims, such as height=736,width=1280 "
        "(repeatable)",
    )


def merge(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--merge", action="store_true", help="build the graphs to hold several requests"
    )


def check(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-check",
        dest="check",
        action="store_false",
        help="do not compare each new graph's first padded answer with the CPU's",
    )


def while_compiling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--while-compiling",
        choices=("wait", "cpu"),
        default="wait",
        help="for a request whose graph is not ready: wait (the default), or answer on the CPU",
    )


def state(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--state",
        action="append",
        dest="state_pairs",
        default=[],
        metavar="INPUT=OUTPUT",
        help="an input that takes the last value of an output, such as 'past.*=present.*' "
        "(repeatable); or auto, which finds a decoder's cache; or off",
    )


def providers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--provider",
        action="append",
        metavar="NAME",
        help="an execution provider, such as QNNExecutionProvider; the CPU by default "
        "(repeatable, the preferred one first)",
    )
    parser.add_argument(
        "--provider-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of the first provider (repeatable)",
    )


def padding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--padding",
        choices=("exact", "strict", "plain"),
        default="exact",
        help="exact (the default) repairs the graph or falls back; strict refuses to fall back; "
        "plain pads with zeros and repairs nothing",
    )


def overflow(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--overflow",
        choices=("split", "grow", "error"),
        default="split",
        help="for a request above the largest bucket: run it in pieces where that is exact "
        "(the default), add a bucket, or fail",
    )


def folders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-dir",
        metavar="FOLDER",
        help="keep compiled buckets here (default: DYNSHAPE_CACHE_DIR)",
    )
    parser.add_argument(
        "--dump-dir",
        metavar="FOLDER",
        help="write each bucket's static graph and description here (default: DYNSHAPE_DUMP_DIR)",
    )


def as_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


SESSION = (dims, buckets, providers, padding, merge)
SERVING = (*SESSION, state, folders, overflow, check)


def resolve(args: argparse.Namespace) -> None:
    """Add `dims`, `providers` and `provider_options`, as the Python API takes them."""
    args.dims = ";".join(getattr(args, "dim", [])) or None
    if named := getattr(args, "state_pairs", []):
        args.state = ";".join(named)
    args.providers, args.provider_options = getattr(args, "provider", None), None
    if pairs := getattr(args, "provider_option", []):
        if not args.providers:
            raise ConfigError("--provider-option needs a --provider.")
        if bad := [pair for pair in pairs if pair.find("=") < 1]:
            raise ConfigError(f"--provider-option {bad[0]!r} is not KEY=VALUE.")
        first = dict(pair.split("=", 1) for pair in pairs)
        args.provider_options = [first, *({} for _ in args.providers[1:])]


def session_keywords(args: argparse.Namespace) -> dict[str, Any]:
    names = (
        "providers",
        "provider_options",
        "dims",
        "state",
        "buckets",
        "merge",
        "check",
        "while_compiling",
        "padding",
        "overflow",
        "cache_dir",
        "dump_dir",
    )
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def report(args: argparse.Namespace, data: Any, text: object) -> None:
    """Print the text, or with --json the data, as strict JSON, which has no infinity."""
    finite = json.loads(json.dumps(data, default=datetime.isoformat), parse_constant=lambda _: None)
    print(json.dumps(finite, indent=2) if args.json else printable(str(text)))
