"""Making sure that misplaced trust shows.

Attention skips costly repairs where its padding is presumed finite. If that is false, real elements
turn to NaN, and the session sees those in the results and repeats the run without padding. But a
comparison or a Max can turn a NaN back into a number. Then the causes are ruled out instead: values
in the request that are not finite, and overflow in half precision.
"""

from dynshape._compile.ir.facts import FLOAT32, FLOAT64, Tensor
from dynshape._compile.ir.program import Program
from dynshape._compile.ir.registry import Trait


def can_be_checked(program: Program) -> bool:
    """Whether the session can tell that a run trusted its padding wrongly."""
    if not program.trusted:
        return True
    if not all(isinstance(x, Tensor) and x.is_float for x in program.outputs.values()):
        return False
    return {*program.trusted.values()} <= {FLOAT32, FLOAT64} or not _may_hide_nan(program)


def inputs_to_screen(program: Program) -> tuple[str, ...]:
    """The inputs that must be finite, since the results would not show that they were not."""
    if not program.trusted or not _may_hide_nan(program):
        return ()
    sources = set(program.trusted)
    for step in reversed(program.steps):
        # A mask may hold -inf, which ends at the softmax.
        feeding = not sources.isdisjoint(step.outputs) and Trait.TAKES_MASK not in step.traits
        if feeding or (step.bodies and not sources.isdisjoint(step.reads())):
            sources.update(step.reads())
    floats = (name for name, x in program.inputs.items() if isinstance(x, Tensor) and x.is_float)
    return tuple(name for name in floats if name in sources)


def _may_hide_nan(program: Program) -> bool:
    tainted = set(program.trusted)
    for step in program.steps:
        if not tainted.isdisjoint(step.reads()):
            results = [program.tensors[name] for name in step.outputs if name]
            # Integers have no NaN, and neither have some of the narrowest floats.
            wide = (isinstance(y, Tensor) and y.is_float and y.dtype.itemsize > 1 for y in results)
            if Trait.KEEPS_NAN not in step.traits or not all(wide):
                return True
            tainted.update(y.name for y in results)
    return False
