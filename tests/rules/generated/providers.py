"""A repair must not break a provider: what it gets right at a fixed shape, it gets right padded."""

import json
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort
from onnx import ModelProto

import dynshape
from dynshape._runtime.providers import installation
from tests.rules.generated.runner import blaming_onnxruntime
from tests.rules.harness import REJECTIONS, Padded, agree, assert_same
from tests.runtime.kit import CPU, NO_CPU, OPENVINO, QNN, TOLERANCE, WEBGPU, emulator, options


def _single_precision():
    config = {"CPU": {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": "1"}}
    return {"device_type": "CPU", "load_config": json.dumps(config)}


_SETTINGS = {QNN: emulator, OPENVINO: _single_precision, WEBGPU: lambda: {"enableInt64": "1"}}
_TOLERANCES = {CPU: 1e-4, QNN: TOLERANCE[QNN], OPENVINO: 5e-3, WEBGPU: 5e-3}


@dataclass(frozen=True)
class Device:
    """A provider. If `alone`, it must take every node, and leave none to the CPU."""

    provider: str = CPU
    alone: bool = False

    @property
    def tolerance(self):
        return _TOLERANCES[self.provider]

    @property
    def eps(self):
        """The relative error of one operation. QNN computes in half precision."""
        return 1e-3 if self.provider == QNN else 2e-7

    def session(self, model, **keywords):
        """With no check on the device, which would hide a fault behind a fallback."""
        providers = [(self.provider, self._settings())]
        data = model.SerializeToString()
        return dynshape.InferenceSession(data, self._options(), providers, check=False, **keywords)

    def plain(self, model):
        """A session of plain onnxruntime, for a path or for bytes."""
        made, settings = self._options(), self._settings()
        listed = [(self.provider, settings)]
        installation.is_available(self.provider)  # This registers its plugin, if it has one.
        if devices := installation.plugin_devices(self.provider):
            made.add_provider_for_devices(devices[:1], settings)
            listed = None
        return ort.InferenceSession(model, made, listed, enable_fallback=0)

    def frozen(self, model, feeds):
        """The provider's answer at these sizes, with no help from dynshape. None if it has none."""
        fixed = ModelProto()
        fixed.CopyFrom(model)
        for value in (each for each in fixed.graph.input if each.name in feeds):
            axes = value.type.tensor_type.shape.dim
            for axis, size in zip(axes, feeds[value.name].shape, strict=True):
                axis.dim_value = size
        try:
            with blaming_onnxruntime():
                session = self.plain(fixed.SerializeToString())
                results = session.run(None, feeds)
                del session  # Freeing it may crash too, as after OpenVINO has moved strings.
                return results
        except REJECTIONS:
            return None

    def runs_frozen(self, model, feeds):
        return self.provider == CPU or self.frozen(model, feeds) is not None

    def is_as_wrong(self, model, feeds, name, got, expected):
        """Whether the provider is about as far off for the frozen model, or cannot run that."""
        if self.provider == CPU:
            return False
        if (results := self.frozen(model, feeds)) is None:
            return True
        theirs = results[[output.name for output in model.graph.output].index(name)]
        if not agree({name: theirs}, {name: expected}, self.tolerance):
            return True
        is_comparable = got.shape == expected.shape and got.dtype.kind == "f"
        return is_comparable and np.abs(got - expected).max() <= 3 * np.abs(theirs - expected).max()

    def _settings(self):
        return _SETTINGS.get(self.provider, dict)()

    def _options(self):
        return options(NO_CPU if self.alone else {}, intra_op_num_threads=1, log_severity_level=4)


def check_on(provider, trial):
    """For one node. If QNN takes it whole at a fixed shape, it must take its repair too."""
    g, model, device = trial.g, trial.model, Device(provider, alone=provider == QNN)
    full, bucket = g.feeds(g.bucket, trial.rng), trial.by_input_dim(g.bucket)
    oracle = trial.oracle(model, optimized=True)
    if not oracle or not (expected := oracle(full)) or trial.is_random or not all(bucket.values()):
        return {"invalid"}
    graph = Padded(model, poisoned=False)
    if graph.analysis.leaks or not graph.point(bucket, bucket):
        return {"fell back"}
    if (fixed := device.frozen(model, full)) is None:
        return {"refused unpadded"}
    dims = {name: bucket[name] for name in graph.analysis.free}
    session = device.session(model, dims=dims)
    got = session.run(None, full)
    if not agree(dict(zip(expected, fixed, strict=True)), expected, device.tolerance):
        return {"compiled", "wrong unpadded"}
    _compare(got, expected, fixed, f"at {bucket}", device.tolerance)
    sizes = {name: most - 1 for name, most in g.bucket.items()}
    feeds, real = g.feeds(sizes, trial.rng), trial.by_input_dim(sizes)
    if not graph.point(real, bucket) or not (expected := oracle(feeds)):
        return {"compiled"}
    got = session.run(None, feeds)
    if not agree(dict(zip(expected, got, strict=True)), expected, device.tolerance):
        if (fixed := device.frozen(model, feeds)) is None:
            return {"compiled", "refused unpadded"}
        _compare(got, expected, fixed, f"at {real} in {bucket}", device.tolerance)
    return {"compiled", "padded"}


def _compare(got, expected, fixed, label, tolerance):
    """Half precision may be to blame, or a kernel. Then the provider is as wrong unpadded."""
    for (name, right), ours, theirs in zip(expected.items(), got, fixed, strict=True):
        if not agree({name: ours}, {name: right}, tolerance):
            assert_same(ours, theirs, f"{name} {label}", tolerance)
