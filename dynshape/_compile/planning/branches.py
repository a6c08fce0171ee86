"""A model whose inputs choose between branches, as a merged decoder's do. Each has its own plan."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, numpy_helper

from dynshape._compile.passes import Graph, signature_of
from dynshape._compile.planning.cases import AnalysedCase, make_case
from dynshape._compile.planning.selection import select, unknown_dim
from dynshape._compile.rules.halves import explicit_copy
from dynshape._compile.rules.standard.branches import TracedCondition, conditions, decided
from dynshape._config.buckets import Follows
from dynshape._config.policy import Policy
from dynshape._config.settings import Setting
from dynshape._sizes import all_dims, dim, parse

Values = Mapping[str, NDArray[Any]]

_MOST_TRIALS = 64
# How many are planned at the start. Any other is planned when a request takes it.
_MOST_BRANCHES = 16
# Nodes. Running both of two branches this small is cheaper than compiling the model twice.
_SLIGHT = 16


class Branch:
    """A model with the Ifs on `path` replaced by their branches. `condition` is its next If."""

    def __init__(self, whole: Graph, proto: ModelProto, path: Sequence["Decision"] = ()) -> None:
        self._whole, self.proto, self.path = whole, proto, path
        self.condition = next(conditions(proto, whole.opsets), None)
        self._sides: dict[bool, Branch] = {}
        self._truths: dict[tuple[Any, ...], bool | None] = {}

    @cached_property
    def graph(self) -> Graph:
        whole = self._whole
        if not self.path:
            return whole
        return Graph(whole.model.derived(self.proto), whole.folder.evaluate, whole.target)

    def taken_by(self, feeds: Values) -> "Branch | None":
        """The branch with no decision left. None if a condition fails for these inputs."""
        if not self.condition:
            return self
        truth = self._holds(self.condition, feeds)
        return None if truth is None else self.side(self.condition, truth).taken_by(feeds)

    def reachable(self) -> Iterator[tuple[dict[str, Any], "Branch"]]:
        """The branches with no decision left, each with values of inputs that lead to it."""
        trials = [
            feeds
            for feeds in self.trials()
            if all(self._holds(condition, feeds) == truth for condition, truth in self.path)
        ]
        if not self.condition:
            deciding = {name for condition, _ in self.path for name in condition.values}
            for feeds in trials[:1]:
                yield {name: x for name, x in feeds.items() if name in deciding}, self
            return
        for truth in (False, True):
            if any(self._holds(self.condition, each) == truth for each in trials):
                yield from self.side(self.condition, truth).reachable()

    def side(self, condition: TracedCondition, truth: bool) -> "Branch":
        if truth not in self._sides:
            proto, path = decided(self.proto, condition, truth), [*self.path, (condition, truth)]
            self._sides.setdefault(truth, Branch(self._whole, proto, path))
        return self._sides[truth]

    def _holds(self, condition: TracedCondition, feeds: Values) -> bool | None:
        values = (feeds[name].tobytes() for name in condition.values)
        key = condition, *values, *(feeds[node.input[0]].shape for node in condition.measured)
        if (truth := self._truths.get(key)) is None:
            result = self._whole.folder.evaluate(condition.as_model(self.proto, feeds))
            truth = None if result is None or result.size != 1 else bool(result.item())
        return self._truths.setdefault(key, truth)

    def trials(self) -> list[Values]:
        """Inputs to try: values near the constants in the conditions, at small and large sizes."""
        known = [condition for condition, _ in self.path]
        known += filter(None, [self.condition])
        inputs = signature_of(self._whole.proto).inputs
        options: dict[str, list[NDArray[Any]]] = {}
        for name in dict.fromkeys(node.input[0] for each in known for node in each.measured):
            shapes = [
                [n if isinstance(n, int) else size for n in inputs[name].shape or ()]
                for size in (1, 1024)
            ]
            options[name] = [np.broadcast_to(0, shape) for shape in shapes]
        for name in dict.fromkeys(name for each in known for name in each.values):
            arrays = [
                numpy_helper.to_array(t) for c in known if name in c.values for t in c.constants
            ]
            marks = [
                int(n)
                for a in arrays
                if a.dtype.kind in "iuf"
                for n in a.flat[:4]
                if abs(n) < 2**31
            ]
            values = np.array([*marks, 1, 0, *(n + step for n in marks for step in (1, -1))])
            distinct = dict.fromkeys(values.astype(inputs[name].dtype))
            options[name] = [np.full(np.array(inputs[name].shape, int), n) for n in distinct]
        chosen = itertools.islice(itertools.product(*options.values()), _MOST_TRIALS)
        return [dict(zip(options, each, strict=True)) for each in chosen]


Decision = tuple[TracedCondition, bool]


def branching(graph: Graph, policy: Policy) -> Branch | None:
    """The root of a model's tree of branches, or None if one static graph serves as well."""
    found = list(conditions(graph.model.proto, graph.opsets))
    if found and all(each.largest_branch <= _SLIGHT for each in found):
        analysis = make_case(
            graph, replace(policy, settings=(), combinations=(), merge=False)
        ).analysis
        picks = not any(step.bodies for stage in analysis.statics for step in stage.program.steps)
        # In one graph, the requirements of one branch would apply to the other's requests too.
        modest = all(r.certain or (r.relation, r.right) == (">=", 1) for r in analysis.requirements)
        if picks and modest and not analysis.leaks:
            return None
    if found and graph.has_new_casts:  # An If rounds what passes it, so its branch alone must too.
        return Branch(graph, explicit_copy(graph.model.proto, graph.opsets, graph.target))
    return Branch(graph, graph.model.proto) if found else None


def listed(root: Branch) -> list[tuple[dict[str, Any], Branch]]:
    return list(itertools.islice(root.reachable(), _MOST_BRANCHES))


def policy_for(branch: Graph, whole: Graph, policy: Policy) -> Policy:
    """The settings that select dims of this branch, which may lack some of the model's inputs."""
    signature, own = signature_of(whole.proto), signature_of(branch.proto).dims
    chosen, unmatched = select(signature, policy.settings)
    names = {name: dim(name) for name in signature.dims}

    def applies(setting: Setting) -> bool:
        if not isinstance(setting.buckets, Follows):
            return True
        return all_dims([parse(setting.buckets.formula, names, setting.where)]) <= {*own}

    kept = [replace(each, key=name) for name, each in chosen.items() if applies(each)]
    return replace(policy, settings=(*kept, *unmatched)).optional()


def refuse_unused(whole: Graph, policy: Policy, cases: Sequence[AnalysedCase]) -> None:
    signature = signature_of(whole.proto)
    named = (each for combination in policy.combinations for each in combination)
    for setting in (*policy.settings, *named):
        used = select(signature, [setting])[0] or any(setting.key in c.settings for c in cases)
        if not used and (error := unknown_dim(signature, setting)):
            raise error
