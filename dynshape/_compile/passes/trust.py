"""What must be checked on each request, where a repair relies on its numbers being finite.

Attention skips costly repairs by presuming that its padding is finite. If that is false, real
elements of its result turn to NaN, and the request runs again. The NaN usually reaches an output.
But a comparison, a Relu or a quantiser can turn it back into a number. Then the graph *watches* the
result itself, and reports its mean in one more output, the NaN flag.

Other nodes, such as a maximum, give an answer for NaN or infinity that changes with the padding.
The inputs that reach them are *screened*. Where the model may itself make such a number on the way,
as in a division or in float16, the graph watches the node's operand.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

import numpy as np
from onnx import numpy_helper

from dynshape._compile.ir.builder import Builder
from dynshape._compile.ir.facts import FINITE, FLOAT32, FLOAT64, Fact, Special, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Program, Step, live, nested
from dynshape._compile.ir.registry import Trait
from dynshape._compile.ir.repairs import filled, widened
from dynshape._compile.rules.special_values import (
    may_overflow,
    mixes_infinity,
    passes_infinity,
    sensitive_operands,
)
from dynshape._config.target import Target
from dynshape._sizes import Point, at_bucket

_ERF_KEEPS_NAN = (1, 32)


def can_be_checked(program: Program) -> bool:
    """Whether a run would reveal it if padding that was presumed finite were not."""
    if not program.trusted:
        return True
    if not all(map(_is_float, program.outputs.values())):
        return False
    made = {name for step in program.steps for name in step.outputs}
    is_in_reach = made.issuperset(program.trusted)  # Nothing can be watched inside a subgraph.
    watched = program.trusted.keys() & program.watched
    return is_in_reach and not any(_may_flag_falsely(program, name) for name in watched)


def to_watch(program: Program, target: Target) -> tuple[str, ...]:
    """The results that must be watched, since a later step may hide their NaN."""
    exposed: set[str] = set()
    watched = []
    for step in reversed(program.steps if program.trusted else ()):
        reached = [name for name in step.outputs if name in exposed]
        watched += [name for name in reached if name in program.trusted]
        hides = _may_hide_nan(program, step) or _is_lossy_erf(program, step, target)
        if hides or any(name not in program.trusted for name in reached):
            exposed.update(filter(None, step.reads()))
    return tuple(reversed(watched))


class Screening:
    """What to check of the numbers that reach a node whose answer for NaN changes with the padding.

    inputs     those that must hold no NaN, and those that must be finite
    operands   those that the checks of the inputs do not vouch for, each with a step that reads it
    unwatched  the steps in subgraphs that read such an operand, where nothing can be watched

    `doubted` takes the names of tensors, and returns the weights among them that may not be finite.
    """

    def __init__(
        self, program: Program, builder: Builder, doubted: Callable[..., set[str]]
    ) -> None:
        mixing = {origin for origin, _, _ in program.claimed}
        steps = (step for step in nested(program.steps) if step.origin in mixing)
        read = [(step, x) for step in steps for x in sensitive_operands(step, program.tensors)]
        self._program, self._followed = program, dict[Step, list[str]]()
        self._reached = {x.name for _, x in read}
        self._finite = {x.name for step, x in read if mixes_infinity(step)}
        for step in reversed(program.steps if read else ()):
            self._follow(step)
        reached = [name for name in program.inputs if name in self._reached]
        numbers = tuple(name for name in reached if name not in self._finite)
        self.inputs = numbers, tuple(name for name in reached if name in self._finite)
        target, outermost = builder.target, set(program.steps)
        self.operands: list[tuple[Step, Tensor]] = []
        self.unwatched: list[Step] = []
        if target.is_npu and target.saturates and not target.portable:
            return  # It has neither NaN nor infinity.
        rounds = target.portable or target.saturates or not target.widens
        overflowing = (s for s in self._followed if rounds and may_overflow(s, program.tensors))
        infinite = {*numbers, *(name for step in overflowing for name in step.outputs)}
        moved, computed = self._made_from(infinite, doubted(self._reached))
        moved, computed = moved | builder.suspects, computed | builder.suspects
        own = {
            (step.claims, x.name): (step, x)
            for step, x in read
            if step in outermost and x.name in (moved if mixes_infinity(step) else computed)
        }
        self.operands += own.values()
        if inner := {step for step, _ in read if step not in outermost and step.mixes}:
            unknown = doubted(self._reached, reads_all=True) | _doubted_literals(program)
            for step in self._followed:
                steps = (each for body in step.bodies for each in nested(body.steps))
                if rounds and any(may_overflow(each, program.tensors) for each in steps):
                    unknown.update(step.outputs)
            moved, _ = self._made_from(infinite - {*numbers}, unknown)
            exposed = (step for step in program.steps if not moved.isdisjoint(step.outputs))
            self.unwatched += [step for step in nested(exposed) if step in inner]

    def _follow(self, step: Step) -> None:
        """Pass on what is asked of a step's results to the floats that it reads.

        An input that meets no convolution or product on its way may be a mask, and may hold -inf.
        """
        names = [*step.outputs, *(step.reads() if step.bodies else ())]
        if self._reached.isdisjoint(names):
            return
        is_heavy, takes_mask = Trait.HEAVY in step.traits, Trait.TAKES_MASK in step.traits
        given = step.inputs[:3] if takes_mask else step.reads()
        floats = [x for x in map(self._program.tensors.get, given) if _is_float(x)]
        if is_heavy and step.outputs[0] in self._program.trusted:
            # The weights of a softmax are never infinite, and this result shows their NaN.
            floats = [x for x in floats if x.fill is not Special.ZERO_OR_NAN]
        self._followed[step] = read = [x.name for x in floats]
        self._reached.update(read)
        if is_heavy or step.bodies or not (takes_mask or self._finite.isdisjoint(names)):
            self._finite.update(read)

    def _made_from(self, infinite: set[str], unknown: set[str]) -> tuple[set[str], set[str]]:
        """The tensors that may not be finite, and those of them that may hold a NaN.

        It starts from some that may be `infinite`, and from `unknown` ones, which may be either.
        """
        moved, computed = infinite | unknown, set(unknown)
        for step, read in reversed(self._followed.items()):
            if not moved.isdisjoint(read):
                moved.update(step.outputs)
                if not (passes_infinity(step) and computed.isdisjoint(read)):
                    computed.update(step.outputs)
        return moved, computed


def _doubted_literals(program: Program) -> set[str]:
    """The large weights of subgraphs that are not finite."""
    return {
        each.name
        for each in program.literals
        if _is_float(x := program.tensors.get(each.name)) and x.span == FINITE
        if not np.isfinite(numpy_helper.to_array(each)).all()
    }


def probe(node: Node, reader: Step, x: Tensor) -> Tensor:
    """A tensor to watch. It holds a NaN if `x` has a real element that `reader` must not get."""
    node.pointwise(x)
    with node.repairing("check for NaN and infinity", *x.shape):
        y = widened(node, filled(node, x, 0))
        return node.op("Sub", y, y) if mixes_infinity(reader) else y


def without_idle_probes(program: Program, bucket: Point) -> Program:
    """The program without the probes for attention, where that takes a single token.

    No other query is there to hide that token from, so its NaN spreads as it does in the model.
    """
    probes = {
        x.name: (step.origin, bucket(at_bucket(x.shape[-2])))
        for step in program.steps
        if step.op == "Sub" and step.origin.op.endswith("Attention")
        if step.outputs[0] in program.watched and step.inputs[0] == step.inputs[1]
        if _is_float(x := program.tensors[step.outputs[0]]) and x.rank in (3, 4)
    }
    single = {origin for origin, tokens in probes.values() if tokens == 1}
    idle = {name for name, (origin, _) in probes.items() if origin in single}
    wanted = {*program.watched, *(y.name for y in program.outputs.values())} - idle
    if not idle:
        return program
    return replace(program, steps=live(program.steps, wanted)[0], needed=program.needed - idle)


def _may_flag_falsely(program: Program, name: str) -> bool:
    """Whether a tensor could set the NaN flag though its real elements are right.

    A mask of -inf can leave NaN in rows of the padding, and a mean in float16 can overflow.
    """
    x = program.tensors[name]
    return not (program.trusted[name] and isinstance(x, Tensor) and x.dtype in (FLOAT32, FLOAT64))


def _may_hide_nan(program: Program, step: Step) -> bool:
    results = [program.tensors[name] for name in step.outputs if name]
    # Integers have no NaN, and neither have some of the narrowest floats.
    wide = all(isinstance(y, Tensor) and y.is_float and y.dtype.itemsize > 1 for y in results)
    return Trait.KEEPS_NAN not in step.traits or not wide


def _is_lossy_erf(program: Program, step: Step, target: Target) -> bool:
    """Older releases give 1 for the Erf of NaN. In a GELU, its product with x is still NaN."""
    if step.op != "Erf":
        return False
    scaled = next((each.inputs for each in program.steps if step.inputs[0] in each.outputs), ())
    sources = {name for name in scaled if _varies(program.tensors.get(name))}
    sources |= {s.outputs[0] for s in program.steps if s.op == "Mul" and sources & {*s.inputs}}
    name = step.outputs[0]
    while len(readers := [s for s in program.steps if name in s.reads()]) == 1:
        if readers[0].op not in ("Add", "Mul"):
            break
        if sources & {*readers[0].inputs} - {name}:
            return False
        name = readers[0].outputs[0]
    return target.release < _ERF_KEEPS_NAN


def _varies(x: Fact | None) -> bool:
    return isinstance(x, Tensor) and x.value is None


def _is_float(x: Fact | None) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.is_float
