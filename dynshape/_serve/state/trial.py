"""The check that a model gives in pieces what it gives whole."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from dynshape._analysis import Graph
from dynshape._ir.facts import is_float
from dynshape._ir.registry import Trait, operator
from dynshape._model.traverse import all_nodes
from dynshape._runtime import Run, quietly
from dynshape._serve.routes import Feeds
from dynshape._serve.state.pieces import Cutter, Joints

# How far pieces may be from the whole, by the bytes of a weight. A quantiser turns a last bit into
# a whole step, and thirty layers of them were seen to turn that into 9%.
_TOLERANCES = {4: 1e-3, 2: 5e-2, 1: 0.25}
_FINEST = _TOLERANCES[4]

_BANNED = 9e3  # A model bans a token with -1e4 or less. That is no measure of its other values.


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


def needs_a_twin(graph: Graph, tolerance: float) -> bool:
    """Whether a slight look ahead could pass for rounding, and yet can be told from it."""
    names = {(node.domain, node.op_type) for node in all_nodes(graph.nodes)}
    known = [operator(domain, op, graph.opsets.get(domain, 1)) for domain, op in names]
    is_steady = all(each.rule and Trait.ROUNDS_TOGETHER not in each.traits for each in known)
    return tolerance > _FINEST and is_steady


def with_another_end(cutter: Cutter, feeds: Feeds, other: Feeds) -> dict[str, Any]:
    """The twin of a request: its first half, and then the tokens of `other`."""
    twin, later = dict(feeds), cutter.count(feeds) // 2
    for name, axes in cutter.axes.items():
        end = (*[slice(None)] * min(axes), slice(-later, None))
        twin[name] = feeds[name].copy()
        twin[name][end] = other[name][end]
    return twin


def tried(
    cutter: Cutter, whole: Feeds, twin: Feeds, piece: Run, feeds: Feeds, most: int, tolerance: float
) -> Verdict:
    """Hold pieces of up to `most` tokens against the results of the `whole` request.

    Floats may differ by `tolerance` times the largest of their tensor. The results of its `twin`
    come from the same kernels, so what the first piece gives of them gets no such allowance.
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
        elif (first := np.asarray(pieces[0])).shape != wanted.shape:
            corner = tuple(map(slice, first.shape))
            is_its_start = _agree(first, wanted[corner], tolerance)
            if is_its_start and not _agree(twin[name][corner], wanted[corner], _FINEST):
                differing.add(name)
    return Verdict(joints, frozenset(differing))


def _agree(result: NDArray[Any], wanted: NDArray[Any], tolerance: float) -> bool:
    if result.shape != wanted.shape or not is_float(wanted.dtype):
        return np.array_equal(result, wanted)
    result, wanted = result.astype(np.float32), wanted.astype(np.float32)
    sizes = np.abs(wanted)
    allowed = tolerance * np.maximum(sizes, sizes[sizes < _BANNED].max(initial=0))
    return bool(np.isclose(result, wanted, rtol=0, atol=np.nan_to_num(allowed, posinf=0)).all())
