"""Merged graphs in QNN's emulator, with no node left to the CPU."""

import numpy as np
import pytest

import dynshape
from tests.merging.kit import attention, graph_runs, sequence
from tests.models import assert_same, encoder, floats, model, plain, tokens
from tests.runtime.kit import NO_CPU, QNN, TOLERANCE, need, options

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")


def on_qnn(source, dims):
    return dynshape.InferenceSession(source, options(NO_CPU), [need(QNN)], dims=dims, merge=True)


def test_an_encoder_with_pooling_is_stacked_and_packed():
    session = on_qnn(encoder(), {"batch_size": 2, "sequence_length": 16})
    requests = [tokens(1, n) for n in (9, 3, 7, 12)]
    for feeds, own in zip(requests, session.run_many(None, requests), strict=True):
        assert_same(own, plain(encoder()).run(None, feeds), TOLERANCE[QNN])
    assert graph_runs(session) == 1


@pytest.mark.parametrize("value", [6e4, np.inf, np.nan])
def test_with_no_infinity_a_huge_neighbour_still_cannot_outweigh_the_mask(value):
    source = attention(masked=-1e4)
    session, loud = on_qnn(source, {"batch": 1, "seq": 16}), sequence(6)
    loud["x0"][:] = value
    quiet, _ = session.run_many(None, [sequence(5), loud])
    assert_same(quiet, plain(source).run(None, sequence(5)), TOLERANCE[QNN])


def test_a_negative_index_for_each_row_counts_from_the_end():
    source = model(
        """g (float[batch, 5] x, int64[batch, 1] place) => (y)
        <int64 i0 = {0}, int64 i1 = {1}, int64[1] v1 = {1}> {
            shape = Shape(x) b = Gather(shape, i0) r = Range(i0, b, i1) row = Unsqueeze(r, v1)
            at = Concat<axis = 1>(row, place) y = GatherND(x, at)
        }"""
    )
    session = on_qnn(source, {"batch": 3})
    requests = [{"x": floats(1, 5), "place": np.array([[place]])} for place in (3, -2, -5)]
    for feeds, own in zip(requests, session.run_many(None, requests), strict=True):
        assert_same(own, plain(source).run(None, feeds), TOLERANCE[QNN])
    assert graph_runs(session) == 1
