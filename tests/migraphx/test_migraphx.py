"""What MIGraphX gets right when it is frozen at a request's sizes, it gets right when padded."""

import os

import numpy as np
import onnx
import pytest

import dynshape
from dynshape._session.session import executor_of
from dynshape._trials import compared
from tests.conftest import download
from tests.rules.harness import REJECTIONS, options, plain
from tests.rules.test_hazards import BUCKET, NAMES, NOT_ONE_GRAPH, load, requests
from tests.runtime.kit import MIGRAPHX

# `make test-migraphx SAMPLE=8` takes every eighth hazard, and those that MIGraphX once got wrong.
SAMPLE = int(os.environ.get("SAMPLE") or 1)
ALWAYS = {
    "attention__causal_rows_all_masked",
    "attention__fully_masked_rows",
    "attention__op23_plain",
    "control__loop_over_length",
    "layout__last_token_gather",
    "reduce__mean_all_axes",
    "shape__trilu_offset_from_lengths",
}
FAILURES = (*REJECTIONS, dynshape.ProviderError)

pytestmark = [
    pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning"),
    pytest.mark.parametrize("halves", [False, True], ids=["float", "fp16"]),
]


def provider(halves):
    return [(MIGRAPHX, {"migraphx_fp16_enable": str(int(halves))})]


def padded(model, axes, most, halves, monkeypatch):
    """With no check on the device, which would pass over a wrong graph."""
    monkeypatch.setenv("ORT_MIGRAPHX_DYNAMIC_DIMENSIONS_INDEX", ",".join(map(str, axes)))
    monkeypatch.setenv("ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE", ",".join(map(str, most)))
    return dynshape.InferenceSession(
        model.SerializeToString(), options(), provider(halves), check=False
    )


def frozen(model, feeds, halves, migraphx):
    settings = options()
    for value in model.graph.input:
        for dim, size in zip(
            value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True
        ):
            if dim.dim_param:
                settings.add_free_dimension_override_by_name(dim.dim_param, size)
    session = migraphx(model.SerializeToString(), settings, provider(halves))
    pairs = zip(session._sess.run(None, feeds, None), session.get_outputs(), strict=True)
    return [x.reshape(()) if x.shape == (1,) and not output.shape else x for x, output in pairs]


def fault(answer, expected, halves):
    """How `answer()` fails, or None. MIGraphX is wrong now and then, so it gets two attempts."""
    for _ in range(2):
        try:
            found = compared(answer(), [*expected.values()], 5e-2 if halves else 1e-3)[1]
        except FAILURES as error:
            return str(error)
        if not found:
            break
    return found


@pytest.mark.parametrize("name", sorted({*NAMES[::SAMPLE], *ALWAYS}))
def test_hazard(name, halves, migraphx, worker, monkeypatch):
    model, dims = load(name)
    shapes = [value.type.tensor_type.shape.dim for value in model.graph.input]
    axes = sorted({axis for shape in shapes for axis, dim in enumerate(shape) if dim.dim_param})
    session, oracle = padded(model, axes, [BUCKET], halves, monkeypatch), plain(model)
    every, right, excuse, before = [*requests(model, dims)], 0, None, worker.runs
    for feeds in (every[0], *every[-9:-5]):
        expected = oracle(feeds)
        if not (ours := fault(lambda: session.run(None, feeds), expected, halves)):  # noqa: B023
            right += 1
            continue
        excuse = fault(lambda: frozen(model, feeds, halves, migraphx), expected, halves)  # noqa: B023
        assert excuse, f"{ours}, at {[x.shape for x in feeds.values()]}"
        if excuse.startswith("MIGraphX: "):
            break
    if not right:
        pytest.skip(f"Frozen, it fails too: {excuse[:200]}")
    assert worker.runs > before
    graphs = 2 if executor_of(session).plan.state else 1  # A single token gets its own.
    assert name in NOT_ONE_GRAPH or excuse or session.stats().compiles <= graphs


@pytest.mark.skipif(SAMPLE > 1, reason="MiniLM is left out of a sample")
def test_minilm(halves, migraphx, monkeypatch):
    model = onnx.load(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    session = padded(model, [0, 1], [2, 8], halves, monkeypatch)
    ids = np.array([[101, 7592, 2088, 999, 102]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    error, differs = compared(
        session.run(None, feeds), [*plain(model)(feeds).values()], 2e-2 if halves else 1e-5
    )
    assert not differs, error
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 0)
