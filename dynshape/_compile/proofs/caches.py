"""Finding a model's cache by what its graph does, for `state="auto"`."""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from onnx import GraphProto, NodeProto

from dynshape._compile.ir.inference import reads
from dynshape._compile.passes.signature import input_of as declared
from dynshape._compile.passes.signature import signature_of
from dynshape._compile.proofs.axes import CACHING, extended_by
from dynshape._compile.proofs.flow import QUANTIZERS, VIEWS, kind_of
from dynshape._model.traverse import all_nodes, subgraphs

# Each keeps the elements of its first input, or a part of them.
_MOVES = (
    *(*VIEWS, "Identity", "Cast", "Transpose", "Expand", "Tile", "Slice", "Split", "Gather", "Pad"),
    *("ScatterND", "ScatterElements", "TensorScatter", *QUANTIZERS),
)
_PRODUCTS = ("MatMul", "Einsum", *CACHING)


def caches_in(graph: GraphProto, named: Mapping[str, str | None]) -> dict[str, str | None]:
    """Each state input with its output. It is judged by the graph, and names are only a hint.

    `named` are the pairs that the usual names suggest. They stand if one of their outputs carries
    its input's elements on, and the others at least follow from theirs. Otherwise the state is
    whatever the graph appends to, attends to and returns.
    """
    inputs, scope = signature_of(graph).inputs, _Scope(graph)
    returned = {value.name: declared(value) for value in graph.output}

    def fits(name: str, output: str | None) -> bool:
        x, y = inputs[name], returned[output] if output else inputs[name]
        same_rank = x.shape is not None and len(y.shape or x.shape) == len(x.shape)
        return same_rank and (y.dtype is None or y.dtype == x.dtype)

    changed = {name: output for name, output in named.items() if output}
    carried = [name for name, output in changed.items() if name in scope.origins(output)]
    rest = [(name, output) for name, output in changed.items() if name not in carried]
    is_sound = all(map(fits, named, named.values())) and len({*changed.values()}) == len(changed)
    # A merged decoder computes some of its state in one branch, and only reads it in the other.
    rest = [(x, y) for x, y in rest if kind_of(scope.makers.get(y)) != "If"]
    follow = (x in sources_of(graph.node, [y]) for x, y in rest)
    if carried and is_sound and all(follow):
        return dict(named)
    found: dict[str, list[str]] = defaultdict(list)
    for output in returned:
        for name, axis in scope.caches(output):
            shape = (inputs[name].shape or ()) if name in inputs else ()
            if -len(shape) <= axis < len(shape) and isinstance(shape[axis], str):
                found[name] += [output] if fits(name, output) else []
    pairs = {name: found[name][0] for name in inputs if len({*found[name]}) == 1}
    return {name: y for name, y in pairs.items() if [*pairs.values()].count(y) == 1}


def sources_of(nodes: Sequence[NodeProto], names: Iterable[str]) -> set[str]:
    """The tensors from whose elements these are computed."""
    needed = {*names}
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output) and kind_of(node) not in ("Shape", "Size"):
            needed.update(reads(node))
    return needed


class _Scope:
    """A graph, or a branch of an If, with the scopes around it."""

    def __init__(self, graph: GraphProto, outer: "_Scope | None" = None) -> None:
        self.graph = graph
        own = {name: node for node in graph.node for name in node.output if name}
        self.makers: Mapping[str, NodeProto] = ChainMap(own, dict(outer.makers) if outer else {})
        self._branches: dict[str, list[_Scope]] = {}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in all_nodes(graph.node):
            for name in node.input:
                self._readers[name].append(node)

    def origins(self, name: str) -> set[str]:
        """The inputs whose elements a tensor may hold."""
        found, seen, pending = set[str](), {name}, [name]
        while pending:
            if (node := self.makers.get(name := pending.pop())) is None:
                found.add(name)
                continue
            found.update(x for scope, own in self._sides(node, name) for x in scope.origins(own))
            kind, earlier = kind_of(node), node.input[:1] if kind_of(node) in _MOVES else []
            if kind in ("Concat", "Where"):
                earlier = node.input[:]
            elif kind in CACHING or kind != node.op_type:
                # Such an operator reads its cache straight from an input.
                earlier = [each for each in node.input if self._is_fed(each)]
            pending += {*earlier} - seen
            seen.update(earlier)
        return found

    def caches(self, name: str) -> Iterator[tuple[str, int]]:
        """The tensors that this one continues for an attention, each with the axis."""
        if (node := self.makers.get(name := self._source(name))) is None:
            return
        for scope, own in self._sides(node, name):
            yield from scope.caches(own)
        if (found := extended_by(node, name)) and self._is_attended(node, name):
            yield self._source(found[0]), found[1]

    def _is_attended(self, maker: NodeProto, name: str) -> bool:
        seen, pending = {name}, [name]
        while pending and kind_of(maker) not in CACHING:
            for node in self._readers[pending.pop()]:
                if kind_of(node) in _PRODUCTS and all(
                    map(self.makers.__contains__, node.input[:2])
                ):
                    return True  # A product with weights is no attention.
                if kind_of(node) in (*_MOVES, "Mul", "Div"):
                    pending += {*node.output} - seen
                    seen.update(node.output)
        return kind_of(maker) in CACHING

    def _is_fed(self, name: str) -> bool:
        node = self.makers.get(name)
        return node is None or (kind_of(node) in _MOVES and self._is_fed(node.input[0]))

    def _source(self, name: str) -> str:
        node = self.makers.get(name)
        is_same = node and kind_of(node) in ("Identity", *QUANTIZERS)
        return self._source(node.input[0]) if node and is_same else name

    def _sides(self, node: NodeProto, name: str) -> Collection[tuple["_Scope", str]]:
        """What a result of an If is in each of its branches."""
        if kind_of(node) != "If":
            return []
        if (key := node.output[0]) not in self._branches:
            self._branches[key] = [_Scope(body, self) for body in subgraphs(node)]
        index = [*node.output].index(name)
        return [(scope, scope.graph.output[index].name) for scope in self._branches[key]]
