"""Floats that follow from sizes, are too large for a half, and meet data, as in `sum / (h * w)`.

In a frozen model they are constants, which QNN rounds to infinity. In a bucket it is fed them, and
a few operators then take them for NaN.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from dynshape._compile.ir.facts import DType
from dynshape._compile.ir.program import Step
from dynshape._compile.passes import Graph, Program, Tensor
from dynshape._compile.passes.rounding import COMPARISONS, Judge, is_single, moves, on_sizes
from dynshape._compile.rules.qdq.writer import Writer
from dynshape._plan.values import LARGEST_HALF, Origin
from dynshape._sizes import Point

_MISREADING = COMPARISONS | {"ArgMax", "ArgMin", "Div", "IsNaN", "Sign", "TopK"}
_KEEPING_LARGE = {"Add", "Cast", "CastLike", "Div", "Mul", "Sub", "Sum"}


class _Large(NamedTuple):
    dtype: DType
    is_shown: bool  # A bound says that it can get so large. Otherwise no bound is known.


def sparing(graph: Graph, program: Program, bucket: Mapping[str, int]) -> Program:
    """`program`, in which no node misreads such a number.

    The device clips it as it does a constant. That still loses a quotient, so the CPU divides. In a
    portable graph the CPU takes all these nodes, since other providers would clip a NaN.
    """
    if not (graph.can_leave_to_cpu and (found := _exposed(graph, program, bucket))):
        return program
    left = {
        node
        for node, operands in found.items()
        if graph.target.portable or (node.op == "Div" and operands[1].is_shown)
    }
    writer = Writer(program, graph.target, graph.opsets[""], Point(bucket))
    for step in program.steps:
        is_own = step.op == step.origin.op and step.origin not in left
        operands = found.get(step.origin) if is_own else None
        writer.steps.append(_clipping(writer, step, operands) if operands else step)
    return _leaving(writer.program(writer.steps), left)


def _exposed(
    graph: Graph, program: Program, bucket: Mapping[str, int]
) -> dict[Origin, dict[int, _Large]]:
    """The nodes on data that would misread an operand, and those operands by their places."""
    program = program.alone or program
    judge, sizes = Judge(program, graph.weights, bucket), {x.name for x in program.size_inputs}
    fed = sizes.union(*(step.outputs for step in judge.spoilt()))
    sized = sizes.union(*(step.outputs for step in on_sizes(program))) - judge.layered
    reached: dict[str, bool] = {}  # What such a number goes into, with whether it `is_shown`.

    def large(x: Tensor) -> _Large | None:
        if x.name in reached:
            return _Large(x.dtype, reached[x.name])
        if x.name not in sized:
            return None
        least, most, _ = judge.numbers(x)
        if most == math.inf and least <= LARGEST_HALF:  # The judge has no bound of its own.
            return _Large(x.dtype, False) if judge.magnitudes.of(x) > LARGEST_HALF else None
        return _Large(x.dtype, True) if most > LARGEST_HALF and x.name in fed else None

    found = {}
    for step in program.steps:
        node = step.claims
        floats = {i: x for i, x in enumerate(node.inputs) if isinstance(x, Tensor) and is_single(x)}
        if not (operands := {index: each for index, x in floats.items() if (each := large(x))}):
            continue
        is_on_data = not judge.data.isdisjoint(step.outputs)
        if is_on_data and node.op in _MISREADING and (node.op != "Div" or 1 in operands):
            found[step.origin] = operands
        elif moves(node) or node.op in _KEEPING_LARGE:
            is_shown = any(each.is_shown for each in operands.values())
            reached |= {y.name: is_shown for y in node.outputs if y}
    return found


def _clipping(writer: Writer, step: Step, operands: Mapping[int, _Large]) -> Step:
    inputs = [*step.inputs]
    for index, (dtype, _) in operands.items():
        low, high = (writer.constant(end, dtype) for end in (-math.inf, math.inf))
        inputs[index] = writer.add(step, "Min", writer.add(step, "Max", inputs[index], low), high)
    return replace(step, inputs=inputs)


def _leaving(program: Program, nodes: set[Origin]) -> Program:
    """`program` with the steps of these nodes on the CPU."""
    steps = frozenset(step for step in program.steps if step.origin in nodes)
    return replace(
        program, off_device=steps, alone=program.alone and _leaving(program.alone, nodes)
    )
