"""The result of tuning, as text, as JSON and as a plot of the traffic with the buckets on it."""

import math
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dynshape._errors import ConfigError, printable
from dynshape._tools.tune.problem import Choice, Floats, Ints, Latency, PaddedShapes, Problem
from dynshape._tools.tune.scope import UNNAMED, Dims

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS = 128
_LABELS_ACROSS = 60


@dataclass(frozen=True)
class Tuning:
    """The buckets that `tune` chose. Print it for a comparison with the usual choices.

    Attributes:
        dims: The buckets of each dim, ready for `InferenceSession(model, dims=tuning.dims)`.
        waste: The traffic's cost in these buckets over its cost unpadded; 1.0 is no waste.
        buckets: With `joint`, the combinations, for `buckets=`. `dims` then has only the others.
    """

    dims: Dims
    waste: float
    _problem: Problem = field(repr=False, compare=False)
    _layout: PaddedShapes = field(repr=False, compare=False)  # The best grid.
    buckets: list[dict[str, int]] | None = None

    def __str__(self) -> str:
        facts = as_json(self)
        rows = {"tuned": facts, **facts["baselines"]}
        timed = facts["cost"] == "latency"
        lines = [
            facts["options"],
            "",
            f"{facts['requests']:,} requests. Waste is padded over real "
            f"{'time' if timed else 'size'}; 1.00 is none.",
            "",
            f"{'':14}{'buckets':>8}{'waste':>9}{'mean ms' if timed else '':>10}".rstrip(),
        ]
        for label, row in rows.items():
            time = f"{1000 * row['seconds']:10.3f}" if timed else ""
            lines.append(f"{label.replace('_', ' '):14}{row['buckets']:8}{row['waste']:9.2f}{time}")
        lines += ["", "A request above the last bucket overflows. --dim NAME=auto:MAX sets it."]
        if UNNAMED in self._problem.names:
            lines.append(f"Replace {UNNAMED!r} with the name of the model's dim.")
        return printable("\n".join(lines))


def combinations(dims: Dims) -> int:
    """How many static graphs these buckets make."""
    return math.prod(len(buckets) for buckets in dims.values() if isinstance(buckets, list))


def as_json(tuning: Tuning) -> dict[str, Any]:
    """Everything that the text says, as plain data."""
    problem = tuning._problem
    timed = isinstance(problem.cost, Latency)
    requests = problem.counts.sum()

    def score(choice: Choice, count: int) -> dict[str, float]:
        time = {"seconds": float(problem.total(choice) / requests)} if timed else {}
        return {"buckets": count * combinations(kept), "waste": problem.waste(choice), **time}

    def grid(free: Callable[[int], Ints]) -> dict[str, float]:
        layout = [free(d) if d in problem.free else x for d, x in enumerate(problem.candidates)]
        return score(tuple(layout), math.prod(len(layout[dim]) for dim in problem.free))

    tuned = [problem.names[dim] for dim in problem.free]
    kept = {name: buckets for name, buckets in tuning.dims.items() if name not in tuned}
    best_grid, listed = grid(tuning._layout.__getitem__), tuning.buckets or []
    joint = np.array([[*each.values()] for each in listed])
    options = [_option(name, buckets) for name, buckets in tuning.dims.items()]
    options += (_flag("bucket", ",".join(f"{n}={s}" for n, s in x.items())) for x in listed)
    return {
        "dims": tuning.dims,
        **({"combinations": listed} if listed else {}),
        "options": " ".join(options),
        "requests": int(requests),
        "cost": "latency" if timed else "size",
        **(score(joint, len(listed)) if listed else best_grid),
        "baselines": {
            **({"best_grid": best_grid} if listed else {}),
            "powers_of_two": grid(lambda dim: _powers_of_two(problem, dim)),
            "maximum": grid(lambda dim: problem.candidates[dim][-1:]),
        },
    }


def _option(name: str, buckets: list[int] | str) -> str:
    sizes = buckets if isinstance(buckets, str) else ",".join(map(str, buckets))
    return _flag("dim", f"{name}={sizes}")


def _flag(flag: str, text: str) -> str:
    return f"--{flag}{'=' if text[0] == '-' else ' '}{shlex.quote(text)}"


def _powers_of_two(problem: Problem, dim: int) -> Ints:
    """Those that the traffic would use, ending at the same maximum as the tuned buckets."""
    candidates = problem.candidates[dim]
    powers = 2 ** np.arange(63, dtype=np.int64)
    return np.unique(powers[powers.searchsorted(candidates)].clip(1, candidates[-1]))


class Plot:
    """An image file to write. Its path is checked at once, before any long measurement."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise ConfigError("a plot needs matplotlib: pip install 'dynshape[plot]'") from None
        self._path = Path(path)
        self._figure = Figure(layout="constrained")
        if self._path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg"):
            raise ConfigError(f"cannot write the plot {path}: end it in .png, .svg, .pdf or .jpg")
        if not self._path.parent.is_dir():
            raise ConfigError(f"cannot write the plot {path}: its folder does not exist")

    def draw(self, tuning: Tuning) -> None:
        """Write the file, with a panel for each tuned dim."""
        problem, figure = tuning._problem, self._figure
        figure.set_size_inches(9, 0.5 + 3 * len(problem.free))
        figure.suptitle(f"{as_json(tuning)['buckets']} buckets, waste {tuning.waste:.2f}")
        for row, dim in enumerate(problem.free, 1):
            axes = figure.add_subplot(len(problem.free), 1, row)
            axes.set_xlabel(problem.names[dim], parse_math=False)
            listed = [each[problem.names[dim]] for each in tuning.buckets or ()]
            buckets = np.unique(listed) if listed else tuning._layout[dim]
            _histogram(axes, problem.sizes[:, dim], problem.counts, buckets)
        try:
            figure.savefig(self._path, dpi=150)
        except OSError as error:
            raise ConfigError(f"cannot write the plot {self._path}: {error.strerror}") from None


def _histogram(axes: "Axes", sizes: Ints, counts: Floats, buckets: Ints) -> None:
    last = int(buckets[-1])
    width = -(-last // _BINS)  # Whole sizes to a bin, or the bars would alias.
    heights, edges = np.histogram(sizes, np.arange(0, last + width, width) + 0.5, weights=counts)
    axes.stairs(heights, edges, fill=True, color="C0")
    axes.set_ylabel("requests")
    axes.locator_params(integer=True)
    for bucket in buckets:
        axes.axvline(bucket, color="C3", linewidth=1)

    labelled = [last]
    for bucket in buckets[::-1].tolist():
        if labelled[-1] - bucket >= last / _LABELS_ACROSS:
            labelled.append(bucket)
    top = axes.secondary_xaxis("top")
    top.set_ticks(labelled, [str(bucket) for bucket in labelled])
    top.tick_params(colors="C3", labelrotation=90, labelsize=8)
