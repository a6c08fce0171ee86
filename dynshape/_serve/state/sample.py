"""Made-up tokens for a trial. A real prompt may be all alike, which hides a look ahead."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._compile.ir.facts import is_float
from dynshape._config.state import CACHE_SWITCH
from dynshape._serve.routes import Feeds
from dynshape._serve.state.pieces import Cutter
from dynshape._sizes import all_dims

# For each mask of a request, the value that shows a position, then those that may hide one.
Masking = Mapping[str, NDArray[Any]]


def masking_of(cutter: Cutter, request: Feeds) -> Masking:
    """A model may take pieces under one kind of mask, and not under another."""
    count, masking = cutter.count(request), {}
    for name, axes in cutter.axes.items():
        x = request[name]
        if not (x.size and _is_mask(name, x, axes)):
            continue
        new = np.moveaxis(x, _in_order(axes), range(-len(axes), 0))[..., -count:]
        if len(axes) == 1:
            values = [x.max(), new.min()]
        else:
            later = new[..., ~np.tri(count, dtype=bool)]
            values = [new.diagonal(0, -2, -1).max(), later.min(), later.max()]
        masking[name] = np.array(values, x.dtype)
    return masking


def made_up(cutter: Cutter, request: Feeds, count: int, seed: int = 0) -> dict[str, Any]:
    """A request like this one, with `count` tokens, and at most one position before them."""
    state, rng, masking = cutter.state, np.random.default_rng(seed), masking_of(cutter, request)
    feeds = {n: np.asarray(x) if n in state.tensors else x for n, x in request.items()}
    past = max((feeds[name].shape[axis] for name, axis in state.growing.items()), default=0)
    # A cache that is switched off, or a buffer that is longer than the mask, is left whole.
    ending = (feeds[n].shape[i] for n, axes in cutter.axes.items() for i in axes if not axes[i])
    is_history = all(size == past + cutter.count(feeds) for size in ending)
    surplus = max(past - 1, 0) if is_history and np.all(feeds.get(CACHE_SWITCH, True)) else 0
    feeds |= cutter.cut(feeds, 0, count, cutter.count(feeds))
    for each, axis, name in state.signature.axes():
        if not state.cache_dims.isdisjoint(all_dims([state.size(name)])):
            feeds[each.name] = feeds[each.name][(*[slice(None)] * axis, slice(surplus, None))]
    tokens = {
        n: min(axes) for n, axes in cutter.axes.items() if len(axes) == 1 and n not in masking
    }
    positions = {name for name, axis in tokens.items() if _counts_up(feeds[name], axis)}
    if len(positions) == len(tokens):  # Then the tokens themselves count up.
        positions = {name for name in positions if "pos" in name.lower()}
    for name, value in feeds.items():
        axes = cutter.axes.get(name, {})
        if name in masking:
            feeds[name] = _mask_like(value, _in_order(axes), count, masking[name])
        elif name in tokens and name not in positions and value.size:
            feeds[name] = _tokens_like(value, rng)
        elif name in state.tensors and is_float(value.dtype):
            feeds[name] = np.nan_to_num(value, posinf=0, neginf=0)
        elif isinstance(value, np.ndarray) and is_float(value.dtype):  # An infinity may be a mask.
            feeds[name] = np.where(np.isnan(value), np.zeros_like(value), value)
    return feeds


def _is_mask(name: str, x: NDArray[Any], axes: Mapping[int, bool]) -> bool:
    """An input with a value for each pair of positions says who sees whom."""
    is_flags = "mask" in name.lower() or x.dtype == bool
    return x.dtype.kind != "O" and (len(axes) == 2 or (len(axes) == 1 and is_flags))


def _in_order(axes: Mapping[int, bool]) -> list[int]:
    """That of the queries, which are only the new tokens, before that of the keys."""
    return sorted(axes, key=lambda axis: not axes[axis])


def _mask_like(own: NDArray[Any], axes: list[int], count: int, values: NDArray[Any]) -> Any:
    """Each query sees itself or an earlier key, since one that sees none may give anything."""
    mask = np.full_like(own, values[0])
    new = np.moveaxis(mask, axes, range(-len(axes), 0))[..., -count:]
    if len(axes) == 1:
        new[..., -1] = values[1]
    else:
        queries, keys = np.triu_indices(count, 1)
        new[..., queries, keys] = values[1 + (queries + keys) % 2]
    return mask


def _counts_up(x: NDArray[Any], axis: int) -> bool:
    return x.dtype.kind in "iu" and bool((np.diff(x, axis=axis) == 1).all())


def _tokens_like(own: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    if is_float(own.dtype):
        if 0 <= own.min() < own.max() < np.inf:  # The model may take a root or a logarithm.
            return rng.uniform(own.min(), own.max(), own.shape).astype(own.dtype)
        return rng.normal(size=own.shape).astype(own.dtype)
    if own.dtype.kind not in "iu":
        return own
    return rng.integers(0, max(own.max(), 1), own.shape, endpoint=True).astype(own.dtype)
