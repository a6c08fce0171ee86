"""Padding, cuts, tiles, stages, branches, merging and state, pair by pair and all at once."""

import itertools
import warnings

import numpy as np
import pytest

import dynshape
from tests.models import assert_same, check, floats, model, plain
from tests.state.decoders import one_thread

FEATURES = ("padding", "cuts", "tiles", "stages", "branches", "merging", "state")
ROWS, LENGTH, REQUESTS = 4, 16, 4
CONV = "Conv<pads = [1, 1]>"


def source_for(features):
    """Two convolutions, with whatever else the features need between them."""
    inputs, outputs = "float[b, 1, n] x, float[b, 1, 1] gain", "y"
    nodes, last = [f"c = {CONV}(x, w, bias)  g = Mul(c, gain)"], "g"
    if "state" in features:
        inputs, outputs = f"{inputs}, float[b, 1, 1] h", "y, hn"
        nodes, last = [*nodes, "hn = Add(h, gain)  s = Add(g, h)"], "s"
    if "branches" in features:
        inputs += ", bool flag"
        long = " ".join(f"t{i + 1} = Softsign(t{i})" for i in range(20))
        nodes.append(
            f"f = If(flag) <then_branch = one () => (t20) {{ t0 = Neg({last}) {long} }},"
            f" else_branch = other () => (e) {{ e = Abs({last}) }}>"
        )
        last = "f"
    if "stages" in features:  # No static graph can hold Unique.
        nodes.append(f"u = Unique({last})  top = ReduceMax<keepdims = 0>(u)  d = Sub({last}, top)")
        last = "d"
    text = f"g ({inputs}) => ({outputs}) {{ {' '.join(nodes)} y = {CONV}({last}, w, bias) }}"
    return model(text, w=floats(1, 1, 3, seed=1), bias=floats(1, seed=2))


def requests_for(features, step):
    rows = ROWS + 2 if "cuts" in features else 1 if "merging" in features else ROWS
    length = 3 * LENGTH if "tiles" in features else LENGTH
    for number in range(REQUESTS):
        shorter, seed = (number + 1) * ("padding" in features), step * REQUESTS + number
        feeds = {"x": floats(rows, 1, length - shorter, seed=seed)}
        feeds["gain"] = floats(rows, 1, 1, seed=seed + 100)
        yield feeds | ({"flag": np.array(number % 2 == 0)} if "branches" in features else {})


def served(features):
    """The statistics and the warnings of a session that has given the right answers."""
    source, has_state = source_for(features), "state" in features
    oracle = plain(source)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = dynshape.InferenceSession(
            source,
            one_thread(),
            dims={"b": ROWS, "n": LENGTH},
            merge="merging" in features,
            state={"h": "hn"} if has_state else False,
        )
        streams = [session.stream() for _ in range(REQUESTS)] if has_state else None
        held = [{} for _ in range(REQUESTS)]
        for step in range(2):
            requests = list(requests_for(features, step))
            results = session.run_many(["y"], requests, streams=streams)
            for feeds, state, outputs in zip(requests, held, results, strict=True):
                state |= {"h": state.get("h", feeds["gain"] * 0)} if has_state else {}
                y, *new = oracle.run(None, feeds | state)
                state |= dict(zip(state, new, strict=True))
                assert_same(outputs, [y])
    return session.stats(), [str(each.message) for each in caught]


@pytest.mark.parametrize("features", [*itertools.combinations(FEATURES, 2), FEATURES], ids="+".join)
def test_features_combine(features):
    stats, messages = served(features)
    assert (stats.runs, stats.cpu_runs) == (2 * REQUESTS, 0), messages
    assert all(each.sizes.get("b", 1) <= ROWS for each in stats.buckets)
    assert all(each.sizes.get("n", 1) <= LENGTH for each in stats.buckets)
    assert ["is split" in each for each in messages] == [True] * len(messages)
    assert bool(messages) == ("stages" in features)
    graphs = (2 if "stages" in features else 1) * (2 if "branches" in features else 1)
    assert stats.compiles <= graphs
    if "merging" in features:
        alone, _ = served(set(features) - {"merging"})
        assert graph_runs(stats) < graph_runs(alone)


def graph_runs(stats):
    return sum(each.runs for each in stats.buckets)


def test_a_cache_gives_no_stage_that_ends_elsewhere_under_other_buckets(tmp_path):
    """Both settings make three graphs of the same sizes, but each ends them after other nodes."""
    layers = " ".join(f"c{n + 1} = Conv<pads=[2,0,2,0]>(c{n}, k)" for n in range(6))
    nodes = f"{layers}  m = GlobalAveragePool(c6)  y = Sub(c6, m)"
    source = model(f"g (float[1,2,h,w] c0) => (float[1,2,h,w] y) {{ {nodes} }}", k=(2, 2, 5, 1))
    for most in (48, 64):
        dims = {"h": [16, most], "w": 4}
        session = dynshape.InferenceSession(source, one_thread(), dims=dims, cache_dir=tmp_path)
        check(session, plain(source), {"c0": floats(1, 2, 9, 7)})
