"""Writes out the precision in which onnxruntime's CPU provider runs each float16 node.

It has few float16 kernels. It runs every other node in float32, and does not round between two
such nodes, nor around a lone node between them that has a kernel. So `Log(Concat(x * x, y))` is
finite even where `x * x` is above 65504. Which nodes are neighbours changes with each repair, so
this is settled on the model's own graph, by explicit casts. Repairs then work in the same type.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper

from dynshape._compile.ir.facts import Opaque
from dynshape._compile.ir.inference import SizeNames, infer, reads
from dynshape._compile.ir.registry import Trait, operator_of
from dynshape._model.traverse import all_nodes, defined, inner_names, subgraphs

_HALF, _SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_COPYING = ("Identity", "Cast")
_CASTS = ("Cast", "CastLike")  # The second becomes the first, but only after the optimiser has run.

Kernels = Collection[tuple[str, str, int, int]]  # A domain, an operator, and a range of opsets.


def with_explicit_precision(
    graph: GraphProto, opsets: Mapping[str, int], kernels: Kernels
) -> list[NodeProto]:
    """The nodes of `graph`, each in the type that a provider with these kernels runs it in."""
    if not mentions_halves(graph):
        return list(graph.node)
    return _Rewriter(graph, opsets, kernels).rewritten(graph, {})


def mentions_halves(graph: GraphProto) -> bool:
    nodes = list(all_nodes(graph.node))
    graphs = [graph, *(body for node in nodes for body in subgraphs(node))]
    attributes = [each for node in nodes for each in node.attribute]
    return _HALF in {
        *(value.type.tensor_type.elem_type for value in graph.input),
        *(tensor.data_type for each in graphs for tensor in each.initializer),
        *(each.i if each.name in _TYPE_ATTRIBUTES else each.t.data_type for each in attributes),
    }


class _Rewriter:
    def __init__(self, graph: GraphProto, opsets: Mapping[str, int], kernels: Kernels) -> None:
        self._opsets = opsets
        self._with_kernel = {
            (domain, op)
            for domain, op, first, last in kernels
            if first <= opsets.get(domain, 0) <= last
        }
        self._with_kernel.add(("", "AffineGrid"))  # The nodes that stand in for it use float16.
        self._taken = defined(graph) | inner_names(graph.node)

    def rewritten(self, graph: GraphProto, outer: Mapping[str, int]) -> list[NodeProto]:
        """A value keeps its name in float16, and has a second one in float32."""
        nodes, types = graph.node, self._types(graph, outer)
        halves = {name for name, kind in types.items() if kind == _HALF}
        wide = self._in_single_precision(graph, types, halves)
        rounded = {value.name for value in graph.output}
        rounded.update(
            name for i, node in enumerate(nodes) if i not in wide for name in reads(node)
        )
        singles: dict[str, str] = {}
        result = []
        for index, original in enumerate(nodes):
            node = NodeProto()
            node.CopyFrom(original)
            for body in subgraphs(node):
                inner = self.rewritten(body, types)
                del body.node[:]
                body.node.extend(inner)
            if index not in wide:
                result.append(node)
                continue
            for name in node.input:
                if name in halves and name not in singles:
                    singles[name] = self._name(name)
                    result.append(helper.make_node("Cast", [name], [singles[name]], to=_SINGLE))
            made = [name for name in node.output if name in halves]
            singles.update({name: self._name(name) for name in made})
            node.name = node.name or next(filter(None, node.output))
            for names in (node.input, node.output):
                names[:] = [singles.get(name, name) for name in names]
            for attribute in node.attribute:
                if attribute.name in _TYPE_ATTRIBUTES and attribute.i == _HALF:
                    attribute.i = _SINGLE
            result.append(node)
            for name in filter(rounded.__contains__, made):
                label = f"{name}~rounded"
                result.append(helper.make_node("Cast", [singles[name]], [name], label, to=_HALF))
        return result

    def _in_single_precision(
        self, graph: GraphProto, types: Mapping[str, int], halves: set[str]
    ) -> set[int]:
        """The indices of the nodes that run in float32. One with unknown types is left as it is."""
        makers: dict[str, int] = {}
        # For each node, those that read its float16 results.
        readers: defaultdict[int | None, set[int]] = defaultdict(set)
        casts = {index for index, node in enumerate(graph.node) if node.op_type in _CASTS}
        copies, lacking = set(), set()
        # Of a list of inputs or outputs, onnxruntime looks only at the first.
        later_parts = {y for node in graph.node if node.op_type == "Split" for y in node.output[1:]}
        for index, node in enumerate(graph.node):
            read = node.input[:1] if index in casts else reads(node)
            if node.op_type in _COPYING and halves.issuperset([*read, *node.output]):
                copies.add(index)  # The optimiser drops it, so its neighbours meet.
                if node.input[0] in makers:
                    makers[node.output[0]] = makers[node.input[0]]
                continue
            for name in halves.intersection(read) - later_parts:
                readers[makers.get(name)].add(index)
            makers |= dict.fromkeys(filter(None, node.output), index)
            if (
                index not in casts
                and not halves.isdisjoint(node.input)
                and self._lacks_kernel(node)
            ):
                lacking.add(index)
        returning, wide = {makers.get(value.name) for value in graph.output}, set[int]()
        for index, node in enumerate(graph.node):
            names = [*filter(None, node.input), *filter(None, node.output)]
            if halves.isdisjoint(names) or any(subgraphs(node)) or not all(map(types.get, names)):
                continue
            is_widened = readers[index] <= lacking and index not in returning
            if index in copies or (index in casts and node.output[0] not in halves):
                is_wide = makers.get(node.input[0]) in wide  # It takes the unrounded value.
            elif index in casts and node.input[0] in halves:
                is_dropped = readers[index] <= lacking | casts and index not in returning
                is_wide = makers.get(node.input[0]) in wide and is_dropped
            elif index in casts:
                # A cast to float16 cancels against the one that onnxruntime adds for a reader.
                cancels = types[node.input[0]] == _SINGLE and casts.isdisjoint(readers[index])
                is_wide = not lacking.isdisjoint(readers[index]) and (is_widened or cancels)
            else:
                op = operator_of(node, self._opsets)
                first = node.input[: len(op.schema.inputs)] if op.schema else node.input
                made = makers.keys() & node.input
                before = {makers[name] for name in made & halves.intersection(first)}
                is_lone = before <= lacking and is_widened and op.rule is not None
                is_lone &= not halves.isdisjoint(node.output)  # A quantiser reads float16.
                is_fed = made if node.op_type == "DequantizeLinear" else made & halves
                is_wide = index in lacking or (is_lone and bool(is_fed))
            if is_wide:
                wide.add(index)
        return wide

    def _lacks_kernel(self, node: NodeProto) -> bool:
        """Whether a node surely has no float16 kernel. A custom operator may have any."""
        op = operator_of(node, self._opsets)
        return bool(op.schema or op.rule) and (op.domain, op.op) not in self._with_kernel

    def _types(self, graph: GraphProto, outer: Mapping[str, int]) -> dict[str, int]:
        """The element type of each tensor that `graph` can read, or 0 where it is not known."""
        declared = (*graph.value_info, *graph.output, *graph.input)
        types = {value.name: value.type.tensor_type.elem_type for value in declared}
        types |= outer
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        sequences: dict[str, TypeProto] = {}
        for node in graph.node:
            op = operator_of(node, self._opsets)
            given = {name: types.get(name, 0) for name in reads(node)}
            facts = {n: Opaque(n, sequences.get(n) or _tensor_type(given[n])) for n in given}
            inferred = infer(op, node, facts, SizeNames(), self._opsets)
            sequences |= {n: kind for n, kind in inferred.items() if kind.HasField("sequence_type")}
            found = {name: kind.tensor_type.elem_type for name, kind in inferred.items()}
            # ONNX does not know onnxruntime's own operators, which mostly keep the type.
            keeps_type = op.rule and not op.schema and Trait.QUANTIZES not in op.traits
            if keeps_type and node.input and given.get(node.input[0]) == _HALF:
                found[node.output[0]] = _HALF
            types |= {name: kind for name, kind in found.items() if name and kind}
        return types

    def _name(self, name: str) -> str:
        name += "~single"
        while name in self._taken:
            name += "~"
        self._taken.add(name)
        return name


def _tensor_type(kind: int) -> TypeProto:
    return helper.make_tensor_type_proto(kind, None) if kind else TypeProto()
