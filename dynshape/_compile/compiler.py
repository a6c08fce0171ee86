"""Makes the plan of a model, and the ONNX graph behind each of the plan's keys."""

import base64
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol

from onnx import ModelProto

from dynshape._compile.passes import Graph, Host, Program, Static, signature_of
from dynshape._compile.planning.branches import Branch, branching, listed, policy_for, refuse_unused
from dynshape._compile.planning.cases import AnalysedCase, make_case
from dynshape._compile.planning.decoders import for_a_decoder
from dynshape._compile.planning.notices import describe_stage
from dynshape._compile.planning.size_graph import split
from dynshape._compile.planning.specialize import (
    condition_model,
    host_model,
    size_model,
    specialize,
    whole_model,
)
from dynshape._compile.planning.state import state_of, with_state_pinned
from dynshape._compile.proofs import Flow, prove, proven_axes
from dynshape._compile.rules.halves import mentions_halves
from dynshape._compile.rules.standard.branches import TracedCondition
from dynshape._config.policy import Policy
from dynshape._model.model import copy_of
from dynshape._plan import Change, Condition, Path, Plan
from dynshape._plan.case import Measure
from dynshape._plan.codec import CodecError, decode, encode
from dynshape._plan.pieces import Proof
from dynshape._plan.stage import size_graph_key
from dynshape._plan.state import State

# A static graph, and a description of how to use it.
Built = tuple[ModelProto, dict[str, Any]]


class Archive(Protocol):
    """Keeps the plans and host graphs of one set of weights from one start to the next."""

    def get(self, key: str) -> str | None: ...

    def put(self, key: str, text: str) -> None: ...


