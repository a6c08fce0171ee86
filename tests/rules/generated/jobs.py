"""The kinds of trial. A job's name is its seed, so one can be run again alone."""

import random
from dataclasses import dataclass
from functools import cache, partial

from dynshape._compile.ir.registry import NEWEST, OLDEST, operator
from tests.rules import families  # noqa: F401  Importing them enrols them.
from tests.rules.generated.catalogue import GENERATORS, Version, family_of
from tests.rules.generated.chain import Chain
from tests.rules.generated.idioms import IDIOMS, requantize
from tests.rules.generated.providers import check_on
from tests.rules.generated.trial import Trial, one_node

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
    seed: int
    subject = "graphs"

    def __str__(self):
        return f"graph:{self.seed}"

    def draft(self, draw):
        g = Chain(draw, {"": OLDEST})
        g.opsets[""] = g.opset = max(g.integer(OLDEST, NEWEST[""]), g.integer(OLDEST, 23))
        wanted, is_quantized, g.families = g.integer(2, 5), g.chance(0.08), []
        for _ in range(_ATTEMPTS):
            if is_quantized and g.values:
                g.attempt(requantize)
            if len(g.families) == wanted:
                break
            family = g.choice(*_families(g.opset))
            if g.attempt(g.choice(*_families(g.opset)[family])):
                g.families.append(family.rstrip("*"))
        g.require(g.nodes)
        return g

    def check(self, draft):
        return Trial(draft).check(session_share=0.35) | {
            f"family {name}" for name in draft.families
        }


@cache
def _families(opset):
    """The moves of each family. Those that real models are full of are listed twice or more."""
    moves = {"idioms": IDIOMS}
    for domain, op in sorted(GENERATORS):
        if operator(domain, op, NEWEST[domain] if domain else opset).rule or domain:
            move = partial(Chain.generate, domain=domain, op=op)
            moves.setdefault(family_of(GENERATORS[domain, op][0]), []).append(move)
    common = "idioms", "elementwise", "reduce", "reshape", "layout", "index", "window"
    return moves | {f"{name}*": moves[name] for name in common if name in moves}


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
