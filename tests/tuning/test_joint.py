"""`joint=True`: combinations of sizes instead of a grid."""

import json
import math
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dynshape
from dynshape._cli import main
from tests.models import centring, check, floats, plain


def pages(count=400):
    """Half portrait and half landscape."""
    rng = np.random.default_rng(0)
    long = rng.integers(600, 1400, count)
    short = (long / rng.uniform(1.3, 1.8, count)).astype(int)
    upright = np.arange(count) % 2 == 0
    return {"height": np.where(upright, long, short), "width": np.where(upright, short, long)}


def waste(buckets, traffic):
    requests = list(zip(*traffic.values(), strict=True))
    cheapest = [
        min((math.prod(b) for b in buckets if np.all(np.less_equal(x, b))), default=math.inf)
        for x in requests
    ]
    return sum(cheapest) / sum(map(math.prod, requests))


def rows(tuning):
    return [tuple(each.values()) for each in tuning.buckets]


def test_six_joint_buckets_waste_less_than_the_best_grid_of_six():
    grid, joint = (dynshape.tune(pages(), buckets=6, joint=each) for each in (False, True))
    assert len(joint.buckets) == 6 and joint.dims == {} and grid.buckets is None
    assert joint.waste == pytest.approx(waste(rows(joint), pages()))
    assert joint.waste - 1 < 0.85 * (grid.waste - 1)


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.integers(1, 5)] * 2), min_size=1, max_size=9), st.integers(1, 3))
def test_small_cases_come_close_to_the_optimum(requests, budget):
    traffic = dict(zip("ab", zip(*requests, strict=True), strict=True))
    tuning = dynshape.tune(traffic, buckets=budget, joint=True)
    corners = {tuple(map(max, x, y)) for x, y in product(requests, repeat=2)}
    best = min(waste(each, traffic) for each in combinations(corners, min(budget, len(corners))))
    assert len(tuning.buckets) <= budget
    assert tuning.waste == pytest.approx(waste(rows(tuning), traffic))
    assert tuning.waste <= min(1.1 * best, dynshape.tune(traffic, buckets=budget).waste + 1e-9)


def test_maxima_multiples_and_fixed_dims_hold():
    traffic = pages() | {"batch": np.arange(400) % 4 + 1}
    dims = {"batch": [1, 4], "height": "auto:1600"}
    tuning = dynshape.tune(traffic, buckets=8, joint=True, multiple_of=32, dims=dims)
    assert tuning.dims == {"batch": [1, 4]} and len(tuning.buckets) == 4
    assert max(rows(tuning))[0] == 1600 and not np.any(np.array(rows(tuning)) % 32)
    every = [(*each, batch) for each in rows(tuning) for batch in (1, 4)]
    assert tuning.waste == pytest.approx(waste(every, traffic))


def test_the_fewest_that_meet_a_waste():
    tuning = dynshape.tune(pages(60), max_waste=1.3, joint=True)
    fewer = dynshape.tune(pages(60), buckets=len(tuning.buckets) - 1, joint=True)
    assert tuning.waste <= 1.3 < fewer.waste


def test_a_session_takes_the_result(tmp_path, capsys):
    traffic = {"batch": [1, 1, 8, 7], "seq": [60, 64, 8, 5]}
    tuning = dynshape.tune(traffic, buckets=2, joint=True, model=centring())
    session = dynshape.InferenceSession(centring(), dims=tuning.dims, buckets=tuning.buckets)
    for shape in zip(*traffic.values(), strict=True):
        check(session, plain(centring()), {"x": floats(*shape)})
    assert [each.sizes for each in session.stats().buckets] == tuning.buckets
    assert session.stats().padding_waste == pytest.approx(tuning.waste)

    session.save_traffic(path := tmp_path / "traffic.csv")
    assert main(["tune", "--sizes", str(path), "--buckets", "2", "--joint", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["options"] == "--bucket batch=1,seq=64 --bucket batch=8,seq=8"
    assert (printed["combinations"], printed["buckets"]) == (tuning.buckets, 2)


def test_an_adaptive_dim_with_no_traffic_stays_adaptive():
    dims = {"batch": "adaptive:8", "seq": "adaptive:64"}
    tuning = dynshape.tune({"seq": [9, 12, 40]}, buckets=2, dims=dims)
    assert tuning.dims == {"seq": [12, 64], "batch": "adaptive:8"}
