"""Write one self-contained ONNX model that pads, runs its static core and slices.

It uses the largest bucket of each dim, and fails on a request over that. With --core and
--state, it writes the graph of each bucket.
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
    state = getattr(args, "state", None)
    description = export(args.model, args.output, dims=args.dims, core=args.core, state=state)
    path, lines = Path(args.output), list[str]()
    for graph in description.get("graphs", [description]):
        file = path.with_name(graph["file"]) if "file" in graph else args.output
        beside = f" and {path.with_suffix('.json')}" if args.core and not lines else ""
        sizes = ", ".join(f"{name} up to {size}" for name, size in graph["sizes"].items())
        lines.append(f"Wrote {file}{beside}, for {sizes or 'fixed shapes'}.")
    report(args, description, "\n".join(lines))
    return 0
