"""A repair must not break a provider: what it gets right at a fixed shape, it gets right padded."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import onnxruntime as ort
from onnx import ModelProto

import dynshape
from dynshape._runtime.providers import installation
from tests.rules.generated.runner import blaming_onnxruntime
from tests.rules.harness import REJECTIONS, Padded, agree, assert_same
from tests.runtime.kit import NO_CPU, OPENVINO, QNN, TOLERANCE, WEBGPU, emulator, options


@dataclass(frozen=True)
class _Setup:
    entries: dict
    settings: Callable[[], dict]
    tolerance: float


def _single_precision():
    config = {"CPU": {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": "1"}}
    return {"device_type": "CPU", "load_config": json.dumps(config)}


_SETUPS = {
    QNN: _Setup(NO_CPU, emulator, TOLERANCE[QNN]),
    OPENVINO: _Setup({}, _single_precision, 5e-3),
    WEBGPU: _Setup({}, lambda: {"enableInt64": "1"}, 5e-3),
}


def check_on(provider, trial):
    g, model, setup = trial.g, trial.model, _SETUPS[provider]
    full, bucket = g.feeds(g.bucket, trial.rng), trial.by_input_dim(g.bucket)
    oracle = trial.oracle(model, optimized=True)
    if not oracle or not (expected := oracle(full)) or trial.is_random or not all(bucket.values()):
        return {"invalid"}
    graph = Padded(model, poisoned=False)
    if graph.analysis.leaks or not graph.point(bucket, bucket):
        return {"fell back"}
    if (fixed := _frozen(provider, model, full)) is None:
        return {"refused unpadded"}
    dims = {name: bucket[name] for name in graph.analysis.free}
    session = dynshape.InferenceSession(
        model.SerializeToString(), _options(setup), [(provider, setup.settings())], dims=dims
    )
    got = session.run(None, full)
    if not agree(dict(zip(expected, fixed, strict=True)), expected, setup.tolerance):
        return {"compiled", "wrong unpadded"}
    _compare(got, expected, fixed, f"at {bucket}", setup.tolerance)
    sizes = {name: most - 1 for name, most in g.bucket.items()}
    feeds, real = g.feeds(sizes, trial.rng), trial.by_input_dim(sizes)
    if not graph.point(real, bucket) or not (expected := oracle(feeds)):
        return {"compiled"}
    got = session.run(None, feeds)
    if not agree(dict(zip(expected, got, strict=True)), expected, setup.tolerance):
        if (fixed := _frozen(provider, model, feeds)) is None:
            return {"compiled", "refused unpadded"}
        _compare(got, expected, fixed, f"at {real} in {bucket}", setup.tolerance)
    return {"compiled", "padded"}


def _compare(got, expected, fixed, label, tolerance):
    """Half precision may be to blame, or a kernel. Then the provider is as wrong unpadded."""
    for (name, right), ours, theirs in zip(expected.items(), got, fixed, strict=True):
        if not agree({name: ours}, {name: right}, tolerance):
            assert_same(ours, theirs, f"{name} {label}", tolerance)


def _options(setup):
    return options(setup.entries, intra_op_num_threads=1, log_severity_level=4)


def _frozen(provider, model, feeds):
    """The provider's answer at these sizes, with no help from dynshape. None if it has none."""
    fixed = ModelProto()
    fixed.CopyFrom(model)
    for value in fixed.graph.input:
        for axis, size in zip(
            value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True
        ):
            axis.dim_value = size
    setup = _SETUPS[provider]
    made, settings = _options(setup), setup.settings()
    listed = [(provider, settings)]
    if installation.is_available(provider) and (devices := installation.plugin_devices(provider)):
        made.add_provider_for_devices(devices[:1], settings)
        listed = None
    try:
        with blaming_onnxruntime():
            session = ort.InferenceSession(
                fixed.SerializeToString(), made, listed, enable_fallback=0
            )
            results = session.run(None, feeds)
            del session  # Freeing it may crash too, as it does after OpenVINO has moved strings.
            return results
    except REJECTIONS:
        return None
