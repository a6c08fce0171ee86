"""Compare padded runs with unpadded ones at many sizes.

On a mismatch, it names the first node that differs. If the requests could not have shown a fault,
it says that the check is inconclusive. Both end with status 1.
"""

import argparse

from dynshape._cli.options import report, session_keywords
from dynshape._tools.verify import verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs",
        metavar="IN.npz",
        help="a real request, which is also cut to smaller sizes (default: made-up inputs)",
    )
    parser.add_argument(
        "--samples", type=int, default=16, metavar="N", help="how many requests (default: 16)"
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        help="the error allowed in floats, relative to the largest value "
        "(default: 1e-4 on the CPU, 2e-2 on other providers)",
    )
    parser.add_argument("--seed", type=int, default=0, help="for the random sizes and inputs")


def run(args: argparse.Namespace) -> int:
    own = {name: getattr(args, name) for name in ("inputs", "samples", "tolerance", "seed")}
    verification = verify(args.model, **session_keywords(args), **own)
    report(args, verification.to_dict(), verification)
    return int(not verification.ok)
