"""Graphs on which plain padding is wrong, and a few on which it is not, through the public API."""

import itertools
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from onnx import helper

import dynshape
from tests.rules.harness import assert_same, check_session, options, plain, session_for
from tests.runtime.kit import emulator

BUCKET = 16
FOLDER = Path(__file__).parent / "hazards"
NAMES = sorted(path.stem for path in FOLDER.glob("*.onnxtxt"))

# Each has a size that the data decides, or that the branch taken does.
NOT_ONE_GRAPH = {
    "composite__tts_length_regulator",
    "datadep__compress_by_mask",
    "datadep__nonzero",
    "shadow__initializer_hides_capture",
    "shadow__loop_input_hides_capture",
}

# onnxruntime's optimiser changes the answer of these, and dynshape gives the unoptimised one.
MISOPTIMIZED = {"quant__qdq_avgpool_ceil", "shape__reciprocal_times_length"}

ON_QNN = [
    "attention__additive_mask",
    "attention__fully_masked_rows",
    "conv__same_lower_2d",
    "conv__stacked_bias",
    "index__assign_last_channel",
    "layout__kv_cache_concat",
    "norm__instance",
    "recurrent__lstm_final_h_and_c",
    "reduce__mean_seq_opset11",
]


def load(name):
    model = onnx.parser.parse_model((FOLDER / f"{name}.onnxtxt").read_text())
    dims = (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim)
    return model, {dim.dim_param: BUCKET for dim in dims if dim.dim_param}


def requests(model, dims):
    """Long before short, so that what one request leaves in a buffer meets the next."""
    rng = np.random.default_rng(0)
    least = int({each.key: each.value for each in model.metadata_props}.get("min_size", 1))
    corners = itertools.product([BUCKET, BUCKET - 1, least], repeat=len(dims))
    for row in (*corners, *rng.integers(least, BUCKET, (8, len(dims)))):
        sizes = dict(zip(dims, row, strict=True))
        yield {value.name: array_for(value, sizes, rng) for value in model.graph.input}


def array_for(value, sizes, rng):
    tensor = value.type.tensor_type
    shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if "mask" in value.name:
        array = rng.integers(0, 2, shape)
        array[..., 0] = 1
    elif dtype.kind == "f":
        array = rng.normal(1, 1, shape)
    else:
        array = rng.integers(1, 8, shape).astype(str if dtype.kind == "O" else dtype)
    return np.asarray(array).astype(dtype)


@pytest.mark.parametrize("name", NAMES)
def test_hazard(name):
    model, dims = load(name)
    session, oracle = session_for(model, dims=dims), plain(model, name not in MISOPTIMIZED)
    for feeds in requests(model, dims):
        expected = oracle(feeds)
        assert expected is not None
        check_session(session, feeds, expected, [array.shape for array in feeds.values()])
    verdicts = dynshape.analyze(model.SerializeToString()).verdicts
    one_graph = session.stats().compiles == 1 and {*verdicts.values()} <= {"safe", "repaired"}
    assert one_graph == (name not in NOT_ONE_GRAPH)


@pytest.mark.parametrize("name", ON_QNN)
def test_repairs_stay_on_the_npu(name):
    (model, dims), settings = load(name), options()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers, oracle = [("QNNExecutionProvider", emulator())], plain(model)
    session = dynshape.InferenceSession(model.SerializeToString(), settings, providers, dims=dims)
    for feeds in list(requests(model, dims))[-2:]:
        for got, expected in zip(session.run(None, feeds), oracle(feeds).values(), strict=True):
            assert_same(got, expected, tolerance=2e-2)
    assert session.stats().compiles == 1
    assert session.get_providers()[0] == "QNNExecutionProvider"
