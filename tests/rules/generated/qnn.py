"""A repair must not break a provider: what QNN compiles at a fixed shape, it compiles repaired."""

import onnxruntime as ort
from onnx import ModelProto

import dynshape
from tests.rules.generated.runner import blaming_onnxruntime
from tests.rules.harness import REJECTIONS, Padded, agree, assert_same
from tests.runtime.kit import NO_CPU, QNN, TOLERANCE, options

_TOLERANCE = TOLERANCE[QNN]


def check_on_qnn(trial):
    g, model = trial.g, trial.model
    full, bucket = g.feeds(g.bucket, trial.rng), trial.by_input_dim(g.bucket)
    oracle = trial.oracle(model, optimized=True)
    if not oracle or not (expected := oracle(full)) or trial.is_random or not all(bucket.values()):
        return {"invalid"}
    graph = Padded(model, poisoned=False)
    if graph.analysis.leaks or not graph.point(bucket, bucket):
        return {"fell back"}
    try:
        with blaming_onnxruntime():
            fixed = _frozen(model, full)
    except REJECTIONS:
        return {"not for QNN"}
    dims = {name: bucket[name] for name in graph.analysis.free}
    session = dynshape.InferenceSession(model.SerializeToString(), _options(), [QNN], dims=dims)
    session.run(None, full)
    if not agree(dict(zip(expected, fixed, strict=True)), expected, _TOLERANCE):
        return {"compiled", "wrong unpadded"}
    sizes = {name: most - 1 for name, most in g.bucket.items()}
    feeds, real = g.feeds(sizes, trial.rng), trial.by_input_dim(sizes)
    if not graph.point(real, bucket) or not (expected := oracle(feeds)):
        return {"compiled"}
    got = dict(zip(expected, session.run(None, feeds), strict=True))
    if not agree(got, expected, _TOLERANCE):  # Half precision may be to blame, or a kernel.
        with blaming_onnxruntime():
            fixed = _frozen(model, feeds)
        for name, y in zip(got, fixed, strict=True):
            assert_same(got[name], y, f"{name} at {real} in {bucket}", _TOLERANCE)
    return {"compiled", "padded"}


def _options():
    return options(NO_CPU, intra_op_num_threads=1, log_severity_level=4)


def _frozen(model, feeds):
    import onnxruntime_qnn

    if not any(device.ep_name == QNN for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(QNN, onnxruntime_qnn.get_library_path())
    made = _options()
    backend = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "htp_arch": "73",
        "soc_model": "60",
    }
    made.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == QNN], backend)
    fixed = ModelProto()
    fixed.CopyFrom(model)
    for value in fixed.graph.input:
        for axis, size in zip(
            value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True
        ):
            axis.dim_value = size
    return ort.InferenceSession(fixed.SerializeToString(), made).run(None, feeds)
