"""Other forms of a finished draft: quantised, and with names that its subgraphs shadow."""

import numpy as np
from onnx import helper, numpy_helper

from dynshape._model.traverse import all_nodes, subgraphs
from tests.rules.generated.draft import Misfit, Value
from tests.rules.generated.runner import blaming_onnxruntime
from tests.rules.harness import REJECTIONS, plain

_WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def quantize(g):
    """Put a quantiser and a dequantiser behind most floats, calibrated on one request."""
    g.require(g.opset >= 13)
    samples, nodes, g.nodes = _samples(g), g.nodes, []
    kind = np.dtype(g.choice("uint8", "uint8", "int8", "uint16"))
    domain = "com.microsoft" if kind.itemsize > 1 and g.opset < 21 else ""
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in g.constants}
    keeps_float_weights = g.chance(0.25)

    def rounded(name):
        x = samples.get(name)
        is_data = isinstance(x, np.ndarray) and x.dtype == np.float32 and x.ndim > 1 and x.size
        if not is_data or not np.abs(x).max() < 1e3 or g.chance(0.1):
            return name
        limits, low, high = np.iinfo(kind), min(x.min(), 0), max(x.max(), 0.1)
        scale = (high - low) / (int(limits.max) - limits.min) * g.choice(1.1, 1.3, 3.1)
        unit = g.constant(scale, "f"), g.constant(limits.min - round(low / scale), kind)
        g.step = max(g.step, scale)
        codes = g.add(
            "QuantizeLinear", Value(name, x.dtype, ()), *unit, domain=domain, outputs=["_"]
        )
        return g.add("DequantizeLinear", codes, *unit, domain=domain).name

    names = {x.name: rounded(x.name) for x in g.inputs}
    for node in nodes:
        if node.op_type not in ("Shape", "Size") or g.chance():
            node.input[:] = [names.get(name, name) for name in node.input]
        weights = stored.get(node.input[1]) if node.op_type in _WEIGHTED else None
        if weights is not None and weights.dtype == np.float32 and not keeps_float_weights:
            scale = np.abs(weights).max(initial=0.1) / 127
            codes = g.constant(np.rint(weights / scale), np.int8)
            unit = g.constant(scale, "f"), g.constant(0, np.int8)
            node.input[1] = g.add("DequantizeLinear", codes, *unit).name
        g.nodes.append(node)
        names |= {name: rounded(name) for name in node.output}
    g.overrides = g.chance(0.15)


def _samples(g):
    names = [name for node in g.nodes for name in node.output if name[:1] not in ("", "_")]
    feeds = g.feeds(g.bucket, np.random.default_rng(0))
    try:
        with blaming_onnxruntime():
            results = plain(g.model(names), optimized=False)(feeds)
    except REJECTIONS:
        raise Misfit from None
    g.require(results)
    return feeds | results


def shadow(g):
    """Give inputs and constants of subgraphs the names of outer values that they do not read."""
    outer = [x.name for x in g.inputs]
    for node in g.nodes:
        for graph in (graph for inner in all_nodes([node]) for graph in subgraphs(inner)):
            used = {name for each in all_nodes(graph.node) for name in each.input}
            used |= {value.name for value in graph.input}
            free = [name for name in outer if name not in used]
            if not free or not g.chance(0.7):
                continue
            name = free[-1 - min(g.integer(0, len(free) - 1), g.integer(0, len(free) - 1))]
            if graph.input:
                _rename(graph, g.choice(*graph.input), name)
            else:
                _add_constant(graph, name)
        outer += [name for name in node.output if name[:1] not in ("", "_")]


def _rename(graph, value, name):
    for node in all_nodes(graph.node):
        node.input[:] = [name if each == value.name else each for each in node.input]
    value.name = name


def _add_constant(graph, name):
    """An Expand that changes nothing reads it, or onnxruntime would drop it."""
    graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.int64), name))
    result = graph.output[0].name
    graph.node.append(helper.make_node("Expand", [result, name], [f"{result}e"]))
    graph.output[0].name = f"{result}e"
