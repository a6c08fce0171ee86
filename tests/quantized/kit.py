"""Small models, quantised by onnxruntime's recipe for QNN, and a look at their static graphs."""

import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnxruntime.quantization import QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

from tests.models import floats, model

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
IMAGE, SERIES = "g (float[1, 2, h, w] x) => (y)", "g (float[b, n, 4] x) => (y)"
_PADS, _AXIS = "pads = [1, 1, 1, 1]", "axes = [1]"
_WINDOW = f"kernel_shape = [3, 3], {_PADS}"
_SCORES = "t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t)"
MODELS = {
    "convolutions": f"{IMAGE} {{ a = Conv<{_PADS}>(x, k) r = Relu(a) y = Conv<{_PADS}>(r, k) }}",
    "same padding": f'{IMAGE} {{ y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, k) }}',
    "max pool": f"{IMAGE} {{ a = Neg(x) y = MaxPool<{_WINDOW}>(a) }}",
    "concat": f"{IMAGE} {{ a = Tanh(x) c = Concat<axis = 3>(x, a) y = Conv(c, k) }}",
    "attention": f"{SERIES} {{ {_SCORES} p = Softmax(s) y = MatMul(p, x) }}",
    "wide scores": f"{SERIES} {{ {_SCORES} m = Mul(s, s) y = Softmax(m) }}",
    "extremes": f"{SERIES} {{ a = ReduceMax<{_AXIS}>(x) i = ReduceMin<{_AXIS}>(x) y = Sub(a, i) }}",
    "global pool": f"{IMAGE} {{ y = GlobalAveragePool(x) }}",
    "average pool": f"{IMAGE} {{ a = Neg(x) y = AveragePool<{_WINDOW}>(a) }}",
    "norm": f"{IMAGE} {{ y = InstanceNormalization(x, gain, gain) }}",
    "top k": f"{SERIES} <int64[1] two = {{2}}> {{ y, i = TopK<axis = 1>(x, two) }}",
    "sum": f"{SERIES} <int64[1] one = {{1}}> {{ y = ReduceSum(x, one) }}",
}


def float_model(name, opset=17):
    proto = onnx.load_from_string(model(MODELS[name], opset, k=(2, 2, 3, 3), gain=(2,)))
    del proto.opset_import[1:]
    return onnx.shape_inference.infer_shapes(proto).SerializeToString()


def dims(name):
    return {"h": 8, "w": 8} if IMAGE in MODELS[name] else {"b": 2, "n": 8}


def requests(name):
    is_image = IMAGE in MODELS[name]
    shapes = [(1, 2, 8, 8), (1, 2, 3, 5), (1, 2, 7, 4)] if is_image else [(2, 8, 4), (1, 3, 4)]
    return [{"x": floats(*shape)} for shape in shapes]


def quantised(source, feeds, bits):
    pending, kind = iter(feeds), QuantType.QUInt16 if bits == 16 else QuantType.QUInt8
    reader = SimpleNamespace(get_next=lambda: next(pending, None))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(source)
        quantize(path, path, get_qnn_qdq_config(path, reader, activation_type=kind))
        return path.read_bytes()


@cache
def qdq(name, bits, opset=17):
    """Below opset 21, a model of 16 bits has Microsoft's quantisers."""
    return quantised(float_model(name, opset), requests(name), bits)


def share_of_error(got, expected):
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(got, expected, strict=True))


def outside_groups(dump):
    """The operators of the dumped graphs that touch quantised data, but are not in a group."""
    found = []
    for path in Path(dump).rglob("graph.onnx"):
        nodes = onnx.load(path).graph.node
        dequantized = {n.output[0] for n in nodes if n.op_type == "DequantizeLinear"}
        others = [node for node in nodes if node.op_type not in QUANTIZERS]
        read_as_floats = {name for node in others for name in node.input}
        found += [
            node.op_type
            for node in others
            if dequantized.intersection(node.input) and read_as_floats.intersection(node.output)
        ]
    return found
