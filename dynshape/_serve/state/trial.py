"""The check that a model gives in pieces what it gives whole."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from dynshape._compile.ir.facts import is_float
from dynshape._compile.ir.registry import Trait, operator
from dynshape._compile.passes import Graph
from dynshape._errors import ProviderError
from dynshape._model.traverse import all_nodes
from dynshape._runtime import RUN_ERRORS, Run, quietly
from dynshape._serve.routes import Feeds
from dynshape._serve.state.pieces import Cutter, Joints
from dynshape._sizes import all_dims

Twins = tuple[
    Feeds, Feeds
]  # Two requests that differ only in their later tokens, or their results.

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


def needs_a_twin(tolerance: float) -> bool:
    """Whether a slight look ahead could pass for rounding."""
    return tolerance > _FINEST


def is_steady(graph: Graph) -> bool:
    """Whether it is known to round each position alike in two runs, whatever the others hold."""
    names = {(node.domain, node.op_type) for node in all_nodes(graph.nodes)}
    known = [operator(domain, op, graph.opsets.get(domain, 1)) for domain, op in names]
    return all(each.rule and Trait.ROUNDS_TOGETHER not in each.traits for each in known)


def with_another_end(cutter: Cutter, feeds: Feeds, other: Feeds) -> dict[str, Any]:
    """The twin of a request: its first half, and then the tokens of `other`."""
    twin, later = dict(feeds), cutter.count(feeds) // 2
    for name, axes in cutter.axes.items():
        end = (*[slice(None)] * min(axes), slice(-later, None))
        twin[name] = feeds[name].copy()
        twin[name][end] = other[name][end]
    return twin


def side_by_side(cutter: Cutter, run: Run, whole: Feeds, twins: Twins) -> Twins:
    """Their results as rows of one batch, where a dynamic quantiser gives both the same scale.

    A model that takes no such batch shows nothing this way, and `whole` stands for both.
    """
    state, rows = cutter.state, cutter.state.row_axes() or {}
    batch = all_dims(state.size(state.tensors[n].shape[axis]) for n, (axis, _) in rows.items())
    axes = {x.name: i for x, i, n in state.signature.axes() if batch & all_dims([state.size(n)])}
    first, second = dict(whole), dict(whole)
    if not axes.keys() >= cutter.axes.keys():
        return first, second
    feeds = {**twins[0], **{n: np.concatenate([x[n] for x in twins], i) for n, i in axes.items()}}
    with suppress(*RUN_ERRORS, ProviderError):
        for name, both in zip(whole, run([*whole], feeds, quietly()), strict=True):
            shape = getattr(whole[name], "shape", ())
            for axis, size in enumerate(shape):
                if both.shape == (*shape[:axis], 2 * size, *shape[axis + 1 :]):
                    first[name], second[name] = np.split(both, 2, axis)
    return first, second


def tried(
    cutter: Cutter,
    whole: Feeds,
    twins: Twins,
    piece: Run,
    feeds: Feeds,
    most: int,
    tolerance: float,
) -> Verdict:
    """Hold pieces of up to `most` tokens against the results of the `whole` request.

    Floats may differ by `tolerance` times the largest of their tensor. The results of the `twins`
    are rounded alike, so what the first piece gives of them gets no such allowance.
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
            one, other = (each[name][corner] for each in twins)
            if is_its_start and not _agree(one, other, _FINEST):
                differing.add(name)
    return Verdict(joints, frozenset(differing))


def _agree(result: NDArray[Any], wanted: NDArray[Any], tolerance: float) -> bool:
    if result.shape != wanted.shape or not is_float(wanted.dtype):
        return np.array_equal(result, wanted)
    result, wanted = result.astype(np.float32), wanted.astype(np.float32)
    sizes = np.abs(wanted)
    allowed = tolerance * np.maximum(sizes, sizes[sizes < _BANNED].max(initial=0))
    return bool(np.isclose(result, wanted, rtol=0, atol=np.nan_to_num(allowed, posinf=0)).all())
