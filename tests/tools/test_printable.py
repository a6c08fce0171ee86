"""A name in a model may hold an escape sequence, which no terminal must get to obey."""

import logging

import numpy as np
import pytest
from onnx import load_from_string

import dynshape
from dynshape._cli import main
from tests.models import floats, model

RED = "\x1b[31m\x9b\r\u202e"
SPELT = r"\x1b[31m\x9b\r\u202e"


def coloured():
    """It has a repair, a leak and a requirement, and every name in it ends in RED."""
    text = """g (float[n, m] x) => (float[n, m] y, float[n, 2] top) <int64[1] k = {2}> {
        y = Softmax<axis=0>(x) top, places = TopK<sorted=0>(x, k) }"""
    proto = load_from_string(model(text))
    graph = proto.graph
    for each in (*graph.input, *graph.output, *graph.initializer, *graph.node):
        each.name += RED
    for index, node in enumerate(graph.node):
        node.name += str(index)
        node.input[:] = [name + RED for name in node.input]
        node.output[:] = [name + RED for name in node.output]
    for value in (*graph.input, *graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param += RED
    return proto.SerializeToString()


def assert_spelt_out(text):
    assert SPELT in text and not set(text) & set(RED.replace("[31m", ""))


def test_reports_warnings_errors_and_logs(caplog):
    caplog.set_level(logging.DEBUG, "dynshape")
    assert_spelt_out(str(explanation := dynshape.analyze(coloured())))
    assert f"n{RED}" in explanation.verdicts  # Data keeps the model's own names.
    with pytest.warns(dynshape.DynshapeWarning) as caught:
        session = dynshape.InferenceSession(coloured(), dims={0: 4})
        session.run(None, {f"x{RED}": floats(3, 3)})
    assert_spelt_out("".join(str(each.message) for each in caught))
    assert_spelt_out("".join(caplog.messages))
    with pytest.raises(dynshape.ConfigError) as error:
        dynshape.InferenceSession(coloured(), dims={"absent": 4})
    assert_spelt_out(str(error.value))


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("line", ["explain", "run --inputs in.npz --output out.npz"])
def test_the_command_line(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(coloured())
    np.savez("in.npz", **{f"x{RED}": floats(3, 3)})
    assert main([*line.split(), "model.onnx"]) == 0
    assert_spelt_out("".join(capsys.readouterr()))


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_failed_verification():
    outcome = dynshape.verify(coloured(), dims={0: 4, 1: 3}, padding="plain")
    assert not outcome.ok
    assert_spelt_out(str(outcome))
