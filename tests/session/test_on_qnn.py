"""Whole models, with their repairs, in QNN's emulator."""

import numpy as np
import pytest

import dynshape
from tests.models import check, decoder, floats, model, plain
from tests.runtime.kit import NO_CPU, QNN, TOLERANCE, need, options
from tests.session.test_field_cases import step

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")


def on_qnn(source, dims):
    return dynshape.InferenceSession(source, options(NO_CPU), [need(QNN)], dims=dims)


def test_a_decoder_with_a_cache():
    session = on_qnn(decoder(), {"batch": 2, "past": 8, "seq": 4})
    for past, new in [(0, 3), (5, 1), (8, 4)]:
        check(session, plain(decoder()), step(past, new), TOLERANCE[QNN])
    assert session.stats().compiles == 1


def test_quantised_convolutions():
    layers = "".join(
        f"q{n} = QuantizeLinear(x{n}, step, zero) d{n} = DequantizeLinear(q{n}, step, zero) "
        f"k{n} = DequantizeLinear(w, fine) x{n + 1} = Conv<pads = [1, 1, 1, 1]>(d{n}, k{n}) "
        for n in range(2)
    )
    source = model(
        "g (float[1, 2, h, v] x0) => (float[1, 2, h, v] y) "
        "<float step = {0.05}, float fine = {0.01}, uint8 zero = {100}> "
        f"{{ {layers} q = QuantizeLinear(x2, step, zero) y = DequantizeLinear(q, step, zero) }}",
        w=np.random.default_rng(0).integers(-20, 40, (2, 2, 3, 3), np.int8),
    )
    session = on_qnn(source, {"h": 8, "v": 8})
    for shape in [(8, 8), (3, 5), (7, 1)]:
        check(session, plain(source), {"x0": floats(1, 2, *shape)}, tolerance=0.11)  # Two steps.
    assert session.stats().compiles == 1
