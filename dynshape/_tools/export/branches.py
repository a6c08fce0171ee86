"""The requests that take each branch of a model, as values of inputs and conditions on sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from dynshape._compile.passes import Graph, Tensor, analyse, signature_of
from dynshape._compile.planning.branches import branching, listed
from dynshape._compile.planning.cases import AnalysedCase
from dynshape._compile.rules.standard.branches import TracedCondition
from dynshape._config.policy import Policy
from dynshape._errors import UnsafePaddingError
from dynshape._sizes import Size, equal


class Way(NamedTuple):
    """A request takes a branch if its inputs have these `values`, and no condition is 0."""

    values: Mapping[str, Any]
    conditions: Sequence[Size] = ()


def ways_into(graph: Graph, cases: Sequence[AnalysedCase], policy: Policy) -> list[list[Way]]:
    """For each case, the ways into its branch.

    If sizes take part in a condition there may be several. The other branch of `if use_cache and
    n == 1` is taken without `use_cache`, and also with it wherever n is not 1.
    """
    if not (root := branching(graph, policy)) or not (branches := listed(root)):
        return [[Way(case.example)] for case in cases]
    found = []
    for case, (example, branch) in zip(cases, branches, strict=True):
        ways = [Way(example)]
        if any(condition.measured for condition, _ in branch.path):
            tried = [example, *({name: x[name] for name in example} for x in branch.trials())]
            distinct = {tuple(x.tobytes() for x in each.values()): each for each in tried}
            ways = [
                Way(values, [_holds(graph, case, *each, values) for each in branch.path])
                for values in distinct.values()
            ]
        found.append([way for way in ways if 0 not in way.conditions])
    return found


def _holds(
    graph: Graph,
    case: AnalysedCase,
    condition: TracedCondition,
    truth: bool,
    values: Mapping[str, Any],
) -> Size:
    """A formula that is 1 where the condition has this truth, given the values of the inputs."""
    own = Graph(graph.model.derived(_alone(graph, condition, values)), graph.folder.evaluate)
    constraints = replace(case.constraints, follows={}, state={})
    y = analyse(own, signature_of(own.proto), constraints).outputs[condition.name]
    if not isinstance(y, Tensor) or y.value is None or y.value.size != 1:
        raise UnsafePaddingError(
            f"The condition {condition.name!r} of an If depends on sizes in a way that no formula "
            "gives, so a program could not choose a core. Serve this model with a session."
        )
    is_false = equal(y.value.item() * 1, 0)
    return 1 - is_false if truth else is_false


def _alone(graph: Graph, condition: TracedCondition, values: Mapping[str, Any]) -> ModelProto:
    """A model that has the inputs of the whole, and computes only the condition."""
    known = [numpy_helper.from_array(values[name], name) for name in condition.values]
    body = helper.make_graph(
        [*condition.measured, *condition.nodes],
        "condition",
        [each for each in graph.proto.input if each.name not in condition.values],
        [ValueInfoProto(name=condition.name)],
        [*condition.constants, *known],
    )
    like = graph.model.proto
    return helper.make_model(body, opset_imports=like.opset_import, ir_version=like.ir_version)
