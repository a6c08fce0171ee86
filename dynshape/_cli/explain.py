"""Show each dim's verdict and buckets, the output sizes, and each repair, leak or fallback.

With --provider, the largest bucket is compiled, to show which provider takes which nodes.
"""

import argparse
from collections.abc import Mapping
from typing import Any

from dynshape._cli.options import report, session_keywords
from dynshape._serve.warmup import warm
from dynshape._session import InferenceSession, routing_of
from dynshape._tools.explain import analyze


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: dynshape explain model.onnx --dim sequence_length=auto:512"


def run(args: argparse.Namespace) -> int:
    explanation = analyze(args.model, args.dims, buckets=args.buckets)
    placement = _placement(args) if args.providers else {}
    text = f"{explanation}\n\nProviders" if placement else str(explanation)
    for provider, nodes in placement.items():
        some = ", ".join(nodes[:3]) + ", ..." * (len(nodes) > 3)
        text += f"\n  {provider}: {len(nodes)} nodes ({some})"
    report(args, explanation.to_dict() | ({"placement": placement} if args.providers else {}), text)
    return 0


def _placement(args: argparse.Namespace) -> Mapping[str, Any]:
    with InferenceSession(args.model, **session_keywords(args)) as session:
        by_stage = {r.slot.job.family: r for r in reversed(routing_of(session).warm_routes())}
        warm(reversed(by_stage.values()), run=False)
        placement: dict[str, list[str]] = {}
        for bucket in session.stats().buckets:
            for provider, nodes in bucket.placement.items():
                placement.setdefault(provider, []).extend(nodes)
        return placement
