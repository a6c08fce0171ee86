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
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from dynshape._compile.ir.inference import captures, reads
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
    """Who makes and who reads each value of one graph, once the optimiser has dropped Identity."""

    def __init__(self, graph: GraphProto, outer: Mapping[str, TensorProto | None]) -> None:
        self.graph = graph
        overridable = {value.name for value in graph.input}
        # A constant that the optimiser has yet to compute is None.
        self.constants = {**outer, **{t.name: t for t in graph.initializer}}
        for name in overridable:
            self.constants.pop(name, None)
        self._returned = {value.name for value in graph.output}
        self._aliases: dict[str, str] = {}
        self._makers: dict[str, NodeProto] = {}
        self._readers: Counter[str] = Counter()
        for node in graph.node:
            if node.op_type == "Identity" and node.output[0] not in self._returned:
                self._aliases[node.output[0]] = self.source(node.input[0])
                continue
            names = [self.source(name) for name in reads(node)]
            self._readers.update(names)
            self._makers.update(dict.fromkeys(filter(None, node.output), node))
            if node.op_type != _DEQUANTIZE and all(name in self.constants for name in names):
                self.constants.update(dict.fromkeys(filter(None, node.output)))

    def source(self, name: str) -> str:
        return self._aliases.get(name, name)

    def is_constant(self, name: str) -> bool:
        return self.source(name) in self.constants

    def tensor(self, name: str) -> TensorProto | None:
        return self.constants.get(self.source(name))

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
        if place.kernel is place.reader and self._is_broken_signed_pair(place.before[-1]):
            return False
        results = [] if place.kernel is place.reader else [n.output[0] for n in place.before]
        return all(self._readers[name] == 1 and name not in self._returned for name in results)

    def _is_broken_signed_pair(self, dequantizer: NodeProto) -> bool:
        """Kernels take int8 values only where the optimiser can make a whole pair unsigned."""
        zeros = [self.tensor(name) for name in dequantizer.input[2:]]
        if not any(each is not None and each.data_type == TensorProto.INT8 for each in zeros):
            return False
        integers = self.source(dequantizer.input[0])
        if (maker := self._makers.get(integers)) is None or self.is_constant(integers):
            return False
        is_shared = self._readers[integers] > 1 or integers in self._returned
        return is_shared or maker.op_type != _QUANTIZE

    def places(self) -> Iterator[_Place]:
        for node in self.graph.node:
            for find in _FINDERS.get(node.op_type, ()):
                yield from find(self, node)


def keep_from_lossy_fusions(
    graph: ModelProto, model: ModelProto, has_new_casts: bool, on_npu: bool = False
) -> None:
    """Add to `graph`, which was made from the user's `model`, the barriers that it needs.

    It `has_new_casts` if float16 nodes of the model run in float32 in it. An NPU has integer
    kernels of its own, and needs every operator to stay between its quantisers.
    """
    scopes = list(_scopes(graph.graph, {}))
    found = [(wiring, place) for wiring in scopes for place in wiring.places()]
    if has_new_casts:
        found += [(wiring, place) for wiring in scopes for place in _norms_after_a_cast(wiring)]
    if not found:
        return
    original = _Wiring(model.graph, {})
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
    barriers = _Barriers(graph)
    for (wiring, place), kept in zip(found, same, strict=True):
        if not kept or (all_apart and not place.alone):
            barriers.add(wiring.graph, place)


def _scopes(graph: GraphProto, outer: Mapping[str, TensorProto | None]) -> Iterator[_Wiring]:
    yield (wiring := _Wiring(graph, outer))
    for node in graph.node:
        for body in subgraphs(node):
            yield from _scopes(body, wiring.constants)


def _label(node: NodeProto) -> str:
    """A step is named after its node in the model, or else after that node's first output."""
    return node.name or next(filter(None, node.output), "")


def _origin(node: NodeProto) -> tuple[str, str]:
    """Its operator, and its label without what tells the steps of one node apart."""
    return node.op_type, re.sub(r"(/repair)?(~\d+)?$", "", _label(node))


class _Barriers:
    """Adds barriers. The optimiser neither drops Max(x, x) nor looks past it, and NPUs run it."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._taken = defined(model.graph) | inner_names(model.graph.node)
        opsets = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self._by_where = _WITH_WHERE <= max(opsets) < _MAX_TAKES_INTEGERS

    def add(self, graph: GraphProto, place: _Place) -> None:
        x = place.reader.input[place.operand]
        op, inputs, y = "Max", [x, x], self._name(f"{x}~apart")
        if self._by_where:
            always = numpy_helper.from_array(np.array(True), self._name("always"))
            self._model.graph.initializer.append(always)
            op, inputs = "Where", [always.name, x, x]
        index = next(i for i, node in enumerate(graph.node) if node is place.reader)
        place.reader.input[place.operand] = y
        graph.node.insert(index, helper.make_node(op, inputs, [y], y))

    def _name(self, name: str) -> str:
        while name in self._taken:
            name += "~"
        self._taken.add(name)
        return name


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
    """Older releases fuse an RMS norm of any power, and give any norm only its first epsilon."""
    if nodes := wiring.makers(node.input[1], _DEVIATION):
        _, total, _, power = nodes
        exponent, terms = wiring.value(power.input[1]), map(wiring.tensor, total.input)
        is_square = isinstance(exponent, str) or exponent == 2
        if not is_square or any(max(x.dims, default=1) > 1 for x in terms if x is not None):
            yield _Place(node, 1, None)


def _padded_pool(wiring: _Wiring, node: NodeProto) -> Iterator[_Place]:
    """Older releases turn the zeros of a model's Pad into the pool's own border."""
    before = wiring.chain(node.input[0], ["Pad"])
    if before and "/repair" not in _label(before[-1]):
        yield _Place(node, 0, before, alone=True)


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
    _QUANTIZE: (_second_quantizer, _float_weights, _quantized_pool, _out_of_a_kernel),
    "MatMul": (_quantized_weights, _into_a_kernel),
    "Gemm": (_quantized_weights, _into_a_kernel),
    "Mul": (_inverse, _into_a_kernel),
    "Div": (_near_layer_norm, _near_norm),
    "MaxPool": (_padded_pool,),
    "AveragePool": (_padded_pool, _into_a_kernel),
    "LayerNormalization": (_residual_norm,),
    "Gather": (_gather_by_range,),
    **dict.fromkeys(["If", "Loop", "Scan"], (_captured_move,)),
}
