"""`dynshape.verify`."""

import itertools
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dynshape._config.buckets import parse_size
from dynshape._errors import ConfigError, ShapeError
from dynshape._model import load_model
from dynshape._runtime import quietly, reference
from dynshape._session import InferenceSession
from dynshape._tools.verify.compare import compared, first_difference
from dynshape._tools.verify.requests import requests
from dynshape._tools.verify.result import Mismatch, Verification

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
    samples, rng = (
        parse_size(samples, "samples"),
        np.random.default_rng(parse_size(seed, "seed", 0)),
    )
    opened = partial(
        InferenceSession,
        sess_options=sess_options,
        providers=providers,
        provider_options=provider_options,
    )
    padded = partial(opened, dims=dims, padding=padding, pad_values=pad_values, max_loaded=4)
    session, loaded = padded(model), load_model(model)
    names, run = [each.name for each in session.get_outputs()], reference(loaded, loaded.proto)
    accelerated = session.get_providers()[0] != "CPUExecutionProvider"
    if tolerance is None and accelerated:
        tolerance = _ACCELERATOR_TOLERANCE

    def oracle(feeds: dict[str, Any]) -> list[Any]:
        return run(names, feeds, quietly())

    def provider_error(feeds: dict[str, Any], name: str, wanted: Any) -> float:
        """How far the provider is from the CPU with no padding at all."""
        exact = dict.fromkeys(session._plan.analysis.signature.dims, "exact")
        with opened(model, dims=exact) as unpadded:
            return compared(unpadded.run([name], feeds)[0], wanted, tolerance)[0]

    checked, rejected, largest, random = 0, 0, 0.0, set()
    with session:
        trials = requests(session._plan, inputs, rng, oracle)
        for sizes, feeds, expected in itertools.islice(trials, 4 * samples):
            rejected += expected is None
            if expected is None:
                continue
            checked += 1
            for index, (name, result) in enumerate(
                zip(names, session.run(None, feeds), strict=True)
            ):
                wanted = expected[index]
                error, difference = compared(result, wanted, tolerance)
                again = (compared(oracle(feeds)[index], wanted, None)[1] for _ in range(3))
                if difference and (name in random or any(again)):
                    random.add(name)
                elif difference and not (
                    accelerated and error < 2 * provider_error(feeds, name, wanted)
                ):
                    node, op = first_difference(loaded, padded, feeds, tolerance)
                    mismatch = Mismatch(sizes, name, difference, node, op)
                    return Verification(checked, rejected, error, bool(random), mismatch)
                else:
                    largest = max(largest, error)
            if checked == samples:
                break
    if not checked:
        raise ShapeError(
            "The model rejects every request that was tried. Pass a real one as inputs."
        )
    return Verification(checked, rejected, largest, bool(random), None)
