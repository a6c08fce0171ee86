"""Each rule against onnxruntime, on the graphs of `tables/`."""

import importlib
import pkgutil

import pytest

from dynshape._compile.ir.registry import all_rules
from dynshape._compile.passes.walk import operator_of
from dynshape._model.traverse import all_nodes
from tests.rules import families, tables
from tests.rules.cases import Case
from tests.rules.harness import check_case


def cases_of(package):
    for module in pkgutil.iter_modules(package.__path__):
        if not module.name.startswith("test_"):
            cases = getattr(
                importlib.import_module(f"{package.__name__}.{module.name}"), "CASES", []
            )
            yield from cases.values() if isinstance(cases, dict) else cases


CASES = [*cases_of(tables), *cases_of(families)]


@pytest.mark.parametrize("case", [case for case in CASES if isinstance(case, Case)], ids=str)
def test_case(case):
    check_case(case)


def test_every_rule_has_a_case():
    missing = {(rule.domain, rule.op, rule.since) for rule in all_rules()}
    for case in CASES:
        model = case.model if isinstance(case, Case) else case.model()
        opsets = {opset.domain: opset.version for opset in model.opset_import}
        for node in all_nodes(model.graph.node):
            if rule := operator_of(node, opsets).rule:
                missing.discard((rule.domain, rule.op, rule.since))
    assert not missing, sorted(missing)
