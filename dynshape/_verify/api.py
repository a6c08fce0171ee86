"""`dynshape.verify`."""

import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dynshape._arrays import read_npz
from dynshape._buckets import parse_size
from dynshape._errors import ConfigError, DynshapeWarning, ShapeError
from dynshape._graph import graph_of
from dynshape._model import Model, load_model
from dynshape._model.model import copy_of
from dynshape._padding import Signature, Tensor
from dynshape._padding.walk import origin_of
from dynshape._plan import Plan, Policy, make_plan
from dynshape._runtime import RUN_ERRORS, reference
from dynshape._samples import sample_feeds
from dynshape._session import InferenceSession
from dynshape._session.feeds import checked
from dynshape._verify.requests import cropped, trial_sizes
from dynshape._verify.result import Mismatch, Verification

Feeds = dict[str, Any]

_TOLERANCE = 1e-4
_HALF_TOLERANCE = 4e-3
_ACCELERATOR_TOLERANCE = 2e-2  # They compute in half precision.


def verify(
    model: str | os.PathLike[str] | bytes,
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    *,
    dims: Mapping[Any, Any] | str | None = None,
    padding: str = "exact",
    pad_values: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    samples: int = 16,
    tolerance: float | None = None,
    seed: int = 0,
) -> Verification:
    """Compare padded runs with plain onnxruntime's, at the edges of buckets and at random sizes.

    `inputs`, a request or an .npz file of one, is cut to smaller sizes; without it, inputs are made
    up. Integers must be equal. Floats may differ by `tolerance` times the largest value, or 1.
    """
    if tolerance is not None and not tolerance >= 0:
        raise ConfigError(f"tolerance is a number from 0 up; got {tolerance!r}.")
    opened = partial(
        InferenceSession,
        sess_options=sess_options,
        providers=providers,
        provider_options=provider_options,
    )
    padded = partial(opened, dims=dims, padding=padding, pad_values=pad_values)
    with padded(model) as session:
        loaded, plan = load_model(model), session._plan
        names = [value.name for value in loaded.proto.graph.output]
        oracle = partial(reference(loaded, loaded.proto), names)
        if tolerance is None and session.get_providers()[0] != "CPUExecutionProvider":
            tolerance = _ACCELERATOR_TOLERANCE
        count, rejected, largest, random = 0, 0, 0.0, False
        requests = _requests(plan, inputs, np.random.default_rng(seed), oracle)
        for sizes, feeds, expected in itertools.islice(
            requests, 4 * parse_size(samples, "samples")
        ):
            if count == samples:
                break
            if expected is None:
                rejected += 1
                continue
            results = session.run(None, feeds)
            count += 1
            for name, result, wanted in zip(names, results, expected, strict=True):
                error, difference = _compared(result, wanted, tolerance)
                if not difference:
                    largest = max(largest, error)
                elif random or _is_random(oracle, feeds, expected):
                    random = True
                else:
                    node, op = _first_difference(loaded, padded, feeds, tolerance)
                    mismatch = Mismatch(sizes, name, difference, node, op)
                    return Verification(count, rejected, error, False, mismatch)
    if not count:
        raise ShapeError("The model rejects every made-up request. Pass a real one as inputs.")
    return Verification(count, rejected, largest, random, None)


def _requests(
    plan: Plan, inputs: Any, rng: np.random.Generator, oracle: Callable[[Feeds, None], list[Any]]
) -> Iterator[tuple[dict[str, int], Feeds, list[Any] | None]]:
    """Each request with its unpadded results, or with None if the model rejects it."""
    signature, given, ceiling = plan.analysis.signature, None, None
    if inputs is not None:
        given, shapes = checked(
            signature, inputs if isinstance(inputs, Mapping) else read_npz(inputs)
        )
        ceiling = signature.sizes(shapes)
        if ceiling is None or plan.analysis.broken(ceiling):
            yield ceiling or {}, given, oracle(given, None)  # It is not clear how to cut this one.
            return
    for sizes in trial_sizes(plan, rng, ceiling):
        feeds, expected = {}, None
        for ids in (50, 2):  # How large an index may be is not known.
            feeds = (
                cropped(plan, given, sizes) if given else sample_feeds(signature, sizes, rng, ids)
            )
            try:
                expected = oracle(feeds, None)
                break
            except RUN_ERRORS:
                continue
        yield sizes, feeds, expected


def _compared(result: Any, wanted: Any, tolerance: float | None) -> tuple[float, str | None]:
    """The largest error, and how the two differ if that is more than rounding."""
    if isinstance(wanted, dict):
        result, wanted = (
            np.array([result.get(key, math.nan) for key in wanted]),
            np.array([*wanted.values()]),
        )
    if isinstance(wanted, list):
        if len(result) != len(wanted):
            return math.inf, f"has {len(result)} elements instead of {len(wanted)}"
        parts = [_compared(*pair, tolerance) for pair in zip(result, wanted, strict=True)]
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


def _is_random(
    oracle: Callable[[Feeds, None], list[Any]], feeds: Feeds, first: Sequence[Any]
) -> bool:
    return any(_compared(oracle(feeds, None), list(first), None)[1] for _ in range(3))


def _first_difference(
    model: Model, padded: Callable[[bytes], InferenceSession], feeds: Feeds, tolerance: float | None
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
    expected = reference(model, proto)([*makers], feeds, None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DynshapeWarning)
        with padded(model.serialize(proto)) as session:
            results = session.run([*makers], feeds)
    for origin, result, wanted in zip(makers.values(), results, expected, strict=True):
        if _compared(result, wanted, tolerance)[1]:
            return origin.name, origin.op
    return None, None
