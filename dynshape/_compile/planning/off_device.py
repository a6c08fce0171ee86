"""Keeps steps on the CPU where the model with fixed sizes would compute there.

A node that the provider leaves to the CPU computes in single precision. But its repair is made of
common operators, which the provider would take and run in halves: a Where that sets the padding
would turn 1e5 into 65504. `Program.off_device` names further steps to keep there.
The provider takes only static shapes, so each such step gets an operand of unknown shape.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from onnx import NodeProto, TensorProto, helper

from dynshape._compile.ir.arithmetic import LARGEST_INT32
from dynshape._compile.ir.facts import BOOL, FLOAT32, FLOAT64, INT64, is_native
from dynshape._compile.ir.program import Step
from dynshape._compile.ir.repairs import for_the_cpu
from dynshape._compile.passes import Graph, Program, Tensor
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.rules.qdq.writer import Writer
from dynshape._plan.values import Origin, SizeTensor
from dynshape._sizes import Point

# Forms that QNN refuses of operators that it has: an attribute, and the values that it takes.
_ONLY_WITH: Mapping[str, Mapping[str, Collection[object]]] = {
    **{op: {"dilations": ([1], [1, 1], [1, 1, 1])} for op in ("AveragePool", "MaxPool")},
    **{op: {"activations": (), "clip": ()} for op in ("GRU", "LSTM")},
    "GridSample": {"mode": (b"bilinear", b"linear", b"nearest")},
    "LpPool": {"ceil_mode": (0,)},
    "Pad": {"mode": (b"constant", b"edge", b"reflect")},
    "Resize": {
        "antialias": (0,),
        "coordinate_transformation_mode": (
            b"align_corners",
            b"asymmetric",
            b"half_pixel",
            b"pytorch_half_pixel",
        ),
        "mode": (b"linear", b"nearest"),
    },
    "RoiAlign": {"mode": (b"avg",)},
    "ScatterElements": {"reduction": (b"none",)},
}
# The equations that it takes, with their labels in alphabetical order of first use.
_EINSUMS = {"ab,bc->ac", "abc,acd->abd", "abcd,abde->abce", "abcd,aecb->aecd"}
_EINSUMS |= {"ab,cb->ac", "abc,adc->abd", "abcd,abed->abce", "abcd,bed->abce", "abcd,ced->abce"}
_ONLY_WITH_ONE_RESULT = ("BatchNormalization", "LayerNormalization", "MaxPool")
# Halves would not do for these even if their operands were already rounded.
_MAGNIFY_ROUNDING = ("GridSample", "MaxRoiPool", "MeanVarianceNormalization")


def kept_off_device(graph: Graph, program: Program, bucket: Mapping[str, int]) -> Program:
    """`program` with the same inputs and outputs."""
    taken, opset = graph.target.static_operators, graph.opsets[""]
    if taken is None or not graph.can_leave_to_cpu:
        return program
    writer = Writer(program, graph.target, opset, Point(bucket))
    # A merged graph has its sizes among its inputs.
    given: list[SizeTensor | Tensor] = [*program.size_inputs]
    given += _tensors(program, [x.name for x in program.inputs.values()])
    sizes = [x for x in given if x.dtype.kind in "iuf" and writer.count(x.shape)]
    if not (sizes and (kept := _to_keep(graph, program, taken) | program.off_device)):
        return program
    smallest = min(
        sizes, key=lambda x: (x.dtype == FLOAT64, x.dtype.kind == "f", writer.count(x.shape))
    ).name
    static = {name for step in program.steps if step not in kept for name in step.reads()}
    static |= {y.name for y in program.outputs.values()}
    probes = {*program.watched}.difference(static, *(step.reads() for step in kept))
    static.update(program.watched)
    one, flat, start, end = "", *(writer.constant(n, INT64, (1,)) for n in (-1, 0, LARGEST_INT32))
    for step in program.steps:
        if step not in kept:
            writer.steps.append(step)
            continue
        step = for_the_cpu(step) if static.isdisjoint(step.outputs) else step
        # A slice of everything, in steps that are known only at run time.
        one, inputs = one or _unknown_one(writer, step, smallest), [*step.inputs]
        if native := [x for x in _tensors(program, inputs) if is_native(x.dtype)]:
            x = min(native, key=lambda x: (not x.rank, not x.is_float))
            name = x.name if x.rank else writer.add(step, "Reshape", x.name, flat)
            name = writer.add(step, "Slice", name, start, end, start, one)
            inputs[inputs.index(x.name)] = name if x.rank else writer.add(step, "Squeeze", name)
            # QNN claims these two even at an unknown shape, and then fails to compile.
            if step.op == "Reciprocal":
                step, inputs = replace(step, op="Div"), [writer.constant(1, x.dtype, ()), *inputs]
            elif step.op == "Tan":
                parts = [writer.add(step, op, *inputs) for op in ("Sin", "Cos")]
                step, inputs = replace(step, op="Div"), parts
        shown = [y for y in _tensors(program, step.outputs) if y.name in static]
        hidden = {y.name: writer.name(y.name) for y in shown if writer.count(y.shape)}
        outputs = [hidden.get(name, name) for name in step.outputs]
        writer.steps.append(replace(step, inputs=inputs, outputs=outputs))
        for y in (each for each in shown if each.name in hidden):  # The provider takes over.
            source = hidden[y.name]
            if y.name in probes:  # All 0 or all NaN: QNN's mean overflows, and dilutes a lone NaN.
                finite = writer.add(step, "Tanh", source)
                zeros = writer.add(step, "Mul", finite, writer.constant(0, y.dtype, ()))
                source = writer.add(step, "Add", zeros, writer.add(step, "ReduceSum", zeros))
            writer.add(step, "Reshape", source, writer.shape_of(y.name), result=y.name)
    return writer.program(writer.steps)


def left_to_cpu(graph: Graph, program: Program) -> set[Origin]:
    """The nodes that the provider is known to refuse."""
    if (taken := graph.target.static_operators) is None:
        return set()
    # A fused operator that is taken apart is meant for the provider.
    whole = {step.origin for step in program.steps if step.op == step.origin.op}
    rounded = {y for node in graph.nodes if not _is_refused(node, taken) for y in node.output}
    return {
        origin_of(node)
        for node in graph.nodes
        if _is_refused(node, taken) or _refuses_operands(node, program, rounded)
        if not node.domain or origin_of(node) in whole
    }


def einsum_terms(einsum: NodeProto) -> list[str]:
    """The labels of its two operands and its result, or none if QNN refuses the equation."""
    equation = einsum.attribute[0].s.decode().replace(" ", "")
    labels = dict(zip(dict.fromkeys(filter(str.isalpha, equation)), "abcdef", strict=False))
    equation = "".join(labels.get(each, each) for each in equation)
    return equation.replace("->", ",").split(",") if equation in _EINSUMS else []


def _to_keep(graph: Graph, program: Program, taken: frozenset[str]) -> set[Step]:
    """The steps for nodes on the CPU that read floats which the provider has not yet rounded."""
    left = left_to_cpu(graph, program)
    serving, wanted = set[Step](), set[str]()
    for step in reversed(program.steps):  # Another node may have made a repair that these share.
        is_shared = step.repair and step.op == "Where" and not wanted.isdisjoint(step.outputs)
        if step.origin in left or is_shared:
            serving.add(step)
            wanted.update(step.inputs)
    kept, unrounded = set[Step](), {x.name for x in program.inputs.values()}
    for step in program.steps:
        floats = {x.name for x in _tensors(program, step.inputs) if x.dtype in (FLOAT32, FLOAT64)}
        is_sensitive = step.origin in left and step.origin.op in _MAGNIFY_ROUNDING
        if step in serving and floats and (floats & unrounded or is_sensitive):
            kept.add(step)
        if step in kept or step.op not in taken:
            unrounded.update(step.outputs)
    # On the device, a mask of -inf would become -65504, which scores in singles can outweigh.
    attending = {step.origin for step in kept if step.origin.op == "Attention"}
    kept |= {step for step in serving if step.origin in attending}
    return kept if any(step.op in taken for step in kept) else set()


def _is_refused(node: NodeProto, taken: frozenset[str]) -> bool:
    if node.op_type in _ONLY_WITH_ONE_RESULT and any(node.output[1:]):
        return True
    if node.op_type == "Einsum" and not einsum_terms(node):
        return True
    values = _ONLY_WITH.get(node.op_type, {})
    limited = (each for each in node.attribute if each.name in values)
    return node.op_type not in taken or any(
        helper.get_attribute_value(each) not in values[each.name] for each in limited
    )


def _refuses_operands(node: NodeProto, program: Program, rounded: set[str]) -> bool:
    facts = [*map(program.facts.get, node.input)]
    given = {index: x for index, x in enumerate(facts) if isinstance(x, Tensor)}
    if not (x := given.get(0)):
        return False
    match node.op_type:
        case "Attention":  # A cache that the device has joined to new keys is rounded anyway.
            has_flags = 3 in given and given[3].dtype == BOOL
            floats = (node.input[index] for index, each in given.items() if each.is_float)
            return (has_flags or 6 in given) and not rounded.issuperset(floats)
        case "LayerNormalization" | "RMSNormalization":
            axis = next((each.i for each in node.attribute if each.name == "axis"), -1)
            return axis not in (-1, x.rank - 1)
        case "Pad":  # A value that is not a constant, or a list of axes.
            return (2 in given and given[2].value is None) or 3 in given
        case "Resize":
            y = program.facts.get(node.output[0])
            return isinstance(y, Tensor) and y.shape[:2] != x.shape[:2]
    return node.op_type in ("MaxRoiPool", "ReduceProd")


def _tensors(program: Program, names: Sequence[str]) -> list[Tensor]:
    facts = (program.inputs.get(name) or program.tensors.get(name) for name in names)
    return [x for x in facts if isinstance(x, Tensor)]


def _unknown_one(writer: Writer, like: Step, given: str) -> str:
    """A 1 that onnxruntime cannot fold, since it is made from an input."""
    flat = writer.add(like, "Reshape", given, writer.constant(-1, INT64, (1,)))
    first = writer.add(like, "Cast", writer.add_slice(like, flat, 1), to=TensorProto.INT32)
    return writer.add(like, "Cast", writer.add(like, "Equal", first, first), to=TensorProto.INT64)
