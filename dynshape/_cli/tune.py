"""`dynshape tune`."""

import argparse

import dynshape
from dynshape._cli import options
from dynshape._errors import ConfigError


def _tune_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sizes",
        required=True,
        metavar="FILE",
        help="the traffic: a CSV file with a column for each dim and an optional 'count', "
        "or a bare list of sizes",
    )
    parser.add_argument(
        "--buckets",
        type=int,
        metavar="N",
        help="use at most N buckets; with several dims, N counts their combinations",
    )
    parser.add_argument(
        "--max-waste",
        type=float,
        metavar="RATIO",
        help="use the fewest buckets whose padded cost is at most RATIO times the real cost, "
        "such as 1.2",
    )
    parser.add_argument(
        "--joint",
        action="store_true",
        help="choose combinations of sizes, for --bucket, instead of a grid of each dim's sizes",
    )
    parser.add_argument(
        "--multiple-of",
        type=_multiple,
        action="append",
        default=[],
        metavar="[NAME=]N",
        help="make the buckets multiples of N, for every tuned dim or only for NAME (repeatable)",
    )
    parser.add_argument(
        "--measure",
        action="store_true",
        help="minimise MODEL's latency on --provider instead of the padded size; "
        "compiles the model at several sizes",
    )
    parser.add_argument(
        "--plot",
        metavar="IMAGE",
        help="draw the histogram and the buckets to a .png, .svg or .pdf file "
        "(needs dynshape[plot])",
    )
    parser.epilog = (
        "Here --dim NAME=1,4 keeps a dim's buckets as they are, and --dim NAME=auto:512 tunes the "
        "dim with 512 as its last bucket. Example: dynshape tune --sizes traffic.csv --buckets 6"
    )


@options.verb(
    "tune",
    options.optional_model,
    options.dims,
    options.providers,
    options.as_json,
    _tune_arguments,
)
def tune_verb(args: argparse.Namespace) -> int:
    """Choose the buckets that serve recorded traffic at the least cost."""
    from dynshape._tools.tune.tuning import Plot, as_json

    if args.buckets is None and args.max_waste is None:
        raise ConfigError("say what to tune for: --buckets N, --max-waste RATIO, or both")
    multiples = dict(args.multiple_of)
    if None in multiples and len(multiples) > 1:
        raise ConfigError("--multiple-of takes one N for all dims, or NAME=N for each, not both")
    plot = Plot(args.plot) if args.plot else None
    tuning = dynshape.tune(
        args.sizes,
        buckets=args.buckets,
        max_waste=args.max_waste,
        joint=args.joint,
        multiple_of=multiples.get(None, multiples),
        dims=args.dims,
        model=args.model,
        measure=args.measure,
        providers=args.providers,
        provider_options=args.provider_options,
        progress=True,
    )
    options.report(args, as_json(tuning), tuning)
    if plot:
        plot.draw(tuning)
    return 0


def _multiple(text: str) -> tuple[str | None, int]:
    name, _, number = text.rpartition("=")
    if not number.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected N or NAME=N with a whole N, not {text!r}")
    return name.strip() or None, int(number)
