"""Where a draft gets its choices: a seed, which is quick, or hypothesis, which shrinks."""

import random
from contextlib import contextmanager

from hypothesis import HealthCheck, Phase, given, settings, strategies
from hypothesis.database import InMemoryExampleDatabase, choices_to_bytes


class Choices:
    """Every choice is a whole number, and a lower one makes a simpler graph."""

    def __init__(self, draw):
        self._draw, self.made = draw, []

    def integer(self, low, high):
        """Both ends included."""
        if high == low:
            return low
        self.made.append(self._draw(0, high - low))
        return low + self.made[-1]

    @contextmanager
    def repeating(self, made):
        """Within the block, these earlier choices are made again."""
        outer, again, count = self._draw, iter(made), len(self.made)
        self._draw = lambda low, high: next(again)
        try:
            yield
        finally:
            self._draw = outer
            del self.made[count:]  # They were not drawn, so a replay must not expect them.

    def choice(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def chance(self, share=0.5):
        return self.integer(0, 99) >= 100 * (1 - share)

    def maybe(self, value, share=0.5):
        """`value`, or None, which leaves an input or an attribute out."""
        return value if self.chance(share) else None

    def sample(self, options, count):
        rest = list(options)
        return [rest.pop(self.integer(0, len(rest) - 1)) for _ in range(count)]


def seeded(seed):
    return random.Random(seed).randint


def shrink(trial, made):
    """Raise the error of the simplest choices that fail `trial(draw)`, as those `made` did."""

    class Replay(InMemoryExampleDatabase):
        def fetch(self, key):
            # With a choice to spare, hypothesis does not take it for one that it has shrunk.
            return [choices_to_bytes([*made, 0])]

    @settings(
        settings.get_profile("default"),
        database=Replay(),
        phases=[Phase.reuse, Phase.shrink],
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.data())
    def replay(data):
        trial(lambda low, high: data.draw(strategies.integers(low, high)))

    replay()
