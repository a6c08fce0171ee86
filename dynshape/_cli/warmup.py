"""Compile every bucket into --cache-dir, so that later starts compile nothing."""

import argparse

from dynshape._cli.options import report, session_keywords
from dynshape._config.settings import Environment
from dynshape._errors import ConfigError
from dynshape._session import InferenceSession


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-run",
        action="store_true",
        help="compile each bucket without running it, as for a device that is not present",
    )


def run(args: argparse.Namespace) -> int:
    environment = Environment.read()
    if not (args.cache_dir or environment.cache_dir or args.dump_dir or environment.dump_dir):
        raise ConfigError("Nothing would be kept. Give --cache-dir, or set DYNSHAPE_CACHE_DIR.")
    with InferenceSession(args.model, **session_keywords(args), max_loaded=1) as session:
        session.warmup(run=not args.no_run, progress=True)
        stats = session.stats()
    buckets = [bucket.sizes for bucket in stats.buckets]
    data = {"compiles": stats.compiles, "cache_hits": stats.cache_hits, "buckets": buckets}
    text = f"Buckets compiled: {stats.compiles}. Already in the cache: {stats.cache_hits}."
    report(args, data, text)
    return 0
