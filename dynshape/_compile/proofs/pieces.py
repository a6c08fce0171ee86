"""The proof that pieces of a prompt give the whole prompt's answer, as data for the plan."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto

from dynshape._compile.ir.facts import BOOL, Tensor, scalars
from dynshape._compile.ir.inference import captures, reads
from dynshape._compile.ir.program import nested
from dynshape._compile.passes import Analysis
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.proofs.attention import Scores, has_half_state
from dynshape._compile.proofs.flow import (
    FAILURES,
    Flow,
    Unproven,
    attributes_of,
    kind_of,
    reason_of,
)
from dynshape._compile.proofs.host import HostGraphBuilder
from dynshape._compile.proofs.prover import SAME, Prover
from dynshape._plan.pieces import Choices, FirstBranch, Join, Proof, Refusal, ShapeFormulas
from dynshape._plan.values import Origin
from dynshape._signals import unless_signalled
from dynshape._sizes import Variable, all_dims, atom_of, dim, spell

_LARGEST_PROVEN_QUERY = 1e21  # With a looser bound, ordinary keys would seem to outweigh the mask.


def prove(
    flow: Flow, step: Flow, analysis: Analysis, along: str, key: str
) -> tuple[Proof | Refusal, dict[str, ModelProto]]:
    """For a prompt that takes the branch `flow`, in the graphs of `analysis`, cut along a dim.

    If that branch reads no state, the later pieces take the branch `step`. Also returns the host
    graphs, by their keys.
    """
    try:
        if flow.signature.inputs.keys().isdisjoint(flow.pairs) and step.state:
            later = _prover(step, along)
            return _proof(later, key, _Branches(_prover(flow, along), later))
        told, choices = _choices(flow, analysis)
        proof, graphs = _proof(_prover(flow, along, told), key)
    except unless_signalled(*FAILURES) as error:
        return Refusal(reason_of(error)), {}
    return replace(proof, choices=choices), graphs


def _proof(
    prover: Prover, key: str, branches: "_Branches | None" = None
) -> tuple[Proof, dict[str, ModelProto]]:
    flow, joins, refused = prover.flow, {}, {}
    for name in flow.graph.outputs:
        try:
            axis, numbers = prover.conclude(name)
            if axis is not None and name in flow.pairs.values():
                raise Unproven(f"the state {name} would hold only the last piece")
            if branches:
                branches.match_output(name)
            joins[name] = Join(axis, tuple(sorted(numbers)))
        except Unproven as fault:
            reason = prover.known[name].reason or str(fault) or f"{name} spans the whole prompt"
            if name in flow.pairs.values():
                raise Unproven(reason) from None
            refused[name] = reason
    inputs = _shapes(flow, flow.signature.inputs)
    opening, graphs = branches.opening(f"{key} first") if branches else (None, {})
    every = list(prover.checks)
    used = sorted({number for join in joins.values() for number in join.checks})
    joins = {name: Join(x.axis, tuple(map(used.index, x.checks))) for name, x in joins.items()}
    checks = tuple(every[number] for number in used)
    compared = [name for _, name in opening.pairs] if opening else []
    graph, graphs[key] = prover.host.graph(key, [*(check.tensor for check in checks), *compared])
    state = tuple(name for name in inputs if name in flow.pairs)
    tokens, pasts, requirements = prover.token_dim, prover.pasts, flow.requirements
    proof = Proof(
        tokens, pasts, inputs, state, requirements, graph, checks, joins, refused, opening
    )
    graphs = {name: model for name, model in graphs.items() if model.graph.output}
    return _with_scores(proof, prover, branches), graphs


def _with_scores(proof: Proof, prover: Prover, branches: "_Branches | None") -> Proof:
    """Add what each request needs to show that no score outweighs the mask."""
    flow, scores = prover.flow, Scores(prover)
    if not scores.scale:
        return replace(proof, is_half=has_half_state(flow))
    if scores.scale == math.inf:
        raise Unproven("nothing bounds its scores, which may outweigh the mask")
    is_half = has_half_state(flow) or scores.has_halves
    proof = replace(proof, is_half=is_half, keys=(*sorted(scores.keys),), scale=scores.scale)
    bounds = (math.inf if is_half else scores.magnitudes.of(flow.facts[n]) for n in scores.queries)
    if (most := max(bounds, default=math.inf)) * scores.scale < _LARGEST_PROVEN_QUERY:
        return replace(proof, largest_query=most)
    queries = branches.in_first(scores.queries) if branches else scores.queries
    return replace(proof, queries=(*sorted(queries),))


def _prover(flow: Flow, along: str, told: Collection[str] = ()) -> Prover:
    if not isinstance(tokens := atom_of(flow.sizes.get(along, 0)), Variable):
        raise Unproven(f"the model ties {along} to other sizes")
    if flow.guesses_sizes:
        raise Unproven("the data decides a size that its nodes rely on")
    return Prover(flow, tokens.name, told)


def _choices(flow: Flow, analysis: Analysis) -> tuple[list[str], Choices | None]:
    """The tables that sizes choose, if the graphs can be told which to take, and how."""
    if len(analysis.stages) != 1 or not analysis.statics or analysis.plain:
        return [], None
    nodes = [node for node in flow.graph.nodes if _chooses_tables(flow, node)]
    origins, program = {*map(origin_of, nodes)}, analysis.statics[0].program
    readers: dict[str, set[Origin]] = {x.name: set() for x in program.size_inputs}
    for step in nested(program.steps):
        for name in readers.keys() & step.reads():
            readers[name].add(step.origin)
    flags = [x.name for x in program.size_inputs if x.dtype == BOOL and readers[x.name] <= origins]
    picks = [r for r in analysis.requirements if r.picks_branch and r.origin in origins]
    # Another node may need the same condition, which must then hold for each piece too.
    decided = {r.condition for r in picks} & flow.only_required_by(origins)
    told = {r.origin for r in picks if r.condition in decided}.union(*(readers[n] for n in flags))
    if told != origins or not origins:
        return [], None
    tables = [name for node in nodes for name in node.output]
    return tables, Choices(tuple(flags), tuple(sorted(decided, key=spell)))


def _chooses_tables(flow: Flow, node: NodeProto) -> bool:
    """Whether a node picks among constants by a condition on sizes."""
    if kind_of(node) not in ("If", "Where") or (truth := flow.value(node.input[0])) is None:
        return False
    results = [flow.facts.get(name) for name in node.output]
    are_tables = all(type(y) is Tensor and y.is_float and not scalars(y) for y in results)
    is_constant = all(flow.source(name) in flow.graph.constants for name in reads(node)[1:])
    return truth.size == 1 and bool(all_dims(truth.flat)) and are_tables and is_constant


def _shapes(flow: Flow, names: Iterable[str]) -> ShapeFormulas:
    return {name: tuple(flow.tensor(name).shape) for name in names}


class _Branches:
    """Shows that a branch with no cache computes what one with a cache does from an empty one.

    Exporters trace both from the same code, so their nodes match one for one, but for the cache
    and for what the host can compute and compare.
    """

    def __init__(self, first: Prover, later: Prover) -> None:
        self._provers, self._first, self._later = (first, later), first.flow, later.flow
        self._hosts: tuple[HostGraphBuilder, HostGraphBuilder] = first.host, later.host
        self._pairs: dict[tuple[str, str], None] = {}
        self._matched: set[tuple[str, str]] = set()

    def match_output(self, name: str) -> None:
        later = self._later
        source = next((source for source, output in later.pairs.items() if output == name), None)
        if source is not None and later.is_constant(source):
            self._need_constant(name)
            return
        pending, seen = [(name, name)], set()
        while pending:
            ours, theirs = pending.pop()
            pair = self._first.source(ours), later.source(theirs)
            if pair not in seen and pair not in self._matched:
                seen.add(pair)
                pending += self._reduced(*pair)
        self._matched |= seen

    def in_first(self, names: set[str]) -> set[str]:
        """The tensors of the first branch that equal these of the later one."""
        pairs = {theirs: ours for ours, theirs in sorted(self._matched) if theirs in names}
        if len(pairs) < len(names):
            raise Unproven("its branches with and without a cache have other queries")
        return {*pairs.values()}

    def opening(self, key: str) -> tuple[FirstBranch, dict[str, ModelProto]]:
        first, later, pasts = self._first, self._later, {*self._provers[1].pasts}
        state = {}
        for name in later.signature.inputs.keys() & later.pairs.keys():
            if (output := later.pairs[name]) is None:
                raise Unproven(f"only its later pieces would read the state {name}")
            sizes = zip(later.tensor(name).shape, first.tensor(output).shape, strict=True)
            state[name] = tuple(0 if all_dims([old]) & pasts else new for old, new in sizes)
            if not first.has_input_dims(state[name]):
                raise Unproven(f"the shape of {output!r} is only known at run time")
        # The prompt's inputs are cut as the later branch has it, which must suit this one too.
        for name in first.signature.inputs.keys() - later.signature.inputs.keys():
            if self._provers[0].known[name].relation is not SAME:
                raise Unproven(f"only its first piece would read the input {name}")
        graph, model = self._hosts[0].graph(key, (name for name, _ in self._pairs))
        inputs, state = _shapes(first, first.signature.inputs), dict(sorted(state.items()))
        return FirstBranch(inputs, first.requirements, state, graph, (*self._pairs,)), {key: model}

    def _need_constant(self, output: str) -> None:
        """Require that a state is independent of the tokens, since the first piece makes it."""
        if self._provers[0].known[output].relation is not SAME:
            raise Unproven(f"its first piece would make {output} from only a part of the prompt")

    def _reduced(self, ours: str, theirs: str) -> list[tuple[str, str]]:
        """The pairs of earlier tensors whose equality makes these two equal."""
        first, later = self._first, self._later
        unequal = Unproven(f"its branches with and without a cache compute {ours!r} differently")
        (x, order), (y, other) = _unturned(first, ours), _unturned(later, theirs)
        b = later.makers.get(y)
        while b is not None and self._starts_empty(b):
            y, other = _unturned(later, b.input[1], other)
            b = later.makers.get(y)
        if y in later.pairs:  # It is a constant, which the first piece makes.
            made = later.pairs[y] if later.is_constant(y) else None
            if not made or _unturned(first, made, other) != (x, order):
                raise unequal
            return []
        if order == other and (x, y) != (ours, theirs):
            return [(x, y)]
        a, b = first.makers.get(ours), later.makers.get(theirs)
        if a is None and b is None and self._is_one_input(ours, theirs):
            return []
        hosts = self._hosts
        is_cheap = hosts[0].computable.get(ours) and hosts[1].computable.get(theirs)
        is_alike = (
            a is not None
            and b is not None
            and (kind_of(a), attributes_of(a)) == (kind_of(b), attributes_of(b))
            and [*map(bool, a.input)] == [*map(bool, b.input)]
            and len(a.output) == len(b.output)
            and [*a.output].index(ours) == [*b.output].index(theirs)
            and not captures(a)
        )
        if a is not None and b is not None and is_alike and not is_cheap:
            return [pair for pair in zip(a.input, b.input, strict=True) if all(pair)]
        if ours not in hosts[0].computable or theirs not in hosts[1].computable:
            raise unequal
        self._pairs[hosts[0].shared(ours), hosts[1].shared(theirs)] = None
        return []

    def _starts_empty(self, node: NodeProto) -> bool:
        """Whether a node of the later branch joins two tensors, of which the first is a cache."""
        if kind_of(node) != "Concat" or len(node.input) != 2:
            return False
        old = self._later.tensor(node.input[0])
        return any(old.shape[attributes_of(node)["axis"]] == dim(n) for n in self._provers[1].pasts)

    def _is_one_input(self, ours: str, theirs: str) -> bool:
        """Whether these are the same input of the model, or equal weights."""
        first, later = self._first, self._later
        if ours not in first.graph.constants or theirs not in later.graph.constants:
            return ours == theirs and ours in first.signature.inputs
        a, b = first.graph.model.array(ours), later.graph.model.array(theirs)
        return a.dtype == b.dtype and np.array_equal(a, b)


def _unturned(flow: Flow, name: str, order: Sequence[int] = ()) -> tuple[str, tuple[int, ...]]:
    """The tensor before any Transposes, and the order of its axes after them and then `order`.

    Exporters join two Transposes where no cache lies between them.
    """
    node, axes = flow.makers.get(name := flow.source(name)), range(flow.tensor(name).rank)
    if node is None or kind_of(node) != "Transpose":
        return name, tuple(order or axes)
    own = attributes_of(node).get("perm") or axes[::-1]
    return _unturned(flow, node.input[0], [own[axis] for axis in order or axes])
