"""Generated models through the public API. For a long run, see `generated/__main__.py`."""

import pytest

from tests.rules.generated.jobs import KINDS, ModelJob
from tests.rules.generated.runner import run
from tests.runtime.kit import CPU, OPENVINO, QNN, need, posix_only

pytestmark = posix_only

# The least share of the models of each kind that must take each fast path.
_NETWORKS = {"one graph": 0.6, "merged": 0.3, "tiled": 0.3, "exported": 0.6}
_CHAINS = {"one graph": 0.4, "exported": 0.3}
SHARES = {
    "pair": _CHAINS,
    "chain": _CHAINS,
    "strings": _CHAINS | {"merged": 0.1},
    "half-chain": _CHAINS,
    "network": _NETWORKS,
    "half-network": _NETWORKS,
    "quantized": _NETWORKS,
    "decoder": {"streamed": 0.8, "in pieces": 0.1, "shared steps": 0.2, "selected": 0.2},
}


def seen(kinds, count, provider=CPU):
    report = run([ModelJob(kind, seed, provider) for kind in kinds for seed in range(count)])
    assert not report.failures, "\n".join(report.failures)
    return report.totals


@pytest.mark.parametrize("kind", KINDS)
def test_models_in_every_way(kind):
    count = 40 if SHARES[kind] is _NETWORKS else 25
    totals = seen([kind], count)
    assert not [path for path, share in SHARES[kind].items() if totals[path] < share * count]


@pytest.mark.parametrize("kind", ["network", "quantized"])
def test_models_on_qnn(kind):
    totals = seen([kind], 8, need(QNN))
    assert totals["one graph"] and totals["exported"]


@pytest.mark.parametrize("kind", ["pair", "network", "quantized", "decoder"])
def test_models_on_openvino(kind):
    totals = seen([kind], 12, need(OPENVINO))
    assert totals["streamed"] if kind == "decoder" else totals["one graph"] and totals["exported"]
