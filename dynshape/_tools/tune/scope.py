"""Reconciles the traffic, the caller's settings and the model: what is there to tune?"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from dynshape._config.buckets import (
    LARGEST_SIZE,
    Adaptive,
    Auto,
    Buckets,
    Fixed,
    Follows,
    PerSize,
    ladder,
)
from dynshape._errors import ConfigError, warn
from dynshape._tools.traffic import Traffic
from dynshape._tools.traffic.cells import KnownDims
from dynshape._tools.tune.problem import Ints, Problem

Dims = dict[str, list[int] | str]
"""Buckets by dim, as `InferenceSession` takes them."""

UNNAMED = "size"


@dataclass(frozen=True)
class ModelDims:
    """What the analysis of a model says about its dims."""

    verdicts: Mapping[str, str] = field(default_factory=dict)
    limits: Mapping[str, int] = field(default_factory=dict)
    follows: Mapping[str, str] = field(default_factory=dict)


def known_dims(named: list[str], model: ModelDims | None) -> KnownDims:
    """The dims to look for in the traffic: the model's, or else those that the caller `named`."""
    if model is None:
        return KnownDims(list(dict.fromkeys(named)))
    names = list({**model.verdicts, **model.follows})
    if not names:
        raise ConfigError("the model has no dynamic dims, so there is nothing to tune")
    for name in named:
        if name not in names:
            raise ConfigError(f"the model has no dim {name!r}; use one of {', '.join(names)}")
    return KnownDims(names, complete=True)


