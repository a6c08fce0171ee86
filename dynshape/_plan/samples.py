"""Made-up requests, for measuring and verifying."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from dynshape._compile.passes import Analysis, Signature
from dynshape._config.buckets import rungs
from dynshape._errors import ConfigError, ShapeError
from dynshape._sizes import Point


def completed(analysis: Analysis, given: Mapping[str, int]) -> dict[str, int]:
    """A size for every dim. Those that are not given are as small as the model allows."""
    dims, fault = analysis.signature.dims, None
    for rung in itertools.islice(rungs(), 40):
        point = Point({name: given.get(name, rung) for name in dims})
        sizes = {name: point(analysis.sizes[name]) for name in dims}
        if not (fault := analysis.broken(sizes)):
            return sizes
    raise ShapeError(f"No request has the sizes {dict(given)}: {fault}.")


def sample_feeds(
    signature: Signature, sizes: Mapping[str, int], rng: np.random.Generator, ids: int = 2
) -> dict[str, Any]:
    """Normal floats, masks that hide a few positions, and other integers below `ids`."""
    feeds = {}
    for name, each in signature.inputs.items():
        if each.shape is None or each.dtype is None:
            raise ConfigError(f"The input {name} has no declared shape, so none can be made up.")
        shape = [sizes[dim] if isinstance(dim, str) else dim for dim in each.shape]
        if "mask" in name.lower():
            array = np.asarray(rng.random(shape) < 0.9)
            array[(..., slice(1))[: 1 + bool(shape)]] = True
        elif each.dtype.kind == "f":
            array = np.asarray(rng.normal(size=shape))
        else:
            array = np.asarray(rng.integers(0, 2 if "type" in name.lower() else ids, shape))
        feeds[name] = (array.astype(str) if each.dtype.kind == "O" else array).astype(each.dtype)
    return feeds
