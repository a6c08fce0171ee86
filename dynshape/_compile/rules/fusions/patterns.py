"""The lossy fusions of onnxruntime's optimiser.

Each finder takes the last node of a pattern. It may find too much, but never too little.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from onnx import NodeProto, TensorProto

from dynshape._compile.ir.inference import captures
from dynshape._compile.rules.fusions.wiring import (
    DEQUANTIZE,
    MOVES,
    QUANTIZE,
    Place,
    Wiring,
)
from dynshape._model.traverse import label

# The optimiser may fold these into a layer before them, or into a quantiser after them.
_AFTER_A_LAYER = MOVES | {"Add", "BatchNormalization", "Clip", "MaxPool", "Mul", "Relu"}
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LIGHT_KERNELS = {"Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "Mul", "Resize"}
_LIGHT_KERNELS |= {"Sigmoid", "Softmax"}
# The operands of a lossy kernel that must be dequantised, and None if its result must be quantised.
_NEEDED_LINKS = {"Conv": (0, None), "Softmax": (0, None), "Gemm": (1, 0), "MatMul": (1, 0)}
_CARRY_QUANTIZERS = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_FINEST_CLIPPED = 1e-6  # The optimiser compares a Clip with a quantiser's range to within 1.2e-7.
_SAFE_DIGITS = 9  # Two such factors leave a float32 half of its range.
_OF_16_BITS = (TensorProto.UINT16, TensorProto.INT16)
_DEVIATION = ("Sqrt", "Add", "ReduceMean", "Pow")  # What a norm divides by, from its end.


def places(wiring: Wiring) -> Iterator[Place]:
    for node in wiring.graph.node:
        for find in _FINDERS.get(node.op_type, ()):
            yield from find(wiring, node)


def lossy_kernels(wiring: Wiring) -> Iterator[list[Place]]:
    """The places of each kernel that can differ from its float form by more than a tie.

    A layer's sums of int8 may saturate, and its bias may be rounded. A softmax rounds its scale,
    and overflows in short rows. A barrier at the first place leaves the operator in floats.
    """
    by_kernel: defaultdict[int, dict[int | None, Place]] = defaultdict(dict)
    for place in places(wiring):
        if place.kernel:
            operand = place.operand if place.kernel is place.reader else None
            by_kernel[id(place.kernel)][operand] = place
    for found in by_kernel.values():
        op = found[0].reader.op_type if 0 in found else ""
        if op not in _NEEDED_LINKS or not found.keys() >= {*_NEEDED_LINKS[op]}:
            continue
        sources = [p.before[-1] for key, p in found.items() if key is not None and p.before]
        zeros = [wiring.tensor(name) for node in sources for name in node.input[2:]]
        types = [each.data_type for each in zeros if each is not None and not each.dims]
        is_unsigned = types == [TensorProto.UINT8] * 2
        is_exact = is_unsigned and _has_exact_bias(wiring, found[0].reader, sources)
        if not is_exact and {*types}.isdisjoint(_OF_16_BITS):  # There are no kernels of 16 bits.
            yield [found[key] for key in _NEEDED_LINKS[op]]


def _has_exact_bias(wiring: Wiring, layer: NodeProto, operands: Sequence[NodeProto]) -> bool:
    """Whether it has none, or one in the steps of its sums, as quantisation tools make it."""
    if not any(layer.input[2:]):
        return True
    if not (bias := wiring.maker(layer.input[2], DEQUANTIZE)):
        return False
    scales = (wiring.value(node.input[1]) for node in (bias, *operands))
    own, *others = (x if isinstance(x, float) else math.nan for x in scales)
    return math.isclose(own, math.prod(others), rel_tol=1e-6)


def _ints(node: NodeProto, name: str) -> list[int]:
    return [number for each in node.attribute if each.name == name for number in each.ints]


def _attribute(node: NodeProto, name: str, default: int = 0) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)


def _second_quantizer(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """Two roundings in a row become one, to a scale that neither of them has.

    Those of a conversion between 8 and 16 bits are left alone, and an NPU runs them on integers.
    """
    if before := wiring.chain(node.input[0], [DEQUANTIZE]):
        first = wiring.chain(before[-1].input[0], [QUANTIZE])
        steps = [[*map(wiring.value, each.input[1:])] for each in (node, before[-1])]
        zeros = [wiring.tensor(name) for each in (node, before[-1]) for name in each.input[2:]]
        widths = {each.data_type in _OF_16_BITS for each in zeros if each is not None}
        if first and steps[0] != steps[1] and len(widths) < 2:
            yield Place(node, 0, (*before, *first))


def _float_weights(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """The float weights of a layer between quantisers are rounded to 8 bits."""
    after = wiring.chain(node.input[0], _LAYERS, _AFTER_A_LAYER)
    if not after or not wiring.is_constant(after[-1].input[1]):
        return
    if before := wiring.chain(after[-1].input[0], [DEQUANTIZE], MOVES | {"MaxPool", "Pad"}):
        if after[-1].op_type != "MatMul":
            yield Place(node, 0, (*after, *before))
        elif any(each.op_type == "Add" for each in after):  # Static shapes make these a Gemm.
            yield Place(node, 0, None)


def _into_a_kernel(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """An operator that reads dequantised values may run on their integers."""
    for operand, name in enumerate(node.input[:2]):
        if before := wiring.chain(name, [DEQUANTIZE], MOVES | {"MaxPool"}):
            yield Place(node, operand, before, alone=True, kernel=node)


def _out_of_a_kernel(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """It then also takes in the quantiser after it."""
    for ops in (_LAYERS, _LIGHT_KERNELS):
        after = wiring.chain(node.input[0], ops, _AFTER_A_LAYER)
        if after and any(_into_a_kernel(wiring, kernel := after[-1])):
            # Static shapes make these a Gemm, whose bias is then rounded.
            is_gemm = kernel.op_type == "MatMul" and any(each.op_type == "Add" for each in after)
            yield Place(node, 0, None if is_gemm else after, alone=True, kernel=kernel)


def _dequantized_bias(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """Static shapes make this a Gemm, whose kernel ignores the scale of its bias."""
    for operand, (name, bias) in enumerate([node.input, node.input[::-1]]):
        product = wiring.maker(name, "MatMul")
        if product and wiring.maker(bias, DEQUANTIZE) and any(_into_a_kernel(wiring, product)):
            yield Place(node, operand, None, alone=True, kernel=product)


def _no_zero_point(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """A dequantiser is copied past a move. With no zero point, the copy takes uint8."""
    before = wiring.chain(node.input[0], [DEQUANTIZE], MOVES - {*_CARRY_QUANTIZERS})
    if before and not any(before[-1].input[2:]):
        scale = wiring.tensor(before[-1].input[1])
        if scale is None or max(scale.dims, default=1) == 1:
            yield Place(node, 0, before, alone=True)


def _clipped_finely(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """A quantiser replaces the Relu or Clip before it, even if its scale is tiny or negative."""
    scale = wiring.value(node.input[1])
    is_odd = isinstance(scale, float) and scale < _FINEST_CLIPPED
    if is_odd and (before := wiring.chain(node.input[0], ["Clip", "Relu"], MOVES | {"MaxPool"})):
        yield Place(node, 0, before, alone=True)


def _clipped_input(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """Older releases fail to load a graph in which a quantiser replaces the Clip of an input."""
    before = wiring.chain(node.input[0], ["Clip"])
    if before and wiring.source(before[-1].input[0]) in {x.name for x in wiring.graph.input}:
        yield Place(before[-1], 0, None, alone=True)


def _quantized_pool(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """The quantised kernel divides the last window by another count, and takes no dilations."""
    after = wiring.chain(node.input[0], ["AveragePool"], MOVES | {"Clip", "Relu"})
    if after and wiring.maker(after[-1].input[0], DEQUANTIZE):
        pool = after[-1]
        overhangs = _attribute(pool, "ceil_mode") and _attribute(pool, "count_include_pad")
        if overhangs or any(each.name == "dilations" for each in pool.attribute):
            yield Place(node, 0, None)


def _captured_move(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """Copying a dequantiser past a move aborts the process if a subgraph reads the result."""
    for name in captures(node):
        before = wiring.chain(name, [DEQUANTIZE], MOVES | {"MaxPool"})
        if len(before) > 1:
            operand = [*map(wiring.source, before[-2].input)].index(before[-1].output[0])
            yield Place(before[-2], operand, None, alone=True)


def _quantized_weights(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """A product by dequantised weights becomes MatMulNBits, which rounds the other operand."""
    before = wiring.chain(node.input[1], [DEQUANTIZE])
    is_float = not wiring.maker(node.input[0], DEQUANTIZE)
    if before and is_float and wiring.is_constant(before[-1].input[0]):
        yield Place(node, 1, before)


def _inverse(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """(1 / a) * b becomes b / a, even in integers."""
    for operand, name in enumerate(node.input):
        before = wiring.chain(name, ["Div"])
        if not before or not wiring.is_constant(numerator := before[-1].input[0]):
            continue
        if (one := wiring.tensor(numerator)) is None:
            yield Place(node, operand, None, alone=True)
        elif wiring.value(numerator) == 1:
            is_whole = one.data_type in (TensorProto.INT32, TensorProto.INT64)
            yield Place(node, operand, None if is_whole else before, alone=not is_whole)


def _transposed_by_a_vector(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """A product takes in the Transpose of its matrix, and ignores it if the other is a vector."""
    is_turned = wiring.chain(node.input[0], ["Transpose"], MOVES | {"Div", "Mul"})
    if is_turned and wiring.rank(node.input[1]) == 1:
        yield Place(node, 0, None, alone=True)


def _scaled_operand(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """A product applies the factors of its operands to its result, which may overflow first."""
    for operand, name in enumerate(node.input):
        before = wiring.chain(name, ["Div", "Mul"])
        factors = [x for x in map(wiring.value, before[-1].input if before else ()) if x]
        if any(isinstance(x, float) and abs(math.log10(abs(x))) > _SAFE_DIGITS for x in factors):
            yield Place(node, operand, before, alone=True)


def _widening_scale(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """A product of integers takes in its scale, and with it loses the axes that the scale adds."""
    for operand, name in enumerate(node.input):
        if wiring.maker(name, "MatMulInteger") and wiring.rank(name) != wiring.rank(node.output[0]):
            yield Place(node, operand, None, alone=True)


def _idle_transpose(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """Older releases take any Transpose next to a Gemm for one that swaps the axes."""
    other = "Gemm" if node.op_type == "Transpose" else "Transpose"
    for operand, name in enumerate(node.input[:2]):
        nodes = wiring.chain(name, [other], MOVES - {"Transpose"})
        if nodes and [0, 1] in (_ints(node, "perm"), _ints(nodes[-1], "perm")):
            yield Place(node, operand, None, alone=True)


def _moved_channels(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """Older releases fold a batch norm into a product, whatever moves its channels in between."""
    if len(before := wiring.chain(node.input[0], ["MatMul"])) > 1:
        yield Place(node, 0, before, alone=True)


def _unordered_axes(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """After a convolution, a Resize of four axes takes its scales to be in their usual order."""
    if len(axes := [axis % 4 for axis in _ints(node, "axes")]) == 4 and axes != sorted(axes):
        yield Place(node, 0, None, alone=True)


def _near_layer_norm(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """The nodes of a layer norm become one, whatever their power and the order of operands."""
    for operand, name in enumerate(node.input):
        if nodes := wiring.makers(name, [*_DEVIATION, "Sub", "ReduceMean"]):
            _, _, variance, power, centred, mean = nodes
            in_order = operand == 1 and wiring.maker(centred.input[1], "ReduceMean") is mean
            keeps_axes = all(_attribute(each, "keepdims", 1) for each in (variance, mean))
            if not (in_order and keeps_axes and wiring.value(power.input[1]) == 2):
                yield Place(node, operand, None)


def _cancelling_norm(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """In older releases a fused layer norm loses the variance of data that lie far from 0."""
    ops = ["Mul", "Div", *_DEVIATION, "Sub", "ReduceMean"]
    for operand, name in enumerate(node.input):
        if nodes := wiring.makers(name, ops):
            names = [name, *(x for each in nodes[:-2] for x in each.input), *nodes[-2].input[1:]]
            before = (each for x in names for each in wiring.chain(x, ops))
            yield Place(node, operand, tuple(before), alone=True)


def _near_norm(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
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
            yield Place(node, 1, None)


def _padded_pool(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """Older releases turn the zeros of a model's Pad into the pool's own border."""
    before = wiring.chain(node.input[0], ["Pad"])
    if before and "/repair" not in label(before[-1]):
        # Along a padded axis, only the zeros at its start would become a border.
        is_padded = (x := wiring.fact(node.input[0])) and max(x.padded_axes, default=0) > 1
        yield Place(node, 0, None if is_padded else before, alone=True)


def norms_after_a_cast(wiring: Wiring) -> Iterator[Place]:
    """The fused norm takes in the Cast, and then reads its float32 weights as float16."""
    for node in wiring.graph.node:
        if node.op_type == "Div" and (nodes := wiring.makers(node.input[1], _DEVIATION)):
            x = nodes[-1].input[0]
            centred = wiring.makers(x, ["Sub", "ReduceMean"])
            if wiring.maker(centred[-1].input[0] if centred else x, "Cast"):
                yield Place(node, 1, None, alone=True)


def casts_after_rounding(wiring: Wiring) -> Iterator[NodeProto]:
    """A Cast to float16 is dropped if only casts read it, as when a Shape no longer does.

    `halves` has dropped those that onnxruntime drops in the model, so the others must stay.
    """
    floats = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
    for node in wiring.graph.node:
        if node.op_type == "Cast" and _attribute(node, "to", 0) not in floats:
            first = wiring.chain(node.input[0], ["Cast"], past=MOVES - {"Cast"})
            if first and _attribute(first[-1], "to", 0) == TensorProto.FLOAT16:
                yield node


def _residual_norm(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """A sum of rank 3 and its norm become one node, which normalises only the last axis."""
    scale = wiring.tensor(node.input[1])
    may_fit = (scale is None or len(scale.dims) == 1) and wiring.maker(node.input[0], "Add")
    if may_fit and _attribute(node, "axis", -1) not in (-1, 2):
        yield Place(node, 0, None)


def _gather_by_range(wiring: Wiring, node: NodeProto) -> Iterator[Place]:
    """A Gather by a Range becomes a Slice, which neither wraps around nor fails at an end."""
    if wiring.maker(node.input[1], "Range"):
        yield Place(node, 1, None)


_FINDERS: Mapping[str, tuple[Callable[[Wiring, NodeProto], Iterator[Place]], ...]] = {
    **dict.fromkeys([*_LAYERS, *_LIGHT_KERNELS], (_into_a_kernel,)),
    **dict.fromkeys(_CARRY_QUANTIZERS, (_no_zero_point,)),
    QUANTIZE: (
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
    "Add": (_dequantized_bias, _cancelling_norm, _into_a_kernel),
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
