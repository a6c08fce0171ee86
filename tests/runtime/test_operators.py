"""Repairs use only the operators that the provider has. The CPU stands in for it."""

from dataclasses import replace

import pytest

import dynshape
from dynshape._model.traverse import all_nodes
from dynshape._runtime.providers.catalog import BUILT_IN
from dynshape._session import executor_of
from tests.rules.harness import check_session, options, plain
from tests.rules.test_hazards import NAMES, load, requests

LISTED = {name: spec.target.operators for name, spec in BUILT_IN.items() if spec.target.operators}
COREML = "CoreMLExecutionProvider"
DEMANDING = ["conv__maxpool_ceil_mode", "quant__qdq_conv_zero_point", "reduce__mean_seq_opset11"]
FOLDED = {"Constant", "Identity", "Shape", "Size"}  # No provider meets these in a static graph.


def operators_of(graph):
    return {node.op_type for node in all_nodes(graph.node)} - FOLDED


@pytest.mark.parametrize("provider", LISTED)
def test_a_model_that_a_provider_takes_whole_stays_within_its_operators(handed, provider):
    foreign, taken = {}, 0
    for name in [*NAMES[len(provider) % 6 :: 6], *DEMANDING]:
        model, dims = load(name)
        source = model.SerializeToString()
        # A Loop over a dim becomes a Scan on any provider, since only that has a static length.
        takes = LISTED[provider] - {"Loop"}
        if operators_of(model.graph) <= takes and not dynshape.analyze(source).leaks:
            session = dynshape.InferenceSession(source, options(), [provider], dims=dims)
            graphs = [each.graph.job.build()[0] for each in executor_of(session).rehearsals()]
            if (
                used := set().union(*(operators_of(each.graph) for each in graphs))
                - LISTED[provider]
            ):
                foreign[name] = used
            if "Less" not in LISTED[provider]:  # Its repairs are like no other's.
                *_, feeds = requests(model, dims)
                check_session(session, feeds, plain(model)(feeds), name)
            taken += 1
    assert taken > 5 and not foreign, foreign


def test_a_mask_comes_from_the_host_where_only_less_is_lacking(handed, monkeypatch):
    spec = BUILT_IN[COREML]
    target = replace(spec.target, operators=spec.target.operators | {"Where", "And"})
    monkeypatch.setitem(BUILT_IN, COREML, replace(spec, target=target))
    model, dims = load("conv__stacked_bias")
    session = dynshape.InferenceSession(model.SerializeToString(), options(), [COREML], dims=dims)
    for feeds in requests(model, dims):
        check_session(session, feeds, plain(model)(feeds), "")
    assert operators_of(handed[0].graph) & {"Where", "And", "Less"} == {"Where"}
