"""Walks over everything that a model nests."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body.node)


def label(node: NodeProto) -> str:
    """A node goes by its name, or else by its first output."""
    return node.name or next(filter(None, node.output), "")


def defined(graph: GraphProto) -> set[str]:
    """The names that `graph` itself gives to values, apart from those in its subgraphs."""
    names = {name for node in graph.node for name in node.output}
    names.update(value.name for value in graph.input)
    names.update(tensor.name for tensor in graph.initializer)
    names.update(sparse.values.name for sparse in graph.sparse_initializer)
    return names - {""}


def inner_names(nodes: Iterable[NodeProto]) -> set[str]:
    """The names that the subgraphs of these nodes define, at any depth."""
    return set().union(*(defined(body) for node in all_nodes(nodes) for body in subgraphs(node)))


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor, starting with the main graph's initializers."""
    yield from _initializers(model.graph)
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in all_nodes(nodes):
            for attribute in node.attribute:
                if attribute.type == AttributeProto.TENSOR:
                    yield attribute.t
                yield from attribute.tensors
            for body in subgraphs(node):
                yield from _initializers(body)


def _initializers(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Give tensors new names, wherever they are made or read."""
    values: list[Any] = [*graph.input, *graph.output, *graph.value_info, *_initializers(graph)]
    for value in values:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for body in subgraphs(node):
            rename(body, names)
