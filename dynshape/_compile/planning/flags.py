"""The outputs that a static graph has for the executor's checks, beside those of the model."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from dynshape._compile.ir.facts import FLOAT32, DType
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._plan.pieces import LARGEST_QUERY

_PLAIN = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.INT64)


def add_nan_flag(
    static: GraphProto,
    name: str,
    watched: Mapping[str, DType],
    scores: Collection[str],
    numbers: Iterator[int],
) -> None:
    """Add the sum of the means of the `watched` tensors. Plain sums could overflow."""
    flag = _Flag(name, numbers)
    flag.add_means(static, watched, scores, [] if watched else flag.unknown_zero(static))
    static.node[-1].output[0] = static.output[-1].name = name


def add_largest_query(
    static: GraphProto, queries: Sequence[str | None], numbers: Iterator[int]
) -> None:
    """Add the largest magnitude in these tensors. It is infinite if a repair replaced one."""
    emit = partial(_Flag(LARGEST_QUERY, numbers).emit, static)
    present = {x.name for x in static.input} | {y for node in static.node for y in node.output}
    most = least = emit("Constant", value=_number(0 if present.issuperset(queries) else np.inf))
    for name in (name for name in queries if name and name in present):
        x = emit("Abs", emit("Flatten", emit("Cast", name, to=TensorProto.FLOAT), axis=0))
        x = emit("Where", emit("Greater", x, least), x, least)  # The padding may hold NaN.
        most = emit("Max", most, emit("ReduceMax", x))
    emit("Identity", most)
    static.node[-1].output[0] = LARGEST_QUERY
    static.output.append(_declared(LARGEST_QUERY))


class _Flag:
    def __init__(self, label: str, numbers: Iterator[int]) -> None:
        self._names = (f"{label}{number}" for number in numbers)

    def emit(self, graph: GraphProto, op: str, *inputs: str, **attributes: Any) -> str:
        name = next(self._names)
        graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def unknown_zero(self, graph: GraphProto) -> list[str]:
        """A 0 that is made from an input, if one will do. OpenVINO refuses a constant output."""
        kinds = {x.name: x.type.tensor_type for x in graph.input}
        counts = {
            name: math.prod(each.dim_value for each in kind.shape.dim)
            for name, kind in kinds.items()
            if kind.elem_type in _PLAIN and kind.shape.dim
        }
        if not (name := min(filter(counts.get, counts), key=counts.__getitem__, default="")):
            return []
        emit = partial(self.emit, graph)
        first = emit("Constant", value=numpy_helper.from_array(np.zeros(1, np.int64)))
        x = emit("Gather", emit("Flatten", name, axis=0), first, axis=1)
        x = emit("Cast", x, to=TensorProto.FLOAT)
        return [emit("Cast", emit("Less", x, x), to=TensorProto.FLOAT)]

    def add_means(
        self,
        graph: GraphProto,
        watched: Mapping[str, DType],
        scores: Collection[str] | None = None,
        terms: Sequence[str] = (),
    ) -> None:
        """Give a graph one more output, from its last node: `terms` plus the means."""
        emit, own, terms = partial(self.emit, graph), dict(watched), list(terms)
        for node in graph.node[:]:
            made = (name for body in subgraphs(node) for name in _made_in(body))
            if inner := {name: own.pop(name) for name in made if name in own}:
                terms.append(emit("Identity", self._out_of(node, inner, graph)))
        for name, dtype in own.items():
            # OpenVINO cuts its graph at a scalar mean. After attention, that avoids a crash of
            # its compiler. Before a softmax and an IsNaN, it would join the parts into a cycle,
            # and in a subgraph, which names no `scores`, it would fail to compile.
            is_scalar = scores is not None and name not in scores
            mean = emit("Flatten", emit("ReduceMean", name, keepdims=int(not is_scalar)), axis=0)
            terms.append(mean if dtype == FLOAT32 else emit("Cast", mean, to=TensorProto.FLOAT))
        total = reduce(partial(emit, "Add"), terms or [emit("Constant", value=_number(0))])
        graph.output.append(_declared(total))

    def _out_of(self, node: NodeProto, watched: Mapping[str, DType], graph: GraphProto) -> str:
        """Have an If return the flag of its branch, or a loop carry the sum over its steps."""
        result = next(self._names)
        if node.op_type == "If":
            for body in subgraphs(node):
                self.add_means(body, {n: watched[n] for n in _made_in(body) if n in watched})
            node.output.append(result)
            return result
        (body,), start, carried = subgraphs(node), _number(0), next(self._names)
        start.name = next(self._names)
        graph.initializer.append(start)
        self.add_means(body, watched, terms=[carried])
        is_loop = node.op_type == "Loop"  # It first takes a count and a condition.
        node.input.insert(2 * is_loop, start.name)
        body.input.insert(2 * is_loop, _declared(carried))
        body.output.insert(int(is_loop), body.output.pop())
        node.output.insert(0, result)
        return result


def _made_in(graph: GraphProto) -> Iterator[str]:
    return (name for node in all_nodes(graph.node) for name in node.output)


def _number(value: float) -> TensorProto:
    return numpy_helper.from_array(np.full((1, 1), value, FLOAT32))


def _declared(name: str) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1])
