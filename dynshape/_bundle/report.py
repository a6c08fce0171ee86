"""What a bundle holds, as data and as text, for `dynshape explain` and `dynshape build`."""

import os
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from dynshape._bundle.folder import FORMAT, Folder
from dynshape._errors import printable
from dynshape._plan import Case, Port
from dynshape._sizes import spell

_MOST_LINES = 12


@dataclass(frozen=True)
class Bundle:
    """What `build` wrote. Print it for a report. docs/bundles.md describes the fields."""

    path: str
    format: int
    bytes: int
    versions: dict[str, str]
    providers: dict[str, dict[str, str]]
    settings: dict[str, Any]
    buckets: dict[str, list[int]]
    graphs: list[dict[str, Any]]
    outputs: dict[str, list[int | str] | None]
    repairs: dict[str, int]
    other_languages: bool

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, ready for JSON."""
        return asdict(self)

    def __str__(self) -> str:
        def pairs(values: dict[str, Any]) -> str:
            return ", ".join(f"{key}={value}" for key, value in values.items())

        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        sections = {
            f"A bundle of format {self.format}, {self.bytes / 1e6:.1f} MB": [self.path],
            "Built for": [
                *(f"{n} {pairs(own)}".strip() for n, own in self.providers.items()),
                versions,
            ],
            "Settings": [pairs(self.settings)],
            "Buckets": [f"{n}: {', '.join(map(str, sizes))}" for n, sizes in self.buckets.items()],
            "Graphs": [*map(_graph_line, self.graphs)],
            "Outputs": [
                f"{name}: " + ("no tensor" if shape is None else f"[{', '.join(map(str, shape))}]")
                for name, shape in self.outputs.items()
            ],
            "Repairs": [f"{repair} ({count})" for repair, count in self.repairs.items()],
            "Other languages": [
                "each bucket has a graph that pads and one that slices"
                if self.other_languages
                else "it needs dynshape, since it does more than pad"
            ],
        }
        for title, lines in sections.items():
            if len(lines) > _MOST_LINES and title != "Graphs":
                lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
        return printable(
            "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)
        )


def describe(path: str | os.PathLike[str], *, verify: bool = False) -> Bundle:
    """Describe a bundle, with no provider. `verify` reads every byte, and raises on damage."""
    folder = Folder(path)
    manifest, plan = folder.manifest, folder.plan()
    for name in folder.files if verify else ():
        folder.graph(name) if name.endswith(".onnx") else folder.file(name)
    try:
        providers = manifest.built_for["providers"]
        options = {each["name"]: dict(each["settings"]) for each in providers}
        versions = {
            "dynshape": manifest.dynshape,
            "onnxruntime": manifest.built_for["onnxruntime"][0],
        }
        versions |= {each["name"]: each["version"] for each in providers if each["version"]}
        first = next(filter(_is_ordinary, plan.cases))
    except (LookupError, TypeError, ValueError, StopIteration) as error:
        raise folder.damaged("it does not say what it was built for") from error
    buckets: dict[str, set[int]] = {}
    for graph in manifest.graphs:
        for name, size in graph.sizes.items():
            buckets.setdefault(name, set()).add(size)
    ordinary = [case for case in plan.cases if _is_ordinary(case)]
    return Bundle(
        path=str(folder.path),
        format=FORMAT,
        bytes=sum(about["bytes"] for about in folder.files.values()),
        versions=versions,
        providers=options,
        settings={
            "padding": manifest.padding,
            "overflow": manifest.overflow,
            "merge": manifest.merge,
            "state": plan.state is not None,
            "fallback": first.key in manifest.cpu_graphs,
            "branches": len(ordinary),
            "stages": max(len(case.stages) for case in ordinary),
        },
        buckets={name: sorted(sizes) for name, sizes in buckets.items()},
        graphs=[
            {
                "bucket": each.saved.label,
                "sizes": dict(each.sizes),
                "form": each.saved.form,
                "file": each.saved.graph,
                "error": each.saved.verdict.error if each.saved.verdict else None,
                "nodes": {name: len(nodes) for name, nodes in each.saved.placement.items()},
            }
            for each in manifest.graphs
        ],
        outputs={name: _shape(port) for name, port in first.outputs.items()},
        repairs=dict(Counter(f"{x.op}: {how.action}" for c in ordinary for x, how in c.repairs)),
        other_languages=bool(manifest.buckets),
    )


def _is_ordinary(case: Case) -> bool:
    return case.change.witness is None and not case.change.shares_statistics


def _shape(port: Port) -> list[int | str] | None:
    return (
        None if port.shape is None else [n if isinstance(n, int) else spell(n) for n in port.shape]
    )


def _graph_line(graph: dict[str, Any]) -> str:
    nodes = (f"{n} nodes on {name}" for name, n in graph["nodes"].items())
    checked = [] if graph["error"] is None else [f"error {graph['error']:.2g}"]
    return "  ".join([graph["bucket"], graph["form"], graph["file"], *nodes, *checked])
