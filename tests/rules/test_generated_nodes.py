"""Generated nodes against onnxruntime. For a long run, see `generated/__main__.py`."""

import pytest

from dynshape._ir.registry import all_rules
from tests.rules.generated.catalogue import chosen, versions
from tests.rules.generated.jobs import NodeJob, QnnJob, spread
from tests.rules.generated.runner import run
from tests.runtime.kit import QNN, need, posix_only

pytestmark = posix_only

# Rule families whose generators are still to be written.
TO_DO = {"control", "elementwise", "index", "layout", "machine_learning"}
TO_DO |= {"normalization", "quantization", "reshape", "shape"}
TO_DO |= {"rows", "sequences", "transforms"}
TO_DO |= {"loops", "pad", "scatter", "selection"}


def test_every_rule_has_a_generator():
    later = {(rule.domain, rule.op) for rule in all_rules() if rule.family in TO_DO}
    assert not [str(v) for v in versions() if not v.generators and (v.domain, v.op) not in later]


def test_every_version_that_a_rule_accepts():
    report = run(spread(NodeJob, chosen([]), 5 * len(chosen([]))))
    assert not report.failures, "\n".join(report.failures)
    for seed in range(0, 60, 4):  # A few seeds may all have drawn a node that is not valid.
        waiting = [version for version in chosen([]) if not report.seen[version]["answered"]]
        more = run([NodeJob(version, seed + i) for version in waiting for i in range(4)])
        assert not more.failures, "\n".join(more.failures)
        report.seen |= more.seen
    assert not [str(version) for version in waiting], "onnxruntime ran no node of these"
    assert report.totals["padded"] > 0.6 * report.totals["answered"]


@pytest.mark.parametrize("name", ["ReduceMean-18", "Softmax-13", "MatMul-13"])
def test_repairs_compile_for_qnn(name):
    need(QNN)
    report = run(spread(QnnJob, chosen([name]), 4))
    assert not report.failures, "\n".join(report.failures)
    assert report.totals["compiled"]
