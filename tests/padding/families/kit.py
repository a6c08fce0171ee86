"""Small graphs that are compared with plain onnxruntime at every kind of size in one bucket."""

import itertools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import helper, numpy_helper

import dynshape

BUCKET = 7
MOST_REQUESTS = 20


@dataclass
class Case:
    """`text` is a graph in ONNX's syntax, and `stored` are its weights: arrays, or float shapes.

    `feeds` makes an input from a generator, its shape and the sizes of the dims.
    `static` says that one compile serves every request with no dim below `least`.
    """

    text: str
    opset: int = 18
    stored: Mapping[str, object] = field(default_factory=dict)
    feeds: Mapping[str, Callable] = field(default_factory=dict)
    least: int = 1
    static: bool = True
    tolerance: float = 1e-4

    def model(self):
        opsets = f'"" : {self.opset}, "com.microsoft" : 1, "ai.onnx.ml" : 4'
        model = onnx.parser.parse_model(
            f"<ir_version: 10, opset_import: [{opsets}]> case {self.text}"
        )
        rng = np.random.default_rng(1)
        for name, value in self.stored.items():
            array = rng.normal(0, 0.6, value).astype("f") if isinstance(value, tuple) else value
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return model


def integers(low, high):
    """Bounds may name a dim. The upper one is included."""
    return lambda rng, shape, sizes: rng.integers(
        sizes.get(low, low), sizes.get(high, high) + 1, shape
    )


def poisoned(model):
    """Each float input is multiplied by x / x, which is NaN in its padding and 1 elsewhere."""
    graph, first = model.graph, []
    for value in graph.input:
        if value.type.tensor_type.elem_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
            name, value.name = value.name, f"fed_{value.name}"
            first.append(helper.make_node("Div", [value.name] * 2, [f"one_{name}"]))
            first.append(helper.make_node("Mul", [value.name, f"one_{name}"], [name]))
    nodes = [*first, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    return model


def request(case, model, sizes, rng):
    feeds = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [eval(d.dim_param or str(d.dim_value), {}, sizes) for d in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if make := case.feeds.get(value.name.removeprefix("fed_")):
            array = make(rng, shape, sizes)
        else:
            array = rng.normal(0, 1, shape) if dtype.kind == "f" else rng.integers(0, 2, shape)
        feeds[value.name] = np.asarray(array).astype(str if dtype.kind == "O" else dtype)
        feeds[value.name] = feeds[value.name].astype(dtype)
    return feeds


def options():
    quiet = ort.SessionOptions()
    quiet.intra_op_num_threads, quiet.log_severity_level = 1, 4
    return quiet


def sessions(model):
    """The plain session, the padded one, and the names of the free dims."""
    shapes = (value.type.tensor_type.shape.dim for value in model.graph.input)
    names = [*{d.dim_param: 0 for shape in shapes for d in shape if d.dim_param.isidentifier()}]
    data = model.SerializeToString()
    padded = dynshape.InferenceSession(data, options(), dims=dict.fromkeys(names, BUCKET))
    return ort.InferenceSession(data, options()), padded, names


def check(case, poison):
    model = poisoned(case.model()) if poison else case.model()
    rng = np.random.default_rng(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain, padded, names = sessions(model)
        every = list(itertools.product(range(BUCKET, case.least - 1, -1), repeat=len(names)))
        picked = {0, len(every) - 1, *rng.permutation(len(every))[:MOST_REQUESTS]}
        for index in sorted(picked)[:: 1 if case.static else 3]:
            sizes = dict(zip(names, every[index], strict=True))
            feeds = request(case, model, sizes, rng)
            for got, expected in zip(padded.run(None, feeds), plain.run(None, feeds), strict=True):
                assert_same(got, expected, case.tolerance, str(sizes))
    if case.static:
        verdicts = dynshape.analyze(model.SerializeToString()).verdicts
        assert set(verdicts.values()) <= {"safe", "repaired"}
        assert padded.stats().compiles == 1


def assert_same(got, expected, tolerance, note):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), note
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=note)
    else:
        np.testing.assert_array_equal(got, expected, err_msg=note)
