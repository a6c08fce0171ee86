"""Keeps onnxruntime's optimiser from changing an answer that it leaves alone in the model.

A few of its fusions are lossy: they round weights or activations, or mistake one formula for
another. In the model, a fusion is often blocked by something that a static graph no longer has,
such as a Reshape that changes nothing, a Shape that reads the result, or a value that is not
constant. Fusing there gives an answer that onnxruntime gives neither with its optimiser nor
without it.

So every finished graph is searched for places where such a fusion could fire. If they are exactly
the model's own, they stay, and the optimiser treats both graphs alike. Otherwise each gets a
barrier, a node that copies its input, and the answer is the unoptimised one.

An operator between quantisers becomes an integer kernel, which may round its bias or misread a
scale. Those kernels are how a quantised model gets its speed, so they stay wherever the model has
them. A barrier goes only where the model itself keeps the operator and a quantiser apart.
On x86, which kernels there are also depends on who reads each int8 value: see `_match_signs`.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from dynshape._compile.ir.facts import Fact, Tensor
from dynshape._compile.ir.inference import captures, reads
from dynshape._config.target import Target
from dynshape._model.external import is_external
from dynshape._model.traverse import defined, inner_names, subgraphs

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_ARITHMETIC = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}  # With the operand that changes nothing.
# The optimiser may drop these, or move a quantiser past them.
_MOVES = {"Cast", "Dropout", "Expand", "Identity", "Reshape", "Slice", "Transpose"}
_MOVES |= {"Squeeze", "Unsqueeze"}
# It may also fold these into a layer before them, or into a quantiser after them.
_AFTER_A_LAYER = _MOVES | {"Add", "BatchNormalization", "Clip", "MaxPool", "Mul", "Relu"}
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LIGHT_KERNELS = {"Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "Resize"}
_LIGHT_KERNELS |= {"Sigmoid", "Softmax"}
# None of these keeps an operator and a quantiser apart.
_CROSSED = (_MOVES - {"Expand"}) | {"Clip", "MaxPool", "Relu"}
_CARRY_QUANTIZERS = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_FINEST_CLIPPED = 1e-6  # The optimiser compares a Clip with a quantiser's range to within 1.2e-7.
_SAFE_DIGITS = 9  # Two such factors leave a float32 half of its range.
_OF_16_BITS = (TensorProto.UINT16, TensorProto.INT16)
_DEVIATION = ("Sqrt", "Add", "ReduceMean", "Pow")  # What a norm divides by, from its end.
_MAX_TAKES_INTEGERS, _WITH_WHERE = 12, 9  # Opsets.


@dataclass(frozen=True)
class _Place:
    """A fusion could join the `operand` of `reader` with the nodes `before` it."""

    reader: NodeProto
    operand: int
    before: tuple[NodeProto, ...] | None  # None if the fusion is never allowed.
    alone: bool = False  # A barrier here is no reason to put one at the other places.
    kernel: NodeProto | None = None  # The operator that would run on integers.

    @property
    def link(self) -> Hashable:
        """Which input of which kernel meets a quantiser here, or None for its result."""
        assert self.kernel
        return _origin(self.kernel), self.operand if self.kernel is self.reader else None


class _Wiring:
    """Who makes and who reads each value, once Identity and repeated quantisers are gone."""

    def __init__(
        self, graph: GraphProto, outer: Mapping[str, TensorProto | None], facts: Mapping[str, Fact]
    ) -> None:
        self.graph, self.facts = graph, facts
        overridable = {value.name for value in graph.input}
        # A constant that the optimiser has yet to compute is None.
        self.constants = {**outer, **{t.name: t for t in graph.initializer}}
        for name in overridable:
            self.constants.pop(name, None)
        self._returned = {value.name for value in graph.output}
        self._aliases: dict[str, str] = {}
        self._makers: dict[str, NodeProto] = {}
        self._readers: Counter[str] = Counter()
        self._dequantizers: dict[str, NodeProto] = {}  # By their integers.
        quantized: dict[Hashable, str] = {}
        for node in graph.node:
            same = self.source(node.input[0]) if node.op_type == "Identity" else None
            if node.op_type == _QUANTIZE:
                # Equal scales are shared first, and equal zero points are not.
                x, scale, *zero = map(self.source, node.input)
                same = quantized.setdefault((x, self.value(scale), *zero), node.output[0])
            if same and node.output[0] not in (same, *self._returned):
                self._aliases[node.output[0]] = same
                continue
            names = [self.source(name) for name in reads(node)]
            self._readers.update(names)
            self._makers.update(dict.fromkeys(filter(None, node.output), node))
            if node.op_type == _DEQUANTIZE:
                self._dequantizers[names[0]] = node
            elif all(name in self.constants for name in names):
                self.constants.update(dict.fromkeys(filter(None, node.output)))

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
        self, name: str, ops: Collection[str], past: Collection[str] = _MOVES
    ) -> tuple[NodeProto, ...]:
        """The nodes from the maker of `name` back to one of `ops`, if all between may vanish."""
        nodes = []
        while node := self._makers.get(self.source(name)):
            nodes.append(node)
            if node.op_type in ops:
                return tuple(nodes)
            if node.op_type in _ARITHMETIC:
                name, other = sorted(node.input, key=self.is_constant)
                is_idle = self.value(other) == _ARITHMETIC[node.op_type]
                if not is_idle and not (node.op_type in past and self.is_constant(other)):
                    break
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

    def surroundings(self, place: _Place) -> Hashable:
        """All that decides whether the optimiser fuses there: nodes, constants and readers."""
        before = place.before or ()
        nodes = [
            (_label(node), node.op_type, *(self.is_constant(name) for name in node.input if name))
            for node in (place.reader, *before)
        ]
        results = [node.output[0] for node in before]
        uses = [(self._readers[name], name in self._returned) for name in results]
        return (place.kernel and (place.link, self.is_joined(place)), *nodes, *uses)

    def is_joined(self, place: _Place) -> bool:
        """Whether nothing keeps a kernel apart from the quantiser at this place."""
        if not place.before or any(node.op_type not in _CROSSED for node in place.before[:-1]):
            return False
        results = [] if place.kernel is place.reader else [n.output[0] for n in place.before]
        return all(self._readers[name] == 1 and name not in self._returned for name in results)

    def signed_values(self) -> Iterator[tuple[Hashable, str]]:
        """Each link of a kernel at which an int8 activation is converted, and its integers."""
        for place in self.places():
            if place.kernel is place.reader and place.before and len(place.before) == 1:
                node, integers = place.before[0], self.source(place.before[0].input[0])
            elif place.kernel and place.reader.op_type == _QUANTIZE:
                node, integers = place.reader, self.source(place.reader.output[0])
            else:
                continue
            types = [each.data_type for each in map(self.tensor, node.input[2:]) if each]
            if types == [TensorProto.INT8] and not self.is_constant(integers):
                yield place.link, integers

    def lone_dequantizer(self, integers: str) -> NodeProto | None:
        return self._dequantizers.get(integers) if self.uses(integers) == 1 else None

    def becomes_unsigned(self, integers: str) -> bool:
        maker, reader = self._makers.get(integers), self.lone_dequantizer(integers)
        is_pair = maker is not None and maker.op_type == _QUANTIZE
        return is_pair and reader is not None and self.uses(reader.output[0]) == 1

    def uses(self, name: str) -> int:
        return self._readers[name] + (name in self._returned)

    def insert(self, at: NodeProto, new: NodeProto, offset: int = 0) -> None:
        index = next(i for i, node in enumerate(self.graph.node) if node is at)
        self.graph.node.insert(index + offset, new)

    def places(self) -> Iterator[_Place]:
        for node in self.graph.node:
            for find in _FINDERS.get(node.op_type, ()):
                yield from find(self, node)


def keep_from_lossy_fusions(
    graph: ModelProto,
    model: ModelProto,
    has_new_casts: bool,
    target: Target | None,
    facts: Mapping[str, Fact],
) -> None:
    """Add to `graph`, which was made from the user's `model`, the barriers that it needs.

    It `has_new_casts` if float16 nodes of the model run in float32 in it. An NPU has integer
    kernels of its own, and needs every operator to stay between its quantisers. A graph for the
    host has no `target`.
    """
    on_npu = target is not None and target.integer_groups and not target.portable
    on_cpu = target is None or target.half_kernels is not None
    only_cpu = on_cpu and not (target and target.portable)
    scopes = list(_scopes(graph.graph, {}, facts))
    found = [(wiring, place) for wiring in scopes for place in wiring.places()]
    if has_new_casts:
        found += [(wiring, place) for wiring in scopes for place in _norms_after_a_cast(wiring)]
    if not found:
        return
    original = _Wiring(model.graph, {}, {})
    apart = set() if on_npu else {_origin(node) for node in model.graph.node}
    joined = {p.link for p in original.places() if p.kernel and original.is_joined(p)}
    found = [
        (wiring, place)
        for wiring, place in found
        if not place.kernel or (_origin(place.kernel) in apart and place.link not in joined)
    ]
    labels = {_label(node) for node in graph.graph.node}
    own = {original.surroundings(p): p for p in original.places() if _label(p.reader) in labels}
    same = [
        place.before is not None
        and wiring is scopes[0]
        and own.pop(wiring.surroundings(place), None) is not None
        for wiring, place in found
    ]
    # A place of the model's that is left in `own` was lost, as when a repair came between.
    changed = [place for (_, place), kept in zip(found, same, strict=True) if not kept]
    all_apart = any(not place.alone for place in (*changed, *own.values()))
    barriers = _Barriers(graph, only_cpu)
    for (wiring, place), kept in zip(found, same, strict=True):
        if not kept or (all_apart and not place.alone):
            barriers.add(wiring, place)
    if on_cpu:
        _match_signs(graph.graph, original, barriers, only_cpu)


def _match_signs(graph: GraphProto, original: _Wiring, add: "_Barriers", only_cpu: bool) -> None:
    """Have the optimiser make the same int8 values unsigned as it does in the model.

    On x86 it does so for a pair of quantisers with one reader, and only then do the layers next to
    it get integer kernels, whose sums may saturate. Readers come and go with Shape and repairs.
    """
    wanted = {link: original.becomes_unsigned(name) for link, name in original.signed_values()}
    if not wanted:
        return
    wiring = _Wiring(graph, {}, {})
    unsigned = {name: wanted[link] for link, name in wiring.signed_values() if link in wanted}
    for integers, is_unsigned in unsigned.items():
        if not (node := wiring.lone_dequantizer(integers)):
            continue
        is_shared = wiring.uses(node.output[0]) > 1
        if not is_unsigned and not is_shared:
            add.reader(wiring, node)
        elif is_unsigned and is_shared and only_cpu:  # On an NPU, this would end a group.
            add.after(wiring, node)


def _scopes(
    graph: GraphProto, outer: Mapping[str, TensorProto | None], facts: Mapping[str, Fact]
) -> Iterator[_Wiring]:
    yield (wiring := _Wiring(graph, outer, facts))
    for node in graph.node:
        for body in subgraphs(node):
            yield from _scopes(body, wiring.constants, facts)


def _label(node: NodeProto) -> str:
    """A step is named after its node in the model, or else after that node's first output."""
    return node.name or next(filter(None, node.output), "")


