"""Which light nodes of a split model get a static graph. The CPU stands in for the provider."""

import numpy as np
import pytest

import dynshape
from tests.rules.cases import Case
from tests.rules.harness import check_session, options, plain

NPU, GPU = "CoreMLExecutionProvider", "MIGraphXExecutionProvider"


def split_by_unique(light, count):
    """A heavy node, one that must run at real sizes, and a run of light ones."""
    run = "; ".join(f"t{i + 1} = {light}(t{i})" for i in range(count))
    return Case(
        "float[n,2] x",
        "h = MatMul(x, float[2]); u = Unique(h); least = ReduceMin(u); t0 = Sub(h, least);"
        f"{run}; y = ReduceMean(t{count})",
    )


@pytest.mark.parametrize(
    ("provider", "light", "count", "graphs"),
    [
        (NPU, "Tanh", 8, 2),
        (NPU, "Tanh", 3, 1),
        (NPU, "Atan", 8, 1),  # It would leave these on the CPU anyway.
        (GPU, "Tanh", 8, 1),  # A compile costs more than they do.
    ],
)
def test_a_long_run_of_light_nodes_is_static_on_an_npu(handed, provider, light, count, graphs):
    case = split_by_unique(light, count)
    source, rng = case.model.SerializeToString(), np.random.default_rng(0)
    with pytest.warns(dynshape.DynshapeWarning, match="The model is split"):
        session = dynshape.InferenceSession(source, options(), [provider], dims={"n": 8})
    for n in (8, 5, 1):
        feeds = case.feeds({"n": n}, rng)
        check_session(session, feeds, plain(case.model)(feeds), f"at {n}")
    assert session.stats().compiles == graphs
    assert any(node.op_type == light for each in handed for node in each.graph.node) == (graphs > 1)
