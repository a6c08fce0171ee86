"""The one check that a model gives in pieces what it gives whole.

It is made on made-up tokens, since a real prompt may be padded or all alike, which hides a model
that looks ahead.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from dynshape._analysis import Graph
from dynshape._config.state import CACHE_SWITCH
from dynshape._ir.facts import is_float
from dynshape._runtime import Run, quietly
from dynshape._serve.routes import Feeds
from dynshape._serve.state.pieces import Cutter, Joints
from dynshape._sizes import all_dims

# How far pieces may be from the whole, by the bytes of a weight. A quantiser turns a last bit into
# a whole step, and thirty layers of them were seen to turn that into 9%.
_TOLERANCES = {4: 1e-3, 2: 5e-2, 1: 0.25}


@dataclass(frozen=True)
class Verdict:
    joints: Joints
    differing: frozenset[str]  # The outputs that pieces do not give.


def tolerance_for(graph: Graph, is_accelerated: bool) -> float:
    """Accelerators compute in half precision."""
    weights = (
        x for x in graph.proto.initializer if x.data_type != x.BOOL and math.prod(x.dims) > 1
    )
    widths = [helper.tensor_dtype_to_np_dtype(x.data_type).itemsize for x in weights]
    return _TOLERANCES[min([2 if is_accelerated else 4, *widths])]


def tried(
    cutter: Cutter, whole: Feeds, piece: Run, feeds: Feeds, most: int, tolerance: float
) -> Verdict:
    """Hold pieces of up to `most` tokens against the results of the `whole` request.

    Floats may differ by `tolerance` times the largest of their tensor.
    """
    count = cutter.count(feeds)
    most = min(most, (count + 1) // 2)
    lengths = [min(most, count - start) for start in range(0, count, most)]
    steps = list(cutter.steps(piece, list(whole), feeds, lengths, quietly()))
    joints, differing = {}, set()
    for name, wanted in whole.items():
        if not isinstance(wanted, np.ndarray):
            differing.add(name)
            continue
        pieces = [step[name] for step in steps]
        result = np.asarray(pieces[-1])
        sizes = zip(*(each.shape for each in (*pieces, wanted)), strict=False)
        unequal = [(axis, each) for axis, each in enumerate(sizes) if len(set(each)) > 1]
        is_state = name in cutter.state.outputs
        if not is_state and [each for _, each in unequal] == [(*lengths, count)]:
            joints[name] = unequal[0][0]
            result = np.concatenate(pieces, joints[name])
        if not _agree(result, wanted, tolerance):
            differing.add(name)
    return Verdict(joints, frozenset(differing))


def made_up(cutter: Cutter, request: Feeds, count: int) -> dict[str, Any]:
    """A request like this one, with `count` tokens, and at most one position before them."""
    state, rng = cutter.state, np.random.default_rng(0)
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
    for name, value in feeds.items():
        axes = cutter.axes.get(name, {})
        if len(axes) == 1:  # One with two is a mask of the caller's, which says who sees whom.
            feeds[name] = _tokens_like(name, value, min(axes), rng)
        elif name in state.tensors and is_float(value.dtype):
            feeds[name] = np.nan_to_num(value, posinf=0, neginf=0)
    return feeds


def _tokens_like(name: str, own: NDArray[Any], axis: int, rng: np.random.Generator) -> NDArray[Any]:
    if "mask" in name.lower() or own.dtype == bool:
        return np.full_like(own, own.max())
    if is_float(own.dtype):
        return rng.normal(size=own.shape).astype(own.dtype)
    if own.dtype.kind not in "iu" or (np.diff(own, axis=axis) == 1).all():
        return own  # Positions, most likely.
    return rng.integers(0, max(own.max(), 1), own.shape, endpoint=True).astype(own.dtype)


def _agree(result: NDArray[Any], wanted: NDArray[Any], tolerance: float) -> bool:
    if result.shape != wanted.shape or not is_float(wanted.dtype):
        return np.array_equal(result, wanted)
    result, wanted = result.astype(np.float32), wanted.astype(np.float32)
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.allclose(result, wanted, rtol=0, atol=tolerance * largest)
