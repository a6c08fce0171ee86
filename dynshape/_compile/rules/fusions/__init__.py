"""Keeps onnxruntime's optimiser from changing an answer that it leaves alone in the model.

A few of its fusions are lossy: they round weights or activations, or mistake one formula for
another. In the model, a fusion is often blocked by something that a static graph no longer has,
such as a Reshape that changes nothing, a Shape that reads the result, or a value that is not
constant. Fusing there gives an answer that onnxruntime gives neither with its optimiser nor
without it.

So every finished graph is searched for places where such a fusion could fire: see `patterns`. If
they are exactly the model's own, they stay, and the optimiser treats both graphs alike. Otherwise
each gets a barrier, a node that copies its input, and the answer is the unoptimised one.

An operator between quantisers becomes an integer kernel, which may round its bias or misread a
scale. Those kernels are how a quantised model gets its speed, so they stay wherever the model has
them. A barrier goes only where the model itself keeps the operator and a quantiser apart.
On x86, which kernels there are also depends on who reads each int8 value: see `_match_signs`.

A repair may displace such a kernel, as the Where before a softmax does. To keep the others would
then mix the two answers, so in a graph that the CPU provider may run, all that can change an answer
get a barrier.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from dynshape._compile.ir.facts import INT32, INT64, Fact
from dynshape._compile.rules.fusions.patterns import (
    casts_after_rounding,
    lossy_kernels,
    norms_after_a_cast,
    places,
)
from dynshape._compile.rules.fusions.wiring import (
    DEQUANTIZE,
    MOVES,
    QUANTIZE,
    Place,
    Wiring,
    origin,
)
from dynshape._config.target import Target
from dynshape._model.model import Model
from dynshape._model.traverse import all_nodes, defined, inner_names, label, subgraphs

_MAX_TAKES_INTEGERS, _WITH_WHERE = 12, 9  # Opsets.


def keep_from_lossy_fusions(
    graph: ModelProto,
    model: Model,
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
    found = [(wiring, place) for wiring in scopes for place in places(wiring)]
    if has_new_casts:
        found += [(wiring, place) for wiring in scopes for place in norms_after_a_cast(wiring)]
        for wiring in scopes:
            for cast in [*casts_after_rounding(wiring)]:
                _Barriers(graph, only_cpu).reader(wiring, cast)
    if not found:
        return
    original, *_ = originals = list(_scopes(model.original.graph, {}, {}))
    apart = set() if on_npu else {*map(origin, all_nodes(original.graph.node))}
    joined = {p.link for w in originals for p in places(w) if p.kernel and w.is_joined(p)}
    found = [
        (wiring, place)
        for wiring, place in found
        if not place.kernel or (origin(place.kernel) in apart and place.link not in joined)
    ]
    labels = {label(node) for node in graph.graph.node}
    own = {original.surroundings(p): p for p in places(original) if label(p.reader) in labels}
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
    lost = [*own.values(), *(p for p in places(original) if label(p.reader) not in labels)]
    run = _may_run(graph.graph, model.proto.graph)
    lost += [p for wiring in originals[1:] for p in places(wiring) if origin(p.reader)[1] in run]
    lost_fusion = all_apart or any(not p.kernel and (p.before or not p.alone) for p in lost)
    if on_cpu and _would_mix(originals, scopes, run, lost_fusion):
        kernels = [(wiring, each[0]) for wiring in scopes for each in lossy_kernels(wiring)]
        for wiring, place in (*kernels, *found):
            barriers.add(wiring, place)
        return
    for (wiring, place), kept in zip(found, same, strict=True):
        if not kept or (all_apart and not place.alone):
            barriers.add(wiring, place)
    if on_cpu:
        _match_signs(graph.graph, originals, barriers)
    else:  # A device may leave a subgraph to the CPU's kernels, though fixed sizes would inline it.
        for wiring in scopes[1:]:
            for kernel in [*lossy_kernels(wiring)]:
                barriers.add(wiring, kernel[0])


def _may_run(graph: GraphProto, model: GraphProto) -> set[str]:
    """The labels in all stages of a request. A branch that `graph` has left out never runs."""
    here = {origin(node)[1] for node in all_nodes(graph.node)}
    groups = ({origin(each)[1] for each in all_nodes([node])} for node in model.node)
    return here.union(*filter(here.isdisjoint, groups))


def _would_mix(
    originals: Sequence[Wiring], scopes: Sequence[Wiring], run: Set[str], lost_fusion: bool
) -> bool:
    """Whether the model has lossy kernels, and a graph cannot give its optimised answer.

    What lies in another stage counts as lost, so that all stages decide alike.
    """
    kernels = [
        (wiring, kernel)
        for wiring in originals
        for kernel in lossy_kernels(wiring)
        if all(map(wiring.is_joined, kernel)) and origin(kernel[0].reader)[1] in run
    ]
    if not kernels:
        return False
    wanted = {place.link for _, kernel in kernels for place in kernel}
    ours = {wiring.circumstances(kernel) for wiring in scopes for kernel in lossy_kernels(wiring)}
    is_alike = ours.issuperset(wiring.circumstances(kernel) for wiring, kernel in kernels)
    # The optimiser inlines an If on a constant, and then joins what `originals` show apart.
    ifs = ((w, node) for w in originals for node in w.graph.node if node.op_type == "If")
    is_alike &= not any(wiring.is_constant(node.input[0]) for wiring, node in ifs)
    return lost_fusion or not is_alike or bool(wanted.difference(*map(_sure_links, scopes)))


def _sure_links(wiring: Wiring) -> Iterator[Hashable]:
    """The links at which a kernel computes in a static graph just as it does in the model."""
    # Static shapes make a product and its bias a Gemm, which then stays in floats.
    terms = [name for node in wiring.graph.node if node.op_type == "Add" for name in node.input]
    biased = {id(wiring.maker(name, "MatMul")) for name in terms}
    for place in places(wiring):
        is_kept = place.kernel and wiring.is_joined(place) and id(place.kernel) not in biased
        if is_kept and not (place.operand == 1 and _may_sum_padding(wiring, place)):
            yield place.link


def _may_sum_padding(wiring: Wiring, weights: Place) -> bool:
    """The padding of a product holds zero points, which take part in the sums that saturate."""
    if not weights.before or wiring.is_constant(weights.before[-1].input[0]):
        return False
    # The facts of a merged graph do not show its padding, but a Where clears it.
    operands, past = weights.reader.input[:2], MOVES | {QUANTIZE, DEQUANTIZE}
    is_cleared = any(wiring.chain(name, ["Where"], past) for name in operands)
    b = wiring.fact(operands[1])
    return is_cleared or not b or any(axis.padded for axis in b.axes[-2:])


def _match_signs(graph: GraphProto, originals: Sequence[Wiring], add: "_Barriers") -> None:
    """Have the optimiser make the same int8 values unsigned as it does in the model.

    On x86 it does so for a pair of quantisers with one reader, and only then do the layers next to
    it get integer kernels, whose sums may saturate. Readers come and go with Shape and repairs.
    """
    wanted = {link: w.becomes_unsigned(x) for w in originals for link, x, _ in _activations(w)}
    unsigned = {
        (wiring, name): wanted[link]
        for wiring in (_scopes(graph, {}, {}) if wanted else ())
        for link, name, zero in _activations(wiring)
        if link in wanted and zero and zero.data_type == TensorProto.INT8
    }
    for (wiring, integers), is_unsigned in unsigned.items():
        if not (node := wiring.lone_dequantizer(integers)):
            continue
        is_shared = wiring.uses(node.output[0]) > 1
        if not is_unsigned and not is_shared:
            add.reader(wiring, first := wiring.dequantizers[integers])
            if first is not node:  # A later pair may have to become unsigned.
                add.after(wiring, first)
        elif is_unsigned and is_shared:
            add.after(wiring, node)
        if is_unsigned and wiring.graph is not graph:
            for each in filter(None, (wiring.maker(integers, QUANTIZE), node)):
                add.own_zero_point(wiring, each)


def _activations(wiring: Wiring) -> Iterator[tuple[Hashable, str, TensorProto | None]]:
    """Each link of a kernel at which an activation is converted, its integers and their zero."""
    for place in places(wiring):
        if place.kernel is place.reader and place.before and len(place.before) == 1:
            node, integers = place.before[0], wiring.source(place.before[0].input[0])
        elif place.kernel and place.reader.op_type == QUANTIZE:
            node, integers = place.reader, wiring.source(place.reader.output[0])
        else:
            continue
        if any(node.input[2:]) and not wiring.is_constant(integers):
            yield place.link, integers, wiring.tensor(node.input[2])


def _scopes(
    graph: GraphProto, outer: Mapping[str, TensorProto | None], facts: Mapping[str, Fact]
) -> Iterator[Wiring]:
    yield (wiring := Wiring(graph, outer, facts))
    for node in graph.node:
        for body in subgraphs(node):
            yield from _scopes(body, wiring.constants, facts)


class _Barriers:
    """Adds barriers. The optimiser never drops a Max, and NPUs run it if it has two inputs."""

    def __init__(self, model: ModelProto, only_cpu: bool) -> None:
        self._model, self._only_cpu = model, only_cpu
        self._taken = defined(model.graph) | inner_names(model.graph.node)
        opsets = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self._by_where = _WITH_WHERE <= max(opsets) < _MAX_TAKES_INTEGERS

    def add(self, wiring: Wiring, place: Place) -> None:
        x = place.reader.input[place.operand]
        fact = wiring.fact(x) if self._only_cpu else None

        def emit(op: str, *inputs: str, **attributes: Any) -> str:
            y = place.reader.input[place.operand] = self._name(f"{x}~apart")
            wiring.insert(place.reader, helper.make_node(op, inputs, [y], y, **attributes))
            return y

        # Older releases have neither Max nor Where for most types of integers.
        is_rare = fact and fact.dtype.kind in "iu" and fact.dtype not in (INT32, INT64)
        source = emit("Cast", x, to=TensorProto.INT64) if is_rare else x
        op, inputs = "Max", [source, source]
        if fact and fact.is_float:
            inputs = [x]  # The optimiser would move a Transpose past a node that reads it twice.
        elif self._by_where:
            always = numpy_helper.from_array(np.array(True), self._name("always"))
            self._model.graph.initializer.append(always)
            op, inputs = "Where", [always.name, *inputs]
        y = emit(op, *inputs)
        if fact and is_rare:
            emit("Cast", y, to=helper.np_dtype_to_tensor_dtype(fact.dtype))

    def after(self, wiring: Wiring, maker: NodeProto) -> None:
        """Leave the result of `maker` with one reader."""
        y, x = maker.output[0], self._name(f"{maker.output[0]}~apart")
        maker.output[0] = x
        wiring.insert(maker, helper.make_node("Max", [x], [y], x), offset=1)

    def reader(self, wiring: Wiring, reader: NodeProto) -> None:
        """Give the input of `reader` a second one, which computes nothing and is not dropped."""
        y = self._name(f"{reader.input[0]}~apart")
        wiring.insert(reader, helper.make_node("Flatten", reader.input[:1], [y], y, axis=0))

    def own_zero_point(self, wiring: Wiring, quantizer: NodeProto) -> None:
        """Copy a zero point into the subgraph that reads it. All constants were moved out."""
        for zero in filter(None, map(wiring.tensor, quantizer.input[2:])):
            (own := wiring.graph.initializer.add()).CopyFrom(zero)
            own.name = quantizer.input[2] = self._name(f"{quantizer.input[2]}~own")

    def _name(self, name: str) -> str:
        while name in self._taken:
            name += "~"
        self._taken.add(name)
        return name
