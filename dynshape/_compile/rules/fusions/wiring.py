"""A graph as onnxruntime's optimiser sees it, and the places in it where nodes may be fused."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from dynshape._compile.ir.facts import Fact, Tensor
from dynshape._compile.ir.inference import reads
from dynshape._model.external import is_external
from dynshape._model.normalize import constant_value
from dynshape._model.traverse import label

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_ARITHMETIC = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}  # With the operand that changes nothing.
# The optimiser may drop these, or move a quantiser past them.
MOVES = {"Cast", "Dropout", "Expand", "Identity", "Reshape", "Slice", "Transpose"}
MOVES |= {"Squeeze", "Unsqueeze"}
# None of these keeps an operator and a quantiser apart.
_CROSSED = (MOVES - {"Expand"}) | {"Clip", "MaxPool", "Relu"}


@dataclass(frozen=True)
class Place:
    """A fusion could join the `operand` of `reader` with the nodes `before` it."""

    reader: NodeProto
    operand: int
    before: tuple[NodeProto, ...] | None  # None if the fusion is never allowed.
    alone: bool = False  # A barrier here is no reason to put one at the other places.
    kernel: NodeProto | None = None  # The operator that would run on integers.

    @property
    def link(self) -> tuple[tuple[str, str], int | None]:
        """Which input of which kernel meets a quantiser here, or None for its result."""
        assert self.kernel
        return origin(self.kernel), self.operand if self.kernel is self.reader else None


class Wiring:
    """Who makes and who reads each value, once Identity and repeated quantisers are gone."""

    def __init__(
        self, graph: GraphProto, outer: Mapping[str, TensorProto | None], facts: Mapping[str, Fact]
    ) -> None:
        self.graph, self.facts, self._outer = graph, facts, outer
        overridable = {value.name for value in graph.input}
        # A constant that the optimiser has yet to compute is None.
        self.constants = {**outer, **{t.name: t for t in graph.initializer}}
        for name in overridable:
            self.constants.pop(name, None)
        self._returned = {value.name for value in graph.output}
        self._aliases: dict[str, str] = {}
        self._makers: dict[str, NodeProto] = {}
        self._readers: Counter[str] = Counter()
        self.dequantizers: dict[str, NodeProto] = {}  # By their integers.
        self._quantizers: dict[str, NodeProto] = {}  # By their floats.
        self._clipped: set[str] = set()
        quantized: dict[Hashable, str] = {}
        for node in graph.node:
            same = self.source(node.input[0]) if node.op_type == "Identity" else None
            if node.op_type == QUANTIZE:
                # Equal scales are shared first, and equal zero points are not.
                x, scale, *zero = map(self.source, node.input)
                same = quantized.setdefault((x, self.value(scale), *zero), node.output[0])
            if same and node.output[0] not in (same, *self._returned):
                self._aliases[node.output[0]] = same
                continue
            names = [self.source(name) for name in reads(node)]
            self._readers.update(names)
            self._clipped.update(names[:1] if node.op_type in ("Clip", "Relu") else ())
            self._makers.update(dict.fromkeys(filter(None, node.output), node))
            if node.op_type == QUANTIZE:
                self._quantizers[names[0]] = node
            if node.op_type == DEQUANTIZE:
                self.dequantizers[names[0]] = node
            elif all(name in self.constants for name in names):
                self.constants |= dict.fromkeys(filter(None, node.output), constant_value(node))

    def source(self, name: str) -> str:
        return self._aliases.get(name, name)

    def is_constant(self, name: str) -> bool:
        return self.source(name) in self.constants

    def tensor(self, name: str) -> TensorProto | None:
        return self.constants.get(self.source(name))

    def fact(self, name: str) -> Tensor | None:
        return fact if isinstance(fact := self.facts.get(name), Tensor) else None

    def rank(self, name: str) -> int | None:
        return fact.rank if (fact := self.fact(name)) else None

    def value(self, name: str) -> Hashable:
        """The number in a constant of one element. Any other value is told apart by its name."""
        tensor = self.tensor(name)
        if tensor is None or is_external(tensor) or any(size != 1 for size in tensor.dims):
            return self.source(name)
        return numpy_helper.to_array(tensor).item()  # type: ignore[no-any-return]

    def chain(
        self, name: str, ops: Collection[str], past: Collection[str] = MOVES
    ) -> tuple[NodeProto, ...]:
        """The nodes from the maker of `name` back to one of `ops`, if all between may vanish."""
        nodes = []
        while node := self._makers.get(self.source(name)):
            nodes.append(node)
            if node.op_type in _ARITHMETIC:
                name, other = sorted(node.input, key=self.is_constant)
                is_idle = self.value(other) == _ARITHMETIC[node.op_type]
                if node.op_type in ops:  # If it vanishes, the one before it takes its place.
                    may_vanish = other == node.input[1] or node.op_type in ("Add", "Mul")
                    return (
                        *nodes,
                        *(self.chain(name, ops, past) if is_idle and may_vanish else ()),
                    )
                if not is_idle and not (node.op_type in past and self.is_constant(other)):
                    break
            elif node.op_type in ops:
                return tuple(nodes)
            elif node.op_type in past:
                name = node.input[0]
            else:
                break
        return ()

    def maker(self, name: str, op: str) -> NodeProto | None:
        nodes = self.chain(name, [op])
        return nodes[-1] if nodes else None

    def makers(self, name: str, ops: Sequence[str]) -> list[NodeProto]:
        """The maker of `name`, then of one of its inputs, and so on, if they are these `ops`."""
        nodes: list[NodeProto] = []
        for op in ops:
            names = nodes[-1].input if nodes else [name]
            if not (found := next(filter(None, (self.maker(each, op) for each in names)), None)):
                return []
            nodes.append(found)
        return nodes

    def surroundings(self, place: Place) -> Hashable:
        """All that decides whether the optimiser fuses there: nodes, constants and readers."""
        before = place.before or ()
        nodes = [
            (label(node), node.op_type, *(self.is_constant(name) for name in node.input if name))
            for node in (place.reader, *before)
        ]
        results = [node.output[0] for node in before]
        uses = [(self._readers[name], name in self._returned) for name in results]
        # Two quantisers become one of a new scale, which matters to all that meet its values.
        is_rescaled = before and before[-1].op_type == place.reader.op_type == QUANTIZE
        after = self._on_the_grid(place.reader.output[0]) if is_rescaled else ()
        return (place.kernel and (place.link, self.is_joined(place)), *nodes, *uses, after)

    def _on_the_grid(self, integers: str) -> frozenset[tuple[str, str]]:
        """The nodes that read these integers, perhaps dequantised or moved."""
        names, found = {integers}, set()
        for node in self.graph.node:
            if not names.isdisjoint(node.input) and node.op_type != "Identity":
                found.add((label(node), node.op_type))
            if not names.isdisjoint(node.input[:1]) and node.op_type in (DEQUANTIZE, *_CROSSED):
                names.update(node.output)
        return frozenset(found)

    def is_joined(self, place: Place) -> bool:
        """Whether nothing keeps a kernel apart from the quantiser at this place."""
        if not place.before or any(node.op_type not in _CROSSED for node in place.before[:-1]):
            return False
        results = [] if place.kernel is place.reader else [n.output[0] for n in place.before]
        return all(self._readers[name] == 1 and name not in self._returned for name in results)

    def circumstances(self, kernel: Sequence[Place]) -> Hashable:
        """What else decides which kernel an operator gets, if it is joined with its quantisers.

        A move of int8 values gets quantisers of its own, which become unsigned. A Relu or a Clip
        that alone reads the result leaves the operator in floats, unless a quantiser replaces it.
        """
        node, chains = kernel[0].reader, (p.before for p in kernel if p.kernel is p.reader)
        moves = (
            each.op_type
            for chain in filter(None, chains)
            for zero in map(self.tensor, chain[-1].input[2:])
            if zero and zero.data_type == TensorProto.INT8
            for each in chain[:-1]
        )
        is_clipped = self.uses(node.output[0]) == 1 and node.output[0] in self._clipped
        return origin(node), is_clipped, *moves

    def lone_dequantizer(self, integers: str) -> NodeProto | None:
        """The only reader of these integers, once pairs of quantisers in a row have been merged."""
        node = self.dequantizers.get(integers) if self.uses(integers) == 1 else None
        if (
            node
            and self.uses(node.output[0]) == 1
            and (again := self._quantizers.get(node.output[0]))
        ):
            zeros = map(self.tensor, (*node.input[2:], *again.input[2:]))
            if [zero and zero.data_type for zero in zeros] == [TensorProto.INT8] * 2:
                return self.lone_dequantizer(again.output[0])
        return node

    def becomes_unsigned(self, integers: str) -> bool:
        maker, reader = self._makers.get(integers), self.lone_dequantizer(integers)
        is_pair = maker is not None and maker.op_type == QUANTIZE
        if not (maker and is_pair and reader):
            return False
        zeros = {*map(self.source, (*maker.input[2:], *reader.input[2:]))}
        is_local = all(map(self.is_constant, zeros)) and zeros.isdisjoint(self._outer)
        return is_local and self.uses(reader.output[0]) == 1

    def uses(self, name: str) -> int:
        return self._readers[name] + (name in self._returned)

    def insert(self, at: NodeProto, new: NodeProto, offset: int = 0) -> None:
        index = next(i for i, node in enumerate(self.graph.node) if node is at)
        self.graph.node.insert(index + offset, new)


def origin(node: NodeProto) -> tuple[str, str]:
    """Its operator, and its label without what tells the steps of one node apart."""
    return node.op_type, re.sub(r"(/repair)?(~\d*)*$", "", label(node))
