"""The verbs that prepare a model ahead of time: `warmup`, `build` and `export`."""

import argparse
from pathlib import Path

import dynshape
from dynshape._cli import options
from dynshape._config.settings import Environment
from dynshape._errors import ConfigError, warn
from dynshape._session import InferenceSession, executor_of, source_of


def _warmup_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-run",
        action="store_true",
        help="compile each bucket without running it, as for a device that is not present",
    )
    parser.add_argument(
        "--link",
        action="store_true",
        help="also compile the buckets into one binary that holds the weights once (QNN)",
    )


@options.verb(
    "warmup",
    options.model,
    *options.SESSION,
    options.state,
    options.folders,
    options.check,
    options.as_json,
    _warmup_arguments,
)
def warmup_verb(args: argparse.Namespace) -> int:
    """Compile every bucket into --cache-dir, so that later starts compile nothing.

    It ends with status 1 if a bucket was not kept, or if the model rejects a bucket's sizes.
    """
    from dynshape._tools.requests import spell_sizes
    from dynshape._tools.warmup import not_stored, open_ended, rejected_buckets

    environment = Environment.read()
    if not (args.cache_dir or environment.cache_dir or args.dump_dir or environment.dump_dir):
        raise ConfigError("Nothing would be kept. Give --cache-dir, or set DYNSHAPE_CACHE_DIR.")
    with InferenceSession(args.model, **options.session_keywords(args), max_loaded=1) as session:
        session.warmup(run=not args.no_run, progress=True, link=args.link)
        stats, cases = session.stats(), source_of(session).compiler.cases
        jobs = [each.graph.job for each in executor_of(session).rehearsals()]
        lost = [] if args.link else not_stored(session, jobs)  # A link holds all, or raises.
        rejected = rejected_buckets(args.model, cases)
    if names := open_ended(cases):
        warn(
            f"No last bucket is set for {' or '.join(names)}, so later starts will still compile "
            f"for most sizes. Give one, such as --dim '{names[0]}=auto:MAX'."
        )
    faults = []
    if not jobs:
        faults.append("The model can run at none of the buckets. `dynshape explain` says why.")
    if lost:
        faults.append(f"The cache lacks {len(lost)} of the {len(jobs)} buckets, such as {lost[0]}.")
    if rejected:
        faults.append(
            f"The model rejects the sizes of {len(rejected)} of the buckets, such as "
            f"{spell_sizes(rejected[0])}. Give sizes that it accepts, with --dim."
        )
    data = {
        "ok": not faults,
        "compiles": stats.compiles,
        "cache_hits": stats.cache_hits,
        "buckets": [bucket.sizes for bucket in stats.buckets],
        "faults": faults,
    }
    counts = f"Buckets compiled: {stats.compiles}. Already in the cache: {stats.cache_hits}."
    options.report(args, data, " ".join(["FAILED.", *faults]) if faults else counts)
    return int(bool(faults))


def _build_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="FOLDER", help="the bundle to write")
    parser.add_argument(
        "--fallback",
        action="store_true",
        help="put the model in too, for the requests that need to run unpadded on the CPU",
    )
    parser.add_argument(
        "--link",
        action=argparse.BooleanOptionalAction,
        help="join the graphs into one binary that holds the weights once (QNN; by default, only "
        "on a machine that can load it)",
    )


@options.verb("build", options.model, *options.SERVING, options.as_json, _build_arguments)
def build_verb(args: argparse.Namespace) -> int:
    """Compile every bucket into a bundle: a folder that a device runs without the model.

    Every dim needs a last bucket. With --cache-dir, a build that was interrupted resumes.
    """
    keywords = options.session_keywords(args) | {"fallback": args.fallback, "link": args.link}
    bundle = dynshape.build(args.model, args.output, progress=True, **keywords)
    options.report(args, bundle.to_dict(), bundle)
    return 0


def _export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="OUT.onnx", help="the file to write")
    parser.add_argument(
        "--core",
        action="store_true",
        help="write only the static graph, and beside it OUT.json with its size inputs and the "
        "formulas of its output sizes",
    )


@options.verb(
    "export",
    options.model,
    options.dims,
    options.providers,
    options.state,
    options.as_json,
    _export_arguments,
)
def export_verb(args: argparse.Namespace) -> int:
    """Write one self-contained ONNX model that pads, runs its static core and slices.

    It uses the largest bucket of each dim, and fails on a request over that. With --core and
    --state, it writes the graph of each bucket. Without --provider, the graph is right on every
    known provider, and may be slower.
    """
    description = dynshape.export(
        args.model, args.output, core=args.core, **options.session_keywords(args)
    )
    path, lines = Path(args.output), list[str]()
    by_file = {each.get("file"): each for each in description.get("graphs", [description])}
    for graph in by_file.values():
        file = path.with_name(graph["file"]) if "file" in graph else args.output
        beside = f" and {path.with_suffix('.json')}" if args.core and not lines else ""
        sizes = ", ".join(f"{name} up to {size}" for name, size in graph["sizes"].items())
        lines.append(f"Wrote {file}{beside}, for {sizes or 'fixed shapes'}.")
    options.report(args, description, "\n".join(lines))
    return 0
