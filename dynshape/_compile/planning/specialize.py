"""From a stage to an ONNX graph: a static one for a bucket, or a dynamic one for the CPU."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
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
from dynshape._compile.ir.program import Body, Step, Verbatim, live, nested
from dynshape._compile.ir.registry import MICROSOFT, operator
from dynshape._compile.passes import Fact, Graph, Host, Opaque, Program, Tensor
from dynshape._compile.passes.trust import without_idle_probes
from dynshape._compile.planning.flags import add_largest_query, add_nan_flag
from dynshape._compile.planning.off_device import kept_off_device
from dynshape._compile.rules.fusions import keep_from_lossy_fusions
from dynshape._compile.rules.qdq import regrouped
from dynshape._compile.rules.standard.branches import TracedCondition
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._plan.values import EXACT_IN_SINGLE
from dynshape._sizes import Expr, Point, all_dims, at_bucket


def specialize(
    graph: Graph, program: Program, bucket: Mapping[str, int], queries: Sequence[str] = ()
) -> ModelProto:
    """The static graph of one bucket. Its large weights are stubs of the model's.

    `queries` are as `Proof.queries`.
    """
    program = kept_off_device(graph, program, bucket)
    program = regrouped(program, graph.target, graph.opsets[""], bucket)
    program = without_idle_probes(program, Point(bucket))
    writer = _NodeWriter(graph, program, Point(bucket))
    model = _shell(graph, program.needed - program.inputs.keys())
    if MICROSOFT not in graph.opsets and any(s.domain == MICROSOFT for s in nested(program.steps)):
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    static = model.graph
    static.initializer.extend(program.literals)
    static.input.extend(writer.value_info(name, fact) for name, fact in program.inputs.items())
    for formula in program.size_tensors:
        array = formula.evaluate(writer.point)
        if formula.is_input:
            kind = helper.np_dtype_to_tensor_dtype(formula.dtype)
            static.input.append(helper.make_tensor_value_info(formula.name, kind, array.shape))
        else:
            static.initializer.append(numpy_helper.from_array(array, formula.name))
    static.node.extend(writer.nodes(program.steps))
    for name, fact in program.outputs.items():
        if writer.name(fact.name) != name:
            static.node.append(writer.copy(fact, name))
        static.output.append(writer.value_info(name, fact))
    writer.add_flags(static, program, queries)
    facts = {writer.name(name): fact for name, fact in program.tensors.items()}
    if graph.target.misselects and any(type(x) is Tensor and x.rank == 5 for x in facts.values()):
        writer.expand_choices(model, program)
    if graph.target.misgathers and any(n.op_type == "Gather" for n in all_nodes(static.node)):
        writer.flatten_indices(static, writer.shapes(model, program))
    keep_from_lossy_fusions(model, graph.model, graph.has_new_casts, graph.target, facts)
    return model


def host_model(graph: Graph, stage: Host) -> ModelProto:
    """The nodes of a host stage, for any size."""
    read = {name for node in stage.nodes for name in reads(node)} | stage.outputs.keys()
    model = _shell(graph, read - stage.inputs.keys())
    model.graph.node.extend(stage.nodes)
    model.graph.input.extend(_dynamic(graph, name, fact) for name, fact in stage.inputs.items())
    model.graph.output.extend(_dynamic(graph, name, fact) for name, fact in stage.outputs.items())
    for formula in stage.sizes:
        if all_dims(formula.elements):
            kind = helper.np_dtype_to_tensor_dtype(formula.dtype)
            shape = [Point({})(size) for size in formula.shape]
            model.graph.input.append(helper.make_tensor_value_info(formula.name, kind, shape))
        else:
            array = formula.evaluate(Point({}))
            model.graph.initializer.append(numpy_helper.from_array(array, formula.name))
    keep_from_lossy_fusions(model, graph.model, graph.has_new_casts, None, {})
    return model


def whole_model(graph: Graph) -> ModelProto:
    """All nodes, for any size. In a branch, the If no longer keeps the optimiser from fusing."""
    if (model := graph.model.proto) is not graph.model.original:
        model = copy_of(model)
        keep_from_lossy_fusions(model, graph.model, graph.has_new_casts, None, {})
    return model


def condition_model(like: ModelProto, condition: TracedCondition) -> ModelProto:
    """What an If tests, from the inputs that it reads and the results of its Shape nodes."""
    sizes = [
        helper.make_tensor_value_info(node.output[0], TensorProto.INT64, None)
        for node in condition.measured
    ]
    inputs, outputs = [*condition.values.values(), *sizes], [ValueInfoProto(name=condition.name)]
    graph = helper.make_graph(condition.nodes, "condition", inputs, outputs, condition.constants)
    return helper.make_model(graph, opset_imports=like.opset_import, ir_version=like.ir_version)


def _shell(graph: Graph, stored: Collection[str]) -> ModelProto:
    original = graph.model.proto
    model = ModelProto(ir_version=original.ir_version, producer_name="dynshape")
    model.opset_import.extend(helper.make_opsetid(*opset) for opset in graph.opsets.items())
    model.functions.extend(original.functions)
    model.graph.name = graph.proto.name or "model"
    model.graph.initializer.extend(t for t in graph.proto.initializer if t.name in stored)
    sparse = graph.proto.sparse_initializer
    model.graph.sparse_initializer.extend(t for t in sparse if t.values.name in stored)
    return model


def _dynamic(graph: Graph, name: str, fact: Fact) -> ValueInfoProto:
    if isinstance(fact, Tensor):
        kind = helper.np_dtype_to_tensor_dtype(fact.dtype)
        # ONNX takes a vector of unknown length for an empty one when it is used as a shape.
        shape = [None] * fact.rank if fact.value is None else fact.value.shape
        return helper.make_tensor_value_info(name, kind, shape)
    known = fact.type if fact.type.WhichOneof("value") else graph.declared.get(name, TypeProto())
    value = ValueInfoProto(name=name)
    if known.WhichOneof("value"):
        value.type.CopyFrom(known)
        _forget_sizes(value.type)
    return value


def _forget_sizes(kind: TypeProto) -> None:
    for dim in kind.tensor_type.shape.dim:
        dim.Clear()
    for container in ("sequence_type", "optional_type"):
        if kind.HasField(container):
            _forget_sizes(getattr(kind, container).elem_type)


class _NodeWriter:
    """Writes steps as ONNX nodes.

    Values get the user's names back, so a dump reads like the model.
    """

    def __init__(self, graph: Graph, program: Program, point: Point) -> None:
        self.point = point
        self._graph, self._watched = graph, program.watched
        self._node_names: Counter[str] = Counter()
        self._numbers = itertools.count()
        self._names: dict[str, str] = {}
        self._bodies: set[str] = set()  # The names of the subgraphs that padding reaches.
        sizes = {n for x in program.tensors.values() if isinstance(x, Tensor) for n in x.shape}
        self._rounds_positions = graph.target.narrows and any(
            self._number(size) > EXACT_IN_SINGLE for size in sizes
        )
        made = {name for step in program.steps for name in step.outputs}
        inner = {name: x for name, x in program.facts.items() if name not in program.outputs}
        for name, fact in (*program.outputs.items(), *inner.items()):
            if fact.name in made:
                self._names.setdefault(fact.name, name)

    def name(self, name: str) -> str:
        return self._names.get(name, name)

    def value_info(self, name: str, fact: Fact) -> ValueInfoProto:
        if isinstance(fact, Opaque):
            return _dynamic(self._graph, name, fact)
        kind = helper.np_dtype_to_tensor_dtype(fact.dtype)
        return helper.make_tensor_value_info(name, kind, [*map(self._number, fact.shape)])

    def copy(self, fact: Fact, name: str) -> NodeProto:
        return helper.make_node("Identity", [self.name(fact.name)], [name], self._unique(name))

    def nodes(self, steps: Iterable[Step]) -> Iterator[NodeProto]:
        for step in steps:
            node, x = self._node(step), step.facts[0] if step.facts else None
            is_ours = step.op == "Less" != step.origin.op
            if self._rounds_positions and is_ours and isinstance(x, Tensor) and not x.is_float:
                # A difference is exact, and so is its sign.
                gap, zero = (f"{node.output[0]}~{next(self._numbers)}~gap" for _ in range(2))
                value = numpy_helper.from_array(np.zeros((), x.dtype))
                yield helper.make_node("Constant", [], [zero], zero, value=value)
                yield helper.make_node("Sub", node.input, [gap], gap)
                node.input[:] = gap, zero
            yield node

    def _node(self, step: Step) -> NodeProto:
        # `fusions` finds a kernel of the model by its name, also if it came from a subgraph.
        is_own = step.claims.label and step.claims.op == step.op
        label = (step.claims.label if is_own else step.origin.name) + "/repair" * bool(step.repair)
        node = NodeProto(name=self._unique(label), op_type=step.op, domain=step.domain or None)
        node.input.extend(map(self.name, step.inputs))
        node.output.extend(map(self.name, step.outputs))
        node.attribute.extend(self._attribute(step, *pair) for pair in step.attributes.items())
        return node

    def add_flags(self, static: GraphProto, program: Program, queries: Sequence[str]) -> None:
        if program.nan_flag:
            needed = (program.tensors[name] for name in program.watched if name in program.needed)
            # The mean of an empty tensor is NaN.
            full = (x for x in needed if isinstance(x, Tensor) and all(map(self._number, x.shape)))
            # A loop or an If that nothing reads is dropped from a subgraph, with its probes.
            present = {y for node in all_nodes(static.node) for y in node.output}
            present |= {x.name for x in static.input} | {x.name for x in static.initializer}
            watched = {name: x.dtype for x in full if (name := self.name(x.name)) in present}
            scores = {self.name(step.inputs[0]) for step in program.steps if step.op == "Softmax"}
            add_nan_flag(static, program.nan_flag, watched, scores, self._numbers)
        if queries:
            facts = map(program.facts.get, queries)
            names = [self.name(x.name) if isinstance(x, Tensor) else None for x in facts]
            add_largest_query(static, names, self._numbers)

    def shapes(self, model: ModelProto, program: Program) -> dict[str, list[int]]:
        """They are inferred, since merging and quantising add steps that have no facts."""
        static, typed = model.graph, copy_of(model)
        facts = {self.name(name): fact for name, fact in program.tensors.items()}
        bodies = self._padded(all_nodes(typed.graph.node))
        for each in (typed.graph, *bodies):
            custom = {name for node in each.node if node.domain for name in node.output}
            each.value_info.extend(self.value_info(n, facts[n]) for n in custom & facts.keys())
        sizes = [t for t in static.initializer if t.data_type == t.INT64 and sum(t.dims) <= 8]
        for body in bodies:  # ONNX sees no outer constants.
            body.initializer.extend(sizes)
        inferred = shape_inference.infer_shapes(typed).graph
        shapes = {tensor.name: [*tensor.dims] for tensor in static.initializer}
        inner = (
            x for g in self._padded(all_nodes(inferred.node)) for x in (*g.input, *g.value_info)
        )
        for value in (*inner, *static.input, *inferred.value_info, *static.output):
            if (kind := value.type.tensor_type).HasField("shape"):
                shapes[value.name] = [each.dim_value for each in kind.shape.dim]
        return shapes

    def _padded(self, nodes: Iterable[NodeProto]) -> list[GraphProto]:
        return [body for node in nodes for body in subgraphs(node) if body.name in self._bodies]

    def flatten_indices(self, static: GraphProto, shapes: Mapping[str, list[int]]) -> None:
        """Gather along the last axis by a vector: in large tensors, QNN misreads other indices."""
        nodes = []
        for body in self._padded(static.node):
            self.flatten_indices(body, shapes)

        def reshape(x: str, y: str, sizes: Sequence[int]) -> NodeProto:
            name = f"{y}~{next(self._numbers)}~sizes"
            static.initializer.append(numpy_helper.from_array(np.array(sizes, np.int64), name))
            return helper.make_node("Reshape", [x, name], [y], self._unique(name))

        for node in static.node:
            nodes.append(node)
            if node.op_type != "Gather" or node.domain:
                continue
            x, indices = (shapes.get(name, [0]) for name in node.input)
            is_last = next((each.i for each in node.attribute), 0) in (-1, len(x) - 1)
            if is_last and all([*x, *indices]) and len(indices) > 1:
                flat, found = (f"{node.output[0]}~{next(self._numbers)}~flat" for _ in range(2))
                nodes.insert(-1, reshape(node.input[1], flat, [-1]))
                nodes.append(reshape(found, node.output[0], [*x[:-1], *indices]))
                node.input[1], node.output[0] = flat, found
        static.ClearField("node")
        static.node.extend(nodes)

    def expand_choices(self, model: ModelProto, program: Program) -> None:
        """Expand the operands of each Where of rank 5, so that none is broadcast along axis 0.

        A lower rank is no way out: onnxruntime raises it to move a Transpose past the Where.
        """
        static, shapes, nodes = model.graph, self.shapes(model, program), []

        def emit(op: str, x: str, *sizes: int) -> str:
            name = f"{x}~{next(self._numbers)}~rows"
            array = np.array(sizes, np.int64)
            static.initializer.append(numpy_helper.from_array(array, f"{name}~sizes"))
            nodes.append(helper.make_node(op, [x, f"{name}~sizes"], [name], name))
            return name

        def expanded(x: str, rows: int, rest: Sequence[int]) -> str:
            if (maker := dequantizers.get(x)) and max(rest) == 1:  # A fill must stay in its group.
                name = f"{x}~{next(self._numbers)}~rows"
                inputs = [expanded(maker.input[0], rows, rest), *maker.input[1:]]
                nodes.append(
                    helper.make_node(maker.op_type, inputs, [name], name, None, maker.domain)
                )
                return name
            # QNN cannot expand booleans of rank 5.
            return emit("Reshape", emit("Expand", emit("Reshape", x, 1, -1), rows, 1), rows, *rest)

        dequantizers = {n.output[0]: n for n in static.node if n.op_type == "DequantizeLinear"}
        for node in static.node:
            own = [shapes.get(name, [0]) for name in node.input] if node.op_type == "Where" else []
            own = [[1] * (5 - len(shape)) + shape for shape in own]
            rows = max((shape[0] for shape in own), default=0)
            for index, (first, *rest) in enumerate(own):
                if first == 1 < rows and all(rest) and max(map(len, own)) == 5:
                    node.input[index] = expanded(node.input[index], rows, rest)
            nodes.append(node)
        read = {name for node in nodes for name in reads(node)} | program.outputs.keys()
        unread = dequantizers.keys() - read
        static.ClearField("node")
        static.node.extend(node for node in nodes if node.output[0] not in unread)

    def _unique(self, label: str) -> str:
        count = self._node_names[label]
        self._node_names[label] += 1
        return self._unique(f"{label}~{count}") if count else label

    def _attribute(self, step: Step, name: str, value: Any) -> AttributeProto:
        if isinstance(value, AttributeProto):
            return value
        if isinstance(value, Body):
            return helper.make_attribute(name, self._body(value))
        if isinstance(value, Verbatim):
            return helper.make_attribute(name, self._verbatim(value))
        schema = operator(step.domain, step.op, self._graph.opsets[step.domain]).schema
        kind: Any = int(schema.attributes[name].type) if schema else None  # type: ignore[call-overload]
        value = [*map(self._number, value)] if isinstance(value, list) else self._number(value)
        if kind == AttributeProto.FLOAT:
            value = float(value)
        return helper.make_attribute(name, value, attr_type=kind)

    def _number(self, value: Any) -> Any:
        return self.point(at_bucket(value)) if isinstance(value, Expr) else value

    def _body(self, body: Body) -> GraphProto:
        steps, _ = live(body.steps, [*(output.name for output in body.outputs), *self._watched])
        names = [f"{output.name}~{next(self._numbers)}~result" for output in body.outputs]
        nodes = [*self.nodes(steps), *map(self.copy, body.outputs, names)]
        self._bodies.add(name := f"body~{next(self._numbers)}")
        return helper.make_graph(
            nodes,
            name,
            [self.value_info(x.name, x) for x in body.inputs],
            [*map(self.value_info, names, body.outputs)],
        )

    def _verbatim(self, verbatim: Verbatim) -> GraphProto:
        graph = GraphProto()
        graph.CopyFrom(verbatim.graph)
        names = {old: self.name(new) for old, new in verbatim.captures.items()}
        nodes: Sequence[NodeProto] = list(all_nodes(graph.node))
        for node in nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
        for inner in (graph, *(each for node in nodes for each in subgraphs(node))):
            for output in inner.output:
                output.name = names.get(output.name, output.name)
        return graph