class TuningScope:
    """What to do with each dim: tune it, keep the caller's buckets, or leave it alone."""

    def __init__(
        self,
        traffic: Traffic,
        specs: Mapping[str, Buckets],
        multiple_of: int | Mapping[str, int],
        model: ModelDims | None,
    ) -> None:
        self._specs = dict(specs)
        self._multiple_of = multiple_of
        self._model = model or ModelDims()
        self._counts = traffic.counts
        names = traffic.names or (self._dim_of_bare_list(),)
        self._columns = dict(zip(names, traffic.sizes.T, strict=True))
        # A single size fixes a dim. If that leaves nothing to tune, the size is taken as a maximum.
        if not any(self._is_free(name) and np.ptp(self._columns[name]) for name in names):
            self._specs |= {name: Auto(size) for name in names if (size := self._only_size(name))}
        self._free = [name for name in names if self._is_free(name)]
        self._check()

    def problem(self) -> Problem:
        """The traffic's dims, less those that follow from others, with their candidates."""
        names = [name for name in self._columns if not self._follows(name)]
        sizes = list(map(self._clipped, names))
        return Problem(
            tuple(names),
            np.column_stack(sizes),
            self._counts,
            tuple(map(self._candidates, names, sizes)),
            tuple(map(names.index, self._free)),
        )

    def corner(self, problem: Problem) -> Ints:
        """Sizes of the free dims that one bucket must hold: all the caller's maxima at once."""
        candidates = [(problem.names[dim], problem.candidates[dim]) for dim in problem.free]
        return np.array([self._maximum(name) or sizes[0] for name, sizes in candidates])

    def untuned(self) -> Dims:
        """The caller's settings for the dims that are not tuned."""
        dims: Dims = {}
        for name, spec in self._specs.items():
            if isinstance(spec, Fixed):
                dims[name] = list(spec.sizes)
            elif not isinstance(spec, Auto) or self._stays_adaptive(name):
                dims[name] = str(spec)
            elif name not in self._columns and self._is_free(name):
                dims[name] = list(ladder(self._required_maximum(name)))
        return dims

    def _stays_adaptive(self, name: str) -> bool:
        """Whether a dim is adaptive and absent from the traffic, so that it keeps adapting."""
        return isinstance(self._specs[name], Adaptive) and name not in self._columns

    def _follows(self, name: str) -> bool:
        return isinstance(self._specs.get(name), Follows) or name in self._model.follows

    def _only_size(self, name: str) -> int | None:
        spec = self._specs.get(name)
        return spec.sizes[0] if isinstance(spec, Fixed) and len(spec.sizes) == 1 else None

    def _is_free(self, name: str) -> bool:
        return not self._why_not_free(name)

    def _why_not_free(self, name: str) -> str:
        spec = self._specs.get(name)
        if self._follows(name):
            return f"{name} follows from other dims"
        if isinstance(spec, PerSize):
            return f"{name} is set to 'exact'"
        if self._model.verdicts.get(name) == "unpadded":
            return f"the model cannot be padded along {name} ('dynshape explain' says why)"
        if isinstance(spec, Fixed):
            return f"{name} is fixed (to set only its maximum, write 'auto:{max(spec.sizes)}')"
        return ""

    def _dim_of_bare_list(self) -> str:
        """The dim set to 'auto' if there is one, and otherwise the one that is not a batch."""
        aligned = self._multiple_of if isinstance(self._multiple_of, Mapping) else ()
        named = [name for name in self._specs if self._only_size(name) or self._is_free(name)]
        names = list(self._model.verdicts) or list(dict.fromkeys([*named, *aligned]))
        likely = [name for name in names if isinstance(self._specs.get(name), Auto)] or names
        if not_batches := [name for name in likely if "batch" not in name.casefold()]:
            likely = not_batches
        elif not (self._model.verdicts or any(map(self._is_free, likely))):
            return UNNAMED
        likely = list(filter(self._is_free, likely)) or likely
        if len(likely) > 1:
            raise ConfigError(
                f"the sizes are a bare list, which could be of {' or '.join(likely)}; "
                "give the list a header with the name of its dim"
            )
        return likely[0]

    def _check(self) -> None:
        if not self._free:
            reasons = "; ".join(map(self._why_not_free, self._columns))
            raise ConfigError(f"there is nothing to tune: {reasons}")
        for name in self._multiple_of if isinstance(self._multiple_of, Mapping) else ():
            if name not in self._free:
                raise ConfigError(
                    f"a multiple is set for {name!r}, but the dims to tune are "
                    f"{', '.join(self._free)}"
                )
        for name, spec in self._specs.items():
            limit = self._model.limits.get(name, math.inf)
            if isinstance(spec, Fixed) and max(spec.sizes) > limit:
                raise ConfigError(
                    f"dim {name!r} has the bucket {max(spec.sizes)}, but the model takes at "
                    f"most {limit}"
                )
        for name, sizes in self._columns.items():
            if sizes.max() > LARGEST_SIZE:
                raise ConfigError(
                    f"{name} reaches {sizes.max()}, and no bucket can be above {LARGEST_SIZE}; "
                    "if it is not a dim, remove its column or name the model"
                )

    def _maximum(self, name: str) -> int | None:
        """The last bucket, if the caller has decided it."""
        spec, limit = self._specs.get(name), self._model.limits.get(name)
        if isinstance(spec, Fixed):
            return max(spec.sizes)
        if isinstance(spec, Auto):
            return min(filter(None, (spec.maximum, limit)), default=None)
        return None

    def _required_maximum(self, name: str) -> int:
        if maximum := self._maximum(name):
            return maximum
        raise ConfigError(
            f"dim {name!r} is set to 'auto', but the traffic has no sizes for it, only for "
            f"{', '.join(self._columns)}; list its buckets, or leave it out"
        )

    def _ceiling(self, name: str) -> int:
        return self._maximum(name) or self._model.limits.get(name) or LARGEST_SIZE

    def _clipped(self, name: str) -> Ints:
        """The sizes of a dim, with 0 raised to 1 and any above the maximum lowered to it."""
        sizes, counts, ceiling = self._columns[name], self._counts, self._ceiling(name)
        if over := counts[sizes > ceiling].sum():
            warn(
                f"{name} is above its maximum of {ceiling} in {over:,.0f} of {counts.sum():,.0f} "
                f"requests (up to {sizes.max()}); they fit no bucket, and count as {ceiling}"
            )
        return np.asarray(sizes.clip(1, ceiling))

    def _candidates(self, name: str, sizes: Ints) -> Ints:
        spec = self._specs.get(name)
        if isinstance(spec, Fixed):
            return np.unique(spec.sizes)
        if name not in self._free:
            return np.unique(sizes)
        # A bucket between two of these could shrink to the lower and serve the same requests.
        step = self._multiple_of
        step = step.get(name, 1) if isinstance(step, Mapping) else step
        aligned = (-(-sizes // step) * step).clip(1, self._ceiling(name))
        return np.unique(np.append(aligned, self._maximum(name) or aligned.max()))
