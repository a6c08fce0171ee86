"""Writes out the precision in which onnxruntime's CPU provider runs each float16 node.

It has few float16 kernels. It runs every other node in float32, and does not round between two
such nodes, nor around a lone node between them that has a kernel. So `Log(Concat(x * x, y))` is
finite even where `x * x` is above 65504. Which nodes are neighbours changes with each repair, so
this is settled on the model's own graph, by explicit casts. Repairs then work in the same type.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from dynshape._compile.ir.facts import Opaque, Tensor
from dynshape._compile.ir.inference import SizeNames, function_body, infer, reads
from dynshape._compile.ir.registry import Trait, operator_of
from dynshape._config.target import Target
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes, defined, inner_names, subgraphs

_HALF, _SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT
_FLOATS = (_HALF, _SINGLE, TensorProto.DOUBLE)
_NUMBERS = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1)} - {TensorProto.STRING}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_COPYING = ("Identity", "Cast", "Dropout")
_CASTS = ("Cast", "CastLike")  # The second becomes the first, but only after the optimiser has run.
_ROUNDS_BEFORE_BOOL = (1, 26)
_EXPLICIT = "Its casts say in which precision each float16 node runs."  # A graph's doc string.
# In float16, onnxruntime runs these by their definitions, which overflow elsewhere than a kernel
# does. Most definitions are valid for one opset only.
_DEFINED_AT = dict.fromkeys(("Relu", "Softplus", "ReduceL2", "ReduceLogSumExp"), range(18, 19))
_DEFINED_AT |= dict.fromkeys(("CenterCropPad", "GroupNormalization"), range(18, 2**31))
_SAFE_IN_HALVES = ("CenterCropPad", "Relu")  # A device would overflow in the others.
# So a portable graph leaves these two whole, and in float16: their definitions overflow in Exp.
_EXPONENTIAL = ("ReduceLogSumExp", "Softplus")
# ONNX does not know onnxruntime's own operators. Most results have the type of the first input.
_TYPED_BY = {"DequantizeLinear": 1, "EmbedLayerNormalization": 2, "GatherBlockQuantized": 2}
_TYPED_BY |= {"MatMulIntegerToFloat": 2, "QAttention": 3}
_OTHER_RESULTS: Mapping[str, Mapping[int, int]] = {
    "EmbedLayerNormalization": {1: TensorProto.INT32},
    "SimplifiedLayerNormalization": {1: _SINGLE},
    # With its statistics, it is never run in float32. Unknown types leave it as it is.
    "SkipLayerNormalization": {1: 0, 2: 0},
    "SkipSimplifiedLayerNormalization": {1: 0, 2: 0},
}
_WITH_TYPED_STATE = ("GroupQueryAttention", "LinearAttention")  # It is their fourth input.


def with_explicit_precision(
    graph: GraphProto, opsets: Mapping[str, int], target: Target
) -> list[NodeProto]:
    """The nodes of `graph`, each in the type that the provider runs it in."""
    if graph.doc_string == _EXPLICIT or not mentions_halves(graph):
        return list(graph.node)
    return _Rewriter(graph, opsets, target).rewritten(graph, {})


def explicit_copy(model: ModelProto, opsets: Mapping[str, int], target: Target) -> ModelProto:
    """A model that keeps the precision of each node when its neighbours are changed."""
    nodes, model = with_explicit_precision(model.graph, opsets, target), copy_of(model)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.doc_string = _EXPLICIT
    return model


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
    def __init__(self, graph: GraphProto, opsets: Mapping[str, int], target: Target) -> None:
        self._opsets, self._release = opsets, target.release
        self._with_kernel = {
            (domain, op)
            for domain, op, first, last in target.half_kernels or ()
            if first <= opsets.get(domain, 0) <= last
        }
        self._with_kernel.add(("", "AffineGrid"))  # The nodes that stand in for it use float16.
        by_definition = {
            op
            for op, valid in _DEFINED_AT.items()
            if target.half_kernels and opsets[""] in valid and ("", op) not in self._with_kernel
        }
        self._inlined = by_definition & {*_SAFE_IN_HALVES} if target.portable else by_definition
        self._whole = by_definition & {*_EXPONENTIAL}
        self._taken = defined(graph) | inner_names(graph.node)

    def rewritten(self, graph: GraphProto, outer: Mapping[str, int]) -> list[NodeProto]:
        """A value keeps its name in float16, and has a second one in float32."""
        types = self._types(graph, graph.node, outer)
        nodes = [each for node in graph.node for each in self._as_run(node, types)]
        if len(nodes) > len(graph.node):
            types = self._types(graph, nodes, outer)
        returned = {y.name for y in graph.output}
        halves = {name for name, kind in types.items() if kind == _HALF}
        wide = self._in_single_precision(nodes, returned, types, halves)
        singles: dict[str, str] = {}
        added: set[str] = set()  # The results of the casts that onnxruntime adds.
        result = []

        def convert(x: str, y: str, to: int, label: str = "") -> None:
            result.append(helper.make_node("Cast", [x], [y], label or None, to=to))
            types[y] = to
            added.add(y)

        for index, original in enumerate(nodes):
            node = NodeProto()
            node.CopyFrom(original)
            for body in subgraphs(node):
                inner = self.rewritten(body, types)
                del body.node[:]
                body.node.extend(inner)
            if index not in wide or node.op_type in self._whole:
                result.append(node)
                continue
            for name in node.input:
                if name in halves and name not in singles:
                    singles[name] = self._name(name)
                    convert(name, singles[name], _SINGLE)
            made = {name: self._name(name) for name in node.output if name in halves}
            node.name = node.name or next(filter(None, node.output))
            node.input[:] = [singles.get(name, name) for name in node.input]
            node.output[:] = [made.get(name, name) for name in node.output]
            for attribute in node.attribute:
                if attribute.name in _TYPE_ATTRIBUTES and attribute.i == _HALF:
                    attribute.i = _SINGLE
            result.append(node)
            for name, single in made.items():
                types[single] = _SINGLE
                convert(single, name, _HALF, f"{name}~rounded")
        return _CastChains(result, types, added, returned, self._release).shortened()

    def _as_run(self, node: NodeProto, types: Mapping[str, int]) -> Iterator[NodeProto]:
        """A node, or the nodes of its definition."""
        op, body, names = operator_of(node, self._opsets), None, [*filter(None, node.input)]
        is_half = all(map(types.get, names)) and any(types[name] == _HALF for name in names)
        if is_half and not op.domain and op.op in self._inlined:
            given = [Tensor(n, helper.tensor_dtype_to_np_dtype(types[n]), ()) for n in names]
            body = function_body(op, node, given)
        if not body:
            yield node
            return
        ends = (value.name for value in (*body.input, *body.output))
        renamed = dict(zip(ends, (*names, node.output[0]), strict=True))
        for index, inner in enumerate(body.node):
            inner.name += f"~{index}" if index else ""
            for name in {*inner.output} - renamed.keys():
                renamed[name] = self._name(node.output[0], name)
            inner.input[:] = [renamed.get(name, name) for name in inner.input]
            inner.output[:] = [renamed[name] for name in inner.output]
            yield inner

    def _in_single_precision(
        self,
        nodes: Sequence[NodeProto],
        returned: Set[str],
        types: Mapping[str, int],
        halves: set[str],
    ) -> set[int]:
        """The indices of the nodes that run in float32. One with unknown types is left as it is."""
        makers: dict[str, int] = {}
        # For each node, those that read its float16 results.
        readers: defaultdict[int | None, set[int]] = defaultdict(set)
        casts = {index for index, node in enumerate(nodes) if node.op_type in _CASTS}
        copies, lacking = set(), set()
        # Of a list of inputs or outputs, onnxruntime looks only at the first.
        later_parts = {y for node in nodes if node.op_type == "Split" for y in node.output[1:]}
        for index, node in enumerate(nodes):
            read = node.input[:1] if index in casts else reads(node)
            if node.op_type in _COPYING and halves.issuperset([*read, *node.output]):
                copies.add(index)  # The optimiser drops it, so its neighbours meet.
                if node.input[0] in later_parts:
                    later_parts.add(node.output[0])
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
        unseen = later_parts & {nodes[index].output[0] for index in copies}
        returning, wide = {*map(makers.get, returned - unseen)}, set[int]()
        for index, node in enumerate(nodes):
            names = [*filter(None, node.input), *filter(None, node.output)]
            if halves.isdisjoint(names) or any(subgraphs(node)) or not all(map(types.get, names)):
                continue
            op = operator_of(node, self._opsets)
            first = node.input[: len(op.schema.inputs)] if op.schema else node.input
            made = makers.keys() & node.input
            before = {makers[name] for name in made & halves.intersection(first)}
            is_lone = (before - wide) | readers[index] <= lacking and index not in returning
            is_lone &= not halves.isdisjoint(node.output)  # A quantiser reads float16.
            is_fed = made if node.op_type == "DequantizeLinear" else made & halves
            if index in lacking or (is_lone and is_fed and op.rule):
                wide.add(index)
        return wide - casts - copies

    def _lacks_kernel(self, node: NodeProto) -> bool:
        """Whether a node surely has no float16 kernel. A custom operator may have any."""
        op = operator_of(node, self._opsets)
        return bool(op.schema or op.rule) and (op.domain, op.op) not in self._with_kernel

    def _types(
        self, graph: GraphProto, nodes: Sequence[NodeProto], outer: Mapping[str, int]
    ) -> dict[str, int]:
        """The element type of each tensor that `graph` can read, or 0 where it is not known."""
        declared = (*graph.value_info, *graph.output, *graph.input)
        types = {value.name: value.type.tensor_type.elem_type for value in declared}
        types |= outer
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        sequences: dict[str, TypeProto] = {}
        for node in nodes:
            op = operator_of(node, self._opsets)
            given = {name: types.get(name, 0) for name in reads(node)}
            facts = {n: Opaque(n, sequences.get(n) or _tensor_type(given[n])) for n in given}
            inferred = infer(op, node, facts, SizeNames(), self._opsets)
            sequences |= {n: kind for n, kind in inferred.items() if kind.HasField("sequence_type")}
            found = {name: kind.tensor_type.elem_type for name, kind in inferred.items()}
            if op.rule and not op.schema and Trait.QUANTIZES not in op.traits:
                found = _own_results(node, [types.get(name, 0) for name in node.input])
            types |= {name: kind for name, kind in found.items() if name and kind}
        return types

    def _name(self, name: str, role: str = "single") -> str:
        name += f"~{role}"
        while name in self._taken:
            name += "~"
        self._taken.add(name)
        return name


class _CastChains:
    """Shortens chains of casts as onnxruntime does, and in its order, which decides what rounds."""

    def __init__(
        self,
        nodes: list[NodeProto],
        types: Mapping[str, int],
        added: Set[str],
        returned: Set[str],
        release: tuple[int, ...],
    ) -> None:
        self._nodes, self._types, self._added, self._release = nodes, types, added, release
        self._copied: dict[str, str] = {}
        self._readers: defaultdict[str, list[NodeProto]] = defaultdict(list)
        for node in nodes:
            kinds = {types.get(name, 0) for name in (*node.input, *node.output)}
            if node.op_type in _COPYING and len(kinds) == 1 and all(kinds):
                self._copied[node.output[0]] = node.input[0]
                continue
            for name in node.input[:1] if node.op_type in _CASTS else reads(node):
                self._readers[self._source(name)].append(node)
        self._returned, self._kept = {*map(self._source, returned)}, returned

    def shortened(self) -> list[NodeProto]:
        casts = [n for n in self._nodes if self._is_cast(n) and n.output[0] not in self._copied]
        casts.sort(key=lambda node: (node.output[0] in self._added, node.op_type != "Cast"))
        for node in filter(self._is_cast, casts):
            self._bypass(node)
        needed, live = {*self._kept}, []
        for node in reversed(self._nodes):
            if node.op_type not in _CASTS + _COPYING or node.output[0] in needed:
                node.input[:] = [self._source(n) if n in self._added else n for n in node.input]
                needed.update(reads(node))
                live.append(node)
        return live[::-1]

    def _bypass(self, first: NodeProto) -> None:
        """Cancel each cast that undoes `first`, and drop `first` if only casts read it."""
        x, y, types = self._source(first.input[0]), first.output[0], self._types
        after = [*filter(self._is_cast, self._readers[y])]
        kinds = {types[x], types[y], *(types[node.output[0]] for node in after)}
        if _HALF not in kinds or types[y] not in _FLOATS:
            return
        widened = [node.output[0] for node in after if node.output[0] not in self._added]
        rounds = y not in self._added and self._loses(x, y)
        if rounds and any(self._loses(z, y) for z in widened):
            return  # The model itself asks for this rounding.
        is_dropped = bool(after) and after == self._readers[y] and y not in self._returned
        if is_dropped and rounds and TensorProto.BOOL in map(types.get, widened):
            is_dropped = self._release < _ROUNDS_BEFORE_BOOL
        for node in after:
            z = node.output[0]
            if types[z] == types[x] and z not in self._kept:
                node.CopyFrom(helper.make_node("Identity", [x], [z], node.name))
                self._copied[z] = x
                self._returned |= {x} if z in self._returned else set()
                self._readers[x] += self._readers[z]
            elif is_dropped:
                node.input[0] = x
                self._readers[x].append(node)
        if is_dropped:
            self._readers[x].remove(first)

    def _is_cast(self, node: NodeProto) -> bool:
        ends = (*node.input[:1], *node.output)
        return node.op_type in _CASTS and all(self._types.get(name) in _NUMBERS for name in ends)

    def _loses(self, x: str, y: str) -> bool:
        source, result = (helper.tensor_dtype_to_np_dtype(self._types[name]) for name in (x, y))
        return not np.can_cast(source, result)

    def _source(self, name: str) -> str:
        while name in self._copied:
            name = self._copied[name]
        return name


def _own_results(node: NodeProto, given: Sequence[int]) -> dict[str, int]:
    """The types of the results of one of onnxruntime's own operators, if it works in float16."""
    op, inputs = node.op_type, dict(enumerate(given))
    if inputs.get(_TYPED_BY.get(op, 0)) != _HALF:
        return {}
    others = _OTHER_RESULTS.get(op, {})
    if op in _WITH_TYPED_STATE and inputs.get(3):
        others = dict.fromkeys((1, 2), inputs[3])
    return {name: others.get(index, _HALF) for index, name in enumerate(node.output)}


def _tensor_type(kind: int) -> TypeProto:
    return helper.make_tensor_type_proto(kind, None) if kind else TypeProto()
