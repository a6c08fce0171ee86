"""Run one request from an .npz file."""

import argparse
from pathlib import Path

from dynshape._cli.options import session_keywords
from dynshape._errors import ConfigError
from dynshape._session import InferenceSession
from dynshape._tools.arrays import read_npz, write_npz


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs", required=True, metavar="IN.npz", help="an array for each input, by its name"
    )
    parser.add_argument("--output", required=True, metavar="OUT.npz", help="where the outputs go")


def run(args: argparse.Namespace) -> int:
    feeds, output = read_npz(args.inputs), Path(args.output)
    with InferenceSession(args.model, **session_keywords(args)) as session:
        if output.exists() and any(map(output.samefile, (args.inputs, args.model))):
            raise ConfigError(f"--output {output} would overwrite an input. Choose another name.")
        names = [each.name for each in session.get_outputs()]
        results = dict(zip(names, session.run(None, feeds), strict=True))
    write_npz(output, results)
    for name, array in results.items():
        print(f"{name}: {array.dtype}{list(array.shape)}")
    return 0
