"""Write one self-contained ONNX model that pads, runs its static core and slices.

It uses the largest bucket of each dim, and fails on a request over that.
"""

import argparse
from pathlib import Path

from dynshape._cli.options import report
from dynshape._tools.export import export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", required=True, metavar="OUT.onnx", help="the file to write")
    parser.add_argument(
        "--core",
        action="store_true",
        help="write only the static graph, and beside it OUT.json with its size inputs and the "
        "formulas of its output sizes",
    )


def run(args: argparse.Namespace) -> int:
    description = export(args.model, args.output, dims=args.dims, core=args.core)
    beside = f" and {Path(args.output).with_suffix('.json')}" if args.core else ""
    sizes = ", ".join(f"{name} up to {size}" for name, size in description["sizes"].items())
    report(args, description, f"Wrote {args.output}{beside}, for {sizes or 'fixed shapes'}.")
    return 0
