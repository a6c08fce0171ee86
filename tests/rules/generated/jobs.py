"""The kinds of trial. A job's name is its seed, so one can be run again alone."""

import random
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

import tests.rules.families  # noqa: F401  Importing them enrols their generators.
from dynshape._compile.ir.registry import NEWEST, OLDEST, operator
from tests.rules.generated.catalogue import GENERATORS, Version, dtypes, family_of, schema
from tests.rules.generated.chain import Chain
from tests.rules.generated.decoders import decoder
from tests.rules.generated.forms import quantize, shadow
from tests.rules.generated.idioms import IDIOMS, requantize
from tests.rules.generated.layers import network
from tests.rules.generated.providers import Device, check_on
from tests.rules.generated.trial import Trial, one_node
from tests.rules.generated.ways import Ways
from tests.runtime.kit import CPU

_ATTEMPTS = 12


@dataclass(frozen=True)
class NodeJob:
    subject: Version
    seed: int

    def __str__(self):
        return f"{self.subject}:{self.seed}"

    def draft(self, draw):
        return one_node(draw, self.subject)

    def check(self, draft):
        return Trial(draft).check(session_share=0.15)


@dataclass(frozen=True)
class ProviderJob(NodeJob):
    provider: str

    def check(self, draft):
        return check_on(self.provider, Trial(draft))


@dataclass(frozen=True)
class GraphJob:
    """A random graph, with every claim about every intermediate checked."""

    seed: int
    subject = "graph"

    def __str__(self):
        return f"graph:{self.seed}"

    def draft(self, draw):
        return _chain(draw)

    def check(self, draft):
        families = {f"family {name}" for name in draft.families}
        return Trial(draft).check(session_share=0.35) | families


@dataclass(frozen=True)
class ModelJob:
    """A model of one of the `KINDS`, served in each of the ways that suit it."""

    subject: str
    seed: int
    provider: str = CPU

    def __str__(self):
        return f"{self.subject}:{self.seed}"

    def draft(self, draw):
        g = KINDS[self.subject](draw)
        shadow(g)
        return g

    def check(self, draft):
        ways = [Ways.padded, Ways.merged, Ways.tiled, Ways.exported]
        if self.subject == "decoder":
            ways = [Ways.streamed, Ways.streamed_together]
        if self.provider != CPU:  # Each way takes a compile, so they take turns.
            ways = [ways[self.seed % len(ways)]]
        return Ways(Trial(draft), Device(self.provider)).check(*ways)


def _chain(draw, length=(2, 5), dtype=None):
    """With a `dtype`, it starts from that type, and prefers the operators that take it."""
    g = Chain(draw, {"": OLDEST})
    g.opsets[""] = g.opset = max(g.integer(OLDEST, NEWEST[""]), g.integer(OLDEST, 23))
    wanted, is_quantized, g.families = g.integer(*length), g.chance(0.08), []
    g.preferred = None if dtype is None else np.dtype(dtype)
    families = _families(g.opset, g.preferred)
    for _ in range(_ATTEMPTS):
        if is_quantized and g.values:
            g.attempt(requantize)
        if len(g.families) == wanted:
            break
        family = g.choice(*families)
        if g.attempt(g.choice(*families[family])):
            g.families.append(family.rstrip("*"))
    g.require(g.nodes)
    return g


def _quantized(draw):
    g = network(draw, "f")
    quantize(g)
    return g


KINDS = {
    "pair": partial(_chain, length=(2, 2)),
    "chain": partial(_chain, length=(3, 5)),
    "strings": partial(_chain, length=(1, 3), dtype=object),
    "half-chain": partial(_chain, length=(2, 4), dtype="float16"),
    "network": partial(network, dtype="f"),
    "half-network": partial(network, dtype="float16"),
    "quantized": _quantized,
    "decoder": decoder,
}


@cache
def _families(opset, dtype):
    """The moves of each family. Those that real models are full of are listed twice or more."""
    moves = {} if dtype is not None and dtype.kind == "O" else {"idioms": IDIOMS}
    for domain, op in sorted(GENERATORS):
        if operator(domain, op, NEWEST[domain] if domain else opset).rule or domain:
            version = NEWEST[domain] if domain else opset
            if dtype is not None and not _takes(domain, op, version, dtype):
                continue
            move = partial(Chain.generate, domain=domain, op=op)
            moves.setdefault(family_of(GENERATORS[domain, op][0]), []).append(move)
    common = "idioms", "elementwise", "reduce", "reshape", "layout", "index", "window"
    return moves | {f"{name}*": moves[name] for name in common if name in moves}


def _takes(domain, op, opset, dtype):
    """Whether one of the first two inputs may have this type. Where's data is its second."""
    known = schema(domain, op, opset)
    return bool(known) and any(dtype in dtypes(domain, op, opset, index) for index in (0, 1))


def spread(kind, versions, count, first=0):
    """Half go to each version in turn, and half to each generator, as few serve many versions."""
    by_generator = {}
    for version in versions:
        by_generator.setdefault(version.generators[0], []).append(version)
    groups, rng = list(by_generator.values()), random.Random(first)
    rng.shuffle(groups)
    return [
        kind(
            versions[i // 2 % len(versions)] if i % 2 else rng.choice(groups[i // 2 % len(groups)]),
            i,
        )
        for i in range(first, first + count)
    ]
