"""Changes to a model's nodes that come before the walk. Each keeps onnxruntime's answers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from dynshape._compile.ir.registry import OLDEST
from dynshape._compile.rules.float_weights import with_float_weights_kept
from dynshape._compile.rules.standard.elementwise import refuses_to_broadcast
from dynshape._config.target import Target
from dynshape._model.traverse import all_nodes, subgraphs

_WITH_WHERE = 9  # Repairs need Where, and Less on integers.
_MAY_CHANGE_NOTHING = ("Identity", "Cast", "Add", "Sub", "Mul", "Div")


def rewritten(graph: GraphProto, opset: int, target: Target) -> tuple[list[NodeProto], int]:
    """The nodes to walk, and their opset. `graph` stays as it is."""
    nodes = list(graph.node)
    if OLDEST <= opset < _WITH_WHERE and all(_can_be_raised(n, opset) for n in all_nodes(nodes)):
        nodes, opset = _raised(nodes), _WITH_WHERE
    if target.optimized:
        nodes = with_float_weights_kept(graph, _with_inverses_divided(graph, nodes), opset)
    return nodes, opset


def fused_with_readers(graph: GraphProto, nodes: Sequence[NodeProto]) -> set[str]:
    """The results of each Range that onnxruntime may turn, with its Gather, into a Slice."""
    if not (ranges := {node.output[0] for node in nodes if _is(node, "Range")}):
        return set()
    varying = {value.name for value in graph.input}  # It folds the others first.
    for node in nodes:
        if any(not varying.isdisjoint(each.input) for each in all_nodes([node])):
            varying.update(filter(None, node.output))
    # It also drops what changes nothing, such as `+ 0`, and joins nodes that are the same.
    source, readers = {name: name for name in ranges & varying}, defaultdict(set)
    for node in all_nodes(nodes):
        inputs = tuple(source.get(name, name) for name in node.input)
        changing = [name for name in inputs if name in varying]
        if node.op_type in _MAY_CHANGE_NOTHING and len(changing) == 1 and changing[0] in source:
            source[node.output[0]] = changing[0]
            continue
        for name in source.keys() & inputs:
            readers[name].add((node.op_type, inputs, str(node.attribute)))
    gathered = {name for name, each in readers.items() if [op for op, *_ in each] == ["Gather"]}
    return gathered - {value.name for value in graph.output}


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


def _with_inverses_divided(graph: GraphProto, nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """onnxruntime turns (1 / a) * b into b / a. That rounds otherwise, which can change a size."""
    numerators = {node.input[0] for node in nodes if _is(node, "Div")}
    numerators -= {value.name for value in graph.input}
    ones = {t.name for t in graph.initializer if t.name in numerators and _is_one(t)}
    if not ones:
        return list(nodes)
    reads = Counter(name for node in all_nodes(nodes) for name in node.input)
    reads.update(value.name for value in graph.output)
    divisors = {
        node.output[0]: node.input[1]
        for node in nodes
        if _is(node, "Div") and node.input[0] in ones and reads[node.output[0]] == 1
    }
    fused = []
    for node in nodes:
        if _is(node, "Mul") and (inverses := [name for name in divisors if name in node.input]):
            (other,) = (name for name in node.input if name != inverses[0])
            inputs = [other, divisors[inverses[0]]]
            fused.append(helper.make_node("Div", inputs, node.output, node.name))
        else:
            fused.append(node)
    return fused


def _is_one(tensor: TensorProto) -> bool:
    single = list(tensor.dims) in ([], [1]) and tensor.data_location != TensorProto.EXTERNAL
    return single and numpy_helper.to_array(tensor).item() == 1
