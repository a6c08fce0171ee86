"""`dynshape cache`."""

import argparse
import re
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from dynshape._cli import options
from dynshape._config.settings import Environment
from dynshape._errors import ConfigError

if TYPE_CHECKING:
    from dynshape._runtime.cache import CacheContents, CacheEntry

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_NUMBER = r"(\d{1,15}(?:\.\d+)?)\s*"


def _cache_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="list|prune")
    listing = actions.add_parser(
        "list", help="show the entries", description="Show the entries, most recently used first."
    )
    pruning = actions.add_parser(
        "prune",
        help="remove entries",
        description="Remove damaged entries and the leftovers of interrupted compiles, and any "
        "others that the options select. Files that dynshape did not write are never touched.",
    )
    for each in (listing, pruning):
        each.add_argument(
            "--cache-dir", metavar="FOLDER", help="the cache (default: DYNSHAPE_CACHE_DIR)"
        )
        each.add_argument(
            "--verify", action="store_true", help="read every file to find damaged entries"
        )
        each.add_argument("--json", action="store_true", help="print JSON")
    amount = pruning.add_mutually_exclusive_group()
    amount.add_argument(
        "--max-size",
        type=_size,
        metavar="SIZE",
        help="remove the least recently used entries until SIZE is left, such as 500MB or 2GB",
    )
    amount.add_argument(
        "--all", dest="max_size", action="store_const", const=0, help="remove every entry"
    )
    pruning.add_argument(
        "--unused-for",
        type=_age,
        metavar="TIME",
        help="remove entries that were not loaded for TIME, such as 12h or 30d",
    )


@options.verb("cache", _cache_arguments)
def cache_verb(args: argparse.Namespace) -> int:
    """List the compiled buckets in a cache, or remove some."""
    from dynshape._runtime.cache import list_cache, prune_cache

    folder = args.cache_dir or Environment.read().cache_dir
    if not folder:
        raise ConfigError("name the cache with --cache-dir or DYNSHAPE_CACHE_DIR")
    try:
        if not Path(folder).expanduser().is_dir():
            raise ConfigError(f"the cache {folder} is not a folder")
        if args.action == "list":
            contents = list_cache(folder, verify=args.verify)
        else:
            contents = prune_cache(
                folder, max_bytes=args.max_size, unused_for=args.unused_for, verify=args.verify
            )
    except OSError as error:
        raise ConfigError(f"cannot {args.action} the cache {folder}: {error}") from error
    options.report(
        args, asdict(contents), _text(contents, "" if args.action == "list" else "Removed ")
    )
    return int(args.action == "list" and any(entry.damaged for entry in contents.entries))


def _text(contents: "CacheContents", verb: str) -> str:
    rows = [("MODEL", "BUCKET", "PROVIDER", "FORM", "OWN", "SHARED", "LAST USED")]
    rows += map(_row, contents.entries)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    count = len(contents.entries)
    total = f"{verb}{count} {'entry' if count == 1 else 'entries'}, {_bytes(contents.bytes)}"
    return "\n".join([*table, total]) if count else total


def _row(entry: "CacheEntry") -> tuple[str, str, str, str, str, str, str]:
    return (
        entry.model or entry.key[:12],
        entry.bucket,
        entry.provider.removesuffix("ExecutionProvider"),
        "DAMAGED" if entry.damaged else entry.form,
        _bytes(entry.bytes),
        _bytes(entry.shared_bytes),
        f"{entry.last_used.astimezone():%Y-%m-%d %H:%M}",
    )


def _bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _size(text: str) -> int:
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB, not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""])


def _age(text: str) -> timedelta:
    match = re.fullmatch(_NUMBER + r"([smhdw])", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a time such as 12h or 30d, not {text!r}")
    return timedelta(seconds=min(float(match[1]) * _SECONDS[match[2]], 1e12))
