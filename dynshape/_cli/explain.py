"""Show each dim's verdict and buckets, the output sizes, and each repair or leak.

With --provider, the largest bucket is compiled, to show which provider takes which nodes.
"""

import argparse
from collections.abc import Mapping
from typing import Any

from dynshape._cli.options import print_json, session_keywords
from dynshape._session import InferenceSession
from dynshape._tools.explain import analyze


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: dynshape explain model.onnx --dim sequence_length=auto:512"


def run(args: argparse.Namespace) -> int:
    explanation = analyze(args.model, args.dims)
    placement = _placement(args) if args.providers else {}
    if args.json:
        print_json(explanation.to_dict() | ({"placement": placement} if args.providers else {}))
        return 0
    print(explanation)
    if placement:
        print("\nProviders")
    for provider, nodes in placement.items():
        print(
            f"  {provider}: {len(nodes)} nodes ({', '.join(nodes[:3])}{', ...' * (len(nodes) > 3)})"
        )
    return 0


def _placement(args: argparse.Namespace) -> Mapping[str, Any]:
    with InferenceSession(args.model, **session_keywords(args)) as session:
        session._compile_one_bucket()
        placement: dict[str, list[str]] = {}
        for bucket in session.stats().buckets:
            for provider, nodes in bucket.placement.items():
                placement.setdefault(provider, []).extend(nodes)
        return placement
