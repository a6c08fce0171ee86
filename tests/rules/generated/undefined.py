"""Where onnxruntime's own answer is an accident. docs/guarantee.md lists these limits."""

import re

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, TensorProto, helper, numpy_helper

from dynshape._compile.ir.inference import reads
from tests.rules.harness import CPU, REJECTIONS, agree, options, plain

# Their answer for a NaN among their inputs depends on its position in memory.
_ORDERING = ("Max", "Min", "TopK", "Hardmax", "Quantize", "LogSumExp", "Clip", "Scatter", "Resize")
# They leave their results uninitialised if an input is empty, as a Concat of odd shapes does.
_PRODUCTS = ("MatMul", "Einsum", "Gemm", "LSTM", "GRU", "RNN")
_SAMPLING = ("DeformConv", "RoiAlign")
_JOINED = {"Concat": slice(None), "QLinearConcat": slice(2, None, 3)}  # Which inputs are parts.


def is_defined(model, values):
    """`values` are the feeds, and every intermediate if onnxruntime answered."""
    for node in model.graph.node:
        inputs = [x for name in node.input if isinstance(x := values.get(name), np.ndarray)]
        if node.op_type.endswith("Classifier") and b"PROBIT" in node.SerializeToString():
            return False  # With two classes, it leaves the scores of the second uninitialised.
        if node.op_type == "ReduceMean" and inputs and _sum_is_rounded(inputs[0]):
            return False  # Its last bits depend on the order of the terms.
        if node.op_type == "GroupQueryAttention" and _has_wild_keys(node, values):
            return False  # Its kernel gives 0 for some of the queries that see them.
        if node.op_type in _SAMPLING and _starts_wild(values.get(node.input[0])):
            return False  # For a place outside the image, its kernel multiplies that pixel by 0.
        wild = [x for x in inputs if x.dtype.kind == "f" and not np.isfinite(x).all()]
        if any(np.isnan(x).any() for x in wild) and any(op in node.op_type for op in _ORDERING):
            return False
        if wild and node.op_type.endswith(("Normalization", "Einsum", "Resize", "LinearAttention")):
            return False  # Whether that gives inf or NaN depends on the order of the arithmetic.
        if any(not x.size for x in inputs):
            if any(op in node.op_type for op in _PRODUCTS):
                return False
            if node.op_type in _JOINED:
                axis, names = node.attribute[0].i, node.input[_JOINED[node.op_type]]
                parts = [values[name] for name in names if name in values]
                if len({tuple(np.delete(x.shape, axis)) for x in parts}) > 1:
                    return False
    return True


def _starts_wild(images):
    return images is not None and not np.isfinite(images[..., :1, :1]).all()


def _has_wild_keys(node, values):
    keys = values.get(node.input[1] or node.input[0])
    return keys is not None and not np.isfinite(keys).all()


def _sum_is_rounded(x):
    """Whether a sum of some of these integers may need more bits than a double has."""
    if x.dtype != np.int64:
        return False
    unit = int(np.bitwise_or.reduce(x, None))
    return sum(map(abs, x.ravel().tolist())) > 2**53 * (unit & -unit)


def overwritten(model):
    """Results that onnxruntime writes over the weights, unless they are outputs of the graph."""
    norms = [node for node in model.graph.node if node.op_type == "BatchNormalization"]
    return {name for node in norms for name in node.output[1:]}


def has_memory(model):
    """In half precision it overwrites them even then, if its optimiser has folded their Cast."""
    halves = {t.name for t in model.graph.initializer if t.data_type == TensorProto.FLOAT16}
    norms = [node for node in model.graph.node if node.op_type == "BatchNormalization"]
    return any(node.output[1:] and halves.intersection(node.input[3:]) for node in norms)


def is_unusable(error):
    """Whether a ConfigError only says that the model cannot run in the bucket that was drawn."""
    return any(words in str(error) for words in ("own limit", "cannot run at any of these sizes"))


def is_rejected_by_unused(model, feeds):
    """Whether the node that rejects a request is one whose results only lend their shapes."""
    named = ModelProto.FromString(model.SerializeToString())
    used, unused = {output.name for output in model.graph.output}, set()
    for index, node in reversed([*enumerate(named.graph.node)]):
        node.name = f"node{index}"
        if used.isdisjoint(node.output):
            unused.add(node.name)
        elif node.op_type not in ("Shape", "Size"):
            used.update(reads(node))
    try:
        ort.InferenceSession(named.SerializeToString(), options(False), CPU).run(None, feeds)
    except REJECTIONS as error:
        return not unused.isdisjoint(re.findall(r"Name:'(\w+)'", str(error)))
    return False


def amplifies_rounding(exposed, feeds, expected, eps=2e-7):
    """Whether onnxruntime's answer changes with the last bits of inexact intermediates.

    `eps` is their relative error, unless their type has a larger one. It runs in other memory too,
    which shows a result that a kernel left uninitialised.
    """
    rng = np.random.default_rng(0)
    read = {name for node in exposed.graph.node for name in node.input}
    inexact = {n: y for n, y in expected.items() if n in read and _is_inexact(y)}
    for _ in range(12 if inexact else 1):
        model = ModelProto()
        model.CopyFrom(exposed)
        del model.graph.node[:]
        for node in exposed.graph.node:
            shaken = model.graph.node.add()
            shaken.CopyFrom(node)
            shaken.output[:] = [f"{name}~true" if name in inexact else name for name in node.output]
            for name in inexact.keys() & node.output:
                noise = numpy_helper.from_array(_noise(rng, inexact[name], eps), f"{name}~noise")
                model.graph.initializer.append(noise)
                model.graph.node.append(
                    helper.make_node("Add", [f"{name}~true", noise.name], [name])
                )
        try:
            if not agree(plain(model, optimized=False, arena=False)(feeds), expected):
                return True
        except REJECTIONS:
            return False
    return False


def _is_inexact(y):
    if not isinstance(y, np.ndarray) or y.dtype.kind != "f":
        return False
    finite = y[np.isfinite(y)].astype(float)
    return bool(
        (finite * 64 % 1).any() or np.abs(finite).max(initial=0) * np.finfo(y.dtype).eps > 2**-6
    )


def _noise(rng, y, eps):
    scale = np.abs(y[np.isfinite(y)]).max(initial=0) * max(np.finfo(y.dtype).eps, eps)
    return np.asarray(rng.uniform(-2, 2, y.shape) * scale, y.dtype)
