"""Published models, on the providers that run without special hardware."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import dynshape
from tests.conftest import download
from tests.models import assert_same, bert_tokens, check, plain
from tests.runtime.kit import OPENVINO, QNN, TOLERANCE, need, placed_on

pytestmark = pytest.mark.download


def test_the_two_migraphx_variables_serve_every_length_with_one_compile(minilm, monkeypatch):
    monkeypatch.setenv("ORT_MIGRAPHX_DYNAMIC_DIMENSIONS_INDEX", "1")
    monkeypatch.setenv("ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE", "128")
    session, oracle = dynshape.InferenceSession(minilm), plain(minilm)
    for length in range(1, 129):
        check(session, oracle, bert_tokens(1, length))
    with pytest.raises(dynshape.ShapeError, match="129"):
        session.run(None, bert_tokens(1, 129))
    assert session.stats().compiles == 1


def test_minilm_has_a_limit_and_a_batch_that_can_be_split(minilm):
    assert dynshape.analyze(minilm).limits == {"sequence_length": 512}
    feeds = bert_tokens(5, 7)
    feeds["attention_mask"][1] = 0
    feeds["attention_mask"][2, :3] = 0
    check(dynshape.InferenceSession(minilm, dims={"batch_size": 2}), plain(minilm), feeds)


@pytest.mark.parametrize("provider", [QNN, OPENVINO])
def test_minilm_runs_wholly_on_the_provider(minilm, provider):
    need(provider)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = dynshape.InferenceSession(minilm, options, [provider], dims={0: 1, 1: 8})
    for length in (8, 3, 5):
        check(session, plain(minilm), bert_tokens(1, length), TOLERANCE[provider])
    assert session.stats().compiles == 1
    # Half precision itself changes a row that is all masked, so this compares on the provider.
    # In bfloat16 that row is NaN, which takes a second graph to confirm.
    hidden = bert_tokens(1, 4) | {"attention_mask": np.zeros((1, 4), np.int64)}
    unpadded = dynshape.InferenceSession(minilm, options, [provider], dims={0: 1, 1: 4})
    check(session, unpadded, hidden, TOLERANCE[provider])
    for bucket in session.stats().buckets:
        assert list(bucket.placement) == placed_on(provider)


def test_dynamic_quantisation_does_not_see_the_padding():
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    session, oracle = dynshape.InferenceSession(path, dims={0: 3, 1: 32}), plain(path)
    for length in range(1, 33, 3):
        check(session, oracle, bert_tokens(1 + length % 3, length))
    assert session.stats().compiles == 1


def convolutions(path):
    graph = onnx.load(path, load_external_data=False).graph
    return {n.name for n in graph.node if n.op_type.startswith("Conv")}


def test_piper_is_split_around_its_data_dependent_parts(tmp_path):
    path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    with pytest.warns(dynshape.DynshapeWarning, match="is split"):
        session = dynshape.InferenceSession(path, dims={"phonemes": 64}, dump_dir=tmp_path)
    oracle, rng = ort.InferenceSession(path), np.random.default_rng(0)
    for length in range(40, 64):
        feeds = {
            "input": rng.integers(3, 100, (1, length)),
            "input_lengths": np.array([length]),
            "scales": np.float32([0, 1, 0]),
        }
        assert_same(session.run(None, feeds), oracle.run(None, feeds), tolerance=1e-3)
    stats = session.stats()
    assert stats.compiles <= 16
    assert sum(bucket.runs for bucket in stats.buckets) == 24 * len(
        {b.stage for b in stats.buckets}
    )
    static = {name for dump in tmp_path.rglob("*.onnx") for name in convolutions(dump)}
    assert static == convolutions(path)
