"""How a model is padded: which dims follow others, which are padded, and in what stages."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from dynshape._compile.ir.arithmetic import small_shape
from dynshape._compile.ir.facts import Fact, Opaque, Tensor, scalars
from dynshape._compile.ir.parts import Caches
from dynshape._compile.ir.program import nested
from dynshape._compile.passes.bounding import bounded_stage, falls_short, offsets_of
from dynshape._compile.passes.stages import AnalysedStage, Host, Static
from dynshape._compile.passes.staging import Stager
from dynshape._compile.passes.survey import DataDims, Graph, Survey, fed
from dynshape._compile.passes.ties import solve, tied_as_a_whole
from dynshape._compile.passes.trust import can_be_checked
from dynshape._errors import ConfigError
from dynshape._plan.case import LeakingNode
from dynshape._plan.signature import Dims, Signature
from dynshape._plan.values import Origin, Repair
from dynshape._sizes import (
    Size,
    actual,
    all_dims,
    at_bucket,
    dim,
    is_measured,
    parse,
    spell,
    substitute,
    variables,
)

VERDICTS = ("safe", "repaired", "split", "unpadded")


@dataclass(frozen=True)
class Constraints:
    """What the caller asks of an analysis."""

    unpadded: frozenset[str] = frozenset()
    follows: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # A formula, its setting.
    # Of two tied dims, the weaker follows.
    strength: Mapping[str, int] = field(default_factory=dict)
    witness: Mapping[str, int] | None = None  # A request that every assumption must fit.
    plain: bool = False  # Repair nothing.
    allows_cpu: bool = True
    trusts_nothing: bool = False  # Presume nothing of the padding's finiteness.
    zeroed: bool = True  # Whether inputs arrive padded with zeros.
    state: Mapping[str, str | None] = field(default_factory=dict)  # Inputs, with their outputs.
    largest: Mapping[str, int] = field(default_factory=dict)  # The last bucket of some dims.


@dataclass(frozen=True, eq=False)
class Analysis(Dims):
    stages: Sequence[AnalysedStage]
    outputs: Mapping[str, Fact]
    leaks: Sequence[LeakingNode]
    repairs: Sequence[tuple[Origin, Repair]]
    plain: bool = False
    data_dims: Mapping[str, str] = field(default_factory=dict)  # By `tensor:axis`.
    is_split: bool = False  # Whether the host has more to do than `_is_housekeeping` allows.

    def dim_named(self, key: str | int) -> str:
        """A dim that the data decides may also be named by its tensor and axis."""
        return self.data_dims.get(str(key), str(key))

    @property
    def statics(self) -> list[Static]:
        return [stage for stage in self.stages if isinstance(stage, Static)]

    def is_independent(self, name: str) -> bool:
        """Whether a request can be cut along a dim, and the results of its parts joined."""
        whole = len(self.stages) == 1 and not self.plain_leaks and name in self.free
        # Rules follow the positions along a dim only if it is padded.
        return whole and self.is_padded(name) and self.statics[0].is_independent(name)

    @property
    def plain_leaks(self) -> bool:
        return self.plain and bool(self.leaks)

    @cached_property
    def verdicts(self) -> dict[str, str]:
        repaired = frozenset[str]().union(*(repair.dims for _, repair in self.repairs))

        def rank(name: str) -> int:
            if not self.is_padded(name):
                return 3
            return 2 if self.is_split else int(name in repaired)

        return {
            dim_name: VERDICTS[max(map(rank, all_dims([self.sizes[dim_name]])), default=0)]
            for dim_name in self.signature.dims
        }

    @cached_property
    def identity(self) -> str:
        """A digest that tells this analysis from the others of its model."""
        programs = [stage.program for stage in self.statics]
        parts = [
            [(each.name, each.shape) for each in self.signature.inputs.values()],
            [(name, spell(size), self.is_padded(name)) for name, size in self.sizes.items()],
            sorted(spell(each.condition) for each in self.requirements),
            # The largest bucket decides where the stages of a tiled model end.
            [(sorted(stage.inputs), sorted(stage.outputs)) for stage in self.stages],
            [self.plain, [each.trusting for each in programs]],
            [stage.kept for stage in self.statics],
            # Other settings can give the same sizes by other steps, which take other size inputs.
            [(x.op, x.inputs, x.outputs) for each in programs for x in nested(each.steps)],
            [(x.name, x.elements, x.along) for each in programs for x in each.size_inputs],
        ]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def analyse(graph: Graph, signature: Signature, constraints: Constraints) -> Analysis:
    """Pad every dim if that is exact; else split the model; else leave some dims unpadded.

    A dim whose only bucket is 1 needs no padding. If it reaches a leak, it is taken to be 1.
    """
    analysis = _analysed(graph, signature, constraints)
    reached = {name for leak in analysis.leaks for name in leak.dims if name in signature.dims}
    ones = {name: ("1", name) for name in sorted(reached) if constraints.largest.get(name) == 1}
    if not ones or constraints.witness is not None:
        return analysis
    fixed = _analysed(
        graph, signature, replace(constraints, follows={**constraints.follows, **ones})
    )
    return fixed if len(fixed.leaks) < len(analysis.leaks) else analysis


def _analysed(graph: Graph, signature: Signature, constraints: Constraints) -> Analysis:
    survey, sizes = settled(graph, signature, constraints, past_leaks=True)
    if constraints.plain:
        return _unrepaired(survey, signature, sizes)
    if falls_short(survey) and (
        whole := _bounded(graph, signature, constraints, offsets_of(survey))
    ):
        return whole
    given = constraints
    leaks: list[LeakingNode] = []
    if survey.hosts:
        if constraints.allows_cpu and (split := _split(survey, signature, sizes, constraints)):
            return split
        survey, sizes = settled(graph, signature, constraints)
        while survey.leaks:
            leaks += survey.leaks
            constraints = replace(constraints, unpadded=constraints.unpadded | survey.leaks[0].dims)
            survey, sizes = settled(graph, signature, constraints)
    stage = survey.stage(graph.outputs)
    if not can_be_checked(stage.program):  # Without that trust, another node may leak.
        return _analysed(graph, signature, replace(given, trusts_nothing=True))
    repairs = stage.program.repairs
    return Analysis(signature, sizes, stage.requirements, [stage], stage.outputs, leaks, repairs)


def _bounded(
    graph: Graph, signature: Signature, constraints: Constraints, offsets: frozenset[str]
) -> Analysis | None:
    """One static stage that allocates by upper bounds, if `bounding` can make one."""
    survey, sizes = settled(graph, signature, constraints, offsets=offsets)
    if not (stage := bounded_stage(survey, graph.outputs)):
        return None
    if not can_be_checked(stage.program):
        return _bounded(graph, signature, replace(constraints, trusts_nothing=True), offsets)
    repairs = stage.program.repairs
    return Analysis(signature, sizes, stage.requirements, [stage], stage.outputs, [], repairs)


def settled(
    graph: Graph,
    signature: Signature,
    constraints: Constraints,
    past_leaks: bool = False,
    offsets: frozenset[str] | None = None,
) -> tuple[Survey, dict[str, Size]]:
    """Walk the graph again and again, until it ties no more dims together.

    With `offsets`, these are the walks of `bounding`, which allocate by upper bounds.
    """
    sizes, data_dims = _constrained(signature, constraints), DataDims(graph, signature)

    def new_dim(op: str, tensor: str, axis: int) -> Size:
        name = data_dims.name(op, tensor, axis)
        return sizes.setdefault(name, dim(name))

    def weakness(name: str) -> tuple[bool, int, int]:
        return name not in signature.dims, -constraints.strength.get(name, 0), [*sizes].index(name)

    def may_follow(name: str, other: str) -> bool:
        return other in signature.dims or weakness(other) < weakness(name)

    def is_context(name: str, terms: frozenset[str]) -> bool:
        """Whether a dim that is the sum of two others must follow them, however strong it is."""
        sized = constraints.strength.keys()
        return bool(constraints.state) or (name in sized and not sized.isdisjoint(terms))

    renamed: set[Size] = set()
    while True:
        builder = graph.builder(constraints.witness, constraints.trusts_nothing)
        builder.caches = Caches(
            constraints.state, graph.writable(constraints.state), constraints.largest
        )
        builder.uses_upper_bounds = offsets is not None
        inputs = _inputs(graph, signature, sizes, constraints.zeroed)
        survey = Survey(graph, builder, inputs, offsets or (), data_dims=data_dims.by_place)
        if past_leaks:
            survey.visit_all(new_dim, renamed)
        else:
            survey.visit(range(len(graph.nodes)))
        ties = [actual(tie) for tie in builder.ties if not is_measured(tie)]
        if solve(ties, sizes, weakness, may_follow, is_context):
            continue
        met = {size for fact in survey.facts.values() for size in scalars(fact)}
        if constraints.plain or not (more := tied_as_a_whole(ties, met, signature.dims) - renamed):
            used = all_dims(met)
            return survey, {n: s for n, s in sizes.items() if n in used or n in signature.dims}
        renamed |= more


def _constrained(signature: Signature, constraints: Constraints) -> dict[str, Size]:
    own: dict[str, Size] = {n: dim(n, padded=n not in constraints.unpadded) for n in signature.dims}
    sizes = dict(own)
    for name, (text, where) in constraints.follows.items():
        (variable,) = variables(own[name])
        formula = parse(text, sizes, where)
        if variable in variables(formula):
            raise ConfigError(f"{where}: {name} cannot follow from itself. Give it buckets.")
        sizes = {each: substitute(size, {variable: formula}) for each, size in sizes.items()}
    return sizes


def _inputs(
    graph: Graph, signature: Signature, sizes: Mapping[str, Size], zeroed: bool
) -> dict[str, Fact]:
    types = {value.name: value.type for value in graph.proto.input}
    return {
        name: Opaque(name, types[name])
        if each.shape is None
        else fed(name, each, (sizes[d] if isinstance(d, str) else d for d in each.shape), zeroed)
        for name, each in signature.inputs.items()
    }


def _split(
    survey: Survey, signature: Signature, sizes: Mapping[str, Size], constraints: Constraints
) -> Analysis | None:
    if not any(leak.dims for leak in survey.leaks) and sizes.keys() <= {*signature.dims}:
        return None
    stager = Stager(survey, sizes.keys() - signature.dims, constraints.witness)
    stages = stager.stages()
    statics = [stage for stage in stages if isinstance(stage, Static)]
    if not any(stage.extents for stage in statics):
        return None  # No padded stage is left, so splitting saves no compile.
    new_buckets = any(not stage.dims <= {*signature.dims} for stage in statics)
    is_reached = new_buckets or any(leak.dims & {*signature.dims} for leak in survey.leaks)
    if not is_reached and not settled(survey.graph, signature, constraints)[0].leaks:
        return None  # No padding meets those nodes or their results, so one graph can hold them.
    outputs = {name: survey.facts[name] for name in survey.graph.outputs}
    requirements = [*stager.requirements(), *(r for stage in statics for r in stage.requirements)]
    repairs = [repair for stage in statics for repair in stage.program.repairs]
    is_split = (
        new_buckets
        or len(statics) > 1
        or not all(
            _is_housekeeping(stage, survey, stage is stages[0])
            for stage in stages
            if isinstance(stage, Host)
        )
    )
    leaks = survey.leaks if is_split else []
    analysis = Analysis(signature, sizes, requirements, stages, outputs, leaks, repairs)
    return replace(analysis, data_dims=survey.data_dims, is_split=is_split)


def _is_housekeeping(stage: Host, survey: Survey, is_first: bool) -> bool:
    """Whether a host stage is so slight that the model does not count as split.

    The first stage may make positions from a few integers, such as the height and the width of a
    grid. A later one may trim the results, as to the number of steps that a decoder took.
    """
    if not is_first:
        return all(node.op_type == "Slice" and not node.domain for node in stage.nodes)
    given = (survey.inputs[name] for name in stage.inputs)
    return all(
        isinstance(x, Tensor) and x.dtype.kind in "iu" and small_shape(x.shape) is not None
        for x in given
    )


def _unrepaired(survey: Survey, signature: Signature, sizes: Mapping[str, Size]) -> Analysis:
    """The graph as it is at the bucket's sizes, with the output sizes of the padded one."""
    graph, repaired = survey.graph, survey.stage(survey.graph.outputs)
    inputs = _inputs(
        graph, signature, {n: at_bucket(size) for n, size in sizes.items()}, zeroed=False
    )
    plain = Survey(graph, graph.builder(), inputs)
    plain.visit(range(len(graph.nodes)))
    raw, dims = plain.stage(graph.outputs), set(signature.dims)
    outputs = {
        name: fact if all_dims(scalars(fact)) <= dims else raw.outputs[name]
        for name, fact in repaired.outputs.items()
    }
    requirements = [r for r in repaired.requirements if all_dims([r.condition]) <= dims]
    extents = [size for size in repaired.extents if all_dims([size]) <= dims]
    every = [*requirements, *raw.requirements]
    stage = Static(raw.program, survey.inputs, outputs, every, extents, repaired.program)
    leaks = [leak for leak in survey.leaks if leak.dims]
    sizes = {name: sizes[name] for name in signature.dims}
    repairs = repaired.program.repairs
    return Analysis(signature, sizes, requirements, [stage], outputs, leaks, repairs, plain=True)
