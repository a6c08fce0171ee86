"""The kinds of trial. A job's name is its seed, so one can be run again alone."""

import random
from dataclasses import dataclass

from tests.rules import generators  # noqa: F401  Importing them enrols them.
from tests.rules.generated.catalogue import Version
from tests.rules.generated.providers import check_on
from tests.rules.generated.trial import Trial, one_node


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
