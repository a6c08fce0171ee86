"""Float weights between quantisers, which onnxruntime's optimiser rounds to 8 bits.

It does so only if nothing but the quantiser reads the layer. A static graph has lost some of the
model's readers, such as a Shape, so there a Sum of one term keeps the two apart.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

from onnx import GraphProto, NodeProto, helper, shape_inference

from dynshape._compile.ir.inference import reads
from dynshape._model.traverse import all_nodes

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_LOOKED_PAST = ("Identity", "Relu", "Clip")
_MEASURING = ("Shape", "Size")


def with_float_weights_kept(
    graph: GraphProto, nodes: list[NodeProto], opset: int
) -> list[NodeProto]:
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    layers = {
        node.output[0]
        for node in nodes
        if node.op_type in _LAYERS and node.input[0] in dequantized
        if node.input[1] not in dequantized
    }
    if not layers:
        return nodes
    readers = defaultdict(list)
    for node in nodes:
        for name in reads(node):
            readers[name].append(node)
    returned = {value.name for value in graph.output}
    used, fixed = _used(nodes, returned), cache(partial(_of_fixed_shape, graph, opset))

    def is_lost(reader: NodeProto) -> bool:
        """Whether onnxruntime keeps this reader in the model, and the walk does not."""
        if reader.op_type == "Identity":
            return reader.output[0] in returned
        if reader.op_type in _MEASURING:
            return reader.input[0] not in fixed()
        return used.isdisjoint(reader.output)

    apart = {name for name in layers if any(map(is_lost, _downstream(name, readers)))}
    return [
        each for node in nodes for each in (_summed(node) if apart & {*node.output} else [node])
    ]


def _downstream(name: str, readers: Mapping[str, Sequence[NodeProto]]) -> Iterator[NodeProto]:
    for reader in readers[name]:
        yield reader
        if reader.op_type in _LOOKED_PAST:
            yield from _downstream(reader.output[0], readers)


def _used(nodes: Sequence[NodeProto], returned: set[str]) -> set[str]:
    """The tensors whose values reach an output."""
    used = set(returned)
    for node in reversed(nodes):
        if node.op_type not in _MEASURING and not used.isdisjoint(node.output):
            used.update(reads(node))
    return used


def _of_fixed_shape(graph: GraphProto, opset: int) -> set[str]:
    domains = {node.domain for node in all_nodes(graph.node)} | {""}
    opsets = [helper.make_opsetid(domain, 1 if domain else opset) for domain in domains]
    inferred = graph
    with suppress(shape_inference.InferenceError):
        inferred = shape_inference.infer_shapes(
            helper.make_model(graph, opset_imports=opsets)
        ).graph
    types = {each.name: each.type.tensor_type for each in (*inferred.value_info, *inferred.output)}
    return {
        name
        for name, each in types.items()
        if each.HasField("shape") and all(dim.HasField("dim_value") for dim in each.shape.dim)
    }


def _summed(node: NodeProto) -> list[NodeProto]:
    layer = NodeProto()
    layer.CopyFrom(node)
    layer.output[0] = f"{node.output[0]}~float"
    return [layer, helper.make_node("Sum", layer.output, node.output, node.name)]
