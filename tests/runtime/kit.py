"""Small models, and the means to drive a Backend without the layers above it."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

from dynshape._model import load_model
from dynshape._model.model import copy_of
from dynshape._runtime import VERSION, Job
from dynshape._runtime.compiling import Backend
from dynshape._runtime.providers import installation

CPU, QNN, OPENVINO = "CPUExecutionProvider", "QNNExecutionProvider", "OpenVINOExecutionProvider"
CANN, MIGRAPHX = "CANNExecutionProvider", "MIGraphXExecutionProvider"
TENSORRT, WEBGPU = "TensorrtExecutionProvider", "WebGpuExecutionProvider"
NO_CPU = {"session.disable_cpu_ep_fallback": "1"}
# QNN computes in fp16, and OpenVINO in bf16 where the processor has it.
TOLERANCE = {CPU: 1e-5, WEBGPU: 1e-3, QNN: 0.05, OPENVINO: 0.05}
HEAVY = {"width": 1024, "layers": 3}  # 12 MB: enough for its weights to be shared.
OWN_CACHES = {
    MIGRAPHX: "migraphx_model_cache_dir",
    TENSORRT: "trt_engine_cache_path",
    "CoreMLExecutionProvider": "ModelCacheDirectory",
}
ROOT = Path(__file__).parents[2]

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def need(provider):
    if not installation.is_available(provider):
        assert provider != os.environ.get("REQUIRE_PROVIDER"), installation.explain_absence(
            provider
        )
        pytest.skip(installation.explain_absence(provider))
    return provider


def need_restorable(provider):
    if need(provider) == OPENVINO and not installation.plugin_devices(provider):
        pytest.skip("the built-in OpenVINO provider cannot load its own context on a CPU")
    return provider


def emulator():
    """The options that run QNN on this processor, with or without dynshape."""
    path = pytest.importorskip("onnxruntime_qnn").get_qnn_htp_path()
    return {"backend_path": path, "htp_arch": "73", "soc_model": "60"}


def placed_on(provider):
    """The providers that a placement lists. onnxruntime records none before 1.24."""
    return [provider] if VERSION >= (1, 24) else []


def options(entries=None, **fields):
    result = ort.SessionOptions()
    for key, value in (entries or {}).items():
        result.add_session_config_entry(key, value)
    for name, value in fields.items():
        setattr(result, name, value)
    return result


def parse(text, opsets='"": 17'):
    return onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{opsets}]> {text}")


def mlp(width=160, layers=2, seed=0):
    """x[n, width] -> y[n, width]. At this width, each weight gets a file of its own in a store."""
    random = np.random.default_rng(seed)
    model = parse(f"mlp (float[n, {width}] x) => (float[n, {width}] y) {{}}")
    names = ["x", *(f"h{layer}" for layer in range(1, layers)), "y"]
    for layer in range(layers):
        weight = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        model.graph.initializer.append(numpy_helper.from_array(weight, f"w{layer}"))
        model.graph.node.extend(
            [
                helper.make_node("MatMul", [names[layer], f"w{layer}"], [f"p{layer}"], f"m{layer}"),
                helper.make_node("Tanh", [f"p{layer}"], [names[layer + 1]], f"t{layer}"),
            ]
        )
    return model


class Rig:
    """A model on a Backend. A bucket gives a size to each dynamic axis of an input, in order."""

    def __init__(self, source=None, provider=CPU, sess_options=None, **keywords):
        self.model = load_model(mlp() if source is None else source)
        providers = provider if isinstance(provider, list) else [provider]
        self.backend = Backend(self.model, sess_options, providers, **keywords)
        self.builds = 0

    def graph(self, *sizes):
        proto = copy_of(self.model.proto)
        for value in proto.graph.input:
            dynamic = [dim for dim in value.type.tensor_type.shape.dim if dim.dim_param]
            for dim, size in zip(dynamic, sizes, strict=False):
                dim.dim_value = size
        for value in proto.graph.output:
            for dim in value.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
        return proto

    def job(self, *sizes):
        def build():
            self.builds += 1
            return self.graph(*sizes), {"repairs": []}

        return Job("n=" + "x".join(map(str, sizes)), str(sizes), build, sizes={"n": sizes[0]})

    def feeds(self, *sizes):
        random = np.random.default_rng(0)
        feeds = {}
        for value in self.graph(*sizes).graph.input:
            tensor = value.type.tensor_type
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            shape = [dim.dim_value for dim in tensor.shape.dim]
            feeds[value.name] = random.uniform(0, 2, shape).astype(dtype)
        return feeds

    def check(self, compiled, *sizes):
        """Compare with plain onnxruntime on the original model."""
        feeds = self.feeds(*sizes)
        plain = ort.InferenceSession(self.model.source, options(intra_op_num_threads=1), [CPU])
        names = [value.name for value in plain.get_outputs()]
        tolerance = TOLERANCE.get(self.backend.providers[0], TOLERANCE[CPU])
        results = zip(compiled.run(names, feeds, None), plain.run(names, feeds), strict=True)
        for result, expected in results:
            np.testing.assert_allclose(result, expected, atol=tolerance, rtol=tolerance)

    def serve(self, *sizes):
        compiled = self.backend.compile(self.job(*sizes))
        self.check(compiled, *sizes)
        return compiled


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def bytes_in(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def together(count, work):
    barrier = threading.Barrier(count)

    def wait_and_work(index):
        barrier.wait()
        return work(index)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(wait_and_work, range(count)))


def start(code, *arguments, **keywords):
    """Run Python code in a new process, with this module's names at hand."""
    code = "from tests.runtime.kit import *\n" + textwrap.dedent(code)
    environment = (
        os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        | keywords.pop("env", {})
    )
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        **keywords,
    )


def finish(process):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0
    return output
