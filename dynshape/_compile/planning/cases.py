"""From a model without branches and its settings to a case: an analysis, and its buckets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dynshape._compile.ir.facts import Tensor
from dynshape._compile.passes import Analysis, Constraints, Graph, Static, analyse, signature_of
from dynshape._compile.passes.merging import Merged, merging_by_stage
from dynshape._compile.passes.tile_stages import analyse_for_tiles
from dynshape._compile.planning.combinations import Resolved, as_settings, leader, resolved
from dynshape._compile.planning.context import with_context, without_remainders
from dynshape._compile.planning.limits import limits_of, refuse_unusable
from dynshape._compile.planning.lowering import ports_of, stages_of, with_smaller_tiles
from dynshape._compile.planning.notices import dispute, fallback_notice
from dynshape._compile.planning.selection import select, unknown_dim
from dynshape._compile.planning.state import spare_room
from dynshape._config.buckets import Adaptive, Auto, Fixed, Follows, PerSize, ladder
from dynshape._config.policy import Policy
from dynshape._config.settings import Setting, SettingSource
from dynshape._errors import ConfigError
from dynshape._plan import Case, Change, Signature
from dynshape._plan.buckets import MOST_BUCKETS, Ladder, Maximum

_ORDINARY = Change()


@dataclass(frozen=True, eq=False, kw_only=True)
class AnalysedCase(Case):
    """A case, with what the compiler made it from. That is not stored with a plan."""

    graph: Graph
    analysis: Analysis
    constraints: Constraints  # What the caller asked of the analysis.
    settings: Mapping[str, Setting]  # The one that wins for each dim.
    limits: Mapping[str, int]  # The model's own maximum for some dims.
    merged: Mapping[Static, Merged]


def make_case(graph: Graph, policy: Policy, change: Change = _ORDINARY) -> AnalysedCase:
    signature = change.signature or signature_of(graph.proto)
    constraints, analysis, settings, combinations = _analysed(graph, signature, policy, change)
    maxima = _maxima(analysis, settings)
    if change.shares_statistics:
        largest = {name: most.size for name, most in maxima.items()}
        analysis = analyse_for_tiles(graph, analysis, constraints, largest)
    # A case with a witness serves rare requests, which are not worth merged graphs.
    merges = policy.merge and change.witness is None
    merging = merging_by_stage(graph, analysis, constraints) if merges else {}
    merged = {stage: each.merged for stage, each in merging.items() if each.merged}
    ladders, statics = _ladders(analysis, settings), analysis.statics
    facts = (fact for stage in statics for fact in stage.program.facts.values())
    lengths = (size for fact in facts if isinstance(fact, Tensor) for size in fact.shape)
    adaptive = (
        name
        for name in (analysis.free if policy.adapts else ())
        if name not in settings or isinstance(settings[name].buckets, Adaptive)
    )
    variant = " with statistics" * change.shares_statistics
    case = AnalysedCase(
        signature,
        analysis.sizes,
        analysis.requirements,
        key=f"model {graph.proto.name}",
        outputs=ports_of(analysis.outputs),
        stages=stages_of(graph, analysis, combinations, merged, variant),
        change=change,
        ladders=ladders,
        unpadded_sizes={
            name: each.buckets.sizes
            for name, each in settings.items()
            if name not in ladders and isinstance(each.buckets, Fixed)
        },
        maxima=maxima,
        adaptive=frozenset(adaptive),
        tokens=next((n for n in ladders if n in settings and settings[n].role == "tokens"), None),
        lengths=tuple(dict.fromkeys(lengths)),
        repairs=analysis.repairs,
        leaks=analysis.leaks,
        notice=fallback_notice(analysis),
        unreliable=dispute(analysis),
        drops_checks=any(stage.program.drops_checks for stage in statics),
        spare_room=spare_room(graph, analysis),
        graph=graph,
        analysis=analysis,
        constraints=constraints,
        settings=settings,
        limits={name: most for name, (most, _) in limits_of(analysis.requirements).items()},
        merged=merged,
    )
    if change.shares_statistics:
        return replace(case, stages=with_smaller_tiles(case))
    _refuse_excess(case)
    if change.witness is None:
        _refuse_unusable(case)
    if change == _ORDINARY and merges and _lacks_slots(case):
        copying = make_case(graph, policy, Change(copies_state=True))
        packs = any(stage.merged and stage.merged.packed_dims for stage in copying.statics)
        return copying if packs else case
    return case


def _lacks_slots(case: Case) -> bool:
    """Whether state stays in place, but in graphs that have only one row.

    Requests may still share a run by packing, if the cache is copied in and out.
    """
    if not case.statics or not (stage := case.statics[0]).in_place:
        return False
    return not (stage.merged and stage.merged.batch) or case.listed(stage.merged.batch) == (1,)


def largest_bucket(setting: Setting) -> int | None:
    buckets = setting.buckets
    if isinstance(buckets, Fixed):
        return None if setting.role == "first" else buckets.sizes[-1]
    return buckets.maximum if isinstance(buckets, Auto) else None


def _analysed(
    graph: Graph, signature: Signature, policy: Policy, change: Change
) -> tuple[Constraints, Analysis, dict[str, Setting], Sequence[Resolved]]:
    """The analysis that the settings ask for, and those settings in terms of its dims."""
    witness = change.witness
    chosen, unmatched = select(signature, policy.settings)
    state = {} if change.copies_state else policy.state.among(signature.inputs, graph.outputs)
    chosen = without_remainders(signature, chosen)
    chosen |= (combined := as_settings(resolved(signature, policy.combinations)))
    formulas = {n: s for n, s in chosen.items() if isinstance(s.buckets, Follows) and not witness}
    constraints = Constraints(
        unpadded=frozenset(n for n, each in chosen.items() if isinstance(each.buckets, PerSize)),
        follows={name: (str(each.buckets), each.where) for name, each in formulas.items()},
        strength={name: len(SettingSource) - each.source for name, each in chosen.items()},
        witness=witness,
        plain=policy.padding == "plain",
        allows_cpu=policy.allows_cpu,
        trusts_nothing=change.trusts_nothing,
        state={} if policy.padding == "plain" or policy.state.is_copied else state,
        largest={name: most for name, each in chosen.items() if (most := largest_bucket(each))},
    )
    analysis = analyse(graph, signature, constraints)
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
    return constraints, analysis, *with_context(analysis, chosen, combinations, state)


def _ladders(analysis: Analysis, settings: Mapping[str, Setting]) -> dict[str, Ladder]:
    limits, ladders = limits_of(analysis.requirements), {}
    for name in analysis.free:
        setting = settings.get(name)
        largest = largest_bucket(setting) if setting else None
        limit, requirement = limits.get(name, (None, None))
        if setting and limit and largest and largest > limit:
            raise ConfigError(
                f"{setting.where}: the bucket {largest} is past the model's own limit for {name}, "
                f"{limit}, since {requirement}. Use buckets up to {limit}, or 'auto'."
            )
        buckets = setting.buckets if setting else Auto()
        if not analysis.is_padded(name) or isinstance(buckets, PerSize):
            continue
        if isinstance(buckets, Fixed):
            ladders[name] = Ladder(buckets.sizes, automatic=False)
        else:
            ladders[name] = Ladder(ladder(last) if (last := largest or limit) else ())
    return ladders


def _maxima(analysis: Analysis, settings: Mapping[str, Setting]) -> dict[str, Maximum]:
    """The maximum of each dim. Among tied dims the strongest source wins, and then the smallest."""
    found: dict[str, tuple[SettingSource, int, Setting]] = {}
    for name, setting in settings.items():
        if largest := largest_bucket(setting):
            name = leader(analysis, name)
            if name not in found or (setting.source, largest) < found[name][:2]:
                found[name] = setting.source, largest, setting
    return {
        name: Maximum(largest, setting.where, is_own=settings.get(name) is setting)
        for name, (_, largest, setting) in found.items()
    }


def _refuse_excess(case: Case) -> None:
    """Raise if the settings ask for too many buckets, or for one that is too large."""
    chosen = {name: case.listed(name) for name in case.ladders if name in case.maxima}
    joint = {name for stage in case.statics for each in stage.combinations for name in each}
    counts = (len(case.warmed(name)) for name in chosen if name not in joint)
    if (count := math.prod(counts)) > MOST_BUCKETS:
        raise ConfigError(
            f"The buckets of {', '.join(chosen)} make {count} combinations, and the limit is "
            f"{MOST_BUCKETS}. List fewer."
        )
    smallest = dict.fromkeys(case.free, 1)
    for stage in case.statics:
        for name, sizes in chosen.items():
            if sizes and (fault := stage.too_large(smallest | {name: sizes[-1]})):
                raise ConfigError(f"{case.maxima[name].where}: {fault}")


def _refuse_unusable(case: AnalysedCase) -> None:
    """Raise if a setting leaves a dim no bucket that the model accepts."""
    for name, setting in case.settings.items():
        if setting.optional:  # It may be meant for another branch, or another model.
            continue
        if name in case.ladders:
            refuse_unusable(name, setting, case.requirements)
        size, most = case.sizes[name], largest_bucket(setting)
        if isinstance(size, int) and most and most < size:
            raise ConfigError(f"{setting.where} ends at {most}, and the model needs {name}={size}.")
