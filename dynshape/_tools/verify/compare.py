"""Comparing results, and finding where they first differ."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from dynshape._analysis import Signature, Tensor
from dynshape._analysis.walk import origin_of
from dynshape._errors import DynshapeWarning
from dynshape._model import Model
from dynshape._model.model import copy_of
from dynshape._plan import Policy, make_plan
from dynshape._runtime import reference
from dynshape._serve.graph import graph_of
from dynshape._session import InferenceSession

_TOLERANCE = 1e-4
_HALF_TOLERANCE = 4e-3


def compared(result: Any, wanted: Any, tolerance: float | None) -> tuple[float, str | None]:
    """The largest error, and how the two differ if that is more than rounding."""
    if isinstance(wanted, dict):
        result, wanted = (
            np.array([result.get(key, math.nan) for key in wanted]),
            np.array([*wanted.values()]),
        )
    if isinstance(wanted, list):
        if len(result) != len(wanted):
            return math.inf, f"has {len(result)} elements instead of {len(wanted)}"
        parts = [compared(*pair, tolerance) for pair in zip(result, wanted, strict=True)]
        return max(parts, key=lambda part: (bool(part[1]), part[0]), default=(0.0, None))
    result, wanted = np.asarray(result), np.asarray(wanted)
    if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
        return (
            math.inf,
            f"is {result.dtype}{[*result.shape]} instead of {wanted.dtype}{[*wanted.shape]}",
        )
    if wanted.dtype.kind != "f":
        wrong = int(np.sum(result != wanted))
        return (math.inf, f"differs in {wrong} of {wanted.size} elements") if wrong else (0.0, None)
    if tolerance is None:
        tolerance = _HALF_TOLERANCE if wanted.dtype == np.float16 else _TOLERANCE
    unequal = ~((result == wanted) | (np.isnan(result) & np.isnan(wanted)))
    errors = np.abs(result[unequal].astype(float) - wanted[unequal])
    error = float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max(initial=0))
    # Masks hold huge values, which must not excuse errors in the others.
    scale = np.abs(wanted[np.abs(wanted) < 1e4]).max(initial=1)
    allowed = tolerance * np.maximum(
        scale, np.abs(np.nan_to_num(wanted[unequal], posinf=0, neginf=0))
    )
    return error, None if np.all(errors <= allowed) else f"differs by {error:.3g}"


def first_difference(
    model: Model,
    padded: Callable[[bytes], InferenceSession],
    feeds: dict[str, Any],
    tolerance: float | None,
) -> tuple[str | None, str | None]:
    """Run both again with every tensor as an output."""
    graph, proto = graph_of(model), copy_of(model.proto)
    analysis = make_plan(graph, Signature.of(graph.proto), Policy()).analysis
    facts = {name: x for stage in analysis.statics for name, x in stage.program.facts.items()}
    makers = {
        name: origin_of(node)
        for node in graph.nodes
        for name in node.output
        # Plain padding has no real part of a shape, or of a merged axis, to compare.
        if isinstance(x := facts.get(name), Tensor) and x.value is None
        if not any(axis.factors for axis in x.axes)
    }
    makers |= {
        n: origin_of(node) for node in graph.nodes for n in node.output if n in graph.outputs
    }
    for name in makers.keys() - set(graph.outputs):
        proto.graph.output.add(name=name)
    if not model.fits_one_file(proto):
        return None, None
    unpadded = reference(model, proto)
    expected, again = (unpadded([*makers], feeds, None) for _ in range(2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DynshapeWarning)
        with padded(model.serialize(proto)) as session:
            results = session.run([*makers], feeds)
    for origin, result, wanted, twin in zip(makers.values(), results, expected, again, strict=True):
        if compared(result, wanted, tolerance)[1] and not compared(twin, wanted, None)[1]:
            return origin.name, origin.op
    return None, None