class Compiler:
    """Makes a plan and its graphs. With a stored plan, it analyses only when a graph is needed."""

    def __init__(self, graph: Graph, policy: Policy, archive: Archive | None = None) -> None:
        self.graph, self.policy = graph, with_state_pinned(graph, policy)
        self._archive = archive
        self._static: dict[str, tuple[AnalysedCase, Static, Program]] = {}
        self._proofs: dict[str, tuple[Proof, int]] = {}  # By stage, each with the most tokens.
        self._flows: dict[Graph, Flow] = {}
        self._analysed: dict[str, tuple[AnalysedCase, Static]] = {}
        self._dynamic: dict[str, Callable[[], ModelProto]] = {}

    @cached_property
    def plan(self) -> Plan:
        if self._archive is None:
            return self._new_plan()
        key = self._archive_key("plan")
        with suppress(CodecError):
            if text := self._archive.get(key):
                return decode(text, Plan)
        self._archive.put(key, text := encode(self._new_plan(), Plan))
        return decode(text, Plan)  # Then this start uses exactly the plan that the next will read.

    @cached_property
    def cases(self) -> list[AnalysedCase]:
        """The plan's cases: one for each branch that example inputs reach, or else a single one."""
        return [self._with_proofs(case) for case in self._unproven]

    @cached_property
    def state(self) -> State | None:
        if not (pairs := self.policy.state.pinned):
            return None
        cases = self._unproven
        # A branch that no inputs were found for might do anything to the state.
        sides = {(own.key, truth) for case in cases for own, truth in case.when}
        is_complete = all((key, not truth) in sides for key, truth in sides)
        axes = proven_axes([self._flow(case.graph) for case in cases], is_complete)
        return state_of(self.graph, pairs, [case.analysis for case in cases], axes)

    def cases_with(self, change: Change) -> list[AnalysedCase]:
        if not self._root:
            return [self._case(None, change)]
        found = [(self._case(branch, change), inputs) for inputs, branch in listed(self._root)]
        cases = [replace(case, example=inputs) for case, inputs in found]
        refuse_unused(self.graph, self.policy, cases)
        return cases

    def extend(self, when: Path, change: Change) -> AnalysedCase | Condition:
        """A case that the plan lacks, or the condition that must be decided before it."""
        branch = self._root
        for _, truth in when:
            assert branch and branch.condition
            branch = branch.side(branch.condition, truth)
        if branch and branch.condition:
            return self._condition(branch, branch.condition)
        case = self._case(branch, change)
        # Only the usual case, and one for a branch that other sizes pick, need to cut long prompts.
        is_other_side = change.witness and any(each.picks_branch for each in case.requirements)
        return self._with_proofs(case) if change == Change() or is_other_side else case

    def static_graph(self, key: str, bucket: Mapping[str, int]) -> Built:
        """The graph of a static stage in a bucket. Its large weights are stubs of the model's."""
        self._analyse()
        proof, most = self._proofs.get(key, (None, 0))
        reports = proof and proof.reports_queries(bucket.get(proof.tokens, most), most)
        case, stage, program = self._static[key]
        program, _ = split(case.graph, program, bucket)
        model = specialize(case.graph, program, bucket, proof.queries if proof and reports else ())
        return model, describe_stage(case.analysis, stage, bucket)

    def size_graph(self, key: str, bucket: Mapping[str, int]) -> ModelProto | None:
        """What the CPU computes for that graph from its size inputs, if anything."""

        def made() -> ModelProto:
            case, _, program = self._static[key]
            _, own = split(case.graph, program, bucket)
            # A model with no bytes at all would read back as a miss of the archive.
            return size_model(case.graph, own, bucket) if own else ModelProto(ir_version=0)

        if not self.graph.target.is_inexact:
            return None
        proto = self._archived(size_graph_key(key, bucket), made)
        return proto if proto.graph.output else None

    def analysed(self, key: str) -> tuple[AnalysedCase, Static]:
        """What a static stage was made from."""
        self._analyse()
        return self._analysed[key]

    def dynamic_keys(self) -> list[str]:
        """The key of each graph for the CPU, of the cases that were made so far."""
        self._analyse()
        return [*self._dynamic]

    def dynamic_graph(self, key: str) -> ModelProto:
        """A graph for the CPU: a whole branch, a condition, or a stage that is not static."""
        if key == f"model {self.graph.proto.name}":
            return self.graph.model.proto
        return self._archived(key, lambda: self._dynamic[key]())

    def _archived(self, key: str, make: Callable[[], ModelProto]) -> ModelProto:
        if self._archive and (text := self._archive.get(self._archive_key(key))):
            return ModelProto.FromString(base64.b64decode(text))
        self._analyse()
        proto = make()
        if self._archive:
            text = base64.b64encode(proto.SerializeToString()).decode()
            self._archive.put(self._archive_key(key), text)
        return proto

    @cached_property
    def _root(self) -> Branch | None:
        root = branching(self.graph, self.policy)
        return root if root and listed(root) else None

    def _analyse(self) -> None:
        """Make the cases, which registers the functions that build their graphs."""
        assert self.cases

    def _new_plan(self) -> Plan:
        graph = self.graph
        return Plan(signature_of(graph.proto), tuple(graph.outputs), self.cases, self.state)

    @cached_property
    def _unproven(self) -> list[AnalysedCase]:
        return self.cases_with(Change())

    @cached_property
    def _with_defaults(self) -> Policy:
        """The policy that cases are made for."""
        if not self.policy.state.pinned:
            return self.policy
        graphs = [branch.graph for _, branch in listed(self._root)] if self._root else [self.graph]
        flows = [self._flow(graph) for graph in graphs]
        return for_a_decoder(self.policy, signature_of(self.graph.proto), flows)

    def _flow(self, graph: Graph, witness: Mapping[str, int] | None = None) -> Flow:
        if witness is not None or graph not in self._flows:
            flow = Flow(graph, self.policy.state.pinned or {}, witness)
            return flow if witness is not None else self._flows.setdefault(graph, flow)
        return self._flows[graph]

    def _with_proofs(self, case: AnalysedCase) -> AnalysedCase:
        """The case, with a proof or a refusal for each dim along which a prompt may be cut."""
        if not self.policy.state.pinned or self.policy.overflow != "split" or not self.state:
            return case
        step, proofs = self._flow(self._unproven[self.state.case].graph), {}
        for name in self.state.token_dims:
            if name in case.maxima and not case.is_independent(name):
                key = f"{case.stages[0].key} pieces {name}"
                flow = self._flow(case.graph, case.change.witness)
                proofs[name], graphs = prove(flow, step, case.analysis, name, key)
                self._dynamic |= {own: partial(copy_of, model) for own, model in graphs.items()}
                if isinstance(proof := proofs[name], Proof) and proof.queries:
                    stage = case.stages[0]
                    for own in (stage.key, (stage.merged or stage).key):
                        self._proofs[own] = proof, case.maxima[name].size
        return replace(case, proofs=proofs)

    def _case(self, branch: Branch | None, change: Change) -> AnalysedCase:
        graph = branch.graph if branch else self.graph
        policy = self._with_defaults
        policy = policy_for(graph, self.graph, policy) if branch else policy
        policy = Policy(allows_cpu=False) if change.is_frozen else policy
        case, target = make_case(graph, policy, change), graph.target
        is_staged = len(case.stages) > 1 and target.widens and not target.saturates
        if is_staged and mentions_halves(graph.proto):
            # The provider rounds nothing inside a graph, so nothing may overflow between two.
            graph = Graph(
                graph.model, graph.folder.evaluate, replace(target, half_kernels=frozenset())
            )
            case = make_case(graph, policy, change)
        self._dynamic[case.key] = partial(whole_model, graph)
        for stage, own in zip(case.stages, case.analysis.stages, strict=True):
            if isinstance(own, Host):
                if own.outputs:  # A stage with no outputs only gathers statistics.
                    self._dynamic[stage.key] = partial(host_model, graph, own)
                continue
            self._analysed[stage.key] = case, own
            self._static[stage.key] = case, own, own.program
            if stage.merged and (merged := case.merged.get(own)):
                self._static[stage.merged.key] = case, own, merged.program
        return replace(case, when=self._path_to(branch)) if branch else case

    def _path_to(self, branch: Branch) -> Path:
        path, here = [], self._root
        for traced, truth in branch.path:
            assert here
            path.append((self._condition(here, traced), truth))
            here = here.side(traced, truth)
        return tuple(path)

    def _condition(self, branch: Branch, traced: TracedCondition) -> Condition:
        measures = []
        for node in traced.measured:
            ends = {attribute.name: attribute.i for attribute in node.attribute}
            axes = ends.get("start"), ends.get("end")
            measures.append(Measure(node.output[0], node.input[0], *axes, node.op_type == "Size"))
        key = f"condition {branch.proto.graph.name}"
        self._dynamic[key] = partial(condition_model, branch.proto, traced)
        return Condition(key, traced.name, tuple(traced.values), tuple(measures))

    def _archive_key(self, part: str) -> str:
        return hashlib.sha256(self._question + part.encode()).hexdigest()

    @cached_property
    def _question(self) -> bytes:
        """A digest of all that the plan depends on, except the weights and dynshape's own code."""
        # These only matter to the executor, so a warm-up with others shares its plan.
        policy = replace(self.policy, max_loaded=None, while_compiling="wait", check=True)
        asked = json.dumps([self.graph.target, policy], default=_as_data)
        model = self.graph.model.proto.SerializeToString(deterministic=True)
        return hashlib.sha256(model + asked.encode()).digest()


def _as_data(value: Any) -> Any:
    """A form of a setting that is the same in every process."""
    if dataclasses.is_dataclass(value):
        return [type(value).__name__, *(getattr(value, f.name) for f in dataclasses.fields(value))]
    return sorted(value) if isinstance(value, set | frozenset) else repr(value)
