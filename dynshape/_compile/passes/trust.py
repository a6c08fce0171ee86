"""What must be checked on each request, where a repair relies on its numbers being finite.

Attention skips costly repairs by presuming that its padding is finite. If that is false, real
elements of its result turn to NaN, and the request runs again. The NaN usually reaches an output.
But a comparison, a Relu or a quantiser can turn it back into a number. Then the graph *watches* the
result itself, and reports its mean in one more output, the NaN flag.
"""

from collections.abc import Iterable

from dynshape._compile.ir.facts import FLOAT32, FLOAT64, Fact, Tensor
from dynshape._compile.ir.program import Program, Step, nested
from dynshape._compile.ir.registry import Trait
from dynshape._compile.rules.special_values import mixes_infinity, orders_nan


def can_be_checked(program: Program) -> bool:
    """Whether a run would reveal it if padding that was presumed finite were not."""
    if not program.trusted:
        return True
    if not all(map(_is_float, program.outputs.values())):
        return False
    made = {name for step in program.steps for name in step.outputs}
    is_in_reach = made.issuperset(program.trusted)  # Nothing can be watched inside a subgraph.
    return is_in_reach and not any(_may_flag_falsely(program, name) for name in program.watched)


def to_watch(program: Program) -> tuple[str, ...]:
    """The results that must be watched, since a later step may hide their NaN."""
    exposed: set[str] = set()
    watched = []
    for step in reversed(program.steps if program.trusted else ()):
        reached = [name for name in step.outputs if name in exposed]
        watched += [name for name in reached if name in program.trusted]
        if _may_hide_nan(program, step) or any(name not in program.trusted for name in reached):
            exposed.update(filter(None, step.reads()))
    return tuple(reversed(watched))


def inputs_to_screen(program: Program) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The inputs that must hold no NaN, and those that must be finite.

    They reach a node whose answer for such a number changes with the padding.
    """
    mixing = {origin for origin, _, _ in program.claimed}
    steps = [step for step in nested(program.steps) if step.origin in mixing]
    ordered = _sources(program, filter(orders_nan, steps))
    finite = _sources(program, filter(mixes_infinity, steps))
    return tuple(name for name in ordered if name not in finite), finite


def _sources(program: Program, steps: Iterable[Step]) -> tuple[str, ...]:
    """The float inputs that reach these steps. A mask may hold -inf, which ends at its softmax."""
    own = set(steps)
    # Attention's mask and cache come after its queries, keys and values.
    names = {x.name for step in own for x in step.claims.inputs[:3] if x}
    for step in reversed(program.steps if names else ()):
        passes_on = step not in own and Trait.TAKES_MASK not in step.traits
        feeding = passes_on and not names.isdisjoint(step.outputs)
        if feeding or (step.bodies and not names.isdisjoint(step.reads())):
            names.update(step.reads())
    return tuple(name for name, x in program.inputs.items() if name in names and _is_float(x))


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


def _is_float(x: Fact) -> bool:
    return isinstance(x, Tensor) and x.is_float
