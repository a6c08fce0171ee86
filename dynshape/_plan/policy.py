"""What a session was asked to do, and the plan that this gives for a signature."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dynshape._compile.passes import Constraints, Graph, Signature, recalled
from dynshape._config.buckets import Follows, PerSize, parse_size
from dynshape._config.settings import Combination, Setting, Source
from dynshape._config.state import StateNames
from dynshape._errors import ConfigError
from dynshape._plan.combinations import as_settings, resolved
from dynshape._plan.context import with_context, without_remainders
from dynshape._plan.limits import refuse_unusable
from dynshape._plan.plan import Plan, largest_bucket
from dynshape._plan.selection import select, unknown_dim

_CHOICES = {
    "while_compiling": ("wait", "cpu"),
    "padding": ("exact", "strict", "plain"),
    "overflow": ("split", "grow", "error"),
}


@dataclass(frozen=True)
class Policy:
    settings: tuple[Setting, ...] = ()
    padding: str = "exact"
    overflow: str = "split"
    pad_values: Mapping[str, Any] = field(default_factory=dict)
    max_loaded: int | None = None
    combinations: tuple[Combination, ...] = ()
    while_compiling: str = "wait"
    merge: bool = False
    allows_cpu: bool = True
    trusts_nothing: bool = False
    adapts: bool = True  # If not, adaptive dims take the ladder of "auto".
    state: StateNames = field(default_factory=StateNames)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise ConfigError(
                    f"{name} is one of {', '.join(map(repr, choices))}; got {value!r}."
                )
        if not isinstance(self.merge, bool):
            raise ConfigError(f"merge is True or False; got {self.merge!r}.")
        if self.max_loaded is not None:
            object.__setattr__(self, "max_loaded", parse_size(self.max_loaded, "max_loaded"))
        if not isinstance(self.pad_values, Mapping):
            raise ConfigError(f"pad_values maps input names to values; got {self.pad_values!r}.")
        if self.pad_values and self.padding != "plain":
            raise ConfigError(
                "pad_values needs padding='plain'. Exact padding gives the same answer whatever "
                "the padding holds, so leave pad_values out."
            )

    def optional(self) -> "Policy":
        """For one of several models, which has only some of the dims that are named."""

        def lenient(settings: tuple[Setting, ...]) -> tuple[Setting, ...]:
            return tuple(replace(setting, optional=True) for setting in settings)

        combinations = tuple(map(lenient, self.combinations))
        state = replace(self.state, optional=True)
        return replace(
            self, settings=lenient(self.settings), combinations=combinations, state=state
        )


def make_plan(
    graph: Graph, signature: Signature, policy: Policy, witness: Mapping[str, int] | None = None
) -> Plan:
    """With a `witness`, the plan is for requests like it, which the first plan does not fit."""
    chosen, unmatched = select(signature, policy.settings)
    state = policy.state.among(signature.inputs, graph.outputs)
    chosen = without_remainders(signature, chosen)
    chosen |= (combined := as_settings(resolved(signature, policy.combinations)))
    formulas = {n: s for n, s in chosen.items() if isinstance(s.buckets, Follows) and not witness}
    constraints = Constraints(
        unpadded=frozenset(n for n, each in chosen.items() if isinstance(each.buckets, PerSize)),
        follows={name: (str(each.buckets), each.where) for name, each in formulas.items()},
        strength={name: len(Source) - each.source for name, each in chosen.items()},
        witness=witness,
        plain=policy.padding == "plain",
        allows_cpu=policy.allows_cpu,
        trusts_nothing=policy.trusts_nothing,
        state={} if policy.padding == "plain" else state,
        largest={name: most for name, each in chosen.items() if (most := largest_bucket(each))},
    )
    analysis = recalled(graph, signature, constraints)
    from_data = [name for name in analysis.free if name not in signature.dims]
    for setting in unmatched:
        if (name := analysis.dim_named(setting.key)) in from_data:
            chosen.setdefault(name, setting)
        elif witness is None and (error := unknown_dim(signature, setting, from_data)):
            raise error
    combinations = resolved(signature, policy.combinations, analysis)
    for setting in (each for combination in combinations for each in combination.unknown):
        if witness is None and (error := unknown_dim(signature, setting, from_data)):
            raise error
    # Of two dims that turn out to be one, the leader now has the sizes of both.
    chosen = {n: each for n, each in chosen.items() if n not in combined} | as_settings(
        combinations
    )
    plan = Plan(graph, analysis, constraints, *with_context(analysis, chosen, combinations, state))
    if not policy.adapts:
        plan.adaptive = frozenset()
    for name, setting in plan.settings.items():
        # An optional one may be meant for another branch, or another model.
        if witness is not None or setting.optional:
            continue
        if name in plan.ladders:
            refuse_unusable(name, setting, analysis.requirements)
        size, most = analysis.sizes[name], largest_bucket(setting)
        if isinstance(size, int) and most and most < size:
            raise ConfigError(f"{setting.where} ends at {most}, and the model needs {name}={size}.")
    return plan
