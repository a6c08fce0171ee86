"""Tuning from end to end: a session records, `tune` chooses, and a session uses the result."""

import json
import shlex

import numpy as np
import onnx
import onnxruntime
import pytest

import dynshape
from dynshape._cli import main

LENGTHS = [9, 10, 12, 12, 60, 64]

ENCODER = """
<ir_version: 9, opset_import: ["": 18]>
encoder (float[batch_size, sequence_length, 4] x) => (float[batch_size, sequence_length, 4] y)
<int64[1] zero = {0}>
{
    length = Shape<start = 1, end = 2>(x)
    used = Slice(positions, zero, length, zero)
    placed = Add(x, used)
    y = Softmax<axis = 1>(placed)
}
"""
DECODER = """
<ir_version: 9, opset_import: ["": 18]>
decoder (float[past] cache, float[seq] x, float[total] mask) => (float[total] y)
{
    joined = Concat<axis = 0>(cache, x)
    y = Mul(joined, mask)
}
"""


@pytest.fixture
def model(tmp_path):
    """An encoder that takes at most 100 positions."""
    model = onnx.parser.parse_model(ENCODER)
    positions = np.random.default_rng(0).random((100, 4), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(positions, "positions"))
    onnx.save(model, tmp_path / "model.onnx")
    return str(tmp_path / "model.onnx")


@pytest.fixture
def lengths(saved):
    return str(saved("\n".join(map(str, LENGTHS))))


def feeds(length):
    return {"x": np.ones((1, length, 4), np.float32)}


def test_record_tune_and_serve(model, tmp_path):
    path = tmp_path / "recorded.csv"
    session = dynshape.InferenceSession(model)
    for length in LENGTHS:
        session.run(None, feeds(length))
    session.save_traffic(path)
    assert path.read_text() == (
        "batch_size,sequence_length,count\n1,9,1\n1,10,1\n1,12,2\n1,60,1\n1,64,1\n"
    )

    tuning = dynshape.tune(path, buckets=2, model=model)
    assert isinstance(tuning, dynshape.Tuning)
    assert tuning.dims == {"batch_size": [1], "sequence_length": [12, 64]}

    tuned = dynshape.InferenceSession(model, dims=tuning.dims)
    plain = onnxruntime.InferenceSession(model)
    for request in map(feeds, LENGTHS):
        np.testing.assert_allclose(tuned.run(None, request), plain.run(None, request), rtol=1e-5)
    assert tuned.stats().compiles == 2
    assert tuned.stats().padding_waste == pytest.approx(tuning.waste)


def test_warming_up_is_not_traffic(model, tmp_path):
    session = dynshape.InferenceSession(model, dims={"batch_size": 1, "sequence_length": [16, 32]})
    session.warmup()
    session.run(None, feeds(9))
    session.save_traffic(tmp_path / "recorded.csv")
    assert (tmp_path / "recorded.csv").read_text().splitlines()[1:] == ["1,9,1"]


def test_auto_ends_at_the_limit_of_the_model(model):
    tuning = dynshape.tune(LENGTHS, buckets=3, model=model, dims={"sequence_length": "auto"})
    assert tuning.dims == {"sequence_length": [12, 64, 100]}


@pytest.mark.parametrize("measure", [False, True])
def test_a_dim_that_follows_from_others_gets_no_buckets(measure):
    model = onnx.parser.parse_model(DECODER).SerializeToString()
    sizes = {"past": [0, 5, 6], "seq": [5, 1, 1], "total": [5, 6, 7]}
    dims = {"total": "past + seq"}
    tuning = dynshape.tune(sizes, buckets=1, model=model, dims=dims, measure=measure)
    assert tuning.dims == {"past": [6], "seq": [5], "total": "past + seq"}


def test_the_command_measures_on_a_provider(model, lengths, capsys):
    options = "--buckets 4 --dim batch_size=1,2 --measure --provider CPUExecutionProvider --json"
    assert main(["tune", model, "--sizes", lengths, *options.split()]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["cost"] == "latency"
    assert result["dims"]["batch_size"] == [1, 2]
    assert result["dims"]["sequence_length"][-1] == 64
    assert 0 < result["seconds"] <= result["baselines"]["maximum"]["seconds"]


def test_the_command_needs_no_model_and_prints_options_for_other_commands(model, lengths, capsys):
    assert main(["tune", "--sizes", lengths, "--buckets", "2", "--dim", "sequence_length=64"]) == 0
    options = shlex.split(capsys.readouterr().out.splitlines()[0])
    assert options == ["--dim", "sequence_length=12,64"]
    assert main(["explain", model, *options]) == 0


def test_a_bad_file_is_status_2_with_its_line(model, saved, capsys):
    path = saved("sequence_length\n12\n1.5\n")
    assert main(["tune", model, "--sizes", str(path), "--buckets", "2"]) == 2
    assert "line 3" in capsys.readouterr().err
