"""The verbs that look at a model: `run`, `explain` and `verify`."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dynshape
from dynshape._bundle.folder import is_bundle
from dynshape._bundle.report import describe
from dynshape._cli import options
from dynshape._errors import ConfigError, printable
from dynshape._serve.warmup import warm
from dynshape._session import InferenceSession, executor_of
from dynshape._tools.arrays import read_npz, write_npz


def _run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--inputs", required=True, metavar="IN.npz", help="an array for each input, by its name"
    )
    parser.add_argument("--output", required=True, metavar="OUT.npz", help="where the outputs go")


@options.verb("run", options.model, *options.SERVING, _run_arguments)
def run_verb(args: argparse.Namespace) -> int:
    """Run one request from an .npz file."""
    feeds, output = read_npz(args.inputs), Path(args.output)
    with InferenceSession(args.model, **options.session_keywords(args)) as session:
        if output.exists() and any(map(output.samefile, (args.inputs, args.model))):
            raise ConfigError(f"--output {output} would overwrite an input. Choose another name.")
        names = [each.name for each in session.get_outputs()]
        results = dict(zip(names, session.run(None, feeds), strict=True))
    write_npz(output, results)
    for name, array in results.items():
        print(printable(f"{name}: {array.dtype}{list(array.shape)}"))
    return 0


def _explain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: dynshape explain model.onnx --dim sequence_length=auto:512"


@options.verb(
    "explain",
    options.model,
    options.dims,
    options.buckets,
    options.providers,
    options.as_json,
    _explain_arguments,
)
def explain_verb(args: argparse.Namespace) -> int:
    """Show each dim's verdict and buckets, the output sizes, and each repair, leak or fallback.

    With --provider, the largest bucket is compiled, to show which provider takes which nodes.
    Given a bundle, it checks every file, and lists what the bundle holds.
    """
    if is_bundle(args.model):
        if args.dims or args.buckets or args.providers:
            raise ConfigError("A bundle has its dims and its provider. Leave those options out.")
        bundle = describe(args.model, verify=True)
        options.report(args, bundle.to_dict(), bundle)
        return 0
    explanation = dynshape.analyze(args.model, args.dims, buckets=args.buckets)
    placement = _placement(args) if args.providers else {}
    text = f"{explanation}\n\nProviders" if placement else str(explanation)
    for provider, nodes in placement.items():
        some = ", ".join(nodes[:3]) + ", ..." * (len(nodes) > 3)
        text += f"\n  {provider}: {len(nodes)} nodes ({some})"
    options.report(
        args, explanation.to_dict() | ({"placement": placement} if args.providers else {}), text
    )
    return 0


def _placement(args: argparse.Namespace) -> Mapping[str, Any]:
    with InferenceSession(args.model, **options.session_keywords(args)) as session:
        by_stage = {r.graph.job.family: r for r in reversed(executor_of(session).rehearsals())}
        warm(reversed(by_stage.values()), run=False)
        placement: dict[str, list[str]] = {}
        for bucket in session.stats().buckets:
            for provider, nodes in bucket.placement.items():
                placement.setdefault(provider, []).extend(nodes)
        return placement


def _verify_arguments(parser: argparse.ArgumentParser) -> None:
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


@options.verb(
    "verify",
    options.model,
    *options.SESSION,
    options.state,
    options.overflow,
    options.as_json,
    _verify_arguments,
)
def verify_verb(args: argparse.Namespace) -> int:
    """Compare padded runs with unpadded ones at many sizes.

    On a mismatch, it names the first node that differs. If the requests could not have shown
    a fault, it says that the check is inconclusive. Both end with status 1.
    """
    own = {name: getattr(args, name) for name in ("inputs", "samples", "tolerance", "seed")}
    verification = dynshape.verify(args.model, **options.session_keywords(args), **own)
    options.report(args, verification.to_dict(), verification)
    return int(not verification.ok)
