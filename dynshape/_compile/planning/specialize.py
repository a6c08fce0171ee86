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
)

from dynshape._compile.ir.inference import reads
from dynshape._compile.ir.program import Body, Step, Verbatim, live, nested
from dynshape._compile.ir.registry import MICROSOFT, operator
from dynshape._compile.passes import Fact, Graph, Host, Opaque, Program, Tensor
from dynshape._compile.passes.trust import without_idle_probes
from dynshape._compile.planning.flags import add_largest_query, add_nan_flag
from dynshape._compile.planning.misreads import Misreads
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
    model = _written(graph, program, writer)
    writer.add_flags(model.graph, program, queries)
    facts = {writer.name(name): fact for name, fact in program.tensors.items()}
    if graph.target.misreads:
        writer.avoid_misreads(model, facts)
    keep_from_lossy_fusions(model, graph.model, graph.has_new_casts, graph.target, facts)
    return model


def size_model(graph: Graph, program: Program, bucket: Mapping[str, int]) -> ModelProto:
    """The size graph of one bucket, for the CPU."""
    model = _written(graph, program, _NodeWriter(graph, program, Point(bucket)))
    keep_from_lossy_fusions(model, graph.model, graph.has_new_casts, None, {})
    return model


def _written(graph: Graph, program: Program, writer: "_NodeWriter") -> ModelProto:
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
            # A probe may be idle, or be dropped with a loop that nothing in its subgraph reads.
            present = {y for node in all_nodes(static.node) for y in node.output}
            present |= {x.name for x in static.input} | {x.name for x in static.initializer}
            facts = (
                program.tensors[name] for name in program.watched if self.name(name) in present
            )
            # The mean of an empty tensor is NaN.
            full = (x for x in facts if isinstance(x, Tensor) and all(map(self._number, x.shape)))
            watched = {self.name(x.name): x.dtype for x in full}
            scores = {self.name(step.inputs[0]) for step in program.steps if step.op == "Softmax"}
            add_nan_flag(static, program.nan_flag, watched, scores, self._numbers)
        if queries:
            found = map(program.facts.get, queries)
            names = [self.name(x.name) if isinstance(x, Tensor) else None for x in found]
            add_largest_query(static, names, self._numbers)

    def avoid_misreads(self, model: ModelProto, facts: Mapping[str, Fact]) -> None:
        nodes = all_nodes(model.graph.node)
        custom = {name for node in nodes if node.domain for name in node.output} & facts.keys()
        known = {name: self.value_info(name, facts[name]) for name in custom}
        Misreads(model, self._bodies, known, self._numbers).avoid_all()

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
