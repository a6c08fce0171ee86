"""Keeping a quantised model quantised through its repairs.

A provider runs an operator on integers only in a *group*: DequantizeLinear nodes make its inputs,
and QuantizeLinear nodes alone read its results. Rules and merging know nothing of this. They put
float steps before and after the operator, and `regrouped` then gives each such step a group of its
own, just before a static graph is written.

Most of those steps only move or select elements, and to quantise them changes no value: see
`groups`. A softmax and a mean need new scales, which only an NPU gets: see `arithmetic`.
"""

from collections.abc import Mapping

from dynshape._compile.ir.facts import Tensor
from dynshape._compile.ir.program import Program, nested
from dynshape._compile.ir.registry import Trait
from dynshape._compile.rules.qdq.arithmetic import RescalingGrouper
from dynshape._compile.rules.qdq.groups import Grouper
from dynshape._compile.rules.qdq.writer import Writer
from dynshape._config.target import Target
from dynshape._plan.values import Origin
from dynshape._sizes import Point


def regrouped(program: Program, target: Target, opset: int, bucket: Mapping[str, int]) -> Program:
    """`program` with its groups mended. It has the same inputs and outputs."""
    if not is_quantized(program):
        return program
    writer = Writer(program, target, opset, Point(bucket))
    returned = [*(y.name for y in program.outputs.values()), *program.watched]
    grouper = RescalingGrouper if writer.rescales else Grouper
    return writer.program(grouper(writer, program.steps, returned).mended())


def left_in_floats(
    program: Program, target: Target, opset: int, bucket: Mapping[str, int]
) -> list[Origin]:
    """The nodes that the model has between quantisers, but whose repair computes on floats."""
    if not is_quantized(program):
        return []
    steps = list(nested(regrouped(program, target, opset, bucket).steps))
    dequantized = {s.outputs[0] for s in steps if Trait.DEQUANTIZES in s.traits}
    quantized = {s.inputs[0] for s in steps if Trait.QUANTIZES in s.traits}
    made = {name for step in steps for name in step.outputs} - dequantized
    floats = {n for n in made if isinstance(x := program.tensors.get(n), Tensor) and x.is_float}
    repaired = {step.origin for step in steps if step.repair}
    repaired &= {step.origin for step in steps if not dequantized.isdisjoint(step.inputs)}
    ends = [s for s in steps if s.origin in repaired and not quantized.isdisjoint(s.outputs)]
    return list(dict.fromkeys(s.origin for s in ends if not floats.isdisjoint(s.inputs)))


def is_quantized(program: Program) -> bool:
    return any(Trait.DEQUANTIZES in step.traits for step in nested(program.steps))
