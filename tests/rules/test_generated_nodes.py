"""Generated nodes against onnxruntime. For a long run, see `generated/__main__.py`."""

from functools import partial

import pytest

from tests.rules.generated.catalogue import chosen, versions
from tests.rules.generated.jobs import NodeJob, ProviderJob, spread
from tests.rules.generated.runner import run
from tests.runtime.kit import OPENVINO, QNN, need, posix_only

pytestmark = posix_only


def checked(jobs):
    report = run(jobs)
    assert not report.failures, "\n".join(report.failures)
    return report


def test_every_rule_has_a_generator():
    assert not [str(version) for version in versions() if not version.generators]


def test_every_version_that_a_rule_accepts():
    report = checked(spread(NodeJob, versions(), 4 * len(versions())))
    assert report.totals["padded"] > 0.6 * report.totals["answered"]
    assert report.totals["dependence"] > 0.2 * report.totals["answered"]
    waiting = [version for version in versions() if not report.seen[version]["answered"]]
    for first in range(0, 60, 4):  # A few seeds may all have drawn a node that is not valid.
        report = checked([NodeJob(each, first + i) for each in waiting for i in range(4)])
        waiting = [version for version in waiting if not report.seen[version]["answered"]]
    assert not [str(version) for version in waiting], "onnxruntime ran no node of these"


@pytest.mark.parametrize("name", ["ReduceMean-18", "Softmax-13", "MatMul-13"])
def test_repairs_compile_for_qnn(name):
    job = partial(ProviderJob, provider=need(QNN))
    assert checked(spread(job, chosen([name]), 4)).totals["compiled"]


@pytest.mark.parametrize("name", ["ArgMin-13", "ReduceMin-13", "Scan-16", "Loop-16"])
def test_repairs_are_right_on_openvino(name):
    job = partial(ProviderJob, provider=need(OPENVINO))
    assert checked(spread(job, chosen([name]), 6)).totals["padded"]
