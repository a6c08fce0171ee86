"""What one request costs at given sizes: its elements, or its measured time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dynshape._tools.tune.partition import Floats, Ints


class Cost(Protocol):
    """A cost that never falls as a size grows, in a form that lets one dim vary alone.

    For any `dim`, the cost is the dot product of a row of `weights` and a row of `basis`.
    """

    def weights(self, sizes: Ints, dim: int) -> Floats:
        """What all the other dims contribute: one row for each row of `sizes`."""

    def basis(self, sizes: Ints, dim: int) -> Floats:
        """What `dim` contributes: one row for each of these sizes of it."""


class PaddedSize:
    """The product of the sizes."""

    def weights(self, sizes: Ints, dim: int) -> Floats:
        others = np.delete(sizes, dim, axis=1)
        return np.asarray(others.prod(axis=1, dtype=np.float64, keepdims=True))

    def basis(self, sizes: Ints, dim: int) -> Floats:
        return sizes.astype(np.float64)[:, None]


@dataclass(frozen=True)
class Latency:
    """Seconds, interpolated linearly between those measured at each combination of `knots`."""

    knots: Sequence[Ints]
    seconds: Floats

    @classmethod
    def from_timings(cls, knots: Sequence[Ints], seconds: Floats) -> "Latency":
        """Smooth raw timings, in which infinity stands for sizes that the model rejects."""
        # Noise only ever adds time, so a run that a larger one beat takes the larger one's time.
        seconds = np.flip(seconds)
        for dim in range(seconds.ndim):
            seconds = np.minimum.accumulate(seconds, axis=dim)
        seconds = np.minimum(np.flip(seconds), seconds[np.isfinite(seconds)].max())
        # Between equal times, prefer less padding.
        elements = np.prod(np.meshgrid(*knots, indexing="ij"), axis=0, dtype=np.float64)
        return cls(knots, seconds + 1e-3 * seconds.min() * elements / elements.max())

    def weights(self, sizes: Ints, dim: int) -> Floats:
        operands: list[Any] = [self.seconds, list(range(self.seconds.ndim))]
        row = self.seconds.ndim
        for other in range(self.seconds.ndim):
            if other != dim:
                operands += [self.basis(sizes[:, other], other), [row, other]]
        return np.asarray(np.einsum(*operands, np.ones(len(sizes)), [row], [row, dim]))

    def basis(self, sizes: Ints, dim: int) -> Floats:
        knots = self.knots[dim]
        return np.column_stack([np.interp(sizes, knots, peak) for peak in np.eye(len(knots))])
