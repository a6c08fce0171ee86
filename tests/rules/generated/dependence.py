"""Checking a claim of dependence: change one position of a request, and see what else changes."""

import numpy as np

from dynshape._compile.ir.facts import Tensor
from dynshape._compile.ir.program import nested
from dynshape._plan.windows import Window
from dynshape._sizes import Point, all_dims, dim, exact_quotient
from tests.rules.harness import assert_same


def check_dependence(graph, name, request, others, oracle, rng):
    """`others` are other feeds of the same sizes. Returns whether there was a claim to check."""
    stage, sizes, feeds, expected = graph.stage, request.sizes, request.feeds, request.expected
    if stage.program.unreliable or graph.analysis.broken(sizes):
        return False
    windows = {s.claims for s in nested(stage.program.steps) if _is_window(s.dependence.get(name))}
    kinds = stage.dependence.get(name, set())
    if len(windows) > 1 or not all(map(_is_window, kinds)) or sizes[name] < 2:
        return False
    place, changed = int(rng.integers(sizes[name])), dict(feeds)
    for key, x in stage.inputs.items():
        for axis, size in enumerate(x.shape if isinstance(x, Tensor) else ()):
            if size == dim(name):
                here = (*[slice(None)] * axis, place)
                changed[key] = changed[key].copy()
                changed[key][here] = others[key][here]
    if (results := oracle(changed)) is None:
        return False
    for key, y in results.items():
        fact = stage.program.facts[key]
        if not isinstance(fact, Tensor):
            continue
        if stage.failure_flag and y.shape != tuple(map(Point(sizes), fact.shape)):
            return False  # The data fails the graph's check.
        if any(not Point(sizes)(window.provided) for window in kinds):
            return False
        windowed = any(fact.name == each.name for c in windows for each in filter(None, c.outputs))
        if windowed:
            (window,) = kinds
            (x,) = [claims.inputs[0] for claims in windows]
            if _sizes_with(x, name) != [dim(name)] or len(_sizes_with(fact, name)) > 1:
                continue  # A window describes one axis, and tiles refuse a dim that is on two.
            free = _in_window(fact, y.shape, Point(sizes), name, place, window)
        elif windows or (free := _at_position(fact, Point(sizes), name, place)) is None:
            continue
        label = f"{key}, away from position {place} along {name} at {sizes}"
        assert_same(y[~free], expected[key][~free], label)
    # A Squeeze with no axes gives a request of one position another rank than a part has.
    is_a_request = not graph.analysis.broken(sizes | {name: sizes[name] - place})
    spares_parts = any(each.spares_parts for each in stage.requirements)
    if graph.analysis.is_independent(name) and (is_a_request or not spares_parts):
        _check_part(stage, name, place, feeds, expected, oracle)
    return True


def _sizes_with(x, name):
    return [size for size in x.shape if name in all_dims([size])]


def _is_window(how):
    return isinstance(how, Window)


def _at_position(fact, point, name, place):
    """The elements that lie at this position, if the layout is simple enough to tell."""
    factors = [factor for axis in fact.axes for factor in axis.factors or [axis.size]]
    free = np.zeros([point(factor) for factor in factors], bool)
    for axis, factor in enumerate(factors):
        if name in all_dims([factor]):
            if not isinstance(run := exact_quotient(factor, dim(name)), int):
                return None
            free[(*[slice(None)] * axis, slice(place * run, (place + 1) * run))] = True
    return free.reshape([point(size) for size in fact.shape])


def _in_window(fact, shape, point, name, place, window):
    free, (before, after) = np.zeros(shape, bool), window.reach(point)
    length = point(dim(name))
    for axis, size in enumerate(fact.shape):
        if name in all_dims([size]):
            for index in range(shape[axis]):
                first, last = index * window.stride - before, index * window.stride + after
                border = point(window.border)  # What lies past an end may come from near it.
                wraps = (first < 0 and place < border) or (
                    last > length - 1 and place >= length - border
                )
                if first <= place <= last or wraps:
                    free[(*[slice(None)] * axis, index)] = True
    return free


def _check_part(stage, name, place, feeds, expected, oracle):
    """A position must not know its own place either, so the end of a request can run alone."""

    def tail(array, fact):
        return array[
            (*(slice(place if size == dim(name) else 0, None) for size in fact.shape), ...)
        ]

    results = oracle({key: tail(feeds[key], x) for key, x in stage.inputs.items()})
    assert results is not None, f"the part from {place} on along {name} is rejected"
    for key, y in results.items():
        label = f"{key}, run from position {place} on along {name}"
        assert_same(y, tail(expected[key], stage.outputs[key]), label)
