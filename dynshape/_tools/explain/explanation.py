"""The report on a model, as data and as text."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from dynshape._errors import printable
from dynshape._plan import Signature
from dynshape._plan.values import Origin
from dynshape._tools.explain.splitting import Splitting
from dynshape._tools.requests import spell_sizes

_MOST_LINES, _MOST_BUCKETS, _MOST_AXES = 8, 8, 2


@dataclass(frozen=True)
class NodeGroup:
    """Nodes of one operator that leak for one reason, or that get one repair."""

    op: str
    what: str
    dims: tuple[str, ...]
    nodes: tuple[str, ...]

    def __str__(self) -> str:
        more = f" and {len(self.nodes) - 1} more" if len(self.nodes) > 1 else ""
        along = f" [{', '.join(self.dims)}]" if self.dims else ""
        return printable(f"{self.op}{along}: {self.what} ({self.nodes[0]}{more})")


@dataclass(frozen=True)
class StageSummary:
    static: bool
    nodes: int
    dims: tuple[str, ...]

    def __str__(self) -> str:
        nodes = "1 node" if self.nodes == 1 else f"{self.nodes} nodes"
        if not self.static:
            return f"{nodes} at real sizes on the CPU"
        return f"{nodes}, static, with buckets of {', '.join(self.dims) or 'no dim'}"


@dataclass(frozen=True)
class Fallback:
    """An ordinary request that does not take the way that the verdicts describe."""

    sizes: dict[str, int]
    cause: str
    effect: str

    def __str__(self) -> str:
        return printable(f"At {spell_sizes(self.sizes)}: {self.cause.rstrip('.')}. {self.effect}")


@dataclass(frozen=True)
class MergingSummary:
    """What `merge=True` does. `ways` has "stack", "pack", both, or none if requests run in turn."""

    ways: tuple[str, ...]
    not_stacked: str | None
    not_packed: str | None

    def lines(self) -> list[str]:
        refusals = {"stack": self.not_stacked, "pack": self.not_packed}
        first = f"requests {' and '.join(self.ways) or 'run in turn'}"
        if self.not_stacked and self.not_stacked == self.not_packed:
            return [f"{first}: {self.not_stacked}"]
        return [first, *(f"they cannot {way}: {why}" for way, why in refusals.items() if why)]


@dataclass(frozen=True)
class Explanation:
    """Print it for a report. docs/api.md describes the fields."""

    verdicts: dict[str, str]
    buckets: dict[str, list[int] | str]
    limits: dict[str, int]
    follows: dict[str, str]
    outputs: dict[str, list[int | str] | None]
    requirements: list[str]
    repairs: list[NodeGroup]
    leaks: list[NodeGroup]
    stages: list[StageSummary]
    axes: dict[str, list[str]] = field(default_factory=dict)
    adaptive: list[str] = field(default_factory=list)
    combinations: list[dict[str, int]] = field(default_factory=list)
    multiples: dict[str, int] = field(default_factory=dict)
    fallbacks: list[Fallback] = field(default_factory=list)
    merging: MergingSummary | None = None  # A model with branches has one in each.
    splitting: dict[str, Splitting] = field(default_factory=dict)
    branches: dict[str, "Explanation"] = field(default_factory=dict)
    in_floats: list[NodeGroup] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for JSON."""
        return asdict(self)

    def __str__(self) -> str:
        if self.branches:
            return "\n\n".join(
                f"Branch {printable(label)}\n\n{textwrap.indent(str(part), '  ')}"
                for label, part in self.branches.items()
            )
        shapes = [f"{name}: {_shape(shape)}" for name, shape in self.outputs.items()]
        stages = [f"{number}. {stage}" for number, stage in enumerate(self.stages, 1)]
        sections: dict[str, list[Any]] = {
            "Dims": list(self._dims()) or ["none: every input has a fixed shape"],
            "Buckets": _shortened([*map(spell_sizes, self.combinations)]),
            "Ordinary requests that fall back, whatever the verdicts": self.fallbacks,
            "Above the largest bucket": [f"{name}: {way}" for name, way in self.splitting.items()],
            "Outputs": _shortened(shapes),
            "Requirements": _shortened(self.requirements),
            "Repairs": self.repairs,
            "Quantised nodes whose repair computes on floats on an NPU": self.in_floats,
            "Leaks that have no repair": _shortened(self.leaks),
            "Stages": stages if len(stages) > 1 else [],
            "With merge=True": self.merging.lines() if self.merging and self.buckets else [],
        }
        return "\n\n".join(
            printable("\n  ".join([title, *map(str, lines)]))
            for title, lines in sections.items()
            if lines
        )

    def _dims(self) -> Iterator[str]:
        labels = {
            name: printable(_with_axes(name, self.axes.get(name, []))) for name in self.buckets
        }
        width = max(map(len, labels.values()), default=0)
        for name, buckets in self.buckets.items():
            notes = [f"follows {buckets}" if name in self.follows else f"buckets {_few(buckets)}"]
            if name in self.adaptive and not isinstance(buckets, str):
                notes = ["buckets adaptive"]
            if name in self.multiples:
                notes.append(f"the model wants multiples of {self.multiples[name]}")
            if name in self.limits:
                notes.append(f"the model's limit is {self.limits[name]}")
            verdict = self.verdicts.get(name, "from data")
            yield f"{labels[name]:{width}}  {verdict:9}  {'; '.join(notes)}"


def axes_of(signature: Signature) -> dict[str, list[str]]:
    """Where each dim is, as `input:axis`."""
    axes: dict[str, list[str]] = {}
    for each, axis, name in signature.axes():
        axes.setdefault(name, []).append(f"{each.name}:{axis}")
    return axes


def grouped(entries: Iterable[tuple[Origin, str, frozenset[str]]]) -> list[NodeGroup]:
    groups: dict[tuple[str, str, tuple[str, ...]], list[str]] = {}
    for origin, what, dims in entries:
        groups.setdefault((origin.op, what, tuple(sorted(dims))), []).append(origin.name)
    return [NodeGroup(*key, tuple(nodes)) for key, nodes in groups.items()]


def _with_axes(name: str, axes: list[str]) -> str:
    shown = axes if len(axes) <= _MOST_AXES else [axes[0], "..."]
    return name if axes in ([], [name]) else f"{name} ({', '.join(shown)})"


def _few(buckets: list[int] | str) -> str:
    if isinstance(buckets, str):
        return buckets
    if len(buckets) <= _MOST_BUCKETS:
        return ", ".join(map(str, buckets))
    return "{}, {}, {} ... {}, {} ({} in all)".format(*buckets[:3], *buckets[-2:], len(buckets))


def _shape(shape: list[int | str] | None) -> str:
    return "known only at run time" if shape is None else f"[{', '.join(map(str, shape))}]"


def _shortened(lines: list[Any]) -> list[Any]:
    if len(lines) <= _MOST_LINES:
        return lines
    return [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} more"]
