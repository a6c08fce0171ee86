"""An export can be quantised afterwards, as its model can."""

import numpy as np
import onnx
import pytest

import dynshape
from tests.models import floats, model, plain
from tests.quantized.kit import dims, float_model, quantised, requests, share_of_error
from tests.rules import harness
from tests.rules.cases import Case
from tests.rules.test_fusions import DISPLACING, LARGE_WEIGHTS, SATURATING, rounded


@pytest.mark.parametrize("provider", [None, "QNNExecutionProvider"])
@pytest.mark.parametrize("name", ["attention", "max pool", "extremes", "top k"])
def test_an_export_survives_quantisation(name, provider, tmp_path):
    source, path = float_model(name), tmp_path / "padded.onnx"
    dynshape.export(source, path, dims=dims(name), providers=provider and [provider])
    session = plain(quantised(path.read_bytes(), requests(name), 16))
    for feeds in requests(name):
        assert share_of_error(session.run(None, feeds), plain(source).run(None, feeds)) < 0.002


def test_the_padding_of_a_mask_stays_out_of_the_calibration(tmp_path):
    source = model(
        "g (float[b, n] x, int64[b, n] mask) => (float[b, n] y) "
        "<float one = {1}, float shut = {-3e38}> { m = Cast<to = 1>(mask) hidden = Sub(one, m) "
        "bias = Mul(hidden, shut) s = Add(x, bias) y = Softmax(s) }"
    )
    dynshape.export(source, tmp_path / "padded.onnx", dims={"b": 2, "n": 8})
    feeds = {"x": floats(1, 5), "mask": np.ones((1, 5), np.int64)}
    session = plain(quantised((tmp_path / "padded.onnx").read_bytes(), [feeds], 16))
    assert share_of_error(session.run(None, feeds), plain(source).run(None, feeds)) < 0.002


_SIGNED = rounded("x", "d", 0.02, "int8{0}") + f"; {LARGE_WEIGHTS}; c = Conv(d, w); "
_SIGNED += rounded("c", "r", 0.11, "int8{0}")


@pytest.mark.parametrize(
    "nodes",
    [
        f"{SATURATING}; {DISPLACING['a pool whose last window overhangs']}; also = Neg(r)",
        f"{_SIGNED}; m = InstanceNormalization(r, [1.0,1.0], [0.0,0.0]); "
        f"{rounded('m', 'e', 0.02, 'int8{0}')}; f = Conv(e, w); "
        + rounded("f", "y", 0.11, "int8{0}"),
    ],
    ids=["a kernel is displaced", "a repair reads signed integers twice"],
)
def test_an_export_for_any_provider_gives_one_of_the_two_answers(nodes, tmp_path):
    proto = Case("float[1,2,n] x", nodes).model
    dynshape.export(proto.SerializeToString(), path := tmp_path / "out.onnx", dims={"n": 16})
    feeds = {"x": floats(1, 2, 11)}
    got = harness.plain(onnx.load(path))(feeds)
    assert any(harness.agree(got, harness.plain(proto, on)(feeds)) for on in (True, False))
