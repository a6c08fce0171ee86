"""The search against brute force, with costs worked out one request at a time."""

import math
from itertools import combinations, islice, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynshape._tools.tune import search, tune
from dynshape._tools.tune.problem import Latency, Problem, best_partitions

histograms = st.dictionaries(st.integers(1, 12), st.integers(1, 1000), min_size=1)


def joint_histograms(dims, largest):
    sizes = st.tuples(*[st.integers(1, largest)] * dims)
    return st.dictionaries(sizes, st.integers(1, 50), min_size=1, max_size=12)


def total(counts, layout, cost=math.prod):
    def padded(sizes):
        return [min(b for b in bs if b >= size) for size, bs in zip(sizes, layout, strict=True)]

    return sum(count * cost(padded(sizes)) for sizes, count in counts.items())


def brute_force(counts, budget, cost=math.prod, step=1):
    """The least total over every choice of sizes, whether requests have them or not."""
    choices = []
    for sizes in zip(*counts, strict=True):
        *others, last = range(step, max(sizes) + step, step)
        choices.append([(*some, last) for n in range(budget) for some in combinations(others, n)])
    affordable = (layout for layout in product(*choices) if math.prod(map(len, layout)) <= budget)
    return min(total(counts, layout, cost) for layout in affordable)


def rows(histogram):
    return {(size,): count for size, count in histogram.items()}


def columns(counts):
    return dict(zip("abc", zip(*counts, strict=True), strict=False)) | {"count": counts.values()}


@given(histograms, st.integers(1, 5), st.integers(1, 3))
def test_one_dim_is_optimal(histogram, budget, step):
    tuning = tune(histogram, buckets=budget, multiple_of=step)
    (buckets,) = tuning.dims.values()
    assert len(buckets) <= budget
    assert buckets == sorted({bucket for bucket in buckets if bucket % step == 0})
    least = brute_force(rows(histogram), budget, step=step)
    assert total(rows(histogram), [buckets]) == least
    assert tuning.waste == pytest.approx(least / sum(map(math.prod, histogram.items())))


@pytest.mark.parametrize("n", [7, 8, 9, 63, 64, 65, 513, 700])
def test_the_fast_recurrence_equals_the_quadratic_one(n):
    rng = np.random.default_rng(n)
    demand = rng.integers(0, 50, (n, 2)) * rng.integers(0, 2, (n, 1)) * 1.0
    price = rng.integers(0, 3, (n, 2)).cumsum(axis=0) + 1.0  # With ties.
    served = np.vstack([[0, 0], demand.cumsum(axis=0)])
    least = np.r_[0, np.full(n, np.inf)]
    for count, best in enumerate(islice(best_partitions(demand, price), 7), 1):
        least[1:] = [
            (least[:end] + (served[end] - served[:end]) @ price[end - 1]).min()
            for end in range(1, n + 1)
        ]
        buckets = best.chosen[best.chosen.searchsorted(np.arange(n))]
        assert len(best.chosen) <= count
        assert best.cost == least[-1] == (demand * price[buckets]).sum()


@settings(max_examples=50)
@given(histograms, st.floats(1.01, 2))
def test_a_cap_on_waste_takes_the_fewest_buckets(histogram, cap):
    (buckets,) = tune(histogram, max_waste=cap).dims.values()
    allowed = cap * sum(map(math.prod, histogram.items()))
    assert total(rows(histogram), [buckets]) <= allowed * (1 + 1e-9)
    assert len(buckets) == 1 or brute_force(rows(histogram), len(buckets) - 1) > allowed


@settings(max_examples=60)
@given(joint_histograms(2, 6) | joint_histograms(3, 4), st.integers(1, 9))
def test_small_joint_problems_are_optimal(counts, budget):
    layout = list(tune(columns(counts), buckets=budget).dims.values())
    assert math.prod(map(len, layout)) <= budget
    assert total(counts, layout) == brute_force(counts, budget)


@pytest.mark.parametrize("seed", range(5))
def test_descent_comes_close_to_the_optimum(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    height = rng.integers(1, 13, 200)
    sizes = {"height": height, "width": height + rng.integers(0, 8, 200) ** 2 // 8}
    best = tune(sizes, buckets=9)
    monkeypatch.setattr(search, "_EXHAUSTIVE_WORK", 0)
    assert best.waste <= tune(sizes, buckets=9).waste <= 1.01 * best.waste


def test_the_budget_goes_to_the_dim_that_needs_it():
    sizes = {"height": [100, 101] * 4, "width": [8, 8, 64, 64, 512, 512, 4096, 4096]}
    assert tune(sizes, buckets=4).dims == {"height": [101], "width": [8, 64, 512, 4096]}
    assert tune(sizes, max_waste=1.01) == tune(sizes, buckets=4)


@settings(max_examples=40)
@given(joint_histograms(1, 6) | joint_histograms(2, 6), st.integers(1, 6), st.integers(0, 999))
def test_any_measured_latency_is_minimised(counts, budget, seed):
    sizes = np.array(list(counts))
    dims = sizes.shape[1]
    timings = np.random.default_rng(seed).uniform(0.1, 1, [6] * dims).cumsum(axis=0)
    latency = Latency.from_timings([np.arange(1, 7)] * dims, timings)
    problem = Problem(
        tuple("ab"[:dims]),
        sizes,
        np.array(list(counts.values()), float),
        tuple(map(np.unique, sizes.T)),
        tuple(range(dims)),
        latency,
    )

    def seconds(sizes):
        return latency.seconds[tuple(size - 1 for size in sizes)]

    layout = search.Search(problem).cheapest(budget)
    assert total(counts, layout, seconds) == pytest.approx(brute_force(counts, budget, seconds))
    assert problem.total(layout) == pytest.approx(total(counts, layout, seconds))


def test_latency_is_interpolated_and_never_falls():
    knots = np.array([10, 20, 30, 40])
    latency = Latency.from_timings([knots], np.array([np.inf, 9.0, 2.0, 4.0]))
    seconds = latency.basis(np.array([10, 20, 30, 35, 40]), 0) @ latency.seconds
    assert seconds == pytest.approx([2, 2, 2, 3, 4], rel=0.01)
    assert (np.diff(seconds) > 0).all()