def _origin(node: NodeProto) -> tuple[str, str]:
    """Its operator, and its label without what tells the steps of one node apart."""
    return node.op_type, re.sub(r"(/repair)?(~\d+)?$", "", _label(node))


class _Barriers:
    """Adds barriers. The optimiser never drops a Max, and NPUs run it if it has two inputs."""

    def __init__(self, model: ModelProto, only_cpu: bool) -> None:
        self._model, self._only_cpu = model, only_cpu
        self._taken = defined(model.graph) | inner_names(model.graph.node)
        opsets = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self._by_where = _WITH_WHERE <= max(opsets) < _MAX_TAKES_INTEGERS

    def add(self, wiring: _Wiring, place: _Place) -> None:
        x = place.reader.input[place.operand]
        op, inputs, y = "Max", [x, x], self._name(f"{x}~apart")
        if self._only_cpu and (fact := wiring.fact(x)) and fact.is_float:
            inputs = [x]  # The optimiser would move a Transpose past a node that reads it twice.
        elif self._by_where:
            always = numpy_helper.from_array(np.array(True), self._name("always"))
            self._model.graph.initializer.append(always)
            op, inputs = "Where", [always.name, x, x]
        place.reader.input[place.operand] = y
        wiring.insert(place.reader, helper.make_node(op, inputs, [y], y))

    def after(self, wiring: _Wiring, maker: NodeProto) -> None:
        """Leave the result of `maker` with one reader."""
        y, x = maker.output[0], self._name(f"{maker.output[0]}~apart")
        maker.output[0] = x
        wiring.insert(maker, helper.make_node("Max", [x], [y], x), offset=1)

    def reader(self, wiring: _Wiring, reader: NodeProto) -> None:
        """Give the input of `reader` a second one, which computes nothing and is not dropped."""
        y = self._name(f"{reader.input[0]}~apart")
        wiring.insert(reader, helper.make_node("Flatten", reader.input[:1], [y], y, axis=0))

    def _name(self, name: str) -> str:
        while name in self._taken:
            name += "~"
        self._taken.add(name)
        return name


