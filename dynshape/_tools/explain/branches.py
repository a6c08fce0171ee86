"""One explanation of a model whose inputs choose between branches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from dynshape._compile.passes import Graph, Signature
from dynshape._compile.passes.analysis import VERDICTS
from dynshape._plan import Plan
from dynshape._tools.explain.explanation import Explanation, axes_of
from dynshape._tools.trials.inputs import spell_values

Value = TypeVar("Value")


def combined(graph: Graph, plans: Sequence[Plan], parts: Sequence[Explanation]) -> Explanation:
    """Each dim has its worst verdict. What holds for some branches only is left to those."""
    whole = Signature.of(graph.proto)

    def agreed(field: Callable[[Explanation], Mapping[str, Value]]) -> dict[str, Value]:
        """The entries that are the same in each branch that has their dim."""
        entries = {name: value for part in parts for name, value in field(part).items()}
        return {
            name: value
            for name, value in entries.items()
            if all(field(part).get(name) == value for part in parts if name in part.buckets)
        }

    def joined(field: Callable[[Explanation], Sequence[Any]]) -> list[Any]:
        every = [each for part in parts for each in field(part)]
        return [each for index, each in enumerate(every) if each not in every[:index]]

    first, free = (
        parts[0],
        [(n, b) for p in parts for n, b in p.buckets.items() if n not in p.follows],
    )
    return Explanation(
        verdicts={
            name: max((part.verdicts.get(name, "safe") for part in parts), key=VERDICTS.index)
            for name in whole.dims
        },
        buckets=dict.fromkeys(whole.dims, "unread") | agreed(lambda x: x.buckets) | dict(free),
        limits=agreed(lambda part: part.limits),
        follows=agreed(lambda part: part.follows),
        outputs={
            name: shape if all(part.outputs[name] == shape for part in parts) else None
            for name, shape in first.outputs.items()
        },
        requirements=[r for r in first.requirements if all(r in p.requirements for p in parts)],
        repairs=joined(lambda part: part.repairs),
        leaks=joined(lambda part: part.leaks),
        stages=[stage for part in parts for stage in part.stages],
        axes=axes_of(whole),
        adaptive=joined(lambda part: part.adaptive),
        combinations=joined(lambda part: part.combinations),
        multiples=agreed(lambda part: part.multiples),
        splitting=agreed(lambda part: part.splitting),
        merging=first.merging if all(part.merging == first.merging for part in parts) else None,
        fallbacks=joined(lambda part: part.fallbacks),
        branches={
            f"{number}, for {spell_values(plan.example) or 'some sizes'}": part
            for number, (plan, part) in enumerate(zip(plans, parts, strict=True), 1)
        },
    )
