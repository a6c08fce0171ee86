"""The means to change a finished static graph, and to keep its quantised groups whole."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
    numpy_helper,
    shape_inference,
)

from dynshape._compile.ir.inference import reads
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes, subgraphs

_GROUPED = {TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16}


class Insert(NamedTuple):
    """A node that reads `copies` of one tensor, and then `constants`."""

    op: str
    constants: Sequence[Sequence[int]] = ()
    copies: int = 1
    axis: int | None = None


class Editor:
    """`bodies` names the subgraphs that padding reaches. `known` has what ONNX cannot infer."""

    def __init__(
        self,
        model: ModelProto,
        bodies: Collection[str],
        known: Mapping[str, ValueInfoProto],
        numbers: Iterator[int],
    ) -> None:
        self._model, self._bodies, self._known, self._numbers = model, bodies, known, numbers

    def _after(self, graph: GraphProto, nodes: list[NodeProto], x: str, *steps: Insert) -> str:
        """Add to `nodes` the `steps` from `x`. A quantised node still reads a DequantizeLinear."""
        if not steps:
            return x
        rank, maker = len(self._shapes[x]), self._dequantizers.get(x)

        def emit(op: str, *inputs: str, domain: str | None = None, axis: int | None = None) -> str:
            name = self._name(x)
            nodes.append(helper.make_node(op, inputs, [name], name, None, domain, axis=axis))
            return name

        def converted(op: str, source: str, like: NodeProto) -> str:
            axis = next((each.i for each in like.attribute if each.name == "axis"), 1) % rank - rank
            form = axis if self._is_by_channel(like) else None
            return emit(op, source, *like.input[1:], domain=like.domain or None, axis=form)

        is_weight = maker is not None and maker.input[0] in self._stored
        if maker and not is_weight and self._is_by_channel(maker):
            maker = None  # QNN takes a scale for each channel only for weights.
        y = maker.input[0] if maker and is_weight else x
        for step in steps:
            constants = (self._constant(graph, x, each) for each in step.constants)
            y = emit(step.op, *[y] * step.copies, *constants, axis=step.axis)
            if maker and not is_weight:
                y = converted("DequantizeLinear", converted("QuantizeLinear", y, maker), maker)
        if maker and is_weight:
            y = converted("DequantizeLinear", y, maker)
        if maker:
            self._dequantizers[y] = nodes[-1]
        return y

    def _is_by_channel(self, dequantizer: NodeProto) -> bool:
        return math.prod(self._shapes.get(dequantizer.input[1], [])) > 1

    def _run_at(self, nodes: list[NodeProto], node: NodeProto, sizes: Sequence[int]) -> None:
        """Add to `nodes` a node that keeps its operand's shape, with a Reshape on each side."""
        graph, x, y = self._model.graph, node.input[0], node.output[0]
        if (maker := self._dequantizers.get(x)) and self._is_by_channel(maker):
            nodes.append(node)  # Its scales would lose their axis.
            return
        node.input[0] = self._after(graph, nodes, x, Insert("Reshape", [sizes]))
        node.output[0] = self._name(y)
        nodes += [node, self._shaped(graph, "Reshape", node.output[0], y, self._shapes[x])]

    @cached_property
    def _stored(self) -> dict[str, int]:
        return {each.name: each.data_type for each in self._model.graph.initializer}

    @cached_property
    def _dequantizers(self) -> dict[str, NodeProto]:
        """Those that can be in a group, by their results. A zero point shows the type too."""
        graph = self._model.graph
        return {
            node.output[0]: node
            for scope in (graph, *self._padded(all_nodes(graph.node)))
            for node in scope.node
            if node.op_type == "DequantizeLinear"
            and not any(each.name == "block_size" and each.i for each in node.attribute)
            and not _GROUPED.isdisjoint(map(self._stored.get, node.input[::2]))
        }

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        stored = {tensor.name: [*tensor.dims] for tensor in self._model.graph.initializer}
        kinds = (pair for pair in self._types.items() if pair[1].HasField("shape"))
        return stored | {name: [n.dim_value for n in kind.shape.dim] for name, kind in kinds}

    @cached_property
    def _types(self) -> dict[str, TypeProto.Tensor]:
        """They are inferred, since merging and quantising add steps that have no facts."""
        graph, typed = self._model.graph, copy_of(self._model)
        bodies = self._padded(all_nodes(typed.graph.node))
        for each in (typed.graph, *bodies):
            custom = {name for node in each.node if node.domain for name in node.output}
            each.value_info.extend(self._known[name] for name in custom & self._known.keys())
        sizes = [t for t in graph.initializer if t.data_type == t.INT64 and sum(t.dims) <= 8]
        for body in bodies:  # ONNX sees no outer constants.
            body.initializer.extend(sizes)
        inferred = shape_inference.infer_shapes(typed).graph
        inner = (
            x for g in self._padded(all_nodes(inferred.node)) for x in (*g.input, *g.value_info)
        )
        values = (*inner, *graph.input, *inferred.value_info, *graph.output)
        return {value.name: value.type.tensor_type for value in values}

    def _padded(self, nodes: Iterable[NodeProto]) -> list[GraphProto]:
        return [body for node in nodes for body in subgraphs(node) if body.name in self._bodies]

    def _name(self, like: str) -> str:
        return f"{like}~{next(self._numbers)}~reshaped"

    def _shaped(
        self, graph: GraphProto, op: str, x: str, y: str, sizes: Sequence[int]
    ) -> NodeProto:
        name = self._constant(graph, y, sizes)
        return helper.make_node(op, [x, name], [y], name)

    def _constant(self, graph: GraphProto, like: str, values: Any, dtype: Any = np.int64) -> str:
        name = self._name(like)
        graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name


def replace_nodes(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    """Give `graph` these nodes, less each DequantizeLinear that is no longer read."""
    if len(nodes) > len(graph.node):
        read = {name for node in nodes for name in reads(node)} | {y.name for y in graph.output}
        graph.ClearField("node")
        graph.node.extend(
            node for node in nodes if node.op_type != "DequantizeLinear" or node.output[0] in read
        )
