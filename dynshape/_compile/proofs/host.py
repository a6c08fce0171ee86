"""The host graph of a proof: the model's own nodes for masks and positions, and a few more."""

from collections.abc import Collection, Hashable, Iterable
from itertools import count, filterfalse
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from dynshape._compile.ir.facts import INT64, DType
from dynshape._compile.ir.inference import reads
from dynshape._compile.proofs.flow import Flow, kind_of
from dynshape._plan.pieces import HostGraph
from dynshape._plan.values import SizeTensor
from dynshape._sizes import Size, position


class HostGraphBuilder:
    """Builds a host graph, in which tensors have their names from the model.

    Every layer reads the same mask through nodes of its own, so equal tensors share the name of the
    first.
    """

    def __init__(self, flow: Flow, without: Collection[str]) -> None:
        self.computable = flow.computable(without)
        self._flow, self._nodes = flow, list(flow.graph.nodes)
        self._sizes: dict[str, SizeTensor] = {}
        self._first: dict[Hashable, str] = {}
        self._shared: dict[str, str] = {}
        self._names = filterfalse(flow.graph.names.__contains__, map("host~{}".format, count()))
        for node, names in zip(flow.graph.nodes, flow.graph.reads, strict=True):
            for index, name in enumerate(node.output):
                if name and name in self.computable and flow.value(name) is None:
                    key = _key(node, map(self.shared, [*node.input, *names])), index
                    source = flow.source(name)
                    own = self._first.setdefault(key, name)
                    self._shared[name] = own if source == name else self.shared(source)

    def shared(self, name: str) -> str:
        """The name in the host graph of a tensor that the host can compute."""
        if name not in self._shared and (value := self._flow.value(name)) is not None:
            self._shared[name] = self.constant(value, self._flow.tensor(name).dtype)
        return self._shared.get(name, name)

    def constant(self, values: Any, dtype: DType = INT64) -> str:
        """A small tensor of numbers and sizes."""
        array = np.array(values, object)
        key = dtype, array.shape, tuple(array.flat)
        return self._from_sizes(key, dtype, array.shape, tuple(array.flat), None)

    def steps(self, first: Size, length: Size) -> str:
        """A vector that counts up."""
        return self._from_sizes((first, length), INT64, (length,), (), first + position())

    def op(self, op: str, *inputs: str, like: NodeProto | None = None, **attributes: Any) -> str:
        """A further node. It may take the attributes of one of the model's."""
        node = helper.make_node(op, inputs, [], **attributes)
        node.attribute.extend(like.attribute if like else ())
        if (key := (_key(node, inputs), 0)) not in self._first:
            node.output.append(self._first.setdefault(key, next(self._names)))
            self._nodes.append(node)
        return self._first[key]

    def graph(self, key: str, outputs: Iterable[str]) -> tuple[HostGraph, ModelProto]:
        """The graph that computes these tensors. Its large weights are stubs of the model's."""
        flow, names = self._flow, list(dict.fromkeys(outputs))
        needed, nodes, sizes = dict.fromkeys(names), [], dict(self._sizes)
        for node in reversed(self._nodes):
            wanted = [name for name in node.output if name and name in needed]
            if all(flow.value(name) is not None for name in wanted):
                # Such a value may be the shape of a tensor that the host cannot compute.
                for name in wanted:
                    x = flow.tensor(name)
                    sizes[name] = SizeTensor(name, x.dtype, x.shape, tuple(flow.value(name).flat))
            else:
                nodes.append(node)
                needed |= dict.fromkeys(reads(node))
        fed = [x for x in flow.graph.proto.input if x.name in needed.keys() & flow.signature.inputs]
        supplied = tuple(each for name, each in sizes.items() if name in needed)
        graph = helper.make_graph(
            nodes[::-1],
            key,
            [*fed, *map(_declared, supplied)],
            [ValueInfoProto(name=name) for name in names],
            [tensor for tensor in flow.graph.proto.initializer if tensor.name in needed],
        )
        imports = [helper.make_opsetid(*opset) for opset in flow.graph.opsets.items()]
        version = max(flow.graph.model.proto.ir_version, 4)
        model = helper.make_model(graph, opset_imports=imports, ir_version=version)
        return HostGraph(key, tuple(x.name for x in fed), supplied), model

    def _from_sizes(self, key: Hashable, *form: Any) -> str:
        if key not in self._first:
            name = self._first[key] = next(self._names)
            self._sizes[name] = SizeTensor(name, *form)
        return self._first[key]


def _key(node: NodeProto, inputs: Iterable[str]) -> Hashable:
    attributes = sorted(each.SerializeToString() for each in node.attribute)
    return kind_of(node), tuple(inputs), tuple(attributes), max(len(node.output), 1)


def _declared(x: SizeTensor) -> ValueInfoProto:
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)
