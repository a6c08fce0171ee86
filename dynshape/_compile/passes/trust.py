"""What must be checked on each request, where a repair relies on its numbers being finite.

Attention skips costly repairs by presuming that its padding is finite. If that is false, real
elements of its result turn to NaN, and the request runs again. The NaN usually reaches an output.
But a comparison, a Relu or a quantiser can turn it back into a number. Then the graph *watches* the
result itself, and reports its mean in one more output, the NaN flag.

Other nodes, such as a maximum, give an answer for NaN or infinity that changes with the padding.
The inputs that reach them are *screened*. Where the model may itself make such a number on the way,
as in a division or by an overflow, the graph watches the node's operand.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeGuard

from dynshape._compile.ir.builder import Builder
from dynshape._compile.ir.facts import FLOAT32, FLOAT64, Fact, Leak, Special, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Program, Step, live, nested
from dynshape._compile.ir.registry import Trait
from dynshape._compile.ir.repairs import filled, widened
from dynshape._compile.passes.magnitudes import Magnitudes
from dynshape._compile.passes.weights import Weights
from dynshape._compile.rules.special_values import (
    largest_operand,
    may_overflow_halves,
    mixes_infinity,
    orders_nan,
    passes_infinity,
    sensitive_operands,
)
from dynshape._config.target import Target
from dynshape._plan.values import LARGEST_INPUT
from dynshape._sizes import Point, at_bucket

_ERF_KEEPS_NAN = (1, 32)


def can_be_checked(program: Program) -> bool:
    """Whether a run would reveal it if padding that was presumed finite were not."""
    if not program.trusted:
        return True
    if not all(map(_is_float, program.outputs.values())):
        return False
    made = {name for step in program.steps for name in step.outputs}
    is_in_reach = made.issuperset(program.trusted)  # One in a subgraph has no probe.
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
    """

    def __init__(self, program: Program, builder: Builder, weights: Weights) -> None:
        mixing = {origin for origin, _, _ in program.claimed}
        steps = (step for step in nested(program.steps) if step.origin in mixing)
        read = [(step, x) for step in steps for x in sensitive_operands(step, program.tensors)]
        self._program, self._followed = program, dict[Step, list[str]]()
        self._reached = {x.name for _, x in read}
        self._finite = {x.name for step, x in read if mixes_infinity(step, x)}
        # A repair may read a cache in parts, and leave out the step that joined its operand.
        every = live(builder.steps, program.needed | self._reached)[0] if read else []
        self._tensors = replace(program, steps=every).tensors
        for step in reversed(every):
            self._follow(step)
        reached = [name for name in program.inputs if name in self._reached]
        numbers = tuple(name for name in reached if name not in self._finite)
        self.inputs = numbers, tuple(name for name in reached if name in self._finite)
        self.operands: list[tuple[Step, Tensor]] = []
        target, outermost = builder.target, set(program.steps)
        if read and not (target.is_npu and target.saturates and not target.portable):  # No NaN.
            is_doubted = self._doubts(builder, weights, [step for step, _ in read])
            # In a subgraph, a loop's variables hide where an operand comes from.
            self.operands += {
                (step.claims, x.name): (step, x)
                for step, x in read
                if (is_doubted(step, x) if step in outermost else step.mixes)
            }.values()

    def _doubts(
        self, builder: Builder, weights: Weights, readers: list[Step]
    ) -> Callable[[Step, Tensor], bool]:
        """A test of whether a step's operand may hold a number that it must not get."""
        target, largest = builder.target, weights.among(self._reached)
        largest |= dict.fromkeys(self._reached.intersection(self._program.inputs), LARGEST_INPUT)
        magnitudes = Magnitudes(builder.steps, lambda name: largest.get(name, math.inf))
        # No step makes a weight, a constant of a subgraph, or a float that follows from sizes.
        given = (x for step in (*self._followed, *readers) for x in step.claims.inputs)
        stored = (x for x in given if _is_float(x) and x.name not in builder.makers)
        unknown = {x.name for x in stored if magnitudes.of(x) == math.inf}
        infinite = {*self.inputs[0]}
        rounds = target.portable or target.saturates or not target.widens
        for step in self._followed:
            if step.bodies or magnitudes.may_overflow(step.claims):
                unknown.update(step.outputs)
            elif rounds and may_overflow_halves(step, self._tensors):
                infinite.update(step.outputs)
        moved, computed = self._made_from(infinite, unknown)

        def is_doubted(step: Step, x: Tensor) -> bool:
            if x.name in builder.suspects or not mixes_infinity(step, x):
                return x.name in builder.suspects or x.name in computed
            is_strained = (
                step.claims.band or orders_nan(step) or magnitudes.may_overflow(step.claims)
            )
            is_large = is_strained and magnitudes.of(x) > largest_operand(step, x)
            return x.name in moved or bool(is_large)

        return is_doubted

    def _follow(self, step: Step) -> None:
        """Pass on what is asked of a step's results to the floats that it reads.

        An input that meets no convolution or product on its way may be a mask, and may hold -inf.
        """
        names = [*step.outputs, *(step.reads() if step.bodies else ())]
        if self._reached.isdisjoint(names):
            return
        is_heavy, takes_mask = Trait.HEAVY in step.traits, Trait.TAKES_MASK in step.traits
        given = step.inputs[:3] if takes_mask else step.reads()
        floats = [x for x in map(self._tensors.get, given) if _is_float(x)]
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


def probe(node: Node, reader: Step, x: Tensor) -> Tensor:
    """A tensor to watch. It holds a NaN if `x` has a real element that `reader` must not get."""
    node.pointwise(x)
    with node.repairing("check for NaN and infinity", *x.shape):
        y = widened(node, filled(node, x.but(value=None), 0))  # Or no step would make it.
        if not mixes_infinity(reader, x):
            return y
        return node.op("Sqrt", node.op("Sub", largest_operand(reader, x), node.op("Abs", y)))


def probe_in_subgraph(node: Node, program: Program, reader: Step, x: Tensor) -> Tensor:
    """Like `probe`, at the end of the subgraph that holds `reader`. Raises `Leak` if it cannot."""
    around = [step for step in nested(program.steps) if reader in nested([step])][:-1]
    target = node.builder.target  # The Loop that stands for a Scan reads that graph in any case.
    if (
        target.closed_loops
        and not target.lacks_scan
        and any(b.inputs for step in around for b in step.bodies)
    ):
        raise Leak("the provider cannot compile a loop that reads the graph around it")
    with node.builder.subgraph(is_apart=True) as steps:
        y = probe(node, reader, x.but(refill=None))
        y = node.raw("Identity", y.axes, y)
    next(body for body in around[-1].bodies if reader in body.steps).steps.extend(steps)
    return y


def without_idle_probes(program: Program, bucket: Point) -> Program:
    """The program without the probes for attention, where that takes a single token.

    No other query is there to hide that token from, so its NaN spreads as it does in the model.
    """
    probes = {
        x.name: (step.origin, bucket(at_bucket(x.shape[-2])))
        for step in program.steps
        if step.op == "Sqrt" and step.origin.op.endswith("Attention")
        if step.outputs[0] in program.watched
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
