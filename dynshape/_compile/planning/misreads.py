"""Changes to a finished graph, for forms that QNN misreads at some shapes with no error.

The shapes are inferred, since merging and quantising add steps that have no facts.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
    shape_inference,
)

from dynshape._compile.ir.inference import reads
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes, subgraphs

_GROUPED = {TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16}
_SPREADING = {"Add", "Expand", "Mul", "Sum"}  # QNN runs an Expand as a Mul.
# QNN hands no exchange of axes on through these.
_RESTORING = {"Conv", "Einsum", "Equal", "Gather", "Gemm", "Greater", "Less", "MatMul", "Softmax"}


class Misreads:
    """`bodies` names the subgraphs that padding reaches. `known` has what ONNX cannot infer."""

    def __init__(
        self,
        model: ModelProto,
        bodies: Collection[str],
        known: Mapping[str, ValueInfoProto],
        numbers: Iterator[int],
    ) -> None:
        self._model, self._bodies, self._known, self._numbers = model, bodies, known, numbers

    def flatten_indices(self, graph: GraphProto) -> None:
        """Gather by a vector along the last axis, or into five axes.

        Otherwise QNN misreads large tensors in the first case, and may fail in the second.
        """
        nodes = []
        for body in self._padded(graph.node):
            self.flatten_indices(body)
        for node in graph.node:
            nodes.append(node)
            if node.op_type != "Gather" or node.domain:
                continue
            x, indices = (self._shapes.get(name, [0]) for name in node.input)
            axis = next((each.i for each in node.attribute), 0) % max(len(x), 1)
            sizes = [*x[:axis], *indices, *x[axis + 1 :]]
            if (axis == len(x) - 1 or len(sizes) == 5) and all([*x, *indices]) and len(indices) > 1:
                flat, found = self._name(node.input[1]), self._name(node.output[0])
                nodes.insert(-1, self._shaped(graph, "Reshape", node.input[1], flat, [-1]))
                nodes.append(self._shaped(graph, "Reshape", found, node.output[0], sizes))
                node.input[1], node.output[0] = flat, found
        graph.ClearField("node")
        graph.node.extend(nodes)

    def expand_choices(self) -> None:
        """Expand the operands of each Where of rank 5, so that none is broadcast along axis 0.

        A lower rank is no way out: onnxruntime raises it to move a Transpose past the Where.
        """
        graph, shapes, nodes = self._model.graph, self._shapes, []

        def emit(op: str, x: str, *sizes: int) -> str:
            nodes.append(self._shaped(graph, op, x, name := self._name(x), sizes))
            return name

        def expanded(x: str, rows: int, rest: Sequence[int]) -> str:
            if (maker := dequantizers.get(x)) and max(rest) == 1:  # A fill must stay in its group.
                name = self._name(x)
                inputs = [expanded(maker.input[0], rows, rest), *maker.input[1:]]
                nodes.append(
                    helper.make_node(maker.op_type, inputs, [name], name, None, maker.domain)
                )
                return name
            # QNN cannot expand booleans of rank 5.
            return emit("Reshape", emit("Expand", emit("Reshape", x, 1, -1), rows, 1), rows, *rest)

        dequantizers = {n.output[0]: n for n in graph.node if n.op_type == "DequantizeLinear"}
        for node in graph.node:
            own = [shapes.get(name, [0]) for name in node.input] if node.op_type == "Where" else []
            own = [[1] * (5 - len(shape)) + shape for shape in own]
            rows = max((shape[0] for shape in own), default=0)
            for index, (first, *rest) in enumerate(own):
                if first == 1 < rows and all(rest) and max(map(len, own)) == 5:
                    node.input[index] = expanded(node.input[index], rows, rest)
            nodes.append(node)
        _replace_nodes(graph, nodes)

    def expand_factors(self, graph: GraphProto) -> None:
        """Expand the second factor of each product that has several matrices, but not one each.

        Examples are keys that all heads share, and positions that all rows share. QNN reads past
        their end if the first factor has 16 or 24 rows, though not if it has 13 or 17.
        """
        for body in self._padded(graph.node):
            self.expand_factors(body)
        stored, nodes = {each.name: each.data_type for each in self._model.graph.initializer}, []
        dequantizers = {n.output[0]: n for n in graph.node if n.op_type == "DequantizeLinear"}

        def expanded(x: str, sizes: Sequence[int]) -> str:
            nodes.append(self._shaped(graph, "Expand", x, name := self._name(x), sizes))
            self._shapes[name] = [*sizes]
            return name

        def in_group(x: str, sizes: Sequence[int]) -> str:
            """Like `expanded`, but a quantised product still reads a DequantizeLinear."""
            if not (maker := dequantizers.get(x)):
                return expanded(x, sizes)
            form = {each.name: each.i for each in maker.attribute}
            kinds = {stored.get(name) for name in maker.input[::2]}  # With the zero point's.
            if form.get("block_size") or kinds.isdisjoint(_GROUPED):
                return expanded(x, sizes)
            rank, grid = len(self._shapes[x]), maker.input[1:]

            def converted(op: str, source: str) -> str:
                name, axis = self._name(x), form.get("axis", 1) % rank - rank
                nodes.append(
                    helper.make_node(op, [source, *grid], [name], name, None, maker.domain)
                )
                self._shapes[name] = [*sizes]
                if math.prod(self._shapes.get(grid[0], [])) > 1:  # A scale for each channel.
                    nodes[-1].attribute.append(helper.make_attribute("axis", axis))
                return name

            if maker.input[0] in stored:
                return converted("DequantizeLinear", expanded(maker.input[0], sizes))
            return converted("DequantizeLinear", converted("QuantizeLinear", expanded(x, sizes)))

        for node in graph.node:
            if (batch := self._batch(node)) and 0 not in (own := self._shapes[node.input[1]]):
                is_short = 1 < math.prod(own[:-2]) < math.prod(batch)
                # Weights in floats are read rightly, if only leading axes repeat them.
                rest = own[next((i for i, size in enumerate(own) if size > 1), 0) : -2]
                if is_short and not (node.input[1] in stored and rest == batch[-len(rest) :]):
                    node.input[1] = in_group(node.input[1], [*batch, *own[-2:]])
                    if node.op_type == "Einsum":
                        a, b, y = _terms(node)
                        node.attribute[0].s = f"{a},{y[:-2]}{b[-2:]}->{y}".encode()
            nodes.append(node)
        _replace_nodes(graph, nodes)

    def flatten_matrices(self, graph: GraphProto) -> None:
        """Join the last two axes wherever one matrix is spread over several, as positions are.

        At sizes such as [2, 32, 64], QNN exchanges two axes to compute that. A later norm, or a
        product that broadcasts, then misreads the result. Only what reaches those is changed.
        """
        for body in self._padded(graph.node):
            self.flatten_matrices(body)
        reaching, nodes = set[str](), []
        for node in reversed(graph.node):
            is_handed_on = node.op_type not in _RESTORING and reaching.intersection(node.output)
            if is_handed_on or self._misreads_exchanged(node):
                reaching.update(node.input)

        def emit(op: str, x: str, *sizes: int) -> str:
            nodes.append(self._shaped(graph, op, x, name := self._name(x), sizes))
            return name

        for node in graph.node:
            is_exposed = node.op_type in _SPREADING and node.output[0] in reaching
            y = self._shapes.get(node.output[0], []) if is_exposed else []
            if len(y) < 3 or min(y[-3:]) < 2:
                nodes.append(node)
                continue
            data = node.input[:1] if node.op_type == "Expand" else node.input
            shapes = [([1] * len(y) + self._shapes.get(name, [0]))[-len(y) :] for name in data]
            if not all(map(all, [y, *shapes])) or [1, *y[-2:]] not in [x[-3:] for x in shapes]:
                nodes.append(node)
                continue
            for index, shape in enumerate(shapes):
                x, area = node.input[index], math.prod(shape[-2:])
                if 1 < area < math.prod(y[-2:]):
                    x, area = emit("Expand", x, *shape[:-2], *y[-2:]), math.prod(y[-2:])
                node.input[index] = emit("Reshape", x, *shape[:-2], area)
            if node.op_type == "Expand":
                flat = emit("Expand", node.input[0], *y[:-2], math.prod(y[-2:]))
                nodes.append(self._shaped(graph, "Reshape", flat, node.output[0], y))
            else:
                flat = self._name(node.output[0])
                nodes += [node, self._shaped(graph, "Reshape", flat, node.output[0], y)]
                node.output[0] = flat
        _replace_nodes(graph, nodes)

    def _misreads_exchanged(self, node: NodeProto) -> bool:
        """onnxruntime fuses a ReduceMean into a norm. A product with one matrix is safe."""
        if node.op_type == "ReduceMean" or re.search("(Layer|RMS)Normalization", node.op_type):
            return True
        if not self._batch(node):
            return False
        a, b = (self._shapes[name][:-2] for name in node.input)
        return a != b and math.prod(b) > 1

    def _batch(self, node: NodeProto) -> list[int]:
        """The leading axes of a product of matrices. For any other node there are none."""
        if node.op_type == "Einsum" and (terms := _terms(node)):
            a, b, y = (term[:-2] for term in terms)
            is_product = a == y and y.endswith(b) and {*y}.isdisjoint(terms[1][-2:])
        else:
            turned = any(each.i for each in node.attribute if each.name.startswith("transBatch"))
            is_product = node.op_type in ("MatMul", "FusedMatMul") and not turned
        if not is_product or not all(name in self._shapes for name in node.input):
            return []
        batches = [self._shapes[name][:-2] for name in node.input]
        return [*np.broadcast_shapes(*batches)] if all(map(all, batches)) else []

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        graph, typed = self._model.graph, copy_of(self._model)
        bodies = self._padded(all_nodes(typed.graph.node))
        for each in (typed.graph, *bodies):
            custom = {name for node in each.node if node.domain for name in node.output}
            each.value_info.extend(self._known[name] for name in custom & self._known.keys())
        sizes = [t for t in graph.initializer if t.data_type == t.INT64 and sum(t.dims) <= 8]
        for body in bodies:  # ONNX sees no outer constants.
            body.initializer.extend(sizes)
        inferred = shape_inference.infer_shapes(typed).graph
        shapes = {tensor.name: [*tensor.dims] for tensor in graph.initializer}
        inner = (
            x for g in self._padded(all_nodes(inferred.node)) for x in (*g.input, *g.value_info)
        )
        for value in (*inner, *graph.input, *inferred.value_info, *graph.output):
            if (kind := value.type.tensor_type).HasField("shape"):
                shapes[value.name] = [each.dim_value for each in kind.shape.dim]
        return shapes

    def _padded(self, nodes: Iterable[NodeProto]) -> list[GraphProto]:
        return [body for node in nodes for body in subgraphs(node) if body.name in self._bodies]

    def _name(self, like: str) -> str:
        return f"{like}~{next(self._numbers)}~reshaped"

    def _shaped(
        self, graph: GraphProto, op: str, x: str, y: str, sizes: Sequence[int]
    ) -> NodeProto:
        name = self._name(y)
        graph.initializer.append(numpy_helper.from_array(np.array(sizes, np.int64), name))
        return helper.make_node(op, [x, name], [y], name)


def _terms(einsum: NodeProto) -> tuple[str, ...]:
    """The labels of two operands and a result, if all are letters and none repeats in a term."""
    match = re.fullmatch(r"(\w+),(\w+)->(\w+)", einsum.attribute[0].s.decode().replace(" ", ""))
    terms = match.groups() if match else ()
    return terms if all(len({*term}) == len(term) for term in terms) else ()


def _replace_nodes(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    """Give `graph` these nodes, less each DequantizeLinear that is no longer read."""
    if len(nodes) > len(graph.node):
        read = {name for node in nodes for name in reads(node)} | {y.name for y in graph.output}
        graph.ClearField("node")
        graph.node.extend(
            node for node in nodes if node.op_type != "DequantizeLinear" or node.output[0] in read
        )
