"""Each rule against onnxruntime, on the graphs of `families/`."""

import pytest

from dynshape._compile.ir.registry import all_rules, operator_of
from dynshape._model.traverse import all_nodes
from tests.rules.families import FAMILIES
from tests.rules.harness import check_case

CASES = [case for family in FAMILIES for case in getattr(family, "CASES", [])]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case):
    check_case(case)


def test_every_rule_has_a_case():
    missing = {(rule.domain, rule.op, rule.since) for rule in all_rules()}
    for case in CASES:
        model = case.model
        opsets = {opset.domain: opset.version for opset in model.opset_import}
        for node in all_nodes(model.graph.node):
            if rule := operator_of(node, opsets).rule:
                missing.discard((rule.domain, rule.op, rule.since))
    assert not missing, sorted(missing)