def _ints(node: NodeProto, name: str) -> list[int]:
    return [number for each in node.attribute if each.name == name for number in each.ints]


def _attribute(node: NodeProto, name: str, default: int = 0) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)


# Each finder takes the last node of a pattern. It may find too much, but never too little.


def _second_quantizer(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """Two roundings in a row become one, to a scale that neither of them has.

    Those of a conversion between 8 and 16 bits are left alone, and an NPU runs them on integers.
    """
    if before := wiring.chain(node.input[0], [_DEQUANTIZE]):
        first = wiring.chain(before[-1].input[0], [_QUANTIZE])
        steps = [[*map(wiring.value, each.input[1:])] for each in (node, before[-1])]
        zeros = [wiring.tensor(name) for each in (node, before[-1]) for name in each.input[2:]]
        widths = {each.data_type in _OF_16_BITS for each in zeros if each is not None}
        if first and steps[0] != steps[1] and len(widths) < 2:
            yield _Place(node, 0, (*before, *first))


def _float_weights(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """The float weights of a layer between quantisers are rounded to 8 bits."""
    after = wiring.chain(node.input[0], _LAYERS, _AFTER_A_LAYER)
    if not after or not wiring.is_constant(after[-1].input[1]):
        return
    if before := wiring.chain(after[-1].input[0], [_DEQUANTIZE], _MOVES | {"MaxPool", "Pad"}):
        if after[-1].op_type != "MatMul":
            yield _Place(node, 0, (*after, *before))
        elif any(each.op_type == "Add" for each in after):  # Static shapes make these a Gemm.
            yield _Place(node, 0, None)


def _into_a_kernel(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """An operator that reads dequantised values may run on their integers."""
    for operand, name in enumerate(node.input[:2]):
        if before := wiring.chain(name, [_DEQUANTIZE], _MOVES | {"MaxPool"}):
            yield _Place(node, operand, before, alone=True, kernel=node)


def _out_of_a_kernel(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """It then also takes in the quantiser after it."""
    for ops in (_LAYERS, _LIGHT_KERNELS):
        after = wiring.chain(node.input[0], ops, _AFTER_A_LAYER)
        if after and any(_into_a_kernel(wiring, kernel := after[-1])):
            # Static shapes make these a Gemm, whose bias is then rounded.
            is_gemm = kernel.op_type == "MatMul" and any(each.op_type == "Add" for each in after)
            yield _Place(node, 0, None if is_gemm else after, alone=True, kernel=kernel)


def _dequantized_bias(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """Static shapes make this a Gemm, whose kernel ignores the scale of its bias."""
    for operand, (name, bias) in enumerate([node.input, node.input[::-1]]):
        product = wiring.maker(name, "MatMul")
        if product and wiring.maker(bias, _DEQUANTIZE) and any(_into_a_kernel(wiring, product)):
            yield _Place(node, operand, None, alone=True, kernel=product)


def _no_zero_point(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """A dequantiser is copied past a move. With no zero point, the copy takes uint8."""
    before = wiring.chain(node.input[0], [_DEQUANTIZE], _MOVES - {*_CARRY_QUANTIZERS})
    if before and not any(before[-1].input[2:]):
        scale = wiring.tensor(before[-1].input[1])
        if scale is None or max(scale.dims, default=1) == 1:
            yield _Place(node, 0, before, alone=True)


def _clipped_finely(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """A quantiser replaces the Relu or Clip before it, even if its scale is tiny or negative."""
    scale = wiring.value(node.input[1])
    is_odd = isinstance(scale, float) and scale < _FINEST_CLIPPED
    if is_odd and (before := wiring.chain(node.input[0], ["Clip", "Relu"], _MOVES | {"MaxPool"})):
        yield _Place(node, 0, before, alone=True)


def _clipped_input(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """Older releases fail to load a graph in which a quantiser replaces the Clip of an input."""
    before = wiring.chain(node.input[0], ["Clip"])
    if before and wiring.source(before[-1].input[0]) in {x.name for x in wiring.graph.input}:
        yield _Place(before[-1], 0, None, alone=True)


def _quantized_pool(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """The quantised kernel divides the last window by another count, and takes no dilations."""
    after = wiring.chain(node.input[0], ["AveragePool"], _MOVES | {"Clip", "Relu"})
    if after and wiring.maker(after[-1].input[0], _DEQUANTIZE):
        pool = after[-1]
        overhangs = _attribute(pool, "ceil_mode") and _attribute(pool, "count_include_pad")
        if overhangs or any(each.name == "dilations" for each in pool.attribute):
            yield _Place(node, 0, None)


def _captured_move(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """Copying a dequantiser past a move aborts the process if a subgraph reads the result."""
    for name in captures(node):
        before = wiring.chain(name, [_DEQUANTIZE], _MOVES | {"MaxPool"})
        if len(before) > 1:
            operand = [*map(wiring.source, before[-2].input)].index(before[-1].output[0])
            yield _Place(before[-2], operand, None, alone=True)


def _quantized_weights(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """A product by dequantised weights becomes MatMulNBits, which rounds the other operand."""
    before = wiring.chain(node.input[1], [_DEQUANTIZE])
    is_float = not wiring.maker(node.input[0], _DEQUANTIZE)
    if before and is_float and wiring.is_constant(before[-1].input[0]):
        yield _Place(node, 1, before)


def _inverse(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """(1 / a) * b becomes b / a, even in integers."""
    for operand, name in enumerate(node.input):
        before = wiring.chain(name, ["Div"])
        if not before or not wiring.is_constant(numerator := before[-1].input[0]):
            continue
        if (one := wiring.tensor(numerator)) is None:
            yield _Place(node, operand, None, alone=True)
        elif wiring.value(numerator) == 1:
            is_whole = one.data_type in (TensorProto.INT32, TensorProto.INT64)
            yield _Place(node, operand, None if is_whole else before, alone=not is_whole)


def _transposed_by_a_vector(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """A product takes in the Transpose of its matrix, and ignores it if the other is a vector."""
    is_turned = wiring.chain(node.input[0], ["Transpose"], _MOVES | {"Div", "Mul"})
    if is_turned and wiring.rank(node.input[1]) == 1:
        yield _Place(node, 0, None, alone=True)


def _scaled_operand(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """A product applies the factors of its operands to its result, which may overflow first."""
    for operand, name in enumerate(node.input):
        before = wiring.chain(name, ["Div", "Mul"])
        factors = [x for x in map(wiring.value, before[-1].input if before else ()) if x]
        if any(isinstance(x, float) and abs(math.log10(abs(x))) > _SAFE_DIGITS for x in factors):
            yield _Place(node, operand, before, alone=True)


def _widening_scale(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """A product of integers takes in its scale, and with it loses the axes that the scale adds."""
    for operand, name in enumerate(node.input):
        if wiring.maker(name, "MatMulInteger") and wiring.rank(name) != wiring.rank(node.output[0]):
            yield _Place(node, operand, None, alone=True)


def _idle_transpose(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """Older releases take any Transpose next to a Gemm for one that swaps the axes."""
    other = "Gemm" if node.op_type == "Transpose" else "Transpose"
    for operand, name in enumerate(node.input[:2]):
        nodes = wiring.chain(name, [other], _MOVES - {"Transpose"})
        if nodes and [0, 1] in (_ints(node, "perm"), _ints(nodes[-1], "perm")):
            yield _Place(node, operand, None, alone=True)


def _moved_channels(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """Older releases fold a batch norm into a product, whatever moves its channels in between."""
    if len(before := wiring.chain(node.input[0], ["MatMul"])) > 1:
        yield _Place(node, 0, before, alone=True)


def _unordered_axes(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """After a convolution, a Resize of four axes takes its scales to be in their usual order."""
    if len(axes := [axis % 4 for axis in _ints(node, "axes")]) == 4 and axes != sorted(axes):
        yield _Place(node, 0, None, alone=True)


def _near_layer_norm(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """The nodes of a layer norm become one, whatever their power and the order of operands."""
    for operand, name in enumerate(node.input):
        if nodes := wiring.makers(name, [*_DEVIATION, "Sub", "ReduceMean"]):
            _, _, variance, power, centred, mean = nodes
            in_order = operand == 1 and wiring.maker(centred.input[1], "ReduceMean") is mean
            keeps_axes = all(_attribute(each, "keepdims", 1) for each in (variance, mean))
            if not (in_order and keeps_axes and wiring.value(power.input[1]) == 2):
                yield _Place(node, operand, None)


def _near_norm(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """A fused norm takes its mean to keep its axes, and its epsilon to be a constant scalar.

    Older releases also fuse an RMS norm of any power.
    """
    if nodes := wiring.makers(node.input[1], _DEVIATION):
        _, total, mean, power = nodes
        keeps_rank = wiring.rank(total.output[0]) == wiring.rank(mean.output[0])
        is_usual = _attribute(mean, "keepdims", 1) and any(map(wiring.is_constant, total.input))
        exponent, terms = wiring.value(power.input[1]), map(wiring.tensor, total.input)
        is_square = isinstance(exponent, str) or exponent == 2
        is_single = all(max(x.dims, default=1) == 1 for x in terms if x is not None)
        if not (is_square and is_single and is_usual and keeps_rank):
            yield _Place(node, 1, None)


def _padded_pool(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """Older releases turn the zeros of a model's Pad into the pool's own border."""
    before = wiring.chain(node.input[0], ["Pad"])
    if before and "/repair" not in _label(before[-1]):
        # Along a padded axis, only the zeros at its start would become a border.
        is_padded = (x := wiring.fact(node.input[0])) and max(x.padded_axes, default=0) > 1
        yield _Place(node, 0, None if is_padded else before, alone=True)


def _norms_after_a_cast(wiring: _Wiring) -> Iterator[_Place]:
    """The fused norm takes in the Cast, and then reads its float32 weights as float16."""
    for node in wiring.graph.node:
        if node.op_type == "Div" and (nodes := wiring.makers(node.input[1], _DEVIATION)):
            x = nodes[-1].input[0]
            centred = wiring.makers(x, ["Sub", "ReduceMean"])
            if wiring.maker(centred[-1].input[0] if centred else x, "Cast"):
                yield _Place(node, 1, None, alone=True)


def _residual_norm(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """A sum of rank 3 and its norm become one node, which normalises only the last axis."""
    scale = wiring.tensor(node.input[1])
    may_fit = (scale is None or len(scale.dims) == 1) and wiring.maker(node.input[0], "Add")
    if may_fit and _attribute(node, "axis", -1) not in (-1, 2):
        yield _Place(node, 0, None)


def _gather_by_range(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """A Gather by a Range becomes a Slice, which neither wraps around nor fails at an end."""
    if wiring.maker(node.input[1], "Range"):
        yield _Place(node, 1, None)


_FINDERS: Mapping[str, tuple[Callable[[_Wiring, NodeProto], Iterator[_Place]], ...]] = {
    **dict.fromkeys([*_LAYERS, *_LIGHT_KERNELS], (_into_a_kernel,)),
    **dict.fromkeys(_CARRY_QUANTIZERS, (_no_zero_point,)),
    _QUANTIZE: (
        _second_quantizer,
        _float_weights,
        _clipped_finely,
        _clipped_input,
        _quantized_pool,
        _out_of_a_kernel,
    ),
    "MatMul": (_quantized_weights, _transposed_by_a_vector, _scaled_operand, _into_a_kernel),
    "Gemm": (_quantized_weights, _idle_transpose, _into_a_kernel),
    "Transpose": (_idle_transpose, _no_zero_point),
    "Add": (_dequantized_bias, _into_a_kernel),
    "Resize": (_unordered_axes, _into_a_kernel),
    "BatchNormalization": (_moved_channels,),
    "Mul": (_inverse, _widening_scale, _into_a_kernel),
    "Div": (_near_layer_norm, _near_norm),
    "MaxPool": (_padded_pool, _no_zero_point),
    "AveragePool": (_padded_pool, _into_a_kernel),
    "LayerNormalization": (_residual_norm,),
    "Gather": (_gather_by_range,),
    **dict.fromkeys(["If", "Loop", "Scan"], (_captured_move,)),
}
