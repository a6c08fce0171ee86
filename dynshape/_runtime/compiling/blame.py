"""Telling the user which repair made a node that a provider could not compile."""

import re
from collections.abc import Iterable, Iterator, Sequence

from onnx import GraphProto, NodeProto

from dynshape._errors import ProviderError
from dynshape._runtime.compiling.compilation import Compilation
from dynshape._runtime.loading import loaded
from dynshape._runtime.options import NO_CPU
from dynshape._runtime.ort import CPU, placement_of
from dynshape._signals import ignoring

_LEFT_ON_CPU = "assigned to the default CPU EP"
_REPAIR = re.compile(r".*/repair(~\d+)*", re.DOTALL)  # After the name of the model's node.
_MOST_NAMED = 3


def blame(compilation: Compilation, error: str) -> str:
    """A sentence for each repair whose node failed to compile. It may be empty."""
    proto, description = compilation.build()
    nodes = [node for node in proto.graph.node if _REPAIR.fullmatch(node.name)]
    if nodes and _LEFT_ON_CPU in error:
        failed = [*_left_on_cpu(compilation, nodes)]
    else:
        failed = [node for node in nodes if _is_named(node, error)]
    sentences = {}
    if nodes and not failed and _LEFT_ON_CPU not in error:
        kinds = (f"{each['op']}: {each['repair']}" for each in description.get("repairs", ()))
        if listed := "; ".join([*dict.fromkeys(kinds)][:_MOST_NAMED]):
            return f"That names no node of a repair. The graph's repairs include {listed}.\n"
    for node in failed:
        origin = node.name.rpartition("/repair")[0]
        repairs = [each for each in description.get("repairs", ()) if each["node"] == origin]
        if actions := ", and ".join(dict.fromkeys(each["repair"] for each in repairs)):
            sentences[origin] = (
                f"The {node.op_type} node {node.name!r} is not the model's. It is a part of the "
                f"repair of the {repairs[0]['op']} node {origin!r}: {actions}. With "
                f"{_exact(dim for each in repairs for dim in each['dims'])}, that is not needed.\n"
            )
    return "".join([*sentences.values()][:_MOST_NAMED])


def _exact(dims: Iterable[str]) -> str:
    return f"dims={dict.fromkeys(dims, 'exact')}"


def _is_named(node: NodeProto, error: str) -> bool:
    """Whether an error names a node, or a result of it whose name dynshape made up."""
    names = [node.name, *(name for name in node.output if "~" in name)]
    return any(re.search(rf"(?<![\w/]){re.escape(n)}(_token_\d+)?(?![\w~])", error) for n in names)


def _left_on_cpu(compilation: Compilation, nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """The nodes left to the CPU. onnxruntime's error omits them, so this compiles again."""
    proto, _ = compilation.build()
    with ignoring(ProviderError):
        session = loaded(lambda: compilation.open_static(proto, None, **{NO_CPU: 0}))
        left = {re.sub(r"_token_\d+$", "", name) for name in placement_of(session).get(CPU, ())}
        yield from (n for n in nodes if n.name in left and not _is_at_the_edge(n, proto.graph))


def _is_at_the_edge(node: NodeProto, graph: GraphProto) -> bool:
    """Whether a node quantises an input or dequantises an output, which QNN gives the CPU."""
    if node.op_type == "QuantizeLinear":
        return any(value.name == node.input[0] for value in graph.input)
    return node.op_type == "DequantizeLinear" and any(y.name in node.output for y in graph.output)
