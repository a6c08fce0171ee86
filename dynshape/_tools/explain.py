"""`dynshape.analyze`: what padding does to a model, for people and for programs."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dynshape._analysis import Host, Signature, Tensor
from dynshape._config.settings import Environment, from_argument
from dynshape._ir.program import Origin
from dynshape._model import load_model
from dynshape._plan import Plan, Policy, make_plan
from dynshape._serve.graph import graph_of
from dynshape._sizes import spell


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
        return f"{self.op}{along}: {self.what} ({self.nodes[0]}{more})"


@dataclass(frozen=True)
class StageSummary:
    static: bool
    nodes: int
    dims: tuple[str, ...]

    def __str__(self) -> str:
        if not self.static:
            return f"{self.nodes} nodes at real sizes on the CPU"
        return f"{self.nodes} nodes, static, with buckets of {', '.join(self.dims) or 'no dim'}"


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

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for JSON."""
        return asdict(self)

    def __str__(self) -> str:
        shapes = [f"{name}: {_shape(shape)}" for name, shape in self.outputs.items()]
        stages = [f"{number}. {stage}" for number, stage in enumerate(self.stages, 1)]
        sections: dict[str, list[Any]] = {
            "Dims": list(self._dims()) or ["none: every input has a fixed shape"],
            "Outputs": _shortened(shapes),
            "Requirements": _shortened(self.requirements),
            "Repairs": self.repairs,
            "Leaks that have no repair": _shortened(self.leaks),
            "Stages": stages if len(stages) > 1 else [],
        }
        return "\n\n".join(
            "\n  ".join([title, *map(str, lines)]) for title, lines in sections.items() if lines
        )

    def _dims(self) -> Iterator[str]:
        width = max(map(len, self.buckets), default=0)
        for name, buckets in self.buckets.items():
            text = buckets if isinstance(buckets, str) else ", ".join(map(str, buckets))
            text = f"follows {text}" if name in self.follows else f"buckets {text}"
            limit = f"; the model's limit is {self.limits[name]}" if name in self.limits else ""
            yield f"{name:{width}}  {self.verdicts.get(name, 'from data'):9}  {text}{limit}"


def analyze(
    model: str | os.PathLike[str] | bytes, dims: Mapping[Any, Any] | str | None = None
) -> Explanation:
    """Say how each dim of a model would be padded. Nothing is compiled or run."""
    policy = Policy((*from_argument(dims), *Environment.read().settings))
    loaded = load_model(model)
    try:
        return explain(make_plan(graph_of(loaded), Signature.of(loaded.proto.graph), policy))
    finally:
        loaded.close()


def explain(plan: Plan) -> Explanation:
    analysis = plan.analysis
    dims = analysis.signature.dims
    follows = {name: spell(analysis.sizes[name]) for name in dims if name not in analysis.free}
    compiled = {name for stage in analysis.statics for name in stage.dims}
    buckets: dict[str, list[int] | str] = {
        name: follows.get(name)
        or (list(plan.listed(name)) or "auto" if name in plan.ladders else "exact")
        for name in analysis.sizes
        if name in dims or name in compiled
    }
    needs = (r for r in analysis.requirements if (r.relation, r.right) != (">=", 1) or r.certain)
    return Explanation(
        verdicts=dict(analysis.verdicts),
        buckets=buckets,
        limits={name: limit for name, limit in plan.limits.items() if name in dims},
        follows=follows,
        outputs={
            name: [n if isinstance(n, int) else spell(n) for n in x.shape]
            if isinstance(x, Tensor)
            else None
            for name, x in analysis.outputs.items()
        },
        requirements=list({each.condition: str(each) for each in reversed([*needs])}.values())[
            ::-1
        ],
        repairs=_grouped(
            (origin, repair.action, repair.dims) for origin, repair in analysis.repairs
        ),
        leaks=_grouped((each.origin, each.reason, each.dims) for each in analysis.leaks),
        stages=[
            StageSummary(False, stage.node_count, ())
            if isinstance(stage, Host)
            else StageSummary(True, stage.node_count, tuple(plan.dims(stage)))
            for stage in analysis.stages
        ],
    )


def _grouped(entries: Iterable[tuple[Origin, str, frozenset[str]]]) -> list[NodeGroup]:
    groups: dict[tuple[str, str, tuple[str, ...]], list[str]] = {}
    for origin, what, dims in entries:
        groups.setdefault((origin.op, what, tuple(sorted(dims))), []).append(origin.name)
    return [NodeGroup(*key, tuple(nodes)) for key, nodes in groups.items()]


def _shape(shape: list[int | str] | None) -> str:
    return "known only at run time" if shape is None else f"[{', '.join(map(str, shape))}]"


def _shortened(lines: list[Any], most: int = 8) -> list[Any]:
    return (
        lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1} more"]
    )
