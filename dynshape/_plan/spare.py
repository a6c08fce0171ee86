"""Caches that a caller may allocate at their full length, so that the context is a part of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from dynshape._compile.ir.registry import Trait, operator
from dynshape._compile.passes import Analysis, Graph, Tensor
from dynshape._compile.passes.ties import summands
from dynshape._sizes import all_dims, dim


@dataclass(frozen=True)
class SpareRoom:
    """In an ordinary request, the dim `context` is the sum of `cache` and `tokens`."""

    context: str
    cache: str
    tokens: str
    inputs: Mapping[str, int]  # Each cache, with the axis of its positions.
    outputs: Mapping[str, int]

    def used(self, sizes: Mapping[str, int]) -> int | None:
        """How many positions of its caches a request has filled, if they hold its whole context."""
        context, tokens = sizes[self.context], sizes[self.tokens]
        return context - tokens if 0 < tokens <= context <= sizes[self.cache] else None


def spare_room(graph: Graph, analysis: Analysis) -> SpareRoom | None:
    """Only if nothing in the model can tell such a cache from its filled part."""
    dims = analysis.signature.dims
    for context in dims:
        both = [name for name in summands(analysis.sizes[context]) if name in dims]
        for cache, tokens in (both, both[::-1]) if len(both) == 2 else ():
            inputs = {x.name: axis for x, axis, name in analysis.signature.axes() if name == cache}
            outputs = {
                name: axis
                for name, y in analysis.outputs.items()
                if isinstance(y, Tensor)
                for axis, size in enumerate(y.shape)
                if size == analysis.sizes[context] and axis in inputs.values()
            }
            followers = {name for name in dims if cache in all_dims([analysis.sizes[name]])}
            is_alone = followers == {context, cache} and analysis.sizes[cache] == dim(cache)
            if is_alone and (extended := _extended(graph, inputs, outputs)):
                return SpareRoom(context, cache, tokens, inputs, extended)
    return None


def _extended(
    graph: Graph, caches: Mapping[str, int], growing: Mapping[str, int]
) -> dict[str, int] | None:
    """The outputs that continue the caches, if their readers all allow for spare room."""
    found: dict[str, int] = {}
    for node, names in zip(graph.nodes, graph.reads, strict=True):
        if count := sum(name in caches for name in names):
            traits = operator(node.domain, node.op_type, graph.opsets.get(node.domain, 1)).traits
            own = {name: growing[name] for name in node.output if name in growing}
            if Trait.SPARE_ROOM not in traits or len(own) != count:
                return None
            found |= own
    is_seen = caches.keys() & graph.outputs or any(found.keys() & names for names in graph.reads)
    return None if is_seen else found
