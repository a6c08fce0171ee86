"""Real architectures, tiny and with random weights, through both of PyTorch's exporters."""

import numpy as np
import pytest

import dynshape
from dynshape._compile.passes import signature_of
from dynshape._model import load_model
from dynshape._trials import varied_inputs
from tests.libraries.conftest import library
from tests.merging.kit import check_many, graph_runs, merging
from tests.models import check, plain

library("onnxscript")
if int(library("transformers").__version__.partition(".")[0]) < 5:
    pytest.skip("needs transformers 5", allow_module_level=True)

from benchmarks.architectures import RECIPES, export  # noqa: E402

RANGES = {
    "batch": (1, 3),
    "seq": (1, 12),
    "target": (1, 6),
    "past": (0, 16),
    "samples": (400, 4000),
    "height": (33, 96),
    "width": (33, 96),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["ts", "dy"])
@pytest.mark.parametrize("architecture", RECIPES)
def test_one_static_graph_serves_every_size(architecture, exporter, tmp_path):
    path = export(f"{architecture}_{exporter}", tmp_path, tiny=True)
    signature, rng = signature_of(load_model(path).proto.graph), np.random.default_rng(0)
    ranges = {name: RANGES[name] for name in signature.dims if name != "total"}
    dims = {name: most for name, (_, most) in ranges.items()}
    session, oracle = dynshape.InferenceSession(path, dims=dims, padding="strict"), plain(path)
    randoms = [{n: rng.integers(a, b + 1) for n, (a, b) in ranges.items()} for _ in range(8)]
    for sizes in [dims, {name: least for name, (least, _) in ranges.items()}, *randoms]:
        total = {"total": sizes["past"] + sizes["seq"]} if "past" in sizes else {}
        check(session, oracle, varied_inputs(signature.layouts(sizes | total), rng, ids=100))
    assert session.stats().compiles == 1
    check_merging(path, signature, ranges, rng)


def check_merging(path, signature, ranges, rng):
    """Text is stacked and packed. Convolutions are stacked."""
    packs = "seq" in ranges
    assert dynshape.analyze(path).merging.ways == (("stack", "pack") if packs else ("stack",))
    dims = {name: 4 * most if packs else most for name, (_, most) in ranges.items()} | {"batch": 4}
    session, requests = merging(path, dims, padding="strict", state=False), []
    for _ in range(16):
        sizes = {n: rng.integers(a, b + 1) for n, (a, b) in ranges.items()} | {"batch": 1}
        total = {"total": sizes["past"] + sizes["seq"]} if "past" in sizes else {}
        requests.append(varied_inputs(signature.layouts(sizes | total), rng, ids=100))
    check_many(session, path, requests)
    assert (session.stats().compiles, graph_runs(session)) == (1, 1 if packs else 4)
