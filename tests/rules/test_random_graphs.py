"""Random graphs against onnxruntime. For a long run, see `generated/__main__.py`."""

from tests.rules.generated.catalogue import GENERATORS, family_of
from tests.rules.generated.jobs import GraphJob
from tests.rules.generated.runner import run
from tests.runtime.kit import posix_only

GRAPHS = 350


@posix_only
def test_random_graphs():
    report = run([GraphJob(seed) for seed in range(GRAPHS)])
    assert not report.failures, "\n".join(report.failures)
    seen = report.totals
    assert seen["padded"] > 0.6 * GRAPHS
    assert min(seen["chunked"], seen["rejected"]) > 0.05 * GRAPHS
    families = {family_of(each) for own in GENERATORS.values() for each in own}
    assert not [name for name in families if not seen[f"family {name}"]]
