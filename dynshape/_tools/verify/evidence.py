"""What the comparisons so far prove. A match proves nothing unless a fault would have shown."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dynshape._compile.passes import Graph, Tensor
from dynshape._compile.planning.cases import AnalysedCase
from dynshape._tools.requests import Domain, Sizes
from dynshape._tools.verify.scenarios import Scenario
from dynshape._trials import allowed_error

_CLEARLY = 4  # An output can show a fault if it spreads this many times the error allowed.
_MOST_NOISY = 4  # After this many requests in which noise hid an output, no more are tried.
_PASS = "Pass a real request as inputs (--inputs IN.npz)"


class Evidence:
    """What the matches so far have covered.

    `is_real` says that the requests were cut from a real one, so no other can be asked for.
    """

    def __init__(
        self, graph: Graph, scenarios: Sequence[Scenario], is_real: bool, tolerance: float | None
    ) -> None:
        watchable = () if is_real else graph.names
        self._scenarios, self._is_real, self._tolerance = scenarios, is_real, tolerance
        self.checked = self.padded = 0
        self.random: set[str] = set()
        self._excused = Counter[str]()  # How often each output differed, within its noise.
        self._ranges: dict[str, tuple[float, float]] = {}
        self._floats: dict[str, None] = {}
        self._sizes: dict[tuple[Scenario, str], set[int]] = defaultdict(set)
        # What was covered by padded requests whose outputs could have shown a fault.
        self._outputs: set[str] = set()
        self._branches: set[Scenario] = set()
        self._dims: set[tuple[Scenario, str]] = set()
        self._truths: set[tuple[str, bool]] = set()
        self._computed = {
            name for scenario in scenarios for name in _computed_outputs(scenario.domain.case)
        }
        # The condition of each If that depends on the data, and the name of that node.
        found = (each for scenario in scenarios for each in _conditions(scenario.domain))
        self.conditions = {name: node for name, node in found if name in watchable}

    def add(
        self,
        scenario: Scenario,
        sizes: Sizes,
        padded: Collection[str],
        answer: Mapping[str, Any],
        noise: Mapping[str, float],
    ) -> None:
        """Record a request that matched. `noise` has the error that was excused in each output."""
        self.checked += 1
        self.padded += bool(padded)
        for name, size in sizes.items():
            self._sizes[scenario, name].add(size)
        self._excused.update(name for name in noise if noise[name])
        informative = {
            name for name in noise if self._could_show_fault(name, answer[name], noise[name])
        }
        if padded and not informative.isdisjoint(self._wanted()):
            self._outputs |= informative
            self._branches.add(scenario)
            self._dims.update((scenario, name) for name in padded)
            self._truths.update((name, bool(answer[name].any())) for name in self.conditions)

    def lacking(self) -> str | None:
        """Why the matches are no proof, and what to do about it."""
        return next(self._gaps(), None)

    def wants(self, scenario: Scenario) -> bool:
        """Whether more requests for this branch might help."""
        lost = [count for name, count in self._excused.items() if name not in self._outputs]
        noisy = max(lost, default=0) >= _MOST_NOISY
        hopeless = noisy or not scenario.paddable or (self.random and not self._wanted())
        return not hopeless and (scenario not in self._branches or bool(self.lacking()))

    def _gaps(self) -> Iterator[str]:
        advice = (
            "Pass a request on which the model does its work." if self._is_real else f"{_PASS}."
        )
        if not self.checked:
            yield f"The model rejects every request that was made up. {_PASS}."
        if not self.padded:
            yield self._nothing_padded()
        if not self._wanted():
            yield (
                "The model is random: two unpadded runs of one request differ. "
                f"{_PASS}, with values that turn the noise off."
            )
        for name in self._excused:
            if name not in self._outputs:
                yield (
                    f"The output {name!r} differs, but it does as much with no padding: on this "
                    f"provider, or when sums round another way. That hides any fault. {advice}"
                )
        flat = [name for name in self._wanted() if name not in self._outputs]
        if flat and not (self._is_real and self._outputs):
            yield (
                f"In each padded request, the output {flat[0]!r} was empty, or varied by little "
                f"more than the error allowed, so a fault would not have shown. {advice}"
            )
        reached = {scenario.label for scenario in self._branches}
        for scenario in self._scenarios:
            if scenario.paddable and scenario.example and scenario.label not in reached:
                branch = scenario.label
                yield f"No padded request told anything of the branch for {branch}. {advice}"
        for name, node in self.conditions.items():
            for truth in (True, False):
                if (name, truth) not in self._truths:
                    yield f"No padded request made the condition of {node!r} {truth}. {advice}"
        for scenario in self._scenarios:
            for name in scenario.paddable if scenario in self._branches else ():
                # A dim that the model accepts at one size only is not one to pad.
                if (scenario, name) not in self._dims and len(self._sizes[scenario, name]) > 1:
                    yield f"No request that told anything was padded along {name}. {advice}"

    def _nothing_padded(self) -> str:
        if any(scenario.paddable for scenario in self._scenarios) or self._is_real:
            return (
                "Nothing was padded: each size that the model accepted is a bucket, or is served "
                f"unpadded. Give larger buckets in dims, or other sizes. {_PASS} to choose them."
            )
        return (
            "Nothing was padded, as no dim has a size between its buckets. Give buckets in dims "
            "(--dim); `dynshape explain` says which dims can be padded."
        )

    def _wanted(self) -> list[str]:
        """The outputs to judge by: those that are not random, computed and float if there are any.

        Floats are preferred because a label may never change, while its score does.
        """
        steady = [name for name in self._ranges if name not in self.random]
        computed = [name for name in steady if name in self._computed] or steady
        return [name for name in computed if name in self._floats] or computed

    def _could_show_fault(self, name: str, value: Any, noise: float) -> bool:
        """Whether an output is not all zeros, and varies within itself or between requests."""
        numbers = _numbers(value)
        allowed = noise
        if numbers.dtype.kind == "f":
            self._floats[name] = None
            allowed = max(noise, allowed_error(numbers, self._tolerance))
        numbers = numbers[np.isfinite(numbers)].astype(float)
        start = (0.0, 0.0) if self._is_real else (math.inf, -math.inf)
        low, high = self._ranges.get(name, start)
        low, high = self._ranges[name] = numbers.min(initial=low), numbers.max(initial=high)
        return bool(min(high - low, np.abs(numbers).max(initial=0)) > _CLEARLY * allowed)


def _numbers(value: Any) -> Any:
    """Any kind of result as one flat array."""
    if isinstance(value, dict | list):
        parts = [*map(_numbers, value.values() if isinstance(value, dict) else value)]
        return np.concatenate(parts) if parts else np.zeros(0)
    array = np.ravel(value)
    if array.dtype.kind in "OUS":
        return np.array([zlib.crc32(repr(each).encode()) for each in array], np.int64)
    return array if array.dtype.kind in "fiub" else array.astype(float)


def _computed_outputs(case: AnalysedCase) -> Iterator[str]:
    """The outputs that are neither constant nor made of sizes alone."""
    for name, x in case.analysis.outputs.items():
        if not isinstance(x, Tensor) or (x.value is None and x.uniform is None):
            yield name


def _conditions(domain: Domain) -> Iterator[tuple[str, str]]:
    for node in domain.case.graph.nodes:
        if sum(each.HasField("g") for each in node.attribute) == 2:
            x = domain.facts.get(node.input[0])
            if x and x.value is None and node.output[0] in domain.facts:
                yield node.input[0], node.name or node.output[0]
