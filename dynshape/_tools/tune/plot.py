"""Draws the traffic's histogram with the buckets on it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dynshape._errors import ConfigError
from dynshape._tools.tune.partition import Floats, Ints
from dynshape._tools.tune.tuning import Tuning, as_json

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS = 128
_LABELS_ACROSS = 60


class Plot:
    """An image file to be. It is checked now, so that a long measurement is not wasted."""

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
