"""Changes to a model's nodes that come before the walk. Each keeps onnxruntime's answers."""

from collections.abc import Iterable, Mapping

from onnx import GraphProto, NodeProto, TensorProto, helper

from dynshape._compile.ir.registry import OLDEST
from dynshape._compile.rules.halves import with_explicit_precision
from dynshape._compile.rules.standard.elementwise import refuses_to_broadcast
from dynshape._config.target import Target
from dynshape._model.traverse import all_nodes, subgraphs

_WITH_WHERE = 9  # Repairs need Where, and Less on integers.


def rewritten(
    graph: GraphProto, opsets: Mapping[str, int], target: Target
) -> tuple[list[NodeProto], int]:
    """The nodes to walk, and their opset in the default domain. `graph` stays as it is."""
    nodes, opset = list(graph.node), opsets[""]
    if target.half_kernels is not None:
        nodes = with_explicit_precision(graph, opsets, target)
    if OLDEST <= opset < _WITH_WHERE and all(_can_be_raised(n, opset) for n in all_nodes(nodes)):
        nodes, opset = _raised(nodes), _WITH_WHERE
    return nodes, opset


def _is(node: NodeProto, op: str) -> bool:
    return node.op_type == op and node.domain in ("", "ai.onnx")


def _copy(node: NodeProto) -> NodeProto:
    return NodeProto.FromString(node.SerializeToString())


def _can_be_raised(node: NodeProto, opset: int) -> bool:
    if len(node.input) > 1 and refuses_to_broadcast(node.op_type, opset):
        return False
    by_element = any(each.name == "spatial" and not each.i for each in node.attribute)
    return not _is(node, "Scan") and not (_is(node, "BatchNormalization") and by_element)


def _raised(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """From opset 7 or 8 to 9, which otherwise only added types."""
    raised = []
    for node in map(_copy, nodes):
        for body in subgraphs(node):
            inner = _raised(body.node)
            del body.node[:]
            body.node.extend(inner)
        for attribute in list(node.attribute):
            if _is(node, "Upsample") and attribute.name == "scales":
                name, scales = f"{node.output[0]}~scales", attribute.floats
                value = helper.make_tensor(name, TensorProto.FLOAT, [len(scales)], scales)
                raised.append(helper.make_node("Constant", [], [name], value=value))
                node.input.append(name)
                node.attribute.remove(attribute)
            elif _is(node, "BatchNormalization") and attribute.name == "spatial":
                node.attribute.remove(attribute)
        raised.append(node)
    return raised
